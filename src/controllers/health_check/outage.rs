//! Stops mass remediation during an outage.
//!
//! When most of a cluster's Nodes become unreachable together, their Machines are probably not the cause. So only one
//! Machine, the probe, is remediated. The others wait until that has worked, or until the Nodes are back.
//!
//! The state is stored in an annotation on the Cluster, so that all of its health checks share one probe. It is stored
//! as soon as the outage is detected, because a cluster that has partly recovered looks like one with a few dead hosts.

use std::time::Duration;

use capstan_api::conditions::ObservedAt;
use capstan_api::names::annotation;
use capstan_api::names::condition::READY;
use capstan_api::{Cluster, Machine, MachineHealthCheck, MetaExt, ObjectRef, Resource, Time, Timestamp};
use capstan_runtime::{Plan, Write};
use capstan_workload::Node;
use serde::{Deserialize, Serialize};

use super::Observed;
use super::health::is_requested_by_user;
use super::nodes::NodeIndex;
use super::owners::{RetryAt, created_at, newest_creation_time, owner_of};
use crate::shared::machine_summary;
use crate::shared::remediation::{RemediationReadiness, later};

/// An outage takes at least this many unreachable Nodes, which must also be more than half of all Nodes.
const MIN_LOST_NODES: usize = 3;
/// Nodes count as lost together if they become unreachable within this time of each other.
const WINDOW: Duration = Duration::from_mins(5);

/// The JSON in the Cluster's outage annotation.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct OutageRecord {
    lost_nodes: usize,
    /// When the first of those Nodes became unreachable.
    lost_at: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    probe: Option<Probe>,
    phase: OutagePhase,
}

/// The Machine that is remediated first, to find out whether remediation helps.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Probe {
    machine: String,
    owner: ObjectRef,
    /// The owner's Machines that were created after this time are replacements.
    replacements_after: Time,
    /// A restore gives every Machine a new creation time, so all would look like replacements. It also gives the
    /// Cluster a new UID, and the probe is then discarded.
    cluster_uid: String,
    /// Whether the probe uses external remediation, which may fix the Machine without replacing it.
    is_external: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum OutagePhase {
    /// Of the Machines whose Nodes are lost, only the probe and its replacements are remediated.
    #[serde(rename = "holding")]
    Blocking,
    /// The probe has worked, or half of the lost Nodes are back. Whatever lets a replacement join may also be bringing
    /// the old Nodes back, so they get time to report in.
    SettlingSince(Time),
    /// The outage is over, and no longer blocks remediation.
    ReleasedAt(Time),
}

impl OutageRecord {
    pub(super) fn of(cluster: &Cluster) -> Option<Self> {
        serde_json::from_str(cluster.metadata.annotation(annotation::OUTAGE)?).ok()
    }

    pub(super) fn probed_owner(self) -> Option<ObjectRef> {
        self.probe.map(|probe| probe.owner)
    }

    fn is_open(&self) -> bool {
        !matches!(self.phase, OutagePhase::ReleasedAt(_))
    }
}

impl Probe {
    fn is_machine(&self, machine: &Machine) -> bool {
        self.machine == machine.metadata.name()
    }

    fn is_replaced_by(&self, machine: &Machine) -> bool {
        created_at(machine) > self.replacements_after.0 && owner_of(machine) == self.owner
    }
}

/// Tracks an outage through one reconcile, and says which Machines it keeps from being remediated.
pub(super) struct OutageBreaker<'a> {
    observed: &'a Observed,
    cluster: &'a Cluster,
    nodes: &'a NodeIndex,
    /// The record that is on the Cluster. Only this one can allow a remediation, so that a crash cannot forget the
    /// probe.
    stored: Option<OutageRecord>,
    /// The record as this reconcile will store it.
    next: Option<OutageRecord>,
}

impl<'a> OutageBreaker<'a> {
    pub(super) fn assess(
        observed: &'a Observed,
        cluster: &'a Cluster,
        nodes: &'a NodeIndex,
        plan: &mut Plan<MachineHealthCheck>,
    ) -> Self {
        let mut breaker = Self { observed, cluster, nodes, stored: None, next: None };
        if observed.settings.options.remediation_outage_hold {
            breaker.stored = OutageRecord::of(cluster);
            breaker.next = breaker.next_record(plan);
        }
        breaker
    }

