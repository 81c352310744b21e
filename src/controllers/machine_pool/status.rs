//! Computes a MachinePool's counters, conditions and phase.

use capstan_api::conditions::{ConditionState, ConditionStatus, ObservedAt, Reasons, Severity};
use capstan_api::names::annotation;
use capstan_api::names::condition::{
    AVAILABLE, BOOTSTRAP_CONFIG_READY, DELETING, INFRASTRUCTURE_READY, MACHINES_READY, MACHINES_UP_TO_DATE,
    READY, REMEDIATING, ROLLING_OUT, SCALING_DOWN, SCALING_UP,
};
use capstan_api::{MachinePool, MachinePoolPhase, MetaExt, VersionCount};
use capstan_runtime::Plan;

use super::hosts::{self, Host, Hosts};
use super::membership::Membership;
use super::{Observed, machines};
use crate::shared::{external, machine_summary};

const REPLICAS_READY: &str = "ReplicasReady";

/// `deleting` is the Deleting condition, if the pool is being deleted. `remediation_wait` says why an unhealthy Machine
/// has not been deleted yet.
pub(super) fn report(
    observed: &Observed,
    membership: &Membership<'_>,
    deleting: Option<ConditionState>,
    remediation_wait: Option<String>,
    plan: &mut Plan<MachinePool>,
) {
    let observed_at = ObservedAt::new(&observed.pool.metadata, observed.now);
    let hosts = hosts::assess(observed, membership, plan);
    let pool = &mut plan.object;
    let states = report_external_objects(observed, pool, observed_at);
    // During a short outage the hosts' state is unknown. The last known status then stays, and so does its
    // `observedGeneration`.
    if let Some(hosts) = hosts {
        report_hosts(observed, &hosts, pool, observed_at);
        pool.status.observed_generation = observed_at.generation;
    }

    let status = &mut pool.status;
    let mut remediating = machine_summary::remediating(&machines::of_pool(observed));
    if let Some(cause) = remediation_wait {
        let message = format!("{}. {cause}", remediating.message);
        remediating = remediating.with_message(message);
    }
    status.conditions.set(REMEDIATING, remediating, observed_at);
    let legacy = &mut status.deprecated.v1beta1.common.conditions;
    let mut ready_inputs = Vec::from(states);
    if !legacy.is_true(REPLICAS_READY) {
        ready_inputs.push((ConditionState::no("WaitingForReplicasReady"), Severity::Info));
    }
    if deleting.is_some() {
        status.phase = Some(MachinePoolPhase::Deleting);
        status.conditions.set(
            AVAILABLE,
            ConditionState::no(DELETING).with_message("The pool is being deleted"),
            observed_at,
        );
        ready_inputs.insert(0, (ConditionState::no(DELETING), Severity::Info));
    }
    status.conditions.set(
        DELETING,
        deleting.unwrap_or_else(|| ConditionState::no("NotDeleting")),
        observed_at,
    );
    let (ready, severity) = external::legacy_summary(ready_inputs);
    legacy.set(READY, ready, severity, observed_at);
}

