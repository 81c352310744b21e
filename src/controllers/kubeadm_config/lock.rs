//! The init lock, which lets exactly one Machine of a cluster run `kubeadm init`. It is a ConfigMap in the same format
//! as upstream's.

use capstan_api::names::label;
use capstan_api::{Cluster, Key, Machine, MetaExt, Owner, Resource};
use capstan_runtime::{Precondition, Write};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use super::error::BootstrapDataError;
use super::observed::Observed;
use crate::shared::metadata;
use crate::shared::owners;

const ENTRY: &str = "lock-information";

pub fn key(cluster: &Cluster) -> Key {
    cluster.metadata.key().sibling(format!("{}-lock", cluster.metadata.name()))
}

/// The writes that take the lock. If another Machine takes it first, they fail, and so stop the writes after them.
pub fn acquire(observed: &Observed) -> Result<Vec<Write>, BootstrapDataError> {
    let Observed { config_owner, cluster, sources, .. } = observed;
    let others = || sources.machines.iter().filter(|machine| machine.metadata.name() != config_owner.name);
    let wait_for = |name: &str| {
        BootstrapDataError::ControlPlane(format!(
            "Waiting for Machine {name} to initialize the control plane"
        ))
    };

    // After a restore, the lock and the Cluster's status may both be missing even though the cluster is running. So
    // another control plane Machine that has bootstrap data also counts as having the lock.
    let has_bootstrap_data = |machine: &Machine| {
        machine.metadata.label(label::CONTROL_PLANE).is_some()
            && machine.spec.bootstrap.data_secret_name.as_ref().is_some_and(|name| !name.is_empty())
    };
    if let Some(first) = others().find(|machine| has_bootstrap_data(machine)) {
        return Err(wait_for(first.metadata.name()));
    }

    let take = Write::create(&config_map_for(cluster, &config_owner.name));
    let Some(lock) = &sources.lock else { return Ok(vec![take]) };
    match holder(lock) {
        None => Err(BootstrapDataError::ControlPlane(format!(
            "ConfigMap {} is not an init lock; rename or delete it",
            lock.metadata.name()
        ))),
        Some(holder) if holder == config_owner.name => Ok(Vec::new()),
        Some(holder) if others().any(|machine| machine.metadata.name() == holder) => Err(wait_for(&holder)),
        Some(deleted_machine) => {
            let confirm = Precondition::absent(&Machine::KIND, key(cluster).sibling(deleted_machine));
            Ok(Write::all_requiring([confirm], release(observed).into_iter().chain([take])))
        }
    }
}

pub fn release(observed: &Observed) -> Option<Write> {
    let lock = observed.sources.lock.as_ref().filter(|lock| holder(lock).is_some())?;
    Write::delete(&ConfigMap::KIND, &lock.metadata)
}

pub fn update_owner_reference_versions(observed: &Observed) -> Option<Write> {
    owners::version_update(&ConfigMap::KIND, observed.lock_metadata.as_ref()?)
}

pub fn config_map_for(cluster: &Cluster, machine: &str) -> ConfigMap {
    let data = [(ENTRY.to_owned(), json!({"machineName": machine}).to_string())].into();
    let metadata = metadata::in_cluster(cluster, &key(cluster).name, &Owner::of(cluster));
    ConfigMap { metadata, data: Some(data), ..Default::default() }
}

/// The name of the Machine that has the lock. `None` if the ConfigMap is not an init lock.
fn holder(lock: &ConfigMap) -> Option<String> {
    let information: Value = serde_json::from_str(lock.data.as_ref()?.get(ENTRY)?).ok()?;
    information["machineName"].as_str().filter(|name| !name.is_empty()).map(str::to_owned)
}
