//! `capstan etcd restore`, with a real S3 server and scripted hosts. A restore deletes Nodes, so this has a management cluster of
//! its own, which also stands in for the workload cluster. `make test-nodes` restores a real etcd.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::fleet::EtcdSnapshotPolicy;
use capstan_api::{Key, SignedDuration, Timestamp};
use capstan_runtime::LeaseFence;
use capstan_snapshots::{Bucket, SnapshotName};
use capstan_workload::etcd::SnapshotSource;
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use crate::control_plane::next_machine;
use crate::kubeadm_control_plane::{boot, bring_up};
use crate::plan::capstan;
use crate::support::s3::{KEY, S3};
use crate::support::scratch::Scratch;
use crate::support::{Management, Test, eventually};

const DATA: &str = "the bytes of etcd's database";
const KEYS: [&str; 4] = ["demo-ca", "demo-etcd", "demo-proxy", "demo-sa"];

fn typed<T: serde::de::DeserializeOwned>(test: &Test, object: &str) -> T {
    serde_json::from_value(test.get(object)).unwrap()
}

/// Stores a snapshot as the manager would. The scripted etcd has none to give.
fn store_snapshot(
    test: &Test,
    minutes_ago: i64,
    edit: impl FnOnce(&mut SnapshotSource, &mut Vec<Secret>),
) -> String {
    let policy: EtcdSnapshotPolicy = typed(test, "EtcdSnapshotPolicy/all");
    let mut source = SnapshotSource {
        cluster_id: test.get("Namespace/kube-system")["metadata"]["uid"].as_str().unwrap().to_owned(),
        kubernetes_version: "v1.34.3".to_owned(),
        etcd_version: "3.6.5".to_owned(),
        endpoint: Some("127.0.0.1:1".to_owned()),
        ..SnapshotSource::default()
    };
    let mut keys = Vec::from(KEYS.map(|name| typed(test, &format!("Secret/{name}"))));
    edit(&mut source, &mut keys);
    let name =
        SnapshotName::new(&source.cluster_id, Timestamp::now() - SignedDuration::from_mins(minutes_ago));
    let [credentials, key] =
        ["snapshot-store", "snapshot-key"].map(|name| typed(test, &format!("Secret/{name}")));
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let bucket =
            Bucket::open(&policy.spec.store, &Key::new(&test.namespace, "demo"), &credentials, &key).unwrap();
        let chunks = futures::stream::iter([Ok(DATA.into())]);
        bucket.upload(name, source, chunks, keys, &LeaseFence::always_open()).await.unwrap();
    });
    name.to_string()
}

/// A request as Git would apply it, which the command's own checks have not seen.
fn request(test: &Test, name: &str, snapshot: &str, machines: &[String]) -> String {
    let start_before = capstan_api::Time(Timestamp::now() + SignedDuration::from_hours(1));
    test.apply(json!({
        "apiVersion": "capstan.cluster.x-k8s.io/v1alpha1", "kind": "EtcdRestore", "metadata": {"name": name},
        "spec": {"clusterName": "demo", "policyName": "all", "snapshot": snapshot, "machines": machines, "startBefore": start_before},
    }));
    format!("EtcdRestore/{name}")
}

