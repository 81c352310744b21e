//! The old versions of Machine, MachineSet, MachineDeployment, MachinePool, MachineHealthCheck and MachineDrainRule.

use serde_json::{Value, json};

use super::{
    AGE, CHECKS, CONDITIONS, COUNTERS, FAILURE, MACHINE_SETTINGS, PHASE, STRATEGY, column, int32_schema,
    v1beta1,
};
use crate::conversion::difference::Difference::{
    *, {self},
};
use crate::conversion::difference::ZeroValue::{False, Number};
use crate::conversion::representation::Representation::{NodeRef, ProviderRef};
use crate::conversion::{Column, OldVersion};
use crate::{
    Machine, MachineDeployment, MachineDrainRule, MachineHealthCheck, MachinePool, MachineSet, Resource,
};

const CLUSTER: Column = column("Cluster", "string", ".spec.clusterName");
const DESIRED: Column = column("Desired", "integer", ".spec.replicas").wide();
const REPLICAS: Column = column("Replicas", "integer", ".status.replicas");
const READY: Column = column("Ready", "integer", ".status.readyReplicas");
const VERSION: Column = column("Version", "string", ".spec.template.spec.version");

const MACHINE_SPEC: &[Difference] = &[
    OldFormat("bootstrap.configRef", ProviderRef),
    OldFormat("infrastructureRef", ProviderRef),
    MACHINE_SETTINGS,
];

const INITIALIZATION: &[Difference] = &[
    Moved("status.initialization.bootstrapDataSecretCreated", "status.bootstrapReady"),
    ZeroIsUnset("status.bootstrapReady"),
    AlwaysSet("status.bootstrapReady", False),
    Moved("status.initialization.infrastructureProvisioned", "status.infrastructureReady"),
    ZeroIsUnset("status.infrastructureReady"),
    AlwaysSet("status.infrastructureReady", False),
];

/// The differences that MachineSet, MachineDeployment and MachinePool share.
const GROUP: &[Difference] = &[
    Optional("spec"),
    Optional("spec.template.spec"),
    Within("spec.template.spec", MACHINE_SPEC),
    Moved("spec.template.spec.minReadySeconds", "spec.minReadySeconds"),
    CONDITIONS,
    AlwaysSet("status.replicas", Number),
    Within("status", &[COUNTERS]),
];

pub(super) const MACHINE: OldVersion = v1beta1(
    Machine::KIND,
    &[
        CLUSTER,
        column("NodeName", "string", ".status.nodeRef.name"),
        column("ProviderID", "string", ".spec.providerID"),
        PHASE,
        AGE,
        column("Version", "string", ".spec.version"),
    ],
    &[
        Optional("spec"),
        Within("spec", MACHINE_SPEC),
        OnlyCurrent("spec.minReadySeconds"),
        CONDITIONS,
        FAILURE,
        Within("", INITIALIZATION),
        OnlyCurrent("status.failureDomain"),
        OldFormat("status.nodeRef", NodeRef),
        WithoutKeywords("status.addresses", &["maxItems"]),
        Within(
            "status",
            &[Custom { to_old: hide_updating, to_current: |_| {} }, WithKeywords("phase", old_phases)],
        ),
    ],
)
.with_conversion_data();

/// v1beta1 has no Updating phase.
fn hide_updating(status: &mut Value) {
    if status["phase"] == "Updating" {
        status["phase"] = "Running".into();
    }
}

fn old_phases() -> Value {
    json!({"enum": ["Pending", "Provisioning", "Provisioned", "Running", "Deleting", "Deleted", "Failed", "Unknown"]})
}

