//! Creating, deleting and remediating a pool's Machines.

use super::*;

#[test]
fn a_new_machine_has_all_its_fields() {
    let mut observed = Observed::fresh();
    observed.pool().spec.template.metadata.labels = [("team".into(), "red".into())].into();
    observed.pool().spec.template.spec.min_ready_seconds = Some(5);
    observed.group().fields.machine_kind = Some("Host".into());
    observed.infra_machines = vec![host("a"), host("leaving"), host("foreign")];
    delete(&mut found_mut(&mut observed.infra_machines[1]).metadata);
    found_mut(&mut observed.infra_machines[2]).metadata.set_label(label::POOL_NAME, "other");
    observed.step();
    let owner = json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachinePool", "name": "pool", "uid": "pool",
        "controller": true, "blockOwnerDeletion": true,
    });
    let labels = json!({"team": "red", label::CLUSTER_NAME: "demo", label::POOL_NAME: "pool"});
    assert_eq!(
        json!(observed.cluster_machines),
        json!([{
            "metadata": {
                "name": "a", "namespace": "default", "labels": labels,
                "finalizers": [finalizer::MACHINE], "ownerReferences": [owner],
            },
            "spec": {
                "clusterName": "demo", "version": "v1.34.3", "minReadySeconds": 5,
                "bootstrap": {"dataSecretName": ""},
                "infrastructureRef": {"apiGroup": "example.com", "kind": "Host", "name": "a"},
            },
        }])
    );
}

#[test]
fn a_kubelets_version_is_copied_only_in_the_form_that_the_webhooks_keep() {
    for (reported, copied) in
        [("v1.34.3-eks-1", Some("v1.34.3-eks-1")), ("1.34.3", Some("v1.34.3")), ("v1.34", None)]
    {
        let mut observed = Observed::fresh();
        observed.group().fields.machine_kind = Some("Host".into());
        observed.infra_machines = vec![host("a")];
        let status = json!({"nodeInfo": {"kubeletVersion": reported}});
        observed.nodes = Ok(vec![object("a", json!({"spec": {"providerID": "a"}, "status": status}))]);
        observed.step();
        assert_eq!(observed.cluster_machines[0].spec.version.as_deref(), copied);
    }
}

#[test]
fn machines_are_created_and_deleted_only_when_that_is_safe() {
    fn machine_b(observed: &mut Observed) -> &mut Machine {
        Arc::make_mut(&mut observed.cluster_machines[1])
    }
    fn drop_b(observed: &mut Observed, is_ready: bool, host: ExternalLookup<InfraMachine>) {
        observed.list(is_ready, &["a"], 1);
        observed.unlisted_hosts.insert("b".into(), host);
    }
    fn leaving() -> ExternalLookup<InfraMachine> {
        let mut host = host("b");
        delete(&mut found_mut(&mut host).metadata);
        host
    }
    let cases: [(&str, Change, &[&str]); 11] = [
        ("a new host", |o| o.infra_machines.push(host("c")), &["apply Machine c"]),
        (
            "under a deleted Cluster",
            |o| {
                o.infra_machines.push(host("c"));
                delete(&mut Arc::make_mut(o.cluster.as_mut().unwrap()).metadata)
            },
            &[],
        ),
        ("restored with no owner", |o| machine_b(o).metadata.owner_references = None, &[]),
        ("named otherwise", |o| machine_b(o).metadata.name = Some("old-b".into()), &[]),
        ("another's Machine has the host", |o| machine_b(o).metadata = pool("lone").metadata.clone(), &[]),
        (
            "unlisted, object gone",
            |o| drop_b(o, true, absent("Host")),
            &["confirm-absent Host a", "delete Machine b"],
        ),
        ("unlisted, object going", |o| drop_b(o, true, leaving()), &["delete Machine b"]),
        ("unlisted, object staying", |o| drop_b(o, true, host("b")), &["delete Node b"]),
        (
            "unlisted, object unreadable",
            |o| drop_b(o, true, ExternalLookup::Unusable(LookupError::unreadable("?".into()))),
            &["delete Node b"],
        ),
        ("unlisted by an unready pool", |o| drop_b(o, false, absent("Host")), &[]),
        (
            "already being deleted",
            |o| {
                drop_b(o, true, leaving());
                delete(&mut machine_b(o).metadata)
            },
            &[],
        ),
    ];
    for (name, change, expected) in cases {
        let mut observed = Observed::running_with_machines();
        change(&mut observed);
        let mut plan = plan(&observed);
        // The writer skips these unless they change something.
        for chain in &mut plan.chains {
            chain.retain(|write| !matches!(write.verb, Verb::Apply { uid: Some(_), .. }));
        }
        assert_eq!(writes(&plan), expected, "{name}");
    }
}

#[test]
fn a_machine_that_is_being_deleted_is_a_replica_and_nothing_more() {
    let mut observed = Observed::running_with_machines();
    assert_eq!(counts(&plan(&observed)), [2; 4]);
    observed.pool().spec.replicas = Some(1);
    observed.list(true, &["a"], 1);
    delete(&mut Arc::make_mut(&mut observed.cluster_machines[1]).metadata);
    let plan = plan(&observed);
    assert_eq!((counts(&plan), &plan.object.status.phase), ([2, 1, 1, 1], &Some(Phase::ScalingDown)));
    assert!(!condition(&plan, "RollingOut").is_true());
}

