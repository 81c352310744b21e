//! The KubeadmConfig controller, and its output in the hands of the real kubeadm.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::bootstrap::{Format, KubeadmConfigSpec};
use capstan_api::pki::{Algorithm, Authority, KeyPair};
use capstan_api::{Timestamp, names};
use capstan_bootstrap::{self, BootstrapRole, INIT_PATH, JOIN_PATH};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use crate::support::provider::{reference, reported};
use crate::support::{Test, eventually, management};

const TOKEN: &str = "/spec/joinConfiguration/discovery/bootstrapToken/token";

fn entry(secret: &Value, key: &str) -> String {
    String::from_utf8(BASE64_STANDARD.decode(secret["data"][key].as_str().unwrap()).unwrap()).unwrap()
}

fn written_file(cloud_config: &str, path: &str) -> String {
    let config: Value = serde_saphyr::from_str(cloud_config).unwrap();
    let file = config["write_files"].as_array().unwrap().iter().find(|file| file["path"] == path);
    file.expect(path)["content"].as_str().unwrap().to_owned()
}

/// kubeadm's file.
fn ignition_file(data: &str) -> String {
    let config: Value = serde_json::from_str(data).unwrap();
    let mut files = config["storage"]["files"].as_array().unwrap().iter();
    let url = &files.find(|file| file["path"] == capstan_bootstrap::ignition::CONFIG_PATH).unwrap()["contents"]
        ["source"];
    let encoded = url.as_str().unwrap().strip_prefix("data:,").unwrap();
    form_urlencoded::parse(encoded.as_bytes()).map(|(text, _)| text).collect()
}

