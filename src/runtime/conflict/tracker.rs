//! What the passes over one object remember of fields that did not stay as they wrote them.
//!
//! A write leaves a strike on each field that it changes. Having to write the same value again means that it was
//! reverted, and the third revert turns the strike into a conflict. Losing all this in a restart costs three writes.

use std::time::Duration;

use capstan_meta::names::field_manager;
use serde_json::Value;
use tokio::time::Instant;

use super::FieldConflict;
use super::claim::{self, Claim, Target};
use super::record::Record;
use crate::backoff::Backoff;
use crate::fields::{Path, owners};

pub const BACKOFF: Backoff = Backoff { first: Duration::from_secs(10), longest: Duration::from_secs(600) };
const REVERTS_FOR_CONFLICT: u8 = 3;
/// A slow fight over a Machine template, as with a tool that syncs hourly, would still roll Machines for ever.
const MEMORY_OF_REPLACEMENTS: Duration = Duration::from_secs(2 * 3600);

#[derive(Default)]
pub struct ConflictTracker {
    strikes: Vec<RevertCount>,
    conflicts: Vec<Conflict>,
    /// The fields of each object that differ from the intent, and are left so.
    drift: Vec<(Target, Vec<String>)>,
    stored: Record,
}

/// Every patch leaves some of these for a while, so they hold no text.
struct RevertCount {
    id: u64,
    wanted: u64,
    reverts: u8,
    expires: Instant,
}

struct Conflict {
    target: Target,
    claim: Claim,
    rival: Option<String>,
    rounds: u32,
    state: State,
    /// When it ends, unless a pass finds the field wrong before then.
    ends: Option<Instant>,
    /// Whether the present pass has held the field back.
    was_held: bool,
    /// A digest of the intent and the object when nothing but held fields was last found to differ.
    basis: Option<u64>,
    is_announced: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    HeldUntil(Instant),
    /// A retry would cost Machines.
    HeldForGood,
    Retried,
}

/// How long a field must stay as written for a revert to be unrelated, and for a conflict to be over.
fn calm(backoff: Backoff) -> Duration {
    backoff.first * 3
}

impl ConflictTracker {
    /// Takes in the conflicts that an earlier process has stored. Call this before a pass writes.
    pub fn load(&mut self, annotation: &str) {
        self.stored.load(annotation, MEMORY_OF_REPLACEMENTS);
    }

    /// What to store for the next process, if anything.
    pub fn annotation(&mut self) -> Option<String> {
        let held = self.conflicts.iter().filter(|conflict| conflict.state == State::HeldForGood);
        for entry in held.filter_map(|conflict| conflict.claim.entry.as_ref()) {
            self.stored.keep(entry, MEMORY_OF_REPLACEMENTS);
        }
        self.stored.to_annotation()
    }

    pub fn contested(&mut self, target: &Target) -> Vec<Path> {
        self.of(target).map(|conflict| conflict.claim.path.clone()).collect()
    }

    /// Ends the conflicts over fields for which `intent` wants something else now, or nothing.
    pub fn follow(&mut self, target: &Target, intent: &Value) {
        self.conflicts.retain(|Conflict { target: its, claim, .. }| {
            let stays = its != target || claim.wanted == claim::wanted(&claim.path, intent);
            if let Some(entry) = claim.entry.as_ref().filter(|_| !stays) {
                self.stored.end(entry);
            }
            stays
        });
    }

