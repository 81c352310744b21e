//! The objects of one unit, and the choice between keeping a template and making a new one.

use std::collections::BTreeMap;

use capstan_api::cluster_class::{DeploymentClass, PoolClass, Purpose, WorkerClass};
use capstan_api::contract::{ExternalObject, ProviderKind, Whole};
use capstan_api::names::annotation;
use capstan_api::topology::{DeploymentTopology, PoolTopology, Topology, WorkerGroup};
use capstan_api::{Cluster, ClusterClass, Kind, MetaExt, ObjectRef, TemplateRef};
use capstan_limits::weight;
use serde_json::Value;

use crate::names::Names;
use crate::{MissingLists, control_plane, objects, workers};

/// One round to learn what each template is, one for a template that names the other, and one to see no change.
const NAMING_ROUNDS: usize = 4;

pub struct Blueprint<'a> {
    /// With the labels that a topology gives it.
    pub cluster: &'a Cluster,
    /// With its variables' defaults.
    pub topology: &'a Topology,
    pub class: &'a ClusterClass,
    /// Those that the units need.
    pub templates: &'a [ClassTemplate],
    pub missing_lists: MissingLists,
}

pub struct ClassTemplate {
    pub reference: TemplateRef,
    pub object: ExternalObject<Whole>,
    /// The kind that is made from it, if it is not copied as a template.
    pub instance: Option<ProviderKind>,
}

#[derive(Clone, Copy)]
pub enum Role<'a> {
    Infrastructure,
    ControlPlane,
    Deployment(&'a DeploymentTopology, &'a DeploymentClass),
    Pool(&'a PoolTopology, &'a PoolClass),
}

/// What a unit's main object refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Hosts,
    Bootstrap,
}

impl<'a> Role<'a> {
    /// In the order in which they are built and upgraded.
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

    pub fn workers(self) -> Option<(&'a WorkerGroup, &'a WorkerClass)> {
        match self {
            Self::Infrastructure | Self::ControlPlane => None,
            Self::Deployment(entry, class) => Some((&entry.group, &class.worker)),
            Self::Pool(entry, class) => Some((&entry.group, &class.worker)),
        }
    }

    /// The template of the unit's main object, if that is a provider's.
    pub fn main_template(self, class: &ClusterClass) -> Option<&TemplateRef> {
        match self {
            Self::Infrastructure => Some(&class.spec.infrastructure.template_ref),
            Self::ControlPlane => Some(&class.spec.control_plane.template_ref),
            _ => None,
        }
    }

    pub fn part_templates(self, class: &'a ClusterClass) -> Vec<(Part, &'a TemplateRef)> {
        match (self, self.workers()) {
            (_, Some((_, worker))) => {
                vec![
                    (Part::Hosts, &worker.infrastructure.template_ref),
                    (Part::Bootstrap, &worker.bootstrap.template_ref),
                ]
            }
            (Self::ControlPlane, _) => class
                .spec
                .control_plane
                .machine_infrastructure
                .iter()
                .map(|it| (Part::Hosts, &it.template_ref))
                .collect(),
            _ => Vec::new(),
        }
    }

    /// A pool's parts are objects that are edited in place. The others' are templates that are replaced.
    pub fn has_templates(self) -> bool {
        !matches!(self, Self::Pool(..))
    }

    pub(super) fn purpose(self) -> Purpose<'a> {
        match self {
            Self::Infrastructure => Purpose::Infrastructure,
            Self::ControlPlane => Purpose::ControlPlane,
            Self::Deployment(entry, _) => Purpose::Deployment(&entry.group.class),
            Self::Pool(entry, _) => Purpose::Pool(&entry.group.class),
        }
    }

    pub fn title(self) -> String {
        match self {
            Self::Infrastructure => "the infrastructure cluster".to_owned(),
            Self::ControlPlane => "the control plane".to_owned(),
            Self::Deployment(entry, _) => format!("MachineDeployment {}", entry.group.name),
            Self::Pool(entry, _) => format!("MachinePool {}", entry.group.name),
        }
    }
}

/// What there is of a unit.
#[derive(Default)]
pub struct Existing {
    pub name: Option<String>,
    /// A provider's main object.
    pub object: Option<ExternalObject<Whole>>,
    /// What the main object refers to, and whether that exists.
    pub parts: BTreeMap<Part, (ObjectRef, bool)>,
    /// The main object's record of the templates that were found to say the same as an intent.
    pub kept: String,
}

/// An object as the topology declares it.
#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    pub kind: Kind,
    pub intent: Value,
}

