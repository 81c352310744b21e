//! DiscoverVariables, GeneratePatches and ValidateTopology.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;
use crate::plan::text_plan;
use crate::support::acceptor;
use crate::topology::{CLASS, bring_up, cluster, deployment, named, settle_workers, worker_patch};

fn files(test: &Test, group: &str) -> Value {
    let reference = &test.get(&deployment(test, group))["spec"]["template"]["spec"]["bootstrap"]["configRef"];
    test.get(&named(reference))["spec"]["template"]["spec"]["files"].take()
}

fn with_motd(groups: &[&str], motd: &str) -> Value {
    let mut cluster = cluster(groups);
    cluster["spec"]["topology"]["variables"] = json!([{"name": "motd", "value": motd}]);
    cluster
}

fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap()).collect()
}

#[test]
fn external_and_inline_patches_mix_in_order_and_each_sees_its_own_variables() {
    let test = Test::start(CONTROLLERS);
    let extension = Extension::start(&test);
    test.patch(&extension.config, json!({"spec": {"settings": {"a": "config", "b": "config"}}}));
    let mut class = extended_class(&test, &extension);
    let add = |name: &str, path: &str, value: Value| {
        let mut patch =
            worker_patch("BootstrapConfigTemplate", json!([{"op": "add", "path": path, "value": value}]));
        patch["name"] = name.into();
        patch
    };
    let patches = class["spec"]["patches"].as_array_mut().unwrap();
    patches[1]["external"]["settings"] = json!({"b": "class"});
    patches.insert(0, add("first", "/spec/template/spec/files", json!([{"path": "/first"}])));
    patches.push(add("last", "/spec/template/spec/files/-", json!({"path": "/last"})));
    test.apply(&class);
    test.wait_condition(CLASS, "VariablesReady", "True");
    let variables = test.get(CLASS)["status"]["variables"].take();
    assert_eq!(
        (names(&variables), &variables[0]["definitions"][0]["from"]),
        (vec!["motd", "size"], &json!("motd"))
    );

    let mut manifest = cluster(&["a", "b"]);
    let overrides = json!({"overrides": [{"name": "motd", "value": "Keep out"}]});
    manifest["spec"]["topology"]["workers"]["machineDeployments"][1]["variables"] = overrides;
    test.apply(&manifest);
    bring_up(&test, 2);
    for (group, motd) in [("a", "Welcome"), ("b", "Keep out")] {
        assert_eq!(
            files(&test, group),
            json!([{"path": "/first"}, {"path": "/etc/motd", "content": motd}, {"path": "/last"}])
        );
    }
    test.settle();
    let request = extension.calls("GeneratePatches").pop().unwrap().request;
    assert_eq!(request["settings"], json!({"a": "config", "b": "class"}));
    assert_eq!(names(&request["variables"]), ["motd", "builtin"]);
    assert_eq!(request["items"].as_array().unwrap().len(), 6);

    // A reconcile with the same inputs asks nothing.
    let before = extension.all_calls().len();
    test.patch_status(&deployment(&test, "a"), json!({"readyReplicas": 0}));
    test.settle();
    assert_eq!(extension.all_calls().len(), before);

    let (accepted, machines) = (files(&test, "a"), test.names("Machine"));
    let mut refused = manifest["spec"]["topology"].clone();
    refused["variables"] = json!([{"name": "motd", "value": "x".repeat(81)}]);
    refused["workers"]["machineDeployments"][0]["replicas"] = 0.into();
    refused["workers"]["machineDeployments"][1]["replicas"] = 2.into();
    edit_topology(&test, refused);
    wait_for_message(&test, CLUSTER, RECONCILED, &["ValidateTopology handler", "more than 80 characters"]);
    extension.wait_for_calls("ValidateTopology", extension.calls("ValidateTopology").len() + 1);
    assert_eq!((files(&test, "a"), test.names("Machine")), (accepted, machines.clone()));

    // Without the validator's verdict, a group may grow and may not shrink.
    extension.set("ValidateTopology", Reply::Raw(503, String::new()));
    test.wait_field(&deployment(&test, "b"), "/spec/replicas", 2);
    assert_eq!(test.get(&deployment(&test, "a"))["spec"]["replicas"], 1);
    extension.reset("ValidateTopology");
    manifest["spec"]["topology"]["variables"] = json!([{"name": "motd", "value": "Welcome"}]);
    edit_topology(&test, manifest["spec"]["topology"].take());
    settle_workers(&test, 2);
    test.finish();
}

