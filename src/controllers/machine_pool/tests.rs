use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::plan::plan;
use super::*;
use crate::api::conditions::{Stamp, Truth, Verdict};
use crate::api::names::{annotation, finalizer, label, taint};
use crate::api::{Key, Kind, MachinePoolPhase as Phase, ObjectMeta, SignedDuration, Time};
use crate::contract::{Contract, Role, Unusable};
use crate::runtime::{Outcome, Owner, Verb, WaitingFor};
use crate::workload::Cause;

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn ago(seconds: i64) -> Timestamp {
    NOW - SignedDuration::from_secs(seconds)
}

fn object<T: DeserializeOwned>(name: &str, mut fields: Value) -> Arc<T> {
    fields["metadata"] =
        json!({"name": name, "namespace": "default", "uid": name, "resourceVersion": "1", "generation": 1});
    Arc::new(serde_json::from_value(fields).unwrap())
}

fn pool(name: &str) -> Arc<MachinePool> {
    let reference = |kind| json!({"apiGroup": "example.com", "kind": kind, "name": "a"});
    let template = json!({"spec": {
        "version": "v1.34.3",
        "bootstrap": {"configRef": reference("Config")},
        "infrastructureRef": reference("Group"),
    }});
    object(name, json!({"spec": {"clusterName": "demo", "replicas": 2, "template": template}}))
}

/// A Ready Node that has just joined. Its provider ID is its name.
fn node(name: &str) -> Arc<Node> {
    let spec = json!({"providerID": name, "taints": [{"key": taint::UNINITIALIZED, "effect": "NoSchedule"}]});
    let conditions = json!([{"type": "Ready", "status": "True", "lastTransitionTime": Time(ago(60))}]);
    object(
        name,
        json!({"spec": spec, "status": {"conditions": conditions, "nodeInfo": {"kubeletVersion": "v1.34.3"}}}),
    )
}

fn host(name: &str) -> Referent<InfraMachine> {
    let metadata = json!({"name": name, "labels": {label::POOL_NAME: "pool"}});
    Referent::example("Host", Contract::V1Beta2, json!({"metadata": metadata, "spec": {"providerID": name}}))
}

fn absent<R>(kind: &'static str) -> Referent<R> {
    Referent::Absent(Kind::new("example.com", "v1", kind, "examples"), Key::new("default", "a"))
}

fn provided<R: Role>(referent: &mut Referent<R>) -> &mut Provided<R> {
    let Referent::Found(provided) = referent else { panic!("not found") };
    provided
}

fn delete(metadata: &mut ObjectMeta) {
    metadata.deletion_timestamp = Some(Time(ago(600)));
}

fn writes(plan: &Plan<MachinePool>) -> Vec<String> {
    plan.writes.iter().map(ToString::to_string).collect()
}

