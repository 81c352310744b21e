//! The types of the conditions that this controller sets, apart from those that other controllers share.

use capstan_api::conditions::Reasons;
use capstan_workload::Component;

use super::bootstrap::Datastore;
use super::kind::Face;

// Conditions of the control plane.
pub(super) const INITIALIZED: &str = "Initialized";
pub(super) const CERTIFICATES_AVAILABLE: &str = "CertificatesAvailable";
pub(super) const ETCD_HEALTHY: &str = "EtcdClusterHealthy";
pub(super) const COMPONENTS_HEALTHY: &str = "ControlPlaneComponentsHealthy";

// Conditions of its Machines.
pub(super) const ETCD_MEMBER: &str = "EtcdMemberHealthy";
pub(super) const ETCD_POD: &str = "EtcdPodHealthy";
pub(super) const API_SERVER: &str = "APIServerPodHealthy";
/// Only a KubeadmControlPlane's Machines have this. It holds up nothing but their Ready condition.
pub(super) const NODE_ROLE: &str = "NodeKubeadmLabelsAndTaintsSet";
pub(super) const COMPONENTS: [(&str, Component); 3] = [
    (API_SERVER, Component::ApiServer),
    ("ControllerManagerPodHealthy", Component::ControllerManager),
    ("SchedulerPodHealthy", Component::Scheduler),
];
pub(super) const HEALTHY: Reasons = Reasons { yes: "Healthy", no: "NotHealthy", unknown: "HealthUnknown" };

pub(super) fn pods(datastore: Datastore) -> impl Iterator<Item = (&'static str, Component)> {
    let etcd = (datastore == Datastore::Stacked).then_some((ETCD_POD, Component::Etcd));
    COMPONENTS.into_iter().filter(move |_| datastore.is_kubeadm()).chain(etcd)
}

/// The conditions that [`judge`] sets.
pub(super) fn types(datastore: Datastore) -> impl Iterator<Item = &'static str> {
    pods(datastore).map(|(r#type, _)| r#type).chain((datastore == Datastore::Stacked).then_some(ETCD_MEMBER))
}

pub(super) fn role_type(face: &Face) -> Option<&'static str> {
    face.is_upstreams().then_some(NODE_ROLE)
}
