//! Takes a resource's objects to a workload cluster, one at a time, and notes each answer in the ledger.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use capstan_api::{Key, Kind, MetaExt, SignedDuration, Timestamp};
use capstan_limits::{Slots, weight};
use capstan_runtime::writer::install;
use capstan_runtime::{Action, ApiClient, ApiError, Executor, LeaseFence, ServedKind, Wait, WaitingFor};
use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::ledger::{Attempt, Ledger, Slot};
use super::payload::{DEFINITION, Manifest};
use super::{Stocked, record, shelf};

/// How long after a CRD is sent an unknown kind is waited for, to keep the order, and not yet reported.
const TIME_TO_SERVE: SignedDuration = SignedDuration::from_secs(5);
const MAX_REFUSAL_BYTES: usize = 500;

/// In bytes, for the resources that are being installed. Any number of passes can be waiting for workload clusters.
static TEXTS: LazyLock<Slots> = LazyLock::new(|| Slots::new(48 << 20, 16 << 20));
/// In bytes, for the objects that are being sent. Each is parsed and copied, and so is the one that it replaces.
static OBJECTS: LazyLock<Slots> = LazyLock::new(|| Slots::new(48 << 20, 16 << 20));

/// Installs the objects of one resource of one ClusterResourceSet. Both are positions in the executor's `sets`, so that
/// no plan or log holds a manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Install {
    pub set: usize,
    pub resource: usize,
}

impl Action for Install {
    /// Progress has to survive a reconcile that is cancelled, so it goes into the ledger object by object.
    type Output = ();

    fn verb(&self) -> &'static str {
        "install"
    }
}

/// Lasts for one pass.
pub(super) struct Courier {
    pub management: ApiClient,
    pub server: ApiClient,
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

impl Executor<Install> for Courier {
    fn execute<'a>(&'a self, install: &'a Install, fence: &'a LeaseFence) -> BoxFuture<'a, Result<(), Wait>> {
        Box::pin(self.deliver(*install, fence))
    }
}

impl Courier {
    /// A refusal stops nothing: the next pass finds it in the ledger.
    async fn deliver(&self, Install { set, resource }: Install, fence: &LeaseFence) -> Result<(), Wait> {
        let ordered = || {
            let Stocked { set, payloads } = self.sets.get(set)?;
            let payload = payloads.get(resource)?;
            let slot = Slot::new(set, set.spec.resources.get(resource)?);
            let size = *payload.size.as_ref().ok()?;
            Some((slot, payload.holder.as_ref()?, &payload.hash, size, record::overwrites(set)))
        };
        let stale = |cause: String| Wait::new(WaitingFor::FreshCache, cause);
        let (slot, (kind, holder), hash, size, overwrites) =
            ordered().ok_or_else(|| stale("the pass has not read it".to_owned()))?;
        let key = holder.key();
        capstan_limits::pause();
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
                && let Err(setback) = self.send(fence, &key.namespace, manifest, overwrites).await
            {
                self.unless_worth_waiting(&setback)?;
                attempt.refusals.insert(position, explain(manifest, &setback));
            }
            self.save(&slot, &mut attempt, manifest.is_some_and(|it| it.kind == DEFINITION));
        }
        if attempt.refusal() != reported {
            self.ledger.readers.notify_all();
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
    fn unless_worth_waiting(&self, setback: &Setback) -> Result<(), Wait> {
        let is_recent = |sent: Timestamp| Timestamp::now().duration_since(sent) < TIME_TO_SERVE;
        let message = match setback {
            Setback::NotServed if self.ledger.of(&self.binding).defined_at.is_some_and(is_recent) => {
                "The cluster does not serve a new kind yet"
            }
            Setback::Api(ApiError::NotLeader) => {
                return Err(Wait::new(WaitingFor::FreshCache, ApiError::NotLeader.to_string()));
            }
            Setback::Api(ApiError::Disconnected | ApiError::Transport(_)) => "The cluster cannot be reached",
            Setback::Api(ApiError::Refused { code: 401, .. }) => "The cluster refuses the credentials",
            Setback::Api(ApiError::Refused { code: 429, .. }) => "The cluster has too many requests",
            _ => return Ok(()),
        };
        Err(Wait::new(WaitingFor::WorkloadCluster, message))
    }

    async fn send(
        &self,
        fence: &LeaseFence,
        tenant: &str,
        manifest: &Manifest,
        overwrites: bool,
    ) -> Result<(), Setback> {
        let (kind, is_namespaced) = self.discover(manifest).await?;
        let key = match is_namespaced {
            true if manifest.key.namespace.is_empty() => return Err(Setback::NoNamespace),
            true => manifest.key.clone(),
            false => Key::cluster_scoped(&manifest.key.name),
        };
        let _objects = OBJECTS.take(tenant, 3 * weight::of_json(&manifest.json)).await;
        let body = serde_json::from_str(&manifest.json).map_err(ApiError::from)?;
        match overwrites {
            true => install::overwrite(&self.server, fence, &kind, &key, &body).await?,
            false => install::create_if_absent(&self.server, fence, &kind, &key, &body).await?,
        }
        Ok(())
    }

    async fn discover(&self, manifest: &Manifest) -> Result<(Kind, bool), Setback> {
        let question = (manifest.api_version.clone(), manifest.kind.clone());
        if let Some(answer) = self.served.lock().get(&question) {
            return Ok(answer.clone());
        }
        let listed = self.server.served_kinds(&manifest.api_version).await?;
        let mut served = self.served.lock();
        for ServedKind { kind, is_namespaced } in listed {
            served.insert((manifest.api_version.clone(), kind.name.to_string()), (kind, is_namespaced));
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