fn verdict(plan: &Plan<MachinePool>, r#type: &str) -> Verdict {
    plan.object.status.conditions.verdict(r#type)
}

/// Replicas, ready, available and up to date.
fn counts(plan: &Plan<MachinePool>) -> [i32; 4] {
    let status = &plan.object.status;
    [status.replicas, status.ready_replicas, status.available_replicas, status.up_to_date_replicas]
        .map(Option::unwrap)
}

impl Observed {
    /// A new pool of two, whose provider lists hosts `a` and `b`.
    fn fresh() -> Self {
        let config = json!({"status": {"ready": true, "dataSecretName": "data"}});
        let group = json!({"spec": {"providerIDList": ["b", "a"]}, "status": {"ready": true, "replicas": 2}});
        Self {
            pool: pool("pool"),
            cluster: Some(object("demo", json!({}))),
            bootstrap: Some(Referent::example("Config", Contract::V1Beta1, config)),
            infrastructure: Referent::example("Group", Contract::V1Beta1, group),
            infra_machines: Vec::new(),
            cluster_machines: Vec::new(),
            unlisted_hosts: BTreeMap::new(),
            cluster_pools: Vec::new(),
            nodes: Ok(vec![node("a"), node("b")]),
            grace_period: Duration::from_secs(300),
            now: NOW,
        }
    }

    fn running() -> Self {
        let mut observed = Self::fresh();
        observed.step();
        observed
    }

    /// With a Ready Machine for each host.
    fn running_with_machines() -> Self {
        let mut observed = Self::fresh();
        observed.group().fields.machine_kind = Some("Host".into());
        observed.infra_machines = vec![host("a"), host("b")];
        observed.step();
        for machine in observed.cluster_machines.iter_mut().map(Arc::make_mut) {
            machine.spec.provider_id = machine.metadata.name.clone();
            for r#type in ["Ready", "Available", "UpToDate"] {
                machine.status.conditions.set(
                    r#type,
                    Verdict::yes(r#type),
                    Stamp::new(&machine.metadata, NOW),
                );
            }
        }
        observed.step();
        observed
    }

    /// Plans, and plays the API server's part for the pool, for patches and for new Machines.
    fn step(&mut self) -> Plan<MachinePool> {
        let plan = plan(self);
        for write in &plan.writes {
            let named = |node: &&mut Arc<Node>| node.metadata.name() == write.key.name;
            match (&write.verb, &*write.kind.name) {
                (Verb::Patch { body, .. }, "Node") => {
                    patch(Arc::make_mut(self.nodes.iter_mut().flatten().find(named).unwrap()), body);
                }
                (Verb::Patch { body, .. }, "Config") => patch(&mut self.config().metadata, &body["metadata"]),
                (Verb::Patch { body, .. }, "Group") => patch(&mut self.group().metadata, &body["metadata"]),
                (Verb::Apply { body, uid: None, .. }, _) => {
                    self.cluster_machines.push(serde_json::from_value(body.clone()).unwrap())
                }
                _ => {}
            }
        }
        self.pool = Arc::new(plan.object.clone());
        plan
    }

    fn pool(&mut self) -> &mut MachinePool {
        Arc::make_mut(&mut self.pool)
    }

    fn group(&mut self) -> &mut Provided<InfraMachinePool> {
        provided(&mut self.infrastructure)
    }

    fn config(&mut self) -> &mut Provided<BootstrapConfig> {
        provided(self.bootstrap.as_mut().unwrap())
    }

    fn node(&mut self, index: usize) -> &mut Node {
        Arc::make_mut(&mut self.nodes.as_mut().unwrap()[index])
    }

    fn list(&mut self, is_ready: bool, ids: &[&str], replicas: i32) {
        let fields = &mut self.group().fields;
        (fields.is_ready, fields.replicas) = (is_ready, Some(replicas));
        fields.provider_ids = ids.iter().map(ToString::to_string).collect();
    }

    fn cut_off(&mut self, cause: Cause, seconds: i64) {
        self.nodes = Err(Outage { cause, message: "No answer".into(), since: ago(seconds) });
    }

    /// Being deleted, with its infrastructure gone.
    fn emptied() -> Self {
        let mut observed = Self::running();
        delete(&mut observed.pool().metadata);
        observed.infrastructure = absent("Group");
        observed
    }
}

fn patch<T: serde::Serialize + DeserializeOwned>(target: &mut T, changes: &Value) {
    fn merge(target: &mut Value, changes: &Value) {
        let Some(changes) = changes.as_object() else { return *target = changes.clone() };
        changes.iter().for_each(|(key, change)| merge(&mut target[key], change));
        target.as_object_mut().map(|fields| fields.retain(|_, value| !value.is_null()));
    }
    let mut value = json!(target);
    merge(&mut value, changes);
    *target = serde_json::from_value(value).unwrap();
}

type Change = fn(&mut Observed);

#[test]
fn one_pass_takes_a_pool_up_and_the_next_plans_nothing() {
    let mut observed = Observed::fresh();
    let first = observed.step();
    assert_eq!(writes(&first), ["patch Config a", "patch Group a", "patch Node a", "patch Node b"]);
    assert_eq!((counts(&first), &first.outcome), ([2; 4], &Outcome::Done));
    let pool = &first.object;
    assert!(pool.metadata.has_finalizer(finalizer::MACHINE_POOL));
    assert_eq!(pool.spec.provider_id_list, ["a", "b"]);
    assert_eq!(pool.spec.template.spec.bootstrap.data_secret_name.as_deref(), Some("data"));
    assert_eq!(pool.status.phase, Some(Phase::Running));
    assert!(pool.status.deprecated.v1beta1.common.conditions.is_true("Ready"));
    assert_eq!(observed.node(0).spec.taints, []);
    assert_eq!(observed.node(0).metadata.annotation(annotation::OWNER_NAME), Some("pool"));

    observed.now = ago(-3600);
    observed.list(true, &["a", "b", "a", ""], 2);
    assert_eq!(plan(&observed), Plan::new(&*observed.pool));
}

#[test]
fn only_a_ready_pools_list_retires_nodes() {
    let cases: [(&str, Change, &[&str], &[&str]); 11] = [
        ("ready", |o| o.list(true, &["a"], 1), &["a"], &["delete Node b"]),
        ("scaled to zero", |o| o.list(true, &[], 0), &[], &["delete Node a", "delete Node b"]),
        ("unready", |o| o.list(false, &["a", "c"], 2), &["a", "b", "c"], &[]),
        ("empty by mistake", |o| o.list(true, &[], 2), &["a", "b"], &[]),
        ("no infrastructure", |o| o.infrastructure = absent("Group"), &["a", "b"], &[]),
        (
            "readiness is for an earlier list",
            |o| {
                o.list(true, &["a"], 1);
                o.group().is_status_behind = true
            },
            &["a", "b"],
            &[],
        ),
        (
            "the name is reused",
            |o| {
                o.list(true, &["a"], 1);
                o.node(1).spec.provider_id = "z".into();
                o.node(1).metadata.uid = Some("new".into())
            },
            &["a"],
            &[],
        ),
        (
            "another pool's",
            |o| {
                o.list(true, &["a"], 1);
                o.node(1).metadata.set_annotation(annotation::OWNER_NAME, "other")
            },
            &["a"],
            &[],
        ),
        (
            "a lone Machine's",
            |o| {
                o.list(true, &["a"], 1);
                o.node(1).metadata.annotations = Some([(annotation::MACHINE.into(), "m".into())].into())
            },
            &["a"],
            &[],
        ),
        (
            "dropped during an outage",
            |o| {
                o.list(true, &["a"], 1);
                o.pool().spec.provider_id_list = vec!["a".into()]
            },
            &["a"],
            &["delete Node b"],
        ),
        (
            "dropped earlier, unready now",
            |o| {
                o.list(false, &["a"], 1);
                o.pool().spec.provider_id_list = vec!["a".into()]
            },
            &["a"],
            &[],
        ),
    ];
    for (name, change, ids, expected) in cases {
        let mut observed = Observed::running();
        change(&mut observed);
        let plan = plan(&observed);
        assert_eq!(plan.object.spec.provider_id_list, ids, "{name}");
        assert_eq!(writes(&plan), expected, "{name}");
    }
}

#[test]
fn a_listed_node_gets_its_taints_while_the_pool_is_unready() {
    let mut observed = Observed::fresh();
    observed.list(false, &["a"], 2);
    observed.pool().spec.template.spec.taints =
        serde_json::from_value(json!([{"key": "gpu", "effect": "NoSchedule", "propagation": "Always"}]))
            .unwrap();
    assert_eq!(observed.step().waiting_for(), Some(WaitingFor::Infrastructure));
    assert_eq!(json!(observed.node(0).spec.taints), json!([{"key": "gpu", "effect": "NoSchedule"}]));
    assert_eq!(observed.node(1).spec.taints[0].key, taint::UNINITIALIZED);
}

#[test]
fn status_follows_the_hosts() {
    fn scale_externally(observed: &mut Observed, manager: &str) {
        observed.pool().metadata.set_annotation(annotation::REPLICAS_MANAGED_BY, manager);
        observed.pool().spec.replicas = Some(5);
    }
    const TYPES: [&str; 6] =
        ["Available", "MachinesReady", "MachinesUpToDate", "RollingOut", "ScalingUp", "ScalingDown"];
    // The last column has the first letter of each condition's status.
    let cases: [(&str, Change, [i32; 4], Phase, &str); 13] = [
        ("at rest", |_| {}, [2, 2, 2, 2], Phase::Running, "TTTFFF"),
        ("asked for more", |o| o.pool().spec.replicas = Some(3), [2, 2, 2, 2], Phase::ScalingUp, "FTTFTF"),
        ("asked for fewer", |o| o.pool().spec.replicas = Some(1), [2, 2, 2, 2], Phase::ScalingDown, "TTTFFT"),
        (
            "a host has no Node",
            |o| o.list(true, &["a", "b", "c"], 3),
            [3, 2, 2, 2],
            Phase::ScalingDown,
            "TUUFFT",
        ),
        ("a host has no ID", |o| o.list(true, &["a"], 2), [2, 1, 1, 1], Phase::ScalingUp, "FUUFFF"),
        (
            "a Node is down",
            |o| o.node(0).status.conditions[0].status = Truth::False,
            [2, 1, 1, 2],
            Phase::ScalingUp,
            "FFTFFF",
        ),
        (
            "too young",
            |o| o.pool().spec.template.spec.min_ready_seconds = Some(90),
            [2, 2, 0, 2],
            Phase::Running,
            "FTTFFF",
        ),
        (
            "a new version",
            |o| o.pool().spec.template.spec.version = Some("v1.35.0".into()),
            [2, 2, 2, 0],
            Phase::Running,
            "TTFTFF",
        ),
        (
            "unready but serving",
            |o| o.list(false, &["a", "b"], 2),
            [2, 2, 2, 2],
            Phase::Provisioned,
            "TTTFFF",
        ),
        ("scaled externally", |o| scale_externally(o, ""), [2, 2, 2, 2], Phase::Scaling, "TTTFFF"),
        ("not scaled externally", |o| scale_externally(o, "false"), [2, 2, 2, 2], Phase::ScalingUp, "FTTFTF"),
        (
            "empty",
            |o| {
                o.list(true, &[], 0);
                o.pool().spec.replicas = Some(0)
            },
            [0; 4],
            Phase::Running,
            "TTTFFF",
        ),
        ("long cut off", |o| o.cut_off(Cause::Unreachable, 301), [2, 0, 0, 0], Phase::ScalingUp, "UUUFFF"),
    ];
    for (name, change, expected, phase, statuses) in cases {
        let mut observed = Observed::running();
        change(&mut observed);
        let plan = plan(&observed);
        let found = TYPES.map(|r#type| format!("{:?}", verdict(&plan, r#type).status).remove(0));
        assert_eq!(String::from_iter(found), statuses, "{name}");
        assert_eq!((counts(&plan), plan.object.status.phase), (expected, Some(phase)), "{name}");
    }
}

#[test]
fn a_young_node_wakes_the_pool_when_it_becomes_available() {
    let mut observed = Observed::running();
    observed.pool().spec.template.spec.min_ready_seconds = Some(90);
    assert_eq!(plan(&observed).wake_at, Some(ago(-30)));
}

#[test]
fn a_managed_services_choice_of_patch_release_is_up_to_date() {
    for (wanted, running, is_current) in [
        ("v1.34.0", "v1.34.3-eks-113cf36", true),
        ("1.34", "v1.34.3+rke2r1", true),
        ("v1.34.4", "v1.34.3", false),
        ("v1.33.9", "v1.34.3", false),
        ("latest", "v1.34.3", true),
    ] {
        let mut observed = Observed::running();
        observed.pool().spec.template.spec.version = Some(wanted.into());
        observed.list(true, &["a"], 1);
        observed.node(0).status.node_info.as_mut().unwrap().kubelet_version = running.into();
        assert_eq!(verdict(&plan(&observed), "MachinesUpToDate").is_true(), is_current, "{wanted}");
    }
}

#[test]
fn a_short_outage_changes_nothing_and_vouches_for_no_new_generation() {
    let mut observed = Observed::running();
    observed.cut_off(Cause::Unreachable, 10);
    let held = plan(&observed);
    assert_eq!(held.object, *observed.pool);
    assert_eq!((held.waiting_for(), held.wake_at), (Some(WaitingFor::WorkloadCluster), Some(ago(-290))));

    observed.pool().metadata.generation = Some(2);
    assert_eq!(plan(&observed).object.status.observed_generation, Some(1));
}

#[test]
fn a_missing_count_becomes_one_or_keeps_the_running_size() {
    for (mut observed, expected) in [(Observed::fresh(), 1), (Observed::running(), 2)] {
        observed.pool().spec.replicas = None;
        assert_eq!(plan(&observed).object.spec.replicas, Some(expected));
    }
}

#[test]
fn a_machine_is_born_complete() {
    let mut observed = Observed::fresh();
    observed.pool().spec.template.metadata.labels = [("team".into(), "red".into())].into();
    observed.pool().spec.template.spec.min_ready_seconds = Some(5);
    observed.group().fields.machine_kind = Some("Host".into());
    observed.infra_machines = vec![host("a"), host("leaving"), host("foreign")];
    delete(&mut provided(&mut observed.infra_machines[1]).metadata);
    provided(&mut observed.infra_machines[2]).metadata.set_label(label::POOL_NAME, "other");
    observed.step();
    let owner = json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachinePool", "name": "pool", "uid": "pool",
        "controller": true, "blockOwnerDeletion": true,
    });
    let labels = json!({"team": "red", label::CLUSTER_NAME: "demo", label::POOL_NAME: "pool"});
    assert_eq!(
        json!(observed.cluster_machines),
        json!([{
            "metadata": {
                "name": "a", "namespace": "default", "labels": labels,
                "finalizers": [finalizer::MACHINE], "ownerReferences": [owner],
            },
            "spec": {
                "clusterName": "demo", "version": "v1.34.3", "minReadySeconds": 5,
                "bootstrap": {"dataSecretName": ""},
                "infrastructureRef": {"apiGroup": "example.com", "kind": "Host", "name": "a"},
            },
        }])
    );
}

