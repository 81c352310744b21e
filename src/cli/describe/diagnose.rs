//! Builds the tree from a snapshot, and decides which objects' trouble only follows from another's. No I/O.
//!
//! A kind that holds Machines needs a listing in `gather`, and a function like [`pool`] here.

use capstan_api::contract::{self, ExternalLookup, InfraMachine, InfraMachinePool, Unusable};
use capstan_api::names::condition::{
    AVAILABLE, BLOCKED, BOOTSTRAP_CONFIG_READY, HEALTH_CHECK_SUCCEEDED, INFRASTRUCTURE_READY, MACHINES_READY,
    NODE_HEALTHY, OWNER_REMEDIATED, PAUSED, READY, SCALING_UP, TAKE_OVER_HELD,
};
use capstan_api::names::label;
use capstan_api::{
    Cluster, Key, Machine, MachineDeployment, MachinePool, MachineSet, MachineSetSpec, MetaExt, ObjectMeta,
    Resource, WorkerCounts,
};

use super::gather::{Listing, Part, Parts, Snapshot};
use super::subject::{STALE, Subject};
use super::tree::{Account, Node, Replicas, State};

/// The Machines that no group has taken yet.
struct Unplaced<'a>(Vec<(&'a ObjectMeta, Node)>);

impl Unplaced<'_> {
    fn take(&mut self, belongs: impl Fn(&ObjectMeta) -> bool) -> Vec<Node> {
        self.0.extract_if(.., |(metadata, _)| belongs(metadata)).map(|(_, node)| node).collect()
    }
}

pub fn cluster(snapshot: &Snapshot) -> Node {
    let Cluster { metadata, spec, status } = &*snapshot.cluster;
    let machines = snapshot.machines.objects.iter();
    let machines = machines.map(|(found, parts)| (&found.metadata, machine(found, parts.as_ref())));
    let mut unplaced = Unplaced(machines.chain(unusable_objects(&snapshot.machines)).collect());

    let infrastructure =
        (snapshot.infrastructure.as_ref()).map(|part| provided(part, &[READY], |found| found.is_provisioned));
    let mut control_plane = snapshot.control_plane.as_ref().map(|part| control_plane(part, &mut unplaced));
    let sets: Vec<&MachineSet> = snapshot.sets.objects.iter().map(|(found, ())| &**found).collect();
    let deployments = snapshot.deployments.objects.iter();
    let mut workers: Vec<Node> =
        deployments.map(|(found, ())| deployment(found, &sets, &mut unplaced)).collect();
    let is_deployed = |set: &MachineSet| {
        snapshot.deployments.objects.iter().any(|(found, ())| is_controlled(&set.metadata, &found.metadata))
    };
    workers.extend(sets.iter().filter(|found| !is_deployed(found)).map(|found| set(found, &mut unplaced)));
    workers.extend(snapshot.pools.objects.iter().map(|(found, parts)| pool(found, parts, &mut unplaced)));
    workers.extend(unusable_objects(&snapshot.deployments).map(|(_, node)| node));
    workers.extend(unusable_objects(&snapshot.sets).map(|(_, node)| node));
    workers.extend(unusable_objects(&snapshot.pools).map(|(_, node)| node));
    workers.extend(unplaced.take(|_| true));

    // A cluster comes up in order. Until a stage has, the later ones can only wait.
    let holds_up =
        |stage: &Option<Node>, came_up| came_up != Some(true) && stage.iter().any(Node::has_trouble);
    let lacks_infrastructure = holds_up(&infrastructure, status.initialization.infrastructure_provisioned);
    if lacks_infrastructure || holds_up(&control_plane, status.initialization.control_plane_initialized) {
        workers.iter_mut().for_each(Node::excuse_waits);
    }
    // With a hosted control plane, it may be the infrastructure that waits.
    let found = snapshot.control_plane.as_ref().and_then(|part| part.referent.found());
    if lacks_infrastructure && !found.is_some_and(|found| found.fields.is_hosted) {
        control_plane.iter_mut().for_each(Node::excuse_waits);
    }

    let subject = Subject::own(&*snapshot.cluster, &status.conditions, status.observed_generation);
    let mut node = subject.node(&[AVAILABLE], &[]);
    if spec.paused == Some(true) {
        let since = subject.if_true(PAUSED).and_then(|paused| paused.since);
        node.paused = true;
        node.obstacles =
            vec![Account::new(PAUSED, "spec.paused is set, so no controller acts on this cluster", since)];
    }
    node.obstacles
        .extend(subject.if_true(TAKE_OVER_HELD).or_else(|| subject.unless_true("TopologyReconciled")));
    let mut node = with_children(node, infrastructure.into_iter().chain(control_plane).chain(workers));

    let is_expected_to_answer = !metadata.is_deleting()
        && (status.initialization.control_plane_initialized == Some(true)
            || has_control_plane_host(snapshot));
    if let Some(outage) = subject.unless_true("RemoteConnectionProbe").filter(|_| is_expected_to_answer) {
        node.obstacles.push(outage);
        node.is_explained = true;
        node.excuse(&|node| node.state == State::Unknown);
    }
    if node.paused {
        // Nothing updates a status in a paused cluster.
        forget_staleness(&mut node);
    }
    node
}

