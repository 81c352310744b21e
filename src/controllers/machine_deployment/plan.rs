//! Takes one step of a rollout, or deletes the deployment's sets.

use std::collections::BTreeSet;

use capstan_api::conditions::{ConditionState, name_some};
use capstan_api::contract::ExternalLookup;
use capstan_api::names::{annotation, condition, finalizer, label};
use capstan_api::{Machine, MachineDeployment, MachineSet, MetaExt, Owner, Resource, Timestamp};
use capstan_runtime::{Plan, Precondition, Verb, WaitingFor, Write, intent};

use super::sizing::{self, Course, Group, Member};
use super::{Held, Observed, ownership, sets, status};
use crate::machine_set::ranking;
use crate::shared::disruption::{self, Cause, Permit};
use crate::shared::preflight::{self, Candidate};
use crate::shared::{machine_summary, replica, restore};

pub(super) fn plan(observed: &Observed) -> Plan<MachineDeployment> {
    let deployment = &*observed.deployment;
    let mut plan = Plan::new(deployment);
    plan.debounce_for(observed.sets.iter().map(|held| held.machines.len()).sum());
    if let Some(after) = deployment.spec.rollout.after.as_ref().filter(|after| after.0 > observed.now) {
        plan.requeue_at(after.0);
    }
    let (deleting, obstacle) = match deployment.metadata.is_deleting() {
        true => (Some(delete(observed, &mut plan)), None),
        false => (None, take_up(observed, &mut plan)),
    };
    pass_on_time_limits(observed, &mut plan);
    adopt_templates(observed, &mut plan);
    status::report(observed, deleting, obstacle, &mut plan);
    restore::report(deployment, ownership::awaited(observed).as_ref(), observed.now, &mut plan);
    plan
}

pub(super) fn current(observed: &Observed) -> Option<usize> {
    current_set(&observed.deployment, observed.sets.iter().map(|held| &*held.set), observed.now)
}

/// The position of the set that has the deployment's template. Of several, the largest, so that the fewest Machines
/// are replaced.
pub fn current_set<'a>(
    deployment: &MachineDeployment,
    sets: impl Iterator<Item = &'a MachineSet>,
    now: Timestamp,
) -> Option<usize> {
    let matching = sets.enumerate().filter(|(_, set)| {
        !set.metadata.is_deleting() && !deployment.update_for(set, now).needs_replacement()
    });
    matching.max_by_key(|(_, set)| set.spec.desired_replicas()).map(|(index, _)| index)
}

/// Returns what keeps the deployment from doing as its spec says.
fn take_up(observed: &Observed, plan: &mut Plan<MachineDeployment>) -> Option<ConditionState> {
    let spec = &observed.deployment.spec;
    let blocked = |plan: &mut Plan<MachineDeployment>, wait: WaitingFor, reason: &str, message: String| {
        plan.wait(wait, &message);
        Some(ConditionState::yes(reason).with_message(message))
    };
    let name = &spec.set.cluster_name;
    plan.object.metadata.add_finalizer(finalizer::MACHINE_DEPLOYMENT);
    if plan.object.metadata.label(label::TOPOLOGY_OWNED).is_some() {
        plan.object.metadata.add_finalizer(finalizer::TOPOLOGY_DEPLOYMENT);
    }
    plan.object.metadata.set_label(label::CLUSTER_NAME, name);
    let Some(cluster) = &observed.cluster else {
        return blocked(
            plan,
            WaitingFor::Cluster,
            "ClusterDoesNotExist",
            format!("Cluster {name} does not exist"),
        );
    };
    if cluster.metadata.is_deleting() {
        return blocked(
            plan,
            WaitingFor::Cluster,
            "ClusterDeleting",
            format!("Cluster {name} is being deleted"),
        );
    }
    Owner::of(&**cluster).add_to(&mut plan.object.metadata);
    if let Some((field, problem)) = spec.problem() {
        return blocked(plan, WaitingFor::ValidSpec, "InvalidSpec", format!("{field} {problem}"));
    }
    if let Some(message) = ownership::ambiguity(observed) {
        return blocked(plan, WaitingFor::ValidSpec, "OwnershipAmbiguous", message);
    }

    let unusable = unusable_template(observed);
    for adoption in ownership::adoptions(observed) {
        plan.write_independently([adoption]);
    }
    let is_checked = cluster.status.conditions.is_true(condition::TAKE_OVER_HELD);
    // No old Machine is given up for a new one that cannot be made.
    let is_paused = spec.paused == Some(true) || unusable.is_some();
    let hold = disruption::check_take_over_hold(Some(cluster));
    // A held Cluster may still grow, once its check has run.
    let permit = match cause_of_disruption(observed) {
        Some(cause) => disruption::request(Some(cluster), cause).map(Some),
        None if is_checked => Ok(None),
        None => hold.clone().map(|()| None),
    };
    if let Some(wait) = ownership::awaited(observed) {
        plan.wait(wait.reason, wait);
    } else if let Some(held) = observed.sets.iter().find(|held| !has_caught_up(held)) {
        let name = held.set.metadata.name();
        plan.wait(WaitingFor::FreshCache, format!("MachineSet {name} has not acted on its spec yet"));
    } else {
        match permit {
            Ok(permit) => step(observed, is_paused || hold.is_err(), permit.as_ref(), plan),
            Err(wait) => {
                plan.wait(wait.reason, &wait);
                return is_checked
                    .then(|| ConditionState::yes(condition::TAKE_OVER_HELD).with_message(wait.message));
            }
        }
    }
    blocked(plan, WaitingFor::Infrastructure, "TemplateUnusable", unusable?)
}

