//! Tests of the MachineSet planner.

use std::collections::BTreeSet;

use capstan_api::contract::{Contract, ExternalLookup, ProviderKind};
use capstan_api::names::{annotation, finalizer, label};
use capstan_api::{Key, Kind, Machine, MachineDeployment, SignedDuration, Time, Timestamp};
use capstan_runtime::Write;
use serde_json::{Value, json};

use super::ownership::MachineOwnership;
use super::*;
use crate::fixtures::{PlanStep, decode, describe_legacy_conditions, patched, steps, take_over_hold};
use crate::shared::remediation::RemediationReadiness;
use crate::shared::replica::{Declarations, ObservedMachine, TemplateLookup};

const GROUP: &str = "example.com";

fn now() -> Timestamp {
    "2026-01-01T00:00:00Z".parse().unwrap()
}

fn metadata(name: &str) -> Value {
    json!({"name": name, "namespace": "default", "uid": name, "resourceVersion": "1", "generation": 1})
}

fn controller(kind: &str, name: &str) -> Value {
    json!([{"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": kind, "name": name, "uid": name, "controller": true}])
}

fn conditions(statuses: &[(&str, &str)]) -> Value {
    let condition = |(r#type, status): &(&str, &str)| json!({"type": r#type, "status": status, "reason": "R", "message": "", "lastTransitionTime": now()});
    json!({"status": {"conditions": Vec::from_iter(statuses.iter().map(condition))}})
}

impl Observed {
    /// A set with available Machines `m0`, `m1` and so on, from the oldest to the newest.
    fn of(replicas: usize, machines: i64) -> Self {
        let spec = json!({
            "clusterName": "demo", "version": "v1.34.3", "bootstrap": {"dataSecretName": "data"},
            "infrastructureRef": {"apiGroup": GROUP, "kind": "HostTemplate", "name": "a"},
        });
        let spec = json!({
            "clusterName": "demo", "replicas": replicas, "selector": {"matchLabels": {"role": "web"}},
            "template": {"metadata": {"labels": {"role": "web"}}, "spec": spec},
        });
        let set: MachineSet = decode(json!({"metadata": metadata("set"), "spec": spec}));
        let desired_machine = plan::desired_machine(&set);
        let machine_at = |index: i64| {
            let mut metadata = metadata(&format!("m{index}"));
            metadata["labels"] = json!(desired_machine.metadata.labels);
            metadata["ownerReferences"] = controller("MachineSet", "set");
            metadata["creationTimestamp"] = json!(now() + SignedDuration::from_secs(index));
            let machine: Machine = decode(json!({"metadata": metadata, "spec": desired_machine.spec}));
            let machine = patched(&machine, &conditions(&[("Ready", "True"), ("Available", "True")]));
            ObservedMachine {
                machine: Arc::new(machine),
                infrastructure: None,
                bootstrap: None,
                declared: Declarations::default(),
            }
        };
        let template = json!({"metadata": {"ownerReferences": controller("Cluster", "demo")}, "spec": {"template": {"spec": {}}}});
        let host =
            ProviderKind { kind: Kind::new(GROUP, "v1", "Host", "hosts"), contract: Contract::V1Beta2 };
        Self {
            claimed: (0..machines).map(machine_at).collect(),
            set: Arc::new(set),
            cluster: Some(decode(json!({"metadata": metadata("demo"), "spec": {}}))),
            deployment: None,
            move_target: None,
            foreign_machines: Vec::new(),
            ambiguity: None,
            conflicting_objects: BTreeSet::new(),
            infrastructure_template: TemplateLookup {
                template: ExternalLookup::example("HostTemplate", Contract::V1Beta2, template),
                instance_kind: Ok(host),
            },
            bootstrap_template: None,
            control_plane: None,
            preflight_checks: Check::ALL.to_vec(),
            remediation_readiness: RemediationReadiness::Ready,
            has_sibling_with_replicas: false,
            now: now(),
        }
    }

    fn edit_set(&mut self, patch: Value) {
        self.set = patched(&self.set, &patch);
    }

    fn edit_machine(&mut self, index: usize, patch: Value) {
        self.claimed[index].machine = patched(&self.claimed[index].machine, &patch);
    }

    /// Puts the set under a MachineDeployment whose spec is the set's, changed by `patch`.
    fn deploy(&mut self, patch: Value) {
        let deployment: Arc<MachineDeployment> =
            decode(json!({"metadata": metadata("web"), "spec": self.set.spec}));
        self.deployment = Some(patched(&deployment, &patch));
        self.edit_set(json!({"metadata": {"ownerReferences": controller("MachineDeployment", "web")}}));
    }

    /// The plan as text. A deletion is shown as its reason and the name, and any other step as its verb and the kind.
    fn writes(&self) -> Vec<String> {
        let describe = |step: PlanStep| match step {
            PlanStep::Write(Write { reason: Some(reason), key, .. }) => {
                format!("{} {}", reason.code, key.name)
            }
            _ => step.without_name(),
        };
        steps(&plan::plan(self)).into_iter().map(describe).collect()
    }

    fn message(&self, r#type: &str) -> String {
        plan::plan(self).object.status.conditions.state(r#type).message
    }
}

fn deleted() -> Value {
    json!({"metadata": {"deletionTimestamp": Time(now())}})
}

#[test]
fn a_scale_down_deletes_annotated_machines_then_unready_ones_then_by_age() {
    for (order, last) in [("Oldest", "m0"), ("Newest", "m4")] {
        let mut observed = Observed::of(2, 6);
        observed.edit_set(json!({"spec": {"deletion": {"order": order}}}));
        observed.edit_machine(5, deleted());
        observed.edit_machine(3, json!({"metadata": {"annotations": {annotation::DELETE_MACHINE: ""}}}));
        observed.edit_machine(2, conditions(&[("Ready", "False")]));
        assert_eq!(observed.writes(), ["m3", "m2", last].map(|name| format!("ScaleDown {name}")));
    }
}

#[test]
fn an_outdated_set_shrinks_for_a_rollout() {
    let mut observed = Observed::of(0, 1);
    observed.deploy(json!({"spec": {"template": {"spec": {"version": "v1.35.0"}}}}));
    assert_eq!(observed.writes(), ["Rollout m0"]);
    observed.deploy(json!({"spec": {"paused": true, "template": {"spec": {"version": "v1.35.0"}}}}));
    assert_eq!(observed.writes(), ["ScaleDown m0"]);
}

#[test]
fn a_machine_is_not_replaced_until_it_is_gone() {
    let mut observed = Observed::of(1, 1);
    observed.edit_machine(0, deleted());
    assert_eq!(observed.writes(), [""; 0]);
    observed.claimed.clear();
    assert_eq!(observed.writes(), ["apply Machine", "apply Host"]);
    assert_eq!(Observed::of(10_000, 0).writes().len(), 2 * BATCH_SIZE);
}

#[test]
fn a_machine_that_a_crash_left_without_its_host_is_completed_unless_it_once_had_one() {
    let mut observed = Observed::of(1, 1);
    let host = observed.infrastructure_template.instance_kind.clone().unwrap().kind;
    observed.claimed[0].infrastructure = Some(ExternalLookup::Absent(host, Key::new("default", "m0")));
    assert_eq!(observed.writes(), ["confirm-absent Host", "apply Host"]);
    observed.edit_machine(0, json!({"spec": {"providerID": "id"}}));
    assert_eq!(observed.writes(), [""; 0]);
}

#[test]
fn the_scaling_up_condition_says_why_no_machine_can_be_created() {
    type Change = fn(&mut Observed);
    let cases: [(Change, &str); 6] = [
        (|o| o.cluster = None, "Cluster demo does not exist"),
        (
            |o| o.cluster = Some(patched(o.cluster.as_ref().unwrap(), &deleted())),
            "Cluster demo is being deleted",
        ),
        (
            |o| o.edit_set(json!({"spec": {"selector": {"matchLabels": {"role": "db"}}}})),
            "must match spec.selector",
        ),
        (
            |o| o.edit_set(json!({"spec": {"machineNaming": {"template": "fixed"}}})),
            "does not use {{ .random }}",
        ),
        (
            |o| {
                o.edit_set(json!({"metadata": {"annotations": {annotation::DISABLE_MACHINE_CREATE: "true"}}}))
            },
            annotation::DISABLE_MACHINE_CREATE,
        ),
        (|o| o.ambiguity = Some("Machine x has no owner".to_owned()), "Machine x has no owner"),
    ];
    for (change, text) in cases {
        let mut observed = Observed::of(2, 1);
        // Cluster API writes this on the sets that may grow.
        observed
            .edit_set(json!({"metadata": {"annotations": {annotation::DISABLE_MACHINE_CREATE: "false"}}}));
        assert_eq!(observed.writes().len(), 2);
        change(&mut observed);
        assert_eq!(observed.writes(), [""; 0], "{text}");
        assert!(observed.message("ScalingUp").contains(text), "{}", observed.message("ScalingUp"));
    }
}

#[test]
fn preflight_checks_block_a_machine_that_could_not_join() {
    for (desired, running, is_kubeadm, skipped, failing) in [
        (Some("v1.34.0"), Some("v1.34.0"), true, "", None),
        (None, None, true, "", None),
        (Some("v1.34.3"), None, false, "", Some("ControlPlaneIsStable")),
        (Some("v1.35.0"), Some("v1.34.3"), false, "", Some("ControlPlaneIsStable")),
        (Some("v1.33.4"), Some("v1.33.4"), false, "", Some("KubernetesVersionSkew")),
        (Some("v1.37.0"), Some("v1.37.0"), false, "", None),
        (Some("v1.38.0"), Some("v1.38.0"), false, "", Some("KubernetesVersionSkew")),
        (Some("v1.35.0"), Some("v1.35.0"), true, "", Some("KubeadmVersionSkew")),
        (Some("v1.35.0"), Some("v1.35.0"), true, "ControlPlaneIsStable, KubeadmVersionSkew", None),
        (Some("v1.33.4"), None, true, "All", None),
    ] {
        let mut observed = Observed::of(1, 0);
        let control_plane = json!({"spec": {"version": desired}, "status": {"version": running}});
        observed.control_plane = Some(ExternalLookup::example("Plane", Contract::V1Beta2, control_plane));
        let config =
            json!({"apiGroup": "bootstrap.cluster.x-k8s.io", "kind": "KubeadmConfigTemplate", "name": "a"});
        observed.edit_set(json!({
            "metadata": {"annotations": {annotation::SKIP_PREFLIGHT_CHECKS: skipped}},
            "spec": {"template": {"spec": {"bootstrap": {"configRef": is_kubeadm.then_some(config)}}}},
        }));
        let message = observed.message("ScalingUp");
        assert_eq!(observed.writes().is_empty(), failing.is_some(), "{desired:?} {running:?}: {message}");
        assert!(failing.is_none_or(|check| message.contains(check)), "{message}");
    }
}

#[test]
fn unhealthy_machines_are_deleted_within_max_in_flight_and_only_if_they_can_be_replaced() {
    let with_unhealthy_machines = |deployment: Value| {
        let mut observed = Observed::of(4, 4);
        observed.deploy(deployment);
        for index in 0..3 {
            observed.edit_machine(
                index,
                conditions(&[("HealthCheckSucceeded", "False"), ("OwnerRemediated", "False")]),
            );
        }
        observed
    };
    let mut observed = with_unhealthy_machines(json!({"spec": {"remediation": {"maxInFlight": "50%"}}}));
    assert_eq!(observed.writes(), ["Remediation m2", "Remediation m1"]);
    observed.edit_machine(2, deleted());
    assert_eq!(observed.writes(), ["Remediation m1"]);
    assert!(observed.message("Remediating").contains("allows 2 at a time"));

    let later = now() + SignedDuration::from_secs(60);
    for (remediation_readiness, text) in [
        (RemediationReadiness::Unreachable, "cannot be reached"),
        (RemediationReadiness::SettlingUntil(later), "report in"),
    ] {
        observed.remediation_readiness = remediation_readiness;
        assert_eq!(observed.writes(), [""; 0]);
        assert!(observed.message("Remediating").contains(text));
    }
    assert_eq!(plan::plan(&observed).requeue_at, Some(later));

    observed.infrastructure_template.template =
        ExternalLookup::Absent(Kind::new(GROUP, "v1", "HostTemplate", ""), Key::new("", "a"));
    assert_eq!(observed.writes(), [""; 0]);
    assert!(observed.message("Remediating").contains("HostTemplate a does not exist"));

    for (strategy, deletions) in [("RollingUpdate", 0), ("OnDelete", 3)] {
        let metadata = json!({"annotations": {annotation::REVISION: "2"}});
        let observed = with_unhealthy_machines(
            json!({"metadata": metadata, "spec": {"rollout": {"strategy": {"type": strategy}}}}),
        );
        assert_eq!(observed.writes().len(), deletions, "{strategy}");
    }
}

#[test]
fn an_orphaned_machine_is_claimed_by_its_label_and_then_by_the_only_selector_that_matches() {
    let Observed { set, claimed, .. } = Observed::of(1, 1);
    let siblings = [patched(&set, &json!({"metadata": metadata("other")}))];
    let ownership_of = |labels: Value, siblings: &[Arc<MachineSet>]| {
        let orphan =
            patched(&claimed[0].machine, &json!({"metadata": {"ownerReferences": null, "labels": labels}}));
        ownership::of_machine(&set, &orphan, siblings)
    };
    assert_eq!(ownership_of(json!({}), &siblings), MachineOwnership::Ours);
    assert_eq!(ownership_of(json!({label::SET_NAME: "other"}), &siblings), MachineOwnership::NotOurs);
    assert_eq!(ownership_of(json!({label::SET_NAME: null}), &[]), MachineOwnership::Ours);
    assert_eq!(
        ownership_of(json!({label::SET_NAME: null, label::CONTROL_PLANE: ""}), &[]),
        MachineOwnership::NotOurs
    );
    assert!(matches!(
        ownership_of(json!({label::SET_NAME: null}), &siblings),
        MachineOwnership::Ambiguous(_)
    ));
}

#[test]
fn the_legacy_status_follows_the_machines() {
    for (replicas, is_ready, ready, expected) in [
        (2, "True", 2, "MachinesCreated MachinesReady Ready Resized"),
        (2, "False", 1, "MachinesCreated MachinesReady:NotReady/Info Ready:NotReady/Info Resized"),
        (1, "True", 2, "MachinesCreated MachinesReady Ready:ScalingDown/Warning Resized:ScalingDown/Warning"),
        (
            3,
            "True",
            2,
            "MachinesCreated:ScalingUp/Info MachinesReady Ready:ScalingUp/Warning Resized:ScalingUp/Warning",
        ),
    ] {
        let mut observed = Observed::of(replicas, 2);
        observed.edit_machine(0, conditions(&[("Ready", is_ready), ("Available", is_ready)]));
        let legacy = plan::plan(&observed).object.status.deprecated.v1beta1;
        assert_eq!(describe_legacy_conditions(&legacy.common.conditions), expected);
        assert_eq!(
            [legacy.fully_labeled_replicas, legacy.ready_replicas, legacy.available_replicas],
            [2, ready, ready].map(Some)
        );
    }
}

#[test]
fn in_a_held_cluster_a_set_deletes_nothing_and_grows_only_outside_a_rollout() {
    let hold = |mut observed: Observed, patch: Value| {
        observed.cluster = patched(&observed.cluster, &patch);
        observed
    };
    let mut unhealthy = Observed::of(1, 2);
    unhealthy.edit_machine(0, conditions(&[("HealthCheckSucceeded", "False"), ("OwnerRemediated", "False")]));
    assert_eq!(hold(unhealthy, take_over_hold()).writes(), [""; 0]);

    assert_eq!(hold(Observed::of(2, 1), take_over_hold()).writes(), ["apply Machine", "apply Host"]);
    assert_eq!(
        hold(Observed { has_sibling_with_replicas: true, ..Observed::of(2, 1) }, take_over_hold()).writes(),
        [""; 0]
    );
    let unchecked = json!({"status": {"phase": "Provisioned"}});
    assert_eq!(hold(Observed::of(2, 1), unchecked).writes(), [""; 0]);

    let mut deleting = hold(Observed::of(1, 1), take_over_hold());
    deleting.edit_set(deleted());
    assert_eq!(deleting.writes(), ["OwnerDeleted m0"]);
}

#[test]
fn a_new_set_has_a_status_before_its_finalizer_so_no_crash_makes_it_look_restored() {
    let mut observed = Observed::of(1, 0);
    let first = restore::status_first(&*observed.set, plan::plan(&observed));
    assert_eq!(
        (&first.object.metadata, first.writes().count(), first.events.len()),
        (&observed.set.metadata, 0, 0)
    );
    observed.set = Arc::new(first.object);
    let second = restore::status_first(&*observed.set, plan::plan(&observed));
    assert_eq!((&second.object.status, second.writes().count()), (&observed.set.status, 2));
    assert!(!restore::is_restored(&second.object));
}

#[test]
fn a_surplus_machine_gets_the_latest_metadata_first_but_only_a_hook_must_be_stored() {
    let hook = format!("{}/backup", annotation::PRE_DRAIN_HOOK_PREFIX);
    for (key, is_best_effort) in [("team", true), (&hook, false)] {
        let mut observed = Observed::of(0, 1);
        observed.edit_set(json!({"spec": {"template": {"metadata": {"annotations": {key: "a"}}}}}));
        assert_eq!(observed.writes(), ["apply Machine", "ScaleDown m0"]);
        let chain = plan::plan(&observed).chains.remove(0);
        assert_eq!((chain[0].is_best_effort, chain.len()), (is_best_effort, 2), "{key}");
    }
}

#[test]
fn a_pending_adoption_does_not_block_scaling() {
    for (replicas, expected) in [(1, &["ScaleDown m1"][..]), (3, &["apply Machine", "apply Host"])] {
        let mut observed = Observed::of(replicas, 2);
        observed.edit_set(json!({"spec": {"deletion": {"order": "Newest"}}}));
        observed.edit_machine(0, json!({"metadata": {"ownerReferences": null}}));
        assert_eq!(observed.writes(), [&["patch Machine"], expected].concat());
        assert_eq!(plan::plan(&observed).chains[0].len(), 1);
    }
}

#[test]
fn a_deleted_set_names_the_machines_that_it_leaves_running() {
    let mut observed = Observed::of(1, 1);
    observed.edit_set(json!({"metadata": {"finalizers": [finalizer::MACHINE_SET]}}));
    observed.edit_set(deleted());
    observed.edit_machine(0, json!({"metadata": {"ownerReferences": null}}));
    assert_eq!(observed.writes(), ["confirm-none Machine"]);
    assert!(plan::plan(&observed).events.iter().any(|event| event.message.contains("Machine m0")));
}

#[test]
fn machines_with_field_conflicts_do_not_keep_an_edit_from_reaching_the_others() {
    let mut observed = Observed::of(BATCH_SIZE + 1, BATCH_SIZE as i64 + 1);
    observed.edit_set(json!({"spec": {"template": {"metadata": {"labels": {"team": "red"}}}}}));
    let reaches_the_last =
        |observed: &Observed| plan::plan(observed).writes().any(|it| it.key.name == format!("m{BATCH_SIZE}"));
    assert!(!reaches_the_last(&observed));
    observed.conflicting_objects = (0..BATCH_SIZE).map(|index| format!("m{index}")).collect();
    assert!(reaches_the_last(&observed));
}
