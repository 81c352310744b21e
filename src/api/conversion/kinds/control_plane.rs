//! KubeadmControlPlane and its template.

use serde_json::{Value, json};

use super::{AGE, CONDITIONS, COUNTERS, FAILURE, MACHINE_SETTINGS, bootstrap, v1beta1};
use crate::conversion::form::Form::{Duration, ProviderRef};
use crate::conversion::step::Step::{self, *};
use crate::conversion::step::Zero::{False, Number};
use crate::conversion::{OldVersion, tree};
use crate::{KubeadmControlPlane, KubeadmControlPlaneTemplate, Resource};

const MACHINE_TEMPLATE: &[Step] = &[
    Moved("spec.infrastructureRef", "infrastructureRef"),
    Recast("infrastructureRef", ProviderRef),
    Moved("spec.readinessGates", "readinessGates"),
    Moved("spec.taints", "taints"),
    Moved("spec.deletion", "deletion"),
    MACHINE_SETTINGS,
];

const REMEDIATION: &[Step] = &[
    Moved("minHealthyPeriodSeconds", "minHealthyPeriod"),
    Recast("minHealthyPeriod", Duration),
    Moved("retryPeriodSeconds", "retryPeriod"),
    ZeroIsUnset("retryPeriod"),
    Always("retryPeriod", Number),
    Recast("retryPeriod", Duration),
];

const SPEC: &[Step] = &[
    Within("kubeadmConfigSpec", bootstrap::SPEC),
    Required("kubeadmConfigSpec"),
    Special { down: |spec| give(spec, "kubeadmConfigSpec", json!({})), up: |_| {} },
    Within("machineTemplate", MACHINE_TEMPLATE),
    Moved("machineNaming", "machineNamingStrategy"),
    Moved("remediation", "remediationStrategy"),
    Within("remediationStrategy", REMEDIATION),
    Moved("rollout.after", "rolloutAfter"),
    Moved("rollout.before", "rolloutBefore"),
    Moved("rollout.strategy", "rolloutStrategy"),
    Optional("rolloutStrategy.type"),
    With(
        "rolloutStrategy",
        || json!({"default": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1}}}),
    ),
];

const STATUS: &[Step] = &[
    COUNTERS,
    Moved("deprecated.v1beta1.updatedReplicas", "updatedReplicas"),
    Moved("deprecated.v1beta1.unavailableReplicas", "unavailableReplicas"),
    Moved("lastRemediation.time", "lastRemediation.timestamp"),
    Moved("initialization.controlPlaneInitialized", "initialized"),
    ZeroIsUnset("initialized"),
    Always("initialized", False),
    Always("readyReplicas", Number),
    Always("updatedReplicas", Number),
    Always("unavailableReplicas", Number),
    OnlyOld("ready", || json!({"type": "boolean"})),
    Special {
        down: |status| give(status, "ready", json!(status["readyReplicas"].as_i64() > Some(0))),
        up: |_| {},
    },
];

fn give(object: &mut Value, path: &str, default: Value) {
    if tree::get_mut(object, path).is_none() {
        tree::insert(object, path, default);
    }
}

pub(super) const CONTROL_PLANE: OldVersion = v1beta1(
    KubeadmControlPlane::KIND,
    &[
        ["Cluster", "string", r".metadata.labels['cluster\.x-k8s\.io/cluster-name']"],
        ["Initialized", "boolean", ".status.initialized"],
        ["API Server Available", "boolean", ".status.ready"],
        ["+Desired", "integer", ".spec.replicas"],
        ["Replicas", "integer", ".status.replicas"],
        ["Ready", "integer", ".status.readyReplicas"],
        ["Updated", "integer", ".status.updatedReplicas"],
        ["Unavailable", "integer", ".status.unavailableReplicas"],
        AGE,
        ["Version", "string", ".spec.version"],
    ],
    &[
        Optional("spec"),
        Within("spec", SPEC),
        CONDITIONS,
        FAILURE,
        Always("status.replicas", Number),
        Within("status", STATUS),
    ],
)
.stashing();

/// No webhook defaults a template, and today's schema requires the type.
fn name_strategy(spec: &mut Value) {
    if tree::get_mut(spec, "rolloutStrategy").is_some() {
        give(spec, "rolloutStrategy.type", "RollingUpdate".into());
    }
}

pub(super) const TEMPLATE: OldVersion = v1beta1(
    KubeadmControlPlaneTemplate::KIND,
    &[AGE],
    &[
        Required("spec.template.spec"),
        Within(
            "spec.template",
            &[Special { down: |template| give(template, "spec", json!({})), up: |_| {} }],
        ),
        Within("spec.template.spec", &[Within("", SPEC), Special { down: |_| {}, up: name_strategy }]),
    ],
)
.stashing();