/// A set gives its own templates to the Cluster. Those of a deployment that is paused or blocked have no set, and
/// `clusterctl move` would leave them behind.
fn adopt_templates(observed: &Observed, plan: &mut Plan<MachineDeployment>) {
    let makes_set = plan.writes().any(|write| matches!(write.verb, Verb::Apply { uid: None, .. }));
    if makes_set || current(observed).is_some() || observed.deployment.metadata.is_deleting() {
        return;
    }
    if let Some(cluster) = observed.cluster.as_ref().filter(|cluster| !cluster.metadata.is_deleting()) {
        for template in &observed.templates {
            plan.write_independently(replica::adopt_template(template, cluster));
        }
    }
}

/// Why the next step may remove Machines, if it may. The deployment asks the gate before it resizes any set, because a
/// set that was lowered and then refused would keep its Machines, and so could not be raised again.
fn cause_of_disruption(observed: &Observed) -> Option<Cause> {
    let current = current(observed);
    let sets = || observed.sets.iter().map(|held| &*held.set);
    let others = sets().enumerate().filter(|(index, _)| Some(*index) != current).map(|(_, set)| set);
    let outdated: Vec<&MachineSet> = others.filter(|set| set.spec.desired_replicas() > 0).collect();
    if current.is_none() || !outdated.is_empty() {
        let updates = outdated.iter().map(|set| observed.deployment.update_for(set, observed.now));
        let fields: BTreeSet<&'static str> =
            updates.flat_map(|update| update.replaced_fields().to_vec()).collect();
        return Some(Cause::Rollout(fields.into_iter().collect()));
    }
    let replicas: usize = sets().map(|set| set.spec.desired_replicas()).sum();
    (replicas > observed.deployment.spec.set.desired_replicas()).then_some(Cause::ScaleDown)
}

fn unusable_template(observed: &Observed) -> Option<String> {
    observed.templates.iter().find_map(|template| match template {
        ExternalLookup::Found(found) if found.kind.name.ends_with("Template") => None,
        ExternalLookup::Found(found) => Some(format!("{} is not a template", found.title())),
        ExternalLookup::Absent(kind, key) => Some(format!("{} {} does not exist", kind.name, key.name)),
        ExternalLookup::Unusable(unusable) => Some(unusable.message.clone()),
    })
}

/// Why a Machine of the new template could not join the cluster now.
pub(super) fn failing_preflight(observed: &Observed) -> Option<String> {
    let candidate = Candidate {
        spec: &observed.deployment.spec.set.template.spec,
        parent: &observed.deployment.metadata,
        bootstrap_template: observed
            .templates
            .get(1)
            .and_then(ExternalLookup::found)
            .map(|found| &found.metadata),
        cluster: observed.cluster.as_deref(),
        control_plane: observed.control_plane.as_ref(),
        checks: &observed.checks,
    };
    preflight::check(&candidate).err().map(|wait| wait.message)
}

/// A shorter limit is how a user ends a drain that holds a deletion up.
fn pass_on_time_limits(observed: &Observed, plan: &mut Plan<MachineDeployment>) {
    for Held { set, .. } in observed.sets.iter().filter(|held| held.set.metadata.is_deleting()) {
        let mut wanted = MachineSet::clone(set);
        wanted.spec.template.spec.deletion.clone_from(&observed.deployment.spec.set.template.spec.deletion);
        plan.write_independently(Write::edit(&**set, &wanted));
    }
}

/// Until then a pass over the set may still be creating or deleting Machines for an earlier count.
fn has_caught_up(Held { set, .. }: &Held) -> bool {
    let paused = set
        .status
        .conditions
        .get(condition::PAUSED)
        .filter(|_| set.status.conditions.is_true(condition::PAUSED));
    let seen = set.status.observed_generation.max(paused.and_then(|paused| paused.observed_generation));
    seen == set.metadata.generation || set.metadata.is_deleting()
}

