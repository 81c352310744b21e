//! A small JSON client for the sandbox's own API servers, etcd members and health endpoints.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_runtime::client_config;
use futures::{AsyncBufReadExt, Stream, StreamExt};
use http::header::CONTENT_TYPE;
use http::{Method, Request};
use kube::Config;
use kube::config::Kubeconfig;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::process::POLL;

const REQUEST_LIMIT: Duration = Duration::from_secs(30);
const WATCH_SECONDS: u32 = 600;

#[derive(Clone)]
pub(super) struct Client(kube::Client);

impl Client {
    pub fn new(mut config: Config) -> Result<Self> {
        // The user's proxy cannot reach this computer's loopback addresses. Retries are left to the callers.
        config.proxy_url = None;
        config.default_retry = false;
        Ok(Self(config.try_into()?))
    }

    pub async fn from_kubeconfig(path: &Path) -> Result<Self> {
        Self::of(Kubeconfig::read_from(path)?).await
    }

    /// A client with the kubeconfig's credentials, for another address of the same cluster.
    pub async fn redirected(path: &Path, server: &str) -> Result<Self> {
        let mut kubeconfig = Kubeconfig::read_from(path)?;
        for cluster in kubeconfig.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
            cluster.server = Some(server.to_owned());
        }
        Self::of(kubeconfig).await
    }

    /// `ca_pem` is the CA to trust. `user` has the format of a kubeconfig's `user` entry.
    pub async fn with_credentials(server: &str, ca_pem: &str, user: Value) -> Result<Self> {
        let cluster = json!({"server": server, "certificate-authority-data": BASE64_STANDARD.encode(ca_pem)});
        Self::of(serde_json::from_value(json!({
            "clusters": [{"name": "only", "cluster": cluster}],
            "users": [{"name": "only", "user": user}],
            "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
            "current-context": "only",
        }))?)
        .await
    }

    async fn of(kubeconfig: Kubeconfig) -> Result<Self> {
        Self::new(client_config::of_context(&kubeconfig, None)?)
    }

    /// Succeeds if the server says that it is ready.
    pub async fn ready(&self) -> Result<()> {
        self.send(Request::get("/readyz").body(Vec::new())?).await.map(drop)
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.send(Request::get(path).body(Vec::new())?).await?)?)
    }

    pub async fn create(&self, path: &str, object: &Value) -> Result<Value> {
        self.write(Method::POST, path, "application/json", object).await
    }

    pub async fn patch(&self, path: &str, patch: &Value) -> Result<Value> {
        self.write(Method::PATCH, path, "application/strategic-merge-patch+json", patch).await
    }

    pub async fn delete(&self, path: &str, options: &Value) -> Result<Value> {
        self.write(Method::DELETE, path, "application/json", options).await
    }

    /// Watches a list from the resource version `version`, until the server ends the watch. `query` must already
    /// contain a `?`.
    pub async fn watch(&self, query: &str, version: &str) -> Result<impl Stream<Item = Result<Value>>> {
        let path = format!("{query}&watch=true&timeoutSeconds={WATCH_SECONDS}&resourceVersion={version}");
        let lines =
            with_time_limit(self.0.request_stream(Request::get(path).body(Vec::new())?)).await?.lines();
        Ok(lines.map(|line| {
            let event: Value = serde_json::from_str(&line?)?;
            ensure!(event["type"] != "ERROR", "{}", text(&event["object"]["message"]));
            Ok(event)
        }))
    }

    /// Server-side apply.
    pub async fn apply(&self, path: &str, object: &Value) -> Result<Value> {
        let path = format!("{path}?fieldManager=capstan-sandbox&force=true");
        self.write(Method::PATCH, &path, "application/apply-patch+yaml", object).await
    }

    async fn write(&self, method: Method, path: &str, content_type: &str, body: &Value) -> Result<Value> {
        let request = Request::builder().method(method).uri(path).header(CONTENT_TYPE, content_type);
        Ok(serde_json::from_str(&self.send(request.body(serde_json::to_vec(body)?)?).await?)?)
    }

    async fn send(&self, request: Request<Vec<u8>>) -> Result<String> {
        with_time_limit(self.0.request_text(request)).await
    }
}

/// The `cluster` of a kubeconfig that has only one.
pub(super) fn cluster_of(kubeconfig: &Path) -> Result<Value> {
    Ok(json!(Kubeconfig::read_from(kubeconfig)?)["clusters"][0]["cluster"].take())
}

async fn with_time_limit<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(REQUEST_LIMIT, request).await.context("the server did not answer")? {
        Err(kube::Error::Api(status)) => Err(anyhow!("{}", status.message)),
        // Only the root cause is kept, because the errors that wrap it repeat its text.
        other => other.map_err(|error| anyhow!("{}", anyhow::Error::from(error).root_cause())),
    }
}

/// Retries a request that is expected to fail for a while, for up to [`REQUEST_LIMIT`].
pub(super) async fn with_retries<T>(request: impl AsyncFn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + REQUEST_LIMIT;
    loop {
        match request().await {
            Err(_) if Instant::now() < deadline => tokio::time::sleep(2 * POLL).await,
            result => return result,
        }
    }
}

/// The entry of `status.conditions` with the given type, or null.
pub(super) fn condition<'a>(object: &'a Value, r#type: &str) -> &'a Value {
    items(&object["status"]["conditions"])
        .find(|condition| condition["type"] == r#type)
        .unwrap_or(&Value::Null)
}

/// The items of a list that may be missing.
pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A string that may be missing.
pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
