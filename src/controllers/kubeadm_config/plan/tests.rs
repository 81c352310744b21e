//! Tests of the KubeadmConfig planner.

use std::sync::Arc;

use capstan_api::bootstrap::{Format, Sensitive};
use capstan_api::conditions::ConditionStatus;
use capstan_api::names::{condition, label};
use capstan_api::{Cluster, Machine, SignedDuration, Timestamp};
use capstan_runtime::{Outcome, Verb, Wait, Write};
use k8s_openapi::api::core::v1::Secret;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::fixtures::{PlanStep, steps};
use crate::kubeadm_config::config_owner::ConfigOwner;
use crate::kubeadm_config::observed::Sources;
use crate::kubeadm_config::token::{Lifetime, Token};

const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn minutes(count: i64) -> Timestamp {
    START + SignedDuration::from_mins(count)
}

fn typed<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// The first control-plane Machine of a cluster with no control-plane provider and no certificates.
fn first() -> Observed {
    let metadata = |name: &str| json!({"namespace": "n", "name": name, "uid": name, "generation": 1});
    Observed {
        config: typed(json!({
            "metadata": metadata("k"),
            "spec": {"clusterConfiguration": {"encryptionAlgorithm": "ECDSA-P256"}},
        })),
        config_owner: ConfigOwner {
            name: "m".into(),
            version: Some("v1.34.3".into()),
            is_control_plane: true,
            awaits_nodes: true,
            ..Default::default()
        },
        cluster: typed(json!({
            "metadata": metadata("c"),
            "spec": {"controlPlaneEndpoint": {"host": "api.example", "port": 6443}},
            "status": {"initialization": {"infrastructureProvisioned": true}},
        })),
        data_metadata: None,
        lock_metadata: None,
        sources: Sources::default(),
        token_secret: Ok(None),
        new_token: Token::random(),
        lifetime: Lifetime(SignedDuration::from_mins(15)),
        now: START,
    }
}

impl Observed {
    fn config(&mut self) -> &mut KubeadmConfig {
        Arc::make_mut(&mut self.config)
    }

    fn cluster(&mut self) -> &mut Cluster {
        Arc::make_mut(&mut self.cluster)
    }

    /// Carries out a write of a Secret or the lock.
    fn apply(&mut self, write: &Write) {
        fn merge(target: &mut Value, patch: &Value) {
            match patch.as_object() {
                Some(fields) => fields.iter().for_each(|(key, value)| merge(&mut target[key], value)),
                None => *target = patch.clone(),
            }
        }
        let mut object = match (&write.verb, write.is_for_workload) {
            (Verb::Patch { .. }, true) => json!(self.token_secret.as_ref().unwrap()),
            (Verb::Patch { .. }, false) => json!(self.sources.secrets[&write.key.name]),
            _ => Value::Null,
        };
        write.body().into_iter().for_each(|body| merge(&mut object, body));
        if write.kind.name == "ConfigMap" {
            self.sources.lock = typed(object);
        } else if write.is_for_workload {
            self.token_secret = Ok(typed(object));
        } else if write.kind.name == "Secret" {
            self.sources.secrets.insert(write.key.name.clone(), typed(object));
            self.data_metadata = self.sources.secrets.get("k").map(|secret| secret.metadata.clone());
        }
    }

    /// Plans and carries out one reconcile, as the runtime would. Returns its writes, without the token's random ID.
    fn step(&mut self) -> Vec<String> {
        let plan = plan(self);
        let steps = steps(&plan);
        plan.writes().for_each(|write| self.apply(write));
        if plan.object.spec == self.config.spec {
            self.config().status = plan.object.status.clone();
        }
        self.config().spec = plan.object.spec.clone();
        self.new_token = Token::random();
        let describe = |step: PlanStep| match step {
            PlanStep::Write(write) if write.is_for_workload => format!("{} token", write.verb_name()),
            _ => step.to_string(),
        };
        steps.into_iter().map(describe).collect()
    }

