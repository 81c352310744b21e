//! Tests of the MachinePool planner, on snapshots of what a reconcile reads.

mod deletion;
mod machines;
mod nodes;
mod status;

use capstan_api::conditions::{ConditionState, ConditionStatus, ObservedAt};
use capstan_api::contract::{Contract, ContractFields, LookupError};
use capstan_api::names::{annotation, finalizer, label, taint};
use capstan_api::{Key, Kind, MachinePoolPhase as Phase, NodeRef, ObjectMeta, Owner, SignedDuration, Time};
use capstan_runtime::{Outcome, Verb, WaitingFor};
use capstan_workload::Cause;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::plan::plan;
use super::*;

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

fn host(name: &str) -> ExternalLookup<InfraMachine> {
    let metadata = json!({"name": name, "labels": {label::POOL_NAME: "pool"}});
    ExternalLookup::example(
        "Host",
        Contract::V1Beta2,
        json!({"metadata": metadata, "spec": {"providerID": name}}),
    )
}

fn absent<R>(kind: &'static str) -> ExternalLookup<R> {
    ExternalLookup::Absent(Kind::new("example.com", "v1", kind, "examples"), Key::new("default", "a"))
}

fn found_mut<R: ContractFields>(lookup: &mut ExternalLookup<R>) -> &mut ExternalObject<R> {
    let ExternalLookup::Found(found) = lookup else { panic!("not found") };
    found
}

fn delete(metadata: &mut ObjectMeta) {
    metadata.deletion_timestamp = Some(Time(ago(600)));
}

fn writes(plan: &Plan<MachinePool>) -> Vec<String> {
    crate::fixtures::described(plan)
}

fn condition(plan: &Plan<MachinePool>, r#type: &str) -> ConditionState {
    plan.object.status.conditions.state(r#type)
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
            bootstrap: Some(ExternalLookup::example("Config", Contract::V1Beta1, config)),
            infrastructure: ExternalLookup::example("Group", Contract::V1Beta1, group),
            infra_machines: Vec::new(),
            cluster_machines: Vec::new(),
            unlisted_hosts: BTreeMap::new(),
            cluster_pools: Vec::new(),
            nodes: Ok(vec![node("a"), node("b")]),
            remediation_readiness: None,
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
            machine.status.node_ref = Some(NodeRef { name: machine.metadata.name().to_owned() });
            for r#type in ["Ready", "Available", "UpToDate"] {
                machine.status.conditions.set(
                    r#type,
                    ConditionState::yes(r#type),
                    ObservedAt::new(&machine.metadata, NOW),
                );
            }
        }
        observed.step();
        observed
    }

    /// Plans a reconcile, and applies the changes to the pool, the patches and the new Machines as the API server
    /// would.
    fn step(&mut self) -> Plan<MachinePool> {
        let plan = plan(self);
        for write in plan.writes() {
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

    fn group(&mut self) -> &mut ExternalObject<InfraMachinePool> {
        found_mut(&mut self.infrastructure)
    }

    fn config(&mut self) -> &mut ExternalObject<BootstrapConfig> {
        found_mut(self.bootstrap.as_mut().unwrap())
    }

    fn node(&mut self, index: usize) -> &mut Node {
        Arc::make_mut(&mut self.nodes.as_mut().unwrap()[index])
    }

    fn list(&mut self, is_ready: bool, ids: &[&str], replicas: i32) {
        let fields = &mut self.group().fields;
        (fields.is_ready, fields.replicas) = (is_ready, Some(replicas));
        fields.provider_ids = ids.iter().map(ToString::to_string).collect();
    }

    fn disconnect(&mut self, cause: Cause, seconds: i64) {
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
        if let Value::Object(fields) = target {
            fields.retain(|_, value| !value.is_null());
        }
    }
    let mut value = json!(target);
    merge(&mut value, changes);
    *target = serde_json::from_value(value).unwrap();
}

type Change = fn(&mut Observed);
