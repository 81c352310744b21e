//! Reads what the FleetPolicies and the RolloutPlan of one Cluster require of it.

use std::sync::Arc;

use capstan_api::conditions::{ConditionState, Conditions, ObservedAt};
use capstan_api::fleet::{Admission, ClusterRecord, FleetPolicy, Grant, RolloutPlan, StoredSnapshot};
use capstan_api::names::{annotation, condition};
use capstan_api::{
    Cluster, CustomResourceDefinition, Index, Key, MetaExt, Namespace, ObjectMeta, Resource, Timestamp,
};
use capstan_fleet::policy::{self, Policy};
use capstan_fleet::{Delay, reason, waves};
use capstan_runtime::{View, Wait};

/// The default is for a Cluster that is under neither kind.
#[derive(Clone, Debug, Default)]
pub struct Restrictions {
    pub policy: Policy,
    /// The plan of the Cluster's class.
    pub plan: Option<Arc<RolloutPlan>>,
    pub record: Option<Arc<ClusterRecord>>,
    /// A record that an earlier Cluster of the same name has left behind. `record` is `None` then.
    pub leftover_record: Option<ObjectMeta>,
    /// Set if it is not known whether there is a plan or a record.
    pub unreadable: Option<Wait>,
    /// Why no voluntary change may start or go on now. Planners get this from `disruption`.
    pub(super) delay: Option<Delay>,
    /// When `delay` may next change by itself.
    pub changes_at: Option<Timestamp>,
    /// Whether a rollout of workers needs grants.
    pub has_budget: bool,
}

impl Restrictions {
    /// This never fails, because scaling and remediation must go on. What cannot be read delays rollouts.
    pub async fn observe(view: &View, cluster: Option<&Cluster>) -> Self {
        let Some(cluster) = cluster else { return Self::default() };
        let policy = match read_policies(view).await {
            Ok(policies) => policy_of(view, &policies, &cluster.metadata).await,
            Err(wait) => Policy::unreadable(wait.message),
        };
        match read_plan_and_record(view, cluster).await {
            Ok((plan, record)) => Self::new(cluster, policy, plan, record, view.now()),
            Err(wait) => {
                let known = Self::new(cluster, policy, None, None, view.now());
                let delay = Delay::new(reason::POLICY_UNREADABLE, format!("No rollout may run. {wait}"));
                Self { delay: Some(delay), unreadable: Some(wait), ..known }
            }
        }
    }

    pub fn new(
        cluster: &Cluster,
        policy: Policy,
        plan: Option<Arc<RolloutPlan>>,
        record: Option<Arc<ClusterRecord>>,
        now: Timestamp,
    ) -> Self {
        let mut restrictions = Self { policy, plan, ..Self::default() };
        match record {
            Some(record) if is_leftover(&record.metadata, cluster) => {
                restrictions.leftover_record = Some(record.metadata.clone());
            }
            record => restrictions.record = record,
        }
        if !has_never_run(cluster) {
            let (of_policy, changes_at) = restrictions.policy.check(&cluster.metadata, now);
            let plan_and_admission = restrictions.plan.as_ref().zip(restrictions.admission(cluster));
            let of_plan = plan_and_admission.and_then(|(plan, admission)| waves::delay_of(plan, admission));
            restrictions.delay = of_plan.or(of_policy);
            restrictions.changes_at = changes_at;
            restrictions.has_budget = restrictions.policy.has_budget();
        }
        restrictions
    }

    /// Whether the Cluster is under a policy or a plan, or may be.
    pub fn apply(&self) -> bool {
        !self.policy.names.is_empty()
            || self.plan.is_some()
            || self.delay.is_some()
            || self.record.as_ref().is_some_and(|record| record.spec.admission.is_some())
    }

    /// The Cluster's admission. One for another class does not count, since a rebase is the user's own edit.
    pub fn admission(&self, cluster: &Cluster) -> Option<&Admission> {
        let record = self.record.as_ref()?;
        let admission = record.spec.admission.as_ref()?;
        let class = admission.topology.class_ref.key(record.metadata.namespace.as_ref()?);
        (Some(class) == cluster.class_key()).then_some(admission)
    }

    /// Whether the plan has stored its first revision, so that its Clusters no longer follow the class itself.
    pub fn is_plan_in_force(&self) -> bool {
        self.plan.as_ref().is_some_and(|plan| waves::PlanState::of(&plan.metadata).is_some())
    }

    pub fn newest_snapshot(&self) -> Option<&StoredSnapshot> {
        self.record.as_ref()?.spec.etcd_snapshots.as_ref()?.newest.as_ref()
    }

