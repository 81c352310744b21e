//! Builds the tree from a snapshot, and marks the objects whose problems are only a consequence of another object's, so
//! that the report names root causes. This module does no I/O.
//!
//! To support another kind that owns Machines, add a listing to `gather` and a function like [`pool`] here.

use capstan_api::contract::{self, ExternalLookup, InfraMachine, InfraMachinePool, LookupError};
use capstan_api::names::condition::{
    AVAILABLE, BLOCKED, BOOTSTRAP_CONFIG_READY, HEALTH_CHECK_SUCCEEDED, INFRASTRUCTURE_READY, MACHINES_READY,
    NODE_HEALTHY, OWNER_REMEDIATED, PAUSED, READY, ROLLOUT_WAITING, SCALING_UP, TAKE_OVER_HELD,
};
use capstan_api::names::label;
use capstan_api::{
    Cluster, Key, Machine, MachineDeployment, MachinePool, MachineSet, MachineSetSpec, MetaExt, ObjectMeta,
    Resource, WorkerCounts,
};

use super::gather::{External, Listing, MachineObjects, Snapshot};
use super::object_status::{ObjectStatus, STALE};
use super::tree::{Explanation, Replicas, State, TreeNode};

/// The Machines that have not been placed under a parent in the tree yet.
struct Unplaced<'a>(Vec<(&'a ObjectMeta, TreeNode)>);

impl Unplaced<'_> {
    fn take(&mut self, belongs: impl Fn(&ObjectMeta) -> bool) -> Vec<TreeNode> {
        self.0.extract_if(.., |(metadata, _)| belongs(metadata)).map(|(_, node)| node).collect()
    }
}

/// Builds the whole tree. Its root is the Cluster.
pub fn cluster(snapshot: &Snapshot) -> TreeNode {
    let Cluster { metadata, spec, status } = &*snapshot.cluster;
    let machines = snapshot.machines.objects.iter();
    let machines =
        machines.map(|(found, machine_objects)| (&found.metadata, machine(found, machine_objects.as_ref())));
    let mut unplaced = Unplaced(machines.chain(unusable_objects(&snapshot.machines)).collect());

    let infrastructure = (snapshot.infrastructure.as_ref())
        .map(|external| external_node(external, &[READY], |found| found.is_provisioned));
    let mut control_plane =
        snapshot.control_plane.as_ref().map(|external| control_plane(external, &mut unplaced));
    let mut workers = workers(snapshot, &mut unplaced);

    // A cluster comes up in stages: infrastructure, control plane, workers. While one stage has a problem and has never
    // finished, the later stages can only wait, so they are not causes.
    let blocks_later_stages = |stage: &Option<TreeNode>, is_initialized| {
        is_initialized != Some(true) && stage.as_ref().is_some_and(TreeNode::has_problem)
    };
    let lacks_infrastructure =
        blocks_later_stages(&infrastructure, status.initialization.infrastructure_provisioned);
    if lacks_infrastructure
        || blocks_later_stages(&control_plane, status.initialization.control_plane_initialized)
    {
        workers.iter_mut().for_each(TreeNode::mark_waits_explained);
    }
    // With a hosted control plane the order can be reversed: the infrastructure may be waiting for the control plane.
    let found = snapshot.control_plane.as_ref().and_then(|external| external.lookup.found());
    let is_hosted = found.is_some_and(|found| found.fields.is_hosted);
    if lacks_infrastructure
        && !is_hosted
        && let Some(control_plane) = &mut control_plane
    {
        control_plane.mark_waits_explained();
    }

    let object =
        ObjectStatus::of_resource(&*snapshot.cluster, &status.conditions, status.observed_generation);
    let mut node = object.node(&[AVAILABLE], &[]);
    if spec.paused == Some(true) {
        let since = object.if_true(PAUSED).and_then(|paused| paused.since);
        node.paused = true;
        node.obstacles = vec![Explanation::new(
            PAUSED,
            "spec.paused is set, so no controller acts on this cluster",
            since,
        )];
    }
    let waiting = object.if_true(ROLLOUT_WAITING);
    // RolloutWaiting says more about the same wait.
    let topology = object.unless_true("TopologyReconciled").filter(|it| {
        waiting.is_none() || ![ROLLOUT_WAITING, "WaitingForRolloutPlan"].contains(&it.reason.as_str())
    });
    node.obstacles.extend(object.if_true(TAKE_OVER_HELD).or(topology).into_iter().chain(waiting));
    let mut node = with_children(node, infrastructure.into_iter().chain(control_plane).chain(workers));

    let is_expected_to_answer = !metadata.is_deleting()
        && (status.initialization.control_plane_initialized == Some(true)
            || has_control_plane_host(snapshot));
    if let Some(outage) = object.unless_true("RemoteConnectionProbe").filter(|_| is_expected_to_answer) {
        node.obstacles.push(outage);
        node.is_explained = true;
        node.mark_explained(&|node| node.state == State::Unknown);
    }
    if node.paused {
        // No controller updates a status in a paused cluster, so a stale status is expected.
        drop_stale_obstacles(&mut node);
    }
    node
}

