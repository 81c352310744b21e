//! Plans one reconcile of a MachinePool.

use capstan_api::names::{condition, finalizer, label};
use capstan_api::{MachinePool, MetaExt, Owner};
use capstan_runtime::{Plan, Verb, WaitingFor};

use super::membership::Membership;
use super::{Observed, bootstrap, deletion, infrastructure, machines, nodes, remediation, status};
use crate::shared::restore;

pub(super) fn plan(observed: &Observed) -> Plan<MachinePool> {
    let pool = &*observed.pool;
    let mut plan = Plan::new(pool);
    plan.debounce_for(observed.cluster_machines.len().max(pool.spec.provider_id_list.len()));
    let membership = Membership::of(observed);
    let (mut deleting, mut remediation_wait) = (None, None);
    if pool.metadata.is_deleting() {
        deleting = Some(deletion::plan(observed, &membership, &mut plan));
    } else {
        initialize(observed, &mut plan);
        bootstrap::copy_data_secret_name(observed, &mut plan.object);
        nodes::plan(observed, &membership, &mut plan);
        remediation_wait = remediation::plan(observed, &mut plan);
        machines::plan(observed, &membership, &mut plan);
    }
    machines::propagate_timeouts(observed, &mut plan);
    membership.record(observed, &mut plan.object);
    let restore_wait = machines::restore_wait(observed);
    if restore_wait.is_some() {
        // Keep the list unchanged until the restore is complete, because it is the only record of which hosts had
        // Machines.
        plan.object.spec.provider_id_list.clone_from(&pool.spec.provider_id_list);
    }
    status::report(observed, &membership, deleting, remediation_wait, &mut plan);
    restore::report(pool, restore_wait.as_ref(), observed.now, &mut plan);
    if !pool.metadata.is_deleting() {
        wait_for_first_unmet_condition(observed, &mut plan);
        if plan.object.spec != pool.spec {
            make_edits_best_effort(&mut plan);
        }
    }
    plan
}

/// Makes every apply and patch best-effort. The provider reads the bootstrap data Secret's name from the pool's spec,
/// which is stored only if no write has failed, and one Node or Machine that cannot be edited must not prevent that.
/// The change to the spec triggers another reconcile, which retries the edits.
fn make_edits_best_effort(plan: &mut Plan<MachinePool>) {
    for write in plan.chains.iter_mut().flatten() {
        write.is_best_effort = matches!(write.verb, Verb::Apply { .. } | Verb::Patch { .. });
    }
}

/// Sets the pool's finalizer, label, replica count and owner, and adopts its bootstrap and infrastructure objects.
fn initialize(observed: &Observed, plan: &mut Plan<MachinePool>) {
    let pool = &*observed.pool;
    let cluster_name = &pool.spec.cluster_name;
    let MachinePool { metadata, spec, status } = &mut plan.object;
    metadata.add_finalizer(finalizer::MACHINE_POOL);
    metadata.set_label(label::CLUSTER_NAME, cluster_name);
    // Providers need a replica count. If a manifest stops setting one, a running pool keeps its size instead of
    // shrinking to the default of 1.
    let running = status
        .replicas
        .filter(|count| *count > 0 || status.initialization.infrastructure_provisioned == Some(true));
    spec.replicas = spec.replicas.or(running).or(Some(1));

    let Some(cluster) = &observed.cluster else {
        return plan.wait(WaitingFor::Cluster, format!("Cluster {cluster_name} does not exist"));
    };
    Owner::of(&**cluster).add_to(metadata);
    // Providers start work on an object once a pool owns it, so nothing is adopted while the Cluster is being deleted.
    if observed.is_cluster_active() {
        plan.add_write_chain(bootstrap::adopt(observed));
        plan.add_write_chain(infrastructure::adopt(observed));
    }
}

/// Reports that the pool is waiting for the first provisioning step whose condition is not True, or for its cluster.
fn wait_for_first_unmet_condition(observed: &Observed, plan: &mut Plan<MachinePool>) {
    let steps = [
        (condition::BOOTSTRAP_CONFIG_READY, WaitingFor::Bootstrap),
        (condition::INFRASTRUCTURE_READY, WaitingFor::Infrastructure),
        (condition::AVAILABLE, WaitingFor::Node),
    ];
    let conditions = &plan.object.status.conditions;
    let unmet = steps.into_iter().find(|(step, _)| !conditions.is_true(step));
    match (unmet, &observed.nodes) {
        (None | Some((_, WaitingFor::Node)), Err(outage)) => {
            plan.wait(WaitingFor::WorkloadCluster, &outage.message)
        }
        (Some((step, reason)), _) => plan.wait(reason, conditions.state(step).message),
        (None, Ok(_)) => {}
    }
}
