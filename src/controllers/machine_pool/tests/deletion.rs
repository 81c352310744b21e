//! Deleting a pool.

use super::*;

#[test]
fn pools_share_a_bootstrap_object() {
    let owners = |observed: &mut Observed| -> Vec<(String, bool)> {
        let owners = observed.config().metadata.owners().iter();
        owners.map(|owner| (owner.name.clone(), owner.controller == Some(true))).collect()
    };
    let mut second = Observed::fresh();
    Owner::of(&*pool("first")).controlling().add_to(&mut second.config().metadata);
    second.config().metadata.set_label(label::CLUSTER_NAME, "elsewhere");
    assert_eq!(second.step().outcome, Outcome::Done);
    assert_eq!(owners(&mut second), [("first".into(), true), ("pool".into(), false)]);
    assert_eq!(second.config().metadata.label(label::CLUSTER_NAME), Some("elsewhere"));

    // Another pool that uses the object, but does not own it yet, becomes its controller.
    let mut first = Observed::emptied();
    first.cluster_pools = vec![first.pool.clone(), pool("paused")];
    assert!(!first.step().object.metadata.has_finalizer(finalizer::MACHINE_POOL));
    assert_eq!(owners(&mut first), [("paused".into(), true)]);
}

#[test]
fn deletion_goes_in_order_and_ends_without_the_cluster() {
    fn no_config(observed: &mut Observed) {
        observed.bootstrap = Some(absent("Config"));
    }
    fn after(observed: &mut Observed, cause: Cause, seconds: i64) {
        no_config(observed);
        observed.disconnect(cause, 0);
        observed.step();
        observed.now = ago(-seconds);
    }
    const GONE: &str = "confirm-absent Group a";
    const DONE: &str = "confirm-absent Config a";
    let cases: [(&str, Change, &[&str], Option<&str>); 11] = [
        (
            "the start",
            |o| {
                *o = Observed::running_with_machines();
                delete(&mut o.pool().metadata)
            },
            &["delete Machine a", "delete Machine b"],
            Some("DrainingMachines"),
        ),
        (
            "Machines remain",
            |o| o.cluster_machines = Observed::running_with_machines().cluster_machines,
            &["delete Machine a", "delete Machine b"],
            Some("WaitingForMachinesDeletion"),
        ),
        (
            "no CRD",
            |o| o.infrastructure = ExternalLookup::Unusable(LookupError::unreadable("?".into())),
            &[],
            Some("WaitingForInfrastructureDeletion"),
        ),
        (
            "hosts gone",
            |_| {},
            &[GONE, "delete Node a", "delete Node b", "delete Config a"],
            Some("WaitingForBootstrapDeletion"),
        ),
        (
            "all gone",
            |o| {
                no_config(o);
                o.nodes = Ok(Vec::new())
            },
            &[GONE, DONE],
            None,
        ),
        (
            "no Cluster",
            |o| {
                no_config(o);
                o.cluster = None
            },
            &[GONE, "confirm-absent Cluster demo", DONE],
            None,
        ),
        (
            "the Cluster is going",
            |o| {
                no_config(o);
                delete(&mut Arc::make_mut(o.cluster.as_mut().unwrap()).metadata)
            },
            &[GONE, DONE],
            None,
        ),
        ("briefly unreachable", |o| after(o, Cause::Unreachable, 9), &[GONE], Some("DeletingNodes")),
        ("unreachable", |o| after(o, Cause::NoKubeconfig, 10), &[GONE, DONE], None),
        ("not tried since a restart", |o| after(o, Cause::Connecting, 60), &[GONE], Some("DeletingNodes")),
        (
            "no time limit",
            |o| {
                o.pool().spec.template.spec.deletion.node_deletion_timeout_seconds = Some(0);
                after(o, Cause::Unreachable, 9999)
            },
            &[GONE],
            Some("DeletingNodes"),
        ),
    ];
    for (name, change, expected, stage) in cases {
        let mut observed = Observed::emptied();
        change(&mut observed);
        let plan = plan(&observed);
        assert_eq!(writes(&plan), expected, "{name}");
        let has_finalizer = plan.object.metadata.has_finalizer(finalizer::MACHINE_POOL);
        assert_eq!(has_finalizer.then(|| condition(&plan, "Deleting").reason).as_deref(), stage, "{name}");
        assert_eq!(condition(&plan, "Available").status, ConditionStatus::False, "{name}");
        assert_eq!(plan.object.status.phase, Some(Phase::Deleting), "{name}");
    }
}

