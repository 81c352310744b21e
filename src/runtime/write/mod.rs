//! A write, as data: what planners hand to the writer.

mod action;
mod error;
pub mod managed_fields;
mod precondition;
pub mod writer;

use std::fmt;

use capstan_meta::{Key, Kind, MetaExt, ObjectMeta, Resource};
use serde_json::{Map, Value, json};

pub(crate) use self::action::Executors;
pub use self::action::{Action, ActionResult, AnyAction, Executor};
pub use self::precondition::Precondition;

/// A resource version that makes an apply create-only. The server ignores the version when an apply creates an object,
/// and no existing object has this one.
const NO_VERSION: &str = "1";

#[derive(Clone, PartialEq)]
pub struct Write {
    pub kind: Kind,
    pub key: Key,
    pub verb: Verb,
    /// Whether it goes to the workload cluster that the reconcile has connected to.
    pub is_for_workload: bool,
    /// Whether the plan goes on if it fails.
    pub is_best_effort: bool,
    /// These are checked just before the write is sent. If one fails, so does the write.
    pub preconditions: Vec<Precondition>,
    pub reason: Option<Reason>,
}

/// Why a write is made. It is logged with the write, and the controller is told once the write has succeeded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reason {
    /// One of a fixed set of words, which can be a metric label or an event's reason.
    pub code: &'static str,
    pub detail: Option<String>,
}

#[derive(Clone, PartialEq)]
pub enum Verb {
    /// With a `uid`, it can only update that object at that version. Without, it can only create the object.
    Apply {
        manager: &'static str,
        uid: Option<String>,
        version: String,
        body: Value,
    },
    /// `known_owners` are the UIDs that the object's owner references had already.
    Patch {
        is_status: bool,
        uid: String,
        version: String,
        known_owners: Vec<String>,
        body: Value,
    },
    Create {
        body: Value,
    },
    /// With a `version`, the object is deleted only if it is still at that resource version.
    Delete {
        uid: String,
        version: Option<String>,
    },
    Evict {
        uid: String,
        grace_seconds: Option<i64>,
        budget_version: Option<String>,
    },
    /// An action for an [`Executor`], not for an API server.
    External(AnyAction),
}

impl Write {
    fn new(kind: &Kind, key: Key, verb: Verb) -> Self {
        Self {
            kind: kind.clone(),
            key,
            verb,
            is_for_workload: false,
            is_best_effort: false,
            preconditions: Vec::new(),
            reason: None,
        }
    }

    /// Declares a new object's metadata and spec. `intent` must leave out whatever others own.
    pub fn apply_new(manager: &'static str, kind: &Kind, intent: Value) -> Self {
        let key = key_in(&intent);
        Self::new(kind, key, Verb::Apply { manager, uid: None, version: NO_VERSION.to_owned(), body: intent })
    }

    /// Declares the content of an object that exists. Fields that `manager` declared before and `intent` leaves
    /// out are removed. The writer sends nothing if nothing would change.
    pub fn apply_to(manager: &'static str, kind: &Kind, live: &ObjectMeta, intent: Value) -> Self {
        let (uid, version) = (Some(live.uid().to_owned()), live.resource_version.clone().unwrap_or_default());
        Self::new(kind, live.key(), Verb::Apply { manager, uid, version, body: intent })
    }

    /// Creates an object. This fails if the name is taken.
    pub fn create<K: Resource>(object: &K) -> Self {
        Self::create_untyped(&K::KIND, intent(object))
    }

    pub fn create_untyped(kind: &Kind, body: Value) -> Self {
        Self::new(kind, key_in(&body), Verb::Create { body })
    }

    /// Sends the difference in everything but the status.
    pub fn edit<K: Resource>(live: &K, desired: &K) -> Option<Self> {
        if live == desired {
            return None;
        }
        Self::patch(
            &K::KIND,
            live.meta(),
            false,
            difference(&editable(json!(live)), &editable(json!(desired))),
        )
    }

