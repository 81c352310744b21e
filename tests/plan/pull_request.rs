//! `capstan plan` as the check of a pull request: new namespaces, pruning, whole fleets, warnings and few rights.

use std::fs;

use super::*;
use crate::support::eventually;
use crate::support::scratch::sample;

/// Unlike [`run`], this passes no namespace. `kubeconfig` is the text of one.
fn plan_as(kubeconfig: &str, flags: &[&str], manifest: &Value) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("kubeconfig"), kubeconfig).unwrap();
    fs::write(folder.path().join("files.json"), manifest.to_string()).unwrap();
    let mut plan = Command::new(CAPSTAN);
    plan.args(["plan", "--kubeconfig=kubeconfig", "-f=files.json"]).args(flags).current_dir(&folder);
    let output = plan.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn plan(test: &Test, flags: &[&str], manifest: &Value) -> (i32, String) {
    run(CAPSTAN, test, &[&["plan", "-f", "-"], flags].concat(), &manifest.to_string())
}

fn in_namespace(object: &Value, namespace: &str) -> Value {
    let mut object = object.clone();
    object["metadata"]["namespace"] = namespace.into();
    object
}

fn named(cluster: &Value, name: &str) -> Value {
    let mut cluster = cluster.clone();
    cluster["metadata"]["name"] = name.into();
    cluster
}

