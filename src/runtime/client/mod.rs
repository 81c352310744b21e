//! Requests to one API server: URLs, credentials, and time and size limits.

pub mod config;
mod dialer;
mod discovery;
mod dry_run;
mod error;
mod https;
mod json_stream;
mod pages;
mod port_forward;
mod proxy;
mod rate;
pub(crate) mod redact;
mod request;
mod streaming_list;
mod workload;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use capstan_limits::weight;
use capstan_meta::names::group;
use capstan_meta::{Key, Kind};
use http::header::{ACCEPT, CONTENT_TYPE, RETRY_AFTER};
use http::{Method, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;
use tower::ServiceExt;

pub(crate) use self::dialer::Body;
use self::dialer::{Client, Dialer, Protocol, Service};
pub use self::discovery::ServedKind;
pub use self::dry_run::dry_run;
pub use self::error::ApiError;
pub use self::https::HttpsClient;
pub(crate) use self::json_stream::JsonStream;
pub use self::pages::{MetadataOnly, Pages};
pub use self::port_forward::Forwarding;
use self::rate::Limiter;
pub use self::rate::{Rate, parse_qps};
pub use self::request::{Filter, list_request};
use self::request::{HttpRequest as Request, object_path};
pub(crate) use self::request::{Mutation, watch_request};
pub(crate) use self::streaming_list::{Streamed, WatchEvent, streaming_list};
pub use self::workload::{Credentials, WorkloadTransport};
use crate::fence::LeaseFence;
use crate::telemetry::METRICS;

pub const JSON: &str = "application/json";
/// A server that does not know this form may send whole objects.
pub const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
/// [`METADATA_LIST`], for a watch.
pub(crate) const METADATA: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const MAX_REPLY_BYTES: usize = 128 << 20;
/// This is lower because a tenant may control a workload cluster's server, and many such requests can be in flight.
const MAX_WORKLOAD_REPLY_BYTES: usize = 4 << 20;
/// A refusal may quote the object more than once.
const MAX_REFUSAL_BYTES: usize = 8 << 20;

/// A TokenReview or a SubjectAccessReview. It is sent as a create, but stores nothing.
#[derive(Clone, Copy)]
pub enum Review {
    Token,
    Access,
}

/// A client for the management cluster, or for one workload cluster. Clones share their connections.
#[derive(Clone)]
pub struct ApiClient {
    dialer: Arc<Mutex<Dialer>>,
    time_limit: Duration,
    limiter: Option<Arc<Limiter>>,
    workload: Option<Arc<WorkloadTransport>>,
}

impl ApiClient {
    /// Finds the server as kubectl does, or else from inside a Pod. Also returns the context's namespace.
    pub async fn locate(kubeconfig: Option<&Path>, context: Option<&str>) -> anyhow::Result<(Self, String)> {
        let found = config::read(kubeconfig).and_then(|file| config::of_context(&file, context));
        let config = match (kubeconfig, context) {
            (Some(path), _) => found.with_context(|| format!("reading {}", path.display()))?,
            (None, Some(_)) => found?,
            (None, None) => (found.ok().or_else(|| kube::Config::incluster().ok()))
                .context("found no usable kubeconfig: pass --kubeconfig, or set KUBECONFIG")?,
        };
        let namespace = config.default_namespace.clone();
        Ok((Self::new(config, Duration::from_secs(30))?, namespace))
    }

    pub fn new(config: kube::Config, time_limit: Duration) -> Result<Self, ApiError> {
        let dialer = Arc::new(Mutex::new(Dialer::new(config, Protocol::Http1)?));
        Ok(Self { dialer, time_limit, limiter: None, workload: None })
    }

    /// A client for a workload cluster. The caller must probe the cluster, and call [`Self::disconnect`] when a probe
    /// fails.
    pub fn of_workload(
        config: kube::Config,
        time_limit: Duration,
        workload: Arc<WorkloadTransport>,
    ) -> Result<Self, ApiError> {
        let dialer = Arc::new(Mutex::new(Dialer::new(config, Protocol::Http2)?));
        Ok(Self { dialer, time_limit, limiter: None, workload: Some(workload) })
    }

    pub(crate) fn workload(&self) -> Option<&WorkloadTransport> {
        self.workload.as_deref()
    }

    /// A client for the same server with a rate limit, which its clones share. Watches do not count.
    pub fn limited_to(&self, rate: Rate) -> Self {
        Self { limiter: Some(Arc::new(Limiter::new(rate))), ..self.clone() }
    }

    /// Later requests use `config`. Open watches carry on.
    pub fn reconfigure(&self, config: kube::Config) -> Result<(), ApiError> {
        self.dialer.lock().reconfigure(config)
    }

    /// Ends a workload cluster's requests and watches, and fails new ones until [`crate::Cache::resume`].
    pub fn disconnect(&self) {
        if let Some(workload) = self.workload() {
            workload.set_disconnected(true);
            // The connection may be dead, or lead to the one unhealthy server behind a load balancer.
            self.dialer.lock().close_connections();
        }
    }

    /// A read that bypasses the rate limit and the queue, and is sent even while the client is disconnected.
    pub async fn probe(&self, path: &str, accept: &'static str) -> Result<(), ApiError> {
        let request = get_request(path, accept)?;
        let attempt = |client| self.round_trip(client, request.clone(), MAX_REPLY_BYTES, None);
        self.with_credential_retry(Dialer::client, attempt).await.map(drop)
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
        self.read_at_most(path, accept, MAX_REPLY_BYTES).await
    }

    /// Fails with [`ApiError::TooLarge`] as soon as the reply is longer. For a list, use [`crate::Pages`].
    pub async fn read_at_most(
        &self,
        path: &str,
        accept: &'static str,
        max_bytes: usize,
    ) -> Result<String, ApiError> {
        self.exchange(get_request(path, accept)?, max_bytes, None).await
    }

    /// Sends a review, and returns its `status`, which has the answer.
    pub async fn review(&self, review: Review, spec: Value) -> Result<Value, ApiError> {
        let path = match review {
            Review::Token => "/apis/authentication.k8s.io/v1/tokenreviews",
            Review::Access => "/apis/authorization.k8s.io/v1/subjectaccessreviews",
        };
        let body = serde_json::json!({"spec": spec}).to_string().into_bytes();
        let request = http::Request::post(path).header(CONTENT_TYPE, JSON).body(body)?;
        let reply = self.exchange(request, MAX_REPLY_BYTES, None).await?;
        Ok(serde_json::from_str::<Value>(&reply)?["status"].clone())
    }

    /// The fence is checked after any wait for the rate limit, just before the request is sent.
    pub(crate) async fn write(&self, fence: &LeaseFence, mutation: Mutation<'_>) -> Result<String, ApiError> {
        let Mutation { request, body } = mutation;
        // No ClusterClass patch puts a variable, which may be a secret, into Cluster API's core kinds. The values in
        // their webhooks' messages are useful, so they are not redacted.
        let may_quote_values = request.uri().path().starts_with(&format!("/apis/{}/", group::CORE));
        let reply = self.exchange(request, MAX_REPLY_BYTES, Some(fence)).await;
        if may_quote_values { reply } else { reply.map_err(|error| error.without_text_of(body)) }
    }

    pub(crate) async fn watch(&self, path: &str, accept: &'static str) -> Result<JsonStream, ApiError> {
        let request = get_request(path, accept)?;
        let open = |client: Client| async {
            let body = send(&client, request.clone(), self.max_refusal_bytes()).await?.into_body();
            Ok(JsonStream::new(body, client))
        };
        // Both attempts share one time limit, because the watch's store counts as synced meanwhile.
        self.with_timeout(self.with_credential_retry(Dialer::client, open)).await
    }

    async fn wait_for_rate_limit(&self, path: &str) {
        if let Some(limiter) = &self.limiter {
            limiter.acquire(namespace_in(path)).await;
        }
    }

    /// `fence` is `None` only for a request that stores nothing.
    async fn exchange(
        &self,
        request: Request,
        max_bytes: usize,
        fence: Option<&LeaseFence>,
    ) -> Result<String, ApiError> {
        let paced = async {
            self.wait_for_rate_limit(request.uri().path()).await;
            self.with_credential_retry(Dialer::client, |client| {
                self.round_trip(client, request.clone(), max_bytes, fence)
            })
            .await
        };
        match &self.workload {
            // Boxed, so that the future of every request does not reserve space for `paced` twice.
            Some(workload) => Box::pin(workload.admit(paced)).await,
            None => paced.await,
        }
    }

    /// Tries once more after a 401, if there are newer credentials. That is safe, because the server has not acted on
    /// the first attempt.
    async fn with_credential_retry<T, Sending: Future<Output = Result<T, ApiError>>>(
        &self,
        dial: fn(&mut Dialer) -> Result<Client, ApiError>,
        attempt: impl Fn(Client) -> Sending,
    ) -> Result<T, ApiError> {
        // Boxed, so that each cluster's tasks reserve no space for a request while they sleep.
        let attempt = |client: Client| Box::pin(attempt(client));
        let dial = || {
            let mut dialer = self.dialer.lock();
            dial(&mut dialer).map(|client| (client, dialer.config_generation))
        };
        let (client, config_generation) = dial()?;
        let (refusal, workload) = match (attempt(client).await, &self.workload) {
            (Err(error), Some(workload)) if error.code() == Some(401) => (error, workload),
            (result, _) => return result,
        };
        // Credentials that arrived during the attempt may be out of date too, so their source is always asked.
        _ = tokio::time::timeout(self.time_limit, workload.credentials.renew(self, Instant::now())).await;
        match dial()? {
            (client, newest) if newest != config_generation => attempt(client).await,
            _ => Err(refusal),
        }
    }

    async fn round_trip(
        &self,
        client: Client,
        request: Request,
        max_bytes: usize,
        fence: Option<&LeaseFence>,
    ) -> Result<String, ApiError> {
        if fence.is_some_and(|fence| !fence.is_open()) {
            return Err(ApiError::NotLeader);
        }
        let max_bytes =
            if self.workload.is_some() { max_bytes.min(MAX_WORKLOAD_REPLY_BYTES) } else { max_bytes };
        let body = self
            .with_timeout(async {
                collect(send(&client, request, self.max_refusal_bytes()).await?.into_body(), max_bytes).await
            })
            .await?;
        String::from_utf8(body).map_err(|error| ApiError::transport(&error))
    }

    fn max_refusal_bytes(&self) -> usize {
        if self.workload.is_some() { MAX_WORKLOAD_REPLY_BYTES } else { MAX_REFUSAL_BYTES }
    }

    async fn with_timeout<T>(&self, work: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
        tokio::time::timeout(self.time_limit, work).await.map_err(|_| ApiError::TimedOut(self.time_limit))?
    }
}

fn get_request(path: &str, accept: &'static str) -> Result<Request, ApiError> {
    Ok(http::Request::get(path).header(ACCEPT, accept).body(Vec::new())?)
}

/// Counts a request when it is dropped, so that a cancelled request counts too.
struct RequestCounter {
    method: Method,
    code: Option<u16>,
}

impl Drop for RequestCounter {
    fn drop(&mut self) {
        METRICS.count_request(self.method.as_str(), self.code);
    }
}

/// Sends one request. A reply with an error status becomes an [`ApiError`].
async fn send(
    service: &Service,
    request: Request,
    max_refusal_bytes: usize,
) -> Result<http::Response<Body>, ApiError> {
    let mut counter = RequestCounter { method: request.method().clone(), code: None };
    let reply = service.clone().oneshot(request.map(Into::into)).await?;
    let status = reply.status();
    counter.code = Some(status.as_u16());
    if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(reply);
    }
    let delay: Option<u64> =
        reply.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let body = match collect(reply.into_body(), max_refusal_bytes).await {
        Err(ApiError::TooLarge) => String::new(),
        body => String::from_utf8(body?).unwrap_or_default(),
    };
    // A refusal has a cause for each invalid item of a list. If they are too many to decode, only the status code is
    // reported.
    let body = if weight::of_json(&body) <= weight::MAX_OBJECT_BYTES { body.as_str() } else { "" };
    Err(ApiError::refusal_with_delay(status.as_u16(), &serde_json::from_str(body).unwrap_or_default(), delay))
}

