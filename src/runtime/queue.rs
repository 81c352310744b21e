//! The objects that are due a pass: each at most once, and never two passes over one object at a time.
//!
//! Those whose spec has changed have a line of their own, so an edit does not wait for a fleet's worth of routine passes.
//! Within a line, namespaces take turns.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::rounds::{Position, Rounds, Ticket};
use crate::api::Key;
use crate::telemetry::{METRICS, Scrape, queue_labels};

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    /// For each line.
    changed: [Notify; 2],
}

#[derive(Default)]
struct State {
    controller: &'static str,
    /// An object that is not here is idle.
    slots: HashMap<Key, Slot>,
    /// For each line.
    rounds: [Rounds; 2],
    /// For each line.
    ready: [BTreeMap<Position, Waiting>; 2],
    /// The positions in `ready` of each namespace that has any.
    namespaces: [HashMap<String, BTreeSet<Position>>; 2],
    /// How many workers each namespace holds, if any.
    workers: HashMap<String, usize>,
    running: HashMap<Key, Instant>,
    timers: BTreeSet<(Instant, Key)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Line {
    Urgent,
    Routine,
}

/// Whose objects a free worker may take.
#[derive(Clone, Copy)]
pub(super) enum Eligible {
    All,
    NamespacesWithoutWorker,
}

type Place = (Line, Position);

struct Waiting {
    key: Key,
    since: Instant,
    _ticket: Ticket,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Slot {
    Ready(Place),
    Running,
    /// Woken in the middle of its pass, which may have missed the change.
    RunningAndWoken(Line),
    SleepingUntil(Instant),
}

impl State {
    fn make_ready(&mut self, key: &Key, line: Line) {
        let ticket = self.rounds[line as usize].join(&key.namespace);
        let position = ticket.position;
        self.slots.insert(key.clone(), Slot::Ready((line, position)));
        self.ready[line as usize]
            .insert(position, Waiting { key: key.clone(), since: Instant::now(), _ticket: ticket });
        self.namespaces[line as usize].entry(key.namespace.clone()).or_default().insert(position);
        METRICS.count_queued(self.controller);
    }

    fn remove_ready(&mut self, (line, position): Place) -> Option<Waiting> {
        let waiting = self.ready[line as usize].remove(&position)?;
        let namespaces = &mut self.namespaces[line as usize];
        let positions = namespaces.get_mut(&waiting.key.namespace)?;
        positions.remove(&position);
        if positions.is_empty() {
            namespaces.remove(&waiting.key.namespace);
        }
        Some(waiting)
    }

    fn head(&self, line: Line, eligible: Eligible) -> Option<Position> {
        match eligible {
            Eligible::All => self.ready[line as usize].keys().next().copied(),
            Eligible::NamespacesWithoutWorker => self.namespaces[line as usize]
                .iter()
                .filter(|(namespace, _)| !self.workers.contains_key(*namespace))
                .filter_map(|(_, positions)| positions.first().copied())
                .min(),
        }
    }
}

impl Queue {
    /// `rounds` has those of the urgent line, and then those of the routine one.
    pub(super) fn new(controller: &'static str, rounds: [Rounds; 2]) -> Self {
        Self {
            state: Mutex::new(State { controller, rounds, ..State::default() }),
            changed: Default::default(),
        }
    }

    pub(super) fn wake(&self, key: &Key) {
        self.line_up(key, Line::Routine);
    }

    pub(super) fn wake_urgently(&self, key: &Key) {
        self.line_up(key, Line::Urgent);
    }

    fn line_up(&self, key: &Key, line: Line) {
        let mut state = self.state.lock();
        match state.slots.get(key).copied() {
            Some(Slot::Ready((held, _)) | Slot::RunningAndWoken(held)) if held <= line => return,
            Some(Slot::Ready(place)) => {
                state.remove_ready(place);
                state.make_ready(key, line);
                self.changed[place.0 as usize].notify_one();
            }
            Some(Slot::Running | Slot::RunningAndWoken(_)) => {
                state.slots.insert(key.clone(), Slot::RunningAndWoken(line));
            }
            Some(Slot::SleepingUntil(deadline)) => {
                state.timers.remove(&(deadline, key.clone()));
                state.make_ready(key, line);
            }
            None => state.make_ready(key, line),
        }
        self.changed[line as usize].notify_one();
    }

    /// The position of the first eligible object.
    pub(super) fn head(&self, line: Line, eligible: Eligible) -> Option<Position> {
        self.state.lock().head(line, eligible)
    }

