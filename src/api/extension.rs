//! ExtensionConfig.

use std::collections::BTreeMap;

use super::conditions::Conditions;
use super::health_check::ConditionsDeprecated;
use super::names::{condition, group, provider};
use super::schema::{Crd, choice, object};
use super::{LabelSelector, ObjectMeta};
use crate::resource;

object! {
    /// Registers a Runtime Extension with Cluster API. Capstan keeps these objects, and calls no extension.
    pub struct ExtensionConfig {
        metadata: ObjectMeta,
        required spec: ExtensionConfigSpec,
        status: ExtensionConfigStatus,
    }

    /// The registration.
    pub struct ExtensionConfigSpec {
        required client_config: ExtensionEndpoint,
        /// Picks the namespaces whose objects the extension is for. The default is all of them.
        namespace_selector: Option<LabelSelector>,
        /// Values for the extension to interpret.
        settings: BTreeMap<String, String>,
    }

    /// Where the extension listens: a URL or a Service, but not both.
    pub struct ExtensionEndpoint [non_empty] {
        /// An https URL.
        url: Option<String> [len(1, 512)],
        service: Option<ExtensionService>,
        /// The authorities that vouch for the extension's certificate, as PEM in base64.
        ca_bundle: Option<String> [with("format", "byte"), len(1, 51_200)],
    }

    /// A Service of the management cluster.
    pub struct ExtensionService {
        /// The Service's namespace.
        required namespace: String [len(1, 63)],
        /// The Service's name.
        required name: String [len(1, 63)],
        /// What the paths of all requests start with.
        path: Option<String> [len(1, 512)],
        /// The Service's port. The default is 443.
        port: Option<i32>,
    }

    /// What is known of the extension.
    pub struct ExtensionConfigStatus [non_empty] {
        conditions: Conditions,
        /// What the extension offered when Cluster API last asked it.
        handlers: Vec<ExtensionHandler> [max_items(512), keyed(&["name"])],
        deprecated: ConditionsDeprecated,
    }

    pub struct ExtensionHandler {
        /// Unique among all extensions' handlers.
        required name: String [len(1, 512)],
        required request_hook: ExtensionHook,
        /// The longest that a call may take.
        timeout_seconds: Option<i32> [min(1)],
        failure_policy: Option<FailurePolicy>,
    }

    /// The hook that the handler answers.
    pub struct ExtensionHook {
        /// The hook's group and version.
        required api_version: String [len(1, 512)],
        /// The hook's name.
        required hook: String [len(1, 256)],
    }
}

choice! {
    /// Whether the caller carries on after a call has failed.
    pub enum FailurePolicy { Ignore, Fail }
}

resource!(ExtensionConfig, group::RUNTIME, "v1beta2", "extensionconfigs");

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<ExtensionConfig>(provider::CORE)
        .cluster_scoped()
        .short_name("ext")
        .paused_column()
        .condition_column("Discovered", condition::DISCOVERED)
        .age_column()
        .build()
}
