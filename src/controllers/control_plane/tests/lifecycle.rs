//! A model of what the Machine controller, the providers and kubeadm do to a Machine.

use capstan_api::conditions::ConditionState;
use capstan_api::names::annotation;
use capstan_api::{Machine, MetaExt, SignedDuration};
use serde_json::json;

use super::name;
use super::workload::Host;
use super::world::World;
use crate::control_plane::bootstrap::Datastore;

/// No host boots this version.
pub const MISTYPED: &str = "v1.35.99";
/// A kubeadm that adds no learner cannot be kept out of etcd. The model assumes that it gives up this long after it has
/// used its token.
const JOIN_TIMEOUT: SignedDuration = SignedDuration::from_mins(9);

impl World {
    /// Takes a Machine as far as it can go without the planner.
    pub fn advance(&mut self, id: &str) {
        for _ in 0..6 {
            self.step_host(id);
            self.step_machine(id);
        }
    }

    /// One step of kubeadm on the Machine's host. A host keeps running kubeadm until it is destroyed.
    pub fn step_host(&mut self, id: &str) {
        let Some(host) = self.workload.hosts.get(name(id)).filter(|host| !host.is_dead).cloned() else {
            return;
        };
        let (version, is_stacked) =
            (self.get::<Machine>(id).spec.version.unwrap(), self.datastore() == Datastore::Stacked);
        let workload = &mut self.workload;
        let member = workload.members.iter().position(|member| member.host == name(id));
        let is_first_machine = workload.objects.is_empty();
        if !is_first_machine
            && host.token_used_at.is_none()
            && (workload.revoked.contains(name(id)) || !workload.is_serving())
        {
            return;
        }
        let mut next = host.clone();
        let token_used_at = *next.token_used_at.get_or_insert(self.now);
        if is_first_machine {
            workload.initialize(&version);
            workload.add_member(name(id), true, false);
            workload.has_external_etcd = !is_stacked;
            (next.has_node, next.has_asked_to_join) = (true, true);
        } else if !host.has_node && (!workload.has_late_nodes || !is_stacked) {
            next.has_node = true;
        } else if !is_stacked {
        } else if host.join_delay > 0 {
            next.join_delay -= 1;
        } else if !host.has_asked_to_join {
            if workload.skips_learning && self.now > token_used_at + JOIN_TIMEOUT {
                next.has_asked_to_join = true;
            } else if workload.admits_member(!workload.skips_learning) {
                workload.add_member(name(id), false, !workload.skips_learning);
                next.has_asked_to_join = true;
            }
        } else if let Some(index) = member {
            let has_quorum = workload.has_quorum();
            let member = &mut workload.members[index];
            next.has_node |= has_quorum && member.has_started && !member.is_learner;
            member.is_learner &= !(has_quorum && member.has_started);
            member.has_started = true;
        }
        workload.hosts.insert(name(id).to_owned(), next);
    }

    /// One reconcile of the Machine controller, with the providers' response to it.
    pub fn step_machine(&mut self, id: &str) {
        if !self.objects.contains_key(id) {
            return;
        }
        let machine = self.get::<Machine>(id);
        let object_ids: Vec<String> = self
            .objects
            .keys()
            .filter(|it| *it != id && it.ends_with(&id["Machine".len()..]))
            .cloned()
            .collect();
        let mut keys = machine.metadata.annotations.iter().flatten().map(|(key, _)| key);
        if !machine.metadata.is_deleting() {
            self.bring_up(id, &machine, &object_ids);
        } else if keys.any(|key| key.starts_with(annotation::PRE_TERMINATE_HOOK_PREFIX)) {
            self.set_condition(id, "Deleting", ConditionState::yes("WaitingForPreTerminateHook"));
            if self.workload.hosts.get(name(id)).is_some_and(|host| host.has_node) {
                self.patch(id, json!({"status": {"nodeRef": {"name": name(id)}}}));
            }
        } else {
            self.objects.retain(|other, _| other != id && !object_ids.contains(other));
            self.workload.hosts.remove(name(id));
            self.workload.revoked.remove(name(id));
            // A first host can come up just after its Machine is deleted. The next one then starts afresh.
            if self.workload.hosts.is_empty() && !self.is_initialized() {
                self.workload.objects.clear();
                self.workload.members.clear();
            }
        }
    }

