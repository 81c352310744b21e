//! ExtensionConfig: says on each that Capstan calls no extension.

use std::num::NonZeroU16;
use std::sync::Arc;

use crate::api::conditions::{Conditions, Severity, Stamp, Verdict};
use crate::api::names::condition::DISCOVERED;
use crate::api::{ExtensionConfig, Timestamp};
use crate::runtime::{Controller, Manager, Plan, View};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most ExtensionConfigs that are reconciled at a time.
    #[arg(long, default_value = "10", value_name = "COUNT")]
    extensionconfig_concurrency: NonZeroU16,
}

impl Options {
    pub fn register(&self, manager: &mut Manager) {
        manager.add(Extensions, self.extensionconfig_concurrency);
    }
}

struct Extensions;

impl Controller for Extensions {
    type Object = ExtensionConfig;
    const NAME: &'static str = "extensionconfig";

    async fn reconcile(
        &self,
        view: &View,
        config: &Arc<ExtensionConfig>,
    ) -> anyhow::Result<Plan<ExtensionConfig>> {
        Ok(plan(config, view.now()))
    }

    fn conditions(config: &mut ExtensionConfig) -> &mut Conditions {
        &mut config.status.conditions
    }

    fn cluster_name(_config: &ExtensionConfig) -> Option<&str> {
        None
    }
}

/// `status.handlers` stays, as the only record of which hooks the extension has.
fn plan(config: &ExtensionConfig, now: Timestamp) -> Plan<ExtensionConfig> {
    let mut plan = Plan::new(config);
    let (status, stamp) = (&mut plan.object.status, Stamp::new(&config.metadata, now));
    let verdict = Verdict::no("ExtensionsNotSupported")
        .saying("Capstan calls no Runtime Extension. A deletion or an upgrade that this one may gate waits to be released");
    status.deprecated.v1beta1.conditions.set(DISCOVERED, verdict.clone(), Severity::Warning, stamp);
    status.conditions.set(DISCOVERED, verdict, stamp);
    plan
}
