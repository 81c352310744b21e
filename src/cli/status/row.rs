//! Sums up one Cluster. `-o json` prints these types, so their field names and values are a public interface.

use capstan_api::conditions::{Condition, ConditionStatus, first_cause};
use capstan_api::fleet::StoredSnapshot;
use capstan_api::names::{annotation, condition};
use capstan_api::pki::FirstExpiry;
use capstan_api::{Cluster, MetaExt, ObjectMeta, ReplicaSummary, Time};
use capstan_fleet::reason;
use capstan_topology::upgrade;
use serde::Serialize;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Row {
    pub namespace: String,
    pub name: String,
    pub severity: Severity,
    /// Stalled, Provisioning, Unreadable, or else the reason of the Converged condition.
    pub state: String,
    pub health: Health,
    /// Whether the status may be out of date, because the Cluster is paused or the manager has not caught up with it.
    pub stale: bool,
    pub class: Option<String>,
    pub desired_version: Option<String>,
    pub control_plane: ReplicaSummary,
    pub workers: ReplicaSummary,
    pub rolling_out: bool,
    pub holds: Vec<Hold>,
    pub first_expiry: Option<FirstExpiry>,
    /// When the newest etcd snapshot was taken.
    pub newest_snapshot: Option<Time>,
    pub blocker: Option<Blocker>,
}

/// The rows are sorted in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) enum Severity {
    #[default]
    Problem,
    Warning,
    Progressing,
    Ok,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(super) enum Health {
    Available,
    NotAvailable,
    #[default]
    Unknown,
}

/// Something that keeps Capstan from changing the Cluster, or a part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(super) enum Hold {
    Paused,
    TakeOver,
    /// Remediation is suspended, because most Nodes were lost together.
    Outage,
    UpgradeDeferred,
    /// A FleetPolicy or a RolloutPlan delays a change.
    RolloutWaiting,
}

#[derive(Debug, Serialize)]
pub(super) struct Blocker {
    pub message: String,
    pub since: Option<Time>,
}

impl Row {
    pub(super) fn of(cluster: &Cluster) -> Self {
        let Cluster { metadata, spec, status } = cluster;
        let (conditions, holds) = (&status.conditions, holds(cluster));
        let mut row = Self {
            namespace: metadata.key().namespace,
            name: metadata.name().to_owned(),
            severity: Severity::Ok,
            state: state(cluster),
            health: match conditions.state(condition::AVAILABLE).status {
                ConditionStatus::True => Health::Available,
                ConditionStatus::False => Health::NotAvailable,
                ConditionStatus::Unknown => Health::Unknown,
            },
            stale: holds.contains(&Hold::Paused)
                || status.observed_generation < metadata.generation
                || conditions.is_true(condition::BLOCKED),
            class: spec.topology.as_ref().map(|topology| topology.class_ref.name.clone()),
            desired_version: spec.topology.as_ref().map(|topology| topology.version.clone()),
            control_plane: status.control_plane.clone(),
            workers: status.workers.clone(),
            rolling_out: conditions.is_true(condition::ROLLING_OUT),
            first_expiry: FirstExpiry::from_message(
                &conditions.state(condition::CERTIFICATES_EXPIRING).message,
            ),
            newest_snapshot: StoredSnapshot::time_in(
                &conditions.state(condition::ETCD_SNAPSHOT_READY).message,
            )
            .map(Time),
            blocker: blocker(cluster).filter(|_| !holds.contains(&Hold::Paused)),
            holds,
        };
        row.severity = row.severity_of(cluster);
        row
    }

    pub(super) fn unreadable(metadata: &ObjectMeta, cause: &str) -> Self {
        Self {
            namespace: metadata.key().namespace,
            name: metadata.name().to_owned(),
            state: "Unreadable".to_owned(),
            blocker: Some(Blocker { message: format!("It does not decode: {cause}"), since: None }),
            ..Self::default()
        }
    }

