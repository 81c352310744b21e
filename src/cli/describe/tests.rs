//! Tests of `capstan describe`, from a snapshot of objects to the printed text.

use std::sync::Arc;

use capstan_api::contract::{Contract, ContractFields, ExternalLookup, LookupError};
use capstan_api::names::{annotation, label};
use capstan_api::{Cluster, Key, ObjectMeta, Resource};
use console::measure_text_width as width;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::diagnose;
use super::gather::{External, Listing, MachineObjects, Snapshot};
use super::tree::Report;
use crate::cli::screen::{Layout, Printable};
use crate::cli::text;

const EARLIER: &str = "2026-01-01T11:56:40Z";

fn layout() -> Layout {
    Layout {
        now: "2026-01-01T12:00:00Z".parse().unwrap(),
        is_terminal: false,
        has_colour: false,
        columns: 80,
    }
}

fn report(snapshot: &Snapshot) -> Report {
    Report::new(&Key::new("default", "demo"), diagnose::cluster(snapshot))
}

fn shown(snapshot: &Snapshot) -> String {
    report(snapshot).page(layout()).lines(usize::MAX).join("\n")
}

fn condition(r#type: &str, status: &str, reason: &str, message: &str) -> Value {
    json!({"type": r#type, "status": status, "reason": reason, "message": message, "lastTransitionTime": EARLIER})
}

fn true_condition(r#type: &str) -> Value {
    condition(r#type, "True", r#type, "")
}

fn decode<T: DeserializeOwned>(object: Value) -> T {
    serde_json::from_value(object).unwrap()
}

fn reference(kind: &str, name: &str) -> Value {
    json!({"apiGroup": "example.com", "kind": kind, "name": name})
}

fn external<R: ContractFields>(kind: &'static str, name: &str, mut object: Value) -> External<R> {
    object["metadata"]["name"] = name.into();
    External {
        reference: decode(reference(kind, name)),
        lookup: ExternalLookup::example(kind, Contract::V1Beta2, object),
    }
}

fn with_message<R: ContractFields>(kind: &'static str, name: &str, condition: Value) -> External<R> {
    external(kind, name, json!({"status": {"conditions": [condition]}}))
}

fn machine_objects<R: ContractFields>(
    kind: &'static str,
    name: &str,
    bootstrap: Value,
    infrastructure: Value,
) -> MachineObjects<R> {
    MachineObjects {
        bootstrap: Some(with_message("KubeadmConfig", name, bootstrap)),
        infrastructure: with_message(kind, name, infrastructure),
    }
}

fn machine_spec(name: &str) -> Value {
    json!({"clusterName": "demo", "version": "v1.34.3", "bootstrap": {}, "infrastructureRef": reference("Host", name)})
}

impl Snapshot {
    /// Three control-plane Machines, and a pool of `workers`.
    fn healthy(workers: usize) -> Self {
        let cluster = json!({
            "metadata": {"name": "demo", "generation": 1},
            "spec": {},
            "status": {
                "observedGeneration": 1,
                "initialization": {"infrastructureProvisioned": true, "controlPlaneInitialized": true},
                "conditions": [true_condition("Available")],
            },
        });
        let control_plane = json!({
            "spec": {"replicas": 3, "version": "v1.34.3"},
            "status": {"readyReplicas": 3, "conditions": [true_condition("Available")]},
        });
        let pool = json!({
            "metadata": {"name": "workers"},
            "spec": {"clusterName": "demo", "replicas": workers, "template": {"spec": machine_spec("workers")}},
            "status": {"readyReplicas": workers, "conditions": [true_condition("Available")]},
        });
        let machine = |name: String, labels: Value| {
            let (metadata, status) =
                (json!({"name": name, "labels": labels}), json!({"conditions": [true_condition("Ready")]}));
            (decode(json!({"metadata": metadata, "spec": machine_spec(&name), "status": status})), None)
        };
        let machines =
            (0..3).map(|index| machine(format!("cp-{index}"), json!({label::CONTROL_PLANE: ""}))).chain(
                (0..workers).map(|index| machine(format!("w-{index}"), json!({label::POOL_NAME: "workers"}))),
            );
        let pool_objects =
            machine_objects("HostGroup", "workers", true_condition("Ready"), true_condition("Ready"));
        Self {
            cluster: decode(cluster),
            infrastructure: Some(with_message("Network", "demo", true_condition("Ready"))),
            control_plane: Some(external("ControlPlane", "demo", control_plane)),
            deployments: Listing { objects: Vec::new(), unusable: Vec::new() },
            sets: Listing { objects: Vec::new(), unusable: Vec::new() },
            pools: Listing { objects: vec![(decode(pool), pool_objects)], unusable: Vec::new() },
            machines: Listing { objects: machines.collect(), unusable: Vec::new() },
        }
    }

    fn edit_cluster(&mut self) -> &mut Cluster {
        Arc::make_mut(&mut self.cluster)
    }

    /// Makes a Machine unready, with the condition `reported` on its infrastructure object.
    fn fail_machine(&mut self, index: usize, reported: Value) {
        let (machine, objects_of_machine) = &mut self.machines.objects[index];
        let name = machine.metadata.name.clone().unwrap();
        Arc::make_mut(machine).status.conditions =
            decode(json!([condition("Ready", "False", "NotReady", "* a copy")]));
        *objects_of_machine = Some(machine_objects("Host", &name, true_condition("Ready"), reported));
        self.edit_cluster().status.conditions =
            decode(json!([condition("Available", "False", "NotAvailable", "* a copy")]));
    }
}

#[test]
fn healthy_machines_share_a_row_for_each_version() {
    let mut snapshot = Snapshot::healthy(2_000);
    Arc::make_mut(&mut snapshot.machines.objects[9].0).spec.version = Some("v1.33.0".to_owned());
    Arc::make_mut(&mut snapshot.machines.objects[10].0).metadata.labels = None;
    insta::assert_snapshot!(shown(&snapshot));
}

#[test]
fn the_deepest_cause_is_given_once_however_many_have_it() {
    let mut snapshot = Snapshot::healthy(2_000);
    snapshot.fail_machine(1, condition("Ready", "False", "InstanceStopped", "The instance was stopped"));
    for index in 3..1_503 {
        snapshot.fail_machine(
            index,
            condition("Ready", "False", "NoCapacity", &format!("Request r-{index:08} exceeds the quota")),
        );
    }
    insta::assert_snapshot!(shown(&snapshot));
}

#[test]
fn a_different_problem_on_every_machine_stays_short() {
    let mut snapshot = Snapshot::healthy(2_000);
    (3..2_003).for_each(|index| {
        snapshot.fail_machine(index, condition("Ready", "False", &format!("Error{index}"), "It broke"))
    });
    let text = shown(&snapshot);
    assert!(
        text.lines().count() < 50 && text.contains("and 1992 more\n") && text.contains("and 1995 more ("),
        "{text}"
    );
    let page = report(&snapshot).page(layout()).lines(23);
    assert!(page.len() == 23 && page.contains(&"Blocking:".to_owned()), "{page:#?}");
}

#[test]
fn later_stages_that_wait_for_the_infrastructure_are_not_causes() {
    let mut snapshot = Snapshot::healthy(0);
    let waiting = |r#type| condition(r#type, "False", "Waiting", "Waiting for the infrastructure");
    snapshot.machines.objects.clear();
    snapshot.edit_cluster().status = decode(json!({"conditions": [waiting("Available")]}));
    snapshot.infrastructure =
        Some(with_message("Network", "demo", condition("Ready", "False", "VpcFailed", "No VPC is left")));
    snapshot.control_plane = Some(with_message("ControlPlane", "demo", waiting("Available")));
    snapshot.pools.objects[0].1 = machine_objects("HostGroup", "workers", waiting("Ready"), waiting("Ready"));
    insta::assert_snapshot!(shown(&snapshot));

    let hosted = json!({"status": {"externalManagedControlPlane": true, "conditions": [waiting("Ready")]}});
    snapshot.control_plane = Some(external("Hosted", "demo", hosted));
    let kinds: Vec<String> = report(&snapshot).blocking.into_iter().map(|blocker| blocker.kind).collect();
    assert_eq!(kinds, ["Network", "Hosted"]);
}

#[test]
fn a_deployment_holds_the_machines_of_all_its_sets_and_says_why_some_are_missing() {
    let mut snapshot = Snapshot::healthy(5);
    snapshot.pools.objects.clear();
    let owners =
        |uid: &str| json!([{"apiVersion": "v1", "kind": "K", "name": uid, "uid": uid, "controller": true}]);
    let group = |name: &str, owners: Value, ready: i32, conditions: Value| {
        json!({
            "metadata": {"name": name, "uid": name, "ownerReferences": owners},
            "spec": {"clusterName": "demo", "replicas": 3, "selector": {}, "template": {"spec": machine_spec(name)}},
            "status": {"readyReplicas": ready, "conditions": conditions},
        })
    };
    let short = json!([
        condition("Available", "False", "NotAvailable", "2 of the 3 Machines required are available"),
        condition("ScalingUp", "True", "ScalingUp", "ControlPlane demo is being upgraded"),
    ]);
    snapshot.deployments.objects.push((decode(group("web", json!([]), 2, short)), ()));
    for (name, owners, ready) in
        [("web-1", owners("web"), 1), ("web-2", owners("web"), 1), ("lone", json!([]), 3)]
    {
        snapshot
            .sets
            .objects
            .push((decode(group(name, owners, ready, json!([true_condition("MachinesReady")]))), ()));
    }
    for ((machine, _), set) in
        snapshot.machines.objects[3..].iter_mut().zip(["web-1", "web-2", "lone", "lone", "lone"])
    {
        Arc::make_mut(machine).metadata.owner_references = decode(owners(set));
    }
    insta::assert_snapshot!(shown(&snapshot));
}

#[test]
fn a_lost_connection_is_one_cause() {
    let mut snapshot = Snapshot::healthy(4);
    for (machine, _) in &mut snapshot.machines.objects {
        let down = |r#type| condition(r#type, "Unknown", "ConnectionDown", "The cluster cannot be reached");
        Arc::make_mut(machine).status.conditions = decode(json!([down("Ready"), down("NodeHealthy")]));
    }
    let probe = condition("RemoteConnectionProbe", "False", "ProbeFailed", "connection refused");
    snapshot.edit_cluster().status.conditions =
        decode(json!([condition("Available", "False", "NotAvailable", ""), probe]));
    insta::assert_snapshot!(shown(&snapshot));
}

#[test]
fn what_is_missing_unreadable_paused_or_stale_is_said() {
    let mut snapshot = Snapshot::healthy(2);
    snapshot.edit_cluster().metadata.generation = Some(2);
    snapshot.infrastructure.as_mut().unwrap().lookup =
        ExternalLookup::Unusable(LookupError::not_installed("example.com", "Network"));
    snapshot.control_plane.as_mut().unwrap().lookup = ExternalLookup::Absent(Cluster::KIND, Key::new("", ""));
    snapshot.pools = Listing {
        objects: Vec::new(),
        unusable: vec![(ObjectMeta::default(), LookupError::unreadable("Forbidden".into()))],
    };
    Arc::make_mut(&mut snapshot.machines.objects[3].0).metadata.annotations =
        decode(json!({annotation::PAUSED: ""}));
    insta::assert_snapshot!(shown(&snapshot));
}

#[test]
fn a_paused_cluster_explains_its_stale_status() {
    let mut snapshot = Snapshot::healthy(2);
    let cluster = snapshot.edit_cluster();
    (cluster.spec.paused, cluster.metadata.generation) = (Some(true), Some(2));
    insta::assert_snapshot!(shown(&snapshot));
}

#[test]
fn a_deletion_is_blocked_by_the_deepest_object_that_is_being_deleted() {
    let mut snapshot = Snapshot::healthy(1);
    snapshot.fail_machine(3, true_condition("Ready"));
    let since = || decode(EARLIER.into());
    snapshot.edit_cluster().metadata.deletion_timestamp = since();
    Arc::make_mut(&mut snapshot.pools.objects[0].0).metadata.deletion_timestamp = since();
    let (machine, machine_objects) = &mut snapshot.machines.objects[3];
    Arc::make_mut(machine).metadata.deletion_timestamp = since();
    let host = json!({"metadata": {"deletionTimestamp": EARLIER, "finalizers": ["example.com/host"]}});
    machine_objects.as_mut().unwrap().infrastructure = external("Host", "w-0", host);
    insta::assert_snapshot!(shown(&snapshot));
}

#[test]
fn text_from_objects_stays_text() {
    let mut snapshot = Snapshot::healthy(1);
    let message = format!(
        "\x1b[2Jred\x07\u{9b}1m\u{202e}\r\n\tsecond\rline\n{}\n{}",
        "容量".repeat(30),
        "word ".repeat(300)
    );
    snapshot.fail_machine(3, condition("Ready", "False", "Broken", &message));
    Arc::make_mut(&mut snapshot.machines.objects[3].0).spec.version = Some("版本\n\x1b[1m".to_owned());
    let text = shown(&snapshot);
    assert!(text.split_once("Blocking:").unwrap().1.lines().all(|line| width(line) <= 80));
    insta::assert_snapshot!(text);

    let json = text::sanitize_json(&serde_json::to_string(&report(&snapshot)).unwrap());
    assert!(!json.contains(|letter: char| letter.is_control() || letter == '\u{202e}'));
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["blocking"][0]["message"], message);
}

#[test]
fn colour_changes_nothing_else() {
    let mut snapshot = Snapshot::healthy(2);
    snapshot.fail_machine(3, condition("Ready", "False", "Broken", "It broke"));
    let coloured =
        report(&snapshot).page(Layout { has_colour: true, ..layout() }).lines(usize::MAX).join("\n");
    assert!(coloured.contains("\x1b[32mReady") && coloured.contains("\x1b[31mNotReady"));
    assert_eq!(console::strip_ansi_codes(&coloured), shown(&snapshot));
}

#[test]
fn the_json_keeps_its_shape() {
    let mut snapshot = Snapshot::healthy(1);
    snapshot.machines.objects.drain(..3);
    snapshot.fail_machine(0, condition("Ready", "False", "Broken", "It broke"));
    insta::assert_snapshot!(serde_json::to_string_pretty(&report(&snapshot)).unwrap());
}

fn blocking(snapshot: &Snapshot) -> String {
    json!(report(snapshot).blocking).to_string()
}

#[test]
fn an_owners_refusal_to_remediate_is_given_in_its_words() {
    let mut snapshot = Snapshot::healthy(1);
    snapshot.fail_machine(0, condition("Ready", "False", "Stopped", "The host is off"));
    Arc::make_mut(&mut snapshot.machines.objects[0].0).status.conditions = decode(json!([
        condition("Ready", "False", "NotReady", "* a copy"),
        condition("HealthCheckSucceeded", "False", "UnhealthyNode", "Ready is False"),
        condition("OwnerRemediated", "False", "CannotBeRemediated", "It would lose quorum"),
    ]));
    assert!(blocking(&snapshot).contains("It would lose quorum"), "{}", blocking(&snapshot));
}

#[test]
fn a_new_cluster_that_cannot_be_read_says_why_once_a_control_plane_host_is_up() {
    const CAUSE: &str = "The TLS handshake with the cluster fails: invalid peer certificate: UnknownIssuer";
    for has_host in [false, true] {
        let mut snapshot = Snapshot::healthy(0);
        snapshot.control_plane =
            Some(with_message("ControlPlane", "demo", condition("Available", "False", "NotAvailable", "")));
        let status = &mut snapshot.edit_cluster().status;
        status.initialization.control_plane_initialized = None;
        status.conditions =
            decode(json!([condition("RemoteConnectionProbe", "False", "ProbeFailed", CAUSE)]));
        let first = Arc::make_mut(&mut snapshot.machines.objects[0].0);
        first.status.initialization.infrastructure_provisioned = Some(has_host);
        assert_eq!(blocking(&snapshot).contains(CAUSE), has_host, "{}", blocking(&snapshot));
    }
}

#[test]
fn a_providers_failure_is_never_put_down_to_another_object() {
    let failure = json!({"failureMessage": "The quota is used up"});
    for status in [failure.clone(), json!({"deprecated": {"v1beta1": failure}})] {
        let failed = json!({"status": status});
        let mut with_failed_parent = Snapshot::healthy(0);
        with_failed_parent.fail_machine(0, condition("Ready", "False", "Booting", ""));
        with_failed_parent.control_plane = Some(external("ControlPlane", "demo", failed.clone()));

        let mut with_early_worker = Snapshot::healthy(1);
        with_early_worker.fail_machine(0, condition("Ready", "False", "Booting", ""));
        with_early_worker.edit_cluster().status.initialization.control_plane_initialized = None;
        with_early_worker.pools.objects[0].1.infrastructure = external("HostGroup", "workers", failed);

        for snapshot in [with_failed_parent, with_early_worker] {
            assert!(blocking(&snapshot).contains("The quota is used up"), "{}", blocking(&snapshot));
        }
    }
}
