//! A class with health checks for both roles. A control plane can have one only if it has Machines, so this is a
//! KubeadmControlPlane. No VM is booted.

use serde_json::Value;

use super::{CLUSTER, Stage};
use crate::interop::text;
use crate::providers::start_capstan;

const KIND: &str = "MachineHealthCheck";

/// Returns the UIDs of the two checks, once both have this timeout.
#[track_caller]
fn await_checks(Stage { test, .. }: &Stage, seconds: u32) -> Vec<Value> {
    let cluster = test.get(CLUSTER);
    let uid = |check: &Value| {
        let name = format!("{KIND}/{}", text(&check["metadata"]["name"]));
        let check = test.wait_field(&name, "/spec/checks/unhealthyNodeConditions/0/timeoutSeconds", seconds);
        let owners = check["metadata"]["ownerReferences"].as_array().unwrap();
        assert_eq!(Vec::from_iter(owners.iter().map(|it| &it["uid"])), [&cluster["metadata"]["uid"]]);
        test.wait_field(&name, "/status/expectedMachines", 1);
        check["metadata"]["uid"].clone()
    };
    test.wait_count(KIND, 2).iter().map(uid).collect()
}

#[test]
#[ignore = "needs the KubeVirt provider"]
fn the_health_checks_of_a_class_are_created_left_alone_and_updated_with_a_valid_owner() {
    let stage = Stage::start(start_capstan);
    let (class, cluster) = include_str!("health_checks.yaml").rsplit_once("---").unwrap();
    stage.test.apply(class);
    let kept = stage.inventory();
    stage.test.apply(cluster);
    stage.test.wait_count("VirtualMachine", 1);
    let created = await_checks(&stage, 300);

    let stage = stage.restart_at_rest();
    assert_eq!(stage.writes_to(KIND).len(), 2, "{:#?}", stage.writes_to(KIND));

    stage.test.apply(class.replace("timeoutSeconds: 300", "timeoutSeconds: 600"));
    assert_eq!(await_checks(&stage, 600), created);
    stage.test.wait_condition(CLUSTER, "TopologyReconciled", "ReconcileSucceeded");
    let writes = stage.writes_to(KIND);
    assert!(writes.len() == 4 && !writes.iter().any(|write| write.ends_with(" 422")), "{writes:#?}");
    stage.finish(&kept);
}
