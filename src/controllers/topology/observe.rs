//! Reads a topology's current state, and computes its desired state.

use std::sync::Arc;
use std::time::Duration;

use capstan_api::names::condition::ROLLOUT_WAITING;
use capstan_api::topology::Topology;
use capstan_api::{Cluster, Index, MetaExt, ObjectRef, large_topology};
use capstan_extensions::Extensions;
use capstan_limits::Budget;
use capstan_runtime::{View, Wait, WaitingFor};
use capstan_topology::upgrade::UpgradePlan;
use capstan_topology::{ClusterBlueprint, MissingLists, Renderings, UnitRole};

use super::build::{Builder, UnitToBuild};
use super::error::TopologyError;
use super::hooks::{HookObserver, Lifecycle};
use super::reader::Reader;
use super::source::Source;
use super::state::{CurrentState, CurrentUnit, DesiredState, Inputs, Lookahead, Observed};
use super::status::{CREATING, NOT_ADMITTED, REVISION_MISSING, UNREADABLE};
use super::{clean_up, ownership, scaling, source, upgrade_plan, withheld};
use crate::control_plane::ReconciledBy;
use crate::shared::disruption;
use crate::shared::restrictions::Restrictions;

pub async fn observe(
    view: &View,
    extensions: &Extensions,
    cluster: &Arc<Cluster>,
    lookahead: Lookahead,
) -> Result<Observed, Wait> {
    observe_with(view, extensions, cluster, lookahead, ReconciledBy::Capstan).await
}

/// Like [`observe`], with a choice of manager. Cluster API's knows no FleetPolicy or RolloutPlan, and fails on a patch to a
/// list that the template lacks.
pub async fn observe_with(
    view: &View,
    extensions: &Extensions,
    cluster: &Arc<Cluster>,
    lookahead: Lookahead,
    reconciled_by: ReconciledBy,
) -> Result<Observed, Wait> {
    let is_capstan = reconciled_by == ReconciledBy::Capstan;
    let missing_lists = if is_capstan { MissingLists::Create } else { MissingLists::Fail };
    let is_restricted = is_capstan && lookahead == Lookahead::NextStep;
    let restrictions = Restrictions::observe(view, is_restricted.then_some(cluster)).await;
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
            let inputs = Inputs {
                view,
                extensions,
                cluster,
                current: &current,
                restrictions: &restrictions,
                lookahead,
                missing_lists,
            };
            (Some(budget.scope(desired_state(&inputs, topology, &mut hooks)).await), hooks.lifecycle)
        }
        _ => (None, Lifecycle::unchanged(cluster)),
    };
    let resizes = match &desired_state {
        Some(Ok(_)) if lifecycle.has_failure() || disruption::delay(&restrictions).is_some() => {
            scaling::observe(view, cluster, &current).await?
        }
        Some(Err(error))
            if (error.wait.reason == WaitingFor::Extension && !error.is_pending)
                || [UNREADABLE, NOT_ADMITTED, REVISION_MISSING].contains(&error.reason) =>
        {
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
    Ok(Observed {
        cluster: cluster.clone(),
        current,
        desired_state,
        lifecycle,
        resizes,
        window_changes_at: restrictions.changes_at,
        now: view.now(),
    })
}

async fn desired_state(
    inputs: &Inputs<'_>,
    declared: &Topology,
    hooks: &mut HookObserver<'_>,
) -> Result<DesiredState, TopologyError> {
    let Inputs { view, extensions, cluster, current, restrictions, lookahead, missing_lists } = *inputs;
    if let Some(excess) = large_topology::excess_of(declared) {
        return Err(format!("spec.topology {excess}: make it smaller").into());
    }
    let Source { class, revision, topology, declared, admitted } = source::read(inputs, declared).await?;
    if lookahead == Lookahead::NextStep
        && let Some(message) = hooks.before_creation(&topology).await
    {
        return Err(TopologyError::new(CREATING, Wait::new(WaitingFor::Hook, message)));
    }
    let roles = UnitRole::all(&class, &topology)?;
    let reader = Reader {
        view,
        cluster,
        class: &class,
        revision: revision.as_deref(),
        current,
        first_reads: Default::default(),
    };
    let templates = reader.templates(&roles).await?;
    let mut units = Vec::new();
    for role in roles {
        units.push(CurrentUnit { role, existing: reader.existing(role, &templates, lookahead).await? });
    }
    let mut upgrade_plan = upgrade_plan::compute(inputs, &class, &topology, &units, hooks).await?;

    let mut labelled = cluster.clone();
    ownership::label_cluster(&mut labelled.metadata);
    let blueprint = ClusterBlueprint {
        cluster: &labelled,
        topology: &topology,
        class: &class,
        templates: &templates,
        missing_lists,
        renderings: Renderings::default(),
    };
    let to_build = with_versions(&units, &topology, &upgrade_plan);
    let built = Builder { reader: &reader, blueprint: &blueprint, extensions }.build(&to_build).await?;
    let (mut infrastructure_ref, mut control_plane_ref) = (ObjectRef::default(), ObjectRef::default());
    let (mut chains, mut health_checks, mut delayed) = (Vec::new(), Vec::new(), Vec::new());
    for (UnitToBuild { role, existing, is_waiting, .. }, unit) in to_build.iter().zip(built) {
        match role {
            UnitRole::Infrastructure => infrastructure_ref = unit.main.reference(),
            UnitRole::ControlPlane => control_plane_ref = unit.main.reference(),
            UnitRole::Deployment(..) | UnitRole::Pool(..) => {}
        }
        if !is_waiting {
            let chain = reader.changes(*role, existing, unit.referenced, unit.main).await?;
            match disruption::delay(restrictions) {
                Some(delay) if withheld::starts_ungated_rollout(view, *role, &chain).await? => {
                    delayed.push((
                        ROLLOUT_WAITING,
                        format!("The change to {} waits. {}", role.title(), delay.message),
                    ));
                }
                _ => chains.push(chain),
            }
        }
        if let Some(check) = unit.health_check {
            health_checks.push(check.name().to_owned());
            chains.push(vec![reader.change(check).await?]);
        }
    }
    upgrade_plan.notes.splice(0..0, delayed);
    let mut surplus = clean_up::removed_objects(cluster, &declared, current, &health_checks);
    surplus.extend(clean_up::unused_templates(view, cluster, &class, current, &units, &chains).await?);
    capstan_limits::check()?;
    Ok(DesiredState {
        topology: declared,
        infrastructure_ref,
        control_plane_ref,
        chains,
        surplus,
        upgrade_plan,
        admitted,
    })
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
