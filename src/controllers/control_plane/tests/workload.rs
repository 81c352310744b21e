//! A model of the workload cluster: its hosts, its etcd, and the objects that kubeadm leaves in it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use capstan_api::{MetaExt, SignedDuration, Timestamp};
use capstan_runtime::{ActionResult, Verb, Write};
use capstan_workload::etcd::report::{Health, Member, Report};
use capstan_workload::etcd::{Confirmation, EtcdChange};
use capstan_workload::{Cause, Component, Outage};
use serde_json::{Value, json};

use crate::control_plane::bootstrap::Datastore;
use crate::control_plane::certificates::expiry;
use crate::control_plane::etcd::late_join;
use crate::control_plane::observed::{Observed, WorkloadState, machines};
use crate::control_plane::rollout::upgrade;
use crate::fixtures::{decode, merge};

const ROLE: &str = "node-role.kubernetes.io/control-plane";
pub const KUBEADM_CONFIG: &str = "ConfigMap/kubeadm-config";

#[derive(Clone, Default)]
pub struct WorkloadCluster {
    /// By the name of the Machine, which is also that of the Node.
    pub hosts: BTreeMap<String, Host>,
    pub members: Vec<EtcdMember>,
    pub leader: u64,
    pub alarms: Vec<String>,
    /// The members that the alarm CORRUPT names. It outlasts their removal.
    pub corrupt: Vec<u64>,
    /// The ID of the learner that has no host.
    pub placeholder: Option<u64>,
    pub has_external_etcd: bool,
    /// The hosts whose bootstrap token has been deleted.
    pub revoked: BTreeSet<String>,
    /// By `Kind/name`.
    pub objects: BTreeMap<String, Value>,
    pub outage: Option<Outage>,
    /// An outdated report that the planner is shown, until it asks for a confirmation.
    pub stale_report: Option<Report>,
    /// Whether a Node is known only after its member has joined, as when an add-on sets its provider ID.
    pub has_late_nodes: bool,
    /// Whether a Machine gets its provider ID only once its host has a Node.
    pub has_late_provider_ids: bool,
    /// The `join_delay` of the hosts that are made from here on.
    pub join_delay: u32,
    /// Whether a member votes from the moment that it is added, as before Kubernetes 1.29.
    pub skips_learning: bool,
    /// Whether the API servers listen where no port-forward reaches them.
    pub hides_certificates: bool,
    pub last_etcd_change: Option<Arc<ActionResult<EtcdChange>>>,
    pub quorum_lost_at: Option<Timestamp>,
    last_id: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub is_dead: bool,
    /// Its containers run on, but no port-forward reaches them.
    pub is_kubelet_down: bool,
    pub has_node: bool,
    /// When it read the cluster's settings, which is the last step that needs its token.
    pub token_used_at: Option<Timestamp>,
    /// How many steps it idles before it asks to join etcd.
    pub join_delay: u32,
    pub has_asked_to_join: bool,
    pub is_untainted: bool,
    pub broken: Option<Component>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EtcdMember {
    pub id: u64,
    pub host: String,
    pub has_started: bool,
    pub is_learner: bool,
}

impl WorkloadCluster {
    pub fn member_on(&self, host: &str) -> Option<&EtcdMember> {
        self.members.iter().find(|member| member.host == host)
    }

    pub fn is_up(&self, member: &EtcdMember) -> bool {
        member.has_started && self.hosts.get(&member.host).is_some_and(|host| !host.is_dead)
    }

    pub fn has_quorum(&self) -> bool {
        let voters = || self.members.iter().filter(|member| !member.is_learner);
        2 * voters().filter(|member| self.is_up(member)).count() > voters().count()
    }

    /// Whether some API server answers.
    pub fn is_serving(&self) -> bool {
        if self.has_external_etcd {
            self.hosts.values().any(|host| host.has_node && !host.is_dead)
        } else {
            self.has_quorum()
        }
    }

    pub fn is_reachable(&self, member: &EtcdMember) -> bool {
        self.is_up(member) && !self.hosts[&member.host].is_kubelet_down
    }

    /// etcd adds a member only while every voter is up, and no learner beside another.
    pub fn admits_member(&self, is_learner: bool) -> bool {
        self.members.iter().all(|member| self.is_up(member) && !member.is_learner)
            && !(is_learner && self.placeholder.is_some())
    }

    /// A dead leader's place is taken at once.
    pub fn leader(&self) -> Option<&EtcdMember> {
        let able = self.members.iter().filter(|member| self.is_up(member) && !member.is_learner);
        able.min_by_key(|member| member.id != self.leader).filter(|_| self.has_quorum())
    }

    pub fn add_member(&mut self, host: &str, has_started: bool, is_learner: bool) {
        self.last_id += 1;
        self.members.push(EtcdMember { id: self.last_id, host: host.to_owned(), has_started, is_learner });
    }

