//! Matches the control plane's Machines with etcd's members.
//!
//! An `EtcdMembership` can be built only while the workload cluster and its etcd can be reached. So no decision that
//! uses it rests on the last known state of an unreachable cluster.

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

pub(crate) struct EtcdMembership<'a> {
    pub observed: &'a Observed,
    /// The Machines that are not being deleted. These and `deleting` have the conditions that this reconcile has
    /// computed.
    pub active: Vec<&'a Machine>,
    pub deleting: Vec<&'a Machine>,
    /// `None` unless etcd is stacked. There are then no members.
    pub etcd: Option<&'a Report>,
    /// The desired number of replicas.
    pub desired: usize,
}

pub(super) struct VoterCount {
    pub voters: usize,
    /// The voters that are healthy, and whose Machine is not released.
    pub healthy: usize,
}

pub(crate) fn majority(voters: usize) -> usize {
    voters / 2 + 1
}

impl<'a> EtcdMembership<'a> {
    pub(crate) fn new(observed: &'a Observed, evaluated: &'a [Machine]) -> Result<Self, Wait> {
        let workload = observed.workload.as_ref().map_err(|outage| Wait::from(outage.clone()))?;
        let etcd = workload.etcd.as_ref().map(Result::as_deref).transpose();
        let (deleting, active) = evaluated.iter().partition(|machine| machine.metadata.is_deleting());
        Ok(Self {
            observed,
            active,
            deleting,
            etcd: etcd.map_err(|outage| Wait::new(WaitingFor::Etcd, &outage.message))?,
            desired: observed.control_plane.desired_replicas().try_into().unwrap_or_default(),
        })
    }

