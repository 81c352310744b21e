//! Sends object_store's requests through Capstan's own HTTP client, which limits each reply and follows no redirect.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use capstan_runtime::HttpsClient;
use http::StatusCode;
use http_body_util::BodyExt;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use parking_lot::Mutex;

use crate::{Failure, Reason};

/// Data is read in ranges of this size, so that no reply is longer.
pub(crate) const MAX_REPLY_BYTES: usize = 4 << 20;
/// One request carries 5 MiB at most.
const REQUEST_TIME_LIMIT: Duration = Duration::from_secs(120);
const MAX_CODE_BYTES: usize = 64;

#[derive(Clone)]
pub(crate) struct Transport {
    client: Arc<HttpsClient>,
    /// Why the latest request failed. object_store's own errors quote the whole reply, which comes from an address that a
    /// tenant has chosen, and which differs each time.
    last_failure: Arc<Mutex<Option<Failure>>>,
}

impl Transport {
    pub(crate) fn new(client: HttpsClient) -> Self {
        Self { client: Arc::new(client), last_failure: Arc::default() }
    }

    pub(crate) fn take_failure(&self) -> Option<Failure> {
        self.last_failure.lock().take()
    }

    async fn send(&self, request: HttpRequest) -> Result<http::Response<Vec<u8>>, Failure> {
        let unreachable = |cause: &dyn fmt::Display| {
            Failure::new(Reason::StoreUnreachable, format!("The store cannot be reached: {cause}"))
        };
        let (head, body) = request.into_parts();
        let body = body.collect().await.map_err(|error| unreachable(&error))?.to_bytes();
        let reply = self.client.send(http::Request::from_parts(head, body), MAX_REPLY_BYTES);
        match tokio::time::timeout(REQUEST_TIME_LIMIT, reply).await {
            Ok(reply) => reply.map_err(|error| unreachable(&error)),
            Err(_) => Err(unreachable(&"no reply in time")),
        }
    }
}

fn refusal(status: StatusCode, body: &[u8]) -> Failure {
    let body = String::from_utf8_lossy(body);
    let code =
        body.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>")).map(|(code, _)| code);
    let code =
        code.filter(|it| it.len() <= MAX_CODE_BYTES && it.bytes().all(|byte| byte.is_ascii_alphanumeric()));
    let answer = format!("{} {}", status.as_u16(), code.or(status.canonical_reason()).unwrap_or_default());
    if status == StatusCode::INSUFFICIENT_STORAGE || code.is_some_and(|it| it.ends_with("QuotaExceeded")) {
        Failure::new(Reason::StoreFull, format!("The store is full: it answers {answer}"))
    } else {
        Failure::new(Reason::StoreRefused, format!("The store answers {answer}"))
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let reply = self.send(request).await;
        *self.last_failure.lock() = match &reply {
            Ok(reply) => (!reply.status().is_success()).then(|| refusal(reply.status(), reply.body())),
            Err(failure) => Some(failure.clone()),
        };
        reply
            .map(|reply| reply.map(Into::into))
            .map_err(|failure| HttpError::new(HttpErrorKind::Interrupted, failure))
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Transport")
    }
}
