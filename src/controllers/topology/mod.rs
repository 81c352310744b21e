//! Keeps the objects of a Cluster's topology as its ClusterClass describes them.
//!
//! It is the second controller of Clusters. `observe` reads, has `crate::topology` build each unit, and asks the API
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

pub(super) use self::comparison::compare;
use self::conflicts::Conflicts;
pub use self::hooks::deletion_hook;
use self::observe::Obstacle;
pub use self::observe::{Change, Goal, Observed, Pace, observe, observe_with};
use crate::api::conditions::{Conditions, Stamp};
use crate::api::names::annotation;
use crate::api::{Cluster, ClusterClass, MetaExt, Timestamp};
use crate::runtime::{Controller, Hold, Manager, Plan, View, WaitingFor};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most Clusters whose topologies are reconciled at a time.
    #[arg(long, default_value = "50", value_name = "COUNT")]
    clustertopology_concurrency: NonZeroU16,
}

impl Options {
    pub fn register(&self, manager: &mut Manager) {
        manager.add(Topologies { first_pass: OnceLock::new() }, self.clustertopology_concurrency);
    }
}

struct Topologies {
    first_pass: OnceLock<Timestamp>,
}

impl Controller for Topologies {
    type Object = Cluster;
    const NAME: &'static str = "topology";
    const IS_PRIMARY: bool = false;
    const READS_GIST: bool = true;

    async fn reconcile(&self, view: &View, cluster: &Arc<Cluster>) -> anyhow::Result<Plan<Cluster>> {
        if cluster.spec.topology.is_none() {
            return Ok(Plan::new(&**cluster));
        }
        let first_pass = *self.first_pass.get_or_init(|| view.now());
        let conflicts = Conflicts::new(view.conflicts(&cluster.metadata.key()), first_pass);
        match observe_unless_paused(view, cluster).await {
            Ok(observed) => Ok(plan::plan(&observed, &conflicts)),
            Err(hold) if hold.reason == WaitingFor::ReadableObject => {
                Ok(plan::while_unreadable(cluster, hold, view.now()))
            }
            Err(hold) => Err(hold.into()),
        }
    }

    fn after_failure(cluster: &mut Cluster, error: &str, stamp: Stamp) {
        plan::report_failure(cluster, plan::FAILED, error, stamp);
    }

    fn conditions(cluster: &mut Cluster) -> &mut Conditions {
        &mut cluster.status.conditions
    }

    fn cluster_name(cluster: &Cluster) -> Option<&str> {
        Some(cluster.metadata.name())
    }
}

async fn observe_unless_paused(view: &View, cluster: &Arc<Cluster>) -> Result<Observed, Hold> {
    if cluster.is_held() || cluster.metadata.is_deleting() {
        return observe(view, cluster, Pace::Standstill).await;
    }
    let pause = class_pause(view, cluster).await;
    let pace = if pause.is_some() { Pace::Standstill } else { Pace::NextStep };
    let mut observed = observe(view, cluster, pace).await?;
    // The class may have been paused, and then edited, since the first look.
    if let Some(message) = pause.or(class_pause(view, cluster).await) {
        let hold = Hold::new(WaitingFor::Unpause, message);
        observed.goal = Some(Err(Obstacle { reason: plan::CLASS_PAUSED, hold }));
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
