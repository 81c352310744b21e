//! The sandbox's control-plane hosts, with no ControlPlane to look after them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::config::{KubeConfigOptions, Kubeconfig};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::scratch::{Scratch, fail, succeed};
use crate::support::{condition, eventually, management, signal};

const COMPONENTS: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];

/// A cluster of Machines made by hand, so that no ControlPlane mends what the test breaks.
struct Bare<'a> {
    scratch: &'a Scratch,
    kubeconfig: PathBuf,
}

impl<'a> Bare<'a> {
    /// Its first Machine is `a`.
    fn found(scratch: &'a Scratch, version: &str) -> Self {
        let mut bare = Self { scratch, kubeconfig: PathBuf::new() };
        bare.create("infrastructure.cluster.x-k8s.io/v1alpha1", "LocalCluster", "bare", json!({}));
        let spec = json!({"infrastructureRef": reference("infrastructure", "LocalCluster", "bare")});
        bare.create("cluster.x-k8s.io/v1beta2", "Cluster", "bare", spec);
        bare.add("a", version);
        bare.wait_for_host("a", "Ready");
        scratch.manage("wait secret/bare-kubeconfig --for=create");
        bare.kubeconfig = scratch.kubeconfig_of("bare");
        bare
    }

    fn create(&self, api_version: &str, kind: &str, name: &str, spec: Value) {
        let mut object =
            json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec});
        if kind == "Machine" && name != "worker" {
            object["metadata"]["labels"] = json!({"cluster.x-k8s.io/control-plane": ""});
        }
        let path = self.scratch.root.join("object.json");
        fs::write(&path, object.to_string()).unwrap();
        self.scratch.manage(&format!("create -f {}", path.display()));
    }

    /// A control-plane Machine, unless its name is `worker`.
    fn add(&self, name: &str, version: &str) {
        self.create("infrastructure.cluster.x-k8s.io/v1alpha1", "LocalMachine", name, json!({}));
        let quick_keys = json!({"clusterConfiguration": {"encryptionAlgorithm": "ECDSA-P256"}});
        self.create("bootstrap.cluster.x-k8s.io/v1beta2", "KubeadmConfig", name, quick_keys);
        let spec = json!({
            "clusterName": "bare",
            "version": version,
            "bootstrap": {"configRef": reference("bootstrap", "KubeadmConfig", name)},
            "infrastructureRef": reference("infrastructure", "LocalMachine", name),
        });
        self.create("cluster.x-k8s.io/v1beta2", "Machine", name, spec);
    }

    /// Waits for that reason in the LocalMachine's Ready condition, and returns the message.
    fn wait_for_host(&self, name: &str, reason: &str) -> String {
        let ready = r#".status.conditions[?(@.type=="Ready")]"#;
        // Long enough to download Kubernetes.
        self.scratch.manage(&format!(
            "wait localmachine/{name} --timeout=5m --for=jsonpath={{{ready}.reason}}={reason} -o=jsonpath={{{ready}.message}}"
        ))
    }

    fn kubectl(&self, arguments: &str) -> String {
        self.scratch.kubectl(&self.kubeconfig, &format!("-n kube-system --request-timeout=20s {arguments}"))
    }

    /// Waits until a mirror Pod is so, through any outage.
    fn wait_for_pod(&self, name: &str, is_ready: bool) -> Value {
        eventually(|| {
            let get = format!("-n kube-system --request-timeout=5s get pod {name} -o json");
            let output = self.scratch.kubectl_command(&self.kubeconfig, &get).output().unwrap();
            let pod: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
            let complaint = String::from_utf8_lossy(&output.stderr);
            let is_so = condition(&pod, "Ready")["status"] == if is_ready { "True" } else { "False" };
            is_so.then_some(pod).ok_or(format!("{name} to be ready: {is_ready}. {complaint}"))
        })
    }

    /// Calls the JSON gateway of a host's member.
    fn etcd(&self, host: &str, call: &str, body: Value) -> Result<Value, String> {
        let body = body.to_string();
        let request = format!("POST /v3/{call} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        self.forward(
            &format!("etcd-{host}"),
            2379,
            "localhost",
            "etcd/ca.crt",
            "apiserver-etcd-client",
            &request,
        )
    }

    /// The version of a host's API server, at the port that kubeadm's annotation gives.
    fn version_of(&self, host: &str) -> Value {
        let name = format!("kube-apiserver-{host}");
        let pod = self.wait_for_pod(&name, true);
        let endpoint = &pod["metadata"]["annotations"]["kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint"];
        let port = endpoint.as_str().unwrap().rsplit_once(':').unwrap().1.parse().unwrap();
        let request = "GET /version HTTP/1.0\r\n\r\n";
        // The Pod of a host that is booting again still says what was true before.
        let mut reply = eventually(|| {
            self.forward(&name, port, "kubernetes", "ca.crt", "apiserver-kubelet-client", request)
        });
        reply["gitVersion"].take()
    }

    /// One request over mutual TLS inside a port-forward, with certificates of host `a`.
    fn forward(
        &self,
        pod: &str,
        port: u16,
        server_name: &'static str,
        authority: &str,
        identity: &str,
        request: &str,
    ) -> Result<Value, String> {
        let pki = self.folder("a").join("root/etc/kubernetes/pki");
        let exchange = async {
            let kubeconfig = Kubeconfig::read_from(&self.kubeconfig)?;
            let config =
                kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
            let pods = kube::Api::<Pod>::namespaced(config.try_into()?, "kube-system");
            let mut forwarder = pods.portforward(pod, &[port]).await?;
            let tls = tokio_rustls::TlsConnector::from(mutual_tls(&pki.join(authority), &pki.join(identity)));
            let mut stream =
                tls.connect(server_name.try_into()?, forwarder.take_stream(port).unwrap()).await?;
            stream.write_all(request.as_bytes()).await?;
            let mut reply = String::new();
            stream.read_to_string(&mut reply).await?;
            anyhow::ensure!(reply.starts_with("HTTP/1.0 200"), "{reply}");
            Ok(serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1)?)
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let reply =
            runtime.block_on(async { tokio::time::timeout(Duration::from_secs(20), exchange).await? });
        reply.map_err(|error: anyhow::Error| format!("{pod}: {error:#}"))
    }

    fn folder(&self, host: &str) -> PathBuf {
        self.scratch.dir.join("clusters/default.bare/machines").join(host)
    }
}