    /// The policies that the record lists and that no longer select the Cluster, as after a move to a namespace without labels.
    pub fn lost_policies(&self) -> impl Iterator<Item = &String> {
        let recorded = self.record.iter().flat_map(|record| &record.spec.policies);
        recorded.filter(|name| !self.policy.names.contains(name))
    }

    /// The grants of a MachineDeployment, or with `None` those of the control plane.
    pub fn grants(&self, deployment: Option<&str>) -> impl Iterator<Item = &Grant> {
        let all = self.record.iter().flat_map(|record| &record.spec.grants);
        all.filter(move |grant| grant.deployment.as_deref() == deployment)
    }

    /// Sets an object's RolloutWaiting condition. An object that is under neither kind has none.
    pub fn report(&self, delay: Option<&Delay>, conditions: &mut Conditions, observed_at: ObservedAt) {
        let state = match delay {
            Some(delay) => ConditionState::yes(delay.reason).with_message(&delay.message),
            None if self.apply() => ConditionState::no("NotWaiting"),
            None => return conditions.remove(condition::ROLLOUT_WAITING),
        };
        conditions.set(condition::ROLLOUT_WAITING, state, observed_at);
    }
}

/// A cluster that is still being created serves nobody, and may need a correction to come up at all. A restored Cluster
/// has no status either, but is inherited.
fn has_never_run(cluster: &Cluster) -> bool {
    cluster.status.initialization.control_plane_initialized != Some(true)
        && !cluster.is_inherited()
        && cluster.metadata.annotation(annotation::RELEASE_HOLD).is_none()
}

/// A restored record may name the Cluster's former UID too. But then the Cluster has been built already.
pub(crate) fn is_leftover(record: &ObjectMeta, cluster: &Cluster) -> bool {
    cluster.spec.control_plane_ref.is_none()
        && cluster.spec.infrastructure_ref.is_none()
        && record.owners().iter().all(|owner| owner.uid != cluster.metadata.uid())
}

/// Without its CRD a kind has no objects, as in a cluster that Cluster API's managers still run.
pub(crate) async fn is_installed<K: Resource>(view: &View) -> Result<bool, Wait> {
    let index = CustomResourceDefinition::of_kind(&K::KIND.group, &K::KIND.name);
    Ok(!view.find::<CustomResourceDefinition>(index).await?.is_empty())
}

pub(crate) async fn read_policies(view: &View) -> Result<Vec<Arc<FleetPolicy>>, Wait> {
    if is_installed::<FleetPolicy>(view).await? { view.all().await } else { Ok(Vec::new()) }
}

/// Combines those of `policies` that select the Cluster.
pub(crate) async fn policy_of(view: &View, policies: &[Arc<FleetPolicy>], cluster: &ObjectMeta) -> Policy {
    let mut namespace = None;
    if policies.iter().any(|it| !it.spec.namespace_selector.is_empty()) {
        let name = cluster.key().namespace;
        namespace = match view.get::<Namespace>(&Key::cluster_scoped(&name)).await {
            Ok(Some(found)) => Some(found),
            Ok(None) => {
                return Policy::unreadable(format!("The labels of namespace {name} are not known yet"));
            }
            Err(wait) => return Policy::unreadable(wait.message),
        };
    }
    let namespace = namespace.as_ref().map(|it| &it.metadata);
    Policy::combine(
        policies.iter().map(AsRef::as_ref).filter(|it| policy::selects(&it.spec, cluster, namespace)),
    )
}

async fn read_plan_and_record(
    view: &View,
    cluster: &Cluster,
) -> Result<(Option<Arc<RolloutPlan>>, Option<Arc<ClusterRecord>>), Wait> {
    if !is_installed::<ClusterRecord>(view).await? {
        return Ok((None, None));
    }
    let plan = match cluster.class_key() {
        Some(class) => plan_of(view, &class).await?,
        None => None,
    };
    Ok((plan, view.get(&cluster.metadata.key()).await?))
}

/// If several plans name the class, the oldest counts. The reader must not depend on the plan's counters or conditions,
/// because a change to those triggers no reconcile.
pub(crate) async fn plan_of(view: &View, class: &Key) -> Result<Option<Arc<RolloutPlan>>, Wait> {
    let plans = view.find::<RolloutPlan>(Index::namespace(&class.namespace)).await?;
    let own = plans.into_iter().filter(|plan| plan.spec.class_name == class.name);
    Ok(own.min_by_key(|plan| plan.metadata.creation_timestamp.clone()))
}