#[test]
fn a_namespace_that_the_files_create_is_previewed_with_its_cluster_and_no_warning() {
    let test = Test::prepare("topology", &[]);
    let (class, new) = (class(&test), format!("{}-new", test.namespace));
    // The dry runs go to the user's own namespace, where these names are taken by a class that would refuse the Cluster.
    let mut other = class.clone();
    other["spec"]["workers"]["machineDeployments"][0]["class"] = "other".into();
    other["spec"]["patches"] = Value::Null;
    apply(&test, &other);
    let mut objects = vec![json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": new}})];
    for kind in ["InfraCluster", "HostedControlPlane", "InfraMachine", "BootstrapConfig"] {
        let mut template = test.get(&format!("{kind}Template/base"));
        template["metadata"] = json!({"name": "base", "namespace": new});
        objects.push(template);
    }
    objects.extend([in_namespace(&class, &new), in_namespace(&cluster(&["a"]), &new)]);
    let kubeconfig = test.kubeconfig("planner");
    for flags in [&[][..], SERVER_SIDE] {
        let (code, said) = plan_as(&kubeconfig, flags, &list(&Vec::from_iter(&objects)));
        assert!(
            code == 1 && said.starts_with(&format!("+ Namespace {new}\n")) && !said.contains("Warning"),
            "{said}"
        );
        assert!(
            said.contains(&format!("Cluster {new}/demo\n")) && said.contains("+ MachineDeployment demo-a-"),
            "{said}"
        );
    }
    assert_eq!(management().get(&format!("/api/v1/namespaces/{new}")).unwrap_err().0, 404);
    test.finish();
}

#[test]
fn labels_that_a_namespaces_manifest_has_lost_are_shown_as_removed() {
    let test = Test::prepare("topology", &[]);
    for (suffix, flags) in [("client", &[][..]), ("server", SERVER_SIDE)] {
        let name = format!("{}-{suffix}", test.namespace);
        let bare = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        let mut labelled = bare.clone();
        labelled["metadata"]["labels"] = json!({"tier": "canary"});
        apply_with(&test, flags, &labelled);
        assert_eq!(plan(&test, flags, &labelled).0, 0);

        let (code, said) = plan(&test, &[flags, &["-o=json"]].concat(), &bare);
        let report: Value = serde_json::from_str(&said).unwrap();
        let removed = json!([{"path": "metadata.labels.tier", "before": "canary"}]);
        assert_eq!((code, &report["changes"][0]["fields"]), (1, &removed), "{said}");
        apply_with(&test, flags, &bare);
        let stored = management().get(&format!("/api/v1/namespaces/{name}")).unwrap();
        assert_eq!(stored["metadata"]["labels"], json!({"kubernetes.io/metadata.name": name}));
    }
    test.finish();
}

#[test]
fn pruning_names_the_machines_that_kubectls_prune_deletes() {
    let test = Test::start("cluster,machine,machineset,machinedeployment");
    test.running_cluster("demo");
    let mut kept = workers("MachineDeployment", 1, &test.worker_template("demo", "small"));
    kept["metadata"]["labels"] = json!({"repository": "fleet"});
    let mut dropped = named(&kept, "dropped");
    dropped["spec"]["replicas"] = 2.into();
    apply(&test, &list(&[&kept, &dropped]));
    converge(&test);
    let before = BTreeSet::from_iter(test.names("Machine"));

    assert_eq!(plan(&test, &[], &kept), (0, "No changes.\n".to_owned()));
    let (code, said) = plan(&test, &["--prune", "--max-replaced=1"], &kept);
    assert!(
        code == 1 && said.contains("MachineDeployment dropped: 2 Machines deleted (it is pruned)"),
        "{said}"
    );
    assert_eq!(plan(&test, &["--prune", "--max-replaced=2"], &kept).0, 0);
    test.patch(CLUSTER, json!({"spec": {"paused": true}}));
    let (code, said) = plan(&test, &["--prune", "--max-replaced=1", "-o=markdown"], &kept);
    assert!(code == 1 && said.contains("**The check fails: this puts 2 Machines at risk"), "{said}");
    test.patch(CLUSTER, json!({"spec": {"paused": null}}));
    let (code, said) = plan(&test, &["-o=markdown"], &json!([]));
    assert!(code == 2 && said.starts_with("### capstan plan\n\n**There is no plan.**"), "{said}");
    let (_, said) = plan(&test, &["--prune", "-l", "repository=fleet", "-o", "json"], &kept);
    let named =
        serde_json::from_str::<Value>(&said).unwrap()["clusters"][0]["rollouts"][0]["machines"].take();
    let prune = [
        "apply",
        "-f-",
        "--prune",
        "-lrepository=fleet",
        "--prune-allowlist=cluster.x-k8s.io/v1beta2/MachineDeployment",
    ];
    assert_eq!(kubectl(&test, &prune, &kept.to_string()).0, 0);
    test.wait_gone("MachineDeployment/dropped");
    assert_eq!(json!(&before - &BTreeSet::from_iter(test.names("Machine"))), named);

    let from_git = json!({"metadata": {"labels": {"repository": "fleet"}}});
    let by_label = ["--prune", "-l", "repository=fleet"];
    test.patch("InfraMachineTemplate/small", from_git.clone());
    let (code, said) = plan(&test, &by_label, &kept);
    assert!(
        code == 2 && said.contains("InfraMachineTemplate small would be pruned, but the Cluster still"),
        "{said}"
    );
    test.patch(CLUSTER, from_git);
    let (code, said) = plan(&test, &by_label, &kept);
    assert!(code == 1 && said.contains("! Cluster demo: 1 Machine deleted (it is pruned)"), "{said}");
    test.finish();
}

#[test]
fn a_fleets_change_is_shown_once_with_its_warnings_to_a_role_that_cannot_write() {
    let mut test = Test::start(CONTROLLERS);
    let mut class = class(&test);
    let clusters = ["demo", "second", "third"].map(|name| named(&cluster(&["a"]), name));
    let files = |class: &Value| {
        list(&Vec::from_iter(&Vec::from_iter(
            std::iter::once(class).chain(&clusters).map(|it| in_namespace(it, &test.namespace)),
        )))
    };
    apply(&test, &files(&class));
    test.wait_count("MachineDeployment", 3);
    test.settle();
    let unchanged = files(&class);
    let note =
        json!({"op": "add", "path": "/spec/template/spec/note", "valueFrom": {"template": "at {{ .site }}"}});
    class["spec"]["patches"][0]["definitions"][0]["jsonPatches"].as_array_mut().unwrap().push(note);
    class["spec"]["variables"][0]["schema"]["openAPIV3Schema"]["default"] = "large".into();
    let edited = in_namespace(&class, &test.namespace);

    let role = fs::read_to_string(sample("plan-role.yaml")).unwrap().replace("capstan-plan", &test.namespace);
    let role = role
        .replace("infrastructure.cluster.x-k8s.io", GROUP)
        .replace("namespace: default", &format!("namespace: {}", test.namespace));
    assert_eq!(kubectl(&test, &["apply", "-f-"], &role).0, 0);
    let reviewer = management().kubeconfig_of(&test.namespace, &test.namespace);
    let said = eventually(|| match plan_as(&reviewer, &[], &edited) {
        (1, said) => Ok(said),
        (_, said) => Err(said),
    });
    let namespace = &test.namespace;
    assert_eq!(said.matches("± InfraMachineTemplate").count(), 1, "{said}");
    for words in [
        format!("The same in 2 other Clusters: {namespace}/second, {namespace}/third\n"),
        format!(
            "renders <no value> into InfraMachineTemplate spec.template.spec.note for Clusters {namespace}/demo, "
        ),
        format!(
            "default of variable size in ClusterClass {namespace}/class does not reach Clusters {namespace}/demo, "
        ),
    ] {
        assert!(said.contains(&words), "{words}: {said}");
    }
    let (_, comment) = plan_as(&reviewer, &["-o=markdown"], &edited);
    assert!(
        comment.contains("**Total, in 3 clusters") && comment.contains("```diff\n~ ClusterClass"),
        "{comment}"
    );
    let file = management().scratch.join(format!("{namespace}-reviewer"));
    fs::write(&file, &reviewer).unwrap();
    let write =
        ["label", "cluster/demo", "by=reviewer", "--overwrite", "--kubeconfig", file.to_str().unwrap()];
    eventually(|| {
        let (_, said) = kubectl(&test, &write, "");
        _ = kubectl(&test, &["label", "cluster/demo", "by-"], "");
        said.contains("may only send dry runs").then_some(()).ok_or(said)
    });
    let provided = format!("infraclusters.{GROUP}/{}", test.names("InfraCluster")[0]);
    let status =
        ["patch", &provided, "--subresource=status", "--type=merge", r#"-p={"status":{"ready":true}}"#];
    let (_, said) = kubectl(&test, &[&status[..], &["--kubeconfig", file.to_str().unwrap()]].concat(), "");
    assert!(said.contains("may only send dry runs"), "{said}");

    assert_eq!(kubectl(&test, &["delete", "clusterrolebinding", &format!("{namespace}-dry-run")], "").0, 0);
    eventually(|| match plan_as(&reviewer, &[], &edited) {
        (2, said) if said.contains("cannot patch") => Ok(()),
        (_, said) => Err(said),
    });
    for flags in [&[][..], SERVER_SIDE] {
        assert_eq!(plan_as(&reviewer, flags, &unchanged), (0, "No changes.\n".to_owned()));
    }
    test.assert_quiet();
    test.finish();
}
