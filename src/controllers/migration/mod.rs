//! Frees Capstan's CRDs of their old API versions, so that those can be removed: it has every object stored in the
//! present version, and takes the versions that are not served out of `managedFields`.

mod plan;
mod sweep;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use capstan_api::names::group;
use capstan_api::{CustomResourceDefinition, Kind, MetaExt, conversion};
use capstan_runtime::writer::{self, WriteError};
use capstan_runtime::{ApiClient, Backoff, Cache, LeaseFence, Rate, View};
use tokio::sync::Notify;

use self::plan::{Phase, Work};
use self::sweep::Sweep;
use crate::shared::ControllerGroup;

/// Apart from the controllers' limit, so that a large fleet's migration does not hold them up.
const RATE: Rate = Rate { per_second: 20.0, burst: 20 };
const BACKOFF: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(600) };
/// An API server that has yet to see a CRD's new storage version would store an object in the old one again.
const TIME_TO_SWITCH: Duration = Duration::from_secs(5);
/// The least time between two passes, in case something else keeps undoing them.
const REST: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The phases of the migration of Capstan's CRDs to leave out.
    #[arg(long, value_enum, value_delimiter = ',', value_name = "LIST")]
    skip_crd_migration_phases: Vec<Phase>,
}

impl Options {
    /// Each CRD is migrated under the Lease of its provider, so it is left alone while upstream's manager leads.
    pub fn register(
        &self,
        groups: &mut [ControllerGroup; 3],
        cache: &Cache,
        server: &ApiClient,
        namespace: &str,
    ) {
        let provider_of = |kind: &Kind| match &*kind.group {
            group::BOOTSTRAP => 1,
            group::CONTROL_PLANE => 2,
            _ => 0,
        };
        let objects = Cache::new(server.limited_to(RATE), "");
        for (provider, group) in groups.iter_mut().enumerate().filter(|(_, group)| !group.manager.is_empty())
        {
            let kinds = conversion::kinds().into_iter().filter(|kind| provider_of(kind) == provider);
            group.manager.add_job("CRD migration", |fence| {
                let migrator = Migrator {
                    definitions: cache.clone(),
                    objects: objects.clone(),
                    fence,
                    skipped: self.skip_crd_migration_phases.clone(),
                    sees_all: namespace.is_empty(),
                };
                migrator.run(kinds.map(Sweep::new).collect())
            });
        }
    }
}

struct Migrator {
    definitions: Cache,
    /// It watches nothing.
    objects: Cache,
    fence: LeaseFence,
    skipped: Vec<Phase>,
    sees_all: bool,
}

impl Migrator {
    /// Never ends.
    async fn run(self, mut sweeps: Vec<Sweep>) {
        let mut failures = 0_u32;
        loop {
            let changed = Arc::new(Notify::new());
            let waker = changed.clone();
            let view = View::new(&self.definitions, Arc::new(move || waker.notify_one()));
            if self.pass(&view, &mut sweeps).await {
                failures = 0;
                tokio::join!(changed.notified(), tokio::time::sleep(REST));
            } else {
                failures = failures.saturating_add(1);
                _ = tokio::time::timeout(BACKOFF.after(failures), changed.notified()).await;
                tokio::time::sleep(REST).await;
            }
        }
    }

    /// Returns whether all went well. One kind's trouble holds up no other.
    async fn pass(&self, view: &View, sweeps: &mut [Sweep]) -> bool {
        let mut due = Vec::new();
        for sweep in sweeps {
            let Some(definition) = definition(view, &sweep.kind).await else { continue };
            let Some(work) = Work::of(&definition, &sweep.kind, &self.skipped) else {
                // If work comes up again, as after a restore of etcd, none of it counts as done.
                *sweep = Sweep::new(sweep.kind.clone());
                continue;
            };
            let is_new = sweep.turn_to(&definition);
            if self.sees_all {
                due.push((sweep, definition, work));
            } else if is_new && work.rewrites {
                let crd = definition.metadata.name();
                tracing::warn!(
                    crd,
                    "objects may be stored in an old version, and --namespace prevents their migration"
                );
            }
        }
        if due.iter().any(|(.., work)| work.rewrites) {
            tokio::time::sleep(TIME_TO_SWITCH).await;
        }
        let mut is_well = true;
        for (sweep, definition, work) in due {
            if let Err(error) = self.migrate(view, sweep, &definition, work).await {
                tracing::warn!(
                    crd = definition.metadata.name(),
                    error = format!("{error:#}"),
                    "cannot migrate"
                );
                is_well = false;
            }
        }
        is_well
    }

    async fn migrate(
        &self,
        view: &View,
        sweep: &mut Sweep,
        before: &CustomResourceDefinition,
        work: Work,
    ) -> anyhow::Result<()> {
        sweep.run(&self.objects, &self.fence, before, work).await?;
        let Some(now) = definition(view, &sweep.kind).await else { return Ok(()) };
        // The change that it makes, or that it loses a race to, starts the next pass.
        let Some(write) = plan::record(before, &now, &sweep.kind, work) else { return Ok(()) };
        match writer::send(&self.objects, &self.fence, &write).await {
            Ok(_) | Err(WriteError::Stale(_)) => Ok(()),
            Err(error) => Err(error).with_context(|| write.to_string()),
        }
    }
}

/// A watch that fails says so itself, and its recovery starts another pass.
async fn definition(view: &View, kind: &Kind) -> Option<Arc<CustomResourceDefinition>> {
    let index = CustomResourceDefinition::of_kind(&kind.group, &kind.name);
    view.find::<CustomResourceDefinition>(index)
        .await
        .ok()?
        .into_iter()
        .find(|definition| definition.is_established())
}