/// `permit` is the gate's consent to a rollout or a scale-down, if one is due.
fn step(observed: &Observed, is_held: bool, permit: Option<&Permit>, plan: &mut Plan<MachineDeployment>) {
    let deployment = &*observed.deployment;
    let mut sets: Vec<MachineSet> = observed.sets.iter().map(|held| (*held.set).clone()).collect();
    let mut groups: Vec<Group> = observed.sets.iter().map(group).collect();
    let mut current = current(observed);
    let others = sets.iter().enumerate().filter(|(index, _)| Some(*index) != current);
    let next_revision = others.map(|(_, set)| set.revision()).max().unwrap_or_default().saturating_add(1);
    let mut revision =
        current.map_or(deployment.revision().saturating_add(1), |index| sets[index].revision());
    revision = revision.max(next_revision);
    if current.is_none() && !is_held {
        current = Some(sets.len());
        sets.push(sets::successor(observed, revision));
        groups.push(Group { can_grow: true, ..Group::default() });
    }
    let Some(newest) = current.or(groups.iter().rposition(|group| group.can_grow)) else { return };
    let course = match (is_held, deployment.spec.is_on_delete()) {
        (true, _) => Course::Wait(newest),
        (false, true) => Course::OnDelete(newest),
        (false, false) => Course::Roll(newest),
    };
    if let Some(index) = current {
        for metadata in [&mut sets[index].metadata, &mut plan.object.metadata] {
            metadata.set_annotation(annotation::REVISION, &revision.to_string());
        }
    }

    let desired = deployment.spec.set.desired_replicas();
    let mut bounds = deployment.spec.rolling_update_bounds().unwrap_or_default();
    if failing_preflight(observed).is_some() {
        bounds.unavailable = 0;
    }
    let mut sizes = sizing::sizes(&groups, course, desired, bounds);
    let (mut resizing, mut retirements) = (Vec::new(), Vec::new());
    if groups.iter().map(|group| group.replicas).eq(sizes.iter().copied()) {
        let size = |groups: &[Group]| sizing::sizes(groups, course, desired, bounds);
        sizes = pass_over_marks(observed, &groups, size, &mut resizing);
    }
    // Those that shrink come first. A set that grows may need their room, and a marked Machine must not be forgotten.
    // Old sets that keep their size come last, where a write that is refused holds up no resizing.
    let mut order: Vec<usize> =
        (0..sets.len()).filter(|&index| !sets[index].metadata.is_deleting()).collect();
    order.sort_by_key(|&index| {
        let (size, before) = (sizes[index], groups[index].replicas);
        (size >= before, size == before && Some(index) != current)
    });
    for index in order {
        let (set, group) = (&sets[index], &groups[index]);
        let is_old = !is_held && Some(index) != current;
        if is_old && group.replicas == 0 && group.members.is_empty() {
            retirements.push(retirement(set));
            continue;
        }
        let mut wanted = sets::declared(deployment, set, sizes[index]);
        for (key, value) in [
            (annotation::DESIRED_REPLICAS, desired.to_string()),
            (annotation::MAX_REPLICAS, (desired + bounds.surge).to_string()),
            (annotation::DISABLE_MACHINE_CREATE, (is_old && deployment.spec.is_on_delete()).to_string()),
        ] {
            wanted.metadata.set_annotation(key, &value);
        }
        if index < observed.sets.len() {
            let resize =
                Write::apply_to(sets::FIELD_MANAGER, &MachineSet::KIND, &set.metadata, intent(&wanted));
            resizing.push(match permit {
                Some(permit) if sizes[index] < group.replicas => permit.authorize(resize),
                _ => resize,
            });
        } else {
            let create = Write::apply_new(sets::FIELD_MANAGER, &MachineSet::KIND, intent(&wanted));
            resizing.push(create.requiring([confirm_no_other_set(observed)]));
            plan.normal_event("SuccessfulCreate", format!("Created MachineSet {}", set.metadata.name()));
        }
    }
    plan.write_independently(resizing);
    for retirement in retirements {
        plan.write_independently(retirement);
    }
}

