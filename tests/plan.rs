//! `capstan plan`, held against what the manager then does.

mod pull_request;

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

use capstan_api::names::{annotation, label};
use serde_json::{Value, json};

use crate::support::fixtures::workers;
use crate::support::provider::GROUP;
use crate::support::{CAPSTAN, Test, condition, management};
use crate::topology::{
    CLUSTER, CONTROLLERS, bring_up, class, cluster, deployment, referent, template_ref, worker_patch,
};

const SERVER_SIDE: &[&str] = &["--server-side"];

/// The exit code, and all that it printed. `input` is its standard input.
fn run(program: impl AsRef<std::ffi::OsStr>, test: &Test, arguments: &[&str], input: &str) -> (i32, String) {
    let kubeconfig = test.management.scratch.join(format!("{}-planner", test.namespace));
    if !kubeconfig.exists() {
        std::fs::write(&kubeconfig, test.kubeconfig("planner")).unwrap();
    }
    let mut command = Command::new(program);
    command
        .args(arguments)
        .args(["-n", &test.namespace])
        .env("KUBECONFIG", kubeconfig)
        .env("HOME", &management().scratch);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

pub fn capstan(test: &Test, arguments: &[&str]) -> (i32, String) {
    run(CAPSTAN, test, arguments, "")
}

pub fn kubectl(test: &Test, arguments: &[&str], input: &str) -> (i32, String) {
    run(management().bin_dir.join("kubectl"), test, arguments, input)
}

fn apply(test: &Test, manifest: &Value) {
    apply_with(test, &[], manifest);
}

fn apply_with(test: &Test, flags: &[&str], manifest: &Value) {
    let force: &[&str] = if flags.is_empty() { &[] } else { &["--force-conflicts"] };
    let (code, said) = kubectl(test, &[&["apply", "-f", "-"], flags, force].concat(), &manifest.to_string());
    assert_eq!(code, 0, "{said}");
}

fn list(items: &[&Value]) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

/// How many Machines the plan has as replaced, deleted and outdated.
#[track_caller]
fn totals(test: &Test, manifest: &Value) -> Value {
    let (code, said) = run(CAPSTAN, test, &["plan", "-f", "-", "-o", "json"], &manifest.to_string());
    assert_eq!(code, 1, "{said}");
    let plan: Value = serde_json::from_str(&said).unwrap();
    json!(["replaced", "deleted", "outdated"].map(|fate| &plan["totals"][fate]))
}

#[track_caller]
fn assert_unforeseen(test: &Test, manifest: &Value, cause: &str) {
    let (code, said) = text_plan(test, manifest);
    assert!(code == 2 && said.contains(cause) && !said.contains("Total"), "{said}");
}

pub fn text_plan(test: &Test, manifest: &Value) -> (i32, String) {
    run(CAPSTAN, test, &["plan", "-f", "-"], &manifest.to_string())
}

/// Until the manager rests with no Machine left to bring up.
fn converge(test: &Test) {
    loop {
        while test.advance_machines(|_| true) > 0 {}
        let before = test.writes().len();
        test.settle();
        if test.advance_machines(|_| true) == 0 && test.writes().len() == before {
            return;
        }
    }
}

/// Plans, applies, and checks that exactly the Machines that the plan named are gone. Returns the plan.
#[track_caller]
fn check(test: &Test, manifest: &Value, count: usize) -> Value {
    check_with(test, &[], manifest, count)
}

#[track_caller]
fn check_with(test: &Test, flags: &[&str], manifest: &Value, count: usize) -> Value {
    let plan_with = |more: &[&str]| {
        run(CAPSTAN, test, &[&["plan", "-f", "-"], flags, more].concat(), &manifest.to_string())
    };
    let machines = || BTreeSet::from_iter(test.names("Machine"));
    test.settle();
    let (before, writes) = (machines(), test.writes().len());
    let (code, said) = plan_with(&["-o", "json"]);
    assert_eq!((code, test.writes().len()), (1, writes), "{said}");
    let plan: Value = serde_json::from_str(&said).unwrap();
    let rollouts = plan["clusters"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|cluster| cluster["rollouts"].as_array().unwrap());
    let going = rollouts.filter(|rollout| rollout["fate"] == "replaced" || rollout["fate"] == "deleted");
    let named: BTreeSet<String> =
        going.flat_map(|it| serde_json::from_value::<Vec<String>>(it["machines"].clone()).unwrap()).collect();
    assert_eq!(named.len(), count, "{plan:#}");

    apply_with(test, flags, manifest);
    converge(test);
    assert_eq!(&before - &machines(), named, "{plan:#}");
    assert_eq!(plan_with(&[]), (0, "No changes.\n".to_owned()));
    plan
}

#[test]
fn for_edits_to_a_topology_the_machines_that_it_names_are_those_that_go() {
    let test = Test::start_without_webhooks(&format!("{CONTROLLERS},controlplane"), &[]);
    let (mut class, mut cluster) = (class(&test), cluster(&["a", "b"]));
    let bootstrap = json!({"apiGroup": GROUP, "kind": "BootstrapConfig", "spec": {"role": "server"}});
    let api_version = "controlplane.cluster.x-k8s.io/v1alpha1";
    let mut plane =
        json!({"apiVersion": api_version, "kind": "ControlPlaneTemplate", "metadata": {"name": "base"}});
    plane["spec"] = json!({"template": {"spec": {"bootstrap": bootstrap}}});
    class["spec"]["controlPlane"] = json!({
        "templateRef": {"apiVersion": api_version, "kind": "ControlPlaneTemplate", "name": "base"},
        "machineInfrastructure": template_ref("InfraMachineTemplate"),
        "metadata": {"annotations": {annotation::UNMANAGED_ETCD: ""}},
    });
    [&plane, &class].iter().for_each(|manifest| apply(&test, manifest));
    let (code, said) = text_plan(&test, &cluster);
    assert!(
        code == 1
            && said.contains("  + ControlPlane demo-")
            && said.contains("  + MachineDeployment demo-b-"),
        "{said}"
    );

    apply(&test, &cluster);
    let network = referent(&test, "infrastructureRef");
    test.patch(&network, json!({"spec": {"controlPlaneEndpoint": {"host": "127.0.0.1", "port": 1}}}));
    test.provision(&network);
    test.provision_until(CLUSTER, |_| {
        test.list("Machine").iter().any(|it| it["spec"]["providerID"].is_string())
    });
    test.connect_workload("demo");
    test.provision_until(CLUSTER, |it| {
        condition(it, "Available")["status"] == "True" && it["status"]["workers"]["readyReplicas"] == 2
    });
    converge(&test);

    fn group(cluster: &mut Value, index: usize) -> &mut Value {
        &mut cluster["spec"]["topology"]["workers"]["machineDeployments"][index]
    }
    group(&mut cluster, 0)["metadata"] = json!({"labels": {"team": "red"}});
    check(&test, &cluster, 0);
    group(&mut cluster, 0)["variables"] = json!({"overrides": [{"name": "size", "value": "large"}]});
    let (_, said) = text_plan(&test, &cluster);
    let lines = "      - spec.template.spec.size: \"small\"\n      + spec.template.spec.size: \"large\"\n";
    assert!(said.contains(lines) && said.contains(": 1 Machine replaced (infrastructureRef)\n"), "{said}");
    assert!(said.ends_with("Total, in 1 cluster: 1 Machine replaced.\n"), "{said}");
    check(&test, &cluster, 1);

    // A default that the Cluster has stored already changes nothing, and a patch that leaves the class does.
    class["spec"]["variables"][0]["schema"]["openAPIV3Schema"]["default"] = "tiny".into();
    check(&test, &class, 0);
    let step = json!([{"op": "add", "path": "/spec/template/spec/note", "value": "hello"}]);
    class["spec"]["patches"] =
        json!([class["spec"]["patches"][0], worker_patch("BootstrapConfigTemplate", step)]);
    check(&test, &class, 2);
    plane["spec"]["template"]["spec"]["bootstrap"]["spec"] = json!({"other": true});
    check(&test, &plane, 1);
    let mut hosts = json!({"apiVersion": format!("{GROUP}/v1"), "kind": "InfraMachineTemplate", "metadata": {"name": "base"}});
    hosts["spec"] = json!({"template": {"spec": {"from": "elsewhere"}}});
    check(&test, &hosts, 3);

    // A pause keeps what it would replace.
    let mut paused = class.clone();
    paused["metadata"]["annotations"] = json!({annotation::PAUSED: ""});
    paused["spec"]["workers"]["machineDeployments"][0]["failureDomain"] = "north".into();
    assert_eq!(totals(&test, &paused), json!([0, 0, 2]));
    // It has to come first, since the manager acts on each object as it is applied.
    hosts["spec"]["template"]["spec"]["from"] = "afar".into();
    assert_eq!(totals(&test, &list(&[&paused, &hosts])), json!([0, 0, 3]));
    assert_unforeseen(&test, &list(&[&hosts, &paused]), "once InfraMachineTemplate base is applied");
    let mut own = test.get(&deployment(&test, "a"));
    own["spec"]["replicas"] = 0.into();
    own["metadata"] = json!({"name": own["metadata"]["name"]});
    assert_unforeseen(&test, &own, "the files and the topology both change its spec");

    cluster["spec"]["topology"]["version"] = "v1.34.0".into();
    group(&mut cluster, 1)["metadata"] = json!({"annotations": {annotation::DEFER_UPGRADE: ""}});
    let plan = check(&test, &cluster, 2);
    assert!(plan["clusters"][0]["notes"].to_string().contains("deferred"), "{plan:#}");
    cluster["spec"]["topology"]["workers"]["machineDeployments"].as_array_mut().unwrap().pop();
    assert_eq!(check(&test, &cluster, 1)["totals"]["deleted"], 1);
    test.finish();
}

#[test]
fn for_edits_to_a_deployment_the_machines_that_it_names_are_those_that_go() {
    let test = Test::start("machine,machineset,machinedeployment");
    test.running_cluster("demo");
    let mut deployment = workers("MachineDeployment", 2, &test.worker_template("demo", "small"));
    deployment["spec"]["template"]["spec"]["failureDomain"] = "north".into();
    apply(&test, &deployment);
    test.provision_until("MachineDeployment/workers", |it| it["status"]["readyReplicas"] == 2);
    converge(&test);

    deployment["spec"]["template"]["spec"]["minReadySeconds"] = 0.into();
    check(&test, &deployment, 0);
    // kubectl removes what leaves the manifest.
    deployment["spec"]["template"]["spec"].as_object_mut().unwrap().remove("failureDomain");
    assert_eq!(
        check(&test, &deployment, 2)["clusters"][0]["rollouts"][0]["reasons"],
        json!(["failureDomain"])
    );
    deployment["spec"]["paused"] = true.into();
    deployment["spec"]["template"]["spec"]["version"] = "v1.34.4".into();
    assert_eq!(check(&test, &deployment, 0)["totals"]["outdated"], 2);
    deployment["spec"]["paused"] = false.into();
    check(&test, &deployment, 2);

    let edited = |edit: Value| {
        let mut edited = deployment.clone();
        json_patch::merge(&mut edited, &edit);
        edited
    };
    let moved = json!({"spec": {"failureDomain": "south"}});
    let paused = json!({"annotations": {annotation::PAUSED: ""}});
    let found = [
        json!({"spec": {"replicas": 1, "template": moved}}),
        json!({"spec": {"rollout": {"after": "2999-01-01T00:00:00Z"}}}),
        json!({"metadata": paused, "spec": {"template": moved}}),
    ]
    .map(|edit| totals(&test, &edited(edit)));
    assert_eq!(json!(found), json!([[1, 1, 0], [2, 0, 0], [0, 0, 2]]));
    let mistyped = json!({"spec": {"template": {"spec": {"infrastructureRef": {"name": "typo"}}}}});
    assert_unforeseen(&test, &edited(mistyped), "InfraMachineTemplate typo, which does not exist");

    // The first server-side apply takes over what the others declared, and removes what it lacks.
    apply(&test, &edited(json!({"spec": {"template": moved}})));
    converge(&test);
    check_with(&test, SERVER_SIDE, &deployment, 2);
    test.finish();
}

#[test]
fn a_new_default_is_foreseen_where_the_apply_drops_the_stored_one() {
    let mut test = crate::support::webhooks::prepare(CONTROLLERS);
    crate::support::webhooks::enforce(&mut test);
    let (mut class, mut cluster) = (class(&test), cluster(&["a"]));
    let note = json!({"name": "note", "required": false, "schema": {"openAPIV3Schema": {"type": "string"}}});
    class["spec"]["variables"].as_array_mut().unwrap().push(note);
    cluster["spec"]["topology"]["variables"] = json!([{"name": "note", "value": "a"}]);
    apply(&test, &list(&[&class, &cluster]));
    bring_up(&test, 1);

    class["spec"]["variables"][0]["schema"]["openAPIV3Schema"]["default"] = "large".into();
    check(&test, &list(&[&class, &cluster]), 1);

    cluster["spec"]["topology"]["replicaz"] = 2.into();
    let said = r#"Cluster demo: strict decoding error: unknown field "spec.topology.replicaz""#;
    assert_eq!(text_plan(&test, &cluster), (2, format!("error: standard input: {said}\n")));
    test.finish();
}

#[test]
fn a_server_side_apply_is_foreseen_with_the_defaults_that_it_keeps_and_those_of_the_new_class() {
    let mut test = crate::support::webhooks::prepare(CONTROLLERS);
    crate::support::webhooks::enforce(&mut test);
    let (mut class, mut cluster) = (class(&test), cluster(&["a"]));
    let note = json!({"name": "note", "required": false, "schema": {"openAPIV3Schema": {"type": "string"}}});
    class["spec"]["variables"].as_array_mut().unwrap().push(note);
    cluster["spec"]["topology"]["variables"] = json!([{"name": "note", "value": "a"}]);
    apply_with(&test, SERVER_SIDE, &list(&[&class, &cluster]));
    bring_up(&test, 1);
    let default = "/spec/variables/0/schema/openAPIV3Schema/default";

    // The stored default stays, so a class with another changes nothing.
    class["metadata"]["name"] = "next".into();
    *class.pointer_mut(default).unwrap() = "large".into();
    cluster["spec"]["topology"]["classRef"]["name"] = "next".into();
    check_with(&test, SERVER_SIDE, &list(&[&class, &cluster]), 0);

    // With the last declared variable goes the whole list, and the default comes from the class in the files.
    *class.pointer_mut(default).unwrap() = "small".into();
    cluster["spec"]["topology"].as_object_mut().unwrap().remove("variables");
    check_with(&test, SERVER_SIDE, &list(&[&class, &cluster]), 0);

    // What the webhook will refuse gets no count.
    class["metadata"]["name"] = "last".into();
    cluster["spec"]["topology"]["classRef"]["name"] = "last".into();
    cluster["spec"]["topology"]["version"] = "v1.32.0".into();
    assert_unforeseen(&test, &list(&[&class, &cluster]), "cannot go back");
    test.finish();
}

#[test]
fn machines_that_a_smaller_pool_or_set_loses_are_counted() {
    let test = Test::start("machine,machineset,machinepool");
    test.running_cluster("demo");
    let mut set = workers("MachineSet", 2, &test.worker_template("demo", "small"));
    apply(&test, &set);
    test.wait_count("Machine", 2);
    set["spec"]["replicas"] = 1.into();
    assert_eq!(totals(&test, &set), json!([0, 1, 0]));

    crate::machine_pool::pool_with_machines(&test);
    let mut pool = test.get("MachinePool/pool");
    (pool["metadata"], pool["spec"]["replicas"]) = (json!({"name": "pool"}), 0.into());
    assert_eq!(totals(&test, &pool), json!([0, 2, 0]));
    test.finish();
}

#[test]
fn a_class_gets_no_count_from_someone_who_cannot_see_all_of_its_clusters() {
    let test = Test::prepare("topology", &[]);
    let mut class = class(&test);
    test.apply(&class);
    class["spec"]["workers"]["machineDeployments"][0]["failureDomain"] = "north".into();
    let flag = format!("--kubeconfig={}", test.manager.kubeconfig.display());
    let plan = |more: &[&str]| {
        run(CAPSTAN, &test, &[&["plan", "-f", "-", &flag], more].concat(), &class.to_string())
    };
    let (code, said) = plan(&[]);
    assert!(code == 2 && said.contains("pass --namespace-only"), "{said}");
    assert_eq!(plan(&["--namespace-only"]).0, 1);
    test.finish();
}

#[test]
fn it_gives_no_count_for_a_restore_or_a_rotation() {
    let test = Test::prepare("topology", &[]);
    test.apply(class(&test));
    test.apply(cluster(&[]));
    let restore = json!({"clusterName": "demo", "policyName": "all", "snapshot": "a", "startBefore": "2030-01-01T00:00:00Z"});
    for (kind, name, spec) in
        [("CertificateRotation", "demo", json!({"until": "Drop"})), ("EtcdRestore", "now", restore)]
    {
        let request = json!({
            "apiVersion": format!("{}/v1alpha1", capstan_api::names::group::CAPSTAN), "kind": kind,
            "metadata": {"name": name}, "spec": spec,
        });
        let (code, said) = run(CAPSTAN, &test, &["plan", "-f", "-"], &request.to_string());
        assert!(code == 2 && said.contains(&format!("{kind} {name} replaces Machines in stages")), "{said}");
    }
    test.finish();
}

#[test]
fn it_takes_folders_and_says_what_is_wrong_with_its_input() {
    let test = Test::prepare("topology", &[]);
    test.apply(class(&test));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    let mut named = cluster(&[]);
    named["metadata"]["labels"] = json!({label::CLUSTER_NAME: "demo"});
    named["metadata"]["annotations"] = json!({"note": "\u{1b}[2J"});
    std::fs::create_dir(folder.path().join("deep")).unwrap();
    std::fs::write(folder.path().join("deep/a.json"), named.to_string()).unwrap();
    std::fs::write(folder.path().join("notes.txt"), "{").unwrap();
    std::fs::write(
        folder.path().join("b.yml"),
        "apiVersion: v1\r\nkind: ConfigMap\r\nmetadata: {name: b}\r\n",
    )
    .unwrap();
    let plan = |arguments: &[&str], input: &str| run(CAPSTAN, &test, &[&["plan"], arguments].concat(), input);

    let skipped = "Warning: ConfigMap b is not previewed: no CRD defines it in a namespace\nNo changes.\n";
    assert_eq!(plan(&["-f", path], ""), (0, skipped.to_owned()));
    for extra in [&["-R"][..], &["-R", "--server-side"]] {
        let (code, said) = plan(&[&["-f", path], extra].concat(), "");
        assert!(code == 1 && said.contains("  + InfraCluster demo-") && !said.contains('\u{1b}'), "{said}");
    }
    assert_eq!(test.names("Cluster"), [""; 0]);

    let edited = |from: &str, to: &str| cluster(&["a"]).to_string().replace(from, to);
    for (input, says) in [
        (String::new(), "no objects were given"),
        ("a: [".to_owned(), "standard input"),
        (edited("\"replicas\"", "\"replica\""), "unknown field"),
        (edited("{\"name\":\"demo\"}", "{\"name\":\"demo\",\"namespace\":\"other\"}"), "pass -n other"),
        (edited("\"Cluster\"", "\"Clutter\""), "No CRD defines Clutter"),
        (edited("\"worker\"", "\"absent\""), "\"absent\" is not among the class's workers"),
    ] {
        let (code, said) = plan(&["-f", "-"], &input);
        assert!(code == 2 && said.contains(says), "{input}: {said}");
    }
    test.finish();
}

mod conformance {
    use super::*;

    #[test]
    #[ignore = "serves the old API versions"]
    fn a_manifest_in_an_old_version_is_counted_too() {
        management().serve_old_versions();
        let test = Test::start("machine,machineset,machinedeployment");
        test.running_cluster("demo");
        test.apply(workers("MachineDeployment", 1, &test.worker_template("demo", "small")));
        test.provision_until("MachineDeployment/workers", |it| it["status"]["readyReplicas"] == 1);
        test.settle();
        let path = test.path("MachineDeployment/workers").replace("v1beta2", "v1beta1");
        let mut old = management().get(&path).unwrap();
        old.as_object_mut().unwrap().remove("status");
        old["metadata"] = json!({"name": "workers"});
        old["spec"]["template"]["spec"]["failureDomain"] = "south".into();
        check(&test, &old, 1);
        test.finish();
    }
}
