//! A model of the management cluster's API server, and of the runtime that carries out the planner's plans.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::conditions::{ConditionState, ObservedAt};
use capstan_api::contract::{Contract, ContractFields, ExternalLookup, LookupError, ProviderKind};
use capstan_api::names::{annotation, finalizer};
use capstan_api::{
    ControlPlane, Key, Kind, KubeadmControlPlane, Machine, ObjectRef, Resource, Time, Timestamp,
};
use capstan_runtime::{Declared, Plan, Precondition, Verb, Write};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::workload::WorkloadCluster;
use crate::control_plane::bootstrap::Datastore;
use crate::control_plane::kind::{ControlPlaneKind, ControlPlaneResource};
use crate::control_plane::observed::{ApiServer, GracePeriods, Observed, WorkloadState, machines};
use crate::control_plane::plan;
use crate::fixtures::merge;
use crate::shared::remediation::RemediationReadiness;
use crate::shared::replica::{Declarations, ObservedMachine, TemplateLookup};
use crate::shared::restrictions::Restrictions;

pub const CLUSTER: &str = "Cluster/demo";
pub const CONTROL_PLANE: &str = "ControlPlane/cp";
pub const TEMPLATE: &str = "HostTemplate/small";

#[derive(Clone)]
pub struct World {
    /// By `Kind/name`.
    pub objects: BTreeMap<String, Value>,
    /// Kinds that have no CRD.
    pub uninstalled: Vec<&'static str>,
    pub api_server: ApiServer,
    pub remediation_readiness: RemediationReadiness,
    pub restrictions: Restrictions,
    pub snapshot_delay: Option<capstan_fleet::Delay>,
    pub restore: Option<capstan_api::fleet::EtcdRestore>,
    pub now: Timestamp,
    pub workload: WorkloadCluster,
    /// The kind that [`CONTROL_PLANE`] stands for. It is kept in the form that the planner sees.
    kind: Kind,
    /// What was last applied to each Machine.
    applied: BTreeMap<String, Value>,
    serial: u64,
}

impl World {
    /// A Cluster whose infrastructure is ready, with a ControlPlane that has made nothing yet.
    pub fn new(replicas: i32) -> Self {
        Self::of_kind(ControlPlane::KIND, replicas)
    }

    pub fn of_kind(kind: Kind, replicas: i32) -> Self {
        let mut world = Self {
            kind,
            objects: BTreeMap::new(),
            uninstalled: Vec::new(),
            restrictions: Restrictions::default(),
            snapshot_delay: None,
            restore: None,
            api_server: ApiServer::Unreachable,
            remediation_readiness: RemediationReadiness::Ready,
            now: Timestamp::from_second(1_800_000_000).unwrap(),
            workload: WorkloadCluster::default(),
            applied: BTreeMap::new(),
            serial: 0,
        };
        let cluster = json!({
            "spec": {
                "controlPlaneEndpoint": {"host": "127.0.0.1", "port": 6443},
                "controlPlaneRef": {"apiGroup": world.kind.group, "kind": world.kind.name, "name": "cp"},
            },
            "status": {
                "initialization": {"infrastructureProvisioned": true},
                "failureDomains": [
                    {"name": "a", "controlPlane": true},
                    {"name": "b", "controlPlane": false},
                    {"name": "c", "controlPlane": true},
                ],
            },
        });
        world.add(CLUSTER, cluster);
        world.add(
            TEMPLATE,
            json!({"spec": {"template": {"metadata": {"labels": {"size": "s"}}, "spec": {"cpus": 2}}}}),
        );
        let spec = json!({
            "replicas": replicas,
            "version": "v1.34.3",
            "machineTemplate": {
                "spec": {"infrastructureRef": {"apiGroup": "example.com", "kind": "HostTemplate", "name": "small"}},
            },
            "bootstrap": {"spec": {"clusterConfiguration": {"encryptionAlgorithm": "ECDSA-P256"}}},
        });
        // The controller writes a first status before it does anything else, so the model starts with that status.
        world.add(CONTROL_PLANE, json!({"spec": spec, "status": {"observedGeneration": 1}}));
        world.claim();
        world
    }

    /// A control plane that has all its Machines, and all of them healthy.
    pub fn running(replicas: i32) -> Self {
        let mut world = Self::new(replicas);
        world.converge();
        world
    }

