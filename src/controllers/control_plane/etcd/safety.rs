//! The checks that must succeed before a Machine or an etcd member is added or removed.

use capstan_api::conditions::name_some;
use capstan_api::names::annotation;
use capstan_api::{ControlPlane, Machine, MetaExt};
use capstan_runtime::{Wait, WaitingFor, Write};
use capstan_workload::etcd::Member;
use capstan_workload::etcd::report::CORRUPT;

use super::membership::{EtcdMembership, VoterCount, majority};
use crate::control_plane::bootstrap::Datastore;
use crate::control_plane::condition_types;
use crate::control_plane::observed::machines::{self, is_outdated};
use crate::shared::disruption::{self, Cause};
use crate::shared::machine_summary;

fn wait_for_etcd(message: impl Into<String>) -> Wait {
    Wait::new(WaitingFor::Etcd, message)
}

impl EtcdMembership<'_> {
    /// An alarm blocks every change, with one exception: CORRUPT does not block the removal of the corrupt member.
    fn check_alarms(&self, removed: Option<&Member>) -> Result<(), Wait> {
        let removes_cause = removed.is_some_and(|member| self.is_surely_corrupt(member));
        let mut alarms = self.etcd.into_iter().flat_map(|report| &report.alarms);
        match alarms.find(|alarm| !(removes_cause && *alarm == CORRUPT)) {
            Some(alarm) => Err(wait_for_etcd(format!(
                "etcd has raised the alarm {alarm}: fix its cause, then disarm it"
            ))),
            None => Ok(()),
        }
    }

    /// A healthy orphaned member blocks changes, because it may belong to a Machine that a restore has not yet brought
    /// back.
    pub(crate) fn check_orphaned_members(&self) -> Result<(), Wait> {
        match self.orphaned_members().find(|member| member.is_healthy_voter()) {
            Some(orphan) => Err(wait_for_etcd(format!(
                "etcd member {} is healthy, and has no Machine: restore its Machine, or stop its host",
                orphan.title()
            ))),
            None => Ok(()),
        }
    }

    /// Whether the control plane, apart from the Machine `except`, is healthy enough for a change that is not urgent.
    ///
    /// A Machine that is due to be replaced needs only its essential condition, because its replacement may be what
    /// fixes its other components. While there are fewer Machines than desired, it is enough that each of the other
    /// components is healthy on some Machine.
    pub(crate) fn check_preflight(&self, except: Option<&Machine>) -> Result<(), Wait> {
        self.check_alarms(None)?;
        self.check_orphaned_members()?;
        let is_covered = |r#type: &str| {
            self.active.len() < self.desired
                && self.machines().any(|machine| machine.status.conditions.is_true(r#type))
        };
        let is_other = |machine: &&Machine| except.is_none_or(|it| it.metadata.name != machine.metadata.name);
        for machine in self.active.iter().copied().filter(is_other) {
            let name = machine.metadata.name();
            let is_kept = !is_outdated(machine) && !machine_summary::needs_remediation(machine);
            let mut needed = self
                .essential_condition()
                .into_iter()
                .chain(condition_types::machine_health(self.observed.datastore));
            let is_failing = |r#type: &&str| {
                let is_needed =
                    self.essential_condition() == Some(r#type) || (is_kept && !is_covered(r#type));
                is_needed && !machine.status.conditions.is_true(r#type)
            };
            if machine.status.node_ref.is_none() {
                return Err(Wait::new(WaitingFor::Node, format!("Waiting for a Node on Machine {name}")));
            } else if let Some(failing) = needed.find(is_failing) {
                let detail = machine.status.conditions.state(failing).message;
                let message = format!("Waiting for {failing} on Machine {name}: {detail}");
                return Err(Wait::new(WaitingFor::Machines, message.trim_end_matches([':', ' '])));
            }
        }
        let excepted = except.and_then(|machine| self.member_of(machine)).map(|member| member.id);
        let mut others = self.members().filter(|member| Some(member.id) != excepted);
        match others.find_map(Member::problem) {
            Some(problem) => Err(wait_for_etcd(problem)),
            None => Ok(()),
        }
    }

    /// Whether etcd would keep quorum, and the cluster an API server, if the member were removed.
    pub(crate) fn check_member_removal(&self, member: &Member) -> Result<(), Wait> {
        self.check_alarms(Some(member))?;
        if member.is_learner {
            return Ok(());
        }
        let title = member.title();
        let VoterCount { voters, healthy } = self.count_voters(Some(member));
        let loses_reliable_voter = self.is_reliable_voter(member);
        // No Machine is added while another has no Node. So the member of a Machine with no Node must not be made to
        // wait for a replacement.
        let machine = self.machine_of(member).filter(|machine| machine.status.node_ref.is_some());
        if loses_reliable_voter && machine.is_some() && voters < majority(self.desired) {
            return Err(wait_for_etcd(format!("etcd member {title} has to stay until another has joined")));
        }
        // A joining member may become a voter and then fail, so it counts as an unhealthy voter. That does not apply if
        // only one voter would be left, because a second member always has to be trusted.
        let joining = self.active.iter().filter(|machine| self.member_of(machine).is_none()).count();
        let joining = if loses_reliable_voter && voters > 1 { joining } else { 0 };
        let voters = voters + joining + self.possible_late_voters();
        if healthy < majority(voters) {
            let result = format!("{healthy} of {voters} members would be healthy");
            return Err(wait_for_etcd(format!("Removing etcd member {title} would cost quorum: {result}")));
        }
        if let Some(machine) = machine {
            self.check_api_server(machine)?;
        }
        let mut unfinished = self.members().filter(|other| other.is_learner || other.name.is_empty());
        match unfinished.find_map(Member::problem).filter(|_| loses_reliable_voter) {
            Some(problem) => Err(wait_for_etcd(problem)),
            None => Ok(()),
        }
    }

    /// Requires a healthy API server on another Machine, whatever this Machine's conditions say. It may be serving even
    /// if they do not show that, as when only its kubelet has stopped.
    fn check_api_server(&self, machine: &Machine) -> Result<(), Wait> {
        let (name, condition_type) = (machine.metadata.name(), condition_types::API_SERVER);
        if self
            .machines()
            .any(|other| other.metadata.name() != name && other.status.conditions.is_true(condition_type))
        {
            return Ok(());
        }
        Err(Wait::new(
            WaitingFor::Machines,
            format!("Machine {name} has to stay until another has {condition_type}"),
        ))
    }

    /// With a bootstrap provider other than kubeadm, Capstan cannot know where the cluster's state is kept, or how a
    /// host leaves etcd. The user has to confirm with an annotation that Machines can be deleted.
    pub(crate) fn check_etcd_is_manageable(&self) -> Result<(), Wait> {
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
    fn check_machine_deletion(&self, machine: &Machine) -> Result<(), Wait> {
        let (name, datastore) = (machine.metadata.name(), self.observed.datastore);
        let refuse = |message: String| Err(Wait::new(WaitingFor::Machines, message));
        let active_others: Vec<&&Machine> =
            self.active.iter().filter(|other| other.metadata.name() != name).collect();
        // This includes Machines that are being deleted, because a Machine still serves while it waits at its hook.
        let all_others: Vec<&Machine> =
            self.machines().filter(|other| other.metadata.name() != name).collect();
        if all_others.iter().all(|other| other.status.node_ref.is_none()) {
            return refuse(format!("Machine {name} is the only one that serves the cluster"));
        }
        self.check_alarms(self.member_of(machine))?;
        self.check_orphaned_members()?;
        if datastore.is_kubeadm() && machine.status.node_ref.is_some() {
            self.check_api_server(machine)?;
        }
        // Some providers set the provider ID only after the host has joined.
        let may_have_joined =
            machine.spec.provider_id.is_some() || machine.spec.bootstrap.data_secret_name.is_some();
        if datastore == Datastore::Foreign && may_have_joined {
            self.check_etcd_is_manageable()?;
            let unhealthy: Vec<&str> = active_others
                .iter()
                .filter(|other| self.is_unhealthy(other))
                .map(|it| it.metadata.name())
                .collect();
            if active_others.len() - unhealthy.len() < majority(active_others.len()) && !unhealthy.is_empty()
            {
                let unhealthy = name_some("Machine", &unhealthy);
                return refuse(format!(
                    "Removing Machine {name} could cost quorum, with {unhealthy} unhealthy"
                ));
            }
        }
        if let Some(member) = self.member_of(machine) {
            self.check_member_removal(member)?;
        }
        let is_last = |r#type: &&str| {
            machine.status.conditions.is_true(r#type)
                && !all_others.iter().any(|other| other.status.conditions.is_true(r#type))
        };
        if let Some(r#type) = condition_types::machine_health(datastore).find(is_last) {
            refuse(format!("Machine {name} is the only one with {type}"))
        } else if datastore.is_kubeadm() && !machines::has_pre_terminate_hook(self.observed, machine) {
            refuse(format!("Machine {name} does not have its pre-terminate hook yet"))
        } else {
            Ok(())
        }
    }

    /// The writes that delete a Machine, if the control plane can do without it.
    pub(crate) fn deletion_writes(&self, machine: &Machine, cause: Cause) -> Result<Vec<Write>, Wait> {
        let permit = disruption::request(self.observed.cluster.as_deref(), cause)?;
        self.check_machine_deletion(machine)?;
        let leadership_transfer = self.member_of(machine).and_then(|member| self.leadership_transfer(member));
        Ok(Write::all_requiring(
            self.confirmation(),
            leadership_transfer.into_iter().chain(permit.delete_machine(&machine.metadata)),
        ))
    }
}