pub(super) const MACHINE_SET: OldVersion = v1beta1(
    MachineSet::KIND,
    &[
        CLUSTER,
        DESIRED,
        REPLICAS,
        READY,
        column("Available", "integer", ".status.availableReplicas"),
        AGE,
        VERSION,
    ],
    &[
        Within("", GROUP),
        Optional("spec.template"),
        ZeroIsUnset("spec.minReadySeconds"),
        Moved("spec.deletion.order", "spec.deletePolicy"),
        Moved("spec.machineNaming", "spec.machineNamingStrategy"),
        FAILURE,
        Moved("status.deprecated.v1beta1.fullyLabeledReplicas", "status.fullyLabeledReplicas"),
        AlwaysSet("status.fullyLabeledReplicas", Number),
        AlwaysSet("status.readyReplicas", Number),
        AlwaysSet("status.availableReplicas", Number),
    ],
);

pub(super) const MACHINE_DEPLOYMENT: OldVersion = v1beta1(
    MachineDeployment::KIND,
    &[
        CLUSTER,
        DESIRED,
        REPLICAS,
        READY,
        column("Updated", "integer", ".status.updatedReplicas"),
        column("Unavailable", "integer", ".status.unavailableReplicas"),
        PHASE,
        AGE,
        VERSION,
    ],
    &[
        Within("", GROUP),
        Within(
            "spec",
            &[
                STRATEGY,
                Moved("remediation", "strategy.remediation"),
                Moved("rollout.after", "rolloutAfter"),
                Moved("machineNaming", "machineNamingStrategy"),
                ZeroIsUnset("paused"),
                OnlyOld("progressDeadlineSeconds", int32_schema),
                OnlyOld("revisionHistoryLimit", int32_schema),
            ],
        ),
        Moved("status.deprecated.v1beta1.updatedReplicas", "status.updatedReplicas"),
        Moved("status.deprecated.v1beta1.unavailableReplicas", "status.unavailableReplicas"),
        AlwaysSet("status.updatedReplicas", Number),
        AlwaysSet("status.unavailableReplicas", Number),
        AlwaysSet("status.readyReplicas", Number),
        AlwaysSet("status.availableReplicas", Number),
    ],
)
.with_conversion_data();

pub(super) const MACHINE_POOL: OldVersion = v1beta1(
    MachinePool::KIND,
    &[CLUSTER, DESIRED, column("Replicas", "string", ".status.replicas"), PHASE, AGE, VERSION],
    &[
        Within("", GROUP),
        FAILURE,
        Within("", INITIALIZATION),
        Moved("status.deprecated.v1beta1.unavailableReplicas", "status.unavailableReplicas"),
        ZeroIsUnset("status.unavailableReplicas"),
        ZeroIsUnset("status.readyReplicas"),
        ZeroIsUnset("status.availableReplicas"),
    ],
)
.with_conversion_data();

pub(super) const HEALTH_CHECK: OldVersion = v1beta1(
    MachineHealthCheck::KIND,
    &[
        CLUSTER,
        column("ExpectedMachines", "integer", ".status.expectedMachines"),
        column("MaxUnhealthy", "string", ".spec.maxUnhealthy"),
        column("CurrentHealthy", "integer", ".status.currentHealthy"),
        AGE,
    ],
    &[
        Optional("spec"),
        Within("spec", CHECKS),
        CONDITIONS,
        OldSchemaKeepsBounds("status.expectedMachines"),
        ZeroIsUnset("status.expectedMachines"),
        AlwaysSet("status.expectedMachines", Number),
        OldSchemaKeepsBounds("status.currentHealthy"),
        ZeroIsUnset("status.currentHealthy"),
        AlwaysSet("status.currentHealthy", Number),
        OldSchemaKeepsBounds("status.remediationsAllowed"),
        ZeroIsUnset("status.remediationsAllowed"),
        AlwaysSet("status.remediationsAllowed", Number),
    ],
)
.with_conversion_data();

pub(super) const DRAIN_RULE: OldVersion = v1beta1(
    MachineDrainRule::KIND,
    &[
        column("Behavior", "string", ".spec.drain.behavior"),
        column("Order", "string", ".spec.drain.order"),
        AGE,
    ],
    &[OldSchemaKeepsBounds("")],
);
