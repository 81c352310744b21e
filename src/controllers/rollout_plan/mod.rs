//! The RolloutPlan controller: stores revisions of a ClusterClass, and admits the class's Clusters to them and to new
//! versions. `capstan_fleet::waves` makes the decisions. The topology controller builds each Cluster from its admission.

mod members;
mod revisions;
mod status;
mod trouble;

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::MetaExt;
use capstan_api::conditions::{Conditions, ObservedAt};
use capstan_api::fleet::RolloutPlan;
use capstan_fleet::waves::{self, PlanState, Settings, Snapshot};
use capstan_runtime::telemetry::Scrape;
use capstan_runtime::{Plan, ReconcileError, View, WaitingFor};

use self::members::Members;
use self::revisions::Revisions;
use crate::shared::{Controller, ControllerGroup, restrictions};

/// The most ClusterRecords that one reconcile writes, so that it ends well within its time limit.
const BATCH_SIZE: usize = 100;
/// A reconcile reads all of the plan's Clusters, and a change to any of them triggers the next.
const DEBOUNCE_PER_CLUSTER: Duration = Duration::from_millis(3);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most RolloutPlans that are reconciled at a time.
    #[arg(long, default_value = "10", value_name = "COUNT")]
    rolloutplan_concurrency: NonZeroU16,
}

impl Options {
    pub fn register(&self, controllers: &mut ControllerGroup) {
        controllers.add(RolloutPlans, self.rolloutplan_concurrency);
    }
}

struct RolloutPlans;

impl Controller for RolloutPlans {
    type Object = RolloutPlan;
    const NAME: &'static str = "rolloutplan";

    async fn reconcile(
        &self,
        view: &View,
        live: &Arc<RolloutPlan>,
    ) -> Result<Plan<RolloutPlan>, ReconcileError> {
        let (mut plan, observed_at) = (Plan::new(&**live), ObservedAt::new(&live.metadata, view.now()));
        let (now, settings) = (observed_at.time().0, Settings::of(&live.spec));
        let in_force = restrictions::plan_of(view, &live.class_key()).await?;
        if let Some(other) = in_force.filter(|it| it.metadata.name != live.metadata.name) {
            let message = format!(
                "ClusterClass {} has RolloutPlan {} already",
                live.spec.class_name,
                other.metadata.name()
            );
            plan.wait(WaitingFor::ValidSpec, &message);
            status::report_not_in_force(&mut plan.object, "Duplicate", &message, observed_at);
            return Ok(plan);
        }
        let members = Members::read(view, live).await?;
        let revisions = Revisions::read(view, live).await?;
        let (state, settling) = match revisions.plan(&settings, &members, now, &mut plan) {
            Ok(planned) => planned,
            Err(wait) => {
                status::report_not_in_force(
                    &mut plan.object,
                    status::NO_REVISION,
                    &wait.message,
                    observed_at,
                );
                plan.wait(wait.reason, wait);
                return Ok(plan);
            }
        };
        let snapshot = Snapshot {
            settings: &settings,
            state,
            settling: settling.clone(),
            members: members.all.clone(),
            now,
        };
        let decision = waves::decide(snapshot);
        // A failed write to one record would keep the state from being stored, so that gets a reconcile of its own.
        if PlanState::of(&live.metadata).as_ref() == Some(&decision.state) {
            for update in decision.updates.iter().take(BATCH_SIZE) {
                plan.add_write_chain(members.write(view, update).await);
            }
        } else {
            decision.state.store(&mut plan.object.metadata);
        }
        for time in decision.requeue_at.into_iter().chain(members.changes_at) {
            plan.requeue_at(time);
        }
        status::report(&settings, decision, settling, observed_at, &mut plan);
        plan.debounce = DEBOUNCE_PER_CLUSTER.saturating_mul(members.all.len().try_into().unwrap_or(u32::MAX));
        Ok(plan)
    }

    /// Only the creation of a revision makes the status depend on the writes.
    fn after_failure(plan: &mut RolloutPlan, error: &str, observed_at: ObservedAt) {
        let message = format!("The class's revision cannot be stored: {error}");
        status::report_not_in_force(plan, status::NO_REVISION, &message, observed_at);
    }

    fn measure(&self, plans: impl Iterator<Item = Arc<RolloutPlan>>, scrape: &mut Scrape) {
        for plan in plans {
            status::measure(&plan, scrape);
        }
    }

    fn conditions(plan: &mut RolloutPlan) -> &mut Conditions {
        &mut plan.status.conditions
    }

    fn cluster_name(_plan: &RolloutPlan) -> Option<&str> {
        None
    }
}
