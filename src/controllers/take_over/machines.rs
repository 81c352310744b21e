//! Finds the Machines that the controllers would replace, remove or remediate.

use capstan_api::conditions::name_some;
use capstan_api::contract::{self, ExternalLookup, ExternalObject};
use capstan_api::names::condition::ROLLING_OUT;
use capstan_api::names::label;
use capstan_api::{MachineDeployment, MachineSet, MetaExt, version};
use capstan_runtime::{View, Wait};
use capstan_workload::WorkloadClusters;

use super::finding::{Direction, Finding, Reason};
use super::hand_back;
use super::objects::ClusterObjects;
use crate::control_plane::{self, ReconciledBy};
use crate::shared::{ClusterApiView, machine_summary, restore};
use crate::{health_check, machine_deployment, machine_set};

pub(super) fn of_workers(objects: &ClusterObjects) -> Vec<Finding> {
    let deployments = objects.deployments.iter().filter(|it| !it.metadata.is_deleting());
    let mut found: Vec<Finding> = deployments.filter_map(|it| of_deployment(objects, it)).collect();
    for set in objects.sets.iter().filter(|set| !set.metadata.is_deleting()) {
        let title = format!("MachineSet {}", set.metadata.name());
        let (count, desired) = (machine_names(objects, set).len(), set.spec.desired_replicas());
        found.extend(scale_down(&title, count, desired));
        // A MachineSet also looks restored if Cluster API has never reconciled it successfully.
        if count < desired && restore::is_restored(&**set) {
            let wait = restore::wait_for(&format!("{} of its {desired} Machines", desired - count));
            found.push(Finding::new(Reason::ObjectMissing, format!("{title}: {wait}")));
        }
    }
    found
}

/// The new manager finishes such an update, but it must have the extension and its feature gates to do so.
pub(super) fn updating(objects: &ClusterObjects, direction: Direction) -> Option<Finding> {
    let names: Vec<&str> =
        objects.active_machines().filter(|it| it.is_updating()).map(|it| it.metadata.name()).collect();
    let remedy = match direction {
        Direction::TakeOver { .. } => "",
        Direction::HandBack => {
            ". Cluster API finishes it only with the feature gates RuntimeSDK and InPlaceUpdates"
        }
    };
    let message = format!("An in-place update is under way in {}{remedy}", name_some("Machine", &names));
    (!names.is_empty()).then(|| Finding::new(Reason::InPlaceUpdate, message))
}

fn machine_names<'a>(objects: &'a ClusterObjects, set: &MachineSet) -> Vec<&'a str> {
    let own = objects.active_machines().filter(|machine| machine_set::claims(set, machine, &objects.sets));
    own.map(|machine| machine.metadata.name()).collect()
}

fn scale_down(title: &str, count: usize, desired: usize) -> Option<Finding> {
    let message = format!("{title} would scale down from {count} to {desired} replicas");
    (count > desired).then(|| Finding::new(Reason::ScaleDown, message))
}

fn of_deployment(objects: &ClusterObjects, deployment: &MachineDeployment) -> Option<Finding> {
    let (title, spec) = (format!("MachineDeployment {}", deployment.metadata.name()), &deployment.spec);
    let mut sets: Vec<&MachineSet> = objects.sets.iter().map(AsRef::as_ref).collect();
    sets.retain(|set| machine_deployment::claims(deployment, set) && !set.metadata.is_deleting());
    let replicas: usize = sets.iter().map(|set| set.spec.desired_replicas()).sum();
    let current = machine_deployment::current_set(deployment, sets.iter().copied(), objects.now);
    if let Some(index) = current {
        sets.remove(index);
    }
    let outdated: Vec<&str> = sets.iter().flat_map(|set| machine_names(objects, set)).collect();
    if outdated.is_empty() || spec.paused == Some(true) || spec.is_on_delete() {
        return scale_down(&title, replicas, spec.set.desired_replicas());
    }
    let causes = sets
        .iter()
        .flat_map(|set| deployment.update_for(set, objects.now).replaced_fields().to_vec())
        .collect();
    Some(rollout(&title, &outdated, causes))
}

fn rollout(title: &str, machines: &[&str], mut causes: Vec<&str>) -> Finding {
    causes.sort_unstable();
    causes.dedup();
    let reason =
        if causes.iter().any(|it| it.ends_with("version")) { Reason::Upgrade } else { Reason::Rollout };
    let causes =
        if causes.is_empty() { "they are in a second MachineSet".to_owned() } else { causes.join(", ") };
    Finding::new(reason, format!("{title} would replace {} ({causes})", name_some("Machine", machines)))
}

