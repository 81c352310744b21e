//! Reads a topology's class, templates and objects, and works out what the objects should be.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::plan::{CLASS_MISSING, FAILED, is_creating};
use super::{clean_up, comparison, versions};
use crate::api::names::label;
use crate::api::topology::Topology;
use crate::api::{
    Cluster, ClusterClass, Key, Kind, MachineDeployment, MachineHealthCheck, MachinePool, MachineSet,
    MachineSpec, MetaExt, ObjectMeta, ObjectRef, Resource, TemplateRef, Timestamp,
};
use crate::contract::{self, Provided, ProviderKind, Referent, Unusable, Whole};
use crate::controllers::provided;
use crate::runtime::{Hold, Index, View, WaitingFor};
use crate::topology::upgrade::Course;
use crate::topology::{Blueprint, ClassTemplate, Existing, Part, Role, Unbuilt, Unit, Wanted, variables};

/// How far ahead to look.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    NextStep,
    /// As if every upgrade that is not deferred were over.
    Outcome,
}

pub struct Observed {
    pub cluster: Arc<Cluster>,
    pub(super) held: Held,
    /// `None` for a Cluster that is being deleted.
    pub goal: Option<Result<Goal, Obstacle>>,
    pub(super) now: Timestamp,
}

/// The cluster's objects of Cluster API's own kinds.
pub(super) struct Held {
    pub deployments: Vec<Arc<MachineDeployment>>,
    pub sets: Vec<Arc<MachineSet>>,
    pub pools: Vec<Arc<MachinePool>>,
    pub health_checks: Vec<Arc<MachineHealthCheck>>,
}

pub struct Goal {
    /// With its variables' defaults.
    pub topology: Topology,
    /// The Cluster's `infrastructureRef` and `controlPlaneRef`.
    pub references: [ObjectRef; 2],
    /// Each in order, and apart from the others.
    pub chains: Vec<Vec<Change>>,
    /// What the topology made, and no longer has.
    pub surplus: Vec<(Kind, ObjectMeta)>,
    pub course: Course,
}

pub struct Change {
    pub wanted: Wanted,
    pub live: Option<Provided<Whole>>,
    /// For a new template: the name of the one whose place it takes.
    pub replaces: Option<String>,
}

/// Why nothing is changed.
#[derive(Debug)]
pub struct Obstacle {
    pub reason: &'static str,
    pub hold: Hold,
}

impl From<String> for Obstacle {
    fn from(message: String) -> Self {
        Hold::new(WaitingFor::ValidSpec, message).into()
    }
}

impl From<Hold> for Obstacle {
    fn from(hold: Hold) -> Self {
        Self { reason: FAILED, hold }
    }
}

impl From<Unusable> for Obstacle {
    fn from(unusable: Unusable) -> Self {
        Hold::new(WaitingFor::ReadableObject, unusable.message).into()
    }
}

pub async fn observe(view: &View, cluster: &Arc<Cluster>, pace: Pace) -> Result<Observed, Hold> {
    let in_cluster = || Index::Cluster(cluster.metadata.key());
    let held = Held {
        deployments: view.find(in_cluster()).await?,
        sets: view.find(in_cluster()).await?,
        pools: view.find(in_cluster()).await?,
        health_checks: view.find(in_cluster()).await?,
    };
    let goal = match &cluster.spec.topology {
        Some(topology) if !cluster.metadata.is_deleting() => {
            Some(goal(view, cluster, topology, &held, pace).await)
        }
        _ => None,
    };
    Ok(Observed { cluster: cluster.clone(), held, goal, now: view.now() })
}