/// Fails on unknown fields too, which kubeadm itself would only warn about at boot.
fn kubeadm_validate(configuration: &str) -> Result<(), String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, configuration).unwrap();
    let mut command = Command::new(management().bin_dir.join("kubeadm"));
    let output = command.args(["config", "validate", "--config"]).arg(file.path()).output().unwrap();
    output.status.success().then_some(()).ok_or_else(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

/// kubeadm's file for a version, with what would be filled in by the controller and on the host.
fn kubeadm_file(spec: &Value, role: BootstrapRole, version: &str) -> String {
    let mut spec: KubeadmConfigSpec = serde_json::from_value(spec.clone()).unwrap();
    let discovery = &mut spec.join_configuration.discovery;
    if discovery.file.is_none() {
        let hashes = [format!("sha256:{:064}", 0)];
        let token = json!({"token": "abcdef.0123456789abcdef", "apiServerEndpoint": "127.0.0.1:6443", "caCertHashes": hashes});
        discovery.bootstrap_token = serde_json::from_value(token).unwrap();
    }
    let mut secrets: BTreeMap<String, Secret> = BTreeMap::new();
    let files = spec.files.iter().map(|file| &file.content_from);
    for source in files.chain(spec.users.iter().map(|user| &user.passwd_from)).flatten() {
        let entries = secrets.entry(source.secret.name.clone()).or_default().data.get_or_insert_default();
        entries.insert(source.secret.key.clone(), Default::default());
    }
    let network =
        json!({"pods": {"cidrBlocks": ["10.1.0.0/16"]}, "services": {"cidrBlocks": ["10.2.0.0/16"]}});
    let cluster =
        json!({"controlPlaneEndpoint": {"host": "127.0.0.1", "port": 6443}, "clusterNetwork": network});
    let data = capstan_bootstrap::data(&capstan_bootstrap::Input {
        is_rotating: false,
        restore: None,
        spec: &spec,
        role,
        cluster: &serde_json::from_value(json!({"metadata": {"name": "123"}, "spec": cluster})).unwrap(),
        version: Some(version),
        control_plane_version: Some(version),
        secrets: &secrets.into_iter().map(|(name, secret)| (name, Arc::new(secret))).collect(),
        certificates: &[],
    });
    let fill_in =
        |pattern, text: &str| regex::Regex::new(pattern).unwrap().replace_all(text, "0123").into_owned();
    let file = if spec.format == Some(Format::Ignition) {
        fill_in(r"\$\{.*?\}", &ignition_file(&data.unwrap()))
    } else {
        let path = if role == BootstrapRole::Init { INIT_PATH } else { JOIN_PATH };
        written_file(&fill_in(r"\{\{.*?\}\}", &data.unwrap()), path)
    };
    // Our kubeadm still reads v1beta3, but refuses the Kubernetes versions that need it.
    file.replace(version, "v1.34.3")
}

const VERSIONS: [(&str, &str); 2] = [("v1.30.9", "v1beta3"), ("v1.34.3", "v1beta4")];

const EVERY_KUBEADM_FIELD: &str = r#"
clusterConfiguration:
  apiServer:
    certSANs: [api.example]
    extraArgs: &flags [{name: a, value: "on"}, {name: b, value: "0644"}, {name: c, value: ""}, {name: d, value: "1:30"}]
    extraEnvs: &envs [{name: A, value: "~"}, {name: B, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}]
    extraVolumes: &volumes [{name: "y", hostPath: /a, mountPath: /a, readOnly: true, pathType: File}]
  controllerManager: &component {extraArgs: *flags, extraEnvs: *envs, extraVolumes: *volumes}
  scheduler: *component
  etcd:
    local: {dataDir: /d, imageRepository: r.example, imageTag: "3.6", extraArgs: *flags, extraEnvs: *envs,
            serverCertSANs: [a.example], peerCertSANs: [b.example]}
  dns: {imageRepository: r.example, imageTag: "1.10"}
  certificatesDir: /pki
  imageRepository: r.example
  featureGates: {RootlessControlPlane: false}
  certificateValidityPeriodDays: 30
  caCertificateValidityPeriodDays: 36500
  encryptionAlgorithm: RSA-3072
initConfiguration:
  bootstrapTokens:
  - {token: "012345.0123456789012345", ttlSeconds: 60, description: "no", usages: [authentication],
     groups: ["system:bootstrappers:a"]}
  localAPIEndpoint: &endpoint {advertiseAddress: 192.0.2.1, bindPort: 6444}
  nodeRegistration: &node
    name: '{{ ds.meta_data["local_hostname"] }}'
    criSocket: unix:///run/cri.sock
    taints: [{key: a, value: "true", effect: NoSchedule}]
    kubeletExtraArgs: *flags
    ignorePreflightErrors: [Swap]
    imagePullPolicy: Never
    imagePullSerial: false
  skipPhases: [addon/kube-proxy]
  patches: {directory: /patches}
  timeouts: &timeouts {controlPlaneComponentHealthCheckSeconds: 1, kubeletHealthCheckSeconds: 2, discoverySeconds: 3,
                       kubernetesAPICallSeconds: 4, etcdAPICallSeconds: 5, tlsBootstrapSeconds: 6}
joinConfiguration:
  caCertPath: /pki/ca.crt
  controlPlane: {localAPIEndpoint: *endpoint}
  nodeRegistration: *node
  skipPhases: [preflight]
  patches: {directory: /patches}
  timeouts: *timeouts
"#;

#[test]
fn kubeadm_accepts_every_role_in_both_of_its_api_versions() {
    let full: Value = serde_saphyr::from_str(EVERY_KUBEADM_FIELD).unwrap();
    let mut worker = full.clone();
    worker["joinConfiguration"].as_object_mut().unwrap().remove("controlPlane");
    let etcd =
        json!({"endpoints": ["https://127.0.0.1:2379"], "caFile": "/a", "certFile": "/c", "keyFile": "/k"});
    let external_etcd = json!({"clusterConfiguration": {"etcd": {"external": etcd}}});
    for (version, api) in VERSIONS {
        for (spec, role) in [
            (&full, BootstrapRole::Init),
            (&external_etcd, BootstrapRole::Init),
            (&full, BootstrapRole::JoinControlPlane),
            (&worker, BootstrapRole::JoinWorker),
        ] {
            let file = kubeadm_file(spec, role, version);
            assert!(file.contains(&format!("apiVersion: kubeadm.k8s.io/{api}\n")));
            assert_eq!(kubeadm_validate(&file), Ok(()), "{file}");
        }
        let misspelt = kubeadm_file(&full, BootstrapRole::Init, version).replace("dataDir", "dataDirectory");
        assert!(kubeadm_validate(&misspelt).unwrap_err().contains("dataDirectory"));
    }
}

fn add_cluster(test: &Test) {
    test.apply(
        "
        apiVersion: cluster.x-k8s.io/v1beta2
        kind: Cluster
        metadata: {name: demo}
        spec:
          infrastructureRef: {apiGroup: test.cluster.x-k8s.io, kind: InfraCluster, name: demo}
          controlPlaneEndpoint: {host: 127.0.0.1, port: 6443}
        ",
    );
}

/// A CA as a user would supply it: with no label and no type.
fn add_own_ca(test: &Test) -> KeyPair {
    let day = capstan_api::SignedDuration::from_hours(24);
    let ca = Authority::generate("own", Algorithm::EcdsaP256, day, Timestamp::now()).unwrap();
    let data = json!({"tls.crt": ca.certificate.replace('\n', "\r\n"), "tls.key": ca.key});
    test.apply(
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "demo-ca"}, "stringData": data}),
    );
    ca
}