/// The nodes of the MachineDeployments, stand-alone MachineSets and MachinePools, followed by all remaining Machines.
fn workers(snapshot: &Snapshot, unplaced: &mut Unplaced<'_>) -> Vec<TreeNode> {
    let sets: Vec<&MachineSet> = snapshot.sets.objects.iter().map(|(found, ())| &**found).collect();
    let deployments = snapshot.deployments.objects.iter();
    let mut workers: Vec<TreeNode> =
        deployments.map(|(found, ())| deployment(found, &sets, unplaced)).collect();
    let is_deployed = |set: &MachineSet| {
        snapshot.deployments.objects.iter().any(|(found, ())| is_controlled(&set.metadata, &found.metadata))
    };
    workers.extend(sets.iter().filter(|found| !is_deployed(found)).map(|found| set(found, unplaced)));
    workers.extend(
        snapshot.pools.objects.iter().map(|(found, machine_objects)| pool(found, machine_objects, unplaced)),
    );
    workers.extend(unusable_objects(&snapshot.deployments).map(|(_, node)| node));
    workers.extend(unusable_objects(&snapshot.sets).map(|(_, node)| node));
    workers.extend(unusable_objects(&snapshot.pools).map(|(_, node)| node));
    workers.extend(unplaced.take(|_| true));
    workers
}

/// Whether a control-plane Machine's infrastructure is provisioned. From then on, a failure to connect to a new cluster
/// may be the reason why the cluster does not come up.
fn has_control_plane_host(snapshot: &Snapshot) -> bool {
    snapshot.machines.objects.iter().any(|(machine, _)| {
        machine.metadata.label(label::CONTROL_PLANE).is_some()
            && machine.status.initialization.infrastructure_provisioned == Some(true)
    })
}

/// The tree of a watched Cluster that cannot be read just now.
pub fn unreadable_cluster(key: &Key, message: String) -> TreeNode {
    unusable(&Cluster::KIND.name, &key.name, &LookupError::unreadable(message))
}

fn control_plane(external: &External<contract::ControlPlane>, unplaced: &mut Unplaced<'_>) -> TreeNode {
    let mut node = external_node(external, &[AVAILABLE, READY], |found| found.is_initialized);
    if let Some(found) = external.lookup.found() {
        let ready = found.fields.ready_replicas.unwrap_or_default();
        node.replicas = found.fields.desired_replicas.map(|desired| Replicas { ready, desired });
        node.version = found.fields.desired_version.clone();
    }
    with_children(node, unplaced.take(|machine| machine.label(label::CONTROL_PLANE).is_some()))
}

fn is_controlled(object: &ObjectMeta, parent: &ObjectMeta) -> bool {
    object.controller().is_some_and(|controller| controller.uid == parent.uid())
}

