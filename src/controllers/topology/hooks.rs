//! Reads the state of a topology's lifecycle hooks, and builds their requests. `capstan_topology::lifecycle` decides which
//! hook of an upgrade is next. The Cluster controller calls BeforeClusterDelete.

use std::sync::Arc;

use capstan_api::hooks::{self, Hook};
use capstan_api::names::{annotation, condition};
use capstan_api::topology::Topology;
use capstan_api::{Cluster, MetaExt, ObjectMeta, version};
use capstan_extensions::{Extensions, HookCalls, HookOutcome, HookState};
use capstan_runtime::{View, Write};
use capstan_topology::lifecycle::{self, DueHook, Next, Upgrade};
use capstan_topology::upgrade::{HOOK_BLOCKING, UPGRADING, UpgradePlan, UpgradeState};
use serde_json::{Value, json};

/// What the hooks ask of one reconcile.
pub(super) struct Lifecycle {
    /// The Cluster's metadata, with its pending hooks and its upgrade step as they should be.
    pub metadata: ObjectMeta,
    /// True if the change to `metadata` records that a step of the control plane begins, and so must be stored after
    /// the new version. Any other change is stored by a reconcile that writes nothing else.
    pub follows_writes: bool,
    /// The hooks that have yet to pass, each with the call that is due.
    pub unpassed: Vec<(HookState, Option<Write>)>,
}

impl Lifecycle {
    pub(super) fn unchanged(cluster: &Cluster) -> Self {
        Self { metadata: cluster.metadata.clone(), follows_writes: false, unpassed: Vec::new() }
    }

    pub(super) fn has_failure(&self) -> bool {
        self.unpassed.iter().any(|(state, _)| matches!(state.outcome, HookOutcome::Failed(_)))
    }
}

pub(super) struct HookObserver<'a> {
    view: &'a View,
    extensions: &'a Extensions,
    calls: Arc<HookCalls>,
    cluster: &'a Cluster,
    pub lifecycle: Lifecycle,
}

impl<'a> HookObserver<'a> {
    pub(super) fn new(view: &'a View, extensions: &'a Extensions, cluster: &'a Cluster) -> Self {
        Self {
            view,
            extensions,
            calls: extensions.calls(view),
            cluster,
            lifecycle: Lifecycle::unchanged(cluster),
        }
    }

    /// Whether the hook has a handler, or may have one.
    async fn has_handlers(&self, hook: Hook) -> bool {
        let handlers =
            self.extensions.handlers(self.view, hook, &self.cluster.metadata.key().namespace).await;
        !handlers.is_ok_and(|handlers| handlers.is_empty())
    }

    pub(super) async fn has_upgrade_handlers(&self) -> bool {
        for hook in Hook::UPGRADE {
            if self.has_handlers(hook).await {
                return true;
            }
        }
        false
    }

    async fn state(&self, hook: Hook, subject: Option<&DueHook>) -> HookState {
        self.calls.state(self.view, hook, &self.cluster.metadata.key().namespace, &subject).await
    }

    /// Records a hook that has not passed. `fields` are those of its request, apart from the Cluster.
    fn wait_for(&mut self, state: HookState, mut fields: Value) {
        let call = state.call(|| {
            fields["cluster"] = hooks::typed_for_request(self.cluster);
            fields
        });
        self.lifecycle.unpassed.push((state, call));
    }

    /// Returns a message unless the Cluster's objects may be created. `topology` has the variables' defaults, which the
    /// Cluster may still lack.
    pub(super) async fn before_creation(&mut self, topology: &Topology) -> Option<String> {
        if self.cluster.spec.infrastructure_ref.is_some() || self.cluster.spec.control_plane_ref.is_some() {
            return None;
        }
        let state = self.state(Hook::BeforeClusterCreate, None).await;
        if let Some(wait) = state.wait() {
            let call = state.call(|| {
                let mut cluster = hooks::typed_for_request(self.cluster);
                cluster["spec"]["topology"] = json!(topology);
                json!({"cluster": cluster})
            });
            self.lifecycle.unpassed.push((state, call));
            return Some(wait.message);
        }
        if self.has_handlers(Hook::AfterControlPlaneInitialized).await {
            Hook::AfterControlPlaneInitialized.set_pending_on(&mut self.lifecycle.metadata, true);
        }
        None
    }

