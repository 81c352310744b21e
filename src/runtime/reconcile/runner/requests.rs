//! Tells kube's `applier` which objects to reconcile, and keeps the `workqueue_*` metrics.

use std::collections::HashMap;
use std::sync::Arc;

use capstan_meta::{Key, ObjectMeta, resource};
use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use kube::runtime::controller::Action;
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::Event;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::requeue::{Requeue, RequeueCause};
use crate::permits::{ConcurrencyLimits, ControllerLimits, Permit, Priority};
use crate::telemetry::{METRICS, Scrape, queue_labels};

/// The applier reconciles only objects that are in its store. Capstan's cache has the real objects, so that store gets a
/// placeholder for each object that is due. A deleted object therefore gets a last reconcile, which drops its state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Placeholder {
    pub metadata: ObjectMeta,
}

resource!(Placeholder, "", "v1", "placeholders");

pub(super) struct Requests {
    controller: &'static str,
    limits: ControllerLimits,
    to_applier: UnboundedSender<ObjectRef<Placeholder>>,
    due: Mutex<Due>,
}

#[derive(Default)]
struct Due {
    objects: HashMap<Key, Progress>,
    /// This has the same keys as `objects`.
    placeholders: Writer<Placeholder>,
}

#[derive(Default)]
struct Progress {
    /// A reconcile that has not started yet, and when it was first requested.
    requested: Option<(Priority, Instant)>,
    running_since: Option<Instant>,
    timer: Option<RequeueCause>,
}

impl Requests {
    /// Also returns the store and the stream of requests for the applier.
    pub(super) fn new(
        controller: &'static str,
        limits: &ConcurrencyLimits,
        concurrency: usize,
        has_object_per_machine: bool,
    ) -> (Arc<Self>, Store<Placeholder>, UnboundedReceiver<ObjectRef<Placeholder>>) {
        let (to_applier, stream) = mpsc::unbounded();
        let sender = to_applier.clone();
        let on_grant = move |key: &Key| _ = sender.unbounded_send(reference(key));
        let limits = limits.add_controller(concurrency, has_object_per_machine, Arc::new(on_grant));
        let mut due = Due::default();
        // The applier starts once its store has had a first list.
        due.placeholders.apply_watcher_event(&Event::InitDone);
        let store = due.placeholders.as_reader();
        (Arc::new(Self { controller, limits, to_applier, due: Mutex::new(due) }), store, stream)
    }

    pub(super) fn request(&self, key: &Key, priority: Priority) {
        let Due { objects, placeholders } = &mut *self.due.lock();
        let progress = objects.entry(key.clone()).or_insert_with(|| {
            placeholders.apply_watcher_event(&Event::Apply(placeholder(key)));
            Progress::default()
        });
        match &mut progress.requested {
            // The reconcile that was requested earlier will see this change too.
            Some((earlier, _)) if *earlier >= priority => {}
            Some((earlier, _)) => {
                *earlier = priority;
                self.limits.raise_priority(key, priority);
            }
            None => {
                progress.requested = Some((priority, Instant::now()));
                METRICS.count_queued(self.controller);
                // This fails only after the manager has stopped.
                _ = self.to_applier.unbounded_send(reference(key));
            }
        }
    }

    /// With `None`, the object waits for a permit, and the applier gets another request when that is ready. Otherwise
    /// the caller must call [`Self::finish`] after the reconcile.
    pub(super) fn try_start(&self, key: &Key) -> Option<Permit> {
        let mut due = self.due.lock();
        let progress = due.objects.get_mut(key)?;
        let (priority, since) = *progress.requested.get_or_insert_with(|| {
            // It was a timer that started this reconcile.
            METRICS.count_queued(self.controller);
            (Priority::Routine, Instant::now())
        });
        let permit = self.limits.try_acquire(key, priority)?;
        METRICS.time_queued(self.controller, since.elapsed());
        *progress = Progress { requested: None, running_since: Some(Instant::now()), timer: None };
        Some(permit)
    }

    pub(super) fn finish(&self, key: &Key, requeue: Option<Requeue>) -> Action {
        let Due { objects, placeholders } = &mut *self.due.lock();
        let Some(progress) = objects.get_mut(key) else { return Action::await_change() };
        if let Some(since) = progress.running_since.take() {
            METRICS.time_work(self.controller, since.elapsed());
        }
        if let Some((_, since)) = &mut progress.requested {
            // Only the wait for a worker counts as time in the queue.
            *since = Instant::now();
            // The next reconcile starts at once, and will set its own timer.
            return Action::await_change();
        }
        let Some(Requeue { at, cause }) = requeue else {
            objects.remove(key);
            placeholders.apply_watcher_event(&Event::Delete(placeholder(key)));
            return Action::await_change();
        };
        progress.timer = Some(cause);
        Action::requeue(at.saturating_duration_since(Instant::now()))
    }

