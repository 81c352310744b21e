//! Tests of the take-over check and of the hold.

use capstan_api::conditions::{ConditionState, ConditionStatus, ObservedAt};
use capstan_api::contract::{Contract, ExternalLookup};
use capstan_api::names::condition::{DELETING, TAKE_OVER_HELD};
use capstan_api::names::{annotation, finalizer, label};
use capstan_api::{ClusterPhase, Machine, Timestamp};
use capstan_runtime::{Plan, Write};
use serde_json::{Value, json};

use super::*;
use crate::fixtures::{decode, patched};

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// A deployment `web` with one set and two Machines, as a restore leaves them: with no owners.
fn objects() -> ClusterObjects {
    let machine = json!({
        "clusterName": "demo", "version": "v1.34.3", "bootstrap": {"dataSecretName": "data"},
        "infrastructureRef": {"apiGroup": "example.com", "kind": "HostTemplate", "name": "a"},
    });
    let labels = json!({label::DEPLOYMENT_NAME: "web", label::SET_NAME: "set"});
    let metadata =
        |name: &str| json!({"name": name, "labels": labels, "creationTimestamp": "2026-01-01T00:00:00Z"});
    let template = json!({"metadata": {"labels": labels}, "spec": machine});
    let spec = json!({"clusterName": "demo", "replicas": 2, "selector": {"matchLabels": labels}, "template": template});
    ClusterObjects {
        cluster: decode(
            json!({"metadata": {"name": "demo", "finalizers": [finalizer::CLUSTER]}, "spec": {}}),
        ),
        deployments: vec![decode(json!({"metadata": metadata("web"), "spec": spec}))],
        sets: vec![decode(json!({"metadata": metadata("set"), "spec": spec}))],
        pools: Vec::new(),
        machines: Vec::from(
            ["a", "b"].map(|name| decode(json!({"metadata": metadata(name), "spec": machine}))),
        ),
        now: NOW,
    }
}

/// `patch` has a merge patch for any of the Cluster, the deployment, the set and Machine `a`.
fn edited(patch: &Value) -> ClusterObjects {
    let (mut objects, part) = (objects(), |name: &str| patch.get(name).cloned().unwrap_or(json!({})));
    objects.cluster = patched(&objects.cluster, &part("cluster"));
    objects.deployments[0] = patched(&objects.deployments[0], &part("deployment"));
    objects.sets[0] = patched(&objects.sets[0], &part("set"));
    objects.machines[0] = patched(&objects.machines[0], &part("machine"));
    objects
}

fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

fn described(findings: impl IntoIterator<Item = Finding>) -> String {
    Vec::from_iter(findings.into_iter().map(|it| format!("{:?}: {}", it.reason, it.message))).join("\n")
}

#[track_caller]
fn assert_starts(described: &str, start: &str) {
    assert!(
        described.starts_with(start) && described.is_empty() == start.is_empty(),
        "{described:?} is not {start:?}"
    );
}

#[test]
fn only_what_would_cost_a_machine_or_needs_what_capstan_lacks_is_found() {
    let template = |spec: Value| json!({"deployment": {"spec": {"template": {"spec": spec}}}});
    let (hooks, updating) = (
        "runtime.cluster.x-k8s.io/pending-hooks",
        "in-place-updates.internal.cluster.x-k8s.io/update-in-progress",
    );
    let outdated = json!({"spec": {"failureDomain": "north"}});
    let take_over = super::Direction::TakeOver { with_kubeadm_bootstrap: true };
    for (patch, expected) in [
        (json!({}), ""),
        (template(json!({"version": "1.34.3", "minReadySeconds": 5})), ""),
        (
            template(json!({"version": "v1.35.0"})),
            "Upgrade: MachineDeployment web would replace Machines a, b (version)",
        ),
        (
            template(json!({"failureDomain": "north"})),
            "Rollout: MachineDeployment web would replace Machines a, b",
        ),
        (json!({"deployment": {"spec": {"paused": true, "template": outdated}}}), ""),
        (
            json!({"deployment": {"spec": {"rollout": {"strategy": {"type": "OnDelete"}}, "template": outdated}}}),
            "",
        ),
        (json!({"deployment": {"spec": {"rollout": {"after": "2026-06-01T00:00:00Z"}}}}), "Rollout: "),
        (json!({"deployment": {"spec": {"replicas": 3}}}), ""),
        (
            json!({"deployment": {"spec": {"replicas": 1}}}),
            "ScaleDown: MachineDeployment web would scale down from 2 to 1",
        ),
        (json!({"set": {"spec": {"replicas": 1}}}), "ScaleDown: MachineSet set "),
        (json!({"set": {"spec": {"replicas": 1}}, "machine": {"metadata": {"deletionTimestamp": NOW}}}), ""),
        (json!({"cluster": annotated(hooks, "")}), ""),
        (json!({"cluster": annotated(hooks, "AfterClusterUpgrade")}), ""),
        (
            json!({"machine": annotated(updating, "")}),
            "InPlaceUpdate: An in-place update is under way in Machine a",
        ),
        (
            json!({"set": {"spec": {"machineNaming": {"template": "{{ nope }}"}}}}),
            "UnsupportedTemplate: MachineSet set",
        ),
    ] {
        let objects = edited(&patch);
        assert_starts(
            &described(
                [
                    machines::of_workers(&objects),
                    unsupported::in_objects(&objects),
                    Vec::from_iter(machines::updating(&objects, take_over)),
                ]
                .concat(),
            ),
            expected,
        );
    }
}

