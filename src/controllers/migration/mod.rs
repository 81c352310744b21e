//! CRD migration, which lets the old API versions be removed from Capstan's CRDs. It has every object stored again in
//! the current storage version, and removes the versions that are not served from `managedFields`.

mod objects;
mod plan;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use capstan_api::names::group;
use capstan_api::{CustomResourceDefinition, Kind, MetaExt, conversion};
use capstan_runtime::writer::{self, WriteError};
use capstan_runtime::{ApiClient, Backoff, Cache, LeaseFence, Rate, View};
use tokio::sync::Notify;

use self::objects::KindMigration;
use self::plan::{PendingPhases, Phase};
use crate::shared::ControllerGroup;

/// This limit is separate from that of the controllers, so that migrating a large fleet does not slow them down.
const RATE: Rate = Rate { per_second: 20.0, burst: 20 };
const BACKOFF: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(600) };
/// How long to wait before objects are stored again. An API server that has not yet seen the CRD's new storage version
/// would store them in the old one.
const STORAGE_VERSION_DELAY: Duration = Duration::from_secs(5);
/// The least time between two reconciles, in case something else keeps undoing their writes.
const DEBOUNCE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The phases of the migration of Capstan's CRDs to leave out.
    #[arg(long, value_enum, value_delimiter = ',', value_name = "LIST")]
    skip_crd_migration_phases: Vec<Phase>,
}

impl Options {
    /// `groups` are those of the core, the bootstrap and the control plane provider, in that order. Each CRD is
    /// migrated under the Lease of its provider, so it is left alone while upstream's manager is the leader.
    pub fn register(
        &self,
        groups: &mut [ControllerGroup; 3],
        cache: &Cache,
        client: &ApiClient,
        namespace: &str,
    ) {
        let provider_of = |kind: &Kind| match &*kind.group {
            group::BOOTSTRAP => Provider::Bootstrap,
            group::CONTROL_PLANE => Provider::ControlPlane,
            _ => Provider::Core,
        };
        let objects = Cache::new(client.limited_to(RATE), "");
        let providers = [Provider::Core, Provider::Bootstrap, Provider::ControlPlane];
        for (provider, group) in providers.into_iter().zip(groups) {
            if group.manager.is_empty() {
                continue;
            }
            let kinds = conversion::kinds().into_iter().filter(|kind| provider_of(kind) == provider);
            group.manager.add_job("CRD migration", |fence| {
                let migrator = Migrator {
                    definitions: cache.clone(),
                    objects: objects.clone(),
                    fence,
                    skipped: self.skip_crd_migration_phases.clone(),
                    watches_all_namespaces: namespace.is_empty(),
                };
                migrator.run(kinds.map(KindMigration::new).collect())
            });
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Provider {
    Core,
    Bootstrap,
    ControlPlane,
}

/// Migrates the CRDs of one provider.
struct Migrator {
    /// The cache that watches the CRDs.
    definitions: Cache,
    /// This cache watches nothing. It only carries the rate-limited requests of the migration.
    objects: Cache,
    fence: LeaseFence,
    skipped: Vec<Phase>,
    watches_all_namespaces: bool,
}

impl Migrator {
    /// Never returns.
    async fn run(self, mut migrations: Vec<KindMigration>) {
        let mut failures = 0_u32;
        loop {
            let changed = Arc::new(Notify::new());
            let trigger = changed.clone();
            let view = View::new(&self.definitions, Arc::new(move || trigger.notify_one()));
            if self.reconcile(&view, &mut migrations).await {
                failures = 0;
                tokio::join!(changed.notified(), tokio::time::sleep(DEBOUNCE));
            } else {
                failures = failures.saturating_add(1);
                _ = tokio::time::timeout(BACKOFF.after(failures), changed.notified()).await;
                tokio::time::sleep(DEBOUNCE).await;
            }
        }
    }

    /// Returns whether every migration succeeded. A failure for one kind does not stop the others.
    async fn reconcile(&self, view: &View, migrations: &mut [KindMigration]) -> bool {
        let mut pending = Vec::new();
        for migration in migrations {
            let Some(definition) = established_crd(view, &migration.kind).await else { continue };
            let Some(phases) = PendingPhases::of(&definition, &migration.kind, &self.skipped) else {
                // Forget the progress. If the CRD needs a migration again, as after a restore of etcd, every object has
                // to be migrated again.
                *migration = KindMigration::new(migration.kind.clone());
                continue;
            };
            let has_changed = migration.reset_if_changed(&definition);
            if self.watches_all_namespaces {
                pending.push((migration, definition, phases));
            } else if has_changed && phases.migrate_storage {
                let crd = definition.metadata.name();
                tracing::warn!(
                    crd,
                    "objects may be stored in an old version, and --namespace prevents their migration"
                );
            }
        }
        if pending.iter().any(|(.., phases)| phases.migrate_storage) {
            tokio::time::sleep(STORAGE_VERSION_DELAY).await;
        }
        let mut has_succeeded = true;
        for (migration, definition, phases) in pending {
            if let Err(error) = self.migrate(view, migration, &definition, phases).await {
                tracing::warn!(
                    crd = definition.metadata.name(),
                    error = format!("{error:#}"),
                    "cannot migrate"
                );
                has_succeeded = false;
            }
        }
        has_succeeded
    }

    async fn migrate(
        &self,
        view: &View,
        migration: &mut KindMigration,
        before: &CustomResourceDefinition,
        phases: PendingPhases,
    ) -> anyhow::Result<()> {
        migration.run(&self.objects, &self.fence, before, phases).await?;
        let Some(latest) = established_crd(view, &migration.kind).await else { return Ok(()) };
        // This write changes the CRD, which triggers the next reconcile. So does any change that makes the write fail
        // as stale.
        let Some(write) = plan::record_completion(before, &latest, &migration.kind, phases) else {
            return Ok(());
        };
        match writer::send(&self.objects, &self.fence, &write).await {
            Ok(_) | Err(WriteError::Stale(_)) => Ok(()),
            Err(error) => Err(error).with_context(|| write.to_string()),
        }
    }
}

/// Returns `None` on an error too: a failing watch reports itself, and its recovery triggers another reconcile.
async fn established_crd(view: &View, kind: &Kind) -> Option<Arc<CustomResourceDefinition>> {
    let index = CustomResourceDefinition::of_kind(&kind.group, &kind.name);
    view.find::<CustomResourceDefinition>(index)
        .await
        .ok()?
        .into_iter()
        .find(|definition| definition.is_established())
}
