//! Asks an extension which handlers it has.

use std::collections::HashSet;
use std::sync::Arc;

use capstan_api::hooks::{self, Hook};
use capstan_api::{ExtensionConfig, ExtensionHandler, FailurePolicy, MetaExt};
use capstan_runtime::View;
use serde::Deserialize;
use serde_json::json;

use crate::handlers::{DEFAULT_TIMEOUT_SECONDS, MAX_TIMEOUT_SECONDS};
use crate::{Extensions, Handler, QueryError};

/// The limit of the ExtensionConfig's schema.
const MAX_HANDLERS: usize = 512;

#[derive(Deserialize)]
struct Discovered {
    handlers: Option<Vec<ExtensionHandler>>,
}

impl Extensions {
    /// The extension's handlers, as `status.handlers` lists them.
    pub async fn discover(
        &self,
        view: &View,
        config: &Arc<ExtensionConfig>,
    ) -> Result<Vec<ExtensionHandler>, QueryError> {
        let mut handler = Handler::new(config, &ExtensionHandler::default(), Hook::Discovery, "");
        handler.settings.clear();
        let mut answered = self.ask::<Discovered>(view, &handler, &json!({})).await?;
        for_status(answered.reply.handlers.take().unwrap_or_default(), config.metadata.name())
            .map_err(|problem| answered.reject(&problem))
    }
}

/// One invalid handler voids the whole reply. Leaving it out could skip a hook that its author relies on.
fn for_status(mut handlers: Vec<ExtensionHandler>, config: &str) -> Result<Vec<ExtensionHandler>, String> {
    if handlers.len() > MAX_HANDLERS {
        return Err(format!("it has more than {MAX_HANDLERS} handlers"));
    }
    let mut names: HashSet<String> = HashSet::new();
    for handler in &mut handlers {
        let name = handler.name.clone();
        if !is_dns_label(&name) {
            return Err("the name of a handler is not a DNS label".to_owned());
        }
        let timeout =
            handler.timeout_seconds.filter(|seconds| *seconds != 0).unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        let policy = handler.failure_policy.take().filter(|it| *it != FailurePolicy::Other(String::new()));
        let problem = if !names.insert(name.clone()) {
            "is listed twice".to_owned()
        } else if handler.request_hook.api_version != hooks::API_VERSION
            || Hook::parse(&handler.request_hook.hook).is_none()
        {
            "is for an unknown hook".to_owned()
        } else if !(1..=MAX_TIMEOUT_SECONDS).contains(&timeout) {
            format!("has a timeoutSeconds outside 0 to {MAX_TIMEOUT_SECONDS}")
        } else if matches!(policy, Some(FailurePolicy::Other(_))) {
            "has a failurePolicy that is neither Fail nor Ignore".to_owned()
        } else {
            handler.name = format!("{name}.{config}");
            (handler.timeout_seconds, handler.failure_policy) =
                (Some(timeout), policy.or(Some(FailurePolicy::Fail)));
            continue;
        };
        return Err(format!("handler {name} {problem}"));
    }
    // An extension may list them in another order each time, which must not cause a write.
    handlers.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(handlers)
}

fn is_dns_label(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=63).contains(&name.len())
        && name.bytes().all(is_allowed)
        && !name.starts_with('-')
        && !name.ends_with('-')
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn checked(change: Value) -> Result<Value, String> {
        let hook = json!({"apiVersion": hooks::API_VERSION, "hook": "BeforeClusterDelete"});
        let mut handlers = json!([{"name": "b", "requestHook": hook}, {"name": "a", "requestHook": hook}]);
        handlers[1].as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        for_status(serde_json::from_value(handlers).unwrap(), "demo").map(|handlers| json!(handlers[0]))
    }

    #[test]
    fn a_handler_gets_its_defaults_and_an_invalid_one_voids_the_reply() {
        let first = checked(json!({"timeoutSeconds": 0, "failurePolicy": ""})).unwrap();
        assert_eq!(
            json!([first["name"], first["timeoutSeconds"], first["failurePolicy"]]),
            json!(["a.demo", 10, "Fail"])
        );
        for (change, problem) in [
            (json!({"name": "b"}), "twice"),
            (json!({"name": "../a"}), "DNS label"),
            (json!({"timeoutSeconds": 31}), "timeoutSeconds"),
            (json!({"timeoutSeconds": -1}), "timeoutSeconds"),
            (json!({"failurePolicy": "Retry"}), "failurePolicy"),
            (json!({"requestHook": {"apiVersion": hooks::API_VERSION, "hook": "Discovery"}}), "unknown hook"),
            (json!({"requestHook": {"apiVersion": "v2", "hook": "BeforeClusterDelete"}}), "unknown hook"),
        ] {
            assert!(checked(change.clone()).unwrap_err().contains(problem), "{change}");
        }
    }
}