    fn severity_of(&self, cluster: &Cluster) -> Severity {
        let conditions = &cluster.status.conditions;
        let is_any_true = |types: &[&str]| types.iter().any(|r#type| conditions.is_true(r#type));
        let should_be_available = is_initialized(cluster) && !cluster.metadata.is_deleting();
        if self.holds.contains(&Hold::Paused) {
            Severity::Warning
        } else if is_any_true(&[condition::STALLED, condition::BLOCKED])
            || topology_failure(cluster).is_some()
            || reason::FAULTS.contains(&conditions.state(condition::ROLLOUT_WAITING).reason.as_str())
            || (should_be_available && self.health != Health::Available)
        {
            Severity::Problem
        } else if self.holds.iter().any(|hold| *hold != Hold::RolloutWaiting)
            || conditions.state(condition::ROLLOUT_WAITING).reason == reason::HALTED
            || snapshot_failure(cluster).is_some()
            || is_any_true(&[
                condition::CERTIFICATES_EXPIRING,
                condition::FIELD_CONFLICT,
                condition::REMEDIATING,
            ])
        {
            Severity::Warning
        } else if self.state == condition::CONVERGED {
            Severity::Ok
        } else {
            Severity::Progressing
        }
    }
}

fn is_initialized(cluster: &Cluster) -> bool {
    cluster.status.initialization.control_plane_initialized == Some(true)
}

/// TopologyReconciled, if it reports something that will not pass by itself.
fn topology_failure(cluster: &Cluster) -> Option<&Condition> {
    const FAILURES: [&str; 5] = [
        "ReconcileFailed",
        "ClusterClassNotReconciled",
        "ClassRevisionMissing",
        "TemplateMissing",
        "ObjectUnreadable",
    ];
    let found = cluster.status.conditions.get(condition::TOPOLOGY_RECONCILED);
    found.filter(|it| FAILURES.contains(&it.reason.as_str()))
}

fn snapshot_failure(cluster: &Cluster) -> Option<&Condition> {
    let found = cluster.status.conditions.get(condition::ETCD_SNAPSHOT_READY);
    found.filter(|it| !["Stored", "NoSnapshotYet", "NotSupported"].contains(&it.reason.as_str()))
}

fn is_paused(cluster: &Cluster) -> bool {
    cluster.spec.paused == Some(true) || cluster.metadata.annotation(annotation::PAUSED).is_some()
}

fn state(cluster: &Cluster) -> String {
    let conditions = &cluster.status.conditions;
    let current = conditions
        .get(condition::CONVERGED)
        .filter(|it| it.observed_generation >= cluster.metadata.generation);
    let state = if is_paused(cluster) {
        condition::PAUSED
    } else if conditions.is_true(condition::STALLED) {
        condition::STALLED
    } else if cluster.metadata.is_deleting() {
        condition::DELETING
    } else if !is_initialized(cluster) {
        "Provisioning"
    } else {
        current.map_or("Progressing", |converged| &converged.reason)
    };
    state.to_owned()
}

fn holds(cluster: &Cluster) -> Vec<Hold> {
    let is_deferred = cluster.spec.topology.as_ref().is_some_and(|topology| {
        let (deployments, pools) = upgrade::deferred_groups(topology);
        !deployments.is_empty() || !pools.is_empty()
    });
    let holds = [
        (Hold::Paused, is_paused(cluster)),
        (Hold::TakeOver, cluster.status.conditions.is_true(condition::TAKE_OVER_HELD)),
        (Hold::Outage, cluster.metadata.annotation(annotation::OUTAGE).is_some()),
        (Hold::UpgradeDeferred, is_deferred),
        (Hold::RolloutWaiting, cluster.status.conditions.is_true(condition::ROLLOUT_WAITING)),
    ];
    holds.into_iter().filter_map(|(hold, applies)| applies.then_some(hold)).collect()
}

/// What the Cluster is waiting for, from the first condition that has something to say.
fn blocker(cluster: &Cluster) -> Option<Blocker> {
    let conditions = &cluster.status.conditions;
    let if_true = |r#type: &str| conditions.get(r#type).filter(|it| it.status == ConditionStatus::True);
    let unless_true = |r#type: &str| conditions.get(r#type).filter(|it| it.status != ConditionStatus::True);
    let candidates: [Option<&Condition>; 14] = [
        if_true(condition::STALLED),
        if_true(condition::BLOCKED),
        if_true(condition::DELETING),
        if_true(condition::TAKE_OVER_HELD),
        topology_failure(cluster),
        // While a cluster cannot be reached, the other conditions only repeat that they do not know.
        unless_true(condition::REMOTE_CONNECTION_PROBE).filter(|_| is_initialized(cluster)),
        unless_true(condition::AVAILABLE),
        if_true(condition::REMEDIATING),
        unless_true(condition::CONTROL_PLANE_MACHINES_READY),
        unless_true(condition::WORKER_MACHINES_READY),
        snapshot_failure(cluster).filter(|it| it.status == ConditionStatus::False),
        if_true(condition::ROLLOUT_WAITING),
        unless_true(condition::CONVERGED),
        snapshot_failure(cluster),
    ];
    let found = candidates.into_iter().flatten().find(|it| !it.message.is_empty())?;
    Some(Blocker { message: first_cause(&found.message), since: Some(found.last_transition_time.clone()) })
}
