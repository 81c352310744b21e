//! One step of a RolloutPlan: records failures and soaks, halts a change, and admits Clusters.

use capstan_api::conditions::name_some;
use capstan_api::fleet::{Admission, WaveStatus};
use capstan_api::{Time, Timestamp};

use super::member::{Health, Member, Stage, has_soaked, missing_changes};
use super::order::{Order, Progress};
use super::settings::Settings;
use super::state::{Halt, PlanState};
use super::status;
use crate::{Delay, reason};

pub struct Snapshot<'a> {
    pub settings: &'a Settings<'a>,
    pub state: PlanState,
    /// Set while the class differs from the state's revision. An admission would then copy variables that may be meant
    /// for the next revision.
    pub settling: Option<Delay>,
    /// In order of key.
    pub members: Vec<Member>,
    /// In whole seconds, as the API server stores times.
    pub now: Timestamp,
}

pub struct Decision {
    /// If this has changed, it must be stored before any of `updates`, so that no crash can lose a halt.
    pub state: PlanState,
    pub updates: Vec<Update>,
    pub waves: Vec<WaveStatus>,
    /// When the next soak ends.
    pub requeue_at: Option<Timestamp>,
}

/// A new value for one Cluster's admission.
pub struct Update {
    /// The Cluster's position in [`Snapshot::members`].
    pub member: usize,
    /// Of its topology, only the version is set.
    pub admission: Admission,
    /// Whether to store the Cluster's present topology with it. Otherwise the stored topology stays.
    pub takes_topology: bool,
}

pub fn decide(Snapshot { settings, mut state, settling, mut members, now }: Snapshot<'_>) -> Decision {
    let stored = Vec::from_iter(members.iter().map(|member| member.admission.clone()));
    // With an invalid spec, a soak or a tolerance may have been replaced by its default.
    if settings.problem.is_none() {
        for member in &mut members {
            member.track(settings.waves[member.wave].soak, &settings.spec.resume, now);
        }
        update_halts(settings, &members, &mut state);
    }
    let stop = if let Some(problem) = &settings.problem {
        Some(Delay::new(reason::PLAN_INVALID, format!("The RolloutPlan is invalid: {problem}")))
    } else if settings.spec.paused {
        Some(Delay::new(reason::PLAN_PAUSED, "The RolloutPlan is paused"))
    } else {
        settling
    };
    let order = Order {
        settings,
        state: &state,
        members: &members,
        stop: stop.clone(),
        now,
        known: Default::default(),
    };
    let mut updates = first_admissions(&order);
    for wave in 0..settings.waves.len() {
        updates.extend(admissions(&order, wave));
    }
    let has_passed_every_wave = has_passed_every_wave(&order);

    for update in &updates {
        members[update.member].admission = Some(update.admission.clone());
    }
    for (index, (member, stored)) in members.iter().zip(stored).enumerate() {
        if let Some(admission) = member.admission.clone().filter(|it| Some(it) != stored.as_ref())
            && updates.iter().all(|update| update.member != index)
        {
            updates.push(Update { member: index, admission, takes_topology: false });
        }
    }
    let order = Order { settings, state: &state, members: &members, stop, now, known: Default::default() };
    let (waves, requeue_at) = (status::of_waves(&order), status::next_end_of_a_soak(&order));
    if has_passed_every_wave {
        state.previous_revision = std::mem::replace(&mut state.stable_revision, state.revision.clone());
    }
    Decision { state, updates, waves, requeue_at }
}

/// A halt outlasts the failures that caused it, so that deleting a failed Cluster does not release the change.
fn update_halts(settings: &Settings<'_>, members: &[Member], state: &mut PlanState) {
    let (resume, revision) = (&settings.spec.resume, state.revision.clone());
    state.halts.retain(|halt| {
        halt.resume == *resume
            && (halt.change == revision || members.iter().any(|it| it.version == halt.change))
    });
    for (index, wave) in settings.waves.iter().enumerate() {
        let in_wave = Vec::from_iter(members.iter().filter(|member| member.wave == index));
        let mut failures: Vec<(&str, &Member, &str)> = Vec::new();
        for &member in &in_wave {
            let Some(admission) = member.admission.as_ref().filter(|it| it.revision == revision) else {
                continue;
            };
            let Some(failure) = admission.failure.as_ref().filter(|it| it.resume == *resume) else {
                continue;
            };
            // To halt an undo would keep the other Clusters on the revision that is being taken back.
            let changes = admission
                .changes
                .iter()
                .filter(|it| member.wants(it, &revision) && **it != state.stable_revision);
            failures.extend(changes.map(|change| (change.as_str(), member, failure.message.as_str())));
        }
        failures.sort_by_key(|(change, ..)| *change);
        for same in failures.chunk_by(|a, b| a.0 == b.0) {
            let (change, _, cause) = same[0];
            if same.len() > wave.max_failures.rounded_down(in_wave.len()) && state.halt_of(change).is_none() {
                let keys = Vec::from_iter(same.iter().map(|(_, member, _)| member.key.to_string()));
                let clusters = name_some("Cluster", &Vec::from_iter(keys.iter().map(String::as_str)));
                let message = format!("{clusters} of wave {} failed: {cause}", wave.name);
                state.halts.push(Halt { change: change.to_owned(), message, resume: resume.clone() });
            }
        }
    }
}

