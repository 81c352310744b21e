//! A topology's writes, and the Cluster's TopologyReconciled condition.

use super::conflicts::Conflicts;
use super::observe::{Change, Goal, Observed, Obstacle};
use crate::api::conditions::{Severity, Stamp, Verdict};
use crate::api::names::condition::{TAKE_OVER_HELD, TOPOLOGY_RECONCILED};
use crate::api::names::{annotation, field_manager, label};
use crate::api::{Cluster, MetaExt, ObjectMeta, ObjectRef, Timestamp, UpgradeStep};
use crate::controllers::disruption;
use crate::runtime::{FieldConflict, Hold, Outcome, Plan, WaitingFor, Write};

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
    cluster.status.conditions.verdict(TOPOLOGY_RECONCILED).reason == CREATING
}

pub(super) fn label(cluster: &mut ObjectMeta) {
    let name = cluster.name().to_owned();
    cluster.set_label(label::CLUSTER_NAME, &name);
    cluster.set_label(label::TOPOLOGY_OWNED, "");
}

pub(super) fn plan(observed: &Observed, conflicts: &Conflicts) -> Plan<Cluster> {
    let cluster = &*observed.cluster;
    let (mut plan, stamp) = (Plan::new(cluster), Stamp::new(&cluster.metadata, observed.now));
    match &observed.goal {
        None => {
            if let Err(hold) = disruption::check_hold(Some(cluster)) {
                plan.wait(hold.reason, &hold);
                // Most checks pass at once, and are no news.
                if cluster.status.conditions.is_true(TAKE_OVER_HELD) {
                    report_failure(&mut plan.object, TAKE_OVER_HELD, &hold.message, stamp);
                }
            }
        }
        Some(Ok(goal)) => pursue(cluster, goal, conflicts, stamp, &mut plan),
        // No event tells when a request that failed would succeed.
        Some(Err(obstacle)) if obstacle.hold.reason == WaitingFor::FreshCache => {
            report_failure(&mut plan.object, obstacle.reason, &obstacle.hold.message, stamp);
            plan.outcome = Outcome::Failed(obstacle.hold.message.clone());
        }
        Some(Err(obstacle)) => {
            announce_missing_template(cluster, obstacle, &mut plan);
            report_failure(&mut plan.object, obstacle.reason, &obstacle.hold.message, stamp);
            plan.wait(obstacle.hold.reason, &obstacle.hold);
        }
    }
    plan.sums_up(observed.held.sets.iter().map(|set| set.spec.desired_replicas()).sum());
    plan
}

/// For a Cluster whose own objects cannot all be read.
pub(super) fn while_unreadable(cluster: &Cluster, hold: Hold, now: Timestamp) -> Plan<Cluster> {
    let mut plan = Plan::new(cluster);
    report_failure(&mut plan.object, UNREADABLE, &hold.message, Stamp::new(&cluster.metadata, now));
    plan.wait(hold.reason, hold);
    plan
}

/// A new Cluster's templates may simply come later in its manifest, which is no news.
fn announce_missing_template(cluster: &Cluster, obstacle: &Obstacle, plan: &mut Plan<Cluster>) {
    let is_built = cluster.spec.infrastructure_ref.is_some() && !is_creating(cluster);
    let is_known = cluster.status.conditions.verdict(TOPOLOGY_RECONCILED).message == obstacle.hold.message;
    if obstacle.reason == Obstacle::TEMPLATE_MISSING && is_built && !is_known {
        plan.warn(Obstacle::TEMPLATE_MISSING, &obstacle.hold.message);
    }
}

/// The Cluster names its infrastructure and control plane before they are made, so that they have an owner that
/// knows of them from their birth, and no crash can orphan them.
fn pursue(cluster: &Cluster, goal: &Goal, conflicts: &Conflicts, stamp: Stamp, plan: &mut Plan<Cluster>) {
    let [infrastructure, control_plane] = goal.references.clone().map(Some);
    let is_named = cluster.spec.infrastructure_ref.is_some() && cluster.spec.control_plane_ref.is_some();
    if !is_named && !is_creating(cluster) {
        return report(&mut plan.object, Verdict::no(CREATING).saying("Making the cluster's objects"), stamp);
    }
    // Left to the end of a pass, this would never happen while some other write keeps failing.
    let exists = |reference: &ObjectRef| {
        goal.chains
            .iter()
            .flatten()
            .any(|change| change.live.is_some() && change.wanted.reference() == *reference)
    };
    if is_creating(cluster) && is_named && goal.references.iter().all(exists) {
        return report(&mut plan.object, Verdict::no("ClusterCreated"), stamp);
    }
    label(&mut plan.object.metadata);
    let spec = &mut plan.object.spec;
    (spec.infrastructure_ref, spec.control_plane_ref) = (infrastructure, control_plane);
    spec.topology = Some(goal.topology.clone());
    // Defaults are stored before they are used, so that editing one in the class does not by itself change a Cluster.
    if *spec != cluster.spec {
        return;
    }

    plan.status_presumes_writes = true;
    let mut notes = goal.course.notes.clone();
    for chain in &goal.chains {
        match chain.iter().filter_map(|change| change.live.as_ref()).find(|live| live.metadata.is_deleting())
        {
            Some(leaving) => {
                notes.push(("WaitingForDeletion", format!("{} is being deleted", leaving.title())))
            }
            None => plan.write_apart(chain.iter().map(write)),
        }
        for Change { wanted, replaces, .. } in chain.iter().filter(|change| change.live.is_none()) {
            if let Some(old) = replaces {
                plan.note(
                    "TopologyUpdate",
                    format!("{} {} takes the place of {old}", wanted.kind.name, wanted.name()),
                );
            }
        }
    }
    for (kind, metadata) in &goal.surplus {
        plan.write_apart(Write::delete_unchanged(kind, metadata));
    }
    report_upgrade(goal, &mut plan.object);
    let mut lines: Vec<String> = notes.iter().take(MAX_NOTES).map(|(_, line)| format!("* {line}")).collect();
    let verdict = match notes.first() {
        Some((reason, line)) => {
            plan.wait(WaitingFor::Machines, line);
            if !conflicts.contested.is_empty() {
                lines.push(FieldConflict::summary(&conflicts.contested));
            }
            Verdict::no(*reason).saying(lines.join("\n"))
        }
        None => conflicts.verdict(stamp.now, plan),
    };
    report(&mut plan.object, verdict, stamp);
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
pub(super) fn report_failure(cluster: &mut Cluster, reason: &str, message: &str, stamp: Stamp) {
    let reason = if is_creating(cluster) { CREATING } else { reason };
    report(cluster, Verdict::no(reason).saying(message), stamp);
}

fn report(cluster: &mut Cluster, verdict: Verdict, stamp: Stamp) {
    let (severity, reason) = match verdict.reason.as_str() {
        FAILED => (Severity::Error, "TopologyReconcileFailed".to_owned()),
        Obstacle::TEMPLATE_MISSING => (Severity::Warning, verdict.reason.clone()),
        other => (Severity::Info, other.to_owned()),
    };
    let legacy = &mut cluster.status.deprecated.v1beta1.conditions;
    legacy.set(TOPOLOGY_RECONCILED, Verdict { reason, ..verdict.clone() }, severity, stamp);
    cluster.status.conditions.set(TOPOLOGY_RECONCILED, verdict, stamp);
}
