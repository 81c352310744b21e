//! A simulation of a deployment's sets and Machines. Its model of the MachineSet controller reconciles in several
//! steps, so that tests can interleave the two controllers.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use capstan_api::conditions::{ConditionState, ObservedAt};
use capstan_api::contract::{Contract, ExternalLookup};
use capstan_api::names::annotation;
use capstan_api::{
    Cluster, Key, Kind, Machine, MachineDeployment, MachineSet, MetaExt, ObjectMeta, Owner, Time, Timestamp,
};
use capstan_runtime::{Plan, Verb, Write};
use serde_json::{Value, json};

use crate::fixtures::{decode, patched};
use crate::machine_deployment::ownership::{self, SetMatch};
use crate::machine_deployment::{Observed, SetWithMachines, plan};
use crate::machine_set::ranking;
use crate::shared::in_place::Method;
use crate::shared::preflight::Check;
use crate::shared::restrictions::Restrictions;

/// Something that a set's reconcile has planned and not done yet.
#[derive(Clone, Debug)]
enum Action {
    Create,
    /// Succeeds only if the Machine is still as it was read.
    Delete(Box<Machine>),
    /// Writes `status.observedGeneration`, which ends the reconcile.
    Report(Option<i64>),
}

#[derive(Clone)]
pub struct World {
    pub deployment: MachineDeployment,
    pub other_deployments: Vec<MachineDeployment>,
    pub cluster: Option<Cluster>,
    /// The oldest first.
    pub sets: Vec<MachineSet>,
    pub machines: Vec<Machine>,
    pub has_template: bool,
    pub is_template_owned: bool,
    pub control_plane_version: Option<&'static str>,
    pub restrictions: Restrictions,
    pub methods: BTreeMap<String, Method>,
    pub now: Timestamp,
    pending_actions: BTreeMap<String, VecDeque<Action>>,
    serial: u32,
}

pub fn rolling_update(surge: impl Into<Value>, unavailable: impl Into<Value>) -> Value {
    let rolling_update = json!({"maxSurge": surge.into(), "maxUnavailable": unavailable.into()});
    json!({"rollout": {"strategy": {"type": "RollingUpdate", "rollingUpdate": rolling_update}}})
}

pub fn on_delete() -> Value {
    json!({"rollout": {"strategy": {"type": "OnDelete", "rollingUpdate": null}}})
}

pub fn template(name: &str) -> Value {
    json!({"template": {"spec": {"infrastructureRef": {"name": name}}}})
}

pub fn is_available(machine: &Machine) -> bool {
    machine.status.conditions.is_true("Available") && !machine.metadata.is_deleting()
}

impl World {
    pub fn new(replicas: usize) -> Self {
        let metadata =
            |name: &str| json!({"name": name, "namespace": "default", "uid": name, "generation": 1});
        let machine = json!({
            "clusterName": "demo", "version": "v1.34.3", "bootstrap": {"dataSecretName": "data"},
            "infrastructureRef": {"apiGroup": "example.com", "kind": "HostTemplate", "name": "a"},
        });
        let spec = json!({
            "clusterName": "demo", "replicas": replicas, "selector": {"matchLabels": {"role": "web"}},
            "template": {"metadata": {"labels": {"role": "web"}}, "spec": machine},
        });
        Self {
            deployment: decode(json!({"metadata": metadata("web"), "spec": spec})),
            other_deployments: Vec::new(),
            cluster: Some(decode(json!({"metadata": metadata("demo"), "spec": {}}))),
            sets: Vec::new(),
            machines: Vec::new(),
            has_template: true,
            is_template_owned: true,
            control_plane_version: None,
            now: Timestamp::from_second(1_800_000_000).unwrap(),
            restrictions: Restrictions::default(),
            methods: BTreeMap::new(),
            pending_actions: BTreeMap::new(),
            serial: 0,
        }
    }

    /// Another deployment of the same cluster. Its objects' names and UIDs differ from those of any other `number`.
    pub fn numbered(number: u32, replicas: usize) -> Self {
        let mut world = Self { serial: number * 1_000_000, ..Self::new(replicas) };
        let name = Some(format!("group-{number}"));
        (world.deployment.metadata.name, world.deployment.metadata.uid) = (name.clone(), name);
        world
    }

    /// A deployment whose Machines are all available.
    pub fn running(replicas: usize, spec: Value) -> Self {
        let mut world = Self::new(replicas);
        world.edit(spec);
        world.converge();
        world
    }

