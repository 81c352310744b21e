//! Decides for each unhealthy Machine whether its repair may go ahead.

use std::cmp::Reverse;

use capstan_api::names::condition::{HEALTH_CHECK_SUCCEEDED, TAKE_OVER_HELD};
use capstan_api::names::{annotation, label};
use capstan_api::{Machine, MachineHealthCheck, MachinePool, MetaExt, Resource};
use capstan_runtime::Plan;

use super::health::{has_infrastructure, is_requested};
use super::ledger::Ledger;
use super::owners::born;
use super::plan::Target;
use super::{Observed, outage};
use crate::shared::disruption::{self, Cause};
use crate::shared::machine_summary;

const TOO_MANY: &str = "TooManyUnhealthy";
const RECONNECTED: &str = "Reconnected";
pub(super) const OUTAGE: &str = "Outage";
pub(super) const NO_TEMPLATE: &str = "RemediationTemplateNotFound";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    /// Nothing is to be done, or not before what this pass writes is stored.
    Leave,
    Repair,
    Wait(Obstacle),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Obstacle {
    pub reason: &'static str,
    pub message: String,
}

/// `spec.remediation.triggerIf`, applied.
pub(super) struct Threshold {
    pub breach: Option<Obstacle>,
    /// How many more Machines may stop being healthy.
    pub room: usize,
    allows_one: bool,
}

impl Threshold {
    /// Machines that are starting or being deleted count as not healthy too.
    pub(super) fn of(check: &MachineHealthCheck, total: usize, healthy: usize) -> Self {
        let trigger = &check.spec.remediation.trigger_if;
        let (bounds, count) = (trigger.bounds(total).unwrap_or(0..=0), total - healthy);
        let limit = match &trigger.unhealthy_in_range {
            Some(range) => format!("unhealthyInRange is {range}"),
            None => format!("unhealthyLessThanOrEqualTo allows {}", bounds.end()),
        };
        let message =
            format!("{count} of {total} Machines are not healthy, and spec.remediation.triggerIf.{limit}");
        Self {
            breach: (!bounds.contains(&count)).then_some(Obstacle { reason: TOO_MANY, message }),
            room: bounds.end().saturating_sub(count),
            allows_one: count > *bounds.end()
                && check.metadata.annotation(annotation::REPAIR_ONE_AT_A_TIME) == Some("true"),
        }
    }
}

pub(super) struct Gate<'a> {
    pub observed: &'a Observed,
    pub threshold: &'a Threshold,
    pub outage: outage::OutageBreaker<'a>,
    /// As it is to be stored.
    pub ledger: Ledger,
}

