//! Reads a topology's current state, and computes its desired state.

use std::sync::Arc;
use std::time::Duration;

use capstan_api::topology::Topology;
use capstan_api::{Cluster, ClusterClass, Index, Key, MetaExt, ObjectRef, large_topology};
use capstan_limits::Budget;
use capstan_runtime::{View, Wait, WaitingFor};
use capstan_topology::{ClusterBlueprint, MissingLists, UnitRole, variables};

use super::error::TopologyError;
use super::reader::Reader;
use super::state::{CurrentState, CurrentUnit, DesiredState, Lookahead, Observed};
use super::status::CLASS_MISSING;
use super::{clean_up, ownership, upgrade_plan};

pub async fn observe(view: &View, cluster: &Arc<Cluster>, lookahead: Lookahead) -> Result<Observed, Wait> {
    observe_with(view, cluster, lookahead, MissingLists::Create).await
}

/// Like [`observe`], with a choice of how a patch treats a list that its template lacks.
pub async fn observe_with(
    view: &View,
    cluster: &Arc<Cluster>,
    lookahead: Lookahead,
    missing_lists: MissingLists,
) -> Result<Observed, Wait> {
    let in_cluster = || Index::cluster(cluster.metadata.key());
    let current = CurrentState {
        deployments: view.find(in_cluster()).await?,
        sets: view.find(in_cluster()).await?,
        pools: view.find(in_cluster()).await?,
        health_checks: view.find(in_cluster()).await?,
    };
    let desired_state = match &cluster.spec.topology {
        Some(topology) if !cluster.metadata.is_deleting() && lookahead != Lookahead::CurrentOnly => {
            // `capstan plan` runs outside a reconcile, so it has no budget yet. It needs one to refuse the same
            // topologies as the manager.
            let budget = Budget::current()
                .unwrap_or_else(|| Budget::for_reconcile(&cluster.metadata.key().namespace, Duration::MAX));
            Some(
                budget
                    .scope(desired_state(view, cluster, topology, &current, lookahead, missing_lists))
                    .await,
            )
        }
        _ => None,
    };
    // If a group was deleted between the two reads, its version was chosen as if it still existed. It must not be
    // created with that version, because a new group may have to wait for an upgrade to finish.
    let mut changes =
        desired_state.iter().flatten().flat_map(|desired_state| desired_state.chains.iter().flatten());
    if lookahead == Lookahead::NextStep
        && let Some(deleted) =
            changes.find(|change| change.live.is_none() && current.has_group(&change.desired))
    {
        return Err(Wait::new(
            WaitingFor::FreshCache,
            format!("{} has just been deleted", deleted.desired.name()),
        ));
    }
    Ok(Observed { cluster: cluster.clone(), current, desired_state, now: view.now() })
}

async fn desired_state(
    view: &View,
    cluster: &Cluster,
    declared: &Topology,
    current: &CurrentState,
    lookahead: Lookahead,
    missing_lists: MissingLists,
) -> Result<DesiredState, TopologyError> {
    if let Some(excess) = large_topology::excess_of(declared) {
        return Err(format!("spec.topology {excess}: make it smaller").into());
    }
    let class = read_class(view, cluster).await?;
    let topology = variables::resolve(&class.spec, declared, None).map_err(|errors| {
        errors.iter().take(5).map(ToString::to_string).collect::<Vec<String>>().join("; ")
    })?;
    let roles = UnitRole::all(&class, &topology)?;
    let reader = Reader { view, cluster, class: &class, current, first_reads: Default::default() };
    let templates = reader.templates(&roles).await?;
    let mut units = Vec::new();
    for role in roles {
        units.push(CurrentUnit { role, existing: reader.existing(role, &templates, lookahead).await? });
    }
    let upgrade_plan =
        upgrade_plan::compute(view, cluster, &class, &topology, current, &units, lookahead).await?;

    let mut labelled = cluster.clone();
    ownership::label_cluster(&mut labelled.metadata);
    let blueprint = ClusterBlueprint {
        cluster: &labelled,
        topology: &topology,
        class: &class,
        templates: &templates,
        missing_lists,
    };
    let (mut infrastructure_ref, mut control_plane_ref) = (ObjectRef::default(), ObjectRef::default());
    let (mut chains, mut health_checks) = (Vec::new(), Vec::new());
    // The upgrade plan has one entry for each group of workers, in the order of `units`.
    let mut worker_versions = upgrade_plan.workers.iter();
    for CurrentUnit { role, existing } in &units {
        let version = match role {
            UnitRole::Infrastructure => Some(&topology.version),
            UnitRole::ControlPlane => upgrade_plan.control_plane.as_ref(),
            UnitRole::Deployment(..) | UnitRole::Pool(..) => worker_versions.next().and_then(Option::as_ref),
        };
        // A unit with no version is waiting for its turn in an upgrade, and is neither created nor changed. If it
        // exists, its MachineHealthCheck is still updated, because that replaces no Machine by itself.
        let is_waiting = version.is_none();
        if is_waiting && existing.name.is_none() {
            continue;
        }
        let version = version.unwrap_or(&topology.version);
        let unit = reader.build(&blueprint, *role, version, existing, is_waiting).await?;
        match role {
            UnitRole::Infrastructure => infrastructure_ref = unit.main.reference(),
            UnitRole::ControlPlane => control_plane_ref = unit.main.reference(),
            UnitRole::Deployment(..) | UnitRole::Pool(..) => {}
        }
        if !is_waiting {
            chains.push(reader.changes(*role, existing, unit.referenced, unit.main).await?);
        }
        if let Some(check) = unit.health_check {
            health_checks.push(check.name().to_owned());
            chains.push(vec![reader.change(check).await?]);
        }
    }
    let mut surplus = clean_up::removed_objects(cluster, &topology, current, &health_checks);
    surplus.extend(clean_up::unused_templates(view, cluster, &class, current, &units, &chains).await?);
    capstan_limits::check()?;
    Ok(DesiredState { topology, infrastructure_ref, control_plane_ref, chains, surplus, upgrade_plan })
}

async fn read_class(view: &View, cluster: &Cluster) -> Result<Arc<ClusterClass>, TopologyError> {
    let key = cluster.class_key().unwrap_or_else(|| Key::new("", ""));
    let unusable = |problem: String| TopologyError {
        reason: CLASS_MISSING,
        wait: Wait::new(WaitingFor::ValidSpec, format!("ClusterClass {key} {problem}")),
    };
    let class = view.get::<ClusterClass>(&key).await?.ok_or_else(|| unusable("does not exist".to_owned()))?;
    match class.spec.extension_field() {
        Some(field) => {
            Err(unusable(format!("needs a Runtime Extension for {field}, and Capstan calls none")))
        }
        None => Ok(class),
    }
}
