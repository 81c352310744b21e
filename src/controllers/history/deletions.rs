//! Tells the Machines that Capstan has deleted from those that a user or another controller has. Only the latter need
//! an Event of their own to get into the history.

use std::collections::HashSet;
use std::sync::Arc;

use capstan_api::{Cluster, Key, Machine, MetaExt};
use capstan_runtime::{Cache, Event};
use parking_lot::Mutex;

use super::{Action, DELETED_EXTERNALLY, Entry, attach};
use capstan_api::conditions::first_cause;
use capstan_api::names::condition;

/// The Machines that this process has deleted. It is only in memory, because storing it would take a write for each.
#[derive(Clone, Default)]
pub struct OwnDeletions(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// The key and the UID of each Machine.
    machines: HashSet<(Key, String)>,
    /// The size at which the Machines that are gone are next removed.
    prune_at: usize,
}

impl OwnDeletions {
    pub(crate) fn add(&self, cache: &Cache, machine: &Key, uid: &str) {
        let mut state = self.0.lock();
        if state.machines.len() >= state.prune_at {
            state.machines.retain(|(key, _)| cache.cached::<Machine>(key).is_some());
            state.prune_at = 2 * state.machines.len();
        }
        state.machines.insert((machine.clone(), uid.to_owned()));
    }

    /// The Event for the end of a Machine's deletion, unless the history has that deletion already.
    pub(crate) fn event_for(&self, machine: &Machine, cluster: &Cluster) -> Option<Event> {
        let time = machine.metadata.deletion_timestamp.clone()?;
        let identity = (machine.metadata.key(), machine.metadata.uid().to_owned());
        if cluster.metadata.is_deleting() || self.0.lock().machines.contains(&identity) {
            return None;
        }
        // After a restart it may have been Capstan after all, so the Event does not say who deleted the Machine.
        let mut event = Event::normal("Deleted", "The Machine's deletion has finished");
        let entry =
            Entry::new(machine, time, Action::Deleted, DELETED_EXTERNALLY, likely_cause(machine).as_deref());
        attach(&[entry], cluster, &mut event);
        Some(event)
    }
}

/// Another provider's control plane deletes its Machines itself, but their conditions show what it had found.
fn likely_cause(machine: &Machine) -> Option<String> {
    const MAX_BYTES: usize = 300;
    let conditions = &machine.status.conditions;
    let signs = [(condition::HEALTH_CHECK_SUCCEEDED, "unhealthy"), (condition::UP_TO_DATE, "outdated")];
    let (r#type, state) = signs.into_iter().find(|(r#type, _)| conditions.is_false(r#type))?;
    let cause = format!("It was {state}: {}", first_cause(&conditions.state(r#type).message));
    Some(cause[..cause.floor_char_boundary(MAX_BYTES)].trim_end_matches([':', ' ']).to_owned())
}
