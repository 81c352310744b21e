//! The types that describe a unit, and [`ClusterBlueprint::build`], which decides whether to keep or rotate its
//! templates.

use std::collections::BTreeMap;

use capstan_api::cluster_class::{DeploymentClass, PoolClass, TemplatePurpose, WorkerClass};
use capstan_api::contract::{ExternalObject, ProviderKind, WholeObject};
use capstan_api::names::annotation;
use capstan_api::topology::{DeploymentTopology, PoolTopology, Topology, WorkerGroup};
use capstan_api::{Cluster, ClusterClass, Kind, MetaExt, ObjectRef, TemplateRef};
use capstan_limits::weight;
use serde_json::Value;

use crate::draft::Draft;
use crate::names::UnitNames;
use crate::{MissingLists, Renderings, control_plane, objects, workers};

/// How often a unit may be rendered before its template names must be stable. It takes one round to learn each
/// template's spec, one for a template that contains the other's name, and one to see that nothing changes.
pub const NAMING_ROUNDS: usize = 4;

/// Everything that a Cluster's units are built from.
pub struct ClusterBlueprint<'a> {
    /// The Cluster, with the labels that the topology controller gives it.
    pub cluster: &'a Cluster,
    /// The Cluster's topology, with the defaults of its variables filled in.
    pub topology: &'a Topology,
    pub class: &'a ClusterClass,
    /// The class's templates that the units need.
    pub templates: &'a [ClassTemplate],
    pub missing_lists: MissingLists,
    pub renderings: Renderings,
}

/// A template that a ClusterClass refers to.
pub struct ClassTemplate {
    pub reference: TemplateRef,
    pub object: ExternalObject<WholeObject>,
    /// The kind of object that the template describes. `None` if the template is only copied as a template.
    pub instance: Option<ProviderKind>,
}

/// Identifies a unit. A worker group has its entry in the topology and its worker class.
#[derive(Clone, Copy)]
pub enum UnitRole<'a> {
    Infrastructure,
    ControlPlane,
    Deployment(&'a DeploymentTopology, &'a DeploymentClass),
    Pool(&'a PoolTopology, &'a PoolClass),
}

/// A reference field in a unit's main object. It points to a template, or for a MachinePool to an ordinary object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RefField {
    Infrastructure,
    Bootstrap,
}

impl<'a> UnitRole<'a> {
    /// All units of a topology, in the order in which they are built and upgraded. Fails if a worker class is missing.
    pub fn all(class: &'a ClusterClass, topology: &'a Topology) -> Result<Vec<Self>, String> {
        let (classes, mut roles) = (&class.spec.workers, vec![Self::Infrastructure, Self::ControlPlane]);
        let missing = |kind: &str, group: &WorkerGroup| {
            format!("ClusterClass {} has no {kind} class {:?}", class.metadata.name(), group.class)
        };
        for entry in &topology.workers.machine_deployments {
            let found = classes.machine_deployments.iter().find(|it| it.worker.class == entry.group.class);
            roles.push(Self::Deployment(
                entry,
                found.ok_or_else(|| missing("MachineDeployment", &entry.group))?,
            ));
        }
        for entry in &topology.workers.machine_pools {
            let found = classes.machine_pools.iter().find(|it| it.worker.class == entry.group.class);
            roles.push(Self::Pool(entry, found.ok_or_else(|| missing("MachinePool", &entry.group))?));
        }
        Ok(roles)
    }

    /// The topology entry and the worker class, if the unit is a MachineDeployment or a MachinePool.
    pub fn workers(self) -> Option<(&'a WorkerGroup, &'a WorkerClass)> {
        match self {
            Self::Infrastructure | Self::ControlPlane => None,
            Self::Deployment(entry, class) => Some((&entry.group, &class.worker)),
            Self::Pool(entry, class) => Some((&entry.group, &class.worker)),
        }
    }

    /// The class's template for the unit's main object. `None` for a worker group, whose main object has no template.
    pub fn main_template(self, class: &ClusterClass) -> Option<&TemplateRef> {
        match self {
            Self::Infrastructure => Some(&class.spec.infrastructure.template_ref),
            Self::ControlPlane => Some(&class.spec.control_plane.template_ref),
            _ => None,
        }
    }