    fn settled(mut self) -> Self {
        (0..3).for_each(|_| drop(self.step()));
        let plan = plan(&self);
        assert_eq!((plan.chains, plan.outcome, &plan.object), (vec![], Outcome::Done, &*self.config));
        assert!(self.config.status.conditions.is_true("Ready"));
        self
    }

    fn data(&self) -> String {
        String::from_utf8(self.sources.secrets["k"].data.as_ref().unwrap()["value"].0.clone()).unwrap()
    }

    fn expiry(&self) -> Option<Timestamp> {
        token::expiry(self.token_secret.as_ref().unwrap().as_ref().unwrap())
    }
}

fn with_certificates() -> Observed {
    let mut observed = first();
    observed.step();
    observed
}

fn second() -> Observed {
    let mut observed = with_certificates();
    let observed_at = ObservedAt { generation: None, now: START };
    let initialized = capstan_api::conditions::ConditionState::yes("Initialized");
    observed.cluster().status.conditions.set(condition::CONTROL_PLANE_INITIALIZED, initialized, observed_at);
    observed
}

fn worker() -> Observed {
    let mut observed = second();
    observed.config_owner.is_control_plane = false;
    observed
}

fn full_pool() -> Observed {
    let mut observed = worker();
    observed.config_owner.is_pool = true;
    observed.config_owner.awaits_nodes = false;
    observed.settled()
}

fn peer(data_secret_name: Option<&str>) -> Arc<Machine> {
    let metadata = json!({"name": "peer", "labels": {label::CONTROL_PLANE: ""}});
    typed(json!({"metadata": metadata, "spec": {"bootstrap": {"dataSecretName": data_secret_name}}}))
}

fn lock_for_peer(observed: &mut Observed) {
    observed.sources.lock = Some(lock::config_map_for(&observed.cluster, "peer").into());
}

fn outage() -> Result<Option<Secret>, Wait> {
    Err(Wait::new(WaitingFor::WorkloadCluster, "The cluster is down"))
}

fn ask_too_much_of_ignition(observed: &mut Observed) {
    observed.config().spec.format = Some(Format::Ignition);
    observed.config().spec.boot_commands = vec!["true".into()];
}

