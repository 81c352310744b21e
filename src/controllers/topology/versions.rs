//! What each unit runs, for `topology::upgrade` to decide on.

use std::sync::Arc;

use capstan_api::contract::{self, ExternalObject, ProviderKind, Whole};
use capstan_api::names::{annotation, condition, label};
use capstan_api::topology::Topology;
use capstan_api::{Cluster, ClusterClass, Index, Machine, MachinePool, MetaExt, version};
use capstan_runtime::View;
use capstan_topology::upgrade::{self, ControlPlane, Course, Situation, Workers};
use capstan_topology::{Existing, Role};

use super::hooks;
use super::observe::{Held, Obstacle, Pace};
use super::plan::UNREADABLE;
use super::reader::only;

const HOOK_PREFIX: &str = "before-upgrade.hook.cluster.cluster.x-k8s.io/";

pub(super) async fn course(
    view: &View,
    cluster: &Cluster,
    class: &ClusterClass,
    topology: &Topology,
    held: &Held,
    (roles, existing): (&[Role<'_>], &[Existing]),
    pace: Pace,
) -> Result<Course, Obstacle> {
    let survey = view.find_partial::<Machine>(Index::cluster(cluster.metadata.key())).await?;
    let machines = &survey.objects;
    let undecodable = (survey.undecodable.first()).map(|broken| {
        format!("Machine {} does not decode, so its version is not known", broken.metadata.name())
    });
    let control_plane = existing.get(1).and_then(|it| it.object.as_ref());
    let concurrency = match cluster.metadata.annotation(annotation::UPGRADE_CONCURRENCY) {
        Some(text) => (text.parse().ok().filter(|count| *count > 0)).ok_or_else(|| {
            format!("Annotation {} must be a number above 0", annotation::UPGRADE_CONCURRENCY)
        })?,
        None => 1,
    };
    let mut annotations = cluster.metadata.annotations.iter().flatten().map(|(key, _)| key.as_str());
    let mut situation = Situation {
        target: &topology.version,
        offered: &class.spec.kubernetes_versions,
        control_plane: control_plane.map(|found| of_control_plane(found, machines)).transpose()?,
        workers: of_workers(roles, topology, held, machines)?,
        concurrency,
        hook: annotations.find(|key| key.starts_with(HOOK_PREFIX)),
        hold: undecodable.clone().map(|cause| (UNREADABLE, cause)),
        is_unchecked: cluster.metadata.annotation(annotation::SKIP_VERSION_CHECK) == Some("true"),
    };
    if situation.hold.is_none() && situation.is_upgrade_due() {
        let cause = hooks::upgrade_hook(view, cluster, &topology.version).await;
        situation.hold = cause.map(|cause| (upgrade::HOOK_BLOCKING, cause));
    }
    let mut course = situation.course()?;
    if course.notes.is_empty() {
        course.notes.extend(undecodable.map(|cause| (UNREADABLE, cause)));
    }
    if pace == Pace::Outcome {
        if let Some(group) = situation.deferred_group_in_the_way() {
            let target = &topology.version;
            return Err(format!(
                "The upgrade to {target} stops on the way, while {} is deferred",
                group.title
            )
            .into());
        }
        let whole = |given: Option<String>, own: Option<&String>, plan: &mut Vec<String>| {
            if let Some(step) =
                given.filter(|given| own.is_some_and(|own| own != given) && plan.first() != Some(given))
            {
                plan.insert(0, step);
            }
        };
        let own = situation.control_plane.as_ref().map(|it| &it.version);
        whole(course.control_plane.replace(topology.version.clone()), own, &mut course.control_plane_plan);
        for (group, given) in situation.workers.iter().zip(&mut course.workers) {
            let is_left =
                group.is_deferred && group.version.as_ref().is_some_and(|own| *own != topology.version);
            let next = std::mem::replace(given, (!is_left).then(|| topology.version.clone()));
            whole(next, group.version.as_ref(), &mut course.workers_plan);
        }
    }
    Ok(course)
}

/// A provider may report only its oldest version, so its Machines are asked too.
fn of_control_plane(
    found: &ExternalObject<Whole>,
    machines: &[Arc<Machine>],
) -> Result<ControlPlane, String> {
    let provider = ProviderKind { kind: found.kind.clone(), contract: found.contract };
    let fields = provider.read::<contract::ControlPlane>(&found.fields.0)?.fields;
    let members = machines
        .iter()
        .filter(|it| it.metadata.label(label::CONTROL_PLANE).is_some() && it.status.node_ref.is_some());
    let shortfall = shortfall(&fields);
    let version = fields.desired_version.ok_or_else(|| format!("{} has no spec.version", found.title()))?;
    let reported = fields.versions.into_iter().map(|count| {
        if version::is_spelling_of(&count.version, &version) { version.clone() } else { count.version }
    });
    let running = reported.chain(members.filter_map(|machine| machine.spec.version.clone())).collect();
    Ok(ControlPlane { version, running, shortfall })
}

/// With `maxSurge: 0`, the last old member is gone before its replacement is there. Hosted control planes may count no
/// replicas, and the contract's old version leaves out a counter that is 0.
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

fn of_workers(
    roles: &[Role<'_>],
    topology: &Topology,
    held: &Held,
    machines: &[Arc<Machine>],
) -> Result<Vec<Workers>, String> {
    let mut all = Vec::new();
    let (deferred_deployments, deferred_pools) = upgrade::deferred_groups(topology);
    for (role, (group, _)) in roles.iter().filter_map(|role| Some((role, role.workers()?))) {
        let is_pool = matches!(role, Role::Pool(..));
        let deferred = if is_pool { &deferred_pools } else { &deferred_deployments };
        let is_deferred = deferred.contains(group.name.as_str());
        let mut workers = Workers {
            title: role.title(),
            is_pool,
            version: None,
            running: Vec::new(),
            is_upgrading: false,
            is_deferred,
        };
        if is_pool && let Some(pool) = only(&held.pools, label::TOPOLOGY_POOL, &group.name)? {
            workers.version.clone_from(&pool.spec.template.spec.version);
            workers.running = pool.status.versions.iter().map(|count| count.version.clone()).collect();
            // Its own status lags behind a new version, and allows for the suffixes of managed services.
            let is_judged = pool.status.observed_generation == pool.metadata.generation;
            workers.is_upgrading = (!is_judged || pool.status.conditions.is_true(condition::ROLLING_OUT))
                && has_other(&workers, version::is_spelling_of);
            // A pool that is ahead of another has had its turn. That is not over while no host's version is known.
            let is_unknown = workers.running.is_empty() && pool.status.replicas > Some(0);
            workers.is_upgrading |= is_unknown && held.pools.iter().any(|other| is_older(other, pool));
        } else if !is_pool
            && let Some(deployment) = only(&held.deployments, label::TOPOLOGY_DEPLOYMENT, &group.name)?
        {
            workers.version.clone_from(&deployment.spec.set.template.spec.version);
            let own = machines
                .iter()
                .filter(|it| it.metadata.label(label::DEPLOYMENT_NAME) == Some(deployment.metadata.name()));
            workers.running = own.filter_map(|machine| machine.spec.version.clone()).collect();
            workers.is_upgrading = has_other(&workers, upgrade::is_same);
        }
        all.push(workers);
    }
    Ok(all)
}

fn is_older(pool: &MachinePool, other: &MachinePool) -> bool {
    let of = |pool: &MachinePool| pool.spec.template.spec.version.as_deref().and_then(version::parse);
    of(pool).zip(of(other)).is_some_and(|(own, others)| version::is_behind(&own, &others))
}

fn has_other(workers: &Workers, is_same: fn(&str, &str) -> bool) -> bool {
    workers
        .version
        .as_ref()
        .is_some_and(|wanted| workers.running.iter().any(|running| !is_same(running, wanted)))
}
