//! The MachineDeployment controller. It keeps a MachineSet for the deployment's template, which is called the current
//! set, and moves replicas to it from the old sets.

mod deletion;
mod expiry;
mod method;
mod moves;
mod observed;
mod ownership;
mod plan;
mod rollout;
mod sets;
mod sizing;
mod status;
#[cfg(test)]
pub(crate) mod tests;
mod waiting;

use std::num::NonZeroU16;
use std::sync::Arc;

use capstan_api::MachineDeployment;
use capstan_api::conditions::Conditions;
use capstan_extensions::Extensions;
use capstan_runtime::telemetry::Scrape;
use capstan_runtime::{Plan, ReconcileError, View};

pub use self::method::method_for;
pub use self::observed::current_set;
use self::observed::{Observed, SetWithMachines};
pub(super) use self::ownership::claims;
pub(super) use self::waiting::waits_for_other_groups;
use crate::shared::preflight::Check;
use crate::shared::{Controller, ControllerGroup, metrics, restore};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most MachineDeployments that are reconciled at a time.
    #[arg(long, default_value = "50", value_name = "COUNT")]
    machinedeployment_concurrency: NonZeroU16,
}

impl Options {
    pub fn register(&self, controllers: &mut ControllerGroup, preflight_checks: Vec<Check>) {
        controllers.add(
            MachineDeployments { preflight_checks, extensions: controllers.extensions.clone() },
            self.machinedeployment_concurrency,
        );
    }
}

struct MachineDeployments {
    preflight_checks: Vec<Check>,
    extensions: Extensions,
}

impl Controller for MachineDeployments {
    type Object = MachineDeployment;
    const NAME: &'static str = "machinedeployment";

    async fn reconcile(
        &self,
        view: &View,
        deployment: &Arc<MachineDeployment>,
    ) -> Result<Plan<MachineDeployment>, ReconcileError> {
        let observed = Observed::read(view, &self.extensions, deployment, &self.preflight_checks).await?;
        Ok(restore::status_first(&**deployment, plan::plan(&observed)))
    }

    fn measure(&self, deployments: impl Iterator<Item = Arc<MachineDeployment>>, scrape: &mut Scrape) {
        for deployment in deployments {
            metrics::deployment(&deployment, scrape);
        }
    }

    fn conditions(deployment: &mut MachineDeployment) -> &mut Conditions {
        &mut deployment.status.conditions
    }

    fn cluster_name(deployment: &MachineDeployment) -> Option<&str> {
        Some(&deployment.spec.set.cluster_name)
    }
}
