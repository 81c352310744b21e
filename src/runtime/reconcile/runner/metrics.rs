//! The metrics of a running controller. One that is waiting for its Lease reports none.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use capstan_meta::Key;

use super::Runner;
use crate::reconcile::execute::ReconcileResult;
use crate::reconcile::{Outcome, Reconciler};
use crate::telemetry::{METRICS, Scrape, Source};
use crate::wait::WaitingFor;

/// How an object's last reconcile ended, if not as done.
#[derive(Clone, Copy)]
pub(super) enum Unfinished {
    Waiting(WaitingFor),
    Failing,
}

impl<R: Reconciler> Runner<R> {
    pub(super) fn record_metrics(&self, key: &Key, result: &ReconcileResult, took: Duration) {
        let mut unfinished = self.unfinished.lock();
        let label = match &result.outcome {
            Outcome::Done => {
                unfinished.remove(key);
                "success"
            }
            Outcome::Waiting(wait) => {
                METRICS.count_wait(R::NAME, &format!("{:?}", wait.reason));
                // A lost race does not end whatever the object was waiting for before.
                if wait.reason != WaitingFor::FreshCache || !unfinished.contains_key(key) {
                    unfinished.insert(key.clone(), Unfinished::Waiting(wait.reason));
                }
                "requeue"
            }
            Outcome::Failed(_) => {
                unfinished.insert(key.clone(), Unfinished::Failing);
                "error"
            }
        };
        if result.needs_retry {
            METRICS.count_retry(R::NAME);
        }
        METRICS.count_reconcile(R::NAME, label, took);
    }
}

pub(super) struct ControllerMetrics<R> {
    pub runner: Arc<Runner<R>>,
    pub concurrency: usize,
}

impl<R: Reconciler> Source for ControllerMetrics<R> {
    fn measure(&self, scrape: &mut Scrape) {
        let (runner, controller) = (&self.runner, ("controller", R::NAME));
        runner.requests.measure(scrape);
        scrape
            .gauge("controller_runtime_max_concurrent_reconciles", "The most reconciles at a time")
            .add_count(&[controller], self.concurrency);

        let (mut waiting, mut failing) = (BTreeMap::new(), 0);
        for object in runner.unfinished.lock().values() {
            match object {
                Unfinished::Waiting(reason) => *waiting.entry(*reason).or_default() += 1,
                Unfinished::Failing => failing += 1,
            }
        }
        scrape
            .gauge("capstan_failing_objects", "Objects whose last reconcile failed")
            .add_count(&[controller], failing);
        let samples = scrape.gauge("capstan_waiting_objects", "Objects whose last reconcile ended waiting");
        for (reason, count) in waiting {
            samples.add_count(&[controller, ("reason", &format!("{reason:?}"))], count);
        }

        let is_synced = runner.store.is_synced();
        scrape
            .gauge("capstan_cache_synced", "1 while the controller's own kind is watched")
            .add(&[controller], is_synced);
        // While the watch is broken, the cached objects may be long out of date.
        if is_synced {
            let objects = runner.store.all().into_iter().filter_map(|entry| entry.typed::<R::Object>());
            runner.reconciler.measure(&runner.shared.cache, objects, scrape);
        }
    }
}