/// A set gives up a marked Machine first. If that one is available and cannot be spared, it would shield those that
/// are down, and so stall the rollout. They are marked too, which puts them ahead of it. Returns the sizes.
fn pass_over_marks(
    observed: &Observed,
    groups: &[Group],
    size: impl Fn(&[Group]) -> Vec<usize>,
    writes: &mut Vec<Write>,
) -> Vec<usize> {
    let mut reordered = groups.to_vec();
    let is_settled = |group: &Group| group.members.len() == group.replicas;
    for group in reordered.iter_mut().filter(|group| is_settled(group)) {
        group.members.sort_by_key(|member| member.is_available);
    }
    let mut sizes = size(&reordered);
    for ((held, group), size) in observed.sets.iter().zip(groups).zip(&mut sizes) {
        let down = ranked(held).into_iter().filter(|machine| !member(machine).is_available);
        let down: Vec<&Machine> = down.take(group.replicas.saturating_sub(*size)).collect();
        *size = group.replicas - down.len();
        for Machine { metadata, .. } in down {
            let mut marked = metadata.clone();
            marked
                .annotations
                .get_or_insert_default()
                .entry(annotation::DELETE_MACHINE.to_owned())
                .or_default();
            writes.extend(Write::edit_metadata(&Machine::KIND, metadata, &marked));
        }
    }
    sizes
}

fn ranked(Held { set, machines }: &Held) -> Vec<&Machine> {
    ranking::ranked(set, machines.iter().map(AsRef::as_ref))
}

fn member(machine: &Machine) -> Member {
    Member {
        is_deleting: machine.metadata.is_deleting(),
        is_marked: machine.metadata.annotation(annotation::DELETE_MACHINE).is_some(),
        is_available: machine_summary::verdict(machine, condition::AVAILABLE).is_true(),
    }
}

fn group(held: &Held) -> Group {
    let (set, members) = (&held.set, ranked(held).into_iter().map(member));
    let is_staying = !set.metadata.is_deleting();
    let sized_for = set.metadata.annotation(annotation::DESIRED_REPLICAS).filter(|_| is_staying);
    Group {
        replicas: if is_staying { set.spec.desired_replicas() } else { 0 },
        members: members.collect(),
        sized_for: sized_for.and_then(|text| text.parse().ok()),
        can_grow: is_staying,
    }
}

/// Deleting a set deletes its Machines, so the server is asked whether it really has none.
fn retirement(set: &MachineSet) -> Vec<Write> {
    let key = set.metadata.key();
    let is_empty = Precondition::none_labelled(
        &Machine::KIND,
        &key.namespace,
        label::SET_NAME,
        &label::value_for(&key.name),
    );
    Write::all_requiring([is_empty], Write::delete_unchanged(&MachineSet::KIND, &set.metadata))
}

/// Fails if the deployment has a set that the cache lacks.
fn confirm_no_other_set(observed: &Observed) -> Precondition {
    let key = observed.deployment.metadata.key();
    let sets = observed.sets.iter().map(|held| &held.set).chain(&observed.other_sets);
    let known = sets.map(|set| set.metadata.uid().to_owned()).collect();
    Precondition::none_labelled_besides(
        &MachineSet::KIND,
        &key.namespace,
        label::DEPLOYMENT_NAME,
        &key.name,
        known,
    )
}

/// Returns the Deleting condition.
fn delete(observed: &Observed, plan: &mut Plan<MachineDeployment>) -> ConditionState {
    let own = &observed.deployment.metadata;
    // `kubectl delete --cascade=orphan` leaves the sets to the garbage collector, which only takes their owner off.
    if observed.sets.is_empty() || own.has_finalizer("orphan") {
        if own.has_finalizer(finalizer::MACHINE_DEPLOYMENT) {
            let sets = observed.sets.iter().map(|held| &held.set).chain(&observed.other_sets);
            let left = sets.filter(|set| {
                set.metadata.label(label::DEPLOYMENT_NAME) == Some(own.name()) && !set.metadata.is_deleting()
            });
            let left: Vec<&str> = left.map(|set| set.metadata.name()).collect();
            if !left.is_empty() {
                plan.warning_event(
                    "Orphaned",
                    format!("Left {} running with no owner", name_some("MachineSet", &left)),
                );
            }
            plan.require([confirm_no_other_set(observed)]);
            plan.object.metadata.remove_finalizer(finalizer::MACHINE_DEPLOYMENT);
        }
        plan.object.metadata.remove_finalizer(finalizer::TOPOLOGY_DEPLOYMENT);
        return ConditionState::yes(condition::DELETING).with_message("Deletion completed");
    }
    let sets = observed.sets.iter().map(|held| &held.set.metadata);
    for set in sets.clone() {
        plan.write_independently(Write::delete_unchanged(&MachineSet::KIND, set));
    }
    let names: Vec<&str> = sets.map(MetaExt::name).collect();
    let message = format!("Waiting for {} to be deleted", name_some("MachineSet", &names));
    plan.wait(WaitingFor::Deletion, &message);
    ConditionState::yes(condition::DELETING).with_message(message)
}
