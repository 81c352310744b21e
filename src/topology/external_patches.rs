//! The requests of the hooks GeneratePatches and ValidateTopology, and the effect of a reply. Each request has the
//! templates of all the Cluster's units.

use capstan_api::contract::Contract;
use capstan_api::hooks::{self, Patch};
use capstan_api::topology::Variable;
use capstan_api::variable::INLINE;
use capstan_api::{Cluster, Kind, MachineDeployment, MachinePool, MetaExt, Resource};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::builtins;
use crate::draft::{Draft, DraftTemplate};
use crate::unit::{ClusterBlueprint, RefField, UnitRole};

#[derive(Deserialize)]
pub struct GeneratedPatches {
    items: Option<Vec<GeneratedPatch>>,
}

#[derive(Deserialize)]
struct GeneratedPatch {
    #[serde(default)]
    uid: String,
    #[serde(flatten)]
    patch: Patch,
}

impl GeneratedPatches {
    /// `drafts` must be those that the request was made from.
    pub fn apply_to(&self, drafts: &mut [Draft<'_>]) -> Result<(), String> {
        let mut templates: Vec<&mut DraftTemplate<'_>> =
            drafts.iter_mut().flat_map(|draft| &mut draft.templates).collect();
        for GeneratedPatch { uid, patch } in self.items.iter().flatten() {
            let position = uid.strip_prefix(UID_PREFIX).and_then(|digits| digits.parse::<usize>().ok());
            let template = position
                .and_then(|it| templates.get_mut(it))
                .ok_or("a patch has a uid that is not in the request")?;
            let reference = template.reference;
            patch.apply_to(&mut template.document).map_err(|problem| {
                format!("the patch for {} {} fails: {problem}", reference.kind, reference.name)
            })?;
        }
        Ok(())
    }
}

/// An item's uid ends in its position. It is not random, so that the same templates make the same request, whose reply
/// can be reused.
const UID_PREFIX: &str = "00000000-0000-4000-8000-";

impl ClusterBlueprint<'_> {
    /// The request of GeneratePatches for the class's patch of this name.
    pub fn patches_request(&self, patch: &str, drafts: &mut [Draft<'_>]) -> Result<Value, String> {
        let mut request = self.request(&[patch], drafts)?;
        for (position, item) in request["items"].as_array_mut().into_iter().flatten().enumerate() {
            item["uid"] = format!("{UID_PREFIX}{position:012}").into();
        }
        Ok(request)
    }

    /// The request of ValidateTopology. Cluster API sends the variables of the class's last patch, whichever patch names
    /// the handler. An extension may rely on that, so those are included.
    pub fn validation_request(&self, patch: &str, drafts: &mut [Draft<'_>]) -> Result<Value, String> {
        let last = self.class.spec.patches.last().map_or(patch, |last| match last.external {
            Some(_) => &last.name,
            None => INLINE,
        });
        self.request(&[patch, last], drafts)
    }

    /// It has only the variables that one of `sources` defines.
    fn request(&self, sources: &[&str], drafts: &mut [Draft<'_>]) -> Result<Value, String> {
        let is_visible = |given: &&Variable| {
            let mut defined = self
                .class
                .status
                .variables
                .iter()
                .filter(|it| it.name == given.name)
                .flat_map(|it| &it.definitions);
            defined.any(|definition| sources.contains(&definition.from.as_str()))
        };
        let listed = |given: &[Variable], builtin: Option<Value>| -> Vec<Value> {
            let builtin =
                builtin.map(|value| json!({"name": "builtin", "value": builtins::without_nulls(value)}));
            given
                .iter()
                .filter(is_visible)
                .map(|it| json!({"name": it.name, "value": it.value}))
                .chain(builtin)
                .collect()
        };
        let mut items: Vec<Value> = Vec::new();
        for draft in drafts {
            let (key, overrides) = builtins::of_unit(self, draft.role);
            let variables = listed(overrides, key.map(|key| json!({key: draft.builtin})));
            for DraftTemplate { field, reference, document } in &mut draft.templates {
                // The reply's patches are made for the document that the extension sees.
                *document = hooks::for_request(&reference.api_version, &reference.kind, document.take());
                let (kind, path) = self.holder(draft.role, *field)?;
                let name = if field.is_some() { &draft.names.main } else { self.cluster.metadata.name() };
                let holder = json!({
                    "apiVersion": kind.api_version(),
                    "kind": kind.name,
                    "namespace": self.cluster.metadata.namespace,
                    "name": name,
                    "fieldPath": path,
                });
                let item = json!({"object": document, "holderReference": holder, "variables": variables});
                capstan_limits::spend_on_copy(capstan_limits::weight::of_value(&item))?;
                items.push(item);
            }
        }
        let variables = listed(&self.topology.variables, Some(json!({"cluster": builtins::cluster(self)})));
        Ok(json!({"variables": variables, "items": items}))
    }

    /// The kind of the object that refers to what is made from a template, and the path of the reference.
    fn holder(&self, role: UnitRole<'_>, field: Option<RefField>) -> Result<(Kind, &'static str), String> {
        let of_workers = match field {
            Some(RefField::Bootstrap) => "spec.template.spec.bootstrap.configRef",
            _ => "spec.template.spec.infrastructureRef",
        };
        Ok(match (role, field) {
            (UnitRole::Infrastructure, _) => (Cluster::KIND, "spec.infrastructureRef"),
            (UnitRole::ControlPlane, None) => (Cluster::KIND, "spec.controlPlaneRef"),
            (UnitRole::ControlPlane, Some(_)) => {
                let template = self.template(&self.class.spec.control_plane.template_ref)?;
                let provider =
                    template.instance.clone().ok_or("The control plane's template is not a template")?;
                match provider.contract {
                    Contract::V1Beta1 => (provider.kind, "spec.machineTemplate.infrastructureRef"),
                    Contract::V1Beta2 => (provider.kind, "spec.machineTemplate.spec.infrastructureRef"),
                }
            }
            (UnitRole::Deployment(..), _) => (MachineDeployment::KIND, of_workers),
            (UnitRole::Pool(..), _) => (MachinePool::KIND, of_workers),
        })
    }
}
