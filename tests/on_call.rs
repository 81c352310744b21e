//! What someone on call uses: `capstan status`, `history` and `kubeconfig`, and the conditions Converged and Stalled.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use capstan_api::names::{annotation, label};
use capstan_api::pki::{self, Algorithm, Authority, KeyPair};
use capstan_api::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::plan::{capstan, kubectl};
use crate::support::fixtures::{apply_cluster, hosted_cluster, workers};
use crate::support::{CAPSTAN, Process, Test, condition, eventually, management, output};

const CLUSTER: &str = "Cluster/demo";
const DEPLOYMENT: &str = "MachineDeployment/workers";
const CONTROLLERS: &str = "cluster,machine,machineset,machinedeployment";

#[track_caller]
fn json_of(test: &Test, arguments: &[&str]) -> Value {
    let (code, said) = capstan(test, &[arguments, &["-o", "json"]].concat());
    assert_eq!(code, 0, "{said}");
    serde_json::from_str(&said).unwrap()
}

fn converge(test: &Test) {
    test.provision_until(CLUSTER, |cluster| condition(cluster, "Converged")["status"] == "True");
}

fn start_with_workers(flags: &[&str], replicas: usize) -> Test {
    let test = Test::start_with(CONTROLLERS, flags);
    hosted_cluster(&test);
    test.apply(workers("MachineDeployment", replicas, &test.worker_template("demo", "small")));
    test.wait_count("Machine", replicas);
    test.wait_field(CLUSTER, "/status/workers/replicas", replicas);
    converge(&test);
    test
}

fn edit_template(test: &Test, spec: Value) {
    test.patch(DEPLOYMENT, json!({"spec": {"template": {"spec": spec}}}));
    test.wait_condition(CLUSTER, "Converged", "False");
}

/// Each entry as "machine reason cause", sorted.
fn history(test: &Test) -> Vec<String> {
    let entries = json_of(test, &["history", "cluster/demo"])["entries"].take();
    let line =
        |entry: &Value| ["machine", "reason", "cause"].map(|it| entry[it].as_str().unwrap_or("-")).join(" ");
    let mut lines = Vec::from_iter(entries.as_array().unwrap().iter().map(line));
    lines.sort();
    lines
}

#[test]
fn the_history_gives_each_cause_and_outlives_the_manager_and_the_events() {
    let mut test = start_with_workers(&[], 3);
    let old = test.names("Machine");
    edit_template(&test, json!({"version": "v1.34.4"}));
    converge(&test);
    let new = test.names("Machine");
    assert!(new.len() == 3 && new.iter().all(|name| !old.contains(name)), "Converged too early: {new:?}");

    test.delete(&format!("Machine/{}", new[0]));
    test.wait_gone(&format!("Machine/{}", new[0]));
    test.wait_condition(CLUSTER, "Converged", "False");
    converge(&test);
    let cause = "version from v1.34.3 to v1.34.4";
    let mut expected = Vec::from_iter(old.iter().map(|name| format!("{name} Rollout {cause}")));
    expected.push(format!("{} DeletedExternally -", new[0]));
    expected.sort();
    assert_eq!(history(&test), expected);
    let (_, table) = capstan(&test, &["history", "demo"]);
    assert!(table.contains(&test.node_name(&old[0])) && table.contains(cause), "{table}");
    let message = format!("Deleted Machine {}: {cause}", old[0]);
    assert!(test.list("Event").iter().any(|event| event["message"] == message));
    assert_eq!(test.manager.log().iter().filter(|line| line["cause"] == cause).count(), 3);

    let writes_to_archive =
        |test: &Test| test.writes().iter().filter(|it| it.contains("machine-history")).count();
    assert_eq!(writes_to_archive(&test), 0);
    test.manager.flags.push("--history-interval=200ms".to_owned());
    test.manager.restart();
    let archive = test.wait("ConfigMap/demo-machine-history", |_| true);
    assert_eq!(archive["metadata"]["ownerReferences"][0]["uid"], test.get(CLUSTER)["metadata"]["uid"]);
    assert_eq!(kubectl(&test, &["delete", "events", "-l", label::HISTORY], "").0, 0);
    assert_eq!(history(&test), expected);
    test.assert_quiet();
    assert_eq!(writes_to_archive(&test), 1);
    test.finish();
}

