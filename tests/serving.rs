//! The webhook server, its certificate, and authenticated metrics.
//!
//! Replicas run inside the test where it needs the waits of a rotation to be short.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use capstan_api::pki::{Algorithm, Authority, KeyPair, Subject};
use capstan_api::{SignedDuration, Timestamp};
use capstan_runtime::{ApiClient, Cache};
use capstan_webhooks::{Options, Timing, Webhooks};
use clap::{Args, FromArgMatches};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::support::fixtures::apply_cluster;
use crate::support::{Test, eventually, management};

const SECRET: &str = "Secret/capi-webhook-service-cert";
const HOOK: &str = "/validate-cluster-x-k8s-io-v1beta2-cluster";
const KINDS: [&str; 2] = ["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"];
const PORTS: [u16; 3] = [9443, 9444, 9445];
const TIMING: Timing = Timing {
    poll: Duration::from_millis(150),
    switch_after: Duration::from_secs(1),
    drop_after: Duration::from_secs(2),
};

type Tls = StreamOwned<ClientConnection, TcpStream>;

/// A Service for a loopback address, on which each replica has a port of its own.
struct Site {
    test: Test,
    address: Ipv4Addr,
    runtime: Runtime,
}

impl Site {
    fn new() -> Self {
        let test = Test::prepare("cluster", &[]);
        let address = Ipv4Addr::new(127, rand::random_range(128..255), rand::random(), rand::random());
        let spec = json!({"type": "ExternalName", "externalName": address});
        test.apply(
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "hooks"}, "spec": spec}),
        );
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        Self { test, address, runtime }
    }

    fn host(&self) -> String {
        format!("hooks.{}.svc", self.test.namespace)
    }

    fn flags(&self, port: u16) -> Vec<String> {
        vec![
            format!("--webhook-host={}", self.address),
            format!("--webhook-port={port}"),
            format!("--webhook-configurations={0},{0}", self.test.namespace),
            "--webhook-service=hooks".to_owned(),
        ]
    }

    async fn replica(&self, port: u16, extra_flags: &[String]) -> anyhow::Result<Webhooks> {
        let command = Options::augment_args(clap::Command::new("run").no_binary_name(true));
        let flags = command.get_matches_from([&self.flags(port), extra_flags].concat());
        let mut options = Options::from_arg_matches(&flags).unwrap();
        options.timing = TIMING;
        let (server, namespace) = ApiClient::locate(Some(&self.test.manager.kubeconfig), None).await.unwrap();
        options.start(&server, &Cache::new(server.clone(), &namespace), &namespace, &namespace).await
    }

    /// One webhook for each port, so a Cluster is admitted only if every replica answers.
    fn configure(&self, kind: &str, ports: &[u16]) {
        let webhook = |port: &u16| {
            json!({
                "name": format!("port-{port}.example.com"),
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "$NAMESPACE"}},
                "clientConfig": {"service": {"namespace": "$NAMESPACE", "name": "hooks", "port": port, "path": HOOK}},
                "rules": [{
                    "apiGroups": ["cluster.x-k8s.io"], "apiVersions": ["v1beta2"], "resources": ["clusters"],
                    "operations": ["CREATE"],
                }],
            })
        };
        self.test.apply(json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind,
            "metadata": {"name": "$NAMESPACE"},
            "webhooks": ports.iter().map(webhook).collect::<Vec<_>>(),
        }));
    }

    fn bundles(&self) -> Vec<String> {
        let configurations = KINDS.map(|kind| self.test.get(&format!("{kind}/{}", self.test.namespace)));
        let webhooks = configurations.iter().flat_map(|each| each["webhooks"].as_array().unwrap());
        webhooks.map(|webhook| decoded(&webhook["clientConfig"]["caBundle"])).collect()
    }

    fn ca(&self) -> Option<String> {
        Some(decoded(&self.test.try_get(SECRET)?["data"]["ca.crt"]))
    }

    fn admit(&self) -> Result<(), String> {
        let path =
            format!("/apis/cluster.x-k8s.io/v1beta2/namespaces/{}/clusters?dryRun=All", self.test.namespace);
        let reference = json!({"apiGroup": "test.cluster.x-k8s.io", "kind": "InfraCluster", "name": "a"});
        let cluster = json!({
            "apiVersion": "cluster.x-k8s.io/v1beta2",
            "kind": "Cluster",
            "metadata": {"name": "a"},
            "spec": {"infrastructureRef": reference},
        });
        management().request("POST", &path, "application/json", &cluster).map(drop).map_err(|(_, why)| why)
    }

    /// A new connection, which checks the certificate as one that is kept alive would not.
    fn connect(&self, port: u16, bundle: &str) -> Result<Tls, String> {
        let mut roots = RootCertStore::empty();
        roots
            .add_parsable_certificates(CertificateDer::pem_slice_iter(bundle.as_bytes()).map(Result::unwrap));
        let config = ClientConfig::builder_with_provider(default_provider().into());
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut tls = ClientConnection::new(Arc::new(config), self.host().try_into().unwrap()).unwrap();
        let mut stream = TcpStream::connect((self.address, port)).map_err(|error| error.to_string())?;
        stream.set_read_timeout(Some(Duration::from_secs(45))).unwrap();
        tls.complete_io(&mut stream).map_err(|error| format!("port {port}: {error}"))?;
        Ok(StreamOwned::new(tls, stream))
    }

    /// A CA's certificate, and a pair for the Service.
    fn issue(&self, age_in_days: i64) -> (String, KeyPair) {
        let days = |count: i64| SignedDuration::from_hours(24 * count);
        let (start, host) = (Timestamp::now() - days(age_in_days), self.host());
        let name = rand::random::<u64>().to_string();
        let ca = Authority::generate(&name, Algorithm::EcdsaP256, days(90), start).unwrap();
        let subject = Subject::Server { name: "hooks", hosts: &[&host] };
        let pair =
            Authority::load(&ca).unwrap().issue(subject, Algorithm::EcdsaP256, days(90), start).unwrap();
        (ca.certificate, pair)
    }

    fn is_converged(&self) -> Result<(), String> {
        let (ca, bundles) = (self.ca().ok_or("the Secret")?, self.bundles());
        bundles
            .iter()
            .all(|bundle| *bundle == ca)
            .then_some(())
            .ok_or_else(|| format!("one CA, not {bundles:#?}"))
    }
}