    /// Sets the ControlPlane's owner reference, as the Cluster controller does.
    pub fn claim(&mut self) {
        let uid = &self.objects[CLUSTER]["metadata"]["uid"];
        let owner =
            json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "name": "demo", "uid": uid});
        self.patch(CONTROL_PLANE, json!({"metadata": {"ownerReferences": [owner]}}));
    }

    pub fn add(&mut self, id: &str, mut object: Value) {
        self.serial += 1;
        let identity = json!({
            "name": id.split_once('/').unwrap().1,
            "namespace": "default",
            "uid": format!("uid-{}", self.serial),
            "generation": 1,
            "resourceVersion": self.serial.to_string(),
            "creationTimestamp": Time(self.now),
        });
        merge(&mut object["metadata"], &identity);
        assert!(self.objects.insert(id.to_owned(), object).is_none(), "{id} was overwritten");
    }

    pub fn patch(&mut self, id: &str, patch: Value) {
        let object = self.objects.get_mut(id).unwrap();
        let before = object.clone();
        merge(object, &patch);
        if *object != before {
            self.serial += 1;
            object["metadata"]["resourceVersion"] = self.serial.to_string().into();
        }
    }

    pub fn edit_spec(&mut self, spec: Value) {
        self.patch(CONTROL_PLANE, json!({"spec": spec}));
    }

    pub fn remove(&mut self, id: &str) {
        self.objects.remove(id).unwrap();
    }

    pub fn delete(&mut self, id: &str) {
        match self.objects[id]["metadata"]["finalizers"][0] {
            Value::Null => self.remove(id),
            _ => self.patch(id, json!({"metadata": {"deletionTimestamp": Time(self.now)}})),
        }
    }

    /// Every object is made anew, without its status. Owner references are dropped, or left with the old UIDs.
    pub fn restore(&mut self, keeps_owners: bool) {
        for (id, mut object) in std::mem::take(&mut self.objects) {
            merge(&mut object, &json!({"status": (id == CLUSTER).then_some(json!({}))}));
            if !keeps_owners {
                merge(&mut object, &json!({"metadata": {"ownerReferences": null}}));
            }
            self.add(&id, object);
        }
        self.claim();
    }

    pub fn ids(&self, kind: &str) -> Vec<String> {
        self.objects.keys().filter(|id| id.starts_with(&format!("{kind}/"))).cloned().collect()
    }

    pub fn get<K: Resource>(&self, id: &str) -> K {
        serde_json::from_value(self.objects[id].clone()).unwrap()
    }

    pub fn all<K: Resource>(&self) -> Vec<Arc<K>> {
        self.ids(&K::KIND.name).iter().map(|id| Arc::new(self.get(id))).collect()
    }

    /// The IDs of a Machine's infrastructure and bootstrap objects.
    pub fn object_ids(machine: &str) -> [String; 2] {
        ["Host/", "KubeadmConfig/"].map(|kind| machine.replace("Machine/", kind))
    }

    pub fn set_node(&mut self, id: &str, state: ConditionState) {
        for r#type in ["NodeReady", "NodeHealthy", "Ready", "Available"] {
            self.set_condition(id, r#type, state.clone());
        }
    }

    pub fn set_condition(&mut self, id: &str, r#type: &str, state: ConditionState) {
        let mut machine = self.get::<Machine>(id);
        machine.status.conditions.set(r#type, state, ObservedAt::new(&machine.metadata, self.now));
        self.patch(id, json!({"status": machine.status}));
    }

    pub fn plan(&mut self) -> Plan<ControlPlane> {
        self.serial += 1;
        plan::plan(&self.observe())
    }

    /// The writes that one reconcile would make if none failed. The world is not changed.
    pub fn writes(&mut self) -> Vec<String> {
        self.clone().reconcile(|_, _| true)
    }

    /// Carries a plan out in the runtime's order. The process dies before a write that `goes_on` refuses. Returns the
    /// preconditions that held and the writes that were made.
    pub fn reconcile(&mut self, mut goes_on: impl FnMut(&mut Self, &Write) -> bool) -> Vec<String> {
        if !self.objects.contains_key(CONTROL_PLANE) {
            return Vec::new();
        }
        let (live, mut plan) = (self.get::<ControlPlane>(CONTROL_PLANE), self.plan());
        let (mut made, mut is_alive) = (Vec::new(), true);
        let mut send = |world: &mut Self, preconditions: &[Precondition], write: Option<Write>| {
            for precondition in preconditions {
                if !is_alive || !world.check(precondition) {
                    return false;
                }
                made.push(precondition.to_string());
            }
            let Some(write) = write else { return true };
            is_alive = is_alive && goes_on(world, &write);
            let is_made = is_alive && world.carry_out(&write);
            made.extend(is_made.then(|| write.to_string()));
            is_made
        };
        let mut own = |world: &Self, edit: fn(&ControlPlane, &ControlPlane) -> Option<Write>| {
            let current = world
                .objects
                .contains_key(CONTROL_PLANE)
                .then(|| world.get::<ControlPlane>(CONTROL_PLANE))?;
            plan.object.metadata.resource_version.clone_from(&current.metadata.resource_version);
            edit(&current, &plan.object)
        };
        let mut is_whole = true;
        if live.metadata.finalizers.is_none() {
            let write = own(self, Write::edit);
            is_whole = send(self, &[], write);
        }
        if send(self, &plan.preconditions, None) {
            for chain in &plan.chains {
                is_whole &= chain.iter().all(|write| send(self, &write.preconditions, Some(write.clone())));
            }
        } else {
            is_whole = false;
        }
        for edit in [is_whole.then_some(Write::edit as fn(&_, &_) -> _), Some(Write::edit_status)]
            .into_iter()
            .flatten()
        {
            let write = own(self, edit);
            send(self, &[], write);
        }
        made
    }

    /// Returns whether the write was accepted.
    fn carry_out(&mut self, write: &Write) -> bool {
        let id = format!("{}/{}", write.kind.name, write.key.name);
        let is_at = |version: &str| {
            self.objects.get(&id).is_some_and(|it| it["metadata"]["resourceVersion"] == version)
        };
        match &write.verb {
            Verb::External(action) => return self.workload.change(*action.downcast().unwrap()),
            _ if write.is_for_workload => self.workload.store(&id, write),
            Verb::Apply { uid: Some(_), version, .. }
            | Verb::Patch { version, .. }
            | Verb::Delete { version: Some(version), .. }
                if !is_at(version) =>
            {
                return false;
            }
            Verb::Apply { uid: Some(_), body, .. } => {
                if let Some(before) = self.applied.get(&id).cloned() {
                    self.applied.insert(id.clone(), body.clone());
                    let metadata = self.get::<Machine>(&id).metadata;
                    let change = Write::edit_fields(&write.kind, &metadata, &before, body);
                    if let Some(change) = change {
                        self.patch(&id, change.body().unwrap().clone());
                    }
                }
                self.patch(&id, body.clone());
            }
            Verb::Apply { body, .. } | Verb::Create { body } => {
                let mut body = body.clone();
                let owner = &mut body["metadata"]["ownerReferences"][0];
                let named =
                    format!("{}/{}", owner["kind"].as_str().unwrap(), owner["name"].as_str().unwrap());
                let live = &self.objects[named.trim_start_matches("Kubeadm")]["metadata"];
                assert!(owner["uid"] == "" || owner["uid"] == live["uid"], "{id} has a stale owner");
                assert!(
                    live["deletionTimestamp"].is_null(),
                    "{id} is made for an owner that is being deleted"
                );
                owner["uid"] = live["uid"].clone();
                if write.kind == Machine::KIND {
                    self.applied.insert(id.clone(), body.clone());
                    // The Machine controller adds its finalizer before there is a host.
                    body["metadata"]["finalizers"] = json!([finalizer::MACHINE]);
                }
                self.add(&id, body);
            }
            Verb::Patch { body, .. } => {
                self.patch(&id, body.clone());
                if self.objects[&id]["metadata"]["finalizers"].is_null()
                    && !self.objects[&id]["metadata"]["deletionTimestamp"].is_null()
                {
                    self.remove(&id);
                }
            }
            Verb::Delete { .. } => self.delete(&id),
            Verb::Evict { .. } => panic!("a control plane evicts nothing"),
        }
        true
    }

    /// The planner sees every object, so only etcd can differ from what it expects.
    fn check(&mut self, precondition: &Precondition) -> bool {
        match precondition {
            Precondition::External(action) => return self.workload.confirm(action.downcast().unwrap()),
            Precondition::Unchanged { .. } => {}
            Precondition::Absent { kind, key, .. } => {
                assert!(!self.objects.contains_key(&format!("{}/{}", kind.name, key.name)))
            }
            Precondition::NoneLabelled { kind, label, value, besides, .. } => {
                for object in self.ids(&kind.name).iter().map(|id| &self.objects[id]["metadata"]) {
                    assert!(
                        object["labels"][label] != *value || besides.iter().any(|uid| object["uid"] == *uid)
                    );
                }
            }
        }
        true
    }

    /// Reconciles until a reconcile writes nothing. Returns the writes, except those to statuses.
    pub fn settle(&mut self) -> Vec<String> {
        let mut log = Vec::new();
        for _ in 0..12 {
            let writes = self.reconcile(|_, _| true);
            if writes.is_empty() {
                return log;
            }
            log.extend(writes.into_iter().filter(|write| !write.starts_with("patch-status")));
        }
        panic!("the planner never stops writing: {log:#?}");
    }

    /// Settles and advances all Machines, until neither changes anything. Returns the writes, as `settle` does.
    pub fn converge(&mut self) -> Vec<String> {
        let mut log = Vec::new();
        for _ in 0..100 {
            let before = (self.objects.clone(), self.workload.members.clone());
            log.extend(self.settle());
            self.ids("Machine").iter().for_each(|id| self.advance(id));
            if (&self.objects, &self.workload.members) == (&before.0, &before.1) {
                return log;
            }
        }
        panic!("there is no fixed point: {log:#?}");
    }

    pub fn datastore(&self) -> Datastore {
        let stored =
            self.objects.contains_key(CONTROL_PLANE).then(|| self.get::<ControlPlane>(CONTROL_PLANE));
        stored.map_or(Datastore::Stacked, |control_plane| Datastore::of(&control_plane.spec.bootstrap))
    }

    pub fn condition(&self, r#type: &str) -> ConditionState {
        self.get::<ControlPlane>(CONTROL_PLANE).status.conditions.state(r#type)
    }

    fn control_plane_kind(&self) -> ControlPlaneKind {
        if self.kind == ControlPlane::KIND {
            self.get::<ControlPlane>(CONTROL_PLANE).control_plane_kind()
        } else {
            self.get::<KubeadmControlPlane>(CONTROL_PLANE).control_plane_kind()
        }
    }

    pub fn hook(&self) -> &'static str {
        if self.kind == ControlPlane::KIND { annotation::ETCD_HOOK } else { annotation::KUBEADM_HOOK }
    }

    pub fn observe(&self) -> Observed {
        let control_plane = self.get::<ControlPlane>(CONTROL_PLANE);
        let kind = self.control_plane_kind();
        let (ours, other_machines): (Vec<_>, Vec<_>) = (self.all::<Machine>().into_iter())
            .partition(|machine| machines::belongs_to(machine, &control_plane, &kind));
        let members = ours.into_iter().map(|machine| ObservedMachine {
            infrastructure: Some(self.external(&machine.spec.infrastructure_ref)),
            bootstrap: machine.spec.bootstrap.config_ref.as_ref().map(|reference| self.external(reference)),
            declared: Declarations {
                machine: (self.applied.get(&format!("Machine/{}", machine.metadata.name.as_ref().unwrap())))
                    .map(Declared::by_applying)
                    .unwrap_or_default(),
                ..Declarations::default()
            },
            machine,
        });
        let template = &control_plane.spec.machine_template.spec.infrastructure_ref;
        let instance = ObjectRef { kind: template.kind.replace("Template", ""), ..template.clone() };
        let mut observed = Observed {
            restrictions: self.restrictions.clone(),
            snapshot_delay: self.snapshot_delay.clone(),
            restore: self.restore.clone().map(Arc::new),
            methods: Default::default(),
            datastore: self.datastore(),
            cluster: self.all().pop(),
            owned_machines: members.collect(),
            other_machines,
            pools: self.all(),
            deployments: self.all(),
            sets: self.all(),
            infrastructure: TemplateLookup {
                template: self.external(template),
                instance_kind: self.provider(&instance),
            },
            bootstrap_kind: self.provider(&control_plane.spec.bootstrap.reference("")),
            secrets: self.all::<Secret>(),
            api_server: self.api_server,
            workload: Ok(WorkloadState::default()),
            remediation_readiness: self.remediation_readiness,
            grace: GracePeriods { availability: Duration::from_secs(50), machines: Duration::from_secs(300) },
            now: self.now,
            kind,
            control_plane: Arc::new(control_plane),
        };
        observed.workload = self.workload.observe(&observed);
        observed
    }

    fn provider(&self, reference: &ObjectRef) -> Result<ProviderKind, LookupError> {
        if self.uninstalled.contains(&reference.kind.as_str()) {
            return ProviderKind::resolve(&reference.api_group, &reference.kind, [].into_iter());
        }
        let (group, name) = (reference.api_group.clone().into(), reference.kind.clone().into());
        let version = if reference.kind == "KubeadmConfig" { "v1beta2" } else { "v1" };
        Ok(ProviderKind {
            kind: Kind { group, name, ..Kind::new("", version, "", "") },
            contract: Contract::V1Beta2,
        })
    }

    fn external<R: ContractFields>(&self, reference: &ObjectRef) -> ExternalLookup<R> {
        match (self.provider(reference), self.objects.get(&format!("{}/{}", reference.kind, reference.name)))
        {
            (Err(unusable), _) => ExternalLookup::Unusable(unusable),
            (Ok(provider), Some(object)) => ExternalLookup::Found(Box::new(provider.read(object).unwrap())),
            (Ok(provider), None) => {
                ExternalLookup::Absent(provider.kind, Key::new("default", &reference.name))
            }
        }
    }
}
