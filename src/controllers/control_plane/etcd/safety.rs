//! The checks that must succeed before a Machine or an etcd member is added or removed.

use capstan_api::conditions::name_some;
use capstan_api::names::annotation;
use capstan_api::{ControlPlane, Machine, MetaExt};
use capstan_runtime::{Plan, Wait, WaitingFor, Write};
use capstan_workload::etcd::Member;
use capstan_workload::etcd::report::CORRUPT;

use super::membership::{Roster, majority};
use crate::control_plane::bootstrap::Datastore;
use crate::control_plane::condition_types;
use crate::control_plane::observed::machines::{self, is_outdated};
use crate::shared::disruption::{self, Cause};
use crate::shared::machine_summary;

fn for_etcd(message: impl Into<String>) -> Wait {
    Wait::new(WaitingFor::Etcd, message)
}

impl Roster<'_> {
    /// An alarm stops every change, except the removal of a member that is its cause.
    fn check_alarms(&self, removed: Option<&Member>) -> Result<(), Wait> {
        let is_cure = removed.is_some_and(|member| self.is_surely_corrupt(member));
        let mut alarms = self.etcd.into_iter().flat_map(|report| &report.alarms);
        match alarms.find(|alarm| !(is_cure && *alarm == CORRUPT)) {
            Some(alarm) => {
                Err(for_etcd(format!("etcd has raised the alarm {alarm}: cure it, then disarm it")))
            }
            None => Ok(()),
        }
    }

    /// A healthy stray may be the member of a Machine that a restore has yet to bring back.
    pub(crate) fn check_strays(&self) -> Result<(), Wait> {
        match self.strays().find(|member| member.is_healthy_voter()) {
            Some(stray) => Err(for_etcd(format!(
                "etcd member {} is healthy, and has no Machine: restore its Machine, or stop its host",
                stray.title()
            ))),
            None => Ok(()),
        }
    }

    /// Whether all is well enough for a change that could wait. A Machine that is to be replaced needs only its vital
    /// sign, since its replacement may be the cure for the rest. While Machines are missing, it is enough that each
    /// component is healthy on one.
    pub(crate) fn check_soundness(&self, except: Option<&Machine>) -> Result<(), Wait> {
        self.check_alarms(None)?;
        self.check_strays()?;
        let is_covered = |r#type: &str| {
            self.staying.len() < self.desired
                && self.machines().any(|machine| machine.status.conditions.is_true(r#type))
        };
        let is_other = |machine: &&Machine| except.is_none_or(|it| it.metadata.name != machine.metadata.name);
        for machine in self.staying.iter().copied().filter(is_other) {
            let name = machine.metadata.name();
            let is_kept = !is_outdated(machine) && !machine_summary::needs_remediation(machine);
            let mut needed =
                self.vital_sign().into_iter().chain(condition_types::types(self.observed.datastore));
            let is_wanting = |r#type: &&str| {
                let is_needed = self.vital_sign() == Some(r#type) || (is_kept && !is_covered(r#type));
                is_needed && !machine.status.conditions.is_true(r#type)
            };
            if machine.status.node_ref.is_none() {
                return Err(Wait::new(WaitingFor::Node, format!("Waiting for a Node on Machine {name}")));
            } else if let Some(wanting) = needed.find(is_wanting) {
                let detail = machine.status.conditions.state(wanting).message;
                let message = format!("Waiting for {wanting} on Machine {name}: {detail}");
                return Err(Wait::new(WaitingFor::Machines, message.trim_end_matches([':', ' '])));
            }
        }
        let excepted = except.and_then(|machine| self.member_of(machine)).map(|member| member.id);
        let mut others = self.members().filter(|member| Some(member.id) != excepted);
        others.find_map(Member::trouble).map_or(Ok(()), |trouble| Err(for_etcd(trouble)))
    }

    /// The quorum test, on the membership that would result.
    pub(crate) fn check_removal(&self, member: &Member) -> Result<(), Wait> {
        self.check_alarms(Some(member))?;
        if member.is_learner {
            return Ok(());
        }
        let (title, (voters, healthy)) = (member.title(), self.tally(Some(member)));
        let is_loss = self.is_dependable(member);
        // Nothing joins beside a Machine that has no Node, so that one cannot wait for it.
        let machine = self.machine_of(member).filter(|machine| machine.status.node_ref.is_some());
        if is_loss && machine.is_some() && voters < majority(self.desired) {
            return Err(for_etcd(format!("etcd member {title} has to stay until another has joined")));
        }
        // A joining member may come to vote, and then fail. The second of all has to be trusted in any case.
        let joining = self.staying.iter().filter(|machine| self.member_of(machine).is_none()).count();
        let voters = voters + if is_loss && voters > 1 { joining } else { 0 } + self.possible_late_voters();
        if healthy < majority(voters) {
            let result = format!("{healthy} of {voters} members would be healthy");
            return Err(for_etcd(format!("Removing etcd member {title} would cost quorum: {result}")));
        }
        machine.map_or(Ok(()), |machine| self.check_api_server(machine))?;
        let mut unfinished = self.members().filter(|other| other.is_learner || other.name.is_empty());
        match unfinished.find_map(Member::trouble).filter(|_| is_loss) {
            Some(trouble) => Err(for_etcd(trouble)),
            None => Ok(()),
        }
    }

    /// A Machine may be serving even if its conditions do not say so, as when only its kubelet has stopped.
    fn check_api_server(&self, machine: &Machine) -> Result<(), Wait> {
        let (name, sign) = (machine.metadata.name(), condition_types::API_SERVER);
        if self.machines().any(|other| other.metadata.name() != name && other.status.conditions.is_true(sign))
        {
            return Ok(());
        }
        Err(Wait::new(WaitingFor::Machines, format!("Machine {name} has to stay until another has {sign}")))
    }

    /// Nothing says where another bootstrap provider keeps the cluster's state, or how a host gives up its vote.
    pub(crate) fn check_way_out(&self) -> Result<(), Wait> {
        let ControlPlane { metadata, spec, .. } = &*self.observed.control_plane;
        if self.observed.datastore.is_kubeadm() || metadata.annotation(annotation::UNMANAGED_ETCD).is_some() {
            return Ok(());
        }
        let (kind, key) = (spec.bootstrap.reference("").kind, annotation::UNMANAGED_ETCD);
        let message = format!(
            "Capstan cannot remove the etcd members of a {kind}. If the Machines have none, or each leaves etcd by \
             itself, set the annotation {key}"
        );
        Err(Wait::new(WaitingFor::ValidSpec, message))
    }

    /// Whether the control plane can do without a Machine.
    fn check_loss(&self, machine: &Machine) -> Result<(), Wait> {
        let (name, datastore) = (machine.metadata.name(), self.observed.datastore);
        let refuse = |message: String| Err(Wait::new(WaitingFor::Machines, message));
        let others: Vec<&&Machine> =
            self.staying.iter().filter(|other| other.metadata.name() != name).collect();
        // One that is held by its hook still serves.
        let rest: Vec<&Machine> = self.machines().filter(|other| other.metadata.name() != name).collect();
        if rest.iter().all(|other| other.status.node_ref.is_none()) {
            return refuse(format!("Machine {name} is the only one that serves the cluster"));
        }
        self.check_alarms(self.member_of(machine))?;
        self.check_strays()?;
        if datastore.is_kubeadm() && machine.status.node_ref.is_some() {
            self.check_api_server(machine)?;
        }
        // Some providers give the ID only once the host has joined.
        let may_have_joined =
            machine.spec.provider_id.is_some() || machine.spec.bootstrap.data_secret_name.is_some();
        if datastore == Datastore::Foreign && may_have_joined {
            self.check_way_out()?;
            let ailing: Vec<&str> =
                others.iter().filter(|other| self.is_ailing(other)).map(|it| it.metadata.name()).collect();
            if others.len() - ailing.len() < majority(others.len()) && !ailing.is_empty() {
                let ailing = name_some("Machine", &ailing);
                return refuse(format!("Removing Machine {name} could cost quorum, with {ailing} unhealthy"));
            }
        }
        if let Some(member) = self.member_of(machine) {
            self.check_removal(member)?;
        }
        let is_last = |r#type: &&str| {
            machine.status.conditions.is_true(r#type)
                && !rest.iter().any(|other| other.status.conditions.is_true(r#type))
        };
        if let Some(r#type) = condition_types::types(datastore).find(is_last) {
            refuse(format!("Machine {name} is the only one with {type}"))
        } else if datastore.is_kubeadm() && !machines::has_hook(self.observed, machine) {
            refuse(format!("Machine {name} has yet to get its hook"))
        } else {
            Ok(())
        }
    }

    /// The writes that delete a Machine, if the control plane can do without it.
    pub(crate) fn retirement(&self, machine: &Machine, cause: Cause) -> Result<Vec<Write>, Wait> {
        let permit = disruption::request(self.observed.cluster.as_deref(), cause)?;
        self.check_loss(machine)?;
        let handover = self.member_of(machine).and_then(|member| self.handover(member));
        Ok(Write::all_requiring(
            self.confirmation(),
            handover.into_iter().chain(permit.delete_machine(&machine.metadata)),
        ))
    }

    pub(crate) fn retire(
        &self,
        machine: &Machine,
        cause: Cause,
        plan: &mut Plan<ControlPlane>,
    ) -> Result<Wait, Wait> {
        plan.write_all(self.retirement(machine, cause)?);
        Ok(Wait::new(WaitingFor::Deletion, format!("Deleting Machine {}", machine.metadata.name())))
    }
}
