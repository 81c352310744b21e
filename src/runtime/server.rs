//! Requests to one API server: URLs, time and size limits, and what its refusals mean.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::{AsyncBufReadExt, Stream};
use http::header::{ACCEPT, CONTENT_TYPE, USER_AGENT};
use http::{HeaderValue, Method};
use http_body_util::{BodyExt, Limited};
use k8s_openapi::api::core::v1::Pod;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use parking_lot::RwLock;
use serde_json::Value;
use tokio::io::DuplexStream;

use super::rate::{Limiter, Rate};
use super::tenure::Tenure;
use crate::api::{Key, Kind};
use crate::telemetry::METRICS;

pub(super) const JSON: &str = "application/json";
const MAX_REPLY_BYTES: usize = 128 << 20;
const MAX_REFUSAL_BYTES: usize = 2_000;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{message}")]
    Refused {
        code: u16,
        message: String,
        /// Tells "no such object" from "no such kind", which are both 404.
        names_object: bool,
    },
    #[error("{0:?} is not a valid name")]
    BadName(String),
    #[error("this manager no longer leads")]
    Deposed,
    #[error("no reply within {} s", .0.as_secs())]
    TimedOut(Duration),
    #[error("{0}")]
    Transport(String),
}

impl ApiError {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }

    pub fn is_object_gone(&self) -> bool {
        matches!(self, Self::Refused { code: 404, names_object: true, .. })
    }

    /// Whether a write that ended this way may have been stored all the same.
    pub(super) fn is_inconclusive(&self) -> bool {
        match self {
            Self::Refused { code, .. } => *code >= 500,
            Self::BadName(_) | Self::Deposed => false,
            Self::TimedOut(_) | Self::Transport(_) => true,
        }
    }

    pub(super) fn refusal(code: u16, status: &Value) -> Self {
        let message = status["message"].as_str().map_or_else(
            || format!("the server answered with status {code}"),
            |text| text[..text.floor_char_boundary(MAX_REFUSAL_BYTES)].to_owned(),
        );
        Self::Refused { code, message, names_object: status["details"]["name"].is_string() }
    }

    /// Keeps the innermost cause: the layers around it only repeat that a request failed.
    pub(super) fn transport(error: &(dyn std::error::Error + 'static)) -> Self {
        let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        Self::Transport(root.to_string())
    }
}

/// A question that is sent as a create, and stores nothing.
#[derive(Clone, Copy)]
pub enum Review {
    Token,
    Access,
}

/// Ends a port-forward when it is dropped, which kube's own handle does not.
pub struct Forwarding(kube::api::Portforwarder);

impl Drop for Forwarding {
    fn drop(&mut self) {
        self.0.abort();
    }
}

#[derive(Clone)]
pub struct Server {
    client: Arc<RwLock<kube::Client>>,
    time_limit: Duration,
    limiter: Option<Arc<Limiter>>,
}

impl Server {
    /// Finds the server as kubectl does, or else from inside a Pod. Also returns the context's namespace.
    pub async fn locate(kubeconfig: Option<&Path>, context: Option<&str>) -> anyhow::Result<(Self, String)> {
        let options = KubeConfigOptions { context: context.map(str::to_owned), ..Default::default() };
        let config = match (kubeconfig, context) {
            (Some(path), _) => match Kubeconfig::read_from(path) {
                Ok(file) => kube::Config::from_custom_kubeconfig(file, &options).await,
                Err(error) => Err(error),
            }
            .map_err(without_contents)
            .with_context(|| format!("reading {}", path.display()))?,
            (None, Some(_)) => kube::Config::from_kubeconfig(&options).await.map_err(without_contents)?,
            (None, None) => kube::Config::infer()
                .await
                .ok()
                .context("found no usable kubeconfig: pass --kubeconfig, or set KUBECONFIG")?,
        };
        let namespace = config.default_namespace.clone();
        Ok((Self::new(config, Duration::from_secs(30))?, namespace))
    }

    pub fn new(config: kube::Config, time_limit: Duration) -> Result<Self, ApiError> {
        Ok(Self { client: Arc::new(RwLock::new(build_client(config)?)), time_limit, limiter: None })
    }

