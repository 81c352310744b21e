//! What Cluster API expects of every controller: pausing, the watch filter, and keeping owner references current.
//!
//! A [`Controller`] only observes and plans. [`ControllerGroup::add`] wraps it in these common rules.

use std::num::NonZeroU16;
use std::sync::Arc;

use capstan_api::conditions::{ConditionState, Conditions, ObservedAt};
use capstan_api::names::{annotation, condition, label};
use capstan_api::{Cluster, Kind, MetaExt, ObjectMeta, Resource, conversion};
use capstan_extensions::Extensions;
use capstan_runtime::telemetry::{METRICS, Scrape};
use capstan_runtime::{
    Cache, Event, Manager, Plan, ReconcileError, Reconciler, View, Wait, WaitingFor, Write,
};
use kube::Resource as _;

use super::{ClusterApiView, disruption, owners};
use crate::history::OwnDeletions;

/// The reason of the ReconcileBlocked condition while something that the controller needs cannot be read.
const UNREADABLE: &str = "ObjectUnreadable";

pub trait Controller: Send + Sync + 'static {
    type Object: Resource;
    /// The controller's name in logs, in metrics and in `--controllers`.
    const NAME: &'static str;

    /// False for a kind's second controller, which leaves the Paused and ReconcileBlocked conditions to the first.
    const IS_PRIMARY: bool = true;

    /// True if a fleet has about as many of these objects as Machines. They then do not queue behind parents.
    const HAS_OBJECT_PER_MACHINE: bool = false;

    /// True if it reads only what `Caching::topology_fingerprint` covers. No other change then triggers it.
    const READS_TOPOLOGY_ONLY: bool = false;

    /// Observes through `view`, then calls a pure planner. This is not called while the object or its Cluster is paused.
    fn reconcile(
        &self,
        view: &View,
        object: &Arc<Self::Object>,
    ) -> impl Future<Output = Result<Plan<Self::Object>, ReconcileError>> + Send;

    /// The list that has the Paused and ReconcileBlocked conditions.
    fn conditions(object: &mut Self::Object) -> &mut Conditions;

    /// The Cluster whose `spec.paused` pauses the object.
    fn cluster_name(object: &Self::Object) -> Option<&str> {
        object.meta().label(label::CLUSTER_NAME)
    }

    /// Corrects the parts of the status that the object alone shows to be wrong, when nothing else can be read.
    fn while_blocked(_object: &mut Self::Object, _observed_at: ObservedAt) {}

    /// Withdraws the parts of the status that would become wrong if they stood through a pause.
    fn while_paused(_object: &mut Self::Object, _observed_at: ObservedAt) {}

    /// Reports a failed write in the status. This is called only if the planned status depends on the writes.
    fn after_failure(_object: &mut Self::Object, _error: &str, _observed_at: ObservedAt) {}

    /// Adds the state of the controller's objects to a scrape. Each object is decoded as it is taken, so keep none.
    fn measure(&self, _objects: impl Iterator<Item = Arc<Self::Object>>, _scrape: &mut Scrape) {}
}

/// The controllers that run under one Lease.
pub struct ControllerGroup {
    pub manager: Manager,
    /// If set, only objects whose watch-filter label, or else their Cluster's, has this value are reconciled. The
    /// controllers can still read all the others.
    pub watch_filter: Option<String>,
    pub extensions: Extensions,
    pub deletions: OwnDeletions,
}

impl ControllerGroup {
    pub fn new(manager: Manager) -> Self {
        Self {
            manager,
            watch_filter: None,
            extensions: Extensions::default(),
            deletions: OwnDeletions::default(),
        }
    }

    /// `concurrency` is the number of the controller's workers.
    pub fn add<C: Controller>(&mut self, controller: C, concurrency: NonZeroU16) {
        let (watch_filter, deletions) = (self.watch_filter.clone(), self.deletions.clone());
        self.manager.add(WithCommonRules { controller, watch_filter, deletions }, concurrency);
    }
}

struct WithCommonRules<C> {
    controller: C,
    watch_filter: Option<String>,
    deletions: OwnDeletions,
}

impl<C: Controller> Reconciler for WithCommonRules<C> {
    type Object = C::Object;
    const NAME: &'static str = C::NAME;
    const HAS_OBJECT_PER_MACHINE: bool = C::HAS_OBJECT_PER_MACHINE;
    const READS_TOPOLOGY_ONLY: bool = C::READS_TOPOLOGY_ONLY;