/// A deleted pool whose Machines are being deleted, and give these reasons for it.
fn leaving(reasons: [&str; 2]) -> Observed {
    let mut observed = Observed::running_with_machines();
    delete(&mut observed.pool().metadata);
    for (machine, reason) in observed.cluster_machines.iter_mut().map(Arc::make_mut).zip(reasons) {
        delete(&mut machine.metadata);
        machine.status.conditions.set(
            "Deleting",
            ConditionState::yes(reason),
            ObservedAt::new(&machine.metadata, NOW),
        );
    }
    observed
}

#[test]
fn the_providers_pool_is_deleted_only_when_every_machine_is_past_its_drain_and_hooks() {
    for (reason, expected) in [
        ("WaitingForPreDrainHook", &[][..]),
        ("DrainingNode", &[]),
        ("WaitingForVolumeDetach", &[]),
        ("WaitingForPreTerminateHook", &[]),
        ("WaitingForInfrastructureDeletion", &["delete Group a"]),
    ] {
        assert_eq!(writes(&plan(&leaving(["DeletingNode", reason]))), expected, "{reason}");
    }
}

#[test]
fn a_node_that_has_no_machine_takes_no_pod_that_the_others_lose() {
    let mut observed = leaving(["DrainingNode"; 2]);
    observed.cluster_machines.remove(1);
    let plan = plan(&observed);
    assert_eq!(writes(&plan), ["patch Node b"]);
    assert_eq!(plan.chains.concat()[0].body(), Some(&json!({"spec": {"unschedulable": true}})));
}

#[test]
fn drains_are_skipped_only_once_the_hosts_are_gone() {
    let mut observed = leaving(["DrainingNode"; 2]);
    observed.disconnect(Cause::Unreachable, 9999);
    assert_eq!(writes(&plan(&observed)), [""; 0]);
    observed.infrastructure = absent("Group");
    assert_eq!(writes(&plan(&observed)), ["confirm-absent Group a", "patch Machine a", "patch Machine b"]);
}

#[test]
fn a_time_limit_for_the_drain_reaches_machines_that_are_being_deleted() {
    for is_pool_deleted in [true, false] {
        let mut observed = leaving(["DrainingNode"; 2]);
        observed.pool().metadata.deletion_timestamp.take_if(|_| !is_pool_deleted);
        observed.pool().spec.template.spec.deletion.node_drain_timeout_seconds = Some(5);
        let bodies: Vec<Value> = plan(&observed).writes().filter_map(|it| it.body().cloned()).collect();
        assert_eq!(bodies, vec![json!({"spec": {"deletion": {"nodeDrainTimeoutSeconds": 5}}}); 2]);
    }
}

#[test]
fn a_providers_object_that_has_no_owner_is_adopted_and_then_deleted() {
    let mut observed = Observed::fresh();
    observed.pool().metadata.add_finalizer(finalizer::MACHINE_POOL);
    delete(&mut observed.pool().metadata);
    observed.nodes = Ok(Vec::new());
    assert_eq!(writes(&observed.step()), ["patch Group a", "delete Group a"]);
    assert_eq!(observed.group().metadata.controller().unwrap().uid, "pool");

    // Its provider does nothing about a deletion until there is an owner.
    delete(&mut observed.group().metadata);
    observed.group().metadata.owner_references = None;
    assert_eq!(writes(&observed.step()), ["patch Group a"]);

    observed.infrastructure = absent("Group");
    assert_eq!(writes(&observed.step()), ["confirm-absent Group a", "patch Config a", "delete Config a"]);
}

#[test]
fn a_foreground_deletion_does_not_wait_for_the_garbage_collector() {
    let mut observed = leaving(["DrainingNode"; 2]);
    observed.pool().metadata.add_finalizer("foregroundDeletion");
    assert_eq!(json!(plan(&observed).object.metadata.finalizers), json!([finalizer::MACHINE_POOL]));
}
