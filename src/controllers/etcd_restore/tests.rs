use std::sync::Arc;

use capstan_api::names::{annotation, label};
use capstan_api::pki::{Algorithm, CertificateSettings, Certificates};
use capstan_api::{ControlPlane, Key, Machine, Resource, SignedDuration, Time, Timestamp};
use capstan_bootstrap::restore::Source;
use capstan_snapshots::{Failure, Reason, SnapshotName};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::plan::plan;
use super::verify::Verified;
use super::{Observed, Workload};
use crate::control_plane::KubeadmCluster;
use crate::fixtures::{decode, patched};

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn object<T: serde::de::DeserializeOwned>(name: &str, mut fields: Value) -> Arc<T> {
    json_patch::merge(&mut fields, &json!({"metadata": {"name": name, "uid": name, "resourceVersion": "1"}}));
    Arc::new(decode(fields))
}

fn keys() -> Vec<Secret> {
    let settings = CertificateSettings { algorithm: Algorithm::EcdsaP256, ..CertificateSettings::default() };
    Certificates::read(&Key::new("ns", "demo"), settings, []).unwrap().generate_missing(NOW).unwrap()
}

fn machine(name: &str, owner: &str) -> Arc<Machine> {
    let owners = json!([{"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": owner, "name": "o", "uid": "o", "controller": true}]);
    let labels = if owner == "ControlPlane" { json!({label::CONTROL_PLANE: ""}) } else { json!({}) };
    let available = json!({"type": "Available", "status": "True", "reason": "A", "message": "", "lastTransitionTime": Time(NOW)});
    let status = json!({"nodeRef": {"name": name}, "conditions": [available]});
    object(name, json!({"metadata": {"labels": labels, "ownerReferences": owners}, "status": status}))
}

/// A cluster with one control-plane Machine, and a good snapshot of it.
fn observed(stage: &str) -> Observed {
    let spec = json!({
        "clusterName": "demo", "policyName": "p", "snapshot": "s", "machines": ["cp"],
        "startBefore": Time(NOW + SignedDuration::from_hours(1)),
    });
    let details = decode(json!({
        "name": SnapshotName::new("id", NOW).to_string(), "cluster": "ns/demo", "clusterID": "id", "takenAt": Time(NOW),
        "kubernetesVersion": "v1.34.3", "etcdVersion": "3.5.10", "revision": 1, "size": 1, "storedSize": 1, "storedSha256": "",
    }));
    let source: Source = decode(
        json!({"url": "", "sha256": "", "key": "", "storeCa": "", "revision": 1, "hasNewEndpoint": false}),
    );
    let (keys, machines) = (keys(), vec![machine("cp", "ControlPlane")]);
    let mut control_plane = ControlPlane::default();
    control_plane.spec.version = "v1.34.3".to_owned();
    Observed {
        request: object(
            "r",
            json!({"spec": spec, "status": {"stage": stage, "clusterID": "id", "bootedAt": Time(NOW)}}),
        ),
        rival: None,
        cluster: Some(object("demo", json!({"spec": {"controlPlaneEndpoint": {"host": "a", "port": 1}}}))),
        control_plane: Some(KubeadmCluster {
            control_plane: Arc::new(control_plane),
            kind: ControlPlane::KIND,
            spec: Default::default(),
            machines: machines.clone(),
        }),
        machines,
        keys: keys.iter().cloned().map(Arc::new).collect(),
        source: None,
        missing_secret: None,
        newest_snapshot: None,
        verification: Some(Arc::new(Ok(Verified { details, keys, source }))),
        workload: Ok(Workload {
            cluster_id: "id".to_owned(),
            nodes: vec![object("cp", json!({}))],
            ..Workload::default()
        }),
        now: NOW,
    }
}

fn snapshot(observed: &mut Observed) -> &mut Verified {
    Arc::get_mut(observed.verification.as_mut().unwrap()).unwrap().as_mut().unwrap()
}

fn set_spec(observed: &mut Observed, patch: Value) {
    let spec = &mut observed.control_plane.as_mut().unwrap().spec;
    *spec = patched(spec, &patch);
}

fn add_node(observed: &mut Observed, name: &str, ready: &str, metadata: Value) {
    let node = object(
        name,
        json!({"metadata": metadata, "status": {"conditions": [{"type": "Ready", "status": ready}]}}),
    );
    observed.workload.as_mut().unwrap().nodes.push(node);
}

fn add_pod(observed: &mut Observed, name: &str, node: &str) {
    let pod = object(name, json!({"metadata": {"namespace": "kube-system"}, "spec": {"nodeName": node}}));
    observed.workload.as_mut().unwrap().component_pods.push(pod);
}

/// The reason of the condition Completed, and the writes.
fn summary(observed: &Observed) -> String {
    let plan = plan(observed);
    let writes = plan.writes().map(|write| format!(", {write}"));
    plan.object.status.conditions.state("Completed").reason + &String::from_iter(writes)
}

