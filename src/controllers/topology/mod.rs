//! The topology controller: keeps the objects of a Cluster's `spec.topology` as its ClusterClass describes them. It
//! reconciles Clusters, alongside the Cluster controller.
//!
//! A topology consists of units: the infrastructure cluster, the control plane and each group of workers. `observe`
//! reads their current state and has `capstan_topology` build their desired state, with dry runs where only the API
//! server can compare two templates. `plan` turns the result into writes.

mod build;
mod clean_up;
mod comparison;
mod conflicts;
mod error;
mod hooks;
mod observe;
mod ownership;
mod plan;
mod reader;
mod scaling;
mod source;
mod state;
mod status;
mod upgrade_plan;
mod withheld;

use std::num::NonZeroU16;
use std::sync::{Arc, OnceLock};

use capstan_api::conditions::{Conditions, ObservedAt};
use capstan_api::names::annotation;
use capstan_api::{Cluster, ClusterClass, MetaExt, Timestamp};
use capstan_extensions::Extensions;
use capstan_runtime::{Plan, ReconcileError, View, Wait, WaitingFor};

pub(super) use self::comparison::compare;
use self::conflicts::Conflicts;
use self::error::TopologyError;
use self::hooks::Lifecycle;
pub use self::observe::{observe, observe_with};
pub use self::state::{Change, DesiredState, Lookahead, Observed};
pub(crate) use self::status::{AWAITING_PLAN, is_deferral};
use crate::shared::{Controller, ControllerGroup};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most Clusters whose topologies are reconciled at a time.
    #[arg(long, default_value = "50", value_name = "COUNT")]
    clustertopology_concurrency: NonZeroU16,
}

impl Options {
    pub fn register(&self, controllers: &mut ControllerGroup) {
        let extensions = controllers.extensions.clone();
        controllers.add(
            TopologyController { extensions, first_reconcile_at: OnceLock::new() },
            self.clustertopology_concurrency,
        );
    }
}

struct TopologyController {
    extensions: Extensions,
    first_reconcile_at: OnceLock<Timestamp>,
}

impl Controller for TopologyController {
    type Object = Cluster;
    const NAME: &'static str = "topology";
    const IS_PRIMARY: bool = false;
    const READS_TOPOLOGY_ONLY: bool = true;

    async fn reconcile(&self, view: &View, cluster: &Arc<Cluster>) -> Result<Plan<Cluster>, ReconcileError> {
        if cluster.spec.topology.is_none() {
            return Ok(Plan::new(&**cluster));
        }
        let first_reconcile_at = view.managed_since(&self.first_reconcile_at);
        let conflicts = Conflicts::new(view.conflicts(&cluster.metadata.key()), first_reconcile_at);
        match observe_unless_paused(view, &self.extensions, cluster).await {
            // Throttling says nothing about the topology, so the status stays as it is.
            Ok(Observed { desired_state: Some(Err(error)), .. })
                if error.wait.reason == WaitingFor::ApiServer =>
            {
                Err(error.wait.into())
            }
            Ok(observed) => Ok(plan::plan(&observed, &conflicts)),
            Err(wait) if wait.reason == WaitingFor::ReadableObject => {
                Ok(plan::while_unreadable(cluster, wait, view.now()))
            }
            Err(wait) => Err(wait.into()),
        }
    }

    fn after_failure(cluster: &mut Cluster, error: &str, observed_at: ObservedAt) {
        status::report_failure(cluster, status::FAILED, error, observed_at);
    }

    fn conditions(cluster: &mut Cluster) -> &mut Conditions {
        &mut cluster.status.conditions
    }

    fn cluster_name(cluster: &Cluster) -> Option<&str> {
        Some(cluster.metadata.name())
    }
}

async fn observe_unless_paused(
    view: &View,
    extensions: &Extensions,
    cluster: &Arc<Cluster>,
) -> Result<Observed, Wait> {
    if cluster.is_take_over_held() || cluster.metadata.is_deleting() {
        return observe(view, extensions, cluster, Lookahead::CurrentOnly).await;
    }
    let pause = class_pause(view, cluster).await;
    let lookahead = if pause.is_some() { Lookahead::CurrentOnly } else { Lookahead::NextStep };
    let mut observed = observe(view, extensions, cluster, lookahead).await?;
    // Check again, because the ClusterClass may have been paused and then edited since the first check.
    if let Some(message) = pause.or(class_pause(view, cluster).await) {
        let wait = Wait::new(WaitingFor::Unpause, message);
        observed.desired_state = Some(Err(TopologyError::new(status::CLASS_PAUSED, wait)));
        (observed.lifecycle, observed.resizes) = (Lifecycle::unchanged(cluster), Vec::new());
    }
    Ok(observed)
}

/// Returns a message if the Cluster's ClusterClass is paused. Capstan keeps no copy of the class from before the pause,
/// so the topology then changes nothing at all.
pub async fn class_pause(view: &View, cluster: &Cluster) -> Option<String> {
    let key = cluster.class_key()?;
    // An error can be ignored here, because an unreadable ClusterClass stops the topology anyway.
    let class = view.get::<ClusterClass>(&key).await.ok()??;
    class.metadata.annotation(annotation::PAUSED)?;
    Some(format!("ClusterClass {key} has the annotation {}", annotation::PAUSED))
}