/// A Machine or MachinePool, and a KubeadmConfig of the same name that it owns.
fn add_consumer(test: &Test, object: &str, labels: Value, config: Value) {
    let (kind, name) = object.split_once('/').unwrap();
    let machine = json!({
        "clusterName": "demo",
        "version": "v1.34.3",
        "bootstrap": {"configRef": {"apiGroup": names::group::BOOTSTRAP, "kind": "KubeadmConfig", "name": name}},
        "infrastructureRef": reference("InfraMachine/unused"),
    });
    let spec = match kind {
        "Machine" => machine,
        _ => json!({"clusterName": "demo", "replicas": 0, "template": {"spec": machine}}),
    };
    let api_version = "cluster.x-k8s.io/v1beta2";
    test.apply(
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "labels": labels}, "spec": spec}),
    );
    let uid = &test.get(object)["metadata"]["uid"];
    let owner =
        json!({"apiVersion": api_version, "kind": kind, "name": name, "uid": uid, "controller": true});
    test.apply(json!({
        "apiVersion": "bootstrap.cluster.x-k8s.io/v1beta2",
        "kind": "KubeadmConfig",
        "metadata": {"name": name, "ownerReferences": [owner]},
        "spec": config,
    }));
}

fn wait_message(test: &Test, name: &str, text: &str) {
    test.wait(&format!("KubeadmConfig/{name}"), |config| {
        crate::support::condition(config, "Ready")["message"].as_str().is_some_and(|said| said.contains(text))
    });
}

fn wait_data(test: &Test, name: &str) -> String {
    test.wait_field(&format!("KubeadmConfig/{name}"), "/status/dataSecretName", name);
    let secret = test.get(&format!("Secret/{name}"));
    assert_eq!(entry(&secret, "format"), "cloud-config");
    entry(&secret, "value")
}

fn token_of(test: &Test, name: &str) -> String {
    test.get(&format!("KubeadmConfig/{name}")).pointer(TOKEN).unwrap().as_str().unwrap().to_owned()
}

/// The management cluster stands in for the workload cluster.
fn token_secret(token: &str) -> Value {
    management()
        .get(&format!("/api/v1/namespaces/kube-system/secrets/bootstrap-token-{}", &token[..6]))
        .unwrap()
}

