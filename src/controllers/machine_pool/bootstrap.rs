//! Manages a MachinePool's bootstrap object. Several pools may share one: all of them own it, one is its controller,
//! and the last to be deleted deletes it.

use capstan_api::contract::{BootstrapConfig, ExternalObject};
use capstan_api::names::label;
use capstan_api::{MachinePool, MetaExt, Owner, OwnerReference, Resource};
use capstan_runtime::{Plan, Write};

use super::Observed;
use crate::shared::external;

fn found(observed: &Observed) -> Option<&ExternalObject<BootstrapConfig>> {
    observed.bootstrap.as_ref()?.found()
}

pub(super) fn adopt(observed: &Observed) -> Option<Write> {
    let (pool, found) = (&*observed.pool, found(observed)?);
    // Only the controlling pool sets the cluster label. Otherwise pools of two clusters would overwrite it in turn for
    // ever.
    let has_other_controller =
        found.metadata.controller().is_some_and(|other| !Owner::of(pool).is_named_by(other));
    let cluster = found.metadata.label(label::CLUSTER_NAME).filter(|_| has_other_controller);
    external::adopt(found, cluster.unwrap_or(&pool.spec.cluster_name), |metadata| {
        external::own(pool, metadata)
    })
}

/// Copies the data Secret's name into the pool. Unlike a Machine, a pool takes a new name when the bootstrap provider
/// changes it, because hosts that start later need the new data.
pub(super) fn copy_data_secret_name(observed: &Observed, pool: &mut MachinePool) {
    let secret = &mut pool.spec.template.spec.bootstrap.data_secret_name;
    if let Some(name) = found(observed).and_then(|found| found.fields.data_secret_name.as_ref()) {
        *secret = Some(name.clone());
    }
    if secret.is_some() {
        pool.status.initialization.bootstrap_data_secret_created = Some(true);
    }
}

/// Removes the pool's owner reference if others still use the bootstrap object, and otherwise deletes the object. Until
/// it is gone, returns a message that says what the pool is waiting for.
pub(super) fn release(observed: &Observed, plan: &mut Plan<MachinePool>) -> Option<String> {
    let pool = &*observed.pool;
    if let Some(found) = found(observed) {
        let mut desired = found.metadata.clone();
        let this_pool = Owner::of(pool);
        desired.owner_references.get_or_insert_default().retain(|owner| !this_pool.is_named_by(owner));
        // A pool that is paused or new may use the object without owning it yet, so it is made an owner here.
        let config = |pool: &MachinePool| pool.spec.template.spec.bootstrap.config_ref.clone();
        for other in &observed.cluster_pools {
            if !other.metadata.is_deleting() && config(other) == config(pool) {
                external::own(&**other, &mut desired);
            }
        }
        // The edit requires the object's resource version. So if two pools are deleted at once, one edit fails, and
        // that pool then sees that it is the last.
        let is_user =
            |owner: &OwnerReference| MachinePool::KIND.is_kind_of(owner) || owner.controller == Some(true);
        if desired.owners().iter().any(is_user) {
            plan.write(Write::edit_metadata(&found.kind, &found.metadata, &desired));
            return None;
        }
    }
    // A provider may ignore the deletion of an object that has no owner, so the object is adopted first.
    plan.write(adopt(observed));
    external::remove(plan, observed.bootstrap.as_ref())
}
