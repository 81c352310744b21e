//! Reads a topology's current state, and computes its desired state.

use std::sync::Arc;
use std::time::Duration;

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::topology::Topology;
use capstan_api::{Cluster, ClusterClass, Index, Key, MetaExt, ObjectRef, large_topology};
use capstan_extensions::Extensions;
use capstan_limits::Budget;
use capstan_runtime::{View, Wait, WaitingFor};
use capstan_topology::upgrade::UpgradePlan;
use capstan_topology::{ClusterBlueprint, MissingLists, UnitRole, variables};

use super::build::{Builder, UnitToBuild};
use super::error::TopologyError;
use super::hooks::{HookObserver, Lifecycle};
use super::reader::Reader;
use super::state::{CurrentState, CurrentUnit, DesiredState, Inputs, Lookahead, Observed};
use super::status::{CLASS_MISSING, CREATING};
use super::{clean_up, ownership, scaling, upgrade_plan};
use crate::cluster_class;

pub async fn observe(
    view: &View,
    extensions: &Extensions,
    cluster: &Arc<Cluster>,
    lookahead: Lookahead,
) -> Result<Observed, Wait> {
    observe_with(view, extensions, cluster, lookahead, MissingLists::Create).await
}

/// Like [`observe`], with a choice of how a patch treats a list that its template lacks.
pub async fn observe_with(
    view: &View,
    extensions: &Extensions,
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
    let (desired_state, lifecycle) = match &cluster.spec.topology {
        Some(topology) if !cluster.metadata.is_deleting() && lookahead != Lookahead::CurrentOnly => {
            // `capstan plan` runs outside a reconcile, so it has no budget yet. It needs one to refuse the same
            // topologies as the manager.
            let budget = Budget::current()
                .unwrap_or_else(|| Budget::for_reconcile(&cluster.metadata.key().namespace, Duration::MAX));
            let mut hooks = HookObserver::new(view, extensions, cluster);
            hooks.after_initialization().await;
            let inputs = Inputs { view, extensions, cluster, current: &current, lookahead, missing_lists };
            (Some(budget.scope(desired_state(&inputs, topology, &mut hooks)).await), hooks.lifecycle)
        }
        _ => (None, Lifecycle::unchanged(cluster)),
    };
    let resizes = match &desired_state {
        Some(Ok(_)) if lifecycle.has_failure() => scaling::observe(view, cluster, &current).await?,
        Some(Err(error)) if error.wait.reason == WaitingFor::Extension && !error.is_pending => {
            scaling::observe_unvalidated(view, cluster, &current).await?
        }
        _ => Vec::new(),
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
    Ok(Observed { cluster: cluster.clone(), current, desired_state, lifecycle, resizes, now: view.now() })
}

async fn desired_state(
    inputs: &Inputs<'_>,
    declared: &Topology,
    hooks: &mut HookObserver<'_>,
) -> Result<DesiredState, TopologyError> {
    let Inputs { view, extensions, cluster, current, lookahead, missing_lists } = *inputs;
    if let Some(excess) = large_topology::excess_of(declared) {
        return Err(format!("spec.topology {excess}: make it smaller").into());
    }
    let class = read_class(inputs).await?;
    let topology = resolve_variables(&class, declared)?;
    if lookahead == Lookahead::NextStep
        && let Some(message) = hooks.before_creation(&topology).await
    {
        return Err(TopologyError::new(CREATING, Wait::new(WaitingFor::Hook, message)));
    }
    let roles = UnitRole::all(&class, &topology)?;
    let reader = Reader { view, cluster, class: &class, current, first_reads: Default::default() };
    let templates = reader.templates(&roles).await?;
    let mut units = Vec::new();
    for role in roles {
        units.push(CurrentUnit { role, existing: reader.existing(role, &templates, lookahead).await? });
    }
    let upgrade_plan = upgrade_plan::compute(inputs, &class, &topology, &units, hooks).await?;

    let mut labelled = cluster.clone();
    ownership::label_cluster(&mut labelled.metadata);
    let blueprint = ClusterBlueprint {
        cluster: &labelled,
        topology: &topology,
        class: &class,
        templates: &templates,
        missing_lists,
    };
    let to_build = with_versions(&units, &topology, &upgrade_plan);
    let built = Builder { reader: &reader, blueprint: &blueprint, extensions }.build(&to_build).await?;
    let (mut infrastructure_ref, mut control_plane_ref) = (ObjectRef::default(), ObjectRef::default());
    let (mut chains, mut health_checks) = (Vec::new(), Vec::new());
    for (UnitToBuild { role, existing, is_waiting, .. }, unit) in to_build.iter().zip(built) {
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

/// A unit to which the upgrade plan gives no version is waiting for its turn, and is neither created nor changed. If it
/// exists, it is still built, because its MachineHealthCheck can be updated without replacing a Machine.
fn with_versions<'a>(
    units: &'a [CurrentUnit<'a>],
    topology: &'a Topology,
    upgrade_plan: &'a UpgradePlan,
) -> Vec<UnitToBuild<'a>> {
    // The upgrade plan has one entry for each group of workers, in the order of `units`.
    let mut worker_versions = upgrade_plan.workers.iter();
    let mut to_build = Vec::new();
    for CurrentUnit { role, existing } in units {
        let version = match role {
            UnitRole::Infrastructure => Some(&topology.version),
            UnitRole::ControlPlane => upgrade_plan.control_plane.as_ref(),
            UnitRole::Deployment(..) | UnitRole::Pool(..) => worker_versions.next().and_then(Option::as_ref),
        };
        if version.is_some() || existing.name.is_some() {
            let is_waiting = version.is_none();
            to_build.push(UnitToBuild {
                role: *role,
                existing,
                version: version.unwrap_or(&topology.version),
                is_waiting,
            });
        }
    }
    to_build
}

/// If the class has variables from a Runtime Extension, the result's status lists them for its present spec.
async fn read_class(inputs: &Inputs<'_>) -> Result<Arc<ClusterClass>, TopologyError> {
    let key = inputs.cluster.class_key().unwrap_or_else(|| Key::new("", ""));
    let unusable = |reason: WaitingFor, problem: &str| {
        TopologyError::new(CLASS_MISSING, Wait::new(reason, format!("ClusterClass {key} {problem}")))
    };
    let class = inputs.view.get::<ClusterClass>(&key).await?;
    let mut class = class.ok_or_else(|| unusable(WaitingFor::ValidSpec, "does not exist"))?;
    if !class.spec.discovers_variables() {
        return Ok(class);
    }
    // The class may be one that `capstan plan` has edited, and that no controller has seen.
    if inputs.lookahead == Lookahead::FinalState {
        class =
            Arc::new(cluster_class::with_discovered_variables(inputs.view, inputs.extensions, &class).await?);
    }
    let is_pending = class.status.observed_generation != class.metadata.generation;
    class
        .variable_definitions()
        .map_err(|problem| TopologyError { is_pending, ..unusable(WaitingFor::Extension, &problem) })?;
    Ok(class)
}

fn resolve_variables(class: &ClusterClass, declared: &Topology) -> Result<Topology, String> {
    let resolved = if class.spec.discovers_variables() {
        let spec =
            ClusterClassSpec { variables: class.variable_definitions()?, ..ClusterClassSpec::default() };
        variables::resolve(&spec, declared, None)
    } else {
        variables::resolve(&class.spec, declared, None)
    };
    resolved
        .map_err(|errors| errors.iter().take(5).map(ToString::to_string).collect::<Vec<String>>().join("; "))
}
