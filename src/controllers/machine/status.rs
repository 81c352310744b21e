//! Computes a Machine's conditions and phase.

use capstan_api::conditions::{ConditionState, ConditionStatus, ObservedAt, Reasons, Severity};
use capstan_api::names::condition::{
    AVAILABLE, BOOTSTRAP_CONFIG_READY, DELETING, HEALTH_CHECK_SUCCEEDED, INFRASTRUCTURE_READY, NODE_HEALTHY,
    NODE_READY, OWNER_REMEDIATED, READY, UP_TO_DATE, UPDATING,
};
use capstan_api::{Machine, MachinePhase, MachinePool, MetaExt, Resource, SignedDuration};
use capstan_runtime::Plan;

use super::{Observed, node_status};
use crate::shared::{external, machine_summary};

/// `deleting` is the Deleting condition, if the Machine is being deleted.
pub(super) fn report(
    observed: &Observed,
    deleting: Option<ConditionState>,
    updating: ConditionState,
    plan: &mut Plan<Machine>,
) {
    let observed_at = ObservedAt::new(&observed.machine.metadata, observed.now);
    let node = node_status::conditions(observed, plan);
    let Machine { metadata, spec, status } = &mut plan.object;
    let has_data = status.initialization.bootstrap_data_secret_created == Some(true);
    let is_provisioned = status.initialization.infrastructure_provisioned == Some(true);

    let (bootstrap, _) = external::bootstrap_ready(observed.bootstrap.as_ref(), has_data);
    let mut ready_inputs: Vec<(&str, ConditionState)> = vec![(BOOTSTRAP_CONFIG_READY, bootstrap)];
    let infrastructure = observed.infrastructure.as_ref();
    ready_inputs.extend(
        infrastructure.map(|found| (INFRASTRUCTURE_READY, external::mirror(found, READY, is_provisioned))),
    );
    ready_inputs.push((NODE_HEALTHY, node.healthy));
    let conditions = &mut status.conditions;
    for (r#type, state) in &ready_inputs {
        conditions.set(r#type, state.clone(), observed_at);
    }
    conditions.set(NODE_READY, node.ready, observed_at);
    conditions.set(UPDATING, updating.clone(), observed_at);
    if updating.is_true() {
        ready_inputs.insert(0, (UPDATING, updating.negated()));
    }
    let deleting = deleting.unwrap_or_else(|| ConditionState::no("NotDeleting"));
    conditions.set(DELETING, deleting.clone(), observed_at);
    // A MachinePool's provider replaces outdated Machines by itself, so they count as up to date until they are
    // deleted. Other Machines get this condition from `Parents::set_up_to_date`, or from their control plane.
    if metadata.owner_of_kind(&MachinePool::KIND).is_some() {
        let state = if deleting.is_true() {
            ConditionState::no("NotUpToDate")
        } else {
            ConditionState::yes(UP_TO_DATE)
        };
        conditions.set(UP_TO_DATE, state, observed_at);
    }

    ready_inputs.insert(0, (DELETING, deleting.negated()));
    if conditions.get(HEALTH_CHECK_SUCCEEDED).is_some() {
        ready_inputs.push((HEALTH_CHECK_SUCCEEDED, conditions.state(HEALTH_CHECK_SUCCEEDED)));
    }
    // Until there is a Node, a readiness gate that is Unknown adds nothing to what NodeHealthy says, so it is left out.
    let gates = machine_summary::gates(&spec.readiness_gates, conditions, &[READY, AVAILABLE]).into_iter();
    ready_inputs.extend(
        gates.filter(|(_, gate)| status.node_ref.is_some() || gate.status != ConditionStatus::Unknown),
    );
    conditions.set(READY, ConditionState::all(Reasons::READY, ready_inputs), observed_at);
    let available = available(plan, observed_at);
    observed.parents.set_up_to_date(plan, observed_at);

    let machine = &mut plan.object;
    machine.status.conditions.set(AVAILABLE, available, observed_at);
    machine.status.observed_generation = observed_at.generation;
    let phase = Some(phase(machine));
    if machine.status.phase != phase {
        (machine.status.phase, machine.status.last_updated) = (phase, Some(observed_at.time()));
    }
    report_legacy(observed, machine, observed_at);
}

/// The Available condition, which is True once the Machine has been Ready for `minReadySeconds`.
fn available(plan: &mut Plan<Machine>, observed_at: ObservedAt) -> ConditionState {
    let ready =
        plan.object.status.conditions.get(READY).filter(|ready| ready.status == ConditionStatus::True);
    let Some(ready) = ready else { return ConditionState::no("NotReady") };
    let seconds = plan.object.spec.min_ready_seconds.unwrap_or_default();
    match ready.last_transition_time.0.checked_add(SignedDuration::from_secs(seconds.into())) {
        Ok(due) if seconds > 0 && observed_at.now < due => {
            plan.requeue_at(due);
            ConditionState::no("WaitingForMinReadySeconds")
        }
        _ => ConditionState::yes(AVAILABLE),
    }
}

fn phase(machine: &Machine) -> MachinePhase {
    let initialization = &machine.status.initialization;
    if machine.metadata.is_deleting() {
        MachinePhase::Deleting
    } else if machine.status.conditions.is_true(UPDATING) {
        MachinePhase::Updating
    } else if machine.status.node_ref.is_some() && initialization.infrastructure_provisioned == Some(true) {
        MachinePhase::Running
    } else if machine.spec.provider_id.is_some() {
        MachinePhase::Provisioned
    } else if initialization.bootstrap_data_secret_created == Some(true) {
        MachinePhase::Provisioning
    } else {
        MachinePhase::Pending
    }
}

/// Sets the v1beta1 conditions and failure fields in `status.deprecated`.
fn report_legacy(observed: &Observed, machine: &mut Machine, observed_at: ObservedAt) {
    let status = &mut machine.status;
    let has_data = status.initialization.bootstrap_data_secret_created == Some(true);
    let is_provisioned = status.initialization.infrastructure_provisioned == Some(true);
    let (_, bootstrap) = external::bootstrap_ready(observed.bootstrap.as_ref(), has_data);
    let infrastructure = (observed.infrastructure.as_ref())
        .map(|lookup| external::legacy_mirror(lookup, is_provisioned, "WaitingForInfrastructure"));
    let node = status.conditions.state(NODE_HEALTHY);
    let node = match (node.status, node.reason.as_str(), &status.node_ref) {
        (ConditionStatus::True, ..) => (node, Severity::Info),
        (_, _, None) if machine.spec.provider_id.is_none() => {
            (ConditionState::no("WaitingForNodeRef"), Severity::Info)
        }
        (_, _, None) => (ConditionState::no("NodeProvisioning"), Severity::Warning),
        (_, "NodeDeleted", _) => (ConditionState::no("NodeNotFound"), Severity::Error),
        (ConditionStatus::False, ..) => {
            (ConditionState::no("NodeConditionsFailed").with_message(node.message), Severity::Warning)
        }
        (ConditionStatus::Unknown, ..) => {
            (ConditionState::unknown("NodeInspectionFailed").with_message(node.message), Severity::Info)
        }
    };

    let legacy = &mut status.deprecated.v1beta1;
    let deleting = machine.metadata.is_deleting().then(|| (ConditionState::no(DELETING), Severity::Info));
    let from_health_check = [HEALTH_CHECK_SUCCEEDED, OWNER_REMEDIATED].map(|r#type| {
        // A health check writes both condition lists. A condition that is only in the v1beta1 list is a leftover that
        // nothing updates.
        if status.conditions.get(r#type).is_none() {
            legacy.conditions.remove(r#type);
        }
        let failed = legacy.conditions.get(r#type).filter(|found| found.status == ConditionStatus::False)?;
        let state = ConditionState::no(failed.reason.as_deref().unwrap_or(r#type));
        Some((state.with_message(failed.message.clone().unwrap_or_default()), Severity::Warning))
    });
    let ready_inputs =
        [deleting, Some(bootstrap.clone()), infrastructure.clone()].into_iter().chain(from_health_check);
    for (r#type, entry) in [
        (READY, Some(external::legacy_summary(ready_inputs.flatten()))),
        ("BootstrapReady", Some(bootstrap)),
        (INFRASTRUCTURE_READY, infrastructure),
        (NODE_HEALTHY, Some(node)),
    ] {
        if let Some((state, severity)) = entry {
            legacy.conditions.set(r#type, state, severity, observed_at);
        }
    }
    external::copy_failure(observed.bootstrap.as_ref(), observed.infrastructure.as_ref(), legacy);
    if is_provisioned && !machine.metadata.is_deleting() {
        external::report_loss(observed.infrastructure.as_ref(), legacy);
    }
}
