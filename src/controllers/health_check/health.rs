//! Evaluates one Machine against the rules of one health check.

use std::time::Duration;

use capstan_api::conditions::{ConditionState, ConditionStatus, Conditions};
use capstan_api::health_check::HealthChecks;
use capstan_api::names::condition::{
    BOOTSTRAP_CONFIG_READY, CONTROL_PLANE_INITIALIZED, HEALTH_CHECK_SUCCEEDED, INFRASTRUCTURE_READY, UPDATING,
};
use capstan_api::names::{annotation, label};
use capstan_api::{Cluster, Machine, MetaExt, SignedDuration, Timestamp};
use capstan_workload::Node;

use super::nodes::NodeIndex;
use crate::shared::remediation::{self, RemediationReadiness, later};

// These are reasons of the HealthCheckSucceeded condition.
pub(super) const NODE_DELETED: &str = "NodeDeleted";
pub(super) const HAS_REMEDIATE_ANNOTATION: &str = "HasRemediateAnnotation";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Healthy,
    /// The Machine is still starting, or has a problem whose timeout has not expired. If nothing changes, it fails at
    /// the given time. There is no time if no timeout is running.
    Undecided(Option<Timestamp>),
    /// Contains the HealthCheckSucceeded condition to set.
    Failed(ConditionState),
}

impl Health {
    pub(super) fn has_failed(&self) -> bool {
        matches!(self, Self::Failed(_))
    }
}

fn is_provisioned(machine: &Machine) -> bool {
    machine.status.initialization.infrastructure_provisioned == Some(true)
}

pub(super) struct HealthEvaluator<'a> {
    pub cluster: &'a Cluster,
    pub nodes: &'a NodeIndex,
    pub remediation_readiness: RemediationReadiness,
    pub update_grace_period: Duration,
    pub now: Timestamp,
}

/// Something that is wrong with a Machine.
struct Problem {
    reason: &'static str,
    description: String,
    /// When the timeout expires, and the problem makes the Machine unhealthy.
    fails_at: Timestamp,
}

impl HealthEvaluator<'_> {
    pub(super) fn evaluate(&self, checks: &HealthChecks, machine: &Machine) -> Health {
        if is_requested_by_user(machine) {
            let message = format!("Annotation {} is set", annotation::REMEDIATE_MACHINE);
            return Health::Failed(ConditionState::no(HAS_REMEDIATE_ANNOTATION).with_message(message));
        }
        let node = self.nodes.of(machine);
        // A restore from backup drops the status. The Machine's conditions then only say that its infrastructure and
        // bootstrap objects have not been restored yet, so they are ignored.
        let is_being_restored =
            node.is_some() && machine.status.node_ref.is_none() && !is_provisioned(machine);
        let mut problems: Vec<Problem> =
            machine_problems(checks, machine).filter(|_| !is_being_restored).collect();
        match node {
            Some(node) => problems.extend(node_problems(checks, node)),
            None => problems.extend(self.missing_node_problem(checks, machine)),
        }
        // Wait for the Machine controller to set `nodeRef`, so that the two controllers do not race to write the
        // status.
        if problems.is_empty() && node.is_some() && machine.status.node_ref.is_some() {
            return Health::Healthy;
        }
        if !self.can_fail(machine) {
            return Health::Undecided(None);
        }
        // After a reconnect, Nodes get time to report in before a Machine can newly fail.
        let earliest_failure = match self.remediation_readiness {
            RemediationReadiness::SettlingUntil(end)
                if !machine.status.conditions.is_false(HEALTH_CHECK_SUCCEEDED) =>
            {
                end
            }
            _ => Timestamp::MIN,
        };
        let earliest_failure = earliest_failure.max(self.end_of_update_grace(machine));
        let next_failure = problems.iter().map(|problem| problem.fails_at.max(earliest_failure)).min();
        problems.retain(|problem| problem.fails_at.max(earliest_failure) <= self.now);
        let Some(first) = problems.first() else { return Health::Undecided(next_failure) };
        let descriptions: Vec<&str> = problems.iter().map(|problem| problem.description.as_str()).collect();
        Health::Failed(ConditionState::no(first.reason).with_message(descriptions.join(". ")))
    }

    /// An update in place may reboot the host. It must not be taken for a failure, unless it goes on for too long.
    fn end_of_update_grace(&self, machine: &Machine) -> Timestamp {
        if !machine.is_updating() || machine.status.conditions.is_false(HEALTH_CHECK_SUCCEEDED) {
            return Timestamp::MIN;
        }
        let updating =
            machine.status.conditions.get(UPDATING).filter(|it| it.status == ConditionStatus::True);
        later(updating.map_or(self.now, |it| it.last_transition_time.0), self.update_grace_period)
    }

    /// Until the control plane is initialized, no worker can join, so only control plane Machines can fail the check.
    fn can_fail(&self, machine: &Machine) -> bool {
        remediation::is_initialized(self.cluster) || machine.metadata.label(label::CONTROL_PLANE).is_some()
    }

    /// The problem of a Machine whose Node was not found, or `None` if that does not count against it.
    fn missing_node_problem(&self, checks: &HealthChecks, machine: &Machine) -> Option<Problem> {
        if let Some(node_ref) = &machine.status.node_ref {
            let description = format!("Node {} is gone", node_ref.name);
            // Nodes are not read until the control plane is initialized, so before that a missing Node means nothing.
            let were_nodes_read = remediation::is_initialized(self.cluster);
            return were_nodes_read.then_some(Problem {
                reason: NODE_DELETED,
                description,
                fails_at: Timestamp::MIN,
            });
        }
        let seconds =
            checks.node_startup_timeout_seconds.unwrap_or(HealthChecks::DEFAULT_NODE_STARTUP_SECONDS);
        let start = self
            .startup_timeout_begins_at(machine)
            .filter(|_| seconds > 0 && is_infrastructure_ready(self.cluster))?;
        Some(problem_with_timeout("NodeStartupTimeout", "No Node has joined".to_owned(), start, seconds))
    }

    /// When the startup timeout begins, which is when the Machine's last prerequisite was met. Returns `None` while it
    /// has no bootstrap data. The timeout also runs while the provider has not delivered a host, and it restarts when
    /// the host arrives.
    fn startup_timeout_begins_at(&self, machine: &Machine) -> Option<Timestamp> {
        machine.spec.bootstrap.data_secret_name.as_ref()?;
        let true_since = |conditions: &Conditions, r#type: &str| {
            let found = conditions.get(r#type).filter(|found| found.status == ConditionStatus::True)?;
            Some(found.last_transition_time.0)
        };
        let (cluster_conditions, machine_conditions) =
            (&self.cluster.status.conditions, &machine.status.conditions);
        // The data Secret's name is written to the spec before the condition is updated. Wait for the condition,
        // because its transition time is needed below.
        if machine_conditions.is_false(BOOTSTRAP_CONFIG_READY)
            && machine.status.initialization.bootstrap_data_secret_created != Some(true)
        {
            return None;
        }
        let times = [
            machine.metadata.creation_timestamp.as_ref().map(|time| time.0),
            true_since(cluster_conditions, INFRASTRUCTURE_READY),
            true_since(cluster_conditions, CONTROL_PLANE_INITIALIZED),
            true_since(machine_conditions, BOOTSTRAP_CONFIG_READY),
            true_since(machine_conditions, INFRASTRUCTURE_READY),
        ];
        times.into_iter().flatten().max()
    }
}

