//! Snapshots of a real etcd, into a file and into a real S3 server.

use std::fs;
use std::net::SocketAddrV4;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::upgrade::{NEW, control_plane, edit, found, machines};
use crate::support::s3::{KEY, PASSWORD, S3, USER};
use crate::support::scratch::{Scratch, fail, sample, succeed};
use crate::support::{condition, eventually, http_get, kibibytes, management, signal};

const MARKER: &str = "written-before-the-snapshot";

fn set_entry(scratch: &Scratch, secret: &str, name: &str, value: &str) {
    scratch.manage(&format!("patch secret {secret} --patch={}", json!({"stringData": {name: value}})));
}

fn apply_policy(scratch: &Scratch, store: &S3, password: &str) {
    scratch.manage(&format!("create secret generic snapshot-key --from-literal=key={KEY}"));
    scratch.manage(&format!(
        "create secret generic snapshot-store --from-literal=accessKeyID={USER} --from-literal=secretAccessKey={password}"
    ));
    let (text, file) =
        (fs::read_to_string(sample("etcd-snapshots.yaml")).unwrap(), scratch.root.join("policy.yaml"));
    fs::write(&file, text.replace("http://127.0.0.1:9000", &store.endpoint())).unwrap();
    scratch.manage(&format!("apply -f {}", file.display()));
}

/// Returns the condition's message.
#[track_caller]
fn wait_for(scratch: &Scratch, reason: &str) -> String {
    eventually(|| {
        let state = condition(&scratch.get("cluster/demo"), "EtcdSnapshotReady").clone();
        if state["reason"] == reason {
            Ok(state["message"].to_string())
        } else {
            Err(format!("{reason}, not {state}"))
        }
    })
}

/// etcd's own tool checks the file's hash as it restores it.
fn assert_private_and_restorable(file: &Path) {
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let (mut restore, data) =
        (Command::new(management().bin_dir.join("etcdctl")), file.with_extension("restored"));
    succeed(restore.args(["snapshot", "restore"]).arg(file).arg("--data-dir").arg(&data));
    succeed(Command::new("grep").args(["-q", MARKER]).arg(data.join("member/snap/db")));
}

