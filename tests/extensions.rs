//! Runtime Extensions. Each test serves the sandbox's example extension, and replaces the replies that it is about.

mod crashes;
mod discovery;
mod in_place;
mod lifecycle;
mod patches;

use std::ops::Deref;

use capstan_api::pki::KeyPair;
use serde_json::{Value, json};
use tokio_rustls::TlsAcceptor;

use crate::support::extension::{Reply, Server, plain_tls};
use crate::support::{Test, condition, management};
use crate::topology::{CLUSTER, class};

const CONTROLLERS: &str = "cluster,clusterclass,topology,machine,machineset,machinedeployment";
const RECONCILED: &str = "TopologyReconciled";

pub struct Extension {
    server: Server,
    /// ExtensionConfigs have no namespace, so a second manager, with a watch filter, discovers this one alone.
    pub discoverer: Test,
}

impl Extension {
    /// Returns once it has been discovered.
    pub fn start(test: &Test) -> Self {
        Self::start_with(test, json!({}))
    }

    fn start_with(test: &Test, handler_fields: Value) -> Self {
        let mut extension = Self::serve(test, &handler_fields, plain_tls);
        extension.discoverer.manager.start();
        test.apply(extension.manifest());
        test.wait_condition(&extension.config, "Discovered", "True");
        extension
    }

    /// Leaves it to the test to apply the manifest, and to start the discoverer.
    fn serve(test: &Test, handler_fields: &Value, tls: impl FnOnce(&KeyPair) -> TlsAcceptor) -> Self {
        let (namespace, filter) =
            (format!("{}-extension", test.namespace), format!("--watch-filter={}", test.namespace));
        let discoverer = Test::prepare_in(management(), namespace, "extensionconfig", &[&filter]);
        Self { server: Server::start(test, handler_fields, tls), discoverer }
    }
}

impl Deref for Extension {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl Drop for Extension {
    fn drop(&mut self) {
        _ = management().request(
            "DELETE",
            &self.discoverer.path(&self.config),
            "application/json",
            &json!({}),
        );
    }
}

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
