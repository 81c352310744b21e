//! Shapes that several kinds share.

use std::collections::BTreeMap;

use super::conditions::LegacyConditions;
use super::schema::{choice, object};

object! {
    /// Points at a provider's object in the same namespace. The labels on its CRD say which version to use.
    pub struct ObjectRef {
        /// The object's API group, without a version.
        required api_group: String [dns_subdomain],
        /// The object's kind.
        required kind: String [kind_name],
        /// The object's name.
        required name: String [dns_subdomain],
    }

    /// Points at a template in the same namespace.
    pub struct TemplateRef {
        /// The template's group and version.
        required api_version: String [group_and_version],
        /// The template's kind.
        required kind: String [kind_name],
        /// The template's name.
        required name: String [dns_subdomain],
    }

    /// Labels and annotations for the objects that are made from this one.
    pub struct TemplateMeta [non_empty] {
        /// The labels to set.
        labels: BTreeMap<String, String>,
        /// The annotations to set.
        annotations: BTreeMap<String, String>,
    }

    /// Where the cluster's API server is reached.
    pub struct ApiEndpoint [non_empty] {
        /// A DNS name or an IP address.
        host: Option<String> [len(1, 512)],
        /// The TCP port.
        port: Option<i32> [range(1, 65_535)],
    }

    /// A zone, rack or other place whose machines may fail together.
    pub struct FailureDomain {
        /// The provider's name for it.
        required name: String [len(1, 256)],
        /// Whether control-plane Machines may be placed here.
        control_plane: Option<bool>,
        /// Details that only the provider interprets.
        attributes: BTreeMap<String, String>,
    }

    /// A further condition that must be good for a summary condition to be True.
    pub struct Gate {
        /// The type of the condition.
        required condition_type: String [condition_type],
        polarity: Option<Polarity>,
    }

    /// How many Machines run one Kubernetes version.
    pub struct VersionCount {
        /// The Kubernetes version.
        required version: String [len(1, 256)],
        /// The number of Machines that run it.
        replicas: Option<i32> [min(1)],
    }

    /// Status that is kept for clients of older API versions.
    pub struct Deprecated {
        v1beta1: LegacyStatus,
    }

    /// Status that only v1beta1 has.
    pub struct LegacyStatus {
        conditions: LegacyConditions,
        /// A provider's code for a failure that it cannot recover from.
        failure_reason: Option<String>,
        /// A provider's account of that failure.
        failure_message: Option<String> [len(1, 10_240)],
    }
}

choice! {
    /// Which status is the good one: True for Positive, which is the default, and False for Negative.
    pub enum Polarity { Positive, Negative }
}

impl TemplateRef {
    pub fn group(&self) -> &str {
        self.api_version.split('/').next().unwrap_or_default()
    }
}

impl ApiEndpoint {
    /// `host:port`, with an IPv6 address in brackets.
    pub fn address(&self) -> Option<String> {
        let (host, port) = self.host.as_ref().zip(self.port)?;
        Some(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }

    pub fn is_complete(&self) -> bool {
        self.host.is_some() && self.port.is_some()
    }
}