    pub(super) fn measure(&self, scrape: &mut Scrape) {
        let due = self.due.lock();
        let (queue, controller) = (queue_labels(self.controller), ("controller", self.controller));
        let count = |is_counted: &dyn Fn(&Progress) -> bool| {
            due.objects.values().filter(|object| is_counted(object)).count()
        };
        let running = due.objects.values().filter_map(|object| object.running_since);
        let ages: Vec<f64> = running.map(|since| since.elapsed().as_secs_f64()).collect();
        scrape
            .gauge("workqueue_depth", "Objects that wait for a worker")
            .add_count(&queue, count(&|object| object.requested.is_some() && object.running_since.is_none()));
        scrape
            .gauge("workqueue_unfinished_work_seconds", "The ages of the running reconciles, summed")
            .add(&queue, ages.iter().fold(0.0, |sum, age| sum + age));
        scrape
            .gauge("workqueue_longest_running_processor_seconds", "The age of the oldest running reconcile")
            .add(&queue, ages.iter().copied().fold(0.0, f64::max));
        scrape
            .gauge("controller_runtime_active_workers", "Running reconciles")
            .add_count(&[controller], ages.len());
        let requeued = scrape.gauge("capstan_requeued_objects", "Objects that a timer will reconcile again");
        for (cause, label) in [
            (RequeueCause::Change, "change"),
            (RequeueCause::Retry, "retry"),
            (RequeueCause::Deadline, "deadline"),
        ] {
            requeued.add_count(&[controller, ("cause", label)], count(&|object| object.timer == Some(cause)));
        }
    }
}

fn placeholder(key: &Key) -> Placeholder {
    let (namespace, name) = (Some(key.namespace.clone()), Some(key.name.clone()));
    Placeholder { metadata: ObjectMeta { namespace, name, ..ObjectMeta::default() } }
}

fn reference(key: &Key) -> ObjectRef<Placeholder> {
    ObjectRef::new(&key.name).within(&key.namespace)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::time::Duration;

    use capstan_meta::MetaExt;
    use futures::{FutureExt, StreamExt};
    use kube::runtime::controller::{Config, applier};
    use tokio::time::sleep;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// A controller with one worker, whose reconciles take ten seconds. It records the name and the second of each.
    fn controller(requeue_after: Option<Duration>) -> (Arc<Requests>, Arc<Mutex<Vec<String>>>) {
        let (requests, store, stream) = Requests::new("test", &ConcurrencyLimits::default(), 1, false);
        let (log, start) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
        let recorded = log.clone();
        let reconcile = move |object: Arc<Placeholder>, requests: Arc<Requests>| {
            let (key, log) = (object.metadata.key(), recorded.clone());
            async move {
                let Some(_permit) = requests.try_start(&key) else { return Ok(Action::await_change()) };
                log.lock().push(format!("{} {}", key.name, start.elapsed().as_secs()));
                sleep(SECOND * 10).await;
                let requeue = requeue_after
                    .map(|delay| Requeue { at: Instant::now() + delay, cause: RequeueCause::Deadline });
                Ok(requests.finish(&key, requeue))
            }
            .boxed()
        };
        let policy = |_, never: &Infallible, _| match *never {};
        let stream = stream.map(Ok::<_, Infallible>);
        tokio::spawn(applier(reconcile, policy, requests.clone(), store, stream, Config::default()).count());
        (requests, log)
    }

    #[tokio::test(start_paused = true)]
    async fn requests_during_a_reconcile_give_one_more_after_it_and_leave_nothing_behind() {
        let ((requests, log), key) = (controller(None), Key::new("", "a"));
        for _ in 0..2 {
            requests.request(&key, Priority::Routine);
            requests.request(&key, Priority::Routine);
            sleep(SECOND).await;
        }
        sleep(SECOND * 100).await;
        assert_eq!(*log.lock(), ["a 0", "a 10"]);
        let due = requests.due.lock();
        assert!(due.objects.is_empty() && due.placeholders.as_reader().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn an_edit_moves_its_object_ahead_of_the_backlog_and_is_reconciled_once() {
        let (requests, log) = controller(None);
        for name in ["a", "b", "c", "d"] {
            requests.request(&Key::new("n", name), Priority::Routine);
            sleep(SECOND).await;
        }
        requests.request(&Key::new("n", "d"), Priority::Edit);
        sleep(SECOND * 100).await;
        assert_eq!(*log.lock(), ["a 0", "d 10", "b 20", "c 30"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_timer_fires_at_its_deadline_unless_a_request_comes_first() {
        let ((requests, log), key) = (controller(Some(SECOND * 100)), Key::new("n", "a"));
        requests.request(&key, Priority::Routine);
        sleep(SECOND * 150).await;
        requests.request(&key, Priority::Routine);
        sleep(SECOND * 150).await;
        assert_eq!(*log.lock(), ["a 0", "a 110", "a 150", "a 260"]);
    }
}
