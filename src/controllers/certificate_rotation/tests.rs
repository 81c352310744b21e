//! The planner, against a model in which each host keeps the keys that it was created with.

use std::collections::BTreeMap;
use std::sync::Arc;

use capstan_api::fleet::{CertificateRotation, RotationStage};
use capstan_api::names::{annotation, label, secret};
use capstan_api::pki::{self, Algorithm, CertificateSettings, Certificates, KeyPair, SecretPurpose};
use capstan_api::{ControlPlane, Key, MetaExt, ObjectMeta, Owner, Resource, SignedDuration, Time, Timestamp};
use capstan_runtime::Verb;
use k8s_openapi::api::core::v1::Secret;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::plan::plan;
use super::state::State;
use super::{Observed, Subject, Workload};
use crate::control_plane::KubeadmCluster;
use crate::fixtures::{decode, merge};
use crate::shared::kubeconfig;

const START: Timestamp = Timestamp::constant(1_800_000_000, 0);
const SETTINGS: CertificateSettings =
    CertificateSettings { algorithm: Algorithm::EcdsaP256, ca_validity_days: None, has_external_etcd: false };
const STATE: &str = "Secret/demo-certificate-rotation";
const ROTATION: &str = "CertificateRotation/demo";

/// A control-plane Machine, or a MachineSet with one Machine.
struct Host {
    is_control_plane: bool,
    mark: Option<String>,
    created: Timestamp,
    keys: Vec<KeyPair>,
}

struct World {
    /// By `Kind/name`.
    objects: BTreeMap<String, Value>,
    hosts: Vec<Host>,
    kubeadm: Value,
    workload: fn() -> Workload,
    replaced: usize,
    now: Timestamp,
}

fn metadata(name: &str) -> Value {
    json!({"name": name, "namespace": "ns", "uid": name, "resourceVersion": "1"})
}

fn owned_by(kind: &str, name: &str) -> Value {
    json!([{"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": kind, "name": name, "uid": name}])
}

impl World {
    fn new() -> Self {
        let mut objects = BTreeMap::from([
            (
                "Cluster/demo".to_owned(),
                json!({"metadata": metadata("demo"), "spec": {"controlPlaneEndpoint": {"host": "a", "port": 1}}}),
            ),
            ("MachineDeployment/md".to_owned(), json!({"metadata": metadata("md")})),
            ("ControlPlane/cp".to_owned(), json!({"metadata": metadata("cp")})),
            (ROTATION.to_owned(), json!({"metadata": metadata("demo")})),
        ]);
        let (cluster, mut secrets) = (decode(objects["Cluster/demo"].clone()), Self::generate_keys());
        secrets.extend(
            kubeconfig::secret(&cluster, &secrets[0], SETTINGS.algorithm, &Owner::of(&cluster), START)
                .unwrap(),
        );
        objects.extend(secrets.iter().map(|it| (format!("Secret/{}", it.metadata.name()), json!(it))));
        let kubeadm = json!({"clusterConfiguration": {"encryptionAlgorithm": "ECDSA-P256"}});
        let mut world = Self {
            objects,
            hosts: Vec::new(),
            kubeadm,
            workload: Workload::default,
            replaced: 0,
            now: START,
        };
        world.hosts = Vec::from([true, true, true, false, false].map(|role| world.new_host(role)));
        world
    }

    fn generate_keys() -> Vec<Secret> {
        Certificates::read(&Key::new("ns", "demo"), SETTINGS, []).unwrap().generate_missing(START).unwrap()
    }

    fn get<T: serde::de::DeserializeOwned>(&self, id: &str) -> T {
        decode(self.objects[id].clone())
    }

    fn patch(&mut self, id: &str, patch: &Value) {
        merge(self.objects.entry(id.to_owned()).or_default(), patch);
    }

    fn keys(&self) -> Vec<KeyPair> {
        SETTINGS
            .purposes()
            .map(|it| it.read(&self.get(&format!("Secret/{}", it.secret_name("demo")))).unwrap())
            .collect()
    }

    fn mark(&self, is_control_plane: bool) -> Option<String> {
        let owner = &self.objects[if is_control_plane { "ControlPlane/cp" } else { "MachineDeployment/md" }];
        owner["metadata"]["annotations"][annotation::CERTIFICATES].as_str().map(str::to_owned)
    }

    fn new_host(&self, is_control_plane: bool) -> Host {
        Host { is_control_plane, mark: self.mark(is_control_plane), created: self.now, keys: self.keys() }
    }

    fn part(host: &Host, name: &str) -> ObjectMeta {
        let mut part: ObjectMeta =
            decode(json!({"name": name, "ownerReferences": owned_by("MachineDeployment", "md")}));
        host.mark.iter().for_each(|mark| part.set_annotation(annotation::CERTIFICATES, mark));
        part
    }

