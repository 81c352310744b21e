//! The ExtensionConfig controller, and the connection to an extension.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::pki::{Algorithm, Authority, KeyPair, Subject};
use capstan_api::{SignedDuration, Timestamp};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use super::*;
use crate::support::{acceptor, management};

const DISCOVERED: &str = "Discovered";

fn client_certificate(authority: &KeyPair) -> KeyPair {
    let (subject, day) = (Subject::Client { name: "manager", groups: &[] }, SignedDuration::from_hours(24));
    Authority::load(authority).unwrap().issue(subject, Algorithm::EcdsaP256, day, Timestamp::now()).unwrap()
}

/// Accepts only clients whose certificate the authority has signed.
fn mutual_acceptor(authority: &KeyPair) -> TlsAcceptor {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(authority.certificate.as_bytes()).unwrap()).unwrap();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), default_provider().into());
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier.build().unwrap())
        .with_cert_resolver(acceptor(authority, &["127.0.0.1"]).config().cert_resolver.clone());
    Arc::new(config).into()
}

#[test]
fn the_ca_is_injected_and_the_client_certificate_is_read_again_when_it_changes() {
    let test = Test::prepare("cluster", &[]);
    let mut extension = Extension::serve(&test, &json!({}), mutual_acceptor);
    let [certificate, key] =
        ["crt", "key"].map(|it| management().scratch.join(&test.namespace).with_extension(it));
    let present = |pair: KeyPair| {
        std::fs::write(&certificate, pair.certificate).unwrap();
        std::fs::write(&key, pair.key).unwrap();
    };
    let stranger =
        Authority::generate("other", Algorithm::EcdsaP256, SignedDuration::from_hours(24), Timestamp::now());
    present(client_certificate(&stranger.unwrap()));
    extension.discoverer.manager.flags.extend([
        format!("--runtime-extension-client-cert-file={}", certificate.display()),
        format!("--runtime-extension-client-key-file={}", key.display()),
    ]);
    extension.discoverer.manager.start();

    let (mut manifest, config) = (extension.manifest(), extension.config.clone());
    manifest["spec"]["clientConfig"].as_object_mut().unwrap().remove("caBundle");
    let source = format!("{}/ca", extension.discoverer.namespace);
    manifest["metadata"]["annotations"] = json!({"runtime.cluster.x-k8s.io/inject-ca-from-secret": source});
    test.apply(manifest);
    wait_for_message(&test, &config, DISCOVERED, &[&source, "does not exist"]);

    let data = json!({"ca.crt": extension.authority.certificate});
    extension
        .discoverer
        .apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "ca"}, "stringData": data}));
    test.wait_field(
        &config,
        "/spec/clientConfig/caBundle",
        BASE64_STANDARD.encode(&extension.authority.certificate),
    );
    wait_for_message(&test, &config, DISCOVERED, &["cannot be reached"]);
    assert_eq!(extension.all_calls().len(), 0);

    present(client_certificate(&extension.authority));
    let discovered = test.wait_condition(&config, DISCOVERED, "True");
    let stored = test.get(&config);
    // Other providers' managers exit unless the condition is of the present generation.
    assert_eq!(discovered["observedGeneration"], stored["metadata"]["generation"]);
    assert_eq!(stored["status"]["handlers"].as_array().unwrap().len(), 16);
    let hook =
        json!({"apiVersion": "hooks.runtime.cluster.x-k8s.io/v1alpha1", "hook": "AfterClusterUpgrade"});
    let name = extension.handler("after-cluster-upgrade");
    assert_eq!(
        stored["status"]["handlers"][0],
        json!({"name": name, "requestHook": hook, "timeoutSeconds": 10, "failurePolicy": "Fail"})
    );
    assert_eq!(
        extension.calls("Discovery")[0].uri,
        "/hooks.runtime.cluster.x-k8s.io/v1alpha1/discovery?timeout=10s"
    );
    let metrics = extension.discoverer.manager.get("/metrics").unwrap();
    let counted = |code: &str, status: &str| {
        let labels =
            [format!("code=\"{code}\""), format!("status=\"{status}\""), "hook=\"Discovery\"".to_owned()];
        let mut lines = metrics.lines().filter(|line| line.starts_with("capi_runtime_sdk_requests_total{"));
        lines.any(|line| labels.iter().all(|label| line.contains(label)))
    };
    assert!(counted("200", "Success") && counted("<error>", "Unknown"), "{metrics}");
    assert!(metrics.contains("capi_runtime_sdk_request_duration_seconds_bucket{"));
    extension.discoverer.assert_quiet();
    test.finish();
}

#[test]
fn a_manager_starts_while_an_extension_is_down_and_keeps_its_handlers() {
    let test = Test::prepare("cluster", &[]);
    let mut extension = Extension::start(&test);
    let config = extension.config.clone();
    let handlers = test.get(&config)["status"]["handlers"].take();
    let unknown = json!([{"name": "a", "requestHook": {"apiVersion": "v1", "hook": "Other"}}]);
    for (reply, cause) in [
        (Reply::Raw(503, "no healthy upstream".to_owned()), "503 Service Unavailable: no healthy upstream"),
        (Reply::Patched(json!({"handlers": unknown})), "handler a is for an unknown hook"),
    ] {
        extension.set("Discovery", reply);
        extension.discoverer.manager.restart();
        assert_eq!(wait_for_message(&test, &config, DISCOVERED, &[cause])["reason"], "NotDiscovered");
        let status = test.get(&config)["status"].take();
        assert_eq!(status["handlers"], handlers);
        assert_eq!(status["deprecated"]["v1beta1"]["conditions"][0]["reason"], "DiscoveryFailed");
    }
    extension.reset("Discovery");
    test.wait_condition(&config, DISCOVERED, "True");
    test.finish();
}
