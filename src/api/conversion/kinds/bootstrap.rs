//! The old version of KubeadmConfig and its template.

use serde_json::{Value, json};

use super::{AGE, CONDITIONS, FAILURE, bounded_string_schema, column, string_schema, v1beta1};
use crate::Resource;
use crate::bootstrap::{KubeadmConfig, KubeadmConfigTemplate};
use crate::conversion::difference::Difference::{
    *, {self},
};
use crate::conversion::difference::ZeroValue::False;
use crate::conversion::representation::Representation::{Arguments, Duration};
use crate::conversion::{OldVersion, json_path};

/// The old versions embed kubeadm's own objects.
const TYPE_META: Difference =
    Within("", &[OnlyOld("apiVersion", string_schema), OnlyOld("kind", string_schema)]);

const COMPONENT: &[Difference] =
    &[OldFormat("extraArgs", Arguments), Each("extraVolumes", &[ZeroIsUnset("readOnly")])];

const CLUSTER_CONFIGURATION: &[Difference] = &[
    TYPE_META,
    Within("apiServer", COMPONENT),
    Within("controllerManager", COMPONENT),
    Within("scheduler", COMPONENT),
    OldFormat("etcd.local.extraArgs", Arguments),
    OnlyOld("clusterName", bounded_string_schema::<63>),
    OnlyOld("kubernetesVersion", bounded_string_schema::<256>),
    OnlyOld("networking.dnsDomain", bounded_string_schema::<253>),
    OnlyOld("networking.podSubnet", bounded_string_schema::<1024>),
    OnlyOld("networking.serviceSubnet", bounded_string_schema::<1024>),
    OldSchemaKeepsBounds("certificateValidityPeriodDays"),
    OldSchemaKeepsBounds("caCertificateValidityPeriodDays"),
];

const NODE: &[Difference] = &[TYPE_META, OldFormat("nodeRegistration.kubeletExtraArgs", Arguments)];

const CONTROL_PLANE_TIMEOUT: &str = "clusterConfiguration.apiServer.timeoutForControlPlane";
const INIT_TIMEOUT: &str = "initConfiguration.timeouts.controlPlaneComponentHealthCheckSeconds";
const JOIN_TIMEOUT: &str = "joinConfiguration.timeouts.controlPlaneComponentHealthCheckSeconds";

pub(super) const SPEC: &[Difference] = &[
    Custom { to_old: |_| {}, to_current: copy_timeout_to_join },
    Moved(INIT_TIMEOUT, CONTROL_PLANE_TIMEOUT),
    OldFormat(CONTROL_PLANE_TIMEOUT, Duration),
    OnlyCurrent("initConfiguration.timeouts"),
    Moved("joinConfiguration.timeouts.tlsBootstrapSeconds", "joinConfiguration.discovery.timeout"),
    OldFormat("joinConfiguration.discovery.timeout", Duration),
    OnlyCurrent("joinConfiguration.timeouts"),
    Within("clusterConfiguration", CLUSTER_CONFIGURATION),
    Within("initConfiguration", NODE),
    Each(
        "initConfiguration.bootstrapTokens",
        &[
            Moved("ttlSeconds", "ttl"),
            OldFormat("ttl", Duration),
            WithoutKeywords("token", &["minLength", "maxLength"]),
        ],
    ),
    Within("joinConfiguration", NODE),
    Within(
        "joinConfiguration.discovery",
        &[
            ZeroIsUnset("bootstrapToken.unsafeSkipCAVerification"),
            ZeroIsUnset("file.kubeConfig.cluster.insecureSkipTLSVerify"),
            ZeroIsUnset("file.kubeConfig.user.exec.provideClusterInfo"),
        ],
    ),
    Each("files", &[ZeroIsUnset("append")]),
    Each(
        "diskSetup.partitions",
        &[
            Required("layout"),
            AlwaysSet("layout", False),
            WithoutKeywords("", &["x-kubernetes-validations"]),
            OldSchemaKeepsBounds("diskLayout"),
            WithoutKeywords("diskLayout", &["x-kubernetes-list-type"]),
        ],
    ),
    Each("mounts", &[WithoutKeywords("", &["maxItems"])]),
    ZeroIsUnset("ignition.containerLinuxConfig.strict"),
    OnlyOld("useExperimentalRetryJoin", || json!({"type": "boolean"})),
];

/// Copies the init timeout to the join timeout, because the old version has one for both `kubeadm init` and `kubeadm
/// join`.
fn copy_timeout_to_join(spec: &mut Value) {
    if let Some(seconds) = json_path::get_mut(spec, INIT_TIMEOUT).cloned() {
        json_path::insert(spec, JOIN_TIMEOUT, seconds);
    }
}

pub(super) const CONFIG: OldVersion = v1beta1(
    KubeadmConfig::KIND,
    &[column("Cluster", "string", r".metadata.labels['cluster\.x-k8s\.io/cluster-name']"), AGE],
    &[
        Within("spec", SPEC),
        CONDITIONS,
        FAILURE,
        Moved("status.initialization.dataSecretCreated", "status.ready"),
        ZeroIsUnset("status.ready"),
        AlwaysSet("status.ready", False),
    ],
)
.with_conversion_data();

pub(super) const CONFIG_TEMPLATE: OldVersion =
    v1beta1(KubeadmConfigTemplate::KIND, &[AGE], &[Within("spec.template.spec", SPEC)])
        .with_conversion_data();
