//! The guard is a webhook that refuses requests that would delete a cluster's objects in the wrong order.
//!
//! A finalizer cannot do this. A provider destroys a host as soon as its object has a deletion timestamp, and the
//! garbage collector and the namespace controller set that timestamp without asking the owner's controller.
//! `charts/capstan/files/guard.yaml` says which requests the guard receives.

mod deletion;
mod lookup;
mod owners;

use std::time::Duration;

use anyhow::Context;
use capstan_api::ObjectMeta;
use capstan_runtime::ApiClient;
use serde::Deserialize;
use serde_json::{Value, json};

use self::lookup::Lookup;

pub const PATH: &str = "/guard";

/// The API server waits 10 s for a webhook.
const TIME_LIMIT: Duration = Duration::from_secs(8);

#[derive(Deserialize)]
struct Review {
    request: Request,
}

/// An admission request. Only the objects' metadata is decoded, because an object may be a Secret.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Request {
    uid: String,
    operation: String,
    kind: GroupKind,
    namespace: String,
    /// Empty when a whole collection is deleted.
    name: String,
    user_info: UserInfo,
    dry_run: bool,
    options: Option<DeleteOptions>,
    object: Option<Object>,
    old_object: Option<Object>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GroupKind {
    group: String,
    kind: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct UserInfo {
    username: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeleteOptions {
    propagation_policy: Option<String>,
    orphan_dependents: Option<bool>,
}

#[derive(Deserialize)]
struct Object {
    #[serde(deserialize_with = "lookup::decode_metadata")]
    metadata: ObjectMeta,
}

pub(super) struct Guard {
    lookup: Lookup,
}

impl Guard {
    pub(super) fn new(client: ApiClient) -> Self {
        Self { lookup: Lookup::new(client) }
    }

    /// Answers the AdmissionReview in `body`.
    pub(super) async fn review(&self, body: &[u8]) -> Value {
        // serde's message could quote the body.
        let Ok(Review { request }) = serde_json::from_slice(body) else {
            return refusal("", 400, "the body is not an AdmissionReview with a request");
        };
        match self.refusal_reason(&request).await {
            Ok(None) => reply(json!({"uid": request.uid, "allowed": true})),
            Ok(Some(refusal_reason)) => refusal(&request.uid, 403, &refusal_reason),
            // A creation is allowed if it cannot be checked. This check only catches a faulty restore, and providers
            // must not be blocked by it.
            Err(error) if request.operation == "CREATE" => {
                tracing::debug!(error = format!("{error:#}"), "cannot check a new object's owners");
                reply(json!({"uid": request.uid, "allowed": true}))
            }
            Err(error) => {
                let error = format!("{error:#}");
                tracing::warn!(error, "refusing a deletion that cannot be checked");
                refusal(&request.uid, 500, &format!("this cannot be checked just now, so try again: {error}"))
            }
        }
    }

    /// Why the request is refused, if it is.
    async fn refusal_reason(&self, request: &Request) -> anyhow::Result<Option<String>> {
        let check = async {
            match (request.operation.as_str(), &request.object, &request.old_object) {
                // In a dry run the owner may be a dry run too, as when `capstan plan` previews a new Cluster.
                ("CREATE", Some(new), _) if !request.dry_run => {
                    owners::refusal_reason(&self.lookup, request, &new.metadata).await
                }
                ("DELETE", _, Some(old)) => {
                    deletion::refusal_reason(&self.lookup, request, &old.metadata).await
                }
                _ => Ok(None),
            }
        };
        let late = || format!("the API server gave no answer within {} s", TIME_LIMIT.as_secs());
        tokio::time::timeout(TIME_LIMIT, check).await.ok().with_context(late)?
    }
}

fn refusal(uid: &str, code: u16, message: &str) -> Value {
    let status = json!({"status": "Failure", "code": code, "message": message});
    reply(json!({"uid": uid, "allowed": false, "status": status}))
}

fn reply(response: Value) -> Value {
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}
