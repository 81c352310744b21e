//! Scales the control plane and the groups that exist, while a Runtime Extension, a maintenance window or a missing revision
//! keeps the topology from being built or upgraded. Only `spec.replicas` is written, which needs no patch and replaces no Machine.

use capstan_api::contract::{self, ExternalLookup};
use capstan_api::names::label;
use capstan_api::{
    Cluster, ClusterClass, Kind, MachineDeployment, MachinePool, MetaExt, ObjectMeta, Resource,
};
use capstan_runtime::{Plan, View, Wait, Write};
use serde_json::json;

use super::ownership::{find_group, is_owned};
use super::state::CurrentState;
use crate::shared::ClusterApiView;
use crate::shared::disruption::{self, Cause};

/// An object whose replicas differ from the topology's.
pub(super) struct Resize {
    kind: Kind,
    metadata: ObjectMeta,
    present: Option<i32>,
    desired: i32,
}

/// [`observe`], for a topology that could not be built. If its class has a ValidateTopology handler, nothing shrinks,
/// because that handler might have refused it.
pub(super) async fn observe_unvalidated(
    view: &View,
    cluster: &Cluster,
    current: &CurrentState,
) -> Result<Vec<Resize>, Wait> {
    let Some(key) = cluster.class_key() else { return Ok(Vec::new()) };
    let Some(class) = view.get::<ClusterClass>(&key).await? else { return Ok(Vec::new()) };
    let mut resizes = observe(view, cluster, current).await?;
    if class.spec.external_patches().any(|(_, patch)| patch.validate_topology_extension.is_some()) {
        resizes.retain(|resize| Some(resize.desired) > resize.present);
    }
    Ok(resizes)
}

pub(super) async fn observe(
    view: &View,
    cluster: &Cluster,
    current: &CurrentState,
) -> Result<Vec<Resize>, Wait> {
    let Some(topology) = &cluster.spec.topology else { return Ok(Vec::new()) };
    let mut resizes = Vec::new();
    let mut add = |kind: &Kind, metadata: &ObjectMeta, present: Option<i32>, desired: Option<i32>| {
        if let Some(desired) =
            desired.filter(|_| desired != present && is_owned(metadata, cluster) && !metadata.is_deleting())
        {
            resizes.push(Resize { kind: kind.clone(), metadata: metadata.clone(), present, desired });
        }
    };
    if let Some(reference) = &cluster.spec.control_plane_ref
        && let ExternalLookup::Found(found) =
            view.external::<contract::ControlPlane>(&cluster.metadata.key().namespace, reference).await?
    {
        add(
            &found.kind,
            &found.metadata,
            found.fields.desired_replicas,
            topology.control_plane.part.replicas,
        );
    }
    for group in topology.workers.machine_deployments.iter().map(|entry| &entry.group) {
        if let Ok(Some(found)) = find_group(&current.deployments, label::TOPOLOGY_DEPLOYMENT, &group.name) {
            add(&MachineDeployment::KIND, &found.metadata, found.spec.set.replicas, group.part.replicas);
        }
    }
    for group in topology.workers.machine_pools.iter().map(|entry| &entry.group) {
        if let Ok(Some(found)) = find_group(&current.pools, label::TOPOLOGY_POOL, &group.name) {
            add(&MachinePool::KIND, &found.metadata, found.spec.replicas, group.part.replicas);
        }
    }
    Ok(resizes)
}

/// Leaves out the objects that the plan writes to anyway.
pub(super) fn plan(cluster: &Cluster, resizes: &[Resize], plan: &mut Plan<Cluster>) {
    for Resize { kind, metadata, present, desired } in resizes {
        if plan.writes_to(kind, metadata.name()) {
            continue;
        }
        let (before, after) =
            (json!({"spec": {"replicas": present}}), json!({"spec": {"replicas": desired}}));
        let write = Write::edit_fields(kind, metadata, &before, &after);
        // A pool's provider removes hosts as soon as the pool shrinks, so the disruption gate is asked here.
        if *kind != MachinePool::KIND || Some(*desired) > *present {
            plan.add_write_chain(write);
        } else if let Ok(permit) = disruption::request(Some(cluster), Cause::ScaleDown) {
            plan.add_write_chain(write.map(|write| permit.authorize(write)));
        }
    }
}
