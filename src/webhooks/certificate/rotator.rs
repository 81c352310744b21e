//! Issues and rotates the webhook certificate. It reads the Secret, the webhook configurations and the CRDs, and
//! carries out the actions that `plan` decides.
//!
//! It polls instead of watching, because polling needs only the `get` permission on three named objects. The CRDs are
//! large, so they come from the manager's cache.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use capstan_api::{CustomResourceDefinition, Key, Resource, Timestamp, conversion};
use capstan_runtime::writer::{self, WriteError};
use capstan_runtime::{ApiClient, ApiError, Backoff, Cache, LeaseFence, View, Write};
use capstan_serving::ServerCertificate;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Secret;
use tokio::time::{Instant, sleep};

use super::configuration::{KINDS, WebhookConfiguration};
use super::issued::{Certificate, IssuedCertificate};
use super::plan::{Action, Snapshot, next_action};
use super::{Timing, start_serving};

/// Enough to start with no certificate and lose a few races with other replicas. The limit keeps a conflict with
/// another writer from becoming a busy loop.
const MAX_STEPS_PER_RECONCILE: usize = 8;

pub(crate) struct ObjectNames {
    pub service: Key,
    pub secret: Key,
    /// The names of the mutating and the validating webhook configuration, in the order of [`KINDS`].
    pub configurations: [String; 2],
}

pub(crate) struct CertificateRotator {
    /// Only `writer::send` needs this cache. It watches nothing.
    cache: Cache,
    /// The manager's cache, which has the CRDs.
    crd_cache: Cache,
    names: ObjectNames,
    timing: Timing,
    identity: Arc<ServerCertificate>,
    /// The certificate that this replica serves.
    served: Option<IssuedCertificate>,
    /// The last observed state, and when it was first seen.
    last_observed: Option<(ObservedState, Instant)>,
    /// The number of consecutive failed reconciles.
    failures: u32,
}

/// The state that must stay unchanged during the waits of a rotation. Other edits to the objects do not restart a wait.
#[derive(PartialEq)]
struct ObservedState {
    current: Option<IssuedCertificate>,
    bundles: Vec<Vec<Certificate>>,
}

impl CertificateRotator {
    /// Returns once `identity` has a certificate that the configurations trust.
    pub async fn start(
        client: &ApiClient,
        crd_cache: &Cache,
        names: ObjectNames,
        identity: Arc<ServerCertificate>,
        timing: Timing,
    ) -> Self {
        let cache = Cache::new(client.clone(), &names.secret.namespace);
        let crd_cache = crd_cache.clone();
        let mut rotator = Self {
            cache,
            crd_cache,
            names,
            timing,
            identity,
            served: None,
            last_observed: None,
            failures: 0,
        };
        let backoff = Backoff { first: Duration::from_millis(200), longest: timing.poll };
        rotator.reconcile().await;
        while rotator.served.is_none() {
            sleep(backoff.after(rotator.failures)).await;
            rotator.reconcile().await;
        }
        rotator
    }

    pub async fn run(mut self) {
        loop {
            sleep(self.timing.poll).await;
            self.reconcile().await;
        }
    }

    async fn reconcile(&mut self) {
        let Err(error) = self.converge().await else {
            self.failures = 0;
            return;
        };
        // Restart the wait. The other replicas may have lost the API server too, and need the full time to catch up.
        self.last_observed = None;
        self.failures = self.failures.saturating_add(1);
        if self.failures.is_power_of_two() {
            let error = format!("{error:#}");
            tracing::warn!(error, failures = self.failures, "cannot keep the webhook certificate current");
        }
    }

    async fn converge(&mut self) -> anyhow::Result<()> {
        let mut last = anyhow!("something else keeps changing the Secret or the CA bundles");
        for _ in 0..MAX_STEPS_PER_RECONCILE {
            match self.step().await {
                Ok(ControlFlow::Break(())) => return Ok(()),
                Ok(ControlFlow::Continue(())) => {}
                // Another writer was first. The next step reads what it wrote.
                Err(error) if matches!(error.downcast_ref(), Some(WriteError::Stale(_))) => last = error,
                Err(error) => return Err(error),
            }
        }
        Err(last)
    }

