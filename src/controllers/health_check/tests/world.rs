//! A simulated cluster with health checks. Time moves only when a test advances it, and the checks are reconciled only
//! then and at the deadlines that they ask for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::conditions::ConditionState;
use capstan_api::contract::{Contract, ExternalLookup};
use capstan_api::{Kind, Machine, MachineHealthCheck, ObjectMeta, ObjectRef, SignedDuration, Timestamp};
use capstan_runtime::{Plan, Precondition, Verb, Wait, WaitingFor};
use capstan_workload::{Cause, Outage};
use clap::{Args, FromArgMatches};
use serde_json::{Value, json};

use crate::fixtures::{decode, merge};
use crate::health_check::external::ExternalRemediation;
use crate::health_check::nodes::NodeIndex;
use crate::health_check::templates::TemplateDigests;
use crate::health_check::{Observed, Options, Settings, plan};
use crate::shared::machine_summary;
use crate::shared::remediation::RemediationReadiness;
use crate::shared::replica::ResolvedTemplate;

pub const CHECK: &str = "MachineHealthCheck/check";
pub const CLUSTER: &str = "Cluster/demo";
pub const SETTLE: i64 = 60;
pub const OUTAGE_SETTLE: i64 = 90;
pub const TIMEOUT: i64 = 300;
pub const STARTUP: i64 = 600;

#[derive(Clone)]
pub struct World {
    /// By `Kind/name`.
    pub objects: BTreeMap<String, Value>,
    pub now: Timestamp,
    pub flags: Vec<&'static str>,
    /// `Ok` has the time at which the connection was made, and `Err` the time at which it was lost.
    pub connected_since: Result<Timestamp, Timestamp>,
    /// The digest of each MachineSet's template, by its name.
    pub templates: BTreeMap<String, String>,
    pub has_remediation_template: bool,
    pub events: Vec<String>,
    pub writes: usize,
    pub requeue_at: Option<Timestamp>,
    serial: usize,
}

impl World {
    /// Healthy Machines `a1`, `a2` and so on, of the set `a`.
    pub fn new(machines: usize) -> Self {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let mut world = Self {
            objects: BTreeMap::new(),
            now,
            flags: Vec::new(),
            connected_since: Ok(Timestamp::UNIX_EPOCH),
            templates: BTreeMap::new(),
            has_remediation_template: true,
            events: Vec::new(),
            writes: 0,
            requeue_at: None,
            serial: 0,
        };
        world.put(CLUSTER, json!({"spec": {}}));
        world.set_condition(CLUSTER, "InfrastructureReady", "True");
        world.set_condition(CLUSTER, "ControlPlaneInitialized", "True");
        world.add_check("check", json!({"matchLabels": {"role": "worker"}}));
        world.add_running("a", machines);
        world
    }

    pub fn add_check(&mut self, name: &str, selector: Value) {
        let rules =
            ["Unknown", "False"].map(|it| json!({"type": "Ready", "status": it, "timeoutSeconds": TIMEOUT}));
        let spec = json!({"clusterName": "demo", "selector": selector, "checks": {"unhealthyNodeConditions": rules}});
        self.put(&format!("MachineHealthCheck/{name}"), json!({"spec": spec}));
    }

    pub fn add_running(&mut self, set: &str, count: usize) {
        for _ in 0..count {
            let name = self.add_machine(set);
            self.join(&name);
            self.advance(1);
        }
        self.advance(3600);
    }

    /// Adds a Machine that has its bootstrap data and no host yet, and returns its name.
    pub fn add_machine(&mut self, set: &str) -> String {
        self.serial += 1;
        let name = format!("{set}{}", self.serial);
        self.templates.entry(set.to_owned()).or_default();
        let owner = json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineSet", "name": set, "uid": set, "controller": true});
        let metadata = json!({"labels": {"role": "worker", "set": set}, "ownerReferences": [owner]});
        let spec = json!({"clusterName": "demo", "bootstrap": {"dataSecretName": "data"}});
        self.put(&format!("Machine/{name}"), json!({"metadata": metadata, "spec": spec}));
        name
    }

    pub fn join(&mut self, name: &str) {
        self.put(&format!("Node/{name}"), json!({"spec": {"providerID": name}}));
        self.set_node_ready(name, "True");
        self.edit_machine(name, json!({"spec": {"providerID": name}, "status": {"nodeRef": {"name": name}}}));
    }

