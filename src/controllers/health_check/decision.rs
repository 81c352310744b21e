//! Decides, for each unhealthy Machine, whether it may be remediated now. Every reason for a health check to delay a
//! remediation is checked here.

use std::cmp::Reverse;

use capstan_api::names::condition::{HEALTH_CHECK_SUCCEEDED, TAKE_OVER_HELD};
use capstan_api::names::{annotation, label};
use capstan_api::{Machine, MachineHealthCheck, MachinePool, MetaExt, Resource};
use capstan_runtime::Plan;

use super::backoff::OpenRemediations;
use super::health::{Health, is_infrastructure_ready, is_requested_by_user};
use super::owners::{RetryAt, created_at};
use super::{Observed, outage};
use crate::shared::disruption::{self, Cause};
use crate::shared::machine_summary;
use crate::shared::remediation::RemediationReadiness;

// These are reasons of the health check's RemediationHeld condition.
const TOO_MANY_UNHEALTHY: &str = "TooManyUnhealthy";
const RECONNECTED: &str = "Reconnected";
pub(super) const OUTAGE: &str = "Outage";
pub(super) const TEMPLATE_NOT_FOUND: &str = "RemediationTemplateNotFound";

/// A Machine that the health check covers, with the result of checking it.
pub(super) struct CheckedMachine<'a> {
    pub machine: &'a Machine,
    /// The result of this health check.
    pub health: Health,
    /// The result of each other health check that selects the Machine.
    pub other_results: Vec<(&'a MachineHealthCheck, Health)>,
    pub decision: Decision,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    /// The Machine needs no remediation from this check, or what this reconcile writes must be stored first.
    NoAction,
    Remediate,
    Wait(Blocker),
}

/// Why a remediation has to wait.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Blocker {
    pub reason: &'static str,
    pub message: String,
}

/// The result of comparing the number of unhealthy Machines with `spec.remediation.triggerIf`.
pub(super) struct Threshold {
    /// Set if the number is outside the allowed range.
    pub breach: Option<Blocker>,
    /// How many more Machines may become unhealthy before the upper limit is exceeded.
    pub remediations_allowed: usize,
    /// The upper limit is exceeded, but an annotation on the check allows one remediation at a time.
    allows_one_at_a_time: bool,
}

impl Threshold {
    /// Machines that are starting or being deleted count as not healthy too.
    pub(super) fn of(check: &MachineHealthCheck, total: usize, healthy: usize) -> Self {
        let trigger = &check.spec.remediation.trigger_if;
        let (bounds, unhealthy) = (trigger.bounds(total).unwrap_or(0..=0), total - healthy);
        let limit = match &trigger.unhealthy_in_range {
            Some(range) => format!("unhealthyInRange is {range}"),
            None => format!("unhealthyLessThanOrEqualTo allows {}", bounds.end()),
        };
        let message = format!(
            "{unhealthy} of {total} Machines are not healthy, and spec.remediation.triggerIf.{limit}"
        );
        Self {
            breach: (!bounds.contains(&unhealthy)).then_some(Blocker { reason: TOO_MANY_UNHEALTHY, message }),
            remediations_allowed: bounds.end().saturating_sub(unhealthy),
            allows_one_at_a_time: unhealthy > *bounds.end()
                && check.metadata.annotation(annotation::REPAIR_ONE_AT_A_TIME) == Some("true"),
        }
    }
}

pub(super) struct RemediationDecider<'a> {
    pub observed: &'a Observed,
    pub threshold: &'a Threshold,
    pub breaker: outage::OutageBreaker<'a>,
    /// Includes the entries that this reconcile adds, which are not stored yet.
    pub open_remediations: OpenRemediations,
}

