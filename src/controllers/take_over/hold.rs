//! Records the check in the Cluster's status, where [`Cluster::is_held`] finds it.

use capstan_api::conditions::{ConditionState, ObservedAt};
use capstan_api::names::condition::{DELETING, TAKE_OVER_HELD};
use capstan_api::names::{TAKE_OVER_MARK, annotation};
use capstan_api::{Cluster, MetaExt, SignedDuration, Timestamp};
use capstan_runtime::{Outcome, Plan, Wait, WaitingFor};

use super::{Finding, Reason};

const MAX_LISTED: usize = 10;
/// No event tells when a request that failed would succeed.
const RETRY: SignedDuration = SignedDuration::from_secs(30);

/// The last step of a Cluster's plan. `findings` are those of a Cluster that is held.
pub fn report(live: &Cluster, findings: &[Finding], now: Timestamp, plan: &mut Plan<Cluster>) {
    if live.metadata.is_deleting() {
        return plan.object.status.conditions.remove(TAKE_OVER_HELD);
    }
    let observed_at = ObservedAt::new(&live.metadata, now);
    let verdict = if live.has_take_over_mark() {
        // Left in place, it would be saved with the Cluster, and release the next restore too.
        plan.object.metadata.remove_annotation(annotation::RELEASE_HOLD);
        live.status.conditions.get(TAKE_OVER_HELD).map(|_| live.status.conditions.state(TAKE_OVER_HELD))
    } else if !live.is_inherited() {
        // The status goes before the finalizer, so that no crash can make a new Cluster look inherited.
        plan.object.metadata.clone_from(&live.metadata);
        plan.clear_writes();
        None
    } else if !live.is_take_over_held() {
        Some(ConditionState::no("Released"))
    } else if findings.is_empty() {
        Some(ConditionState::no("NothingFound"))
    } else {
        return keep(live, findings, observed_at, plan);
    };
    let conditions = &mut plan.object.status.conditions;
    conditions.set(DELETING, conditions.state(DELETING).with_message(TAKE_OVER_MARK), observed_at);
    verdict.into_iter().for_each(|verdict| conditions.set(TAKE_OVER_HELD, verdict, observed_at));
}

fn keep(live: &Cluster, findings: &[Finding], observed_at: ObservedAt, plan: &mut Plan<Cluster>) {
    let has = |reason: Reason| findings.iter().any(|finding| finding.reason == reason);
    if has(Reason::NotChecked) {
        plan.requeue_at(observed_at.now + RETRY);
    }
    let last = live.status.conditions.state(TAKE_OVER_HELD);
    let verdict = match findings.first().filter(|_| !has(Reason::Connecting)) {
        // A restart must not reword the hold.
        None if last.is_true() => last.clone(),
        None => {
            ConditionState::unknown("Checking").with_message("Connecting to the cluster, to judge its Nodes")
        }
        Some(first) => {
            let mut lines: Vec<String> =
                findings.iter().take(MAX_LISTED).map(|finding| format!("* {}", finding.message)).collect();
            if findings.len() > MAX_LISTED {
                lines.push("* and more: see capstan preflight".to_owned());
            }
            lines.push(format!(
                "No Machine is deleted or replaced. To go ahead, annotate the Cluster with {}=true",
                annotation::RELEASE_HOLD
            ));
            ConditionState::yes(format!("{:?}", first.reason)).with_message(lines.join("\n"))
        }
    };
    if verdict.is_true() && !last.is_true() {
        plan.warning_event(TAKE_OVER_HELD, &verdict.message);
    }
    plan.outcome = Outcome::Waiting(Wait::new(WaitingFor::TakeOver, &verdict.message));
    plan.object.status.conditions.set(TAKE_OVER_HELD, verdict, observed_at);
}
