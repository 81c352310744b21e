//! A Cluster's RollingOut, ScalingUp and ScalingDown conditions. Each summarizes the same condition of the control
//! plane and of the groups of workers.

use std::collections::HashSet;

use capstan_api::conditions::{ConditionState, ConditionStatus, Conditions, Reasons};
use capstan_api::contract::ExternalLookup;
use capstan_api::names::{condition, label};
use capstan_api::topology::Topology;
use capstan_api::{MachineSpec, MetaExt, ObjectMeta, Resource, version};
use capstan_topology::upgrade;

use super::observed::Observed;

/// `activity` is the type of the condition. The result is True if any group reports True. Otherwise it is Unknown if
/// some group's status describes an earlier spec, because that group may be about to start.
pub(super) fn condition_of(observed: &Observed, activity: &str) -> ConditionState {
    let control_plane = observed.control_plane.as_ref().and_then(ExternalLookup::found);
    let control_plane = control_plane.map(|found| GroupReport {
        title: found.title(),
        reported: found.condition(activity),
        is_stale: found.is_status_behind,
    });
    let deployments = (observed.deployments.iter()).map(|found| {
        GroupReport::of(&**found, &found.status.conditions, found.status.observed_generation, activity)
    });
    // A MachineSet never rolls out.
    let sets = (observed.standalone_sets().filter(|_| activity != condition::ROLLING_OUT)).map(|found| {
        GroupReport::of(found, &found.status.conditions, found.status.observed_generation, activity)
    });
    let pools = (observed.pools.iter()).map(|found| {
        GroupReport::of(&**found, &found.status.conditions, found.status.observed_generation, activity)
    });
    let topology = topology_report(observed).filter(|_| activity == condition::ROLLING_OUT);
    let groups = topology.into_iter().chain(control_plane).chain(deployments).chain(sets).chain(pools);
    // Some group is active unless all of them are idle.
    let merged = ConditionState::all(Reasons::READY, groups.filter_map(GroupReport::idle_state)).negated();
    let reason = match merged.status {
        ConditionStatus::True => activity.to_owned(),
        ConditionStatus::False => format!("Not{activity}"),
        ConditionStatus::Unknown => format!("{activity}Unknown"),
    };
    ConditionState { reason, ..merged }
}

/// The topology counts as one more group. Between two steps of an upgrade no other group is rolling out, but the
/// Cluster as a whole still is.
fn topology_report(observed: &Observed) -> Option<GroupReport> {
    let cluster = &*observed.cluster;
    let topology = cluster.spec.topology.as_ref().filter(|_| !cluster.metadata.is_deleting())?;
    let reconciled = cluster.status.conditions.get(condition::TOPOLOGY_RECONCILED)?;
    // An upgrade that waits for its wave has not begun.
    let target =
        observed.restrictions.admission(cluster).map_or(&topology.version, |it| &it.topology.version);
    let reported =
        if reconciled.reason == upgrade::UPGRADING || has_pending_upgrade(observed, topology, target) {
            ConditionState::yes("").with_message(format!("Upgrading to {target}"))
        } else {
            ConditionState::no("")
        };
    Some(GroupReport {
        title: "Topology".to_owned(),
        reported: Some(reported),
        is_stale: reconciled.observed_generation < cluster.metadata.generation
            && !cluster.is_take_over_held(),
    })
}

/// Whether the control plane or a group of workers has yet to reach the `target` version. This is true as soon as the
/// version is edited, before the topology controller has seen the edit. Groups whose upgrade is deferred are ignored.
fn has_pending_upgrade(observed: &Observed, topology: &Topology, target: &str) -> bool {
    let is_off_target = |own: Option<&String>| own.is_some_and(|own| !upgrade::is_same(own, target));
    let is_behind = |running: &str| version::reported_is_behind(running, target) == Ok(true);
    let is_due = |group: &ObjectMeta, key: &str, deferred: &HashSet<&str>, spec: &MachineSpec| {
        group.label(key).is_some_and(|name| !deferred.contains(name)) && is_off_target(spec.version.as_ref())
    };
    let (deferred_deployments, deferred_pools) = upgrade::deferred_groups(topology);
    let control_plane =
        observed.control_plane.as_ref().and_then(ExternalLookup::found).map(|found| &found.fields);
    let is_control_plane_due = control_plane.is_some_and(|it| {
        is_off_target(it.desired_version.as_ref())
            || it.versions.iter().any(|count| is_behind(&count.version))
    });
    let is_deployment_due = observed.deployments.iter().any(|it| {
        is_due(&it.metadata, label::TOPOLOGY_DEPLOYMENT, &deferred_deployments, &it.spec.set.template.spec)
    });
    let is_pool_due = (observed.pools.iter())
        .any(|it| is_due(&it.metadata, label::TOPOLOGY_POOL, &deferred_pools, &it.spec.template.spec));
    is_control_plane_due || is_deployment_due || is_pool_due
}

/// What one group reports about an activity.
struct GroupReport {
    title: String,
    reported: Option<ConditionState>,
    /// Whether the group's status describes an earlier spec. A group that has no status yet counts as stale too.
    is_stale: bool,
}

impl GroupReport {
    fn of<K: Resource>(
        group: &K,
        conditions: &Conditions,
        observed_generation: Option<i64>,
        activity: &str,
    ) -> Self {
        let is_reported = conditions.get(activity).is_some() || observed_generation.is_none();
        Self {
            title: format!("{} {}", K::KIND.name, group.meta().name()),
            reported: is_reported.then(|| conditions.state(activity)),
            is_stale: observed_generation < group.meta().generation,
        }
    }

    /// The group's title, and a state that is True if the group is idle. `None` if its status is current and lacks the
    /// condition: a provider may report a condition only once it has first been True.
    fn idle_state(self) -> Option<(String, ConditionState)> {
        let state = if self.is_stale && !self.reported.as_ref().is_some_and(ConditionState::is_true) {
            ConditionState::unknown("").with_message("Its latest spec has not been acted on yet")
        } else {
            self.reported?.negated()
        };
        Some((self.title, state))
    }
}
