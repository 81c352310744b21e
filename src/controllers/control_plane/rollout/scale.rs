//! Chooses the one Machine, if any, that is created, updated in place or deleted next.

use capstan_api::conditions::name_some;
use capstan_api::names::annotation;
use capstan_api::{Cluster, ControlPlane, IntOrString, Machine, MetaExt, SignedDuration, Timestamp};
use capstan_runtime::{Plan, Wait, WaitingFor};

use super::attempt::Attempt;
use super::next_machine::NextMachine;
use super::remediation::{self, Refusals};
use super::up_to_date::{self, DesiredSpec};
use super::{checks, in_place, placement, upgrade, waiting};
use crate::control_plane::etcd::member_removal::{self, RemovalProgress};
use crate::control_plane::etcd::membership::EtcdMembership;
use crate::control_plane::etcd::restore;
use crate::control_plane::observed::machines::{self, is_outdated};
use crate::control_plane::observed::{ApiServer, Observed};
use crate::shared::disruption::{self, Cause, Changes};
use crate::shared::in_place::{Method, is_marked_for_removal, is_replacement_forbidden};
use crate::shared::machine_summary;

/// How long an outdated Machine may be unhealthy before it is deleted ahead of its replacement.
const UNHEALTHY_TIMEOUT: SignedDuration = SignedDuration::from_secs(60);

/// The changes to an initialized control plane.
#[derive(Clone, Copy)]
enum Change {
    ScaleUp,
    Remediate,
    AwaitUpdate,
    DeleteUnhealthyOutdated,
    ScaleDownOrRollOut,
}

impl Change {
    /// The first change that can start is the only one that is made. A blocked change does not stop the later ones,
    /// because a later change may be what unblocks it.
    const IN_ORDER: [Self; 5] = [
        Self::ScaleUp,
        Self::Remediate,
        Self::AwaitUpdate,
        Self::DeleteUnhealthyOutdated,
        Self::ScaleDownOrRollOut,
    ];
}

/// The inputs from which one reconcile chooses its change.
pub(crate) struct Scaler<'a> {
    pub observed: &'a Observed,
    pub cluster: &'a Cluster,
    /// The control plane's Machines, with the conditions that this reconcile has computed.
    pub machines: &'a [Machine],
    /// An error says why no Machine can be created.
    pub next_machine: Result<&'a NextMachine<'a>, &'a Wait>,
}

