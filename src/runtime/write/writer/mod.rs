//! The one place that changes anything on an API server.

mod apply;
pub mod install;
mod patch;

use capstan_meta::{Key, OwnerReference};
use kube::api::{DeleteParams, PatchParams, PostParams, Preconditions};
use parking_lot::Mutex;
use serde_json::{Value, json};

pub use super::error::WriteError;
use super::{Verb, Write};
use crate::backoff::Backoff;
use crate::cache::{Cache, ObjectHeader};
use crate::client::{ApiError, Mutation};
use crate::conflict::{self, ConflictTracker, WriteTarget};
use crate::fence::LeaseFence;
use crate::telemetry::METRICS;

/// The field manager that Cluster API uses for every write that is not an apply.
const UPDATE_MANAGER: &str = "manager";

fn post_params() -> PostParams {
    PostParams { dry_run: false, field_manager: Some(UPDATE_MANAGER.to_owned()) }
}

fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(UPDATE_MANAGER.to_owned()), ..PatchParams::default() }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Written {
    /// Nothing had to be sent.
    Skipped,
    Stored {
        version: String,
        generation: Option<i64>,
    },
    Gone,
    Evicted,
    /// An eviction that the server would not allow.
    Refused,
}

/// Checks a write's preconditions and sends it. When this returns, the cache shows its effect, or the answer to an
/// eviction.
///
/// This never backs off from a contested field, which suits a Lease. Reconciles use [`send_with_backoff`].
pub async fn send(cache: &Cache, fence: &LeaseFence, write: &Write) -> Result<Written, WriteError> {
    for precondition in &write.preconditions {
        precondition.check(cache).await?;
    }
    send_with_backoff(cache, fence, write, &Mutex::default(), conflict::BACKOFF).await
}

/// Sends a write without the fields that `conflicts` shows to be contested. The caller checks the preconditions.
pub(crate) async fn send_with_backoff(
    cache: &Cache,
    fence: &LeaseFence,
    write: &Write,
    conflicts: &Mutex<ConflictTracker>,
    backoff: Backoff,
) -> Result<Written, WriteError> {
    let creates = matches!(write.verb, Verb::Create { .. } | Verb::Apply { uid: None, .. });
    if creates && cache.terminating().contains(&write.key.namespace) {
        return Err(WriteError::NamespaceTerminating);
    }
    let result = WriteRequest { cache, fence, write, conflicts, backoff }.send().await;
    if matches!(result, Err(WriteError::NamespaceTerminating)) {
        cache.terminating().add(&write.key.namespace);
    }
    let label = label(&result);
    METRICS.count_write(write.verb_name(), &write.kind.name, label);
    let creates_or_removes = creates || matches!(write.verb, Verb::Delete { .. } | Verb::Evict { .. });
    if label == "sent" && write.kind.name != "Event" && (creates_or_removes || write.reason.is_some()) {
        let (reason, cause) =
            write.reason.as_ref().map_or((None, None), |it| (Some(it.code), it.detail.as_deref()));
        tracing::info!(%write, reason, cause, "wrote");
    } else {
        tracing::debug!(%write, result = label, "wrote");
    }
    result
}

/// The `result` label of the writes metric.
fn label(result: &Result<Written, WriteError>) -> &'static str {
    match result {
        Ok(Written::Skipped) | Err(WriteError::Contested) => "skipped",
        Ok(Written::Refused) => "refused",
        Ok(_) => "sent",
        Err(WriteError::Api(_)) => "failed",
        Err(_) => "stale",
    }
}

/// The object that an owner reference points at.
struct Owner {
    uid: String,
    is_deleting: bool,
}

/// One write, with all that is needed to send it.
struct WriteRequest<'a> {
    cache: &'a Cache,
    fence: &'a LeaseFence,
    write: &'a Write,
    conflicts: &'a Mutex<ConflictTracker>,
    backoff: Backoff,
}

