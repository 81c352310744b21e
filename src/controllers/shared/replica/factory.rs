//! Creates a Machine with its infrastructure and bootstrap objects.
//!
//! The Machine is written first, and owns the two objects from their creation. A crash in between then leaves a Machine
//! that is counted and can be completed. The opposite order would leave objects that nothing refers to.

use capstan_api::bootstrap::KubeadmConfig;
use capstan_api::contract::{ExternalLookup, LookupError, ProviderKind, Template};
use capstan_api::names::annotation;
use capstan_api::{
    Bootstrap, Cluster, Key, Kind, Machine, MachineSpec, MetaExt, ObjectMeta, ObjectRef, Owner, Resource,
    TemplateRef,
};
use capstan_runtime::{Precondition, View, Wait, WaitingFor, Write, intent};
use serde_json::{Value, json};

use super::{DesiredMachine, ObservedMachine, object_meta};
use crate::shared::{ClusterApiView, external};

/// The annotations that record what an infrastructure or bootstrap object was created from.
pub(super) const ORIGIN_ANNOTATIONS: [&str; 5] = [
    annotation::CLONED_FROM_NAME,
    annotation::CLONED_FROM_GROUP_KIND,
    annotation::BOOTSTRAP_DIGEST,
    annotation::ETCD_RESTORE,
    annotation::CERTIFICATES,
];

/// The result of looking up a provider's template, and the kind of the objects that are cloned from it.
pub struct TemplateLookup {
    pub template: ExternalLookup<Template>,
    pub instance_kind: Result<ProviderKind, LookupError>,
}

impl TemplateLookup {
    pub async fn observe(view: &View, namespace: &str, reference: &ObjectRef) -> Result<Self, Wait> {
        let instance = Template::instance_kind(&reference.kind);
        Ok(Self {
            template: view.external(namespace, reference).await?,
            instance_kind: view.provider_kind(&reference.api_group, instance).await?,
        })
    }

    /// Like [`Self::observe`], for a reference that names the API version.
    pub async fn observe_at(view: &View, namespace: &str, reference: &TemplateRef) -> Result<Self, Wait> {
        let TemplateRef { api_version, kind, name } = reference;
        Ok(Self {
            template: match external::kind_at(view, api_version, kind).await? {
                Ok(provider) => view.external_of_kind(provider, Key::new(namespace, name)).await,
                Err(unusable) => ExternalLookup::Unusable(unusable),
            },
            instance_kind: external::kind_at(view, api_version, Template::instance_kind(kind)).await?,
        })
    }

    /// Fails if no object can be cloned from the template. `missing` is the wait's reason if the template does not
    /// exist.
    pub fn resolve(&self, missing: WaitingFor) -> Result<ResolvedTemplate, Wait> {
        let unusable = |cause: &LookupError| Wait::new(WaitingFor::ReadableObject, &cause.message);
        let template = match &self.template {
            ExternalLookup::Found(template) => template,
            ExternalLookup::Absent(kind, key) => {
                return Err(Wait::new(missing, format!("{} {} does not exist", kind.name, key.name)));
            }
            ExternalLookup::Unusable(cause) => return Err(unusable(cause)),
        };
        let kind = self.instance_kind.as_ref().map_err(unusable)?.kind.clone();
        if kind.name == template.kind.name {
            return Err(Wait::new(WaitingFor::ValidSpec, format!("{} is not a template", template.title())));
        }
        let (metadata, spec) = template.instance("");
        // Every kind but KubeadmConfig keeps an empty spec, because its schema's defaults apply only if there is a
        // spec.
        let is_kubeadm_config = kind.name == KubeadmConfig::KIND.name;
        let resolved = ResolvedTemplate { kind, metadata, spec };
        Ok(if is_kubeadm_config { resolved.without_empty_spec() } else { resolved })
    }
}

/// Adds the Cluster to the owners of a template, so that the template is deleted with the last Cluster that uses it.
/// The template gets no cluster label, because Clusters may share it.
pub fn adopt_template(template: &ExternalLookup<Template>, cluster: &Cluster) -> Option<Write> {
    let template = template.found().filter(|found| found.kind.name.ends_with("Template"))?;
    let mut wanted = template.metadata.clone();
    Owner::of(cluster).add_to(&mut wanted);
    Write::edit_metadata(&template.kind, &template.metadata, &wanted)
}

/// The kind, metadata and spec of the objects that are cloned from a template, one for each Machine.
#[derive(Clone)]
pub struct ResolvedTemplate {
    pub kind: Kind,
    /// Only the labels and annotations are used.
    pub metadata: ObjectMeta,
    pub spec: Option<Value>,
}

impl ResolvedTemplate {
    /// A KubeadmConfig may have no spec, but not an empty one.
    pub fn without_empty_spec(self) -> Self {
        Self { spec: self.spec.filter(|spec| *spec != json!({})), ..self }
    }

