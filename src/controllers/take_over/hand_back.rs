//! Checks for a hand-back to Cluster API: finds work that Capstan has started and Cluster API would not finish, and
//! state that Cluster API would ignore.

use capstan_api::conditions::{Conditions, name_some};
use capstan_api::contract::ExternalLookup;
use capstan_api::fleet::{CertificateRotation, RotationStage};
use capstan_api::names::condition::{BLOCKED, FIELD_CONFLICT};
use capstan_api::names::{annotation, label};
use capstan_api::{Cluster, Key, Machine, MetaExt, ObjectMeta};
use capstan_runtime::{View, Wait};

use super::finding::{Finding, Reason};
use super::objects::ClusterObjects;
use crate::shared::restore::RESTORING;
use crate::shared::restrictions::{Restrictions, is_installed};
use crate::shared::{ClusterApiView, etcd_restore};
use crate::{etcd_snapshot, machine_deployment};

pub(super) fn leftovers(objects: &ClusterObjects) -> Vec<Finding> {
    let (cluster, mut messages) = (&objects.cluster, Vec::new());
    for (key, _) in cluster.metadata.annotations.iter().flatten() {
        if key == annotation::OUTAGE {
            messages
                .push("Remediation is suspended after an outage, and Cluster API would start it".to_owned());
        } else if key.starts_with(annotation::OWN_PREFIX) {
            messages.push(format!("Cluster API would pass annotation {key} to a class's patches: remove it"));
        }
    }
    if let Some(hooks) =
        cluster.metadata.annotation(annotation::PENDING_HOOKS).filter(|hooks| !hooks.is_empty())
    {
        messages.push(format!(
            "Cluster API calls the pending hooks only with the feature gate RuntimeSDK: {hooks}"
        ));
    }
    if cluster.status.conditions.is_true(FIELD_CONFLICT) {
        messages.push("Cluster API would not back off from the fields in condition FieldConflict".to_owned());
    }
    let with_hook =
        objects.machines.iter().filter(|it| it.metadata.annotation(annotation::ETCD_HOOK).is_some());
    let with_hook: Vec<&str> = with_hook.map(|it| it.metadata.name()).collect();
    if !with_hook.is_empty() {
        let (hook, machines) = (annotation::ETCD_HOOK, name_some("Machine", &with_hook));
        messages.push(format!("Nothing would remove the hook {hook} from {machines}"));
    }

    let groups: Vec<(&str, &ObjectMeta, &Conditions)> =
        (objects.deployments.iter().map(|it| ("MachineDeployment", &it.metadata, &it.status.conditions)))
            .chain(objects.sets.iter().map(|it| ("MachineSet", &it.metadata, &it.status.conditions)))
            .chain(objects.pools.iter().map(|it| ("MachinePool", &it.metadata, &it.status.conditions)))
            .collect();
    for (kind, metadata, conditions) in groups {
        let name = metadata.name();
        if conditions.state(BLOCKED).reason == RESTORING {
            messages
                .push(format!("{kind} {name} waits for the rest of a restore, and Cluster API would not"));
        } else if metadata.is_deleting() && metadata.label(label::TOPOLOGY_OWNED).is_some() {
            messages
                .push(format!("{kind} {name} is being deleted, and Cluster API would leave its templates"));
        }
    }
    // A MachineSet that was created just as `rollout.after` passed can have an earlier creation timestamp. Capstan
    // knows that the set is up to date, but Cluster API would replace it.
    for deployment in &objects.deployments {
        let Some(after) = deployment.rollout_due(objects.now) else { continue };
        let early = objects.sets.iter().filter(|set| {
            machine_deployment::claims(deployment, set)
                && !deployment.update_for(set, objects.now).needs_replacement()
                && set.metadata.creation_timestamp.as_ref().is_some_and(|created| created.0 < after)
        });
        messages.extend(early.map(|set| {
            format!(
                "Cluster API would replace MachineSet {} again: remove rollout.after",
                set.metadata.name()
            )
        }));
    }
    let in_place_only =
        objects.deployments.iter().filter_map(|it| in_place_only("MachineDeployment", &it.metadata));
    messages.into_iter().map(|message| Finding::new(Reason::Leftover, message)).chain(in_place_only).collect()
}

