use std::sync::Arc;
use std::time::Duration;

use capstan_meta::{Key, Kind};
use serde_json::{Value, json};
use tokio::time::{Instant, advance};

use super::*;
use crate::fields::{Difference, Path};
use crate::telemetry::{Scrape, Source};

fn target() -> WriteTarget {
    let key = Key::new("default", "a");
    WriteTarget {
        kind: Kind::new("cluster.x-k8s.io", "v1beta2", "Machine", "machines"),
        key,
        uid: "uid".to_owned(),
        manager: "us",
        is_in_workload: false,
    }
}

fn change(names: &[&str], intent: &Value) -> FieldChange {
    FieldChange::in_apply(
        &target(),
        Difference { path: Path::of(names), is_ownership_only: false },
        intent,
        true,
    )
}

fn plain(name: &str) -> FieldChange {
    change(&["spec", name], &json!({"spec": {name: 1}}))
}

fn deployment() -> Value {
    json!({"spec": {"template": {"spec": {"infrastructureRef": {"name": "a"}, "version": "v1.34.3"}}}})
}

/// Simulates a reconcile that finds these fields wrong. Returns how many it writes, and the delay until its requeue.
fn reconcile(conflicts: &mut ConflictTracker, changes: &[FieldChange]) -> (usize, Option<Duration>) {
    let to_write = conflicts.split_changes(&target(), changes.to_vec(), BACKOFF).to_write;
    conflicts.record_written(&to_write, BACKOFF);
    (to_write.len(), conflicts.finish_reconcile(BACKOFF, |_| false).map(|due| due - Instant::now()))
}

fn in_conflict(changes: &[FieldChange]) -> ConflictTracker {
    let mut conflicts = ConflictTracker::default();
    assert_eq!([(); 3].map(|()| reconcile(&mut conflicts, changes).0), [changes.len(), changes.len(), 0]);
    conflicts
}

#[tokio::test(start_paused = true)]
async fn the_wait_doubles_up_to_ten_minutes_and_one_retry_serves_all_fields() {
    let changes = [plain("a"), plain("b")];
    let mut conflicts = in_conflict(&changes);
    for most in [10, 20, 40, 80, 160, 320, 600, 600] {
        let (written, Some(wait)) = reconcile(&mut conflicts, &changes) else {
            panic!("no retry is planned")
        };
        assert!(written == 0 && (most * 4 / 5..=most).contains(&wait.as_secs()), "{wait:?} for {most}");
        advance(wait).await;
        assert_eq!(reconcile(&mut conflicts, &changes).0, 2);
    }
    assert_eq!([conflicts.take_new_conflicts().len(), conflicts.take_new_conflicts().len()], [2, 0]);
}

#[tokio::test(start_paused = true)]
async fn edits_that_are_far_apart_and_changes_of_our_own_are_no_conflict() {
    let mut conflicts = ConflictTracker::default();
    for _ in 0..10 {
        assert_eq!(reconcile(&mut conflicts, &[plain("a")]), (1, None));
        advance(Duration::from_secs(31)).await;
    }
    for value in [1, 2].repeat(5) {
        let patch = FieldChange::in_patch(&target(), Path::of(&["a"]), &json!({"a": value}));
        assert_eq!(reconcile(&mut conflicts, &[patch]), (1, None));
    }
}

#[tokio::test(start_paused = true)]
async fn a_conflict_ends_after_a_quiet_period_with_another_intent_or_with_its_object() {
    let mut conflicts = in_conflict(&[plain("a")]);
    advance(BACKOFF.first).await;
    assert_eq!(reconcile(&mut conflicts, &[plain("a")]), (1, Some(Duration::from_secs(30))));
    advance(Duration::from_secs(30)).await;
    assert_eq!((reconcile(&mut conflicts, &[]), conflicts.conflicts()), ((0, None), Vec::new()));

    for (spec, lasts) in [(json!({"a": 1, "b": 2}), true), (json!({"a": 2}), false), (json!({}), false)] {
        let mut conflicts = in_conflict(&[plain("a")]);
        conflicts.end_outdated_conflicts(&target(), &json!({"spec": spec}));
        assert_eq!(conflicts.conflicts().len(), usize::from(lasts), "{spec}");
    }

    let mut conflicts = in_conflict(&[plain("a")]);
    assert_eq!((conflicts.finish_reconcile(BACKOFF, |_| true), conflicts.conflicts()), (None, Vec::new()));
}

#[tokio::test(start_paused = true)]
async fn a_reconcile_that_ends_early_neither_ends_a_conflict_nor_loses_its_retry() {
    let mut conflicts = in_conflict(&[plain("a")]);
    reconcile(&mut conflicts, &[]);
    advance(BACKOFF.first).await;
    assert_eq!(reconcile(&mut conflicts, &[plain("a")]), (0, Some(Duration::ZERO)));
    assert_eq!(reconcile(&mut conflicts, &[plain("a")]).0, 1);
}

#[tokio::test(start_paused = true)]
async fn a_machine_template_is_given_up_even_if_it_is_reverted_slowly() {
    let version = [change(&["spec", "template", "spec", "version"], &deployment())];
    let mut conflicts = ConflictTracker::default();
    for hour in 0..48 {
        assert_eq!(reconcile(&mut conflicts, &version), ((hour < 2).into(), None));
        advance(Duration::from_secs(3600)).await;
    }
    // As while the Cluster is paused.
    advance(reconcile(&mut conflicts, &[]).1.unwrap()).await;
    assert_eq!(reconcile(&mut conflicts, &version), (0, None));
}

#[test]
fn fields_that_need_new_hosts_are_told_by_the_shape_of_the_intent() {
    let plane = json!({"spec": {"machineTemplate": {}}});
    let pool_part = json!({"metadata": {"labels": {"topology.cluster.x-k8s.io/pool-name": "a"}}});
    for (intent, path, expected) in [
        (&deployment(), "spec.template.spec.infrastructureRef.name", true),
        (&deployment(), "spec.template", true),
        (&deployment(), "spec.replicas", true),
        (&deployment(), "spec.template.spec.minReadySeconds", false),
        (&plane, "spec.kubeadmConfigSpec.files", true),
        (&plane, "spec.machineTemplate.metadata.labels.a", false),
        (&plane, "metadata.labels.a", false),
        (&pool_part, "spec.image", true),
        (&json!({"spec": {}}), "spec.version", false),
    ] {
        assert_eq!(
            change(&path.split('.').collect::<Vec<&str>>(), intent).replaces_machines,
            expected,
            "{path}"
        );
    }
}

#[test]
fn reports_are_bounded_and_end_with_their_registration() {
    let (conflict_registry, cluster) = (Arc::new(ConflictRegistry::default()), Key::new("default", "demo"));
    let long = "é\n".repeat(1000);
    let conflict = |number: u32| FieldConflict::new("Node", &number.to_string(), &long, Some(&long), true);
    let registration = conflict_registry.register(cluster.clone(), (0..100).map(conflict).collect());
    let summary = FieldConflict::summary(&conflict_registry.of(&cluster));
    assert!(summary.len() < 2000 && summary.lines().count() == 6, "{summary}");
    let series = || {
        let mut scrape = Scrape::default();
        conflict_registry.measure(&mut scrape);
        scrape.into_text().matches("capstan_field_conflict{").count()
    };
    assert_eq!(series(), 20);
    drop(registration);
    assert_eq!((series(), conflict_registry.of(&cluster)), (0, Vec::new()));
}