fn reference(group: &str, kind: &str, name: &str) -> Value {
    json!({"apiGroup": format!("{group}.cluster.x-k8s.io"), "kind": kind, "name": name})
}

fn mutual_tls(authority: &Path, identity: &Path) -> Arc<rustls::ClientConfig> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(authority).unwrap()).unwrap();
    let certificate = CertificateDer::from_pem_file(identity.with_extension("crt")).unwrap();
    let key = PrivateKeyDer::from_pem_file(identity.with_extension("key")).unwrap();
    let config =
        rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    Arc::new(config.with_client_auth_cert(vec![certificate], key).unwrap())
}

mod long {
    use super::*;

    #[test]
    #[ignore = "slow: part of make test-long"]
    fn control_plane_hosts_behave_as_servers_do() {
        management();
        let scratch = Scratch::new();
        succeed(&mut scratch.sandbox("up --no-example"));
        let bare = Bare::found(&scratch, "v1.33.4");
        has_what_kubeadm_init_leaves(&bare);
        the_kubelet_needs_a_client_certificate(&bare);
        runs_the_version_that_is_asked_for(&bare);
        bare.add("c", "v1.34.3");
        bare.wait_for_host("c", "Ready");
        a_component_is_restarted_and_a_killed_host_is_not(&bare);
        a_removed_member_stays_out(&bare);
        a_cold_start_boots_every_host(&bare);
        a_machine_that_is_being_deleted_gets_no_new_connection(&bare);
    }
}

