//! Which hosts belong to a pool, and what happens to their Nodes.

use super::*;

#[test]
fn one_reconcile_sets_a_pool_up_and_the_next_plans_nothing() {
    let mut observed = Observed::fresh();
    let first = observed.step();
    assert_eq!(writes(&first), ["patch Config a", "patch Group a", "patch Node a", "patch Node b"]);
    assert_eq!((counts(&first), &first.outcome), ([2; 4], &Outcome::Done));
    let pool = &first.object;
    assert!(pool.metadata.has_finalizer(finalizer::MACHINE_POOL));
    assert_eq!(pool.spec.provider_id_list, ["a", "b"]);
    assert_eq!(pool.spec.template.spec.bootstrap.data_secret_name.as_deref(), Some("data"));
    assert_eq!(pool.status.phase, Some(Phase::Running));
    assert!(pool.status.deprecated.v1beta1.common.conditions.is_true("Ready"));
    assert_eq!(observed.node(0).spec.taints, []);
    assert_eq!(observed.node(0).metadata.annotation(annotation::OWNER_NAME), Some("pool"));

    observed.now = ago(-3600);
    observed.list(true, &["a", "b", "a", ""], 2);
    let debounce = std::time::Duration::from_millis(20);
    assert_eq!(plan(&observed), Plan { debounce, ..Plan::new(&*observed.pool) });
}

#[test]
fn only_a_ready_pools_list_deletes_nodes() {
    let cases: [(&str, Change, &[&str], &[&str]); 12] = [
        ("ready", |o| o.list(true, &["a"], 1), &["a"], &["delete Node b"]),
        (
            "scaled to zero",
            |o| {
                o.list(true, &[], 0);
                o.pool().spec.replicas = Some(0)
            },
            &[],
            &["delete Node a", "delete Node b"],
        ),
        ("empty, while the spec wants more", |o| o.list(true, &[], 0), &[], &[]),
        ("unready", |o| o.list(false, &["a", "c"], 2), &["a", "b", "c"], &[]),
        ("empty by mistake", |o| o.list(true, &[], 2), &["a", "b"], &[]),
        ("no infrastructure", |o| o.infrastructure = absent("Group"), &["a", "b"], &[]),
        (
            "readiness is for an earlier list",
            |o| {
                o.list(true, &["a"], 1);
                o.group().is_status_behind = true
            },
            &["a", "b"],
            &[],
        ),
        (
            "the name is reused",
            |o| {
                o.list(true, &["a"], 1);
                o.node(1).spec.provider_id = "z".into();
                o.node(1).metadata.uid = Some("new".into())
            },
            &["a"],
            &[],
        ),
        (
            "another pool's",
            |o| {
                o.list(true, &["a"], 1);
                o.node(1).metadata.set_annotation(annotation::OWNER_NAME, "other")
            },
            &["a"],
            &[],
        ),
        (
            "a lone Machine's",
            |o| {
                o.list(true, &["a"], 1);
                o.node(1).metadata.annotations = Some([(annotation::MACHINE.into(), "m".into())].into())
            },
            &["a"],
            &[],
        ),
        (
            "dropped during an outage",
            |o| {
                o.list(true, &["a"], 1);
                o.pool().spec.provider_id_list = vec!["a".into()]
            },
            &["a"],
            &["delete Node b"],
        ),
        (
            "dropped earlier, unready now",
            |o| {
                o.list(false, &["a"], 1);
                o.pool().spec.provider_id_list = vec!["a".into()]
            },
            &["a"],
            &[],
        ),
    ];
    for (name, change, ids, expected) in cases {
        let mut observed = Observed::running();
        change(&mut observed);
        let plan = plan(&observed);
        assert_eq!(plan.object.spec.provider_id_list, ids, "{name}");
        assert_eq!(writes(&plan), expected, "{name}");
    }
}

#[test]
fn a_listed_node_gets_its_taints_while_the_pool_is_unready() {
    let mut observed = Observed::fresh();
    observed.list(false, &["a"], 2);
    observed.pool().spec.template.spec.taints =
        serde_json::from_value(json!([{"key": "gpu", "effect": "NoSchedule", "propagation": "Always"}]))
            .unwrap();
    assert_eq!(observed.step().waiting_for(), Some(WaitingFor::Infrastructure));
    assert_eq!(json!(observed.node(0).spec.taints), json!([{"key": "gpu", "effect": "NoSchedule"}]));
    assert_eq!(observed.node(1).spec.taints[0].key, taint::UNINITIALIZED);
}

#[test]
fn a_missing_count_becomes_one_or_keeps_the_running_size() {
    for (mut observed, expected) in [(Observed::fresh(), 1), (Observed::running(), 2)] {
        observed.pool().spec.replicas = None;
        assert_eq!(plan(&observed).object.spec.replicas, Some(expected));
    }
}

#[test]
fn a_node_that_an_empty_list_spared_goes_once_a_list_of_other_hosts_lacks_it() {
    let mut observed = Observed::running();
    observed.list(true, &[], 0);
    assert_eq!(writes(&observed.step()), [""; 0]);
    observed.list(true, &["a"], 1);
    assert_eq!(writes(&observed.step()), ["delete Node b"]);
}

#[test]
fn no_write_waits_for_that_of_another_object() {
    let mut observed = Observed::fresh();
    observed.group().fields.machine_kind = Some("Host".into());
    observed.infra_machines = vec![host("a"), host("b")];
    let chains = plan(&observed).chains;
    let first = chains.concat();
    assert_eq!(first.len(), 6);
    assert!(chains.iter().all(|chain| chain.len() == 1), "{chains:?}");
    // The pool's own spec is stored only if no write has failed, and here it gains the list of hosts.
    assert!(first.iter().all(|write| write.is_best_effort), "{first:?}");
    observed.pool = Arc::new(plan(&observed).object);
    assert!(plan(&observed).writes().all(|write| !write.is_best_effort));
}
