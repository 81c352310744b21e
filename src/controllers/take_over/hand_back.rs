//! What Capstan has begun or recorded, and Cluster API would not finish or heed.

use capstan_api::conditions::{Conditions, name_some};
use capstan_api::contract::ExternalLookup;
use capstan_api::names::condition::{BLOCKED, FIELD_CONFLICT};
use capstan_api::names::{annotation, label};
use capstan_api::{Machine, MetaExt, ObjectMeta};
use capstan_runtime::{View, Wait};

use super::{Estate, Finding, Reason};
use crate::machine_deployment;
use crate::shared::ClusterApiView;
use crate::shared::restore::RESTORING;

pub(super) fn leftovers(estate: &Estate) -> Vec<Finding> {
    let (cluster, mut messages) = (&estate.cluster, Vec::new());
    for (key, _) in cluster.metadata.annotations.iter().flatten() {
        if key == annotation::OUTAGE {
            messages
                .push("Repairs are held back after an outage, and Cluster API would start them".to_owned());
        } else if key.starts_with(annotation::OWN_PREFIX) {
            messages.push(format!("Cluster API would pass annotation {key} to a class's patches: remove it"));
        }
    }
    if cluster.status.conditions.is_true(FIELD_CONFLICT) {
        messages.push("Cluster API would not back off from the fields in condition FieldConflict".to_owned());
    }
    let hooked = estate.machines.iter().filter(|it| it.metadata.annotation(annotation::ETCD_HOOK).is_some());
    let hooked: Vec<&str> = hooked.map(|it| it.metadata.name()).collect();
    if !hooked.is_empty() {
        let (hook, machines) = (annotation::ETCD_HOOK, name_some("Machine", &hooked));
        messages.push(format!("Nothing would take the hook {hook} off {machines}"));
    }

    let groups: Vec<(&str, &ObjectMeta, &Conditions)> =
        (estate.deployments.iter().map(|it| ("MachineDeployment", &it.metadata, &it.status.conditions)))
            .chain(estate.sets.iter().map(|it| ("MachineSet", &it.metadata, &it.status.conditions)))
            .chain(estate.pools.iter().map(|it| ("MachinePool", &it.metadata, &it.status.conditions)))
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
    // A set that was made as `rollout.after` came can be dated just before it. Only Capstan knows better.
    for deployment in &estate.deployments {
        let Some(after) = deployment.rollout_due(estate.now) else { continue };
        let early = estate.sets.iter().filter(|set| {
            machine_deployment::claims(deployment, set)
                && !deployment.update_for(set, estate.now).needs_replacement()
                && set.metadata.creation_timestamp.as_ref().is_some_and(|created| created.0 < after)
        });
        messages.extend(early.map(|set| {
            format!(
                "Cluster API would replace MachineSet {} again: remove rollout.after",
                set.metadata.name()
            )
        }));
    }
    messages.into_iter().map(|message| Finding::new(Reason::Leftover, message)).collect()
}

/// Capstan makes a Machine before its parts, and Cluster API the other way round.
pub(super) async fn unfinished(view: &View, estate: &Estate) -> Result<Vec<Finding>, Wait> {
    let starting =
        estate.staying().filter(|it| it.spec.provider_id.is_none() && it.metadata.controller().is_some());
    let mut found = Vec::new();
    for Machine { metadata, spec, .. } in starting.collect::<Vec<_>>() {
        for part in [Some(&spec.infrastructure_ref), spec.bootstrap.config_ref.as_ref()].into_iter().flatten()
        {
            if let ExternalLookup::Absent(..) = view.external::<()>(&metadata.key().namespace, part).await? {
                let (name, kind) = (metadata.name(), &part.kind);
                let message = format!("Machine {name} lacks its {kind}, which Cluster API would not make");
                found.push(Finding::new(Reason::Leftover, message));
            }
        }
    }
    Ok(found)
}