fn has_what_kubeadm_init_leaves(bare: &Bare) {
    for component in COMPONENTS {
        let pod = bare.wait_for_pod(&format!("{component}-a"), true);
        assert_eq!(pod["metadata"]["labels"], json!({"component": component, "tier": "control-plane"}));
        assert!(pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string());
        assert_eq!([&pod["spec"]["nodeName"], &pod["status"]["phase"]], ["a", "Running"]);
    }
    assert_eq!(
        bare.kubectl("get pod/kube-scheduler-a daemonset/kube-proxy deployment/coredns -o=jsonpath={..containers[0].image}"),
        "registry.k8s.io/kube-scheduler:v1.33.4 registry.k8s.io/kube-proxy:v1.33.4 registry.k8s.io/coredns/coredns:v1.12.0"
    );
    let as_joiner = "--as=joiner --as-group=system:bootstrappers:kubeadm:default-node-token";
    assert!(
        bare.kubectl(&format!("get configmap kubeadm-config -o yaml {as_joiner}"))
            .contains("kubernetesVersion: v1.33.4")
    );
    assert!(
        bare.kubectl(&format!("get configmap kubelet-config -o yaml {as_joiner}"))
            .contains("KubeletConfiguration")
    );
    let admin = bare.folder("a").join("root/etc/kubernetes/admin.conf");
    assert_eq!(bare.scratch.kubectl(&admin, "get nodes -o name"), "node/a\n");
}

fn the_kubelet_needs_a_client_certificate(bare: &Bare) {
    let kubelet =
        bare.kubectl("get node a -o=jsonpath={.status.addresses[0].address}:{..kubeletEndpoint.Port}");
    let get = format!("--server=https://{kubelet} --insecure-skip-tls-verify --token=none get --raw /");
    fail(&mut bare.scratch.kubectl_command(Path::new("/dev/null"), &get));
    eventually(|| {
        let log = fs::read_to_string(bare.folder("a").join("agent.log")).unwrap();
        log.contains("refused a port-forward: peer sent no certificates").then_some(()).ok_or(log)
    });
}

fn runs_the_version_that_is_asked_for(bare: &Bare) {
    for name in ["mistyped", "worker"] {
        bare.add(name, "v1.34.33");
        eventually(|| {
            let message = bare.wait_for_host(name, "NotCreated");
            let refusal = "The sandbox has no Kubernetes v1.34.33, only v1.33.4 and v1.34.3";
            (message == refusal).then_some(()).ok_or(message)
        });
    }
    bare.add("b", "v1.34.3");
    assert_eq!(
        bare.wait_for_host("b", "BootFailing"),
        r#"cannot join at v1.34.3: the ConfigMap kubeadm-config has kubernetesVersion "v1.33.4""#
    );
    assert_eq!(bare.kubectl("get nodes -o name"), "node/a\n");
    bare.scratch.manage("delete machines mistyped worker --timeout=1m");

    let stored = bare.scratch.root.join("kubeadm-config.json");
    fs::write(&stored, bare.kubectl("get configmap kubeadm-config -o json").replace("v1.33.4", "v1.34.3"))
        .unwrap();
    bare.kubectl(&format!("replace -f {}", stored.display()));
    bare.wait_for_host("b", "Ready");
    assert_eq!([bare.version_of("a"), bare.version_of("b")], ["v1.33.4", "v1.34.3"]);
}