    /// Splits claims into those to write and those to hold back.
    pub fn judge(
        &mut self,
        target: &Target,
        claims: Vec<Claim>,
        backoff: Backoff,
    ) -> (Vec<Claim>, Vec<Claim>) {
        let now = Instant::now();
        self.forget_expired();
        // One retry serves all of an object's fields.
        let is_due = self.is_due(target);
        self.of(target).for_each(|conflict| conflict.basis = None);
        claims.into_iter().partition(|claim| {
            self.conflicts.retain(|known| known.claim.id != claim.id || known.claim.wanted == claim.wanted);
            let is_inherited = claim.entry.as_ref().is_some_and(|entry| self.stored.contains(entry))
                && self.conflicts.iter().all(|known| known.claim.id != claim.id);
            if is_inherited || self.reverts_counting(claim) >= REVERTS_FOR_CONFLICT {
                self.strikes.retain(|strike| strike.id != claim.id);
                self.conflicts.push(Conflict::new(target, claim));
            }
            let Some(conflict) = self.conflicts.iter_mut().find(|known| known.claim.id == claim.id) else {
                return true;
            };
            match conflict.state {
                State::HeldUntil(_) if is_due => return true,
                State::HeldUntil(_) | State::HeldForGood => {}
                State::Retried if claim.replaces_machines => conflict.state = State::HeldForGood,
                State::Retried => {
                    conflict.rounds = conflict.rounds.saturating_add(1);
                    conflict.state = State::HeldUntil(now + backoff.after(conflict.rounds));
                }
            }
            conflict.hold();
            false
        })
    }

    /// Call this once the server has accepted the write. One that lost a race says nothing of a rival.
    pub fn record(&mut self, written: &[Claim], backoff: Backoff) {
        let now = Instant::now();
        for claim in written {
            claim.entry.iter().for_each(|entry| self.stored.end(entry));
            if let Some(conflict) = self.conflicts.iter_mut().find(|known| known.claim.id == claim.id) {
                (conflict.state, conflict.ends) = (State::Retried, Some(now + calm(backoff)));
                conflict.was_held = false;
                continue;
            }
            let reverts = self.reverts_counting(claim);
            let expires = now + if claim.replaces_machines { MEMORY_OF_REPLACEMENTS } else { calm(backoff) };
            self.strikes.retain(|strike| strike.id != claim.id);
            self.strikes.push(RevertCount { id: claim.id, wanted: claim.wanted, reverts, expires });
        }
    }

    /// Takes the place of what was known of the target's drift.
    pub fn set_drift(&mut self, target: &Target, fields: Vec<String>) {
        self.drift.retain(|(known, _)| known != target);
        if !fields.is_empty() {
            self.drift.push((target.clone(), fields));
        }
    }

    /// Notes that, on this basis, the write would change nothing but the fields that are held.
    pub fn settle(&mut self, target: &Target, basis: u64) {
        self.of(target)
            .filter(|conflict| conflict.was_held)
            .for_each(|conflict| conflict.basis = Some(basis));
    }

    /// Holds the same fields again if [`Self::settle`] still applies, which saves asking the server.
    pub fn hold_again(&mut self, target: &Target, basis: u64) -> bool {
        !self.is_due(target)
            && self.of(target).filter(|conflict| conflict.basis == Some(basis)).map(Conflict::hold).count()
                > 0
    }

    /// Whether the rival in a conflict has yet to be looked up.
    pub fn has_news(&self, target: &Target) -> bool {
        self.conflicts.iter().any(|conflict| conflict.target == *target && !conflict.is_announced)
    }

    /// Names the rivals for the fields that are held. `live` must have its `managedFields`.
    pub fn blame(&mut self, target: &Target, live: &Value) {
        for conflict in self.of(target).filter(|conflict| conflict.was_held) {
            conflict.rival = rival(live, &conflict.claim.path, target.manager).map(str::to_owned);
        }
    }

    /// Call this after each pass. Returns when the next is due, for a retry or to end a conflict.
    pub fn review(&mut self, backoff: Backoff, is_gone: impl Fn(&Target) -> bool) -> Option<Instant> {
        self.conflicts.retain(|conflict| conflict.was_held || !is_gone(&conflict.target));
        self.drift.retain(|(target, _)| !is_gone(target));
        self.forget_expired();
        let deadlines = self.conflicts.iter_mut().filter_map(|conflict| {
            match (std::mem::take(&mut conflict.was_held), conflict.state) {
                (true, State::HeldUntil(retry)) => Some(retry),
                (true, _) => None,
                // No plan wants to change the field, though this pass may only have ended before it got there.
                (false, _) => Some(*conflict.ends.get_or_insert_with(|| Instant::now() + calm(backoff))),
            }
        });
        deadlines.min()
    }

