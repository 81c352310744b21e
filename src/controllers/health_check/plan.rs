//! Plans one reconcile of a MachineHealthCheck: evaluates its Machines, decides on remediation, and writes the results.

use capstan_api::conditions::ConditionState;
use capstan_api::names::label;
use capstan_api::{Cluster, MachineHealthCheck, MetaExt, Owner};
use capstan_runtime::{Plan, WaitingFor};

use super::backoff::OpenRemediations;
use super::decision::{CheckedMachine, Decision, RemediationDecider, Threshold};
use super::health::{Health, HealthEvaluator};
use super::nodes::NodeIndex;
use super::{Observed, machine_conditions, outage, status};
use crate::shared::progress;

pub(super) fn plan(observed: &Observed) -> Plan<MachineHealthCheck> {
    let check = &*observed.check;
    let mut plan = Plan::new(check);
    if check.metadata.is_deleting() {
        return plan;
    }
    plan.object.metadata.set_label(label::CLUSTER_NAME, &check.spec.cluster_name);
    let Some(cluster) = observed.cluster.as_deref().filter(|cluster| !cluster.metadata.is_deleting()) else {
        let message = format!("Cluster {} does not exist, or is being deleted", check.spec.cluster_name);
        status::report_cannot_check(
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
            status::report_cannot_check(
                observed,
                WaitingFor::ValidSpec,
                ConditionState::no("InvalidSpec").with_message(problem),
                &mut plan,
            );
        }
        (None, Ok(nodes)) => check_machines(observed, cluster, nodes, &mut plan),
        (None, Err(outage)) => match outage.grace_ends(observed.settings.grace_period, observed.now) {
            Some(grace_end) => {
                // This reconcile may clear the Paused condition without checking a Machine. Without `currentHealthy`,
                // MachineSets and control planes do not remediate on the results from before the pause.
                if !check.has_current_results() {
                    plan.object.status.current_healthy = None;
                }
                plan.requeue_at(grace_end);
                plan.wait(WaitingFor::WorkloadCluster, &outage.message);
            }
            None => {
                let unknown =
                    ConditionState::unknown("ConnectionDown").with_message("The cluster cannot be reached");
                machine_conditions::set_unknown(observed, &unknown, &mut plan);
                status::report_cannot_check(observed, WaitingFor::WorkloadCluster, unknown, &mut plan);
            }
        },
    }
    plan.debounce_for(observed.machines.len());
    plan
}

fn check_machines(
    observed: &Observed,
    cluster: &Cluster,
    nodes: &NodeIndex,
    plan: &mut Plan<MachineHealthCheck>,
) {
    let evaluator = HealthEvaluator {
        cluster,
        nodes,
        remediation_readiness: observed.remediation_readiness,
        update_grace_period: observed.settings.options.in_place_update_grace_period,
        now: observed.now,
    };
    let mut targets: Vec<CheckedMachine<'_>> = Vec::new();
    for machine in observed.targets() {
        let health = evaluator.evaluate(&observed.check.spec.checks, machine);
        if let Health::Undecided(Some(deadline)) = health {
            plan.requeue_at(deadline);
        }
        let others = observed.other_checks.iter().filter(|other| other.selects(&machine.metadata));
        let other_results =
            others.map(|other| (&**other, evaluator.evaluate(&other.spec.checks, machine))).collect();
        targets.push(CheckedMachine { machine, health, other_results, decision: Decision::NoAction });
    }
    let healthy = targets
        .iter()
        .filter(|target| target.health == Health::Healthy && !target.machine.metadata.is_deleting())
        .count();
    let threshold = Threshold::of(&observed.check, targets.len(), healthy);

    let mut open_remediations = OpenRemediations::of(&observed.check);
    open_remediations.remove_finished(observed, nodes, plan);
    // When most Nodes become unreachable together, replacing Machines may not help, so only one is tried at first.
    let breaker = outage::OutageBreaker::assess(observed, cluster, nodes, plan);
    let mut decider = RemediationDecider { observed, threshold: &threshold, breaker, open_remediations };
    decider.decide(&mut targets, plan);
    decider.open_remediations.store(&mut plan.object.metadata);
    plan.add_write_chain(decider.breaker.store());

    machine_conditions::update(observed, nodes, &targets, plan);
    status::report(&decider, &targets, healthy, plan);
    // After a write, `status.targets` must record at once which Machines have this check's conditions. The first results
    // are urgent too, because the Machines' owners do not remediate without them.
    plan.may_postpone_status = !plan.has_writes()
        && observed.check.has_current_results()
        && progress::has_no_news(&observed.check.status.conditions, &plan.object.status.conditions);
}
