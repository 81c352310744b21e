//! Records the result of the check in the Cluster's status, where [`Cluster::is_take_over_held`] finds it.
//!
//! A Cluster that is new, has passed the check or has been released gets the take-over mark, which is a fixed message
//! in its Deleting condition. Cluster API overwrites that message and a restore loses it, so the Cluster is then
//! checked again.

use capstan_api::conditions::{ConditionState, ObservedAt};
use capstan_api::names::condition::{DELETING, TAKE_OVER_HELD};
use capstan_api::names::{TAKE_OVER_MARK, annotation};
use capstan_api::{Cluster, MetaExt, SignedDuration, Timestamp};
use capstan_runtime::{Outcome, Plan, Wait, WaitingFor};

use super::finding::{Finding, Reason};

const MAX_LISTED: usize = 10;
/// When to repeat a check that could not be done. No watch event says when a failed request would succeed.
const RETRY: SignedDuration = SignedDuration::from_secs(30);

/// This must come after all writes have been planned. `findings` is used only if the Cluster is held.
pub fn report(live: &Cluster, findings: &[Finding], now: Timestamp, plan: &mut Plan<Cluster>) {
    if live.metadata.is_deleting() {
        return plan.object.status.conditions.remove(TAKE_OVER_HELD);
    }
    let observed_at = ObservedAt::new(&live.metadata, now);
    let condition = if live.has_take_over_mark() {
        // If the annotation stayed, it would be backed up with the Cluster, and would release the hold after the next
        // restore too.
        plan.object.metadata.remove_annotation(annotation::RELEASE_HOLD);
        live.status.conditions.get(TAKE_OVER_HELD).map(|_| live.status.conditions.state(TAKE_OVER_HELD))
    } else if !live.is_inherited() {
        // A new Cluster gets the mark in its status before it gets the finalizer, so that no crash can make it look
        // inherited.
        plan.object.metadata.clone_from(&live.metadata);
        plan.clear_writes();
        None
    } else if !live.is_take_over_held() {
        Some(ConditionState::no("Released"))
    } else if findings.is_empty() {
        Some(ConditionState::no("NothingFound"))
    } else {
        return keep_hold(live, findings, observed_at, plan);
    };
    let conditions = &mut plan.object.status.conditions;
    conditions.set(DELETING, conditions.state(DELETING).with_message(TAKE_OVER_MARK), observed_at);
    if let Some(condition) = condition {
        conditions.set(TAKE_OVER_HELD, condition, observed_at);
    }
}

fn keep_hold(live: &Cluster, findings: &[Finding], observed_at: ObservedAt, plan: &mut Plan<Cluster>) {
    let has = |reason: Reason| findings.iter().any(|finding| finding.reason == reason);
    if has(Reason::NotChecked) {
        plan.requeue_at(observed_at.now + RETRY);
    }
    let previous = live.status.conditions.state(TAKE_OVER_HELD);
    let condition = match findings.first().filter(|_| !has(Reason::Connecting)) {
        // The findings are incomplete while Capstan is connecting, so a restart must not change the condition's
        // message.
        None if previous.is_true() => previous.clone(),
        None => {
            ConditionState::unknown("Checking").with_message("Connecting to the cluster, to check its Nodes")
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
    if condition.is_true() && !previous.is_true() {
        plan.condition_warning(TAKE_OVER_HELD, &condition.message);
    }
    plan.outcome = Outcome::Waiting(Wait::new(WaitingFor::TakeOver, &condition.message));
    plan.object.status.conditions.set(TAKE_OVER_HELD, condition, observed_at);
}
