//! Finds the hosts that have yet to get a stage's certificates.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use capstan_api::conditions::{first_cause, name_some};
use capstan_api::fleet::RotationStage;
use capstan_api::names::{annotation, condition, label};
use capstan_api::pki::lacks_certificates;
use capstan_api::{Machine, MachineDeployment, MachineSet, MetaExt, ObjectMeta, Resource, Timestamp};

use super::state::State;
use super::{Subject, Workload};

/// What keeps the control plane from having finished the stage, if anything does.
pub(super) fn control_plane_blocker(subject: &Subject, state: &State) -> Option<String> {
    let (control_plane, mark) = (&subject.control_plane, state.control_plane_mark());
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
    // When a rotation is taken back, only the hosts that have joined during it trust the new CAs.
    let outdated: Range<Timestamp> = match state.began_at.get(&RotationStage::UndoTrust) {
        Some(reverted_at) => began_at(state, RotationStage::Trust)..*reverted_at,
        None => Timestamp::MIN..since,
    };
    let is_old =
        |it: &ObjectMeta| it.creation_timestamp.as_ref().is_none_or(|created| outdated.contains(&created.0));
    let mut unfinished: BTreeMap<&str, (&MachineDeployment, usize)> = BTreeMap::new();
    // Both have the names of Nodes. A Machine that has none stands under its own name.
    let (mut rolled_out, mut old_hosts): (BTreeSet<&str>, BTreeSet<&str>) = Default::default();
    for machine in &subject.machines {
        let node = machine.status.node_ref.as_ref().map(|node| node.name.as_str());
        match parents(subject, machine) {
            _ if machine.metadata.label(label::CONTROL_PLANE).is_some() => rolled_out.extend(node),
            Some((set, deployment)) if node.is_none() || lacks_certificates(&mark, &set.metadata) => {
                rolled_out.extend(node);
                unfinished.entry(deployment.metadata.name()).or_insert((deployment, 0)).1 += 1;
            }
            Some((set, _)) if set.metadata.annotation(annotation::CERTIFICATES) == Some(&mark) => {
                rolled_out.extend(node)
            }
            // Its Node may be newer than its host, if someone has deleted that.
            _ if is_old(&machine.metadata) => old_hosts.extend([node.unwrap_or(machine.metadata.name())]),
            _ => {}
        }
    }
    for node in workload.nodes.iter().map(|node| &node.metadata) {
        if node.annotation(annotation::CERTIFICATES) == Some(&mark) {
            old_hosts.remove(node.name());
        } else if is_old(node) && !rolled_out.contains(node.name()) {
            old_hosts.insert(node.name());
        }
    }

    let mut blockers = Vec::from_iter(
        unfinished.into_values().map(|(deployment, count)| deployment_blocker(deployment, count)),
    );
    if !old_hosts.is_empty() {
        blockers.push(format!(
            "Only you can replace {}, which no rollout reaches. If you update a host by hand, annotate its Node with {}={mark}",
            name_some("Node", &Vec::from_iter(old_hosts)),
            annotation::CERTIFICATES
        ));
    }
    blockers
}

fn began_at(state: &State, stage: RotationStage) -> Timestamp {
    // Creation times are rounded down to whole seconds.
    let second = state.began_at.get(&stage).and_then(|time| Timestamp::from_second(time.as_second()).ok());
    second.unwrap_or(Timestamp::MIN)
}

/// A token in a Secret never renews itself, and stops working in the next stage.
pub(super) fn token_blocker(workload: &Workload, state: &State, since: Timestamp) -> Option<String> {
    let from = if state.stage == RotationStage::UndoSign {
        began_at(state, RotationStage::Sign)
    } else {
        Timestamp::MIN
    };
    let is_old = |it: &&ObjectMeta| {
        it.creation_timestamp.as_ref().is_none_or(|created| (from..since).contains(&created.0))
    };
    let old = workload.token_secrets.iter().filter(is_old);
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
    } else if let Some(state) = [condition::BLOCKED, condition::ROLLOUT_WAITING]
        .map(|it| conditions.state(it))
        .iter()
        .find(|it| it.is_true())
    {
        format!(". {}", first_cause(&state.message))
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
