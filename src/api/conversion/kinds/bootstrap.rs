//! KubeadmConfig and its template.

use serde_json::{Value, json};

use super::{AGE, CONDITIONS, FAILURE, text, text_up_to, v1beta1};
use crate::Resource;
use crate::bootstrap::{KubeadmConfig, KubeadmConfigTemplate};
use crate::conversion::form::Form::{Arguments, Duration};
use crate::conversion::step::Step::{self, *};
use crate::conversion::step::Zero::False;
use crate::conversion::{OldVersion, tree};

/// The old versions embed kubeadm's own objects.
const TYPE_META: Step = Within("", &[OnlyOld("apiVersion", text), OnlyOld("kind", text)]);

const COMPONENT: &[Step] =
    &[Recast("extraArgs", Arguments), Each("extraVolumes", &[ZeroIsUnset("readOnly")])];

const CLUSTER_CONFIGURATION: &[Step] = &[
    TYPE_META,
    Within("apiServer", COMPONENT),
    Within("controllerManager", COMPONENT),
    Within("scheduler", COMPONENT),
    Recast("etcd.local.extraArgs", Arguments),
    OnlyOld("clusterName", text_up_to::<63>),
    OnlyOld("kubernetesVersion", text_up_to::<256>),
    OnlyOld("networking.dnsDomain", text_up_to::<253>),
    OnlyOld("networking.podSubnet", text_up_to::<1024>),
    OnlyOld("networking.serviceSubnet", text_up_to::<1024>),
    Strict("certificateValidityPeriodDays"),
    Strict("caCertificateValidityPeriodDays"),
];

const NODE: &[Step] = &[TYPE_META, Recast("nodeRegistration.kubeletExtraArgs", Arguments)];

const CONTROL_PLANE_TIMEOUT: &str = "clusterConfiguration.apiServer.timeoutForControlPlane";
const INIT_TIMEOUT: &str = "initConfiguration.timeouts.controlPlaneComponentHealthCheckSeconds";
const JOIN_TIMEOUT: &str = "joinConfiguration.timeouts.controlPlaneComponentHealthCheckSeconds";

pub(super) const SPEC: &[Step] = &[
    Special { down: |_| {}, up: share_timeout },
    Moved(INIT_TIMEOUT, CONTROL_PLANE_TIMEOUT),
    Recast(CONTROL_PLANE_TIMEOUT, Duration),
    OnlyCurrent("initConfiguration.timeouts"),
    Moved("joinConfiguration.timeouts.tlsBootstrapSeconds", "joinConfiguration.discovery.timeout"),
    Recast("joinConfiguration.discovery.timeout", Duration),
    OnlyCurrent("joinConfiguration.timeouts"),
    Within("clusterConfiguration", CLUSTER_CONFIGURATION),
    Within("initConfiguration", NODE),
    Each(
        "initConfiguration.bootstrapTokens",
        &[Moved("ttlSeconds", "ttl"), Recast("ttl", Duration), Without("token", &["minLength", "maxLength"])],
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
            Always("layout", False),
            Without("", &["x-kubernetes-validations"]),
            Strict("diskLayout"),
            Without("diskLayout", &["x-kubernetes-list-type"]),
        ],
    ),
    Each("mounts", &[Without("", &["maxItems"])]),
    ZeroIsUnset("ignition.containerLinuxConfig.strict"),
    OnlyOld("useExperimentalRetryJoin", || json!({"type": "boolean"})),
];

/// One old timeout was for both `kubeadm init` and `kubeadm join`.
fn share_timeout(spec: &mut Value) {
    if let Some(seconds) = tree::get_mut(spec, INIT_TIMEOUT).cloned() {
        tree::insert(spec, JOIN_TIMEOUT, seconds);
    }
}

pub(super) const CONFIG: OldVersion = v1beta1(
    KubeadmConfig::KIND,
    &[["Cluster", "string", r".metadata.labels['cluster\.x-k8s\.io/cluster-name']"], AGE],
    &[
        Within("spec", SPEC),
        CONDITIONS,
        FAILURE,
        Moved("status.initialization.dataSecretCreated", "status.ready"),
        ZeroIsUnset("status.ready"),
        Always("status.ready", False),
    ],
)
.stashing();

pub(super) const CONFIG_TEMPLATE: OldVersion =
    v1beta1(KubeadmConfigTemplate::KIND, &[AGE], &[Within("spec.template.spec", SPEC)]).stashing();
