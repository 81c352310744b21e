//! A RolloutPlan's conditions and metrics.

use capstan_api::conditions::{ConditionState, ObservedAt};
use capstan_api::fleet::{RolloutPlan, WaveCluster, WaveStatus};
use capstan_api::names::condition::{COMPLETED, HALTED};
use capstan_api::{Key, MetaExt};
use capstan_fleet::waves::{Decision, Settings};
use capstan_fleet::{Delay, reason};
use capstan_runtime::telemetry::Scrape;
use capstan_runtime::{Plan, WaitingFor};

pub(super) const NO_REVISION: &str = "NoRevision";

pub(super) fn report_not_in_force(
    plan: &mut RolloutPlan,
    reason: &str,
    message: &str,
    observed_at: ObservedAt,
) {
    plan.status.conditions.set(COMPLETED, ConditionState::no(reason).with_message(message), observed_at);
    plan.status.observed_generation = observed_at.generation;
}

pub(super) fn report(
    settings: &Settings<'_>,
    decision: Decision,
    settling: Option<Delay>,
    observed_at: ObservedAt,
    plan: &mut Plan<RolloutPlan>,
) {
    let halts = decision
        .state
        .halts
        .iter()
        .map(|it| format!("The rollout of {} is halted. {}", it.change, it.message));
    let halted = match Vec::from_iter(halts).join("\n") {
        message if message.is_empty() => ConditionState::no("NotHalted"),
        message => ConditionState::yes("ClustersFailed").with_message(message),
    };
    if halted.is_true() && plan.object.status.conditions.state(HALTED) != halted {
        plan.condition_warning(HALTED, &halted.message);
    }
    let invalid =
        settings.problem.as_ref().map(|problem| Delay::new(reason::PLAN_INVALID, problem.to_string()));
    let stopped = halted.is_true().then(|| Delay::new(reason::HALTED, &halted.message));
    let completed =
        match invalid.or(settling).or(stopped).or_else(|| decision.waves.iter().find_map(unfinished)) {
            Some(Delay { reason, message }) => {
                plan.wait(WaitingFor::Permission, &message);
                ConditionState::no(reason).with_message(message)
            }
            None => ConditionState::yes(COMPLETED).with_message(left_behind(&decision.waves)),
        };
    let status = &mut plan.object.status;
    status.conditions.set(HALTED, halted, observed_at);
    status.conditions.set(COMPLETED, completed, observed_at);
    (status.revision, status.waves) = (Some(decision.state.revision), decision.waves);
    status.observed_generation = observed_at.generation;
}

/// Counts the Clusters that the waves have gone on without. It is empty if there are none.
fn left_behind(waves: &[WaveStatus]) -> String {
    let (skipped, failed) =
        waves.iter().fold((0, 0), |(skipped, failed), wave| (skipped + wave.skipped, failed + wave.failed));
    if skipped + failed == 0 {
        return String::new();
    }
    format!("Clusters that were skipped: {skipped}. Clusters that failed: {failed}")
}

fn unfinished(wave: &WaveStatus) -> Option<Delay> {
    let name = &wave.name;
    if let Some(cluster) = wave.clusters.iter().find(|it| it.state == WaveCluster::BLOCKING) {
        let message = format!("Wave {name} waits for Cluster {}. {}", cluster.name, cluster.message);
        return Some(Delay::new(reason::WAVE, message));
    }
    match wave.blockers.first().filter(|_| wave.waiting > 0) {
        Some(blocker) => {
            Some(Delay::new(reason::named(&blocker.reason).unwrap_or(reason::WAVE), &blocker.message))
        }
        None if wave.in_progress > 0 => Some(Delay::new("Progressing", format!("Wave {name} is changing"))),
        None if wave.waiting > 0 => Some(Delay::new(
            reason::OUTSIDE_WINDOW,
            format!("The Clusters of wave {name} wait for their FleetPolicies"),
        )),
        None if wave.soaking > 0 => Some(Delay::new(reason::SOAKING, format!("Wave {name} is soaking"))),
        None => (wave.skipped > 0 && wave.up_to_date == 0)
            .then(|| Delay::new(reason::NO_SUCCESS, format!("No Cluster of wave {name} has every change"))),
    }
}

pub(super) fn measure(plan: &RolloutPlan, scrape: &mut Scrape) {
    let Key { namespace, name } = plan.metadata.key();
    let [in_namespace, of_plan] = [("plan_namespace", &*namespace), ("plan_name", &*name)];
    let help = "1 while too many Clusters have failed for a change to go on";
    scrape
        .gauge("capstan_rollout_plan_halted", help)
        .add(&[in_namespace, of_plan], plan.status.conditions.is_true(HALTED));
    for wave in &plan.status.waves {
        for (state, count) in wave.counts() {
            let labels = [in_namespace, of_plan, ("wave", &wave.name), ("state", state)];
            scrape
                .gauge("capstan_rollout_plan_clusters", "The Clusters of each wave, by state")
                .add_count(&labels, count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_completed_plan_counts_the_clusters_that_it_has_gone_on_without() {
        let wave = |skipped, failed| WaveStatus { skipped, failed, ..WaveStatus::default() };
        assert_eq!(left_behind(&[wave(0, 0)]), "");
        assert_eq!(
            left_behind(&[wave(1, 0), wave(2, 1)]),
            "Clusters that were skipped: 3. Clusters that failed: 1"
        );
    }
}