    /// What the rollouts would do, if this host is outdated.
    fn replace(&mut self, index: usize) {
        let role = self.hosts[index].is_control_plane;
        if self
            .mark(role)
            .is_some_and(|mark| pki::lacks_certificates(&mark, &Self::part(&self.hosts[index], "")))
        {
            (self.hosts[index], self.replaced) = (self.new_host(role), self.replaced + 1);
        }
    }

    fn observe(&self) -> Observed {
        let named = || self.hosts.iter().zip(["a", "b", "c", "d", "e"]);
        let available = json!({"type": "Available", "status": "True", "reason": "A", "message": "", "lastTransitionTime": Time(START)});
        let machines = Vec::from_iter(named().map(|(host, name)| {
            let labels = if host.is_control_plane { json!({label::CONTROL_PLANE: ""}) } else { json!({}) };
            let metadata = json!({"name": name, "labels": labels, "ownerReferences": owned_by("MachineSet", name), "creationTimestamp": Time(host.created)});
            Arc::new(decode(json!({"metadata": metadata, "status": {"nodeRef": {"name": name}, "conditions": [available]}})))
        }));
        let mut control_plane = ControlPlane {
            metadata: decode(self.objects["ControlPlane/cp"]["metadata"].clone()),
            ..Default::default()
        };
        control_plane.spec.version = "v1.34.3".to_owned();
        let secrets = self
            .objects
            .keys()
            .filter_map(|id| Some((id.strip_prefix("Secret/")?.to_owned(), Arc::new(self.get(id)))));
        let subject = Subject {
            cluster: Arc::new(self.get("Cluster/demo")),
            control_plane: KubeadmCluster {
                control_plane: Arc::new(control_plane),
                kind: ControlPlane::KIND,
                spec: decode(self.kubeadm.clone()),
                machines: machines[..3].to_vec(),
            },
            secrets: secrets.collect(),
            configs: named().map(|(host, name)| (name.to_owned(), Self::part(host, name))).collect(),
            sets: named()
                .map(|(host, name)| Arc::new(decode(json!({"metadata": Self::part(host, name)}))))
                .collect(),
            deployments: vec![Arc::new(self.get("MachineDeployment/md"))],
            machines,
            workload: Ok((self.workload)()),
        };
        let stored = self.objects.contains_key(STATE).then(|| Arc::new(self.get(STATE)));
        Observed { request: Arc::new(self.get(ROTATION)), stored, subject: Ok(subject), now: self.now }
    }

    /// The manager is killed after `writes` writes, if it has more.
    fn reconcile(&mut self, writes: usize) {
        self.now += SignedDuration::from_secs(10);
        let plan = plan(&self.observe());
        for write in plan.writes().take(writes) {
            let id = format!("{}/{}", write.kind.name, write.key.name);
            match write.verb {
                Verb::Delete { .. } => drop(self.objects.remove(&id)),
                _ => self.patch(&id, write.body().unwrap()),
            }
            self.assert_everyone_is_trusted();
        }
        if plan.writes().count() <= writes {
            self.objects.insert(ROTATION.to_owned(), json!(plan.object));
        }
    }

    /// Every host, and one that would be created now, must accept what any control-plane host or the manager signs.
    fn assert_everyone_is_trusted(&self) {
        let next = self.new_host(true);
        for signer in self.hosts.iter().chain([&next]).filter(|host| host.is_control_plane) {
            for verifier in self.hosts.iter().chain([&next]) {
                for (signing, trusting) in signer.keys.iter().zip(&verifier.keys) {
                    assert!(trusting.public_fingerprints().contains(&signing.key_fingerprint().unwrap()));
                }
            }
        }
    }

    fn stage(&self) -> Option<RotationStage> {
        self.get::<CertificateRotation>(ROTATION).status.stage
    }

    /// Goes on until nothing more happens, and returns the condition Completed as text.
    fn settle(&mut self) -> String {
        for _ in 0..30 {
            self.reconcile(usize::MAX);
            (0..self.hosts.len()).for_each(|index| self.replace(index));
        }
        let state = self.get::<CertificateRotation>(ROTATION).status.conditions.state("Completed");
        format!("{:?} {}: {}", self.stage(), state.reason, state.message)
    }
}

