//! MachineDeployments, MachineSets and MachineDrainRules, as kubectl and the autoscaler write them.

use std::path::Path;
use std::process::Command;

use capstan_api::names::annotation::{AUTOSCALER_MAX_SIZE, AUTOSCALER_MIN_SIZE};

use super::*;

const GROUPS: [&str; 2] = ["MachineDeployment", "MachineSet"];

/// With the selector that providers' templates have.
fn group(kind: &str, name: &str) -> Value {
    let machine = json!({
        "clusterName": "demo",
        "version": "1.34.3",
        "bootstrap": {"dataSecretName": "data"},
        "infrastructureRef": reference("InfraMachineTemplate/small"),
    });
    let spec =
        json!({"clusterName": "demo", "selector": {"matchLabels": null}, "template": {"spec": machine}});
    let mut group = object(kind, spec);
    group["metadata"]["name"] = name.into();
    group
}

/// Returns the object as it is then stored.
fn kubectl(test: &Test, verb: &str, manifest: &Value) -> Value {
    let file = management().scratch.join(format!("{}-manifest.json", test.namespace));
    std::fs::write(&file, manifest.to_string()).unwrap();
    let output = Command::new(management().bin_dir.join("kubectl"))
        .args(verb.split(' '))
        .args(["-n", &test.namespace, "-o", "json", "-f"])
        .arg(file)
        .env("KUBECONFIG", &management().kubeconfig)
        .env("HOME", &management().scratch)
        .output()
        .unwrap();
    assert!(output.status.success(), "{verb}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn scale(test: &Test, object: &str, count: i32) -> Result<Value, (u16, String)> {
    try_patch(test, &format!("{object}/scale"), json!({"spec": {"replicas": count}}))
}

#[test]
fn a_manifest_without_a_count_keeps_what_the_autoscaler_set() {
    let mut test = prepare("cluster");
    enforce(&mut test);
    for kind in GROUPS {
        for (name, verb) in [("client", "apply"), ("server", "apply --server-side"), ("whole", "replace")] {
            let (object, mut manifest) = (format!("{kind}/{name}"), group(kind, name));
            manifest["metadata"]["annotations"] = json!({AUTOSCALER_MIN_SIZE: "2", AUTOSCALER_MAX_SIZE: "9"});
            let mut counted = manifest.clone();
            counted["spec"]["replicas"] = 3.into();
            let first = kubectl(&test, &verb.replace("replace", "create"), &counted);
            // Handing the field over removes it from the object, whether or not it has been scaled yet.
            if kind == "MachineSet" {
                assert_eq!(kubectl(&test, verb, &manifest)["spec"], first["spec"], "{verb}");
            }
            scale(&test, &object, 7).unwrap();
            let scaled = test.get(&object);
            let again = kubectl(&test, verb, &manifest);
            assert_eq!(again["spec"]["replicas"], 7, "{object}");
            assert_eq!(again["metadata"]["generation"], scaled["metadata"]["generation"], "{again:#}");
        }
        let mut manifest = group(kind, "new");
        manifest["metadata"]["annotations"] = json!({AUTOSCALER_MIN_SIZE: "2", AUTOSCALER_MAX_SIZE: "9"});
        assert_eq!(dry_run(&test, &manifest).unwrap()["spec"]["replicas"], 2);
        let narrowed =
            json!({"metadata": {"annotations": {AUTOSCALER_MAX_SIZE: "5"}}, "spec": {"replicas": null}});
        assert_eq!(test.patch(&format!("{kind}/client"), narrowed)["spec"]["replicas"], 5);
    }
    test.finish();
}

#[test]
fn an_impossible_group_is_refused_and_a_stored_one_can_still_go() {
    let mut test = prepare("cluster");
    for kind in GROUPS {
        let mut stored = group(kind, "stored");
        stored["metadata"]["finalizers"] = json!(["example.com/hold"]);
        stored["spec"]["selector"] = json!({"matchLabels": {"a": "b"}});
        test.apply(stored);
    }
    enforce(&mut test);
    for kind in GROUPS {
        let stored = format!("{kind}/stored");
        test.delete(&stored);
        test.patch(&stored, json!({"metadata": {"finalizers": null}}));
        test.wait_gone(&stored);

        let object = format!("{kind}/workers");
        test.apply(group(kind, "workers"));
        assert_refused(
            try_patch(&test, &object, json!({"spec": {"selector": {"matchLabels": {"a": "b"}}}})),
            &["spec.template.metadata.labels: must match spec.selector (a=b,", "add the labels"],
        );
        assert_refused(scale(&test, &object, 10_001), &["spec.replicas: must be between 0 and 10000"]);
        assert_refused(scale(&test, &object, -1), &["replicas"]);
        scale(&test, &object, 0).unwrap();
        assert_eq!(test.get(&object)["spec"]["replicas"], 0);

        let mut unnamed = group(kind, "");
        unnamed["metadata"] = json!({"generateName": "workers-"});
        assert_refused(dry_run(&test, &unnamed), &["spec.selector: has no default"]);
    }

    let strategy = |strategy| json!({"spec": {"rollout": {"strategy": strategy}}});
    assert_refused(
        try_patch(&test, "MachineDeployment/workers", strategy(json!({"rollingUpdate": {"maxSurge": "0%"}}))),
        &["spec.rollout.strategy.rollingUpdate.maxUnavailable: must not be 0", "raise either"],
    );
    let switched = test.patch("MachineDeployment/workers", strategy(json!({"type": "OnDelete"})));
    let left = json!({"type": "OnDelete", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}});
    assert_eq!(switched["spec"]["rollout"]["strategy"], left);

    let rule = |behavior| object("MachineDrainRule", json!({"drain": {"behavior": behavior, "order": 1}}));
    assert_refused(dry_run(&test, &rule("Skip")), &["spec.drain.order: "]);
    dry_run(&test, &rule("Drain")).unwrap();
    test.finish();
}

