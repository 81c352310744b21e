//! Orders the objects that wait for a reconcile so that namespaces take turns.
//!
//! Each object is given a round when it is queued, and a namespace has one object in each round. So a namespace's
//! backlog stretches into later rounds, and another namespace's edit goes ahead of it. Within one namespace the order is
//! that of arrival, across all the controllers that share the rounds.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

/// The least goes first. No two objects have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    round: u64,
    arrival: u64,
}

#[derive(Clone, Default)]
pub(super) struct Rounds(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    arrivals: u64,
    waiting: BTreeSet<Position>,
    /// Only namespaces that have an object waiting.
    backlogs: HashMap<String, Backlog>,
}

struct Backlog {
    length: usize,
    last_round: u64,
}

/// Holds a position until it is dropped.
pub(super) struct Ticket {
    pub position: Position,
    namespace: String,
    rounds: Rounds,
}

impl Rounds {
    pub(super) fn join(&self, namespace: &str) -> Ticket {
        let state = &mut *self.0.lock();
        // A newcomer joins the round after the current one. If it joined the current one, that might never end.
        let current = state.waiting.first().map_or(0, |first| first.round);
        let backlog =
            state.backlogs.entry(namespace.to_owned()).or_insert(Backlog { length: 0, last_round: current });
        backlog.length += 1;
        backlog.last_round += 1;
        state.arrivals += 1;
        let position = Position { round: backlog.last_round, arrival: state.arrivals };
        state.waiting.insert(position);
        Ticket { position, namespace: namespace.to_owned(), rounds: self.clone() }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.rounds.0.lock();
        state.waiting.remove(&self.position);
        if let Some(backlog) = state.backlogs.get_mut(&self.namespace) {
            backlog.length -= 1;
            if backlog.length == 0 {
                state.backlogs.remove(&self.namespace);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newcomer_goes_ahead_of_a_backlog_and_cannot_starve_it() {
        let rounds = Rounds::default();
        let mut waiting = Vec::from_iter(["a"; 6].map(|namespace| rounds.join(namespace)));
        waiting.extend(["b", "c"].map(|namespace| rounds.join(namespace)));
        let mut order = String::new();
        for _ in 0..11 {
            waiting.sort_by_key(|ticket| ticket.position);
            let namespace = waiting.remove(0).namespace.clone();
            order += &namespace;
            if namespace != "a" {
                waiting.push(rounds.join(&namespace));
            }
        }
        assert_eq!(order, "aabcabacaba");
        drop(waiting);
        assert!(rounds.0.lock().backlogs.is_empty());
    }
}
