//! Tests of the planner for one Cluster's Binding.

use capstan_runtime::{Outcome, WaitingFor};

use super::*;
use crate::resource_set::binding::{Observed, plan};
use crate::resource_set::selection::applies_to;

const RECORD: &str = "patch ClusterResourceSetBinding demo";
const INSTALL: &str = "install ConfigMap a";

fn cluster() -> Cluster {
    patched(&decode(json!({"metadata": metadata("demo")})), &json!({"metadata": {"labels": {"cni": "a"}}}))
}

fn observed(set: SetWithPayloads, records: Vec<Value>) -> Observed {
    Observed {
        cluster: Arc::new(cluster()),
        binding: Some(bound(&[("cni", records)])),
        sets: vec![set],
        attempts: Attempts::default(),
        outage: None,
        now: now(),
    }
}

/// The name, `applied` and hash of each record that the plan writes.
fn recorded(plan: &Plan<Cluster>) -> Value {
    let records = plan.chains[0][0].body().unwrap()["spec"]["bindings"][0]["resources"].as_array().unwrap();
    records.iter().map(|record| json!([record["name"], record["applied"], record["hash"]])).collect()
}

#[test]
fn a_set_acts_on_the_clusters_that_it_selects_while_it_is_in_force() {
    let set = set_with_payloads("cni", "ApplyOnce", &["a"]).set;
    assert!(applies_to(&set, &cluster()));
    for edit in [
        json!({"spec": {"clusterSelector": {"matchLabels": {"cni": "b"}}}}),
        json!({"spec": {"clusterSelector": {"matchLabels": null}}}),
        json!({"metadata": {"finalizers": null}}),
        json!({"metadata": {"deletionTimestamp": now()}}),
        json!({"metadata": {"annotations": {annotation::PAUSED: ""}}}),
    ] {
        assert!(!applies_to(&patched(&*set, &edit), &cluster()), "{edit}");
    }
}

#[test]
fn a_binding_is_created_with_all_its_sets_and_owners() {
    let sets = ["cni", "csi"].map(|name| set_with_payloads(name, "ApplyOnce", &["a"]));
    let plan = plan(&Observed { binding: None, sets: sets.to_vec(), ..observed(sets[0].clone(), vec![]) });
    assert_eq!(writes(&plan), ["create ClusterResourceSetBinding demo"]);
    let expected = json!({
        "metadata": {"namespace": "home", "name": "demo", "ownerReferences": [owner("cni"), owner("csi")]},
        "spec": {"clusterName": "demo", "bindings": [{"clusterResourceSetName": "cni"}, {"clusterResourceSetName": "csi"}]},
    });
    assert_eq!(plan.chains.concat()[0].body(), Some(&expected));
}

#[test]
fn the_strategy_and_the_record_say_what_is_due() {
    let old = || Some("sha256:old".to_owned());
    for (strategy, name, known, expected) in [
        ("ApplyOnce", "a", None, &[INSTALL][..]),
        ("ApplyOnce", "a", Some((true, hash())), &[]),
        ("ApplyOnce", "a", Some((true, old())), &[]),
        ("ApplyOnce", "a", Some((false, hash())), &[INSTALL]),
        ("ApplyOnce", "broken", Some((true, old())), &[]),
        ("Reconcile", "a", Some((true, hash())), &[]),
        ("Reconcile", "a", Some((true, old())), &[RECORD, INSTALL]),
        ("Reconcile", "a", Some((false, old())), &[INSTALL]),
        ("Reconcile", "broken", Some((true, old())), &[RECORD]),
        ("Reconcile", "broken", Some((false, None)), &[]),
        ("Reconcile", "missing", Some((true, old())), &[]),
    ] {
        let records = known.iter().map(|(applied, hash)| record(name, *applied, hash.clone())).collect();
        let plan = plan(&observed(set_with_payloads("cni", strategy, &[name]), records));
        assert_eq!(writes(&plan), expected, "{strategy} {name} {known:?}");
        assert_eq!(plan.requeue_at.is_some(), expected.contains(&INSTALL));
        if expected.contains(&RECORD) {
            assert_eq!(recorded(&plan)[0][1], false);
        }
    }
}

#[test]
fn resources_go_in_order_each_once_and_past_the_bad_ones() {
    let set = set_with_payloads("cni", "ApplyOnce", &["z", "missing", "opaque", "broken", "a", "z"]);
    let plan = plan(&observed(set, vec![]));
    assert_eq!(writes(&plan), [RECORD, "install ConfigMap z", INSTALL]);
    assert_eq!(recorded(&plan), json!([["broken", false, null]]));
}

