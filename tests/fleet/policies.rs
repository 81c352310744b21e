//! Windows, budgets and the maximum age.

use capstan_api::names::annotation;
use serde_json::{Value, json};

use super::{Fleet, class, freeze_until, in_seconds, name_of};
use crate::support::eventually;

const SMALL: &str = "small debian-12";

#[test]
fn nothing_rolls_during_a_freeze_or_under_an_invalid_policy_while_scaling_and_healing_go_on() {
    let fleet = Fleet::start("windows");
    fleet.add_cluster("demo", "rest", &[1, 1]);
    fleet.wait_until_converged("demo");
    let until = in_seconds(3600);
    fleet.set_policy(json!({"maintenance": freeze_until(until)}));
    fleet.wait_until_converged("demo");

    fleet.edit_topology(
        "demo",
        json!({"version": "v1.35.0", "variables": [{"name": "image", "value": "debian-13"}]}),
    );
    assert_eq!(
        fleet.wait_for_delay("demo", "Frozen"),
        format!("Freeze test of FleetPolicy windows delays rollouts until {until}")
    );
    fleet.test.provide("HostedControlPlaneTemplate/base", json!({"template": {"spec": {"tier": "premium"}}}));
    fleet.scale("demo", 2);
    fleet.wait_for_hosts("demo", &[SMALL; 3]);
    let control_plane = || fleet.test.list("HostedControlPlane").remove(0)["spec"].take();
    assert_eq!([&control_plane()["version"], &control_plane()["tier"]], ["v1.34.3", "standard"]);

    // No webhook is in force here, so this is stored.
    fleet.set_policy(json!({"maintenance": {"timeZone": "Europe/Berlim"}}));
    assert!(fleet.wait_for_delay("demo", "PolicyUnreadable").contains("spec.maintenance.timeZone"));
    fleet.break_a_host("demo");
    fleet.wait_for_hosts("demo", &[SMALL; 3]);

    // Nothing but the end of the freeze triggers the upgrade.
    fleet.set_policy(json!({"maintenance": freeze_until(in_seconds(2))}));
    fleet.wait_for_hosts("demo", &["small debian-13"; 3]);
    fleet.wait_until_converged("demo");
    assert_eq!([&control_plane()["version"], &control_plane()["tier"]], ["v1.35.0", "premium"]);

    // Only the provider knows what its own fields cause, so those wait too.
    fleet.set_policy(json!({"maintenance": freeze_until(until)}));
    fleet.test.provide("HostedControlPlaneTemplate/base", json!({"template": {"spec": {"tier": "gold"}}}));
    fleet.wait_for_delay("demo", "Frozen");
    assert_eq!(control_plane()["tier"], "premium");
    fleet.test.patch("Cluster/demo", json!({"metadata": {"annotations": {annotation::OPEN_UNTIL: until}}}));
    eventually(|| {
        (control_plane()["tier"] == "gold")
            .then_some(())
            .ok_or("the annotation to open the window".to_owned())
    });

    fleet.test.delete("FleetPolicy/windows");
    fleet.test.wait_gone("ClusterRecord/demo");
    fleet.finish();
}

#[test]
fn a_budget_covers_all_groups_but_no_remediation_and_old_machines_expire_within_it() {
    let fleet = Fleet::start("budgets");
    let test = &fleet.test;
    fleet.add_cluster("demo", "rest", &[2, 2]);
    fleet.wait_until_converged("demo");
    fleet.set_policy(json!({"budget": {"maxDisrupted": "10%"}}));
    let hook = format!("{}/test", annotation::PRE_DRAIN_HOOK_PREFIX);
    let set_hook = |machine: &str, value: Value| {
        test.patch(&format!("Machine/{machine}"), json!({"metadata": {"annotations": {&hook: value}}}));
    };
    let old = fleet.machines("demo");
    old.iter().for_each(|machine| set_hook(machine, json!("")));
    let deleting = || {
        let machines =
            test.list("Machine").into_iter().filter(|it| it["metadata"]["deletionTimestamp"].is_string());
        Vec::from_iter(machines.map(|it| name_of(&it)))
    };

    test.apply(class("large"));
    let first = eventually(|| deleting().pop().ok_or("a Machine to be deleted".to_owned()));
    fleet.wait_for_delay("demo", "WaitingForBudget");
    test.settle();
    assert_eq!((deleting(), fleet.machines("demo").len()), (vec![first.clone()], 5));

    let of_other_group = old.iter().find(|it| it[..6] != first[..6]).unwrap();
    set_hook(of_other_group, Value::Null);
    fleet.workload("demo").break_down(of_other_group);
    test.wait_gone(&format!("Machine/{of_other_group}"));
    old.iter().filter(|it| *it != of_other_group).rev().for_each(|machine| set_hook(machine, Value::Null));
    fleet.wait_for_hosts("demo", &["large debian-12"; 4]);
    fleet.wait_until_converged("demo");

    let (machines, workload) = (fleet.machines("demo"), fleet.workload("demo"));
    for machine in &machines[1..3] {
        workload
            .patch("nodes", machine, &json!({"metadata": {"creationTimestamp": "2020-01-01T00:00:00Z"}}))
            .unwrap();
    }
    let mut policy = json!({"budget": {"maxDisrupted": 1}, "machineAge": {"max": "720h"}});
    policy["maintenance"] = freeze_until(in_seconds(3600));
    fleet.set_policy(policy.clone());
    test.wait_field("ClusterRecord/demo", "/spec/expiredMachines", 2);
    assert_eq!(fleet.machines("demo"), machines);
    policy.as_object_mut().unwrap().remove("maintenance");
    fleet.set_policy(policy);
    machines[1..3].iter().for_each(|machine| test.wait_gone(&format!("Machine/{machine}")));
    fleet.wait_for_hosts("demo", &["large debian-12"; 4]);
    let left = fleet.machines("demo");
    assert!(left.contains(&machines[0]) && left.contains(&machines[3]));
    assert_eq!(fleet.capstan("history demo").matches("Expiry").count(), 2);
    fleet.finish();
}
