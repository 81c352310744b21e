//! The ExtensionConfig controller: reports on each ExtensionConfig that Capstan calls no Runtime Extension.

use std::num::NonZeroU16;
use std::sync::Arc;

use capstan_api::conditions::{ConditionState, Conditions, ObservedAt, Severity};
use capstan_api::names::condition::DISCOVERED;
use capstan_api::{ExtensionConfig, Timestamp};
use capstan_runtime::{Plan, ReconcileError, View};

use crate::shared::{Controller, ControllerGroup};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most ExtensionConfigs that are reconciled at a time.
    #[arg(long, default_value = "10", value_name = "COUNT")]
    extensionconfig_concurrency: NonZeroU16,
}

impl Options {
    pub fn register(&self, controllers: &mut ControllerGroup) {
        controllers.add(ExtensionConfigController, self.extensionconfig_concurrency);
    }
}

struct ExtensionConfigController;

impl Controller for ExtensionConfigController {
    type Object = ExtensionConfig;
    const NAME: &'static str = "extensionconfig";

    async fn reconcile(
        &self,
        view: &View,
        config: &Arc<ExtensionConfig>,
    ) -> Result<Plan<ExtensionConfig>, ReconcileError> {
        Ok(plan(config, view.now()))
    }

    fn conditions(config: &mut ExtensionConfig) -> &mut Conditions {
        &mut config.status.conditions
    }

    fn cluster_name(_config: &ExtensionConfig) -> Option<&str> {
        None
    }
}

/// `status.handlers` is left as it is, because it is the only record of which hooks the extension has.
fn plan(config: &ExtensionConfig, now: Timestamp) -> Plan<ExtensionConfig> {
    let mut plan = Plan::new(config);
    let (status, observed_at) = (&mut plan.object.status, ObservedAt::new(&config.metadata, now));
    let condition = ConditionState::no("ExtensionsNotSupported")
        .with_message("Capstan calls no Runtime Extension. A deletion or an upgrade that this one may gate waits to be released");
    status.deprecated.v1beta1.conditions.set(DISCOVERED, condition.clone(), Severity::Warning, observed_at);
    status.conditions.set(DISCOVERED, condition, observed_at);
    plan
}
