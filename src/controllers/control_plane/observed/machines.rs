//! Which Machines are the control plane's, and what it keeps on them.

use capstan_api::bootstrap::KubeadmConfigSpec;
use capstan_api::names::{annotation, label};
use capstan_api::version::{self, Version};
use capstan_api::{ControlPlane, Machine, MetaExt, ObjectMeta, ObjectRef, Resource};
use capstan_runtime::Precondition;
use serde::Deserialize;

use super::Observed;
use crate::control_plane::bootstrap::Datastore;
use crate::control_plane::condition_types::{self, HEALTHY};
use crate::control_plane::kind::Face;
use crate::shared::replica::Member;
use capstan_api::conditions::{ConditionState, ConditionStatus};
use capstan_api::names::condition;

/// A restore drops owners or leaves them with old UIDs, so names decide.
pub(crate) fn belongs(machine: &Machine, control_plane: &ControlPlane, face: &Face) -> bool {
    match machine.metadata.controller() {
        Some(controller) => face.owner.is_named_by(controller),
        None => match machine.metadata.label(label::CONTROL_PLANE_NAME) {
            Some(name) => name == name_label(control_plane),
            None => face.is_upstreams() && is_made_by_hand(machine, control_plane),
        },
    }
}

/// Putting a KubeadmControlPlane over such Machines is how a cluster that was built without one gets one.
fn is_made_by_hand(machine: &Machine, control_plane: &ControlPlane) -> bool {
    let is_kubeadm = |config: &ObjectRef| *config == control_plane.spec.bootstrap.reference(&config.name);
    machine.metadata.label(label::CONTROL_PLANE).is_some()
        && machine.spec.bootstrap.config_ref.as_ref().is_some_and(is_kubeadm)
}

pub(crate) fn name_label(control_plane: &ControlPlane) -> String {
    label::value_for(control_plane.metadata.name())
}

/// Names of the cluster's control-plane Machines that are someone else's.
pub(crate) fn strangers(observed: &Observed) -> Vec<&str> {
    let all = observed.other_machines.iter().map(|machine| &machine.metadata);
    all.filter(|metadata| metadata.label(label::CONTROL_PLANE).is_some()).map(MetaExt::name).collect()
}

/// Sets the labels that mark a Machine, or a part of one, as this control plane's.
pub(crate) fn set_labels(metadata: &mut ObjectMeta, control_plane: &ControlPlane, cluster: &str) {
    metadata.set_label(label::CLUSTER_NAME, cluster);
    // Only its presence has a meaning, so a value that someone else chose stays.
    metadata.labels.get_or_insert_default().entry(label::CONTROL_PLANE.to_owned()).or_default();
    metadata.set_label(label::CONTROL_PLANE_NAME, &name_label(control_plane));
}

pub(crate) fn node_name(machine: &Machine) -> Option<&str> {
    machine.status.node_ref.as_ref().map(|node| node.name.as_str())
}

/// What the Machine was made to run. Its API server is of that version, whatever its kubelet is.
pub(crate) fn version(machine: &Machine) -> Option<Version> {
    version::parse(machine.spec.version.as_ref()?)
}

/// The spec of the Machine's KubeadmConfig, if that can be read.
pub(crate) fn kubeadm_spec(member: &Member) -> Option<KubeadmConfigSpec> {
    let spec = member.bootstrap.as_ref()?.found()?.fields.0.get("spec");
    spec.map_or_else(|| Some(KubeadmConfigSpec::default()), |spec| KubeadmConfigSpec::deserialize(spec).ok())
}

pub(crate) fn has_hook(observed: &Observed, machine: &Machine) -> bool {
    machine.metadata.annotation(observed.face.hook).is_some()
}

/// It is being deleted, and the control plane has no hold on it.
pub(crate) fn is_let_go(observed: &Observed, machine: &Machine) -> bool {
    machine.metadata.is_deleting() && !has_hook(observed, machine)
}

/// The Machine with its infrastructure and bootstrap objects.
pub(crate) fn with_parts<'a>(observed: &'a Observed, machine: &Machine) -> Option<&'a Member> {
    observed.members.iter().find(|member| member.machine.metadata.name == machine.metadata.name)
}

/// Its certificate's date has been read, so its API server has answered. This record outlasts a restore.
pub(crate) fn has_served(observed: &Observed, machine: &Machine) -> bool {
    let config = with_parts(observed, machine).and_then(|member| member.bootstrap.as_ref()?.found());
    let given = &observed.control_plane.spec.machine_template.metadata.annotations;
    config.is_some_and(|config| config.metadata.annotation(annotation::CERTIFICATES_EXPIRY).is_some())
        && !given.contains_key(annotation::CERTIFICATES_EXPIRY)
}

/// Whether it has taken part in the cluster, so that there is no way back from its version. A kubelet registers its
/// Node before that.
pub(crate) fn has_run(observed: &Observed, machine: &Machine) -> bool {
    machine.status.node_ref.is_some()
        && (observed.datastore != Datastore::Stacked
            || has_served(observed, machine)
            || machine.status.conditions.is_true(condition_types::ETCD_MEMBER))
}

/// Fails if the control plane has a Machine that the pass has not seen. One of another kind
/// can have the same name, and so its Machines the same label.
pub(crate) fn confirm_no_more(observed: &Observed) -> Precondition {
    let (namespace, name) =
        (observed.control_plane.metadata.key().namespace, name_label(&observed.control_plane));
    Precondition::none_labelled_besides(
        &Machine::KIND,
        &namespace,
        label::CONTROL_PLANE_NAME,
        &name,
        seen_uids(observed),
    )
}

/// Of all the cluster's Machines that the pass has seen.
pub(crate) fn seen_uids(observed: &Observed) -> Vec<String> {
    let seen = observed.machines().chain(observed.other_machines.iter().map(AsRef::as_ref));
    seen.map(|machine| machine.metadata.uid().to_owned()).collect()
}

/// For a Machine from [`judge`].
pub(crate) fn is_outdated(machine: &Machine) -> bool {
    machine.status.conditions.state(condition::UP_TO_DATE).status == ConditionStatus::False
}

pub(crate) fn combined_health<'a>(machine: &Machine, types: impl Iterator<Item = &'a str>) -> ConditionState {
    match machine.status.node_ref {
        Some(_) => ConditionState::all(
            HEALTHY,
            types.map(|r#type| (r#type, machine.status.conditions.state(r#type))),
        ),
        None => ConditionState::unknown(HEALTHY.unknown).with_message("Waiting for a Node"),
    }
}