async fn collect(body: Body, max_bytes: usize) -> Result<Vec<u8>, ApiError> {
    match Limited::new(body, max_bytes).collect().await {
        Ok(collected) => Ok(collected.to_bytes().into()),
        Err(error) if error.is::<LengthLimitError>() => Err(ApiError::TooLarge),
        Err(error) => Err(ApiError::transport(&*error)),
    }
}

/// The namespace in a request's path, or an empty string if there is none.
fn namespace_in(path: &str) -> &str {
    path.split('/').skip_while(|segment| *segment != "namespaces").nth(1).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use capstan_meta::Resource;
    use k8s_openapi::api::core::v1::Secret;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_write_that_the_rate_limit_delays_past_the_end_of_the_lease_is_not_sent() {
        let config = kube::Config::new("http://127.0.0.1:1".parse().unwrap());
        let rate = Rate { per_second: 0.1, burst: 1 };
        let client = ApiClient::new(config, Duration::from_secs(1)).unwrap().limited_to(rate);
        client.limiter.as_ref().unwrap().acquire("").await;
        let fence = LeaseFence::default();
        fence.open_until(Instant::now() + Duration::from_secs(9));
        let create = Mutation::create(&Secret::KIND, "", &Default::default(), &Value::Null).unwrap();
        let result = client.write(&fence, create).await;
        assert!(matches!(result, Err(ApiError::NotLeader)), "{result:?}");
    }
}
