//! Whether one Machine passes one health check.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use capstan_api::conditions::{ConditionState, ConditionStatus, Conditions};
use capstan_api::health_check::HealthChecks;
use capstan_api::names::condition::{
    BOOTSTRAP_CONFIG_READY, CONTROL_PLANE_INITIALIZED, HEALTH_CHECK_SUCCEEDED, INFRASTRUCTURE_READY,
};
use capstan_api::names::{annotation, label};
use capstan_api::{Cluster, Machine, MachinePool, MetaExt, Resource, SignedDuration, Timestamp};
use capstan_workload::Node;

use crate::shared::remediation::{self, RemediationReadiness, later};

pub(super) const NODE_DELETED: &str = "NodeDeleted";
pub(super) const REQUESTED: &str = "HasRemediateAnnotation";

#[derive(Default)]
pub(super) struct Nodes {
    pub all: Vec<Arc<Node>>,
    by_name: HashMap<String, Arc<Node>>,
    by_provider_id: HashMap<String, Arc<Node>>,
    /// The provider IDs of the cluster's Machines.
    machine_ids: HashSet<String>,
}

impl Nodes {
    /// `machines` are all of the cluster's.
    pub(super) fn new<'a>(mut all: Vec<Arc<Node>>, machines: impl Iterator<Item = &'a Machine>) -> Self {
        // A host that has registered again under a new name has two Nodes for a while. The last one wins.
        all.sort_by_key(|node| (node.is_ready(), !node.is_unreachable()));
        let index = |key: fn(&Node) -> &str| -> HashMap<String, Arc<Node>> {
            all.iter().map(|node| (key(node).to_owned(), node.clone())).collect()
        };
        Self {
            by_name: index(|node| node.metadata.name()),
            by_provider_id: index(|node| &node.spec.provider_id),
            machine_ids: machines.filter_map(|machine| machine.spec.provider_id.clone()).collect(),
            all,
        }
    }

    /// A Node that registers again may come back with no provider ID, or with one that is spelled another way. So the
    /// recorded name counts too, unless another host is known to have taken it.
    pub(super) fn of(&self, machine: &Machine) -> Option<&Node> {
        let by_id = machine.spec.provider_id.as_ref().and_then(|id| self.by_provider_id.get(id));
        let by_name = || self.namesake(machine).filter(|node| !self.is_another_hosts(node, machine));
        by_id.map(AsRef::as_ref).or_else(by_name)
    }

    /// For a Node that lacks the Machine's provider ID. A pool's host need not have a Machine.
    fn is_another_hosts(&self, node: &Node, machine: &Machine) -> bool {
        let is_a_pools = node.metadata.annotation(annotation::OWNER_KIND) == Some(&MachinePool::KIND.name)
            && node.metadata.annotation(annotation::MACHINE) != Some(machine.metadata.name());
        let id = &node.spec.provider_id;
        !id.is_empty() && (is_a_pools || self.machine_ids.contains(id))
    }

    /// It may be another host's.
    pub(super) fn namesake(&self, machine: &Machine) -> Option<&Node> {
        self.by_name.get(&machine.status.node_ref.as_ref()?.name).map(AsRef::as_ref)
    }

    /// What a repair is meant to lead to. A health check may pass a Node that is not Ready, so both are asked for.
    pub(super) fn is_in_service(&self, machine: &Machine) -> bool {
        !machine.metadata.is_deleting()
            && machine.status.conditions.is_true(HEALTH_CHECK_SUCCEEDED)
            && self.of(machine).is_some_and(Node::is_ready)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Healthy,
    /// It is starting, or ailing for less long than is tolerated. If nothing changes, it fails at this time.
    Undecided(Option<Timestamp>),
    /// The HealthCheckSucceeded condition.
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

pub(super) struct Examiner<'a> {
    pub cluster: &'a Cluster,
    pub nodes: &'a Nodes,
    pub remediation_readiness: RemediationReadiness,
    pub now: Timestamp,
}

/// What is wrong, and from when that counts.
struct Symptom {
    reason: &'static str,
    description: String,
    due: Timestamp,
}

