//! Sums up each wave for the RolloutPlan's status.

use std::collections::BTreeSet;

use capstan_api::Timestamp;
use capstan_api::fleet::{WaveBlocker, WaveCluster, WaveStatus};

use super::member::{Health, Member, Stage, missing_changes};
use super::order::{Order, Progress};

const MAX_LISTED: usize = 20;

pub(super) fn of_waves(order: &Order<'_>) -> Vec<WaveStatus> {
    (0..order.settings.waves.len()).map(|wave| of_wave(order, wave)).collect()
}

fn of_wave(order: &Order<'_>, wave: usize) -> WaveStatus {
    let mut status = WaveStatus { name: order.settings.waves[wave].name.to_owned(), ..WaveStatus::default() };
    let mut awaited: BTreeSet<&str> = BTreeSet::new();
    for member in order.members.iter().filter(|member| member.wave == wave) {
        let missing = member
            .admission
            .iter()
            .flat_map(|it| missing_changes(it, &order.state.revision, &member.version));
        awaited.extend(missing);
        let stage = overall_stage(order, member);
        *match stage {
            Stage::Failed => &mut status.failed,
            Stage::InProgress => &mut status.in_progress,
            Stage::Waiting => &mut status.waiting,
            Stage::Skipped => &mut status.skipped,
            Stage::Soaking(_) => &mut status.soaking,
            Stage::Succeeded | Stage::Initial => &mut status.up_to_date,
        } += 1;
        status.clusters.extend(listing(member, stage));
    }
    status.clusters.sort_by(|a, b| a.state.cmp(&b.state));
    status.clusters.truncate(MAX_LISTED);
    let blockers = awaited.into_iter().filter_map(|change| {
        let delay = order.check(wave, change).err()?;
        Some(WaveBlocker {
            change: change.to_owned(),
            reason: delay.reason.to_owned(),
            message: delay.message,
        })
    });
    status.blockers = blockers.take(MAX_LISTED).collect();
    status
}

/// The stage that most needs attention, of the Cluster's revision and its version.
fn overall_stage(order: &Order<'_>, member: &Member) -> Stage {
    let stages = [order.stage(member, &order.state.revision), order.stage(member, &member.version)];
    let urgency = |stage: &Stage| match stage {
        Stage::Failed => 0,
        Stage::InProgress => 1,
        Stage::Waiting => 2,
        Stage::Skipped => 3,
        Stage::Soaking(_) => 4,
        Stage::Succeeded | Stage::Initial => 5,
    };
    stages.into_iter().min_by_key(urgency).unwrap_or(Stage::Succeeded)
}

fn listing(member: &Member, stage: Stage) -> Option<WaveCluster> {
    let failure = member.admission.as_ref().and_then(|it| it.failure.as_ref()).map(|it| it.message.as_str());
    let (state, message) = match (stage, member.health, failure) {
        (Stage::Failed, _, failure) => ("Failed", failure.unwrap_or_default().to_owned()),
        (Stage::Waiting | Stage::InProgress | Stage::Soaking(_), Health::Held, _) => {
            (WaveCluster::BLOCKING, "It is held after a take-over, a move or a restore".to_owned())
        }
        (Stage::InProgress | Stage::Soaking(_), Health::Paused, _) => {
            (WaveCluster::BLOCKING, "It was paused before it had proved the change".to_owned())
        }
        (Stage::InProgress, ..) => ("InProgress", String::new()),
        (Stage::Skipped, Health::Paused, _) => ("Skipped", "It is paused".to_owned()),
        (Stage::Skipped, Health::New, _) => ("Skipped", "It is being created".to_owned()),
        (Stage::Skipped, _, Some(failure)) => ("Skipped", format!("Its failure was accepted: {failure}")),
        (Stage::Skipped, _, None) => ("Skipped", "It is not Available".to_owned()),
        _ => return None,
    };
    Some(WaveCluster { name: member.key.to_string(), state: state.to_owned(), message })
}

/// Call this after [`of_waves`], which works out the progress of every wave that another waits for.
pub(super) fn next_end_of_a_soak(order: &Order<'_>) -> Option<Timestamp> {
    let of_waves = Vec::from_iter(order.known.borrow().values().filter_map(|progress| match progress {
        Progress::Soaking(end) => *end,
        _ => None,
    }));
    let stages = order
        .members
        .iter()
        .flat_map(|it| [order.stage(it, &order.state.revision), order.stage(it, &it.version)]);
    let of_members = stages.filter_map(|stage| match stage {
        Stage::Soaking(end) => end,
        _ => None,
    });
    of_members.chain(of_waves).filter(|end| *end > order.now).min()
}
