//! The hold on an inherited Cluster, and `capstan preflight`, which must find the same.

use std::process::Command;

use capstan_api::names::annotation;
use serde_json::{Value, json};

use crate::health_check::health_check;
use crate::machine::running_machine;
use crate::support::fixtures::hosted_cluster;
use crate::support::{CAPSTAN, Test, condition, management};
use crate::topology::{CLUSTER, CONTROLLERS, bring_up, class, cluster, deployment, named, settle_workers};

const HELD: &str = "TakeOverHeld";

/// The exit code, and all that it printed.
pub fn preflight(test: &Test, arguments: &[&str]) -> (i32, String) {
    let kubeconfig = management().scratch.join(format!("{}-preflight", test.namespace));
    std::fs::write(&kubeconfig, test.kubeconfig("preflight")).unwrap();
    test.settle_if_running();
    let before = test.writes();
    let mut command = Command::new(CAPSTAN);
    command.args(["preflight", "-n", &test.namespace, "--kubeconfig"]).arg(kubeconfig).args(arguments);
    let output = command.output().unwrap();
    assert_eq!(test.writes(), before);
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Of the one Cluster. Other tests share the management cluster's own findings.
pub fn findings(test: &Test) -> Vec<Value> {
    let (_, said) = preflight(test, &["-o", "json"]);
    let mut report: Value = serde_json::from_str(&said).expect(&said);
    assert!(!report["findings"].to_string().contains("SchemaMismatch"), "{said}");
    serde_json::from_value(report["clusters"][0]["findings"].take()).unwrap()
}

/// Stops the manager, and writes the Deleting condition as Cluster API's does.
pub fn hand_back(test: &mut Test) {
    test.settle();
    test.manager.kill();
    let mut conditions = test.get(CLUSTER)["status"]["conditions"].take();
    for condition in conditions.as_array_mut().unwrap().iter_mut().filter(|it| it["type"] == "Deleting") {
        condition["message"] = "".into();
    }
    test.patch_status(CLUSTER, json!({"conditions": conditions}));
}

fn state(test: &Test) -> [Vec<String>; 3] {
    ["Machine", "MachineSet", "InfraMachineTemplate"].map(|kind| test.names(kind))
}

#[test]
fn an_inherited_cluster_is_left_as_it_is_until_it_passes_the_check_or_is_released() {
    let mut test = Test::start(&format!("{CONTROLLERS},machinehealthcheck"));
    test.apply(class(&test));
    test.apply(cluster(&["a", "b", "c"]));
    test.apply(health_check(json!({})));
    bring_up(&test, 3);
    assert!(condition(&test.get(CLUSTER), HELD).is_null());

    hand_back(&mut test);
    assert_eq!(preflight(&test, &["--hand-back"]), (0, "1 Cluster checked: 0 findings.\n".to_owned()));
    assert_eq!(findings(&test), Vec::<Value>::new());
    let before = test.writes().len();
    test.manager.start();
    test.wait_condition(CLUSTER, HELD, "NothingFound");
    hand_back(&mut test);
    let writes = test.writes().split_off(before);
    assert!(writes.iter().all(|write| write.starts_with("patch clusters/status ")), "{writes:#?}");

    // A template to replace in a, a rollout and a spec to put back in b, and a sick Machine in c.
    let (built, mut workers) =
        (state(&test), cluster(&["a", "b", "c"])["spec"]["topology"]["workers"].take());
    workers["machineDeployments"][0]["variables"] =
        json!({"overrides": [{"name": "size", "value": "large"}]});
    test.patch(CLUSTER, json!({"spec": {"topology": {"workers": workers}}}));
    let outdated = json!({"template": {"spec": {"failureDomain": "north"}}, "replicas": 2});
    test.patch(&deployment(&test, "b"), json!({"spec": outdated}));
    test.set_node_ready(&format!("Node/{}", test.node_name(&built[0][2])), false);
    let found = findings(&test);
    assert_eq!(
        Vec::from_iter(found.iter().map(|it| it["reason"].as_str().unwrap())),
        ["TopologyChange", "TopologyChange", "TopologyChange", "Rollout", "Remediation"],
        "{found:#?}"
    );

    test.manager.start();
    let held = test.wait_condition(CLUSTER, HELD, "TopologyChange");
    for finding in &found {
        assert!(held["message"].as_str().unwrap().contains(finding["message"].as_str().unwrap()), "{held}");
    }
    test.wait_condition("MachineHealthCheck/check", "RemediationHeld", HELD);
    test.assert_quiet();
    assert_eq!(state(&test), built);

    // Its user may still delete a Machine, and gets another.
    test.delete(&format!("Machine/{}", built[0][0]));
    test.wait_gone(&format!("Machine/{}", built[0][0]));
    test.wait_count("Machine", 3);

    test.patch(CLUSTER, json!({"metadata": {"annotations": {annotation::RELEASE_HOLD: "true"}}}));
    test.wait_condition(CLUSTER, HELD, "Released");
    test.provision_until(CLUSTER, |_| test.names("Machine").iter().all(|name| !built[0].contains(name)));
    test.provision_until(CLUSTER, |_| {
        test.names("MachineSet").len() == 3 && test.names("InfraMachineTemplate") != built[2]
    });
    settle_workers(&test, 3);
    assert!(test.get(CLUSTER)["metadata"]["annotations"][annotation::RELEASE_HOLD].is_null());

    // Capstan would put this edit back, and Cluster API would replace the template.
    hand_back(&mut test);
    let template = named(&test.get(&deployment(&test, "a"))["spec"]["template"]["spec"]["infrastructureRef"]);
    test.patch(&template, json!({"spec": {"template": {"spec": {"size": "edited"}}}}));
    crate::control_plane::declare_control_plane(&test, 1, json!({"spec": {"verbosity": 1}}));
    let (code, said) = preflight(&test, &["--hand-back"]);
    assert!(
        code == 1 && said.contains("CapstanKind: ") && said.contains("Cluster API would replace it"),
        "{said}"
    );

    let hooks = json!({"runtime.cluster.x-k8s.io/pending-hooks": "AfterClusterUpgrade"});
    test.patch(CLUSTER, json!({"metadata": {"annotations": hooks}}));
    assert!(preflight(&test, &["--hand-back"]).1.contains("only with the feature gate RuntimeSDK"));
    test.patch(CLUSTER, json!({"spec": {"topology": {"workers": null}}}));
    test.manager.start();
    test.wait_condition(CLUSTER, HELD, "TopologyChange");
    test.delete(CLUSTER);
    test.wait_gone(CLUSTER);
    assert_eq!(test.names("Machine"), [""; 0]);
    test.finish();
}

#[test]
fn labels_that_a_missing_flag_would_take_off_the_nodes_stay_and_hold_the_cluster() {
    const FLAG: &str = "--additional-sync-machine-labels=^team$";
    let mut test = Test::start_with("cluster,machine", &[FLAG]);
    hosted_cluster(&test);
    let node = running_machine(&test, "a");
    test.patch("Machine/a", json!({"metadata": {"labels": {"team": "shop"}}}));
    test.wait_field(&node, "/metadata/labels/team", "shop");

    hand_back(&mut test);
    test.manager.flags.retain(|flag| flag != FLAG);
    test.manager.start();
    let held = test.wait_condition(CLUSTER, HELD, "NodeMetadata");
    assert!(held["message"].as_str().unwrap().contains("label team"), "{held}");
    test.settle();
    assert_eq!(test.get(&node)["metadata"]["labels"]["team"], "shop");
    assert_eq!(findings(&test)[0]["reason"], "NodeMetadata");
    assert!(!preflight(&test, &[FLAG]).1.contains("NodeMetadata"));

    test.manager.flags.push(FLAG.to_owned());
    test.manager.restart();
    test.wait_condition(CLUSTER, HELD, "NothingFound");
    assert_eq!(test.get(&node)["metadata"]["labels"]["team"], "shop");
    test.finish();
}

#[test]
fn preflight_exits_with_2_when_it_cannot_look() {
    let output = Command::new(CAPSTAN).args(["preflight", "--kubeconfig", "absent"]).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8(output.stderr).unwrap().starts_with("error: reading absent"));
}