    /// Reads the objects and carries out one action. `Continue` means that it wrote something, and must run again.
    async fn step(&mut self) -> anyhow::Result<ControlFlow<()>> {
        let configurations = self.read_configurations().await?;
        let secret = self.read_secret().await.with_context(|| format!("get Secret {}", self.names.secret))?;
        let now = Timestamp::now();
        let snapshot = Snapshot {
            unchanged_for: self.unchanged_for(&configurations, secret.as_ref(), now),
            service: &self.names.service,
            configurations: &configurations,
            secret: secret.as_ref(),
            served: self.served.as_ref(),
            now,
        };
        match next_action(&snapshot, self.timing) {
            Action::Issue => self.issue(secret.as_ref(), now).await.map(ControlFlow::Continue),
            Action::Publish(writes) => {
                // Every write is sent, so that a configuration that cannot be written does not keep the CA from the
                // others.
                let results = join_all(writes.iter().map(|write| self.send(write))).await;
                results.into_iter().collect::<anyhow::Result<()>>().map(ControlFlow::Continue)
            }
            Action::Serve(issued) => {
                start_serving(&self.identity, &issued.pair)?;
                (self.served, self.last_observed) = (Some(issued), None);
                Ok(ControlFlow::Break(()))
            }
            Action::Wait => Ok(ControlFlow::Break(())),
        }
    }

    async fn read_configurations(&self) -> anyhow::Result<Vec<WebhookConfiguration>> {
        let mut found = Vec::new();
        for (kind, name) in KINDS.into_iter().zip(&self.names.configurations) {
            let json = self.cache.client().get(&kind, &Key::cluster_scoped(name)).await;
            if let Some(json) = json.with_context(|| format!("get {} {name}", kind.name))? {
                found.push(WebhookConfiguration::parse(kind, &json)?);
            }
        }
        let view = View::new(&self.crd_cache, Arc::new(|| {}));
        for kind in conversion::kinds() {
            let crd = view
                .get::<CustomResourceDefinition>(&Key::cluster_scoped(format!(
                    "{}.{}",
                    kind.plural, kind.group
                )))
                .await;
            found.extend(
                crd.map_err(|wait| anyhow!(wait.message))?
                    .as_deref()
                    .map(WebhookConfiguration::of_conversion),
            );
        }
        Ok(found)
    }

    async fn read_secret(&self) -> Result<Option<Secret>, ApiError> {
        let json = self.cache.client().get(&Secret::KIND, &self.names.secret).await?;
        Ok(json.as_deref().map(serde_json::from_str).transpose()?)
    }

    /// Records the observed state, and returns how long it has been unchanged.
    fn unchanged_for(
        &mut self,
        configurations: &[WebhookConfiguration],
        secret: Option<&Secret>,
        now: Timestamp,
    ) -> Duration {
        let service = &self.names.service;
        let seen = ObservedState {
            current: secret.and_then(|secret| IssuedCertificate::read(secret, service, now)),
            bundles: configurations.iter().flat_map(|each| each.bundles(service)).collect(),
        };
        self.last_observed.take_if(|(last, _)| *last != seen);
        self.last_observed.get_or_insert((seen, Instant::now())).1.elapsed()
    }

    async fn issue(&self, live: Option<&Secret>, now: Timestamp) -> anyhow::Result<()> {
        let ObjectNames { service, secret, .. } = &self.names;
        let issued = IssuedCertificate::generate(service, now)?;
        // Without this check, every reconcile would find the stored certificate invalid and replace it.
        ensure!(
            issued.is_trusted_by(&issued.authorities, service, now),
            "Service {service} has no valid DNS name"
        );
        match issued.write(secret, live) {
            Some(write) => self.send(&write).await,
            None => Ok(()),
        }
    }

    async fn send(&self, write: &Write) -> anyhow::Result<()> {
        let cache = if write.kind == CustomResourceDefinition::KIND { &self.crd_cache } else { &self.cache };
        // The writes do not depend on the Lease, because a replica needs the certificate before it can become the
        // leader. That is safe because each write is conditional on what was read.
        writer::send(cache, &LeaseFence::always_open(), write).await.with_context(|| write.to_string())?;
        tracing::info!(%write, "updated the webhook certificate or its CA bundle");
        Ok(())
    }
}
