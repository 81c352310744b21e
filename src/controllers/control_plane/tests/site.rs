//! A model of the workload cluster: its hosts, its etcd, and the objects that kubeadm leaves in it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::super::{Datastore, Inside, Observed, expiry, members, upgrade};
use crate::api::{MetaExt, SignedDuration, Timestamp};
use crate::controllers::fixtures::{decode, merge};
use crate::runtime::{Verb, Write};
use crate::workload::etcd::report::{self, Health, Member, Report};
use crate::workload::{Cause, Component, Outage};

const ROLE: &str = "node-role.kubernetes.io/control-plane";
pub const KUBEADM_CONFIG: &str = "ConfigMap/kubeadm-config";

#[derive(Clone, Default)]
pub struct Site {
    /// By the name of the Machine, which is also that of the Node.
    pub hosts: BTreeMap<String, Host>,
    pub members: Vec<Seat>,
    pub leader: u64,
    pub alarms: Vec<String>,
    /// By `Kind/name`.
    pub objects: BTreeMap<String, Value>,
    pub outage: Option<Outage>,
    /// What the planner is shown in place of the truth, until a confirmation fails.
    pub stale_report: Option<Report>,
    /// Whether a Node is known only after its member has joined, as when an add-on sets its provider ID.
    pub has_late_nodes: bool,
    /// Whether a member votes from the moment that it is added, as before Kubernetes 1.29.
    pub skips_learning: bool,
    /// Whether the API servers listen where no port-forward reaches them.
    pub hides_certificates: bool,
    pub quorum_lost_at: Option<Timestamp>,
    last_id: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub is_dead: bool,
    pub has_node: bool,
    pub has_asked_to_join: bool,
    pub is_untainted: bool,
    pub broken: Option<Component>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Seat {
    pub id: u64,
    pub host: String,
    pub has_started: bool,
    pub is_learner: bool,
}

impl Site {
    pub fn seat(&self, host: &str) -> Option<&Seat> {
        self.members.iter().find(|seat| seat.host == host)
    }

    pub fn is_up(&self, seat: &Seat) -> bool {
        seat.has_started && self.hosts.get(&seat.host).is_some_and(|host| !host.is_dead)
    }

    pub fn has_quorum(&self) -> bool {
        let voters = || self.members.iter().filter(|seat| !seat.is_learner);
        2 * voters().filter(|seat| self.is_up(seat)).count() > voters().count()
    }

    /// A dead leader's place is taken at once.
    pub fn leader(&self) -> Option<&Seat> {
        let able = self.members.iter().filter(|seat| self.is_up(seat) && !seat.is_learner);
        able.min_by_key(|seat| seat.id != self.leader).filter(|_| self.has_quorum())
    }

    pub fn add_member(&mut self, host: &str, has_started: bool, is_learner: bool) {
        self.last_id += 1;
        self.members.push(Seat { id: self.last_id, host: host.to_owned(), has_started, is_learner });
    }

    pub fn report(&self) -> Option<Report> {
        let member = |seat: &Seat| Member {
            id: seat.id,
            name: if seat.has_started { seat.host.clone() } else { String::new() },
            is_learner: seat.is_learner,
            health: match (self.is_up(seat), seat.is_learner) {
                (false, _) => Health::Unreachable,
                (true, true) => Health::Stalled,
                (true, false) => Health::Serving,
            },
            detail: "no connection in time".to_owned(),
        };
        let (members, alarms) = (self.members.iter().map(member).collect(), self.alarms.clone());
        Some(Report { members, leader: Some(self.leader()?.id), alarms })
    }

    /// Nothing is refused for safety's sake, so that only the planner stands between a change and a loss of quorum.
    pub fn call(&mut self, action: &str, body: &Value) -> bool {
        let Some(report) = self.report() else { return false };
        match action {
            report::CONFIRM => {
                self.stale_report = None;
                return json!(report) == *body;
            }
            report::MOVE_LEADER => self.leader = body.as_u64().unwrap(),
            _ => self.members.retain(|seat| seat.id != body.as_u64().unwrap()),
        }
        true
    }

    pub fn store(&mut self, id: &str, write: &Write) {
        match &write.verb {
            Verb::Create { body } => assert!(self.objects.insert(id.to_owned(), body.clone()).is_none()),
            Verb::Patch { body, .. } => merge(self.objects.get_mut(id).unwrap(), body),
            _ => panic!("unexpected: {write}"),
        }
    }