    /// Sends the difference in the status. Lists are sent whole, so only the check of the resource version protects the
    /// conditions of other controllers.
    pub fn edit_status<K: Resource>(live: &K, desired: &K) -> Option<Self> {
        if live == desired {
            return None;
        }
        let status = |object: &K| json!({"status": json!(object)["status"].take()});
        Self::patch(&K::KIND, live.meta(), true, difference(&status(live), &status(desired)))
    }

    /// Sends the difference in the labels, annotations, finalizers and owners of an object of any kind.
    pub fn edit_metadata(kind: &Kind, live: &ObjectMeta, desired: &ObjectMeta) -> Option<Self> {
        if live == desired {
            return None;
        }
        let object = |metadata: &ObjectMeta| editable(json!({"metadata": metadata}));
        Self::patch(kind, live, false, difference(&object(live), &object(desired)))
    }

    /// Sends the difference in some fields of an object of any kind.
    pub fn edit_fields(kind: &Kind, metadata: &ObjectMeta, live: &Value, desired: &Value) -> Option<Self> {
        Self::patch(kind, metadata, false, difference(live, desired))
    }

    /// Changes nothing, but has the server store the object in its kind's current storage version.
    pub fn rewrite_unchanged(kind: &Kind, live: &ObjectMeta, is_status: bool) -> Self {
        let (uid, version) = (live.uid().to_owned(), live.resource_version.clone().unwrap_or_default());
        let body = json!({"metadata": {"uid": uid}});
        Self::new(kind, live.key(), Verb::Patch { is_status, uid, version, known_owners: Vec::new(), body })
    }

    fn patch(kind: &Kind, live: &ObjectMeta, is_status: bool, body: Option<Value>) -> Option<Self> {
        let verb = Verb::Patch {
            is_status,
            uid: live.uid().to_owned(),
            version: live.resource_version.clone().unwrap_or_default(),
            known_owners: live.owners().iter().map(|owner| owner.uid.clone()).collect(),
            body: body?,
        };
        Some(Self::new(kind, live.key(), verb))
    }

    /// Deletes the object with this UID, never a newer one of the same name. `None` if it is already being deleted.
    pub fn delete(kind: &Kind, live: &ObjectMeta) -> Option<Self> {
        (!live.is_deleting())
            .then(|| Self::new(kind, live.key(), Verb::Delete { uid: live.uid().to_owned(), version: None }))
    }

    /// [`Self::delete`], but only if the object is unchanged. Use it if the decision depends on the object's fields,
    /// such as its owner.
    pub fn delete_unchanged(kind: &Kind, live: &ObjectMeta) -> Option<Self> {
        let verb = Verb::Delete { uid: live.uid().to_owned(), version: live.resource_version.clone() };
        Self::delete(kind, live).map(|write| Self { verb, ..write })
    }

    /// Evicts the Pod with this UID. A refusal does not stop the plan: the next reconcile finds it in `View::eviction`,
    /// together with `budget_version`. That is the resource version of the PodDisruptionBudget from which the planner
    /// expected the eviction to succeed, so the planner can retry at once when the budget has changed.
    pub fn evict<K: Resource>(pod: &K, grace_seconds: Option<i64>, budget_version: Option<String>) -> Self {
        let uid = pod.meta().uid().to_owned();
        Self::new(&K::KIND, pod.meta().key(), Verb::Evict { uid, grace_seconds, budget_version })
    }

    /// `kind` and `name` only describe the action's target, for logs and metrics.
    pub fn external(kind: &Kind, name: &str, action: impl Action) -> Self {
        Self::new(kind, Key::cluster_scoped(name), Verb::External(AnyAction::new(action)))
    }

    /// Adds preconditions. A chain ends at its first failure, so they also protect the later writes of this one's
    /// chain.
    pub fn requiring(mut self, preconditions: impl IntoIterator<Item = Precondition>) -> Self {
        self.preconditions.extend(preconditions);
        self
    }

