//! Keeps the objects of a Cluster's topology as its ClusterClass describes them.
//!
//! It is the second controller of Clusters. `observe` reads, has `capstan_topology` build each unit, and asks the API
//! server what only that can tell. `plan` turns the result into writes.

mod clean_up;
mod comparison;
mod conflicts;
mod hooks;
mod observe;
mod plan;
mod reader;
mod versions;

use std::num::NonZeroU16;
use std::sync::{Arc, OnceLock};

use capstan_api::conditions::{Conditions, ObservedAt};
use capstan_api::names::annotation;
use capstan_api::{Cluster, ClusterClass, MetaExt, Timestamp};
use capstan_runtime::{Plan, ReconcileError, View, Wait, WaitingFor};

pub(super) use self::comparison::compare;
use self::conflicts::Conflicts;
pub use self::hooks::deletion_hook;
use self::observe::Obstacle;
pub use self::observe::{Change, Goal, Observed, Pace, observe, observe_with};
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
        controllers.add(Topologies { first_pass: OnceLock::new() }, self.clustertopology_concurrency);
    }
}

struct Topologies {
    first_pass: OnceLock<Timestamp>,
}

impl Controller for Topologies {
    type Object = Cluster;
    const NAME: &'static str = "topology";
    const IS_PRIMARY: bool = false;
    const READS_TOPOLOGY_ONLY: bool = true;

    async fn reconcile(&self, view: &View, cluster: &Arc<Cluster>) -> Result<Plan<Cluster>, ReconcileError> {
        if cluster.spec.topology.is_none() {
            return Ok(Plan::new(&**cluster));
        }
        let first_pass = *self.first_pass.get_or_init(|| view.now());
        let conflicts = Conflicts::new(view.conflicts(&cluster.metadata.key()), first_pass);
        match observe_unless_paused(view, cluster).await {
            Ok(observed) => Ok(plan::plan(&observed, &conflicts)),
            Err(wait) if wait.reason == WaitingFor::ReadableObject => {
                Ok(plan::while_unreadable(cluster, wait, view.now()))
            }
            Err(wait) => Err(wait.into()),
        }
    }

    fn after_failure(cluster: &mut Cluster, error: &str, observed_at: ObservedAt) {
        plan::report_failure(cluster, plan::FAILED, error, observed_at);
    }

    fn conditions(cluster: &mut Cluster) -> &mut Conditions {
        &mut cluster.status.conditions
    }

    fn cluster_name(cluster: &Cluster) -> Option<&str> {
        Some(cluster.metadata.name())
    }
}

async fn observe_unless_paused(view: &View, cluster: &Arc<Cluster>) -> Result<Observed, Wait> {
    if cluster.is_take_over_held() || cluster.metadata.is_deleting() {
        return observe(view, cluster, Pace::Standstill).await;
    }
    let pause = class_pause(view, cluster).await;
    let pace = if pause.is_some() { Pace::Standstill } else { Pace::NextStep };
    let mut observed = observe(view, cluster, pace).await?;
    // The class may have been paused, and then edited, since the first look.
    if let Some(message) = pause.or(class_pause(view, cluster).await) {
        let wait = Wait::new(WaitingFor::Unpause, message);
        observed.goal = Some(Err(Obstacle { reason: plan::CLASS_PAUSED, wait }));
    }
    Ok(observed)
}

/// Says so if the Cluster's class is paused. What the class was before the pause is not kept, so the topology then
/// changes nothing at all.
pub async fn class_pause(view: &View, cluster: &Cluster) -> Option<String> {
    let key = cluster.class_key()?;
    // A class that cannot be read stops the topology by itself.
    let class = view.get::<ClusterClass>(&key).await.ok()??;
    class.metadata.annotation(annotation::PAUSED)?;
    Some(format!("ClusterClass {key} has the annotation {}", annotation::PAUSED))
}
