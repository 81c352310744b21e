//! What follows when a running cluster's certificate Secrets are lost or changed.

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::SignedDuration;
use capstan_api::conditions::ConditionStatus;
use serde_json::json;

use super::world::{CONTROL_PLANE, World};
use super::{CA, assert_says};

const KUBECONFIG: &str = "Secret/demo-kubeconfig";
const PAST_HALF_LIFE: SignedDuration = SignedDuration::from_hours(24 * 200);

fn pem(world: &World, id: &str, key: &str) -> String {
    String::from_utf8(BASE64_STANDARD.decode(world.objects[id]["data"][key].as_str().unwrap()).unwrap())
        .unwrap()
}

fn store(world: &mut World, certificates: &str, key: &str) {
    let data =
        json!({"tls.crt": BASE64_STANDARD.encode(certificates), "tls.key": BASE64_STANDARD.encode(key)});
    world.patch(CA, json!({"data": data}));
}

#[test]
fn the_kubeconfig_needs_only_the_clusters_ca() {
    let mut world = World::running(1);
    world.remove("Secret/demo-proxy");
    world.now += PAST_HALF_LIFE;
    assert_eq!(world.settle(), ["patch Secret demo-kubeconfig"]);
    world.remove(KUBECONFIG);
    assert_eq!(world.settle(), ["create Secret demo-kubeconfig"]);
}

#[test]
fn a_key_that_the_cluster_does_not_trust_is_named_and_signs_nothing() {
    let (running, other) = (World::running(1), World::running(1));
    for id in [CA, "Secret/demo-etcd", "Secret/demo-proxy", "Secret/demo-sa"] {
        let mut world = running.clone();
        world.patch(id, json!({"data": other.objects[id]["data"]}));
        world.edit_spec(json!({"replicas": 3}));
        assert_eq!(world.converge(), [""; 0], "{id}");
        let cause = format!("{} holds a key that the cluster does not trust", id.replace('/', " "));
        assert_says(&world, "CertificatesAvailable", ConditionStatus::False, &cause);
        world.now += PAST_HALF_LIFE;
        assert_eq!(world.settle().is_empty(), id == CA, "only the cluster's CA signs the kubeconfig");

        world.patch(id, json!({"data": running.objects[id]["data"]}));
        world.converge();
        world.assert_finished(3);
    }
}

#[test]
fn a_new_ca_is_accepted_once_it_has_been_in_the_bundle_or_when_the_user_says_so() {
    let (mut world, other) = (World::running(1), World::running(1));
    let [old, old_key, new, new_key] =
        [(&world, "tls.crt"), (&world, "tls.key"), (&other, "tls.crt"), (&other, "tls.key")]
            .map(|(world, key)| pem(world, CA, key));
    let both = format!("{old}{new}");
    for (certificates, key, status) in [
        (&both, &new_key, ConditionStatus::False),
        (&both, &old_key, ConditionStatus::True),
        (&both, &new_key, ConditionStatus::True),
        (&new, &new_key, ConditionStatus::True),
        (&old, &old_key, ConditionStatus::False),
    ] {
        store(&mut world, certificates, key);
        world.settle();
        assert_says(&world, "CertificatesAvailable", status, "");
    }
    world.patch(
        CONTROL_PLANE,
        json!({"metadata": {"annotations": {"capstan.cluster.x-k8s.io/trusted-keys": null}}}),
    );
    world.settle();
    assert_says(&world, "CertificatesAvailable", ConditionStatus::True, "");
}

#[test]
fn joining_hosts_are_told_of_the_signers_own_file_while_the_ca_is_a_bundle() {
    let mut world = World::running(1);
    let (own, key) = (pem(&world, CA, "tls.crt"), pem(&world, CA, "tls.key"));
    store(&mut world, &(pem(&World::running(1), CA, "tls.crt") + &own), &key);
    world.converge();
    let flag =
        json!({"name": "cluster-signing-cert-file", "value": "/etc/kubernetes/pki/capstan-ca-signer.crt"});
    assert_eq!(world.workload.configuration()["controllerManager"]["extraArgs"], json!([flag]));
    store(&mut world, &own, &key);
    world.converge();
    assert!(world.workload.configuration()["controllerManager"].is_null());
}
