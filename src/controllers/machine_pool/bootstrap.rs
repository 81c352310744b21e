//! The bootstrap object, which several pools may share: all own it, one controls it, and the last deletes it.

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
    // The label is the controller's to set, or pools of two clusters would overwrite each other for ever.
    let is_anothers = found.metadata.controller().is_some_and(|other| !Owner::of(pool).is_named_by(other));
    let cluster = found.metadata.label(label::CLUSTER_NAME).filter(|_| is_anothers);
    external::adopt(found, cluster.unwrap_or(&pool.spec.cluster_name), |part| external::own(pool, part))
}

/// Unlike a Machine, a pool follows the provider to a new Secret: hosts that it starts later need the new data.
pub(super) fn follow(observed: &Observed, pool: &mut MachinePool) {
    let secret = &mut pool.spec.template.spec.bootstrap.data_secret_name;
    if let Some(name) = found(observed).and_then(|found| found.fields.data_secret_name.as_ref()) {
        *secret = Some(name.clone());
    }
    if secret.is_some() {
        pool.status.initialization.bootstrap_data_secret_created = Some(true);
    }
}

/// Leaves the object to its other users, or else deletes it. Until it is gone, returns what the wait is for.
pub(super) fn release(observed: &Observed, plan: &mut Plan<MachinePool>) -> Option<String> {
    let pool = &*observed.pool;
    if let Some(found) = found(observed) {
        let mut wanted = found.metadata.clone();
        let this = Owner::of(pool);
        wanted.owner_references.get_or_insert_default().retain(|owner| !this.is_named_by(owner));
        // A pool that is paused, or new, uses the object without owning it yet.
        let config = |pool: &MachinePool| pool.spec.template.spec.bootstrap.config_ref.clone();
        for other in &observed.cluster_pools {
            if !other.metadata.is_deleting() && config(other) == config(pool) {
                external::own(&**other, &mut wanted);
            }
        }
        // The edit is guarded by the object's version, so of two pools that leave at once, one sees that it is last.
        let is_user =
            |owner: &OwnerReference| MachinePool::KIND.is_kind_of(owner) || owner.controller == Some(true);
        if wanted.owners().iter().any(is_user) {
            plan.write(Write::edit_metadata(&found.kind, &found.metadata, &wanted));
            return None;
        }
    }
    // A provider may do nothing about the deletion of an object that has no owner.
    plan.write(adopt(observed));
    external::remove(plan, observed.bootstrap.as_ref())
}
