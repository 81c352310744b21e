//! Reads a class's templates, and sets each object that a unit should have beside the one that it has.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use capstan_api::contract::{self, ExternalLookup, ExternalObject, ProviderKind, Whole};
use capstan_api::names::{annotation, label};
use capstan_api::{
    Cluster, ClusterClass, Key, Kind, MachineSpec, MetaExt, ObjectMeta, ObjectRef, Resource, TemplateRef,
};
use capstan_limits::weight;
use capstan_runtime::View;
use capstan_topology::{Blueprint, ClassTemplate, Existing, Part, Role, Unbuilt, Unit, Wanted};
use parking_lot::Mutex;
use serde_json::Value;

use super::comparison;
use super::observe::{Change, Held, Obstacle, Pace};
use super::plan::is_creating;
use crate::shared::{ClusterApiView, external};

pub(super) struct Reader<'a> {
    pub view: &'a View,
    pub cluster: &'a Cluster,
    pub class: &'a ClusterClass,
    pub held: &'a Held,
    pub sightings: Mutex<Sightings>,
}

/// Each object as the pass first saw it. One that went between two reads would pass the checks for a lost object at
/// the first, and be made again after the second.
type Sightings = HashMap<(Kind, Key), Option<ExternalObject<Whole>>>;

impl Reader<'_> {
    pub(super) async fn templates(&self, roles: &[Role<'_>]) -> Result<Vec<ClassTemplate>, Obstacle> {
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
        let provider = external::kind_at(self.view, api_version, kind).await??;
        let key = self.class.metadata.key().sibling(name);
        let object = self.read(provider, key.clone()).await?;
        let object = object.ok_or_else(|| {
            Obstacle::missing_template(format!("{kind} {key}, which the class names, does not exist"))
        })?;
        let instance = match is_instantiated {
            true => Some(
                external::kind_at(self.view, api_version, contract::Template::instance_kind(kind)).await??,
            ),
            false => None,
        };
        Ok(ClassTemplate { reference: reference.clone(), object, instance })
    }

    async fn read(
        &self,
        provider: ProviderKind,
        key: Key,
    ) -> Result<Option<ExternalObject<Whole>>, Obstacle> {
        let object = (provider.kind.clone(), key.clone());
        if let Some(seen) = self.sightings.lock().get(&object) {
            return Ok(seen.clone());
        }
        let seen = match self.view.external_of_kind::<Whole>(provider, key).await {
            ExternalLookup::Found(found) => Some(*found),
            ExternalLookup::Absent(..) => None,
            ExternalLookup::Unusable(unusable) => return Err(unusable.into()),
        };
        capstan_limits::reserve(seen.as_ref().map_or(0, |seen| weight::of_value(&seen.fields.0))).await?;
        self.sightings.lock().insert(object, seen.clone());
        Ok(seen)
    }

    pub(super) async fn existing(
        &self,
        role: Role<'_>,
        templates: &[ClassTemplate],
        pace: Pace,
    ) -> Result<Existing, Obstacle> {
        let of_template = |spec: &MachineSpec| {
            let bootstrap = spec.bootstrap.config_ref.clone().map(|it| (Part::Bootstrap, it));
            [(Part::Hosts, spec.infrastructure_ref.clone())].into_iter().chain(bootstrap).collect::<Vec<_>>()
        };
        let kept =
            |main: &ObjectMeta| main.annotation(annotation::KEPT_TEMPLATES).unwrap_or_default().to_owned();
        let mut existing = Existing::default();
        let parts = match role {
            Role::Infrastructure | Role::ControlPlane => {
                (existing.name, existing.object) = self.provided(role, templates, pace).await?;
                existing.kept = existing.object.as_ref().map(|it| kept(&it.metadata)).unwrap_or_default();
                let hosts = existing.object.as_ref().and_then(|found| hosts_of(&found.fields.0));
                Vec::from_iter(
                    hosts.filter(|_| matches!(role, Role::ControlPlane)).map(|it| (Part::Hosts, it)),
                )
            }
            Role::Deployment(entry, _) => {
                let found = only(&self.held.deployments, label::TOPOLOGY_DEPLOYMENT, &entry.group.name)?;
                existing.name = found.and_then(|it| it.metadata.name.clone());
                existing.kept = found.map(|it| kept(&it.metadata)).unwrap_or_default();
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
                    external::kind_at(self.view, &template.api_version, &reference.kind).await?.ok()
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
    ) -> Result<(Option<String>, Option<ExternalObject<Whole>>), Obstacle> {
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
        let progress = &self.cluster.status.initialization;
        let has_run = match role {
            Role::ControlPlane => progress.control_plane_initialized,
            _ => progress.infrastructure_provisioned,
        };
        if found.is_none() && (!is_due || has_run == Some(true)) {
            return Err(format!("{} {} does not exist: restore it", reference.kind, reference.name).into());
        }
        Ok((Some(reference.name.clone()), found))
    }

    pub(super) async fn build(
        &self,
        blueprint: &Blueprint<'_>,
        role: Role<'_>,
        version: &str,
        existing: &Existing,
        is_held: bool,
    ) -> Result<Unit, Obstacle> {
        let mut comparisons = Vec::new();
        loop {
            let build = || blueprint.build(role, version, existing, &comparisons);
            // A template can run for long before it meets its limit, and must hold up no other cluster.
            let built =
                if self.class.spec.patches.is_empty() { build() } else { capstan_limits::blocking(build) };
            match built {
                Ok(unit) => {
                    capstan_limits::reserve(unit.weight()).await?;
                    return Ok(unit);
                }
                Err(Unbuilt::Invalid(message)) => return Err(message.into()),
                Err(Unbuilt::NeedsComparison(wanted)) => {
                    let live = self.change((*wanted).clone()).await?.live.filter(|_| !is_held);
                    comparisons.push(comparison::compare(self.view, *wanted, live.as_ref()).await?);
                }
            }
        }
    }

    pub(super) async fn changes(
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
    pub(super) async fn change(&self, wanted: Wanted) -> Result<Change, Obstacle> {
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