    /// Gives back the memory of an object that has come to rest.
    pub fn forget_expired(&mut self) {
        let now = Instant::now();
        self.strikes.retain(|strike| now < strike.expires);
        let ended = self.conflicts.extract_if(.., |conflict| conflict.ends.is_some_and(|end| end <= now));
        // The fight may only have been out of sight, as during a pause, and must not cost Machines again.
        self.strikes.extend(ended.filter(|conflict| conflict.claim.replaces_machines).map(|conflict| {
            RevertCount {
                id: conflict.claim.id,
                wanted: conflict.claim.wanted,
                reverts: REVERTS_FOR_CONFLICT,
                expires: now + MEMORY_OF_REPLACEMENTS,
            }
        }));
        self.strikes.shrink_to_fit();
        self.conflicts.shrink_to_fit();
    }

    pub fn conflicts(&self) -> Vec<FieldConflict> {
        let mut all: Vec<FieldConflict> = self.conflicts.iter().map(Conflict::report).collect();
        for (Target { kind, key, .. }, fields) in &self.drift {
            all.extend(fields.iter().map(|field| FieldConflict::drift(&kind.name, &key.name, field)));
        }
        all
    }

    /// The conflicts that have begun since the last call.
    pub fn take_news(&mut self) -> Vec<FieldConflict> {
        let report = |conflict: &mut Conflict| {
            (!std::mem::replace(&mut conflict.is_announced, true)).then(|| conflict.report())
        };
        self.conflicts.iter_mut().filter_map(report).collect()
    }

    /// How often the field has been reverted, given that `claim` has to be made now.
    fn reverts_counting(&self, claim: &Claim) -> u8 {
        let strike =
            self.strikes.iter().find(|strike| (strike.id, strike.wanted) == (claim.id, claim.wanted));
        strike.map_or(claim.restores.into(), |strike| strike.reverts.saturating_add(1))
    }

    fn is_due(&self, target: &Target) -> bool {
        let now = Instant::now();
        let contested = self.conflicts.iter().filter(|known| known.target == *target && known.ends.is_none());
        contested
            .map(|known| known.state)
            .any(|state| matches!(state, State::HeldUntil(retry) if retry <= now))
    }

    fn of(&mut self, target: &Target) -> impl Iterator<Item = &mut Conflict> {
        self.conflicts.iter_mut().filter(move |conflict| conflict.target == *target)
    }
}

impl Conflict {
    fn new(target: &Target, claim: &Claim) -> Self {
        Self {
            target: target.clone(),
            claim: claim.clone(),
            rival: None,
            rounds: 0,
            state: State::Retried,
            ends: None,
            was_held: false,
            basis: None,
            is_announced: false,
        }
    }

    fn hold(&mut self) {
        (self.was_held, self.ends) = (true, None);
    }

    fn report(&self) -> FieldConflict {
        let Target { kind, key, .. } = &self.target;
        let (field, is_retried) = (self.claim.path.to_string(), self.state != State::HeldForGood);
        let mut report = FieldConflict::new(&kind.name, &key.name, &field, self.rival.as_deref(), is_retried);
        report.is_of_topology = self.target.manager == field_manager::TOPOLOGY;
        report
    }
}

/// Whoever owns a field that is wrong has made it so, even under our own name: "manager" is a common one. Removing a
/// field leaves no trace.
fn rival<'a>(live: &'a Value, path: &'a Path, ours: &str) -> Option<&'a str> {
    let records: Vec<&Value> = if *path == Path::of(&["status"]) {
        let all = live["metadata"]["managedFields"].as_array()?.iter();
        all.filter(|record| record["subresource"] == "status").collect()
    } else {
        owners(live, path).collect()
    };
    let likeliest =
        records.into_iter().max_by_key(|record| (record["manager"] != ours, record["time"].as_str()));
    likeliest?["manager"].as_str()
}
