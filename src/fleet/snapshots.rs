//! Reads an EtcdSnapshotPolicy, and says when a snapshot is due.

use capstan_api::fleet::{EtcdSnapshotPolicy, EtcdSnapshotPolicySpec, StoredSnapshot};
use capstan_api::{MetaExt, ObjectMeta, SignedDuration, Timestamp};

use crate::parse::{Problem, Problems};

const SHORTEST_INTERVAL: SignedDuration = SignedDuration::from_mins(5);
/// Each snapshot is followed by a list of all the others, so their number needs a limit.
pub const MAX_SNAPSHOTS: i32 = 2000;
/// An upgrade that has not begun this long after its snapshot gets a new one.
const VALID_FOR_UPGRADE: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub interval: SignedDuration,
    pub retention: SignedDuration,
}

/// The policy that applies to a Cluster, of those in its namespace. An invalid selector matches, so that it is reported.
pub fn policy_of<'a>(
    policies: impl IntoIterator<Item = &'a EtcdSnapshotPolicy>,
    cluster: &ObjectMeta,
) -> Option<&'a EtcdSnapshotPolicy> {
    let selects = |policy: &&EtcdSnapshotPolicy| {
        let selector = &policy.spec.cluster_selector;
        selector.problem().is_some() || selector.matches(cluster.labels.as_ref())
    };
    policies
        .into_iter()
        .filter(selects)
        .min_by_key(|it| (&it.metadata.creation_timestamp, it.metadata.name()))
}

/// Checks the whole spec. The webhook refuses a policy for which this fails.
pub fn parse(spec: &EtcdSnapshotPolicySpec) -> Result<Schedule, Vec<Problem>> {
    let mut problems = Problems::default();
    problems.selector("spec.clusterSelector", &spec.cluster_selector);
    let interval = problems.duration("spec.interval", &spec.interval, SHORTEST_INTERVAL);
    let retention =
        problems.duration("spec.retention", &spec.retention, interval.unwrap_or(SHORTEST_INTERVAL));
    if interval.zip(retention).is_some_and(|(interval, retention)| retention / MAX_SNAPSHOTS > interval) {
        problems.add("spec.retention", format!("must not be more than {MAX_SNAPSHOTS} times the interval"));
    }
    let store = &spec.store;
    let consists_of = |text: &str, others: &str| {
        !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || others.contains(it))
    };
    let host = ["https://", "http://"].into_iter().find_map(|scheme| store.endpoint.strip_prefix(scheme));
    if !host.is_some_and(|host| consists_of(host.strip_suffix('/').unwrap_or(host), ".-:[]")) {
        problems.add("spec.store.endpoint", "must be an https or http URL with only a host and a port");
    }
    let is_segment = |text: &str| consists_of(text, ".-_") && !text.starts_with('.');
    for (path, name) in
        [("spec.store.bucket", Some(&store.bucket)), ("spec.store.region", store.region.as_ref())]
    {
        if name.is_some_and(|name| !is_segment(name)) {
            problems.add(path, "may have only letters, digits, '.', '-' and '_'");
        }
    }
    let prefix = store.prefix.trim_matches('/');
    if !prefix.is_empty() && !prefix.split('/').all(is_segment) {
        problems.add(
            "spec.store.prefix",
            "must be names of letters, digits, '.', '-' and '_', with '/' between them",
        );
    }
    problems.or(Schedule { interval: interval.unwrap_or_default(), retention: retention.unwrap_or_default() })
}

/// Whether an upgrade to `version` may begin, as far as the snapshots are concerned.
pub fn covers_upgrade(newest: Option<&StoredSnapshot>, version: &str, now: Timestamp) -> bool {
    newest.is_some_and(|it| {
        it.before_upgrade_to.as_deref() == Some(version) && now < valid_for_upgrade_until(it)
    })
}

pub fn valid_for_upgrade_until(snapshot: &StoredSnapshot) -> Timestamp {
    snapshot.stored_at.0.checked_add(VALID_FOR_UPGRADE).unwrap_or(Timestamp::MAX)
}

impl Schedule {
    /// When the next snapshot is due. `upgrade` is the version of an upgrade that is waiting for one.
    pub fn due_at(self, newest: Option<&StoredSnapshot>, upgrade: Option<&str>, now: Timestamp) -> Timestamp {
        let is_awaited = upgrade.is_some_and(|version| !covers_upgrade(newest, version, now));
        // A time far in the future comes from a clock that was wrong, and must not stop the snapshots until then.
        let newest = newest.filter(|it| !is_awaited && it.taken_at.0.duration_since(now) < self.interval);
        // If a snapshot takes longer than the interval, etcd still gets a rest before the next.
        let next = |it: &StoredSnapshot| {
            Some(
                it.taken_at
                    .0
                    .checked_add(self.interval)
                    .ok()?
                    .max(it.stored_at.0.checked_add(self.interval / 2).ok()?),
            )
        };
        newest.and_then(next).unwrap_or(now)
    }
}