/// A MachineDeployment's Machines are shown directly under it. A MachineSet gets a node only if something blocks it.
fn deployment(deployment: &MachineDeployment, sets: &[&MachineSet], unplaced: &mut Unplaced<'_>) -> TreeNode {
    let MachineDeployment { metadata, spec, status } = deployment;
    let object = ObjectStatus::of_resource(deployment, &status.conditions, status.observed_generation);
    let mut children: Vec<TreeNode> = Vec::new();
    for owned in sets.iter().filter(|set| is_controlled(&set.metadata, metadata)) {
        let node = set(owned, unplaced);
        if node.obstacles.iter().all(|obstacle| obstacle.reason == STALE) {
            children.extend(node.children);
        } else {
            children.push(node);
        }
    }
    let mut node = with_children(worker_group_node(&object, AVAILABLE, &spec.set, &status.counts), children);
    node.is_explained |= object.if_true(BLOCKED).is_some();
    node
}

fn set(set: &MachineSet, unplaced: &mut Unplaced<'_>) -> TreeNode {
    let object = ObjectStatus::of_resource(set, &set.status.conditions, set.status.observed_generation);
    let node = worker_group_node(&object, MACHINES_READY, &set.spec, &set.status.counts);
    with_children(node, unplaced.take(|machine| is_controlled(machine, &set.metadata)))
}

/// The node of a MachineDeployment or a MachineSet, without its children. The condition `summary` gives its state.
fn worker_group_node(
    object: &ObjectStatus<'_>,
    summary: &str,
    spec: &MachineSetSpec,
    counts: &WorkerCounts,
) -> TreeNode {
    let mut node = object.node(&[summary], &[]);
    // The ScalingUp condition says why Machines are missing.
    if let Some(scaling) = object.if_true(SCALING_UP).filter(|_| node.state == State::NotReady) {
        node.explanation = scaling;
    }
    let desired = spec.desired_replicas().try_into().unwrap_or_default();
    node.replicas = Some(Replicas { ready: counts.ready_replicas.unwrap_or_default(), desired });
    node.version = spec.template.spec.version.clone();
    node
}

fn pool(
    pool: &MachinePool,
    machine_objects: &MachineObjects<InfraMachinePool>,
    unplaced: &mut Unplaced<'_>,
) -> TreeNode {
    let (status, name) = (&pool.status, label::value_for(pool.metadata.name()));
    let object = ObjectStatus::of_resource(pool, &status.conditions, status.observed_generation);
    let mut node = object.node(&[AVAILABLE], &[BOOTSTRAP_CONFIG_READY, INFRASTRUCTURE_READY, MACHINES_READY]);
    node.replicas =
        Some(Replicas { ready: status.ready_replicas.unwrap_or_default(), desired: pool.desired_replicas() });
    node.version = pool.spec.template.spec.version.clone();
    let mut children = machine_object_nodes(machine_objects, |found| found.is_ready);
    children.retain(|child| !child.is_healthy());
    children.extend(unplaced.take(|machine| match machine.controller() {
        Some(controller) => controller.uid == pool.metadata.uid(),
        None => machine.label(label::POOL_NAME) == Some(&name),
    }));
    with_children(node, children)
}

fn machine(machine: &Machine, machine_objects: Option<&MachineObjects<InfraMachine>>) -> TreeNode {
    let status = &machine.status;
    let object = ObjectStatus::of_resource(machine, &status.conditions, status.observed_generation);
    let mut node = object.node(
        &[READY],
        &[BOOTSTRAP_CONFIG_READY, INFRASTRUCTURE_READY, NODE_HEALTHY, HEALTH_CHECK_SUCCEEDED],
    );
    // After a failed health check, also show why it failed and whether the Machine is being remediated.
    let has_failed = status.conditions.is_false(HEALTH_CHECK_SUCCEEDED) && !machine.metadata.is_deleting();
    node.obstacles.extend(
        object
            .unless_true(HEALTH_CHECK_SUCCEEDED)
            .filter(|check| has_failed && check.message != node.explanation.message),
    );
    node.obstacles.extend(object.unless_true(OWNER_REMEDIATED).filter(|_| has_failed));
    let running = status.node_info.as_ref().map(|info| info.kubelet_version.clone());
    node.version = running.filter(|version| !version.is_empty()).or_else(|| machine.spec.version.clone());
    with_children(
        node,
        machine_objects
            .into_iter()
            .flat_map(|machine_objects| machine_object_nodes(machine_objects, |found| found.is_provisioned)),
    )
}