#[test]
fn one_machine_initializes_and_the_others_join() {
    let test = Test::start_without_webhooks("kubeadmconfig", &[]);
    add_cluster(&test);
    let ca = add_own_ca(&test);
    let own_ca = test.get("Secret/demo-ca");
    let candidates = ["a", "b", "c"];
    for name in candidates {
        let config = json!({"clusterConfiguration": {"encryptionAlgorithm": "ECDSA-P256"}});
        add_consumer(&test, &format!("Machine/{name}"), json!({names::label::CONTROL_PLANE: ""}), config);
    }
    let file = json!({"path": "/late", "contentFrom": {"secret": {"name": "late", "key": "text"}}});
    add_consumer(&test, "Machine/worker", json!({}), json!({"files": [file]}));
    add_consumer(
        &test,
        "Machine/flatcar",
        json!({}),
        json!({"format": "ignition", "bootCommands": ["true"]}),
    );
    wait_message(&test, "flatcar", "spec.bootCommands: cannot be used with format ignition");
    wait_message(&test, "worker", "infrastructure");

    test.patch_status("Cluster/demo", json!({"initialization": {"infrastructureProvisioned": true}}));
    let wait_for_init = |candidates: &[&'static str]| {
        let has_data = |name: &&str| test.try_get(&format!("Secret/{name}")).is_some();
        let first = eventually(|| candidates.iter().copied().find(has_data).ok_or("init data".to_owned()));
        let others: Vec<&str> = candidates.iter().copied().filter(|name| *name != first).collect();
        others.iter().for_each(|name| wait_message(&test, name, &format!("Machine {first} to initialize")));
        assert!(!others.iter().any(has_data));
        (first, others)
    };
    let (lost, others) = wait_for_init(&candidates);
    test.delete(&format!("Machine/{lost}"));
    let (first, others) = wait_for_init(&others);
    let data = wait_data(&test, first);
    assert_eq!(written_file(&data, "/etc/kubernetes/pki/ca.crt"), ca.certificate);
    assert_eq!(
        written_file(&data, "/etc/kubernetes/pki/sa.key"),
        entry(&test.get("Secret/demo-sa"), "tls.key")
    );
    assert_eq!(test.get("Secret/demo-ca"), own_ca);

    let initialized = reported("ControlPlaneInitialized", "True", "Initialized", "");
    test.patch_status("Cluster/demo", json!({"conditions": [initialized]}));
    wait_message(&test, others[0], "demo-kubeconfig");
    test.connect_workload("demo");
    let join = written_file(&wait_data(&test, others[0]), JOIN_PATH);
    assert!(join.contains("controlPlane: {}") && join.contains(&token_of(&test, others[0])));
    test.wait_gone("ConfigMap/demo-lock");

    wait_message(&test, "worker", "Secret late does not exist");
    test.apply("{apiVersion: v1, kind: Secret, metadata: {name: late}, stringData: {text: 'on'}}");
    let data = wait_data(&test, "worker");
    assert_eq!(written_file(&data, "/late"), "on\n");
    assert_eq!(kubeadm_validate(&written_file(&data, JOIN_PATH)), Ok(()));
    let token = token_of(&test, "worker");
    let stored = token_secret(&token);
    assert_eq!(stored["type"], "bootstrap.kubernetes.io/token");
    assert_eq!(format!("{}.{}", entry(&stored, "token-id"), entry(&stored, "token-secret")), token);

    test.patch("KubeadmConfig/flatcar", json!({"spec": {"bootCommands": null}}));
    test.wait_field("KubeadmConfig/flatcar", "/status/dataSecretName", "flatcar");
    let flatcar = test.get("Secret/flatcar");
    assert_eq!(entry(&flatcar, "format"), "ignition");
    let join = ignition_file(&entry(&flatcar, "value"));
    assert!(join.contains(&token_of(&test, "flatcar")));
    assert_eq!(kubeadm_validate(&join), Ok(()));

    // What a restore from a backup leaves.
    test.patch("Machine/worker", json!({"spec": {"bootstrap": {"dataSecretName": "worker"}}}));
    test.patch("Secret/late", json!({"stringData": {"text": "changed"}}));
    test.patch("Secret/worker", json!({"metadata": {"ownerReferences": null}}));
    test.settle();
    test.patch_status("KubeadmConfig/worker", Value::Null);
    assert_eq!(wait_data(&test, "worker"), data);
    test.wait_field("Secret/worker", "/metadata/ownerReferences/0/kind", "KubeadmConfig");
    test.finish();
}

