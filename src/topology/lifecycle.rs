//! Decides which lifecycle hook an upgrade has to pass next.
//!
//! The state is in two of the Cluster's annotations, which Cluster API uses in the same way: the pending hooks, and the
//! version of the control plane's present step. AfterClusterUpgrade is pending for the whole upgrade.

use capstan_api::hooks::Hook;
use capstan_api::names::annotation;
use capstan_api::version::{self, Version, is_behind};
use capstan_api::{MetaExt, ObjectMeta};

use crate::upgrade::{ControlPlaneState, UpgradePlan, UpgradeState, is_same};

const WORKERS_HOOKS: [Hook; 2] = [Hook::BeforeWorkersUpgrade, Hook::AfterWorkersUpgrade];

#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    /// No hook stands in the way of the upgrade plan.
    Proceed,
    /// AfterControlPlaneUpgrade is pending, and cannot be called until the control plane is steady.
    AwaitControlPlane,
    Call(DueHook),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DueHook {
    pub hook: Hook,
    /// Only a hook before an upgrade has this.
    pub from: Option<String>,
    pub to: String,
}

/// Brings the annotations in line with the control plane's version, after a crash between the two writes of a step.
pub fn repair_step(cluster: &mut ObjectMeta, control_plane: &ControlPlaneState, target: &str) {
    let parsed = |text: &str| version::parse_tolerant(text).ok();
    let recorded = cluster.annotation(annotation::UPGRADE_STEP).and_then(parsed);
    let Some(recorded) = recorded.filter(|_| Hook::AfterClusterUpgrade.is_pending_on(cluster)) else {
        return;
    };
    let present = parsed(&control_plane.version);
    if present.as_ref() == Some(&recorded) {
        return;
    }
    // Capstan writes the version first, so the step has begun. Cluster API v1.14.0 writes the annotations first, so they
    // may announce a step that has not.
    let has_begun = Some(&recorded) < present.as_ref() || Some(recorded) > parsed(target);
    Hook::AfterControlPlaneUpgrade.set_pending_on(cluster, has_begun);
    for hook in WORKERS_HOOKS {
        hook.set_pending_on(cluster, false);
    }
    cluster.set_annotation(annotation::UPGRADE_STEP, &control_plane.version);
}

/// An upgrade at the moment of one reconcile.
pub struct Upgrade<'a> {
    pub state: &'a UpgradeState<'a>,
    pub control_plane: &'a ControlPlaneState,
    /// What this reconcile would do if there were no hooks.
    pub plan: &'a UpgradePlan,
}

impl Upgrade<'_> {
    /// Whether the plan gives the control plane or a group another version.
    pub fn takes_a_step(&self) -> bool {
        self.next_control_plane_version().is_some() || self.upgrades_workers()
    }

    fn next_control_plane_version(&self) -> Option<&str> {
        self.plan.control_plane.as_deref().filter(|next| !is_same(next, &self.control_plane.version))
    }

    fn upgrades_workers(&self) -> bool {
        let mut groups = self.state.workers.iter().zip(&self.plan.workers);
        groups.any(|(group, next)| {
            group.version.as_ref().zip(next.as_ref()).is_some_and(|(own, next)| !is_same(own, next))
        })
    }

    /// Makes the workers' hooks pending if the workers are about to upgrade without them. That happens after
    /// [`repair_step`], and when an extension is registered in the middle of an upgrade.
    pub fn repair_workers_hooks(&self, cluster: &mut ObjectMeta) {
        if self.upgrades_workers() && !Hook::AfterWorkersUpgrade.is_pending_on(cluster) {
            for hook in WORKERS_HOOKS.into_iter().chain([Hook::AfterClusterUpgrade]) {
                hook.set_pending_on(cluster, true);
            }
            cluster.set_annotation(annotation::UPGRADE_STEP, &self.control_plane.version);
        }
    }

    /// Without `has_handlers`, a new upgrade calls no hook and records nothing.
    pub fn next(&self, cluster: &ObjectMeta, has_handlers: bool) -> Next {
        let (is_pending, present) =
            (|hook: Hook| hook.is_pending_on(cluster), self.control_plane.version.as_str());
        let call = |hook: Hook, from: Option<&str>, to: &str| {
            Next::Call(DueHook { hook, from: from.map(str::to_owned), to: to.to_owned() })
        };
        let members_behind = self.members_behind();
        let is_steady = members_behind == 0
            && !self.control_plane.running.is_empty()
            && self.control_plane.shortfall.is_none();
        let next = self.next_control_plane_version();
        // The user has replaced a version that no member runs, perhaps a mistyped one. That step will never end, so its
        // hooks are not waited for.
        let is_correction = next.is_some() && members_behind == self.control_plane.running.len();
        if !is_correction {
            if is_pending(Hook::AfterControlPlaneUpgrade) && is_steady {
                return call(Hook::AfterControlPlaneUpgrade, None, present);
            } else if is_pending(Hook::AfterControlPlaneUpgrade) {
                return if self.takes_a_step() { Next::AwaitControlPlane } else { Next::Proceed };
            } else if is_pending(Hook::BeforeWorkersUpgrade) {
                return call(
                    Hook::BeforeWorkersUpgrade,
                    self.state.oldest_workers_version().or(Some(present)),
                    present,
                );
            } else if is_pending(Hook::AfterWorkersUpgrade) {
                return match self.state.group_short_of(present) {
                    Some(_) => Next::Proceed,
                    None => call(Hook::AfterWorkersUpgrade, None, present),
                };
            }
        }
        let from = self.control_plane.upgrade_starts_from();
        match (next, is_pending(Hook::AfterClusterUpgrade)) {
            (Some(_), false) if has_handlers => {
                call(Hook::BeforeClusterUpgrade, Some(&from), self.state.target)
            }
            (Some(next), true) => call(Hook::BeforeControlPlaneUpgrade, Some(&from), next),
            (None, true) if is_steady && self.plan.notes.is_empty() => {
                call(Hook::AfterClusterUpgrade, None, present)
            }
            _ => Next::Proceed,
        }
    }

    /// Records in the Cluster's annotations that the hook has passed. For BeforeControlPlaneUpgrade they must be stored
    /// after the control plane's new version.
    pub fn record_pass(&self, due: &DueHook, cluster: &mut ObjectMeta) {
        match due.hook {
            Hook::BeforeClusterUpgrade => {
                Hook::AfterClusterUpgrade.set_pending_on(cluster, true);
                cluster.set_annotation(annotation::UPGRADE_STEP, &self.control_plane.version);
            }
            Hook::BeforeControlPlaneUpgrade => {
                Hook::AfterControlPlaneUpgrade.set_pending_on(cluster, true);
                let do_workers_follow =
                    self.plan.workers_plan.first().is_some_and(|stop| is_same(stop, &due.to));
                for hook in WORKERS_HOOKS {
                    hook.set_pending_on(cluster, do_workers_follow);
                }
                cluster.set_annotation(annotation::UPGRADE_STEP, &due.to);
            }
            other => other.set_pending_on(cluster, false),
        }
    }

    /// How many of the versions that the control plane runs are older than its spec.
    fn members_behind(&self) -> usize {
        let Ok(present) = version::parse_tolerant(&self.control_plane.version) else { return 0 };
        let running = self.control_plane.running.iter().filter_map(|it| version::parse_tolerant(it).ok());
        running.filter(|version: &Version| is_behind(version, &present)).count()
    }
}
