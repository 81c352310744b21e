//! A model of what the Machine controller, the providers and kubeadm do to a Machine.

use serde_json::json;

use super::super::Datastore;
use super::name;
use super::site::Host;
use super::world::World;
use crate::api::conditions::Verdict;
use crate::api::names::annotation;
use crate::api::{Machine, MetaExt};

/// No host boots this version.
pub const MISTYPED: &str = "v1.35.99";

impl World {
    /// Takes a Machine as far as it can go without the planner.
    pub fn advance(&mut self, id: &str) {
        for _ in 0..6 {
            self.step_host(id);
            self.step_machine(id);
        }
    }

    /// One step of kubeadm's. A host goes on with that until it is destroyed.
    pub fn step_host(&mut self, id: &str) {
        let Some(host) = self.site.hosts.get(name(id)).filter(|host| !host.is_dead).cloned() else { return };
        let (version, is_stacked) =
            (self.get::<Machine>(id).spec.version.unwrap(), self.datastore() == Datastore::Stacked);
        let site = &mut self.site;
        let seat = site.members.iter().position(|seat| seat.host == name(id));
        let mut next = host.clone();
        if site.objects.is_empty() {
            site.initialize(&version);
            site.add_member(name(id), true, false);
            (next.has_node, next.has_asked_to_join) = (true, true);
        } else if !host.has_node && (!site.has_late_nodes || !is_stacked) {
            next.has_node = true;
        } else if !is_stacked {
        } else if !host.has_asked_to_join {
            if site.members.iter().all(|seat| site.is_up(seat) && !seat.is_learner) {
                site.add_member(name(id), false, !site.skips_learning || site.members.len() == 1);
                next.has_asked_to_join = true;
            }
        } else if let Some(seat) = seat.filter(|_| site.has_quorum()).map(|index| &mut site.members[index]) {
            next.has_node |= seat.has_started && !seat.is_learner;
            seat.is_learner &= !seat.has_started;
            seat.has_started = true;
        }
        site.hosts.insert(name(id).to_owned(), next);
    }

    /// One pass of the Machine controller, with the providers' answer to it.
    pub fn step_machine(&mut self, id: &str) {
        if !self.objects.contains_key(id) {
            return;
        }
        let machine = self.get::<Machine>(id);
        let parts: Vec<String> = self
            .objects
            .keys()
            .filter(|it| *it != id && it.ends_with(&id["Machine".len()..]))
            .cloned()
            .collect();
        let mut keys = machine.metadata.annotations.iter().flatten().map(|(key, _)| key);
        if !machine.metadata.is_deleting() {
            self.bring_up(id, &machine, &parts);
        } else if keys.any(|key| key.starts_with(annotation::PRE_TERMINATE_HOOK_PREFIX)) {
            self.set_condition(id, "Deleting", Verdict::yes("WaitingForPreTerminateHook"));
            if self.site.hosts.get(name(id)).is_some_and(|host| host.has_node) {
                self.patch(id, json!({"status": {"nodeRef": {"name": name(id)}}}));
            }
        } else {
            self.objects.retain(|other, _| other != id && !parts.contains(other));
            self.site.hosts.remove(name(id));
        }
    }

    fn bring_up(&mut self, id: &str, machine: &Machine, parts: &[String]) {
        if machine.spec.provider_id.is_none()
            && parts.len() == 2
            && machine.spec.version.as_deref() != Some(MISTYPED)
        {
            self.patch(id, json!({"spec": {"providerID": id, "bootstrap": {"dataSecretName": "data"}}}));
            self.site.hosts.insert(name(id).to_owned(), Host::default());
        }
        let Some(host) = self.site.hosts.get(name(id)).filter(|host| host.has_node).cloned() else { return };
        let config = self.objects.get(&Self::parts(id)[1]);
        let expiry =
            config.map(|config| config["metadata"]["annotations"][annotation::CERTIFICATES_EXPIRY].clone());
        self.patch(id, json!({"status": {"nodeRef": {"name": name(id)}, "certificatesExpiryDate": expiry}}));

        let conditions = &machine.status.conditions;
        let node =
            if host.is_dead { Verdict::unknown("NodeReadyUnknown") } else { Verdict::yes("NodeReady") };
        let is_ready = node.is_true()
            && conditions.get("HealthCheckSucceeded").is_none()
            && machine.spec.readiness_gates.iter().all(|gate| conditions.is_true(&gate.condition_type));
        let ready = if is_ready { Verdict::yes("Ready") } else { Verdict::no("NotReady") };
        for (r#type, verdict) in
            [("NodeReady", &node), ("NodeHealthy", &node), ("Ready", &ready), ("Available", &ready)]
        {
            self.set_condition(id, r#type, verdict.clone());
        }
    }

    pub fn host(&mut self, id: &str) -> &mut Host {
        self.site.hosts.get_mut(name(id)).unwrap()
    }

    /// As a health check does.
    pub fn mark(&mut self, id: &str) {
        if self.get::<Machine>(id).status.conditions.get("HealthCheckSucceeded").is_none() {
            self.set_condition(id, "HealthCheckSucceeded", Verdict::no("UnhealthyNode"));
            self.set_condition(id, "OwnerRemediated", Verdict::no("WaitingForRemediation"));
        }
    }

    /// The Machines that have no host yet.
    pub fn unborn(&self) -> Vec<String> {
        self.ids("Machine").into_iter().filter(|id| !self.site.hosts.contains_key(name(id))).collect()
    }

    /// Runs until a Machine is made, and leaves that one without a host.
    pub fn next_unborn(&mut self) -> String {
        while self.unborn().is_empty() {
            self.ids("Machine").iter().for_each(|id| self.advance(id));
            self.settle();
        }
        self.unborn().remove(0)
    }

    pub fn leading(&self) -> String {
        format!("Machine/{}", self.site.leader().unwrap().host)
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
                self.site.members.iter().map(|seat| format!("Machine/{}", seat.host)).collect();
            hosts.sort();
            assert_eq!(hosts, self.ids("Machine"));
        }
    }
}
