//! A topology's writes, and the Cluster's TopologyReconciled condition.

use capstan_api::conditions::{ConditionState, ObservedAt, Severity};
use capstan_api::names::condition::{TAKE_OVER_HELD, TOPOLOGY_RECONCILED};
use capstan_api::names::{annotation, field_manager, label};
use capstan_api::{
    Cluster, MachineDeployment, MachinePool, MachinePoolSpec, MetaExt, ObjectMeta, ObjectRef, Resource,
    Timestamp, Update, UpgradeStep,
};
use capstan_runtime::{FieldConflict, Outcome, Plan, Wait, WaitingFor, Write};
use serde::Deserialize;

use super::conflicts::Conflicts;
use super::observe::{Change, Goal, Observed, Obstacle};
use crate::shared::disruption::{self, Cause};

pub(super) const FAILED: &str = "ReconcileFailed";
pub(super) const CLASS_MISSING: &str = "ClusterClassNotReconciled";
pub(super) const CLASS_PAUSED: &str = "ClusterClassPaused";
pub(super) const UNREADABLE: &str = "ObjectUnreadable";
pub(super) const SUCCEEDED: &str = "ReconcileSucceeded";
const CREATING: &str = "ClusterCreating";
const MAX_NOTES: usize = 10;
const MAX_STEPS: usize = 32;

/// A restored Cluster has no status, so this tells objects that are still to be made from those still to be restored.
pub(super) fn is_creating(cluster: &Cluster) -> bool {
    cluster.status.conditions.state(TOPOLOGY_RECONCILED).reason == CREATING
}

pub(super) fn label(cluster: &mut ObjectMeta) {
    let name = cluster.name().to_owned();
    cluster.set_label(label::CLUSTER_NAME, &name);
    cluster.set_label(label::TOPOLOGY_OWNED, "");
}

pub(super) fn plan(observed: &Observed, conflicts: &Conflicts) -> Plan<Cluster> {
    let cluster = &*observed.cluster;
    let (mut plan, observed_at) = (Plan::new(cluster), ObservedAt::new(&cluster.metadata, observed.now));
    match &observed.goal {
        None => {
            if let Err(wait) = disruption::check_take_over_hold(Some(cluster)) {
                plan.wait(wait.reason, &wait);
                // Most checks pass at once, and are no news.
                if cluster.status.conditions.is_true(TAKE_OVER_HELD) {
                    report_failure(&mut plan.object, TAKE_OVER_HELD, &wait.message, observed_at);
                }
            }
        }
        Some(Ok(goal)) => pursue(cluster, goal, conflicts, observed_at, &mut plan),
        // No event tells when a request that failed would succeed.
        Some(Err(obstacle)) if obstacle.wait.reason == WaitingFor::FreshCache => {
            report_failure(&mut plan.object, obstacle.reason, &obstacle.wait.message, observed_at);
            plan.outcome = Outcome::Failed(obstacle.wait.message.clone());
        }
        Some(Err(obstacle)) => {
            announce_missing_template(cluster, obstacle, &mut plan);
            report_failure(&mut plan.object, obstacle.reason, &obstacle.wait.message, observed_at);
            plan.wait(obstacle.wait.reason, &obstacle.wait);
        }
    }
    plan.debounce_for(observed.held.sets.iter().map(|set| set.spec.desired_replicas()).sum());
    plan
}

/// For a Cluster whose own objects cannot all be read.
pub(super) fn while_unreadable(cluster: &Cluster, wait: Wait, now: Timestamp) -> Plan<Cluster> {
    let mut plan = Plan::new(cluster);
    report_failure(&mut plan.object, UNREADABLE, &wait.message, ObservedAt::new(&cluster.metadata, now));
    plan.wait(wait.reason, wait);
    plan
}

/// A new Cluster's templates may simply come later in its manifest, which is no news.
fn announce_missing_template(cluster: &Cluster, obstacle: &Obstacle, plan: &mut Plan<Cluster>) {
    let is_built = cluster.spec.infrastructure_ref.is_some() && !is_creating(cluster);
    let is_known = cluster.status.conditions.state(TOPOLOGY_RECONCILED).message == obstacle.wait.message;
    if obstacle.reason == Obstacle::TEMPLATE_MISSING && is_built && !is_known {
        plan.warning_event(Obstacle::TEMPLATE_MISSING, &obstacle.wait.message);
    }
}