    /// What `kubeadm init` stores, less its RBAC.
    pub fn initialize(&mut self, version: &str) {
        let configuration = format!(
            "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nkubernetesVersion: {version}\n\
             imageRepository: registry.k8s.io\nnetworking:\n  dnsDomain: cluster.local\nscheduler: {{}}\n"
        );
        let running = |name: &str, image: &str| {
            let containers = json!([{"name": "sidecar", "image": "side:1"}, {"name": name, "image": image}]);
            json!({"spec": {"template": {"spec": {"containers": containers}}}})
        };
        for (id, mut object) in [
            (KUBEADM_CONFIG, json!({"data": {"ClusterConfiguration": configuration}})),
            ("ConfigMap/kubelet-config", json!({"data": {"kubelet": "maxPods: 9"}})),
            ("DaemonSet/kube-proxy", running("kube-proxy", &format!("registry.k8s.io/kube-proxy:{version}"))),
            ("Deployment/coredns", running("coredns", "registry.k8s.io/coredns/coredns:v1.12.0")),
        ] {
            object["metadata"] = json!({"name": id.split_once('/').unwrap().1, "namespace": "kube-system"});
            self.objects.insert(id.to_owned(), object);
        }
    }

    pub fn configuration(&self) -> Value {
        serde_saphyr::from_str(self.objects[KUBEADM_CONFIG]["data"]["ClusterConfiguration"].as_str().unwrap())
            .unwrap()
    }

    pub fn image(&self, id: &str) -> &str {
        self.objects[id]["spec"]["template"]["spec"]["containers"][1]["image"].as_str().unwrap()
    }

    pub fn inside(&self, observed: &Observed) -> Result<Inside, Outage> {
        self.outage.clone().map_or(Ok(()), Err)?;
        let mut inside = Inside::default();
        if !observed.datastore.is_kubeadm() {
            return Ok(inside);
        }
        for (name, host) in self.hosts.iter().filter(|(_, host)| host.has_node) {
            let ready = json!({"type": "Ready", "status": if host.is_dead { "Unknown" } else { "True" }});
            let taints =
                Vec::from_iter((!host.is_untainted).then(|| json!({"key": ROLE, "effect": "NoSchedule"})));
            inside.nodes.push(Arc::new(decode(json!({
                "metadata": {"name": name, "labels": {ROLE: ""}},
                "spec": {"providerID": format!("Machine/{name}"), "taints": taints},
                "status": {"conditions": [ready]},
            }))));
            let has_state =
                observed.datastore == Datastore::External || self.seat(name).is_some_and(|it| !it.is_learner);
            for component in
                [Component::ApiServer, Component::ControllerManager, Component::Scheduler, Component::Etcd]
            {
                let status = match has_state && host.broken != Some(component) {
                    true => json!({"conditions": [{"type": "Ready", "status": "True"}]}),
                    false => {
                        json!({"containerStatuses": [{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]})
                    }
                };
                let pod = json!({"metadata": {"name": component.pod(name).name}, "status": status});
                inside.pods.push(Arc::new(decode(pod)));
            }
        }
        if observed.datastore == Datastore::Stacked {
            let is_known = observed.machines().any(|machine| members::node_name(machine).is_some());
            let report = self.stale_report.clone().or_else(|| self.report()).filter(|_| is_known);
            inside.etcd = Some(report.map(Arc::new).ok_or_else(|| Outage {
                cause: Cause::Unreachable,
                message: "No etcd member answers".to_owned(),
                since: self.quorum_lost_at.unwrap_or_default(),
            }));
        }
        let reads = upgrade::wanted_reads(observed);
        let found = reads.iter().filter_map(|(kind, key)| {
            let object = self.objects.get(&format!("{}/{}", kind.name, key.name))?;
            Some(((kind.name.clone(), key.name.clone()), object.clone()))
        });
        inside.stored = (!reads.is_empty()).then(|| Ok(found.collect()));
        let expiry = observed.now + SignedDuration::from_hours(365 * 24);
        inside.expiries = expiry::unread(observed, &inside)
            .filter(|_| !self.hides_certificates)
            .map(|(machine, _)| (machine.metadata.name().to_owned(), expiry))
            .collect();
        Ok(inside)
    }
}
