//! The init lock, which lets exactly one Machine of a cluster run `kubeadm init`. It has upstream's form.

use capstan_api::names::label;
use capstan_api::{Cluster, Key, Machine, MetaExt, Owner, Resource};
use capstan_runtime::{Precondition, Write};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use super::plan::{Obstacle, Snapshot};
use crate::shared::owners;

const ENTRY: &str = "lock-information";

pub fn key(cluster: &Cluster) -> Key {
    cluster.metadata.key().sibling(format!("{}-lock", cluster.metadata.name()))
}

/// The writes that take the lock. They fail if another Machine is quicker, and so stop the writes after them.
pub fn acquire(snapshot: &Snapshot) -> Result<Vec<Write>, Obstacle> {
    let Snapshot { consumer, cluster, sources, .. } = snapshot;
    let others = || sources.machines.iter().filter(|machine| machine.metadata.name() != consumer.name);
    let behind = |name: &str| {
        Obstacle::ControlPlane(format!("Waiting for Machine {name} to initialize the control plane"))
    };

    // After a restore the lock and the Cluster's status may both be missing, though the cluster runs.
    let has_booted = |machine: &Machine| {
        machine.metadata.label(label::CONTROL_PLANE).is_some()
            && machine.spec.bootstrap.data_secret_name.as_ref().is_some_and(|name| !name.is_empty())
    };
    if let Some(first) = others().find(|machine| has_booted(machine)) {
        return Err(behind(first.metadata.name()));
    }

    let take = Write::create(&held_by(cluster, &consumer.name));
    let Some(lock) = &sources.lock else { return Ok(vec![take]) };
    match holder(lock) {
        None => Err(Obstacle::ControlPlane(format!(
            "ConfigMap {} is not an init lock; rename or delete it",
            lock.metadata.name()
        ))),
        Some(holder) if holder == consumer.name => Ok(Vec::new()),
        Some(holder) if others().any(|machine| machine.metadata.name() == holder) => Err(behind(&holder)),
        Some(gone) => {
            let confirm = Precondition::absent(&Machine::KIND, key(cluster).sibling(gone));
            Ok(Write::all_requiring([confirm], release(snapshot).into_iter().chain([take])))
        }
    }
}

pub fn release(snapshot: &Snapshot) -> Option<Write> {
    let lock = snapshot.sources.lock.as_ref().filter(|lock| holder(lock).is_some())?;
    Write::delete(&ConfigMap::KIND, &lock.metadata)
}

pub fn update_owner(snapshot: &Snapshot) -> Option<Write> {
    owners::version_update(&ConfigMap::KIND, snapshot.lock_metadata.as_ref()?)
}

pub fn held_by(cluster: &Cluster, machine: &str) -> ConfigMap {
    let data = [(ENTRY.to_owned(), json!({"machineName": machine}).to_string())].into();
    let metadata = super::data::metadata(key(cluster), cluster, &Owner::of(cluster));
    ConfigMap { metadata, data: Some(data), ..Default::default() }
}

fn holder(lock: &ConfigMap) -> Option<String> {
    let information: Value = serde_json::from_str(lock.data.as_ref()?.get(ENTRY)?).ok()?;
    information["machineName"].as_str().filter(|name| !name.is_empty()).map(str::to_owned)
}