#[test]
fn preflight_checks_a_class_that_no_cluster_uses() {
    let test = Test::start_without_webhooks("cluster", &[]);
    let mut idle = class(&test);
    idle["spec"]["patches"][0]["enabledIf"] = "{{ novel }}".into();
    test.apply(idle);
    let (code, said) = preflight(&test, &[]);
    assert!(code == 1 && said.contains("UnsupportedTemplate: ClusterClass"), "{said}");
    test.finish();
}

#[test]
fn a_hand_back_reports_no_snapshots_of_a_cluster_that_cannot_have_any() {
    let test = Test::prepare("cluster", &[]);
    crate::support::fixtures::apply_cluster(&test, "demo", json!({"paused": false}));
    test.apply(include_str!("../config/samples/etcd-snapshots.yaml"));
    for (reason, would_stop) in [("StoreUnreachable", true), ("NotSupported", false)] {
        let state = json!({
            "type": "EtcdSnapshotReady", "status": "False", "reason": reason, "message": "",
            "lastTransitionTime": "2027-01-15T08:00:00Z",
        });
        test.patch_status(CLUSTER, json!({"conditions": [state]}));
        let (_, said) = preflight(&test, &["--hand-back"]);
        assert_eq!(said.contains("would take no snapshots"), would_stop, "{said}");
    }
    test.finish();
}