    /// Returns `None` if there is no outage to keep track of.
    fn next_record(&self, plan: &mut Plan<MachineHealthCheck>) -> Option<OutageRecord> {
        let detected = self.detect_outage_after(Timestamp::MIN);
        let Some(stored) = self.stored.clone() else { return detected };
        if let OutagePhase::ReleasedAt(Time(released_at)) = stored.phase {
            // The old record stays for as long as the Nodes that it released would be detected as a new outage.
            return self.detect_outage_after(released_at).or(detected.is_some().then_some(stored));
        }
        if detected.is_some() || self.observed.machines.iter().any(|machine| self.is_lost(machine)) {
            Some(self.advance(stored, plan))
        } else {
            None
        }
    }

    /// Whether the Machine's Node is unreachable or gone. Some clouds delete the Node of a host that they cannot find,
    /// so a deleted Node is not a sign of recovery.
    fn is_lost(&self, machine: &Machine) -> bool {
        !machine.metadata.is_deleting()
            && self.nodes.of(machine).map_or(machine.status.node_ref.is_some(), Node::is_unreachable)
    }

    /// The last transition time of the Ready condition, for each Node that `include` accepts.
    fn ready_transitions(&self, include: fn(&Node) -> bool) -> impl Iterator<Item = Timestamp> {
        let nodes = self.nodes.all.iter().filter(move |node| include(node));
        nodes.filter_map(|node| Some(node.condition(READY)?.last_transition_time.as_ref()?.0))
    }

    /// Returns a new record if the Nodes that became unreachable after `start` amount to an outage.
    fn detect_outage_after(&self, start: Timestamp) -> Option<OutageRecord> {
        let mut times: Vec<Timestamp> =
            self.ready_transitions(Node::is_unreachable).filter(|time| *time > start).collect();
        times.sort();
        // For the window that starts at each time, count the Nodes that were lost in it. The fullest window decides.
        let lost_in_window = |(first, time): (usize, &Timestamp)| {
            (times.partition_point(|other| *other <= later(*time, WINDOW)) - first, *time)
        };
        let (lost_nodes, first) = times.iter().enumerate().map(lost_in_window).max()?;
        let is_outage = lost_nodes >= MIN_LOST_NODES && lost_nodes * 2 > self.nodes.all.len();
        is_outage.then_some(OutageRecord {
            lost_nodes,
            lost_at: Time(first),
            probe: None,
            phase: OutagePhase::Blocking,
        })
    }

    /// Moves an open record to its next phase, and drops a probe that can no longer succeed.
    fn advance(&self, record: OutageRecord, plan: &mut Plan<MachineHealthCheck>) -> OutageRecord {
        let observed = self.observed;
        let probe = record.probe.filter(|probe| probe.cluster_uid == self.cluster.metadata.uid());
        let has_probe_worked = probe.as_ref().is_some_and(|probe| {
            let is_probe_result = |other: &Machine| {
                probe.is_replaced_by(other) || (probe.is_external && probe.is_machine(other))
            };
            observed
                .machines
                .iter()
                .any(|machine| is_probe_result(machine) && self.nodes.is_in_service(machine))
        });
        let returned_nodes = self
            .ready_transitions(|node| !node.is_unreachable())
            .filter(|time| *time >= record.lost_at.0)
            .count();
        // The outage cannot end while the connection is new, because what happened in the meantime is unknown.
        let is_over = (has_probe_worked || returned_nodes * 2 >= record.lost_nodes)
            && observed.remediation_readiness == RemediationReadiness::Ready;
        let now = ObservedAt::new(&self.cluster.metadata, observed.now).time();
        let phase = match record.phase {
            _ if !is_over => OutagePhase::Blocking,
            OutagePhase::SettlingSince(since) if self.settled_at(&since) <= observed.now => {
                OutagePhase::ReleasedAt(now)
            }
            OutagePhase::SettlingSince(since) => {
                plan.requeue_at(self.settled_at(&since));
                OutagePhase::SettlingSince(since)
            }
            _ => OutagePhase::SettlingSince(now),
        };
        OutageRecord {
            probe: probe.filter(|probe| has_probe_worked || !self.is_probe_abandoned(probe)),
            phase,
            ..record
        }
    }

