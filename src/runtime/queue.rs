//! The objects that are due a pass: each at most once, and never two passes over one object at a time.

use std::collections::{BTreeSet, HashMap, VecDeque};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::api::Key;
use crate::telemetry::{METRICS, Scrape, queue_labels};

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    controller: &'static str,
    /// An object that is not here is idle.
    slots: HashMap<Key, Slot>,
    /// Each with the time since when.
    ready: VecDeque<(Key, Instant)>,
    running: HashMap<Key, Instant>,
    timers: BTreeSet<(Instant, Key)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Slot {
    Ready,
    Running,
    /// Woken in the middle of its pass, which may have missed the change.
    RunningAndWoken,
    SleepingUntil(Instant),
}

impl State {
    fn make_ready(&mut self, key: &Key) {
        self.slots.insert(key.clone(), Slot::Ready);
        self.ready.push_back((key.clone(), Instant::now()));
        METRICS.count_queued(self.controller);
    }
}

impl Queue {
    pub(super) fn new(controller: &'static str) -> Self {
        Self { state: Mutex::new(State { controller, ..State::default() }), changed: Notify::new() }
    }

    pub(super) fn wake(&self, key: &Key) {
        let mut state = self.state.lock();
        match state.slots.get(key).copied() {
            Some(Slot::Ready | Slot::RunningAndWoken) => return,
            Some(Slot::Running) => _ = state.slots.insert(key.clone(), Slot::RunningAndWoken),
            Some(Slot::SleepingUntil(deadline)) => {
                state.timers.remove(&(deadline, key.clone()));
                state.make_ready(key);
            }
            None => state.make_ready(key),
        }
        self.changed.notify_one();
    }

    /// The caller must [`Self::finish`] the key. There is one caller at a time.
    pub(super) async fn next(&self) -> Key {
        loop {
            let deadline = {
                let mut state = self.state.lock();
                while state.timers.first().is_some_and(|(deadline, _)| *deadline <= Instant::now()) {
                    if let Some((_, key)) = state.timers.pop_first() {
                        state.make_ready(&key);
                    }
                }
                if let Some((key, since)) = state.ready.pop_front() {
                    METRICS.time_queued(state.controller, since.elapsed());
                    state.running.insert(key.clone(), Instant::now());
                    state.slots.insert(key.clone(), Slot::Running);
                    return key;
                }
                state.timers.first().map(|(deadline, _)| *deadline)
            };
            match deadline {
                Some(deadline) => _ = tokio::time::timeout_at(deadline, self.changed.notified()).await,
                None => self.changed.notified().await,
            }
        }
    }

    pub(super) fn finish(&self, key: &Key, wake_at: Option<Instant>) {
        let mut state = self.state.lock();
        if let Some(since) = state.running.remove(key) {
            METRICS.time_work(state.controller, since.elapsed());
        }
        if state.slots.remove(key) == Some(Slot::RunningAndWoken) {
            state.make_ready(key);
        } else if let Some(deadline) = wake_at {
            state.slots.insert(key.clone(), Slot::SleepingUntil(deadline));
            state.timers.insert((deadline, key.clone()));
        }
        self.changed.notify_one();
    }

    pub(super) fn measure(&self, scrape: &mut Scrape) {
        let state = self.state.lock();
        let labels = queue_labels(state.controller);
        let ages = || state.running.values().map(|since| since.elapsed().as_secs_f64());
        scrape
            .gauge("workqueue_depth", "Objects that wait for a worker")
            .add_count(&labels, state.ready.len());
        scrape
            .gauge("workqueue_unfinished_work_seconds", "The ages of the passes under way, summed")
            .add(&labels, ages().fold(0.0, |sum, age| sum + age));
        scrape
            .gauge("workqueue_longest_running_processor_seconds", "The age of the oldest pass under way")
            .add(&labels, ages().fold(0.0, f64::max));
        scrape
            .gauge("controller_runtime_active_workers", "Passes under way")
            .add_count(&[("controller", state.controller)], state.running.len());
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    async fn next(queue: &Queue) -> Option<String> {
        tokio::time::timeout(HOUR, queue.next()).await.ok().map(|key| key.name)
    }

    #[tokio::test(start_paused = true)]
    async fn wake_ups_during_a_pass_give_one_more_pass_after_it() {
        let (queue, key) = (Queue::default(), Key::new("", "a"));
        queue.wake(&key);
        queue.wake(&key);
        assert_eq!(next(&queue).await.unwrap(), "a");
        queue.wake(&key);
        queue.wake(&key);
        assert_eq!(next(&queue).await, None);
        queue.finish(&key, None);
        assert_eq!(next(&queue).await.unwrap(), "a");
        queue.finish(&key, None);
        assert_eq!(next(&queue).await, None);
        assert!(queue.state.lock().slots.is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_timer_fires_at_its_deadline_unless_an_event_comes_first() {
        let (queue, key) = (Queue::default(), Key::new("", "a"));
        let deadline = Instant::now() + HOUR / 2;
        queue.finish(&key, Some(deadline));
        assert_eq!(next(&queue).await.unwrap(), "a");
        assert_eq!(Instant::now(), deadline);

        queue.finish(&key, Some(deadline + HOUR / 2));
        queue.wake(&key);
        assert_eq!(next(&queue).await.unwrap(), "a");
        queue.finish(&key, None);
        assert_eq!(next(&queue).await, None);
    }
}
