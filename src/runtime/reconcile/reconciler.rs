//! What the runtime needs from a controller.

use std::sync::Arc;
use std::time::Duration;

use capstan_meta::conditions::ObservedAt;
use capstan_meta::{Kind, Resource};

use super::error::ReconcileError;
use super::plan::{Event, Plan};
use super::view::View;
use crate::backoff::Backoff;
use crate::cache::Cache;
use crate::telemetry::Scrape;
use crate::write::Write;

pub trait Reconciler: Send + Sync + 'static {
    type Object: Resource;
    /// The controller's name in logs, events and metrics.
    const NAME: &'static str;
    /// True if a fleet has about as many of these objects as Machines. They then get a pool of permits of their own.
    const HAS_OBJECT_PER_MACHINE: bool;
    /// True if only a change to the topology fingerprint of an object that was read triggers a reconcile.
    const READS_TOPOLOGY_ONLY: bool;

    /// Observes through `view` and plans. `None` means that the object is not this manager's to reconcile.
    fn plan(
        &self,
        view: &View,
        object: &Arc<Self::Object>,
    ) -> impl Future<Output = Result<Option<Plan<Self::Object>>, ReconcileError>> + Send;

    /// The cluster under which the object's field conflicts are reported.
    fn cluster_name(object: &Self::Object) -> Option<&str>;

    /// Reports a failed write in the status. This is called only if the planned status depends on the writes.
    fn after_failure(object: &mut Self::Object, error: &str, observed_at: ObservedAt);

    /// Is called with the writes with a [`crate::Reason`] that have succeeded. Returns the events to publish for them.
    fn events_for(&self, cache: &Cache, object: &Self::Object, writes: &[&Write]) -> Vec<Event>;

    /// Is called at once for each such write, so that a later timeout cannot lose it.
    fn after_write(&self, cache: &Cache, write: &Write);

    /// Whether this program converts every version that the kind's CRD lists, including those that are not served.
    fn converts(kind: &Kind) -> bool;

    /// Adds the state of the controller's objects to a scrape. The iterator decodes one object at a time to save
    /// memory, so do not collect them.
    fn measure(&self, cache: &Cache, objects: impl Iterator<Item = Arc<Self::Object>>, scrape: &mut Scrape);
}

#[derive(Clone, Copy, Debug)]
pub struct ReconcileOptions {
    /// A reconcile that takes longer is cancelled, and counts as failed.
    pub time_limit: Duration,
    /// The delays between retries.
    pub backoff: Backoff,
    /// How long a field is left alone after another writer has reverted it.
    pub field_backoff: Backoff,
    /// How long a status may stay unwritten: see [`Plan::may_postpone_status`].
    pub status_delay: Duration,
}

impl Default for ReconcileOptions {
    fn default() -> Self {
        Self {
            time_limit: Duration::from_secs(60),
            backoff: Backoff { first: Duration::from_millis(200), longest: Duration::from_secs(120) },
            field_backoff: crate::conflict::BACKOFF,
            status_delay: Duration::from_secs(1),
        }
    }
}
