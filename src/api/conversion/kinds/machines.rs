//! Machines, the kinds that make them, and those that check and drain them.

use serde_json::{Value, json};

use super::{
    AGE, CHECKS, CONDITIONS, COUNTERS, FAILURE, MACHINE_SETTINGS, PHASE, STRATEGY, integer, v1beta1,
};
use crate::conversion::OldVersion;
use crate::conversion::form::Form::{NodeRef, ProviderRef};
use crate::conversion::step::Step::{self, *};
use crate::conversion::step::Zero::{False, Number};
use crate::{
    Machine, MachineDeployment, MachineDrainRule, MachineHealthCheck, MachinePool, MachineSet, Resource,
};

const CLUSTER: [&str; 3] = ["Cluster", "string", ".spec.clusterName"];
const DESIRED: [&str; 3] = ["+Desired", "integer", ".spec.replicas"];
const REPLICAS: [&str; 3] = ["Replicas", "integer", ".status.replicas"];
const READY: [&str; 3] = ["Ready", "integer", ".status.readyReplicas"];
const VERSION: [&str; 3] = ["Version", "string", ".spec.template.spec.version"];

const MACHINE_SPEC: &[Step] =
    &[Recast("bootstrap.configRef", ProviderRef), Recast("infrastructureRef", ProviderRef), MACHINE_SETTINGS];

const INITIALIZATION: &[Step] = &[
    Moved("status.initialization.bootstrapDataSecretCreated", "status.bootstrapReady"),
    ZeroIsUnset("status.bootstrapReady"),
    Always("status.bootstrapReady", False),
    Moved("status.initialization.infrastructureProvisioned", "status.infrastructureReady"),
    ZeroIsUnset("status.infrastructureReady"),
    Always("status.infrastructureReady", False),
];

/// What a set, a deployment and a pool share.
const GROUP: &[Step] = &[
    Optional("spec"),
    Optional("spec.template.spec"),
    Within("spec.template.spec", MACHINE_SPEC),
    Moved("spec.template.spec.minReadySeconds", "spec.minReadySeconds"),
    CONDITIONS,
    Always("status.replicas", Number),
    Within("status", &[COUNTERS]),
];

pub(super) const MACHINE: OldVersion = v1beta1(
    Machine::KIND,
    &[
        CLUSTER,
        ["NodeName", "string", ".status.nodeRef.name"],
        ["ProviderID", "string", ".spec.providerID"],
        PHASE,
        AGE,
        ["Version", "string", ".spec.version"],
    ],
    &[
        Optional("spec"),
        Within("spec", MACHINE_SPEC),
        OnlyCurrent("spec.minReadySeconds"),
        CONDITIONS,
        FAILURE,
        Within("", INITIALIZATION),
        OnlyCurrent("status.failureDomain"),
        Recast("status.nodeRef", NodeRef),
        Without("status.addresses", &["maxItems"]),
        Within("status", &[Special { down: hide_updating, up: |_| {} }, With("phase", old_phases)]),
    ],
)
.stashing();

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
    &[CLUSTER, DESIRED, REPLICAS, READY, ["Available", "integer", ".status.availableReplicas"], AGE, VERSION],
    &[
        Within("", GROUP),
        Optional("spec.template"),
        ZeroIsUnset("spec.minReadySeconds"),
        Moved("spec.deletion.order", "spec.deletePolicy"),
        Moved("spec.machineNaming", "spec.machineNamingStrategy"),
        FAILURE,
        Moved("status.deprecated.v1beta1.fullyLabeledReplicas", "status.fullyLabeledReplicas"),
        Always("status.fullyLabeledReplicas", Number),
        Always("status.readyReplicas", Number),
        Always("status.availableReplicas", Number),
    ],
);

pub(super) const MACHINE_DEPLOYMENT: OldVersion = v1beta1(
    MachineDeployment::KIND,
    &[
        CLUSTER,
        DESIRED,
        REPLICAS,
        READY,
        ["Updated", "integer", ".status.updatedReplicas"],
        ["Unavailable", "integer", ".status.unavailableReplicas"],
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
                OnlyOld("progressDeadlineSeconds", integer),
                OnlyOld("revisionHistoryLimit", integer),
            ],
        ),
        Moved("status.deprecated.v1beta1.updatedReplicas", "status.updatedReplicas"),
        Moved("status.deprecated.v1beta1.unavailableReplicas", "status.unavailableReplicas"),
        Always("status.updatedReplicas", Number),
        Always("status.unavailableReplicas", Number),
        Always("status.readyReplicas", Number),
        Always("status.availableReplicas", Number),
    ],
)
.stashing();

pub(super) const MACHINE_POOL: OldVersion = v1beta1(
    MachinePool::KIND,
    &[CLUSTER, DESIRED, ["Replicas", "string", ".status.replicas"], PHASE, AGE, VERSION],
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
.stashing();

pub(super) const HEALTH_CHECK: OldVersion = v1beta1(
    MachineHealthCheck::KIND,
    &[
        CLUSTER,
        ["ExpectedMachines", "integer", ".status.expectedMachines"],
        ["MaxUnhealthy", "string", ".spec.maxUnhealthy"],
        ["CurrentHealthy", "integer", ".status.currentHealthy"],
        AGE,
    ],
    &[
        Optional("spec"),
        Within("spec", CHECKS),
        CONDITIONS,
        Strict("status.expectedMachines"),
        ZeroIsUnset("status.expectedMachines"),
        Always("status.expectedMachines", Number),
        Strict("status.currentHealthy"),
        ZeroIsUnset("status.currentHealthy"),
        Always("status.currentHealthy", Number),
        Strict("status.remediationsAllowed"),
        ZeroIsUnset("status.remediationsAllowed"),
        Always("status.remediationsAllowed", Number),
    ],
)
.stashing();

pub(super) const DRAIN_RULE: OldVersion = v1beta1(
    MachineDrainRule::KIND,
    &[["Behavior", "string", ".spec.drain.behavior"], ["Order", "string", ".spec.drain.order"], AGE],
    &[Strict("")],
);
