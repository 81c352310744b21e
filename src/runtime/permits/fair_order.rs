//! Orders the objects that wait for a reconcile so that namespaces take turns.
//!
//! Each object is given a round when it starts to wait, and a namespace has one object in each round. So a namespace's
//! backlog stretches into later rounds, and another namespace's edit goes ahead of it. Within one namespace, objects are
//! in order of arrival.

use std::collections::{BTreeSet, HashMap};

/// The lowest position goes first. No two objects have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    round: u64,
    arrival: u64,
}

#[derive(Default)]
pub(super) struct FairOrder {
    arrivals: u64,
    waiting: BTreeSet<Position>,
    /// Only namespaces that have an object waiting are listed.
    backlogs: HashMap<String, Backlog>,
}

struct Backlog {
    length: usize,
    last_round: u64,
}

impl FairOrder {
    pub(super) fn join(&mut self, namespace: &str) -> Position {
        // A new namespace joins the round after the current one. If it joined the current one, that might never end.
        let current = self.waiting.first().map_or(0, |first| first.round);
        let backlog =
            self.backlogs.entry(namespace.to_owned()).or_insert(Backlog { length: 0, last_round: current });
        backlog.length += 1;
        backlog.last_round += 1;
        self.arrivals += 1;
        let position = Position { round: backlog.last_round, arrival: self.arrivals };
        self.waiting.insert(position);
        position
    }

    pub(super) fn leave(&mut self, namespace: &str, position: Position) {
        self.waiting.remove(&position);
        match self.backlogs.get_mut(namespace) {
            Some(backlog) if backlog.length > 1 => backlog.length -= 1,
            _ => _ = self.backlogs.remove(namespace),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_namespace_goes_ahead_of_a_backlog_and_cannot_starve_it() {
        let mut order = FairOrder::default();
        let mut waiting =
            Vec::from_iter(["a", "a", "a", "a", "a", "a", "b", "c"].map(|it| (order.join(it), it)));
        let mut served = String::new();
        for _ in 0..11 {
            waiting.sort();
            let (position, namespace) = waiting.remove(0);
            order.leave(namespace, position);
            served += namespace;
            if namespace != "a" {
                waiting.push((order.join(namespace), namespace));
            }
        }
        assert_eq!(served, "aabcabacaba");
        waiting.into_iter().for_each(|(position, namespace)| order.leave(namespace, position));
        assert!(order.backlogs.is_empty());
    }
}
