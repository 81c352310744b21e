//! A pool's counters, conditions and phase.

use super::*;
use crate::fixtures::describe_legacy_conditions;

#[test]
fn status_follows_the_hosts() {
    fn scale_externally(observed: &mut Observed, manager: &str) {
        observed.pool().metadata.set_annotation(annotation::REPLICAS_MANAGED_BY, manager);
        observed.pool().spec.replicas = Some(5);
    }
    const TYPES: [&str; 6] =
        ["Available", "MachinesReady", "MachinesUpToDate", "RollingOut", "ScalingUp", "ScalingDown"];
    // The last column has the first letter of each condition's status.
    let cases: [(&str, Change, [i32; 4], Phase, &str); 13] = [
        ("at rest", |_| {}, [2, 2, 2, 2], Phase::Running, "TTTFFF"),
        ("asked for more", |o| o.pool().spec.replicas = Some(3), [2, 2, 2, 2], Phase::ScalingUp, "FTTFTF"),
        ("asked for fewer", |o| o.pool().spec.replicas = Some(1), [2, 2, 2, 2], Phase::ScalingDown, "TTTFFT"),
        (
            "a host has no Node",
            |o| o.list(true, &["a", "b", "c"], 3),
            [3, 2, 2, 2],
            Phase::ScalingDown,
            "TUUFFT",
        ),
        ("a host has no ID", |o| o.list(true, &["a"], 2), [2, 1, 1, 1], Phase::ScalingUp, "FUUFFF"),
        (
            "a Node is down",
            |o| o.node(0).status.conditions[0].status = ConditionStatus::False,
            [2, 1, 1, 2],
            Phase::ScalingUp,
            "FFTFFF",
        ),
        (
            "too young",
            |o| o.pool().spec.template.spec.min_ready_seconds = Some(90),
            [2, 2, 0, 2],
            Phase::Running,
            "FTTFFF",
        ),
        (
            "a new version",
            |o| o.pool().spec.template.spec.version = Some("v1.35.0".into()),
            [2, 2, 2, 0],
            Phase::Running,
            "TTFTFF",
        ),
        (
            "unready but serving",
            |o| o.list(false, &["a", "b"], 2),
            [2, 2, 2, 2],
            Phase::Provisioned,
            "TTTFFF",
        ),
        ("scaled externally", |o| scale_externally(o, ""), [2, 2, 2, 2], Phase::Scaling, "TTTFFF"),
        ("not scaled externally", |o| scale_externally(o, "false"), [2, 2, 2, 2], Phase::ScalingUp, "FTTFTF"),
        (
            "empty",
            |o| {
                o.list(true, &[], 0);
                o.pool().spec.replicas = Some(0)
            },
            [0; 4],
            Phase::Running,
            "TTTFFF",
        ),
        ("long cut off", |o| o.disconnect(Cause::Unreachable, 301), [2, 0, 0, 0], Phase::ScalingUp, "UUUFFF"),
    ];
    for (name, change, expected, phase, statuses) in cases {
        let mut observed = Observed::running();
        change(&mut observed);
        let plan = plan(&observed);
        let found = TYPES.map(|r#type| format!("{:?}", condition(&plan, r#type).status).remove(0));
        assert_eq!(String::from_iter(found), statuses, "{name}");
        assert_eq!((counts(&plan), plan.object.status.phase), (expected, Some(phase)), "{name}");
    }
}

#[test]
fn the_pool_is_requeued_for_when_a_new_node_becomes_available() {
    let mut observed = Observed::running();
    observed.pool().spec.template.spec.min_ready_seconds = Some(90);
    assert_eq!(plan(&observed).requeue_at, Some(ago(-30)));
}

#[test]
fn a_managed_services_choice_of_patch_release_is_up_to_date() {
    for (desired, running, is_current) in [
        ("v1.34.0", "v1.34.3-eks-113cf36", true),
        ("1.34", "v1.34.3+rke2r1", true),
        ("v1.34.4", "v1.34.3", false),
        ("v1.33.9", "v1.34.3", false),
        ("latest", "v1.34.3", true),
    ] {
        let mut observed = Observed::running();
        observed.pool().spec.template.spec.version = Some(desired.into());
        observed.list(true, &["a"], 1);
        observed.node(0).status.node_info.as_mut().unwrap().kubelet_version = running.into();
        assert_eq!(condition(&plan(&observed), "MachinesUpToDate").is_true(), is_current, "{desired}");
    }
}

#[test]
fn a_short_outage_changes_nothing_and_vouches_for_no_new_generation() {
    let mut observed = Observed::running();
    observed.disconnect(Cause::Unreachable, 10);
    let during_outage = plan(&observed);
    assert_eq!(during_outage.object, *observed.pool);
    assert_eq!(
        (during_outage.waiting_for(), during_outage.requeue_at),
        (Some(WaitingFor::WorkloadCluster), Some(ago(-290)))
    );

    observed.pool().metadata.generation = Some(2);
    assert_eq!(plan(&observed).object.status.observed_generation, Some(1));
}

#[test]
fn the_old_status_follows_the_hosts() {
    let short = "BootstrapReady InfrastructureReady Ready:WaitingForReplicasReady/Info \
                 ReplicasReady:WaitingForReplicasReady/Info";
    // The counts are ready, available and unavailable.
    let cases: [(Change, [i32; 3], &str); 3] = [
        (|_| {}, [2, 2, 0], "BootstrapReady InfrastructureReady Ready ReplicasReady"),
        (|o| o.node(0).status.conditions[0].status = ConditionStatus::False, [1, 1, 1], short),
        (|o| o.pool().spec.replicas = Some(3), [2, 2, 0], short),
    ];
    for (change, counts, expected) in cases {
        let mut observed = Observed::running();
        change(&mut observed);
        observed.pool().status.deprecated.v1beta1.common.failure_reason = Some("Stale".to_owned());
        let old = plan(&observed).object.status.deprecated.v1beta1;
        assert_eq!([old.ready_replicas, old.available_replicas, old.unavailable_replicas], counts.map(Some));
        assert_eq!(
            (&*describe_legacy_conditions(&old.common.conditions), old.common.failure_reason),
            (expected, None)
        );
    }
    let lost = plan(&Observed { infrastructure: absent("Group"), ..Observed::running() }).object.status;
    assert_eq!(lost.deprecated.v1beta1.common.failure_reason.as_deref(), Some("InvalidConfiguration"));
}

#[test]
fn a_listed_host_with_no_machine_counts_by_its_node() {
    for kind in ["Group", "Host"] {
        let mut observed = Observed::fresh();
        observed.group().fields.machine_kind = Some(kind.into());
        let plan = observed.step();
        assert_eq!(counts(&plan), [2, 2, 2, 2], "{kind}");
        assert!(condition(&plan, "Available").is_true(), "{kind}");
    }

    let mut observed = Observed::running_with_machines();
    observed.list(true, &["a", "b", "c"], 3);
    observed.nodes.as_mut().unwrap().push(node("c"));
    assert_eq!(counts(&observed.step()), [3, 3, 3, 3]);
    observed.node(2).status.conditions[0].status = ConditionStatus::False;
    let plan = observed.step();
    assert_eq!(counts(&plan), [3, 2, 2, 3]);
    assert!(
        condition(&plan, "MachinesReady").message.contains("Host c"),
        "{:?}",
        condition(&plan, "MachinesReady")
    );
}

#[test]
fn a_host_whose_machine_is_on_its_way_is_counted_once_and_is_not_ready_before_it() {
    for has_id in [true, false] {
        let mut observed = Observed::running_with_machines();
        observed.list(true, &["a", "b", "c"], 3);
        observed.nodes.as_mut().unwrap().push(node("c"));
        observed.infra_machines.push(host("c"));
        found_mut(&mut observed.infra_machines[2]).fields.provider_id.take_if(|_| !has_id);
        // The first reconcile creates the Machine, which has no provider ID yet.
        for _ in 0..2 {
            assert_eq!(counts(&observed.step())[..3], [3, 2, 2], "{has_id}");
        }
    }
}

#[test]
fn a_provider_that_names_its_own_kind_gets_no_machine_and_none_is_awaited_after_a_move() {
    let mut observed = Observed::running();
    observed.group().fields.machine_kind = Some("Group".into());
    let labelled = json!({"metadata": {"name": "a", "labels": {label::POOL_NAME: "pool"}}});
    observed.infra_machines = vec![ExternalLookup::example("Group", Contract::V1Beta1, labelled)];
    assert_eq!(writes(&plan(&observed)), [""; 0]);
    observed.pool().status = Default::default();
    assert!(crate::shared::restore::is_restored(&*observed.pool));
    assert!(crate::machine_pool::machines::restore_wait(&observed).is_none());
}
