//! What an upgrade waits for, and what the Cluster says meanwhile.

use super::*;

const TARGET: &str = "v1.34.3";

fn version_of(test: &Test, group: &str) -> Value {
    test.get(&deployment(test, group))["spec"]["template"]["spec"]["version"].take()
}

#[test]
fn workers_wait_for_a_whole_control_plane_and_for_a_machine_that_does_not_decode() {
    let mut test = Test::start(CONTROLLERS);
    test.apply(class(&test));
    let mut cluster = cluster(&["a", "b"]);
    cluster["spec"]["topology"]["controlPlane"] = json!({"replicas": 3});
    test.apply(cluster);
    bring_up(&test, 2);
    let control_plane = referent(&test, "controlPlaneRef");
    let mut machines = test.list("Machine").into_iter();
    let old = machines.find(|it| it["metadata"]["labels"][label::TOPOLOGY_DEPLOYMENT] == "a").unwrap();
    let old = format!("Machine/{}", old["metadata"]["name"].as_str().unwrap());

    // With maxSurge 0, the last old member goes before its replacement comes.
    edit_topology(&test, json!({"version": TARGET}));
    test.wait_field(&control_plane, "/spec/version", TARGET);
    for (replicas, ready) in [(2, 2), (3, 2)] {
        let status = json!({"version": TARGET, "replicas": replicas, "upToDateReplicas": replicas, "readyReplicas": ready});
        test.patch_status(&control_plane, status);
        test.settle();
        assert_eq!(version_of(&test, "a"), "v1.33.0");
    }
    wait_for_message(&test, "2 of the control plane's 3 replicas are ready");
    test.patch_status(&control_plane, json!({"readyReplicas": 3}));
    wait_for_message(&test, "MachineDeployment a is upgrading");

    // The API server accepts this time, but it is past the end of ours.
    test.patch_status(&old, json!({"lastUpdated": "9999-12-31T23:59:59Z"}));
    test.expect_error("does not decode");
    test.manager.restart();
    test.settle();
    assert_eq!(version_of(&test, "b"), "v1.33.0");
    wait_for_message(&test, "does not decode");
    test.patch_status(&old, json!({"lastUpdated": null}));
    settle_workers(&test, 2);
    assert_eq!(version_of(&test, "b"), TARGET);
    test.finish();
}

#[test]
fn rolling_out_is_true_from_the_edit_of_the_version_to_the_end_of_the_upgrade() {
    let test = Test::start(CONTROLLERS);
    test.apply(class(&test));
    test.apply(cluster(&["a", "b"]));
    bring_up(&test, 2);
    test.settle();
    let start = test.get(CLUSTER)["metadata"]["resourceVersion"].take();
    edit_topology(&test, json!({"version": TARGET}));
    let control_plane = referent(&test, "controlPlaneRef");
    test.wait_field(&control_plane, "/spec/version", TARGET);
    test.settle();
    test.patch_status(&control_plane, json!({"version": TARGET}));
    settle_workers(&test, 2);

    // A watch from before the edit gives every version that the Cluster has had since.
    let path = test.path(CLUSTER).replace("/demo", "?watch=1&timeoutSeconds=1&resourceVersion=");
    let (_, history) = crate::plan::kubectl(&test, &["get", "--raw", &(path + start.as_str().unwrap())], "");
    let mut said = Vec::new();
    for event in serde_json::Deserializer::from_str(&history).into_iter::<Value>() {
        let cluster = event.unwrap()["object"].take();
        let rolling = condition(&cluster, "RollingOut");
        if rolling["observedGeneration"] == cluster["metadata"]["generation"] {
            said.push(rolling["status"].clone());
        }
    }
    said.dedup();
    assert_eq!(said, ["True", "False"]);
    test.finish();
}

#[test]
fn a_vendors_spelling_holds_nothing_up_and_a_new_suffix_in_the_spec_replaces_machines() {
    let test = Test::start(CONTROLLERS);
    test.apply(class(&test));
    test.apply(cluster(&["a"]));
    bring_up(&test, 1);
    let control_plane = referent(&test, "controlPlaneRef");
    for version in [TARGET, "v1.34.3+acme.2"] {
        let old = format!("Machine/{}", test.names("Machine")[0]);
        edit_topology(&test, json!({"version": version}));
        test.wait_field(&control_plane, "/spec/version", version);
        test.patch_status(&control_plane, json!({"version": "v1.34.3-cloud.7"}));
        test.provision_until(CLUSTER, |_| test.try_get(&old).is_none());
        settle_workers(&test, 1);
        assert_eq!(version_of(&test, "a"), version);
    }
    test.finish();
}
