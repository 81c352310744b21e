//! How each kind's old versions differ from its current one. This file has the differences that several kinds share.
//!
//! Each list turns the current version into the old one, step by step:
//!
//! - `Moved(current_path, old_path)`: the old version has the field elsewhere.
//! - `OldFormat(old_path, format)`: the old version writes the value differently, such as a duration instead of seconds.
//! - `Within(path, steps)` and `Each(path, steps)`: the steps apply inside an object, or to each item of a list. With an
//!   empty path, `Within` only groups steps.
//! - `OldSchemaKeepsBounds(path)`: old schemas have no limits on lengths and counts, except for such a field.

mod bootstrap;
mod cluster;
mod control_plane;
mod machines;
mod others;

use serde_json::{Value, json};

use super::difference::Difference::{self, Each, Moved, OldFormat, OldSchemaKeepsBounds, Optional, Within};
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
        OldSchemaKeepsBounds("conditions"),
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
        OldSchemaKeepsBounds("versions"),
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
        OldFormat("nodeDrainTimeout", Duration),
        Moved("deletion.nodeVolumeDetachTimeoutSeconds", "nodeVolumeDetachTimeout"),
        OldFormat("nodeVolumeDetachTimeout", Duration),
        Moved("deletion.nodeDeletionTimeoutSeconds", "nodeDeletionTimeout"),
        OldFormat("nodeDeletionTimeout", Duration),
        OldSchemaKeepsBounds("taints"),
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
    OldFormat("nodeStartupTimeout", Duration),
    Moved("checks.unhealthyNodeConditions", "unhealthyConditions"),
    Each("unhealthyConditions", TIMEOUT),
    Moved("checks.unhealthyMachineConditions", "unhealthyMachineConditions"),
    Each("unhealthyMachineConditions", TIMEOUT),
    OldSchemaKeepsBounds("unhealthyMachineConditions"),
    Moved("remediation.triggerIf.unhealthyLessThanOrEqualTo", "maxUnhealthy"),
    Moved("remediation.triggerIf.unhealthyInRange", "unhealthyRange"),
    Moved("remediation.templateRef", "remediationTemplate"),
    OldFormat("remediationTemplate", TemplateRef),
];

const TIMEOUT: &[Difference] = &[Moved("timeoutSeconds", "timeout"), OldFormat("timeout", Duration)];

fn string_schema() -> Value {
    json!({"type": "string"})
}

fn bounded_string_schema<const LENGTH: u32>() -> Value {
    json!({"type": "string", "minLength": 1, "maxLength": LENGTH})
}

fn int32_schema() -> Value {
    json!({"type": "integer", "format": "int32"})
}