#[test]
fn tokens_are_extended_for_machines_replaced_for_pools_and_never_shown() {
    let test = Test::start_with("kubeadmconfig", &["--bootstrap-token-ttl=6s"]);
    test.running_cluster("demo");
    add_own_ca(&test);
    add_consumer(&test, "Machine/worker", json!({}), json!({"verbosity": 1}));
    add_consumer(&test, "MachinePool/pool", json!({}), json!({"verbosity": 1}));
    let data = wait_data(&test, "worker");
    wait_data(&test, "pool");
    let (token, old) = (token_of(&test, "worker"), token_of(&test, "pool"));

    let expiry = || entry(&token_secret(&token), "expiration").parse::<Timestamp>().unwrap();
    let first_expiry = expiry();
    eventually(|| (expiry() > first_expiry).then_some(()).ok_or("a later expiry".to_owned()));
    assert_eq!(wait_data(&test, "worker"), data);
    test.patch_status("Machine/worker", json!({"nodeRef": {"name": "worker"}}));

    let new = eventually(|| {
        let new = token_of(&test, "pool");
        (new != old && wait_data(&test, "pool").contains(&new)).then_some(new).ok_or("a new token".to_owned())
    });
    assert_eq!(entry(&token_secret(&new), "token-secret"), new[7..]);
    test.delete("MachinePool/pool");

    let statuses: Vec<Value> =
        test.list("KubeadmConfig").iter().map(|config| config["status"].clone()).collect();
    let shown = json!([test.manager.log(), test.list("Event"), statuses]).to_string();
    assert!([token, old, new].iter().all(|token| !shown.contains(&token[7..])));
    test.finish();
}

mod conformance {
    use super::*;

    /// Every v1beta2 kubeadm spec in a template, with whether it is a control plane's.
    fn specs(template: &str) -> Vec<(Value, bool)> {
        let objects: Vec<Value> = serde_saphyr::from_multiple(template).unwrap();
        let spec = |object: &Value| {
            object["apiVersion"].as_str().filter(|version| version.ends_with("/v1beta2"))?;
            let (pointer, is_control_plane) = match object["kind"].as_str()? {
                "KubeadmConfig" => ("/spec", false),
                "KubeadmConfigTemplate" => ("/spec/template/spec", false),
                "KubeadmControlPlane" => ("/spec/kubeadmConfigSpec", true),
                "KubeadmControlPlaneTemplate" => ("/spec/template/spec/kubeadmConfigSpec", true),
                _ => return None,
            };
            Some((object.pointer(pointer)?.clone(), is_control_plane))
        };
        objects.iter().filter_map(spec).collect()
    }

    #[test]
    #[ignore = "needs the corpus"]
    fn kubeadm_accepts_what_providers_templates_render_to() {
        let corpus = std::env::var_os("CORPUS").expect("set CORPUS to the folder that holds templates/");
        let mut files = BTreeMap::new();
        let entries = |folder| std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        for path in entries(std::path::Path::new(&corpus).join("templates")).flat_map(entries) {
            for (spec, is_control_plane) in specs(&std::fs::read_to_string(&path).unwrap()) {
                let roles: &[BootstrapRole] = if is_control_plane {
                    &[BootstrapRole::Init, BootstrapRole::JoinControlPlane]
                } else {
                    &[BootstrapRole::JoinWorker]
                };
                for (version, _) in VERSIONS {
                    files
                        .extend(roles.iter().map(|&role| (kubeadm_file(&spec, role, version), path.clone())));
                }
            }
        }
        assert!(!files.is_empty());
        println!("{} distinct kubeadm files", files.len());
        let refusal = |(file, path)| Some(format!("{path:?}: {}", kubeadm_validate(file).err()?));
        let refused: Vec<String> =
            files.iter().map(|(file, path)| (file.as_str(), path)).filter_map(refusal).collect();
        assert!(refused.is_empty(), "{}", refused.join("\n"));
    }
}