#[test]
fn only_the_managers_routine_updates_need_no_webhook() {
    let mut test = prepare("kubeadmconfig");
    enforce(&mut test);
    let set = group("MachineSet", "demo");
    test.apply(object("Machine", set["spec"]["template"]["spec"].clone()));
    test.apply(set);
    test.manager.kill();
    let calls_a_webhook = |kubeconfig: &Path, flags: &[&str], object: &str, patch: &Value| {
        let output = Command::new(management().bin_dir.join("kubectl"))
            .args(flags)
            .args(["patch", object, "-n", &test.namespace, "--type=merge", "-p", &patch.to_string()])
            .env("KUBECONFIG", kubeconfig)
            .env("HOME", &management().scratch)
            .output()
            .unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() || error.contains("failed calling webhook"), "{patch}: {error}");
        !output.status.success()
    };
    for (object, patch, is_routine) in [
        ("machine/demo", json!({"spec": {"providerID": "id", "bootstrap": {"dataSecretName": "new"}}}), true),
        ("machine/demo", json!({"metadata": {"annotations": {"a": "b"}}}), true),
        ("machineset/demo", json!({"spec": {"replicas": 3}}), true),
        ("machine/demo", json!({"spec": {"version": "1.35.0"}}), false),
        ("machine/demo", json!({"spec": {"deletion": null}}), false),
        ("machine/demo", json!({"spec": {"minReadySeconds": 1}}), false),
        ("machine/demo", json!({"metadata": {"labels": null}}), false),
        (
            "machineset/demo",
            json!({"spec": {"replicas": 4, "template": {"spec": {"version": "new"}}}}),
            false,
        ),
    ] {
        for user in
            [&[][..], &["--as=system:serviceaccount:tenant:capi-manager", "--as-group=system:masters"]]
        {
            assert!(calls_a_webhook(management().kubeconfig.as_ref(), user, object, &patch), "{patch}");
        }
        assert_eq!(
            calls_a_webhook(test.manager.kubeconfig.as_ref(), &[], object, &patch),
            !is_routine,
            "{patch}"
        );
    }
    test.manager.start();
    test.finish();
}
