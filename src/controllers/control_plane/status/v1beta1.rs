//! Computes the deprecated status that v1beta1 clients read from a KubeadmControlPlane and its Machines.

use capstan_api::conditions::{ConditionState, ConditionStatus, Conditions, ObservedAt, Severity, name_some};
use capstan_api::names::condition::{
    AVAILABLE, MACHINES_READY, READY, ROLLING_OUT, SCALING_DOWN, SCALING_UP,
};
use capstan_api::{ControlPlaneStatus, Machine, MetaExt};
use capstan_runtime::{Wait, WaitingFor};

use crate::control_plane::condition_types::{
    self, CERTIFICATES_AVAILABLE, COMPONENTS_HEALTHY, ETCD_HEALTHY, INITIALIZED,
};
use crate::shared::{external, machine_summary};

/// This is derived from the v1beta2 conditions and counters, so those must be set first.
pub(crate) fn report(
    status: &mut ControlPlaneStatus,
    machines: &[&Machine],
    blocker: Option<&Wait>,
    observed_at: ObservedAt,
) {
    let state_of = |r#type: &str| status.conditions.state(r#type);
    let scaling = [SCALING_UP, SCALING_DOWN].map(state_of).into_iter().find(ConditionState::is_true);
    let created = match blocker.filter(|wait| wait.reason == WaitingFor::ReadableObject) {
        Some(wait) => ConditionState::no("MachineGenerationFailed").with_message(&wait.message),
        None => ConditionState::yes(""),
    };
    let inputs = [
        ("MachinesCreated", (created, Severity::Error)),
        (
            "MachinesSpecUpToDate",
            (with_reason(state_of(ROLLING_OUT).negated(), "RollingUpdateInProgress"), Severity::Warning),
        ),
        (
            "Resized",
            (scaling.map_or_else(|| ConditionState::yes(""), ConditionState::negated), Severity::Warning),
        ),
        (MACHINES_READY, (machines_ready(machines), Severity::Info)),
        (AVAILABLE, (with_reason(state_of(INITIALIZED), "WaitingForKubeadmInit"), Severity::Info)),
        (
            CERTIFICATES_AVAILABLE,
            (
                with_reason(state_of(CERTIFICATES_AVAILABLE), "CertificatesGenerationFailed"),
                Severity::Warning,
            ),
        ),
    ];
    let ready = external::legacy_summary(inputs.iter().map(|(_, input)| input.clone()));

    let old = &mut status.deprecated.v1beta1;
    for (r#type, (state, severity)) in [(READY, ready)].into_iter().chain(inputs) {
        old.conditions.set(r#type, state, severity, observed_at);
    }
    for (r#type, prefix) in [(COMPONENTS_HEALTHY, "ControlPlaneComponents"), (ETCD_HEALTHY, "EtcdCluster")] {
        let state = if status.conditions.state(r#type).status == ConditionStatus::False {
            "Unhealthy"
        } else {
            "Unknown"
        };
        match state_if_set(&status.conditions, r#type) {
            Some(current) => old.conditions.set(
                r#type,
                with_reason(current, &format!("{prefix}{state}")),
                Severity::Error,
                observed_at,
            ),
            None => old.conditions.remove(r#type),
        }
    }
    let with_ready_node = machine_summary::count(machines, "NodeReady");
    old.updated_replicas = status.up_to_date_replicas;
    old.ready_replicas = Some(with_ready_node);
    old.unavailable_replicas = status.replicas.map(|all| all - with_ready_node);
}

/// Uses each Machine's v1beta1 Ready condition, which does not require a Ready Node. Old tools wait for it before they
/// install a network plugin.
fn machines_ready(machines: &[&Machine]) -> ConditionState {
    let others =
        machines.iter().filter(|machine| !machine.status.deprecated.v1beta1.conditions.is_true(READY));
    match others.map(|machine| machine.metadata.name()).collect::<Vec<&str>>()[..] {
        [] => ConditionState::yes(""),
        ref names => ConditionState::no("NotReady")
            .with_message(format!("Waiting for {}", name_some("Machine", names))),
    }
}

/// Copies a Machine's conditions of these types to its v1beta1 status, with the v1beta1 reasons.
pub(crate) fn report_components(
    machine: &mut Machine,
    types: impl Iterator<Item = &'static str>,
    observed_at: ObservedAt,
) {
    for r#type in types {
        let Some(current) = state_if_set(&machine.status.conditions, r#type) else { continue };
        let (reason, severity) =
            match (r#type == condition_types::ETCD_MEMBER, current.status, current.reason.as_str()) {
                (_, _, "Deleting") => ("Deleting", Severity::Info),
                (true, ConditionStatus::Unknown, _) => ("MemberInspectionFailed", Severity::Info),
                (true, ..) => ("EtcdMemberUnhealthy", Severity::Error),
                (_, ConditionStatus::Unknown, _) => ("PodInspectionFailed", Severity::Info),
                (_, _, "Provisioning") => ("PodProvisioning", Severity::Info),
                (_, _, "DoesNotExist") => ("PodMissing", Severity::Error),
                _ => ("PodFailed", Severity::Error),
            };
        machine.status.deprecated.v1beta1.conditions.set(
            r#type,
            with_reason(current, reason),
            severity,
            observed_at,
        );
    }
}

fn state_if_set(conditions: &Conditions, r#type: &str) -> Option<ConditionState> {
    conditions.get(r#type).map(|_| conditions.state(r#type))
}

fn with_reason(state: ConditionState, reason: &str) -> ConditionState {
    ConditionState { reason: reason.to_owned(), ..state }
}