#[test]
fn machines_are_made_and_retired_only_when_that_is_safe() {
    fn machine_b(observed: &mut Observed) -> &mut Machine {
        Arc::make_mut(&mut observed.cluster_machines[1])
    }
    fn drop_b(observed: &mut Observed, is_ready: bool, host: Referent<InfraMachine>) {
        observed.list(is_ready, &["a"], 1);
        observed.unlisted_hosts.insert("b".into(), host);
    }
    fn leaving() -> Referent<InfraMachine> {
        let mut host = host("b");
        delete(&mut provided(&mut host).metadata);
        host
    }
    let cases: [(&str, Change, &[&str]); 11] = [
        ("a new host", |o| o.infra_machines.push(host("c")), &["apply Machine c"]),
        (
            "under a deleted Cluster",
            |o| {
                o.infra_machines.push(host("c"));
                delete(&mut Arc::make_mut(o.cluster.as_mut().unwrap()).metadata)
            },
            &[],
        ),
        ("restored with no owner", |o| machine_b(o).metadata.owner_references = None, &[]),
        ("named otherwise", |o| machine_b(o).metadata.name = Some("old-b".into()), &[]),
        ("another's Machine has the host", |o| machine_b(o).metadata = pool("lone").metadata.clone(), &[]),
        (
            "unlisted, object gone",
            |o| drop_b(o, true, absent("Host")),
            &["confirm-absent Host a", "delete Machine b"],
        ),
        ("unlisted, object going", |o| drop_b(o, true, leaving()), &["delete Machine b"]),
        ("unlisted, object staying", |o| drop_b(o, true, host("b")), &["delete Node b"]),
        (
            "unlisted, object unreadable",
            |o| drop_b(o, true, Referent::Unusable(Unusable::unreadable("?".into()))),
            &["delete Node b"],
        ),
        ("unlisted by an unready pool", |o| drop_b(o, false, absent("Host")), &[]),
        (
            "already being deleted",
            |o| {
                drop_b(o, true, leaving());
                delete(&mut machine_b(o).metadata)
            },
            &[],
        ),
    ];
    for (name, change, expected) in cases {
        let mut observed = Observed::running_with_machines();
        change(&mut observed);
        let mut plan = plan(&observed);
        // The writer skips these unless they change something.
        plan.writes.retain(|write| !matches!(write.verb, Verb::Apply { uid: Some(_), .. }));
        assert_eq!(writes(&plan), expected, "{name}");
    }
}