fn decoded(field: &Value) -> String {
    String::from_utf8(BASE64_STANDARD.decode(field.as_str().unwrap_or_default()).unwrap()).unwrap()
}

fn send_head(tls: &mut Tls, length: usize) {
    write!(
        tls,
        "POST {HOOK} HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: {length}\r\n\r\n"
    )
    .unwrap();
}

/// Reads the head of one reply.
fn status(tls: &mut Tls) -> u16 {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let mut byte = [0];
        tls.read_exact(&mut byte).unwrap();
        head.extend(byte);
    }
    String::from_utf8(head).unwrap().split(' ').nth(1).unwrap().parse().unwrap()
}

#[test]
fn racing_replicas_agree_on_a_certificate_and_rotate_it_without_failing_a_request() {
    let site = Site::new();
    KINDS.iter().for_each(|kind| site.configure(kind, &PORTS));
    let racing = futures::future::try_join_all(PORTS.map(|port| site.replica(port, &[])));
    let _replicas = site.runtime.block_on(racing).unwrap();
    site.is_converged().unwrap();
    for port in PORTS {
        site.connect(port, &site.ca().unwrap()).unwrap();
    }
    eventually(|| site.admit());
    let stored = || site.test.writes().iter().filter(|write| !write.ends_with(" 409")).count();
    eventually(|| {
        (stored() == 3).then_some(()).ok_or_else(|| format!("3 writes, not {:?}", site.test.writes()))
    });

    let replace_with_one_that_is_due = || {
        let (ca, pair) = site.issue(80);
        let data = json!({"ca.crt": ca, "tls.crt": pair.certificate, "tls.key": pair.key});
        site.test.patch(SECRET, json!({"stringData": data}));
        Some(ca)
    };
    let delete = || {
        site.test.delete(SECRET);
        None
    };
    for cause in [&replace_with_one_that_is_due as &dyn Fn() -> Option<String>, &delete] {
        let replaced = [site.ca(), cause()];
        eventually(|| {
            site.admit().unwrap();
            for port in PORTS {
                // The bundle can change between reading it and connecting.
                let connect = || site.connect(port, &site.bundles()[0]);
                connect().or_else(|_| connect()).unwrap();
            }
            if replaced.contains(&site.ca()) { Err("a new CA".to_owned()) } else { site.is_converged() }
        });
        for port in PORTS {
            site.connect(port, &site.ca().unwrap()).unwrap();
        }
    }
    // The Secret once for each rotation, and each configuration twice.
    eventually(|| {
        (stored() == 13).then_some(()).ok_or_else(|| format!("13 writes, not {:?}", site.test.writes()))
    });
    site.test.finish();
}

