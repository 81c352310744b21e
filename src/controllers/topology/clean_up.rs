//! What a topology made, and no longer needs.

use capstan_api::cluster_class::Purpose;
use capstan_api::contract::ExternalLookup;
use capstan_api::names::{annotation, label};
use capstan_api::topology::Topology;
use capstan_api::{
    Cluster, ClusterClass, Index, Kind, MachineDeployment, MachineHealthCheck, MachinePool, MetaExt,
    ObjectMeta, ObjectRef, Resource,
};
use capstan_runtime::{View, Wait};
use capstan_topology::Existing;

use super::observe::{Change, Held};
use super::reader::is_owned;
use crate::shared::{ClusterApiView, external};

pub(super) async fn surplus(
    view: &View,
    cluster: &Cluster,
    class: &ClusterClass,
    topology: &Topology,
    held: &Held,
    (existing, chains): (&[Existing], &[Vec<Change>]),
    health_checks: &[String],
) -> Result<Vec<(Kind, ObjectMeta)>, Wait> {
    let workers = &topology.workers;
    let deployments =
        held.deployments.iter().map(|it| (MachineDeployment::KIND, &it.metadata)).filter(|(_, it)| {
            let name = it.label(label::TOPOLOGY_DEPLOYMENT);
            name.is_some_and(|name| workers.machine_deployments.iter().all(|entry| entry.group.name != name))
        });
    let pools = held.pools.iter().map(|it| (MachinePool::KIND, &it.metadata)).filter(|(_, it)| {
        it.label(label::TOPOLOGY_POOL)
            .is_some_and(|name| workers.machine_pools.iter().all(|entry| entry.group.name != name))
    });
    let checks = held.health_checks.iter().map(|it| (MachineHealthCheck::KIND, &it.metadata));
    let checks = checks.filter(|(_, it)| health_checks.iter().all(|name| name != it.name()));
    let own = checks.chain(deployments).chain(pools).filter(|(_, it)| is_owned(it, cluster));
    let mut surplus: Vec<(Kind, ObjectMeta)> = own.map(|(kind, metadata)| (kind, metadata.clone())).collect();

    // An old set may still make a Machine, so its templates stay for as long as it does.
    let specs = held.sets.iter().map(|set| &set.spec).chain(held.deployments.iter().map(|it| &it.spec.set));
    let mut in_use: Vec<ObjectRef> = Vec::new();
    for spec in specs.map(|spec| &spec.template.spec) {
        in_use.extend(spec.bootstrap.config_ref.iter().chain([&spec.infrastructure_ref]).cloned());
    }
    in_use
        .extend(existing.iter().flat_map(|unit| unit.parts.values()).map(|(reference, _)| reference.clone()));
    in_use.extend(chains.iter().flatten().map(|change| change.wanted.reference()));
    for (kind, copy) in copies(view, cluster, class).await? {
        if !in_use
            .iter()
            .any(|it| it.api_group == kind.group && it.kind == kind.name && it.name == copy.name())
        {
            surplus.push((kind, copy));
        }
    }
    Ok(surplus)
}

/// A restored copy has another owner until a unit takes it up, so none is lost while its set is yet to be restored.
async fn copies(
    view: &View,
    cluster: &Cluster,
    class: &ClusterClass,
) -> Result<Vec<(Kind, ObjectMeta)>, Wait> {
    let copied = class.spec.templates().into_iter().filter(|(purpose, reference)| match purpose {
        Purpose::ControlPlane => **reference != class.spec.control_plane.template_ref,
        other => matches!(other, Purpose::Deployment(_)),
    });
    let mut kinds: Vec<(&str, &str, &str)> =
        copied.map(|(_, it)| (it.group(), &*it.kind, &*it.api_version)).collect();
    kinds.sort_unstable();
    kinds.dedup_by_key(|(group, kind, _)| (*group, *kind));
    let mut copies = Vec::new();
    for (_, kind, api_version) in kinds {
        let Ok(provider) = external::kind_at(view, api_version, kind).await? else { continue };
        let found =
            view.find_external::<()>(&provider, Index::owner(cluster.metadata.uid().to_owned())).await?;
        let own = found.iter().filter_map(ExternalLookup::found).filter(|it| {
            is_owned(&it.metadata, cluster) && it.metadata.annotation(annotation::CLONED_FROM_NAME).is_some()
        });
        copies.extend(own.map(|it| (it.kind.clone(), it.metadata.clone())));
    }
    Ok(copies)
}