/// From then on, the reason why a new cluster cannot be read may be why it does not come up.
fn has_control_plane_host(snapshot: &Snapshot) -> bool {
    snapshot.machines.objects.iter().any(|(machine, _)| {
        machine.metadata.label(label::CONTROL_PLANE).is_some()
            && machine.status.initialization.infrastructure_provisioned == Some(true)
    })
}

/// The tree of a watched Cluster that cannot be read just now.
pub fn out_of_sight(key: &Key, message: String) -> Node {
    unusable(&Cluster::KIND.name, &key.name, &Unusable::unreadable(message))
}

fn control_plane(part: &Part<contract::ControlPlane>, unplaced: &mut Unplaced<'_>) -> Node {
    let mut node = provided(part, &[AVAILABLE, READY], |found| found.is_initialized);
    if let Some(found) = part.referent.found() {
        let ready = found.fields.ready_replicas.unwrap_or_default();
        node.replicas = found.fields.desired_replicas.map(|desired| Replicas { ready, desired });
        node.version = found.fields.desired_version.clone();
    }
    with_children(node, unplaced.take(|machine| machine.label(label::CONTROL_PLANE).is_some()))
}

fn is_controlled(object: &ObjectMeta, parent: &ObjectMeta) -> bool {
    object.controller().is_some_and(|controller| controller.uid == parent.uid())
}

/// Its sets are a means to an end, so its Machines come right under it. A set appears only if it is in the way.
fn deployment(deployment: &MachineDeployment, sets: &[&MachineSet], unplaced: &mut Unplaced<'_>) -> Node {
    let MachineDeployment { metadata, spec, status } = deployment;
    let subject = Subject::own(deployment, &status.conditions, status.observed_generation);
    let mut children: Vec<Node> = Vec::new();
    for own in sets.iter().filter(|set| is_controlled(&set.metadata, metadata)) {
        let node = set(own, unplaced);
        if node.obstacles.iter().all(|obstacle| obstacle.reason == STALE) {
            children.extend(node.children);
        } else {
            children.push(node);
        }
    }
    let mut node = with_children(group(&subject, AVAILABLE, &spec.set, &status.counts), children);
    node.is_explained |= subject.if_true(BLOCKED).is_some();
    node
}

fn set(set: &MachineSet, unplaced: &mut Unplaced<'_>) -> Node {
    let subject = Subject::own(set, &set.status.conditions, set.status.observed_generation);
    let node = group(&subject, MACHINES_READY, &set.spec, &set.status.counts);
    with_children(node, unplaced.take(|machine| is_controlled(machine, &set.metadata)))
}

fn group(subject: &Subject<'_>, summary: &str, spec: &MachineSetSpec, counts: &WorkerCounts) -> Node {
    let mut node = subject.node(&[summary], &[]);
    // That says why Machines are missing.
    if let Some(scaling) = subject.if_true(SCALING_UP).filter(|_| node.state == State::NotReady) {
        node.account = scaling;
    }
    let desired = spec.desired_replicas().try_into().unwrap_or_default();
    node.replicas = Some(Replicas { ready: counts.ready_replicas.unwrap_or_default(), desired });
    node.version = spec.template.spec.version.clone();
    node
}

fn pool(pool: &MachinePool, parts: &Parts<InfraMachinePool>, unplaced: &mut Unplaced<'_>) -> Node {
    let (status, name) = (&pool.status, label::value_for(pool.metadata.name()));
    let subject = Subject::own(pool, &status.conditions, status.observed_generation);
    let mut node =
        subject.node(&[AVAILABLE], &[BOOTSTRAP_CONFIG_READY, INFRASTRUCTURE_READY, MACHINES_READY]);
    node.replicas =
        Some(Replicas { ready: status.ready_replicas.unwrap_or_default(), desired: pool.desired_replicas() });
    node.version = pool.spec.template.spec.version.clone();
    let mut children = parts_of(parts, |found| found.is_ready);
    children.retain(|part| !part.is_well());
    children.extend(unplaced.take(|machine| match machine.controller() {
        Some(controller) => controller.uid == pool.metadata.uid(),
        None => machine.label(label::POOL_NAME) == Some(&name),
    }));
    with_children(node, children)
}

