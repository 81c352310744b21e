//! Tells whether the host of a deleted Machine may still join etcd.

use capstan_api::bootstrap::KubeadmConfigSpec;
use capstan_api::contract::ExternalLookup;
use capstan_api::{Machine, MetaExt, Timestamp};

use crate::control_plane::bootstrap::{self, Datastore};
use crate::control_plane::observed::{Observed, machines};

/// An annotation on a Machine: when its bootstrap token was deleted, or was found not to be Capstan's to delete.
pub(crate) const TOKEN_REVOKED_AT: &str = "capstan.cluster.x-k8s.io/token-revoked-at";
/// The minor version of Kubernetes from which kubeadm adds learners by default.
const FIRST_MINOR_WITH_LEARNERS: u64 = 29;

/// Whether the Machine is being deleted while its host may be running `kubeadm join`. The provider ID says nothing of
/// that, as some providers set it only once the host has joined.
pub(crate) fn may_be_joining(observed: &Observed, machine: &Machine) -> bool {
    let has_data = machine.spec.bootstrap.data_secret_name.is_some() || machine.spec.provider_id.is_some();
    if observed.datastore != Datastore::Stacked
        || !machine.metadata.is_deleting()
        || !has_data
        || machines::has_served(observed, machine)
    {
        return false;
    }
    if machines::has_pre_terminate_hook(observed, machine) {
        return true;
    }
    // The evidence that a host has served is deleted with its bootstrap object, so a released Machine needs other
    // evidence.
    let host = machines::with_objects(observed, machine).and_then(|owned| owned.infrastructure.as_ref());
    !matches!(host, Some(ExternalLookup::Absent(..)))
        && (machine.status.node_ref.is_none() || revoked_at(machine).is_some())
}

pub(crate) fn revoked_at(machine: &Machine) -> Option<Timestamp> {
    machine.metadata.annotation(TOKEN_REVOKED_AT)?.parse().ok()
}

/// Whether the host joins as a learner, and etcd admits only one learner, so that a placeholder keeps the host out. The
/// host reads its settings from the cluster, which may have those of the Machine's own config or those of the current
/// spec. So both must have kubeadm's defaults.
pub(crate) fn needs_learner_slot(observed: &Observed, machine: &Machine) -> bool {
    let own = machines::with_objects(observed, machine).and_then(machines::kubeadm_spec);
    let present = bootstrap::kubeadm_spec(&observed.control_plane.spec.bootstrap).ok().flatten();
    let has_defaults = |spec: &KubeadmConfigSpec| {
        let configuration = &spec.cluster_configuration;
        let mut flags = configuration.etcd.local.process.extra_args.iter();
        configuration.feature_gates.get("EtcdLearnerMode") != Some(&false)
            && !flags.any(|flag| flag.name.ends_with("max-learners") && flag.value != "1")
    };
    machines::version(machine).is_some_and(|version| version.minor >= FIRST_MINOR_WITH_LEARNERS)
        && own.iter().chain(&present).all(has_defaults)
}
