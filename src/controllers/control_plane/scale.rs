//! Decides whether to add a Machine, and where.

use super::{ApiServer, Observed, blueprint, members, plan};
use crate::api::conditions::name_some;
use crate::api::names::condition::NODE_HEALTHY;
use crate::api::{Cluster, ControlPlane, Machine, MetaExt};
use crate::controllers::replica::naming;
use crate::runtime::{Hold, Plan, WaitingFor};

/// Also says what would stop the next Machine from being made when none is needed, so that it can be put right first.
pub(super) fn plan(
    observed: &Observed,
    cluster: &Cluster,
    plan: &mut Plan<ControlPlane>,
) -> Result<(), Hold> {
    let (ControlPlane { metadata, spec, .. }, cluster_name) =
        (&*observed.control_plane, cluster.metadata.name());
    let pattern = blueprint::pattern(observed, cluster_name);
    let blueprint = blueprint::of(observed, &pattern)?;
    let machines = observed.members.iter().map(|member| &member.machine).chain(&observed.other_machines);
    let names = naming::CONTROL_PLANE.next(
        &spec.machine_naming,
        cluster_name,
        metadata,
        machines.map(AsRef::as_ref),
        1,
    )?;
    names.record(&mut plan.object.metadata);
    for member in &observed.members {
        plan.writes.extend(blueprint.complete(member)?);
    }
    if i32::try_from(observed.members.len())
        .is_ok_and(|count| count < observed.control_plane.desired_replicas())
    {
        let strangers = members::strangers(observed);
        if !strangers.is_empty() {
            let machines = name_some("Machine", &strangers);
            let message = format!("The cluster has control-plane Machines of another owner: {machines}");
            return Err(Hold::new(WaitingFor::Machines, message));
        }
        if observed.members.is_empty() { may_found(observed) } else { may_join(observed) }?;
        for key in &names.free {
            plan.writes.extend(blueprint.create(key, emptiest_domain(observed, cluster)));
            plan.note("SuccessfulCreate", format!("Created Machine {}", key.name));
        }
    }
    Ok(())
}

/// The first Machine starts a new, empty cluster, which must never take the place of one that exists.
fn may_found(observed: &Observed) -> Result<(), Hold> {
    let restore = "Restore its Machines, or delete the Cluster and create it again";
    let (reason, message) = match observed.api_server {
        _ if plan::is_initialized(observed) => (
            WaitingFor::Machines,
            format!("The cluster is initialized, but has no Machine left to join. {restore}"),
        ),
        ApiServer::Silent => return Ok(()),
        ApiServer::Unknown => {
            (WaitingFor::WorkloadCluster, "Checking that the cluster is not running already".into())
        }
        ApiServer::Starting | ApiServer::Serving => (
            WaitingFor::Machines,
            format!("The cluster's API server answers, but it has no Machine. {restore}"),
        ),
    };
    Err(Hold::new(reason, message))
}

/// Every join changes etcd's quorum, so the members that there are must be sound.
fn may_join(observed: &Observed) -> Result<(), Hold> {
    let those = |is_meant: &dyn Fn(&Machine) -> bool| {
        let meant = observed.members.iter().filter(|member| is_meant(&member.machine));
        let names: Vec<&str> = meant.map(|member| member.machine.metadata.name()).collect();
        (!names.is_empty()).then(|| name_some("Machine", &names))
    };
    let version = &observed.control_plane.spec.version;
    if let Some(machines) = those(&|machine| machine.metadata.is_deleting()) {
        return Err(Hold::new(WaitingFor::Deletion, format!("Waiting for {machines} to be deleted")));
    }
    // Joining at another version is the first step of an upgrade, without any of its preparations.
    if let Some(machines) = those(&|machine| machine.spec.version.as_ref() != Some(version)) {
        let message =
            format!("{version} cannot join {machines}: this release of Capstan does not upgrade yet");
        return Err(Hold::new(WaitingFor::ValidSpec, message));
    }
    let lacks_node = |machine: &Machine| {
        machine.status.node_ref.is_none() || !machine.status.conditions.is_true(NODE_HEALTHY)
    };
    match those(&lacks_node) {
        Some(machines) => {
            Err(Hold::new(WaitingFor::Node, format!("Waiting for a healthy Node on {machines}")))
        }
        None => Ok(()),
    }
}

fn emptiest_domain<'a>(observed: &Observed, cluster: &'a Cluster) -> Option<&'a str> {
    let population = |domain: &str| {
        let machines = observed.members.iter().map(|member| &member.machine);
        machines.filter(|machine| machine.spec.failure_domain.as_deref() == Some(domain)).count()
    };
    let domains = cluster.status.failure_domains.iter().filter(|domain| domain.control_plane == Some(true));
    domains.map(|domain| domain.name.as_str()).min_by_key(|name| (population(name), *name))
}
