//! What the controllers of restores and rotations need to know of a control plane, whichever of the two kinds it has.

use std::sync::Arc;

use capstan_api::bootstrap::KubeadmConfigSpec;
use capstan_api::conditions::first_cause;
use capstan_api::names::condition;
use capstan_api::{Cluster, ControlPlane, Kind, Machine, MetaExt, caching, version};
use capstan_runtime::{View, Wait};

use super::bootstrap::{self, kubeadm_config};
use super::kind;

/// A control plane that Capstan runs with kubeadm.
pub(crate) struct KubeadmCluster {
    pub control_plane: Arc<ControlPlane>,
    pub kind: Kind,
    pub spec: KubeadmConfigSpec,
    /// All of the cluster's control-plane Machines.
    pub machines: Vec<Arc<Machine>>,
}

impl KubeadmCluster {
    pub(crate) const REQUIREMENT: &str = "a KubeadmControlPlane, or a ControlPlane that uses kubeadm";

    /// `None` if the Cluster has no such control plane.
    pub(crate) async fn observe(view: &View, cluster: &Cluster) -> Result<Option<Self>, Wait> {
        let Some((control_plane, kind)) = kind::find(view, cluster).await? else { return Ok(None) };
        let Ok(Some(spec)) = bootstrap::kubeadm_spec(&control_plane.spec.bootstrap) else { return Ok(None) };
        let machines = view.find(caching::control_plane_machines(cluster.metadata.key())).await?;
        Ok(Some(Self { control_plane, kind: kind.api_kind, spec, machines }))
    }

    /// Whether it has as many Machines as it should, and all are Available.
    pub(crate) fn is_whole(&self) -> bool {
        let is_serving = |it: &Arc<Machine>| {
            !it.metadata.is_deleting() && it.status.conditions.is_true(condition::AVAILABLE)
        };
        i32::try_from(self.machines.len()).is_ok_and(|count| count >= self.control_plane.desired_replicas())
            && self.machines.iter().all(is_serving)
    }

    /// Whether one host's API server verifies a certificate of another control-plane host's kubelet. By default it does not: a kubelet
    /// signs in only to its own host, and its serving certificate is not checked.
    pub(crate) fn verifies_other_kubelets(&self) -> bool {
        const FIRST_MINOR_WITH_LOCAL_KUBELETS: u64 = 31;
        let configuration = &self.spec.cluster_configuration;
        version::parse(&self.control_plane.spec.version)
            .is_none_or(|it| it.minor < FIRST_MINOR_WITH_LOCAL_KUBELETS)
            || configuration.feature_gates.get(kubeadm_config::LOCAL_KUBELET_GATE) == Some(&false)
            || configuration
                .api_server
                .component
                .process
                .extra_args
                .iter()
                .any(|flag| flag.name == "kubelet-certificate-authority")
    }

    /// What the control plane says that it is doing, as a sentence to follow another. It may be empty.
    pub(crate) fn progress(&self) -> String {
        let conditions = &self.control_plane.status.conditions;
        let activities =
            [condition::PAUSED, condition::ROLLING_OUT, condition::SCALING_UP, condition::SCALING_DOWN];
        let activity = activities.into_iter().map(|r#type| conditions.state(r#type)).find(|it| it.is_true());
        match first_cause(&activity.unwrap_or_else(|| conditions.state(condition::READY)).message) {
            message if message.is_empty() => message,
            message => format!(". {}: {message}", self.kind.name),
        }
    }
}
