//! The types of the conditions that this controller sets, apart from those that other controllers share.

use capstan_api::conditions::Reasons;
use capstan_workload::Component;

use super::bootstrap::Datastore;
use super::kind::ControlPlaneKind;

// Conditions of the control plane.
pub(super) const INITIALIZED: &str = "Initialized";
pub(super) const CERTIFICATES_AVAILABLE: &str = "CertificatesAvailable";
pub(super) const ETCD_HEALTHY: &str = "EtcdClusterHealthy";
pub(super) const COMPONENTS_HEALTHY: &str = "ControlPlaneComponentsHealthy";

// Conditions of its Machines.
pub(super) const ETCD_MEMBER: &str = "EtcdMemberHealthy";
pub(super) const ETCD_POD: &str = "EtcdPodHealthy";
pub(super) const API_SERVER: &str = "APIServerPodHealthy";
/// Only a KubeadmControlPlane's Machines have this condition. It is one of their readiness gates, and no safety check
/// reads it.
pub(super) const NODE_ROLE: &str = "NodeKubeadmLabelsAndTaintsSet";
/// The static Pods other than etcd, each with the condition that reports on it.
pub(super) const COMPONENTS: [(&str, Component); 3] = [
    (API_SERVER, Component::ApiServer),
    ("ControllerManagerPodHealthy", Component::ControllerManager),
    ("SchedulerPodHealthy", Component::Scheduler),
];
pub(super) const HEALTHY: Reasons = Reasons { yes: "Healthy", no: "NotHealthy", unknown: "HealthUnknown" };

/// The static Pods that each Machine runs, each with the condition that reports on it.
pub(super) fn static_pods(datastore: Datastore) -> impl Iterator<Item = (&'static str, Component)> {
    let etcd = (datastore == Datastore::Stacked).then_some((ETCD_POD, Component::Etcd));
    COMPONENTS.into_iter().filter(move |_| datastore.is_kubeadm()).chain(etcd)
}

/// The conditions that report on a Machine's static Pods and on its etcd member.
pub(super) fn machine_health(datastore: Datastore) -> impl Iterator<Item = &'static str> {
    static_pods(datastore)
        .map(|(r#type, _)| r#type)
        .chain((datastore == Datastore::Stacked).then_some(ETCD_MEMBER))
}

pub(super) fn node_role(kind: &ControlPlaneKind) -> Option<&'static str> {
    kind.is_kubeadm_control_plane().then_some(NODE_ROLE)
}