/// The Cluster names its infrastructure and control plane before they are made, so that they have an owner that
/// knows of them from their birth, and no crash can orphan them.
fn pursue(
    cluster: &Cluster,
    goal: &Goal,
    conflicts: &Conflicts,
    observed_at: ObservedAt,
    plan: &mut Plan<Cluster>,
) {
    let [infrastructure, control_plane] = goal.references.clone().map(Some);
    let is_named = cluster.spec.infrastructure_ref.is_some() && cluster.spec.control_plane_ref.is_some();
    if !is_named && !is_creating(cluster) {
        return report(
            &mut plan.object,
            ConditionState::no(CREATING).with_message("Making the cluster's objects"),
            observed_at,
        );
    }
    // Left to the end of a pass, this would never happen while some other write keeps failing.
    let exists = |reference: &ObjectRef| {
        goal.chains
            .iter()
            .flatten()
            .any(|change| change.live.is_some() && change.wanted.reference() == *reference)
    };
    if is_creating(cluster) && is_named && goal.references.iter().all(exists) {
        return report(&mut plan.object, ConditionState::no("ClusterCreated"), observed_at);
    }
    label(&mut plan.object.metadata);
    let spec = &mut plan.object.spec;
    (spec.infrastructure_ref, spec.control_plane_ref) = (infrastructure, control_plane);
    spec.topology = Some(goal.topology.clone());
    // Defaults are stored before they are used, so that editing one in the class does not by itself change a Cluster.
    if *spec != cluster.spec {
        return;
    }

    plan.status_depends_on_writes = true;
    let mut notes = goal.course.notes.clone();
    for chain in &goal.chains {
        match chain.iter().filter_map(|change| change.live.as_ref()).find(|live| live.metadata.is_deleting())
        {
            Some(leaving) => {
                notes.push(("WaitingForDeletion", format!("{} is being deleted", leaving.title())))
            }
            None => match chain
                .iter()
                .map(|change| permitted_write(cluster, change))
                .collect::<Result<Vec<Write>, Wait>>()
            {
                Ok(writes) => plan.write_independently(writes),
                Err(wait) => notes.push((TAKE_OVER_HELD, wait.message)),
            },
        }
        for Change { wanted, replaces, .. } in chain.iter().filter(|change| change.live.is_none()) {
            if let Some(old) = replaces {
                plan.normal_event(
                    "TopologyUpdate",
                    format!("{} {} takes the place of {old}", wanted.kind.name, wanted.name()),
                );
            }
        }
    }
    for (kind, metadata) in &goal.surplus {
        let delete = Write::delete_unchanged(kind, metadata);
        if ![MachineDeployment::KIND, MachinePool::KIND].contains(kind) {
            plan.write_independently(delete);
            continue;
        }
        match disruption::request(Some(cluster), Cause::GroupRemoved) {
            Ok(permit) => plan.write_independently(delete.map(|delete| permit.authorize(delete))),
            Err(wait) => notes.push((TAKE_OVER_HELD, wait.message)),
        }
    }
    report_upgrade(goal, &mut plan.object);
    let mut lines: Vec<String> = notes.iter().take(MAX_NOTES).map(|(_, line)| format!("* {line}")).collect();
    let verdict = match notes.first() {
        Some((reason, line)) => {
            plan.wait(WaitingFor::Machines, line);
            if !conflicts.contested.is_empty() {
                lines.push(FieldConflict::summary(&conflicts.contested));
            }
            ConditionState::no(*reason).with_message(lines.join("\n"))
        }
        None => conflicts.state(observed_at.now, plan),
    };
    report(&mut plan.object, verdict, observed_at);
}

/// A MachinePool's provider starts a rollout or a scale-down as soon as the pool changes, so the gate is asked here. For
/// the other kinds, Capstan's own controllers ask it.
fn permitted_write(cluster: &Cluster, change: &Change) -> Result<Write, Wait> {
    match pool_disruption(change) {
        Some(cause) => Ok(disruption::request(Some(cluster), cause)?.authorize(write(change))),
        None => Ok(write(change)),
    }
}

fn pool_disruption(Change { wanted, live, .. }: &Change) -> Option<Cause> {
    let live = live.as_ref().filter(|_| wanted.kind == MachinePool::KIND)?;
    let current = MachinePoolSpec::deserialize(&live.fields.0["spec"]).ok()?;
    let mut wanted = MachinePoolSpec::deserialize(&wanted.intent["spec"]).ok()?;
    // The pool's controller fills this in.
    wanted
        .template
        .spec
        .bootstrap
        .data_secret_name
        .clone_from(&current.template.spec.bootstrap.data_secret_name);
    match Update::between(&current.template, &wanted.template) {
        Update::Replace(fields) => Some(Cause::Rollout(fields)),
        _ => wanted.replicas.is_some_and(|count| Some(count) < current.replicas).then_some(Cause::ScaleDown),
    }
}

fn write(Change { wanted, live, .. }: &Change) -> Write {
    let (manager, intent) = (field_manager::TOPOLOGY, wanted.intent.clone());
    match live {
        Some(live) => Write::apply_to(manager, &wanted.kind, &live.metadata, intent),
        None => Write::apply_new(manager, &wanted.kind, intent),
    }
}

fn report_upgrade(goal: &Goal, cluster: &mut Cluster) {
    let course = &goal.course;
    let steps =
        |plan: &[String]| plan.iter().take(MAX_STEPS).map(|it| UpgradeStep { version: it.clone() }).collect();
    cluster.status.control_plane.upgrade_plan = steps(&course.control_plane_plan);
    cluster.status.workers.upgrade_plan = steps(&course.workers_plan);
    match course
        .step
        .as_ref()
        .filter(|_| !course.control_plane_plan.is_empty() || !course.workers_plan.is_empty())
    {
        Some(version) => cluster.metadata.set_annotation(annotation::UPGRADE_STEP, version),
        None => cluster.metadata.remove_annotation(annotation::UPGRADE_STEP),
    }
}

/// A failure does not end a Cluster's creation.
pub(super) fn report_failure(cluster: &mut Cluster, reason: &str, message: &str, observed_at: ObservedAt) {
    let reason = if is_creating(cluster) { CREATING } else { reason };
    report(cluster, ConditionState::no(reason).with_message(message), observed_at);
}

fn report(cluster: &mut Cluster, verdict: ConditionState, observed_at: ObservedAt) {
    let (severity, reason) = match verdict.reason.as_str() {
        FAILED => (Severity::Error, "TopologyReconcileFailed".to_owned()),
        Obstacle::TEMPLATE_MISSING => (Severity::Warning, verdict.reason.clone()),
        other => (Severity::Info, other.to_owned()),
    };
    let legacy = &mut cluster.status.deprecated.v1beta1.conditions;
    legacy.set(TOPOLOGY_RECONCILED, ConditionState { reason, ..verdict.clone() }, severity, observed_at);
    cluster.status.conditions.set(TOPOLOGY_RECONCILED, verdict, observed_at);
}
