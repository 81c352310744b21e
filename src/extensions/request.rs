//! One request to one handler, and the checks of its reply.

use std::sync::Arc;
use std::time::{Duration, Instant};

use capstan_api::hooks::{self, Hook};
use capstan_limits::{Slot, weight};
use capstan_runtime::telemetry::METRICS;
use capstan_runtime::{ApiError, LeaseFence, Wait, WaitingFor};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Handler;
use crate::endpoint::{Endpoints, MAX_QUEUED_BYTES};

pub(crate) const MAX_REPLY_BYTES: usize = 4 << 20;
/// How much of an extension's message goes into a condition.
const MAX_MESSAGE_BYTES: usize = 512;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);

/// A reply whose status is Success.
pub(crate) struct Reply {
    /// The whole reply, as JSON.
    pub body: String,
    pub message: String,
    /// Set if the handler blocks, and wants to be called again after this time.
    pub retry_after: Option<Duration>,
}

/// The fields that every reply may have.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CommonFields {
    status: String,
    message: Option<String>,
    retry_after_seconds: Option<i64>,
}

/// A request that is ready to be sent.
pub(crate) struct Request {
    endpoints: Arc<Endpoints>,
    handler: Handler,
    body: Vec<u8>,
}

impl Request {
    /// `fields` are the hook's own fields.
    pub(crate) fn new(endpoints: &Arc<Endpoints>, handler: &Handler, mut fields: Value) -> Self {
        fields["apiVersion"] = hooks::API_VERSION.into();
        fields["kind"] = format!("{}Request", handler.hook).into();
        if !handler.settings.is_empty() {
            fields["settings"] = json!(handler.settings);
        }
        Self { endpoints: endpoints.clone(), handler: handler.clone(), body: fields.to_string().into_bytes() }
    }

    /// Waits for a turn at the extension, and sends the request. The turn lasts until the [`Slot`] is dropped. The error's
    /// message is a sentence that names the handler.
    pub(crate) async fn send(self, fence: &LeaseFence) -> Result<(Reply, Slot), Wait> {
        let Self { endpoints, handler, body } = self;
        let failed = |problem: String| {
            Wait::new(WaitingFor::Extension, format!("{} failed: {}", handler.title(), clipped(&problem)))
        };
        let endpoint = endpoints.of(&handler.config);
        let queued = endpoint.queued_bytes.try_take(&handler.namespace, body.len());
        let Some(_queued) = queued.filter(|_| body.len() <= MAX_QUEUED_BYTES / 2) else {
            return Err(failed("the requests that wait for the extension are too large".to_owned()));
        };
        let turn = endpoint.calls.take(&handler.namespace, 1).await;
        fence.check().map_err(|wait| failed(wait.message))?;
        let (body, fields) = match exchange(&endpoints, &handler, body).await {
            Ok(reply) => reply,
            Err(problem) if handler.ignores_failure => {
                tracing::warn!(
                    error = failed(problem).message,
                    "ignored a failure, as the handler's failurePolicy says"
                );
                return Ok((
                    Reply { body: "{}".to_owned(), message: String::new(), retry_after: None },
                    turn,
                ));
            }
            Err(problem) => return Err(failed(problem)),
        };
        let message = clipped(&fields.message.unwrap_or_default());
        match fields.status.as_str() {
            "Success" => {
                let seconds = fields.retry_after_seconds.filter(|seconds| *seconds > 0);
                let retry_after =
                    seconds.map(|it| Duration::from_secs(it.unsigned_abs()).min(LONGEST_RETRY_AFTER));
                Ok((Reply { body, message, retry_after }, turn))
            }
            // This is the validator's verdict, and no outage.
            "Failure" if handler.hook == Hook::ValidateTopology => Err(Wait::new(
                WaitingFor::ValidSpec,
                format!("{} refuses the topology: {message}", handler.title()),
            )),
            "Failure" if message.is_empty() => Err(failed("it gives no message".to_owned())),
            "Failure" => Err(failed(message)),
            _ => Err(failed("the reply's status is neither Success nor Failure".to_owned())),
        }
    }
}

/// Fails if there is no reply that can be decoded. These are the failures that `failurePolicy` is about.
async fn exchange(
    endpoints: &Endpoints,
    handler: &Handler,
    body: Vec<u8>,
) -> Result<(String, CommonFields), String> {
    let connection = endpoints.connect(&handler.config).await.map_err(|error| format!("{error:#}"))?;
    let (hook, path, started) = (handler.hook.to_string(), path(handler), Instant::now());
    let sending = connection.client.post(&path, body, MAX_REPLY_BYTES);
    let sent = tokio::time::timeout(handler.timeout, sending)
        .await
        .unwrap_or(Err(ApiError::TimedOut(handler.timeout)));
    let code = sent.as_ref().map_or_else(|_| "<error>".to_owned(), |(code, _)| code.as_u16().to_string());
    let reply = match sent {
        Ok((StatusCode::OK, body)) => decode(body),
        Ok((code, body)) => Err(format!("it answers {code}: {}", String::from_utf8_lossy(&body).trim())),
        Err(ApiError::TooLarge) => Err(format!("the reply is larger than {} MiB", MAX_REPLY_BYTES >> 20)),
        Err(error) => Err(format!("the extension cannot be reached: {error}")),
    };
    let status = reply.as_ref().map(|(_, fields)| fields.status.as_str());
    let status = status.ok().filter(|status| ["Success", "Failure"].contains(status)).unwrap_or("Unknown");
    let target = [
        ("host", connection.host.as_str()),
        ("group", hooks::GROUP),
        ("version", hooks::VERSION),
        ("hook", &hook),
    ];
    METRICS.count_extension_call(target, [("code", &code), ("status", status)], started.elapsed());
    reply
}

fn path(handler: &Handler) -> String {
    let mut path = format!("/{}/{}", hooks::API_VERSION, handler.hook);
    if handler.hook != Hook::Discovery {
        path = format!("{path}/{}", handler.name.split('.').next().unwrap_or_default());
    }
    format!("{}?timeout={}s", path.to_lowercase(), handler.timeout.as_secs())
}

/// The parser's message is dropped, because it could quote a secret.
fn decode(body: Vec<u8>) -> Result<(String, CommonFields), String> {
    const MALFORMED: &str = "the reply is not the JSON that the hook specifies";
    let body = String::from_utf8(body).map_err(|_| MALFORMED)?;
    let size = weight::of_json(&body);
    if size > weight::MAX_OBJECT_BYTES {
        return Err(format!("the reply {}", weight::excess(size, weight::MAX_OBJECT_BYTES)));
    }
    let fields: CommonFields = serde_json::from_str(&body).map_err(|_| MALFORMED)?;
    Ok((body, fields))
}

fn clipped(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)].replace(char::is_control, " ")
}
