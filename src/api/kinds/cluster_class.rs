//! The ClusterClass kind.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::conditions::Conditions;
use crate::crd::Crd;
use crate::health_check::{ConditionsDeprecated, HealthChecks, HealthRemediation};
use crate::names::{condition, group, provider};
use crate::schema::{self, is_default};
use crate::topology::{DeploymentDeletion, DeploymentRemediation, DeploymentStrategy};
use crate::variable::{VariableDefinition, VariableStatus};
use crate::{Gate, MachineDeletion, MachineTaint, ObjectMeta, TemplateMeta, TemplateRef, resource};

/// A template for whole Clusters. A change to it reaches every Cluster whose `spec.topology` names it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterClass {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: ClusterClassSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: ClusterClassStatus,
}

/// What the class's Clusters are made of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterClassSpec {
    /// Further conditions that count towards Available, for a Cluster that names none itself.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32), transform = schema::list_map_keys(&["conditionType"]))]
    pub availability_gates: Vec<Gate>,
    pub infrastructure: InfrastructureClass,
    pub control_plane: ControlPlaneClass,
    #[serde(skip_serializing_if = "is_default")]
    pub workers: WorkersClass,
    /// What each Cluster can or must set, for the patches to use.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 1000))]
    pub variables: Vec<VariableDefinition>,
    /// Changes to the templates, made for each Cluster in this order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 1000))]
    pub patches: Vec<Patch>,
    #[serde(skip_serializing_if = "is_default")]
    pub upgrade: ClassUpgrade,
    /// The versions that a Cluster may have, oldest first. With these, an upgrade may skip minor releases: the
    /// control plane passes through the latest of each.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), inner(length(min = 1, max = 256)))]
    pub kubernetes_versions: Vec<String>,
}

/// How an object is named.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ClassNaming {
    /// A Go template over `.cluster.name` and `.random`, and for workers `.machineDeployment.topologyName` or
    /// `.machinePool.topologyName`. A name over 63 characters is cut short, and ends in 5 random ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub template: Option<String>,
}

/// Names a template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TemplateUse {
    pub template_ref: TemplateRef,
}

/// What all of a cluster's Machines share, such as a network.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct InfrastructureClass {
    pub template_ref: TemplateRef,
    #[serde(skip_serializing_if = "is_default")]
    pub naming: ClassNaming,
}

/// What the control plane and each kind of worker can set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClassPart {
    #[serde(skip_serializing_if = "is_default")]
    pub metadata: TemplateMeta,
    #[serde(skip_serializing_if = "is_default")]
    pub naming: ClassNaming,
    /// Taints for the Nodes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 64), transform = schema::list_map_keys(&["key", "effect"]))]
    pub taints: Vec<MachineTaint>,
}

/// The control plane.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ControlPlaneClass {
    #[serde(flatten)]
    pub part: ClassPart,
    pub template_ref: TemplateRef,
    /// The template of the control plane's hosts. A hosted control plane has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine_infrastructure: Option<TemplateUse>,
    #[serde(skip_serializing_if = "is_default")]
    pub health_check: ControlPlaneClassHealthCheck,
    #[serde(skip_serializing_if = "is_default")]
    pub deletion: MachineDeletion,
    /// Further conditions of each Machine that count towards Ready.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32), transform = schema::list_map_keys(&["conditionType"]))]
    pub readiness_gates: Vec<Gate>,
}

/// The health check of the control plane's Machines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ControlPlaneClassHealthCheck {
    #[serde(skip_serializing_if = "is_default")]
    pub checks: HealthChecks,
    #[serde(skip_serializing_if = "is_default")]
    pub remediation: HealthRemediation,
}

/// The kinds of worker that a Cluster can have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct WorkersClass {
    /// The classes that a Cluster's MachineDeployments can use.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), transform = schema::list_map_keys(&["class"]))]
    pub machine_deployments: Vec<DeploymentClass>,
    /// The classes that a Cluster's MachinePools can use.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), transform = schema::list_map_keys(&["class"]))]
    pub machine_pools: Vec<PoolClass>,
}

