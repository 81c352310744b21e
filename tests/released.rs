//! The last release makes a fleet in a sandbox, and this build takes its place.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use capstan_api::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::support::scratch::{Scratch, succeed};
use crate::support::{condition, eventually, management, signal};

/// Move it to each new release.
const RELEASED_COMMIT: &str = "a96cffb";

/// Unpacks the released commit, and builds it. Returns its folder.
fn build_release() -> PathBuf {
    let checkout = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("released-{RELEASED_COMMIT}"));
    let archive = checkout.with_extension("tar");
    fs::create_dir_all(&checkout).unwrap();
    let mut git = Command::new("git");
    succeed(
        git.args(["-C", env!("CARGO_MANIFEST_DIR"), "archive", RELEASED_COMMIT, "--output"]).arg(&archive),
    );
    succeed(Command::new("tar").arg("-xf").arg(&archive).current_dir(&checkout));
    let build = ["build", "--locked", "--target-dir=target"];
    succeed(Command::new(env!("CARGO")).args(build).current_dir(&checkout));
    checkout
}

/// The release's own samples, and from them a KubeadmControlPlane's cluster and a deployment whose hosts never boot.
fn fleet(checkout: &Path) -> Vec<Value> {
    let sample = |name: &str, edits: &[(&str, &str)]| -> Vec<Value> {
        let text = fs::read_to_string(checkout.join("config/samples").join(name)).unwrap();
        let edited = edits.iter().fold(text, |text, (old, new)| text.replace(old, new));
        serde_saphyr::from_multiple(&edited).unwrap()
    };
    let mut kubeadm = sample(
        "demo.yaml",
        &[
            ("demo", "kubeadm"),
            ("kind: ControlPlane", "kind: KubeadmControlPlane"),
            ("controlplane.cluster.x-k8s.io/v1alpha1", "controlplane.cluster.x-k8s.io/v1beta2"),
        ],
    );
    let control_plane = kubeadm.iter_mut().find(|object| object["kind"] == "KubeadmControlPlane").unwrap();
    let mut bootstrap = control_plane["spec"].as_object_mut().unwrap().remove("bootstrap").unwrap();
    control_plane["spec"]["kubeadmConfigSpec"] = bootstrap["spec"].take();

    // The sandbox has no programs of this version.
    let never_boots = [("web", "broken"), ("replicas: 5", "replicas: 1"), ("v1.34.3", "v1.34.0")];
    let mut check = sample("health-check.yaml", &[("Seconds: 60", "Seconds: 30")]);
    check[0]["spec"]["selector"] = json!({"matchLabels": {"tier": "broken"}});
    [
        kubeadm,
        sample("cluster-class.yaml", &[("version: v1.33.4", "version: v1.34.3")]),
        sample("machine-deployment.yaml", &[("replicas: 5", "replicas: 2")]),
        sample("machine-deployment.yaml", &never_boots),
        check,
    ]
    .concat()
}

fn get(scratch: &Scratch, what: &str) -> Value {
    serde_json::from_str(&scratch.manage(&format!("get {what} -o json"))).unwrap()
}

/// The message of the health check's back-off, once enough of it is left to outlast the upgrade.
fn wait_for_long_back_off(scratch: &Scratch) -> Value {
    let held = r#"{.status.conditions[?(@.type=="RemediationHeld")].reason}=BackingOff"#;
    for _ in 0..8 {
        scratch.manage(&format!("wait machinehealthcheck/demo-workers --timeout=4m --for=jsonpath={held}"));
        let message =
            condition(&get(scratch, "machinehealthcheck/demo-workers"), "RemediationHeld")["message"].clone();
        let until =
            message.as_str().unwrap().split_whitespace().find_map(|word| word.parse::<Timestamp>().ok());
        if until.is_some_and(|until| Timestamp::now() + SignedDuration::from_mins(3) < until) {
            return message;
        }
        scratch.manage(
            "wait machinehealthcheck/demo-workers --timeout=4m --for=condition=RemediationHeld=false",
        );
    }
    panic!("the back-off does not grow");
}

/// All that an upgrade must neither make, delete nor edit.
fn inventory(scratch: &Scratch) -> Vec<Value> {
    let kinds = "machines,machinesets,machinedeployments,machinepools,controlplanes,kubeadmcontrolplanes,\
                 kubeadmconfigs,kubeadmconfigtemplates,localmachines,localmachinetemplates";
    let entry = |object: &Value| {
        let metadata = &object["metadata"];
        // A pool's token is replaced every few minutes, under any build.
        let mut spec = object["spec"].clone();
        spec.pointer_mut("/joinConfiguration/discovery/bootstrapToken/token").map(Value::take);
        json!([object["kind"], metadata["name"], metadata["uid"], spec])
    };
    let mut entries = Vec::from_iter(get(scratch, kinds)["items"].as_array().unwrap().iter().map(entry));
    for cluster in ["demo", "classy", "kubeadm"] {
        let keys = ["ca", "etcd", "proxy", "sa"].map(|key| format!("secret/{cluster}-{key}"));
        entries.push(scratch.manage(&format!("get {} -o=jsonpath={{..uid}}", keys.join(" "))).into());
    }
    entries
}

mod long {
    use super::*;

    #[test]
    #[ignore = "slow"]
    fn an_upgrade_from_the_release_replaces_no_machine_and_holds_no_cluster() {
        let checkout = build_release();
        management();
        let scratch = Scratch::new();
        let mut released = Command::new(checkout.join("target/debug/capstan"));
        succeed(released.args(["sandbox", "up", "--dir"]).arg(&scratch.dir));
        let file = scratch.root.join("fleet.json");
        fs::write(&file, json!({"apiVersion": "v1", "kind": "List", "items": fleet(&checkout)}).to_string())
            .unwrap();
        succeed(scratch.kubectl_command(&scratch.dir.join("kubeconfig"), "apply -f").arg(file));
        for (cluster, workers) in [("demo", 4), ("classy", 3), ("kubeadm", 2)] {
            let available = format!("{{.status.workers.availableReplicas}}={workers}");
            scratch.manage(&format!("wait cluster/{cluster} --timeout=8m --for=jsonpath={available}"));
        }
        let back_off = wait_for_long_back_off(&scratch);
        let before = inventory(&scratch);

        for name in ["management/manager", "management/provider", "management/kube-controller-manager"] {
            signal("KILL", scratch.status()["processes"][name].as_u64().unwrap());
            eventually(|| scratch.status()["processes"][name].is_null().then_some(()).ok_or(name.to_owned()));
        }
        succeed(&mut scratch.sandbox("up --no-example"));
        // Nothing is remediated for the first minute after a start, so a lost back-off would show only after it.
        std::thread::sleep(std::time::Duration::from_secs(90));

        assert_eq!(inventory(&scratch), before);
        let check = get(&scratch, "machinehealthcheck/demo-workers");
        assert_eq!(condition(&check, "RemediationHeld")["message"], back_off);
        for cluster in get(&scratch, "clusters")["items"].as_array().unwrap() {
            assert_eq!(*condition(cluster, "TakeOverHeld"), Value::Null);
            assert_eq!(condition(cluster, "ControlPlaneAvailable")["status"], "True", "{cluster:#}");
        }
        scratch.manage("wait cluster/classy cluster/kubeadm --timeout=0s --for=condition=Available");

        scratch.manage("scale machinedeployment demo-web --replicas=1");
        scratch.manage("wait machinedeployment/demo-web --timeout=2m --for=jsonpath={.status.replicas}=1");
        scratch.manage("delete clusters --all --timeout=5m");
        assert_eq!(scratch.manager_errors(), [""; 0]);
    }
}
