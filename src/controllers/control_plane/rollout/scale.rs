//! Chooses the one Machine, if any, that is added or deleted next.
//!
//! Functions that return `Result<Wait, Wait>` say with `Ok` what they have set going, and with `Err` why they have not.

use capstan_api::conditions::name_some;
use capstan_api::names::condition::{AVAILABLE, READY};
use capstan_api::{Cluster, ControlPlane, IntOrString, Machine, MetaExt, SignedDuration};
use capstan_runtime::{Plan, Wait, WaitingFor};

use super::next_machine::Supply;
use super::remediation::{self, Refusals};
use super::{placement, up_to_date, upgrade};
use crate::control_plane::etcd::member_removal::{self, Departures};
use crate::control_plane::etcd::membership::Roster;
use crate::control_plane::observed::machines::{self, is_outdated};
use crate::control_plane::observed::{ApiServer, Observed};
use crate::shared::disruption::{self, Cause};
use crate::shared::machine_summary;

/// How long an outdated Machine may ail before it is deleted ahead of its replacement.
const PATIENCE: SignedDuration = SignedDuration::from_secs(60);

pub(crate) struct Step<'a> {
    pub observed: &'a Observed,
    pub cluster: &'a Cluster,
    /// The members' Machines, with fresh conditions.
    pub machines: &'a [Machine],
    pub supply: Result<&'a Supply<'a>, &'a Wait>,
}