impl Wanted {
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

#[derive(Clone, Debug, PartialEq)]
pub struct Unit {
    pub parts: BTreeMap<Part, Wanted>,
    pub main: Wanted,
    pub health_check: Option<Wanted>,
}

impl Unit {
    /// The bytes that its objects take in memory.
    pub fn weight(&self) -> usize {
        let objects = self.parts.values().chain([&self.main]).chain(&self.health_check);
        objects.map(|wanted| weight::of_value(&wanted.intent)).sum()
    }
}

/// Whether the template of this name says the same as the intent, once its provider has defaulted both.
#[derive(Clone, Debug, PartialEq)]
pub struct Comparison {
    pub wanted: Wanted,
    pub is_same: bool,
}

#[derive(Debug, PartialEq)]
pub enum Unbuilt {
    /// Only the API server can tell. Build again with the [`Comparison`].
    NeedsComparison(Box<Wanted>),
    Invalid(String),
}

impl From<String> for Unbuilt {
    fn from(message: String) -> Self {
        Self::Invalid(message)
    }
}

impl Blueprint<'_> {
    /// Patches can use the names of a unit's templates, and a template's name depends on what it says. So this renders
    /// until the names stand.
    pub fn build(
        &self,
        role: Role<'_>,
        version: &str,
        existing: &Existing,
        comparisons: &[Comparison],
    ) -> Result<Unit, Unbuilt> {
        let mut names = Names::of(self, role, existing)?;
        for _ in 0..NAMING_ROUNDS {
            let mut unit = self.render(role, version, &names, existing)?;
            let (mut is_settled, mut kept) = (true, Vec::new());
            for (part, wanted) in unit.parts.iter().filter(|_| role.has_templates()) {
                let fresh = Names::of_template(self, role, &wanted.intent["spec"])?;
                let name = existing.name_for(*part, wanted, &fresh, comparisons)?;
                is_settled &= name == wanted.name();
                kept.extend((name != fresh).then(|| kept_as(&name, &fresh)));
                names.parts.insert(*part, name);
            }
            if is_settled {
                if !kept.is_empty() {
                    unit.main.intent["metadata"]["annotations"][annotation::KEPT_TEMPLATES] =
                        kept.join(",").into();
                }
                return Ok(unit);
            }
        }
        Err(format!("The patches make a template of {} depend on its own name", role.title()).into())
    }

    fn render(
        &self,
        role: Role<'_>,
        version: &str,
        names: &Names,
        existing: &Existing,
    ) -> Result<Unit, String> {
        match role {
            Role::Infrastructure => {
                let maker = objects::Maker::new(self, role, Value::Null);
                let main = maker.instance(
                    &self.class.spec.infrastructure.template_ref,
                    &names.main,
                    &Default::default(),
                )?;
                Ok(Unit { parts: BTreeMap::new(), main, health_check: None })
            }
            Role::ControlPlane => control_plane::render(self, version, names, existing.object.as_ref()),
            Role::Deployment(entry, class) => workers::deployment(self, entry, class, version, names),
            Role::Pool(entry, class) => workers::pool(self, entry, class, version, names),
        }
    }

    pub(super) fn template(&self, reference: &TemplateRef) -> Result<&ClassTemplate, String> {
        let found = self.templates.iter().find(|template| template.reference == *reference);
        found.ok_or_else(|| format!("{} {} has not been read", reference.kind, reference.name))
    }
}

impl Existing {
    /// `fresh` is the name that follows from the wanted spec. While the template has that name, or is on record as
    /// standing for it, the intent has not changed, and whatever others do to the template is no reason to replace it.
    fn name_for(
        &self,
        part: Part,
        wanted: &Wanted,
        fresh: &str,
        comparisons: &[Comparison],
    ) -> Result<String, Unbuilt> {
        let is_same_kind =
            |current: &ObjectRef| current.api_group == wanted.kind.group && current.kind == wanted.kind.name;
        let Some((current, exists)) = self.parts.get(&part).filter(|(current, _)| is_same_kind(current))
        else {
            return Ok(fresh.to_owned());
        };
        if current.name == fresh || self.kept.split(',').any(|it| it == kept_as(&current.name, fresh)) {
            return Ok(current.name.clone());
        }
        // Nothing tells whether its Machines are up to date.
        if !exists {
            return Err(format!("{} {} does not exist: restore it", current.kind, current.name).into());
        }
        let mut question = wanted.clone();
        question.intent["metadata"]["name"] = current.name.as_str().into();
        match comparisons.iter().find(|answer| answer.wanted == question) {
            Some(answer) => Ok(if answer.is_same { current.name.clone() } else { fresh.to_owned() }),
            None => Err(Unbuilt::NeedsComparison(question.into())),
        }
    }
}

fn kept_as(name: &str, fresh: &str) -> String {
    format!("{name}={fresh}")
}
