//! The order of a health check's work.

use capstan_api::conditions::ConditionState;
use capstan_api::names::label;
use capstan_api::{Cluster, Machine, MachineHealthCheck, MetaExt, Owner};
use capstan_runtime::{Plan, WaitingFor};

use super::gate::{Decision, Gate, Threshold};
use super::health::{Examiner, Health, Nodes};
use super::ledger::Ledger;
use super::{Observed, marks, outage, selects, status};

pub(super) struct Target<'a> {
    pub machine: &'a Machine,
    /// By this health check.
    pub health: Health,
    /// By each other one that selects the Machine.
    pub second_opinions: Vec<(&'a MachineHealthCheck, Health)>,
    pub decision: Decision,
}

pub(super) fn plan(observed: &Observed) -> Plan<MachineHealthCheck> {
    let check = &*observed.check;
    let mut plan = Plan::new(check);
    if check.metadata.is_deleting() {
        return plan;
    }
    plan.object.metadata.set_label(label::CLUSTER_NAME, &check.spec.cluster_name);
    let Some(cluster) = observed.cluster.as_deref().filter(|cluster| !cluster.metadata.is_deleting()) else {
        let message = format!("Cluster {} does not exist, or is being deleted", check.spec.cluster_name);
        status::halt(
            observed,
            WaitingFor::Cluster,
            ConditionState::no("NoCluster").with_message(message),
            &mut plan,
        );
        return plan;
    };
    Owner::of(cluster).add_to(&mut plan.object.metadata);
    match (check.spec.problem(), &observed.nodes) {
        (Some(problem), _) => {
            status::halt(
                observed,
                WaitingFor::ValidSpec,
                ConditionState::no("InvalidSpec").with_message(problem),
                &mut plan,
            );
        }
        (None, Ok(nodes)) => examine(observed, cluster, nodes, &mut plan),
        (None, Err(outage)) => match outage.grace_ends(observed.policy.grace_period, observed.now) {
            Some(end) => {
                plan.requeue_at(end);
                plan.wait(WaitingFor::WorkloadCluster, &outage.message);
            }
            None => {
                let unknown =
                    ConditionState::unknown("ConnectionDown").with_message("The cluster cannot be reached");
                marks::cast_doubt(observed, &unknown, &mut plan);
                status::halt(observed, WaitingFor::WorkloadCluster, unknown, &mut plan);
            }
        },
    }
    plan.debounce_for(observed.machines.len());
    plan
}

fn examine(observed: &Observed, cluster: &Cluster, nodes: &Nodes, plan: &mut Plan<MachineHealthCheck>) {
    let examiner =
        Examiner { cluster, nodes, remediation_readiness: observed.remediation_readiness, now: observed.now };
    let mut targets: Vec<Target<'_>> = Vec::new();
    for machine in observed.targets() {
        let health = examiner.examine(&observed.check.spec.checks, machine);
        if let Health::Undecided(Some(deadline)) = health {
            plan.requeue_at(deadline);
        }
        let others = observed.siblings.iter().filter(|other| selects(other, &machine.metadata));
        let second_opinions =
            others.map(|other| (&**other, examiner.examine(&other.spec.checks, machine))).collect();
        targets.push(Target { machine, health, second_opinions, decision: Decision::Leave });
    }
    let healthy = targets
        .iter()
        .filter(|it| it.health == Health::Healthy && !it.machine.metadata.is_deleting())
        .count();
    let threshold = Threshold::of(&observed.check, targets.len(), healthy);

    let mut ledger = Ledger::of(&observed.check);
    ledger.close_settled(observed, nodes, plan);
    let outage = outage::OutageBreaker::assess(observed, cluster, nodes, plan);
    let mut gate = Gate { observed, threshold: &threshold, outage, ledger };
    gate.decide(&mut targets, plan);
    gate.ledger.store(&mut plan.object.metadata);
    plan.write_independently(gate.outage.store());

    marks::update(observed, nodes, &targets, plan);
    status::report(&gate, &targets, healthy, plan);
}
