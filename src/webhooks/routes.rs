//! The HTTP routes. They limit, queue and count each POST, and hand its body to the rules.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use capstan_api::conversion;
use capstan_runtime::telemetry::METRICS;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use hyper::body::Body;
use serde::Deserialize;
use tokio::time::Instant;

use crate::admission::HOOKS;
use crate::{guard, queue, size};

/// An AdmissionReview contains an object twice, old and new, and the API server accepts up to 3 MiB for an object. A
/// ConversionReview is smaller, because the API server converts the objects of a list one at a time.
const MAX_BODY_BYTES: usize = 7 << 20;

/// Takes a path and a body, and returns the reply, or `None` if the path is unknown. It may block the thread.
type Rules = Arc<dyn Fn(&str, &str) -> Option<String> + Send + Sync>;

pub(super) fn routes(rules: impl Fn(&str, &str) -> Option<String> + Send + Sync + 'static) -> Router {
    let rules: Rules = Arc::new(rules);
    Router::new()
        .route("/{hook}", post(answer).with_state(rules))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(from_fn(refuse_large_content_length))
        .layer(from_fn(count))
}

/// Records the request in the metrics.
async fn count(request: Request, next: Next) -> Response {
    // Only known paths are counted, so that a caller cannot create metric labels.
    let mut paths = [conversion::PATH, guard::PATH]
        .map(str::to_owned)
        .into_iter()
        .chain(HOOKS.iter().map(|hook| hook.path()));
    let hook = paths.find(|path| path == request.uri().path());
    let started = Instant::now();
    let reply = next.run(request).await;
    if let Some(path) = hook {
        METRICS.count_webhook(&path, reply.status().as_u16(), started.elapsed());
    }
    reply
}

/// Refuses a request whose Content-Length is too large. `DefaultBodyLimit` alone would first read up to the limit.
async fn refuse_large_content_length(request: Request, next: Next) -> Response {
    if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
        let message = format!("the body is over {} MiB\n", MAX_BODY_BYTES >> 20);
        return (StatusCode::PAYLOAD_TOO_LARGE, message).into_response();
    }
    next.run(request).await
}

async fn answer(State(rules): State<Rules>, request: Request) -> Response {
    let (arrival, path) = (Instant::now(), request.uri().path().to_owned());
    let announced = request.body().size_hint().exact().and_then(|length| usize::try_from(length).ok());
    let body_permit = queue::reserve_body_memory(announced.unwrap_or(MAX_BODY_BYTES)).await;
    let review = match Bytes::from_request(request, &()).await.map(|body| String::from_utf8(body.into())) {
        Ok(Ok(review)) => review,
        Ok(Err(_)) => return (StatusCode::BAD_REQUEST, "the body is not UTF-8\n").into_response(),
        Err(rejection) => return rejection.into_response(),
    };
    let namespace = if body_permit.is_some() {
        capstan_limits::blocking(|| namespace_of(&review))
    } else {
        namespace_of(&review)
    };

    // A failed conversion breaks a list or a watch for every namespace. So a conversion always waits, however long the
    // queue is.
    let (queue, namespace_slot) = if path == conversion::PATH {
        (&*queue::CONVERSIONS, None)
    } else if let Some(namespace_slot) = queue::reserve_for_namespace(&namespace, review.len()) {
        (&*queue::ADMISSIONS, Some(namespace_slot))
    } else {
        let limit = queue::MAX_BODY_BYTES_PER_NAMESPACE >> 20;
        let message = format!(
            "the requests of this namespace that are waiting exceed the limit of {limit} MiB: try again"
        );
        return json_reply(size::refusal(&review, 429, &message).to_string());
    };
    let (slot, budget) = queue.enter(&namespace, arrival).await;

    // The rules run on their own thread, so that a large object delays no other request and no Lease renewal. That
    // thread owns the permits, because it keeps running if the client disconnects.
    let work = move || {
        let _permits = (body_permit, namespace_slot, slot);
        catch_unwind(AssertUnwindSafe(|| budget.sync_scope(|| rules(&path, &review)))).unwrap_or_else(|_| {
            let message = "a fault in Capstan stopped this check: see the manager's log";
            Some(size::refusal(&review, 500, message).to_string())
        })
    };
    match tokio::task::spawn_blocking(work).await {
        Ok(Some(reply)) => json_reply(reply),
        Ok(None) => (StatusCode::NOT_FOUND, "no webhook has this path\n").into_response(),
        Err(_) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    }
}

