//! Takes a resource's objects to a workload cluster, one at a time, and notes each answer in the ledger.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use futures::future::BoxFuture;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::ledger::{Attempt, Ledger, Slot};
use super::payload::{DEFINITION, Manifest};
use super::{Stocked, record, shelf};
use crate::api::{Key, Kind, MetaExt, SignedDuration, Timestamp};
use crate::limits::{self, Slots, weight};
use crate::runtime::writer::install;
use crate::runtime::{ApiError, Callee, Hold, Server, WaitingFor, Write};

/// How long after a CRD is sent an unknown kind is waited for, to keep the order, and not yet reported.
const TIME_TO_SERVE: SignedDuration = SignedDuration::from_secs(5);
const MAX_REFUSAL_BYTES: usize = 500;

/// In bytes, for the resources that are being installed. Any number of passes can be waiting for workload clusters.
static TEXTS: LazyLock<Slots> = LazyLock::new(|| Slots::new(48 << 20, 16 << 20));
/// In bytes, for the objects that are being sent. Each is parsed and copied, and so is the one that it replaces.
static OBJECTS: LazyLock<Slots> = LazyLock::new(|| Slots::new(48 << 20, 16 << 20));

/// `set` and `resource` are positions in the courier's sets. `holder` and `name` are for the log.
pub(super) fn order(holder: &Kind, name: &str, set: usize, resource: usize) -> Write {
    Write::call(holder, name, "install", json!([set, resource]))
}

/// Lasts for one pass.
pub(super) struct Courier {
    pub management: Server,
    pub server: Server,
    pub ledger: Arc<Ledger>,
    /// Its UID.
    pub binding: String,
    pub sets: Vec<Stocked>,
    /// By `apiVersion` and kind, with whether the kind is namespaced.
    pub served: Mutex<HashMap<(String, String), (Kind, bool)>>,
}

pub(super) enum Setback {
    NotServed,
    NoNamespace,
    Api(ApiError),
}

impl Callee for Courier {
    fn call<'a>(&'a self, _action: &'static str, body: &'a Value) -> BoxFuture<'a, Result<(), Hold>> {
        Box::pin(self.deliver(body))
    }
}

impl Courier {
    /// A refusal stops nothing: the next pass finds it in the ledger.
    async fn deliver(&self, order: &Value) -> Result<(), Hold> {
        let ordered = || {
            let (set, resource): (usize, usize) = serde::Deserialize::deserialize(order).ok()?;
            let Stocked { set, payloads } = self.sets.get(set)?;
            let payload = payloads.get(resource)?;
            let slot = Slot::new(set, set.spec.resources.get(resource)?);
            let size = *payload.size.as_ref().ok()?;
            Some((slot, payload.holder.as_ref()?, &payload.hash, size, record::overwrites(set)))
        };
        let stale = |cause: String| Hold::new(WaitingFor::FreshCache, cause);
        let (slot, (kind, holder), hash, size, overwrites) =
            ordered().ok_or_else(|| stale("the pass has not read it".to_owned()))?;
        let key = holder.key();
        limits::pause();
        let _texts = TEXTS.take(&key.namespace, size).await;
        let contents =
            shelf::fetch(&self.management, kind, &key).await.map_err(|error| stale(format!("{error:#}")))?;
        let manifests =
            contents.filter(|contents| contents.hash == *hash).and_then(|contents| contents.manifests.ok());
        let manifests =
            manifests.ok_or_else(|| stale(format!("{} {} has just changed", kind.name, key.name)))?;
        let mut attempt = self.resume(&slot, hash, manifests.len());
        let reported = attempt.refusal();
        self.save(&slot, &mut attempt, false);
        while let Some(position) = attempt.ahead.pop_front() {
            let manifest = manifests.get(position);
            attempt.refusals.remove(&position);
            if let Some(manifest) = manifest
                && let Err(setback) = self.send(&key.namespace, manifest, overwrites).await
            {
                self.unless_worth_waiting(&setback)?;
                attempt.refusals.insert(position, explain(manifest, &setback));
            }
            self.save(&slot, &mut attempt, manifest.is_some_and(|it| it.kind == DEFINITION));
        }
        if attempt.refusal() != reported {
            self.ledger.readers.wake_all();
        }
        Ok(())
    }

    fn resume(&self, slot: &Slot, hash: &Option<String>, objects: usize) -> Attempt {
        self.ledger.forget_abandoned(Timestamp::now());
        match self.ledger.of(&self.binding).at_version(slot, hash).cloned() {
            Some(attempt) if !attempt.ahead.is_empty() => attempt,
            Some(attempt) => {
                let ahead = attempt.refusals.keys().copied().collect();
                Attempt { ahead, rounds: attempt.rounds.saturating_add(1), ..attempt }
            }
            None => {
                Attempt { hash: hash.clone(), ahead: (0..objects).collect(), rounds: 1, ..Attempt::default() }
            }
        }
    }

