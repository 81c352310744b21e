//! Finds the hosts that have yet to get a stage's certificates.

use std::collections::{BTreeMap, BTreeSet};

use capstan_api::conditions::{first_cause, name_some};
use capstan_api::fleet::RotationStage;
use capstan_api::names::{annotation, condition, label};
use capstan_api::pki::lacks_certificates;
use capstan_api::{Machine, MachineDeployment, MachineSet, MetaExt, ObjectMeta, Resource, Timestamp};

use super::state::State;
use super::{Subject, Workload};

/// What keeps the control plane from having finished the stage, if anything does.
pub(super) fn control_plane_blocker(subject: &Subject, state: &State) -> Option<String> {
    let (control_plane, mark) = (&subject.control_plane, state.mark());
    let mut names = Vec::from_iter(control_plane.machines.iter().map(|machine| machine.metadata.name()));
    names.retain(|name| subject.configs.get(*name).is_none_or(|config| lacks_certificates(&mark, config)));
    if !names.is_empty() {
        return Some(format!(
            "Waiting for {} to be replaced{}",
            name_some("Machine", &names),
            control_plane.progress()
        ));
    }
    (!control_plane.is_whole()).then(|| {
        format!("Waiting for every control-plane Machine to be Available{}", control_plane.progress())
    })
}

/// A line for each thing that keeps the workers from having finished the stage.
pub(super) fn worker_blockers(
    subject: &Subject,
    workload: &Workload,
    state: &State,
    since: Timestamp,
) -> Vec<String> {
    let mark = state.mark();
    // A host that the rotation has never replaced needs nothing when that is reverted.
    let is_old = |it: &ObjectMeta| {
        state.stage != RotationStage::UndoTrust
            && it.creation_timestamp.as_ref().is_none_or(|created| created.0 < since)
            && it.annotation(annotation::CERTIFICATES) != Some(&mark)
    };
    let mut unfinished: BTreeMap<&str, (&MachineDeployment, usize)> = BTreeMap::new();
    let (mut replaced_nodes, mut joining): (BTreeSet<&str>, Vec<&str>) = Default::default();
    for machine in &subject.machines {
        let node = machine.status.node_ref.as_ref().map(|node| node.name.as_str());
        if machine.metadata.label(label::CONTROL_PLANE).is_some() {
            replaced_nodes.extend(node);
        } else if let Some((set, deployment)) = parents(subject, machine) {
            replaced_nodes.extend(node);
            if node.is_none() || lacks_certificates(&mark, &set.metadata) {
                unfinished.entry(deployment.metadata.name()).or_insert((deployment, 0)).1 += 1;
            }
        } else if node.is_none() && is_old(&machine.metadata) {
            joining.push(machine.metadata.name());
        }
    }

    let mut blockers = Vec::from_iter(
        unfinished.into_values().map(|(deployment, count)| deployment_blocker(deployment, count)),
    );
    let others =
        workload.nodes.iter().map(|node| &node.metadata).filter(|it| !replaced_nodes.contains(it.name()));
    let old_nodes = Vec::from_iter(others.filter(|it| is_old(it)).map(MetaExt::name));
    if !old_nodes.is_empty() {
        blockers.push(format!(
            "Only you can replace {}, which no MachineDeployment has. If you update a host by hand, annotate its Node with {}={mark}",
            name_some("Node", &old_nodes),
            annotation::CERTIFICATES
        ));
    }
    if !joining.is_empty() {
        blockers
            .push(format!("{} may be joining with the earlier certificates", name_some("Machine", &joining)));
    }
    blockers
}

/// A token in a Secret never renews itself, and stops working in the next stage.
pub(super) fn token_blocker(workload: &Workload, since: Timestamp) -> Option<String> {
    let old = workload
        .token_secrets
        .iter()
        .filter(|it| it.creation_timestamp.as_ref().is_none_or(|created| created.0 < since));
    let keys = Vec::from_iter(old.map(|it| it.key().to_string()));
    let secrets = name_some("Secret", &Vec::from_iter(keys.iter().map(String::as_str)));
    (!keys.is_empty()).then(|| format!("The next stage would refuse the ServiceAccount token in {secrets}: delete each, and create it again"))
}

fn parents<'a>(subject: &'a Subject, machine: &Machine) -> Option<(&'a MachineSet, &'a MachineDeployment)> {
    let owner = machine.metadata.owner_of_kind(&MachineSet::KIND)?;
    let set = subject.sets.iter().find(|set| set.metadata.name() == owner.name)?;
    let owner = set.metadata.owner_of_kind(&MachineDeployment::KIND)?;
    Some((set, subject.deployments.iter().find(|deployment| deployment.metadata.name() == owner.name)?))
}

fn deployment_blocker(deployment: &MachineDeployment, count: usize) -> String {
    let (spec, conditions) = (&deployment.spec, &deployment.status.conditions);
    let cause = if spec.paused == Some(true) || conditions.is_true(condition::PAUSED) {
        ". It is paused".to_owned()
    } else if conditions.is_true(condition::ROLLOUT_WAITING) {
        format!(". {}", first_cause(&conditions.state(condition::ROLLOUT_WAITING).message))
    } else if spec.is_on_delete() {
        ". Its strategy is OnDelete, so you have to delete them".to_owned()
    } else {
        String::new()
    };
    format!(
        "Machines of MachineDeployment {} that have yet to be replaced, or to join: {count}{cause}",
        deployment.metadata.name()
    )
}
