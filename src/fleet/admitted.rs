//! The topology of a Cluster that is under a RolloutPlan.
//!
//! A commit often changes a version and a variable together, such as the image for that version. So while a change is
//! waiting, the variables wait with it. All else, such as replicas and health checks, follows the Cluster at once.

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::topology::{
    ControlPlaneTopology, DeploymentTopology, PoolTopology, Topology, TopologyPart, Variable, WorkerGroup,
    WorkersTopology,
};
use capstan_api::variable::VariableDefinition;

/// The parts of a topology that an admission stores: its class, its version, its variables, and its groups' classes.
pub fn to_store(declared: &Topology) -> Topology {
    let part =
        |part: &TopologyPart| TopologyPart { variables: part.variables.clone(), ..TopologyPart::default() };
    let group = |it: &WorkerGroup| WorkerGroup {
        class: it.class.clone(),
        name: it.name.clone(),
        min_ready_seconds: None,
        part: part(&it.part),
    };
    let deployments = declared.workers.machine_deployments.iter();
    let pools = declared.workers.machine_pools.iter();
    Topology {
        class_ref: declared.class_ref.clone(),
        version: declared.version.clone(),
        variables: declared.variables.clone(),
        control_plane: ControlPlaneTopology {
            part: part(&declared.control_plane.part),
            ..Default::default()
        },
        workers: WorkersTopology {
            machine_deployments: deployments
                .map(|it| DeploymentTopology { group: group(&it.group), ..Default::default() })
                .collect(),
            machine_pools: pools
                .map(|it| PoolTopology { group: group(&it.group), ..Default::default() })
                .collect(),
        },
    }
}

/// The declared topology, with the `stored` parts in place of its own. A new group whose class is not in this revision is
/// left out, and so is not created yet.
pub fn while_waiting(declared: &Topology, stored: &Topology, revision: &ClusterClassSpec) -> Topology {
    fn restore<'a>(group: &mut WorkerGroup, mut stored: impl Iterator<Item = &'a WorkerGroup>) {
        if let Some(stored) = stored.find(|stored| stored.name == group.name) {
            group.class.clone_from(&stored.class);
            group.part.variables.clone_from(&stored.part.variables);
        }
    }
    let mut topology = declared.clone();
    topology.version.clone_from(&stored.version);
    topology.variables.clone_from(&stored.variables);
    topology.control_plane.part.variables.clone_from(&stored.control_plane.part.variables);
    topology.workers.machine_deployments.retain_mut(|entry| {
        restore(&mut entry.group, stored.workers.machine_deployments.iter().map(|it| &it.group));
        revision.workers.machine_deployments.iter().any(|it| it.worker.class == entry.group.class)
    });
    topology.workers.machine_pools.retain_mut(|entry| {
        restore(&mut entry.group, stored.workers.machine_pools.iter().map(|it| &it.group));
        revision.workers.machine_pools.iter().any(|it| it.worker.class == entry.group.class)
    });
    topology
}

/// The declared topology, with only the groups that `stored` has too. A group is stored before it is created.
pub fn without_new_groups(declared: &Topology, stored: &Topology) -> Topology {
    let (mut topology, stored) = (declared.clone(), &stored.workers);
    let WorkersTopology { machine_deployments, machine_pools } = &mut topology.workers;
    machine_deployments
        .retain(|it| stored.machine_deployments.iter().any(|old| old.group.name == it.group.name));
    machine_pools.retain(|it| stored.machine_pools.iter().any(|old| old.group.name == it.group.name));
    topology
}

/// Leaves out the variables that a revision does not define. A Cluster may have some of a later revision's.
pub fn with_variables_of(definitions: &[VariableDefinition], mut topology: Topology) -> Topology {
    let is_defined = |variable: &Variable| definitions.iter().any(|it| it.name == variable.name);
    topology.variables.retain(is_defined);
    let deployments = topology.workers.machine_deployments.iter_mut().map(|it| &mut it.group.part);
    let pools = topology.workers.machine_pools.iter_mut().map(|it| &mut it.group.part);
    for part in deployments.chain(pools).chain([&mut topology.control_plane.part]) {
        part.variables.overrides.retain(is_defined);
    }
    topology
}