impl Examiner<'_> {
    pub(super) fn examine(&self, checks: &HealthChecks, machine: &Machine) -> Health {
        if is_requested(machine) {
            let message = format!("Annotation {} is set", annotation::REMEDIATE_MACHINE);
            return Health::Failed(ConditionState::no(REQUESTED).with_message(message));
        }
        let node = self.nodes.of(machine);
        // A restore drops the status, and the Machine's conditions then tell only that its parts are yet to come back.
        let is_being_restored =
            node.is_some() && machine.status.node_ref.is_none() && !is_provisioned(machine);
        let mut symptoms: Vec<Symptom> =
            machine_symptoms(checks, machine).filter(|_| !is_being_restored).collect();
        match node {
            Some(node) => symptoms.extend(node_symptoms(checks, node)),
            None => symptoms.extend(self.absence(checks, machine)),
        }
        // The Machine's own controller goes first, so that the two do not race to write its status.
        if symptoms.is_empty() && node.is_some() && machine.status.node_ref.is_some() {
            return Health::Healthy;
        }
        if !self.is_answerable(machine) {
            return Health::Undecided(None);
        }
        let earliest = match self.remediation_readiness {
            RemediationReadiness::From(end)
                if !machine.status.conditions.is_false(HEALTH_CHECK_SUCCEEDED) =>
            {
                end
            }
            _ => Timestamp::MIN,
        };
        let next = symptoms.iter().map(|symptom| symptom.due.max(earliest)).min();
        symptoms.retain(|symptom| symptom.due.max(earliest) <= self.now);
        let Some(first) = symptoms.first() else { return Health::Undecided(next) };
        let descriptions: Vec<&str> = symptoms.iter().map(|symptom| symptom.description.as_str()).collect();
        Health::Failed(ConditionState::no(first.reason).with_message(descriptions.join(". ")))
    }

    /// A Machine is not to blame for a control plane that is missing, unless it is to be that control plane.
    fn is_answerable(&self, machine: &Machine) -> bool {
        remediation::is_initialized(self.cluster) || machine.metadata.label(label::CONTROL_PLANE).is_some()
    }

    fn absence(&self, checks: &HealthChecks, machine: &Machine) -> Option<Symptom> {
        if let Some(known) = &machine.status.node_ref {
            let description = format!("Node {} is gone", known.name);
            // Until then no Node is looked at.
            let was_sought = remediation::is_initialized(self.cluster);
            return was_sought.then_some(Symptom { reason: NODE_DELETED, description, due: Timestamp::MIN });
        }
        let seconds =
            checks.node_startup_timeout_seconds.unwrap_or(HealthChecks::DEFAULT_NODE_STARTUP_SECONDS);
        let start =
            self.could_start_at(machine).filter(|_| seconds > 0 && has_infrastructure(self.cluster))?;
        Some(lasting("NodeStartupTimeout", "No Node has joined".to_owned(), start, seconds))
    }

    /// When the last thing that the Machine waited for came. `None` while it has no bootstrap data. A host that the
    /// provider never delivers does count against the Machine, and one that comes late restarts the clock.
    fn could_start_at(&self, machine: &Machine) -> Option<Timestamp> {
        machine.spec.bootstrap.data_secret_name.as_ref()?;
        let true_since = |conditions: &Conditions, r#type: &str| {
            let found = conditions.get(r#type).filter(|found| found.status == ConditionStatus::True)?;
            Some(found.last_transition_time.0)
        };
        let (cluster, own) = (&self.cluster.status.conditions, &machine.status.conditions);
        // The name is stored before the condition, whose time is the one that counts.
        if own.is_false(BOOTSTRAP_CONFIG_READY)
            && machine.status.initialization.bootstrap_data_secret_created != Some(true)
        {
            return None;
        }
        let times = [
            machine.metadata.creation_timestamp.as_ref().map(|time| time.0),
            true_since(cluster, INFRASTRUCTURE_READY),
            true_since(cluster, CONTROL_PLANE_INITIALIZED),
            true_since(own, BOOTSTRAP_CONFIG_READY),
            true_since(own, INFRASTRUCTURE_READY),
        ];
        times.into_iter().flatten().max()
    }
}

pub(super) fn has_infrastructure(cluster: &Cluster) -> bool {
    match cluster.status.conditions.get(INFRASTRUCTURE_READY) {
        Some(ready) => ready.status == ConditionStatus::True,
        None => cluster.status.initialization.infrastructure_provisioned == Some(true),
    }
}

/// The user has asked for it to be repaired.
pub(super) fn is_requested(machine: &Machine) -> bool {
    machine.metadata.annotation(annotation::REMEDIATE_MACHINE).is_some()
}

fn machine_symptoms(checks: &HealthChecks, machine: &Machine) -> impl Iterator<Item = Symptom> {
    checks.unhealthy_machine_conditions.iter().filter_map(|rule| {
        let found =
            machine.status.conditions.get(&rule.r#type).filter(|found| found.status == rule.status)?;
        let state = format!("Condition {} has been {}", rule.r#type, rule.status.as_str());
        Some(lasting("UnhealthyMachine", state, found.last_transition_time.0, rule.timeout_seconds))
    })
}

fn node_symptoms(checks: &HealthChecks, node: &Node) -> impl Iterator<Item = Symptom> {
    checks.unhealthy_node_conditions.iter().filter_map(|rule| {
        let found = node.condition(&rule.r#type).filter(|found| found.status.as_str() == rule.status)?;
        // The time is the kubelet's, whose clock may not be set yet.
        let since = found.last_transition_time.as_ref().max(node.metadata.creation_timestamp.as_ref())?;
        let state = format!("Node condition {} has been {}", rule.r#type, rule.status);
        Some(lasting("UnhealthyNode", state, since.0, rule.timeout_seconds))
    })
}

fn lasting(reason: &'static str, state: String, since: Timestamp, seconds: i32) -> Symptom {
    let description = format!("{state} for {:#}", SignedDuration::from_secs(seconds.into()));
    Symptom {
        reason,
        description,
        due: later(since, Duration::from_secs(seconds.max(0).unsigned_abs().into())),
    }
}