    /// [`Self::requiring`] for a sequence of writes: the preconditions are checked once, before the first.
    pub fn all_requiring(
        preconditions: impl IntoIterator<Item = Precondition>,
        writes: impl IntoIterator<Item = Self>,
    ) -> Vec<Self> {
        let mut writes = Vec::from_iter(writes);
        if let Some(first) = writes.first_mut() {
            first.preconditions.splice(0..0, preconditions);
        }
        writes
    }

    pub fn in_workload(self) -> Self {
        Self { is_for_workload: true, ..self }
    }

    pub fn best_effort(self) -> Self {
        Self { is_best_effort: true, ..self }
    }

    pub fn body(&self) -> Option<&Value> {
        match &self.verb {
            Verb::Apply { body, .. } | Verb::Patch { body, .. } | Verb::Create { body } => Some(body),
            _ => None,
        }
    }

    pub fn verb_name(&self) -> &'static str {
        match self.verb {
            Verb::Apply { .. } => "apply",
            Verb::Patch { is_status: false, .. } => "patch",
            Verb::Patch { is_status: true, .. } => "patch-status",
            Verb::Create { .. } => "create",
            Verb::Delete { .. } => "delete",
            Verb::Evict { .. } => "evict",
            Verb::External(ref action) => action.verb(),
        }
    }
}

/// "delete Machine a". Neither form shows the body, which may be a Secret's.
impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.key.name.is_empty() { "" } else { " " };
        write!(f, "{} {}{separator}{}", self.verb_name(), self.kind.name, self.key.name)
    }
}

impl fmt::Debug for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An object as JSON without its status, for [`Write::apply_new`] and [`Write::apply_to`].
pub fn intent<K: Resource>(object: &K) -> Value {
    let mut body = json!(object);
    if let Some(fields) = body.as_object_mut() {
        fields.remove("status");
    }
    body
}

fn key_in(body: &Value) -> Key {
    let field = |name: &str| body["metadata"][name].as_str().unwrap_or_default();
    Key::new(field("namespace"), field("name"))
}

/// Spells out empty labels and annotations, so that a patch never drops the whole map: the cache does not keep every
/// annotation.
fn editable(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|_, value| *value != json!([]));
        for name in ["labels", "annotations"] {
            metadata.entry(name).or_insert_with(|| json!({}));
        }
    }
    object
}

/// The JSON merge patch that turns `old` into `new`.
fn difference(old: &Value, new: &Value) -> Option<Value> {
    let (Value::Object(old), Value::Object(new)) = (old, new) else {
        return (old != new).then(|| new.clone());
    };
    let removed = old.keys().filter(|name| !new.contains_key(*name)).map(|name| (name.clone(), Value::Null));
    let changed = new.iter().filter_map(|(name, value)| {
        Some((name.clone(), difference(old.get(name).unwrap_or(&Value::Null), value)?))
    });
    let patch: Map<String, Value> = removed.chain(changed).collect();
    (!patch.is_empty()).then(|| patch.into())
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;

    fn edit(old: Value, new: Value) -> Option<Value> {
        let metadata = |value| serde_json::from_value::<ObjectMeta>(value).unwrap();
        Write::edit_metadata(&Secret::KIND, &metadata(old), &metadata(new))?.body().cloned()
    }

    #[test]
    fn empty_and_missing_metadata_are_the_same() {
        assert_eq!(edit(json!({}), json!({"labels": {}, "finalizers": [], "ownerReferences": []})), None);
    }

    #[test]
    fn removing_the_last_annotation_names_it() {
        let patch = edit(json!({"annotations": {"a": "1"}}), json!({}));
        assert_eq!(patch, Some(json!({"metadata": {"annotations": {"a": null}}})));
    }

    #[test]
    fn a_write_never_prints_its_body() {
        let secret: Secret =
            serde_json::from_value(json!({"metadata": {"name": "a"}, "stringData": {"k": "hunter2"}}))
                .unwrap();
        assert_eq!(format!("{:?}", Write::create(&secret)), "create Secret a");
    }
}