impl RemediationDecider<'_> {
    /// Sets the decision of each Machine that has failed the check.
    pub(super) fn decide(&mut self, targets: &mut [CheckedMachine<'_>], plan: &mut Plan<MachineHealthCheck>) {
        let mut failed: Vec<&mut CheckedMachine<'_>> =
            targets.iter_mut().filter(|target| target.health.has_failed()).collect();
        // Remediations that are under way come first, and then those that the user asked for. After that, workers go
        // before control plane Machines, which matter more, and the newest goes first because it is the least likely to
        // run anything.
        failed.sort_by_key(|CheckedMachine { machine, .. }| {
            (
                !self.is_under_way(machine),
                !is_requested_by_user(machine),
                is_control_plane(machine),
                Reverse(created_at(machine)),
            )
        });
        let stored = self.open_remediations.clone();
        // The first Machine that this loop does not make wait. If remediations go one at a time, the others wait for
        // it.
        let mut first_remediated = None;
        for target in failed {
            let machine = target.machine;
            let permission = self.check_blockers(machine, first_remediated, plan);
            if permission.is_ok()
                && self.breaker.should_become_probe(machine)
                && self.is_suitable_probe(machine)
                && let Err(RetryAt(time)) = self.breaker.choose_probe(machine)
            {
                plan.requeue_at(time);
            }
            // An outage takes back a mark for the owner, but it cannot undo an external remediation that has begun.
            let is_irrevocable = self.observed.external.is_some() && self.is_under_way(machine);
            let is_blocked_by_outage =
                self.breaker.blocks(machine) && !is_requested_by_user(machine) && !is_irrevocable;
            // An outage is reported in preference to a recent reconnect, but not to any other reason.
            target.decision = match (permission, self.breaker.message().filter(|_| is_blocked_by_outage)) {
                _ if machine.metadata.is_deleting() || self.is_left_to_provider(machine) => {
                    Decision::NoAction
                }
                (Err(blocker), _) if blocker.reason != RECONNECTED => Decision::Wait(blocker),
                (_, Some(message)) => Decision::Wait(Blocker { reason: OUTAGE, message }),
                (Err(blocker), None) => Decision::Wait(blocker),
                (Ok(()), None) if self.breaker.is_changing_probe() => Decision::NoAction,
                (Ok(()), None) => self.record_or_start(machine, &stored, plan),
            };
            if self.has_remediator(machine) && !matches!(target.decision, Decision::Wait(_)) {
                first_remediated = first_remediated.or(Some(machine.metadata.name()));
            }
        }
    }

    /// Checks every reason to wait except an outage. None of these stops a remediation that is under way.
    fn check_blockers(
        &self,
        machine: &Machine,
        first_remediated: Option<&str>,
        plan: &mut Plan<MachineHealthCheck>,
    ) -> Result<(), Blocker> {
        if self.is_under_way(machine) {
            return Ok(());
        }
        disruption::request(self.observed.cluster.as_deref(), Cause::remediation_of(machine))
            .map(drop)
            .map_err(|wait| Blocker { reason: TAKE_OVER_HELD, message: wait.message })?;
        if let Some(breach) = &self.threshold.breach {
            if !self.threshold.allows_one_at_a_time || !self.has_remediator(machine) {
                return Err(breach.clone());
            }
            if let Some(other) = self.open_remediations.blocking_machine(machine).or(first_remediated) {
                let state = format!(
                    "Machines are remediated one at a time, and the remediation of Machine {other} has not produced \
                     a healthy Machine yet"
                );
                return Err(Blocker { message: format!("{}. {state}", breach.message), ..breach.clone() });
            }
        }
        if !self.observed.cluster.as_deref().is_some_and(is_infrastructure_ready)
            && !is_requested_by_user(machine)
        {
            let message = "The Cluster's infrastructure is not ready, which may be the cause".to_owned();
            return Err(Blocker { reason: "InfrastructureNotReady", message });
        }
        if let Some(Err(wait)) = self.observed.external.as_ref().map(|external| &external.template) {
            return Err(Blocker { reason: TEMPLATE_NOT_FOUND, message: wait.message.clone() });
        }
        if let Some(backoff) = self
            .open_remediations
            .backoff(self.observed, machine)
            .filter(|_| is_failure_stored(machine) && !is_requested_by_user(machine))
        {
            plan.requeue_at(backoff.until);
            return Err(Blocker { reason: "BackingOff", message: backoff.message });
        }
        let readiness = self.observed.remediation_readiness;
        let reason =
            if readiness == RemediationReadiness::Restoring { disruption::ETCD_RESTORE } else { RECONNECTED };
        readiness.check(plan).map_err(|wait| Blocker { reason, message: wait.message })
    }

    /// Decides for a Machine that has no reason to wait. Its remediation starts only once its failure, and an entry in
    /// `stored` that covers it, have been written. Until then this adds the entry and takes no action.
    fn record_or_start(
        &mut self,
        machine: &Machine,
        stored: &OpenRemediations,
        plan: &mut Plan<MachineHealthCheck>,
    ) -> Decision {
        if self.is_under_way(machine) || !self.has_remediator(machine) {
            return Decision::Remediate;
        }
        if !is_failure_stored(machine) {
            return Decision::NoAction;
        }
        let counts_toward_backoff =
            self.observed.settings.options.remediation_backoff && !is_requested_by_user(machine);
        if stored.is_recorded(machine) || (!counts_toward_backoff && stored.is_open_for(machine)) {
            return Decision::Remediate;
        }
        if !self.open_remediations.is_recorded(machine)
            && let Err(RetryAt(time)) = self.open_remediations.record(self.observed, machine)
        {
            plan.requeue_at(time);
        }
        Decision::NoAction
    }

    fn is_under_way(&self, machine: &Machine) -> bool {
        match &self.observed.external {
            Some(external) => external.request_for(machine).is_some(),
            None => machine_summary::needs_remediation(machine),
        }
    }

    /// Whether an external controller or the Machine's owner would carry out a remediation.
    fn has_remediator(&self, machine: &Machine) -> bool {
        self.observed.external.is_some()
            || (machine.metadata.controller().is_some() && !self.is_left_to_provider(machine))
    }

    /// Whether the Machine belongs to a MachinePool, and `--remediate-pool-machines` is off.
    fn is_left_to_provider(&self, machine: &Machine) -> bool {
        self.observed.external.is_none()
            && !self.observed.settings.options.remediate_pool_machines
            && machine.metadata.owner_of_kind(&MachinePool::KIND).is_some()
    }

    /// A control plane Machine becomes the outage probe only if no worker can. A control plane may be unable to spare a
    /// Machine, and it never replaces its only one.
    fn is_suitable_probe(&self, machine: &Machine) -> bool {
        let (control_plane, workers): (Vec<&Machine>, Vec<&Machine>) =
            self.observed.machines.iter().map(AsRef::as_ref).partition(|other| is_control_plane(other));
        let is_candidate = |worker: &&Machine| {
            self.breaker.blocks(worker)
                && worker.metadata.controller().is_some()
                && worker.status.conditions.get(HEALTH_CHECK_SUCCEEDED).is_some()
                && !machine_summary::is_exempt(worker)
        };
        let is_last_resort = || {
            (self.observed.external.is_some() || control_plane.len() > 1) && !workers.iter().any(is_candidate)
        };
        self.has_remediator(machine) && (!is_control_plane(machine) || is_last_resort())
    }
}

/// Whether the Machine's stored status shows the failure. The back-off needs that condition's transition time.
fn is_failure_stored(machine: &Machine) -> bool {
    machine.status.conditions.is_false(HEALTH_CHECK_SUCCEEDED)
}

fn is_control_plane(machine: &Machine) -> bool {
    machine.metadata.label(label::CONTROL_PLANE).is_some()
}