    /// The class's templates for the infrastructure and bootstrap objects that the main object refers to.
    pub fn referenced_templates(self, class: &'a ClusterClass) -> Vec<(RefField, &'a TemplateRef)> {
        match (self, self.workers()) {
            (_, Some((_, worker))) => {
                vec![
                    (RefField::Infrastructure, &worker.infrastructure.template_ref),
                    (RefField::Bootstrap, &worker.bootstrap.template_ref),
                ]
            }
            (Self::ControlPlane, _) => class
                .spec
                .control_plane
                .machine_infrastructure
                .iter()
                .map(|it| (RefField::Infrastructure, &it.template_ref))
                .collect(),
            _ => Vec::new(),
        }
    }

    /// Whether the main object refers to templates, which are rotated when they change. A MachinePool instead refers to
    /// ordinary objects, which are edited in place.
    pub fn has_templates(self) -> bool {
        !matches!(self, Self::Pool(..))
    }

    pub(super) fn purpose(self) -> TemplatePurpose<'a> {
        match self {
            Self::Infrastructure => TemplatePurpose::Infrastructure,
            Self::ControlPlane => TemplatePurpose::ControlPlane,
            Self::Deployment(entry, _) => TemplatePurpose::Deployment(&entry.group.class),
            Self::Pool(entry, _) => TemplatePurpose::Pool(&entry.group.class),
        }
    }

    /// The unit's name in messages. It also goes into the digests of generated names, so its wording must not change.
    pub fn title(self) -> String {
        match self {
            Self::Infrastructure => "the infrastructure cluster".to_owned(),
            Self::ControlPlane => "the control plane".to_owned(),
            Self::Deployment(entry, _) => format!("MachineDeployment {}", entry.group.name),
            Self::Pool(entry, _) => format!("MachinePool {}", entry.group.name),
        }
    }
}

/// The objects of a unit that already exist.
#[derive(Default)]
pub struct ExistingUnit {
    /// The main object's name.
    pub name: Option<String>,
    /// The main object itself, for an infrastructure cluster or a control plane.
    pub object: Option<ExternalObject<WholeObject>>,
    /// Each reference in the main object, and whether the object that it points to exists.
    pub referenced: BTreeMap<RefField, (ObjectRef, bool)>,
    /// The main object's [`annotation::KEPT_TEMPLATES`]. It lists the templates that a [`Comparison`] found equal to a
    /// desired template, so that they need not be compared again.
    pub kept: String,
}

/// An object as the topology declares it.
#[derive(Clone, Debug, PartialEq)]
pub struct DesiredObject {
    pub kind: Kind,
    /// The object's `metadata` and `spec`, for server-side apply.
    pub intent: Value,
}

impl DesiredObject {
    pub fn name(&self) -> &str {
        self.intent["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn reference(&self) -> ObjectRef {
        ObjectRef {
            api_group: self.kind.group.to_string(),
            kind: self.kind.name.to_string(),
            name: self.name().to_owned(),
        }
    }
}

/// The desired objects of one unit.
#[derive(Clone, Debug, PartialEq)]
pub struct Unit {
    /// The infrastructure and bootstrap objects that `main` refers to.
    pub referenced: BTreeMap<RefField, DesiredObject>,
    /// The infrastructure cluster, control plane, MachineDeployment or MachinePool.
    pub main: DesiredObject,
    pub health_check: Option<DesiredObject>,
}

impl Unit {
    /// The estimated number of bytes that the unit's objects take in memory.
    pub fn weight(&self) -> usize {
        let objects = self.referenced.values().chain([&self.main]).chain(&self.health_check);
        objects.map(|desired| weight::of_value(&desired.intent)).sum()
    }
}

/// Whether a desired template equals the current template of the same name, once the provider has defaulted both.
#[derive(Clone, Debug, PartialEq)]
pub struct Comparison {
    pub desired: DesiredObject,
    pub is_same: bool,
}

/// Why [`ClusterBlueprint::build`] returned no unit.
#[derive(Debug, PartialEq)]
pub enum BuildError {
    /// Only the API server can tell whether this template has changed. Ask it, and build again with the [`Comparison`].
    NeedsComparison(Box<DesiredObject>),
    Invalid(String),
}

impl From<String> for BuildError {
    fn from(message: String) -> Self {
        Self::Invalid(message)
    }
}

impl<'a> ClusterBlueprint<'a> {
    /// Builds the desired objects of one unit at this Kubernetes version, for a class that has only inline patches.
    ///
    /// Patches can use the names of the unit's templates, and a template's name depends on its spec. So the unit is
    /// rendered repeatedly, until the names stop changing.
    pub fn build(
        &self,
        role: UnitRole<'a>,
        version: &'a str,
        existing: &ExistingUnit,
        comparisons: &[Comparison],
    ) -> Result<Unit, BuildError> {
        let mut names = UnitNames::of(self, role, existing)?;
        for _ in 0..NAMING_ROUNDS {
            let mut draft = self.draft(role, version, &names)?;
            self.patch_inline(&mut draft, &self.class.spec.patches)?;
            let mut unit = self.render(draft, existing)?;
            if self.settle_names(role, &mut unit, &mut names, existing, comparisons)? {
                return Ok(unit);
            }
        }
        Err(format!("The patches make a template of {} depend on its own name", role.title()).into())
    }