#[test]
fn a_rollout_and_a_deletion_that_stall_are_reported_until_they_go_on() {
    let test = start_with_workers(&["--stall-timeout=2s"], 1);
    let old = format!("Machine/{}", test.names("Machine")[0]);
    let hook = format!("{}/backup", annotation::PRE_DRAIN_HOOK_PREFIX);
    test.patch(&old, json!({"metadata": {"annotations": {&hook: ""}}}));
    edit_template(&test, json!({"version": "v1.34.4"}));
    test.wait_condition(CLUSTER, "Stalled", "RolloutStalled");
    test.provision_until(CLUSTER, |cluster| condition(cluster, "Stalled")["reason"] == "DeletionStalled");

    let row = json_of(&test, &["status"])["clusters"][0].take();
    assert_eq!([&row["severity"], &row["state"]], ["Problem", "Stalled"]);
    assert!(row["blocker"]["message"].as_str().unwrap().contains(&hook), "{row:#}");
    let series = format!(
        r#"capstan_cluster_stalled{{cluster_namespace="{}",cluster_name="demo",reason="DeletionStalled"}} 1"#,
        test.namespace
    );
    assert!(test.manager.get("/metrics").unwrap().contains(&series));
    for reason in ["RolloutStalled", "DeletionStalled"] {
        let is_it = |it: &Value| {
            it["reason"] == reason && it["type"] == "Warning" && it["involvedObject"]["name"] == "demo"
        };
        eventually(|| test.list("Event").into_iter().find(is_it).ok_or(reason.to_owned()));
    }

    test.patch(&old, json!({"metadata": {"annotations": {&hook: null}}}));
    converge(&test);
    assert_eq!(
        kubectl(&test, &["wait", "cluster/demo", "--for=condition=Converged", "--timeout=0"], "").0,
        0
    );
    assert_eq!(condition(&test.get(CLUSTER), "Stalled"), &Value::Null);
    test.finish();
}

#[test]
fn status_puts_problems_first_selects_by_label_and_follows_changes() {
    let mut test = Test::start(CONTROLLERS);
    hosted_cluster(&test);
    for name in ["new", "unreadable"] {
        apply_cluster(&test, name, json!({}));
    }
    test.patch(CLUSTER, json!({"metadata": {"labels": {"suite": test.namespace}}}));
    test.wait_condition(CLUSTER, "Converged", "True");
    test.settle();
    test.manager.kill();
    // The API server accepts this time, but it is past the end of ours.
    let mut odd = condition(&test.get(CLUSTER), "Converged").clone();
    odd["lastTransitionTime"] = "9999-12-31T23:59:59Z".into();
    test.patch_status("Cluster/unreadable", json!({"conditions": [odd]}));
    let states = |report: &Value| {
        let rows = report["clusters"].as_array().unwrap().iter();
        Vec::from_iter(
            rows.map(|row| format!("{} {} {}", row["name"], row["state"], row["stale"]).replace('"', "")),
        )
    };
    assert_eq!(
        states(&json_of(&test, &["status"])),
        ["unreadable Unreadable false", "new Provisioning false", "demo Converged false"]
    );
    test.patch_status("Cluster/unreadable", json!({"conditions": null}));
    test.manager.start();

    let kubeconfig = management().scratch.join(format!("{}-watcher", test.namespace));
    std::fs::write(&kubeconfig, test.kubeconfig("watcher")).unwrap();
    let mut watch = Command::new(CAPSTAN);
    watch.args(["status", "-A", "-l", &format!("suite={}", test.namespace), "--watch", "-o", "json"]);
    let (reader, writer) = std::io::pipe().unwrap();
    let _watch = Process::spawn(watch.env("KUBECONFIG", kubeconfig).stdout(Stdio::from(writer)));
    drop(watch);
    let mut reports =
        BufReader::new(reader).lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    assert_eq!(states(&reports.next().unwrap()), ["demo Converged false"]);
    test.patch(CLUSTER, json!({"metadata": {"annotations": {annotation::PAUSED: ""}}}));
    assert!(reports.any(|report| states(&report) == ["demo Paused true"]));
    test.wait_condition(CLUSTER, "Converged", "Unknown");

    let (code, said) = capstan(&test, &["status", "-l", "a b c"]);
    assert!(code == 1 && said.contains("unable to parse requirement"), "{said}");
    test.finish();
}