impl Gate<'_> {
    pub(super) fn decide(&mut self, targets: &mut [Target<'_>], plan: &mut Plan<MachineHealthCheck>) {
        let mut failed: Vec<&mut Target<'_>> =
            targets.iter_mut().filter(|target| target.health.has_failed()).collect();
        // The newest is the least likely to run anything, and a worker matters less than the control plane.
        failed.sort_by_key(|Target { machine, .. }| {
            (
                !self.is_under_way(machine),
                !is_requested(machine),
                is_control_plane(machine),
                Reverse(born(machine)),
            )
        });
        let stored = self.ledger.clone();
        let mut busy_with = None;
        for target in failed {
            let machine = target.machine;
            let permission = self.permission(machine, busy_with, plan);
            if permission.is_ok() && self.outage.wants_as_probe(machine) && self.suits_as_probe(machine) {
                _ = self.outage.choose_probe(machine).map_err(|time| plan.requeue_at(time));
            }
            // A mark can be taken back. Another controller's work cannot.
            let is_irrevocable = self.observed.external.is_some() && self.is_under_way(machine);
            let is_covered = self.outage.covers(machine) && !is_requested(machine) && !is_irrevocable;
            target.decision = match (permission, self.outage.message().filter(|_| is_covered)) {
                _ if machine.metadata.is_deleting() || self.is_left_to_provider(machine) => Decision::Leave,
                (Err(obstacle), _) if obstacle.reason != RECONNECTED => Decision::Wait(obstacle),
                (_, Some(message)) => Decision::Wait(Obstacle { reason: OUTAGE, message }),
                (Err(obstacle), None) => Decision::Wait(obstacle),
                (Ok(()), None) if self.outage.is_changing_probe() => Decision::Leave,
                (Ok(()), None) => self.start(machine, &stored, plan),
            };
            if self.has_repairer(machine) && !matches!(target.decision, Decision::Wait(_)) {
                busy_with = busy_with.or(Some(machine.metadata.name()));
            }
        }
    }

    /// Every reason to wait but an outage. None of them takes back a repair that is under way.
    fn permission(
        &self,
        machine: &Machine,
        busy_with: Option<&str>,
        plan: &mut Plan<MachineHealthCheck>,
    ) -> Result<(), Obstacle> {
        if self.is_under_way(machine) {
            return Ok(());
        }
        disruption::request(self.observed.cluster.as_deref(), Cause::remediation_of(machine))
            .map(drop)
            .map_err(|wait| Obstacle { reason: TAKE_OVER_HELD, message: wait.message })?;
        if let Some(breach) = &self.threshold.breach {
            if !self.threshold.allows_one || !self.has_repairer(machine) {
                return Err(breach.clone());
            }
            if let Some(other) = self.ledger.open_besides(machine).or(busy_with) {
                let state = format!(
                    "Repairs go one at a time, and that of Machine {other} has not given a healthy Machine yet"
                );
                return Err(Obstacle { message: format!("{}. {state}", breach.message), ..breach.clone() });
            }
        }
        if !self.observed.cluster.as_deref().is_some_and(has_infrastructure) && !is_requested(machine) {
            let message = "The Cluster's infrastructure is not ready, which may be the cause".to_owned();
            return Err(Obstacle { reason: "InfrastructureNotReady", message });
        }
        if let Some(Err(wait)) = self.observed.external.as_ref().map(|external| &external.template) {
            return Err(Obstacle { reason: NO_TEMPLATE, message: wait.message.clone() });
        }
        if let Some(wait) = self
            .ledger
            .wait(self.observed, machine)
            .filter(|_| is_reported(machine) && !is_requested(machine))
        {
            plan.requeue_at(wait.until);
            return Err(Obstacle { reason: "BackingOff", message: wait.message });
        }
        (self.observed.remediation_readiness.check(plan))
            .map_err(|wait| Obstacle { reason: RECONNECTED, message: wait.message })
    }

    fn start(&mut self, machine: &Machine, stored: &Ledger, plan: &mut Plan<MachineHealthCheck>) -> Decision {
        if self.is_under_way(machine) || !self.has_repairer(machine) {
            return Decision::Repair;
        }
        if !is_reported(machine) {
            return Decision::Leave;
        }
        let is_counted = self.observed.policy.options.remediation_backoff && !is_requested(machine);
        if stored.allows(machine) || (!is_counted && stored.is_open_for(machine)) {
            return Decision::Repair;
        }
        if !self.ledger.allows(machine) {
            _ = self.ledger.enter(self.observed, machine).map_err(|time| plan.requeue_at(time));
        }
        Decision::Leave
    }

    fn is_under_way(&self, machine: &Machine) -> bool {
        match &self.observed.external {
            Some(external) => external.request_for(machine).is_some(),
            None => machine_summary::needs_remediation(machine),
        }
    }

    fn has_repairer(&self, machine: &Machine) -> bool {
        self.observed.external.is_some()
            || (machine.metadata.controller().is_some() && !self.is_left_to_provider(machine))
    }

    fn is_left_to_provider(&self, machine: &Machine) -> bool {
        self.observed.external.is_none()
            && !self.observed.policy.options.remediate_pool_machines
            && machine.metadata.owner_of_kind(&MachinePool::KIND).is_some()
    }

    /// A control plane may be unable to spare a Machine, and never replaces its only one.
    fn suits_as_probe(&self, machine: &Machine) -> bool {
        let (control_plane, workers): (Vec<&Machine>, Vec<&Machine>) =
            self.observed.machines.iter().map(AsRef::as_ref).partition(|other| is_control_plane(other));
        let is_candidate = |worker: &&Machine| {
            self.outage.covers(worker)
                && worker.metadata.controller().is_some()
                && worker.status.conditions.get(HEALTH_CHECK_SUCCEEDED).is_some()
                && !machine_summary::is_exempt(worker)
        };
        let is_last_resort = || {
            (self.observed.external.is_some() || control_plane.len() > 1) && !workers.iter().any(is_candidate)
        };
        self.has_repairer(machine) && (!is_control_plane(machine) || is_last_resort())
    }
}

/// Its failure is on record, with a time.
fn is_reported(machine: &Machine) -> bool {
    machine.status.conditions.is_false(HEALTH_CHECK_SUCCEEDED)
}

fn is_control_plane(machine: &Machine) -> bool {
    machine.metadata.label(label::CONTROL_PLANE).is_some()
}
