//! Which deletions come too early. Kubernetes' controllers try again by themselves, and by then Capstan has deleted
//! most of these objects in their order.

use capstan_api::names::{annotation, finalizer, label};
use capstan_api::{
    Cluster, ClusterResourceSet, ControlPlane, Key, Kind, KubeadmControlPlane, Machine, MachinePool, MetaExt,
    ObjectMeta, ObjectRef, OwnerReference, Resource, pki,
};
use k8s_openapi::api::core::v1::Secret;

use super::{Lookup, Request};

const GARBAGE_COLLECTOR: &str = "system:serviceaccount:kube-system:generic-garbage-collector";
const NAMESPACE_CONTROLLER: &str = "system:serviceaccount:kube-system:namespace-controller";
/// Both of those, where kube-controller-manager runs without `--use-service-account-credentials`.
const CONTROLLER_MANAGER: &str = "system:kube-controller-manager";

/// `clusterctl move` sets this on an object that it has copied, and removes the finalizers before it deletes it.
const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";

/// The kinds whose controllers delete their parts in order, for as long as they have this finalizer.
static ORDERED: [(Kind, &str); 3] = [
    (Cluster::KIND, finalizer::CLUSTER),
    (Machine::KIND, finalizer::MACHINE),
    (MachinePool::KIND, finalizer::MACHINE_POOL),
];

pub(super) async fn objection(
    lookup: &Lookup,
    request: &Request,
    object: &ObjectMeta,
) -> anyhow::Result<Option<String>> {
    match request.user_info.username.as_str() {
        NAMESPACE_CONTROLLER => by_namespace_controller(lookup, request).await,
        CONTROLLER_MANAGER if request.name.is_empty() => by_namespace_controller(lookup, request).await,
        GARBAGE_COLLECTOR | CONTROLLER_MANAGER => by_garbage_collector(lookup, request, object).await,
        _ => match with_orphan_policy(request, object) {
            Some(objection) => Ok(Some(objection)),
            None if object.is_deleting() || object.annotation(DELETE_FOR_MOVE).is_some() => Ok(None),
            None => match of_running_clusters_infrastructure(lookup, request, object).await? {
                Some(objection) => Ok(Some(objection)),
                None => of_undrained_host(lookup, request, object).await,
            },
        },
    }
}

fn is_about(request: &Request, kind: &Kind) -> bool {
    request.kind.group == kind.group && request.kind.kind == kind.name
}

/// Only the Clusters go at first. Deleting one needs its parts, its provider's credentials and the manager's rights.
async fn by_namespace_controller(lookup: &Lookup, request: &Request) -> anyhow::Result<Option<String>> {
    if is_about(request, &Cluster::KIND) {
        return Ok(None);
    }
    let cluster = lookup.any_cluster(&request.namespace).await?;
    Ok(cluster.map(|name| format!("Cluster {name} has to be deleted first")))
}

/// In a foreground deletion, the collector deletes an owner's dependents while the owner is still there.
async fn by_garbage_collector(
    lookup: &Lookup,
    request: &Request,
    object: &ObjectMeta,
) -> anyhow::Result<Option<String>> {
    let key = |name: &str| Key::new(&request.namespace, name);
    // A set does not delete its Secrets and ConfigMaps, but lets go of them.
    let set = (ClusterResourceSet::KIND, finalizer::RESOURCE_SET);
    for owner in object.owners() {
        let Some((kind, finalizer)) = ORDERED.iter().chain([&set]).find(|(kind, _)| kind.is_kind_of(owner))
        else {
            continue;
        };
        let found = lookup.metadata(kind, &key(&owner.name)).await?;
        if found.is_some_and(|found| found.uid() == owner.uid && found.has_finalizer(finalizer)) {
            return Ok(Some(format!(
                "{} {} is still being deleted, and sees to its own dependents",
                kind.name, owner.name
            )));
        }
    }

    // These belong to the cluster, whatever happens to the control plane object that owns them.
    let Some(name) = object.label(label::CLUSTER_NAME) else { return Ok(None) };
    let is_key = is_about(request, &Secret::KIND) && pki::key_secrets(name).any(|key| key == object.name());
    let is_control_plane = is_about(request, &Machine::KIND) && object.label(label::CONTROL_PLANE).is_some();
    if !is_key && !is_control_plane {
        return Ok(None);
    }
    let cluster = lookup.metadata(&Cluster::KIND, &key(name)).await?;
    let is_needed = cluster.is_some_and(|cluster| cluster.has_finalizer(finalizer::CLUSTER));
    Ok(is_needed.then(|| format!("Cluster {name} still needs it")))
}

