//! ClusterClass.

use std::collections::BTreeMap;

use serde_json::Value;

use super::conditions::Conditions;
use super::health_check::{ConditionsDeprecated, HealthChecks, HealthRemediation};
use super::names::{group, provider};
use super::schema::{Crd, choice, object};
use super::topology::{DeploymentDeletion, DeploymentRemediation, DeploymentStrategy};
use super::variable::{VariableDefinition, VariableStatus};
use super::{Gate, MachineDeletion, MachineTaint, ObjectMeta, TemplateMeta, TemplateRef};
use crate::resource;

object! {
    /// A pattern for Clusters. A change to it reaches every Cluster whose `spec.topology` names it.
    pub struct ClusterClass {
        metadata: ObjectMeta,
        required spec: ClusterClassSpec,
        status: ClusterClassStatus,
    }

    /// What the class's Clusters are made of.
    pub struct ClusterClassSpec {
        /// Further conditions that count towards Available, for a Cluster that names none itself.
        availability_gates: Vec<Gate> [items(1, 32), keyed(&["conditionType"])],
        required infrastructure: InfrastructureClass,
        required control_plane: ControlPlaneClass,
        workers: WorkersClass,
        /// What each Cluster can or must set, for the patches to use.
        variables: Vec<VariableDefinition> [items(1, 1000)],
        /// Changes to the templates, made for each Cluster in this order.
        patches: Vec<Patch> [items(1, 1000)],
        upgrade: ClassUpgrade,
        /// The versions that a Cluster may have, oldest first. With these, an upgrade may skip minor releases: the
        /// control plane passes through the latest of each.
        kubernetes_versions: Vec<String> [items(1, 100), each(|version| version.len(1, 256))],
    }

    /// How an object is named.
    pub struct ClassNaming [non_empty] {
        /// A Go template over `.cluster.name` and `.random`, and for workers `.machineDeployment.topologyName` or
        /// `.machinePool.topologyName`. A name over 63 characters is cut short, and ends in 5 random ones.
        template: Option<String> [len(1, 1024)],
    }

    /// Names a template.
    pub struct TemplateUse {
        required template_ref: TemplateRef,
    }

    /// What all of a cluster's Machines share, such as a network.
    pub struct InfrastructureClass {
        required template_ref: TemplateRef,
        naming: ClassNaming,
    }

    /// What the control plane and each kind of worker can set.
    pub struct ClassPart {
        metadata: TemplateMeta,
        naming: ClassNaming,
        /// Taints for the Nodes.
        taints: Vec<MachineTaint> [items(1, 64), keyed(&["key", "effect"])],
    }

    /// The control plane.
    pub struct ControlPlaneClass {
        ..part: ClassPart,
        required template_ref: TemplateRef,
        /// The template of the control plane's hosts. A hosted control plane has none.
        machine_infrastructure: Option<TemplateUse>,
        health_check: ControlPlaneClassHealthCheck,
        deletion: MachineDeletion,
        /// Further conditions of each Machine that count towards Ready.
        readiness_gates: Vec<Gate> [items(1, 32), keyed(&["conditionType"])],
    }

    /// The health check of the control plane's Machines.
    pub struct ControlPlaneClassHealthCheck [non_empty] {
        checks: HealthChecks,
        remediation: HealthRemediation,
    }

    /// The kinds of worker that a Cluster can have.
    pub struct WorkersClass [non_empty] {
        /// Patterns for MachineDeployments.
        machine_deployments: Vec<DeploymentClass> [items(1, 100), keyed(&["class"])],
        /// Patterns for MachinePools.
        machine_pools: Vec<PoolClass> [items(1, 100), keyed(&["class"])],
    }

    /// What both kinds of worker class can set.
    pub struct WorkerClass {
        ..part: ClassPart,
        /// The name by which a Cluster asks for it.
        required class: String [len(1, 256)],
        /// The template of the bootstrap configuration.
        required bootstrap: TemplateUse,
        /// The template of the hosts.
        required infrastructure: TemplateUse,
        /// How long a Machine must be Ready to count as Available.
        min_ready_seconds: Option<i32> [min(0)],
    }

    pub struct DeploymentClass {
        ..worker: WorkerClass,
        health_check: DeploymentClassHealthCheck,
        /// The failure domain to place the Machines in.
        failure_domain: Option<String> [len(1, 256)],
        deletion: DeploymentDeletion,
        /// Further conditions of each Machine that count towards Ready.
        readiness_gates: Vec<Gate> [items(1, 32), keyed(&["conditionType"])],
        rollout: DeploymentClassRollout,
    }

    /// The health check of each deployment's Machines.
    pub struct DeploymentClassHealthCheck [non_empty] {
        checks: HealthChecks,
        remediation: DeploymentRemediation,
    }

    /// How Machines are replaced.
    pub struct DeploymentClassRollout [non_empty] {
        strategy: Option<DeploymentStrategy>,
    }

    pub struct PoolClass {
        ..worker: WorkerClass,
        /// The failure domains to spread the pool over.
        failure_domains: Vec<String> [max_items(100), each(|name| name.len(1, 256))],
        deletion: MachineDeletion,
    }

    /// How upgrades are planned.
    pub struct ClassUpgrade [non_empty] {
        external: ExternalUpgrade,
    }

    /// Needs a Runtime Extension, so Capstan refuses it.
    pub struct ExternalUpgrade [non_empty] {
        /// The extension that gives the steps of an upgrade.
        generate_upgrade_plan_extension: Option<String> [len(1, 512)],
    }

