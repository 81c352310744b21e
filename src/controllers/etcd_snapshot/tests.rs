use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::fleet::{ClusterRecord, StoredSnapshot};
use capstan_api::{Cluster, SignedDuration, Timestamp};
use capstan_fleet::snapshots;
use capstan_runtime::Plan;
use capstan_snapshots::{Failure, Reason};
use futures::FutureExt;
use serde_json::{Value, json};

use super::Limits;
use super::job::Progress;
use super::plan::{Observed, Selected, plan};

const HOUR: SignedDuration = SignedDuration::from_hours(1);

fn decode<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn snapshot(taken_at: Timestamp) -> StoredSnapshot {
    decode(
        json!({"name": "a", "location": "https://s3/b/ns/demo", "takenAt": taken_at, "storedAt": taken_at}),
    )
}

/// A running Cluster whose policy has an interval of six hours, and whose newest snapshot is one hour old.
fn observed() -> Observed {
    let now = Timestamp::from_second(1_800_000_000).unwrap();
    let store = json!({"endpoint": "https://s3", "bucket": "b", "credentialsSecretName": "s3"});
    let spec = json!({"interval": "6h", "retention": "60h", "store": store, "encryptionSecretName": "key"});
    let metadata = json!({"name": "demo", "namespace": "ns", "uid": "1", "resourceVersion": "1"});
    let cluster: Cluster = decode(json!({
        "metadata": metadata,
        "spec": {"controlPlaneRef": {"apiGroup": "a", "kind": "B", "name": "c"}},
        "status": {"initialization": {"controlPlaneInitialized": true}},
    }));
    let recorded = json!({"etcdSnapshots": {"intervalSeconds": 21_600, "newest": snapshot(now - HOUR)}});
    let record: ClusterRecord = decode(json!({"metadata": metadata, "spec": recorded}));
    let selected = Selected {
        schedule: Ok(snapshots::parse(&decode(spec.clone())).unwrap()),
        policy: Arc::new(decode(json!({"spec": spec}))),
        keys_digest: None,
        progress: Progress::default(),
        outage: None,
        upgrade: None,
    };
    Observed { cluster: Arc::new(cluster), record: Some(Arc::new(record)), selected: Some(selected), now }
}

fn selected(observed: &mut Observed) -> &mut Selected {
    observed.selected.as_mut().unwrap()
}

/// The kinds that the plan writes to, and the condition's reason.
fn summary(plan: &Plan<Cluster>) -> String {
    let kinds = plan.writes().map(|write| format!("{} ", write.kind.name));
    String::from_iter(kinds) + &plan.object.status.conditions.state("EtcdSnapshotReady").reason
}

#[test]
fn nothing_is_written_until_the_interval_has_passed_an_upgrade_waits_or_the_store_changes() {
    let mut at_rest = observed();
    assert_eq!(
        (summary(&plan(&at_rest)), plan(&at_rest).requeue_at),
        ("Stored".to_owned(), Some(at_rest.now + HOUR * 5))
    );
    at_rest.now += HOUR * 5;
    assert_eq!(summary(&plan(&at_rest)), "EtcdSnapshotPolicy Stored");
    selected(&mut at_rest).progress.is_running = true;
    assert_eq!(summary(&plan(&at_rest)), "Stored");
    selected(&mut at_rest).progress = Progress { stored: Some(snapshot(at_rest.now)), ..Progress::default() };
    assert_eq!(summary(&plan(&at_rest)), "ClusterRecord Stored");

    let mut upgrading = observed();
    selected(&mut upgrading).upgrade = Some("v1.35.0".to_owned());
    assert_eq!(summary(&plan(&upgrading)), "EtcdSnapshotPolicy Stored");

    let mut moved = observed();
    Arc::make_mut(&mut selected(&mut moved).policy).spec.store.bucket = "other".to_owned();
    assert_eq!(summary(&plan(&moved)), "EtcdSnapshotPolicy ClusterRecord NoSnapshotYet");
}

#[test]
fn a_failure_is_retried_later_names_the_last_good_snapshot_and_stands_through_a_restart() {
    let mut observed = observed();
    observed.now += HOUR * 6;
    let retry_at = observed.now + SignedDuration::from_secs(5);
    selected(&mut observed).progress.failure =
        Some((Failure::new(Reason::StoreFull, "The store is full"), retry_at));
    let failed = plan(&observed);
    assert_eq!((summary(&failed), failed.requeue_at), ("StoreFull".to_owned(), Some(retry_at)));
    let message = failed.object.status.conditions.state("EtcdSnapshotReady").message;
    assert_eq!(StoredSnapshot::time_in(&message), Some(observed.now - HOUR * 7));

    observed.cluster = Arc::new(failed.object);
    selected(&mut observed).progress = Progress::default();
    assert_eq!(summary(&plan(&observed)), "EtcdSnapshotPolicy StoreFull");

    observed.selected = None;
    assert!(plan(&observed).object.status.conditions.get("EtcdSnapshotReady").is_none());
}

#[tokio::test]
async fn one_namespace_takes_one_slot_and_a_slow_store_gives_it_back() {
    let limits = Limits::new(NonZeroU16::new(2).unwrap(), Duration::from_millis(1));
    let first = limits.acquire("a").await;
    assert!(limits.acquire("a").now_or_never().is_none());
    let _second = limits.acquire("b").await;
    assert!(limits.acquire("c").now_or_never().is_none());
    assert_eq!(limits.in_time::<()>(std::future::pending()).await.unwrap_err().reason, Reason::TimedOut);
    drop(first);
    assert!(limits.acquire("c").now_or_never().is_some());
}
