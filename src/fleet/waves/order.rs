//! Says whether a change may reach a wave: the earlier waves have proved it, and nobody has to approve it first.

use std::cell::RefCell;
use std::collections::HashMap;

use capstan_api::Timestamp;

use super::member::{Health, Member, Stage, later_by};
use super::settings::Settings;
use super::state::PlanState;
use crate::{Delay, reason};

pub(super) struct Order<'a> {
    pub settings: &'a Settings<'a>,
    pub state: &'a PlanState,
    pub members: &'a [Member],
    /// Set while no change may be admitted to any wave.
    pub stop: Option<Delay>,
    pub now: Timestamp,
    /// Each wave's progress with each change is needed once for every waiting Cluster, and takes a pass over all of them.
    pub known: RefCell<HashMap<(usize, String), Progress>>,
}

/// How far one wave is with one change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    /// The wave has no Clusters.
    Empty,
    /// None of its Clusters declares this version.
    NotWanted,
    Unfinished,
    /// It has no time while the soak stands still.
    Soaking(Option<Timestamp>),
    /// All of its Clusters have failed or are skipped.
    NoSuccess,
    Proven,
}

impl Order<'_> {
    pub(super) fn stage(&self, member: &Member, change: &str) -> Stage {
        member.stage(change, self.settings.waves[member.wave].soak, &self.settings.spec.resume)
    }

    pub(super) fn progress(&self, wave: usize, change: &str) -> Progress {
        let mut known = self.known.borrow_mut();
        *known.entry((wave, change.to_owned())).or_insert_with(|| self.measure(wave, change))
    }

    fn measure(&self, wave: usize, change: &str) -> Progress {
        let mut members = Vec::from_iter(self.members.iter().filter(|member| member.wave == wave));
        if members.is_empty() {
            return Progress::Empty;
        }
        members.retain(|member| member.wants(change, &self.state.revision));
        let stages = Vec::from_iter(members.iter().map(|member| self.stage(member, change)));
        let soak_ends = Vec::from_iter(stages.iter().filter_map(|stage| match stage {
            Stage::Soaking(end) => Some(*end),
            _ => None,
        }));
        if stages.is_empty() {
            Progress::NotWanted
        } else if stages.contains(&Stage::Waiting) || stages.contains(&Stage::InProgress) {
            Progress::Unfinished
        } else if soak_ends.contains(&None) {
            Progress::Soaking(None)
        } else if let Some(end) = soak_ends.into_iter().max() {
            Progress::Soaking(end)
        } else if stages.contains(&Stage::Succeeded) {
            Progress::Proven
        } else if stages.contains(&Stage::Failed) {
            Progress::NoSuccess
        } else {
            // No Cluster of the wave has made the change, so one that was created with it has to do as the proof.
            let initial = members
                .iter()
                .zip(stages)
                .filter(|(it, stage)| *stage == Stage::Initial && it.health == Health::Available);
            let succeeded =
                initial.filter_map(|(it, _)| Some(it.admission.as_ref()?.succeeded_at.as_ref()?.0));
            match succeeded.min().map(|time| later_by(time, self.settings.waves[wave].soak)) {
                Some(end) if end <= self.now => Progress::Proven,
                Some(end) => Progress::Soaking(Some(end)),
                None => Progress::NoSuccess,
            }
        }
    }

    /// Whether the change takes Clusters back to the revision that the rest of the fleet has never left.
    pub(super) fn is_undo(&self, change: &str) -> bool {
        change == self.state.stable_revision
    }

    /// Fails unless the Clusters of this wave may be admitted to the change.
    pub(super) fn check(&self, wave: usize, change: &str) -> Result<(), Delay> {
        if let Some(delay) = self.stop.clone().or_else(|| self.state.halt_of(change)) {
            return Err(delay);
        }
        if self.is_undo(change) {
            return Ok(());
        }
        // The whole fleet has run this revision before. It still goes wave by wave, since much else may have changed.
        let is_rollback = change == self.state.previous_revision;
        let own = &self.settings.waves[wave];
        let (is_approved, mut is_proven) = (self.settings.is_approved(own, change), wave == 0);
        let approve = format!("approve {change} for wave {}", own.name);
        for (earlier, settings) in self.settings.waves.iter().enumerate().take(wave) {
            let name = settings.name;
            let (reason, message) = match self.progress(earlier, change) {
                Progress::NotWanted => continue,
                Progress::Empty if is_approved => continue,
                Progress::Proven => {
                    is_proven = true;
                    continue;
                }
                Progress::Soaking(_) if is_rollback => continue,
                Progress::Empty => (
                    reason::WAVE_EMPTY,
                    format!("Wave {name} has no Clusters: label one for it, or {approve}"),
                ),
                Progress::Unfinished => (reason::WAVE, format!("Wave {name} has not finished with {change}")),
                Progress::Soaking(Some(end)) => {
                    (reason::SOAKING, format!("Wave {name} soaks {change} until {end}"))
                }
                Progress::Soaking(None) => (
                    reason::SOAKING,
                    format!(
                        "The soak of {change} stands still while a Cluster of wave {name} is not Available"
                    ),
                ),
                Progress::NoSuccess => {
                    (reason::NO_SUCCESS, format!("No Cluster of wave {name} has succeeded with {change}"))
                }
            };
            return Err(Delay::new(reason, message));
        }
        if is_approved || is_rollback {
            Ok(())
        } else if !is_proven {
            Err(Delay::new(
                reason::UNPROVEN,
                format!("No Cluster of an earlier wave has {change}: upgrade one, or {approve}"),
            ))
        } else if own.needs_approval {
            Err(Delay::new(reason::APPROVAL, format!("Wave {} needs an approval for {change}", own.name)))
        } else {
            Ok(())
        }
    }
}
