//! Checks that each select one group of a topology, and so read only that group while all is well.

use super::*;

/// A deployment of one Machine and its check, both called `name`. Returns the Machine's name.
fn add_group(test: &Test, name: &str) -> String {
    let (mut deployment, labels) = (
        workers("MachineDeployment", 1, &test.worker_template("demo", "small")),
        json!({label::TOPOLOGY_DEPLOYMENT: name}),
    );
    deployment["spec"]["template"]["metadata"]["labels"] = labels.clone();
    deployment["spec"]["selector"]["matchLabels"] = labels.clone();
    for mut object in [deployment, health_check(json!({"selector": {"matchLabels": labels}}))] {
        object["metadata"]["name"] = name.into();
        test.apply(object);
    }
    let check = test.provision_until(&format!("MachineHealthCheck/{name}"), |check| {
        check["status"]["currentHealthy"] == 1
    });
    check["status"]["targets"][0].as_str().unwrap().to_owned()
}

#[test]
fn a_change_in_one_group_reconciles_neither_the_check_nor_the_deployment_of_another() {
    let test = Test::start(CONTROLLERS);
    test.running_cluster("demo");
    add_group(&test, "idle");
    test.settle();
    let lines_about_idle = || {
        let object = format!("{}/idle", test.namespace);
        test.manager.log().iter().filter(|line| line["span"]["object"] == object).count()
    };
    let before = lines_about_idle();
    add_group(&test, "busy");
    test.patch_status("Cluster/demo", json!({"workers": {"replicas": 2}}));
    test.settle();
    assert!(before > 0 && lines_about_idle() == before);
    test.finish();
}

#[test]
fn a_groups_check_heeds_a_wider_check_and_the_hosts_of_other_groups() {
    let mut test = Test::start(CONTROLLERS);
    test.running_cluster("demo");
    let [first, second] = ["first", "second"].map(|name| add_group(&test, name));
    // With no remediation, the Machines stay to be looked at.
    let never = json!({"triggerIf": {"unhealthyLessThanOrEqualTo": 0}});
    test.patch("MachineHealthCheck/first", json!({"spec": {"remediation": never}}));

    let rule = json!({"type": "DiskPressure", "status": "False", "timeoutSeconds": 0});
    test.apply(health_check(json!({"checks": {"unhealthyNodeConditions": [rule]}, "remediation": never})));
    test.wait_condition(&format!("Machine/{first}"), "HealthCheckSucceeded", "False");
    test.assert_quiet();
    test.delete(CHECK);
    test.wait_condition(&format!("Machine/{first}"), "HealthCheckSucceeded", "True");
    test.settle();

    // The other group's host registers under the name of this group's Node.
    test.manager.kill();
    test.delete(&node(&test, &first));
    test.apply(json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": test.node_name(&first)},
        "spec": {"providerID": test.provider_id(&second)},
    }));
    test.set_node_ready(&node(&test, &first), true);
    test.manager.start();
    test.wait_condition(&format!("Machine/{first}"), "HealthCheckSucceeded", "NodeDeleted");
    test.finish();
}