#[test]
fn configurations_get_the_ca_whenever_they_appear_or_change_and_a_valid_secret_is_kept() {
    let site = Site::new();
    let (ca, pair) = site.issue(30);
    site.test.apply(json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "capi-webhook-service-cert"},
        "type": "kubernetes.io/tls",
        "stringData": {"ca.crt": ca, "tls.crt": pair.certificate, "tls.key": pair.key},
    }));
    let _replica = site.runtime.block_on(site.replica(PORTS[0], &[])).unwrap();
    site.connect(PORTS[0], &ca).unwrap();

    KINDS.iter().for_each(|kind| site.configure(kind, &PORTS[..1]));
    eventually(|| site.is_converged());
    site.configure(KINDS[0], &PORTS[..2]);
    site.test.delete(&format!("{}/{}", KINDS[1], site.test.namespace));
    site.configure(KINDS[1], &PORTS[..1]);
    eventually(|| site.is_converged());
    // Whoever applied a webhook can still remove it.
    site.configure(KINDS[0], &PORTS[..1]);
    assert_eq!(site.bundles(), [ca.clone(), ca.clone()]);

    site.test.patch(SECRET, json!({"stringData": {"tls.key": "damaged"}}));
    eventually(|| site.connect(PORTS[0], &site.ca().filter(|new| *new != ca).ok_or("a new CA")?));
    site.test.finish();
}

#[test]
fn mounted_files_are_reloaded_once_they_are_a_whole_pair() {
    let (site, dir) = (Site::new(), tempfile::tempdir().unwrap());
    let save = |name: &str, text: &str| std::fs::write(dir.path().join(name), text).unwrap();
    let flags = [format!("--webhook-cert-dir={}", dir.path().display())];
    let error = site.runtime.block_on(site.replica(PORTS[0], &flags)).err().unwrap();
    assert_eq!(error.to_string(), format!("reading {}/tls.crt", dir.path().display()));

    let ((old_ca, old), (new_ca, new)) = (site.issue(0), site.issue(0));
    save("tls.crt", &old.certificate);
    save("tls.key", &old.key);
    site.configure(KINDS[1], &PORTS[..1]);
    let _replica = site.runtime.block_on(site.replica(PORTS[0], &flags)).unwrap();
    for (name, text) in [("tls.crt", &new.certificate[..200]), ("tls.crt", &new.certificate), ("tls.key", "")]
    {
        save(name, text);
        std::thread::sleep(TIMING.poll * 2);
        site.connect(PORTS[0], &old_ca).unwrap();
    }
    save("tls.key", &new.key);
    eventually(|| site.connect(PORTS[0], &new_ca));
    assert_eq!(site.test.writes(), [""; 0]);
    site.test.finish();
}