fn assert_refusals(test: &Test, store: &mut S3, good: &str) {
    let machines = test.names("Machine");
    let assert_fails = |name: &str, snapshot: &str, reason: &str, words: &str| {
        let failure = test.wait_condition(&request(test, name, snapshot, &machines), "Completed", reason);
        assert!(failure["message"].as_str().unwrap().contains(words), "{name}: {failure}");
    };
    let old_etcd = store_snapshot(test, 10, |source, _| source.etcd_version = "3.4.16".to_owned());
    let (code, said) = capstan(test, &["etcd", "restore", "demo", "--snapshot", &old_etcd, "--yes"]);
    assert!(code == 1 && said.contains("etcd 3.4.16, and a restore needs 3.5.10"), "{said}");
    let foreign = store_snapshot(test, 11, |_, keys| keys[0].data = keys[1].data.clone());
    assert_fails("foreign", &foreign, "ForeignSnapshot", "other keys than Secret demo-ca");
    for (name, minutes, words) in
        [("truncated", 12, "bytes of"), ("corrupted", 13, "does not match its hash")]
    {
        let snapshot = store_snapshot(test, minutes, |_, _| ());
        store.edit_object(&format!("{}/demo/{snapshot}.db.gz.enc", test.namespace), |bytes| match name {
            "truncated" => bytes.truncate(9),
            _ => bytes[9] ^= 1,
        });
        assert_fails(name, &snapshot, "Unreadable", words);
    }
    test.patch("Secret/snapshot-key", json!({"stringData": {"key": KEY.replace('0', "1")}}));
    assert_fails("wrong-key", good, "Unreadable", "encrypted with another key");
    test.patch("Secret/snapshot-key", json!({"stringData": {"key": KEY}}));
    store.stop();
    assert_fails("down", good, "StoreUnreachable", "");
    store.start();
    test.settle();
    assert!(test.list("Machine").iter().all(|it| it["metadata"]["deletionTimestamp"].is_null()));
    assert_eq!(test.names("Machine"), machines);
}

