//! Tracks, for one reconciled object, the fields that did not stay as its reconciles wrote them.
//!
//! Each field that a write changes is remembered for a while. Having to write the same value again means that someone
//! has reverted it, and the third revert starts a conflict. The field is then skipped, and retried with back-off.
//! Losing this state in a restart costs three writes.

use std::time::Duration;

use capstan_meta::names::field_manager;
use serde_json::Value;
use tokio::time::Instant;

use super::FieldConflict;
use super::change::{self, FieldChange, WriteTarget};
use super::stored::StoredConflicts;
use crate::backoff::Backoff;
use crate::fields::{Path, owners};

pub const BACKOFF: Backoff = Backoff { first: Duration::from_secs(10), longest: Duration::from_secs(600) };
const REVERTS_FOR_CONFLICT: u8 = 3;
/// How long a write to a field that replaces Machines is remembered. It is long because slow reverts of a Machine
/// template, as by a tool that syncs hourly, would still roll Machines for ever.
const REPLACING_FIELD_LIFETIME: Duration = Duration::from_secs(2 * 3600);

#[derive(Default)]
pub struct ConflictTracker {
    revert_counts: Vec<RevertCount>,
    conflicts: Vec<Conflict>,
    /// The fields of each object that differ from the intent, and are accepted as drift.
    drift: Vec<(WriteTarget, Vec<String>)>,
    stored: StoredConflicts,
}

/// The changes of one write, split by [`ConflictTracker::split_changes`].
pub struct SplitChanges {
    pub to_write: Vec<FieldChange>,
    /// These fields are in conflict, and are left as they are.
    pub to_skip: Vec<FieldChange>,
}

/// A field that was written recently. Every patch leaves some of these for a while, so they have only digests and no
/// text.
struct RevertCount {
    id: u64,
    desired: u64,
    reverts: u8,
    expires: Instant,
}

struct Conflict {
    target: WriteTarget,
    change: FieldChange,
    /// The field manager that reverts the field, if it is known.
    other_manager: Option<String>,
    /// How often the back-off has started. Each time doubles the delay.
    rounds: u32,
    state: RetryState,
    /// When the conflict ends, unless a reconcile finds the field wrong before then.
    ends_at: Option<Instant>,
    /// Whether the current reconcile has skipped the field.
    was_skipped: bool,
    /// A digest of the intent and the object, from the last dry run in which only skipped fields differed.
    inputs: Option<u64>,
    /// Whether the conflict has been logged and published as an event.
    is_announced: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum RetryState {
    /// The field is skipped until this time.
    SkippedUntil(Instant),
    /// The field is never written again, because a retry could replace Machines.
    SkippedForever,
    /// The field has been written, and may be reverted again.
    Retried,
}

/// How long a field must stay as written for a revert to be unrelated, and for a conflict to be over.
fn quiet_period(backoff: Backoff) -> Duration {
    backoff.first * 3
}

impl ConflictTracker {
    /// Loads the conflicts that an earlier process has stored. Call this before a reconcile writes.
    pub fn load(&mut self, annotation: &str) {
        self.stored.load(annotation, REPLACING_FIELD_LIFETIME);
    }

    /// The annotation's value for the next process, or `None` if there is nothing to store.
    pub fn annotation(&mut self) -> Option<String> {
        let permanent = self.conflicts.iter().filter(|conflict| conflict.state == RetryState::SkippedForever);
        for entry in permanent.filter_map(|conflict| conflict.change.stored_form.as_ref()) {
            self.stored.keep(entry, REPLACING_FIELD_LIFETIME);
        }
        self.stored.to_annotation()
    }

    /// The target's fields that are in conflict.
    pub fn contested(&mut self, target: &WriteTarget) -> Vec<Path> {
        self.conflicts_of(target).map(|conflict| conflict.change.path.clone()).collect()
    }

    /// Ends the conflicts over fields for which `intent` has another value than before, or none.
    pub fn end_outdated_conflicts(&mut self, target: &WriteTarget, intent: &Value) {
        self.conflicts.retain(|Conflict { target: conflict_target, change, .. }| {
            let stays =
                conflict_target != target || change.desired == change::value_digest(&change.path, intent);
            if let Some(entry) = change.stored_form.as_ref().filter(|_| !stays) {
                self.stored.expire(entry);
            }
            stays
        });
    }