#[test]
fn a_short_lived_kubeconfig_signs_in_as_its_user_with_all_of_its_groups() {
    let test = Test::prepare("cluster", &[]);
    apply_cluster(&test, "demo", json!({}));
    let file = |name| std::fs::read(management().scratch.join("sandbox/management/pki").join(name)).unwrap();
    let ca = KeyPair::from_pem(&file("ca.crt"), &file("ca.key"));
    let server = pki::kubeconfig_server(test.kubeconfig("user").as_bytes()).unwrap();
    let signer = Authority::load(&ca).unwrap();
    let admin = pki::admin_kubeconfig("demo", &server, &signer, Algorithm::EcdsaP256, Timestamp::now());
    test.write_kubeconfig("demo", &admin.unwrap());
    let store = |name: &str, pair: &KeyPair| {
        let data = json!({"tls.crt": pair.certificate, "tls.key": pair.key});
        test.apply(
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}),
        );
    };
    let issue = [
        "kubeconfig",
        "cluster",
        "demo",
        "--user",
        "Zoë: x",
        "--group=a",
        "--group=b",
        "--group=c",
        "--ttl=1h",
    ];

    // As with RKE2, this CA is only for servers.
    let day = SignedDuration::from_hours(24);
    store("demo-ca", &Authority::generate("servers", Algorithm::EcdsaP256, day, Timestamp::now()).unwrap());
    let (code, said) = capstan(&test, &issue);
    assert!(code == 1 && said.contains("neither Secret demo-ca nor demo-cca"), "{said}");

    store("demo-cca", &ca);
    let (code, said) = capstan(&test, &issue);
    let (kubeconfig, _) = said.split_once("Issued a kubeconfig").filter(|_| code == 0).expect(&said);
    let left =
        Timestamp::now().duration_until(pki::kubeconfig_validity(kubeconfig.as_bytes()).unwrap().not_after);
    assert!((50..=60).contains(&left.as_mins()), "{left}");
    let path = management().scratch.join(format!("{}-issued", test.namespace));
    std::fs::write(&path, kubeconfig).unwrap();
    let (_, said) =
        kubectl(&test, &["auth", "whoami", "-o=json", "--kubeconfig", path.to_str().unwrap()], "");
    let user = serde_json::from_str::<Value>(&said).expect(&said)["status"]["userInfo"].take();
    assert_eq!(
        json!([user["username"], user["groups"]]),
        json!(["Zoë: x", ["a", "b", "c", "system:authenticated"]])
    );

    for (arguments, says) in [
        (&["kubeconfig", "demo", "--user=a", "--ttl=721h"][..], "at most 720h"),
        (&["kubeconfig", "demo", "--ttl=1h"], "--user"),
        (&["history", "dmeo"], "Did you mean demo"),
        (&["describe", "machine/demo"], "\"machine\" is not the resource type cluster"),
    ] {
        let (code, said) = capstan(&test, arguments);
        assert!(code != 0 && said.contains(says), "{said}");
    }
    test.finish();
}

#[test]
fn the_binary_works_as_a_kubectl_plugin_and_completes_in_bash() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(CAPSTAN, folder.path().join("kubectl-capstan")).unwrap();
    let plugin = |arguments: &[&str]| {
        let mut kubectl = Command::new(management().bin_dir.join("kubectl"));
        output(kubectl.arg("capstan").args(arguments).env("PATH", folder.path()))
    };
    assert!(plugin(&["status", "--help"]).contains("Usage: kubectl capstan status"));
    assert!(plugin(&["--version"]).contains(&format!("(commit {})", env!("CAPSTAN_COMMIT"))));
    let complete =
        r#"eval "$1"; COMP_WORDS=(capstan hi) COMP_CWORD=1; _capstan capstan hi capstan; echo $COMPREPLY"#;
    let script = plugin(&["completion", "bash"]);
    assert_eq!(output(Command::new("bash").args(["-c", complete, "bash", &script])), "history\n");
}
