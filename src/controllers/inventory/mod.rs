//! Lists Capstan in clusterctl's inventory, under the names of the providers that it replaces. If the inventory had no
//! core provider, `clusterctl init` would install upstream's over Capstan.

mod plan;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use capstan_api::inventory::{self, Provider};
use capstan_api::{CustomResourceDefinition, Resource};
use capstan_runtime::writer::{self, WriteError};
use capstan_runtime::{ApiClient, Backoff, Cache, LeaseFence, View, Write};
use tokio::sync::Notify;

pub use self::plan::{CORE, InventoryTask, KUBEADM_BOOTSTRAP, KUBEADM_CONTROL_PLANE};

const FIELD_MANAGER: &str = "capstan";
const BACKOFF: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(60) };
/// The least time between two reconciles, in case something else keeps undoing their writes.
const DEBOUNCE: Duration = Duration::from_secs(1);
/// A new CRD takes a moment to be served, so the first few failures are not logged.
const FAILURES_TO_LOG: u32 = 4;

/// Keeps the inventory up to date, and never returns. New entries are created in `own_namespace`.
pub async fn run(client: ApiClient, fence: LeaseFence, own_namespace: String, tasks: Vec<InventoryTask>) {
    // An entry may be in any namespace, even if the controllers watch only one.
    let cache = Cache::new(client, "");
    let mut failures = 0_u32;
    loop {
        let changed = Arc::new(Notify::new());
        let trigger = changed.clone();
        let view = View::new(&cache, Arc::new(move || trigger.notify_one()));
        match reconcile(&cache, &fence, &view, &own_namespace, &tasks).await {
            Ok(()) => {
                failures = 0;
                tokio::join!(changed.notified(), tokio::time::sleep(DEBOUNCE));
            }
            Err(error) => {
                failures = failures.saturating_add(1);
                if failures >= FAILURES_TO_LOG && failures.is_power_of_two() {
                    tracing::warn!(error = format!("{error:#}"), "cannot update clusterctl's inventory");
                }
                tokio::time::sleep(BACKOFF.after(failures)).await;
            }
        }
    }
}

async fn reconcile(
    cache: &Cache,
    fence: &LeaseFence,
    view: &View,
    own_namespace: &str,
    tasks: &[InventoryTask],
) -> anyhow::Result<()> {
    ensure_crd(cache, fence).await?;
    let entries = view.all::<Provider>().await?;
    for write in tasks.iter().flat_map(|task| plan::plan(*task, &entries, own_namespace)) {
        writer::send(cache, fence, &write).await.with_context(|| write.to_string())?;
    }
    Ok(())
}

/// Creates the inventory's CRD if it is missing. Waiting for clusterctl to create it would be too late, because
/// `clusterctl init` reads the inventory right after that.
async fn ensure_crd(cache: &Cache, fence: &LeaseFence) -> anyhow::Result<()> {
    let write = Write::apply_new(FIELD_MANAGER, &CustomResourceDefinition::KIND, inventory::crd());
    let found = cache.client().get(&CustomResourceDefinition::KIND, &write.key).await;
    if found.context("reading its CRD")?.is_some() {
        return Ok(());
    }
    match writer::send(cache, fence, &write).await {
        Ok(_) | Err(WriteError::Stale(_)) => Ok(()),
        Err(error) => Err(error).with_context(|| write.to_string()),
    }
}