/// Sets the conditions for the bootstrap and infrastructure objects. Returns their v1beta1 conditions, which count
/// towards the v1beta1 Ready condition.
fn report_external_objects(
    observed: &Observed,
    pool: &mut MachinePool,
    observed_at: ObservedAt,
) -> [(ConditionState, Severity); 2] {
    let status = &mut pool.status;
    if let Some(provider) = observed.infra_pool() {
        status.initialization.infrastructure_provisioned = Some(provider.fields.is_ready);
    }
    let has_data = status.initialization.bootstrap_data_secret_created == Some(true);
    let is_provisioned = status.initialization.infrastructure_provisioned == Some(true);
    let (bootstrap, legacy_bootstrap) = external::bootstrap_ready(observed.bootstrap.as_ref(), has_data);
    status.conditions.set(BOOTSTRAP_CONFIG_READY, bootstrap, observed_at);
    status.conditions.set(
        INFRASTRUCTURE_READY,
        external::mirror(&observed.infrastructure, READY, is_provisioned),
        observed_at,
    );

    let legacy = &mut status.deprecated.v1beta1.common;
    let states = [
        legacy_bootstrap,
        external::legacy_mirror(&observed.infrastructure, is_provisioned, "WaitingForInfrastructure"),
    ];
    for (r#type, (state, severity)) in
        ["BootstrapReady", INFRASTRUCTURE_READY].into_iter().zip(states.clone())
    {
        legacy.conditions.set(r#type, state, severity, observed_at);
    }
    external::copy_failure(observed.bootstrap.as_ref(), Some(&observed.infrastructure), legacy);
    if is_provisioned && !pool.metadata.is_deleting() {
        external::report_loss(Some(&observed.infrastructure), legacy);
    }
    states
}

fn report_hosts(observed: &Observed, hosts: &Hosts<'_>, pool: &mut MachinePool, observed_at: ObservedAt) {
    let count = |predicate: fn(&Host<'_>) -> bool| {
        i32::try_from(hosts.all.iter().filter(|host| predicate(host)).count()).unwrap_or(i32::MAX)
    };
    let (known, ready, available) =
        (count(|_| true), count(|host| host.ready.is_true()), count(|host| host.is_available));
    let reported = observed.infra_pool().and_then(|provider| provider.fields.replicas);
    // A host that is being deleted still counts, even when the provider has stopped counting it.
    let replicas = known.max(reported.unwrap_or_default());
    let target = if pool.metadata.is_deleting() {
        0
    } else if is_scaled_externally(pool) {
        reported.unwrap_or(replicas)
    } else {
        pool.desired_replicas()
    };
    let aggregate = |reasons: Reasons, state: fn(&Host<'_>) -> ConditionState| {
        let merged = ConditionState::all_objects(
            reasons,
            hosts.noun,
            hosts.all.iter().map(|host| (host.name, state(host))),
        );
        if merged.is_true() && replicas == 0 {
            ConditionState::yes("NoReplicas")
        } else if merged.is_true() && known < replicas {
            ConditionState::unknown(reasons.unknown)
                .with_message(format!("The provider has named {known} of {replicas} hosts"))
        } else {
            merged
        }
    };
    let machines_ready = aggregate(Reasons::READY, |host| host.ready.clone());
    let up_to_date = aggregate(Reasons::UP_TO_DATE, |host| host.up_to_date.clone());
    let outdated = count(|host| host.up_to_date.status == ConditionStatus::False && !host.is_deleting);
    let progress_condition = |is_under_way: bool, r#type: &str, message: String| {
        if is_under_way {
            ConditionState::yes(r#type).with_message(message)
        } else {
            ConditionState::no(format!("Not{type}"))
        }
    };
    let scaling = format!("Scaling from {replicas} to {target} replicas");
    if !pool.metadata.is_deleting() {
        let state = availability(observed, pool, available, target);
        pool.status.conditions.set(AVAILABLE, state, observed_at);
    }

    let status = &mut pool.status;
    for (r#type, state) in [
        (
            ROLLING_OUT,
            progress_condition(
                outdated > 0,
                ROLLING_OUT,
                format!("{outdated} of {replicas} replicas are outdated"),
            ),
        ),
        (SCALING_UP, progress_condition(replicas < target, SCALING_UP, scaling.clone())),
        (SCALING_DOWN, progress_condition(replicas > target, SCALING_DOWN, scaling)),
        (MACHINES_READY, machines_ready),
        (MACHINES_UP_TO_DATE, up_to_date),
    ] {
        status.conditions.set(r#type, state, observed_at);
    }
    status.replicas = Some(replicas);
    status.ready_replicas = Some(ready);
    status.available_replicas = Some(available);
    status.up_to_date_replicas = Some(count(|host| host.up_to_date.is_true()));
    let versions = hosts.all.iter().filter_map(|host| host.version);
    status.versions = machine_summary::sum_versions(
        versions.map(|version| VersionCount { version: version.to_owned(), replicas: Some(1) }),
    );

    let legacy = &mut status.deprecated.v1beta1;
    legacy.ready_replicas = Some(ready);
    legacy.available_replicas = Some(available);
    legacy.unavailable_replicas = Some(replicas - available);
    let replicas_ready = if ready == replicas && ready == target {
        ConditionState::yes(REPLICAS_READY)
    } else {
        ConditionState::no("WaitingForReplicasReady")
    };
    legacy.common.conditions.set(REPLICAS_READY, replicas_ready, Severity::Info, observed_at);
    pool.status.phase = Some(phase(pool, replicas, ready));
}

pub(super) fn is_scaled_externally(pool: &MachinePool) -> bool {
    pool.metadata.annotation(annotation::REPLICAS_MANAGED_BY).is_some_and(|manager| manager != "false")
}

/// The Available condition. A provider may report its pool as not ready for the whole of an update, while every host
/// keeps working. So infrastructure that is not ready matters only if no host is available.
fn availability(observed: &Observed, pool: &MachinePool, available: i32, target: i32) -> ConditionState {
    let no = |message: String| ConditionState::no(Reasons::AVAILABLE.no).with_message(message);
    let conditions = &pool.status.conditions;
    if observed.cluster.is_none() {
        no(format!("Cluster {} does not exist", pool.spec.cluster_name))
    } else if available == 0 && !conditions.is_true(INFRASTRUCTURE_READY) {
        let states =
            [BOOTSTRAP_CONFIG_READY, INFRASTRUCTURE_READY].map(|name| (name, conditions.state(name)));
        no(ConditionState::all(Reasons::AVAILABLE, states).message)
    } else if available >= target {
        ConditionState::yes(AVAILABLE)
    } else if observed.nodes.is_err() && available == 0 {
        ConditionState::unknown(Reasons::AVAILABLE.unknown).with_message("The cluster cannot be reached")
    } else {
        no(format!("{available} of {target} replicas are available"))
    }
}

fn phase(pool: &MachinePool, replicas: i32, ready: i32) -> MachinePoolPhase {
    let (initialization, desired) = (&pool.status.initialization, pool.desired_replicas());
    if initialization.infrastructure_provisioned == Some(true) {
        if ready == desired && replicas == desired {
            MachinePoolPhase::Running
        } else if is_scaled_externally(pool) {
            MachinePoolPhase::Scaling
        } else if replicas > desired {
            MachinePoolPhase::ScalingDown
        } else {
            MachinePoolPhase::ScalingUp
        }
    } else if !pool.status.node_refs.is_empty() {
        MachinePoolPhase::Provisioned
    } else if initialization.bootstrap_data_secret_created == Some(true) {
        MachinePoolPhase::Provisioning
    } else {
        MachinePoolPhase::Pending
    }
}