    pub fn edit(&mut self, spec: Value) {
        self.deployment = patched(&self.deployment, &json!({"spec": spec}));
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.sets.iter().map(|set| set.spec.desired_replicas()).collect()
    }

    pub fn condition(&self, r#type: &str) -> ConditionState {
        self.deployment.status.conditions.state(r#type)
    }

    pub fn machines_of(&self, set: &MachineSet) -> Vec<&Machine> {
        let is_owned = |machine: &&Machine| machine.metadata.owners()[0].name == set.metadata.name();
        self.machines.iter().filter(is_owned).collect()
    }

    /// The indexes in `machines` of the Machines that have this infrastructure template.
    pub fn made_from(&self, template: &str) -> Vec<usize> {
        (0..self.machines.len())
            .filter(|&at| self.machines[at].spec.infrastructure_ref.name == template)
            .collect()
    }

    pub fn set_health(&mut self, at: usize, is_healthy: bool) {
        let Machine { metadata, status, .. } = &mut self.machines[at];
        let state = if is_healthy { ConditionState::yes("Fine") } else { ConditionState::no("Broken") };
        for r#type in ["Ready", "Available"] {
            status.conditions.set(r#type, state.clone(), ObservedAt::new(metadata, self.now));
        }
        status.conditions.set(
            "UpToDate",
            ConditionState::yes("UpToDate"),
            ObservedAt::new(metadata, self.now),
        );
    }

    pub fn annotate_for_deletion(&mut self, at: usize) {
        self.machines[at].metadata.set_annotation(annotation::DELETE_MACHINE, "yes");
    }

    pub fn delete_machine(&mut self, at: usize) {
        self.machines[at].metadata.deletion_timestamp = Some(Time(self.now));
    }

    pub fn finish_deletions(&mut self) {
        self.machines.retain(|machine| !machine.metadata.is_deleting());
    }

    pub fn plan(&self) -> Plan<MachineDeployment> {
        let match_set = |set: &MachineSet| ownership::match_set(&self.deployment, &set.metadata);
        let (own, others): (Vec<_>, Vec<_>) = self.sets.iter().partition(|set| match_set(set).is_some());
        let has_selector_match = own.iter().any(|set| match_set(set) == Some(SetMatch::Selector));
        let with_machines = |set: &MachineSet| SetWithMachines {
            set: Arc::new(set.clone()),
            machines: self.machines_of(set).into_iter().cloned().map(Arc::new).collect(),
        };
        let mut sets: Vec<SetWithMachines> = own.into_iter().map(with_machines).collect();
        sets.sort_by_key(|owned| owned.set.revision());
        let mut metadata = ObjectMeta { name: Some("b".to_owned()), ..ObjectMeta::default() };
        if let Some(cluster) = self.cluster.as_ref().filter(|_| self.is_template_owned) {
            Owner::of(cluster).add_to(&mut metadata);
        }
        let template = json!({"metadata": metadata, "spec": {"template": {}}});
        let template = if self.has_template {
            ExternalLookup::example("HostTemplate", Contract::V1Beta2, template)
        } else {
            ExternalLookup::Absent(
                Kind::new("example.com", "v1", "HostTemplate", ""),
                Key::new("default", "b"),
            )
        };
        plan::plan(&Observed {
            methods: self.methods.clone(),
            restrictions: self.restrictions.clone(),
            upgrading_siblings: Vec::new(),
            sets_without_templates: Default::default(),
            deployment: Arc::new(self.deployment.clone()),
            cluster: self.cluster.clone().map(Arc::new),
            sets,
            other_sets: others.into_iter().cloned().map(Arc::new).collect(),
            other_deployments: self
                .other_deployments
                .iter()
                .filter(|_| has_selector_match)
                .cloned()
                .map(Arc::new)
                .collect(),
            infrastructure_template: template,
            bootstrap_template: None,
            control_plane: self.control_plane_version.map(|version| {
                let object = json!({"spec": {"version": version}, "status": {"version": version}});
                ExternalLookup::example("Plane", Contract::V1Beta2, object)
            }),
            preflight_checks: Check::ALL.to_vec(),
            now: self.now,
        })
    }

    pub fn carry_out(&mut self, write: &Write) {
        let at = self.sets.iter().position(|set| set.metadata.name() == write.key.name);
        match (&write.verb, at) {
            (Verb::Apply { uid: None, body, .. }, None) => {
                let mut set: MachineSet = decode(body.clone());
                set.metadata = self.with_server_fields(set.metadata);
                self.sets.push(set);
            }
            (Verb::Apply { uid: Some(_), body, .. }, Some(at)) => {
                let (set, MachineSet { metadata, spec, .. }) = (&mut self.sets[at], decode(body.clone()));
                set.metadata.generation =
                    set.metadata.generation.map(|count| count + i64::from(set.spec != spec));
                (set.metadata.labels, set.metadata.annotations) = (metadata.labels, metadata.annotations);
                set.spec = spec;
            }
            (Verb::Patch { body, .. }, Some(at)) => self.sets[at] = patched(&self.sets[at], body),
            (Verb::Patch { body, .. }, None) => {
                let machine =
                    self.machines.iter_mut().find(|found| found.metadata.name() == write.key.name).unwrap();
                *machine = patched(machine, body);
            }
            (Verb::Delete { .. }, Some(at)) => {
                assert!(self.machines_of(&self.sets[at]).is_empty(), "{write} takes Machines with it");
                self.pending_actions.remove(self.sets.remove(at).metadata.name());
            }
            _ => panic!("unexpected: {write}"),
        }
    }

    fn with_server_fields(&mut self, metadata: ObjectMeta) -> ObjectMeta {
        self.serial += 1;
        // Like real UIDs, these are not in order of age.
        let uid = Some(self.serial.wrapping_mul(2_654_435_761).to_string());
        ObjectMeta { uid, generation: Some(1), creation_timestamp: Some(Time(self.now)), ..metadata }
    }

    /// Takes one step of a set's reconcile: the read, one write, or the status. Returns whether the reconcile has
    /// ended.
    pub fn step_set(&mut self, at: usize) -> bool {
        let set = self.sets[at].clone();
        let Some(action) = self.pending_actions.get_mut(set.metadata.name()).and_then(VecDeque::pop_front)
        else {
            let (machines, desired) =
                (ranking::in_deletion_order(&set, self.machines_of(&set)), set.spec.desired_replicas());
            let may_create = set.metadata.annotation(annotation::DISABLE_MACHINE_CREATE) != Some("true");
            let creates = (machines.len()..desired).filter(|_| may_create).map(|_| Action::Create);
            let surplus = machines.iter().take(machines.len().saturating_sub(desired));
            let deletes = surplus.map(|machine| Action::Delete(Box::new((*machine).clone())));
            let actions = creates.chain(deletes).chain([Action::Report(set.metadata.generation)]).collect();
            self.pending_actions.insert(set.metadata.name().to_owned(), actions);
            return false;
        };
        match action {
            Action::Create => {
                let name = Some(format!("{}-{}", set.metadata.name(), self.serial));
                let mut metadata = self.with_server_fields(ObjectMeta { name, ..ObjectMeta::default() });
                Owner::of(&set).controlling().add_to(&mut metadata);
                self.machines.push(Machine { metadata, spec: set.spec.template.spec, ..Machine::default() });
            }
            Action::Delete(read) => {
                if let Some(found) = self.machines.iter().position(|machine| *machine == *read) {
                    self.delete_machine(found);
                }
            }
            Action::Report(generation) => {
                self.sets[at].status.observed_generation = generation;
                return true;
            }
        }
        false
    }

    /// Runs one whole reconcile of the deployment.
    pub fn reconcile(&mut self) {
        let plan = self.plan();
        plan.writes().for_each(|write| self.carry_out(write));
        self.deployment = plan.object;
    }

    fn repeat(&mut self, step: impl Fn(&mut Self)) {
        for _ in 0..500 {
            let before = self.clone();
            step(self);
            if (&self.deployment, &self.sets, &self.machines)
                == (&before.deployment, &before.sets, &before.machines)
            {
                return;
            }
        }
        panic!("there is no fixed point");
    }

    /// Runs both controllers until nothing changes. No Machine becomes ready, and no deletion finishes.
    pub fn settle(&mut self) {
        // Reconciles that are under way may have read an earlier spec, so they are finished first.
        (0..self.sets.len()).for_each(|at| while !self.step_set(at) {});
        self.repeat(|world| {
            world.reconcile();
            (0..world.sets.len()).for_each(|at| while !world.step_set(at) {});
        });
    }

    /// Like [`Self::settle`], but new Machines also become available, and deletions finish.
    pub fn converge(&mut self) {
        self.repeat(|world| {
            world.settle();
            world.finish_deletions();
            for at in 0..world.machines.len() {
                if world.machines[at].status.conditions.is_empty() {
                    world.set_health(at, true);
                }
            }
        });
    }
}