#[test]
fn no_bad_reply_changes_a_machine_even_with_ignore_and_workers_still_scale() {
    let mut test = Test::start(CONTROLLERS);
    let extension = Extension::start_with(&test, json!({"failurePolicy": "Ignore", "timeoutSeconds": 2}));
    test.apply(extended_class(&test, &extension));
    test.wait_condition(CLASS, "VariablesReady", "True");
    test.apply(with_motd(&["a"], "Hello"));
    bring_up(&test, 1);
    let (workers, patched, original) =
        (deployment(&test, "a"), files(&test, "a"), test.names("Machine").remove(0));
    let scale = |test: &Test, replicas: usize| {
        let groups = json!([{"class": "worker", "name": "a", "replicas": replicas}]);
        edit_topology(test, json!({"workers": {"machineDeployments": groups}}));
        test.provision_until(&workers, |found| found["status"]["readyReplicas"] == replicas);
    };

    let item = |uid: &str, patch: &str| {
        Reply::Patched(
            json!({"items": [{"uid": uid, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch)}]}),
        )
    };
    let uid = extension.calls("GeneratePatches")[0].request["items"][0]["uid"].take();
    let handler = extension.handler("generate-patches");
    for (reply, cause) in [
        (Reply::Silence, "cannot be reached"),
        (Reply::Raw(502, "bad gateway".to_owned()), "502 Bad Gateway: bad gateway"),
        (Reply::Raw(200, "<html>hunter2".to_owned()), "not the JSON"),
        (Reply::Raw(200, " ".repeat(5 << 20)), "larger than 4 MiB"),
        (Reply::Raw(200, "{}".to_owned()), "neither Success nor Failure"),
        (Reply::Patched(json!({"items": "hunter2"})), "wrong type"),
        (item("other", "[]"), "a uid that is not in the request"),
        (item(uid.as_str().unwrap(), r#"[{"op": "add", "path": "/a/b", "value": "hunter2"}]"#), "at /a/b"),
        (Reply::failure(&"long ".repeat(10_000)), "long long"),
    ] {
        extension.set("GeneratePatches", reply);
        test.manager.restart();
        let reported = wait_for_message(&test, CLUSTER, RECONCILED, &[&handler, cause]).to_string();
        assert!(!reported.contains("hunter2") && reported.len() < 1000, "{reported}");
    }
    scale(&test, 2);

    extension.set("DiscoverVariables", Reply::Raw(503, String::new()));
    test.manager.restart();
    wait_for_message(&test, CLASS, "VariablesReady", &["DiscoverVariables handler", "503"]);
    assert_eq!(names(&test.get(CLASS)["status"]["variables"]), ["motd", "size"]);
    scale(&test, 3);
    assert_eq!((files(&test, "a"), test.names("MachineSet").len()), (patched, 1));

    ["GeneratePatches", "DiscoverVariables"].iter().for_each(|hook| extension.reset(hook));
    settle_workers(&test, 3);
    assert!(test.names("Machine").contains(&original));
    assert!(!Value::from(test.manager.log()).to_string().contains("hunter2"));
    test.finish();
}

#[test]
fn an_extension_that_never_answers_takes_no_worker_from_other_clusters() {
    let test = Test::start_with("cluster,clusterclass,topology", &["--clustertopology-concurrency=1"]);
    let extension = Extension::start_with(&test, json!({"timeoutSeconds": 30}));
    extension.set("GeneratePatches", Reply::Silence);
    let mut extended = extended_class(&test, &extension);
    extended["metadata"]["name"] = "extended".into();
    test.apply(extended);
    test.wait_condition("ClusterClass/extended", "VariablesReady", "True");
    for number in 0..6 {
        let mut stuck = cluster(&[]);
        stuck["metadata"]["name"] = format!("stuck-{number}").into();
        stuck["spec"]["topology"]["classRef"]["name"] = "extended".into();
        test.apply(stuck);
    }
    extension.wait_for_calls("GeneratePatches", 6);
    test.apply(class(&test));
    test.apply(cluster(&[]));
    bring_up(&test, 0);
    assert_eq!(test.names("InfraCluster").len(), 1);
    (0..6).for_each(|number| test.delete(&format!("Cluster/stuck-{number}")));
    test.wait_count("Cluster", 1);
    test.finish();
}

#[test]
fn a_plan_previews_patches_and_updates_in_place_and_calls_no_hook_with_effects() {
    let test = Test::start(CONTROLLERS);
    let extension = Extension::start(&test);
    test.apply(extended_class(&test, &extension));
    test.wait_condition(CLASS, "VariablesReady", "True");
    let manifest = |motd: &str, size: &str| {
        let mut cluster = cluster(&["a"]);
        let topology = &mut cluster["spec"]["topology"];
        topology["variables"] = json!([{"name": "motd", "value": motd}, {"name": "size", "value": size}]);
        let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 1}});
        topology["workers"]["machineDeployments"][0]["rollout"] = json!({"strategy": strategy});
        cluster
    };
    test.apply(manifest("Hello", "small"));
    bring_up(&test, 1);
    test.settle();
    let (before, machines) = (extension.all_calls().len(), test.names("Machine"));

    assert_eq!(text_plan(&test, &manifest("Hello", "small")).0, 0);
    let (_, said) = text_plan(&test, &manifest("Goodbye", "small"));
    assert!(said.contains("1 Machine updated in place") && !said.contains("1 Machine replaced"), "{said}");
    let mut upgrade = manifest("Goodbye", "large");
    upgrade["spec"]["topology"]["version"] = "v1.34.3".into();
    let (code, said) = text_plan(&test, &upgrade);
    assert!(code == 1 && said.contains("1 Machine replaced") && !said.contains("updated in place"), "{said}");
    let harmless = ["DiscoverVariables", "GeneratePatches", "ValidateTopology", "CanUpdateMachineSet"];
    for call in &extension.all_calls()[before..] {
        assert!(harmless.contains(&call.hook.as_str()), "the plan called {}", call.hook);
    }
    for hook in ["CanUpdateMachineSet", "GeneratePatches"] {
        extension.set(hook, Reply::Raw(503, String::new()));
        let (code, said) = text_plan(&test, &manifest("Goodbye", "small"));
        assert!(code == 2 && said.contains(&format!("{hook} handler")) && !said.contains("Total"), "{said}");
        extension.reset(hook);
    }

    test.apply(manifest("Goodbye", "small"));
    extension.wait_for_calls("UpdateMachine", 1);
    settle_workers(&test, 1);
    assert_eq!(test.names("Machine"), machines);
    test.finish();
}

