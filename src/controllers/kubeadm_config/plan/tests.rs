use capstan_api::SignedDuration;
use capstan_api::bootstrap::{Format, Sensitive};
use capstan_api::conditions::ConditionStatus;
use capstan_api::names::label;
use capstan_runtime::{Outcome, Verb, Write};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::fixtures::{Step, steps};

const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn minutes(count: i64) -> Timestamp {
    START + SignedDuration::from_mins(count)
}

fn typed<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// The first control-plane Machine of a cluster with no control-plane provider and no certificates.
fn first() -> Snapshot {
    let metadata = |name: &str| json!({"namespace": "n", "name": name, "uid": name, "generation": 1});
    Snapshot {
        config: typed(json!({
            "metadata": metadata("k"),
            "spec": {"clusterConfiguration": {"encryptionAlgorithm": "ECDSA-P256"}},
        })),
        consumer: Consumer {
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
        spare_token: Token::random(),
        lifetime: Lifetime(SignedDuration::from_mins(15)),
        now: START,
    }
}

impl Snapshot {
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

    /// One pass, as the runtime makes it. Returns its writes, with the token's random ID left out.
    fn step(&mut self) -> Vec<String> {
        let plan = plan(self);
        let steps = steps(&plan);
        plan.writes().for_each(|write| self.apply(write));
        if plan.object.spec == self.config.spec {
            self.config().status = plan.object.status.clone();
        }
        self.config().spec = plan.object.spec.clone();
        self.spare_token = Token::random();
        let describe = |step: Step| match step {
            Step::Write(write) if write.is_for_workload => format!("{} token", write.verb_name()),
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

fn with_certificates() -> Snapshot {
    let mut snapshot = first();
    snapshot.step();
    snapshot
}

fn second() -> Snapshot {
    let mut snapshot = with_certificates();
    let observed_at = ObservedAt { generation: None, now: START };
    let initialized = capstan_api::conditions::ConditionState::yes("Initialized");
    snapshot.cluster().status.conditions.set(condition::CONTROL_PLANE_INITIALIZED, initialized, observed_at);
    snapshot
}

fn worker() -> Snapshot {
    let mut snapshot = second();
    snapshot.consumer.is_control_plane = false;
    snapshot
}

fn full_pool() -> Snapshot {
    let mut snapshot = worker();
    snapshot.consumer.is_pool = true;
    snapshot.consumer.awaits_nodes = false;
    snapshot.settled()
}

fn peer(data_secret_name: Option<&str>) -> Arc<Machine> {
    let metadata = json!({"name": "peer", "labels": {label::CONTROL_PLANE: ""}});
    typed(json!({"metadata": metadata, "spec": {"bootstrap": {"dataSecretName": data_secret_name}}}))
}

fn lock_for_peer(snapshot: &mut Snapshot) {
    snapshot.sources.lock = Some(lock::held_by(&snapshot.cluster, "peer").into());
}

fn outage() -> Result<Option<Secret>, Wait> {
    Err(Wait::new(WaitingFor::WorkloadCluster, "The cluster is down"))
}

fn ask_too_much_of_ignition(snapshot: &mut Snapshot) {
    snapshot.config().spec.format = Some(Format::Ignition);
    snapshot.config().spec.boot_commands = vec!["true".into()];
}

#[test]
fn every_wait_has_a_reason_and_a_message_and_writes_nothing() {
    use WaitingFor as For;
    type Case = (fn() -> Snapshot, fn(&mut Snapshot), WaitingFor, &'static str);
    let missing_file = |s: &mut Snapshot| {
        s.config().spec.files = typed(json!([{"path": "/f", "contentFrom": {"secret": {"name": "x"}}}]));
    };
    let cases: [Case; 16] = [
        (first, |s| s.cluster().status = Default::default(), For::Infrastructure, "infrastructure"),
        (first, ask_too_much_of_ignition, For::ValidSpec, "spec.bootCommands"),
        (first, |s| s.consumer.is_control_plane = false, For::ControlPlane, "to be initialized"),
        (
            first,
            |s| s.cluster().spec.control_plane_ref = Some(Default::default()),
            For::Secret,
            "c-ca does not",
        ),
        (first, |s| s.sources.machines = vec![peer(Some("data"))], For::ControlPlane, "Machine peer"),
        (first, |s| s.sources.lock = Some(Default::default()), For::ControlPlane, "not an init lock"),
        (with_certificates, missing_file, For::Secret, "Secret x does not exist"),
        (with_certificates, |s| s.consumer.version = None, For::ValidSpec, "no version"),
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
        let mut snapshot = start();
        change(&mut snapshot);
        let plan = plan(&snapshot);
        assert_eq!(
            (plan.waiting_for(), &plan.chains.concat()[..], plan.requeue_at),
            (Some(reason), &[][..], None),
            "{message}"
        );
        assert_eq!(plan.object.spec, snapshot.config.spec);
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
    let mut snapshot = first();
    assert_eq!(
        snapshot.step(),
        ["c-ca", "c-etcd", "c-proxy", "c-sa"].map(|name| format!("create Secret {name}"))
    );
    assert_eq!(snapshot.sources.secrets["c-ca"].metadata.owners()[0].kind, "Cluster");
    assert!(plan(&snapshot).status_depends_on_writes);
    assert_eq!(snapshot.step(), ["create ConfigMap c-lock", "create Secret k"]);
    assert_eq!(json!(snapshot.sources.lock)["data"], json!({"lock-information": r#"{"machineName":"m"}"#}));
    assert!(snapshot.settled().data().contains("kubeadm init"));
}

#[test]
fn the_lock_is_taken_over_only_from_a_machine_that_is_gone() {
    let mut snapshot = with_certificates();
    lock_for_peer(&mut snapshot);
    snapshot.sources.machines = vec![peer(None)];
    assert_eq!(snapshot.step(), [""; 0]);
    snapshot.sources.machines.clear();
    assert_eq!(
        snapshot.step(),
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
    let mut snapshot = second();
    lock_for_peer(&mut snapshot);
    let token = snapshot.spare_token.text().0;
    assert_eq!(snapshot.step(), ["create token", "create Secret k", "delete ConfigMap c-lock"]);
    let snapshot = snapshot.settled();
    let discovery = json!(snapshot.discovery().bootstrap_token);
    assert_eq!(
        (&discovery["token"], &discovery["apiServerEndpoint"]),
        (&json!(token), &json!("api.example:6443"))
    );
    assert!(discovery["caCertHashes"][0].as_str().unwrap().starts_with("sha256:"));
    assert!(snapshot.data().contains(&token) && snapshot.data().contains("PRIVATE KEY"));
    assert!(!format!("{:?}", plan(&snapshot)).contains(&token[7..]));
    assert!(!worker().settled().data().contains("PRIVATE KEY"));
}

#[test]
fn a_crash_after_any_write_ends_with_data_whose_token_exists() {
    let due_pool = || Snapshot { now: minutes(8), ..full_pool() };
    for start in [with_certificates, second, worker, due_pool] {
        for done in 0..=plan(&start()).writes().count() {
            let mut snapshot = start();
            let stored_token = snapshot.token_secret.clone();
            plan(&snapshot).chains.concat()[..done].iter().for_each(|write| snapshot.apply(write));
            // The spec was not written, so the next pass does not know of the new token.
            (snapshot.token_secret, snapshot.spare_token) = (stored_token, Token::random());
            let snapshot = snapshot.settled();
            assert_eq!(snapshot.token().is_some(), snapshot.is_cluster_initialized());
            if let Some(token) = snapshot.token() {
                assert!(data::holds(&snapshot, &token));
                assert_eq!(
                    snapshot.token_secret,
                    Ok(Some(token.secret(snapshot.lifetime.expiry(snapshot.now))))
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
        let mut snapshot = Snapshot { token_secret: outage(), ..worker() };
        snapshot.config().spec.join_configuration.discovery = typed(discovery);
        assert_eq!(snapshot.step(), ["create Secret k"]);
        snapshot.discovery().clone()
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
    let mut snapshot = worker().settled();
    assert_eq!(plan(&snapshot).requeue_at, Some(minutes(5)));
    snapshot.now = minutes(5);
    assert_eq!(snapshot.step(), ["patch token"]);
    assert_eq!((snapshot.expiry(), plan(&snapshot).requeue_at), (Some(minutes(20)), Some(minutes(10))));

    snapshot.token_secret = Ok(None);
    assert_eq!((plan(&snapshot).waiting_for(), snapshot.step()), (Some(WaitingFor::Node), vec![]));
    snapshot.consumer.awaits_nodes = false;
    assert!(!snapshot.manages_token() && !snapshot.may_generate());
    assert_eq!(plan(&snapshot.settled()).requeue_at, None);
}

#[test]
fn a_token_that_never_expires_is_left_alone() {
    for mut snapshot in [worker().settled(), full_pool()] {
        let secret = snapshot.token_secret.as_mut().unwrap().as_mut().unwrap();
        secret.data.as_mut().unwrap().remove("expiration");
        snapshot.now = minutes(1000);
        assert_eq!((plan(&snapshot).requeue_at, snapshot.step()), (None, vec![]));
    }
}

#[test]
fn a_pool_always_has_data_with_a_valid_token() {
    const REPLACED: &[&str] = &["create token", "patch Secret k"];
    type Case = (i64, fn(&mut Snapshot), &'static [&'static str]);
    let cases: [Case; 11] = [
        (7, |_| {}, &[]),
        (8, |_| {}, REPLACED),
        (8, |s| s.consumer.awaits_nodes = true, &["patch token"]),
        (8, ask_too_much_of_ignition, &["patch token"]),
        (8, |s| s.consumer.is_deleting = true, &[]),
        (8, |s| s.token_secret = outage(), &[]),
        (8, |s| s.config().status.data_secret_name = Some("own".into()), &[]),
        (1, |s| s.token_secret = Ok(None), REPLACED),
        (
            1,
            |s| {
                s.consumer.awaits_nodes = true;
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
        let mut snapshot = Snapshot { now: minutes(minute), ..full_pool() };
        change(&mut snapshot);
        assert_eq!(snapshot.step(), writes, "case {position}");
        assert_eq!(snapshot.step(), [""; 0], "case {position}");
        assert!(data::holds(&snapshot, &snapshot.token().unwrap()));
        assert!(snapshot.config.status.conditions.is_true("Ready"));
    }
    assert_eq!(plan(&full_pool()).requeue_at, Some(START + SignedDuration::from_secs(450)));
}

#[test]
fn after_a_restore_status_and_owner_come_back_and_the_data_stays() {
    let mut snapshot = with_certificates().settled();
    let data = snapshot.data();
    snapshot.consumer.data_secret_name = Some("k".into());
    snapshot.config().status = Default::default();
    snapshot.config().metadata.uid = Some("restored".into());
    snapshot.cluster().status = Default::default();
    assert_eq!(snapshot.step(), ["patch Secret k"]);

    let snapshot = snapshot.settled();
    assert_eq!(snapshot.config.status.data_secret_name.as_deref(), Some("k"));
    assert_eq!(snapshot.data_metadata.as_ref().unwrap().controller().unwrap().uid, "restored");
    assert_eq!(snapshot.data(), data);
}

#[test]
fn a_ca_that_comes_with_other_certificates_gives_the_signer_a_file_of_its_own() {
    let mut snapshot = with_certificates();
    let [own, other] = ["c-ca", "c-proxy"]
        .map(|name| snapshot.sources.secrets[name].data.as_ref().unwrap()["tls.crt"].0.clone());
    let secret = Arc::make_mut(snapshot.sources.secrets.get_mut("c-ca").unwrap());
    secret.data.as_mut().unwrap().get_mut("tls.crt").unwrap().0 = [&other[..], &own].concat();
    let data: Value = serde_saphyr::from_str(&snapshot.settled().data()).unwrap();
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
