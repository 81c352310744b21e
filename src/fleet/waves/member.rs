//! One Cluster of a RolloutPlan, from its admission to a change until the end of its soak.

use capstan_api::fleet::{Admission, RolloutFailure};
use capstan_api::{Key, SignedDuration, Time, Timestamp, version};

use super::state;

#[derive(Clone, Debug)]
pub struct Member {
    pub key: Key,
    /// The position of its wave.
    pub wave: usize,
    /// Its `spec.topology.version`.
    pub version: String,
    pub health: Health,
    /// Whether its FleetPolicies let a change start now.
    pub is_open: bool,
    /// Of the admitted topology, only the version is needed.
    pub admission: Option<Admission>,
    /// What has gone wrong since the admission, if anything has.
    pub trouble: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Its control plane has yet to start.
    New,
    Available,
    /// Its Available condition is False or Unknown.
    NotAvailable,
    Paused,
    /// It has been taken over, moved or restored, and has yet to be released. Its wave waits for it, since the Clusters of a
    /// move are released one by one.
    Held,
}

/// How far a Cluster is with one change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Failed,
    InProgress,
    Waiting,
    Skipped,
    /// It has no time while the soak stands still.
    Soaking(Option<Timestamp>),
    Succeeded,
    /// It has had the change since it joined the plan, so it has not shown that the change can be made.
    Initial,
}

/// The changes that a Cluster lacks, if its class is at `revision` and it declares `version`.
pub fn missing_changes<'a>(admission: &Admission, revision: &'a str, version: &'a str) -> Vec<&'a str> {
    let mut changes: Vec<&str> = Vec::new();
    if admission.revision != revision {
        changes.push(revision);
    }
    if admission.topology.version != version {
        changes.push(version);
    }
    changes
}

impl Member {
    /// Records a failure, and runs the soak's clock.
    pub(super) fn track(&mut self, soak: SignedDuration, resume: &str, now: Timestamp) {
        let Some(admission) =
            self.admission.as_mut().filter(|it| !it.changes.is_empty() && !has_soaked(it, soak))
        else {
            return;
        };
        match (&admission.failure, &self.trouble) {
            (None, Some(message)) if !matches!(self.health, Health::Paused | Health::Held) => {
                admission.failure =
                    Some(RolloutFailure { message: message.clone(), resume: resume.to_owned() });
                (admission.succeeded_at, admission.soak_stopped_at) = (None, None);
            }
            (Some(failure), None) if failure.resume != resume && admission.succeeded_at.is_some() => {
                admission.failure = None;
            }
            _ => {}
        }
        let Some(Time(succeeded_at)) =
            admission.succeeded_at.as_mut().filter(|_| admission.failure.is_none())
        else {
            return;
        };
        if self.health != Health::Available {
            admission.soak_stopped_at.get_or_insert(Time(now));
            return;
        }
        if let Some(Time(stopped_at)) = admission.soak_stopped_at.take() {
            *succeeded_at = later_by(*succeeded_at, now.duration_since(stopped_at).max(SignedDuration::ZERO));
        }
        // This is stored, so that an outage long after the soak does not count as the change's failure.
        admission.soaked = !soak.is_zero() && later_by(*succeeded_at, soak) <= now;
    }

    pub(super) fn wants(&self, change: &str, revision: &str) -> bool {
        change == revision || change == self.version
    }

    /// The Cluster must want the change.
    pub(super) fn stage(&self, change: &str, soak: SignedDuration, resume: &str) -> Stage {
        let has_change = |it: &&Admission| it.revision == change || it.topology.version == change;
        let Some(admission) = self.admission.as_ref().filter(has_change) else {
            return if self.health == Health::Held || (self.can_be_admitted() && self.health != Health::New) {
                Stage::Waiting
            } else {
                Stage::Skipped
            };
        };
        if admission.changes.is_empty() {
            return Stage::Initial;
        }
        // An admission keeps the changes of an earlier one that had not finished its soak.
        if admission.changes.iter().all(|own| own != change) || has_soaked(admission, soak) {
            return Stage::Succeeded;
        }
        match (&admission.failure, &admission.succeeded_at) {
            (Some(failure), _) if failure.resume == resume => Stage::Failed,
            (Some(_), _) => Stage::Skipped,
            (None, Some(_)) if admission.soak_stopped_at.is_some() => Stage::Soaking(None),
            (None, Some(succeeded_at)) => Stage::Soaking(Some(later_by(succeeded_at.0, soak))),
            (None, None) => Stage::InProgress,
        }
    }

    /// An unavailable Cluster is left alone, unless an earlier change may be why. The next change may be its fix.
    pub(super) fn can_be_admitted(&self) -> bool {
        let is_troubled =
            |it: &Admission| state::is_unfinished(it) || it.failure.is_some() || it.soak_stopped_at.is_some();
        match self.health {
            Health::New | Health::Available => true,
            Health::NotAvailable => self.admission.as_ref().is_some_and(is_troubled),
            Health::Paused | Health::Held => false,
        }
    }

    /// Whether it counts towards its wave's `maxConcurrent`. It does so while it is paused or outside its windows too, or the
    /// limit would be passed when it goes on.
    pub(super) fn is_changing(&self, revision: &str) -> bool {
        let is_under_way = |it: &Admission| {
            state::is_unfinished(it) && it.failure.is_none() && !state::is_superseded(it, revision)
        };
        self.admission.as_ref().is_some_and(is_under_way)
    }

    /// Whether the user has taken back a version that the Cluster never reached.
    pub(super) fn is_version_reverted(&self) -> bool {
        let Some(admission) = self.admission.as_ref().filter(|it| state::is_unfinished(it)) else {
            return false;
        };
        version::parse_tolerant(&self.version).ok()
            < version::parse_tolerant(&admission.topology.version).ok()
    }
}

pub(super) fn has_soaked(admission: &Admission, soak: SignedDuration) -> bool {
    admission.soaked || (soak.is_zero() && admission.succeeded_at.is_some() && admission.failure.is_none())
}

pub(super) fn later_by(time: Timestamp, duration: SignedDuration) -> Timestamp {
    time.checked_add(duration).unwrap_or(Timestamp::MAX)
}
