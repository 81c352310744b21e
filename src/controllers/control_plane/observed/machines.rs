//! Facts about the control plane's Machines that the other modules share.

use capstan_api::bootstrap::KubeadmConfigSpec;
use capstan_api::conditions::{ConditionState, ConditionStatus};
use capstan_api::names::{annotation, condition, label};
use capstan_api::version::{self, Version};
use capstan_api::{ControlPlane, Machine, MetaExt, ObjectMeta, ObjectRef, Resource};
use capstan_runtime::Precondition;
use serde::Deserialize;

use super::Observed;
use crate::control_plane::bootstrap::Datastore;
use crate::control_plane::condition_types::{self, HEALTHY};
use crate::control_plane::kind::ControlPlaneKind;
use crate::shared::replica::ObservedMachine;

/// Whether the Machine is this control plane's. Names are compared, because a restore from backup drops owner
/// references or leaves them with old UIDs.
pub(crate) fn belongs_to(machine: &Machine, control_plane: &ControlPlane, kind: &ControlPlaneKind) -> bool {
    match machine.metadata.controller() {
        Some(controller) => kind.owner.is_named_by(controller),
        None => match machine.metadata.label(label::CONTROL_PLANE_NAME) {
            Some(name) => name == name_label(control_plane),
            None => kind.is_kubeadm_control_plane() && is_standalone_kubeadm_machine(machine, control_plane),
        },
    }
}

/// A cluster that was built without a control plane object gets one when a KubeadmControlPlane adopts such Machines.
fn is_standalone_kubeadm_machine(machine: &Machine, control_plane: &ControlPlane) -> bool {
    let is_kubeadm = |config: &ObjectRef| *config == control_plane.spec.bootstrap.reference(&config.name);
    machine.metadata.label(label::CONTROL_PLANE).is_some()
        && machine.spec.bootstrap.config_ref.as_ref().is_some_and(is_kubeadm)
}

/// The value of the label `cluster.x-k8s.io/control-plane-name`.
pub(crate) fn name_label(control_plane: &ControlPlane) -> String {
    label::value_for(control_plane.metadata.name())
}

/// The names of the cluster's control-plane Machines that do not belong to this control plane.
pub(crate) fn foreign(observed: &Observed) -> Vec<&str> {
    let all = observed.other_machines.iter().map(|machine| &machine.metadata);
    all.filter(|metadata| metadata.label(label::CONTROL_PLANE).is_some()).map(MetaExt::name).collect()
}

/// Sets the labels that mark a Machine, or its infrastructure or bootstrap object, as this control plane's.
pub(crate) fn set_labels(metadata: &mut ObjectMeta, control_plane: &ControlPlane, cluster: &str) {
    metadata.set_label(label::CLUSTER_NAME, cluster);
    // Only the presence of this label has a meaning, so a value that someone else chose is kept.
    metadata.labels.get_or_insert_default().entry(label::CONTROL_PLANE.to_owned()).or_default();
    metadata.set_label(label::CONTROL_PLANE_NAME, &name_label(control_plane));
}

pub(crate) fn node_name(machine: &Machine) -> Option<&str> {
    machine.status.node_ref.as_ref().map(|node| node.name.as_str())
}

/// The version in the Machine's spec. Its API server runs that version, whichever version its kubelet has.
pub(crate) fn version(machine: &Machine) -> Option<Version> {
    version::parse(machine.spec.version.as_ref()?)
}

/// The spec of the Machine's KubeadmConfig, if that can be read.
pub(crate) fn kubeadm_spec(owned: &ObservedMachine) -> Option<KubeadmConfigSpec> {
    let spec = owned.bootstrap.as_ref()?.found()?.fields.0.get("spec");
    spec.map_or_else(|| Some(KubeadmConfigSpec::default()), |spec| KubeadmConfigSpec::deserialize(spec).ok())
}

pub(crate) fn has_pre_terminate_hook(observed: &Observed, machine: &Machine) -> bool {
    machine.metadata.annotation(observed.kind.hook).is_some()
}

/// Whether the Machine is being deleted and no longer has the control plane's pre-terminate hook. Its host can then be
/// destroyed at any moment.
pub(crate) fn is_released(observed: &Observed, machine: &Machine) -> bool {
    machine.metadata.is_deleting() && !has_pre_terminate_hook(observed, machine)
}

/// The Machine with its infrastructure and bootstrap objects.
pub(crate) fn with_objects<'a>(observed: &'a Observed, machine: &Machine) -> Option<&'a ObservedMachine> {
    observed.owned_machines.iter().find(|owned| owned.machine.metadata.name == machine.metadata.name)
}

/// Whether the Machine's API server has ever answered. The evidence is the expiry date on its bootstrap object, which
/// was read from that API server and survives a restore. A date that the Machine template supplies proves nothing.
pub(crate) fn has_served(observed: &Observed, machine: &Machine) -> bool {
    let config = with_objects(observed, machine).and_then(|owned| owned.bootstrap.as_ref()?.found());
    let given = &observed.control_plane.spec.machine_template.metadata.annotations;
    config.is_some_and(|config| config.metadata.annotation(annotation::CERTIFICATES_EXPIRY).is_some())
        && !given.contains_key(annotation::CERTIFICATES_EXPIRY)
}

/// Whether the Machine has taken part in the cluster, after which its version cannot be rolled back. With a stacked
/// etcd a Node is not enough, because the kubelet registers before the member joins.
pub(crate) fn has_joined(observed: &Observed, machine: &Machine) -> bool {
    machine.status.node_ref.is_some()
        && (observed.datastore != Datastore::Stacked
            || has_served(observed, machine)
            || machine.status.conditions.is_true(condition_types::ETCD_MEMBER))
}

/// A precondition that fails if the control plane has a Machine that this reconcile has not seen. It allows every
/// Machine that was seen, because a control plane of another kind can have the same name, and so its Machines the same
/// label.
pub(crate) fn confirm_no_unseen(observed: &Observed) -> Precondition {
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

/// The UIDs of all the cluster's Machines that this reconcile has seen.
pub(crate) fn seen_uids(observed: &Observed) -> Vec<String> {
    let seen = observed.machines().chain(observed.other_machines.iter().map(AsRef::as_ref));
    seen.map(|machine| machine.metadata.uid().to_owned()).collect()
}

/// Reads the UpToDate condition, so the Machine must come from `up_to_date::evaluate`.
pub(crate) fn is_outdated(machine: &Machine) -> bool {
    machine.status.conditions.state(condition::UP_TO_DATE).status == ConditionStatus::False
}

/// Combines the Machine's conditions of these types into one state.
pub(crate) fn combined_health<'a>(machine: &Machine, types: impl Iterator<Item = &'a str>) -> ConditionState {
    match machine.status.node_ref {
        Some(_) => ConditionState::all(
            HEALTHY,
            types.map(|r#type| (r#type, machine.status.conditions.state(r#type))),
        ),
        None => ConditionState::unknown(HEALTHY.unknown).with_message("Waiting for a Node"),
    }
}