/// Admits the Clusters that have just come under the plan, each at its own version.
///
/// A running Cluster has been following its class, so it is on the present revision. A new one starts on that revision
/// only if its wave has proved it, or if no other Cluster could. A paused Cluster is admitted too, or it would later join at
/// whichever revision was the newest by then.
fn first_admissions(order: &Order<'_>) -> Vec<Update> {
    let Order { state, members, .. } = order;
    let is_first_of_fleet = members.iter().all(|member| member.admission.is_none());
    let joining =
        members.iter().enumerate().filter(|(_, it)| it.admission.is_none() && it.health != Health::Held);
    let updates = joining.map(|(index, member)| {
        let is_proven = order.progress(member.wave, &state.revision) == Progress::Proven;
        let is_safe = state.halt_of(&state.revision).is_none() && (is_first_of_fleet || is_proven);
        let revision =
            if member.health != Health::New || is_safe { &state.revision } else { &state.stable_revision };
        let admission = new_admission(revision, &member.version, Vec::new(), order.now);
        Update { member: index, admission, takes_topology: true }
    });
    updates.collect()
}

fn new_admission(revision: &str, version: &str, changes: Vec<String>, now: Timestamp) -> Admission {
    let mut admission = Admission {
        revision: revision.to_owned(),
        changes,
        admitted_at: Some(Time(now)),
        ..Admission::default()
    };
    version.clone_into(&mut admission.topology.version);
    admission
}

/// Admits as many of the wave's waiting Clusters as `maxConcurrent` allows. Those that have failed go first, since the
/// change may be their fix.
fn admissions(order: &Order<'_>, wave: usize) -> Vec<Update> {
    let revision = &order.state.revision;
    let mut members =
        Vec::from_iter(order.members.iter().enumerate().filter(|(_, member)| member.wave == wave));
    let limit = order.settings.waves[wave].max_concurrent.rounded_up(members.len());
    let mut changing = members.iter().filter(|(_, member)| member.is_changing(revision)).count();
    members.sort_by_key(|(_, member)| member.admission.as_ref().is_none_or(|it| it.failure.is_none()));

    let mut updates: Vec<Update> = Vec::new();
    for (index, member) in members {
        let Some((admission, takes_topology)) = next_admission(order, member) else { continue };
        if !admission.changes.is_empty() && !member.is_changing(revision) {
            if changing >= limit {
                continue;
            }
            changing += 1;
        }
        updates.push(Update { member: index, admission, takes_topology });
    }
    updates
}

/// The Cluster's next admission, if its turn has come, and whether that takes its present topology.
///
/// A revision and a version are admitted together, because each may depend on the other. Only an undo does not wait for a
/// version.
fn next_admission(order: &Order<'_>, member: &Member) -> Option<(Admission, bool)> {
    let (present, revision) = (member.admission.as_ref()?, order.state.revision.as_str());
    let is_new = member.health == Health::New;
    let missing = missing_changes(present, revision, &member.version);
    if missing.is_empty() || !member.can_be_admitted() || !(member.is_open || is_new) {
        return None;
    }
    let is_allowed = |change: &&str| {
        let is_revert = *change == member.version && member.is_version_reverted() && order.stop.is_none();
        is_revert || order.check(member.wave, change).is_ok()
    };
    let takes_all = missing.iter().all(is_allowed);
    let is_undo = missing.contains(&revision) && order.is_undo(revision) && is_allowed(&revision);
    if !takes_all && !is_undo {
        return None;
    }
    let version = if takes_all { &member.version } else { &present.topology.version };
    let is_unproven = |change: &&str| {
        let soak = order.settings.waves[member.wave].soak;
        let was_unfinished = present.changes.iter().any(|own| own == change) && !has_soaked(present, soak);
        was_unfinished || (*change != present.revision && *change != present.topology.version)
    };
    // A Cluster that has never run can fail for many reasons, and proves nothing about the change.
    let changes = [revision, version].into_iter().filter(|change| !is_new && is_unproven(change));
    Some((new_admission(revision, version, changes.map(str::to_owned).collect(), order.now), takes_all))
}

/// Whether the revision has become the stable one. The last wave that has Clusters must have proved it.
fn has_passed_every_wave(order: &Order<'_>) -> bool {
    let revision = &order.state.revision;
    let last = order.members.iter().map(|member| member.wave).max().unwrap_or_default();
    let is_pending = |member: &Member| {
        matches!(order.stage(member, revision), Stage::Waiting | Stage::InProgress | Stage::Soaking(_))
    };
    !order.is_undo(revision)
        && order.check(last, revision).is_ok()
        && order.progress(last, revision) == Progress::Proven
        && !order.members.iter().any(is_pending)
}
