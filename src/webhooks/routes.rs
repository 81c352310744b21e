//! Hands each POST to the rules.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use http::header::CONTENT_TYPE;
use http::{StatusCode, Uri};
use hyper::body::Body;
use serde_json::{Value, json};

use super::admission::HOOKS;
use crate::api::conversion;
use crate::telemetry::METRICS;

/// An AdmissionReview holds an object twice, old and new, and the API server takes up to 3 MiB for one. It converts
/// the objects of a list one at a time.
const MAX_BODY_BYTES: usize = 7 << 20;

/// Answers the review sent to a path, unless the path is unknown. It may block.
type Rules = Arc<dyn Fn(&str, &[u8]) -> Option<Value> + Send + Sync>;

pub(super) fn routes(rules: impl Fn(&str, &[u8]) -> Option<Value> + Send + Sync + 'static) -> Router {
    let rules: Rules = Arc::new(rules);
    Router::new()
        .route("/{hook}", post(answer).with_state(rules))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(from_fn(refuse_announced_excess))
        .layer(from_fn(count))
}

async fn count(request: Request, next: Next) -> Response {
    // A path that a caller made up must not become a label.
    let mut paths = [conversion::PATH.to_owned()].into_iter().chain(HOOKS.iter().map(|hook| hook.path()));
    let hook = paths.find(|path| path == request.uri().path());
    let started = Instant::now();
    let reply = next.run(request).await;
    if let Some(path) = hook {
        METRICS.count_webhook(&path, reply.status().as_u16(), started.elapsed());
    }
    reply
}

/// `DefaultBodyLimit` alone would read up to the limit first.
async fn refuse_announced_excess(request: Request, next: Next) -> Response {
    if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
        let message = format!("the body is over {} MiB\n", MAX_BODY_BYTES >> 20);
        return (StatusCode::PAYLOAD_TOO_LARGE, message).into_response();
    }
    next.run(request).await
}

async fn answer(State(rules): State<Rules>, uri: Uri, body: Bytes) -> Response {
    // On a thread of its own, a large object holds up no other request and no Lease renewal.
    let review = body.clone();
    match tokio::task::spawn_blocking(move || rules(uri.path(), &review)).await {
        Ok(Some(reply)) => json_reply(&reply),
        Ok(None) => (StatusCode::NOT_FOUND, "no webhook has this path\n").into_response(),
        Err(_) => json_reply(&refusal_after_panic(&body)),
    }
}

fn json_reply(reply: &Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], reply.to_string()).into_response()
}

fn refusal_after_panic(body: &[u8]) -> Value {
    let review: Value = serde_json::from_slice(body).unwrap_or_default();
    let status =
        json!({"code": 500, "message": "a fault in Capstan stopped this check: see the manager's log"});
    json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": {"uid": review["request"]["uid"], "allowed": false, "status": status},
    })
}

#[cfg(test)]
mod tests {
    use axum::body::{Body, to_bytes};
    use hyper::service::Service;
    use hyper_util::service::TowerToHyperService;

    use super::*;

    async fn send(method: &str, path: &str, body: Body) -> (u16, Value) {
        let routes = TowerToHyperService::new(routes(|path, body| match path {
            "/length" => Some(body.len().into()),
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

    #[tokio::test]
    async fn a_panic_in_a_rule_refuses_the_request() {
        let (code, reply) = send("POST", "/faulty", r#"{"request": {"uid": "a"}}"#.into()).await;
        let response = &reply["response"];
        assert_eq!((code, &response["uid"], &response["allowed"]), (200, &json!("a"), &json!(false)));
    }
}
