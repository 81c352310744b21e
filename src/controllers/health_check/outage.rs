//! When most of a cluster's Nodes become unreachable together, their Machines are probably not the cause. One is
//! replaced as a probe, and the rest are held until that has worked.
//!
//! The record is on the Cluster, so that all its health checks share one probe.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Observed;
use super::health::Nodes;
use super::owners::{born, last_birth, owner_of};
use crate::api::conditions::Stamp;
use crate::api::names::annotation;
use crate::api::names::condition::READY;
use crate::api::{Cluster, Machine, MachineHealthCheck, MetaExt, ObjectRef, Resource, Time, Timestamp};
use crate::controllers::clearance::later;
use crate::controllers::rollup;
use crate::runtime::{Plan, Write};
use crate::workload::Node;

const FEWEST_NODES: usize = 3;
/// Nodes are lost together if it happens within this time.
const WINDOW: Duration = Duration::from_mins(5);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    lost_nodes: usize,
    probe: String,
    owner: ObjectRef,
    /// The owner's Machines that were made later are replacements.
    replacements_after: Time,
    /// Whether the probe is repaired by another controller, which may keep the Machine.
    is_external: bool,
    phase: Phase,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Phase {
    Holding,
    /// Whatever lets a replacement join may be bringing the old Nodes back too, so they get time to report in.
    SettlingSince(Time),
    ReleasedAt(Time),
}

fn stored(cluster: &Cluster) -> Option<Record> {
    serde_json::from_str(cluster.metadata.annotation(annotation::OUTAGE)?).ok()
}

pub(super) fn probed_owner(cluster: &Cluster) -> Option<ObjectRef> {
    stored(cluster).map(|record| record.owner)
}

pub(super) struct Hold<'a> {
    observed: &'a Observed,
    cluster: &'a Cluster,
    nodes: &'a Nodes,
    /// As stored. Only this allows a repair.
    record: Option<Record>,
    /// As it is to be stored.
    next: Option<Record>,
    /// The size of a loss that has no probe yet.
    fresh_loss: Option<usize>,
}

impl<'a> Hold<'a> {
    pub(super) fn assess(
        observed: &'a Observed,
        cluster: &'a Cluster,
        nodes: &'a Nodes,
        plan: &mut Plan<MachineHealthCheck>,
    ) -> Self {
        let mut hold = Self { observed, cluster, nodes, record: None, next: None, fresh_loss: None };
        if observed.policy.options.remediation_outage_hold {
            hold.record = stored(cluster);
            hold.next = hold.record.clone().and_then(|record| hold.advanced(record, plan));
            hold.fresh_loss = match hold.next.as_ref().map(|record| &record.phase) {
                None => hold.loss_after(Timestamp::MIN),
                Some(Phase::ReleasedAt(time)) => hold.loss_after(time.0),
                Some(_) => None,
            };
        }
        hold
    }

    fn unreachable(&self) -> impl Iterator<Item = &Node> {
        self.nodes.all.iter().map(AsRef::as_ref).filter(|node: &&Node| node.is_unreachable())
    }

    fn settled_at(&self, since: &Time) -> Timestamp {
        later(since.0, self.observed.policy.options.remediation_outage_settle_time)
    }

    fn loss_after(&self, start: Timestamp) -> Option<usize> {
        let times =
            self.unreachable().filter_map(|node| node.condition(READY)?.last_transition_time.as_ref());
        let mut times: Vec<Timestamp> = times.map(|time| time.0).filter(|time| *time > start).collect();
        times.sort();
        let together = |(first, time): (usize, &Timestamp)| {
            times.partition_point(|other| *other <= later(*time, WINDOW)) - first
        };
        let most = times.iter().enumerate().map(together).max()?;
        (most >= FEWEST_NODES && most * 2 > self.nodes.all.len()).then_some(most)
    }