/// What both kinds of worker class can set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkerClass {
    #[serde(flatten)]
    pub part: ClassPart,
    /// The name of this worker class, which a Cluster's topology refers to.
    #[schemars(length(min = 1, max = 256))]
    pub class: String,
    /// The template of the bootstrap configuration.
    pub bootstrap: TemplateUse,
    /// The template of the hosts.
    pub infrastructure: TemplateUse,
    /// How long a Machine must be Ready to count as Available.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub min_ready_seconds: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DeploymentClass {
    #[serde(flatten)]
    pub worker: WorkerClass,
    #[serde(skip_serializing_if = "is_default")]
    pub health_check: DeploymentClassHealthCheck,
    /// The failure domain to place the Machines in.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub failure_domain: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub deletion: DeploymentDeletion,
    /// Further conditions of each Machine that count towards Ready.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32), transform = schema::list_map_keys(&["conditionType"]))]
    pub readiness_gates: Vec<Gate>,
    #[serde(skip_serializing_if = "is_default")]
    pub rollout: DeploymentClassRollout,
}

/// The health check of each deployment's Machines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct DeploymentClassHealthCheck {
    #[serde(skip_serializing_if = "is_default")]
    pub checks: HealthChecks,
    #[serde(skip_serializing_if = "is_default")]
    pub remediation: DeploymentRemediation,
}

/// How Machines are replaced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct DeploymentClassRollout {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strategy: Option<DeploymentStrategy>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PoolClass {
    #[serde(flatten)]
    pub worker: WorkerClass,
    /// The failure domains to spread the pool over.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), inner(length(min = 1, max = 256)))]
    pub failure_domains: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub deletion: MachineDeletion,
}

/// How upgrades are planned.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ClassUpgrade {
    #[serde(skip_serializing_if = "is_default")]
    pub external: ExternalUpgrade,
}

/// Has a Runtime Extension plan each upgrade.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ExternalUpgrade {
    /// The extension that gives the steps of an upgrade.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub generate_upgrade_plan_extension: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Patch {
    /// The patch's name, which is unique within the class.
    #[schemars(length(min = 1, max = 256))]
    pub name: String,
    /// What the patch is for.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub description: Option<String>,
    /// A Go template. If set, the patch is applied only when the template's output is `true`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub enabled_if: Option<String>,
    /// The changes, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub definitions: Vec<PatchDefinition>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub external: Option<ExternalPatch>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PatchDefinition {
    pub selector: PatchSelector,
    /// The changes to each template that is selected, in order.
    #[schemars(length(min = 1, max = 100))]
    pub json_patches: Vec<JsonPatch>,
}

/// Picks templates. All three fields must match.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PatchSelector {
    /// The group and version, as the class's reference to the template has them.
    #[schemars(transform = schema::group_and_version)]
    pub api_version: String,
    /// The template's kind.
    #[schemars(transform = schema::kind_name)]
    pub kind: String,
    pub match_resources: PatchUses,
}

/// What the template is used for. Any one of these is enough.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct PatchUses {
    /// The control plane, or its hosts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane: Option<bool>,
    /// The infrastructure cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub infrastructure_cluster: Option<bool>,
    /// A MachineDeployment of one of these classes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine_deployment_class: Option<ClassNames>,
    /// A MachinePool of one of these classes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine_pool_class: Option<ClassNames>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClassNames {
    /// Each may start or end with `*`, which stands for any text.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), inner(length(min = 1, max = 256)))]
    pub names: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct JsonPatch {
    pub op: PatchOperation,
    /// A JSON pointer that starts with `/spec/`. In a list, an item can be added only at `0` (first) or `-` (last).
    #[schemars(length(min = 1, max = 512))]
    pub path: String,
    /// A literal value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_from: Option<PatchValue>,
}

/// Where the value comes from. Set one field.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PatchValue {
    /// A variable or a part of one, such as `proxy.hosts[0]` or `builtin.cluster.name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub variable: Option<String>,
    /// A Go template over the variables, whose output is read as YAML.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 10_240))]
    pub template: Option<String>,
}

/// The handlers of a Runtime Extension that implement the patch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ExternalPatch {
    /// The extension that gives the patches.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub generate_patches_extension: Option<String>,
    /// The extension that validates the patched templates.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub validate_topology_extension: Option<String>,
    /// The extension that defines variables.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub discover_variables_extension: Option<String>,
    /// Passed to the extensions.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: BTreeMap<String, String>,
}

/// The class as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ClusterClassStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    /// The variables that a Cluster can set.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub variables: Vec<VariableStatus>,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub observed_generation: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub deprecated: ConditionsDeprecated,
}

