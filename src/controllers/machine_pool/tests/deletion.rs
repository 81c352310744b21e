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

    // An heir that has not got round to owning it is given control.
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
        observed.cut_off(cause, 0);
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
            &["delete Group a", "delete Machine a", "delete Machine b"],
            Some("WaitingForInfrastructureDeletion"),
        ),
        (
            "Machines remain",
            |o| o.cluster_machines = Observed::running_with_machines().cluster_machines,
            &["delete Machine a", "delete Machine b"],
            Some("WaitingForMachinesDeletion"),
        ),
        (
            "no CRD",
            |o| o.infrastructure = Referent::Unusable(Unusable::unreadable("?".into())),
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
        let is_held = plan.object.metadata.has_finalizer(finalizer::MACHINE_POOL);
        assert_eq!(is_held.then(|| verdict(&plan, "Deleting").reason).as_deref(), stage, "{name}");
        assert_eq!(verdict(&plan, "Available").status, Truth::False, "{name}");
        assert_eq!(plan.object.status.phase, Some(Phase::Deleting), "{name}");
    }
}

#[test]
fn drains_are_waived_once_the_hosts_are_gone_or_the_cluster_stays_unreachable() {
    let draining = || {
        let mut observed = Observed::running_with_machines();
        delete(&mut observed.pool().metadata);
        delete(&mut observed.group().metadata);
        observed.cluster_machines.iter_mut().for_each(|machine| delete(&mut Arc::make_mut(machine).metadata));
        observed
    };
    let cases: [(&str, Change, &[&str]); 5] = [
        ("reachable", |_| {}, &[]),
        ("briefly unreachable", |o| o.cut_off(Cause::Unreachable, 299), &[]),
        ("not tried since a restart", |o| o.cut_off(Cause::Connecting, 300), &[]),
        ("unreachable", |o| o.cut_off(Cause::Unreachable, 300), &["patch Machine a", "patch Machine b"]),
        (
            "hosts gone",
            |o| o.infrastructure = absent("Group"),
            &["confirm-absent Group a", "patch Machine a", "patch Machine b"],
        ),
    ];
    for (name, change, expected) in cases {
        let mut observed = draining();
        change(&mut observed);
        assert_eq!(writes(&plan(&observed)), expected, "{name}");
    }
}