async fn goal(
    view: &View,
    cluster: &Cluster,
    given: &Topology,
    held: &Held,
    pace: Pace,
) -> Result<Goal, Obstacle> {
    let class = class(view, cluster).await?;
    let topology = variables::resolve(&class.spec, given, None).map_err(|faults| {
        faults.iter().take(5).map(ToString::to_string).collect::<Vec<String>>().join("; ")
    })?;
    let roles = Role::all(&class, &topology)?;
    let reader = Reader { view, cluster, class: &class, held };
    let templates = reader.templates(&roles).await?;
    let mut existing = Vec::new();
    for role in &roles {
        existing.push(reader.existing(*role, &templates, pace).await?);
    }
    let course = versions::course(view, cluster, &class, &topology, held, (&roles, &existing), pace).await?;

    let mut labelled = cluster.clone();
    super::plan::label(&mut labelled.metadata);
    let blueprint =
        Blueprint { cluster: &labelled, topology: &topology, class: &class, templates: &templates };
    let versions = [Some(topology.version.clone()), course.control_plane.clone()]
        .into_iter()
        .chain(course.workers.clone());
    let (mut chains, mut references, mut health_checks) = (Vec::new(), Vec::new(), Vec::new());
    for ((role, existing), version) in roles.iter().zip(&existing).zip(versions) {
        // A unit that waits for its version still gets its health check, which replaces no Machine by itself.
        let is_held = version.is_none();
        if is_held && existing.name.is_none() {
            continue;
        }
        let unit = reader
            .build(&blueprint, *role, version.as_ref().unwrap_or(&topology.version), existing, is_held)
            .await?;
        references.push(unit.main.reference());
        if !is_held {
            chains.push(reader.changes(*role, existing, unit.parts, unit.main).await?);
        }
        if let Some(check) = unit.health_check {
            health_checks.push(check.name().to_owned());
            chains.push(vec![reader.change(check).await?]);
        }
    }
    let surplus =
        clean_up::surplus(view, cluster, &class, &topology, held, (&existing, &chains), &health_checks)
            .await?;
    let mut references = references.into_iter();
    let references = [(); 2].map(|()| references.next().unwrap_or_default());
    Ok(Goal { topology, references, chains, surplus, course })
}

async fn class(view: &View, cluster: &Cluster) -> Result<Arc<ClusterClass>, Obstacle> {
    let key = cluster.class_key().unwrap_or_else(|| Key::new("", ""));
    let unusable = |problem: String| Obstacle {
        reason: CLASS_MISSING,
        hold: Hold::new(WaitingFor::ValidSpec, format!("ClusterClass {key} {problem}")),
    };
    let class = view.get::<ClusterClass>(&key).await?.ok_or_else(|| unusable("does not exist".to_owned()))?;
    match class.spec.extension_field() {
        Some(field) => {
            Err(unusable(format!("needs a Runtime Extension for {field}, and Capstan calls none")))
        }
        None => Ok(class),
    }
}

struct Reader<'a> {
    view: &'a View,
    cluster: &'a Cluster,
    class: &'a ClusterClass,
    held: &'a Held,
}