    pub(super) fn machines(&self) -> impl Iterator<Item = &'a Machine> {
        self.active.iter().chain(&self.deleting).copied()
    }

    pub(super) fn members(&self) -> impl Iterator<Item = &'a Member> {
        self.etcd.into_iter().flat_map(|report| &report.members)
    }

    /// The member that has the name of the Machine's Node.
    pub(crate) fn named_member(&self, machine: &Machine) -> Option<&'a Member> {
        self.etcd?.member_on(machines::node_name(machine)?)
    }

    /// The Machine's member. During a join, the member may have no name yet, or the Machine no Node. They are then
    /// matched only if no other match is possible: this is the only unmatched Machine, there is no foreign Machine, and
    /// exactly one member could be its own.
    pub(crate) fn member_of(&self, machine: &Machine) -> Option<&'a Member> {
        self.named_member(machine).or_else(|| {
            let nodes: Vec<&str> = self.machines().filter_map(machines::node_name).collect();
            let mut candidates = self.members().filter(|member| {
                let is_taken = nodes.contains(&&*member.name) || self.is_on_another_host(member, machine);
                member.name.is_empty() || (machine.status.node_ref.is_none() && !is_taken)
            });
            let is_only_unmatched =
                self.machines().filter(|machine| self.named_member(machine).is_none()).count() == 1
                    && machines::foreign(self.observed).is_empty();
            candidates.next().filter(|_| is_only_unmatched && candidates.next().is_none())
        })
    }

    /// Whether the member's Node has a provider ID that is not the Machine's.
    fn is_on_another_host(&self, member: &Member, machine: &Machine) -> bool {
        let node = self.observed.workload.iter().find_map(|workload| workload.node(&member.name));
        let id = node.map(|node| &node.spec.provider_id).filter(|id| !id.is_empty());
        id.is_some() && id != machine.spec.provider_id.as_ref()
    }

    pub(super) fn machine_of(&self, member: &Member) -> Option<&'a Machine> {
        self.machines().find(|machine| self.member_of(machine).is_some_and(|own| own.id == member.id))
    }

    /// The members that have no Machine.
    pub(crate) fn orphaned_members(&self) -> impl Iterator<Item = &'a Member> {
        self.members().filter(|member| self.machine_of(member).is_none())
    }

    /// Whether the member counts towards quorum. That of a released Machine does not, because its host can be destroyed
    /// at any moment.
    pub(super) fn is_reliable_voter(&self, member: &Member) -> bool {
        member.is_healthy_voter()
            && !self.machine_of(member).is_some_and(|machine| machines::is_released(self.observed, machine))
    }

    /// Counts the voters that there would be if the member `without` were removed.
    pub(super) fn count_voters(&self, without: Option<&Member>) -> VoterCount {
        let voters: Vec<&Member> = (self.members())
            .filter(|member| !member.is_learner && without.is_none_or(|gone| gone.id != member.id))
            .collect();
        VoterCount {
            voters: voters.len(),
            healthy: voters.iter().filter(|member| self.is_reliable_voter(member)).count(),
        }
    }

    /// The condition that says whether a Machine is doing its share of storing the cluster's state. With an external
    /// etcd, the Machines store none.
    pub(crate) fn essential_condition(&self) -> Option<&'static str> {
        match self.observed.datastore {
            Datastore::Stacked => Some(condition_types::ETCD_MEMBER),
            Datastore::External => None,
            Datastore::Foreign => Some(condition::NODE_HEALTHY),
        }
    }

    /// Whether the Machine has no Node, or its essential condition is not true.
    pub(crate) fn is_unhealthy(&self, machine: &Machine) -> bool {
        machine.status.node_ref.is_none()
            || self
                .essential_condition()
                .is_some_and(|condition_type| !machine.status.conditions.is_true(condition_type))
    }

    /// Whether all the Machine's static Pods are healthy too. A Machine can be neither unhealthy nor fully healthy.
    pub(crate) fn is_fully_healthy(&self, machine: &Machine) -> bool {
        !self.is_unhealthy(machine)
            && machines::combined_health(machine, condition_types::machine_health(self.observed.datastore))
                .is_true()
    }

    /// Whether etcd has the placeholder learner that `late_join` adds.
    pub(crate) fn has_placeholder(&self) -> bool {
        self.etcd.is_some_and(|report| report.placeholder.is_some())
    }

    /// The deleted Machines that have no member, and whose host may still try to join etcd.
    pub(crate) fn late_joiners(&self) -> impl Iterator<Item = &'a Machine> {
        let deleting = self.deleting.iter().copied();
        deleting.filter(|machine| may_be_joining(self.observed, machine) && self.member_of(machine).is_none())
    }

    /// How many of the late joiners could become voters. The placeholder keeps out those that join as learners, unless
    /// there is an orphaned member, which may belong to a host that joined before the placeholder was added.
    pub(crate) fn possible_late_voters(&self) -> usize {
        let is_slot_taken = self.has_placeholder() && self.orphaned_members().next().is_none();
        self.late_joiners()
            .filter(|machine| !(is_slot_taken && needs_learner_slot(self.observed, machine)))
            .count()
    }

    pub(crate) fn is_surely_corrupt(&self, member: &Member) -> bool {
        self.etcd.is_some_and(|report| report.is_surely_corrupt(member))
    }

    /// If `member` is the leader, the write that moves leadership to the member that should last longest. Only the
    /// leader accepts that call. So a leader that cannot be reached, as when its kubelet is down, is removed without a
    /// transfer, and the other members hold an election.
    pub(crate) fn leadership_transfer(&self, member: &Member) -> Option<Write> {
        if self.etcd?.leader != Some(member.id) || !member.is_healthy_voter() {
            return None;
        }
        let candidates =
            self.members().filter(|other| other.id != member.id && self.is_reliable_voter(other));
        // In order of importance: not being deleted, healthy, up to date, newest.
        let preference = |candidate: &&Member| {
            self.machine_of(candidate).map(|machine| {
                let is_kept = self.is_fully_healthy(machine) && !machine_summary::needs_remediation(machine);
                let metadata = &machine.metadata;
                (!metadata.is_deleting(), is_kept, !is_outdated(machine), &metadata.creation_timestamp)
            })
        };
        candidates.max_by_key(preference).map(Member::leadership_transfer)
    }

    /// A precondition that probes etcd again, and fails if anything has changed since the report.
    pub(crate) fn confirmation(&self) -> Option<Precondition> {
        self.etcd.map(Report::confirmation)
    }
}
