//! Keeps the objects of a Cluster's topology as its ClusterClass describes them.
//!
//! It is the second controller of Clusters. `observe` reads, has `crate::topology` build each unit, and asks the API
//! server what only that can tell. `plan` turns the result into writes.

mod clean_up;
mod comparison;
mod observe;
mod plan;
mod reader;
mod versions;

use std::num::NonZeroU16;
use std::sync::Arc;

pub(super) use self::comparison::compare;
pub use self::observe::{Change, Goal, Observed, Pace, observe};
pub use self::plan::plan;
use crate::api::conditions::{Conditions, Stamp};
use crate::api::{Cluster, MetaExt};
use crate::runtime::{Controller, Manager, Plan, View};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most Clusters whose topologies are reconciled at a time.
    #[arg(long, default_value = "50", value_name = "COUNT")]
    clustertopology_concurrency: NonZeroU16,
}

impl Options {
    pub fn register(&self, manager: &mut Manager) {
        manager.add(Topologies, self.clustertopology_concurrency);
    }
}

struct Topologies;

impl Controller for Topologies {
    type Object = Cluster;
    const NAME: &'static str = "topology";
    const IS_PRIMARY: bool = false;
    const READS_GIST: bool = true;

    async fn reconcile(&self, view: &View, cluster: &Arc<Cluster>) -> anyhow::Result<Plan<Cluster>> {
        if cluster.spec.topology.is_none() {
            return Ok(Plan::new(&**cluster));
        }
        let pace = if cluster.is_held() { Pace::Standstill } else { Pace::NextStep };
        Ok(plan(&observe(view, cluster, pace).await?))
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