    pub fn report(&self) -> Option<Report> {
        let describe = |member: &EtcdMember| Member {
            id: member.id,
            name: if member.has_started { member.host.clone() } else { String::new() },
            is_learner: member.is_learner,
            health: match (self.is_reachable(member), member.is_learner) {
                (false, _) => Health::Unreachable,
                (true, _) if self.corrupt.contains(&member.id) => Health::Corrupt,
                (true, true) => Health::Stalled,
                (true, false) => Health::Serving,
            },
            detail: "no connection in time".to_owned(),
        };
        self.members.iter().find(|member| self.is_reachable(member) && !member.is_learner)?;
        let members = self.members.iter().map(describe).collect();
        let corrupt = (!self.corrupt.is_empty()).then(|| "CORRUPT".to_owned());
        let alarms = corrupt.into_iter().chain(self.alarms.clone()).collect();
        let (placeholder, corrupt) = (self.placeholder, self.corrupt.clone());
        Some(Report {
            members,
            placeholder,
            leader: Some(self.leader()?.id),
            alarms,
            corrupt,
            ..Report::default()
        })
    }

    pub fn confirm(&mut self, expected: &Confirmation) -> bool {
        let Some(report) = self.report() else { return false };
        self.stale_report = None;
        json!(report) == expected.0
    }

    /// This refuses no removal as unsafe, so that only the planner protects quorum.
    pub fn change(&mut self, change: EtcdChange) -> bool {
        if self.report().is_none() {
            return false;
        }
        match change {
            EtcdChange::MoveLeaderTo(_) if !self.is_reachable(self.leader().unwrap()) => return false,
            EtcdChange::MoveLeaderTo(id) => self.leader = id,
            EtcdChange::AddPlaceholder if !self.admits_member(true) => return false,
            EtcdChange::AddPlaceholder => {
                self.last_id += 1;
                self.placeholder = Some(self.last_id);
            }
            EtcdChange::DisarmCorruptAlarm(disarmed) => self.corrupt.retain(|id| *id != disarmed),
            EtcdChange::RemoveMember(id) if Some(id) == self.placeholder => self.placeholder = None,
            EtcdChange::RemoveMember(id) => self.members.retain(|member| member.id != id),
        }
        true
    }

    pub fn store(&mut self, id: &str, write: &Write) {
        match &write.verb {
            Verb::Create { body } => assert!(self.objects.insert(id.to_owned(), body.clone()).is_none()),
            Verb::Patch { body, .. } => merge(self.objects.get_mut(id).unwrap(), body),
            Verb::Delete { .. } => assert!(self.revoked.insert(write.key.name.clone())),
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

    pub fn observe(&self, observed: &Observed) -> Result<WorkloadState, Outage> {
        self.outage.clone().map_or(Ok(()), Err)?;
        let mut workload =
            WorkloadState { last_etcd_change: self.last_etcd_change.clone(), ..WorkloadState::default() };
        if !observed.datastore.is_kubeadm() {
            return Ok(workload);
        }
        if self.has_external_etcd && !self.is_serving() {
            let since = self.quorum_lost_at.unwrap_or_default();
            return Err(Outage {
                cause: Cause::Unreachable,
                message: "No API server answers".to_owned(),
                since,
            });
        }
        for (name, host) in self.hosts.iter().filter(|(_, host)| host.has_node) {
            let ready = json!({"type": "Ready", "status": if host.is_dead || host.is_kubelet_down { "Unknown" } else { "True" }});
            let taints =
                Vec::from_iter((!host.is_untainted).then(|| json!({"key": ROLE, "effect": "NoSchedule"})));
            workload.nodes.push(Arc::new(decode(json!({
                "metadata": {"name": name, "labels": {ROLE: ""}},
                "spec": {"providerID": format!("Machine/{name}"), "taints": taints},
                "status": {"conditions": [ready]},
            }))));
            let has_state = observed.datastore == Datastore::External
                || self.member_on(name).is_some_and(|it| !it.is_learner);
            for component in
                [Component::ApiServer, Component::ControllerManager, Component::Scheduler, Component::Etcd]
            {
                let status = if has_state && host.broken != Some(component) {
                    json!({"conditions": [{"type": "Ready", "status": "True"}]})
                } else {
                    json!({"containerStatuses": [{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]})
                };
                let pod = json!({"metadata": {"name": component.pod(name).name}, "status": status});
                workload.pods.push(Arc::new(decode(pod)));
            }
        }
        if observed.datastore == Datastore::Stacked {
            let is_known = observed.machines().any(|machine| machines::node_name(machine).is_some());
            let report = self.stale_report.clone().or_else(|| self.report()).filter(|_| is_known);
            workload.etcd = Some(report.map(Arc::new).ok_or_else(|| Outage {
                cause: Cause::Unreachable,
                message: "No etcd member answers".to_owned(),
                since: self.quorum_lost_at.unwrap_or_default(),
            }));
        }
        for (name, _) in late_join::tokens_to_revoke(observed) {
            let secret = (!self.revoked.contains(name)).then(|| decode(json!({"name": name})));
            workload.tokens.insert(name.to_owned(), secret);
        }
        let reads = upgrade::objects_to_fetch(observed);
        let found = reads.iter().filter_map(|(kind, key)| {
            let object = self.objects.get(&format!("{}/{}", kind.name, key.name))?;
            Some(((kind.name.clone(), key.name.clone()), object.clone()))
        });
        workload.fetched = (!reads.is_empty()).then(|| Ok(found.collect()));
        let expiry = observed.now + SignedDuration::from_hours(365 * 24);
        workload.expiries = expiry::machines_to_read(observed, &workload)
            .filter(|_| !self.hides_certificates)
            .map(|(machine, _)| (machine.metadata.name().to_owned(), expiry))
            .collect();
        Ok(workload)
    }
}
