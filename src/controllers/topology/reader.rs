//! Reads a ClusterClass's templates and a topology's existing objects, and pairs each desired object with the existing
//! one.

use std::collections::{BTreeMap, HashMap};

use capstan_api::contract::{self, ExternalLookup, ExternalObject, ProviderKind, WholeObject};
use capstan_api::fleet::ClassRevision;
use capstan_api::names::{annotation, label};
use capstan_api::{
    Cluster, ClusterClass, Key, Kind, MachineSpec, MetaExt, ObjectMeta, ObjectRef, TemplateRef,
};
use capstan_limits::weight;
use capstan_runtime::View;
use capstan_topology::{ClassTemplate, DesiredObject, ExistingUnit, RefField, UnitRole};
use parking_lot::Mutex;
use serde_json::Value;

use super::error::TopologyError;
use super::ownership::{find_group, is_owned};
use super::state::{Change, CurrentState, Lookahead};
use super::status::is_creating;
use crate::shared::{ClusterApiView, class_revision, external};

pub(super) struct Reader<'a> {
    pub view: &'a View,
    pub cluster: &'a Cluster,
    pub class: &'a ClusterClass,
    /// If this is set, the class's templates are taken from it.
    pub revision: Option<&'a ClassRevision>,
    pub current: &'a CurrentState,
    pub first_reads: Mutex<FirstReads>,
}

/// Each object as this reconcile first read it, or `None` if it was absent. Without this, an object that is deleted
/// between two reads would pass the check for lost objects at the first read, and be created again after the second.
type FirstReads = HashMap<(Kind, Key), Option<ExternalObject<WholeObject>>>;