/// Cluster API knows neither FleetPolicies nor RolloutPlans. The other checks name the rollouts that it would start at once.
pub(super) fn lapsing_restrictions(restrictions: &Restrictions) -> Vec<Finding> {
    let policies = restrictions.policy.names.iter().map(|name| format!("FleetPolicy {name}"));
    let plan = restrictions.plan.iter().map(|plan| format!("RolloutPlan {}", plan.metadata.key()));
    let ignored = policies
        .chain(plan)
        .map(|title| Finding::new(Reason::Leftover, format!("Cluster API would ignore {title}")));
    let unreadable = restrictions
        .unreadable
        .as_ref()
        .map(|wait| &wait.message)
        .or(restrictions.policy.unreadable.as_ref());
    ignored.chain(unreadable.map(|cause| Finding::new(Reason::NotChecked, cause))).collect()
}

/// Without Capstan, the cluster's backups would stop, and nothing would say so.
pub(super) async fn lapsing_snapshots(view: &View, cluster: &Cluster) -> Result<Option<Finding>, Wait> {
    if etcd_snapshot::is_unsupported(cluster) {
        return Ok(None);
    }
    Ok(etcd_snapshot::policy_of(view, cluster).await?.map(|policy| {
        let name = policy.metadata.name();
        Finding::new(
            Reason::Leftover,
            format!("Cluster API would take no snapshots under EtcdSnapshotPolicy {name}"),
        )
    }))
}

/// Nothing would finish an EtcdRestore or a CertificateRotation, or hold back remediation for one.
pub(super) async fn unfinished_requests(view: &View, cluster: &Key) -> Result<Vec<Finding>, Wait> {
    let mut titles = Vec::new();
    if let Some(restore) = etcd_restore::current(view, cluster).await?.filter(|it| !it.is_finished()) {
        titles.push(format!("EtcdRestore {}", restore.metadata.name()));
    }
    if is_installed::<CertificateRotation>(view).await?
        && let Some(rotation) = view.get::<CertificateRotation>(cluster).await?
        && !rotation.status.stage.is_some_and(RotationStage::is_final)
    {
        titles.push(format!("CertificateRotation {}", cluster.name));
    }
    let finding =
        |title: String| Finding::new(Reason::Leftover, format!("Cluster API would not finish {title}"));
    Ok(titles.into_iter().map(finding).collect())
}

/// Cluster API would replace the Machines that this annotation protects.
pub(super) fn in_place_only(kind: &str, metadata: &ObjectMeta) -> Option<Finding> {
    let key = annotation::IN_PLACE_ONLY;
    metadata.annotation(key)?;
    let message = format!("Cluster API would ignore annotation {key} on {kind} {}", metadata.name());
    Some(Finding::new(Reason::Leftover, message))
}

/// Finds Machines whose infrastructure or bootstrap object does not exist yet. Capstan creates a Machine before those
/// objects. Cluster API creates them first, so it would never create them for an existing Machine.
pub(super) async fn unfinished(view: &View, objects: &ClusterObjects) -> Result<Vec<Finding>, Wait> {
    let starting = objects
        .active_machines()
        .filter(|it| it.spec.provider_id.is_none() && it.metadata.controller().is_some());
    let mut found = Vec::new();
    for Machine { metadata, spec, .. } in starting.collect::<Vec<_>>() {
        for reference in
            [Some(&spec.infrastructure_ref), spec.bootstrap.config_ref.as_ref()].into_iter().flatten()
        {
            if let ExternalLookup::Absent(..) =
                view.external::<()>(&metadata.key().namespace, reference).await?
            {
                let (name, kind) = (metadata.name(), &reference.kind);
                let message = format!("Machine {name} lacks its {kind}, which Cluster API would not make");
                found.push(Finding::new(Reason::Leftover, message));
            }
        }
    }
    Ok(found)
}
