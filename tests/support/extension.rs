//! Serves the sandbox's example extension for one test's namespace, records its calls, and lets the test change its replies.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::pki::{Algorithm, Authority, KeyPair};
use capstan_api::{SignedDuration, Timestamp};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio_rustls::TlsAcceptor;

use super::{Test, acceptor, eventually};

#[derive(Clone)]
pub enum Reply {
    /// The example extension's reply, with this merge patch applied.
    Patched(Value),
    /// The same, but only for requests that contain this text.
    PatchedFor(String, Value),
    Raw(u16, String),
    /// No reply ever comes.
    Silence,
}

impl Reply {
    pub fn blocking(seconds: u32, message: &str) -> Self {
        Self::Patched(json!({"retryAfterSeconds": seconds, "message": message}))
    }

    pub fn failure(message: &str) -> Self {
        Self::Patched(json!({"status": "Failure", "message": message}))
    }
}

#[derive(Clone)]
pub struct Call {
    pub hook: String,
    pub uri: String,
    pub request: Value,
    pub time: Instant,
}

#[derive(Default)]
struct Script {
    replies: HashMap<String, Reply>,
    /// Fields that the reply to Discovery adds to each handler.
    handler_fields: serde_json::Map<String, Value>,
    calls: Vec<Call>,
}

pub struct Server {
    /// `ExtensionConfig/NAME`.
    pub config: String,
    pub authority: KeyPair,
    /// The ExtensionConfig's name, which is also that of the one namespace that it selects.
    name: String,
    pub port: u16,
    script: Arc<Mutex<Script>>,
    _runtime: Runtime,
}

impl Server {
    /// Leaves it to the test to apply [`Self::manifest`]. Each handler gets `handler_fields`, such as a `failurePolicy`.
    pub fn start(test: &Test, handler_fields: &Value, tls: impl FnOnce(&KeyPair) -> TlsAcceptor) -> Self {
        let (name, day) = (test.namespace.clone(), SignedDuration::from_hours(24));
        let authority =
            Authority::generate("extension", Algorithm::EcdsaP256, day, Timestamp::now()).unwrap();
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let script =
            Script { handler_fields: handler_fields.as_object().unwrap().clone(), ..Script::default() };
        let (port, script) = (listener.local_addr().unwrap().port(), Arc::new(Mutex::new(script)));
        runtime.spawn(listen(listener, tls(&authority), script.clone()));
        Self { config: format!("ExtensionConfig/{name}"), authority, name, port, script, _runtime: runtime }
    }

    pub fn manifest(&self) -> Value {
        let bundle = BASE64_STANDARD.encode(&self.authority.certificate);
        json!({
            "apiVersion": "runtime.cluster.x-k8s.io/v1beta2",
            "kind": "ExtensionConfig",
            "metadata": {"name": self.name, "labels": {"cluster.x-k8s.io/watch-filter": self.name}},
            "spec": {
                "clientConfig": {"url": format!("https://127.0.0.1:{}", self.port), "caBundle": bundle},
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.name}},
            },
        })
    }

    /// The name by which a class refers to a handler.
    pub fn handler(&self, name: &str) -> String {
        format!("{name}.{}", self.name)
    }

    pub fn set(&self, hook: &str, reply: Reply) {
        self.script.lock().replies.insert(hook.to_owned(), reply);
    }

    /// Goes back to the example extension's reply.
    pub fn reset(&self, hook: &str) {
        self.script.lock().replies.remove(hook);
    }

    pub fn all_calls(&self) -> Vec<Call> {
        self.script.lock().calls.clone()
    }

    pub fn calls(&self, hook: &str) -> Vec<Call> {
        self.all_calls().into_iter().filter(|call| call.hook == hook).collect()
    }

    /// The calls of lifecycle hooks, each with its versions. A repeated call is listed once.
    pub fn lifecycle_history(&self) -> Vec<String> {
        let calls = self
            .all_calls()
            .into_iter()
            .filter(|it| it.hook.starts_with("Before") || it.hook.starts_with("After"));
        let mut lines = Vec::from_iter(calls.map(|call| {
            let fields = ["fromKubernetesVersion", "toKubernetesVersion", "kubernetesVersion"];
            let versions = fields.iter().filter_map(|field| call.request[field].as_str());
            Vec::from_iter([call.hook.as_str()].into_iter().chain(versions)).join(" ")
        }));
        lines.dedup();
        lines
    }

    /// Waits until the hook has been called this often in all.
    #[track_caller]
    pub fn wait_for_calls(&self, hook: &str, count: usize) -> Vec<Call> {
        eventually(|| {
            Some(self.calls(hook)).filter(|calls| calls.len() >= count).ok_or(format!("a call of {hook}"))
        })
    }
}

pub fn plain_tls(authority: &KeyPair) -> TlsAcceptor {
    acceptor(authority, &["127.0.0.1"])
}

async fn listen(listener: TcpListener, tls: TlsAcceptor, script: Arc<Mutex<Script>>) {
    loop {
        let ((stream, _), tls, script) = (listener.accept().await.unwrap(), tls.clone(), script.clone());
        tokio::spawn(async move {
            let Ok(stream) = tls.accept(stream).await else { return };
            let service = hyper::service::service_fn(|request| respond(request, script.clone()));
            _ = hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(stream), service)
                .await;
        });
    }
}

async fn respond(
    request: http::Request<Incoming>,
    script: Arc<Mutex<Script>>,
) -> anyhow::Result<http::Response<Full<Bytes>>> {
    let uri = request.uri().to_string();
    let request: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
    let hook = request["kind"].as_str().unwrap().trim_end_matches("Request").to_owned();
    let mut body = capstan_sandbox::answer_as_example_extension(&request).unwrap();
    let scripted = {
        let mut script = script.lock();
        for handler in body.get_mut("handlers").and_then(Value::as_array_mut).into_iter().flatten() {
            handler.as_object_mut().unwrap().extend(script.handler_fields.clone());
        }
        script.calls.push(Call { hook: hook.clone(), uri, request: request.clone(), time: Instant::now() });
        script.replies.get(&hook).cloned()
    };
    let (code, text) = match scripted.unwrap_or(Reply::Patched(json!({}))) {
        Reply::Patched(patch) => {
            json_patch::merge(&mut body, &patch);
            (200, body.to_string())
        }
        Reply::PatchedFor(text, patch) => {
            if request.to_string().contains(&text) {
                json_patch::merge(&mut body, &patch);
            }
            (200, body.to_string())
        }
        Reply::Raw(code, text) => (code, text),
        Reply::Silence => std::future::pending().await,
    };
    Ok(http::Response::builder().status(code).body(text.into())?)
}
