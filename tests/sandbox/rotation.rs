//! `capstan certs`, on the example with a MachineDeployment beside its pool.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::rotation::OldCredentials;
use crate::support::scratch::{Scratch, fail, sample, succeed};
use crate::support::{Client, condition, management};

const ROTATION: &str = "certificaterotation/demo";

fn start() -> Scratch {
    management();
    let scratch = Scratch::new();
    succeed(&mut scratch.sandbox("up --no-example"));
    for name in ["demo.yaml", "machine-deployment.yaml"] {
        let (text, file) = (fs::read_to_string(sample(name)).unwrap(), scratch.root.join(name));
        fs::write(&file, text.replace("replicas: 2", "replicas: 1").replace("replicas: 5", "replicas: 1"))
            .unwrap();
        scratch.manage(&format!("apply -f {}", file.display()));
    }
    scratch.manage("wait cluster demo --for=condition=Converged --timeout=5m");
    scratch
}

/// Waits for the stage, and for these words in the reason or the message. Only its user can replace a pool's host, which this does
/// whenever the rotation asks for it.
#[track_caller]
fn wait_for(scratch: &Scratch, stage: &str, words: &str) {
    let deadline = Instant::now() + Duration::from_mins(10);
    loop {
        scratch.kubeconfig_of("demo");
        let rotation = scratch.get(ROTATION);
        let state = condition(&rotation, "Completed");
        if rotation["status"]["stage"] == stage && state.to_string().contains(words) {
            return;
        }
        if let Some((_, rest)) =
            state["message"].as_str().unwrap_or_default().split_once("Only you can replace Node ")
        {
            let node = rest.split(',').next().unwrap();
            for machine in scratch.get("machines")["items"].as_array().unwrap() {
                if machine["status"]["nodeRef"]["name"] == node {
                    scratch.manage(&format!(
                        "delete machine {} --wait=false --ignore-not-found",
                        machine["metadata"]["name"].as_str().unwrap()
                    ));
                }
            }
        }
        assert!(Instant::now() < deadline, "timed out at {:#}", rotation["status"]);
        std::thread::sleep(Duration::from_secs(1));
    }
}

/// The roles of the keys in the Secrets of the CAs and the ServiceAccount key, with their fingerprints.
fn keys(scratch: &Scratch) -> Vec<Value> {
    let report: Value =
        serde_json::from_str(&succeed(&mut scratch.capstan("certs status demo -o json"))).unwrap();
    let rows = report["certificates"].as_array().unwrap().iter().filter(|it| it["key"].is_string());
    rows.map(|it| json!([it["role"], it["key"]])).collect()
}

#[test]
fn a_cluster_takes_its_users_ca_with_no_write_lost_and_then_refuses_the_old_credentials() {
    let scratch = start();
    let workload = scratch.kubeconfig_of("demo");
    let token = json!({
        "apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/service-account-token",
        "metadata": {"name": "ci", "annotations": {"kubernetes.io/service-account.name": "default"}},
    });
    fs::write(scratch.root.join("token.json"), token.to_string()).unwrap();
    scratch.kubectl(&workload, &format!("create -f {}", scratch.root.join("token.json").display()));
    let (old, client, old_keys) = (OldCredentials::save(&workload), Client::start(&workload), keys(&scratch));

    assert!(fail(&mut scratch.capstan("certs rotate demo")).contains("not confirmed"));
    succeed(&mut scratch.capstan("certs rotate demo --ca-secret ours --until trust --yes"));
    scratch.manage(&format!("wait {ROTATION} --for=condition=Completed=False"));
    assert!(succeed(&mut scratch.capstan("certs status demo")).contains("Secret ours does not exist"));
    let new_ca = "req -x509 -newkey rsa:2048 -nodes -days 3650 -subj /CN=ours -keyout ca.key -out ca.crt";
    succeed(Command::new("openssl").args(new_ca.split(' ')).current_dir(&scratch.root));
    let mut create = scratch.kubectl_command(
        &scratch.dir.join("kubeconfig"),
        "create secret tls ours --cert=ca.crt --key=ca.key",
    );
    succeed(create.current_dir(&scratch.root));
    wait_for(&scratch, "Trust", "Stopped");
    assert_eq!(Vec::from_iter(keys(&scratch).into_iter().step_by(2)), old_keys);
    let hand_back =
        String::from_utf8(scratch.capstan("preflight --hand-back").output().unwrap().stdout).unwrap();
    assert!(hand_back.contains("Cluster API would not finish CertificateRotation demo"), "{hand_back}");

    succeed(&mut scratch.capstan("certs rotate demo --yes"));
    wait_for(&scratch, "Sign", "token in Secret default/ci");
    assert_eq!(old.are_accepted(), [true; 2]);
    scratch.kubectl(&workload, "delete secret ci");
    wait_for(&scratch, "Drop", "");
    assert!(fail(&mut scratch.capstan("certs rotate demo --revert")).contains("cannot be taken back"));
    wait_for(&scratch, "Completed", "True");

    let written = client.finish();
    println!("{written}");
    written.assert_all_among(
        &scratch.kubectl(&workload, "get configmaps -o=jsonpath={.items[*].metadata.name}"),
    );
    assert_eq!((old.are_accepted(), old.is_ca_published()), ([false; 2], [false; 3]));
    assert_eq!(scratch.get("secret/demo-ca")["data"], scratch.get("secret/ours")["data"]);
    assert!(
        keys(&scratch).len() == 4
            && keys(&scratch).iter().all(|it| it[0] == "Signing" && !old_keys.contains(it))
    );
    // The pool's spec still has the hash of the old CA.
    scratch.manage("wait cluster demo --for=condition=Converged --timeout=3m");
    assert_eq!(scratch.manager_errors(), [""; 0]);
}

mod long {
    use super::*;
    use crate::support::signal;

    #[test]
    #[ignore = "slow: part of make test-long"]
    fn a_rotation_that_is_taken_back_in_mid_signing_ends_with_the_old_keys_despite_a_crash() {
        let scratch = start();
        let workload = scratch.kubeconfig_of("demo");
        let (old, client, old_keys) =
            (OldCredentials::save(&workload), Client::start(&workload), keys(&scratch));
        succeed(&mut scratch.capstan("certs rotate demo --yes"));
        wait_for(&scratch, "Sign", "Machines of MachineDeployment");
        succeed(&mut scratch.capstan("certs rotate demo --revert"));
        wait_for(&scratch, "UndoSign", "");
        signal("KILL", scratch.status()["managerPid"].as_u64().unwrap());
        succeed(&mut scratch.sandbox("up --no-example"));
        wait_for(&scratch, "Reverted", "True");

        client.finish().assert_all_among(
            &scratch.kubectl(&workload, "get configmaps -o=jsonpath={.items[*].metadata.name}"),
        );
        assert_eq!((keys(&scratch), old.are_accepted()), (old_keys, [true; 2]));
        scratch.manage("wait cluster demo --for=condition=Converged --timeout=3m");
    }
}