/// Runs the host's commands with the real curl, openssl and gzip. Returns the folder of the stand-ins for kubeadm and etcdutl.
fn run_commands(scratch: &Scratch, cloud_config: &Value, edit: impl Fn(&str) -> String) -> PathBuf {
    let root = tempfile::tempdir_in(&scratch.root).unwrap().keep();
    let file = cloud_config["write_files"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["path"].as_str().unwrap().ends_with(".sh"))
        .unwrap();
    fs::write(root.join("script"), edit(file["content"].as_str().unwrap())).unwrap();
    let manifest = r"    - --name=n\n    - --initial-advertise-peer-urls=https://p:2380\n    - --data-dir=data\n    image: etcd\n";
    let kubeadm = format!(
        r#"if [ "$2" = phase ]; then printf '{manifest}' >"$KUBEADM_INIT_DRYRUN_DIR/etcd.yaml"; else touch initialized; fi"#
    );
    scratch.script("bin/kubeadm", &kubeadm);
    scratch.script("bin/etcdutl", r#"echo "$@" >arguments; mkdir -p "$5/member"; cp "$3" "$5/member/db""#);
    let command = cloud_config["runcmd"][0]
        .as_str()
        .unwrap()
        .replace(file["path"].as_str().unwrap(), "script")
        .replace("/run/cluster-api/", "");
    let path = format!("{}:{}", scratch.root.join("bin").display(), std::env::var("PATH").unwrap());
    Command::new("sh")
        .args(["-c", &command])
        .env_clear()
        .env("PATH", path)
        .current_dir(&root)
        .output()
        .unwrap();
    root
}

fn assert_boots_from_snapshot(test: &Test, machine: &str) {
    test.wait(&format!("Machine/{machine}"), |it| it["spec"]["bootstrap"]["dataSecretName"].is_string());
    let data = BASE64_STANDARD
        .decode(test.get(&format!("Secret/{machine}"))["data"]["value"].as_str().unwrap())
        .unwrap();
    let (scratch, config) = (Scratch::new(), serde_saphyr::from_slice::<Value>(&data).unwrap());
    let has = |root: &Path, file: &str| root.join(file).exists();

    let root = run_commands(&scratch, &config, str::to_owned);
    assert_eq!(fs::read_to_string(root.join("data/member/db")).unwrap(), DATA);
    let arguments = fs::read_to_string(root.join("arguments")).unwrap();
    assert!(
        arguments.contains("--initial-cluster n=https://p:2380") && arguments.contains("--mark-compacted"),
        "{arguments}"
    );
    assert!(has(&root, "initialized") && root.join("data").read_dir().unwrap().count() == 1);
    for (variable, wrong) in
        [("sha256='", "sha256='0"), ("Signature=", "Signature=0"), ("\nkey='", "\nkey='00")]
    {
        let root = run_commands(&scratch, &config, |script| script.replace(variable, wrong));
        assert!(
            !has(&root, "initialized") && !has(&root, "bootstrap-success.complete"),
            "it went on with a wrong {variable}"
        );
    }
}

#[test]
fn a_bad_request_harms_nothing_and_a_good_one_replaces_the_control_plane_through_crashes() {
    let (management, mut store) = (Arc::new(Management::start()), S3::new());
    let controllers = "cluster,machine,kubeadmconfig,kubeadmcontrolplane,etcdrestore";
    let mut test = Test::prepare_in(&management, "restores".to_owned(), controllers, &[]);
    test.manager.start();
    let kubelets = bring_up(&test, 3);
    store.start();
    store.apply_policy(&test);
    let (old, snapshot) = (test.names("Machine"), store_snapshot(&test, 1, |_, _| ()));
    test.manager.flags.push("--etcd-snapshot-timeout=1s".to_owned());
    test.manager.restart();
    store.frozen(|| {
        _ = test.wait_condition(&request(&test, "slow", &snapshot, &old), "Completed", "TimedOut")
    });
    test.manager.flags.pop();
    test.manager.restart();
    assert_refusals(&test, &mut store, &snapshot);

    let (code, said) = capstan(&test, &["etcd", "restore", "demo", "--snapshot", &snapshot]);
    assert!(
        code == 1 && said.contains("is lost") && said.contains(&old[0]) && said.contains("not confirmed"),
        "{said}"
    );
    // This key is lost too, and comes back from the bucket.
    let key = test.get("Secret/demo-sa")["data"].take();
    test.delete("Secret/demo-sa");
    test.patch(
        &format!("InfraMachine/{}", old[0]),
        json!({"metadata": {"finalizers": ["test.cluster.x-k8s.io/host"]}}),
    );
    let restore = request(&test, "good", &snapshot, &old);
    test.wait_count("Machine", 1);
    test.assert_quiet();
    test.wait_condition(&restore, "Completed", "Fencing");
    assert_eq!(test.names("Machine"), old[..1], "nothing may boot while an old host is left");
    test.wait_condition(&request(&test, "second", &snapshot, &old), "Completed", "AnotherRestore");
    assert_eq!(test.get("Secret/demo-sa")["data"], key);

    test.patch(&format!("InfraMachine/{}", old[0]), json!({"metadata": {"finalizers": null}}));
    kubelets.lose_members();
    // A host that fails to boot is deleted, to try again.
    let failed = next_machine(&test);
    test.manager.restart();
    test.delete(&format!("Machine/{failed}"));
    test.wait_gone(&format!("Machine/{failed}"));
    let first = next_machine(&test);
    assert_boots_from_snapshot(&test, &first);
    boot(&test, &kubelets, &first);
    old.iter().for_each(|name| test.wait_gone(&format!("Node/{}", test.node_name(name))));
    test.assert_quiet();
    test.wait_condition(&restore, "Completed", "CleaningUp");
    assert_eq!(test.names("Machine"), [first], "a new member would look for etcd at the old Pods' addresses");

    // The snapshot has the settings of an earlier version.
    let (maps, settings) = (
        "/api/v1/namespaces/kube-system/configmaps",
        json!({"ClusterConfiguration": "kubernetesVersion: v1.33.4"}),
    );
    management
        .request(
            "POST",
            maps,
            "application/json",
            &json!({"metadata": {"name": "kubeadm-config"}, "data": settings}),
        )
        .unwrap();
    old.iter().for_each(|name| test.remove_pods(&test.node_name(name)));
    for _ in 0..2 {
        let name = next_machine(&test);
        let config = test.wait(&format!("KubeadmConfig/{name}"), |_| true);
        assert!(config["spec"]["joinConfiguration"]["controlPlane"].is_object());
        boot(&test, &kubelets, &name);
    }
    test.wait_condition(&restore, "Completed", "True");
    assert!(
        management.get(&format!("{maps}/kubeadm-config")).unwrap()["data"].to_string().contains("v1.34.3")
    );
    eventually(|| {
        test.names("Secret").into_iter().find(|it| it.starts_with("etcd-restore")).map_or(Ok(()), Err)
    });
    test.wait_condition(&request(&test, "again", &snapshot, &old), "Completed", "MachinesChanged");
    test.assert_quiet();
    assert_eq!(test.manager.errors(), [""; 0]);
    assert!(!json!([test.manager.log(), test.list("Event")]).to_string().contains("X-Amz"));
}
