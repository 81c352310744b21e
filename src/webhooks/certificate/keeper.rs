//! Reads the Secret, the webhook configurations and the CRDs, and takes the steps that `plan` decides.
//!
//! It polls, because that needs only `get` on three named objects. The CRDs are large, and come from the cache.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use capstan_api::{CustomResourceDefinition, Key, Resource, Timestamp, conversion};
use capstan_runtime::writer::{self, WriteError};
use capstan_runtime::{ApiClient, ApiError, Backoff, Cache, LeaseFence, View, Write};
use capstan_serving::Identity;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Secret;
use tokio::time::{Instant, sleep};

use super::configuration::{Configuration, KINDS};
use super::issued::{Certificate, Issued};
use super::plan::{Snapshot, Step, next_step};
use super::{Timing, present};

/// Enough to start from nothing and lose a few races. It keeps a contest with another writer from spinning.
const MAX_STEPS_PER_PASS: usize = 8;

pub(crate) struct Names {
    pub service: Key,
    pub secret: Key,
    /// The mutating one, then the validating one.
    pub configurations: [String; 2],
}

pub(crate) struct Keeper {
    /// For the writer. Nothing is watched.
    cache: Cache,
    /// The manager's own, for the CRDs.
    definitions: Cache,
    names: Names,
    timing: Timing,
    identity: Arc<Identity>,
    served: Option<Issued>,
    steady: Option<(Seen, Instant)>,
    failures: u32,
}

/// What the waits are about. Edits to anything else do not restart them.
#[derive(PartialEq)]
struct Seen {
    current: Option<Issued>,
    bundles: Vec<Vec<Certificate>>,
}

impl Keeper {
    /// Returns once `identity` has a certificate that the configurations trust.
    pub async fn start(
        server: &ApiClient,
        definitions: &Cache,
        names: Names,
        identity: Arc<Identity>,
        timing: Timing,
    ) -> Self {
        let cache = Cache::new(server.clone(), &names.secret.namespace);
        let definitions = definitions.clone();
        let mut keeper =
            Self { cache, definitions, names, timing, identity, served: None, steady: None, failures: 0 };
        let backoff = Backoff { first: Duration::from_millis(200), longest: timing.poll };
        keeper.pass().await;
        while keeper.served.is_none() {
            sleep(backoff.after(keeper.failures)).await;
            keeper.pass().await;
        }
        keeper
    }

    pub async fn run(mut self) {
        loop {
            sleep(self.timing.poll).await;
            self.pass().await;
        }
    }

    async fn pass(&mut self) {
        let Err(error) = self.converge().await else {
            self.failures = 0;
            return;
        };
        // The other replicas may have been cut off too, and need their full time.
        self.steady = None;
        self.failures = self.failures.saturating_add(1);
        if self.failures.is_power_of_two() {
            let error = format!("{error:#}");
            tracing::warn!(error, failures = self.failures, "cannot keep the webhook certificate current");
        }
    }

    async fn converge(&mut self) -> anyhow::Result<()> {
        let mut last = anyhow!("something else keeps changing the Secret or the CA bundles");
        for _ in 0..MAX_STEPS_PER_PASS {
            match self.step().await {
                Ok(ControlFlow::Break(())) => return Ok(()),
                Ok(ControlFlow::Continue(())) => {}
                // The next step starts from what the winner of the race wrote.
                Err(error) if matches!(error.downcast_ref(), Some(WriteError::Stale(_))) => last = error,
                Err(error) => return Err(error),
            }
        }
        Err(last)
    }

    async fn step(&mut self) -> anyhow::Result<ControlFlow<()>> {
        let configurations = self.read_configurations().await?;
        let secret = self.read_secret().await.with_context(|| format!("get Secret {}", self.names.secret))?;
        let now = Timestamp::now();
        let snapshot = Snapshot {
            steady_for: self.steady_for(&configurations, secret.as_ref(), now),
            service: &self.names.service,
            configurations: &configurations,
            secret: secret.as_ref(),
            served: self.served.as_ref(),
            now,
        };
        match next_step(&snapshot, self.timing) {
            Step::Issue => self.issue(secret.as_ref(), now).await.map(ControlFlow::Continue),
            Step::Publish(writes) => {
                // One configuration that cannot be written must not cost the other its CA.
                let results = join_all(writes.iter().map(|write| self.send(write))).await;
                results.into_iter().collect::<anyhow::Result<()>>().map(ControlFlow::Continue)
            }
            Step::Serve(issued) => {
                present(&self.identity, &issued.pair)?;
                (self.served, self.steady) = (Some(issued), None);
                Ok(ControlFlow::Break(()))
            }
            Step::Rest => Ok(ControlFlow::Break(())),
        }
    }

    async fn read_configurations(&self) -> anyhow::Result<Vec<Configuration>> {
        let mut found = Vec::new();
        for (kind, name) in KINDS.into_iter().zip(&self.names.configurations) {
            let json = self.cache.client().get(&kind, &Key::cluster_scoped(name)).await;
            if let Some(json) = json.with_context(|| format!("get {} {name}", kind.name))? {
                found.push(Configuration::parse(kind, &json)?);
            }
        }
        let view = View::new(&self.definitions, Arc::new(|| {}));
        for kind in conversion::kinds() {
            let crd = view
                .get::<CustomResourceDefinition>(&Key::cluster_scoped(format!(
                    "{}.{}",
                    kind.plural, kind.group
                )))
                .await;
            found.extend(
                crd.map_err(|wait| anyhow!(wait.message))?.as_deref().map(Configuration::of_conversion),
            );
        }
        Ok(found)
    }

    async fn read_secret(&self) -> Result<Option<Secret>, ApiError> {
        let json = self.cache.client().get(&Secret::KIND, &self.names.secret).await?;
        Ok(json.as_deref().map(serde_json::from_str).transpose()?)
    }

    fn steady_for(
        &mut self,
        configurations: &[Configuration],
        secret: Option<&Secret>,
        now: Timestamp,
    ) -> Duration {
        let service = &self.names.service;
        let seen = Seen {
            current: secret.and_then(|secret| Issued::read(secret, service, now)),
            bundles: configurations.iter().flat_map(|each| each.bundles(service)).collect(),
        };
        self.steady.take_if(|(last, _)| *last != seen);
        self.steady.get_or_insert((seen, Instant::now())).1.elapsed()
    }

    async fn issue(&self, live: Option<&Secret>, now: Timestamp) -> anyhow::Result<()> {
        let Names { service, secret, .. } = &self.names;
        let issued = Issued::generate(service, now)?;
        // Or every pass would replace it.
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
        let cache =
            if write.kind == CustomResourceDefinition::KIND { &self.definitions } else { &self.cache };
        // Every replica needs the certificate before it can lead, and each of these writes is conditional.
        writer::send(cache, &LeaseFence::always_open(), write).await.with_context(|| write.to_string())?;
        tracing::info!(%write, "updated the webhook certificate or its CA bundle");
        Ok(())
    }
}