#[test]
fn every_wait_has_a_reason_and_a_message_and_writes_nothing() {
    use WaitingFor as For;
    type Case = (fn() -> Observed, fn(&mut Observed), WaitingFor, &'static str);
    let missing_file = |s: &mut Observed| {
        s.config().spec.files = typed(json!([{"path": "/f", "contentFrom": {"secret": {"name": "x"}}}]));
    };
    let cases: [Case; 16] = [
        (first, |s| s.cluster().status = Default::default(), For::Infrastructure, "infrastructure"),
        (first, ask_too_much_of_ignition, For::ValidSpec, "spec.bootCommands"),
        (first, |s| s.config_owner.is_control_plane = false, For::ControlPlane, "to be initialized"),
        (
            first,
            |s| s.cluster().spec.control_plane_ref = Some(Default::default()),
            For::Secret,
            "c-ca does not",
        ),
        (first, |s| s.sources.machines = vec![peer(Some("data"))], For::ControlPlane, "Machine peer"),
        (first, |s| s.sources.lock = Some(Default::default()), For::ControlPlane, "not an init lock"),
        (with_certificates, missing_file, For::Secret, "Secret x does not exist"),
        (with_certificates, |s| s.config_owner.version = None, For::ValidSpec, "no version"),
        (second, |s| drop(s.sources.secrets.remove("c-sa")), For::Secret, "c-sa does not exist"),
        (worker, |s| s.sources.secrets.clear(), For::Secret, "c-ca does not exist"),
        (
            worker,
            |s| drop(s.sources.secrets.insert("c-ca".into(), Default::default())),
            For::Secret,
            "no certificate",
        ),
        (worker, missing_file, For::Secret, "Secret x does not exist"),
        (worker, |s| s.cluster().spec = Default::default(), For::Cluster, "controlPlaneEndpoint"),
        (worker, |s| s.token_secret = outage(), For::WorkloadCluster, "is down"),
        (
            worker,
            |s| s.sources.control_plane_version = Some(Err(Wait::new(For::ControlPlane, "gone"))),
            For::ControlPlane,
            "gone",
        ),
        (
            worker,
            |s| drop(s.sources.secrets.insert("k".into(), s.sources.secrets["c-sa"].clone())),
            For::Secret,
            "rename",
        ),
    ];
    for (start, change, reason, message) in cases {
        let mut observed = start();
        change(&mut observed);
        let plan = plan(&observed);
        assert_eq!(
            (plan.waiting_for(), &plan.chains.concat()[..], plan.requeue_at),
            (Some(reason), &[][..], None),
            "{message}"
        );
        assert_eq!(plan.object.spec, observed.config.spec);
        let status = plan.object.status;
        let ready = status.conditions.state("Ready");
        assert!(
            ready.status == ConditionStatus::False && ready.message.contains(message),
            "{message}: {ready:?}"
        );
        assert_eq!(status.deprecated.v1beta1.conditions.get("Ready").unwrap().status, ConditionStatus::False);
        assert_eq!((status.data_secret_name, status.observed_generation), (None, Some(1)));
    }
}

#[test]
fn the_first_machine_gets_certificates_then_the_lock_then_init_data() {
    let mut observed = first();
    assert_eq!(
        observed.step(),
        ["c-ca", "c-etcd", "c-proxy", "c-sa"].map(|name| format!("create Secret {name}"))
    );
    assert_eq!(observed.sources.secrets["c-ca"].metadata.owners()[0].kind, "Cluster");
    assert!(plan(&observed).status_depends_on_writes);
    assert_eq!(observed.step(), ["create ConfigMap c-lock", "create Secret k"]);
    assert_eq!(json!(observed.sources.lock)["data"], json!({"lock-information": r#"{"machineName":"m"}"#}));
    assert!(observed.settled().data().contains("kubeadm init"));
}

#[test]
fn the_lock_is_taken_over_only_from_a_machine_that_is_gone() {
    let mut observed = with_certificates();
    lock_for_peer(&mut observed);
    observed.sources.machines = vec![peer(None)];
    assert_eq!(observed.step(), [""; 0]);
    observed.sources.machines.clear();
    assert_eq!(
        observed.step(),
        [
            "confirm-absent Machine peer",
            "delete ConfigMap c-lock",
            "create ConfigMap c-lock",
            "create Secret k"
        ]
    );
}

#[test]
fn a_join_releases_the_lock_and_writes_its_discovery_back() {
    let mut observed = second();
    lock_for_peer(&mut observed);
    let token = observed.new_token.text().0;
    assert_eq!(observed.step(), ["create token", "create Secret k", "delete ConfigMap c-lock"]);
    let observed = observed.settled();
    let discovery = json!(observed.discovery().bootstrap_token);
    assert_eq!(
        (&discovery["token"], &discovery["apiServerEndpoint"]),
        (&json!(token), &json!("api.example:6443"))
    );
    assert!(discovery["caCertHashes"][0].as_str().unwrap().starts_with("sha256:"));
    assert!(observed.data().contains(&token) && observed.data().contains("PRIVATE KEY"));
    assert!(!format!("{:?}", plan(&observed)).contains(&token[7..]));
    assert!(!worker().settled().data().contains("PRIVATE KEY"));
}

#[test]
fn a_crash_after_any_write_ends_with_data_whose_token_exists() {
    let due_pool = || Observed { now: minutes(8), ..full_pool() };
    for start in [with_certificates, second, worker, due_pool] {
        for done in 0..=plan(&start()).writes().count() {
            let mut observed = start();
            let stored_token = observed.token_secret.clone();
            plan(&observed).chains.concat()[..done].iter().for_each(|write| observed.apply(write));
            // The spec was not written, so the next reconcile does not know of the new token.
            (observed.token_secret, observed.new_token) = (stored_token, Token::random());
            let observed = observed.settled();
            assert_eq!(observed.token().is_some(), observed.is_cluster_initialized());
            if let Some(token) = observed.token() {
                assert!(data::contains(&observed, &token.text().0));
                assert_eq!(
                    observed.token_secret,
                    Ok(Some(token.secret(observed.lifetime.expiry(observed.now))))
                );
            }
        }
    }
}

#[test]
fn the_users_own_discovery_is_kept_and_needs_no_connection() {
    let own = json!({"bootstrapToken": {"token": "t", "apiServerEndpoint": "e", "caCertHashes": ["h"]}});
    let file = |kubeconfig| json!({"file": {"kubeConfigPath": "/k", "kubeConfig": kubeconfig}});
    let complete = |discovery: Value| {
        let mut observed = Observed { token_secret: outage(), ..worker() };
        observed.config().spec.join_configuration.discovery = typed(discovery);
        assert_eq!(observed.step(), ["create Secret k"]);
        observed.discovery().clone()
    };
    for discovery in [own, file(Value::Null)] {
        assert_eq!(complete(discovery.clone()), typed(discovery));
    }
    let cluster = complete(file(json!({}))).file.unwrap().kube_config.unwrap().cluster;
    assert_eq!(cluster.server.unwrap(), "https://api.example:6443");
    assert!(cluster.certificate_authority_data.is_some());
}

#[test]
fn a_machines_token_is_extended_until_its_node_exists_and_never_revived() {
    let mut observed = worker().settled();
    assert_eq!(plan(&observed).requeue_at, Some(minutes(5)));
    observed.now = minutes(5);
    assert_eq!(observed.step(), ["patch token"]);
    assert_eq!((observed.expiry(), plan(&observed).requeue_at), (Some(minutes(20)), Some(minutes(10))));

    observed.token_secret = Ok(None);
    assert_eq!((plan(&observed).waiting_for(), observed.step()), (Some(WaitingFor::Node), vec![]));
    observed.config_owner.awaits_nodes = false;
    assert!(!observed.manages_token() && !observed.may_generate());
    assert_eq!(plan(&observed.settled()).requeue_at, None);
}

#[test]
fn a_token_that_never_expires_is_left_alone() {
    for mut observed in [worker().settled(), full_pool()] {
        let secret = observed.token_secret.as_mut().unwrap().as_mut().unwrap();
        secret.data.as_mut().unwrap().remove("expiration");
        observed.now = minutes(1000);
        assert_eq!((plan(&observed).requeue_at, observed.step()), (None, vec![]));
    }
}

#[test]
fn a_pool_always_has_data_with_a_valid_token() {
    const REPLACED: &[&str] = &["create token", "patch Secret k"];
    type Case = (i64, fn(&mut Observed), &'static [&'static str]);
    let cases: [Case; 11] = [
        (7, |_| {}, &[]),
        (8, |_| {}, REPLACED),
        (8, |s| s.config_owner.awaits_nodes = true, &["patch token"]),
        (8, ask_too_much_of_ignition, &["patch token"]),
        (8, |s| s.config_owner.is_deleting = true, &[]),
        (8, |s| s.token_secret = outage(), &[]),
        (8, |s| s.config().status.data_secret_name = Some("own".into()), &[]),
        (1, |s| s.token_secret = Ok(None), REPLACED),
        (
            1,
            |s| {
                s.config_owner.awaits_nodes = true;
                s.config().spec.verbosity = Some(5);
                s.config().metadata.generation = Some(2);
            },
            &["patch Secret k"],
        ),
        (1, |s| drop(s.sources.secrets.remove("k")), &["create Secret k"]),
        (
            1,
            |s| {
                let own = Sensitive("abcdef.0123456789abcdef".into());
                s.config().spec.join_configuration.discovery.bootstrap_token.token = Some(own);
            },
            &["patch Secret k"],
        ),
    ];
    for (position, (minute, change, writes)) in cases.into_iter().enumerate() {
        let mut observed = Observed { now: minutes(minute), ..full_pool() };
        change(&mut observed);
        assert_eq!(observed.step(), writes, "case {position}");
        assert_eq!(observed.step(), [""; 0], "case {position}");
        assert!(data::contains(&observed, &observed.token().unwrap().text().0));
        assert!(observed.config.status.conditions.is_true("Ready"));
    }
    assert_eq!(plan(&full_pool()).requeue_at, Some(START + SignedDuration::from_secs(450)));
}

#[test]
fn after_a_restore_status_and_owner_come_back_and_the_data_stays() {
    let mut observed = with_certificates().settled();
    let data = observed.data();
    observed.config_owner.data_secret_name = Some("k".into());
    observed.config().status = Default::default();
    observed.config().metadata.uid = Some("restored".into());
    observed.cluster().status = Default::default();
    assert_eq!(observed.step(), ["patch Secret k"]);

    let observed = observed.settled();
    assert_eq!(observed.config.status.data_secret_name.as_deref(), Some("k"));
    assert_eq!(observed.data_metadata.as_ref().unwrap().controller().unwrap().uid, "restored");
    assert_eq!(observed.data(), data);
}

#[test]
fn a_ca_that_comes_with_other_certificates_gives_the_signer_a_file_of_its_own() {
    let mut observed = with_certificates();
    let [own, other] = ["c-ca", "c-proxy"]
        .map(|name| observed.sources.secrets[name].data.as_ref().unwrap()["tls.crt"].0.clone());
    let secret = Arc::make_mut(observed.sources.secrets.get_mut("c-ca").unwrap());
    secret.data.as_mut().unwrap().get_mut("tls.crt").unwrap().0 = [&other[..], &own].concat();
    let data: Value = serde_saphyr::from_str(&observed.settled().data()).unwrap();
    let file = |path: &str| {
        let mut files = data["write_files"].as_array().unwrap().iter();
        files.find(|file| file["path"] == path).unwrap()["content"].as_str().unwrap()
    };
    let signer = "/etc/kubernetes/pki/capstan-ca-signer.crt";
    assert_eq!(file("/etc/kubernetes/pki/ca.crt").as_bytes(), [&own[..], &other].concat());
    assert_eq!(file(signer).as_bytes(), own);
    let documents: Vec<Value> = serde_saphyr::from_multiple(file(capstan_bootstrap::INIT_PATH)).unwrap();
    assert_eq!(
        documents[0]["controllerManager"]["extraArgs"],
        json!([{"name": "cluster-signing-cert-file", "value": signer}])
    );
    assert!(!with_certificates().settled().data().contains("signer"));
}

#[test]
fn a_pools_data_follows_a_new_ca_at_once_in_both_formats_and_its_spec_stays() {
    for format in ["cloud-config", "ignition"] {
        let mut observed = full_pool();
        observed.config().spec.format = Some(crate::fixtures::decode(json!(format)));
        observed.config().metadata.generation = Some(2);
        let mut observed = observed.settled();
        let (spec, name) = (observed.config.spec.clone(), "c-ca".to_owned());
        let other = with_certificates().sources.secrets["c-etcd"].clone();
        observed.sources.secrets.insert(name, other);
        assert_eq!(
            (observed.step(), observed.step()),
            (vec!["patch Secret k".to_owned()], vec![]),
            "{format}"
        );
        assert_eq!(observed.config.spec, spec);
        observed.config_owner.awaits_nodes = true;
        observed.now = minutes(8);
        assert_eq!(observed.step(), ["patch token"], "{format}");
    }
}

#[test]
fn the_host_of_a_restore_gets_no_data_without_its_snapshot() {
    let mut observed = with_certificates();
    observed.config().metadata.set_annotation(capstan_api::names::annotation::ETCD_RESTORE, "r");
    assert_eq!(observed.step(), [""; 0]);
    assert!(
        observed.config.status.conditions.state("Ready").message.contains("EtcdRestore r has no snapshot")
    );
}