    pub fn put(&mut self, id: &str, object: Value) {
        let name = id.split_once('/').unwrap().1;
        let metadata = json!({
            "name": name, "namespace": "default", "uid": id, "resourceVersion": "1", "generation": 1,
            "creationTimestamp": self.now,
        });
        self.objects.insert(id.to_owned(), json!({"metadata": metadata}));
        self.edit(id, object);
    }

    #[track_caller]
    pub fn edit(&mut self, id: &str, patch: Value) {
        merge(self.objects.get_mut(id).expect(id), &patch);
    }

    pub fn edit_machine(&mut self, name: &str, patch: Value) {
        self.edit(&format!("Machine/{name}"), patch);
    }

    pub fn annotate(&mut self, id: &str, key: &str, value: impl Into<Value>) {
        self.edit(id, json!({"metadata": {"annotations": {key: value.into()}}}));
    }

    /// Gives a condition this status, as of now.
    pub fn set_condition(&mut self, id: &str, r#type: &str, status: &str) {
        let mut all = self.objects[id]["status"]["conditions"].as_array().cloned().unwrap_or_default();
        all.retain(|condition| condition["type"] != r#type);
        all.push(json!({"type": r#type, "status": status, "reason": "R", "message": "", "lastTransitionTime": self.now}));
        self.edit(id, json!({"status": {"conditions": all}}));
    }

    /// Sets the Node's Ready condition.
    pub fn set_node_ready(&mut self, name: &str, status: &str) {
        self.set_condition(&format!("Node/{name}"), "Ready", status);
    }

    pub fn names(&self, kind: &str) -> Vec<String> {
        self.objects
            .keys()
            .filter_map(|id| Some(id.strip_prefix(kind)?.strip_prefix('/')?.to_owned()))
            .collect()
    }

    fn all<T: serde::de::DeserializeOwned>(&self, kind: &str) -> Vec<Arc<T>> {
        self.names(kind).iter().map(|name| decode(self.objects[&format!("{kind}/{name}")].clone())).collect()
    }

    pub fn machine(&self, name: &str) -> Machine {
        decode(self.objects[&format!("Machine/{name}")].clone())
    }

    pub fn health(&self, name: &str) -> ConditionState {
        self.machine(name).status.conditions.state("HealthCheckSucceeded")
    }

    pub fn check(&self) -> MachineHealthCheck {
        decode(self.objects[CHECK].clone())
    }

    pub fn allowed(&self) -> ConditionState {
        self.check().status.conditions.state("RemediationAllowed")
    }

    pub fn remediation_held(&self) -> ConditionState {
        self.check().status.conditions.state("RemediationHeld")
    }

    pub fn marked(&self) -> Vec<String> {
        self.names("Machine")
            .into_iter()
            .filter(|name| machine_summary::needs_remediation(&self.machine(name)))
            .collect()
    }

    /// Removes a Machine and its Node, and creates no replacement.
    pub fn remove(&mut self, name: &str) {
        self.objects.retain(|id, _| ![format!("Machine/{name}"), format!("Node/{name}")].contains(id));
    }

    /// Replaces the marked Machines, as their owners would. Returns the replacements, which have not joined.
    pub fn replace(&mut self) -> Vec<String> {
        let marked = self.marked();
        let replace = |name: String| {
            let machine = self.objects.remove(&format!("Machine/{name}")).unwrap();
            self.objects.remove(&format!("Node/{name}"));
            self.add_machine(machine["metadata"]["labels"]["set"].as_str().unwrap())
        };
        marked.into_iter().map(replace).collect()
    }

    /// Advances time, and reconciles at the start and at each deadline. Returns the marked Machines.
    pub fn advance(&mut self, seconds: i64) -> Vec<String> {
        let end = self.now + SignedDuration::from_secs(seconds);
        self.converge();
        while let Some(deadline) = self.requeue_at.filter(|deadline| *deadline <= end) {
            assert!(deadline > self.now, "a deadline that has passed would spin");
            self.now = deadline;
            self.converge();
        }
        self.now = end;
        self.marked()
    }

    /// A restarted manager first has no connection, and then a new one. Returns how many writes that cost.
    pub fn restart(&mut self) -> usize {
        let before = self.writes;
        for state in [Err(self.now), Ok(self.now)] {
            self.connected_since = state;
            self.converge();
        }
        self.writes - before
    }

    fn converge(&mut self) {
        for _ in 0..30 {
            let before = self.objects.clone();
            self.requeue_at = None;
            for check in self.names("MachineHealthCheck") {
                let plan = self.reconcile(&check);
                self.requeue_at = self.requeue_at.into_iter().chain(plan.requeue_at).min();
            }
            if self.objects == before {
                return;
            }
        }
        panic!("the health checks do not converge");
    }

    pub fn reconcile(&mut self, name: &str) -> Plan<MachineHealthCheck> {
        let id = format!("MachineHealthCheck/{name}");
        let observed = self.observe(decode(self.objects[&id].clone()));
        let plan = plan::plan(&observed);
        let before = self.writes;
        for write in plan.writes() {
            for precondition in &write.preconditions {
                let Precondition::Absent { kind, key, .. } = precondition else {
                    panic!("unexpected: {precondition}")
                };
                assert!(
                    !self.objects.contains_key(&format!("{}/{}", kind.name, key.name)),
                    "{precondition} would stop the plan"
                );
            }
            let id = format!("{}/{}", write.kind.name, write.key.name);
            match &write.verb {
                Verb::Patch { body, .. } => self.edit(&id, body.clone()),
                Verb::Create { body } => self.put(&id, body.clone()),
                Verb::Delete { .. } => _ = self.objects.remove(&id).unwrap(),
                _ => panic!("unexpected: {write}"),
            }
            self.writes += 1;
        }
        self.writes += usize::from(plan.object != *observed.check);
        self.objects.insert(id, json!(plan.object));
        if self.writes > before {
            self.events
                .extend(plan.events.iter().map(|event| format!("{}: {}", event.reason, event.message)));
        }
        plan
    }

    fn observe(&self, check: Arc<MachineHealthCheck>) -> Observed {
        let command = Options::augment_args(clap::Command::new("run")).no_binary_name(true);
        let options = Options::from_arg_matches(&command.get_matches_from(&self.flags)).unwrap();
        let settle_time = Duration::from_secs(SETTLE.unsigned_abs());
        let set = |(name, digest): (&String, &String)| {
            let owner = ObjectRef {
                api_group: "cluster.x-k8s.io".into(),
                kind: "MachineSet".into(),
                name: name.clone(),
            };
            (owner, digest.clone())
        };
        let mut other_checks = self.all::<MachineHealthCheck>("MachineHealthCheck");
        other_checks.retain(|other| other.metadata.name != check.metadata.name && other.is_active());
        let machines: Vec<Arc<Machine>> = self.all("Machine");
        let nodes = NodeIndex::new(self.all("Node"), machines.iter().map(AsRef::as_ref));
        Observed {
            cluster: self.all("Cluster").pop(),
            other_checks,
            machines,
            nodes: (self.connected_since.map(|_| nodes)).map_err(|since| Outage {
                cause: Cause::Unreachable,
                message: "No answer".into(),
                since,
            }),
            remediation_readiness: match self.connected_since.map(|since| since + settle_time) {
                Ok(end) if self.now < end => RemediationReadiness::SettlingUntil(end),
                _ => RemediationReadiness::Ready,
            },
            templates: TemplateDigests(self.templates.iter().map(set).collect()),
            external: check.spec.remediation.template_ref.as_ref().map(|_| self.external()),
            settings: Settings { options, grace_period: Duration::from_secs(300) },
            now: self.now,
            check,
        }
    }

    fn external(&self) -> ExternalRemediation {
        let kind = Kind::new("example.com", "v1", "Reboot", "reboots");
        let metadata = ObjectMeta { namespace: Some("default".into()), ..ObjectMeta::default() };
        let request = |name: String| {
            let object = self.objects[&format!("Reboot/{name}")].clone();
            (name, ExternalLookup::example("Reboot", Contract::V1Beta2, object).found().unwrap().clone())
        };
        ExternalRemediation {
            template: if self.has_remediation_template {
                Ok(ResolvedTemplate { kind, metadata, spec: Some(json!({"hard": true})) })
            } else {
                Err(Wait::new(WaitingFor::ValidSpec, "RebootTemplate hard does not exist"))
            },
            requests: self.names("Reboot").into_iter().map(request).collect(),
        }
    }

    pub fn use_reboots(&mut self, check: &str) {
        let reference = json!({"apiVersion": "example.com/v1", "kind": "RebootTemplate", "name": "hard"});
        self.edit(check, json!({"spec": {"remediation": {"templateRef": reference}}}));
    }
}
