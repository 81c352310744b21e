//! Tests of the planner for one ClusterResourceSet.

use capstan_api::names::condition::RESOURCES_APPLIED;

use super::*;
use crate::resource_set::plan::plan;

/// The set selects Cluster `demo`, which has these records.
fn observed(resource_set: SetWithPayloads, records: Vec<Value>) -> Observed {
    let binding = bound(&[("cni", records)]);
    let (name, attempts) = ("demo".to_owned(), Attempts::default());
    let cluster =
        SelectedCluster { name, apply_state: ApplyState::Ready, binding: Some(binding.clone()), attempts };
    Observed {
        resource_set,
        clusters: vec![cluster],
        bindings: vec![BindingWithCluster { binding, has_cluster: true }],
        owned: Vec::new(),
        now: now(),
    }
}

/// The status and reason, the old list's reason and severity, and the message.
fn reported(observed: &Observed) -> String {
    let status = plan(observed).object.status;
    let new = status.conditions.get(RESOURCES_APPLIED).unwrap();
    let old = status.deprecated.v1beta1.conditions.get(RESOURCES_APPLIED).unwrap().clone();
    assert_eq!((old.status, status.observed_generation), (new.status, Some(1)));
    let (reason, severity) = (old.reason.unwrap_or_default(), old.severity.unwrap_or_default());
    format!("{:?} {} ({reason}/{severity}) {}", new.status, new.reason, new.message)
}

#[test]
fn a_bad_resource_is_reported_by_name_while_some_cluster_needs_it() {
    let (applied, missing) = ("True Applied (/) ", "* ConfigMap missing does not exist");
    for (strategy, resources, done, expected) in [
        ("ApplyOnce", &["a"][..], &["a"][..], applied.to_owned()),
        ("ApplyOnce", &["missing"], &["missing"], applied.to_owned()),
        ("Reconcile", &["missing"], &["missing"], format!("False NotApplied (RetrievingResourceFailed/Warning) {missing}")),
        (
            "ApplyOnce",
            &["broken", "a"],
            &["a"],
            "False NotApplied (ApplyFailed/Warning) * ConfigMap broken cannot be read: key a: line 1: invalid YAML at column 5: mapping values are not allowed in this context".to_owned(),
        ),
        (
            "ApplyOnce",
            &["a", "missing", "opaque"],
            &[],
            format!(
                "False WrongSecretType (WrongSecretType/Warning) * Secret opaque does not have the type {}\n{missing}\n\
                 * Cluster demo: resources are being applied",
                secret::RESOURCE_SET_TYPE
            ),
        ),
    ] {
        let records = done.iter().map(|name| record(name, true, hash())).collect();
        assert_eq!(reported(&observed(set_with_payloads("cni", strategy, resources), records)), expected);
    }
}

#[test]
fn a_cluster_that_lacks_a_resource_is_named_with_the_cause() {
    let set = set_with_payloads("cni", "ApplyOnce", &["a"]);
    let waiting = "False WaitingForClusters (WaitingForClusters/Info) * Cluster demo:";
    for (apply_state, refusal, expected) in [
        (ApplyState::Paused, None, format!("{waiting} paused")),
        (ApplyState::Unreachable, None, format!("{waiting} waiting for a connection")),
        (
            ApplyState::Ready,
            Some("no"),
            "False NotApplied (ApplyFailed/Warning) * ConfigMap a, in Cluster demo: no".to_owned(),
        ),
    ] {
        let mut observed = observed(set.clone(), vec![]);
        (observed.clusters[0].apply_state, observed.clusters[0].attempts) =
            (apply_state, tried(&set, refusal, 1));
        assert_eq!(reported(&observed), expected);
    }
}

#[test]
fn a_set_owns_its_resources_once_it_selects_a_cluster() {
    let mut observed =
        observed(set_with_payloads("cni", "ApplyOnce", &["a", "opaque", "missing", "a"]), vec![]);
    let owning = plan(&observed);
    assert_eq!(writes(&owning), ["patch ConfigMap a"]);
    assert_eq!(
        owning.chains.concat()[0].body(),
        Some(&json!({"metadata": {"ownerReferences": [owner("cni")]}}))
    );

    (observed.resource_set, observed.clusters) = (set_with_payloads("cni", "ApplyOnce", &["a"]), Vec::new());
    assert!(!plan(&observed).has_writes());
    assert!(reported(&observed).starts_with("Unknown NoClusterSelected"));
}

#[test]
fn a_deleted_set_leaves_each_binding_and_deletes_those_that_it_had_alone() {
    let mut observed = observed(set_with_payloads("cni", "ApplyOnce", &["a"]), vec![]);
    observed.resource_set.set =
        patched(&observed.resource_set.set, &json!({"metadata": {"deletionTimestamp": now()}}));
    let binding = bound(&[("cni", vec![]), ("csi", vec![])]);
    observed.bindings.push(BindingWithCluster { binding, has_cluster: true });
    let plan = plan(&observed);
    assert_eq!(
        writes(&plan),
        ["delete ClusterResourceSetBinding demo", "patch ClusterResourceSetBinding demo"]
    );
    let remaining = json!({
        "metadata": {"ownerReferences": [owner("csi")]},
        "spec": {"bindings": [{"clusterResourceSetName": "csi"}]},
    });
    assert_eq!(plan.chains.concat()[1].body(), Some(&remaining));
    assert!(!plan.object.metadata.has_finalizer(finalizer::RESOURCE_SET));
}

#[test]
fn a_binding_goes_after_its_cluster_unless_it_has_just_been_restored() {
    for (owners, age, is_deleted) in
        [(json!([owner("cni")]), 0, true), (json!(null), 59, false), (json!(null), 60, true)]
    {
        let created = now() - SignedDuration::from_mins(age);
        let edit = json!({"metadata": {"ownerReferences": owners, "creationTimestamp": created}});
        let plan = plan(&Observed {
            owned: Vec::new(),
            resource_set: set_with_payloads("cni", "ApplyOnce", &["a"]),
            clusters: Vec::new(),
            bindings: vec![BindingWithCluster {
                binding: patched(&bound(&[("cni", vec![])]), &edit),
                has_cluster: false,
            }],
            now: now(),
        });
        let deletion = ["confirm-absent Cluster demo", "delete ClusterResourceSetBinding demo"];
        assert_eq!(writes(&plan), if is_deleted { &deletion[..] } else { &[] }, "{edit}");
        assert_eq!(plan.requeue_at.is_none(), is_deleted);
    }
}
