//! Decides which deletions come too early and must be refused. The garbage collector and the namespace controller retry
//! by themselves, and by then Capstan has deleted most of these objects in the right order.

use capstan_api::names::{annotation, finalizer, label};
use capstan_api::{
    Cluster, ClusterResourceSet, ControlPlane, Key, Kind, KubeadmControlPlane, Machine, MachinePool, MetaExt,
    ObjectMeta, ObjectRef, OwnerReference, Resource, pki,
};
use k8s_openapi::api::core::v1::Secret;

use super::{Lookup, Request};

const GARBAGE_COLLECTOR: &str = "system:serviceaccount:kube-system:generic-garbage-collector";
const NAMESPACE_CONTROLLER: &str = "system:serviceaccount:kube-system:namespace-controller";
/// The user name of both controllers if kube-controller-manager runs without `--use-service-account-credentials`.
const CONTROLLER_MANAGER: &str = "system:kube-controller-manager";

/// `clusterctl move` sets this on an object that it has copied, and removes the finalizers before it deletes it.
const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";

/// The kinds whose controllers delete an object's dependents in order, for as long as the object has this finalizer.
static DELETED_IN_ORDER: [(Kind, &str); 3] = [
    (Cluster::KIND, finalizer::CLUSTER),
    (Machine::KIND, finalizer::MACHINE),
    (MachinePool::KIND, finalizer::MACHINE_POOL),
];

/// Why the deletion of `object` is refused, or `None` if it is allowed.
pub(super) async fn refusal_reason(
    lookup: &Lookup,
    request: &Request,
    object: &ObjectMeta,
) -> anyhow::Result<Option<String>> {
    match request.user_info.username.as_str() {
        NAMESPACE_CONTROLLER => by_namespace_controller(lookup, request).await,
        // Of the two controllers, only the namespace controller deletes whole collections.
        CONTROLLER_MANAGER if request.name.is_empty() => by_namespace_controller(lookup, request).await,
        GARBAGE_COLLECTOR | CONTROLLER_MANAGER => by_garbage_collector(lookup, request, object).await,
        _ => by_anyone_else(lookup, request, object).await,
    }
}

async fn by_anyone_else(
    lookup: &Lookup,
    request: &Request,
    object: &ObjectMeta,
) -> anyhow::Result<Option<String>> {
    if let Some(reason) = with_orphan_policy(request, object) {
        return Ok(Some(reason));
    }
    if object.is_deleting() || object.annotation(DELETE_FOR_MOVE).is_some() {
        return Ok(None);
    }
    if let Some(reason) = of_running_clusters_infrastructure(lookup, request, object).await? {
        return Ok(Some(reason));
    }
    of_undrained_host(lookup, request, object).await
}

fn is_of_kind(request: &Request, kind: &Kind) -> bool {
    request.kind.group == kind.group && request.kind.kind == kind.name
}

/// The namespace controller may delete only Clusters until none is left. Deleting a Cluster needs its other objects,
/// its provider's credentials and the manager's RBAC permissions.
async fn by_namespace_controller(lookup: &Lookup, request: &Request) -> anyhow::Result<Option<String>> {
    if is_of_kind(request, &Cluster::KIND) {
        return Ok(None);
    }
    let cluster = lookup.any_cluster(&request.namespace).await?;
    Ok(cluster.map(|name| format!("Cluster {name} has to be deleted first")))
}

/// In a foreground deletion, the garbage collector deletes an owner's dependents while the owner still exists. This
/// refuses that until the owner's controller has finished.
async fn by_garbage_collector(
    lookup: &Lookup,
    request: &Request,
    object: &ObjectMeta,
) -> anyhow::Result<Option<String>> {
    let key = |name: &str| Key::new(&request.namespace, name);
    // A ClusterResourceSet does not delete its Secrets and ConfigMaps, but removes its owner reference from them.
    let set = (ClusterResourceSet::KIND, finalizer::RESOURCE_SET);
    for owner in object.owners() {
        let Some((kind, finalizer)) =
            DELETED_IN_ORDER.iter().chain([&set]).find(|(kind, _)| kind.is_kind_of(owner))
        else {
            continue;
        };
        let found = lookup.metadata(kind, &key(&owner.name)).await?;
        if found.is_some_and(|found| found.uid() == owner.uid && found.has_finalizer(finalizer)) {
            return Ok(Some(format!(
                "{} {} is still being deleted, and its controller handles its dependents",
                kind.name, owner.name
            )));
        }
    }

    // The cluster needs its key Secrets and control plane Machines, even if the control plane object that owns them is
    // deleted.
    let Some(name) = object.label(label::CLUSTER_NAME) else { return Ok(None) };
    let is_key = is_of_kind(request, &Secret::KIND) && pki::key_secrets(name).any(|key| key == object.name());
    let is_control_plane =
        is_of_kind(request, &Machine::KIND) && object.label(label::CONTROL_PLANE).is_some();
    if !is_key && !is_control_plane {
        return Ok(None);
    }
    let cluster = lookup.metadata(&Cluster::KIND, &key(name)).await?;
    let is_needed = cluster.is_some_and(|cluster| cluster.has_finalizer(finalizer::CLUSTER));
    Ok(is_needed.then(|| format!("Cluster {name} still needs it")))
}

