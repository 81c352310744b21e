//! How each kind's old versions differ from its current one. This file has the differences that several kinds share.

mod bootstrap;
mod cluster;
mod control_plane;
mod machines;
mod others;

use serde_json::{Value, json};

use super::difference::Difference::{self, Each, KeepsBounds, Moved, Optional, Represented, Within};
use super::representation::Representation::{Duration, TemplateRef};
use super::{Column, OldVersion};
use crate::Kind;

pub(super) static OLD_VERSIONS: [OldVersion; 19] = [
    cluster::CLUSTER,
    cluster::CLUSTER_CLASS,
    machines::MACHINE,
    machines::MACHINE_SET,
    machines::MACHINE_DEPLOYMENT,
    machines::MACHINE_POOL,
    machines::HEALTH_CHECK,
    machines::DRAIN_RULE,
    others::RESOURCE_SET,
    others::BINDING,
    others::ADDRESS,
    others::ALPHA_ADDRESS,
    others::CLAIM,
    others::ALPHA_CLAIM,
    others::EXTENSION,
    bootstrap::CONFIG,
    bootstrap::CONFIG_TEMPLATE,
    control_plane::CONTROL_PLANE,
    control_plane::TEMPLATE,
];

const fn v1beta1(kind: Kind, columns: &'static [Column], differences: &'static [Difference]) -> OldVersion {
    OldVersion { kind, name: "v1beta1", differences, has_conversion_data: false, columns }
}

impl OldVersion {
    const fn with_conversion_data(mut self) -> Self {
        self.has_conversion_data = true;
        self
    }

    const fn alpha(mut self) -> Self {
        self.name = "v1alpha1";
        self
    }
}

const fn column(name: &'static str, r#type: &'static str, path: &'static str) -> Column {
    Column { name, r#type, path, is_wide: false }
}

impl Column {
    const fn wide(mut self) -> Self {
        self.is_wide = true;
        self
    }
}

const AGE: Column = column("Age", "date", ".metadata.creationTimestamp");
const PHASE: Column = column("Phase", "string", ".status.phase");

/// v1beta1 has its own conditions in `status.conditions`, and the current ones in `status.v1beta2.conditions`.
const CONDITIONS: Difference = Within(
    "status",
    &[
        KeepsBounds("conditions"),
        Moved("conditions", "v1beta2.conditions"),
        Moved("deprecated.v1beta1.conditions", "conditions"),
    ],
);

const FAILURE: Difference = Within(
    "status",
    &[
        Moved("deprecated.v1beta1.failureReason", "failureReason"),
        Moved("deprecated.v1beta1.failureMessage", "failureMessage"),
    ],
);

/// The replica counters, in the status of each kind that counts Machines.
const COUNTERS: Difference = Within(
    "",
    &[
        KeepsBounds("versions"),
        Moved("readyReplicas", "v1beta2.readyReplicas"),
        Moved("availableReplicas", "v1beta2.availableReplicas"),
        Moved("upToDateReplicas", "v1beta2.upToDateReplicas"),
        Moved("deprecated.v1beta1.readyReplicas", "readyReplicas"),
        Moved("deprecated.v1beta1.availableReplicas", "availableReplicas"),
    ],
);

/// The deletion timeouts and taints, in a Machine's spec and in each template, class and topology that sets them.
const MACHINE_SETTINGS: Difference = Within(
    "",
    &[
        Moved("deletion.nodeDrainTimeoutSeconds", "nodeDrainTimeout"),
        Represented("nodeDrainTimeout", Duration),
        Moved("deletion.nodeVolumeDetachTimeoutSeconds", "nodeVolumeDetachTimeout"),
        Represented("nodeVolumeDetachTimeout", Duration),
        Moved("deletion.nodeDeletionTimeoutSeconds", "nodeDeletionTimeout"),
        Represented("nodeDeletionTimeout", Duration),
        KeepsBounds("taints"),
    ],
);

const STRATEGY: Difference = Within(
    "",
    &[
        Moved("rollout.strategy", "strategy"),
        Optional("strategy.type"),
        Moved("deletion.order", "strategy.rollingUpdate.deletePolicy"),
    ],
);

/// The health-check settings, in a MachineHealthCheck's spec, a class or a topology.
const CHECKS: &[Difference] = &[
    Moved("checks.nodeStartupTimeoutSeconds", "nodeStartupTimeout"),
    Represented("nodeStartupTimeout", Duration),
    Moved("checks.unhealthyNodeConditions", "unhealthyConditions"),
    Each("unhealthyConditions", TIMEOUT),
    Moved("checks.unhealthyMachineConditions", "unhealthyMachineConditions"),
    Each("unhealthyMachineConditions", TIMEOUT),
    KeepsBounds("unhealthyMachineConditions"),
    Moved("remediation.triggerIf.unhealthyLessThanOrEqualTo", "maxUnhealthy"),
    Moved("remediation.triggerIf.unhealthyInRange", "unhealthyRange"),
    Moved("remediation.templateRef", "remediationTemplate"),
    Represented("remediationTemplate", TemplateRef),
];

const TIMEOUT: &[Difference] = &[Moved("timeoutSeconds", "timeout"), Represented("timeout", Duration)];

fn text() -> Value {
    json!({"type": "string"})
}

fn text_up_to<const LENGTH: u32>() -> Value {
    json!({"type": "string", "minLength": 1, "maxLength": LENGTH})
}

fn integer() -> Value {
    json!({"type": "integer", "format": "int32"})
}