#[test]
fn a_plan_reaches_an_extensions_service_by_a_port_forward() {
    let (test, runtime) = (Test::prepare("cluster", &[]), tokio::runtime::Runtime::new().unwrap());
    let host = format!("hooks.{}.svc", test.namespace);
    let extension = Extension::serve(&test, &json!({}), |authority| acceptor(authority, &[&host]));
    test.add_loopback_pod(&runtime, &json!({}));
    test.apply(json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "hooks"},
        "spec": {"ports": [{"name": "https", "port": 443}]},
    }));
    // The address may not be a loopback one. It is never dialled.
    let endpoint = json!({"addresses": ["192.0.2.1"], "targetRef": {"kind": "Pod", "name": "manager"}});
    test.apply(json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
        "metadata": {"name": "hooks", "labels": {"kubernetes.io/service-name": "hooks"}},
        "addressType": "IPv4", "endpoints": [endpoint], "ports": [{"name": "https", "port": extension.port}],
    }));
    let mut config = extension.manifest();
    let service = json!({"namespace": test.namespace, "name": "hooks"});
    json_patch::merge(&mut config, &json!({"spec": {"clientConfig": {"url": null, "service": service}}}));
    test.apply(config);
    // A manager would look the Service's name up, so the test writes the result of the discovery.
    let handler = extension.handler("generate-patches");
    let hook = json!({"apiVersion": "hooks.runtime.cluster.x-k8s.io/v1alpha1", "hook": "GeneratePatches"});
    test.patch_status(&extension.config, json!({"handlers": [{"name": handler, "requestHook": hook}]}));

    let mut class = class(&test);
    class["spec"]["patches"] = json!([{"name": "motd", "external": {"generatePatchesExtension": handler}}]);
    test.apply(class);
    let (code, said) = text_plan(&test, &cluster(&["a"]));
    assert!(code == 1 && said.contains("+ BootstrapConfigTemplate"), "{said}");
    assert_ne!(extension.calls("GeneratePatches").len(), 0);
    test.finish();
}
