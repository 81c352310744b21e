//! Finds the objects that a topology created and no longer needs.

use capstan_api::cluster_class::TemplatePurpose;
use capstan_api::contract::ExternalLookup;
use capstan_api::names::{annotation, label};
use capstan_api::topology::Topology;
use capstan_api::{
    Cluster, ClusterClass, Index, Kind, MachineDeployment, MachineHealthCheck, MachinePool, MetaExt,
    ObjectMeta, ObjectRef, Resource,
};
use capstan_runtime::{View, Wait};

use super::ownership::is_owned;
use super::state::{Change, CurrentState, CurrentUnit};
use crate::shared::{ClusterApiView, external};

/// The MachineHealthChecks, MachineDeployments and MachinePools that the topology no longer declares. `health_checks`
/// has the names of the MachineHealthChecks that it does declare.
pub(super) fn removed_objects(
    cluster: &Cluster,
    topology: &Topology,
    current: &CurrentState,
    health_checks: &[String],
) -> Vec<(Kind, ObjectMeta)> {
    let workers = &topology.workers;
    let deployments =
        current.deployments.iter().map(|it| (MachineDeployment::KIND, &it.metadata)).filter(|(_, it)| {
            let name = it.label(label::TOPOLOGY_DEPLOYMENT);
            name.is_some_and(|name| workers.machine_deployments.iter().all(|entry| entry.group.name != name))
        });
    let pools = current.pools.iter().map(|it| (MachinePool::KIND, &it.metadata)).filter(|(_, it)| {
        it.label(label::TOPOLOGY_POOL)
            .is_some_and(|name| workers.machine_pools.iter().all(|entry| entry.group.name != name))
    });
    let checks = current.health_checks.iter().map(|it| (MachineHealthCheck::KIND, &it.metadata));
    let checks = checks.filter(|(_, it)| health_checks.iter().all(|name| name != it.name()));
    let owned = checks.chain(deployments).chain(pools).filter(|(_, it)| is_owned(it, cluster));
    owned.map(|(kind, metadata)| (kind, metadata.clone())).collect()
}

/// The Cluster's copies of the class's templates that nothing refers to, and that no change is about to use.
pub(super) async fn unused_templates(
    view: &View,
    cluster: &Cluster,
    class: &ClusterClass,
    current: &CurrentState,
    units: &[CurrentUnit<'_>],
    chains: &[Vec<Change>],
) -> Result<Vec<(Kind, ObjectMeta)>, Wait> {
    // An old MachineSet may still create a Machine, so its templates are kept for as long as it exists.
    let specs =
        current.sets.iter().map(|set| &set.spec).chain(current.deployments.iter().map(|it| &it.spec.set));
    let mut in_use: Vec<ObjectRef> = Vec::new();
    for spec in specs.map(|spec| &spec.template.spec) {
        in_use.extend(spec.bootstrap.config_ref.iter().chain([&spec.infrastructure_ref]).cloned());
    }
    let referenced = units.iter().flat_map(|unit| unit.existing.referenced.values());
    in_use.extend(referenced.map(|(reference, _)| reference.clone()));
    in_use.extend(chains.iter().flatten().map(|change| change.desired.reference()));

    let mut copies = template_copies(view, cluster, class).await?;
    copies.retain(|(kind, copy)| {
        !in_use.iter().any(|it| it.api_group == kind.group && it.kind == kind.name && it.name == copy.name())
    });
    Ok(copies)
}

/// The copies of the class's templates that have the Cluster's UID as an owner.
///
/// A restored copy does not have that UID until the topology applies it again for a unit. So it is not deleted while
/// the MachineSet that uses it has yet to be restored.
async fn template_copies(
    view: &View,
    cluster: &Cluster,
    class: &ClusterClass,
) -> Result<Vec<(Kind, ObjectMeta)>, Wait> {
    let copied = class.spec.templates().into_iter().filter(|(purpose, reference)| match purpose {
        TemplatePurpose::ControlPlane => **reference != class.spec.control_plane.template_ref,
        other => matches!(other, TemplatePurpose::Deployment(_)),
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
        let owned = found.iter().filter_map(ExternalLookup::found).filter(|it| {
            is_owned(&it.metadata, cluster) && it.metadata.annotation(annotation::CLONED_FROM_NAME).is_some()
        });
        copies.extend(owned.map(|it| (it.kind.clone(), it.metadata.clone())));
    }
    Ok(copies)
}