    /// This hook blocks nothing, even if it fails.
    pub(super) async fn after_initialization(&mut self) {
        let (hook, conditions) = (Hook::AfterControlPlaneInitialized, &self.cluster.status.conditions);
        if !hook.is_pending_on(&self.cluster.metadata)
            || !conditions.is_true(condition::CONTROL_PLANE_INITIALIZED)
        {
            return;
        }
        match self.state(hook, None).await {
            HookState { outcome: HookOutcome::Passed, .. } => {
                hook.set_pending_on(&mut self.lifecycle.metadata, false)
            }
            state => self.wait_for(state, json!({})),
        }
    }

    /// The upgrade plan, with no step that a hook has yet to allow.
    pub(super) async fn gate_upgrade(&mut self, state: &mut UpgradeState<'_>) -> Result<UpgradePlan, String> {
        let Some(control_plane) = state.control_plane.clone() else { return state.plan() };
        lifecycle::repair_step(&mut self.lifecycle.metadata, &control_plane, state.target);
        if Hook::AfterWorkersUpgrade.is_pending_on(&self.lifecycle.metadata) {
            state.required_worker_stops.push(control_plane.version.clone());
        }
        let unblocked = state.plan()?;
        let upgrade = Upgrade { state, control_plane: &control_plane, plan: &unblocked };
        let is_waived = self
            .cluster
            .metadata
            .annotation(annotation::OK_TO_UPGRADE)
            .and_then(version::parse)
            .is_some_and(|waived| version::parse(state.target) == Some(waived));
        let has_handlers = upgrade.takes_a_step() && !is_waived && self.has_upgrade_handlers().await;
        if has_handlers {
            upgrade.repair_workers_hooks(&mut self.lifecycle.metadata);
        }
        let due = match upgrade.next(&self.lifecycle.metadata, has_handlers) {
            Next::Proceed => return Ok(unblocked),
            Next::AwaitControlPlane => {
                state.blocker =
                    Some((UPGRADING, "The control plane has yet to finish its present step".to_owned()));
                return state.plan();
            }
            Next::Call(due) => due,
        };
        let hook_state =
            if is_waived { HookState::passed(due.hook) } else { self.state(due.hook, Some(&due)).await };
        let Some(wait) = hook_state.wait() else {
            let is_only_change = self.lifecycle.metadata == self.cluster.metadata;
            if due.hook != Hook::BeforeControlPlaneUpgrade || is_only_change {
                upgrade.record_pass(&due, &mut self.lifecycle.metadata);
                self.lifecycle.follows_writes = due.hook == Hook::BeforeControlPlaneUpgrade;
            }
            return Ok(unblocked);
        };
        if due.hook != Hook::AfterClusterUpgrade {
            state.blocker = Some((HOOK_BLOCKING, wait.message.clone()));
        }
        let mut blocked = state.plan()?;
        if blocked.notes.iter().all(|(_, line)| !line.contains(&wait.message)) {
            blocked.notes.insert(0, (HOOK_BLOCKING, wait.message));
        }
        self.wait_for(hook_state, upgrade_fields(&due, &blocked));
        Ok(blocked)
    }
}

/// The fields of an upgrade hook's request, apart from the Cluster.
fn upgrade_fields(due: &DueHook, plan: &UpgradePlan) -> Value {
    let mut fields = match &due.from {
        Some(from) => json!({"fromKubernetesVersion": from, "toKubernetesVersion": due.to}),
        None => json!({"kubernetesVersion": due.to}),
    };
    for (name, steps) in
        [("controlPlaneUpgrades", &plan.control_plane_plan), ("workersUpgrades", &plan.workers_plan)]
    {
        if !steps.is_empty() {
            fields[name] = steps.iter().map(|version| json!({"version": version})).collect();
        }
    }
    fields
}