#[test]
fn a_machine_that_is_being_deleted_is_a_replica_and_nothing_more() {
    let mut observed = Observed::running_with_machines();
    assert_eq!(counts(&plan(&observed)), [2; 4]);
    observed.pool().spec.replicas = Some(1);
    observed.list(true, &["a"], 1);
    delete(&mut Arc::make_mut(&mut observed.cluster_machines[1]).metadata);
    let plan = plan(&observed);
    assert_eq!((counts(&plan), &plan.object.status.phase), ([2, 1, 1, 1], &Some(Phase::ScalingDown)));
    assert!(!verdict(&plan, "RollingOut").is_true());
}

#[test]
fn an_outage_leaves_machines_their_versions() {
    let mut observed = Observed::running_with_machines();
    let before = plan(&observed).writes;
    observed.cut_off(Cause::Unreachable, 1000);
    assert_eq!(plan(&observed).writes, before);
}

#[test]
fn pools_share_a_bootstrap_object() {
    let owners = |observed: &mut Observed| -> Vec<(String, bool)> {
        let owners = observed.config().metadata.owners().iter();
        owners.map(|owner| (owner.name.clone(), owner.controller == Some(true))).collect()
    };
    let mut second = Observed::fresh();
    Owner::of(&*pool("first")).controlling().add_to(&mut second.config().metadata);
    second.config().metadata.set_label(label::CLUSTER_NAME, "elsewhere");
    assert_eq!(second.step().outcome, Outcome::Done);
    assert_eq!(owners(&mut second), [("first".into(), true), ("pool".into(), false)]);
    assert_eq!(second.config().metadata.label(label::CLUSTER_NAME), Some("elsewhere"));

    // An heir that has not got round to owning it is given control.
    let mut first = Observed::emptied();
    first.cluster_pools = vec![first.pool.clone(), pool("paused")];
    assert!(!first.step().object.metadata.has_finalizer(finalizer::MACHINE_POOL));
    assert_eq!(owners(&mut first), [("paused".into(), true)]);
}