    /// Whether the object's origin annotations say that it was made from this template.
    pub fn is_origin_of(&self, object: &ObjectMeta) -> bool {
        ORIGIN_ANNOTATIONS
            .iter()
            .all(|key| self.metadata.annotation(key).is_none_or(|own| object.annotation(key) == Some(own)))
    }

    fn reference(&self, name: &str) -> ObjectRef {
        let Kind { group, name: kind, .. } = &self.kind;
        ObjectRef { api_group: group.to_string(), kind: kind.to_string(), name: name.to_owned() }
    }
}

/// Everything that is needed to create a Machine. A planner that has one knows that the templates are usable.
#[derive(Clone)]
pub struct MachineFactory<'a> {
    pub desired_machine: &'a DesiredMachine,
    pub infrastructure: ResolvedTemplate,
    pub bootstrap: Option<ResolvedTemplate>,
}

impl MachineFactory<'_> {
    /// The writes that create a Machine and its objects, all named `key`. They must go into one chain, in this order.
    pub fn create(&self, key: &Key, failure_domain: Option<&str>) -> Vec<Write> {
        let DesiredMachine { managers, metadata, spec, .. } = self.desired_machine;
        let config_ref = self.bootstrap.as_ref().map(|template| template.reference(&key.name));
        let spec = MachineSpec {
            bootstrap: Bootstrap { config_ref, ..spec.bootstrap.clone() },
            infrastructure_ref: self.infrastructure.reference(&key.name),
            failure_domain: failure_domain.map(str::to_owned),
            ..spec.clone()
        };
        let machine = intent(&self.desired_machine.machine(key, metadata, spec));
        let owner = Owner::created_earlier::<Machine>(&key.name).controlling();
        let mut writes = vec![Write::apply_new(managers.main, &Machine::KIND, machine)];
        writes.extend(self.templates().map(|template| self.create_object(template, key, &owner)));
        writes
    }

    /// Creates the objects that [`ObservedMachine::missing_objects`] lists.
    pub fn complete<R>(&self, member: &ObservedMachine<R>) -> Result<Vec<Write>, Wait> {
        let (machine, mut writes) = (&*member.machine, Vec::new());
        for (kind, key) in member.missing_objects() {
            let Some(template) = self.templates().find(|template| template.kind == *kind) else {
                let (name, kind) = (machine.metadata.name(), &kind.name);
                let message = format!(
                    "Machine {name} lacks its {kind}, which the spec no longer creates: delete the Machine"
                );
                return Err(Wait::new(WaitingFor::Machines, message));
            };
            let create = self.create_object(template, key, &Owner::of(machine).controlling());
            writes.push(create.requiring([Precondition::absent(kind, key.clone())]));
        }
        Ok(writes)
    }

    fn templates(&self) -> impl Iterator<Item = &ResolvedTemplate> {
        [&self.infrastructure].into_iter().chain(&self.bootstrap)
    }

    fn create_object(&self, template: &ResolvedTemplate, key: &Key, owner: &Owner) -> Write {
        Write::apply_new(
            self.desired_machine.managers.main,
            &template.kind,
            self.intent(template, key, owner),
        )
    }

    /// What an existing Machine's object would be, if it were made from the template now.
    pub fn intent_for(&self, template: &ResolvedTemplate, machine: &Machine, key: &Key) -> Value {
        self.intent(template, key, &Owner::of(machine).controlling())
    }

    /// The Machine's labels and annotations take precedence over the template's, as they do when they are propagated.
    fn intent(&self, template: &ResolvedTemplate, key: &Key, owner: &Owner) -> Value {
        let mut merged = self.desired_machine.external_object_metadata();
        for (map, from_template) in [
            (&mut merged.labels, &template.metadata.labels),
            (&mut merged.annotations, &template.metadata.annotations),
        ] {
            for (key, value) in from_template.iter().flatten() {
                map.entry(key.clone()).or_insert_with(|| value.clone());
            }
        }
        let mut metadata = object_meta(key, &merged);
        owner.add_to(&mut metadata);
        let mut body = json!({"metadata": metadata});
        if let Some(spec) = &template.spec {
            body["spec"] = spec.clone();
        }
        body
    }
}

#[cfg(test)]
mod tests {
    use capstan_api::contract::Contract;

    use super::*;

    #[test]
    fn a_cloned_object_keeps_an_empty_spec_unless_it_is_a_kubeadm_config() {
        let cloned_spec = |kind: &'static str, template: Value| {
            let (contract, kind) = (Contract::V1Beta2, Kind::new("example.com", "v1", kind, ""));
            let template =
                ExternalLookup::example("Template", contract, json!({"spec": {"template": template}}));
            let lookup = TemplateLookup { template, instance_kind: Ok(ProviderKind { kind, contract }) };
            lookup.resolve(WaitingFor::Bootstrap).ok().unwrap().spec
        };
        assert_eq!(cloned_spec("Config", json!({"spec": {}})), Some(json!({})));
        assert_eq!(cloned_spec("Config", json!({})), None);
        assert_eq!(cloned_spec("KubeadmConfig", json!({"spec": {}})), None);
    }
}