#[test]
fn an_upgrade_waits_for_its_snapshot_and_the_bucket_and_the_key_give_it_back() {
    let ((scratch, workload), mut store) = (found(1), S3::new());
    scratch.kubectl(&workload, &format!("create configmap marker --from-literal=text={MARKER}"));
    succeed(&mut scratch.capstan("etcd snapshot demo --file now.db"));
    assert_private_and_restorable(&scratch.root.join("now.db"));
    assert!(fail(&mut scratch.capstan("etcd snapshot demo --file now.db")).contains("exists already"));

    apply_policy(&scratch, &store, "a-wrong-password");
    wait_for(&scratch, "StoreUnreachable");
    let hand_back =
        String::from_utf8(scratch.capstan("preflight --hand-back").output().unwrap().stdout).unwrap();
    assert!(hand_back.contains("would take no snapshots under EtcdSnapshotPolicy"), "{hand_back}");
    edit(&scratch, json!({"version": NEW}));
    eventually(|| {
        let waiting = condition(&control_plane(&scratch), "RolloutWaiting").clone();
        (waiting["reason"] == "WaitingForSnapshot").then_some(()).ok_or(waiting.to_string())
    });
    store.start();
    // An edit also ends the back-off.
    set_entry(&scratch, "snapshot-store", "secretAccessKey", "another-wrong-password");
    eventually(|| {
        let message = wait_for(&scratch, "StoreRefused");
        message.contains("403 SignatureDoesNotMatch").then_some(()).ok_or(message)
    });
    assert!(succeed(&mut scratch.capstan("status")).contains("The store answers 403"));
    assert_eq!(machines(&scratch).len(), 1);

    set_entry(&scratch, "snapshot-store", "secretAccessKey", PASSWORD);
    let upgraded = eventually(|| {
        machines(&scratch)
            .into_values()
            .find(|it| it["spec"]["version"] == NEW)
            .ok_or("the upgrade".to_owned())
    });
    let newest = scratch.get("clusterrecord/demo")["spec"]["etcdSnapshots"]["newest"].take();
    assert_eq!(newest["beforeUpgradeTo"], NEW);
    assert!(newest["storedAt"].as_str() <= upgraded["metadata"]["creationTimestamp"].as_str());
    let name = newest["name"].as_str().unwrap();
    assert!(wait_for(&scratch, "Stored").contains(name));
    let status: Value = serde_json::from_str(&succeed(&mut scratch.capstan("status -o json"))).unwrap();
    assert_eq!(status["clusters"][0]["newestSnapshot"], newest["takenAt"]);
    let address: SocketAddrV4 =
        scratch.status()["metricsUrl"].as_str().unwrap().split('/').nth(2).unwrap().parse().unwrap();
    let metrics = http_get((*address.ip(), address.port()), "/metrics").unwrap();
    let taken_at: capstan_api::Timestamp = newest["takenAt"].as_str().unwrap().parse().unwrap();
    for (metric, value) in [("timestamp", taken_at.as_second()), ("interval", 21_600)] {
        let line = format!(
            r#"capstan_cluster_etcd_snapshot_{metric}_seconds{{cluster_namespace="default",cluster_name="demo"}} {value}"#
        );
        assert!(metrics.contains(&line), "{line}");
    }
    assert_eq!(scratch.manager_errors(), [""; 0]);
    let log = fs::read_to_string(scratch.dir.join("management/manager.log")).unwrap();
    assert!(!log.contains(KEY) && !log.contains(PASSWORD));

    // Reading needs no manager.
    signal("KILL", scratch.status()["managerPid"].as_u64().unwrap());
    let listed: Value =
        serde_json::from_str(&succeed(&mut scratch.capstan("etcd snapshots demo -o json"))).unwrap();
    assert_eq!(
        [&listed["snapshots"][0]["name"], &listed["snapshots"][0]["kubernetesVersion"]],
        [name, "v1.33.4"]
    );
    let download = |files: &str| scratch.capstan(&format!("etcd download demo --snapshot {name} {files}"));
    succeed(&mut download("--file stored.db --keys-file keys.json"));
    assert_private_and_restorable(&scratch.root.join("stored.db"));
    scratch.manage(&format!("create --dry-run=client -f {}", scratch.root.join("keys.json").display()));
    let keys: Value = serde_json::from_slice(&fs::read(scratch.root.join("keys.json")).unwrap()).unwrap();
    let names = ["demo-ca", "demo-etcd", "demo-proxy", "demo-sa"];
    for name in names {
        let saved =
            keys["items"].as_array().unwrap().iter().find(|it| it["metadata"]["name"] == name).unwrap();
        assert_eq!(saved["data"], scratch.get(&format!("secret/{name}"))["data"]);
    }

    set_entry(&scratch, "snapshot-key", "key", &KEY.replace('0', "1"));
    assert!(fail(&mut download("--file wrong.db")).contains("was encrypted with another key"));
    assert!(succeed(&mut scratch.capstan("etcd snapshots demo")).contains("was encrypted with another key"));
    let files = Vec::from_iter(
        fs::read_dir(&scratch.root).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()),
    );
    assert!(files.iter().all(|it| it != "wrong.db" && !it.starts_with(".partial")), "{files:?}");
}

mod long {
    use std::io::Write;
    use std::process::Stdio;
    use std::time::{Duration, Instant};

    use capstan_api::fleet::EtcdSnapshotPolicy;
    use capstan_api::{Key, SignedDuration};
    use capstan_runtime::LeaseFence;
    use capstan_snapshots::{Bucket, SnapshotName};

    use super::*;

    /// Writes random values straight to etcd, so that they neither compress nor fill the API server's memory.
    fn fill(scratch: &Scratch, mebibytes: usize) {
        let machine = machines(scratch).into_keys().next().unwrap();
        let arguments =
            fs::read_to_string(format!("/proc/{}/cmdline", scratch.host_processes(&machine)["etcd"]))
                .unwrap();
        let flag = |name: &str| {
            arguments.split('\0').find_map(|it| it.strip_prefix(name)?.strip_prefix('=')).unwrap()
        };
        let flags = [
            ("--endpoints", "--advertise-client-urls"),
            ("--cacert", "--trusted-ca-file"),
            ("--cert", "--cert-file"),
            ("--key", "--key-file"),
        ];
        let mut value = vec![0_u8; 1 << 20];
        for index in 0..mebibytes {
            let mut put = Command::new(management().bin_dir.join("etcdctl"));
            put.args(flags.iter().flat_map(|(own, of_etcd)| [own, flag(of_etcd)])).args([
                "--command-timeout=60s",
                "put",
                &format!("/filler/{index}"),
            ]);
            let mut put = put.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
            rand::fill(&mut value[..]);
            put.stdin.take().unwrap().write_all(&value).unwrap();
            assert!(put.wait().unwrap().success());
        }
    }

    fn names(scratch: &Scratch) -> Vec<String> {
        let listed: Value =
            serde_json::from_str(&succeed(&mut scratch.capstan("etcd snapshots demo -o json"))).unwrap();
        listed["snapshots"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["name"].as_str().unwrap().to_owned())
            .collect()
    }

