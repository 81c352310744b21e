//! The nine lifecycle hooks.

use std::time::Duration;

use capstan_api::names::annotation;

use super::*;
use crate::plan::capstan;
use crate::topology::{bring_up, cluster, deployment, referent, settle_workers};

fn pending_hooks(test: &Test) -> Value {
    test.get(CLUSTER)["metadata"]["annotations"][annotation::PENDING_HOOKS].take()
}

#[test]
fn each_hook_blocks_its_own_step_of_a_clusters_life() {
    let test = Test::start(CONTROLLERS);
    let extension = Extension::start(&test);
    let blocking = [
        "BeforeClusterCreate",
        "BeforeClusterUpgrade",
        "BeforeControlPlaneUpgrade",
        "AfterControlPlaneUpgrade",
        "BeforeWorkersUpgrade",
        "AfterWorkersUpgrade",
        "AfterClusterUpgrade",
        "BeforeClusterDelete",
    ];
    blocking.iter().for_each(|hook| extension.set(hook, Reply::blocking(1, "not yet")));
    // `check` runs after the hook has been asked twice, by when a step that was not blocked would have been taken.
    let pass = |hook: &str, check: &dyn Fn()| {
        let r#type = if hook == "BeforeClusterDelete" { "Deleting" } else { RECONCILED };
        wait_for_message(&test, CLUSTER, r#type, &[&format!("{hook} handler"), &test.namespace, "not yet"]);
        extension.wait_for_calls(hook, 2);
        check();
        extension.reset(hook);
    };
    let mut class = class(&test);
    let external = json!({"generateUpgradePlanExtension": extension.handler("generate-upgrade-plan")});
    class["spec"]["upgrade"] = json!({"external": external});
    test.apply(class);
    test.wait_condition("ClusterClass/class", "VariablesReady", "True");
    test.apply(cluster(&["a"]));
    pass("BeforeClusterCreate", &|| {
        assert_eq!(test.names("InfraCluster"), [""; 0]);
        let (_, described) = capstan(&test, &["describe", "demo"]);
        assert!(described.contains(&extension.handler("before-cluster-create")), "{described}");
    });
    bring_up(&test, 1);
    test.wait(CLUSTER, |_| pending_hooks(&test).is_null());

    let (control_plane, workers) = (referent(&test, "controlPlaneRef"), deployment(&test, "a"));
    let expect = |expected: [&'static str; 2]| {
        let (test, control_plane, workers) = (&test, &control_plane, &workers);
        move || {
            let workers = test.get(workers)["spec"]["template"]["spec"]["version"].take();
            assert_eq!([test.get(control_plane)["spec"]["version"].take(), workers], expected);
        }
    };
    let run = |version: &str| {
        test.wait_field(&control_plane, "/spec/version", version);
        test.patch_status(&control_plane, json!({"version": version}));
    };
    edit_topology(&test, json!({"version": "v1.35.2"}));
    pass("BeforeClusterUpgrade", &expect(["v1.33.0", "v1.33.0"]));
    pass("BeforeControlPlaneUpgrade", &expect(["v1.33.0", "v1.33.0"]));
    run("v1.34.0");
    pass("AfterControlPlaneUpgrade", &expect(["v1.34.0", "v1.33.0"]));
    run("v1.35.2");
    pass("BeforeWorkersUpgrade", &expect(["v1.35.2", "v1.33.0"]));
    assert_eq!(extension.calls("AfterWorkersUpgrade").len(), 0);
    test.provision_until(CLUSTER, |_| !extension.calls("AfterWorkersUpgrade").is_empty());
    pass("AfterWorkersUpgrade", &|| {
        assert_eq!(pending_hooks(&test), "AfterClusterUpgrade,AfterWorkersUpgrade")
    });
    pass("AfterClusterUpgrade", &|| {
        let mut next = cluster(&["a"]);
        next["spec"]["topology"]["version"] = "v1.35.3".into();
        assert!(test.try_apply(next).unwrap_err().1.contains("AfterClusterUpgrade"));
    });
    settle_workers(&test, 1);
    assert!(pending_hooks(&test).is_null());

    test.delete(CLUSTER);
    pass("BeforeClusterDelete", &|| {
        assert_eq!(condition(&test.get(CLUSTER), "Deleting")["reason"], "WaitingForBeforeDeleteHook");
        assert!(test.get(&workers)["metadata"]["deletionTimestamp"].is_null());
    });
    test.wait_gone(CLUSTER);
    assert_eq!(
        extension.lifecycle_history(),
        [
            "BeforeClusterCreate",
            "AfterControlPlaneInitialized",
            "BeforeClusterUpgrade v1.33.0 v1.35.2",
            "BeforeControlPlaneUpgrade v1.33.0 v1.34.0",
            "AfterControlPlaneUpgrade v1.34.0",
            "BeforeControlPlaneUpgrade v1.34.0 v1.35.2",
            "AfterControlPlaneUpgrade v1.35.2",
            "BeforeWorkersUpgrade v1.33.0 v1.35.2",
            "AfterWorkersUpgrade v1.35.2",
            "AfterClusterUpgrade v1.35.2",
            "BeforeClusterDelete",
        ]
    );
    let call = extension.calls("BeforeClusterUpgrade").remove(0);
    assert!(
        call.uri.ends_with("/v1alpha1/beforeclusterupgrade/before-cluster-upgrade?timeout=10s"),
        "{}",
        call.uri
    );
    assert_eq!(call.request["controlPlaneUpgrades"], json!([{"version": "v1.34.0"}, {"version": "v1.35.2"}]));
    assert_eq!(call.request["workersUpgrades"], json!([{"version": "v1.35.2"}]));
    let sent = &call.request["cluster"];
    assert!(
        sent["kind"] == "Cluster" && sent["status"].is_null() && sent["metadata"]["managedFields"].is_null()
    );
    for hook in blocking {
        for pair in extension.calls(hook).windows(2).take(1) {
            assert!(pair[1].time - pair[0].time >= Duration::from_secs(1), "{hook} was asked again too soon");
        }
    }
    test.finish();
}

#[test]
fn a_failing_hook_lets_workers_scale_and_a_blocking_one_is_not_asked_early() {
    let test = Test::start(CONTROLLERS);
    let extension = Extension::start(&test);
    extension.set("AfterControlPlaneInitialized", Reply::failure("no add-ons"));
    extension.set("BeforeClusterUpgrade", Reply::Raw(503, String::new()));
    test.apply(class(&test));
    test.apply(cluster(&["a"]));
    test.connect_workload("demo");
    test.provision(&referent(&test, "infrastructureRef"));
    let (control_plane, workers) = (referent(&test, "controlPlaneRef"), deployment(&test, "a"));
    test.provision(&control_plane);
    test.patch_status(&control_plane, json!({"version": "v1.33.0"}));
    wait_for_message(&test, CLUSTER, RECONCILED, &["AfterControlPlaneInitialized handler", "no add-ons"]);
    let scale = |replicas: usize| {
        let groups = json!([{"class": "worker", "name": "a", "replicas": replicas}]);
        edit_topology(&test, json!({"workers": {"machineDeployments": groups}}));
        test.provision_until(&workers, |found| found["status"]["readyReplicas"] == replicas);
    };
    scale(2);
    extension.reset("AfterControlPlaneInitialized");
    settle_workers(&test, 2);

    edit_topology(&test, json!({"version": "v1.34.3"}));
    wait_for_message(&test, CLUSTER, RECONCILED, &["BeforeClusterUpgrade handler", "503"]);
    scale(3);
    extension.set("BeforeClusterUpgrade", Reply::blocking(3600, "a backup is running"));
    wait_for_message(&test, CLUSTER, RECONCILED, &["a backup is running"]);
    let calls = extension.calls("BeforeClusterUpgrade").len();
    test.patch(CLUSTER, json!({"metadata": {"labels": {"edited": "yes"}}}));
    test.settle();
    assert_eq!(extension.calls("BeforeClusterUpgrade").len(), calls);
    assert_eq!(test.get(&control_plane)["spec"]["version"], "v1.33.0");
    test.finish();
}

#[test]
fn ignore_covers_a_missing_reply_but_never_a_reply_of_failure() {
    let test = Test::start("cluster,topology");
    let extension = Extension::start_with(&test, json!({"failurePolicy": "Ignore", "timeoutSeconds": 1}));
    extension.set("BeforeClusterCreate", Reply::Silence);
    let refusal = json!({"status": "Failure", "message": "volumes remain", "retryAfterSeconds": 1});
    extension.set("BeforeClusterDelete", Reply::Patched(refusal));
    test.apply(class(&test));
    test.apply(cluster(&[]));
    bring_up(&test, 0);
    test.delete(CLUSTER);
    wait_for_message(&test, CLUSTER, "Deleting", &["BeforeClusterDelete handler", "failed: volumes remain"]);
    extension.set("BeforeClusterDelete", Reply::Raw(500, String::new()));
    test.wait_gone(CLUSTER);
    test.finish();
}

#[test]
fn an_undiscovered_extension_blocks_its_own_namespace_until_an_annotation_skips_it() {
    let (test, other) = (Test::start("cluster,topology"), Test::start("cluster,topology"));
    for test in [&test, &other] {
        test.apply(class(test));
        test.apply(cluster(&[]));
        bring_up(test, 0);
    }
    let extension = Extension::serve(&test, &json!({}), plain_tls);
    test.apply(extension.manifest());
    let annotate =
        |key: &str, value: &str| test.patch(CLUSTER, json!({"metadata": {"annotations": {key: value}}}));
    annotate(annotation::OK_TO_UPGRADE, "v1.33.0");
    test.settle();
    [&test, &other].iter().for_each(|test| edit_topology(test, json!({"version": "v1.34.3"})));
    other.wait_field(&referent(&other, "controlPlaneRef"), "/spec/version", "v1.34.3");
    wait_for_message(&test, CLUSTER, RECONCILED, &["has not been discovered"]);
    let control_plane = referent(&test, "controlPlaneRef");
    assert_eq!(test.get(&control_plane)["spec"]["version"], "v1.33.0");
    annotate(annotation::OK_TO_UPGRADE, "v1.34.3");
    test.wait_field(&control_plane, "/spec/version", "v1.34.3");

    test.delete(CLUSTER);
    wait_for_message(&test, CLUSTER, "Deleting", &["has not been discovered", "BeforeClusterDelete"]);
    test.settle();
    assert!(test.get(&control_plane)["metadata"]["deletionTimestamp"].is_null());
    annotate("runtime.cluster.x-k8s.io/ok-to-delete", "");
    test.wait_gone(CLUSTER);
    test.finish();
    other.finish();
}

#[test]
fn with_the_feature_gate_off_no_hook_is_called() {
    let test = Test::start_with("cluster,topology", &["--feature-gates=RuntimeSDK=false"]);
    let extension = Extension::start(&test);
    test.apply(class(&test));
    test.apply(cluster(&[]));
    bring_up(&test, 0);
    test.delete(CLUSTER);
    test.wait_gone(CLUSTER);
    assert_eq!(extension.lifecycle_history(), [""; 0]);
    test.finish();
}

#[test]
fn each_planned_step_within_one_minor_release_is_run_before_the_next() {
    let test = Test::start(CONTROLLERS);
    let extension = Extension::start(&test);
    let mut class = class(&test);
    let external = json!({"generateUpgradePlanExtension": extension.handler("generate-upgrade-plan")});
    class["spec"]["upgrade"] = json!({"external": external});
    test.apply(class);
    test.apply(cluster(&[]));
    bring_up(&test, 0);
    let (steps, control_plane) = (["v1.33.2", "v1.33.5", "v1.34.3"], referent(&test, "controlPlaneRef"));
    let plan_from = |position: usize| {
        let remaining = Vec::from_iter(steps[position..].iter().map(|version| json!({"version": version})));
        extension.set("GenerateUpgradePlan", Reply::Patched(json!({"controlPlaneUpgrades": remaining})));
    };
    plan_from(0);
    edit_topology(&test, json!({"version": steps[2]}));
    for (position, step) in steps.into_iter().enumerate() {
        test.wait_field(&control_plane, "/spec/version", step);
        test.settle();
        assert_eq!(test.get(&control_plane)["spec"]["version"], step);
        plan_from(position + 1);
        test.patch_status(&control_plane, json!({"version": step}));
    }
    settle_workers(&test, 0);
    assert_eq!(extension.calls("AfterControlPlaneUpgrade").len(), 3);
    test.finish();
}

#[test]
fn an_extension_that_is_registered_during_a_teardown_does_not_halt_it() {
    let test = Test::start("cluster,topology");
    test.apply(class(&test));
    test.apply(cluster(&[]));
    bring_up(&test, 0);
    let control_plane = referent(&test, "controlPlaneRef");
    test.patch(&control_plane, json!({"metadata": {"finalizers": ["example.com/slow"]}}));
    test.delete(CLUSTER);
    test.wait_condition(CLUSTER, "Deleting", "WaitingForControlPlaneDeletion");
    let extension = Extension::start(&test);
    extension.set("BeforeClusterDelete", Reply::blocking(1, "not yet"));
    test.patch(&control_plane, json!({"metadata": {"finalizers": null}}));
    test.wait_gone(CLUSTER);
    assert_eq!(extension.lifecycle_history(), [""; 0]);
    test.finish();
}
