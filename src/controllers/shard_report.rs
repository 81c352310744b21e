//! Reports the Clusters whose namespace no shard selects, or more than one. The coordinator runs this, because only it
//! knows every shard's selector.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU16;
use std::sync::Arc;

use capstan_api::conditions::Conditions;
use capstan_api::{Cluster, Key, MetaExt, Namespace, SignedDuration, Timestamp};
use capstan_runtime::telemetry::Scrape;
use capstan_runtime::{Event, Plan, ReconcileError, Shard, View, WaitingFor};
use parking_lot::Mutex;

use crate::shared::{Controller, ControllerGroup, controller};

/// Events expire after an hour.
const REPEAT_EVERY: SignedDuration = SignedDuration::from_mins(30);
const SETTLE_TIME: SignedDuration = SignedDuration::from_secs(3);
const WORKERS: NonZeroU16 = NonZeroU16::MIN.saturating_add(1);

pub fn register(controllers: &mut ControllerGroup, shards: Vec<Shard>) {
    controllers.add(ShardReport { shards, reasons: Mutex::default() }, WORKERS);
}

struct ShardReport {
    shards: Vec<Shard>,
    /// What is wrong with each namespace that does not have exactly one shard.
    reasons: Mutex<HashMap<String, &'static str>>,
}

impl Controller for ShardReport {
    type Object = Cluster;
    const NAME: &'static str = "shardreport";
    const IS_PRIMARY: bool = false;
    const READS_TOPOLOGY_ONLY: bool = true;

    /// This sets no condition. A new Cluster with a status would look to its shard like one that has had a manager.
    async fn reconcile(&self, view: &View, cluster: &Arc<Cluster>) -> Result<Plan<Cluster>, ReconcileError> {
        let (mut plan, namespace) = (Plan::new(&**cluster), cluster.metadata.key().namespace);
        let mut selecting: Vec<&str> = Vec::new();
        for shard in &self.shards {
            if view.is_selected::<Namespace>(&shard.namespaces(), &Key::cluster_scoped(&namespace)).await? {
                selecting.push(&shard.name);
            }
        }
        let (reason, message) = match selecting[..] {
            [_] => {
                self.reasons.lock().remove(&namespace);
                return Ok(plan);
            }
            [] => (
                "NoShard",
                format!("No shard selects namespace {namespace}, so its Clusters are not reconciled"),
            ),
            _ => (
                "SeveralShards",
                format!(
                    "Shards {} all select namespace {namespace}. Only one of them at a time reconciles its Clusters",
                    selecting.join(", ")
                ),
            ),
        };
        self.reasons.lock().insert(namespace, reason);

        // Each shard has a watch of its own, so a namespace that moves seems to have none or two for a moment.
        let next_event = view.memo::<Mutex<Option<Timestamp>>>(&message);
        let mut next_event = next_event.lock();
        let due = next_event.get_or_insert(view.now() + SETTLE_TIME);
        if *due <= view.now() {
            plan.events.push(Event { is_reminder: true, ..Event::warning(reason, &message) });
            *due = view.now() + REPEAT_EVERY;
        }
        plan.requeue_at(*due);
        plan.wait(WaitingFor::ValidSpec, message);
        Ok(plan)
    }

    fn measure(&self, clusters: impl Iterator<Item = Arc<Cluster>>, scrape: &mut Scrape) {
        for shard in &self.shards {
            let help = "1 for each shard that the coordinator expects, with the name of its Lease";
            scrape.gauge("capstan_shard_info", help).add(&[("name", &shard.lease_name())], 1.0);
        }
        let reasons = self.reasons.lock().clone();
        if reasons.is_empty() {
            return;
        }
        let mut counts: BTreeMap<(&str, &str), usize> = BTreeMap::new();
        // A paused Cluster is not reconciled, so its namespace may have been corrected since.
        for cluster in clusters.filter(|it| !controller::paused(&it.metadata, Some(it)).is_true()) {
            if let Some((namespace, reason)) = reasons.get_key_value(&cluster.metadata.key().namespace) {
                *counts.entry((namespace, reason)).or_default() += 1;
            }
        }
        let help = "Clusters in a namespace that no shard selects, or more than one";
        for ((namespace, reason), count) in counts {
            scrape
                .gauge("capstan_shard_misassigned_clusters", help)
                .add_count(&[("cluster_namespace", namespace), ("reason", reason)], count);
        }
    }

    fn conditions(cluster: &mut Cluster) -> &mut Conditions {
        &mut cluster.status.conditions
    }

    fn cluster_name(cluster: &Cluster) -> Option<&str> {
        Some(cluster.metadata.name())
    }
}