    /// Decides which changes to write and which to skip. This is where a conflict starts.
    pub fn split_changes(
        &mut self,
        target: &WriteTarget,
        changes: Vec<FieldChange>,
        backoff: Backoff,
    ) -> SplitChanges {
        let now = Instant::now();
        self.forget_expired();
        // One retry serves all of an object's fields.
        let is_retry_due = self.is_retry_due(target);
        self.conflicts_of(target).for_each(|conflict| conflict.inputs = None);
        let (to_write, to_skip) = changes.into_iter().partition(|change| {
            self.start_conflict_if_reverted(target, change);
            let Some(conflict) = self.conflicts.iter_mut().find(|known| known.change.id == change.id) else {
                return true;
            };
            match conflict.state {
                RetryState::SkippedUntil(_) if is_retry_due => return true,
                RetryState::SkippedUntil(_) | RetryState::SkippedForever => {}
                RetryState::Retried if change.replaces_machines => {
                    conflict.state = RetryState::SkippedForever
                }
                RetryState::Retried => {
                    conflict.rounds = conflict.rounds.saturating_add(1);
                    conflict.state = RetryState::SkippedUntil(now + backoff.after(conflict.rounds));
                }
            }
            conflict.mark_skipped();
            false
        });
        SplitChanges { to_write, to_skip }
    }

    /// Starts a conflict if the field has been reverted often enough, or if an earlier process has stored a conflict
    /// for it. A conflict over another value of the same field ends.
    fn start_conflict_if_reverted(&mut self, target: &WriteTarget, change: &FieldChange) {
        self.conflicts.retain(|known| known.change.id != change.id || known.change.desired == change.desired);
        let is_inherited = change.stored_form.as_ref().is_some_and(|entry| self.stored.contains(entry))
            && self.conflicts.iter().all(|known| known.change.id != change.id);
        if is_inherited || self.revert_count(change) >= REVERTS_FOR_CONFLICT {
            self.revert_counts.retain(|count| count.id != change.id);
            self.conflicts.push(Conflict::new(target, change));
        }
    }

    /// Call this once the server has accepted the write. A write that was refused as stale is no evidence of a revert.
    pub fn record_written(&mut self, written: &[FieldChange], backoff: Backoff) {
        let now = Instant::now();
        for change in written {
            if let Some(entry) = &change.stored_form {
                self.stored.expire(entry);
            }
            if let Some(conflict) = self.conflicts.iter_mut().find(|known| known.change.id == change.id) {
                (conflict.state, conflict.ends_at) = (RetryState::Retried, Some(now + quiet_period(backoff)));
                conflict.was_skipped = false;
                continue;
            }
            let reverts = self.revert_count(change);
            let expires =
                now + if change.replaces_machines { REPLACING_FIELD_LIFETIME } else { quiet_period(backoff) };
            self.revert_counts.retain(|count| count.id != change.id);
            self.revert_counts.push(RevertCount { id: change.id, desired: change.desired, reverts, expires });
        }
    }

    /// Replaces the list of the target's drifted fields.
    pub fn set_drift(&mut self, target: &WriteTarget, fields: Vec<String>) {
        self.drift.retain(|(known, _)| known != target);
        if !fields.is_empty() {
            self.drift.push((target.clone(), fields));
        }
    }

    /// Records that the write would change only skipped fields, for the intent and the object that `inputs` is a digest
    /// of.
    pub fn record_dry_run(&mut self, target: &WriteTarget, inputs: u64) {
        self.conflicts_of(target)
            .filter(|conflict| conflict.was_skipped)
            .for_each(|conflict| conflict.inputs = Some(inputs));
    }

    /// Skips the same fields again if the result from [`Self::record_dry_run`] is still valid for `inputs` and no retry
    /// is due. Returns whether it did, in which case no dry run is needed.
    pub fn skip_again(&mut self, target: &WriteTarget, inputs: u64) -> bool {
        if self.is_retry_due(target) {
            return false;
        }
        let mut has_skipped = false;
        for conflict in self.conflicts_of(target).filter(|conflict| conflict.inputs == Some(inputs)) {
            conflict.mark_skipped();
            has_skipped = true;
        }
        has_skipped
    }

    /// Whether the target has a new conflict, for which the other field manager has yet to be looked up.
    pub fn has_new_conflict(&self, target: &WriteTarget) -> bool {
        self.conflicts.iter().any(|conflict| conflict.target == *target && !conflict.is_announced)
    }

    /// Looks up which field managers have reverted the skipped fields. `live` must have its `managedFields`.
    pub fn identify_other_managers(&mut self, target: &WriteTarget, live: &Value) {
        for conflict in self.conflicts_of(target).filter(|conflict| conflict.was_skipped) {
            conflict.other_manager =
                find_other_manager(live, &conflict.change.path, target.manager).map(str::to_owned);
        }
    }