/// The nodes of the bootstrap and infrastructure objects of a Machine or a MachinePool.
fn machine_object_nodes<R>(
    machine_objects: &MachineObjects<R>,
    is_initialized: fn(&R) -> bool,
) -> Vec<TreeNode> {
    let bootstrap = (machine_objects.bootstrap.as_ref())
        .map(|external| external_node(external, &[READY], |found| found.data_secret_name.is_some()));
    let mut infrastructure = external_node(&machine_objects.infrastructure, &[READY], is_initialized);
    // The infrastructure cannot be provisioned until the bootstrap data exists.
    let has_host =
        machine_objects.infrastructure.lookup.found().is_some_and(|found| is_initialized(&found.fields));
    if !has_host && bootstrap.as_ref().is_some_and(TreeNode::has_problem) {
        infrastructure.mark_waits_explained();
    }
    bootstrap.into_iter().chain([infrastructure]).collect()
}

/// Adds the children to `node`. If a child has a problem, the parent's own problem counts as a consequence of that.
/// Under a parent that is being deleted, children that are waiting or missing are not causes.
fn with_children(mut node: TreeNode, children: impl IntoIterator<Item = TreeNode>) -> TreeNode {
    node.children.extend(children);
    match node.state {
        State::Deleting => {
            node.mark_waits_explained();
            node.mark_explained(&|child| child.state == State::Missing);
            node.is_explained = node.children.iter().any(|child| child.state == State::Deleting);
        }
        State::NotReady | State::Unknown | State::Changing => {
            node.is_explained |= node.children.iter().any(TreeNode::has_problem);
        }
        State::Ready | State::Missing | State::NotInstalled | State::Unreadable => {}
    }
    node
}

fn drop_stale_obstacles(node: &mut TreeNode) {
    node.obstacles.retain(|obstacle| obstacle.reason != STALE);
    node.children.iter_mut().for_each(drop_stale_obstacles);
}

/// The node of an external object. `summaries` are as in [`ObjectStatus::node`]. `is_initialized` tells from the
/// object's contract fields whether it has been initialized.
fn external_node<R>(external: &External<R>, summaries: &[&str], is_initialized: fn(&R) -> bool) -> TreeNode {
    let (kind, name) = (&external.reference.kind, &external.reference.name);
    let found = match &external.lookup {
        ExternalLookup::Found(found) => found,
        ExternalLookup::Absent(..) => {
            return TreeNode::new(
                kind,
                name,
                State::Missing,
                Explanation::new("NotFound", "It does not exist", None),
            );
        }
        ExternalLookup::Unusable(cause) => return unusable(kind, name, cause),
    };
    let object = ObjectStatus::of_external(found, is_initialized(&found.fields));
    let mut node = object.node(summaries, &[]);
    // A failure is terminal, and its message says more than the condition that accompanies it.
    if let Some(failure) = found.failure.as_ref().filter(|_| node.state != State::Deleting) {
        let since = node.explanation.since.filter(|_| node.state != State::Ready);
        node.explanation = Explanation::new(&failure.reason, &failure.message, since);
        node.has_failed = true;
        node.state = State::NotReady;
    }
    node
}

fn unusable_objects<K: Resource, P>(
    listing: &Listing<K, P>,
) -> impl Iterator<Item = (&ObjectMeta, TreeNode)> {
    listing
        .unusable
        .iter()
        .map(|(metadata, cause)| (metadata, unusable(&K::KIND.name, metadata.name(), cause)))
}

fn unusable(kind: &str, name: &str, cause: &LookupError) -> TreeNode {
    let state = if cause.reason == LookupError::UNREADABLE { State::Unreadable } else { State::NotInstalled };
    TreeNode::new(kind, name, state, Explanation::new(cause.reason, &cause.message, None))
}
