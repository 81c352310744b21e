//! Lists Capstan in clusterctl's inventory under the names of the providers that it replaces. With no core provider
//! there, `clusterctl init` would install upstream's over it.

mod plan;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use capstan_api::inventory::{self, Provider};
use capstan_api::{CustomResourceDefinition, Resource};
use capstan_runtime::writer::{self, WriteError};
use capstan_runtime::{ApiClient, Backoff, Cache, LeaseFence, View, Write};
use tokio::sync::Notify;

pub use self::plan::{CORE, Duty, KUBEADM_BOOTSTRAP, KUBEADM_CONTROL_PLANE};

const FIELD_MANAGER: &str = "capstan";
const BACKOFF: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(60) };
/// The least time between two passes, in case something else keeps undoing them.
const REST: Duration = Duration::from_secs(1);
/// A new CRD takes a moment to be served, so the first failures say nothing.
const FAILURES_TO_LOG: u32 = 4;

/// Never ends. A new entry goes in `own_namespace`.
pub async fn keep(server: ApiClient, fence: LeaseFence, own_namespace: String, duties: Vec<Duty>) {
    // An entry may be in any namespace, whichever the controllers watch.
    let cache = Cache::new(server, "");
    let mut failures = 0_u32;
    loop {
        let changed = Arc::new(Notify::new());
        let waker = changed.clone();
        let view = View::new(&cache, Arc::new(move || waker.notify_one()));
        match pass(&cache, &fence, &view, &own_namespace, &duties).await {
            Ok(()) => {
                failures = 0;
                tokio::join!(changed.notified(), tokio::time::sleep(REST));
            }
            Err(error) => {
                failures = failures.saturating_add(1);
                if failures >= FAILURES_TO_LOG && failures.is_power_of_two() {
                    tracing::warn!(error = format!("{error:#}"), "cannot keep clusterctl's inventory");
                }
                tokio::time::sleep(BACKOFF.after(failures)).await;
            }
        }
    }
}

async fn pass(
    cache: &Cache,
    fence: &LeaseFence,
    view: &View,
    own_namespace: &str,
    duties: &[Duty],
) -> anyhow::Result<()> {
    define_kind(cache, fence).await?;
    let entries = view.all::<Provider>().await?;
    for write in duties.iter().flat_map(|duty| plan::plan(*duty, &entries, own_namespace)) {
        writer::send(cache, fence, &write).await.with_context(|| write.to_string())?;
    }
    Ok(())
}

/// Waiting for clusterctl to do it would be too late: `init` reads the inventory as soon as it has.
async fn define_kind(cache: &Cache, fence: &LeaseFence) -> anyhow::Result<()> {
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