/// The controller cannot honour this policy: the collector may remove every trace of it before the first reconcile.
fn with_orphan_policy(request: &Request, object: &ObjectMeta) -> Option<String> {
    let options = request.options.as_ref()?;
    let is_orphaning =
        options.propagation_policy.as_deref() == Some("Orphan") || options.orphan_dependents == Some(true);
    let (kind, finalizer) = ORDERED.iter().find(|(kind, _)| is_about(request, kind))?;
    (is_orphaning && object.has_finalizer(finalizer)).then(|| {
        format!(
            "deleting a {} destroys its hosts, even with --cascade=orphan. To keep them, pause the Cluster and \
             remove this object's finalizer {finalizer} first",
            kind.name
        )
    })
}

fn names(reference: &ObjectRef, request: &Request, object: &ObjectMeta) -> bool {
    reference.api_group == request.kind.group
        && reference.kind == request.kind.kind
        && reference.name == object.name()
}

/// Its provider removes the network and the load balancer, and some remove every host with them.
async fn of_running_clusters_infrastructure(
    lookup: &Lookup,
    request: &Request,
    object: &ObjectMeta,
) -> anyhow::Result<Option<String>> {
    let Some(owner) = object.owner_of_kind(&Cluster::KIND) else { return Ok(None) };
    let cluster = lookup.cluster(&Key::new(&request.namespace, &owner.name)).await?;
    let is_needed = cluster.is_some_and(|cluster| {
        !cluster.metadata.is_deleting()
            && cluster.metadata.has_finalizer(finalizer::CLUSTER)
            && cluster.status.initialization.control_plane_initialized == Some(true)
            && cluster.spec.infrastructure_ref.as_ref().is_some_and(|it| names(it, request, object))
    });
    Ok(is_needed.then(|| {
        format!(
            "Cluster {} runs on it. Deleting the Cluster deletes this object too, after the hosts",
            owner.name
        )
    }))
}

/// A manifest that has a Machine or a MachinePool has its infrastructure too, and whoever prunes the one prunes both.
async fn of_undrained_host(
    lookup: &Lookup,
    request: &Request,
    object: &ObjectMeta,
) -> anyhow::Result<Option<String>> {
    let Some((owner, machine)) = undrained_machine(lookup, request, object).await? else { return Ok(None) };
    let cluster = Key::new(&request.namespace, &machine.spec.cluster_name);
    let cluster = lookup.metadata(&Cluster::KIND, &cluster).await?;
    if cluster.is_none_or(|cluster| cluster.is_deleting()) {
        return Ok(None);
    }
    let (name, remedy) =
        (machine.metadata.name(), format!("Deleting {} {} deletes this object too", owner.kind, owner.name));
    Ok(Some(match machine.pending_hook() {
        Some(hook) => {
            format!("this would destroy the host of Machine {name} before its hook {hook}. {remedy}")
        }
        None => format!(
            "this would destroy the host of Machine {name} before its Node is drained. {remedy}. To go without the \
             drain, annotate the Machine with {}",
            annotation::EXCLUDE_DRAIN
        ),
    }))
}

fn is_unready_to_go(machine: &Machine) -> bool {
    machine.needs_drain() || machine.pending_hook().is_some()
}

/// Some control-plane providers remove a member themselves, and delete its host before its Machine.
fn is_left_to_provider(machine: &Machine, request: &Request) -> bool {
    let own_kinds = [ControlPlane::KIND, KubeadmControlPlane::KIND];
    let is_foreign = |owner: &OwnerReference| own_kinds.iter().all(|kind| !kind.is_kind_of(owner));
    machine.metadata.label(label::CONTROL_PLANE).is_some()
        && machine.metadata.controller().is_some_and(is_foreign)
        && request.user_info.username.starts_with("system:serviceaccount:")
}

/// The owner whose infrastructure `object` is, and a Machine on that infrastructure that is yet to pass its drain or its hooks.
async fn undrained_machine<'a>(
    lookup: &Lookup,
    request: &Request,
    object: &'a ObjectMeta,
) -> anyhow::Result<Option<(&'a OwnerReference, Machine)>> {
    let key = |owner: &OwnerReference| Key::new(&request.namespace, &owner.name);
    let is_this = |reference: &ObjectRef| names(reference, request, object);
    if let Some(owner) = object.owner_of_kind(&Machine::KIND) {
        let machine = lookup.get::<Machine>(&Machine::KIND, &key(owner)).await?.filter(|machine| {
            // A pool's provider removes single hosts as it sees fit.
            machine.metadata.owner_of_kind(&MachinePool::KIND).is_none()
                && is_this(&machine.spec.infrastructure_ref)
                && is_unready_to_go(machine)
                && !is_left_to_provider(machine, request)
        });
        return Ok(machine.map(|machine| (owner, machine)));
    }
    let Some(owner) = object.owner_of_kind(&MachinePool::KIND) else { return Ok(None) };
    let pool = lookup.get::<MachinePool>(&MachinePool::KIND, &key(owner)).await?;
    if !pool.is_some_and(|pool| is_this(&pool.spec.template.spec.infrastructure_ref)) {
        return Ok(None);
    }
    Ok(lookup.machine_of_pool(&key(owner), is_unready_to_go).await?.map(|machine| (owner, machine)))
}