    /// Stores what an earlier snapshot of this cluster would have left.
    fn store_old_snapshot(scratch: &Scratch, newest: &str, days_ago: i64) {
        let policy: EtcdSnapshotPolicy =
            serde_json::from_value(scratch.get("etcdsnapshotpolicy/all")).unwrap();
        let [credentials, key] = ["secret/snapshot-store", "secret/snapshot-key"]
            .map(|name| serde_json::from_value(scratch.get(name)).unwrap());
        let mut name: SnapshotName = newest.parse().unwrap();
        name.taken_at -= SignedDuration::from_hours(24 * days_ago);
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let bucket =
                Bucket::open(&policy.spec.store, &Key::new("default", "demo"), &credentials, &key).unwrap();
            let chunks = futures::stream::iter([Ok(MARKER.into())]);
            bucket
                .upload(name, Default::default(), chunks, Vec::new(), &LeaseFence::always_open())
                .await
                .unwrap();
        });
    }

    #[test]
    #[ignore = "slow: part of make test-long"]
    fn a_store_that_is_full_or_does_not_answer_delays_an_upgrade_and_harms_no_snapshot() {
        let ((scratch, workload), mut store) = (found(1), S3::new());
        scratch.kubectl(&workload, &format!("create configmap marker --from-literal=text={MARKER}"));
        store.start();
        apply_policy(&scratch, &store, PASSWORD);
        wait_for(&scratch, "Stored");
        let good = names(&scratch).remove(0);
        (20..24).for_each(|days_ago| store_old_snapshot(&scratch, &good, days_ago));
        let before = names(&scratch);

        store.set_quota(1024);
        edit(&scratch, json!({"version": NEW}));
        let message = wait_for(&scratch, "StoreFull");
        assert!(message.contains("QuotaExceeded") && message.contains(&good), "{message}");
        assert_eq!(names(&scratch), before[2..], "what is past its retention makes room");

        store.frozen(|| {
            let start = Instant::now();
            while condition(&scratch.get("cluster/demo"), "EtcdSnapshotReady")["reason"] == "StoreFull" {
                assert!(start.elapsed() < Duration::from_mins(15), "the silence is not reported");
                std::thread::sleep(Duration::from_secs(1));
            }
            println!("The silence was reported after {:.0?}.", start.elapsed());
            let message = wait_for(&scratch, "StoreUnreachable");
            assert!(message.contains("no reply in time") && message.contains(&good), "{message}");
            assert_eq!(machines(&scratch).len(), 1);
        });

        store.set_quota(0);
        set_entry(&scratch, "snapshot-store", "edit", "ends-the-back-off");
        wait_for(&scratch, "Stored");
        eventually(|| (machines(&scratch).len() == 2).then_some(()).ok_or("the upgrade".to_owned()));
        succeed(&mut scratch.capstan(&format!("etcd download demo --snapshot {good} --file good.db")));
        assert_private_and_restorable(&scratch.root.join("good.db"));
        assert_eq!(scratch.manager_errors(), [""; 0]);
    }

    #[test]
    #[ignore = "slow: part of make test-long"]
    fn a_database_of_a_gibibyte_costs_the_manager_under_32_mebibytes() {
        let ((scratch, workload), mut store) = (found(1), S3::new());
        scratch.kubectl(&workload, &format!("create configmap marker --from-literal=text={MARKER}"));
        fill(&scratch, 1024);
        store.start();
        let manager = scratch.status()["managerPid"].as_u64().unwrap();
        let heap = || kibibytes(manager, "RssAnon");
        let (before, mut peak, start) = (heap(), 0, Instant::now());
        apply_policy(&scratch, &store, PASSWORD);
        while condition(&scratch.get("cluster/demo"), "EtcdSnapshotReady")["reason"] != "Stored" {
            for _ in 0..100 {
                peak = peak.max(heap());
                std::thread::sleep(Duration::from_millis(20));
            }
            assert!(start.elapsed() < Duration::from_mins(20), "{:#}", scratch.get("cluster/demo")["status"]);
        }
        println!(
            "It took {:?}. The manager's heap went from {before} KiB to {peak} KiB at most.",
            start.elapsed()
        );
        assert!(peak - before < 32 << 10);

        let name = scratch.get("clusterrecord/demo")["spec"]["etcdSnapshots"]["newest"]["name"].take();
        succeed(
            &mut scratch.capstan(&format!(
                "etcd download demo --snapshot {} --file large.db",
                name.as_str().unwrap()
            )),
        );
        assert!(scratch.root.join("large.db").metadata().unwrap().len() > 1 << 30);
        assert_private_and_restorable(&scratch.root.join("large.db"));
    }
}