fn machine(machine: &Machine, parts: Option<&Parts<InfraMachine>>) -> Node {
    let status = &machine.status;
    let subject = Subject::own(machine, &status.conditions, status.observed_generation);
    let mut node = subject.node(
        &[READY],
        &[BOOTSTRAP_CONFIG_READY, INFRASTRUCTURE_READY, NODE_HEALTHY, HEALTH_CHECK_SUCCEEDED],
    );
    // That says whether anything is being done about the fault.
    let has_failed = status.conditions.is_false(HEALTH_CHECK_SUCCEEDED) && !machine.metadata.is_deleting();
    node.obstacles.extend(
        subject
            .unless_true(HEALTH_CHECK_SUCCEEDED)
            .filter(|said| has_failed && said.message != node.account.message),
    );
    node.obstacles.extend(subject.unless_true(OWNER_REMEDIATED).filter(|_| has_failed));
    let running = status.node_info.as_ref().map(|info| info.kubelet_version.clone());
    node.version = running.filter(|version| !version.is_empty()).or_else(|| machine.spec.version.clone());
    with_children(node, parts.into_iter().flat_map(|parts| parts_of(parts, |found| found.is_provisioned)))
}

fn parts_of<R>(parts: &Parts<R>, came_up: fn(&R) -> bool) -> Vec<Node> {
    let bootstrap = (parts.bootstrap.as_ref())
        .map(|part| provided(part, &[READY], |found| found.data_secret_name.is_some()));
    let mut infrastructure = provided(&parts.infrastructure, &[READY], came_up);
    // A host cannot be made before its bootstrap data.
    let has_host = parts.infrastructure.referent.found().is_some_and(|found| came_up(&found.fields));
    if !has_host && bootstrap.iter().any(Node::has_trouble) {
        infrastructure.excuse_waits();
    }
    bootstrap.into_iter().chain([infrastructure]).collect()
}

/// A parent's trouble is put down to its children's, where they have any.
fn with_children(mut node: Node, children: impl IntoIterator<Item = Node>) -> Node {
    node.children.extend(children);
    match node.state {
        State::Deleting => {
            node.excuse_waits();
            node.excuse(&|part| part.state == State::Missing);
            node.is_explained = node.children.iter().any(|child| child.state == State::Deleting);
        }
        State::NotReady | State::Unknown | State::Changing => {
            node.is_explained |= node.children.iter().any(Node::has_trouble);
        }
        State::Ready | State::Missing | State::NotInstalled | State::Unreadable => {}
    }
    node
}

fn forget_staleness(node: &mut Node) {
    node.obstacles.retain(|obstacle| obstacle.reason != STALE);
    node.children.iter_mut().for_each(forget_staleness);
}

fn provided<R>(part: &Part<R>, summaries: &[&str], came_up: fn(&R) -> bool) -> Node {
    let (kind, name) = (&part.reference.kind, &part.reference.name);
    let found = match &part.referent {
        ExternalLookup::Found(found) => found,
        ExternalLookup::Absent(..) => {
            return Node::new(
                kind,
                name,
                State::Missing,
                Account::new("NotFound", "It does not exist", None),
            );
        }
        ExternalLookup::Unusable(cause) => return unusable(kind, name, cause),
    };
    let subject = Subject::provided(found, came_up(&found.fields));
    let mut node = subject.node(summaries, &[]);
    // A failure is final, and says more than the condition that goes with it.
    if let Some(failure) = found.failure.as_ref().filter(|_| node.state != State::Deleting) {
        let since = node.account.since.filter(|_| node.state != State::Ready);
        node.account = Account::new(&failure.reason, &failure.message, since);
        node.has_failed = true;
        node.state = State::NotReady;
    }
    node
}

fn unusable_objects<K: Resource, P>(listing: &Listing<K, P>) -> impl Iterator<Item = (&ObjectMeta, Node)> {
    listing
        .unusable
        .iter()
        .map(|(metadata, cause)| (metadata, unusable(&K::KIND.name, metadata.name(), cause)))
}

fn unusable(kind: &str, name: &str, cause: &Unusable) -> Node {
    let state = if cause.reason == Unusable::UNREADABLE { State::Unreadable } else { State::NotInstalled };
    Node::new(kind, name, state, Account::new(cause.reason, &cause.message, None))
}
