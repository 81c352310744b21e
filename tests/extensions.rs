//! Runtime Extensions. Each test serves the sandbox's example extension, and replaces the replies that it is about.

mod crashes;
mod discovery;
mod in_place;
mod lifecycle;
mod patches;
mod server;

use serde_json::{Value, json};

use self::server::{Extension, Reply};
use crate::support::{Test, condition};
use crate::topology::{CLUSTER, class};

const RECONCILED: &str = "TopologyReconciled";

/// The topology tests' class, with the extension's patch and variable after the inline ones.
fn extended_class(test: &Test, extension: &Extension) -> Value {
    let mut class = class(test);
    let external = json!({
        "discoverVariablesExtension": extension.handler("discover-variables"),
        "generatePatchesExtension": extension.handler("generate-patches"),
        "validateTopologyExtension": extension.handler("validate-topology"),
    });
    class["spec"]["patches"].as_array_mut().unwrap().push(json!({"name": "motd", "external": external}));
    class
}

fn edit_topology(test: &Test, patch: Value) {
    test.patch(CLUSTER, json!({"spec": {"topology": patch}}));
}

/// Waits until the condition's message has all the phrases. Returns the condition.
#[track_caller]
fn wait_for_message(test: &Test, object: &str, r#type: &str, phrases: &[&str]) -> Value {
    let found = test.wait(object, |found| {
        let message = condition(found, r#type)["message"].as_str().unwrap_or_default();
        phrases.iter().all(|phrase| message.contains(phrase))
    });
    condition(&found, r#type).clone()
}
