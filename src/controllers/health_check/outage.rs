//! When most of a cluster's Nodes become unreachable together, their Machines are probably not the cause. One is
//! replaced as a probe, and the rest are held until that has worked or the Nodes are back.
//!
//! The record is on the Cluster, so that all its health checks share one probe. It is made as soon as the loss shows:
//! a recovery passes through states that look like a few dead hosts.

use std::time::Duration;

use capstan_api::conditions::ObservedAt;
use capstan_api::names::annotation;
use capstan_api::names::condition::READY;
use capstan_api::{Cluster, Machine, MachineHealthCheck, MetaExt, ObjectRef, Resource, Time, Timestamp};
use capstan_runtime::{Plan, Write};
use capstan_workload::Node;
use serde::{Deserialize, Serialize};

use super::Observed;
use super::health::{Nodes, is_requested};
use super::owners::{born, last_birth, owner_of};
use crate::shared::machine_summary;
use crate::shared::remediation::{RemediationReadiness, later};

const FEWEST_NODES: usize = 3;
/// Nodes are lost together if it happens within this time.
const WINDOW: Duration = Duration::from_mins(5);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Record {
    lost_nodes: usize,
    lost_at: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    probe: Option<Probe>,
    phase: Phase,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Probe {
    machine: String,
    owner: ObjectRef,
    /// The owner's Machines that were made later are replacements.
    replacements_after: Time,
    /// After a restore, every Machine was made later.
    cluster_uid: String,
    /// Whether it is repaired by another controller, which may keep the Machine.
    is_external: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Phase {
    Holding,
    /// Whatever lets a replacement join may be bringing the old Nodes back too, so they get time to report in.
    SettlingSince(Time),
    ReleasedAt(Time),
}

impl Record {
    pub(super) fn of(cluster: &Cluster) -> Option<Self> {
        serde_json::from_str(cluster.metadata.annotation(annotation::OUTAGE)?).ok()
    }

    pub(super) fn probed_owner(self) -> Option<ObjectRef> {
        self.probe.map(|probe| probe.owner)
    }

    fn is_open(&self) -> bool {
        !matches!(self.phase, Phase::ReleasedAt(_))
    }
}

impl Probe {
    fn is(&self, machine: &Machine) -> bool {
        self.machine == machine.metadata.name()
    }

    fn is_replaced_by(&self, machine: &Machine) -> bool {
        born(machine) > self.replacements_after.0 && owner_of(machine) == self.owner
    }
}

pub(super) struct OutageBreaker<'a> {
    observed: &'a Observed,
    cluster: &'a Cluster,
    nodes: &'a Nodes,
    /// A repair is allowed only by what is stored already.
    stored: Option<Record>,
    next: Option<Record>,
}

impl<'a> OutageBreaker<'a> {
    pub(super) fn assess(
        observed: &'a Observed,
        cluster: &'a Cluster,
        nodes: &'a Nodes,
        plan: &mut Plan<MachineHealthCheck>,
    ) -> Self {
        let mut hold = Self { observed, cluster, nodes, stored: None, next: None };
        if observed.policy.options.remediation_outage_hold {
            hold.stored = Record::of(cluster);
            let loss = hold.loss_after(Timestamp::MIN);
            hold.next = match hold.stored.clone() {
                None => loss,
                // It stays while the Nodes that it released would look like a new outage.
                Some(record @ Record { phase: Phase::ReleasedAt(Time(end)), .. }) => {
                    hold.loss_after(end).or(loss.map(|_| record))
                }
                Some(record) => (loss.is_some() || observed.machines.iter().any(|it| hold.is_lost(it)))
                    .then(|| hold.advanced(record, plan)),
            };
        }
        hold
    }

    /// Some clouds delete the Node of a host that they cannot find, which is no sign of recovery.
    fn is_lost(&self, machine: &Machine) -> bool {
        !machine.metadata.is_deleting()
            && self.nodes.of(machine).map_or(machine.status.node_ref.is_some(), Node::is_unreachable)
    }

    /// The times at which the Nodes that are unreachable, or those that are not, became so.
    fn changes(&self, is_unreachable: bool) -> impl Iterator<Item = Timestamp> {
        let nodes = self.nodes.all.iter().filter(move |node| node.is_unreachable() == is_unreachable);
        nodes.filter_map(|node| Some(node.condition(READY)?.last_transition_time.as_ref()?.0))
    }

    fn loss_after(&self, start: Timestamp) -> Option<Record> {
        let mut times: Vec<Timestamp> = self.changes(true).filter(|time| *time > start).collect();
        times.sort();
        let together = |(first, time): (usize, &Timestamp)| {
            (times.partition_point(|other| *other <= later(*time, WINDOW)) - first, *time)
        };
        let (lost_nodes, first) = times.iter().enumerate().map(together).max()?;
        let is_outage = lost_nodes >= FEWEST_NODES && lost_nodes * 2 > self.nodes.all.len();
        is_outage.then_some(Record { lost_nodes, lost_at: Time(first), probe: None, phase: Phase::Holding })
    }

    fn advanced(&self, record: Record, plan: &mut Plan<MachineHealthCheck>) -> Record {
        let observed = self.observed;
        let probe = record.probe.filter(|probe| probe.cluster_uid == self.cluster.metadata.uid());
        let is_proven = probe.as_ref().is_some_and(|probe| {
            let is_outcome = |it: &Machine| probe.is_replaced_by(it) || (probe.is_external && probe.is(it));
            observed.machines.iter().any(|machine| is_outcome(machine) && self.nodes.is_in_service(machine))
        });
        let back = self.changes(false).filter(|time| *time >= record.lost_at.0).count();
        // Time in which the cluster was not seen proves nothing.
        let is_over = (is_proven || back * 2 >= record.lost_nodes)
            && observed.remediation_readiness == RemediationReadiness::Given;
        let now = ObservedAt::new(&self.cluster.metadata, observed.now).time();
        let phase = match record.phase {
            _ if !is_over => Phase::Holding,
            Phase::SettlingSince(since) if self.settled_at(&since) <= observed.now => Phase::ReleasedAt(now),
            Phase::SettlingSince(since) => {
                plan.requeue_at(self.settled_at(&since));
                Phase::SettlingSince(since)
            }
            _ => Phase::SettlingSince(now),
        };
        Record { probe: probe.filter(|probe| is_proven || !self.is_void(probe)), phase, ..record }
    }

    /// It will never be replaced, and makes way for another.
    fn is_void(&self, probe: &Probe) -> bool {
        match self
            .observed
            .machines
            .iter()
            .find(|machine| probe.is(machine) && !probe.is_replaced_by(machine))
        {
            Some(machine) if machine.metadata.is_deleting() => false,
            Some(machine) => machine_summary::is_exempt(machine) || self.nodes.is_in_service(machine),
            None => self.observed.templates.of(&probe.owner).is_none(),
        }
    }

    fn settled_at(&self, since: &Time) -> Timestamp {
        later(since.0, self.observed.policy.options.remediation_outage_settle_time)
    }

    /// The record that holds Machines. A release counts once it is stored.
    fn open(&self) -> Option<&Record> {
        let next = self.next.as_ref()?;
        [next].into_iter().chain(&self.stored).find(|record| record.is_open())
    }

    fn probe(&self) -> Option<&Probe> {
        self.open().filter(|record| record.phase == Phase::Holding)?.probe.as_ref()
    }

    pub(super) fn covers(&self, machine: &Machine) -> bool {
        let is_spared = self.probe().is_some_and(|probe| probe.is(machine) || probe.is_replaced_by(machine));
        self.open().is_some() && self.is_lost(machine) && !is_spared
    }

    /// Whether this pass changes the probe, which then has to wait for the next.
    pub(super) fn is_changing_probe(&self) -> bool {
        self.probe().is_some()
            && self.probe() != self.stored.as_ref().and_then(|record| record.probe.as_ref())
    }

    /// A Machine that the user asks to have repaired takes the place of a probe that has led nowhere.
    pub(super) fn wants_as_probe(&self, machine: &Machine) -> bool {
        let is_users_choice =
            |probe: &Probe| self.observed.machines.iter().any(|it| probe.is(it) && is_requested(it));
        self.covers(machine)
            && self.next.as_ref().is_some_and(|record| record.phase == Phase::Holding)
            && self.probe().is_none_or(|probe| is_requested(machine) && !is_users_choice(probe))
    }

    /// The error gives the time at which it can be done.
    pub(super) fn choose_probe(&mut self, machine: &Machine) -> Result<(), Timestamp> {
        let owner = owner_of(machine);
        let probe = Probe {
            machine: machine.metadata.name().to_owned(),
            replacements_after: Time(last_birth(self.observed, &owner)?),
            owner,
            cluster_uid: self.cluster.metadata.uid().to_owned(),
            is_external: self.observed.external.is_some(),
        };
        self.next.iter_mut().for_each(|record| record.probe = Some(probe.clone()));
        Ok(())
    }

    /// `None` if nothing is held.
    pub(super) fn message(&self) -> Option<String> {
        let Record { lost_nodes, probe, phase, .. } = self.open()?;
        let state = match (phase, probe) {
            (Phase::SettlingSince(since), _) => {
                format!(
                    "Nodes are joining or coming back, and the rest have until {} to report in",
                    self.settled_at(since)
                )
            }
            (_, Some(Probe { machine, owner, .. })) => format!(
                "They wait until the repair of Machine {machine} has given {} {} a healthy Machine",
                owner.kind, owner.name
            ),
            (_, None) => "They wait until one has been repaired as a probe".to_owned(),
        };
        Some(format!(
            "{lost_nodes} Nodes became unreachable together, so their Machines may not be the cause. {state}"
        ))
    }

    pub(super) fn store(&self) -> Option<Write> {
        let mut wanted = self.cluster.metadata.clone();
        match &self.next {
            Some(_) if self.next == self.stored => {}
            Some(record) => wanted.set_annotation(annotation::OUTAGE, &serde_json::json!(record).to_string()),
            None => wanted.remove_annotation(annotation::OUTAGE),
        }
        Write::edit_metadata(&Cluster::KIND, &self.cluster.metadata, &wanted)
    }
}
