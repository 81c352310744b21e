//! What differs in each kind, and the steps that several share.

mod bootstrap;
mod cluster;
mod control_plane;
mod machines;
mod others;

use serde_json::{Value, json};

use super::OldVersion;
use super::form::Form::{Duration, TemplateRef};
use super::step::Step::{self, Each, Moved, Optional, Recast, Strict, Within};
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

const fn v1beta1(kind: Kind, columns: &'static [[&'static str; 3]], steps: &'static [Step]) -> OldVersion {
    OldVersion { kind, name: "v1beta1", steps, has_stash: false, columns }
}

impl OldVersion {
    const fn stashing(mut self) -> Self {
        self.has_stash = true;
        self
    }

    const fn alpha(mut self) -> Self {
        self.name = "v1alpha1";
        self
    }
}

const AGE: [&str; 3] = ["Age", "date", ".metadata.creationTimestamp"];
const PHASE: [&str; 3] = ["Phase", "string", ".status.phase"];

/// The two lists change places.
const CONDITIONS: Step = Within(
    "status",
    &[
        Strict("conditions"),
        Moved("conditions", "v1beta2.conditions"),
        Moved("deprecated.v1beta1.conditions", "conditions"),
    ],
);

const FAILURE: Step = Within(
    "status",
    &[
        Moved("deprecated.v1beta1.failureReason", "failureReason"),
        Moved("deprecated.v1beta1.failureMessage", "failureMessage"),
    ],
);

/// In the status of whatever counts Machines.
const COUNTERS: Step = Within(
    "",
    &[
        Strict("versions"),
        Moved("readyReplicas", "v1beta2.readyReplicas"),
        Moved("availableReplicas", "v1beta2.availableReplicas"),
        Moved("upToDateReplicas", "v1beta2.upToDateReplicas"),
        Moved("deprecated.v1beta1.readyReplicas", "readyReplicas"),
        Moved("deprecated.v1beta1.availableReplicas", "availableReplicas"),
    ],
);

/// In a Machine's spec, and in whatever leads to one.
const MACHINE_SETTINGS: Step = Within(
    "",
    &[
        Moved("deletion.nodeDrainTimeoutSeconds", "nodeDrainTimeout"),
        Recast("nodeDrainTimeout", Duration),
        Moved("deletion.nodeVolumeDetachTimeoutSeconds", "nodeVolumeDetachTimeout"),
        Recast("nodeVolumeDetachTimeout", Duration),
        Moved("deletion.nodeDeletionTimeoutSeconds", "nodeDeletionTimeout"),
        Recast("nodeDeletionTimeout", Duration),
        Strict("taints"),
    ],
);

const STRATEGY: Step = Within(
    "",
    &[
        Moved("rollout.strategy", "strategy"),
        Optional("strategy.type"),
        Moved("deletion.order", "strategy.rollingUpdate.deletePolicy"),
    ],
);

/// In a MachineHealthCheck's spec, or a topology's.
const CHECKS: &[Step] = &[
    Moved("checks.nodeStartupTimeoutSeconds", "nodeStartupTimeout"),
    Recast("nodeStartupTimeout", Duration),
    Moved("checks.unhealthyNodeConditions", "unhealthyConditions"),
    Each("unhealthyConditions", TIMEOUT),
    Moved("checks.unhealthyMachineConditions", "unhealthyMachineConditions"),
    Each("unhealthyMachineConditions", TIMEOUT),
    Strict("unhealthyMachineConditions"),
    Moved("remediation.triggerIf.unhealthyLessThanOrEqualTo", "maxUnhealthy"),
    Moved("remediation.triggerIf.unhealthyInRange", "unhealthyRange"),
    Moved("remediation.templateRef", "remediationTemplate"),
    Recast("remediationTemplate", TemplateRef),
];

const TIMEOUT: &[Step] = &[Moved("timeoutSeconds", "timeout"), Recast("timeout", Duration)];

fn text() -> Value {
    json!({"type": "string"})
}

fn text_up_to<const LENGTH: u32>() -> Value {
    json!({"type": "string", "minLength": 1, "maxLength": LENGTH})
}

fn integer() -> Value {
    json!({"type": "integer", "format": "int32"})
}