fn json_reply(reply: String) -> Response {
    ([(CONTENT_TYPE, "application/json")], reply).into_response()
}

/// The namespace of an AdmissionReview, or of the first object in a ConversionReview. Empty if there is none.
fn namespace_of(review: &str) -> String {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Review {
        request: Inner,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Inner {
        namespace: String,
        objects: Vec<Object>,
    }
    #[derive(Deserialize)]
    struct Object {
        metadata: Metadata,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Metadata {
        namespace: String,
    }
    let Review { request } = serde_json::from_str(review).unwrap_or_default();
    request.objects.into_iter().next().map_or(request.namespace, |object| object.metadata.namespace)
}

#[cfg(test)]
mod tests {
    use axum::body::{Body, to_bytes};
    use hyper::service::Service;
    use hyper_util::service::TowerToHyperService;
    use serde_json::{Value, json};

    use super::*;

    static GATE: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

    async fn send(method: &str, path: &str, body: Body) -> (u16, Value) {
        let routes = TowerToHyperService::new(routes(|path, body| match path {
            "/length" => Some(body.len().to_string()),
            "/slow" => {
                drop(GATE.lock());
                Some("{}".to_owned())
            }
            "/faulty" => panic!("a fault"),
            _ => None,
        }));
        let reply =
            routes.call(Request::builder().method(method).uri(path).body(body).unwrap()).await.unwrap();
        let (code, body) = (reply.status().as_u16(), to_bytes(reply.into_body(), usize::MAX).await.unwrap());
        (code, serde_json::from_slice(&body).unwrap_or_default())
    }

    #[tokio::test]
    async fn only_posts_to_a_hook_within_the_size_limit_reach_the_rules() {
        let full = || vec![0; MAX_BODY_BYTES];
        let endless = futures::stream::repeat_with(|| std::io::Result::Ok(vec![0; 1 << 20]));
        assert_eq!(send("POST", "/length?timeout=10s", full().into()).await, (200, MAX_BODY_BYTES.into()));
        assert_eq!(send("POST", "/length", [full(), vec![0]].concat().into()).await.0, 413);
        assert_eq!(send("POST", "/length", Body::from_stream(endless)).await.0, 413);
        assert_eq!(send("POST", "/other", Body::empty()).await.0, 404);
        assert_eq!(send("GET", "/length", Body::empty()).await.0, 405);
    }

    #[test]
    fn a_namespace_with_a_backlog_is_refused_and_holds_up_no_other() {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let review = |namespace: &str| Body::from(json!({"request": {"namespace": namespace}}).to_string());
        let closed = GATE.lock();
        let flood = Vec::from_iter((0..257).map(|_| runtime.spawn(send("POST", "/slow", review("busy")))));
        let (first, _, rest) = runtime.block_on(futures::future::select_all(flood));
        assert_eq!(first.unwrap().1["response"]["status"]["code"], 429);
        assert_eq!(runtime.block_on(send("POST", "/length", review("other"))).0, 200);
        drop(closed);
        let replies = runtime.block_on(futures::future::try_join_all(rest)).unwrap();
        assert!(replies.iter().all(|reply| *reply == (200, json!({}))));
    }

    #[tokio::test]
    async fn a_panic_in_a_rule_refuses_the_request() {
        let (code, reply) = send("POST", "/faulty", r#"{"request": {"uid": "a"}}"#.into()).await;
        let response = &reply["response"];
        assert_eq!((code, &response["uid"], &response["allowed"]), (200, &json!("a"), &json!(false)));
    }
}