#[test]
fn the_manager_refuses_large_bodies_outlasts_stalled_clients_and_finishes_requests_on_sigterm() {
    let mut site = Site::new();
    KINDS.iter().for_each(|kind| site.configure(kind, &PORTS[..1]));
    let flags = site.flags(PORTS[0]);
    site.test.manager.flags.retain(|flag| !flag.starts_with("--webhook-"));
    site.test.manager.flags.extend(flags);
    site.test.manager.start();
    let (ca, address) = (site.ca().unwrap(), SocketAddr::from((site.address, PORTS[0])));

    let stalled: Vec<TcpStream> = (0..50).map(|_| TcpStream::connect(address).unwrap()).collect();
    let mut large = site.connect(PORTS[0], &ca).unwrap();
    send_head(&mut large, (7 << 20) + 1);
    assert_eq!(status(&mut large), 413);
    eventually(|| site.admit());
    drop(stalled);
    let metrics = site.test.manager.get("/metrics").unwrap();
    let counted = format!(r#"controller_runtime_webhook_requests_total{{webhook="{HOOK}",code="#);
    assert!(metrics.contains(&format!(r#"{counted}"413"}} 1"#)), "{metrics}");
    assert!(metrics.contains("\ncapstan_webhook_certificate_expiration_timestamp_seconds "), "{metrics}");

    let mut in_flight = site.connect(PORTS[0], &ca).unwrap();
    send_head(&mut in_flight, 2);
    assert_eq!(status(&mut in_flight), 100);
    std::thread::scope(|scope| {
        let exit = scope.spawn(|| site.test.manager.terminate());
        eventually(|| TcpStream::connect(address).err().ok_or_else(|| "the port to close".to_owned()));
        in_flight.write_all(b"{}").unwrap();
        assert_eq!(status(&mut in_flight), 200);
        assert!(exit.join().unwrap().success());
    });
    site.test.manager.start();
    site.test.finish();
}

#[test]
fn metrics_and_the_log_level_need_a_token_whose_owner_has_the_right() {
    let mut site = Site::new();
    let test = &mut site.test;
    test.manager.flags.retain(|flag| !flag.contains("diagnostics"));
    test.manager.flags.push(format!("--diagnostics-address={}:8443", site.address));
    test.apply(
        "
        apiVersion: rbac.authorization.k8s.io/v1
        kind: ClusterRole
        metadata: {name: $NAMESPACE-scraper}
        rules: [{nonResourceURLs: [/metrics], verbs: [get]}, {nonResourceURLs: [/debug/flags/v], verbs: [put]}]
        ---
        apiVersion: rbac.authorization.k8s.io/v1
        kind: ClusterRoleBinding
        metadata: {name: $NAMESPACE-scraper}
        roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: $NAMESPACE-scraper}
        subjects: [{kind: ServiceAccount, namespace: default, name: $NAMESPACE-scraper}]
        ",
    );
    let [scraper, stranger] = ["scraper", "stranger"].map(|role| {
        let post = |path: &str, body| management().request("POST", path, "application/json", &body).unwrap();
        let (accounts, name) =
            ("/api/v1/namespaces/default/serviceaccounts", format!("{}-{role}", test.namespace));
        post(accounts, json!({"metadata": {"name": name}}));
        post(&format!("{accounts}/{name}/token"), json!({"spec": {}}))["status"]["token"]
            .as_str()
            .unwrap()
            .to_owned()
    });
    test.manager.start();

    let signed_in = |token: Option<&str>| {
        let mut config = kube::Config::new(format!("https://{}:8443", site.address).parse().unwrap());
        (config.accept_invalid_certs, config.auth_info.token) = (true, token.map(Into::into));
        config
    };
    let scrape = |token: Option<&str>| {
        let config = signed_in(token);
        let read = async { ApiClient::new(config, Duration::from_secs(45))?.read("/metrics", "*/*").await };
        site.runtime.block_on(read).map_err(|error| error.code().ok_or_else(|| error.to_string()))
    };
    assert_eq!(scrape(None), Err(Ok(401)));
    assert_eq!(scrape(Some("made-up")), Err(Ok(401)));
    assert_eq!(scrape(Some(&stranger)), Err(Ok(403)));
    for _ in 0..5 {
        assert!(scrape(Some(&scraper)).unwrap().ends_with("# EOF\n"));
    }
    test.settle();
    assert_eq!(test.writes().iter().filter(|write| write.contains("tokenreviews")).count(), 3);

    let set_log_level = |token: &str, level: &str| {
        let request = http::Request::put("/debug/flags/v").body(level.as_bytes().to_vec().into()).unwrap();
        let send = async { kube::Client::try_from(signed_in(Some(token))).unwrap().send(request).await };
        site.runtime.block_on(send).unwrap().status().as_u16()
    };
    let debug_lines_for = |cluster: &str| {
        apply_cluster(test, cluster, json!({"paused": true}));
        test.wait_condition(&format!("Cluster/{cluster}"), "Paused", "True");
        test.settle();
        test.manager
            .log()
            .iter()
            .filter(|line| line["level"] == "DEBUG" && line.to_string().contains(cluster))
            .count()
    };
    assert_eq!([set_log_level(&stranger, "0"), set_log_level(&scraper, "loud")], [403, 400]);
    assert_eq!((set_log_level(&scraper, "0"), debug_lines_for("quiet")), (200, 0));
    assert!(set_log_level(&scraper, "4") == 200 && debug_lines_for("verbose") > 0);
    let log = Value::from(test.manager.log()).to_string();
    assert!(["made-up", &stranger, &scraper].iter().all(|token| !log.contains(token)));
    site.test.finish();
}