impl Reader<'_> {
    async fn templates(&self, roles: &[Role<'_>]) -> Result<Vec<ClassTemplate>, Obstacle> {
        let mut templates: Vec<ClassTemplate> = Vec::new();
        for role in roles {
            let parts =
                role.part_templates(self.class).into_iter().map(|(_, it)| (it, !role.has_templates()));
            for (reference, is_instantiated) in
                role.main_template(self.class).map(|it| (it, true)).into_iter().chain(parts)
            {
                let known = templates.iter().position(|known| known.reference == *reference);
                if known.is_none_or(|index| is_instantiated && templates[index].instance.is_none()) {
                    templates.insert(0, self.template(reference, is_instantiated).await?);
                }
            }
        }
        Ok(templates)
    }

    async fn template(
        &self,
        reference: &TemplateRef,
        is_instantiated: bool,
    ) -> Result<ClassTemplate, Obstacle> {
        let TemplateRef { api_version, kind, name } = reference;
        let provider = provided::kind_at(self.view, api_version, kind).await??;
        let key = self.class.metadata.key().sibling(name);
        let object = self.read(provider, key.clone()).await?;
        let object = object.ok_or_else(|| format!("{kind} {key}, which the class names, does not exist"))?;
        let instance = match is_instantiated {
            true => Some(
                provided::kind_at(self.view, api_version, contract::Template::instance_kind(kind)).await??,
            ),
            false => None,
        };
        Ok(ClassTemplate { reference: reference.clone(), object, instance })
    }

    async fn read(&self, provider: ProviderKind, key: Key) -> Result<Option<Provided<Whole>>, Obstacle> {
        match self.view.referent_of(provider, key).await {
            Referent::Found(found) => Ok(Some(*found)),
            Referent::Absent(..) => Ok(None),
            Referent::Unusable(unusable) => Err(unusable.into()),
        }
    }

    async fn existing(
        &self,
        role: Role<'_>,
        templates: &[ClassTemplate],
        pace: Pace,
    ) -> Result<Existing, Obstacle> {
        let of_template = |spec: &MachineSpec| {
            let bootstrap = spec.bootstrap.config_ref.clone().map(|it| (Part::Bootstrap, it));
            [(Part::Hosts, spec.infrastructure_ref.clone())].into_iter().chain(bootstrap).collect::<Vec<_>>()
        };
        let mut existing = Existing::default();
        let parts = match role {
            Role::Infrastructure | Role::ControlPlane => {
                (existing.name, existing.object) = self.provided(role, templates, pace).await?;
                let hosts = existing.object.as_ref().and_then(|found| hosts_of(&found.fields.0));
                Vec::from_iter(
                    hosts.filter(|_| matches!(role, Role::ControlPlane)).map(|it| (Part::Hosts, it)),
                )
            }
            Role::Deployment(entry, _) => {
                let found = only(&self.held.deployments, label::TOPOLOGY_DEPLOYMENT, &entry.group.name)?;
                existing.name = found.and_then(|it| it.metadata.name.clone());
                found.map(|it| of_template(&it.spec.set.template.spec)).unwrap_or_default()
            }
            Role::Pool(entry, _) => {
                let found = only(&self.held.pools, label::TOPOLOGY_POOL, &entry.group.name)?;
                existing.name = found.and_then(|it| it.metadata.name.clone());
                found.map(|it| of_template(&it.spec.template.spec)).unwrap_or_default()
            }
        };
        for (part, reference) in parts {
            let wanted = role.part_templates(self.class).into_iter().find(|(wanted, _)| *wanted == part);
            let kind = match wanted.filter(|(_, it)| it.group() == reference.api_group) {
                Some((_, template)) => {
                    provided::kind_at(self.view, &template.api_version, &reference.kind).await?.ok()
                }
                None => None,
            };
            let exists = match kind {
                Some(kind) => self.read(kind, self.key(&reference.name)).await?.is_some(),
                None => true,
            };
            existing.parts.insert(part, (reference, exists));
        }
        Ok(existing)
    }

    /// Once made, neither object is made again: that would start a second cluster.
    async fn provided(
        &self,
        role: Role<'_>,
        templates: &[ClassTemplate],
        pace: Pace,
    ) -> Result<(Option<String>, Option<Provided<Whole>>), Obstacle> {
        let spec = &self.cluster.spec;
        let reference = if matches!(role, Role::ControlPlane) {
            &spec.control_plane_ref
        } else {
            &spec.infrastructure_ref
        };
        let template = templates.iter().find(|it| Some(&it.reference) == role.main_template(self.class));
        let (Some(reference), Some(kind)) = (reference, template.and_then(|it| it.instance.clone())) else {
            return Ok((None, None));
        };
        if reference.api_group != kind.kind.group || reference.kind != kind.kind.name {
            return Err(format!(
                "The Cluster has a {}, and its class would make a {}",
                reference.kind, kind.kind.name
            )
            .into());
        }
        let found = self.read(kind, self.key(&reference.name)).await?;
        let is_due =
            is_creating(self.cluster) || (pace == Pace::Outcome && self.cluster.status.conditions.is_empty());
        if found.is_none() && !is_due {
            return Err(format!("{} {} does not exist: restore it", reference.kind, reference.name).into());
        }
        Ok((Some(reference.name.clone()), found))
    }

    async fn build(
        &self,
        blueprint: &Blueprint<'_>,
        role: Role<'_>,
        version: &str,
        existing: &Existing,
        is_held: bool,
    ) -> Result<Unit, Obstacle> {
        let mut comparisons = Vec::new();
        loop {
            match blueprint.build(role, version, existing, &comparisons) {
                Ok(unit) => return Ok(unit),
                Err(Unbuilt::Invalid(message)) => return Err(message.into()),
                Err(Unbuilt::NeedsComparison(wanted)) => {
                    let live = self.change(wanted.clone()).await?.live.filter(|_| !is_held);
                    comparisons.push(comparison::compare(self.view, wanted, live.as_ref()).await?);
                }
            }
        }
    }

    async fn changes(
        &self,
        role: Role<'_>,
        existing: &Existing,
        parts: BTreeMap<Part, Wanted>,
        main: Wanted,
    ) -> Result<Vec<Change>, Obstacle> {
        let mut changes = Vec::new();
        for (part, wanted) in parts {
            let current = existing.parts.get(&part).map(|(current, _)| current);
            let mut change = self.change(wanted).await?;
            if current == Some(&change.wanted.reference()) && change.live.is_none() && !role.has_templates() {
                return Err(format!(
                    "{} {} does not exist: restore it",
                    change.wanted.kind.name,
                    change.wanted.name()
                )
                .into());
            }
            change.replaces =
                current.filter(|it| **it != change.wanted.reference()).map(|it| it.name.clone());
            changes.push(change);
        }
        let main = self.change(main).await?;
        if existing.name.is_none() && main.live.is_some() {
            return Err(format!("The name {} for {} is taken", main.wanted.name(), role.title()).into());
        }
        changes.push(main);
        Ok(changes)
    }

    /// An object that is not the topology's is never written to.
    async fn change(&self, wanted: Wanted) -> Result<Change, Obstacle> {
        let provider = ProviderKind { kind: wanted.kind.clone(), contract: contract::Contract::V1Beta2 };
        let live = self.read(provider, self.key(wanted.name())).await?;
        if let Some(live) = live.as_ref().filter(|live| !is_owned(&live.metadata, self.cluster)) {
            let labels = format!(
                "{} and {}={}",
                label::TOPOLOGY_OWNED,
                label::CLUSTER_NAME,
                self.cluster.metadata.name()
            );
            return Err(format!(
                "{} is not this topology's, since it lacks the labels {labels}",
                live.title()
            )
            .into());
        }
        Ok(Change { wanted, live, replaces: None })
    }

    fn key(&self, name: &str) -> Key {
        self.cluster.metadata.key().sibling(name)
    }
}

