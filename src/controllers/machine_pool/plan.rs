//! Keeps a pool in step with its provider.

use capstan_api::names::{condition, finalizer, label};
use capstan_api::{MachinePool, MetaExt, Owner};
use capstan_runtime::{Plan, Verb, WaitingFor, Write};

use super::nodes::{self, Membership};
use super::{Observed, bootstrap, deletion, machines, remediation, status};
use crate::shared::{external, restore};

pub(super) fn plan(observed: &Observed) -> Plan<MachinePool> {
    let pool = &*observed.pool;
    let mut plan = Plan::new(pool);
    plan.debounce_for(observed.cluster_machines.len().max(pool.spec.provider_id_list.len()));
    let membership = Membership::of(observed);
    let (mut deleting, mut deferral) = (None, None);
    if pool.metadata.is_deleting() {
        deleting = Some(deletion::plan(observed, &membership, &mut plan));
    } else {
        take_up(observed, &mut plan);
        bootstrap::follow(observed, &mut plan.object);
        nodes::plan(observed, &membership, &mut plan);
        deferral = remediation::plan(observed, &mut plan);
        machines::plan(observed, &membership, &mut plan);
    }
    machines::pass_on_time_limits(observed, &mut plan);
    membership.record(observed, &mut plan.object);
    let awaited = machines::awaited(observed);
    if awaited.is_some() {
        // It is the record of which hosts had Machines.
        plan.object.spec.provider_id_list.clone_from(&pool.spec.provider_id_list);
    }
    status::report(observed, &membership, deleting, deferral, &mut plan);
    restore::report(pool, awaited.as_ref(), observed.now, &mut plan);
    if !pool.metadata.is_deleting() {
        wait_for_first_gap(observed, &mut plan);
        if plan.object.spec != pool.spec {
            let_edits_fail(&mut plan);
        }
    }
    plan
}

/// The provider reads the bootstrap data's name from the pool's spec, which is stored only if no write has failed. One
/// Node or Machine that cannot be edited must not prevent that. The change to the spec starts the pass that tries again.
fn let_edits_fail(plan: &mut Plan<MachinePool>) {
    for write in plan.chains.iter_mut().flatten() {
        write.is_best_effort = matches!(write.verb, Verb::Apply { .. } | Verb::Patch { .. });
    }
}

fn take_up(observed: &Observed, plan: &mut Plan<MachinePool>) {
    let pool = &*observed.pool;
    let cluster_name = &pool.spec.cluster_name;
    let MachinePool { metadata, spec, status } = &mut plan.object;
    metadata.add_finalizer(finalizer::MACHINE_POOL);
    metadata.set_label(label::CLUSTER_NAME, cluster_name);
    // Providers need a count. A manifest that stops giving one must not shrink a running pool to the default.
    let running = status
        .replicas
        .filter(|count| *count > 0 || status.initialization.infrastructure_provisioned == Some(true));
    spec.replicas = spec.replicas.or(running).or(Some(1));

    let Some(cluster) = &observed.cluster else {
        return plan.wait(WaitingFor::Cluster, format!("Cluster {cluster_name} does not exist"));
    };
    Owner::of(&**cluster).add_to(metadata);
    // Providers start work on an object once a pool owns it, so under a Cluster on its way out they get none.
    if observed.is_cluster_staying() {
        plan.write_independently(bootstrap::adopt(observed));
        plan.write_independently(adopt_infrastructure(observed));
    }
}

pub(super) fn adopt_infrastructure(observed: &Observed) -> Option<Write> {
    let pool = &*observed.pool;
    external::adopt(observed.provider()?, &pool.spec.cluster_name, |part| external::own(pool, part))
}

fn wait_for_first_gap(observed: &Observed, plan: &mut Plan<MachinePool>) {
    let steps = [
        (condition::BOOTSTRAP_CONFIG_READY, WaitingFor::Bootstrap),
        (condition::INFRASTRUCTURE_READY, WaitingFor::Infrastructure),
        (condition::AVAILABLE, WaitingFor::Node),
    ];
    let conditions = &plan.object.status.conditions;
    let gap = steps.into_iter().find(|(step, _)| !conditions.is_true(step));
    match (gap, &observed.nodes) {
        (None | Some((_, WaitingFor::Node)), Err(outage)) => {
            plan.wait(WaitingFor::WorkloadCluster, &outage.message)
        }
        (Some((step, reason)), _) => plan.wait(reason, conditions.state(step).message),
        (None, Ok(_)) => {}
    }
}
