//! The MachineSet controller. It keeps the desired number of Machines, all created from one template.

mod deletion;
pub(crate) mod moves;
mod observed;
mod ownership;
mod plan;
pub mod ranking;
pub(crate) mod remediation;
mod scale;
mod status;
#[cfg(test)]
mod tests;

use std::num::NonZeroU16;
use std::sync::Arc;

use capstan_api::MachineSet;
use capstan_api::conditions::Conditions;
use capstan_runtime::{Plan, ReconcileError, View};

use self::observed::Observed;
pub(super) use self::ownership::claims;
pub(super) use self::plan::add_finalizers;
use crate::shared::preflight::Check;
use crate::shared::remediation::RemediationGuard;
use crate::shared::replica::FieldManagers;
use crate::shared::{Controller, ControllerGroup, disruption, restore};

const FIELD_MANAGERS: FieldManagers =
    FieldManagers { main: "capi-machineset", metadata: "capi-machineset-metadata" };

/// The most Machines that one reconcile creates, and the most that it deletes, adopts or edits. The limit keeps a
/// reconcile well within its timeout, and lets the next reconcile react if the spec has changed meanwhile.
const BATCH_SIZE: usize = 50;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most MachineSets that are reconciled at a time.
    #[arg(long, default_value = "50", value_name = "COUNT")]
    machineset_concurrency: NonZeroU16,
}

impl Options {
    pub fn register(
        &self,
        controllers: &mut ControllerGroup,
        remediation_guard: &RemediationGuard,
        preflight_checks: Vec<Check>,
    ) {
        let reasons = [
            disruption::SCALE_DOWN,
            disruption::ROLLOUT,
            disruption::EXPIRY,
            disruption::REMEDIATION,
            disruption::OWNER_DELETED,
        ];
        disruption::register_metrics(MachineSets::NAME, &reasons);
        controllers.add(
            MachineSets { remediation_guard: remediation_guard.clone(), preflight_checks },
            self.machineset_concurrency,
        );
    }
}

struct MachineSets {
    remediation_guard: RemediationGuard,
    preflight_checks: Vec<Check>,
}

impl Controller for MachineSets {
    type Object = MachineSet;
    const NAME: &'static str = "machineset";

    async fn reconcile(
        &self,
        view: &View,
        set: &Arc<MachineSet>,
    ) -> Result<Plan<MachineSet>, ReconcileError> {
        let observed = Observed::read(view, set, &self.remediation_guard, &self.preflight_checks).await?;
        Ok(restore::status_first(&**set, plan::plan(&observed)))
    }

    fn conditions(set: &mut MachineSet) -> &mut Conditions {
        &mut set.status.conditions
    }

    fn cluster_name(set: &MachineSet) -> Option<&str> {
        Some(&set.spec.cluster_name)
    }
}
