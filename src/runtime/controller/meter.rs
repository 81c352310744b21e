//! What a running controller adds to a scrape. One that waits for its Lease adds nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Controller, Loop};
use crate::api::{Cluster, MetaExt, Resource};
use crate::runtime::pass::is_selected;
use crate::runtime::plan::WaitingFor;
use crate::telemetry::{Scrape, Source};

/// How an object's last pass ended, if not as done.
#[derive(Clone, Copy)]
pub(super) enum Standing {
    Waiting(WaitingFor),
    Failing,
}

pub(super) struct Meter<C> {
    pub of: Arc<Loop<C>>,
    pub concurrency: usize,
}

impl<C: Controller> Source for Meter<C> {
    fn measure(&self, scrape: &mut Scrape) {
        let controller = ("controller", C::NAME);
        self.of.queue.measure(scrape);
        scrape
            .gauge("controller_runtime_max_concurrent_reconciles", "The most passes at a time")
            .add_count(&[controller], self.concurrency);

        let (mut waiting, mut failing) = (BTreeMap::new(), 0);
        for standing in self.of.standings.lock().values() {
            match standing {
                Standing::Waiting(reason) => *waiting.entry(*reason).or_default() += 1,
                Standing::Failing => failing += 1,
            }
        }
        scrape
            .gauge("capstan_failing_objects", "Objects whose last pass failed")
            .add_count(&[controller], failing);
        let samples = scrape.gauge("capstan_waiting_objects", "Objects whose last pass ended waiting");
        for (reason, count) in waiting {
            samples.add_count(&[controller, ("reason", &format!("{reason:?}"))], count);
        }

        let is_synced = self.of.store.is_synced();
        scrape
            .gauge("capstan_cache_synced", "1 while the controller's own kind is watched")
            .add(&[controller], is_synced);
        // What a broken watch left behind may be long out of date.
        if is_synced {
            let objects = self.of.store.all().into_iter().filter_map(|entry| entry.typed::<C::Object>());
            self.of.controller.measure(objects.filter(|object| self.is_ours(object)), scrape);
        }
    }
}

impl<C: Controller> Meter<C> {
    fn is_ours(&self, object: &C::Object) -> bool {
        let Some(filter) = &self.of.watch_filter else { return true };
        let key = C::cluster_name(object).map(|name| object.meta().key().sibling(name));
        let cluster = key.and_then(|key| self.of.cache.peek(&Cluster::KIND, &key)?.typed::<Cluster>());
        is_selected(filter, object.meta(), cluster.as_deref())
    }
}
