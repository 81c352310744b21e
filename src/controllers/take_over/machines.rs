//! The Machines that the planners would replace, remove or repair.

use capstan_api::conditions::name_some;
use capstan_api::contract::{self, ExternalLookup, ExternalObject};
use capstan_api::names::condition::ROLLING_OUT;
use capstan_api::names::label;
use capstan_api::{MachineDeployment, MachineSet, MetaExt, version};
use capstan_runtime::{View, Wait};
use capstan_workload::WorkloadClusters;

use super::{Direction, Estate, Finding, Reason};
use crate::control_plane::{self, Keeper};
use crate::shared::{ClusterApiView, machine_summary, restore};
use crate::{health_check, machine_deployment, machine_set};

pub(super) fn of_workers(estate: &Estate) -> Vec<Finding> {
    let deployments = estate.deployments.iter().filter(|it| !it.metadata.is_deleting());
    let mut found: Vec<Finding> = deployments.filter_map(|it| of_deployment(estate, it)).collect();
    for set in estate.sets.iter().filter(|set| !set.metadata.is_deleting()) {
        let title = format!("MachineSet {}", set.metadata.name());
        let (count, desired) = (members(estate, set).len(), set.spec.desired_replicas());
        found.extend(surplus(&title, count, desired));
        // Cluster API also leaves a set so, if no pass over it has ever succeeded.
        if count < desired && restore::is_restored(&**set) {
            let wait = restore::wait_for(&format!("{} of its {desired} Machines", desired - count));
            found.push(Finding::new(Reason::ObjectMissing, format!("{title}: {wait}")));
        }
    }
    found
}

fn members<'a>(estate: &'a Estate, set: &MachineSet) -> Vec<&'a str> {
    let own = estate.staying().filter(|machine| machine_set::claims(set, machine, &estate.sets));
    own.map(|machine| machine.metadata.name()).collect()
}

fn surplus(title: &str, count: usize, desired: usize) -> Option<Finding> {
    let message = format!("{title} would scale down from {count} to {desired} replicas");
    (count > desired).then(|| Finding::new(Reason::ScaleDown, message))
}

fn of_deployment(estate: &Estate, deployment: &MachineDeployment) -> Option<Finding> {
    let (title, spec) = (format!("MachineDeployment {}", deployment.metadata.name()), &deployment.spec);
    let mut sets: Vec<&MachineSet> = estate.sets.iter().map(AsRef::as_ref).collect();
    sets.retain(|set| machine_deployment::claims(deployment, set) && !set.metadata.is_deleting());
    let replicas: usize = sets.iter().map(|set| set.spec.desired_replicas()).sum();
    let current = machine_deployment::current_set(deployment, sets.iter().copied(), estate.now);
    current.map(|index| sets.remove(index));
    let outdated: Vec<&str> = sets.iter().flat_map(|set| members(estate, set)).collect();
    if outdated.is_empty() || spec.paused == Some(true) || spec.is_on_delete() {
        return surplus(&title, replicas, spec.set.desired_replicas());
    }
    let causes = sets
        .iter()
        .flat_map(|set| deployment.update_for(set, estate.now).replaced_fields().to_vec())
        .collect();
    Some(rollout(&title, &outdated, causes))
}

fn rollout(title: &str, machines: &[&str], mut causes: Vec<&str>) -> Finding {
    causes.sort_unstable();
    causes.dedup();
    let reason =
        if causes.iter().any(|it| it.ends_with("version")) { Reason::Upgrade } else { Reason::Rollout };
    let causes = if causes.is_empty() { "they are in a second set".to_owned() } else { causes.join(", ") };
    Finding::new(reason, format!("{title} would replace {} ({causes})", name_some("Machine", machines)))
}

