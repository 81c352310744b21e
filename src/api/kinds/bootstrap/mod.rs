//! KubeadmConfig and its template.

mod cluster;
mod discovery;
mod host;
mod node;

use std::fmt;

use schemars::{JsonSchema, Schema, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::json;

pub use self::cluster::*;
pub use self::discovery::*;
pub use self::host::*;
pub use self::node::*;
use crate::conditions::{Conditions, LegacyConditions};
use crate::crd::Crd;
use crate::names::{group, provider};
use crate::schema::{self, is_default};
use crate::{ObjectMeta, TemplateMeta, resource};

/// Generates the cloud-init or Ignition data with which a host runs kubeadm and becomes a Node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeadmConfig {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    #[serde(skip_serializing_if = "is_default")]
    pub spec: KubeadmConfigSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: KubeadmConfigStatus,
}

/// What the host does when it first boots.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct KubeadmConfigSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub cluster_configuration: ClusterConfiguration,
    #[serde(skip_serializing_if = "is_default")]
    pub init_configuration: InitConfiguration,
    #[serde(skip_serializing_if = "is_default")]
    pub join_configuration: JoinConfiguration,
    /// Files to write before any kubeadm command runs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 200))]
    pub files: Vec<File>,
    #[serde(skip_serializing_if = "is_default")]
    pub disk_setup: DiskSetup,
    /// Entries for /etc/fstab, each a list of its fields.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), transform = mount_fields)]
    pub mounts: Vec<Vec<String>>,
    /// Shell commands to run early in every boot.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 1000), inner(length(min = 1, max = 10_240)))]
    pub boot_commands: Vec<String>,
    /// Shell commands to run before kubeadm.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 1000), inner(length(min = 1, max = 10_240)))]
    pub pre_kubeadm_commands: Vec<String>,
    /// Shell commands to run after kubeadm. Under cloud-init they run even if it fails.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 1000), inner(length(min = 1, max = 10_240)))]
    pub post_kubeadm_commands: Vec<String>,
    /// Accounts to create.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100))]
    pub users: Vec<User>,
    #[serde(skip_serializing_if = "is_default")]
    pub ntp: Ntp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<Format>,
    /// The log level of kubeadm.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verbosity: Option<i32>,
    #[serde(skip_serializing_if = "is_default")]
    pub ignition: Ignition,
}

/// Settings for the Ignition format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct Ignition {
    #[serde(skip_serializing_if = "is_default")]
    pub container_linux_config: ContainerLinuxConfig,
}

/// A Container Linux Config to append to the generated one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ContainerLinuxConfig {
    /// The config, as YAML.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 32_768))]
    pub additional_config: Option<String>,
    /// Whether an unknown key in it is an error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strict: Option<bool>,
}

/// The KubeadmConfig as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct KubeadmConfigStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    #[serde(skip_serializing_if = "is_default")]
    pub initialization: KubeadmConfigInitialization,
    /// The Secret that holds the bootstrap data.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub data_secret_name: Option<String>,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub observed_generation: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub deprecated: KubeadmConfigDeprecated,
}

/// Milestones of creation. Once true, each stays true.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct KubeadmConfigInitialization {
    /// The bootstrap data is in its Secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_secret_created: Option<bool>,
}

/// Status that is kept for clients of older API versions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeadmConfigDeprecated {
    #[serde(skip_serializing_if = "is_default")]
    pub v1beta1: KubeadmConfigLegacyStatus,
}

/// Status that only v1beta1 has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeadmConfigLegacyStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: LegacyConditions,
    /// A code for a failure that cannot be recovered from.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub failure_reason: Option<String>,
    /// A description of that failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 10_240))]
    pub failure_message: Option<String>,
}

/// What KubeadmConfigs are made from, one for each Machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeadmConfigTemplate {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    #[serde(skip_serializing_if = "is_default")]
    pub spec: KubeadmConfigTemplateSpec,
}

/// The template's content.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeadmConfigTemplateSpec {
    pub template: KubeadmConfigTemplateBody,
}

/// What each KubeadmConfig starts as.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct KubeadmConfigTemplateBody {
    #[serde(skip_serializing_if = "is_default")]
    pub metadata: TemplateMeta,
    #[serde(skip_serializing_if = "is_default")]
    pub spec: KubeadmConfigSpec,
}

/// The form of the bootstrap data. The default is cloud-config.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Format {
    #[default]
    #[serde(rename = "cloud-config")]
    CloudConfig,
    #[serde(rename = "ignition")]
    Ignition,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

impl Format {
    pub fn as_str(&self) -> &str {
        match self {
            Self::CloudConfig => "cloud-config",
            Self::Ignition => "ignition",
            Self::Other(name) => name,
        }
    }
}

resource!(KubeadmConfig, group::BOOTSTRAP, "v1beta2", "kubeadmconfigs");
resource!(KubeadmConfigTemplate, group::BOOTSTRAP, "v1beta2", "kubeadmconfigtemplates");

impl KubeadmConfigSpec {
    /// Unsets the defaults that earlier releases of Cluster API stored. They mean the same as no value.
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
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(description = "")]
pub struct Sensitive(pub String);

impl fmt::Debug for Sensitive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

/// Constrains a list of command-line flags to have each flag at most once. `field` is for the message.
fn unique_flags(field: &'static str) -> impl Fn(&mut Schema) {
    move |flags| {
        let rule = "self.all(x, self.exists_one(y, x.name == y.name))";
        schema::cel_rule(rule, format!("{field} name must be unique"))(flags);
        schema::list_map_keys(&["name", "value"])(flags);
    }
}

/// Constrains each entry of `mounts`, which is itself a list of strings.
fn mount_fields(mounts: &mut Schema) {
    let text = json!({"type": "string", "minLength": 1, "maxLength": 512});
    let mut entry = json_schema!({"type": "array", "minItems": 1, "maxItems": 100, "items": text});
    schema::no_list_type(&mut entry);
    mounts.insert("items".to_owned(), entry.into());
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
