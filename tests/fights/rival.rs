//! Other writers: a provider's controller, and its mutating webhook.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::pki::{Algorithm, Authority, Subject};
use capstan_api::{SignedDuration, Timestamp};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::support::provider::GROUP;
use crate::support::{Test, eventually, management};

/// The field manager of every rival.
pub const RIVAL: &str = "rival-provider";

/// Acts until it is dropped.
pub struct Rival {
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Rival {
    /// Reads the object again and again, edits it, and writes all of it back, changed or not.
    pub fn rewriting(test: &Test, object: &str, edit: impl Fn(&mut Value) + Send + 'static) -> Self {
        let path = test.path(object);
        Self::repeating(move || {
            let Ok(mut object) = management().get(&path) else { return };
            edit(&mut object);
            match management().request(
                "PUT",
                &format!("{path}?fieldManager={RIVAL}"),
                "application/json",
                &object,
            ) {
                Ok(_) | Err((404 | 409, _)) => {}
                Err(refusal) => panic!("the rival's write was refused: {refusal:?}"),
            }
        })
    }

    /// A webhook that gives a protocol to the first of the `ports` at `spec`, in every object of `kind` that is written
    /// in the test's namespace.
    pub fn defaulting(test: &Test, kind: &str, spec: &'static str) -> Self {
        let (algorithm, lifetime, now) =
            (Algorithm::EcdsaP256, SignedDuration::from_hours(24), Timestamp::now());
        let ca = Authority::generate("test", algorithm, lifetime, now).unwrap();
        let subject = Subject::Server { name: "hook", hosts: &["127.0.0.1"] };
        let pair = Authority::load(&ca).unwrap().issue(subject, algorithm, lifetime, now).unwrap();
        let chain = vec![CertificateDer::from_pem_slice(pair.certificate.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(pair.key.as_bytes()).unwrap();
        let tls = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions();
        let config = Arc::new(tls.unwrap().with_no_client_auth().with_single_cert(chain, key).unwrap());
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let rival = Self::repeating(move || {
            let Ok((socket, _)) = listener.accept() else { return };
            let stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket);
            thread::spawn(move || answer(stream, spec));
        });
        test.apply(json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "MutatingWebhookConfiguration",
            "metadata": {"name": format!("{}-rival", test.namespace)},
            "webhooks": [{
                "name": "rival.example.com",
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "clientConfig": {"url": url, "caBundle": BASE64_STANDARD.encode(&ca.certificate)},
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": test.namespace}},
                "rules": [{"apiGroups": [GROUP], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": [format!("{}s", kind.to_lowercase())]}],
            }],
        }));
        let path = test.path(&format!("{kind}/probe"));
        let mut probe =
            json!({"apiVersion": format!("{GROUP}/v1"), "kind": kind, "metadata": {"name": "probe"}});
        spec.split('/').skip(1).fold(&mut probe, |parent, name| &mut parent[name])["ports"] = json!([{}]);
        eventually(|| {
            let path = format!("{path}?dryRun=All&fieldManager=test");
            let reply = management().request("PATCH", &path, "application/apply-patch+yaml", &probe);
            matches!(&reply, Ok(object) if object["spec"] != probe["spec"])
                .then_some(())
                .ok_or(format!("the webhook: {reply:?}"))
        });
        rival
    }

    fn repeating(act: impl Fn() + Send + 'static) -> Self {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let flag = is_stopped.clone();
        let thread = thread::spawn(move || {
            while !flag.load(Ordering::Relaxed) {
                act();
                thread::sleep(Duration::from_millis(100));
            }
        });
        Self { is_stopped, thread: Some(thread) }
    }
}

impl Drop for Rival {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::Relaxed);
        let ending = self.thread.take().unwrap().join();
        assert!(ending.is_ok() || thread::panicking(), "the rival failed");
    }
}

fn answer(stream: impl Read + Write, spec: &str) -> Option<()> {
    let mut stream = BufReader::new(stream);
    let head: Vec<String> =
        (&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok())?;
    let review: Value = serde_json::from_reader((&mut stream).take(length)).ok()?;
    let port = review["request"]["object"].pointer(&format!("{spec}/ports/0"));
    let step = json!({"op": "add", "path": format!("{spec}/ports/0/protocol"), "value": "TCP"});
    let patch = Value::from_iter(port.filter(|port| port["protocol"].is_null()).map(|_| step));
    let patch = BASE64_STANDARD.encode(patch.to_string());
    let response =
        json!({"uid": review["request"]["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
    let body = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
        .to_string();
    let head = format!(
        "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {}",
        body.len()
    );
    stream.get_mut().write_all(format!("{head}\r\n\r\n{body}").as_bytes()).ok()
}

/// What a round trip through Go types does. A struct stays when it is empty, so the maps that go are named.
pub fn drop_empties(value: &mut Value, maps: &[&str]) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, value| {
                *value != json!([]) && !(*value == json!({}) && maps.contains(&name.as_str()))
            });
            fields.values_mut().for_each(|value| drop_empties(value, maps));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| drop_empties(item, maps)),
        _ => {}
    }
}