#[test]
fn an_outage_leaves_machines_their_versions() {
    let mut observed = Observed::running_with_machines();
    let before = plan(&observed).chains.concat();
    observed.disconnect(Cause::Unreachable, 1000);
    assert_eq!(plan(&observed).chains.concat(), before);
}

#[test]
fn a_marked_machine_is_deleted_only_when_remediation_is_allowed() {
    for (remediation_readiness, is_deleted) in [
        (Some(RemediationReadiness::Ready), true),
        (Some(RemediationReadiness::Unreachable), false),
        (None, false),
    ] {
        let mut observed = Observed::running_with_machines();
        let machine = Arc::make_mut(&mut observed.cluster_machines[0]);
        for r#type in ["HealthCheckSucceeded", "OwnerRemediated"] {
            machine.status.conditions.set(
                r#type,
                ConditionState::no("Unhealthy"),
                ObservedAt::new(&machine.metadata, NOW),
            );
        }
        observed.remediation_readiness = remediation_readiness;
        let writes = plan(&observed).chains.concat();
        let deleted =
            writes.iter().filter_map(|write| Some((write.reason.as_ref()?.code, write.key.name.as_str())));
        assert_eq!(Vec::from_iter(deleted), Vec::from_iter(is_deleted.then_some(("Remediation", "a"))));
    }
}

#[test]
fn in_a_held_cluster_no_machine_is_deleted() {
    let mut observed = Observed::running_with_machines();
    let machine = Arc::make_mut(&mut observed.cluster_machines[0]);
    for r#type in ["HealthCheckSucceeded", "OwnerRemediated"] {
        machine.status.conditions.set(
            r#type,
            ConditionState::no("R"),
            ObservedAt::new(&machine.metadata, NOW),
        );
    }
    observed.remediation_readiness = Some(RemediationReadiness::Ready);
    let deletes = |observed: &Observed| plan(observed).writes().any(|write| write.reason.is_some());
    assert!(deletes(&observed));
    observed.cluster = crate::fixtures::patched(&observed.cluster, &crate::fixtures::take_over_hold());
    assert!(!deletes(&observed));
}

const MAX_IN_FLIGHT: &str = "capstan.cluster.x-k8s.io/remediation-max-in-flight";

/// Both Machines are marked.
fn unhealthy() -> Observed {
    let mut observed = Observed::running_with_machines();
    for machine in observed.cluster_machines.iter_mut().map(Arc::make_mut) {
        for r#type in ["HealthCheckSucceeded", "OwnerRemediated"] {
            machine.status.conditions.set(
                r#type,
                ConditionState::no("R"),
                ObservedAt::new(&machine.metadata, NOW),
            );
        }
    }
    observed.remediation_readiness = Some(RemediationReadiness::Ready);
    observed
}

fn remediated(observed: &Observed) -> Vec<String> {
    let deletions = plan(observed)
        .chains
        .concat()
        .into_iter()
        .filter(|write| write.reason.as_ref().map(|reason| reason.code) == Some("Remediation"));
    deletions.map(|write| write.key.name).collect()
}

#[test]
fn the_next_unhealthy_machine_waits_until_the_last_ones_replacement_has_a_node() {
    let mut observed = unhealthy();
    assert_eq!(remediated(&observed), ["a"]);
    delete(&mut Arc::make_mut(&mut observed.cluster_machines[0]).metadata);
    assert_eq!(remediated(&observed), [""; 0]);
    assert!(condition(&plan(&observed), "Remediating").message.contains(MAX_IN_FLIGHT));

    observed.cluster_machines.remove(0);
    observed.infra_machines[0] = host("c");
    assert_eq!(remediated(&observed), [""; 0]);
    observed.step();
    assert_eq!(remediated(&observed), [""; 0]);
    Arc::make_mut(&mut observed.cluster_machines[1]).status.node_ref = Some(NodeRef { name: "c".into() });
    assert_eq!(remediated(&observed), ["b"]);
}

#[test]
fn an_externally_scaled_pool_whose_provider_replaces_nothing_gives_up_one_machine() {
    let mut observed = unhealthy();
    observed.pool().metadata.set_annotation(annotation::REPLICAS_MANAGED_BY, "autoscaler");
    assert_eq!(remediated(&observed), ["a"]);
    observed.cluster_machines.remove(0);
    observed.infra_machines.remove(0);
    observed.list(true, &["b"], 1);
    assert_eq!(remediated(&observed), [""; 0]);
}

#[test]
fn an_annotation_says_how_many_machines_are_remediated_at_a_time() {
    for (value, count) in [("2", 2), ("100%", 2), ("10%", 1), ("0", 0), ("many", 0), ("-1", 0)] {
        let mut observed = unhealthy();
        observed.pool().metadata.set_annotation(MAX_IN_FLIGHT, value);
        assert_eq!(remediated(&observed).len(), count, "{value}");
        let message = condition(&plan(&observed), "Remediating").message;
        assert_eq!(message.contains(MAX_IN_FLIGHT), count < 2, "{value}: {message}");
    }
}
