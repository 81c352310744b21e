//! Applies a resource's objects to a workload cluster, one at a time, and saves each result in [`ApplyProgress`].

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use capstan_api::{Key, Kind, MetaExt, SignedDuration, Timestamp};
use capstan_limits::{Slots, weight};
use capstan_runtime::writer::install;
use capstan_runtime::{Action, ApiClient, ApiError, Executor, LeaseFence, ServedKind, Wait, WaitingFor};
use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::payload::{CRD_KIND, Manifest, SetWithPayloads};
use super::progress::{ApplyProgress, Attempt, ResourceId};
use super::{payload_cache, record};

/// For this long after a CRD is sent, a kind that the cluster does not serve is waited for, and is not reported as an
/// error. This keeps the objects in order.
const TIME_TO_SERVE: SignedDuration = SignedDuration::from_secs(5);
const MAX_REFUSAL_BYTES: usize = 500;

/// Limits the memory, in bytes, for the text of the resources that are being installed. The number of reconciles that
/// are waiting for workload clusters has no limit.
static TEXT_MEMORY: LazyLock<Slots> = LazyLock::new(|| Slots::new(48 << 20, 16 << 20));
/// Limits the memory, in bytes, for the objects that are being sent. Each object is parsed and copied, and so is the
/// object that it replaces.
static OBJECT_MEMORY: LazyLock<Slots> = LazyLock::new(|| Slots::new(48 << 20, 16 << 20));

/// Installs the objects of one resource of one ClusterResourceSet. `set` is an index into [`ManifestApplier::sets`],
/// and `resource` is an index into that set's resources. Indexes are used so that no plan or log contains a manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Install {
    pub set: usize,
    pub resource: usize,
}

impl Action for Install {
    /// There is no output. Progress has to survive a reconcile that is cancelled, so it is saved in [`ApplyProgress`]
    /// after each object.
    type Output = ();

    fn verb(&self) -> &'static str {
        "install"
    }
}

/// Carries out the [`Install`] actions of one reconcile.
pub(super) struct ManifestApplier {
    pub management: ApiClient,
    pub workload: ApiClient,
    pub progress: Arc<ApplyProgress>,
    pub binding_uid: String,
    pub sets: Vec<SetWithPayloads>,
    /// The kinds that the workload cluster serves, by `apiVersion` and kind, each with whether it is namespaced.
    pub served: Mutex<HashMap<(String, String), (Kind, bool)>>,
}

pub(super) enum ApplyError {
    NotServed,
    NoNamespace,
    Api(ApiError),
}

impl Executor<Install> for ManifestApplier {
    fn execute<'a>(&'a self, install: &'a Install, fence: &'a LeaseFence) -> BoxFuture<'a, Result<(), Wait>> {
        Box::pin(self.apply(*install, fence))
    }
}

impl ManifestApplier {
    /// If the cluster refuses an object, the other objects are still sent. The next reconcile finds the refusal in
    /// [`ApplyProgress`].
    async fn apply(&self, Install { set, resource }: Install, fence: &LeaseFence) -> Result<(), Wait> {
        let stale = |cause: String| Wait::new(WaitingFor::FreshCache, cause);
        let unread = || stale("the reconcile has not read the resource".to_owned());
        let SetWithPayloads { set, payloads } = self.sets.get(set).ok_or_else(unread)?;
        let payload = payloads.get(resource).ok_or_else(unread)?;
        let resource_id = ResourceId::new(set, set.spec.resources.get(resource).ok_or_else(unread)?);
        let size = *payload.size.as_ref().map_err(|_| unread())?;
        let (kind, source) = payload.source.as_ref().ok_or_else(unread)?;
        let (hash, overwrites) = (&payload.hash, record::overwrites(set));
        let key = source.key();
        capstan_limits::pause();
        let _texts = TEXT_MEMORY.take(&key.namespace, size).await;
        let contents = payload_cache::fetch(&self.management, kind, &key)
            .await
            .map_err(|error| stale(format!("{error:#}")))?;
        let manifests =
            contents.filter(|contents| contents.hash == *hash).and_then(|contents| contents.manifests.ok());
        let manifests =
            manifests.ok_or_else(|| stale(format!("{} {} has just changed", kind.name, key.name)))?;
        let mut attempt = self.resume(&resource_id, hash, manifests.len());
        let reported = attempt.refusal();
        self.save(&resource_id, &mut attempt, false);
        while let Some(position) = attempt.remaining.pop_front() {
            let manifest = manifests.get(position);
            attempt.refusals.remove(&position);
            if let Some(manifest) = manifest
                && let Err(error) = self.send(fence, &key.namespace, manifest, overwrites).await
            {
                self.check_can_continue(&error)?;
                attempt.refusals.insert(position, explain(manifest, &error));
            }
            self.save(&resource_id, &mut attempt, manifest.is_some_and(|it| it.kind == CRD_KIND));
        }
        if attempt.refusal() != reported {
            self.progress.subscribers.notify_all();
        }
        Ok(())
    }