    fn bring_up(&mut self, id: &str, machine: &Machine, object_ids: &[String]) {
        if machine.spec.provider_id.is_none()
            && object_ids.len() == 2
            && machine.spec.version.as_deref() != Some(MISTYPED)
        {
            let new = Host { join_delay: self.workload.join_delay, ..Host::default() };
            let has_node = self.workload.hosts.entry(name(id).to_owned()).or_insert(new).has_node;
            let provider_id = (has_node || !self.workload.has_late_provider_ids).then_some(id);
            self.patch(
                id,
                json!({"spec": {"providerID": provider_id, "bootstrap": {"dataSecretName": "data"}}}),
            );
        }
        let Some(host) = self.workload.hosts.get(name(id)).filter(|host| host.has_node).cloned() else {
            return;
        };
        let config = self.objects.get(&Self::object_ids(id)[1]);
        let expiry =
            config.map(|config| config["metadata"]["annotations"][annotation::CERTIFICATES_EXPIRY].clone());
        self.patch(id, json!({"status": {"nodeRef": {"name": name(id)}, "certificatesExpiryDate": expiry}}));

        let conditions = &machine.status.conditions;
        let node = if host.is_dead || host.is_kubelet_down {
            ConditionState::unknown("NodeReadyUnknown")
        } else {
            ConditionState::yes("NodeReady")
        };
        let is_ready = node.is_true()
            && conditions.get("HealthCheckSucceeded").is_none()
            && machine.spec.readiness_gates.iter().all(|gate| conditions.is_true(&gate.condition_type));
        let ready = if is_ready { ConditionState::yes("Ready") } else { ConditionState::no("NotReady") };
        for (r#type, state) in
            [("NodeReady", &node), ("NodeHealthy", &node), ("Ready", &ready), ("Available", &ready)]
        {
            self.set_condition(id, r#type, state.clone());
        }
    }

    pub fn is_initialized(&self) -> bool {
        let control_plane = self.objects.get(super::world::CONTROL_PLANE);
        control_plane.is_some_and(|it| it["status"]["initialization"].is_object())
    }

    pub fn host(&mut self, id: &str) -> &mut Host {
        self.workload.hosts.get_mut(name(id)).unwrap()
    }

    /// Marks the Machine as needing remediation, as a health check does.
    pub fn mark(&mut self, id: &str) {
        if self.get::<Machine>(id).status.conditions.get("HealthCheckSucceeded").is_none() {
            self.set_condition(id, "HealthCheckSucceeded", ConditionState::no("UnhealthyNode"));
            self.set_condition(id, "OwnerRemediated", ConditionState::no("WaitingForRemediation"));
        }
    }

    /// The Machines that have no host yet.
    pub fn without_host(&self) -> Vec<String> {
        self.ids("Machine").into_iter().filter(|id| !self.workload.hosts.contains_key(name(id))).collect()
    }

    /// Runs until a Machine is created, and returns that Machine before it has a host.
    pub fn next_without_host(&mut self) -> String {
        while self.without_host().is_empty() {
            self.ids("Machine").iter().for_each(|id| self.advance(id));
            self.settle();
        }
        self.without_host().remove(0)
    }

    pub fn leading(&self) -> String {
        format!("Machine/{}", self.workload.leader().unwrap().host)
    }

    pub fn following(&self) -> Vec<String> {
        self.ids("Machine").into_iter().filter(|id| *id != self.leading()).collect()
    }

    /// The counts of Machines and members, and the Ready condition, must all say that the work is done.
    #[track_caller]
    pub fn assert_finished(&self, replicas: usize) {
        let ready = self.condition("Ready");
        assert!(
            ready.is_true(),
            "{ready:?}\n{:#}",
            self.objects[super::world::CONTROL_PLANE]["status"]["conditions"]
        );
        assert_eq!(self.ids("Machine").len(), replicas);
        if self.datastore() == Datastore::Stacked {
            let mut hosts: Vec<String> =
                self.workload.members.iter().map(|member| format!("Machine/{}", member.host)).collect();
            hosts.sort();
            assert_eq!(hosts, self.ids("Machine"));
            assert_eq!(self.workload.placeholder, None);
        }
    }
}