impl Step<'_> {
    /// Returns what the next change waits for, if one is due.
    pub(crate) fn plan(&self, refusals: &mut Refusals, plan: &mut Plan<ControlPlane>) -> Option<Wait> {
        let observed = self.observed;
        let progress = match self.machines {
            [] => self.found(plan),
            [founder] if !observed.is_initialized() => self.replace_founder(founder, refusals, plan)?,
            _ => match Roster::new(observed, self.machines) {
                Ok(roster) => self.change(&roster, refusals, plan)?,
                Err(wait) => return self.is_anything_due().then_some(wait),
            },
        };
        Some(progress.unwrap_or_else(|wait| wait))
    }

    fn rollout_of(&self, machine: &Machine) -> Cause {
        let Observed { control_plane, face, now, .. } = self.observed;
        let member = machines::with_parts(self.observed, machine);
        let update = member.map(|member| {
            up_to_date::update_for(&up_to_date::Standard::new(control_plane, face), member, *now)
        });
        Cause::Rollout(update.map(|update| update.replaced_fields().to_vec()).unwrap_or_default())
    }

    fn is_anything_due(&self) -> bool {
        let is_due = |machine: &Machine| {
            machine.metadata.is_deleting()
                || is_outdated(machine)
                || machine_summary::needs_remediation(machine)
        };
        i32::try_from(self.machines.len()) != Ok(self.observed.control_plane.desired_replicas())
            || self.machines.iter().any(is_due)
    }

    fn supply(&self) -> Result<&Supply<'_>, Wait> {
        let strangers = machines::strangers(self.observed);
        if !strangers.is_empty() {
            let machines = name_some("Machine", &strangers);
            let message = format!("The cluster has control-plane Machines of another owner: {machines}");
            return Err(Wait::new(WaitingFor::Machines, message));
        }
        self.supply.map_err(Wait::clone)
    }

    /// The first Machine starts a new, empty cluster, which must never take the place of one that exists.
    fn found(&self, plan: &mut Plan<ControlPlane>) -> Result<Wait, Wait> {
        let supply = self.supply()?;
        let refuse = |state: &str| {
            let message = format!("{state}. Restore its Machines, or delete the Cluster and create it again");
            Err(Wait::new(WaitingFor::Machines, message))
        };
        match self.observed.api_server {
            _ if self.observed.is_initialized() => {
                refuse("The cluster is initialized, but has no Machine left to join")
            }
            ApiServer::Refusing | ApiServer::Starting | ApiServer::Serving => {
                refuse("The cluster's API server answers, but it has no Machine")
            }
            ApiServer::Unknown => Err(Wait::new(
                WaitingFor::WorkloadCluster,
                "Checking that the cluster is not running already",
            )),
            ApiServer::Silent => {
                upgrade::record_founding(self.observed, plan);
                Ok(supply.create(placement::emptiest_domain(self.cluster, &[]), None, plan))
            }
        }
    }

    /// Until the cluster is initialized there is nothing to join, and nothing to lose.
    fn replace_founder(
        &self,
        founder: &Machine,
        refusals: &mut Refusals,
        plan: &mut Plan<ControlPlane>,
    ) -> Option<Result<Wait, Wait>> {
        let (observed, name) = (self.observed, founder.metadata.name());
        if founder.metadata.is_deleting() {
            plan.write(member_removal::release(observed, founder));
            return Some(Ok(member_removal::wait_for(&[name])));
        }
        let waiting =
            || Wait::new(WaitingFor::Machines, format!("Waiting for the API server of Machine {name}"));
        let deletion = |cause: Cause| {
            let permit = disruption::request(Some(self.cluster), cause)?;
            self.supply()?;
            let is_useless = matches!(observed.api_server, ApiServer::Silent | ApiServer::Refusing);
            is_useless.then(|| Vec::from_iter(permit.delete_machine(&founder.metadata))).ok_or_else(waiting)
        };
        if machine_summary::needs_remediation(founder) {
            remediation::plan(
                observed,
                &[founder],
                |_| deletion(Cause::remediation_of(founder)),
                refusals,
                plan,
            )
        } else if is_outdated(founder) && founder.spec.provider_id.is_none() {
            Some(deletion(self.rollout_of(founder)).map(|writes| {
                plan.write_all(writes);
                member_removal::wait_for(&[name])
            }))
        } else {
            self.is_anything_due().then(|| Err(self.supply().err().unwrap_or_else(waiting)))
        }
    }

    fn change(
        &self,
        roster: &Roster<'_>,
        refusals: &mut Refusals,
        plan: &mut Plan<ControlPlane>,
    ) -> Option<Result<Wait, Wait>> {
        let mut obstacles = match member_removal::plan(roster, plan) {
            Departures::UnderWay(wait) => return Some(Ok(wait)),
            Departures::Parked(wait) => vec![wait],
            Departures::None => Vec::new(),
        };
        let is_short = roster.staying.len() < roster.desired;
        let wait = disruption::check_take_over_hold(Some(self.cluster)).err();
        // A Machine that its user deletes is still replaced, and may be unable to leave until then.
        let is_rolling =
            roster.leaving.is_empty() && roster.staying.iter().any(|machine| is_outdated(machine));
        if let Some(wait) = wait.clone().filter(|_| !is_short || is_rolling) {
            return self.is_anything_due().then_some(Err(wait));
        }
        let prepared = upgrade::prepare(self.observed, self.machines.iter().any(is_outdated), plan);
        let supply = self.supply().and_then(|supply| prepared.map(|()| supply));
        let supply = supply.as_deref().map_err(Wait::clone);

        // The first that can go ahead is the change. Each of the later ones may be what an earlier one waits for.
        type Attempt<'a> = &'a mut dyn FnMut(&mut Plan<ControlPlane>) -> Option<Result<Wait, Wait>>;
        let attempts: [Attempt<'_>; 4] = [
            &mut |plan| is_short.then(|| self.join(roster, supply.clone()?, plan)),
            &mut |plan| {
                let mut marked = roster.staying.clone();
                marked.retain(|machine| machine_summary::needs_remediation(machine));
                marked.sort_by_key(|it| {
                    (it.status.node_ref.is_some(), !roster.is_ailing(it), &it.metadata.creation_timestamp)
                });
                let deletion = |machine: &Machine| {
                    supply.clone()?;
                    check_no_join(roster, machine)?;
                    roster.retirement(machine, Cause::remediation_of(machine))
                };
                remediation::plan(self.observed, &marked, deletion, refusals, plan)
            },
            &mut |plan| {
                let machine = hopeless(roster, plan)?;
                Some(supply.clone().and_then(|_| roster.retire(machine, self.rollout_of(machine), plan)))
            },
            &mut |plan| self.roll(roster, supply.clone(), plan),
        ];
        for attempt in attempts.into_iter().take(if wait.is_some() { 1 } else { usize::MAX }) {
            match attempt(plan) {
                Some(Ok(progress)) => return Some(Ok(progress)),
                Some(Err(wait)) if !obstacles.contains(&wait) => obstacles.push(wait),
                _ => {}
            }
        }
        let messages: Vec<&str> = obstacles.iter().map(|wait| wait.message.as_str()).collect();
        Some(Err(Wait::new(obstacles.first()?.reason, messages.join(". "))))
    }

    fn join(
        &self,
        roster: &Roster<'_>,
        supply: &Supply<'_>,
        plan: &mut Plan<ControlPlane>,
    ) -> Result<Wait, Wait> {
        roster.check_soundness(None)?;
        // One that is held for quorum's sake waits for this join, but no other Machine that is being deleted does.
        let mut released =
            roster.leaving.iter().copied().filter(|machine| machines::is_let_go(self.observed, machine));
        if let Some(machine) = released.next().or_else(|| roster.late_joiners().next()) {
            return Err(member_removal::wait_for(&[machine.metadata.name()]));
        }
        if roster.has_placeholder() {
            return Err(Wait::new(WaitingFor::Etcd, "Waiting for the placeholder learner to leave etcd"));
        }
        Ok(supply.create(
            placement::emptiest_domain(self.cluster, &roster.staying),
            roster.confirmation(),
            plan,
        ))
    }

    /// Scales down, or takes the next step of a rollout.
    fn roll(
        &self,
        roster: &Roster<'_>,
        supply: Result<&Supply<'_>, Wait>,
        plan: &mut Plan<ControlPlane>,
    ) -> Option<Result<Wait, Wait>> {
        let (count, desired) = (roster.staying.len(), roster.desired);
        let is_rolling = roster.staying.iter().any(|machine| is_outdated(machine));
        if count < desired || (count == desired && !is_rolling) {
            return None;
        }
        let surges = has_surge(&self.observed.control_plane);
        let is_surplus = count > desired + usize::from(is_rolling && surges);
        let victim = placement::victim(roster, self.cluster, is_surplus)?;
        let mut step = || {
            if is_surplus && roster.is_ailing(victim) {
                return roster.retire(victim, Cause::ScaleDown, plan);
            }
            roster.check_way_out()?;
            if count == desired && surges {
                // The new Machine commits the control plane to removing an old one.
                disruption::request(Some(self.cluster), self.rollout_of(victim)).map(drop)?;
                check_successors(roster, None)?;
                return self.join(roster, supply.clone()?, plan);
            }
            if count == desired && desired < 3 {
                return Err(Wait::new(WaitingFor::ValidSpec, ControlPlane::TOO_FEW_TO_REMOVE_FIRST));
            } else if count == desired {
                supply.clone()?;
            }
            roster.check_soundness(Some(victim))?;
            if !is_surplus {
                check_successors(roster, Some(victim))?;
            }
            roster.retire(victim, if is_surplus { Cause::ScaleDown } else { self.rollout_of(victim) }, plan)
        };
        Some(step())
    }
}