    /// Whether the probe will never be replaced, so that another Machine must become the probe. That is so if it is
    /// exempt from remediation, has recovered by itself, or is gone along with its owner.
    fn is_probe_abandoned(&self, probe: &Probe) -> bool {
        match self
            .observed
            .machines
            .iter()
            .find(|machine| probe.is_machine(machine) && !probe.is_replaced_by(machine))
        {
            Some(machine) if machine.metadata.is_deleting() => false,
            Some(machine) => machine_summary::is_exempt(machine) || self.nodes.is_in_service(machine),
            None => self.observed.templates.of(&probe.owner).is_none(),
        }
    }

    fn settled_at(&self, since: &Time) -> Timestamp {
        later(since.0, self.observed.settings.options.remediation_outage_settle_time)
    }

    /// The record of the outage that is blocking remediation, if any. A release takes effect only once it is stored.
    fn open_record(&self) -> Option<&OutageRecord> {
        let next = self.next.as_ref()?;
        [next].into_iter().chain(&self.stored).find(|record| record.is_open())
    }

    fn probe(&self) -> Option<&Probe> {
        self.open_record().filter(|record| record.phase == OutagePhase::Blocking)?.probe.as_ref()
    }

    /// Whether the outage blocks this Machine's remediation.
    pub(super) fn blocks(&self, machine: &Machine) -> bool {
        let is_probe_or_replacement =
            self.probe().is_some_and(|probe| probe.is_machine(machine) || probe.is_replaced_by(machine));
        self.open_record().is_some() && self.is_lost(machine) && !is_probe_or_replacement
    }

    /// Whether this reconcile picks a new probe. Its remediation waits for the next reconcile, when the choice is
    /// stored.
    pub(super) fn is_changing_probe(&self) -> bool {
        self.probe().is_some()
            && self.probe() != self.stored.as_ref().and_then(|record| record.probe.as_ref())
    }

    /// Whether the Machine should become the probe. If there is a probe already, only a Machine with the
    /// `remediate-machine` annotation takes its place, and only if the current probe lacks that annotation.
    pub(super) fn should_become_probe(&self, machine: &Machine) -> bool {
        let is_chosen_by_user = |probe: &Probe| {
            self.observed.machines.iter().any(|other| probe.is_machine(other) && is_requested_by_user(other))
        };
        self.blocks(machine)
            && self.next.as_ref().is_some_and(|record| record.phase == OutagePhase::Blocking)
            && self.probe().is_none_or(|probe| is_requested_by_user(machine) && !is_chosen_by_user(probe))
    }

    pub(super) fn choose_probe(&mut self, machine: &Machine) -> Result<(), RetryAt> {
        let owner = owner_of(machine);
        let probe = Probe {
            machine: machine.metadata.name().to_owned(),
            replacements_after: Time(newest_creation_time(self.observed, &owner)?),
            owner,
            cluster_uid: self.cluster.metadata.uid().to_owned(),
            is_external: self.observed.external.is_some(),
        };
        if let Some(record) = &mut self.next {
            record.probe = Some(probe);
        }
        Ok(())
    }

    /// Explains why Machines are waiting. Returns `None` if no outage is blocking remediation.
    pub(super) fn message(&self) -> Option<String> {
        let OutageRecord { lost_nodes, probe, phase, .. } = self.open_record()?;
        let state = match (phase, probe) {
            (OutagePhase::SettlingSince(since), _) => {
                format!(
                    "Nodes are joining or coming back, and the rest have until {} to report in",
                    self.settled_at(since)
                )
            }
            (_, Some(Probe { machine, owner, .. })) => format!(
                "The other Machines wait until the remediation of Machine {machine} has given {} {} a healthy Machine",
                owner.kind, owner.name
            ),
            (_, None) => {
                "One Machine is remediated first, as a probe, and the others wait for the result".to_owned()
            }
        };
        Some(format!(
            "{lost_nodes} Nodes became unreachable together, so their Machines may not be the cause. {state}"
        ))
    }

    pub(super) fn store(&self) -> Option<Write> {
        let mut desired = self.cluster.metadata.clone();
        match &self.next {
            Some(_) if self.next == self.stored => {}
            Some(record) => {
                desired.set_annotation(annotation::OUTAGE, &serde_json::json!(record).to_string())
            }
            None => desired.remove_annotation(annotation::OUTAGE),
        }
        Write::edit_metadata(&Cluster::KIND, &self.cluster.metadata, &desired)
    }
}