    pub struct Patch {
        /// Tells it from the class's other patches.
        required name: String [len(1, 256)],
        /// What it is for.
        description: Option<String> [len(1, 1024)],
        /// A Go template. If it is set, the patch is made only where it gives `true`.
        enabled_if: Option<String> [len(1, 256)],
        /// The changes, in order.
        definitions: Vec<PatchDefinition> [max_items(100)],
        external: Option<ExternalPatch>,
    }

    pub struct PatchDefinition {
        required selector: PatchSelector,
        /// The changes to each template that is selected, in order.
        required json_patches: Vec<JsonPatch> [items(1, 100)],
    }

    /// Picks templates. All three fields must match.
    pub struct PatchSelector {
        /// The group and version, as the class's reference to the template has them.
        required api_version: String [group_and_version],
        /// The template's kind.
        required kind: String [kind_name],
        required match_resources: PatchUses,
    }

    /// What the template is used for. Any one of these is enough.
    pub struct PatchUses [non_empty] {
        /// The control plane, or its hosts.
        control_plane: Option<bool>,
        /// The infrastructure cluster.
        infrastructure_cluster: Option<bool>,
        /// A MachineDeployment of one of these classes.
        machine_deployment_class: Option<ClassNames>,
        /// A MachinePool of one of these classes.
        machine_pool_class: Option<ClassNames>,
    }

    pub struct ClassNames {
        /// Each may start or end with `*`, which stands for any text.
        names: Vec<String> [max_items(100), each(|name| name.len(1, 256))],
    }

    pub struct JsonPatch {
        required op: PatchOperation,
        /// A JSON pointer that starts with `/spec/`. Of a list, only the positions `0` and `-` can be added at.
        required path: String [len(1, 512)],
        /// The value, as it stands.
        value: Option<Value>,
        value_from: Option<PatchValue>,
    }

    /// Where the value comes from. Set one field.
    pub struct PatchValue {
        /// A variable or a part of one, such as `proxy.hosts[0]` or `builtin.cluster.name`.
        variable: Option<String> [len(1, 256)],
        /// A Go template over the variables, whose output is read as YAML.
        template: Option<String> [len(1, 10_240)],
    }

    /// Needs a Runtime Extension, so Capstan refuses it.
    pub struct ExternalPatch {
        /// The extension that gives the patches.
        generate_patches_extension: Option<String> [len(1, 512)],
        /// The extension that judges the result.
        validate_topology_extension: Option<String> [len(1, 512)],
        /// The extension that defines variables.
        discover_variables_extension: Option<String> [len(1, 512)],
        /// Passed to the extensions.
        settings: BTreeMap<String, String>,
    }

    /// The class as it was last seen.
    pub struct ClusterClassStatus [non_empty] {
        conditions: Conditions,
        /// The variables that a Cluster can set.
        variables: Vec<VariableStatus> [max_items(1000)],
        /// The generation that this status describes.
        observed_generation: Option<i64> [min(1)],
        deprecated: ConditionsDeprecated,
    }
}

choice! {
    /// As in JSON Patch.
    pub enum PatchOperation { Add = "add", Replace = "replace", Remove = "remove" }
}

resource!(ClusterClass, group::CORE, "v1beta2", "clusterclasses");

/// What a class uses a template for. A worker class is given by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose<'a> {
    Infrastructure,
    ControlPlane,
    Deployment(&'a str),
    Pool(&'a str),
}

impl ClusterClassSpec {
    /// The templates that patches can change. Those of health checks are not among them.
    pub fn templates(&self) -> Vec<(Purpose<'_>, &TemplateRef)> {
        let mut all = vec![
            (Purpose::Infrastructure, &self.infrastructure.template_ref),
            (Purpose::ControlPlane, &self.control_plane.template_ref),
        ];
        all.extend(
            self.control_plane
                .machine_infrastructure
                .iter()
                .map(|it| (Purpose::ControlPlane, &it.template_ref)),
        );
        let deployments = self
            .workers
            .machine_deployments
            .iter()
            .map(|it| (Purpose::Deployment(&it.worker.class), &it.worker));
        let pools = self.workers.machine_pools.iter().map(|it| (Purpose::Pool(&it.worker.class), &it.worker));
        for (purpose, worker) in deployments.chain(pools) {
            all.extend([
                (purpose, &worker.bootstrap.template_ref),
                (purpose, &worker.infrastructure.template_ref),
            ]);
        }
        all
    }

    /// The first field that only a Runtime Extension could serve.
    pub fn extension_field(&self) -> Option<String> {
        let patch = self.patches.iter().position(|patch| patch.external.is_some());
        let upgrade = self.upgrade.external.generate_upgrade_plan_extension.as_ref();
        (patch.map(|index| format!("spec.patches[{index}].external")))
            .or(upgrade.map(|_| "spec.upgrade.external".to_owned()))
    }
}

impl PatchSelector {
    pub fn selects(&self, purpose: Purpose<'_>, template: &TemplateRef) -> bool {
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
                Purpose::Infrastructure => uses.infrastructure_cluster == Some(true),
                Purpose::ControlPlane => uses.control_plane == Some(true),
                Purpose::Deployment(class) => lists(&uses.machine_deployment_class, class),
                Purpose::Pool(class) => lists(&uses.machine_pool_class, class),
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
