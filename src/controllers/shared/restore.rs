//! Keeps a restored parent from replacing children that are still to be restored.
//!
//! A parent gets its first status before its finalizer, and a restore brings back the finalizer without the status.
//! So one that has a finalizer and no `observedGeneration` has had an earlier life. It gets none until its children
//! are back, which is what carries the wait through a restart.

use capstan_api::conditions::{ConditionState, Conditions, ObservedAt};
use capstan_api::names::{annotation, condition, finalizer};
use capstan_api::{
    ControlPlane, KubeadmControlPlane, MachineDeployment, MachinePool, MachineSet, MetaExt, Resource,
    Timestamp,
};
use capstan_runtime::{Plan, Wait, WaitingFor};

/// The reason of the ReconcileBlocked condition.
pub const RESTORING: &str = "Restoring";

pub trait Parent: Resource {
    const FINALIZER: &'static str;

    fn observed_generation(&self) -> Option<i64>;
    fn status_mut(&mut self) -> (&mut Conditions, &mut Option<i64>);
}

macro_rules! parent {
    ($type:ident, $finalizer:ident) => {
        impl Parent for $type {
            const FINALIZER: &'static str = finalizer::$finalizer;

            fn observed_generation(&self) -> Option<i64> {
                self.status.observed_generation
            }

            fn status_mut(&mut self) -> (&mut Conditions, &mut Option<i64>) {
                (&mut self.status.conditions, &mut self.status.observed_generation)
            }
        }
    };
}

parent!(ControlPlane, CONTROL_PLANE);
parent!(KubeadmControlPlane, KUBEADM_CONTROL_PLANE);
parent!(MachineDeployment, MACHINE_DEPLOYMENT);
parent!(MachinePool, MACHINE_POOL);
parent!(MachineSet, MACHINE_SET);

/// Whether it is yet to find its children again, and its user has not told it to go on without them.
pub fn is_restored<K: Parent>(parent: &K) -> bool {
    is_restored_with(parent, K::FINALIZER)
}

/// The same, for an object that stands in for one of another kind.
pub fn is_restored_with<K: Parent>(parent: &K, finalizer: &str) -> bool {
    let metadata = parent.meta();
    metadata.has_finalizer(finalizer)
        && parent.observed_generation().is_none()
        && !metadata.is_deleting()
        && metadata.annotation(annotation::RELEASE_HOLD) != Some("true")
}

pub fn wait_for(missing: &str) -> Wait {
    let remedy = format!("To go on without, annotate this with {}=true", annotation::RELEASE_HOLD);
    Wait::new(WaitingFor::Restore, format!("This was restored, and waits for {missing}. {remedy}"))
}

/// The last step of a parent's plan.
pub fn report<K: Parent>(live: &K, awaited: Option<&Wait>, now: Timestamp, plan: &mut Plan<K>) {
    // Left in place, it would be saved with the object, and release the next restore too.
    if live.observed_generation().is_some() {
        plan.object.meta_mut().remove_annotation(annotation::RELEASE_HOLD);
    }
    let (conditions, observed_generation) = plan.object.status_mut();
    match awaited {
        Some(wait) => {
            let verdict = ConditionState::yes(RESTORING).with_message(&wait.message);
            conditions.set(condition::BLOCKED, verdict, ObservedAt::new(live.meta(), now));
            *observed_generation = None;
            plan.wait(wait.reason, wait);
        }
        None if conditions.state(condition::BLOCKED).reason == RESTORING => {
            conditions.remove(condition::BLOCKED);
        }
        None => {}
    }
}

/// Leaves a new parent's finalizer, and all that it guards, to the pass that its first status starts.
pub fn status_first<K: Parent>(live: &K, mut plan: Plan<K>) -> Plan<K> {
    let has_finalizer = |parent: &K| parent.meta().has_finalizer(K::FINALIZER);
    let is_first_status = live.observed_generation().is_none() && plan.object.observed_generation().is_some();
    if is_first_status && !has_finalizer(live) && has_finalizer(&plan.object) {
        plan.object.meta_mut().clone_from(live.meta());
        plan.clear_writes();
        plan.events.clear();
    }
    plan
}
