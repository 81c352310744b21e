//! The Machines beside etcd's members, and the tests that a change to either has to pass.
//!
//! A roster exists only while the cluster and its etcd can be seen. So nothing here rests on what was last known.

use capstan_api::names::condition;
use capstan_api::{Machine, MetaExt};
use capstan_runtime::{Precondition, Wait, WaitingFor, Write};
use capstan_workload::etcd::{Member, Report};

use super::joining::{may_be_joining, needs_learner_slot};
use crate::control_plane::bootstrap::Datastore;
use crate::control_plane::condition_types;
use crate::control_plane::observed::Observed;
use crate::control_plane::observed::machines::{self, is_outdated};
use crate::shared::machine_summary;

pub(crate) struct Roster<'a> {
    pub observed: &'a Observed,
    /// With fresh conditions, as are those that are `leaving`.
    pub staying: Vec<&'a Machine>,
    pub leaving: Vec<&'a Machine>,
    pub etcd: Option<&'a Report>,
    pub desired: usize,
}

pub(crate) fn majority(voters: usize) -> usize {
    voters / 2 + 1
}

impl<'a> Roster<'a> {
    pub(crate) fn new(observed: &'a Observed, judged: &'a [Machine]) -> Result<Self, Wait> {
        let inside = observed.inside.as_ref().map_err(|outage| Wait::from(outage.clone()))?;
        let etcd = inside.etcd.as_ref().map(Result::as_deref).transpose();
        let (leaving, staying) = judged.iter().partition(|machine| machine.metadata.is_deleting());
        Ok(Self {
            observed,
            staying,
            leaving,
            etcd: etcd.map_err(|outage| Wait::new(WaitingFor::Etcd, &outage.message))?,
            desired: observed.control_plane.desired_replicas().try_into().unwrap_or_default(),
        })
    }

    pub(super) fn machines(&self) -> impl Iterator<Item = &'a Machine> {
        self.staying.iter().chain(&self.leaving).copied()
    }

    pub(super) fn members(&self) -> impl Iterator<Item = &'a Member> {
        self.etcd.into_iter().flat_map(|report| &report.members)
    }

    /// The member that has the name of the Machine's Node.
    pub(crate) fn named_member(&self, machine: &Machine) -> Option<&'a Member> {
        self.etcd?.member_on(machines::node_name(machine)?)
    }

    /// In the course of a join, the member may have no name yet, or the Machine no Node. The two are then a pair if
    /// there is no other way to pair them.
    pub(crate) fn member_of(&self, machine: &Machine) -> Option<&'a Member> {
        self.named_member(machine).or_else(|| {
            let nodes: Vec<&str> = self.machines().filter_map(machines::node_name).collect();
            let mut candidates = self.members().filter(|member| {
                let is_taken = nodes.contains(&&*member.name) || self.is_on_another_host(member, machine);
                member.name.is_empty() || (machine.status.node_ref.is_none() && !is_taken)
            });
            let is_sole = self.machines().filter(|machine| self.named_member(machine).is_none()).count() == 1
                && machines::strangers(self.observed).is_empty();
            candidates.next().filter(|_| is_sole && candidates.next().is_none())
        })
    }

    fn is_on_another_host(&self, member: &Member, machine: &Machine) -> bool {
        let node = self.observed.inside.iter().find_map(|inside| inside.node(&member.name));
        let id = node.map(|node| &node.spec.provider_id).filter(|id| !id.is_empty());
        id.is_some() && id != machine.spec.provider_id.as_ref()
    }

    pub(super) fn machine_of(&self, member: &Member) -> Option<&'a Machine> {
        self.machines().find(|machine| self.member_of(machine).is_some_and(|own| own.id == member.id))
    }

    /// The members that have no Machine.
    pub(crate) fn strays(&self) -> impl Iterator<Item = &'a Member> {
        self.members().filter(|member| self.machine_of(member).is_none())
    }

    /// A host that no hook holds can die at any moment.
    pub(super) fn is_dependable(&self, member: &Member) -> bool {
        member.is_healthy_voter()
            && !self.machine_of(member).is_some_and(|machine| machines::is_let_go(self.observed, machine))
    }

    /// How many voters there would be without a member, and how many of them are dependable.
    pub(crate) fn tally(&self, without: Option<&Member>) -> (usize, usize) {
        let voters: Vec<&Member> = (self.members())
            .filter(|member| !member.is_learner && without.is_none_or(|gone| gone.id != member.id))
            .collect();
        (voters.len(), voters.iter().filter(|member| self.is_dependable(member)).count())
    }

    /// The condition that says whether a Machine does its part for the cluster's state.
    pub(crate) fn vital_sign(&self) -> Option<&'static str> {
        match self.observed.datastore {
            Datastore::Stacked => Some(condition_types::ETCD_MEMBER),
            Datastore::External => None,
            Datastore::Foreign => Some(condition::NODE_HEALTHY),
        }
    }

    pub(crate) fn is_ailing(&self, machine: &Machine) -> bool {
        machine.status.node_ref.is_none()
            || self.vital_sign().is_some_and(|sign| !machine.status.conditions.is_true(sign))
    }

    pub(crate) fn is_healthy(&self, machine: &Machine) -> bool {
        !self.is_ailing(machine)
            && machines::combined_health(machine, condition_types::types(self.observed.datastore)).is_true()
    }

    pub(crate) fn has_placeholder(&self) -> bool {
        self.etcd.is_some_and(|report| report.placeholder.is_some())
    }

    /// The deleted Machines that have no member, and whose host may still ask for one.
    pub(crate) fn late_joiners(&self) -> impl Iterator<Item = &'a Machine> {
        let leaving = self.leaving.iter().copied();
        leaving.filter(|machine| may_be_joining(self.observed, machine) && self.member_of(machine).is_none())
    }

    /// How many of those could come to vote. A member that has no Machine may be that of one which got in first.
    pub(crate) fn possible_late_voters(&self) -> usize {
        let is_slot_taken = self.has_placeholder() && self.strays().next().is_none();
        self.late_joiners()
            .filter(|machine| !(is_slot_taken && needs_learner_slot(self.observed, machine)))
            .count()
    }

    pub(crate) fn is_surely_corrupt(&self, member: &Member) -> bool {
        self.etcd.is_some_and(|report| report.is_surely_corrupt(member))
    }

    /// Moves leadership off a member, to the one that should last longest. Only the leader takes that call, so one that
    /// cannot be reached, as when its kubelet is down, goes without. The others then hold an election.
    pub(crate) fn handover(&self, member: &Member) -> Option<Write> {
        self.etcd.filter(|report| report.leader == Some(member.id) && member.is_healthy_voter())?;
        let heirs = self.members().filter(|other| other.id != member.id && self.is_dependable(other));
        let prospects = |heir: &&Member| {
            self.machine_of(heir).map(|machine| {
                let is_kept = self.is_healthy(machine) && !machine_summary::needs_remediation(machine);
                let metadata = &machine.metadata;
                (!metadata.is_deleting(), is_kept, !is_outdated(machine), &metadata.creation_timestamp)
            })
        };
        heirs.max_by_key(prospects).map(Member::promotion_to_leader)
    }

    pub(crate) fn confirmation(&self) -> Option<Precondition> {
        self.etcd.map(Report::confirmation)
    }
}
