//! The old version of KubeadmControlPlane and its template.

use serde_json::{Value, json};

use super::{AGE, CONDITIONS, COUNTERS, FAILURE, MACHINE_SETTINGS, bootstrap, column, v1beta1};
use crate::conversion::difference::Difference::{
    *, {self},
};
use crate::conversion::difference::ZeroValue::{False, Number};
use crate::conversion::representation::Representation::{Duration, ProviderRef};
use crate::conversion::{OldVersion, json_path};
use crate::{KubeadmControlPlane, KubeadmControlPlaneTemplate, Resource};

const MACHINE_TEMPLATE: &[Difference] = &[
    Moved("spec.infrastructureRef", "infrastructureRef"),
    OldFormat("infrastructureRef", ProviderRef),
    Moved("spec.readinessGates", "readinessGates"),
    Moved("spec.taints", "taints"),
    Moved("spec.deletion", "deletion"),
    MACHINE_SETTINGS,
];

const REMEDIATION: &[Difference] = &[
    Moved("minHealthyPeriodSeconds", "minHealthyPeriod"),
    OldFormat("minHealthyPeriod", Duration),
    Moved("retryPeriodSeconds", "retryPeriod"),
    ZeroIsUnset("retryPeriod"),
    AlwaysSet("retryPeriod", Number),
    OldFormat("retryPeriod", Duration),
];

const SPEC: &[Difference] = &[
    Within("kubeadmConfigSpec", bootstrap::SPEC),
    Required("kubeadmConfigSpec"),
    Custom { to_old: |spec| set_if_absent(spec, "kubeadmConfigSpec", json!({})), to_current: |_| {} },
    Within("machineTemplate", MACHINE_TEMPLATE),
    Moved("machineNaming", "machineNamingStrategy"),
    Moved("remediation", "remediationStrategy"),
    Within("remediationStrategy", REMEDIATION),
    Moved("rollout.after", "rolloutAfter"),
    Moved("rollout.before", "rolloutBefore"),
    Moved("rollout.strategy", "rolloutStrategy"),
    Optional("rolloutStrategy.type"),
    WithKeywords(
        "rolloutStrategy",
        || json!({"default": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1}}}),
    ),
];

const STATUS: &[Difference] = &[
    COUNTERS,
    Moved("deprecated.v1beta1.updatedReplicas", "updatedReplicas"),
    Moved("deprecated.v1beta1.unavailableReplicas", "unavailableReplicas"),
    Moved("lastRemediation.time", "lastRemediation.timestamp"),
    Moved("initialization.controlPlaneInitialized", "initialized"),
    ZeroIsUnset("initialized"),
    AlwaysSet("initialized", False),
    AlwaysSet("readyReplicas", Number),
    AlwaysSet("updatedReplicas", Number),
    AlwaysSet("unavailableReplicas", Number),
    OnlyOld("ready", || json!({"type": "boolean"})),
    Custom {
        to_old: |status| set_if_absent(status, "ready", json!(status["readyReplicas"].as_i64() > Some(0))),
        to_current: |_| {},
    },
];

fn set_if_absent(object: &mut Value, path: &str, default: Value) {
    if json_path::get_mut(object, path).is_none() {
        json_path::insert(object, path, default);
    }
}

pub(super) const CONTROL_PLANE: OldVersion = v1beta1(
    KubeadmControlPlane::KIND,
    &[
        column("Cluster", "string", r".metadata.labels['cluster\.x-k8s\.io/cluster-name']"),
        column("Initialized", "boolean", ".status.initialized"),
        column("API Server Available", "boolean", ".status.ready"),
        column("Desired", "integer", ".spec.replicas").wide(),
        column("Replicas", "integer", ".status.replicas"),
        column("Ready", "integer", ".status.readyReplicas"),
        column("Updated", "integer", ".status.updatedReplicas"),
        column("Unavailable", "integer", ".status.unavailableReplicas"),
        AGE,
        column("Version", "string", ".spec.version"),
    ],
    &[
        Optional("spec"),
        Within("spec", SPEC),
        CONDITIONS,
        FAILURE,
        AlwaysSet("status.replicas", Number),
        Within("status", STATUS),
    ],
)
.with_conversion_data();

/// The current schema requires the strategy's type, and no webhook sets defaults in a template.
fn default_strategy_type(spec: &mut Value) {
    if json_path::get_mut(spec, "rolloutStrategy").is_some() {
        set_if_absent(spec, "rolloutStrategy.type", "RollingUpdate".into());
    }
}

pub(super) const TEMPLATE: OldVersion = v1beta1(
    KubeadmControlPlaneTemplate::KIND,
    &[AGE],
    &[
        Required("spec.template.spec"),
        Within(
            "spec.template",
            &[Custom { to_old: |template| set_if_absent(template, "spec", json!({})), to_current: |_| {} }],
        ),
        Within(
            "spec.template.spec",
            &[Within("", SPEC), Custom { to_old: |_| {}, to_current: default_strategy_type }],
        ),
    ],
)
.with_conversion_data();
