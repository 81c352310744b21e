//! The Cluster's RolloutWaiting condition, which says what delays a change, and until when.

use capstan_api::conditions::{ConditionState, ObservedAt, name_some};
use capstan_api::contract::ExternalLookup;
use capstan_api::names::{condition, label};
use capstan_api::{Cluster, Key, MetaExt};
use capstan_fleet::waves::{self, PlanState};
use capstan_fleet::{Delay, reason};
use capstan_runtime::Plan;
use capstan_runtime::telemetry::Scrape;

use super::observed::Observed;
use crate::control_plane;
use crate::shared::disruption;
use crate::shared::restrictions::Restrictions;
use crate::topology::AWAITING_PLAN;

pub(super) fn report(observed: &Observed, plan: &mut Plan<Cluster>) {
    let (cluster, restrictions) = (&*observed.cluster, &observed.restrictions);
    let (conditions, observed_at) =
        (&mut plan.object.status.conditions, ObservedAt::new(&cluster.metadata, observed.now));
    if cluster.metadata.is_deleting() {
        return conditions.remove(condition::ROLLOUT_WAITING);
    }
    restrictions.report(delay(observed).as_ref(), conditions, observed_at);
    if let Some(ungated) = ungated(observed) {
        let state = conditions.state(condition::ROLLOUT_WAITING);
        let message = format!("{}\n{ungated}", state.message);
        conditions.set(condition::ROLLOUT_WAITING, state.with_message(message.trim_start()), observed_at);
    }
}

/// A closed window counts only while something waits for it, so that a Cluster at rest gets no writes.
fn delay(observed: &Observed) -> Option<Delay> {
    let (cluster, restrictions) = (&*observed.cluster, &observed.restrictions);
    let control_plane = observed.control_plane.as_ref().and_then(ExternalLookup::found);
    let mut groups = (control_plane
        .and_then(|found| found.condition(condition::ROLLOUT_WAITING))
        .into_iter())
    .chain(observed.deployments.iter().map(|it| it.status.conditions.state(condition::ROLLOUT_WAITING)));
    let waiting_group = groups.find(ConditionState::is_true);
    let topology = cluster.status.conditions.state(condition::TOPOLOGY_RECONCILED);
    let is_work_waiting = waiting_group.is_some() || topology.reason == condition::ROLLOUT_WAITING;
    let is_behind = topology.reason == AWAITING_PLAN
        || (restrictions.is_plan_in_force() && restrictions.admission(cluster).is_none());

    let closed = disruption::delay(restrictions);
    if let Some(delay) = closed.filter(|it| is_work_waiting || reason::FAULTS.contains(&it.reason)) {
        return Some(delay.clone());
    }
    if is_behind {
        return Some(wait_for_plan(cluster, restrictions));
    }
    let group = waiting_group?;
    // A group may not have noticed yet that the window has opened.
    let reason = [reason::BUDGET, reason::UPGRADE_CONCURRENCY, reason::SNAPSHOT]
        .into_iter()
        .find(|it| *it == group.reason)?;
    Some(Delay::new(reason, group.message))
}

/// Why a Cluster has yet to be admitted to its class's present revision, or to its declared version.
fn wait_for_plan(cluster: &Cluster, restrictions: &Restrictions) -> Delay {
    let Some(plan) = &restrictions.plan else {
        let message = format!(
            "The class's RolloutPlan is gone, and this Cluster had yet to get its last change. Create the plan again, or \
             delete ClusterRecord {} to take the change now",
            cluster.metadata.name()
        );
        return Delay::new(reason::PLAN_MISSING, message);
    };
    let (name, wave) = (plan.metadata.name(), waves::wave_of(&plan.spec, &cluster.metadata));
    let wave_name = plan.spec.waves.get(wave).map_or("", |wave| &wave.name);
    let in_plan = |reason: &'static str, message: &str| {
        Delay::new(reason, format!("In wave {wave_name} of RolloutPlan {name}. {message}"))
    };
    let revision = PlanState::of(&plan.metadata).unwrap_or_default().revision;
    let version = cluster.spec.topology.as_ref().map_or("", |topology| &topology.version);
    let Some(admission) = restrictions.admission(cluster) else {
        return in_plan(reason::WAVE, "The plan has yet to choose this Cluster's first revision");
    };
    let missing = waves::missing_changes(admission, &revision, version);
    if missing.is_empty() {
        return in_plan(
            reason::SETTLING,
            "An edit of the class or of the Cluster's variables has yet to settle",
        );
    }
    let mut blockers = plan.status.waves.get(wave).into_iter().flat_map(|wave| &wave.blockers);
    match (blockers.find(|it| missing.contains(&it.change.as_str())), disruption::delay(restrictions)) {
        (Some(blocker), _) => {
            in_plan(reason::named(&blocker.reason).unwrap_or(reason::WAVE), &blocker.message)
        }
        (None, Some(closed)) => closed.clone(),
        (None, None) => in_plan(
            reason::WAVE,
            &format!("It gets {} in its turn, if it is Available", missing.join(" and ")),
        ),
    }
}

/// Names the parts that roll out by themselves. Only a topology can keep a change from them.
fn ungated(observed: &Observed) -> Option<String> {
    let cluster = &*observed.cluster;
    if observed.restrictions.policy.names.is_empty() {
        return None;
    }
    let control_plane = (cluster.spec.control_plane_ref.as_ref())
        .filter(|it| cluster.spec.topology.is_none() && !control_plane::is_built_in_kind(it))
        .map(|it| format!("{} {}", it.kind, it.name));
    let pools = observed.pools.iter().filter(|pool| pool.metadata.label(label::TOPOLOGY_OWNED).is_none());
    let pools = Vec::from_iter(pools.map(|pool| pool.metadata.name()));
    let parts = Vec::from_iter(
        control_plane.into_iter().chain((!pools.is_empty()).then(|| name_some("MachinePool", &pools))),
    );
    (!parts.is_empty()).then(|| format!("No window or budget restricts {}", parts.join(" or ")))
}

pub(super) fn measure(cluster: &Cluster, scrape: &mut Scrape) {
    let Some(found) = cluster.status.conditions.get(condition::ROLLOUT_WAITING) else { return };
    let reason = reason::named(&found.reason);
    let Key { namespace, name } = cluster.metadata.key();
    let labels = [
        ("cluster_namespace", &*namespace),
        ("cluster_name", &*name),
        ("reason", reason.unwrap_or_default()),
    ];
    let help = "1 while a FleetPolicy or a RolloutPlan delays a change";
    scrape.gauge("capstan_cluster_rollout_waiting", help).add(&labels, reason.is_some());
}