    /// The same server, with a limit that the clones of the result share. Watches do not count.
    pub fn limited_to(&self, rate: Rate) -> Self {
        Self { limiter: Some(Arc::new(Limiter::new(rate))), ..self.clone() }
    }

    /// Later requests use `config`. Open watches carry on.
    pub fn reconfigure(&self, config: kube::Config) -> Result<(), ApiError> {
        *self.client.write() = build_client(config)?;
        Ok(())
    }

    /// Reads one object. `None` means that the kind is served and the object does not exist.
    pub async fn get(&self, kind: &Kind, key: &Key) -> Result<Option<String>, ApiError> {
        match self.read(&object_path(kind, key)?, JSON).await {
            Ok(body) => Ok(Some(body)),
            Err(error) if error.is_object_gone() => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn read(&self, path: &str, accept: &'static str) -> Result<String, ApiError> {
        self.exchange(http::Request::get(path).header(ACCEPT, accept).body(Vec::new())).await
    }

    /// Returns the status, which holds the answer.
    pub async fn review(&self, review: Review, spec: Value) -> Result<Value, ApiError> {
        let path = match review {
            Review::Token => "/apis/authentication.k8s.io/v1/tokenreviews",
            Review::Access => "/apis/authorization.k8s.io/v1/subjectaccessreviews",
        };
        let body = serde_json::json!({"spec": spec}).to_string().into_bytes();
        let reply = self.exchange(http::Request::post(path).header(CONTENT_TYPE, JSON).body(body)).await?;
        Ok(serde_json::from_str::<Value>(&reply)?["status"].clone())
    }

    pub(super) async fn write(
        &self,
        method: Method,
        path: &str,
        content_type: &'static str,
        body: &Value,
    ) -> Result<String, ApiError> {
        let request = http::Request::builder().method(method).uri(path).header(CONTENT_TYPE, content_type);
        self.exchange(request.body(body.to_string().into_bytes())).await
    }

    /// A connection to a port of a Pod. It works for as long as the second value lives.
    pub async fn port_forward(&self, pod: &Key, port: u16) -> Result<(DuplexStream, Forwarding), ApiError> {
        let pods = kube::Api::<Pod>::namespaced(self.client.read().clone(), &pod.namespace);
        let opened = pods.portforward(&escape(&pod.name), &[port]).await;
        let mut forwarding = Forwarding(opened.map_err(|error| ApiError::transport(&error))?);
        let stream =
            forwarding.0.take_stream(port).ok_or_else(|| ApiError::Transport("no stream".to_owned()))?;
        Ok((stream, forwarding))
    }

    /// Opens a watch, and yields its lines.
    pub(super) async fn watch(
        &self,
        path: &str,
        accept: &'static str,
    ) -> Result<impl Stream<Item = std::io::Result<String>> + use<>, ApiError> {
        let request = http::Request::get(path).header(ACCEPT, accept).body(Vec::new());
        let request = request.map_err(|error| ApiError::transport(&error))?;
        let client = self.client.read().clone();
        let opened = match tokio::time::timeout(self.time_limit, client.request_stream(request)).await {
            Ok(Ok(stream)) => Ok(stream.lines()),
            Ok(Err(kube::Error::Api(status))) => {
                Err(ApiError::refusal(status.code, &serde_json::json!({"message": status.message})))
            }
            Ok(Err(error)) => Err(ApiError::transport(&error)),
            Err(_) => Err(ApiError::TimedOut(self.time_limit)),
        };
        METRICS.count_request("GET", opened.as_ref().map_or_else(ApiError::code, |_| Some(200)));
        opened
    }

    async fn exchange(&self, request: http::Result<http::Request<Vec<u8>>>) -> Result<String, ApiError> {
        let request = request.map_err(|error| ApiError::transport(&error))?;
        if let Some(limiter) = &self.limiter {
            limiter.turn().await;
        }
        if request.method() != Method::GET && Tenure::forbids_writes() {
            return Err(ApiError::Deposed);
        }
        let client = self.client.read().clone();
        let (method, mut code) = (request.method().clone(), None);
        let exchange = async {
            let reply =
                client.send(request.map(Into::into)).await.map_err(|error| ApiError::transport(&error))?;
            let status = reply.status();
            code = Some(status.as_u16());
            let body = Limited::new(reply.into_body(), MAX_REPLY_BYTES).collect().await;
            let body = body.map_err(|error| ApiError::transport(&*error))?.to_bytes();
            if status.is_success() {
                String::from_utf8(body.into()).map_err(|error| ApiError::transport(&error))
            } else {
                Err(ApiError::refusal(status.as_u16(), &serde_json::from_slice(&body).unwrap_or_default()))
            }
        };
        let result = tokio::time::timeout(self.time_limit, exchange).await;
        METRICS.count_request(method.as_str(), code);
        result.map_err(|_| ApiError::TimedOut(self.time_limit))?
    }
}

/// The parser's own message quotes the file, which holds credentials.
fn without_contents(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::ReadConfig(cause, _) => cause.into(),
        KubeconfigError::Parse(cause) => match cause.location() {
            Some(place) => anyhow::anyhow!("line {} is not valid in a kubeconfig", place.line()),
            None => anyhow::anyhow!("it is not a valid kubeconfig"),
        },
        KubeconfigError::LoadCertificateAuthority(_) | KubeconfigError::ParseCertificates(_) => {
            anyhow::anyhow!("the kubeconfig's certificate authority cannot be read")
        }
        other => anyhow::anyhow!("{other}"),
    }
}

fn build_client(mut config: kube::Config) -> Result<kube::Client, ApiError> {
    // kube would repeat any verb for minutes. Retrying is the reconcile loop's decision.
    config.default_retry = false;
    config
        .headers
        .push((USER_AGENT, HeaderValue::from_static(concat!("capstan/", env!("CARGO_PKG_VERSION")))));
    kube::Client::try_from(config).map_err(|error| ApiError::transport(&error))
}

/// Escapes text for a path segment or a query value.
pub(super) fn escape(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

/// An empty namespace means all of them, or a cluster-scoped kind.
pub(super) fn collection_path(kind: &Kind, namespace: &str) -> String {
    let root = if kind.group.is_empty() { "api" } else { "apis" };
    let scope =
        if namespace.is_empty() { String::new() } else { format!("/namespaces/{}", escape(namespace)) };
    format!("/{root}/{}{scope}/{}", kind.api_version(), kind.plural)
}

pub(super) fn object_path(kind: &Kind, key: &Key) -> Result<String, ApiError> {
    // Each of these would address the whole collection, or something outside it.
    if matches!(key.name.as_str(), "" | "." | "..") || key.name.contains('/') {
        return Err(ApiError::BadName(key.name.clone()));
    }
    Ok(format!("{}/{}", collection_path(kind, &key.namespace), escape(&key.name)))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;
    use crate::api::Resource;

    #[test]
    fn a_name_cannot_address_anything_but_one_object() {
        let path = |name| object_path(&Secret::KIND, &Key::new("a", name)).ok();
        assert_eq!(path("b").unwrap(), "/api/v1/namespaces/a/secrets/b");
        assert_eq!(path("b?watch=1").unwrap(), "/api/v1/namespaces/a/secrets/b%3Fwatch%3D1");
        for name in ["", ".", "..", "../../other/secrets/b"] {
            assert_eq!(path(name), None);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_whose_turn_comes_after_the_tenure_is_not_sent() {
        let config = kube::Config::new("http://127.0.0.1:1".parse().unwrap());
        let rate = Rate { per_second: 0.1, burst: 1 };
        let server = Server::new(config, Duration::from_secs(1)).unwrap().limited_to(rate);
        server.limiter.as_ref().unwrap().turn().await;
        let tenure = Tenure::default();
        tenure.set_end(tokio::time::Instant::now() + Duration::from_secs(9));
        let result = tenure.guard(server.write(Method::POST, "/", JSON, &Value::Null)).await;
        assert!(matches!(result, Err(ApiError::Deposed)), "{result:?}");
    }
}
