//! Decides whether to start a snapshot, and reports the newest one in the ClusterRecord and in a condition.

use std::sync::Arc;

use capstan_api::conditions::{ConditionState, ObservedAt};
use capstan_api::fleet::{ClusterRecord, EtcdSnapshotPolicy, EtcdSnapshots, StoredSnapshot};
use capstan_api::names::condition::ETCD_SNAPSHOT_READY;
use capstan_api::{Cluster, MetaExt, Resource, Timestamp};
use capstan_fleet::snapshots::Schedule;
use capstan_runtime::{Plan, WaitingFor, Write};
use capstan_snapshots::{Bucket, Failure, Reason};
use capstan_workload::{Cause, Outage};

use super::job::{Progress, TakeSnapshot};
use crate::cluster;
use crate::shared::restrictions;

pub(super) struct Observed {
    pub cluster: Arc<Cluster>,
    pub record: Option<Arc<ClusterRecord>>,
    /// `None` if no policy applies.
    pub selected: Option<Selected>,
    pub now: Timestamp,
}

pub(super) struct Selected {
    pub policy: Arc<EtcdSnapshotPolicy>,
    /// An error says why no snapshot can be tried.
    pub schedule: Result<Schedule, Failure>,
    /// See `StoredSnapshot::keys_digest`.
    pub keys_digest: Option<String>,
    pub progress: Progress,
    pub outage: Option<Outage>,
    /// The version of an upgrade that is waiting for a snapshot.
    pub upgrade: Option<String>,
}

pub(super) fn plan(observed: &Observed) -> Plan<Cluster> {
    let cluster = &*observed.cluster;
    let mut plan = Plan::new(cluster);
    if observed.record.as_ref().is_some_and(|it| restrictions::is_leftover(&it.metadata, cluster)) {
        plan.wait(WaitingFor::Deletion, "An earlier Cluster's record has yet to be deleted");
        return plan;
    }
    let Some(selected) = &observed.selected else {
        plan.object.status.conditions.remove(ETCD_SNAPSHOT_READY);
        record(observed, None, &mut plan);
        return plan;
    };
    if cluster.status.initialization.control_plane_initialized != Some(true) {
        return plan;
    }
    let recorded = observed.record.as_ref().and_then(|it| it.spec.etcd_snapshots.as_ref());
    let location = Bucket::location(&selected.policy.spec.store, &cluster.metadata.key());
    let newest = (selected.progress.stored.as_ref())
        .or(recorded.and_then(|it| it.newest.as_ref()))
        .filter(|it| it.location == location);
    let state = match &selected.schedule {
        Ok(schedule) => advance(observed, selected, *schedule, newest, &mut plan),
        Err(failure) => Some(failed(failure, newest, &mut plan)),
    };
    let before = cluster.status.conditions.state(ETCD_SNAPSHOT_READY);
    if let Some(state) = state {
        if !state.is_true() && state.reason != NO_SNAPSHOT && state.reason != before.reason {
            plan.condition_warning("SnapshotFailed", &state.message);
        }
        plan.object.status.conditions.set(
            ETCD_SNAPSHOT_READY,
            state,
            ObservedAt::new(&cluster.metadata, observed.now),
        );
    }
    // The alert needs the interval even while a Secret is missing. It must not fire for a cluster that has no etcd.
    let is_unsupported = selected.schedule.as_ref().is_err_and(|it| it.reason == Reason::NotSupported);
    let interval_seconds =
        capstan_fleet::snapshots::parse(&selected.policy.spec).map_or(0, |it| it.interval.as_secs());
    let snapshots = (newest.is_some() || !is_unsupported)
        .then(|| EtcdSnapshots { interval_seconds, newest: newest.cloned() });
    record(observed, snapshots, &mut plan);
    plan
}

const NO_SNAPSHOT: &str = "NoSnapshotYet";

/// Starts a snapshot if one is due. Returns the condition, or `None` if it stays as it is until an attempt has ended.
fn advance(
    observed: &Observed,
    selected: &Selected,
    schedule: Schedule,
    newest: Option<&StoredSnapshot>,
    plan: &mut Plan<Cluster>,
) -> Option<ConditionState> {
    let (Selected { progress, outage, upgrade, .. }, now) = (selected, observed.now);
    let due_at =
        schedule.due_at(newest.filter(|it| it.keys_digest == selected.keys_digest), upgrade.as_deref(), now);
    if let Some(newest) = newest.filter(|_| due_at > now) {
        plan.requeue_at(due_at);
        return Some(stored(newest));
    }
    match (outage, &progress.failure) {
        _ if progress.is_running => {}
        (Some(outage), _) if outage.cause == Cause::Connecting => {}
        (Some(outage), _) => {
            let message =
                format!("No snapshot can be taken while the cluster cannot be reached: {}", outage.message);
            return Some(failed(&Failure::new(Reason::EtcdFailed, message), newest, plan));
        }
        (None, Some((_, retry_at))) if *retry_at > now => plan.requeue_at(*retry_at),
        (None, _) => {
            let action = TakeSnapshot {
                before_upgrade_to: upgrade.clone(),
                previous: newest.and_then(|it| it.name.parse().ok()),
            };
            plan.add_write_chain([Write::external(
                &EtcdSnapshotPolicy::KIND,
                observed.cluster.metadata.name(),
                action,
            )]);
        }
    }
    if let Some((failure, _)) = &progress.failure {
        return Some(failed(failure, newest, plan));
    }
    // After a restart, a failure that was reported stands until the next attempt has shown otherwise.
    let is_failure_reported = observed.cluster.status.conditions.is_false(ETCD_SNAPSHOT_READY);
    let first = || ConditionState::no(NO_SNAPSHOT).with_message("The first snapshot is being taken");
    (!is_failure_reported).then(|| newest.map_or_else(first, stored))
}

fn stored(newest: &StoredSnapshot) -> ConditionState {
    match &newest.pruning_failure {
        Some(cause) => ConditionState::yes("PruningFailed")
            .with_message(format!("Old snapshots are not deleted. {cause}\n{}", newest.summary())),
        None => ConditionState::yes("Stored").with_message(newest.summary()),
    }
}

fn failed(failure: &Failure, newest: Option<&StoredSnapshot>, plan: &mut Plan<Cluster>) -> ConditionState {
    plan.wait(WaitingFor::Etcd, &failure.message);
    let lines =
        Vec::from_iter([failure.message.clone()].into_iter().chain(newest.map(StoredSnapshot::summary)));
    ConditionState::no(format!("{:?}", failure.reason)).with_message(lines.join("\n"))
}

fn record(observed: &Observed, snapshots: Option<EtcdSnapshots>, plan: &mut Plan<Cluster>) {
    let cluster = &*observed.cluster;
    let mut record = observed.record.as_deref().cloned().unwrap_or_else(|| cluster::new_record(cluster));
    record.spec.etcd_snapshots = snapshots;
    match (&observed.record, cluster::awaits_restored_record(cluster, observed.now)) {
        (Some(live), _) => plan.add_write_chain(Write::edit(&**live, &record)),
        (None, _) if record.spec.etcd_snapshots.is_none() => {}
        (None, Some(until)) => plan.requeue_at(until),
        (None, None) => plan.add_write_chain([Write::create(&record)]),
    }
}
