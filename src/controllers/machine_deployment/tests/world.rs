//! A deployment's sets and Machines, with a model of the MachineSet controller whose passes take time.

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
use crate::machine_deployment::ownership::{self, Claim};
use crate::machine_deployment::{Held, Observed, plan};
use crate::machine_set::ranking;
use crate::shared::preflight::Check;

/// What a pass over a set has planned, and has yet to do.
#[derive(Clone, Debug)]
enum Action {
    Create,
    /// Only if the Machine is still as it was read.
    Delete(Box<Machine>),
    Report(Option<i64>),
}

#[derive(Clone)]
pub struct World {
    pub deployment: MachineDeployment,
    pub rivals: Vec<MachineDeployment>,
    pub cluster: Option<Cluster>,
    /// The oldest first.
    pub sets: Vec<MachineSet>,
    pub machines: Vec<Machine>,
    pub has_template: bool,
    pub is_template_owned: bool,
    pub control_plane_version: Option<&'static str>,
    pub now: Timestamp,
    passes: BTreeMap<String, VecDeque<Action>>,
    serial: u32,
}

pub fn pace(surge: impl Into<Value>, unavailable: impl Into<Value>) -> Value {
    let pace = json!({"maxSurge": surge.into(), "maxUnavailable": unavailable.into()});
    json!({"rollout": {"strategy": {"type": "RollingUpdate", "rollingUpdate": pace}}})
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
            rivals: Vec::new(),
            cluster: Some(decode(json!({"metadata": metadata("demo"), "spec": {}}))),
            sets: Vec::new(),
            machines: Vec::new(),
            has_template: true,
            is_template_owned: true,
            control_plane_version: None,
            now: Timestamp::from_second(1_800_000_000).unwrap(),
            passes: BTreeMap::new(),
            serial: 0,
        }
    }

    /// With all its Machines available.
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

    pub fn said(&self, r#type: &str) -> ConditionState {
        self.deployment.status.conditions.state(r#type)
    }

    pub fn members(&self, set: &MachineSet) -> Vec<&Machine> {
        let is_member = |machine: &&Machine| machine.metadata.owners()[0].name == set.metadata.name();
        self.machines.iter().filter(is_member).collect()
    }

    /// Indexes into `machines`.
    pub fn made_from(&self, template: &str) -> Vec<usize> {
        (0..self.machines.len())
            .filter(|&at| self.machines[at].spec.infrastructure_ref.name == template)
            .collect()
    }

    pub fn set_health(&mut self, at: usize, is_healthy: bool) {
        let Machine { metadata, status, .. } = &mut self.machines[at];
        let verdict = if is_healthy { ConditionState::yes("Fine") } else { ConditionState::no("Broken") };
        for r#type in ["Ready", "Available"] {
            status.conditions.set(r#type, verdict.clone(), ObservedAt::new(metadata, self.now));
        }
        status.conditions.set(
            "UpToDate",
            ConditionState::yes("UpToDate"),
            ObservedAt::new(metadata, self.now),
        );
    }

    pub fn mark(&mut self, at: usize) {
        self.machines[at].metadata.set_annotation(annotation::DELETE_MACHINE, "yes");
    }

    pub fn delete_machine(&mut self, at: usize) {
        self.machines[at].metadata.deletion_timestamp = Some(Time(self.now));
    }

    pub fn finish_deletions(&mut self) {
        self.machines.retain(|machine| !machine.metadata.is_deleting());
    }

    pub fn plan(&self) -> Plan<MachineDeployment> {
        let claim = |set: &MachineSet| ownership::claim(&self.deployment, &set.metadata);
        let (own, others): (Vec<_>, Vec<_>) = self.sets.iter().partition(|set| claim(set).is_some());
        let is_contested = own.iter().any(|set| claim(set) == Some(Claim::Selected));
        let wait = |set: &MachineSet| Held {
            set: Arc::new(set.clone()),
            machines: self.members(set).into_iter().cloned().map(Arc::new).collect(),
        };
        let mut sets: Vec<Held> = own.into_iter().map(wait).collect();
        sets.sort_by_key(|held| held.set.revision());
        let mut metadata = ObjectMeta { name: Some("b".to_owned()), ..ObjectMeta::default() };
        if let Some(cluster) = self.cluster.as_ref().filter(|_| self.is_template_owned) {
            Owner::of(cluster).add_to(&mut metadata);
        }
        let template = json!({"metadata": metadata, "spec": {"template": {}}});
        let template = match self.has_template {
            true => ExternalLookup::example("HostTemplate", Contract::V1Beta2, template),
            false => ExternalLookup::Absent(
                Kind::new("example.com", "v1", "HostTemplate", ""),
                Key::new("default", "b"),
            ),
        };
        plan::plan(&Observed {
            deployment: Arc::new(self.deployment.clone()),
            cluster: self.cluster.clone().map(Arc::new),
            sets,
            other_sets: others.into_iter().cloned().map(Arc::new).collect(),
            rivals: self.rivals.iter().filter(|_| is_contested).cloned().map(Arc::new).collect(),
            templates: vec![template],
            control_plane: self.control_plane_version.map(|version| {
                let object = json!({"spec": {"version": version}, "status": {"version": version}});
                ExternalLookup::example("Plane", Contract::V1Beta2, object)
            }),
            checks: Check::ALL.to_vec(),
            now: self.now,
        })
    }

    pub fn carry_out(&mut self, write: &Write) {
        let at = self.sets.iter().position(|set| set.metadata.name() == write.key.name);
        match (&write.verb, at) {
            (Verb::Apply { uid: None, body, .. }, None) => {
                let mut set: MachineSet = decode(body.clone());
                set.metadata = self.born(set.metadata);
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
                assert!(self.members(&self.sets[at]).is_empty(), "{write} takes Machines with it");
                self.passes.remove(self.sets.remove(at).metadata.name());
            }
            _ => panic!("unexpected: {write}"),
        }
    }

    fn born(&mut self, metadata: ObjectMeta) -> ObjectMeta {
        self.serial += 1;
        // Not in order of age, as real ones are not.
        let uid = Some(self.serial.wrapping_mul(2_654_435_761).to_string());
        ObjectMeta { uid, generation: Some(1), creation_timestamp: Some(Time(self.now)), ..metadata }
    }

    /// One step of a pass over a set: reading, a write, or the status that ends it. Returns whether it has ended.
    pub fn step_set(&mut self, at: usize) -> bool {
        let set = self.sets[at].clone();
        let Some(action) = self.passes.get_mut(set.metadata.name()).and_then(VecDeque::pop_front) else {
            let (members, desired) = (ranking::ranked(&set, self.members(&set)), set.spec.desired_replicas());
            let may_create = set.metadata.annotation(annotation::DISABLE_MACHINE_CREATE) != Some("true");
            let creates = (members.len()..desired).filter(|_| may_create).map(|_| Action::Create);
            let surplus = members.iter().take(members.len().saturating_sub(desired));
            let deletes = surplus.map(|machine| Action::Delete(Box::new((*machine).clone())));
            let actions = creates.chain(deletes).chain([Action::Report(set.metadata.generation)]).collect();
            self.passes.insert(set.metadata.name().to_owned(), actions);
            return false;
        };
        match action {
            Action::Create => {
                let name = Some(format!("{}-{}", set.metadata.name(), self.serial));
                let mut metadata = self.born(ObjectMeta { name, ..ObjectMeta::default() });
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

    /// A whole pass over the deployment.
    pub fn pass(&mut self) {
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

    /// Runs both controllers until they rest. No Machine comes up, and none goes away.
    pub fn settle(&mut self) {
        // Passes that are under way may rest on an earlier spec.
        (0..self.sets.len()).for_each(|at| while !self.step_set(at) {});
        self.repeat(|world| {
            world.pass();
            (0..world.sets.len()).for_each(|at| while !world.step_set(at) {});
        });
    }

    /// Also lets new Machines come up, and deleted ones go.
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