    /// Call this after each reconcile. Returns when the next reconcile is due, for a retry or to end a conflict.
    pub fn finish_reconcile(
        &mut self,
        backoff: Backoff,
        is_gone: impl Fn(&WriteTarget) -> bool,
    ) -> Option<Instant> {
        self.conflicts.retain(|conflict| conflict.was_skipped || !is_gone(&conflict.target));
        self.drift.retain(|(target, _)| !is_gone(target));
        self.forget_expired();
        let deadlines = self.conflicts.iter_mut().filter_map(|conflict| {
            match (std::mem::take(&mut conflict.was_skipped), conflict.state) {
                (true, RetryState::SkippedUntil(retry)) => Some(retry),
                (true, _) => None,
                // No plan wants to change the field, but this reconcile may only have ended early. So the conflict ends
                // after a quiet period.
                (false, _) => {
                    Some(*conflict.ends_at.get_or_insert_with(|| Instant::now() + quiet_period(backoff)))
                }
            }
        });
        deadlines.min()
    }

    /// Drops the counts and the conflicts that have expired, which frees the memory of an object that has converged.
    pub fn forget_expired(&mut self) {
        let now = Instant::now();
        self.revert_counts.retain(|count| now < count.expires);
        let ended = self.conflicts.extract_if(.., |conflict| conflict.ends_at.is_some_and(|end| end <= now));
        // The other writer may still be active, as when the Cluster was only paused. So the count stays at the
        // threshold, and the field cannot replace Machines again.
        self.revert_counts.extend(ended.filter(|conflict| conflict.change.replaces_machines).map(
            |conflict| RevertCount {
                id: conflict.change.id,
                desired: conflict.change.desired,
                reverts: REVERTS_FOR_CONFLICT,
                expires: now + REPLACING_FIELD_LIFETIME,
            },
        ));
        self.revert_counts.shrink_to_fit();
        self.conflicts.shrink_to_fit();
    }

    pub fn conflicts(&self) -> Vec<FieldConflict> {
        let mut all: Vec<FieldConflict> = self.conflicts.iter().map(Conflict::report).collect();
        for (WriteTarget { kind, key, .. }, fields) in &self.drift {
            all.extend(fields.iter().map(|field| FieldConflict::drift(&kind.name, &key.name, field)));
        }
        all
    }

    /// The conflicts that have begun since the last call.
    pub fn take_new_conflicts(&mut self) -> Vec<FieldConflict> {
        let mut new = Vec::new();
        for conflict in self.conflicts.iter_mut().filter(|conflict| !conflict.is_announced) {
            conflict.is_announced = true;
            new.push(conflict.report());
        }
        new
    }

    /// How often the field has been reverted, including the revert that makes `change` necessary.
    fn revert_count(&self, change: &FieldChange) -> u8 {
        let count =
            self.revert_counts.iter().find(|count| (count.id, count.desired) == (change.id, change.desired));
        count.map_or(change.was_reverted.into(), |count| count.reverts.saturating_add(1))
    }

    fn is_retry_due(&self, target: &WriteTarget) -> bool {
        let now = Instant::now();
        let contested =
            self.conflicts.iter().filter(|known| known.target == *target && known.ends_at.is_none());
        contested
            .map(|known| known.state)
            .any(|state| matches!(state, RetryState::SkippedUntil(retry) if retry <= now))
    }

    fn conflicts_of(&mut self, target: &WriteTarget) -> impl Iterator<Item = &mut Conflict> {
        self.conflicts.iter_mut().filter(move |conflict| conflict.target == *target)
    }
}

impl Conflict {
    fn new(target: &WriteTarget, change: &FieldChange) -> Self {
        Self {
            target: target.clone(),
            change: change.clone(),
            other_manager: None,
            rounds: 0,
            state: RetryState::Retried,
            ends_at: None,
            was_skipped: false,
            inputs: None,
            is_announced: false,
        }
    }

    fn mark_skipped(&mut self) {
        (self.was_skipped, self.ends_at) = (true, None);
    }

    fn report(&self) -> FieldConflict {
        let WriteTarget { kind, key, .. } = &self.target;
        let (field, is_retried) = (self.change.path.to_string(), self.state != RetryState::SkippedForever);
        let mut report =
            FieldConflict::new(&kind.name, &key.name, &field, self.other_manager.as_deref(), is_retried);
        report.is_applied_by_topology = self.target.manager == field_manager::TOPOLOGY;
        report
    }
}

/// The manager that has most likely reverted a field. The owner of a wrong field has set it, even if the owner has our
/// name, since "manager" is a common one. Removing a field leaves no record, so the result is then `None`.
fn find_other_manager<'a>(live: &'a Value, path: &'a Path, ours: &str) -> Option<&'a str> {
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