/// The JSON Patch operation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PatchOperation {
    #[default]
    #[serde(rename = "add")]
    Add,
    #[serde(rename = "replace")]
    Replace,
    #[serde(rename = "remove")]
    Remove,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

resource!(ClusterClass, group::CORE, "v1beta2", "clusterclasses");

/// What a class uses a template for. A worker class is given by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TemplatePurpose<'a> {
    Infrastructure,
    ControlPlane,
    Deployment(&'a str),
    Pool(&'a str),
}

impl ClusterClassSpec {
    /// The templates that patches can change. Those of health checks are not among them.
    pub fn templates(&self) -> Vec<(TemplatePurpose<'_>, &TemplateRef)> {
        let mut all = vec![
            (TemplatePurpose::Infrastructure, &self.infrastructure.template_ref),
            (TemplatePurpose::ControlPlane, &self.control_plane.template_ref),
        ];
        if let Some(hosts) = &self.control_plane.machine_infrastructure {
            all.push((TemplatePurpose::ControlPlane, &hosts.template_ref));
        }
        let deployments = self
            .workers
            .machine_deployments
            .iter()
            .map(|it| (TemplatePurpose::Deployment(&it.worker.class), &it.worker));
        let pools =
            self.workers.machine_pools.iter().map(|it| (TemplatePurpose::Pool(&it.worker.class), &it.worker));
        for (purpose, worker) in deployments.chain(pools) {
            all.extend([
                (purpose, &worker.bootstrap.template_ref),
                (purpose, &worker.infrastructure.template_ref),
            ]);
        }
        all
    }

    /// Whether a Runtime Extension defines some of the variables. All of them are then listed only in the status.
    pub fn discovers_variables(&self) -> bool {
        self.external_patches().any(|(_, external)| external.discover_variables_extension.is_some())
    }

    /// The patches that Runtime Extensions implement, each with its name.
    pub fn external_patches(&self) -> impl Iterator<Item = (&str, &ExternalPatch)> {
        self.patches.iter().filter_map(|patch| Some((patch.name.as_str(), patch.external.as_ref()?)))
    }
}

impl ClusterClass {
    /// The definitions that the Clusters' variables must satisfy. The error is the end of a sentence whose subject is
    /// the class.
    pub fn variable_definitions(&self) -> Result<Vec<VariableDefinition>, String> {
        if !self.spec.discovers_variables() {
            return Ok(self.spec.variables.clone());
        }
        let ready = self.status.conditions.state(condition::VARIABLES_READY);
        if self.status.observed_generation != self.metadata.generation {
            return Err("is waiting for its variables to be discovered".to_owned());
        } else if !ready.is_true() {
            return Err(format!("has no usable variables: {}", ready.message));
        }
        let definitions = self.status.variables.iter().filter_map(|variable| {
            Some(VariableDefinition {
                name: variable.name.clone(),
                terms: variable.definitions.first()?.terms.clone(),
            })
        });
        Ok(definitions.collect())
    }
}

impl PatchSelector {
    /// Whether the patch applies to `template`, where the class uses it for `purpose`.
    pub fn selects(&self, purpose: TemplatePurpose<'_>, template: &TemplateRef) -> bool {
        let uses = &self.match_resources;
        let lists = |listed: &Option<ClassNames>, class: &str| {
            listed.iter().flat_map(|listed| &listed.names).any(|name| {
                name == class
                    || name.strip_prefix('*').is_some_and(|end| class.ends_with(end))
                    || name.strip_suffix('*').is_some_and(|start| class.starts_with(start))
            })
        };
        (&self.api_version, &self.kind) == (&template.api_version, &template.kind)
            && match purpose {
                TemplatePurpose::Infrastructure => uses.infrastructure_cluster == Some(true),
                TemplatePurpose::ControlPlane => uses.control_plane == Some(true),
                TemplatePurpose::Deployment(class) => lists(&uses.machine_deployment_class, class),
                TemplatePurpose::Pool(class) => lists(&uses.machine_pool_class, class),
            }
    }
}

pub(super) fn crd() -> Value {
    Crd::of::<ClusterClass>(provider::CORE)
        .short_name("cc")
        .paused_column()
        .condition_column("Variables Ready", "VariablesReady")
        .age_column()
        .build()
}