#[test]
fn deletion_goes_in_order_and_ends_without_the_cluster() {
    fn no_config(observed: &mut Observed) {
        observed.bootstrap = Some(absent("Config"));
    }
    fn after(observed: &mut Observed, cause: Cause, seconds: i64) {
        no_config(observed);
        observed.cut_off(cause, 0);
        observed.step();
        observed.now = ago(-seconds);
    }
    const GONE: &str = "confirm-absent Group a";
    const DONE: &str = "confirm-absent Config a";
    let cases: [(&str, Change, &[&str], Option<&str>); 11] = [
        (
            "the start",
            |o| {
                *o = Observed::running_with_machines();
                delete(&mut o.pool().metadata)
            },
            &["delete Group a", "delete Machine a", "delete Machine b"],
            Some("WaitingForInfrastructureDeletion"),
        ),
        (
            "Machines remain",
            |o| o.cluster_machines = Observed::running_with_machines().cluster_machines,
            &["delete Machine a", "delete Machine b"],
            Some("WaitingForMachinesDeletion"),
        ),
        (
            "no CRD",
            |o| o.infrastructure = Referent::Unusable(Unusable::unreadable("?".into())),
            &[],
            Some("WaitingForInfrastructureDeletion"),
        ),
        (
            "hosts gone",
            |_| {},
            &[GONE, "delete Node a", "delete Node b", "delete Config a"],
            Some("WaitingForBootstrapDeletion"),
        ),
        (
            "all gone",
            |o| {
                no_config(o);
                o.nodes = Ok(Vec::new())
            },
            &[GONE, DONE],
            None,
        ),
        (
            "no Cluster",
            |o| {
                no_config(o);
                o.cluster = None
            },
            &[GONE, "confirm-absent Cluster demo", DONE],
            None,
        ),
        (
            "the Cluster is going",
            |o| {
                no_config(o);
                delete(&mut Arc::make_mut(o.cluster.as_mut().unwrap()).metadata)
            },
            &[GONE, DONE],
            None,
        ),
        ("briefly unreachable", |o| after(o, Cause::Unreachable, 9), &[GONE], Some("DeletingNodes")),
        ("unreachable", |o| after(o, Cause::NoKubeconfig, 10), &[GONE, DONE], None),
        ("not tried since a restart", |o| after(o, Cause::Connecting, 60), &[GONE], Some("DeletingNodes")),
        (
            "no time limit",
            |o| {
                o.pool().spec.template.spec.deletion.node_deletion_timeout_seconds = Some(0);
                after(o, Cause::Unreachable, 9999)
            },
            &[GONE],
            Some("DeletingNodes"),
        ),
    ];
    for (name, change, expected, stage) in cases {
        let mut observed = Observed::emptied();
        change(&mut observed);
        let plan = plan(&observed);
        assert_eq!(writes(&plan), expected, "{name}");
        let is_held = plan.object.metadata.has_finalizer(finalizer::MACHINE_POOL);
        assert_eq!(is_held.then(|| verdict(&plan, "Deleting").reason).as_deref(), stage, "{name}");
        assert_eq!(verdict(&plan, "Available").status, Truth::False, "{name}");
        assert_eq!(plan.object.status.phase, Some(Phase::Deleting), "{name}");
    }
}
