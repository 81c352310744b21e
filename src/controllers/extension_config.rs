//! The ExtensionConfig controller: injects the extension's CA, and discovers its handlers.

use std::num::NonZeroU16;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::conditions::{ConditionState, Conditions, ObservedAt, Severity};
use capstan_api::names::annotation;
use capstan_api::names::condition::DISCOVERED;
use capstan_api::{ExtensionConfig, ExtensionHandler, Key, MetaExt, Timestamp};
use capstan_extensions::{Extensions, QueryError};
use capstan_runtime::{Plan, ReconcileError, View, Wait, WaitingFor};
use k8s_openapi::api::core::v1::Secret;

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
        controllers.add(
            ExtensionConfigController { extensions: controllers.extensions.clone() },
            self.extensionconfig_concurrency,
        );
    }
}

struct ExtensionConfigController {
    extensions: Extensions,
}

impl Controller for ExtensionConfigController {
    type Object = ExtensionConfig;
    const NAME: &'static str = "extensionconfig";

    async fn reconcile(
        &self,
        view: &View,
        config: &Arc<ExtensionConfig>,
    ) -> Result<Plan<ExtensionConfig>, ReconcileError> {
        if config.metadata.is_deleting() {
            return Ok(Plan::new(&**config));
        }
        let stored = &config.spec.client_config.ca_bundle;
        let handlers = match bundle_to_inject(view, config).await? {
            Some(Ok(bundle)) if Some(&bundle) != stored.as_ref() => {
                let mut plan = Plan::new(&**config);
                plan.object.spec.client_config.ca_bundle = Some(bundle);
                return Ok(plan);
            }
            // With a stored bundle the discovery goes ahead. A manager that watches one namespace cannot see the Secret,
            // and another may have injected it.
            Some(Err(problem)) if stored.is_none() => Err(Wait::new(WaitingFor::Secret, problem).into()),
            _ => self.extensions.discover(view, config).await,
        };
        Ok(plan(config, handlers, view.now()))
    }

    fn conditions(config: &mut ExtensionConfig) -> &mut Conditions {
        &mut config.status.conditions
    }

    fn cluster_name(_config: &ExtensionConfig) -> Option<&str> {
        None
    }
}

/// The CA that the config's annotation asks for, in base64. `None` if there is no such annotation.
async fn bundle_to_inject(
    view: &View,
    config: &ExtensionConfig,
) -> Result<Option<Result<String, String>>, ReconcileError> {
    let Some(source) = config.metadata.annotation(annotation::INJECT_CA) else { return Ok(None) };
    let Some((namespace, name)) = source.split_once('/') else {
        return Ok(Some(Err(format!("Annotation {} must be NAMESPACE/NAME", annotation::INJECT_CA))));
    };
    let Some(secret) = view.contents::<Secret>(&Key::new(namespace, name)).await? else {
        return Ok(Some(Err(format!(
            "Secret {source} does not exist, or is in a namespace that the manager does not watch"
        ))));
    };
    let certificate = secret.data.as_ref().and_then(|data| data.get("ca.crt")).filter(|it| !it.0.is_empty());
    Ok(Some(
        certificate
            .map(|it| BASE64_STANDARD.encode(&it.0))
            .ok_or_else(|| format!("Secret {source} has no ca.crt")),
    ))
}

/// After a failure the earlier handlers stay, so that the Clusters which need them wait for the extension.
fn plan(
    config: &ExtensionConfig,
    handlers: Result<Vec<ExtensionHandler>, QueryError>,
    now: Timestamp,
) -> Plan<ExtensionConfig> {
    let mut plan = Plan::new(config);
    if let Err(error) = &handlers {
        plan.wait(error.wait().reason, error.wait());
    }
    let (status, observed_at) = (&mut plan.object.status, ObservedAt::new(&config.metadata, now));
    let (condition, legacy_reason) = match handlers {
        Ok(handlers) => {
            status.handlers = handlers;
            (ConditionState::yes(DISCOVERED), DISCOVERED)
        }
        Err(QueryError::Failed(wait)) => {
            (ConditionState::no("NotDiscovered").with_message(wait.message), "DiscoveryFailed")
        }
        Err(QueryError::Pending(_)) => return plan,
    };
    let legacy = ConditionState { reason: legacy_reason.to_owned(), ..condition.clone() };
    status.deprecated.v1beta1.conditions.set(DISCOVERED, legacy, Severity::Error, observed_at);
    status.conditions.set(DISCOVERED, condition, observed_at);
    plan
}
