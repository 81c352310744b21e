//! Finds out which Kubernetes versions the control plane and the workers run, and has `capstan_topology::upgrade`
//! decide which version each of them gets next.

use std::sync::Arc;

use capstan_api::contract::{self, ExternalObject, ProviderKind, WholeObject};
use capstan_api::hooks::{self, Hook};
use capstan_api::names::{annotation, condition, label};
use capstan_api::topology::Topology;
use capstan_api::{ClusterClass, Index, Machine, MachinePool, MetaExt, version};
use capstan_topology::UnitRole;
use capstan_topology::external_upgrade::{GeneratedPlan, Span};
use capstan_topology::upgrade::{self, ControlPlaneState, UpgradePlan, UpgradeState, WorkerGroupState};
use serde_json::json;

use super::error::TopologyError;
use super::hooks::HookObserver;
use super::ownership::find_group;
use super::state::{CurrentState, CurrentUnit, Inputs, Lookahead};
use super::status::UNREADABLE;
use crate::shared::disruption;

const HOOK_PREFIX: &str = "before-upgrade.hook.cluster.cluster.x-k8s.io/";

pub(super) async fn compute(
    inputs: &Inputs<'_>,
    class: &ClusterClass,
    topology: &Topology,
    units: &[CurrentUnit<'_>],
    hooks: &mut HookObserver<'_>,
) -> Result<UpgradePlan, TopologyError> {
    let Inputs { view, cluster, current, restrictions, lookahead, .. } = *inputs;
    let listed = view.find_partial::<Machine>(Index::cluster(cluster.metadata.key())).await?;
    let machines = &listed.objects;
    let undecodable = (listed.undecodable.first()).map(|broken| {
        format!("Machine {} does not decode, so its version is not known", broken.metadata.name())
    });
    let control_plane_unit = units.iter().find(|unit| matches!(unit.role, UnitRole::ControlPlane));
    let control_plane = control_plane_unit.and_then(|unit| unit.existing.object.as_ref());
    let concurrency = match cluster.metadata.annotation(annotation::UPGRADE_CONCURRENCY) {
        Some(text) => (text.parse().ok().filter(|count| *count > 0)).ok_or_else(|| {
            format!("Annotation {} must be a number above 0", annotation::UPGRADE_CONCURRENCY)
        })?,
        None => 1,
    };
    let mut annotations = cluster.metadata.annotations.iter().flatten().map(|(key, _)| key.as_str());
    let mut upgrade_state = UpgradeState {
        target: &topology.version,
        class_versions: &class.spec.kubernetes_versions,
        planned_steps: None,
        required_worker_stops: Vec::new(),
        control_plane: control_plane.map(|found| control_plane_versions(found, machines)).transpose()?,
        workers: worker_versions(units, topology, current, machines)?,
        concurrency,
        hook: annotations.find(|key| key.starts_with(HOOK_PREFIX)),
        blocker: undecodable.clone().map(|cause| (UNREADABLE, cause)),
        control_plane_blocker: None,
        is_unchecked: cluster.metadata.annotation(annotation::SKIP_VERSION_CHECK) == Some("true"),
    };
    // Once the control plane has moved on, a group can grow and heal only at its version. So all groups get that, and the
    // disruption gate keeps them from rolling out.
    if let Some(delay) = disruption::delay(restrictions) {
        upgrade_state.control_plane_blocker = Some((condition::ROLLOUT_WAITING, delay.message.clone()));
        upgrade_state.concurrency = usize::MAX;
    }
    // No version is written to a control plane that is being deleted, so no step may be recorded as begun.
    if let Some(found) = control_plane.filter(|found| found.metadata.is_deleting()) {
        upgrade_state.blocker = Some(("WaitingForDeletion", format!("{} is being deleted", found.title())));
    }
    if let Some(handler) = &class.spec.upgrade.external.generate_upgrade_plan_extension {
        ask_for_steps(inputs, handler, &mut upgrade_state).await?;
    }
    let mut upgrade_plan = match lookahead {
        Lookahead::FinalState => upgrade_state.plan()?,
        _ => hooks.gate_upgrade(&mut upgrade_state).await?,
    };
    if upgrade_plan.notes.is_empty() {
        upgrade_plan.notes.extend(undecodable.map(|cause| (UNREADABLE, cause)));
    }
    if lookahead == Lookahead::FinalState {
        skip_to_final_state(&upgrade_state, &topology.version, &mut upgrade_plan)?;
        if upgrade_state.is_upgrade_due() && hooks.has_upgrade_handlers().await {
            let note = "The upgrade has to pass lifecycle hooks, which are not called for a preview";
            upgrade_plan.notes.push((upgrade::HOOK_BLOCKING, note.to_owned()));
        }
    }
    Ok(upgrade_plan)
}

/// Asks the class's GenerateUpgradePlan handler, if any part of the cluster has yet to get the target version.
async fn ask_for_steps(
    inputs: &Inputs<'_>,
    handler: &str,
    state: &mut UpgradeState<'_>,
) -> Result<(), TopologyError> {
    let Inputs { view, extensions, cluster, .. } = *inputs;
    let Some(control_plane) = &state.control_plane else { return Ok(()) };
    let (start, target) = (control_plane.upgrade_starts_from(), state.target);
    let span = Span { control_plane: &start, workers: state.oldest_workers_version(), target };
    // A version that is being taken back is no upgrade, and a handler would refuse it.
    let is_taken_back = upgrade::is_same(&start, target) && !upgrade::is_same(&control_plane.version, target);
    let is_finished = upgrade::is_same(&control_plane.version, target)
        && span.workers.is_none_or(|it| upgrade::is_same(it, target));
    if is_taken_back || is_finished {
        return Ok(());
    }
    let handler = extensions
        .named_handler(view, Hook::GenerateUpgradePlan, handler, &cluster.metadata.key().namespace)
        .await?;
    let request = || {
        json!({
            "cluster": hooks::typed_for_request(cluster),
            "fromControlPlaneKubernetesVersion": span.control_plane,
            "fromWorkersKubernetesVersion": span.workers.unwrap_or_default(),
            "toKubernetesVersion": target,
        })
    };
    let answered = extensions.ask_about::<GeneratedPlan>(view, &handler, &span, request).await?;
    let (steps, worker_stops) = answered.reply.checked(&span).map_err(|problem| answered.reject(&problem))?;
    (state.planned_steps, state.required_worker_stops) = (Some(steps), worker_stops);
    Ok(())
}

/// Gives the `target` version to every unit that is not deferred. The lists of steps are changed to cover the whole
/// upgrade, including the step that would have started now.
fn skip_to_final_state(
    upgrade_state: &UpgradeState<'_>,
    target: &str,
    upgrade_plan: &mut UpgradePlan,
) -> Result<(), String> {
    if let Some(group) = upgrade_state.deferred_group_in_the_way() {
        return Err(format!("The upgrade to {target} stops on the way, while {} is deferred", group.title));
    }
    let prepend_next_step = |next: Option<String>, present: Option<&String>, steps: &mut Vec<String>| {
        if let (Some(next), Some(present)) = (next, present)
            && next != *present
            && steps.first() != Some(&next)
        {
            steps.insert(0, next);
        }
    };
    let next = upgrade_plan.control_plane.replace(target.to_owned());
    let present = upgrade_state.control_plane.as_ref().map(|it| &it.version);
    prepend_next_step(next, present, &mut upgrade_plan.control_plane_plan);
    for (group, assigned) in upgrade_state.workers.iter().zip(&mut upgrade_plan.workers) {
        let stays_behind = group.is_deferred && group.version.as_ref().is_some_and(|own| own != target);
        let next = std::mem::replace(assigned, (!stays_behind).then(|| target.to_owned()));
        prepend_next_step(next, group.version.as_ref(), &mut upgrade_plan.workers_plan);
    }
    Ok(())
}

/// A provider may report only the oldest version that its control plane runs, so the versions of the control plane's
/// Machines are included too.
fn control_plane_versions(
    found: &ExternalObject<WholeObject>,
    machines: &[Arc<Machine>],
) -> Result<ControlPlaneState, String> {
    let provider = ProviderKind { kind: found.kind.clone(), contract: found.contract };
    let fields = provider.read::<contract::ControlPlane>(&found.fields.0)?.fields;
    let with_nodes = machines
        .iter()
        .filter(|it| it.metadata.label(label::CONTROL_PLANE).is_some() && it.status.node_ref.is_some());
    let shortfall = shortfall(&fields);
    let version = fields.desired_version.ok_or_else(|| format!("{} has no spec.version", found.title()))?;
    let reported = fields.versions.into_iter().map(|count| {
        if version::reported_matches(&count.version, &version) { version.clone() } else { count.version }
    });
    let running = reported.chain(with_nodes.filter_map(|machine| running_version(machine))).collect();
    Ok(ControlPlaneState { version, running, shortfall })
}

/// Returns a message unless the control plane has exactly its desired number of replicas, all up to date and ready.
///
/// The versions alone do not show that an upgrade is over: with `maxSurge: 0`, the last old replica is gone before its
/// replacement exists. A missing counter is not checked, because a hosted control plane may count no replicas, and the
/// old version of the contract omits a counter that is 0.
fn shortfall(fields: &contract::ControlPlane) -> Option<String> {
    let (desired, replicas) = fields.desired_replicas.zip(fields.replicas)?;
    let ready = fields.ready_replicas.or(fields.available_replicas);
    for (count, state) in
        [(fields.up_to_date_replicas, "up to date"), (ready, "ready"), (Some(replicas), "there")]
    {
        if let Some(count) = count.filter(|count| *count < desired) {
            return Some(format!("{count} of the control plane's {desired} replicas are {state}"));
        }
    }
    (replicas > desired).then(|| format!("The control plane has {replicas} replicas, and wants {desired}"))
}

fn worker_versions(
    units: &[CurrentUnit<'_>],
    topology: &Topology,
    current: &CurrentState,
    machines: &[Arc<Machine>],
) -> Result<Vec<WorkerGroupState>, String> {
    let mut all = Vec::new();
    let (deferred_deployments, deferred_pools) = upgrade::deferred_groups(topology);
    for CurrentUnit { role, .. } in units {
        let Some((group, _)) = role.workers() else { continue };
        let is_pool = matches!(role, UnitRole::Pool(..));
        let deferred = if is_pool { &deferred_pools } else { &deferred_deployments };
        let is_deferred = deferred.contains(group.name.as_str());
        let mut workers = WorkerGroupState {
            title: role.title(),
            is_pool,
            version: None,
            running: Vec::new(),
            is_upgrading: false,
            is_deferred,
        };
        if is_pool && let Some(pool) = find_group(&current.pools, label::TOPOLOGY_POOL, &group.name)? {
            workers.version.clone_from(&pool.spec.template.spec.version);
            workers.running = pool.status.versions.iter().map(|count| count.version.clone()).collect();
            // A pool's RollingOut condition allows for the version suffixes of managed services, so it is trusted. But
            // it lags behind a change of version, so it counts only once the status is current.
            let is_status_current = pool.status.observed_generation == pool.metadata.generation;
            workers.is_upgrading = (!is_status_current
                || pool.status.conditions.is_true(condition::ROLLING_OUT))
                && runs_other_version(&workers, version::reported_matches);
            // A pool with a newer version than another pool has already been given its upgrade. That upgrade is not
            // finished while none of its hosts' versions is known.
            let is_unknown = workers.running.is_empty() && pool.status.replicas > Some(0);
            workers.is_upgrading |= is_unknown && current.pools.iter().any(|other| is_older(other, pool));
        } else if !is_pool
            && let Some(deployment) =
                find_group(&current.deployments, label::TOPOLOGY_DEPLOYMENT, &group.name)?
        {
            workers.version.clone_from(&deployment.spec.set.template.spec.version);
            let own = machines
                .iter()
                .filter(|it| it.metadata.label(label::DEPLOYMENT_NAME) == Some(deployment.metadata.name()));
            workers.running = own.filter_map(|machine| running_version(machine)).collect();
            workers.is_upgrading = runs_other_version(&workers, upgrade::is_same);
        }
        all.push(workers);
    }
    Ok(all)
}

/// An in-place update changes a Machine's version at its start, so until it ends only the kubelet knows the version.
fn running_version(machine: &Machine) -> Option<String> {
    let desired = machine.spec.version.as_ref()?;
    let kubelet = machine.status.node_info.as_ref().map(|info| &info.kubelet_version);
    let is_behind = |kubelet: &&String| {
        machine.is_updating() && version::reported_is_behind(kubelet, desired) == Ok(true)
    };
    Some(kubelet.filter(is_behind).unwrap_or(desired).clone())
}

fn is_older(pool: &MachinePool, other: &MachinePool) -> bool {
    let of = |pool: &MachinePool| pool.spec.template.spec.version.as_deref().and_then(version::parse);
    of(pool).zip(of(other)).is_some_and(|(own, others)| version::is_behind(&own, &others))
}

fn runs_other_version(workers: &WorkerGroupState, is_same: fn(&str, &str) -> bool) -> bool {
    workers
        .version
        .as_ref()
        .is_some_and(|desired| workers.running.iter().any(|running| !is_same(running, desired)))
}
