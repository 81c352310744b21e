use capstan_api::contract::{Contract, ProviderKind};
use capstan_api::names::{annotation, finalizer, label};
use capstan_api::{Key, Kind, SignedDuration, Time};
use capstan_runtime::Write;
use serde_json::{Value, json};

use super::*;
use crate::fixtures::{Step, decode, held, old_list, patched, steps};
use crate::shared::replica::Declarations;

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

fn conditions(said: &[(&str, &str)]) -> Value {
    let condition = |(r#type, status): &(&str, &str)| json!({"type": r#type, "status": status, "reason": "R", "message": "", "lastTransitionTime": now()});
    json!({"status": {"conditions": Vec::from_iter(said.iter().map(condition))}})
}

impl Observed {
    /// With available Machines `m0`, `m1` and so on, from the oldest to the newest.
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
        let pattern = members::pattern(&set);
        let member = |index: i64| {
            let mut metadata = metadata(&format!("m{index}"));
            metadata["labels"] = json!(pattern.metadata.labels);
            metadata["ownerReferences"] = controller("MachineSet", "set");
            metadata["creationTimestamp"] = json!(now() + SignedDuration::from_secs(index));
            let machine: Machine = decode(json!({"metadata": metadata, "spec": pattern.spec}));
            let machine = patched(&machine, &conditions(&[("Ready", "True"), ("Available", "True")]));
            Member {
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
            members: (0..machines).map(member).collect(),
            set: Arc::new(set),
            cluster: Some(decode(json!({"metadata": metadata("demo"), "spec": {}}))),
            deployment: None,
            others: Vec::new(),
            dispute: None,
            contested: BTreeSet::new(),
            infrastructure: Source {
                template: ExternalLookup::example("HostTemplate", Contract::V1Beta2, template),
                instance_kind: Ok(host),
            },
            bootstrap: None,
            control_plane: None,
            checks: Check::ALL.to_vec(),
            remediation_readiness: RemediationReadiness::Given,
            has_busy_siblings: false,
            now: now(),
        }
    }

    fn edit_set(&mut self, patch: Value) {
        self.set = patched(&self.set, &patch);
    }

    fn edit_machine(&mut self, index: usize, patch: Value) {
        self.members[index].machine = patched(&self.members[index].machine, &patch);
    }

    fn deploy(&mut self, patch: Value) {
        let deployment: Arc<MachineDeployment> =
            decode(json!({"metadata": metadata("web"), "spec": self.set.spec}));
        self.deployment = Some(patched(&deployment, &patch));
        self.edit_set(json!({"metadata": {"ownerReferences": controller("MachineDeployment", "web")}}));
    }

    /// Deletions have their reason, and what is made goes without its name.
    fn writes(&self) -> Vec<String> {
        let describe = |step: Step| match step {
            Step::Write(Write { reason: Some(reason), key, .. }) => format!("{} {}", reason.code, key.name),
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
fn a_scale_down_takes_the_marked_then_the_unready_then_by_age() {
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
    observed.members.clear();
    assert_eq!(observed.writes(), ["apply Machine", "apply Host"]);
    assert_eq!(Observed::of(10_000, 0).writes().len(), 2 * BATCH);
}

#[test]
fn a_machine_that_a_crash_left_without_its_host_is_completed_unless_it_once_had_one() {
    let mut observed = Observed::of(1, 1);
    let host = observed.infrastructure.instance_kind.clone().unwrap().kind;
    observed.members[0].infrastructure = Some(ExternalLookup::Absent(host, Key::new("default", "m0")));
    assert_eq!(observed.writes(), ["confirm-absent Host", "apply Host"]);
    observed.edit_machine(0, json!({"spec": {"providerID": "id"}}));
    assert_eq!(observed.writes(), [""; 0]);
}

#[test]
fn what_keeps_a_machine_from_being_made_is_named() {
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
        (|o| o.dispute = Some("Machine x is contested".to_owned()), "Machine x is contested"),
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
fn preflight_checks_hold_back_a_machine_that_could_not_join() {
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
fn condemned_machines_are_deleted_within_max_in_flight_and_only_if_they_can_be_replaced() {
    let condemned = |deployment: Value| {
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
    let mut observed = condemned(json!({"spec": {"remediation": {"maxInFlight": "50%"}}}));
    assert_eq!(observed.writes(), ["Remediation m2", "Remediation m1"]);
    observed.edit_machine(2, deleted());
    assert_eq!(observed.writes(), ["Remediation m1"]);
    assert!(observed.message("Remediating").contains("allows 2 at a time"));

    let later = now() + SignedDuration::from_secs(60);
    for (remediation_readiness, says) in [
        (RemediationReadiness::Unreachable, "cannot be reached"),
        (RemediationReadiness::From(later), "report in"),
    ] {
        observed.remediation_readiness = remediation_readiness;
        assert_eq!(observed.writes(), [""; 0]);
        assert!(observed.message("Remediating").contains(says));
    }
    assert_eq!(plan::plan(&observed).requeue_at, Some(later));

    observed.infrastructure.template =
        ExternalLookup::Absent(Kind::new(GROUP, "v1", "HostTemplate", ""), Key::new("", "a"));
    assert_eq!(observed.writes(), [""; 0]);
    assert!(observed.message("Remediating").contains("HostTemplate a does not exist"));

    for (strategy, deletions) in [("RollingUpdate", 0), ("OnDelete", 3)] {
        let metadata = json!({"annotations": {annotation::REVISION: "2"}});
        let observed =
            condemned(json!({"metadata": metadata, "spec": {"rollout": {"strategy": {"type": strategy}}}}));
        assert_eq!(observed.writes().len(), deletions, "{strategy}");
    }
}

#[test]
fn a_stray_machine_goes_by_its_label_and_then_by_the_one_selector_that_matches() {
    let Observed { set, members, .. } = Observed::of(1, 1);
    let siblings = [patched(&set, &json!({"metadata": metadata("other")}))];
    let claim = |labels: Value, siblings: &[Arc<MachineSet>]| {
        let stray =
            patched(&members[0].machine, &json!({"metadata": {"ownerReferences": null, "labels": labels}}));
        members::claim(&set, &stray, siblings)
    };
    assert_eq!(claim(json!({}), &siblings), Claim::Ours);
    assert_eq!(claim(json!({label::SET_NAME: "other"}), &siblings), Claim::NotOurs);
    assert_eq!(claim(json!({label::SET_NAME: null}), &[]), Claim::Ours);
    assert_eq!(claim(json!({label::SET_NAME: null, label::CONTROL_PLANE: ""}), &[]), Claim::NotOurs);
    assert!(matches!(claim(json!({label::SET_NAME: null}), &siblings), Claim::Disputed(_)));
}

#[test]
fn the_old_status_follows_the_machines() {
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
        let old = plan::plan(&observed).object.status.deprecated.v1beta1;
        assert_eq!(old_list(&old.common.conditions), expected);
        assert_eq!(
            [old.fully_labeled_replicas, old.ready_replicas, old.available_replicas],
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
    let mut ailing = Observed::of(1, 2);
    ailing.edit_machine(0, conditions(&[("HealthCheckSucceeded", "False"), ("OwnerRemediated", "False")]));
    assert_eq!(hold(ailing, held()).writes(), [""; 0]);

    assert_eq!(hold(Observed::of(2, 1), held()).writes(), ["apply Machine", "apply Host"]);
    assert_eq!(hold(Observed { has_busy_siblings: true, ..Observed::of(2, 1) }, held()).writes(), [""; 0]);
    let unchecked = json!({"status": {"phase": "Provisioned"}});
    assert_eq!(hold(Observed::of(2, 1), unchecked).writes(), [""; 0]);

    let mut leaving = hold(Observed::of(1, 1), held());
    leaving.edit_set(deleted());
    assert_eq!(leaving.writes(), ["OwnerDeleted m0"]);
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
fn an_adoption_that_does_not_last_holds_up_no_scaling() {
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
fn contested_machines_do_not_keep_an_edit_from_the_others() {
    let mut observed = Observed::of(BATCH + 1, BATCH as i64 + 1);
    observed.edit_set(json!({"spec": {"template": {"metadata": {"labels": {"team": "red"}}}}}));
    let reaches_the_last =
        |observed: &Observed| plan::plan(observed).writes().any(|it| it.key.name == format!("m{BATCH}"));
    assert!(!reaches_the_last(&observed));
    observed.contested = (0..BATCH).map(|index| format!("m{index}")).collect();
    assert!(reaches_the_last(&observed));
}