#[test]
fn a_class_is_found_for_a_function_even_in_a_patch_that_is_off() {
    let template = json!({"templateRef": {"apiVersion": "example.com/v1", "kind": "ATemplate", "name": "a"}});
    let patch = |text: &str| {
        let selector = json!({"apiVersion": "example.com/v1", "kind": "ATemplate", "matchResources": {}});
        let steps = json!([{"op": "add", "path": "/spec/a", "valueFrom": {"template": text}}]);
        json!({"name": "p", "enabledIf": "false", "definitions": [{"selector": selector, "jsonPatches": steps}]})
    };
    for (patch, expected) in [
        (patch("{{ upper .a }}"), ""),
        (patch("{{ bcrypt .a }}"), r#"UnsupportedTemplate: ClusterClass class, patch "p": "#),
        (json!({"name": "p", "external": {"generatePatchesExtension": "a.b"}}), ""),
    ] {
        let spec = json!({"infrastructure": template, "controlPlane": template, "patches": [patch]});
        let class = decode(json!({"metadata": {"name": "class"}, "spec": spec}));
        assert_starts(&described(unsupported::in_class(&class)), expected);
    }
}

#[test]
fn a_bootstrap_spec_is_found_only_if_it_cannot_be_rendered() {
    let file = |text: &str| json!({"files": [{"path": "/a", "content": text, "contentFormat": "Template"}]});
    for (spec, is_found) in [
        (json!({"format": "ignition"}), false),
        (json!({"format": "ignition", "bootCommands": ["true"]}), true),
        (file("{{ .controlPlane.version }}"), false),
        (file("{{ hunter2 }}"), true),
    ] {
        let problem = unsupported::why_unrenderable(&decode(spec.clone()));
        assert_eq!(problem.is_some(), is_found, "{spec}");
        assert!(!problem.unwrap_or_default().contains("hunter2"));
    }
}

#[test]
fn another_providers_control_plane_is_found_while_it_upgrades_or_rolls() {
    for (status, expected) in [
        (json!({}), ""),
        (json!({"version": "v1.34.3"}), ""),
        (json!({"version": "v1.34.0-acme.1"}), ""),
        (json!({"version": "v1.33.1"}), "Upgrade: Plane a is upgrading to v1.34.0"),
        (json!({"conditions": [{"type": "RollingOut", "status": "True"}]}), "Rollout: "),
    ] {
        let found = ExternalLookup::example(
            "Plane",
            Contract::V1Beta2,
            json!({"spec": {"version": "v1.34"}, "status": status}),
        );
        assert_starts(&described(machines::rollout_in_progress(found.found().unwrap())), expected);
    }
}

#[test]
fn what_only_capstan_would_finish_or_heed_blocks_a_hand_back() {
    let reporting = |r#type: &str, reason: &str| {
        let condition = json!({"type": r#type, "status": "True", "reason": reason, "message": "", "lastTransitionTime": NOW});
        json!({"status": {"conditions": [condition]}})
    };
    let after = "2026-01-01T00:00:01Z";
    let leaving = json!({"metadata": {"deletionTimestamp": NOW, "labels": {label::TOPOLOGY_OWNED: ""}}});
    for (patch, expected) in [
        (json!({"set": annotated(annotation::NAME_SEED, "2")}), ""),
        (json!({"cluster": annotated(annotation::OUTAGE, "{}")}), "Leftover: Remediation is suspended"),
        (json!({"cluster": annotated(annotation::RELEASE_HOLD, "true")}), "Leftover: Cluster API would pass"),
        (
            json!({"cluster": reporting("FieldConflict", "FieldReverted")}),
            "Leftover: Cluster API would not back off",
        ),
        (json!({"machine": annotated(annotation::ETCD_HOOK, "")}), "Leftover: Nothing would remove the hook"),
        (json!({"set": reporting("ReconcileBlocked", "Restoring")}), "Leftover: MachineSet set waits"),
        (json!({"set": leaving}), "Leftover: MachineSet set is being deleted"),
        (
            json!({"deployment": {"spec": {"rollout": {"after": after}}}, "set": annotated(annotation::ROLLOUT_AFTER, after)}),
            "Leftover: Cluster API would replace MachineSet set",
        ),
    ] {
        assert_starts(&described(hand_back::leftovers(&edited(&patch))), expected);
    }
}

/// One reconcile of the Cluster controller, whose own plan adds the finalizer, makes one write and sets the status.
fn reconcile(live: &Cluster, findings: &[Reason]) -> Plan<Cluster> {
    let mut plan = Plan::new(live);
    plan.object.metadata.add_finalizer(finalizer::CLUSTER);
    plan.write(Write::create(&Machine::default()));
    report_as_upstream(&mut plan.object);
    let findings = Vec::from_iter(findings.iter().map(|reason| Finding::new(*reason, "Trouble")));
    report(live, &findings, NOW, &mut plan);
    plan
}

fn report_as_upstream(cluster: &mut Cluster) {
    cluster.status.phase = Some(ClusterPhase::Provisioned);
    cluster.status.conditions.set(
        DELETING,
        ConditionState::no("NotDeleting"),
        ObservedAt::new(&cluster.metadata, NOW),
    );
}

#[test]
fn a_new_cluster_is_not_held_wherever_its_manager_is_killed() {
    let new: Cluster = decode(json!({"metadata": {"name": "demo"}, "spec": {}}));
    let first = reconcile(&new, &[]);
    assert_eq!((&first.object.metadata, first.writes().count()), (&new.metadata, 0));
    let second = reconcile(&first.object, &[]);
    assert!(second.object.metadata.has_finalizer(finalizer::CLUSTER) && second.writes().count() == 1);
    assert_eq!(second.object.status, first.object.status);
    assert_eq!(second.object.status.conditions.get(TAKE_OVER_HELD), None);
    assert!(![new, first.object, second.object].iter().any(Cluster::is_take_over_held));
}

#[test]
fn an_inherited_cluster_is_held_until_nothing_is_found_or_it_is_released_and_again_after_a_hand_back() {
    let condition = |cluster: &Cluster| cluster.status.conditions.state(TAKE_OVER_HELD);
    let inherited = Cluster::clone(&objects().cluster);
    let connecting = reconcile(&inherited, &[Reason::Connecting]).object;
    assert!(
        inherited.is_take_over_held()
            && connecting.is_take_over_held()
            && condition(&connecting).status == ConditionStatus::Unknown
    );
    let held = reconcile(&connecting, &[Reason::Upgrade, Reason::Remediation]).object;
    assert!(held.is_take_over_held() && condition(&held).is_true() && condition(&held).reason == "Upgrade");
    assert_eq!(reconcile(&held, &[Reason::Upgrade, Reason::Connecting]).object, held);
    assert!(reconcile(&held, &[Reason::NotChecked]).requeue_at.is_some());
    assert!(patched(&held, &annotated(annotation::RELEASE_HOLD, "false")).is_take_over_held());
    assert!(!patched(&held, &json!({"metadata": {"deletionTimestamp": NOW}})).is_take_over_held());

    let released = patched(&held, &annotated(annotation::RELEASE_HOLD, "true"));
    for (cluster, reason) in [(held, "NothingFound"), (released, "Released")] {
        let mut passed = reconcile(&reconcile(&cluster, &[]).object, &[]).object;
        assert_eq!((passed.is_take_over_held(), condition(&passed)), (false, ConditionState::no(reason)));
        assert_eq!(passed.metadata.annotation(annotation::RELEASE_HOLD), None);
        report_as_upstream(&mut passed);
        assert!(passed.is_take_over_held());
    }
}

#[test]
fn a_set_that_would_wait_for_machines_as_if_restored_is_a_finding() {
    let short = |set: Value| {
        let mut objects = edited(&json!({"set": set}));
        objects.machines.pop();
        described(machines::of_workers(&objects))
    };
    let metadata = json!({"finalizers": [finalizer::MACHINE_SET]});
    assert_starts(
        &short(json!({"metadata": metadata})),
        "ObjectMissing: MachineSet set: This was restored, and waits for 1",
    );
    assert_starts(&short(json!({"metadata": metadata, "status": {"observedGeneration": 1}})), "");
}
