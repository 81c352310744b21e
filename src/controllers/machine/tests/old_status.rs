//! What v1beta1 clients see of a Machine.

use capstan_api::LegacyStatus;
use capstan_api::contract::LookupError;

use super::*;
use crate::fixtures::{describe_legacy_conditions, inherit};

type Change = fn(&mut Observed);

fn old(observed: &mut Observed) -> &mut LegacyStatus {
    &mut edit(observed).status.deprecated.v1beta1
}

fn set_host_status(observed: &mut Observed, mut status: Value) {
    status["ready"] = true.into();
    let host = json!({"spec": {"providerID": "id"}, "status": status});
    observed.infrastructure = Some(ExternalLookup::example("Host", Contract::V1Beta1, host));
}

fn unready(severity: &str) -> Value {
    json!([{"type": "Ready", "status": "False", "reason": "Stopped", "severity": severity}])
}

/// The v1beta1 status after one reconcile, which a second reconcile must not change.
fn after(mut observed: Observed, change: Change) -> LegacyStatus {
    change(&mut observed);
    step(&mut observed);
    assert_eq!(plan::plan(&observed).object.status, observed.machine.status);
    old(&mut observed).clone()
}

#[test]
fn the_old_conditions_follow_the_providers_and_ready_repeats_the_worst() {
    let well = "BootstrapReady InfrastructureReady NodeHealthy Ready";
    let cases: [(Change, &str); 8] = [
        (|_| {}, well),
        (
            |o| {
                ["HealthCheckSucceeded", "OwnerRemediated", "NodeHealthy", "Ready"]
                    .into_iter()
                    .for_each(|r#type| inherit(&mut old(o).conditions, r#type, "Stale"))
            },
            well,
        ),
        (
            |o| o.nodes = Ok(vec![node("n", "Ready")]),
            "BootstrapReady InfrastructureReady NodeHealthy:NodeConditionsFailed/Warning Ready",
        ),
        (
            |o| {
                o.bootstrap = absent("Config");
                set_host_status(o, json!({"conditions": unready("Error")}))
            },
            "BootstrapReady:Deleted/Warning InfrastructureReady:Stopped/Error NodeHealthy Ready:Stopped/Error",
        ),
        (
            |o| set_host_status(o, json!({"conditions": [], "v1beta2": {"conditions": unready("")}})),
            "BootstrapReady InfrastructureReady:Stopped/Warning NodeHealthy Ready:Stopped/Warning",
        ),
        (
            |o| o.infrastructure = absent("Host"),
            "BootstrapReady InfrastructureReady:Deleted/Warning NodeHealthy Ready:Deleted/Warning",
        ),
        (
            |o| {
                let host = json!({"metadata": {"deletionTimestamp": now()}, "status": {"ready": true}});
                o.infrastructure = Some(ExternalLookup::example("Host", Contract::V1Beta1, host))
            },
            "BootstrapReady InfrastructureReady:Deleting/Info NodeHealthy Ready:Deleting/Info",
        ),
        (
            |o| o.infrastructure = Some(ExternalLookup::Unusable(LookupError::unreadable("why".to_owned()))),
            "BootstrapReady InfrastructureReady?ObjectUnreadable NodeHealthy Ready?ObjectUnreadable",
        ),
    ];
    for (change, expected) in cases {
        assert_eq!(describe_legacy_conditions(&after(running(), change).conditions), expected);
    }
}

#[test]
fn a_failure_stands_for_as_long_as_its_cause_may() {
    let mut failed = running();
    set_host_status(&mut failed, json!({"failureReason": "CreateError", "failureMessage": "no quota"}));
    step(&mut failed);
    let first = Some(("CreateError", "Host a: no quota"));
    let cases: [(bool, Change, Option<_>); 6] = [
        (true, |o| set_host_status(o, json!({})), None),
        (
            true,
            |o| o.infrastructure = Some(ExternalLookup::Unusable(LookupError::unreadable("why".to_owned()))),
            first,
        ),
        (true, |o| o.infrastructure = absent("Host"), first),
        (false, |o| set_host_status(o, json!({"failureReason": "", "failureMessage": ""})), None),
        (
            false,
            |o| o.infrastructure = absent("Host"),
            Some(("InvalidConfiguration", "Host a has been deleted")),
        ),
        (
            false,
            |o| (o.infrastructure, edit(o).metadata.deletion_timestamp) = (absent("Host"), Some(Time(now()))),
            None,
        ),
    ];
    for (row, (has_failed, change, expected)) in cases.into_iter().enumerate() {
        let start =
            if has_failed { Observed { machine: failed.machine.clone(), ..running() } } else { running() };
        let status = after(start, change);
        let found = (status.failure_reason.as_deref(), status.failure_message.as_deref());
        assert_eq!(found, expected.unzip(), "row {row}");
    }
}

#[test]
fn a_stage_of_deletion_that_is_over_is_not_said_to_go_on() {
    let status = after(deleting(), |o| {
        edit(o).metadata.set_annotation(PRE_TERMINATE, "");
        edit(o).status.deletion.wait_for_pre_terminate_hook_start_time = Some(Time(now()));
        inherit(&mut old(o).conditions, "PreDrainDeleteHookSucceeded", "WaitingExternalHook");
        inherit(&mut old(o).conditions, "DrainingSucceeded", "Draining");
        inherit(&mut old(o).conditions, "VolumeDetachSucceeded", "TimedOut");
    });
    assert_eq!(
        describe_legacy_conditions(&status.conditions),
        "BootstrapReady InfrastructureReady NodeHealthy PreTerminateDeleteHookSucceeded:WaitingExternalHook/Info \
         Ready:Deleting/Info VolumeDetachSucceeded:TimedOut/Info"
    );
}