    fn save(&self, slot: &Slot, attempt: &mut Attempt, has_sent_definition: bool) {
        attempt.at = Timestamp::now();
        // A CRD that is refused in every round must not hold up the others in every round.
        let defined_at = (has_sent_definition && attempt.rounds == 1).then_some(attempt.at);
        self.ledger.edit(&self.binding, |attempts| {
            attempts.defined_at = defined_at.or(attempts.defined_at);
            attempts.by_slot.insert(slot.clone(), attempt.clone());
        });
    }

    /// Ends the pass if the trouble is not the object's own. A time-out may be: a webhook that cannot start before a
    /// later resource has installed the Pod network causes one.
    fn unless_worth_waiting(&self, setback: &Setback) -> Result<(), Hold> {
        let is_recent = |sent: Timestamp| Timestamp::now().duration_since(sent) < TIME_TO_SERVE;
        let message = match setback {
            Setback::NotServed if self.ledger.of(&self.binding).defined_at.is_some_and(is_recent) => {
                "The cluster does not serve a new kind yet"
            }
            Setback::Api(ApiError::Deposed) => {
                return Err(Hold::new(WaitingFor::FreshCache, ApiError::Deposed.to_string()));
            }
            Setback::Api(ApiError::CutOff | ApiError::Transport(_)) => "The cluster cannot be reached",
            Setback::Api(ApiError::Refused { code: 401, .. }) => "The cluster refuses the credentials",
            Setback::Api(ApiError::Refused { code: 429, .. }) => "The cluster has too many requests",
            _ => return Ok(()),
        };
        Err(Hold::new(WaitingFor::WorkloadCluster, message))
    }

    async fn send(&self, tenant: &str, manifest: &Manifest, overwrites: bool) -> Result<(), Setback> {
        let (kind, is_namespaced) = self.discover(manifest).await?;
        let key = match is_namespaced {
            true if manifest.key.namespace.is_empty() => return Err(Setback::NoNamespace),
            true => manifest.key.clone(),
            false => Key::cluster_scoped(&manifest.key.name),
        };
        let _objects = OBJECTS.take(tenant, 3 * weight::of_json(&manifest.json)).await;
        let body = serde_json::from_str(&manifest.json).map_err(ApiError::from)?;
        match overwrites {
            true => install::overwrite(&self.server, &kind, &key, &body).await?,
            false => install::create_if_absent(&self.server, &kind, &key, &body).await?,
        }
        Ok(())
    }

    async fn discover(&self, manifest: &Manifest) -> Result<(Kind, bool), Setback> {
        let question = (manifest.api_version.clone(), manifest.kind.clone());
        if let Some(answer) = self.served.lock().get(&question) {
            return Ok(answer.clone());
        }
        let (group, version) = manifest.api_version.split_once('/').unwrap_or(("", &manifest.api_version));
        let path = format!("/{}/{}", if group.is_empty() { "api" } else { "apis" }, manifest.api_version);
        let reply = self.server.read(&path, "application/json").await?;
        let list: APIResourceList = serde_json::from_str(&reply).map_err(|_| Setback::NotServed)?;
        let mut served = self.served.lock();
        for resource in list.resources.into_iter().filter(|resource| !resource.name.contains('/')) {
            let kind = Kind {
                group: group.to_owned().into(),
                version: version.to_owned().into(),
                name: resource.kind.clone().into(),
                plural: resource.name.into(),
            };
            served.insert((manifest.api_version.clone(), resource.kind), (kind, resource.namespaced));
        }
        served.get(&question).cloned().ok_or(Setback::NotServed)
    }
}

impl From<ApiError> for Setback {
    fn from(error: ApiError) -> Self {
        if error.code() == Some(404) && !error.is_object_gone() { Self::NotServed } else { Self::Api(error) }
    }
}

/// A server's refusal quotes the values that it objects to, so for a secret only its code is given.
pub(super) fn explain(manifest: &Manifest, setback: &Setback) -> String {
    let cause = match setback {
        Setback::NotServed => "the cluster does not serve its apiVersion and kind".to_owned(),
        Setback::NoNamespace => "it has no metadata.namespace".to_owned(),
        Setback::Api(error) if !manifest.is_secret => {
            let text = error.to_string();
            text[..text.floor_char_boundary(MAX_REFUSAL_BYTES)].replace(char::is_control, " ")
        }
        Setback::Api(ApiError::Refused { code: 404, .. }) => "its namespace does not exist".to_owned(),
        Setback::Api(ApiError::Refused { code, .. }) => {
            let name =
                http::StatusCode::from_u16(*code).map_or_else(|_| code.to_string(), |it| it.to_string());
            format!("the cluster answered {name}, in words that may quote a Secret")
        }
        Setback::Api(ApiError::BadName(_)) => "its name is not valid".to_owned(),
        Setback::Api(_) => "the cluster gave no answer in time".to_owned(),
    };
    format!("{}: {cause}", manifest.title)
}
