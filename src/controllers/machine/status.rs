//! A Machine's conditions and phase.

use super::{Observed, node_status};
use crate::api::conditions::{Reasons, Severity, Stamp, Truth, Verdict};
use crate::api::names::condition::{
    AVAILABLE, BOOTSTRAP_CONFIG_READY, DELETING, HEALTH_CHECK_SUCCEEDED, INFRASTRUCTURE_READY, NODE_HEALTHY,
    OWNER_REMEDIATED, READY, UP_TO_DATE,
};
use crate::api::{Machine, MachinePhase, MachinePool, MetaExt, Resource, SignedDuration};
use crate::controllers::{provided, rollup};
use crate::runtime::Plan;

pub(super) fn report(observed: &Observed, deleting: Option<Verdict>, plan: &mut Plan<Machine>) {
    let stamp = Stamp::new(&observed.machine.metadata, observed.now);
    let [node_ready, node_healthy] = node_status::verdicts(observed, plan);
    let Machine { metadata, spec, status } = &mut plan.object;
    let has_data = status.initialization.bootstrap_data_secret_created == Some(true);
    let is_provisioned = status.initialization.infrastructure_provisioned == Some(true);

    let (bootstrap, _) = provided::bootstrap_ready(observed.bootstrap.as_ref(), has_data);
    let mut parts: Vec<(&str, Verdict)> = vec![(BOOTSTRAP_CONFIG_READY, bootstrap)];
    let infrastructure = observed.infrastructure.as_ref();
    parts.extend(
        infrastructure.map(|found| (INFRASTRUCTURE_READY, provided::mirror(found, READY, is_provisioned))),
    );
    parts.push((NODE_HEALTHY, node_healthy));
    let conditions = &mut status.conditions;
    for (r#type, verdict) in &parts {
        conditions.set(r#type, verdict.clone(), stamp);
    }
    conditions.set(node_status::NODE_READY, node_ready, stamp);
    conditions.set("Updating", Verdict::no("NotUpdating"), stamp);
    let deleting = deleting.unwrap_or_else(|| Verdict::no("NotDeleting"));
    conditions.set(DELETING, deleting.clone(), stamp);
    // A pool's provider replaces outdated machines by itself. A control plane sets this condition on its Machines.
    if metadata.owner_of_kind(&MachinePool::KIND).is_some() {
        let verdict = if deleting.is_true() { Verdict::no("NotUpToDate") } else { Verdict::yes(UP_TO_DATE) };
        conditions.set(UP_TO_DATE, verdict, stamp);
    }

    parts.insert(0, (DELETING, deleting.negated()));
    if conditions.get(HEALTH_CHECK_SUCCEEDED).is_some() {
        parts.push((HEALTH_CHECK_SUCCEEDED, conditions.verdict(HEALTH_CHECK_SUCCEEDED)));
    }
    // Until there is a Node, a gate that is Unknown would only repeat that.
    let gates = rollup::gates(&spec.readiness_gates, conditions, &[READY, AVAILABLE]).into_iter();
    parts.extend(gates.filter(|(_, gate)| status.node_ref.is_some() || gate.status != Truth::Unknown));
    conditions.set(READY, Verdict::all(Reasons::READY, parts), stamp);
    let available = available(plan, stamp);
    observed.lineage.report(plan, stamp);

    let machine = &mut plan.object;
    machine.status.conditions.set(AVAILABLE, available, stamp);
    machine.status.observed_generation = stamp.generation;
    let phase = Some(phase(machine));
    if machine.status.phase != phase {
        (machine.status.phase, machine.status.last_updated) = (phase, Some(stamp.time()));
    }
    report_legacy(observed, machine, stamp);
}

fn available(plan: &mut Plan<Machine>, stamp: Stamp) -> Verdict {
    let ready = plan.object.status.conditions.get(READY).filter(|ready| ready.status == Truth::True);
    let Some(ready) = ready else { return Verdict::no("NotReady") };
    let seconds = plan.object.spec.min_ready_seconds.unwrap_or_default();
    match ready.last_transition_time.0.checked_add(SignedDuration::from_secs(seconds.into())) {
        Ok(due) if seconds > 0 && stamp.now < due => {
            plan.wake_by(due);
            Verdict::no("WaitingForMinReadySeconds")
        }
        _ => Verdict::yes(AVAILABLE),
    }
}

fn phase(machine: &Machine) -> MachinePhase {
    let initialization = &machine.status.initialization;
    if machine.metadata.is_deleting() {
        MachinePhase::Deleting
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

fn report_legacy(observed: &Observed, machine: &mut Machine, stamp: Stamp) {
    let status = &mut machine.status;
    let has_data = status.initialization.bootstrap_data_secret_created == Some(true);
    let is_provisioned = status.initialization.infrastructure_provisioned == Some(true);
    let (_, bootstrap) = provided::bootstrap_ready(observed.bootstrap.as_ref(), has_data);
    let infrastructure = (observed.infrastructure.as_ref())
        .map(|referent| provided::legacy_mirror(referent, is_provisioned, "WaitingForInfrastructure"));
    let node = status.conditions.verdict(NODE_HEALTHY);
    let node = match (node.status, node.reason.as_str(), &status.node_ref) {
        (Truth::True, ..) => (node, Severity::Info),
        (_, _, None) if machine.spec.provider_id.is_none() => {
            (Verdict::no("WaitingForNodeRef"), Severity::Info)
        }
        (_, _, None) => (Verdict::no("NodeProvisioning"), Severity::Warning),
        (_, "NodeDeleted", _) => (Verdict::no("NodeNotFound"), Severity::Error),
        (Truth::False, ..) => (Verdict::no("NodeConditionsFailed").saying(node.message), Severity::Warning),
        (Truth::Unknown, ..) => {
            (Verdict::unknown("NodeInspectionFailed").saying(node.message), Severity::Info)
        }
    };

    let legacy = &mut status.deprecated.v1beta1;
    let deleting = machine.metadata.is_deleting().then(|| (Verdict::no(DELETING), Severity::Info));
    let from_health_check = [HEALTH_CHECK_SUCCEEDED, OWNER_REMEDIATED].map(|r#type| {
        // A health check writes both lists, so nothing keeps up what is in the old one alone.
        if status.conditions.get(r#type).is_none() {
            legacy.conditions.remove(r#type);
        }
        let failed = legacy.conditions.get(r#type).filter(|found| found.status == Truth::False)?;
        let verdict = Verdict::no(failed.reason.as_deref().unwrap_or(r#type));
        Some((verdict.saying(failed.message.clone().unwrap_or_default()), Severity::Warning))
    });
    let parts =
        [deleting, Some(bootstrap.clone()), infrastructure.clone()].into_iter().chain(from_health_check);
    for (r#type, part) in [
        (READY, Some(provided::legacy_summary(parts.flatten()))),
        ("BootstrapReady", Some(bootstrap)),
        (INFRASTRUCTURE_READY, infrastructure),
        (NODE_HEALTHY, Some(node)),
    ] {
        if let Some((verdict, severity)) = part {
            legacy.conditions.set(r#type, verdict, severity, stamp);
        }
    }
    provided::copy_failure(observed.bootstrap.as_ref(), observed.infrastructure.as_ref(), legacy);
    if is_provisioned && !machine.metadata.is_deleting() {
        provided::report_loss(observed.infrastructure.as_ref(), legacy);
    }
}