impl Scaler<'_> {
    /// Plans at most one change. Returns what that change waits for, whether it has started or is blocked, or `None` if
    /// no change is due.
    pub(crate) fn plan(&self, refusals: &mut Refusals, plan: &mut Plan<ControlPlane>) -> Option<Wait> {
        if let Some(wait) = restore::plan(self.observed, self.cluster, self.check_next_machine(), plan) {
            return Some(wait);
        }
        // A Machine that an earlier reconcile has marked for an in-place update gets its new spec before anything else.
        if let Ok(next_machine) = self.next_machine
            && let Some(wait) = in_place::hand_over(self.observed, self.machines, next_machine, plan)
        {
            return Some(wait);
        }
        let attempt = match self.machines {
            [] => self.create_first_machine(plan),
            [first] if !self.observed.is_initialized() => self.replace_first_machine(first, refusals, plan),
            _ => match EtcdMembership::new(self.observed, self.machines) {
                Ok(membership) => self.make_one_change(&membership, refusals, plan),
                Err(wait) => self.blocked_if_due(wait),
            },
        };
        match attempt {
            Attempt::NotDue => None,
            Attempt::Started(wait) | Attempt::Blocked(wait) => Some(wait),
        }
    }

    /// For a `wait` that blocks every change. It is reported only if some change is due.
    fn blocked_if_due(&self, wait: Wait) -> Attempt {
        let needs_change = |machine: &Machine| {
            machine.metadata.is_deleting()
                || is_outdated(machine)
                || machine.is_updating()
                || machine_summary::needs_remediation(machine)
        };
        let is_due = i32::try_from(self.machines.len()) != Ok(self.observed.control_plane.desired_replicas())
            || self.machines.iter().any(needs_change);
        if is_due { Attempt::Blocked(wait) } else { Attempt::NotDue }
    }

    /// Why an outdated Machine is to go. `disruption::request` needs this to decide whether to permit the removal.
    fn rollout_cause(&self, machine: &Machine) -> Cause {
        if self.changed_fields(machine) == [up_to_date::MACHINE_AGE] {
            return Cause::Expiry;
        }
        Cause::Rollout(self.changes(machine))
    }

    fn changes(&self, machine: &Machine) -> Changes {
        let (old, new) = (machine.spec.version.as_ref(), &self.observed.control_plane.spec.version);
        Changes::of_fields(self.changed_fields(machine)).with_values("spec.version", old, Some(new))
    }

    fn changed_fields(&self, machine: &Machine) -> Vec<&'static str> {
        let owned = machines::with_objects(self.observed, machine);
        let update = owned
            .map(|owned| up_to_date::update_for(&DesiredSpec::of(self.observed), owned, self.observed.now));
        update.map(|update| update.replaced_fields().to_vec()).unwrap_or_default()
    }

    fn is_replacement_forbidden(&self, machine: &Machine) -> bool {
        is_replacement_forbidden(&self.observed.control_plane.metadata, Some(self.cluster))
            && machine.status.node_ref.is_some()
            && !is_marked_for_removal(machine)
    }

    /// Succeeds if a Machine can be created. That is never so while the cluster has foreign control-plane Machines.
    fn check_next_machine(&self) -> Result<&NextMachine<'_>, Wait> {
        let foreign = machines::foreign(self.observed);
        if !foreign.is_empty() {
            let machines = name_some("Machine", &foreign);
            let message = format!("The cluster has control-plane Machines of another owner: {machines}");
            return Err(Wait::new(WaitingFor::Machines, message));
        }
        self.next_machine.map_err(Wait::clone)
    }

    /// The first Machine starts a new, empty cluster, which must never take the place of a cluster that exists.
    fn create_first_machine(&self, plan: &mut Plan<ControlPlane>) -> Attempt {
        let next_machine = match self.check_next_machine() {
            Ok(next_machine) => next_machine,
            Err(wait) => return Attempt::Blocked(wait),
        };
        let refuse = |state: &str| {
            let message = format!(
                "{state}. Restore its Machines or an etcd snapshot, or delete the Cluster and create it again"
            );
            Attempt::Blocked(Wait::new(WaitingFor::Machines, message))
        };
        if self.observed.is_initialized() {
            return refuse("The cluster is initialized, but has no Machine left to join");
        }
        // An unfinished EtcdRestore has brought back the old certificate authorities. Surviving kubelets would trust a
        // new, empty API server and stop their Pods, so `kubeadm init` must not run.
        if self.observed.control_plane.metadata.annotation(annotation::ETCD_RESTORE).is_some() {
            let message = "A restore has begun with the keys of a lost cluster, and has not finished: make another EtcdRestore";
            return Attempt::Blocked(Wait::new(WaitingFor::Etcd, message));
        }
        match self.observed.api_server {
            ApiServer::Refusing | ApiServer::Starting | ApiServer::Serving => {
                refuse("The cluster's API server answers, but it has no Machine")
            }
            ApiServer::Unknown => Attempt::Blocked(Wait::new(
                WaitingFor::WorkloadCluster,
                "Checking that the cluster is not running already",
            )),
            ApiServer::Unreachable => {
                upgrade::record_done_by_init(self.observed, plan);
                let failure_domain = placement::failure_domain_for_next(self.cluster, &[]);
                Attempt::Started(next_machine.create(failure_domain, None, plan))
            }
        }
    }

    /// Until the cluster is initialized, a replacement has no cluster to join and there is no data to lose. So the
    /// first Machine is deleted before its replacement is created.
    fn replace_first_machine(
        &self,
        first: &Machine,
        refusals: &mut Refusals,
        plan: &mut Plan<ControlPlane>,
    ) -> Attempt {
        let (observed, name) = (self.observed, first.metadata.name());
        if first.metadata.is_deleting() {
            plan.write(member_removal::remove_hook(observed, first));
            return Attempt::Started(member_removal::wait_for_deletion(&[name]));
        }
        let wait_for_api_server =
            || Wait::new(WaitingFor::Machines, format!("Waiting for the API server of Machine {name}"));
        let deletion_writes = |cause: Cause| {
            let permit = disruption::request(Some(self.cluster), cause)?;
            self.check_next_machine()?;
            match observed.api_server {
                ApiServer::Unreachable | ApiServer::Refusing => {
                    Ok(Vec::from_iter(permit.delete_machine(&first.metadata)))
                }
                ApiServer::Unknown | ApiServer::Starting | ApiServer::Serving => Err(wait_for_api_server()),
            }
        };
        if machine_summary::needs_remediation(first) {
            let writes = |_: &Machine| deletion_writes(Cause::remediation_of(first));
            remediation::plan(observed, &[first], writes, refusals, plan)
        } else if is_outdated(first) && first.spec.provider_id.is_none() {
            match deletion_writes(self.rollout_cause(first)) {
                Ok(writes) => {
                    plan.write_all(writes);
                    Attempt::Started(member_removal::wait_for_deletion(&[name]))
                }
                Err(wait) => Attempt::Blocked(wait),
            }
        } else {
            self.blocked_if_due(self.check_next_machine().err().unwrap_or_else(wait_for_api_server))
        }
    }

    /// Continues any member removal, and otherwise tries each [`Change`]. If none can start, the result has every
    /// reason.
    fn make_one_change(
        &self,
        membership: &EtcdMembership<'_>,
        refusals: &mut Refusals,
        plan: &mut Plan<ControlPlane>,
    ) -> Attempt {
        let mut blockers = match member_removal::plan(membership, plan) {
            RemovalProgress::InProgress(wait) => return Attempt::Started(wait),
            RemovalProgress::Blocked(wait) => vec![wait],
            RemovalProgress::None => Vec::new(),
        };
        // A Cluster from Cluster API's managers is held until it passes the take-over check. That allows only a scale-up
        // that is not part of a rollout. A Machine that a user deletes must still be replaced, because its member may be
        // unable to leave etcd until then.
        let is_short = membership.active.len() < membership.desired;
        let is_rolling =
            membership.deleting.is_empty() && membership.active.iter().any(|machine| is_outdated(machine));
        let changes: &[Change] = match disruption::check_take_over_hold(Some(self.cluster)) {
            Ok(()) => &Change::IN_ORDER,
            Err(_) if is_short && !is_rolling => &[Change::ScaleUp],
            Err(hold) => return self.blocked_if_due(hold),
        };
        let prepared = upgrade::prepare(self.observed, self.machines.iter().any(is_outdated), plan);
        let next_machine = self.check_next_machine().and_then(|next_machine| prepared.map(|()| next_machine));

        for change in changes {
            let attempt = match change {
                Change::ScaleUp if is_short => self.add_machine(membership, &next_machine, plan),
                Change::ScaleUp => Attempt::NotDue,
                Change::Remediate => self.remediate(membership, &next_machine, refusals, plan),
                Change::AwaitUpdate => in_place::wait_for_update(self.observed, &membership.active),
                Change::DeleteUnhealthyOutdated => {
                    self.delete_unhealthy_outdated(membership, &next_machine, plan)
                }
                Change::ScaleDownOrRollOut => self.scale_down_or_roll_out(membership, &next_machine, plan),
            };
            match attempt {
                Attempt::Started(wait) => return Attempt::Started(wait),
                Attempt::Blocked(wait) if !blockers.contains(&wait) => blockers.push(wait),
                Attempt::Blocked(_) | Attempt::NotDue => {}
            }
        }
        let Some(first) = blockers.first() else { return Attempt::NotDue };
        let messages: Vec<&str> = blockers.iter().map(|wait| wait.message.as_str()).collect();
        Attempt::Blocked(Wait::new(first.reason, messages.join(". ")))
    }

    fn add_machine(
        &self,
        membership: &EtcdMembership<'_>,
        next_machine: &Result<&NextMachine<'_>, Wait>,
        plan: &mut Plan<ControlPlane>,
    ) -> Attempt {
        let next_machine = match next_machine {
            Ok(next_machine) => next_machine,
            Err(wait) => return Attempt::Blocked(wait.clone()),
        };
        if let Err(wait) = checks::can_join(membership) {
            return Attempt::Blocked(wait);
        }
        let failure_domain = placement::failure_domain_for_next(self.cluster, &membership.active);
        Attempt::Started(next_machine.create(failure_domain, membership.confirmation(), plan))
    }

    fn remediate(
        &self,
        membership: &EtcdMembership<'_>,
        next_machine: &Result<&NextMachine<'_>, Wait>,
        refusals: &mut Refusals,
        plan: &mut Plan<ControlPlane>,
    ) -> Attempt {
        let mut candidates = membership.active.clone();
        candidates.retain(|machine| machine_summary::needs_remediation(machine));
        // Machines with no Node come first, then the unhealthy ones, then the oldest.
        candidates.sort_by_key(|it| {
            (it.status.node_ref.is_some(), !membership.is_unhealthy(it), &it.metadata.creation_timestamp)
        });
        let deletion_writes = |machine: &Machine| {
            // A Machine is deleted only if its replacement could be created.
            next_machine.clone()?;
            checks::no_join_in_progress(membership, machine)?;
            membership.deletion_writes(machine, Cause::remediation_of(machine))
        };
        remediation::plan(self.observed, &candidates, deletion_writes, refusals, plan)
    }

    /// An unhealthy Machine keeps its own replacement from joining, for example when its version was mistyped. So if it
    /// is also outdated, it is deleted first.
    fn delete_unhealthy_outdated(
        &self,
        membership: &EtcdMembership<'_>,
        next_machine: &Result<&NextMachine<'_>, Wait>,
        plan: &mut Plan<ControlPlane>,
    ) -> Attempt {
        if waiting::delay(self.observed).is_some() {
            return Attempt::NotDue;
        }
        let overdue = outdated_and_unhealthy_for_too_long(membership, plan);
        let Some(machine) = overdue.filter(|machine| !self.is_replacement_forbidden(machine)) else {
            return Attempt::NotDue;
        };
        if let Err(wait) = next_machine {
            return Attempt::Blocked(wait.clone());
        }
        delete_machine(membership, machine, self.rollout_cause(machine), plan)
    }

    /// Scales down, or takes the next step of a rollout.
    fn scale_down_or_roll_out(
        &self,
        membership: &EtcdMembership<'_>,
        next_machine: &Result<&NextMachine<'_>, Wait>,
        plan: &mut Plan<ControlPlane>,
    ) -> Attempt {
        let (count, desired) = (membership.active.len(), membership.desired);
        let is_rolling = membership.active.iter().any(|machine| is_outdated(machine));
        if count < desired || (count == desired && !is_rolling) {
            return Attempt::NotDue;
        }
        let may_surge = has_surge(&self.observed.control_plane);
        let is_surplus = count > desired + usize::from(is_rolling && may_surge);
        let Some(to_delete) = placement::machine_to_delete(membership, self.cluster, is_surplus) else {
            return Attempt::NotDue;
        };
        if is_surplus && membership.is_unhealthy(to_delete) {
            return delete_machine(membership, to_delete, Cause::ScaleDown, plan);
        }
        // A maintenance window, a budget, a wave or a snapshot delays only the start of a replacement. Once the new
        // Machine exists, the old one is deleted, so that etcd does not keep an extra member.
        let delay = waiting::delay(self.observed);
        if let Some(delay) = delay.filter(|_| count == desired) {
            return Attempt::Blocked(Wait::new(WaitingFor::Permission, &delay.message));
        }
        if !is_surplus
            && delay.is_none()
            && let Some(attempt) = self.instead_of_replacing(membership, to_delete, next_machine, plan)
        {
            return attempt;
        }
        if let Err(wait) = membership.check_etcd_is_manageable() {
            return Attempt::Blocked(wait);
        }
        if count == desired && may_surge {
            return self.surge(membership, to_delete, next_machine, plan);
        }
        // With a maxSurge of 0, the old Machine is deleted before its replacement is created.
        if count == desired {
            if desired < 3 {
                return Attempt::Blocked(Wait::new(
                    WaitingFor::ValidSpec,
                    ControlPlane::TOO_FEW_TO_REMOVE_FIRST,
                ));
            }
            if let Err(wait) = next_machine {
                return Attempt::Blocked(wait.clone());
            }
        }
        if let Err(wait) = membership.check_preflight(Some(to_delete)) {
            return Attempt::Blocked(wait);
        }
        if is_surplus {
            return delete_machine(membership, to_delete, Cause::ScaleDown, plan);
        }
        if let Err(wait) = checks::replacements_work(membership, Some(to_delete)) {
            return Attempt::Blocked(wait);
        }
        delete_machine(membership, to_delete, self.rollout_cause(to_delete), plan)
    }

    /// Updates `outdated` in place, or waits. `None` if the rollout goes on as usual, by adding or deleting a Machine.
    ///
    /// With a surge, the usual new Machine comes first, so that as many Machines as desired serve during each update. One
    /// old Machine is then left to delete at the end. If replacing is forbidden, there is no surge.
    fn instead_of_replacing(
        &self,
        membership: &EtcdMembership<'_>,
        outdated: &Machine,
        next_machine: &Result<&NextMachine<'_>, Wait>,
        plan: &mut Plan<ControlPlane>,
    ) -> Option<Attempt> {
        let (count, desired) = (membership.active.len(), membership.desired);
        if membership.active.iter().filter(|machine| !is_outdated(machine)).count() >= desired {
            return None;
        }
        let method = in_place::method(self.observed, outdated, plan);
        if let Some(wait) = method.wait() {
            return Some(Attempt::Blocked(wait.clone()));
        }
        let surges_first = count == desired && adds_before_updating(&self.observed.control_plane);
        let prefers_replacing = surges_first || membership.is_unhealthy(outdated);
        if *method != Method::InPlace || (prefers_replacing && !self.is_replacement_forbidden(outdated)) {
            return None;
        }
        Some(match next_machine {
            Ok(_) => in_place::begin(membership, outdated, self.changes(outdated), plan),
            Err(wait) => Attempt::Blocked(wait.clone()),
        })
    }

    /// Adds the Machine that will replace `outdated`.
    fn surge(
        &self,
        membership: &EtcdMembership<'_>,
        outdated: &Machine,
        next_machine: &Result<&NextMachine<'_>, Wait>,
        plan: &mut Plan<ControlPlane>,
    ) -> Attempt {
        // The new Machine commits the control plane to deleting an old one, so the disruption gate is asked now.
        if let Err(wait) = disruption::request(Some(self.cluster), self.rollout_cause(outdated)) {
            return Attempt::Blocked(wait);
        }
        if let Err(wait) = checks::replacements_work(membership, None) {
            return Attempt::Blocked(wait);
        }
        self.add_machine(membership, next_machine, plan)
    }
}