    fn advanced(&self, record: Record, plan: &mut Plan<MachineHealthCheck>) -> Option<Record> {
        let (observed, lost) = (self.observed, self.unreachable().count());
        if matches!(record.phase, Phase::ReleasedAt(_)) {
            // It stays while the Nodes that it released would look like a new outage.
            return self.loss_after(Timestamp::MIN).map(|_| record);
        }
        let probe = observed.machines.iter().find(|machine| machine.metadata.name() == record.probe);
        let is_proof = |machine: &Machine| {
            let is_replacement =
                born(machine) > record.replacements_after.0 && owner_of(machine) == record.owner;
            (is_replacement || (record.is_external && machine.metadata.name() == record.probe))
                && self.nodes.is_in_service(machine)
        };
        let is_over =
            lost.saturating_mul(2) < record.lost_nodes || observed.machines.iter().any(|it| is_proof(it));
        let now = Stamp::new(&self.cluster.metadata, observed.now).time();
        let phase = match record.phase {
            _ if lost == 0 => return None,
            Phase::SettlingSince(since) if is_over && self.settled_at(&since) <= observed.now => {
                Phase::ReleasedAt(now)
            }
            Phase::SettlingSince(since) if is_over => {
                plan.wake_by(self.settled_at(&since));
                Phase::SettlingSince(since)
            }
            _ if is_over => Phase::SettlingSince(now),
            _ => Phase::Holding,
        };
        // A probe that will never be replaced makes way for another. The hold stays, however few Nodes are left.
        let is_void = match probe {
            Some(probe) => {
                !probe.metadata.is_deleting() && (rollup::is_exempt(probe) || self.nodes.is_in_service(probe))
            }
            None => observed.templates.of(&record.owner).is_none(),
        };
        let probe = if is_void && phase == Phase::Holding { String::new() } else { record.probe };
        Some(Record { phase, probe, ..record })
    }

    /// The record that still holds Machines.
    fn open(&self) -> Option<&Record> {
        let is_open = |record: &&Record| !matches!(record.phase, Phase::ReleasedAt(_));
        self.next.as_ref().and(self.record.as_ref()).filter(is_open)
    }

    pub(super) fn covers(&self, machine: &Machine) -> bool {
        let is_probe = |record: &Record| {
            record.phase == Phase::Holding
                && (record.probe == machine.metadata.name()
                    || (born(machine) > record.replacements_after.0 && owner_of(machine) == record.owner))
        };
        self.nodes.of(machine).is_some_and(Node::is_unreachable)
            && self.open().map_or(self.fresh_loss.is_some(), |record| !is_probe(record))
    }

    pub(super) fn lacks_probe(&self) -> bool {
        self.fresh_loss.is_some()
            || self
                .next
                .as_ref()
                .is_some_and(|record| record.probe.is_empty() && record.phase == Phase::Holding)
    }

    /// The error gives the time at which it can be done.
    pub(super) fn choose_probe(&mut self, machine: &Machine) -> Result<(), Timestamp> {
        let owner = owner_of(machine);
        self.next = Some(Record {
            lost_nodes: self
                .fresh_loss
                .or(self.next.as_ref().map(|record| record.lost_nodes))
                .unwrap_or_default(),
            probe: machine.metadata.name().to_owned(),
            replacements_after: Time(last_birth(self.observed, &owner)?),
            owner,
            is_external: self.observed.external.is_some(),
            phase: Phase::Holding,
        });
        Ok(())
    }

    /// `None` if nothing is held.
    pub(super) fn message(&self) -> Option<String> {
        let lost = self.open().map(|record| record.lost_nodes).or(self.fresh_loss)?;
        let state = match self.open().map(|record| (&record.phase, record.probe.as_str())) {
            Some((Phase::SettlingSince(since), _)) => {
                let end = self.settled_at(since);
                format!("Nodes are joining or coming back, and the rest have until {end} to report in")
            }
            Some((_, probe)) if !probe.is_empty() => {
                format!(
                    "Machine {probe} is the probe, and the rest are held until its repair gives a healthy Machine"
                )
            }
            _ => "One will be repaired as a probe, and the rest are held".to_owned(),
        };
        Some(format!(
            "{lost} Nodes became unreachable together, so their Machines may not be the cause. {state}"
        ))
    }

    pub(super) fn store(&self) -> Option<Write> {
        let mut wanted = self.cluster.metadata.clone();
        match &self.next {
            Some(_) if self.next == self.record => {}
            Some(record) => wanted.set_annotation(annotation::OUTAGE, &serde_json::json!(record).to_string()),
            None => wanted.remove_annotation(annotation::OUTAGE),
        }
        Write::edit_metadata(&Cluster::KIND, &self.cluster.metadata, &wanted)
    }
}