    /// Continues an interrupted round, or starts a new round with the objects that were refused, or starts the first
    /// round with all objects.
    fn resume(&self, resource_id: &ResourceId, hash: &Option<String>, objects: usize) -> Attempt {
        self.progress.forget_abandoned(Timestamp::now());
        match self.progress.of(&self.binding_uid).for_hash(resource_id, hash).cloned() {
            Some(attempt) if !attempt.remaining.is_empty() => attempt,
            Some(attempt) => {
                let remaining = attempt.refusals.keys().copied().collect();
                Attempt { remaining, rounds: attempt.rounds.saturating_add(1), ..attempt }
            }
            None => Attempt {
                hash: hash.clone(),
                remaining: (0..objects).collect(),
                rounds: 1,
                ..Attempt::default()
            },
        }
    }

    fn save(&self, resource_id: &ResourceId, attempt: &mut Attempt, has_sent_crd: bool) {
        attempt.last_tried_at = Timestamp::now();
        // Only the first round waits for new kinds. Otherwise a CRD that is always refused would delay the other
        // objects in every round.
        let crd_sent_at = (has_sent_crd && attempt.rounds == 1).then_some(attempt.last_tried_at);
        self.progress.edit(&self.binding_uid, |attempts| {
            attempts.crd_sent_at = crd_sent_at.or(attempts.crd_sent_at);
            attempts.by_resource.insert(resource_id.clone(), attempt.clone());
        });
    }

    /// Returns a wait, which ends the reconcile, if the error is not specific to the object. A time-out counts as
    /// specific, because it may come from a webhook that cannot start until a later resource has installed the Pod
    /// network.
    fn check_can_continue(&self, error: &ApplyError) -> Result<(), Wait> {
        let is_recent = |sent: Timestamp| Timestamp::now().duration_since(sent) < TIME_TO_SERVE;
        let message = match error {
            ApplyError::NotServed
                if self.progress.of(&self.binding_uid).crd_sent_at.is_some_and(is_recent) =>
            {
                "The cluster does not serve a new kind yet"
            }
            ApplyError::Api(ApiError::NotLeader) => {
                return Err(Wait::new(WaitingFor::FreshCache, ApiError::NotLeader.to_string()));
            }
            ApplyError::Api(ApiError::Disconnected | ApiError::Transport(_)) => {
                "The cluster cannot be reached"
            }
            ApplyError::Api(ApiError::Refused { code: 401, .. }) => "The cluster refuses the credentials",
            ApplyError::Api(ApiError::Refused { code: 429, .. }) => "The cluster has too many requests",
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
    ) -> Result<(), ApplyError> {
        let (kind, is_namespaced) = self.discover(manifest).await?;
        if is_namespaced && manifest.key.namespace.is_empty() {
            return Err(ApplyError::NoNamespace);
        }
        let key = if is_namespaced { manifest.key.clone() } else { Key::cluster_scoped(&manifest.key.name) };
        let _objects = OBJECT_MEMORY.take(tenant, 3 * weight::of_json(&manifest.json)).await;
        let body = serde_json::from_str(&manifest.json).map_err(ApiError::from)?;
        if overwrites {
            install::overwrite(&self.workload, fence, &kind, &key, &body).await?;
        } else {
            install::create_if_absent(&self.workload, fence, &kind, &key, &body).await?;
        }
        Ok(())
    }

    /// The manifest's kind, and whether it is namespaced.
    async fn discover(&self, manifest: &Manifest) -> Result<(Kind, bool), ApplyError> {
        let type_name = (manifest.api_version.clone(), manifest.kind.clone());
        if let Some(known) = self.served.lock().get(&type_name) {
            return Ok(known.clone());
        }
        let listed = self.workload.served_kinds(&manifest.api_version).await?;
        let mut served = self.served.lock();
        for ServedKind { kind, is_namespaced } in listed {
            served.insert((manifest.api_version.clone(), kind.name.to_string()), (kind, is_namespaced));
        }
        served.get(&type_name).cloned().ok_or(ApplyError::NotServed)
    }
}

impl From<ApiError> for ApplyError {
    fn from(error: ApiError) -> Self {
        if error.code() == Some(404) && !error.is_object_gone() { Self::NotServed } else { Self::Api(error) }
    }
}

/// The message for an object that could not be applied. An API server's error quotes the values that it rejects, so
/// only the status code is given for an object that may contain a secret.
pub(super) fn explain(manifest: &Manifest, error: &ApplyError) -> String {
    let cause = match error {
        ApplyError::NotServed => "the cluster does not serve its apiVersion and kind".to_owned(),
        ApplyError::NoNamespace => "it has no metadata.namespace".to_owned(),
        ApplyError::Api(error) if !manifest.is_secret => {
            let text = error.to_string();
            text[..text.floor_char_boundary(MAX_REFUSAL_BYTES)].replace(char::is_control, " ")
        }
        ApplyError::Api(ApiError::Refused { code: 404, .. }) => "its namespace does not exist".to_owned(),
        ApplyError::Api(ApiError::Refused { code, .. }) => {
            let name =
                http::StatusCode::from_u16(*code).map_or_else(|_| code.to_string(), |it| it.to_string());
            format!("the cluster answered {name}, in words that may quote a Secret")
        }
        ApplyError::Api(ApiError::BadName(_)) => "its name is not valid".to_owned(),
        ApplyError::Api(_) => "the cluster gave no answer in time".to_owned(),
    };
    format!("{}: {cause}", manifest.title)
}
