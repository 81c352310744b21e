//! Finds the handlers of a hook. They are read from the ExtensionConfigs' status, so a manager that starts while an
//! extension is down still knows which Clusters need it.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::hooks::Hook;
use capstan_api::names::{annotation, condition};
use capstan_api::{
    CustomResourceDefinition, ExtensionConfig, ExtensionHandler, FailurePolicy, MetaExt, Namespace, Resource,
};
use capstan_runtime::{Filter, View, Wait, WaitingFor};

use crate::Extensions;

pub(crate) const DEFAULT_TIMEOUT_SECONDS: i32 = 10;
pub(crate) const MAX_TIMEOUT_SECONDS: i32 = 30;

/// One extension's implementation of one hook.
#[derive(Clone)]
pub struct Handler {
    /// `HANDLER.CONFIG`, as ClusterClasses write it.
    pub(crate) name: String,
    pub(crate) hook: Hook,
    pub(crate) config: Arc<ExtensionConfig>,
    pub(crate) settings: BTreeMap<String, String>,
    pub(crate) timeout: Duration,
    /// Whether a call that gets no valid reply counts as a success.
    pub(crate) ignores_failure: bool,
    /// The namespace of the object that the call is about. Limits are shared out by it.
    pub(crate) namespace: String,
}

impl Handler {
    pub(crate) fn new(
        config: &Arc<ExtensionConfig>,
        listed: &ExtensionHandler,
        hook: Hook,
        namespace: &str,
    ) -> Self {
        let seconds = listed.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).clamp(1, MAX_TIMEOUT_SECONDS);
        Self {
            name: listed.name.clone(),
            hook,
            config: config.clone(),
            settings: config.spec.settings.clone(),
            timeout: Duration::from_secs(seconds.unsigned_abs().into()),
            ignores_failure: hook.may_be_ignored() && listed.failure_policy == Some(FailurePolicy::Ignore),
            namespace: namespace.to_owned(),
        }
    }

    /// Overrides some of the ExtensionConfig's settings.
    pub fn with_settings(mut self, settings: &BTreeMap<String, String>) -> Self {
        self.settings.extend(settings.clone());
        self
    }

    /// Names the handler in a message.
    pub fn title(&self) -> String {
        match self.hook {
            Hook::Discovery => "Discovery".to_owned(),
            hook => format!("The {hook} handler {}", self.name),
        }
    }

    /// A reply is not reused once this has changed.
    pub(crate) fn identity(&self) -> impl Hash {
        let config = &self.config.metadata;
        (&self.name, self.hook, &self.settings, config.uid(), config.generation, self.ignores_failure)
    }
}

impl Extensions {
    /// The hook's handlers for objects in `namespace`. Fails if an ExtensionConfig that selects the namespace has yet to
    /// be discovered, because taking that for "no handler" could skip a backup before a deletion.
    pub async fn handlers(&self, view: &View, hook: Hook, namespace: &str) -> Result<Vec<Handler>, Wait> {
        let mut handlers = Vec::new();
        for config in self.configs(view, hook).await? {
            let listed = config.status.handlers.iter().filter(|listed| is_for(listed, hook));
            let own: Vec<Handler> =
                listed.map(|listed| Handler::new(&config, listed, hook, namespace)).collect();
            let discovered = check_discovered(&config);
            if (discovered.is_err() || !own.is_empty()) && selects(view, &config, namespace).await? {
                discovered.map_err(|wait| {
                    Wait::new(wait.reason, format!("{wait}. It may have a {hook} handler"))
                })?;
                handlers.extend(own);
            }
        }
        Ok(handlers)
    }