fn a_component_is_restarted_and_a_killed_host_is_not(bare: &Bare) {
    let scratch = bare.scratch;
    signal("KILL", scratch.host_processes("b")["kube-apiserver"]);
    bare.wait_for_pod("kube-apiserver-b", false);
    assert_eq!(
        bare.wait_for_pod("kube-apiserver-b", true)["status"]["containerStatuses"][0]["restartCount"],
        1
    );

    scratch.kill_host("b");
    assert!(bare.wait_for_host("b", "PoweredOff").contains("capstan sandbox power-on b"));
    signal("KILL", scratch.status()["processes"]["management/provider"].as_u64().unwrap());
    succeed(&mut scratch.sandbox("up --no-example"));
    eventually(|| bare.etcd("a", "kv/range", json!({"key": "YQ=="})));
    assert!(bare.etcd("b", "maintenance/status", json!({})).is_err());

    // The last API server still listens, but with no quorum it gets no connection.
    succeed(&mut scratch.sandbox("power-off c"));
    eventually(|| {
        let alive = scratch.kubectl_command(&bare.kubeconfig, "get --raw /livez/ping").output().unwrap();
        (!alive.status.success()).then_some(()).ok_or("the balancer to refuse".to_owned())
    });
    assert!(scratch.host_processes("a").contains_key("kube-apiserver"));
    assert!(scratch.host_processes("b").is_empty() && scratch.host_processes("c").is_empty());

    assert!(fail(&mut scratch.sandbox("power-on b -n other")).contains("no host for a LocalMachine other/b"));
    scratch.power_on("b");
    scratch.power_on("c");
    bare.wait_for_host("b", "Ready");
    bare.wait_for_host("c", "Ready");
}

fn a_removed_member_stays_out(bare: &Bare) {
    let members = eventually(|| bare.etcd("a", "cluster/member/list", json!({})));
    let id_of = |host: &str| {
        &members["members"].as_array().unwrap().iter().find(|member| member["name"] == host).unwrap()["ID"]
    };
    for host in ["a", "b", "c"] {
        let status = eventually(|| bare.etcd(host, "maintenance/status", json!({})));
        assert_eq!(status["header"]["member_id"], *id_of(host), "the tunnel leads to another member");
    }
    // etcd refuses until all have been connected for a while, and the reply is lost if it comes through `c`.
    eventually(|| {
        let removal = bare.etcd("a", "cluster/member/remove", json!({"ID": id_of("c")}));
        let left = bare.etcd("a", "cluster/member/list", json!({}))?;
        (left["members"].as_array().unwrap().len() == 2).then_some(()).ok_or(format!("{removal:?}"))
    });
    bare.wait_for_pod("etcd-c", false);
    let starts = || fs::read_to_string(bare.folder("c").join("etcd.pid")).unwrap();
    let last_start = starts();
    // Any of these that reached `c` would fail.
    for round in 0..20 {
        bare.kubectl(&format!("create configmap round-{round}"));
    }
    bare.wait_for_pod("kube-apiserver-c", false);
    assert_eq!(starts(), last_start);
    assert!(!bare.scratch.host_processes("c").contains_key("etcd"));

    bare.scratch.kill_host("c");
    bare.scratch.power_on("c");
    assert!(bare.wait_for_host("c", "BootFailing").contains("was removed from the cluster"));
    bare.scratch.manage("delete machine c --timeout=2m");
    assert!(
        !bare.folder("c").exists()
            && !bare.scratch.processes().iter().any(|line| line.contains("/machines/c"))
    );
}

fn a_cold_start_boots_every_host(bare: &Bare) {
    let scratch = bare.scratch;
    scratch.kill_host("a");
    scratch.kill_host("b");
    // The provider goes before the balancer, which it would start again.
    for id in scratch.status()["processes"].as_object().unwrap().values().rev() {
        signal("KILL", id.as_u64().unwrap());
    }
    eventually(|| {
        let left = scratch.status()["processes"].take();
        (left == json!({})).then_some(()).ok_or(format!("{left} to end"))
    });
    succeed(&mut scratch.sandbox("up --no-example"));
    assert_eq!([bare.version_of("a"), bare.version_of("b")], ["v1.33.4", "v1.34.3"]);
}

fn a_machine_that_is_being_deleted_gets_no_new_connection(bare: &Bare) {
    bare.scratch.manage("annotate machine a pre-drain.delete.hook.machine.cluster.x-k8s.io/test=");
    bare.scratch.manage("delete machine a --wait=false");
    eventually(|| {
        let is_served_by_b = |_| bare.kubectl("get --raw /version").contains("v1.34.3");
        (0..20).all(is_served_by_b).then_some(()).ok_or("only `b` to answer".to_owned())
    });
    assert_eq!(bare.version_of("a"), "v1.33.4");
}