/// Refuses a deletion that asks to orphan the dependents. The controller cannot honour that policy, because the garbage
/// collector may remove every trace of it before the first reconcile.
fn with_orphan_policy(request: &Request, object: &ObjectMeta) -> Option<String> {
    let options = request.options.as_ref()?;
    let is_orphaning =
        options.propagation_policy.as_deref() == Some("Orphan") || options.orphan_dependents == Some(true);
    let (kind, finalizer) = DELETED_IN_ORDER.iter().find(|(kind, _)| is_of_kind(request, kind))?;
    (is_orphaning && object.has_finalizer(finalizer)).then(|| {
        format!(
            "deleting a {} destroys its hosts, even with --cascade=orphan. To keep them, pause the Cluster and \
             remove this object's finalizer {finalizer} first",
            kind.name
        )
    })
}

/// Whether `reference` points to the object that is being deleted.
fn refers_to(reference: &ObjectRef, request: &Request, object: &ObjectMeta) -> bool {
    reference.api_group == request.kind.group
        && reference.kind == request.kind.kind
        && reference.name == object.name()
}

/// Refuses to delete the infrastructure cluster of a running Cluster. The provider would remove the network and the
/// load balancer, and some providers also remove every host.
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
            && cluster.spec.infrastructure_ref.as_ref().is_some_and(|it| refers_to(it, request, object))
    });
    Ok(is_needed.then(|| {
        format!(
            "Cluster {} runs on it. Deleting the Cluster deletes this object too, after the hosts",
            owner.name
        )
    }))
}

/// Refuses to delete the infrastructure of a Machine or MachinePool before the drain and the hooks are done. A manifest
/// usually has both the owner and its infrastructure object, so pruning deletes both at once.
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

fn awaits_drain_or_hook(machine: &Machine) -> bool {
    machine.needs_drain() || machine.pending_hook().is_some()
}

/// Whether this may be a deletion by another control plane provider. Some of them remove a member themselves, and
/// delete its infrastructure object before its Machine.
fn is_left_to_provider(machine: &Machine, request: &Request) -> bool {
    let own_kinds = [ControlPlane::KIND, KubeadmControlPlane::KIND];
    let is_foreign = |owner: &OwnerReference| own_kinds.iter().all(|kind| !kind.is_kind_of(owner));
    machine.metadata.label(label::CONTROL_PLANE).is_some()
        && machine.metadata.controller().is_some_and(is_foreign)
        && request.user_info.username.starts_with("system:serviceaccount:")
}

/// If `object` is the infrastructure of a Machine or MachinePool, returns that owner and a Machine on it that still
/// needs its drain or has a pending hook.
async fn undrained_machine<'a>(
    lookup: &Lookup,
    request: &Request,
    object: &'a ObjectMeta,
) -> anyhow::Result<Option<(&'a OwnerReference, Machine)>> {
    let key = |owner: &OwnerReference| Key::new(&request.namespace, &owner.name);
    let is_this = |reference: &ObjectRef| refers_to(reference, request, object);
    if let Some(owner) = object.owner_of_kind(&Machine::KIND) {
        let machine = lookup.get::<Machine>(&Machine::KIND, &key(owner)).await?.filter(|machine| {
            // A MachinePool's provider may remove single hosts whenever it needs to.
            machine.metadata.owner_of_kind(&MachinePool::KIND).is_none()
                && is_this(&machine.spec.infrastructure_ref)
                && awaits_drain_or_hook(machine)
                && !is_left_to_provider(machine, request)
        });
        return Ok(machine.map(|machine| (owner, machine)));
    }
    let Some(owner) = object.owner_of_kind(&MachinePool::KIND) else { return Ok(None) };
    let pool = lookup.get::<MachinePool>(&MachinePool::KIND, &key(owner)).await?;
    if !pool.is_some_and(|pool| is_this(&pool.spec.template.spec.infrastructure_ref)) {
        return Ok(None);
    }
    Ok(lookup.machine_of_pool(&key(owner), awaits_drain_or_hook).await?.map(|machine| (owner, machine)))
}