pub(super) fn is_owned(object: &ObjectMeta, cluster: &Cluster) -> bool {
    object.label(label::TOPOLOGY_OWNED).is_some()
        && object.label(label::CLUSTER_NAME) == Some(cluster.metadata.name())
}

/// The group that has this name in the topology.
pub(super) fn only<'a, K: Resource>(
    groups: &'a [Arc<K>],
    key: &str,
    name: &str,
) -> Result<Option<&'a K>, String> {
    let mut named = groups
        .iter()
        .filter(|it| it.meta().label(label::TOPOLOGY_OWNED).is_some() && it.meta().label(key) == Some(name));
    match (named.next(), named.next()) {
        (Some(one), Some(other)) => Err(format!(
            "{}s {} and {} both have the label {key}={name}",
            K::KIND.name,
            one.meta().name(),
            other.meta().name()
        )),
        (only, _) => Ok(only.map(AsRef::as_ref)),
    }
}

/// A control plane's template for its hosts, under either contract.
fn hosts_of(control_plane: &Value) -> Option<ObjectRef> {
    let template = &control_plane["spec"]["machineTemplate"];
    let reference = template["spec"].get("infrastructureRef").or(template.get("infrastructureRef"))?;
    let group =
        reference["apiGroup"].as_str().or_else(|| reference["apiVersion"].as_str()?.split('/').next());
    Some(ObjectRef {
        api_group: group?.to_owned(),
        kind: reference["kind"].as_str()?.to_owned(),
        name: reference["name"].as_str()?.to_owned(),
    })
}