pub(super) fn is_infrastructure_ready(cluster: &Cluster) -> bool {
    match cluster.status.conditions.get(INFRASTRUCTURE_READY) {
        Some(ready) => ready.status == ConditionStatus::True,
        None => cluster.status.initialization.infrastructure_provisioned == Some(true),
    }
}

/// Whether the user has asked for remediation with the `remediate-machine` annotation.
pub(super) fn is_requested_by_user(machine: &Machine) -> bool {
    machine.metadata.annotation(annotation::REMEDIATE_MACHINE).is_some()
}

fn machine_problems(checks: &HealthChecks, machine: &Machine) -> impl Iterator<Item = Problem> {
    checks.unhealthy_machine_conditions.iter().filter_map(|rule| {
        let found =
            machine.status.conditions.get(&rule.r#type).filter(|found| found.status == rule.status)?;
        let state = format!("Condition {} has been {}", rule.r#type, rule.status.as_str());
        Some(problem_with_timeout(
            "UnhealthyMachine",
            state,
            found.last_transition_time.0,
            rule.timeout_seconds,
        ))
    })
}

fn node_problems(checks: &HealthChecks, node: &Node) -> impl Iterator<Item = Problem> {
    checks.unhealthy_node_conditions.iter().filter_map(|rule| {
        let found = node.condition(&rule.r#type).filter(|found| found.status.as_str() == rule.status)?;
        // The transition time comes from the kubelet, whose clock may not be set yet. So never count from before the
        // Node was created.
        let since = found.last_transition_time.as_ref().max(node.metadata.creation_timestamp.as_ref())?;
        let state = format!("Node condition {} has been {}", rule.r#type, rule.status);
        Some(problem_with_timeout("UnhealthyNode", state, since.0, rule.timeout_seconds))
    })
}

/// A problem that began at `since`, and is tolerated for `seconds`.
fn problem_with_timeout(reason: &'static str, state: String, since: Timestamp, seconds: i32) -> Problem {
    let description = format!("{state} for {:#}", SignedDuration::from_secs(seconds.into()));
    Problem {
        reason,
        description,
        fails_at: later(since, Duration::from_secs(seconds.max(0).unsigned_abs().into())),
    }
}
