//! Keeps a parent that was restored from a backup from replacing children that are not restored yet. A parent is a
//! control plane, a MachineDeployment, a MachineSet or a MachinePool.
//!
//! A new parent gets its first status before its finalizer, whereas a restore brings back the finalizer without the
//! status. So a parent that has its finalizer and no `observedGeneration` has been restored. It gets no
//! `observedGeneration` until its children are back, so the wait survives a restart of the manager.

use capstan_api::conditions::{ConditionState, Conditions, ObservedAt};
use capstan_api::names::{annotation, condition, finalizer};
use capstan_api::{
    ControlPlane, KubeadmControlPlane, MachineDeployment, MachinePool, MachineSet, MetaExt, Resource,
    Timestamp,
};
use capstan_runtime::{Plan, Wait, WaitingFor};

/// The reason of the ReconcileBlocked condition.
pub const RESTORING: &str = "Restoring";

pub trait RestorableParent: Resource {
    const FINALIZER: &'static str;

    fn observed_generation(&self) -> Option<i64>;
    /// The conditions and the `observedGeneration`.
    fn status_mut(&mut self) -> (&mut Conditions, &mut Option<i64>);
}

macro_rules! parent {
    ($type:ident, $finalizer:ident) => {
        impl RestorableParent for $type {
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

/// Whether the parent was restored and has yet to find its children, and no user has told it to continue without them.
pub fn is_restored<K: RestorableParent>(parent: &K) -> bool {
    is_restored_with(parent, K::FINALIZER)
}

/// Like [`is_restored`], for an object that was converted from another kind, and so has the finalizer of that kind.
pub fn is_restored_with<K: RestorableParent>(parent: &K, finalizer: &str) -> bool {
    let metadata = parent.meta();
    metadata.has_finalizer(finalizer)
        && parent.observed_generation().is_none()
        && !metadata.is_deleting()
        && metadata.annotation(annotation::RELEASE_HOLD) != Some("true")
}

/// `missing` describes the children, such as "2 of its 3 Machines".
pub fn wait_for(missing: &str) -> Wait {
    let remedy = format!("To stop waiting, annotate it with {}=true", annotation::RELEASE_HOLD);
    Wait::new(WaitingFor::Restore, format!("This was restored, and waits for {missing}. {remedy}"))
}

/// Reports the wait for missing children, or its end, in the status. Call this last in a parent's planner, because it
/// takes back the `observedGeneration` that the planner has set.
pub fn report<K: RestorableParent>(
    live: &K,
    wait_for_children: Option<&Wait>,
    now: Timestamp,
    plan: &mut Plan<K>,
) {
    // If the annotation stayed, the next backup would include it, and it would also end the wait after the next
    // restore.
    if live.observed_generation().is_some() {
        plan.object.meta_mut().remove_annotation(annotation::RELEASE_HOLD);
    }
    let (conditions, observed_generation) = plan.object.status_mut();
    match wait_for_children {
        Some(wait) => {
            let blocked = ConditionState::yes(RESTORING).with_message(&wait.message);
            conditions.set(condition::BLOCKED, blocked, ObservedAt::new(live.meta(), now));
            *observed_generation = None;
            plan.wait(wait.reason, wait);
        }
        None if conditions.state(condition::BLOCKED).reason == RESTORING => {
            conditions.remove(condition::BLOCKED);
        }
        None => {}
    }
}

/// Reduces the first plan of a new parent to its status. The finalizer, and the writes that need the finalizer, are
/// left to the next reconcile, which the status triggers. So no crash can leave a new parent looking like a restored
/// one.
pub fn status_first<K: RestorableParent>(live: &K, mut plan: Plan<K>) -> Plan<K> {
    let has_finalizer = |parent: &K| parent.meta().has_finalizer(K::FINALIZER);
    let is_first_status = live.observed_generation().is_none() && plan.object.observed_generation().is_some();
    if is_first_status && !has_finalizer(live) && has_finalizer(&plan.object) {
        plan.object.meta_mut().clone_from(live.meta());
        plan.clear_writes();
        plan.events.clear();
    }
    plan
}