fn has_surge(control_plane: &ControlPlane) -> bool {
    match control_plane.spec.rollout.strategy.as_ref().and_then(|it| it.rolling_update.max_surge.as_ref()) {
        Some(IntOrString::Int(count)) => *count != 0,
        Some(IntOrString::String(text)) => ControlPlane::surge_in(text) != Some(0),
        None => true,
    }
}

/// A marked Machine that still does its part can wait for the last replacement to join.
fn check_no_join(roster: &Roster<'_>, marked: &Machine) -> Result<(), Wait> {
    let is_joining = |machine: &&&Machine| {
        let lacks_member = roster.etcd.is_some() && roster.named_member(machine).is_none();
        !machine_summary::needs_remediation(machine) && (machine.status.node_ref.is_none() || lacks_member)
    };
    match roster.staying.iter().find(is_joining).filter(|_| !roster.is_ailing(marked)) {
        Some(machine) => Err(Wait::new(
            WaitingFor::Node,
            format!("Waiting for Machine {} to join", machine.metadata.name()),
        )),
        None => Ok(()),
    }
}

/// A rollout must not trade Machines that work for ones that do not.
fn check_successors(roster: &Roster<'_>, victim: Option<&Machine>) -> Result<(), Wait> {
    let is_good_loss = victim.is_some_and(|victim| victim.status.conditions.is_true(READY));
    let is_wanting = |machine: &&&Machine| {
        !is_outdated(machine)
            && victim.is_none_or(|victim| victim.metadata.name != machine.metadata.name)
            && (machine_summary::needs_remediation(machine)
                || (is_good_loss && !machine.status.conditions.is_true(AVAILABLE)))
    };
    match roster.staying.iter().find(is_wanting).map(|machine| machine.metadata.name()) {
        Some(name) => {
            Err(Wait::new(WaitingFor::Machines, format!("Waiting for Machine {name} to be Available")))
        }
        None => Ok(()),
    }
}

/// An outdated Machine that ails keeps its own replacement from joining, as one of a mistyped version does.
fn hopeless<'a>(roster: &Roster<'a>, plan: &mut Plan<ControlPlane>) -> Option<&'a Machine> {
    let ailing =
        roster.staying.iter().copied().filter(|machine| is_outdated(machine) && roster.is_ailing(machine));
    let deadlines = ailing.filter_map(|machine| {
        let since = match (&machine.spec.provider_id, &machine.status.node_ref) {
            (None, None) => return Some((roster.observed.now, machine)),
            (_, None) => machine.metadata.creation_timestamp.as_ref()?,
            _ => &machine.status.conditions.get(roster.vital_sign()?)?.last_transition_time,
        };
        Some((since.0 + PATIENCE, machine))
    });
    let (due, later): (Vec<_>, Vec<_>) =
        deadlines.partition(|(deadline, _)| *deadline <= roster.observed.now);
    later.into_iter().for_each(|(deadline, _)| plan.requeue_at(deadline));
    due.into_iter().map(|(_, machine)| machine).min_by_key(|machine| machine.status.node_ref.is_some())
}