type Case = (fn(&mut Observed), &'static str);

#[track_caller]
fn check(stage: &str, cases: &[Case]) {
    for (position, (change, expected)) in cases.iter().enumerate() {
        let mut observed = observed(stage);
        change(&mut observed);
        assert_eq!(summary(&observed), *expected, "case {position}");
    }
}

#[test]
fn a_request_goes_on_only_with_a_snapshot_that_the_cluster_can_start_from() {
    const STARTS: &str = "Fencing, create Secret etcd-restore-r";
    check(
        "Verifying",
        &[
            (|_| {}, STARTS),
            (|it| it.verification = None, "Verifying"),
            (|it| it.verification = Some(Arc::new(Err(Failure::new(Reason::TimedOut, "slow")))), "TimedOut"),
            (|it| it.now += SignedDuration::from_hours(1), "Expired"),
            (|it| it.missing_secret = Some("a".to_owned()), "SecretMissing"),
            (|it| snapshot(it).details.etcd_version = "3.5.9".to_owned(), "EtcdTooOld"),
            (
                |it| {
                    set_spec(
                        it,
                        json!({"clusterConfiguration": {"etcd": {"local": {"imageTag": "3.5.9-0"}}}}),
                    )
                },
                "EtcdTooOld",
            ),
            (
                |it| {
                    set_spec(
                        it,
                        json!({"clusterConfiguration": {"etcd": {"local": {"imageTag": "3.5.10-0"}}}}),
                    )
                },
                STARTS,
            ),
            (|it| snapshot(it).details.is_full = true, "NoSpaceAlarm"),
            (|it| snapshot(it).details.kubernetes_version = "v1.33.0+vendor".to_owned(), STARTS),
            (|it| snapshot(it).details.kubernetes_version = "v1.32.9".to_owned(), "VersionSkew"),
            (|it| snapshot(it).details.kubernetes_version = "v1.35.0".to_owned(), "VersionSkew"),
            (|it| snapshot(it).keys = keys(), "ForeignSnapshot"),
            // The keys have been rotated since.
            (
                |it| (snapshot(it).keys, it.newest_snapshot) = (keys(), Some(SnapshotName::new("id", NOW))),
                STARTS,
            ),
            (
                |it| {
                    (snapshot(it).keys, it.newest_snapshot) = (keys(), Some(SnapshotName::new("other", NOW)))
                },
                "ForeignSnapshot",
            ),
            (|it| drop(it.keys.pop()), "Fencing, create Secret demo-sa, create Secret etcd-restore-r"),
        ],
    );
}

#[test]
fn a_request_that_was_held_up_before_it_destroyed_anything_fails() {
    check(
        "Fencing",
        &[
            (|_| {}, "Fencing"),
            (|it| it.now += SignedDuration::from_hours(1), "Expired"),
            (
                |it| it.control_plane.as_mut().unwrap().machines.push(machine("new", "ControlPlane")),
                "MachinesChanged",
            ),
            (
                |it| (it.control_plane.as_mut().unwrap().machines, it.now) = (Vec::new(), Timestamp::MAX),
                "Booting",
            ),
        ],
    );
}

#[test]
fn a_host_that_comes_up_without_the_snapshot_is_destroyed() {
    check(
        "Booting",
        &[(|_| {}, "CleaningUp"), (|it| it.workload.as_mut().unwrap().cluster_id.clear(), "Aborting")],
    );
    check(
        "Aborting",
        &[(|_| {}, "Aborting"), (|it| it.control_plane.as_mut().unwrap().machines.clear(), "NotRestored")],
    );
}

#[test]
fn only_what_is_surely_stale_is_cleared() {
    check(
        "CleaningUp",
        &[
            (|_| {}, "Growing"),
            (
                |it| {
                    add_node(
                        it,
                        "old",
                        "True",
                        json!({"labels": {"node-role.kubernetes.io/control-plane": ""}}),
                    )
                },
                "CleaningUp, delete Node old",
            ),
            (|it| add_pod(it, "etcd-old", "old"), "CleaningUp"),
            (|it| add_pod(it, "cloud-controller-manager-a", ""), "Growing"),
            (|it| it.machines.push(machine("younger", "MachineSet")), "Growing, delete Machine younger"),
            (|it| it.machines.push(machine("of-a-pool", "MachinePool")), "Growing"),
        ],
    );
    for (ready, is_ours, minutes, expected) in [
        ("Unknown", true, 1, "Growing"),
        ("Unknown", true, 3, "Completed, delete Node w"),
        ("True", true, 3, "Completed"),
        ("Unknown", false, 3, "Completed"),
    ] {
        let mut observed = Observed { now: NOW + SignedDuration::from_mins(minutes), ..observed("Growing") };
        add_node(
            &mut observed,
            "w",
            ready,
            if is_ours { json!({"annotations": {annotation::MACHINE: "w"}}) } else { json!({}) },
        );
        assert_eq!(summary(&observed), expected);
    }
}
