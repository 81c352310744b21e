//! A RolloutPlan, as its user drives it.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{API, Fleet, PLAN, class};

const SMALL: &str = "small debian-12";
const LARGE: &str = "large debian-12";

fn start(namespace: &str, waves: [Value; 3]) -> Fleet {
    let fleet = Fleet::start(namespace);
    for ring in ["canary", "early", "rest"] {
        fleet.add_cluster(ring, ring, &[1]);
    }
    ["canary", "early", "rest"].into_iter().for_each(|name| fleet.wait_until_converged(name));
    let before = fleet.test.names("Machine");
    assert_eq!(fleet.test.names("ClusterRecord"), [""; 0]);
    fleet.set_plan(waves);
    assert_eq!(fleet.test.names("Machine"), before, "a new plan replaces nothing");
    fleet
}

fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in:\n{text}");
}

#[test]
fn a_good_edit_goes_wave_by_wave_and_a_bad_one_halts_at_the_canary_until_it_is_reverted() {
    let fleet = start("class-edits", [json!({"soak": "2s"}), json!({}), json!({"needsApproval": true})]);
    let test = &fleet.test;
    let file = test.management.scratch.join("large.yaml");
    let cluster_scoped = format!(
        "---\n{}\n---\n{}\n",
        json!({"apiVersion": API, "kind": "FleetPolicy", "metadata": {"name": "new"}, "spec": {"budget": {"maxDisrupted": 0}}}),
        json!({"apiVersion": "runtime.cluster.x-k8s.io/v1beta2", "kind": "ExtensionConfig", "metadata": {"name": "new"}}),
    );
    std::fs::write(&file, class("large") + &cluster_scoped).unwrap();
    let foreseen = fleet.capstan(&format!("plan -f {}", file.display()));

    assert_contains(&foreseen, "The budget of FleetPolicy new is 0");
    let renamed = json!({"apiVersion": API, "kind": "RolloutPlan", "metadata": {"name": "standard"}, "spec": {
        "className": "standard", "waves": [{"name": "everyone"}],
    }});
    std::fs::write(&file, format!("{}---\n{renamed}\n", class("large"))).unwrap();
    assert_contains(
        &fleet.capstan(&format!("plan -f {}", file.display())),
        "in wave everyone of RolloutPlan standard",
    );

    // Git prunes the old template, which the later waves still need.
    test.apply(class("large"));
    test.delete("InfraMachineTemplate/small");
    let waits = fleet.wait_for_delay("rest", "WaitingForApproval");
    let revision = test.get(PLAN)["status"]["revision"].as_str().unwrap().to_owned();
    assert_contains(&waits, &format!("Wave rest needs an approval for {revision}"));
    assert_contains(
        &foreseen,
        &format!("{revision} in wave rest of RolloutPlan standard, after an approval"),
    );
    test.wait_condition("Cluster/rest", "Converged", "RolloutWaiting");
    fleet.wait_for_hosts("early", &[LARGE]);
    fleet.scale("rest", 2);
    fleet.wait_for_hosts("rest", &[SMALL; 2]);
    // The commands read the Cluster's status, which follows its Machines'.
    test.wait_condition("Cluster/rest", "Converged", "RolloutWaiting");
    fleet.wait_for_delay("rest", "WaitingForApproval");
    for command in ["status", "describe rest", "rollout status standard"] {
        assert_contains(&fleet.capstan(command), "needs an approval");
    }
    let hand_back = fleet.capstan("preflight --hand-back");
    assert_contains(&hand_back, "Cluster API would ignore RolloutPlan class-edits/standard");
    assert_contains(hand_back.split("Cluster class-edits/rest").nth(1).unwrap(), "would be replaced");
    assert_contains(
        &fleet.capstan("rollout approve standard --wave canary"),
        "is not waiting for an approval",
    );
    assert_contains(&fleet.capstan("rollout approve standard --wave rest"), &format!("Approved {revision}"));
    fleet.wait_for_hosts("rest", &[LARGE; 2]);
    test.wait_condition(PLAN, "Completed", "True");

    let before = test.names("Machine");
    fleet.set_policy(json!({"progressDeadline": "2s"}));
    test.apply(class("broken"));
    let halted = test.wait_condition(PLAN, "Halted", "True");
    assert_contains(
        &halted["message"].to_string(),
        "Cluster class-edits/canary of wave canary failed: The rollout of",
    );
    fleet.set_policy(json!({}));
    fleet.wait_for_delay("canary", "Halted");
    assert_contains(&fleet.wait_for_delay("early", "Halted"), "is halted");
    let metrics = test.manager.get("/metrics").unwrap();
    assert_contains(
        &metrics,
        r#"capstan_rollout_plan_halted{plan_namespace="class-edits",plan_name="standard"} 1"#,
    );
    assert_contains(&metrics, r#"cluster_name="early",reason="Halted"} 1"#);
    crate::metrics::assert_panels_and_metrics_of_policies(test);
    fleet.break_a_host("early");
    fleet.wait_for_hosts("early", &[LARGE]);
    let healed = fleet.machines("early");

    test.apply(class("large"));
    test.wait_condition(PLAN, "Completed", "True");
    fleet.wait_for_hosts("canary", &[LARGE]);
    assert_eq!(test.get(PLAN)["status"]["revision"], revision);
    let mut expected = Vec::from_iter(before.into_iter().filter(|it| !it.starts_with("early")).chain(healed));
    expected.sort();
    assert_eq!(test.names("Machine"), expected);
    fleet.finish();
}

#[test]
fn a_version_waits_with_its_variables_and_neither_a_lost_status_nor_a_deleted_plan_releases_it() {
    let mut fleet = start("versions", [json!({}), json!({"needsApproval": true}), json!({})]);
    let upgrade = json!({"version": "v1.35.0", "variables": [{"name": "image", "value": "debian-13"}]});
    for name in ["rest", "early"] {
        fleet.edit_topology(name, upgrade.clone());
    }
    fleet.wait_for_delay("early", "Unproven");
    fleet.edit_topology("canary", upgrade);
    fleet.wait_for_hosts("canary", &["small debian-13"]);
    fleet.wait_for_delay("early", "WaitingForApproval");
    fleet.break_a_host("early");
    fleet.wait_for_hosts("early", &[SMALL]);
    assert_eq!(fleet.of_cluster("Machine", "early")[0]["spec"]["version"], "v1.34.3");
    assert_eq!(fleet.test.get("Cluster/early")["spec"]["topology"]["version"], "v1.35.0");

    fleet.test.manager.kill();
    fleet.test.patch(&format!("{PLAN}/status"), json!({"status": null}));
    let revision = format!("ClassRevision/{}", fleet.test.names("ClassRevision")[0]);
    fleet.test.patch(&revision, json!({"metadata": {"ownerReferences": null}}));
    fleet.test.manager.start();
    fleet.test.wait(&revision, |found| found["metadata"]["ownerReferences"][0]["name"] == "standard");
    fleet.test.wait_condition(PLAN, "Completed", "WaitingForApproval");
    fleet.test.patch(
        PLAN,
        json!({"spec": {"approvals": [{"wave": "early", "change": "v1.35.0"}], "paused": true}}),
    );
    fleet.wait_for_delay("early", "PlanPaused");

    fleet.test.delete(PLAN);
    assert_contains(&fleet.wait_for_delay("rest", "PlanMissing"), "delete ClusterRecord rest");
    fleet.test.wait_gone("ClusterRecord/canary");
    fleet.test.delete("ClusterRecord/early");
    fleet.wait_for_hosts("early", &["small debian-13"]);
    fleet.wait_for_hosts("rest", &[SMALL]);
    fleet.finish();
}

#[test]
fn the_variables_and_gates_of_a_commit_reach_no_later_wave_in_whichever_order_it_is_applied_or_reverted() {
    let fleet = start("commits", [json!({}), json!({"needsApproval": true}), json!({})]);
    let test = &fleet.test;
    test.patch(PLAN, json!({"spec": {"settle": "1h"}}));
    test.wait(PLAN, |plan| plan["status"]["observedGeneration"] == 2);
    let (before, image) =
        (test.names("Machine"), |it: &str| json!({"variables": [{"name": "image", "value": it}]}));
    let assert_untouched = || {
        fleet.wait_for_delay("rest", "Settling");
        test.settle();
        assert_eq!(test.names("Machine"), before);
        test.wait_condition("Cluster/rest", "Available", "True");
    };
    fleet.edit_topology("rest", image("debian-13"));
    assert_untouched();
    test.patch("ClusterClass/standard", json!({"spec": {"availabilityGates": [{"conditionType": "Later"}]}}));
    test.wait("ClusterRecord/rest", |it| it["spec"]["admission"]["variablesEditedAt"].is_null());
    assert_untouched();
    // A restored revision gets its owner back while an edit of the class is settling.
    let revision = format!("ClassRevision/{}", test.names("ClassRevision")[0]);
    test.patch(&revision, json!({"metadata": {"ownerReferences": null}}));
    test.wait(&revision, |found| found["metadata"]["ownerReferences"][0]["name"] == "standard");
    test.patch("ClusterClass/standard", json!({"spec": {"availabilityGates": null}}));
    test.wait("ClusterRecord/rest", |it| it["spec"]["admission"]["variablesEditedAt"].is_string());
    assert_untouched();

    // An edit that no change accompanies applies once it has settled.
    test.patch(PLAN, json!({"spec": {"settle": "2s"}}));
    fleet.wait_for_hosts("rest", &["small debian-13"]);
    fleet.finish();
}

#[test]
fn a_default_that_is_reverted_stays_in_no_cluster_and_a_deferred_group_blocks_no_wave() {
    let fleet = start("defaults", [json!({}), json!({"needsApproval": true}), json!({})]);
    let test = &fleet.test;
    let mut workers = test.get("Cluster/canary")["spec"]["topology"]["workers"].take();
    workers["machineDeployments"][0]["metadata"] =
        json!({"annotations": {"topology.cluster.x-k8s.io/defer-upgrade": ""}});
    fleet.edit_topology("canary", json!({"workers": workers, "version": "v1.35.0"}));
    test.wait_condition("Cluster/canary", "TopologyReconciled", "MachineDeploymentsUpgradeDeferred");

    let variable =
        "  - {name: zone, required: false, schema: {openAPIV3Schema: {type: string, default: east}}}\n";
    test.apply(class("small").replace("  patches:\n", &format!("{variable}  patches:\n")));
    fleet.wait_for_delay("early", "WaitingForApproval");
    test.settle();
    for name in ["canary", "early"] {
        assert!(!test.get(&format!("Cluster/{name}"))["spec"].to_string().contains("zone"));
    }
    fleet.finish();
}

#[test]
fn a_topology_that_cannot_be_built_halts_the_plan_only_once_the_running_manager_has_seen_it_for_30_seconds() {
    let mut fleet = start("unbuildable", [json!({}), json!({}), json!({})]);
    let mut patches = fleet.test.get("ClusterClass/standard")["spec"]["patches"].take();
    patches[0]["definitions"][0]["jsonPatches"][0]["path"] = json!("/spec/template/spec/no/such/field");
    fleet.test.patch("ClusterClass/standard", json!({"spec": {"patches": patches}}));
    fleet.test.wait_condition("Cluster/canary", "TopologyReconciled", "ReconcileFailed");
    fleet.test.wait_condition("Cluster/canary", "Available", "False");

    fleet.test.manager.kill();
    sleep(Duration::from_secs(3));
    let restarted = Instant::now();
    fleet.test.manager.start();
    // The wait's time limit is not much longer than the 30 s.
    sleep(Duration::from_secs(20));
    let halted = fleet.test.wait_condition(PLAN, "Halted", "True");
    assert!(restarted.elapsed() >= Duration::from_secs(30));
    assert_contains(&halted["message"].to_string(), "canary failed: The topology cannot be built");
    fleet.finish();
}