#[test]
fn an_answer_is_recorded_once_and_a_refusal_is_tried_again_later() {
    let set = set_with_payloads("cni", "ApplyOnce", &["a"]);
    let after = |refusal, rounds, records, seconds| {
        let (attempts, now) = (tried(&set, refusal, rounds), now() + SignedDuration::from_secs(seconds));
        plan(&Observed { attempts, now, ..observed(set.clone(), records) })
    };
    let done = after(None, 1, vec![], 0);
    assert_eq!((writes(&done), recorded(&done)), (vec![RECORD.to_owned()], json!([["a", true, hash()]])));
    assert_eq!((done.outcome, done.requeue_at), (Outcome::Done, None));

    let refused = after(Some("no"), 1, vec![], 0);
    assert_eq!(
        (writes(&refused), recorded(&refused)),
        (vec![RECORD.to_owned()], json!([["a", false, hash()]]))
    );
    assert_eq!(refused.waiting_for(), Some(WaitingFor::WorkloadCluster));
    for (rounds, delay) in [(1, 1), (3, 4), (u32::MAX, 120)] {
        let known = || vec![record("a", false, hash())];
        let early = after(Some("no"), rounds, known(), delay - 1);
        assert_eq!(
            (early.writes().count(), early.requeue_at),
            (0, Some(now() + SignedDuration::from_secs(delay)))
        );
        assert_eq!(writes(&after(Some("no"), rounds, known(), delay)), [INSTALL]);
    }
}

#[test]
fn a_cluster_that_cannot_be_reached_is_waited_for_only_if_something_is_due() {
    for (known, awaited) in
        [(Some("sha256:old".to_owned()), Some(WaitingFor::WorkloadCluster)), (hash(), None)]
    {
        let observed =
            observed(set_with_payloads("cni", "Reconcile", &["a"]), vec![record("a", true, known)]);
        let plan = plan(&Observed { outage: Some("No answer".to_owned()), ..observed });
        assert_eq!((plan.writes().count(), plan.waiting_for(), plan.requeue_at), (0, awaited, None));
    }
}

#[test]
fn a_restored_binding_gets_its_owner_back_and_keeps_its_records() {
    let mut observed =
        observed(set_with_payloads("cni", "ApplyOnce", &["a"]), vec![record("a", true, hash())]);
    observed.binding =
        observed.binding.map(|it| patched(&it, &json!({"metadata": {"ownerReferences": null}})));
    let plan = plan(&observed);
    assert_eq!(writes(&plan), [RECORD]);
    assert_eq!(
        plan.chains.concat()[0].body(),
        Some(&json!({"metadata": {"ownerReferences": [owner("cni")]}}))
    );
}

#[test]
fn a_binding_stays_within_its_schema() {
    let set = set_with_payloads("cni", "ApplyOnce", &["a"]);
    let names: Vec<String> = (0..100).map(|number| format!("old-{number}")).collect();
    let mut observed = observed(set.clone(), names.iter().map(|name| record(name, true, hash())).collect());
    observed.attempts = tried(&set, None, 1);
    assert_eq!(recorded(&plan(&observed)), json!([["a", true, hash()]]));

    observed.binding = Some(bound(&names.iter().map(|name| (&**name, vec![])).collect::<Vec<_>>()));
    assert!(!plan(&observed).has_writes());
}

#[test]
fn a_binding_goes_when_its_cluster_is_deleted() {
    let cluster = Arc::new(patched(&cluster(), &json!({"metadata": {"deletionTimestamp": now()}})));
    let plan = plan(&Observed { cluster, ..observed(set_with_payloads("cni", "ApplyOnce", &["a"]), vec![]) });
    assert_eq!(writes(&plan), ["delete ClusterResourceSetBinding demo"]);
}

#[test]
fn a_held_cluster_gets_nothing_until_it_has_a_binding() {
    let restored = Arc::new(patched(&cluster(), &json!({"metadata": {"finalizers": [finalizer::CLUSTER]}})));
    let mut observed =
        Observed { cluster: restored, ..observed(set_with_payloads("cni", "ApplyOnce", &["a"]), vec![]) };
    assert_eq!(writes(&plan(&observed)), [INSTALL]);
    observed.binding = None;
    let plan = plan(&observed);
    assert_eq!((writes(&plan), plan.waiting_for()), (vec![], Some(WaitingFor::TakeOver)));
}