/// The control plane, and the infrastructure that it stands on.
pub(super) async fn of_providers(
    view: &View,
    estate: &Estate,
    direction: Direction,
) -> Result<Vec<Finding>, Wait> {
    let (key, spec) = (estate.cluster.metadata.key(), &estate.cluster.spec);
    let mut found = Vec::new();
    if let Some(reference) = &spec.infrastructure_ref {
        found.extend(present(&view.external::<()>(&key.namespace, reference).await?).err());
    }
    let Some(reference) = &spec.control_plane_ref else { return Ok(found) };
    found.extend(present(&view.external(&key.namespace, reference).await?).map_or_else(Some, in_flight));
    let mut machines = estate.machines.clone();
    machines.retain(|it| !it.metadata.is_deleting() && it.metadata.label(label::CONTROL_PLANE).is_some());
    let keeper = if direction == Direction::HandBack { Keeper::ClusterApi } else { Keeper::Capstan };
    if keeper == Keeper::Capstan && !machines.is_empty() {
        let flaw = control_plane::certificate_flaw(view, &estate.cluster).await?;
        found.extend(flaw.map(|flaw| Finding::new(Reason::UnusableCertificate, flaw)));
    }
    if let Some(forecast) = control_plane::forecast(view, &estate.cluster, &machines, keeper).await? {
        let title = format!("{} {}", reference.kind, reference.name);
        let (names, causes): (Vec<&str>, Vec<Vec<&str>>) =
            forecast.outdated.iter().map(|(name, causes)| (name.as_str(), causes.clone())).unzip();
        found.extend(match names.is_empty() {
            true => surplus(&title, machines.len(), forecast.desired),
            false => Some(rollout(&title, &names, causes.concat())),
        });
    } else if control_plane::has_face(reference) {
        // It may have gone since it was first read, and no finding would end the hold for good.
        found.push(missing(&reference.kind, &reference.name));
    }
    Ok(found)
}

fn missing(kind: &str, name: &str) -> Finding {
    Finding::new(Reason::ObjectMissing, format!("{kind} {name} does not exist"))
}

fn present<R>(referent: &ExternalLookup<R>) -> Result<&ExternalObject<R>, Finding> {
    match referent {
        ExternalLookup::Found(found) => Ok(found),
        ExternalLookup::Absent(kind, key) => Err(missing(&kind.name, &key.name)),
        ExternalLookup::Unusable(cause) => Err(Finding::new(Reason::NotChecked, &cause.message)),
    }
}

pub(super) fn in_flight(control_plane: &ExternalObject<contract::ControlPlane>) -> Option<Finding> {
    let (title, fields) = (control_plane.title(), &control_plane.fields);
    let is_ahead = |desired: &&str| {
        fields.versions.iter().any(|count| version::lags(&count.version, desired) == Ok(true))
    };
    match fields.desired_version.as_deref().filter(is_ahead).and_then(|text| version::read(text).ok()) {
        Some(desired) => Some(Finding::new(Reason::Upgrade, format!("{title} is upgrading to v{desired}"))),
        None => (control_plane.condition(ROLLING_OUT).filter(|it| it.is_true()))
            .map(|_| Finding::new(Reason::Rollout, format!("{title} is replacing its Machines"))),
    }
}

/// A health check's limits are left out, since they only put a repair off.
pub(super) async fn unhealthy(
    view: &View,
    workloads: &WorkloadClusters,
    estate: &Estate,
) -> Result<Vec<Finding>, Wait> {
    let repair = |names: &[&str], why: &str| {
        Finding::new(
            Reason::Remediation,
            format!("{} would be remediated: {why}", name_some("Machine", names)),
        )
    };
    let mut marked: Vec<&str> = estate
        .staying()
        .filter(|it| machine_summary::needs_remediation(it))
        .map(|it| it.metadata.name())
        .collect();
    let mut found = Vec::new();
    match health_check::failing(view, workloads, &estate.cluster, estate.staying().collect()).await? {
        Ok(failing) => {
            for (check, names) in failing {
                marked.retain(|name| !names.contains(name));
                found.push(repair(&names, &format!("MachineHealthCheck {check} is not met")));
            }
        }
        Err(outage) => found.push(Finding::unreachable(&outage)),
    }
    found.extend((!marked.is_empty()).then(|| repair(&marked, "a health check has asked for it")));
    Ok(found)
}