fn delete_machine(
    membership: &EtcdMembership<'_>,
    machine: &Machine,
    cause: Cause,
    plan: &mut Plan<ControlPlane>,
) -> Attempt {
    match membership.deletion_writes(machine, cause) {
        Ok(writes) => {
            plan.write_all(writes);
            Attempt::Started(Wait::new(
                WaitingFor::Deletion,
                format!("Deleting Machine {}", machine.metadata.name()),
            ))
        }
        Err(wait) => Attempt::Blocked(wait),
    }
}

/// With fewer than three replicas, none can be spared for an update.
pub(crate) fn adds_before_updating(control_plane: &ControlPlane) -> bool {
    has_surge(control_plane) || control_plane.desired_replicas() < 3
}

fn has_surge(control_plane: &ControlPlane) -> bool {
    match control_plane.spec.rollout.strategy.as_ref().and_then(|it| it.rolling_update.max_surge.as_ref()) {
        Some(IntOrString::Int(count)) => *count != 0,
        Some(IntOrString::String(text)) => ControlPlane::parse_max_surge(text) != Some(0),
        None => true,
    }
}

/// Prefers a Machine that has no Node. Requeues for the Machines whose timeout is still ahead.
fn outdated_and_unhealthy_for_too_long<'a>(
    membership: &EtcdMembership<'a>,
    plan: &mut Plan<ControlPlane>,
) -> Option<&'a Machine> {
    let mut overdue = Vec::new();
    for &machine in &membership.active {
        if !is_outdated(machine) || !membership.is_unhealthy(machine) {
            continue;
        }
        match unhealthy_deadline(membership, machine) {
            Some(deadline) if deadline <= membership.observed.now => overdue.push(machine),
            Some(deadline) => plan.requeue_at(deadline),
            None => {}
        }
    }
    overdue.into_iter().min_by_key(|machine| machine.status.node_ref.is_some())
}

/// When an unhealthy Machine may be deleted. For one that has neither a provider ID nor a Node, that is now.
fn unhealthy_deadline(membership: &EtcdMembership<'_>, machine: &Machine) -> Option<Timestamp> {
    let since = match (&machine.spec.provider_id, &machine.status.node_ref) {
        (None, None) => return Some(membership.observed.now),
        (Some(_), None) => machine.metadata.creation_timestamp.as_ref()?,
        (_, Some(_)) => {
            &machine.status.conditions.get(membership.essential_condition()?)?.last_transition_time
        }
    };
    Some(since.0 + UNHEALTHY_TIMEOUT)
}