    async fn plan(
        &self,
        view: &View,
        live: &Arc<C::Object>,
    ) -> Result<Option<Plan<C::Object>>, ReconcileError> {
        let observed_at = ObservedAt::new(live.meta(), view.now());
        let cluster = match Self::cluster(view, live).await {
            Ok(cluster) => cluster,
            // Under a watch filter, only the Cluster says whether the object is this manager's to write to.
            Err(wait) if C::IS_PRIMARY && self.watch_filter.is_none() => {
                return Self::blocked(live, wait, observed_at).map(Some);
            }
            Err(wait) => return Err(wait.into()),
        };
        if !self.is_selected(live.meta(), cluster.as_deref()) {
            return Ok(None);
        }

        let paused = paused(live.meta(), cluster.as_deref());
        let mut plan = if paused.is_true() {
            let mut plan = Plan::new(&**live);
            C::while_paused(&mut plan.object, observed_at);
            plan.wait(WaitingFor::Unpause, &paused.message);
            plan
        } else if C::IS_PRIMARY {
            self.reconcile_as_primary(view, live, observed_at).await?
        } else {
            self.controller.reconcile(view, live).await?
        };
        // The controller may have seen a Cluster that appeared after the check above, and that is paused.
        if cluster.is_none() && Self::cluster(view, live).await?.is_some() {
            return Err(Wait::new(WaitingFor::FreshCache, "The Cluster has just appeared").into());
        }
        disruption::verify(&plan, cluster.as_deref())?;

        // An object for which its controller has not written a status yet is left without one.
        let conditions = C::conditions(&mut plan.object);
        if conditions.is_true(condition::PAUSED) {
            // The controller could not see that this reconcile ends a pause.
            plan.may_postpone_status = false;
        }
        if C::IS_PRIMARY && (paused.is_true() || !conditions.is_empty()) {
            conditions.set(condition::PAUSED, paused, observed_at);
        }
        Ok(Some(plan))
    }

    fn cluster_name(object: &C::Object) -> Option<&str> {
        C::cluster_name(object)
    }

    fn after_failure(object: &mut C::Object, error: &str, observed_at: ObservedAt) {
        C::after_failure(object, error, observed_at);
    }

    fn events_for(&self, cache: &Cache, object: &C::Object, writes: &[&Write]) -> Vec<Event> {
        if writes.is_empty() {
            return Vec::new();
        }
        let cluster = C::cluster_name(object)
            .and_then(|name| cache.cached::<Cluster>(&object.meta().key().sibling(name)));
        disruption::events(cache, cluster.as_deref(), writes)
    }

    fn after_write(&self, cache: &Cache, write: &Write) {
        if let Some((reason, uid)) = disruption::deleted_machine(write) {
            METRICS.count_disruptions(C::NAME, reason.code, 1);
            self.deletions.add(cache, &write.key, uid);
        }
    }

    fn converts(kind: &Kind) -> bool {
        conversion::kinds().contains(kind)
    }

    fn measure(&self, cache: &Cache, objects: impl Iterator<Item = Arc<C::Object>>, scrape: &mut Scrape) {
        let is_selected = |object: &Arc<C::Object>| {
            let cluster = || cache.cached::<Cluster>(&object.meta().key().sibling(C::cluster_name(object)?));
            self.watch_filter.is_none() || self.is_selected(object.meta(), cluster().as_deref())
        };
        self.controller.measure(objects.filter(is_selected), scrape);
    }
}

impl<C: Controller> WithCommonRules<C> {
    async fn cluster(view: &View, object: &C::Object) -> Result<Option<Arc<Cluster>>, Wait> {
        match C::cluster_name(object) {
            Some(name) => view.cluster(&object.meta().key().sibling(name)).await,
            None => Ok(None),
        }
    }

    fn is_selected(&self, object: &ObjectMeta, cluster: Option<&Cluster>) -> bool {
        let Some(wanted) = &self.watch_filter else { return true };
        object.label(label::WATCH_FILTER).or_else(|| cluster?.metadata.label(label::WATCH_FILTER))
            == Some(wanted)
    }

    async fn reconcile_as_primary(
        &self,
        view: &View,
        live: &Arc<C::Object>,
        observed_at: ObservedAt,
    ) -> Result<Plan<C::Object>, ReconcileError> {
        let mut plan = match self.controller.reconcile(view, live).await {
            Ok(plan) => plan,
            Err(ReconcileError::Waiting(wait)) => return Self::blocked(live, wait, observed_at),
            Err(error) => return Err(error),
        };
        // A controller may set this condition for reasons of its own, and removes it itself then.
        let conditions = C::conditions(&mut plan.object);
        if conditions.state(condition::BLOCKED).reason == UNREADABLE {
            conditions.remove(condition::BLOCKED);
        }
        if !live.meta().is_deleting() {
            owners::update_versions(view, plan.object.meta_mut()).await;
        }
        Ok(plan)
    }

    /// If the wait is for something that cannot be read, the object gets a condition, since its status may be out of date.
    fn blocked(
        live: &C::Object,
        wait: Wait,
        observed_at: ObservedAt,
    ) -> Result<Plan<C::Object>, ReconcileError> {
        if wait.reason != WaitingFor::ReadableObject {
            return Err(wait.into());
        }
        let mut plan = Plan::new(live);
        let blocked = ConditionState::yes(UNREADABLE).with_message(&wait.message);
        C::conditions(&mut plan.object).set(condition::BLOCKED, blocked, observed_at);
        C::while_blocked(&mut plan.object, observed_at);
        plan.wait(wait.reason, wait);
        Ok(plan)
    }
}

pub(crate) fn paused(object: &ObjectMeta, cluster: Option<&Cluster>) -> ConditionState {
    if cluster.is_some_and(|cluster| cluster.spec.paused == Some(true)) {
        ConditionState::yes("Paused").with_message("The Cluster has spec.paused set")
    } else if object.annotation(annotation::PAUSED).is_some() {
        ConditionState::yes("Paused").with_message(format!("Annotation {} is set", annotation::PAUSED))
    } else {
        ConditionState::no("NotPaused")
    }
}
