//! Which Machines are the control plane's, and what it keeps on them.

use super::{Face, Observed};
use crate::api::names::label;
use crate::api::{ControlPlane, Machine, MetaExt, ObjectMeta, Resource};
use crate::controllers::replica::Member;
use crate::runtime::{Plan, Write};

/// A restore drops owners or leaves them with old UIDs, so names decide.
pub(super) fn belongs(machine: &Machine, control_plane: &ControlPlane, face: &Face) -> bool {
    match machine.metadata.controller() {
        Some(controller) => face.owner.is_named_by(controller),
        None => machine.metadata.label(label::CONTROL_PLANE_NAME) == Some(&name_label(control_plane)),
    }
}

pub(super) fn name_label(control_plane: &ControlPlane) -> String {
    label::value_for(control_plane.metadata.name())
}

/// Names of the cluster's control-plane Machines that are someone else's.
pub(super) fn strangers(observed: &Observed) -> Vec<&str> {
    let all = observed.other_machines.iter().map(|machine| &machine.metadata);
    all.filter(|metadata| metadata.label(label::CONTROL_PLANE).is_some()).map(MetaExt::name).collect()
}

/// Sets the labels that mark a Machine, or a part of one, as this control plane's.
pub(super) fn set_labels(metadata: &mut ObjectMeta, control_plane: &ControlPlane, cluster: &str) {
    metadata.set_label(label::CLUSTER_NAME, cluster);
    // Only its presence has a meaning, so a value that someone else chose stays.
    metadata.labels.get_or_insert_default().entry(label::CONTROL_PLANE.to_owned()).or_default();
    metadata.set_label(label::CONTROL_PLANE_NAME, &name_label(control_plane));
}

pub(super) fn adopt(observed: &Observed, plan: &mut Plan<ControlPlane>) {
    plan.writes.extend(observed.members.iter().filter_map(|member| adoption(observed, &member.machine)));
}

fn adoption(observed: &Observed, machine: &Machine) -> Option<Write> {
    let mut wanted = machine.metadata.clone();
    set_labels(&mut wanted, &observed.control_plane, &machine.spec.cluster_name);
    observed.face.owner.add_to(&mut wanted);
    Write::edit_metadata(&Machine::KIND, &machine.metadata, &wanted).filter(|_| !wanted.is_deleting())
}

/// Writes the statuses in `judged`, which has a Machine for each member.
pub(super) fn report(observed: &Observed, judged: &[Machine], plan: &mut Plan<ControlPlane>) {
    for (Member { machine, .. }, wanted) in observed.members.iter().zip(judged) {
        // An adoption changes the version that would guard this write.
        if !machine.metadata.is_deleting() && adoption(observed, machine).is_none() {
            plan.write(Write::edit_status(&**machine, wanted));
        }
    }
}

/// A live read that stops the plan if the control plane has a Machine. One of another kind can have the same name,
/// and so its Machines the same label.
pub(super) fn confirm_none(observed: &Observed) -> Write {
    let (namespace, name) =
        (observed.control_plane.metadata.key().namespace, name_label(&observed.control_plane));
    let others = observed.other_machines.iter().map(|machine| machine.metadata.uid().to_owned()).collect();
    Write::confirm_none_besides(&Machine::KIND, &namespace, label::CONTROL_PLANE_NAME, &name, others)
}