    /// [`Self::handlers`], for a hook that only one extension may implement.
    pub async fn only_handler(
        &self,
        view: &View,
        hook: Hook,
        namespace: &str,
    ) -> Result<Option<Handler>, Wait> {
        let mut handlers = self.handlers(view, hook, namespace).await?;
        if let [one, other, ..] = &handlers[..] {
            let message =
                format!("{hook} has the handlers {} and {}, and only one is allowed", one.name, other.name);
            return Err(Wait::new(WaitingFor::Extension, message));
        }
        Ok(handlers.pop())
    }

    /// The handler that a ClusterClass names.
    pub async fn named_handler(
        &self,
        view: &View,
        hook: Hook,
        name: &str,
        namespace: &str,
    ) -> Result<Handler, Wait> {
        let unusable = |problem: String| {
            Wait::new(WaitingFor::Extension, format!("The {hook} handler {name} {problem}"))
        };
        if !self.gates.runtime_sdk {
            return Err(unusable("cannot be called, because the feature gate RuntimeSDK is off".to_owned()));
        }
        let config_name = name.split_once('.').map_or("", |(_, config)| config);
        let configs = self.configs(view, hook).await?;
        let Some(config) = configs.iter().find(|config| config.metadata.name() == config_name) else {
            return Err(unusable(format!("is not registered: there is no ExtensionConfig {config_name:?}")));
        };
        let Some(listed) = config.status.handlers.iter().find(|it| it.name == name && is_for(it, hook))
        else {
            return Err(match check_discovered(config) {
                Err(wait) => unusable(format!("is not known yet. {wait}")),
                Ok(()) => unusable(format!("is not among the handlers of ExtensionConfig {config_name}")),
            });
        };
        if !selects(view, config, namespace).await? {
            return Err(unusable(format!("is not for namespace {namespace}: see its namespaceSelector")));
        }
        Ok(Handler::new(config, listed, hook, namespace))
    }

    /// There are none if a feature gate turns the hook off.
    async fn configs(&self, view: &View, hook: Hook) -> Result<Vec<Arc<ExtensionConfig>>, Wait> {
        let is_on = self.gates.runtime_sdk && (self.gates.in_place_updates || !hook.is_in_place());
        let crd =
            CustomResourceDefinition::of_kind(&ExtensionConfig::KIND.group, &ExtensionConfig::KIND.name);
        if !is_on || view.find::<CustomResourceDefinition>(crd).await?.is_empty() {
            return Ok(Vec::new());
        }
        let mut configs = view.all::<ExtensionConfig>().await?;
        configs.retain(|config| !config.metadata.is_deleting());
        Ok(configs)
    }
}

fn is_for(listed: &ExtensionHandler, hook: Hook) -> bool {
    listed.request_hook.hook == hook.to_string()
}

/// Succeeds if `status.handlers` can be relied on. After a failed discovery it still has the earlier handlers.
fn check_discovered(config: &ExtensionConfig) -> Result<(), Wait> {
    let discovered = config.status.conditions.get(condition::DISCOVERED);
    let is_current = discovered.is_some_and(|it| it.observed_generation == config.metadata.generation);
    let has_handlers =
        !config.status.handlers.is_empty() || config.status.conditions.is_true(condition::DISCOVERED);
    if has_handlers && (is_current || config.metadata.annotation(annotation::PAUSED).is_some()) {
        return Ok(());
    }
    let cause = discovered.filter(|_| is_current).map(|it| format!(": {}", it.message)).unwrap_or_default();
    let message = format!("ExtensionConfig {} has not been discovered{cause}", config.metadata.name());
    Err(Wait::new(WaitingFor::Extension, message))
}

async fn selects(view: &View, config: &ExtensionConfig, namespace: &str) -> Result<bool, Wait> {
    let Some(selector) = config.spec.namespace_selector.as_ref().filter(|it| !it.is_empty()) else {
        return Ok(true);
    };
    let fields = format!("metadata.name={namespace}");
    let found = view.select::<Namespace>(&Filter { fields, ..Filter::default() }).await?;
    Ok(found.iter().all(|namespace| selector.matches(namespace.metadata.labels.as_ref())))
}