impl Reader<'_> {
    /// Reads the templates that the units use. A template is either instantiated, which means that an object of another
    /// kind is created from it, or copied as a template.
    pub(super) async fn templates(
        &self,
        roles: &[UnitRole<'_>],
    ) -> Result<Vec<ClassTemplate>, TopologyError> {
        let mut templates: Vec<ClassTemplate> = Vec::new();
        for role in roles {
            let main = role.main_template(self.class).map(|it| (it, true));
            let referenced =
                role.referenced_templates(self.class).into_iter().map(|(_, it)| (it, !role.has_templates()));
            for (reference, is_instantiated) in main.into_iter().chain(referenced) {
                // A template that is used in both ways is listed again, with the kind of its instances. That entry goes
                // in front, so that a search finds it first.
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
    ) -> Result<ClassTemplate, TopologyError> {
        let TemplateRef { api_version, kind, name } = reference;
        let provider = external::kind_at(self.view, api_version, kind).await??;
        let key = self.class.metadata.key().sibling(name);
        let object = match self.revision {
            Some(revision) => match class_revision::template(&revision.spec, reference) {
                Some(stored) => {
                    capstan_limits::reserve(weight::of_value(stored)).await?;
                    let mut template = stored.clone();
                    template["metadata"]["namespace"] = key.namespace.as_str().into();
                    Some(provider.read(&template)?)
                }
                None => None,
            },
            None => self.read(provider, key.clone()).await?,
        };
        let object = object.ok_or_else(|| {
            TopologyError::missing_template(format!("{kind} {key}, which the class names, does not exist"))
        })?;
        let instance = if is_instantiated {
            Some(external::kind_at(self.view, api_version, contract::Template::instance_kind(kind)).await??)
        } else {
            None
        };
        Ok(ClassTemplate { reference: reference.clone(), object, instance })
    }

    async fn read(
        &self,
        provider: ProviderKind,
        key: Key,
    ) -> Result<Option<ExternalObject<WholeObject>>, TopologyError> {
        let object = (provider.kind.clone(), key.clone());
        if let Some(found) = self.first_reads.lock().get(&object) {
            return Ok(found.clone());
        }
        let found = match self.view.external_of_kind::<WholeObject>(provider, key).await {
            ExternalLookup::Found(found) => Some(*found),
            ExternalLookup::Absent(..) => None,
            ExternalLookup::Unusable(unusable) => return Err(unusable.into()),
        };
        capstan_limits::reserve(found.as_ref().map_or(0, |found| weight::of_value(&found.fields.0))).await?;
        self.first_reads.lock().insert(object, found.clone());
        Ok(found)
    }

    /// Reads the unit's main object, and checks whether the objects that it refers to exist.
    pub(super) async fn existing(
        &self,
        role: UnitRole<'_>,
        templates: &[ClassTemplate],
        lookahead: Lookahead,
    ) -> Result<ExistingUnit, TopologyError> {
        let references_in = |spec: &MachineSpec| {
            let bootstrap = spec.bootstrap.config_ref.clone().map(|it| (RefField::Bootstrap, it));
            [(RefField::Infrastructure, spec.infrastructure_ref.clone())]
                .into_iter()
                .chain(bootstrap)
                .collect::<Vec<_>>()
        };
        let kept =
            |main: &ObjectMeta| main.annotation(annotation::KEPT_TEMPLATES).unwrap_or_default().to_owned();
        let mut existing = ExistingUnit::default();
        let referenced = match role {
            UnitRole::Infrastructure | UnitRole::ControlPlane => {
                (existing.name, existing.object) = self.provider_object(role, templates, lookahead).await?;
                existing.kept = existing.object.as_ref().map(|it| kept(&it.metadata)).unwrap_or_default();
                match (role, &existing.object) {
                    (UnitRole::ControlPlane, Some(found)) => Vec::from_iter(
                        machine_template_ref(&found.fields.0).map(|it| (RefField::Infrastructure, it)),
                    ),
                    _ => Vec::new(),
                }
            }
            UnitRole::Deployment(entry, _) => {
                let found =
                    find_group(&self.current.deployments, label::TOPOLOGY_DEPLOYMENT, &entry.group.name)?;
                existing.name = found.and_then(|it| it.metadata.name.clone());
                existing.kept = found.map(|it| kept(&it.metadata)).unwrap_or_default();
                found.map(|it| references_in(&it.spec.set.template.spec)).unwrap_or_default()
            }
            UnitRole::Pool(entry, _) => {
                let found = find_group(&self.current.pools, label::TOPOLOGY_POOL, &entry.group.name)?;
                existing.name = found.and_then(|it| it.metadata.name.clone());
                found.map(|it| references_in(&it.spec.template.spec)).unwrap_or_default()
            }
        };
        for (part, reference) in referenced {
            let in_class =
                role.referenced_templates(self.class).into_iter().find(|(other, _)| *other == part);
            let kind = match in_class.filter(|(_, it)| it.group() == reference.api_group) {
                Some((_, template)) => {
                    external::kind_at(self.view, &template.api_version, &reference.kind).await?.ok()
                }
                None => None,
            };
            // An object whose kind cannot be resolved is assumed to exist.
            let exists = match kind {
                Some(kind) => self.read(kind, self.key(&reference.name)).await?.is_some(),
                None => true,
            };
            existing.referenced.insert(part, (reference, exists));
        }
        Ok(existing)
    }

    /// The name of the infrastructure cluster or the control plane, and the object if it exists.
    ///
    /// It is an error if the object is missing after the Cluster's creation: creating it again would start a second
    /// cluster.
    async fn provider_object(
        &self,
        role: UnitRole<'_>,
        templates: &[ClassTemplate],
        lookahead: Lookahead,
    ) -> Result<(Option<String>, Option<ExternalObject<WholeObject>>), TopologyError> {
        let spec = &self.cluster.spec;
        let reference = if matches!(role, UnitRole::ControlPlane) {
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
        let may_create = is_creating(self.cluster)
            || (lookahead == Lookahead::FinalState && self.cluster.status.conditions.is_empty());
        let initialization = &self.cluster.status.initialization;
        let was_provisioned = match role {
            UnitRole::ControlPlane => initialization.control_plane_initialized,
            _ => initialization.infrastructure_provisioned,
        };
        if found.is_none() && (!may_create || was_provisioned == Some(true)) {
            return Err(format!("{} {} does not exist: restore it", reference.kind, reference.name).into());
        }
        Ok((Some(reference.name.clone()), found))
    }

    /// The unit's chain of changes: the objects that the main object refers to, and then the main object.
    pub(super) async fn changes(
        &self,
        role: UnitRole<'_>,
        existing: &ExistingUnit,
        referenced: BTreeMap<RefField, DesiredObject>,
        main: DesiredObject,
    ) -> Result<Vec<Change>, TopologyError> {
        let mut changes = Vec::new();
        for (part, desired) in referenced {
            let current_ref = existing.referenced.get(&part).map(|(current_ref, _)| current_ref);
            let mut change = self.change(desired).await?;
            if current_ref == Some(&change.desired.reference())
                && change.live.is_none()
                && !role.has_templates()
            {
                return Err(format!(
                    "{} {} does not exist: restore it",
                    change.desired.kind.name,
                    change.desired.name()
                )
                .into());
            }
            change.replaces =
                current_ref.filter(|it| **it != change.desired.reference()).map(|it| it.name.clone());
            changes.push(change);
        }
        let main = self.change(main).await?;
        if existing.name.is_none() && main.live.is_some() {
            return Err(format!("The name {} for {} is taken", main.desired.name(), role.title()).into());
        }
        changes.push(main);
        Ok(changes)
    }

    /// Pairs a desired object with the existing object of that name. It is an error if the topology does not own that
    /// object, so that it is never written to.
    pub(super) async fn change(&self, desired: DesiredObject) -> Result<Change, TopologyError> {
        let provider = ProviderKind { kind: desired.kind.clone(), contract: contract::Contract::V1Beta2 };
        let live = self.read(provider, self.key(desired.name())).await?;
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
        Ok(Change { desired, live, replaces: None })
    }

    fn key(&self, name: &str) -> Key {
        self.cluster.metadata.key().sibling(name)
    }
}

/// A control plane's reference to the infrastructure template of its Machines, in either version of the contract.
fn machine_template_ref(control_plane: &Value) -> Option<ObjectRef> {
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
