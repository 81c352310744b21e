//! What v1beta1 clients see of a Cluster.

use super::*;
use crate::fixtures::{describe_legacy_conditions, inherit};

fn control_plane_says(observed: &mut Observed, status: Value) {
    observed.control_plane =
        Some(ExternalLookup::example("Plane", Contract::V1Beta1, json!({"status": status})));
}

#[test]
fn the_old_conditions_follow_the_providers() {
    type Change = fn(&mut Observed);
    let cases: [(Change, &str); 5] = [
        (
            |o| {
                ["Ready", "ControlPlaneInitialized", "ControlPlaneReady", "TopologyReconciled"]
                    .into_iter()
                    .for_each(|it| inherit(&mut edit(o).status.deprecated.v1beta1.conditions, it, "Stale"))
            },
            "ControlPlaneInitialized ControlPlaneReady InfrastructureReady Ready",
        ),
        (
            |o| {
                edit(o).status = Default::default();
                control_plane_says(o, json!({}))
            },
            "ControlPlaneInitialized:WaitingForControlPlaneProviderInitialized/Info \
             ControlPlaneReady:WaitingForControlPlane/Info InfrastructureReady Ready:WaitingForControlPlane/Info",
        ),
        (
            |o| {
                let ready =
                    json!({"type": "Ready", "status": "False", "reason": "ScalingUp", "severity": "Warning"});
                control_plane_says(o, json!({"initialized": false, "conditions": [ready]}))
            },
            "ControlPlaneInitialized ControlPlaneReady:ScalingUp/Warning InfrastructureReady Ready:ScalingUp/Warning",
        ),
        (|o| o.control_plane = None, "ControlPlaneInitialized InfrastructureReady Ready"),
        (
            |o| edit(o).metadata.deletion_timestamp = Some(Time(now())),
            "ControlPlaneInitialized ControlPlaneReady InfrastructureReady Ready:Deleting/Info",
        ),
    ];
    for (change, expected) in cases {
        let mut observed = running();
        change(&mut observed);
        assert_eq!(
            describe_legacy_conditions(&plan::plan(&observed).object.status.deprecated.v1beta1.conditions),
            expected
        );
    }
}

#[test]
fn a_failure_goes_when_its_provider_takes_it_back() {
    let mut observed = running();
    for reason in [Some("Quota"), None] {
        control_plane_says(&mut observed, json!({"failureReason": reason}));
        observed.cluster = Arc::new(plan::plan(&observed).object);
        assert_eq!(observed.cluster.status.deprecated.v1beta1.failure_reason.as_deref(), reason);
    }
}