    /// Waits until [`Self::head`] is not `known`. Each line has one caller at a time.
    pub(super) async fn head_changed(&self, line: Line, eligible: Eligible, known: Option<Position>) {
        loop {
            let deadline = {
                let mut state = self.state.lock();
                let keeps_time = line == Line::Routine;
                while keeps_time
                    && state.timers.first().is_some_and(|(deadline, _)| *deadline <= Instant::now())
                {
                    if let Some((_, key)) = state.timers.pop_first() {
                        state.make_ready(&key, line);
                    }
                }
                if state.head(line, eligible) != known {
                    return;
                }
                state.timers.first().filter(|_| keeps_time).map(|(deadline, _)| *deadline)
            };
            let changed = self.changed[line as usize].notified();
            match deadline {
                Some(deadline) => _ = tokio::time::timeout_at(deadline, changed).await,
                None => changed.await,
            }
        }
    }

    /// The caller must [`Self::finish`] the key, and [`Self::release_worker`] no later than that.
    pub(super) fn take(&self, line: Line, eligible: Eligible) -> Option<Key> {
        let mut state = self.state.lock();
        let position = state.head(line, eligible)?;
        let Waiting { key, since, .. } = state.remove_ready((line, position))?;
        *state.workers.entry(key.namespace.clone()).or_default() += 1;
        METRICS.time_queued(state.controller, since.elapsed());
        state.running.insert(key.clone(), Instant::now());
        state.slots.insert(key.clone(), Slot::Running);
        Some(key)
    }

    pub(super) fn release_worker(&self, namespace: &str) {
        let mut state = self.state.lock();
        let Some(count) = state.workers.get_mut(namespace) else { return };
        *count -= 1;
        if *count == 0 {
            state.workers.remove(namespace);
            self.changed.iter().for_each(Notify::notify_one);
        }
    }

    pub(super) fn finish(&self, key: &Key, wake_at: Option<Instant>) {
        let mut state = self.state.lock();
        if let Some(since) = state.running.remove(key) {
            METRICS.time_work(state.controller, since.elapsed());
        }
        if let Some(Slot::RunningAndWoken(line)) = state.slots.remove(key) {
            state.make_ready(key, line);
            self.changed[line as usize].notify_one();
        } else if let Some(deadline) = wake_at {
            state.slots.insert(key.clone(), Slot::SleepingUntil(deadline));
            state.timers.insert((deadline, key.clone()));
            self.changed[Line::Routine as usize].notify_one();
        }
    }

    pub(super) fn measure(&self, scrape: &mut Scrape) {
        let state = self.state.lock();
        let labels = queue_labels(state.controller);
        let ages = || state.running.values().map(|since| since.elapsed().as_secs_f64());
        scrape
            .gauge("workqueue_depth", "Objects that wait for a worker")
            .add_count(&labels, state.ready.iter().map(BTreeMap::len).sum::<usize>());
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
        tokio::time::timeout(HOUR, queue.head_changed(Line::Routine, Eligible::All, None)).await.ok()?;
        queue.take(Line::Routine, Eligible::All).map(|key| key.name)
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
    async fn an_edit_moves_its_object_out_of_the_backlog() {
        let (queue, key) = (Queue::default(), |name| Key::new("", name));
        ["a", "b", "c", "d", "e"].into_iter().for_each(|name| queue.wake(&key(name)));
        ["e", "d"].into_iter().for_each(|name| queue.wake_urgently(&key(name)));
        queue.wake(&key("e"));
        let order = |line| {
            String::from_iter(std::iter::from_fn(|| queue.take(line, Eligible::All)).map(|key| key.name))
        };
        assert_eq!([Line::Urgent, Line::Routine].map(order), ["ed", "abc"]);
    }

    #[tokio::test]
    async fn a_spare_worker_is_only_for_a_namespace_that_has_none() {
        let queue = Queue::default();
        for (namespace, name) in [("a", "1"), ("a", "2"), ("b", "3"), ("b", "4")] {
            queue.wake(&Key::new(namespace, name));
        }
        let take = || queue.take(Line::Routine, Eligible::NamespacesWithoutWorker).map(|key| key.name);
        assert_eq!(String::from_iter(std::iter::from_fn(take)), "13");
        queue.release_worker("b");
        assert_eq!(String::from_iter(std::iter::from_fn(take)), "4");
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
