//! KubeadmConfig and its template.

mod cluster;
mod discovery;
mod host;
mod node;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use cluster::*;
pub use discovery::*;
pub use host::*;
pub use node::*;

use super::conditions::{Conditions, LegacyConditions};
use super::names::{group, provider};
use super::schema::{Crd, HasSchema, Schema, choice, object};
use super::{ObjectMeta, TemplateMeta};
use crate::resource;

object! {
    /// Generates the cloud-init or Ignition data with which a host runs kubeadm and becomes a Node.
    pub struct KubeadmConfig {
        metadata: ObjectMeta,
        spec: KubeadmConfigSpec,
        status: KubeadmConfigStatus,
    }

    /// What the host does when it first boots.
    pub struct KubeadmConfigSpec [non_empty] {
        cluster_configuration: ClusterConfiguration,
        init_configuration: InitConfiguration,
        join_configuration: JoinConfiguration,
        /// Files to write before any kubeadm command runs.
        files: Vec<File> [items(1, 200)],
        disk_setup: DiskSetup,
        /// Entries for /etc/fstab, each a list of its fields.
        mounts: Vec<Vec<String>> [
            items(1, 100),
            each(|mount| mount.strings(100, 512).without("x-kubernetes-list-type")),
        ],
        /// Shell commands to run early in every boot.
        boot_commands: Vec<String> [strings(1000, 10_240)],
        /// Shell commands to run before kubeadm.
        pre_kubeadm_commands: Vec<String> [strings(1000, 10_240)],
        /// Shell commands to run after kubeadm. Under cloud-init they run even if it fails.
        post_kubeadm_commands: Vec<String> [strings(1000, 10_240)],
        /// Accounts to create.
        users: Vec<User> [items(1, 100)],
        ntp: Ntp,
        format: Option<Format>,
        /// The log level of kubeadm.
        verbosity: Option<i32>,
        ignition: Ignition,
    }

    /// Settings for the Ignition format.
    pub struct Ignition [non_empty] {
        container_linux_config: ContainerLinuxConfig,
    }

    /// A Container Linux Config to append to the generated one.
    pub struct ContainerLinuxConfig [non_empty] {
        /// The config, as YAML.
        additional_config: Option<String> [len(1, 32_768)],
        /// Whether an unknown key in it is an error.
        strict: Option<bool>,
    }

    /// The KubeadmConfig as it was last seen.
    pub struct KubeadmConfigStatus [non_empty] {
        conditions: Conditions,
        initialization: KubeadmConfigInitialization,
        /// The Secret that holds the bootstrap data.
        data_secret_name: Option<String> [len(1, 253)],
        /// The generation that this status describes.
        observed_generation: Option<i64> [min(1)],
        deprecated: KubeadmConfigDeprecated,
    }

    /// Milestones of creation. Once true, each stays true.
    pub struct KubeadmConfigInitialization [non_empty] {
        /// The bootstrap data is in its Secret.
        data_secret_created: Option<bool>,
    }

    /// Status that is kept for clients of older API versions.
    pub struct KubeadmConfigDeprecated {
        v1beta1: KubeadmConfigLegacyStatus,
    }

    /// Status that only v1beta1 has.
    pub struct KubeadmConfigLegacyStatus {
        conditions: LegacyConditions,
        /// A code for a failure that cannot be recovered from.
        failure_reason: Option<String> [len(1, 256)],
        /// An account of that failure.
        failure_message: Option<String> [len(1, 10_240)],
    }

    /// What KubeadmConfigs are made from, one for each Machine.
    pub struct KubeadmConfigTemplate {
        metadata: ObjectMeta,
        spec: KubeadmConfigTemplateSpec,
    }

    /// The template's content.
    pub struct KubeadmConfigTemplateSpec {
        required template: KubeadmConfigTemplateBody,
    }

    /// What each KubeadmConfig starts as.
    pub struct KubeadmConfigTemplateBody [non_empty] {
        metadata: TemplateMeta,
        spec: KubeadmConfigSpec,
    }
}

choice! {
    /// The form of the bootstrap data. The default is cloud-config.
    pub enum Format { CloudConfig = "cloud-config", Ignition = "ignition" }
}

resource!(KubeadmConfig, group::BOOTSTRAP, "v1beta2", "kubeadmconfigs");
resource!(KubeadmConfigTemplate, group::BOOTSTRAP, "v1beta2", "kubeadmconfigtemplates");

impl KubeadmConfigSpec {
    /// Earlier releases of Cluster API stored these defaults, which mean the same as no value.
    pub fn without_old_defaults(mut self) -> Self {
        self.format.take_if(|format| *format == Format::CloudConfig);
        for run in [&mut self.init_configuration.run, &mut self.join_configuration.run] {
            run.node_registration
                .image_pull_policy
                .take_if(|policy| *policy == ImagePullPolicy::IfNotPresent);
        }
        self
    }
}

/// A string that `Debug` does not show.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Sensitive(pub String);

impl fmt::Debug for Sensitive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl HasSchema for Sensitive {
    fn schema() -> Schema {
        String::schema()
    }
}

impl Schema {
    /// A list of strings, where neither the list nor a string may be empty.
    fn strings(self, max_items: u32, max_len: u32) -> Self {
        self.items(1, max_items).each(|item| item.len(1, max_len))
    }

    /// Command-line flags, each at most once. `field` is for the message.
    fn flags(self, field: &str) -> Self {
        let unique = "self.all(x, self.exists_one(y, x.name == y.name))";
        self.items(1, 100).keyed(&["name", "value"]).rule(unique, &format!("{field} name must be unique"))
    }
}

pub(super) fn crds() -> Vec<serde_json::Value> {
    let config = Crd::of::<KubeadmConfig>(provider::BOOTSTRAP)
        .cluster_column()
        .paused_column()
        .column("Data secret created", "string", ".status.initialization.dataSecretCreated")
        .age_column();
    let template = Crd::of::<KubeadmConfigTemplate>(provider::BOOTSTRAP)
        .class_column()
        .column("Cluster", "string", r#".metadata.ownerReferences[?(@.kind=="Cluster")].name"#)
        .age_column();
    vec![config.build(), template.build()]
}