impl WriteRequest<'_> {
    async fn send(&self) -> Result<Written, WriteError> {
        let Write { kind, key, verb, .. } = self.write;
        match verb {
            Verb::Apply { manager, uid, version, body } => {
                self.apply(manager, uid.as_deref(), version, body.clone()).await
            }
            Verb::Patch { is_status, uid, version, known_owners, body } => {
                self.patch(*is_status, uid, version, known_owners, body.clone()).await
            }
            Verb::Create { body } => {
                let mut body = self.with_type_and_name(body.clone());
                self.resolve_owners(&mut body, &[], true).await?;
                self.store(Mutation::create(kind, &key.namespace, &post_params(), &body)?).await
            }
            Verb::Delete { uid, version } => self.delete(uid, version.as_deref()).await,
            Verb::Evict { uid, grace_seconds, budget_version } => {
                self.evict(uid, *grace_seconds, budget_version.clone()).await
            }
            Verb::External(_) => Err(WriteError::Stale("only a reconcile can carry it out".to_owned())),
        }
    }

    fn target(&self, uid: &str, manager: &'static str) -> WriteTarget {
        let Write { kind, key, is_for_workload, .. } = self.write;
        WriteTarget {
            kind: kind.clone(),
            key: key.clone(),
            uid: uid.to_owned(),
            manager,
            is_in_workload: *is_for_workload,
        }
    }

    async fn delete(&self, uid: &str, version: Option<&str>) -> Result<Written, WriteError> {
        let Write { kind, key, .. } = self.write;
        let preconditions =
            Preconditions { uid: Some(uid.to_owned()), resource_version: version.map(str::to_owned) };
        let delete = Mutation::delete(kind, key, &DeleteParams::background().preconditions(preconditions))?;
        match self.cache.client().write(self.fence, delete).await {
            Ok(reply) if ObjectHeader::of(&reply).is_ok_and(|left| left.survives_delete()) => {
                self.record_response(&reply)
            }
            Err(error) if !error.is_object_gone() => Err(error.into()),
            _ => {
                self.cache.record_deletion(kind, key, uid);
                Ok(Written::Gone)
            }
        }
    }

    async fn evict(
        &self,
        uid: &str,
        grace_seconds: Option<i64>,
        budget_version: Option<String>,
    ) -> Result<Written, WriteError> {
        let Write { kind, key, .. } = self.write;
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": key.namespace, "name": key.name},
            "deleteOptions": {"preconditions": {"uid": uid}, "gracePeriodSeconds": grace_seconds},
        });
        let reply = self.cache.client().write(self.fence, Mutation::evict(kind, key, &eviction)?).await;
        let refusal = reply.as_ref().err().filter(|error| !error.is_object_gone());
        self.cache.evictions().record(uid, budget_version, refusal);
        match reply {
            Ok(_) => Ok(Written::Evicted),
            Err(error) if error.is_object_gone() => Ok(Written::Skipped),
            Err(ApiError::Refused { .. }) => Ok(Written::Refused),
            Err(error) => Err(error.into()),
        }
    }

    async fn store(&self, mutation: Mutation<'_>) -> Result<Written, WriteError> {
        self.record_response(&self.cache.client().write(self.fence, mutation).await?)
    }

    fn record_response(&self, reply: &str) -> Result<Written, WriteError> {
        let Write { kind, key, verb, .. } = self.write;
        let stored = ObjectHeader::of(reply).map_err(ApiError::from)?;
        // The reply to a patch that drops the last finalizer can be the object as it was before.
        let drops_finalizers = matches!(verb, Verb::Patch { body, .. } if body["metadata"].get("finalizers") == Some(&Value::Null));
        if stored.deletion_timestamp.is_some() && (drops_finalizers || !stored.survives_delete()) {
            self.cache.record_deletion(kind, key, &stored.uid);
            return Ok(Written::Gone);
        }
        self.cache.record_response(kind, reply)?;
        Ok(Written::Stored { version: stored.resource_version, generation: stored.generation })
    }

    /// The body with the object's API version, kind, name and namespace.
    fn with_type_and_name(&self, body: Value) -> Value {
        let Write { kind, key, .. } = self.write;
        let mut body = if body.is_object() { body } else { json!({}) };
        body["apiVersion"] = kind.api_version().into();
        body["kind"] = kind.name.as_ref().into();
        body["metadata"]["name"] = key.name.as_str().into();
        if !key.namespace.is_empty() {
            body["metadata"]["namespace"] = key.namespace.as_str().into();
        }
        body
    }

    /// Gives every owner reference that the write introduces the UID of an object that exists, or fails. `known` has
    /// the UIDs of the references that the object has already. A new object cannot get an owner that is being deleted.
    async fn resolve_owners(
        &self,
        body: &mut Value,
        known: &[String],
        is_new: bool,
    ) -> Result<(), WriteError> {
        let references = body.pointer_mut("/metadata/ownerReferences").and_then(Value::as_array_mut);
        for value in references.into_iter().flatten() {
            let reference: OwnerReference = serde_json::from_value(value.clone()).map_err(ApiError::from)?;
            if !reference.uid.is_empty() && known.contains(&reference.uid) {
                continue;
            }
            let name = format!("{} {}", reference.kind, reference.name);
            let Some(Owner { uid, is_deleting }) = self.find_owner(&reference).await? else {
                return Err(WriteError::UnresolvedOwner(name));
            };
            if !reference.uid.is_empty() && reference.uid != uid {
                return Err(WriteError::Stale(format!("owner {name} has been replaced")));
            }
            if is_new && is_deleting {
                return Err(WriteError::Stale(format!("owner {name} is being deleted")));
            }
            value["uid"] = uid.into();
        }
        Ok(())
    }

    async fn find_owner(&self, reference: &OwnerReference) -> Result<Option<Owner>, ApiError> {
        let Some(kind) = self.cache.kind_of(reference) else { return Ok(None) };
        let key: Key = self.write.key.sibling(&reference.name);
        if let Some(cached) = self.cache.peek(&kind, &key) {
            return Ok(Some(Owner { uid: cached.uid.clone(), is_deleting: cached.is_deleting }));
        }
        let live = self.cache.refresh(&kind, &key).await?;
        Ok(live.map(|(found, _)| Owner { uid: found.uid, is_deleting: found.deletion_timestamp.is_some() }))
    }
}
