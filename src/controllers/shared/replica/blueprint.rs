//! Makes a Machine and its two parts.
//!
//! The Machine is written first and owns its parts from their birth. A crash in between leaves a Machine that is
//! counted and can be completed, where the other order would leave parts that nothing refers to.

use capstan_api::bootstrap::KubeadmConfig;
use capstan_api::contract::{ExternalLookup, ProviderKind, Template, Unusable};
use capstan_api::names::annotation;
use capstan_api::{
    Bootstrap, Cluster, Key, Kind, Machine, MachineSpec, MetaExt, ObjectMeta, ObjectRef, Owner, Resource,
    TemplateRef,
};
use capstan_runtime::{Precondition, View, Wait, WaitingFor, Write, intent};
use serde_json::{Value, json};

use super::{Member, Pattern, named};
use crate::shared::{ClusterApiView, external};

/// The annotations that say what a part was made from.
pub(super) const ORIGIN: [&str; 3] =
    [annotation::CLONED_FROM_NAME, annotation::CLONED_FROM_GROUP_KIND, annotation::BOOTSTRAP_DIGEST];

/// A provider's template, and the kind that it makes.
pub struct Source {
    pub template: ExternalLookup<Template>,
    pub instance_kind: Result<ProviderKind, Unusable>,
}

impl Source {
    pub async fn observe(view: &View, namespace: &str, reference: &ObjectRef) -> Result<Self, Wait> {
        let instance = Template::instance_kind(&reference.kind);
        Ok(Self {
            template: view.external(namespace, reference).await?,
            instance_kind: view.provider_kind(&reference.api_group, instance).await?,
        })
    }

    /// [`Self::observe`], for a reference that names the version.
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

    /// `missing` is the reason to wait for a template that does not exist.
    pub fn part(&self, missing: WaitingFor) -> Result<Part, Wait> {
        let unusable = |cause: &Unusable| Wait::new(WaitingFor::ReadableObject, &cause.message);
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
        // Any other kind keeps an empty spec, without which its schema's defaults would not apply.
        let is_kubeadms = kind.name == KubeadmConfig::KIND.name;
        let part = Part { kind, metadata, spec };
        Ok(if is_kubeadms { part.without_empty_spec() } else { part })
    }
}

/// A template goes with the last Cluster that uses it. It gets no cluster label, since Clusters may share it.
pub fn adopt_template(template: &ExternalLookup<Template>, cluster: &Cluster) -> Option<Write> {
    let template = template.found().filter(|found| found.kind.name.ends_with("Template"))?;
    let mut wanted = template.metadata.clone();
    Owner::of(cluster).add_to(&mut wanted);
    Write::edit_metadata(&template.kind, &template.metadata, &wanted)
}

/// What each Machine gets a copy of.
pub struct Part {
    pub kind: Kind,
    /// Its labels and annotations.
    pub metadata: ObjectMeta,
    pub spec: Option<Value>,
}

impl Part {
    /// A KubeadmConfig may have no spec, but not an empty one.
    pub fn without_empty_spec(self) -> Self {
        Self { spec: self.spec.filter(|spec| *spec != json!({})), ..self }
    }

    fn reference(&self, name: &str) -> ObjectRef {
        let Kind { group, name: kind, .. } = &self.kind;
        ObjectRef { api_group: group.to_string(), kind: kind.to_string(), name: name.to_owned() }
    }
}

/// Proof that all it takes to make a Machine is there.
pub struct Blueprint<'a> {
    pub pattern: &'a Pattern,
    pub infrastructure: Part,
    pub bootstrap: Option<Part>,
}

impl Blueprint<'_> {
    pub fn create(&self, key: &Key, failure_domain: Option<&str>) -> Vec<Write> {
        let Pattern { managers, metadata, spec, .. } = self.pattern;
        let config_ref = self.bootstrap.as_ref().map(|part| part.reference(&key.name));
        let spec = MachineSpec {
            bootstrap: Bootstrap { config_ref, ..spec.bootstrap.clone() },
            infrastructure_ref: self.infrastructure.reference(&key.name),
            failure_domain: failure_domain.map(str::to_owned),
            ..spec.clone()
        };
        let machine = intent(&self.pattern.machine(key, metadata, spec));
        let owner = Owner::created_earlier::<Machine>(&key.name).controlling();
        let mut writes = vec![Write::apply_new(managers.main, &Machine::KIND, machine)];
        writes.extend(self.parts().map(|part| self.make(part, key, &owner)));
        writes
    }

    /// Makes the parts that [`Member::unmade_parts`] lists.
    pub fn complete<R>(&self, member: &Member<R>) -> Result<Vec<Write>, Wait> {
        let (machine, mut writes) = (&*member.machine, Vec::new());
        for (kind, key) in member.unmade_parts() {
            let Some(part) = self.parts().find(|part| part.kind == *kind) else {
                let (name, kind) = (machine.metadata.name(), &kind.name);
                let message =
                    format!("Machine {name} lacks its {kind}, which the spec no longer makes: delete it");
                return Err(Wait::new(WaitingFor::Machines, message));
            };
            let made = self.make(part, key, &Owner::of(machine).controlling());
            writes.push(made.requiring([Precondition::absent(kind, key.clone())]));
        }
        Ok(writes)
    }

    fn parts(&self) -> impl Iterator<Item = &Part> {
        [&self.infrastructure].into_iter().chain(&self.bootstrap)
    }

    /// The Machine's labels and annotations win over the part's own, as they do when they are changed later.
    fn make(&self, part: &Part, key: &Key, owner: &Owner) -> Write {
        let mut shared = self.pattern.part_metadata();
        for (map, own) in [
            (&mut shared.labels, &part.metadata.labels),
            (&mut shared.annotations, &part.metadata.annotations),
        ] {
            for (key, value) in own.iter().flatten() {
                map.entry(key.clone()).or_insert_with(|| value.clone());
            }
        }
        let mut metadata = named(key, &shared);
        owner.add_to(&mut metadata);
        let mut body = json!({"metadata": metadata});
        if let Some(spec) = &part.spec {
            body["spec"] = spec.clone();
        }
        Write::apply_new(self.pattern.managers.main, &part.kind, body)
    }
}

#[cfg(test)]
mod tests {
    use capstan_api::contract::Contract;

    use super::*;

    #[test]
    fn a_part_has_an_empty_spec_if_its_template_has_one_unless_it_is_a_kubeadm_config() {
        let made = |kind: &'static str, template: Value| {
            let (contract, kind) = (Contract::V1Beta2, Kind::new("example.com", "v1", kind, ""));
            let template =
                ExternalLookup::example("Template", contract, json!({"spec": {"template": template}}));
            let source = Source { template, instance_kind: Ok(ProviderKind { kind, contract }) };
            source.part(WaitingFor::Bootstrap).ok().unwrap().spec
        };
        assert_eq!(made("Config", json!({"spec": {}})), Some(json!({})));
        assert_eq!(made("Config", json!({})), None);
        assert_eq!(made("KubeadmConfig", json!({"spec": {}})), None);
    }
}