    /// Turns the patched templates into the unit's objects.
    pub fn render(&self, mut draft: Draft<'_>, existing: &ExistingUnit) -> Result<Unit, String> {
        match draft.role {
            UnitRole::Infrastructure => {
                let (builder, document) =
                    (objects::ObjectBuilder { blueprint: self, role: draft.role }, draft.take(None));
                let main = builder.instance(
                    &self.class.spec.infrastructure.template_ref,
                    &draft.names.main,
                    document,
                )?;
                Ok(Unit { referenced: BTreeMap::new(), main, health_check: None })
            }
            UnitRole::ControlPlane => control_plane::render(self, draft, existing.object.as_ref()),
            UnitRole::Deployment(entry, class) => workers::deployment(self, entry, class, draft),
            UnitRole::Pool(entry, class) => workers::pool(self, entry, class, draft),
        }
    }

    /// Updates `names` to suit the templates in `unit`. Returns true if the unit was rendered with those names, and so
    /// is finished.
    pub fn settle_names(
        &self,
        role: UnitRole<'_>,
        unit: &mut Unit,
        names: &mut UnitNames,
        existing: &ExistingUnit,
        comparisons: &[Comparison],
    ) -> Result<bool, BuildError> {
        let (mut is_settled, mut kept) = (true, Vec::new());
        for (field, desired) in unit.referenced.iter().filter(|_| role.has_templates()) {
            let derived_name = UnitNames::of_template(self, role, &desired.intent["spec"])?;
            let name = existing.name_for(*field, desired, &derived_name, comparisons)?;
            is_settled &= name == desired.name();
            if name != derived_name {
                kept.push(kept_entry(&name, &derived_name));
            }
            names.referenced.insert(*field, name);
        }
        if is_settled && !kept.is_empty() {
            unit.main.intent["metadata"]["annotations"][annotation::KEPT_TEMPLATES] = kept.join(",").into();
        }
        Ok(is_settled)
    }

    pub(super) fn template(&self, reference: &TemplateRef) -> Result<&ClassTemplate, String> {
        let found = self.templates.iter().find(|template| template.reference == *reference);
        found.ok_or_else(|| format!("{} {} has not been read", reference.kind, reference.name))
    }
}

impl ExistingUnit {
    /// Returns the current template's name to keep that template, or `derived_name` to rotate it.
    ///
    /// `derived_name` is the name that is derived from the desired spec. If the current template has that name, or is
    /// recorded as equal to it, the desired spec has not changed. Edits that others make to the template are then no
    /// reason to rotate it.
    fn name_for(
        &self,
        field: RefField,
        desired: &DesiredObject,
        derived_name: &str,
        comparisons: &[Comparison],
    ) -> Result<String, BuildError> {
        let is_same_kind = |current: &ObjectRef| {
            current.api_group == desired.kind.group && current.kind == desired.kind.name
        };
        let Some((current, exists)) =
            self.referenced.get(&field).filter(|(current, _)| is_same_kind(current))
        else {
            return Ok(derived_name.to_owned());
        };
        if current.name == derived_name
            || self.kept.split(',').any(|it| it == kept_entry(&current.name, derived_name))
        {
            return Ok(current.name.clone());
        }
        // Without the template, there is no way to tell whether the Machines that were made from it are up to date.
        if !exists {
            return Err(format!("{} {} does not exist: restore it", current.kind, current.name).into());
        }
        let mut candidate = desired.clone();
        candidate.intent["metadata"]["name"] = current.name.as_str().into();
        match comparisons.iter().find(|comparison| comparison.desired == candidate) {
            Some(comparison) => {
                Ok(if comparison.is_same { current.name.clone() } else { derived_name.to_owned() })
            }
            None => Err(BuildError::NeedsComparison(candidate.into())),
        }
    }
}

/// One entry of [`annotation::KEPT_TEMPLATES`].
fn kept_entry(name: &str, derived_name: &str) -> String {
    format!("{name}={derived_name}")
}
