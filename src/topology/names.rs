//! Chooses the names of a unit's objects. An object that exists keeps its name.
//!
//! A name's random-looking suffix is a digest. Its inputs are a stored format: if they changed, the names in existing
//! clusters would no longer match.

use std::collections::BTreeMap;

use capstan_api::generated_name::{fit, seed, suffix};
use capstan_api::{MetaExt, contract};
use capstan_gotemplate::{Dialect, Template};
use serde_json::{Value, json};

use crate::unit::{ClusterBlueprint, ExistingUnit, RefField, UnitRole};

#[derive(Clone)]
pub struct UnitNames {
    pub(super) main: String,
    /// The names of the infrastructure and bootstrap objects that the main object refers to.
    pub(super) referenced: BTreeMap<RefField, String>,
}

impl UnitNames {
    /// The names to start from. The name of a template that does not exist yet is a placeholder, which
    /// [`ClusterBlueprint::build`] replaces after its first round.
    pub fn of(
        blueprint: &ClusterBlueprint<'_>,
        role: UnitRole<'_>,
        existing: &ExistingUnit,
    ) -> Result<Self, String> {
        let uid = blueprint.cluster.metadata.uid();
        let main = match &existing.name {
            Some(name) => name.clone(),
            None => main_name(blueprint, role, &suffix(seed(&format!("{uid}/{}", role.title())))).map_err(
                |problem| format!("The naming template of {} is refused: {problem}", role.title()),
            )?,
        };
        let mut referenced = BTreeMap::new();
        for (field, template) in role.referenced_templates(blueprint.class) {
            let kind = if role.has_templates() {
                &template.kind
            } else {
                contract::Template::instance_kind(&template.kind)
            };
            let current = existing.referenced.get(&field).map(|(current, _)| current);
            let name = match current
                .filter(|current| current.kind == kind && current.api_group == template.group())
            {
                Some(current) => current.name.clone(),
                None => referenced_name(blueprint, role, &format!("{uid}/{}", digest_input(field)))?,
            };
            referenced.insert(field, name);
        }
        Ok(Self { main, referenced })
    }

    /// The name of a template with this spec. The digest leaves out the Cluster's UID, so that the name is the same
    /// after a move to another management cluster.
    pub(super) fn of_template(
        blueprint: &ClusterBlueprint<'_>,
        role: UnitRole<'_>,
        spec: &Value,
    ) -> Result<String, String> {
        let mut spec = spec.clone();
        spec.sort_all_objects();
        referenced_name(blueprint, role, &spec.to_string())
    }

    pub(super) fn of_field(&self, field: RefField) -> &str {
        self.referenced.get(&field).map_or("", String::as_str)
    }
}

fn main_name(blueprint: &ClusterBlueprint<'_>, role: UnitRole<'_>, random: &str) -> Result<String, String> {
    let class = &blueprint.class.spec;
    let mut data = json!({"cluster": {"name": blueprint.cluster.metadata.name()}, "random": random});
    let naming = match role {
        UnitRole::Infrastructure => &class.infrastructure.naming,
        UnitRole::ControlPlane => &class.control_plane.part.naming,
        UnitRole::Deployment(entry, class) => {
            data["machineDeployment"] = json!({"topologyName": entry.group.name});
            &class.worker.part.naming
        }
        UnitRole::Pool(entry, class) => {
            data["machinePool"] = json!({"topologyName": entry.group.name});
            &class.worker.part.naming
        }
    };
    let name = match &naming.template {
        Some(text) => Template::parse(text, Dialect::Name)?.render(&data)?,
        None => format!("{}{random}", prefix(blueprint, role)),
    };
    fit(name, random)
}

/// The name of an infrastructure or bootstrap object. `source` goes into the digest.
fn referenced_name(
    blueprint: &ClusterBlueprint<'_>,
    role: UnitRole<'_>,
    source: &str,
) -> Result<String, String> {
    let random = suffix(seed(&format!("{}/{}/{source}", blueprint.cluster.metadata.name(), role.title())));
    fit(format!("{}{random}", prefix(blueprint, role)), &random)
        .map_err(|_| format!("The name of {} cannot be part of an object's name", role.title()))
}

/// These words go into the digests of generated names, so they must not change.
fn digest_input(field: RefField) -> &'static str {
    match field {
        RefField::Infrastructure => "Hosts",
        RefField::Bootstrap => "Bootstrap",
    }
}

fn prefix(blueprint: &ClusterBlueprint<'_>, role: UnitRole<'_>) -> String {
    let group = role.workers().map(|(group, _)| format!("{}-", group.name));
    format!("{}-{}", blueprint.cluster.metadata.name(), group.unwrap_or_default())
}