#[test]
fn no_host_is_ever_locked_out_whatever_crashes_and_whenever_the_user_reverts() {
    for seed in 0..12 {
        let (mut world, mut random) = (World::new(), StdRng::seed_from_u64(seed));
        let (old, revert_at) = (world.keys(), random.random_range(0..150));
        for step in 0.. {
            assert!(step < 2000, "seed {seed} is stuck");
            if step == revert_at && seed % 4 != 0 {
                world.patch(ROTATION, &json!({"spec": {"revert": true}}));
            }
            world.reconcile(random.random_range(0..6));
            world.replace(random.random_range(0..5));
            if world.stage().is_some_and(RotationStage::is_final) {
                break;
            }
        }
        let keys = world.keys();
        assert_eq!(keys == old, world.stage() == Some(RotationStage::Reverted), "seed {seed}");
        assert!(
            keys.iter().all(|it| it.public_fingerprints().len() == 1)
                && world.hosts.iter().all(|it| it.keys == keys),
            "seed {seed}"
        );
        assert_eq!(
            kubeconfig::authorities(&world.get("Secret/demo-kubeconfig")).unwrap(),
            keys[0].certificate
        );
        assert!(
            State::of(&world.get(STATE)).unwrap().keys.is_empty()
                && [true, false].map(|it| world.mark(it)) == [None, None]
        );
    }
}

#[test]
fn a_rotation_whose_state_is_lost_starts_again_from_the_first_stage() {
    let mut world = World::new();
    world.patch(ROTATION, &json!({"spec": {"until": "Trust"}}));
    assert!(world.settle().starts_with("Some(Trust) Stopped"));
    world.objects.remove(STATE);
    world.patch(ROTATION, &json!({"spec": {"until": "Drop"}}));
    assert!(world.settle().starts_with("Some(Completed)"));
    assert_eq!(world.replaced, 4 * 5);
}

#[test]
fn the_control_plane_is_replaced_once_more_if_its_kubelets_certificates_are_verified() {
    let mut world = World::new();
    let flag = json!({"name": "kubelet-certificate-authority", "value": "/etc/kubernetes/pki/ca.crt"});
    merge(&mut world.kubeadm, &json!({"clusterConfiguration": {"apiServer": {"extraArgs": [flag]}}}));
    assert!(world.settle().starts_with("Some(Completed)"));
    assert_eq!(world.replaced, 3 * 5 + 3);
}

#[test]
fn what_blocks_a_rotation_is_named() {
    fn old(name: &str) -> ObjectMeta {
        decode(json!({"name": name, "namespace": "ci", "creationTimestamp": Time(START)}))
    }
    fn supply_ca(world: &mut World, data: Value) {
        world.patch("Secret/ours", &json!({"metadata": metadata("ours"), "data": data}));
        world.patch(ROTATION, &json!({"spec": {"newSecretNames": {"ca": "ours"}}}));
    }
    type Edit = fn(&mut World);
    let cases: [(Edit, &str); 7] = [
        (
            |it| it.patch("Secret/demo-sa", &json!({"immutable": true})),
            "None Blocked: Secret demo-sa is immutable",
        ),
        (
            |it| it.patch("Secret/demo-kubeconfig", &json!({"type": "Opaque"})),
            "None Blocked: You supplied Secret demo-kubeconfig",
        ),
        (
            |it| {
                it.patch("Secret/demo-ca", &json!({"metadata": {"ownerReferences": [{"apiVersion": "a/v1", "kind": "ExternalSecret", "name": "e", "uid": "e", "controller": true}]}}))
            },
            "None Blocked: Secret demo-ca is controlled by ExternalSecret e",
        ),
        (
            |it| supply_ca(it, it.objects["Secret/demo-ca"]["data"].clone()),
            "None Blocked: Secret ours has the key that is in use",
        ),
        (|it| supply_ca(it, json!({secret::VALUE: ""})), "None Blocked: Secret ours cannot be used"),
        (
            |it| {
                it.workload = || Workload {
                    nodes: vec![Arc::new(decode(json!({"metadata": old("outside")})))],
                    ..Workload::default()
                }
            },
            "Some(Trust) WaitingForWorkers: Only you can replace Node outside",
        ),
        (
            |it| it.workload = || Workload { token_secrets: vec![old("token")], ..Workload::default() },
            "WaitingForWorkers: The next stage would refuse the ServiceAccount token in Secret ci/token",
        ),
    ];
    for (change, expected) in cases {
        let mut world = World::new();
        change(&mut world);
        let found = world.settle();
        assert!(found.contains(expected), "{found}");
    }
}

#[test]
fn only_the_signing_certificate_of_a_users_bundle_is_trusted() {
    let (mut world, mut secrets) = (World::new(), World::generate_keys());
    let [own, root] = [0, 1].map(|index| SecretPurpose::ClusterCa.read(&secrets[index]).unwrap());
    let windows = format!("\u{feff}{}{}{}", root.certificate, own.certificate, own.key).replace('\n', "\r\n");
    KeyPair { certificate: windows, key: own.key.clone() }.store_in(&mut secrets[0]);
    world.patch("Secret/ours", &json!(secrets[0]));
    world.patch(ROTATION, &json!({"spec": {"newSecretNames": {"ca": "ours"}}}));
    world.settle();
    assert_eq!(world.keys()[0], own);
}