/// Checks the control plane and the infrastructure cluster.
pub(super) async fn of_providers(
    view: &View,
    objects: &ClusterObjects,
    direction: Direction,
) -> Result<Vec<Finding>, Wait> {
    let (key, spec) = (objects.cluster.metadata.key(), &objects.cluster.spec);
    let mut found = Vec::new();
    if let Some(reference) = &spec.infrastructure_ref {
        found.extend(require_found(&view.external::<()>(&key.namespace, reference).await?).err());
    }
    let Some(reference) = &spec.control_plane_ref else { return Ok(found) };
    match require_found(&view.external(&key.namespace, reference).await?) {
        Ok(control_plane) => {
            found.extend(rollout_in_progress(control_plane));
            if direction == Direction::HandBack {
                found.extend(hand_back::in_place_only(&reference.kind, &control_plane.metadata));
            }
        }
        Err(finding) => found.push(finding),
    }
    let mut machines = objects.machines.clone();
    machines.retain(|it| !it.metadata.is_deleting() && it.metadata.label(label::CONTROL_PLANE).is_some());
    let reconciled_by =
        if direction == Direction::HandBack { ReconciledBy::ClusterApi } else { ReconciledBy::Capstan };
    if reconciled_by == ReconciledBy::Capstan && !machines.is_empty() {
        let flaw = control_plane::certificate_problem(view, &objects.cluster).await?;
        found.extend(flaw.map(|flaw| Finding::new(Reason::UnusableCertificate, flaw)));
    }
    if let Some(forecast) = control_plane::forecast(view, &objects.cluster, &machines, reconciled_by).await? {
        let title = format!("{} {}", reference.kind, reference.name);
        let (names, causes): (Vec<&str>, Vec<Vec<&str>>) =
            forecast.outdated.iter().map(|(name, causes)| (name.as_str(), causes.clone())).unzip();
        if names.is_empty() {
            found.extend(scale_down(&title, machines.len(), forecast.desired));
        } else {
            found.push(rollout(&title, &names, causes.concat()));
        }
    } else if control_plane::is_built_in_kind(reference) {
        // The control plane may have been deleted since it was read above. That needs a finding, because a check with
        // no findings ends the hold permanently.
        found.push(missing(&reference.kind, &reference.name));
    }
    Ok(found)
}

fn missing(kind: &str, name: &str) -> Finding {
    Finding::new(Reason::ObjectMissing, format!("{kind} {name} does not exist"))
}

fn require_found<R>(lookup: &ExternalLookup<R>) -> Result<&ExternalObject<R>, Finding> {
    match lookup {
        ExternalLookup::Found(found) => Ok(found),
        ExternalLookup::Absent(kind, key) => Err(missing(&kind.name, &key.name)),
        ExternalLookup::Unusable(cause) => Err(Finding::new(Reason::NotChecked, &cause.message)),
    }
}

pub(super) fn rollout_in_progress(control_plane: &ExternalObject<contract::ControlPlane>) -> Option<Finding> {
    let (title, fields) = (control_plane.title(), &control_plane.fields);
    let is_ahead = |desired: &&str| {
        fields.versions.iter().any(|count| version::reported_is_behind(&count.version, desired) == Ok(true))
    };
    match fields
        .desired_version
        .as_deref()
        .filter(is_ahead)
        .and_then(|text| version::parse_tolerant(text).ok())
    {
        Some(desired) => Some(Finding::new(Reason::Upgrade, format!("{title} is upgrading to v{desired}"))),
        None => (control_plane.condition(ROLLING_OUT).filter(|it| it.is_true()))
            .map(|_| Finding::new(Reason::Rollout, format!("{title} is replacing its Machines"))),
    }
}

/// Finds the Machines that would be remediated. A MachineHealthCheck's limits are ignored, because they only delay a
/// remediation.
pub(super) async fn unhealthy(
    view: &View,
    workloads: &WorkloadClusters,
    objects: &ClusterObjects,
) -> Result<Vec<Finding>, Wait> {
    let remediation = |names: &[&str], why: &str| {
        Finding::new(
            Reason::Remediation,
            format!("{} would be remediated: {why}", name_some("Machine", names)),
        )
    };
    let mut marked: Vec<&str> = objects
        .active_machines()
        .filter(|it| machine_summary::needs_remediation(it))
        .map(|it| it.metadata.name())
        .collect();
    let mut found = Vec::new();
    match health_check::failing_checks(view, workloads, &objects.cluster, objects.active_machines().collect())
        .await?
    {
        Ok(failing) => {
            for (check, names) in failing {
                marked.retain(|name| !names.contains(name));
                found.push(remediation(&names, &format!("MachineHealthCheck {check} is not met")));
            }
        }
        Err(outage) => found.push(Finding::unreachable(&outage)),
    }
    found.extend((!marked.is_empty()).then(|| remediation(&marked, "a health check has asked for it")));
    Ok(found)
}
