//! The names of a unit's objects. One that exists keeps its name.

use std::collections::BTreeMap;

use capstan_api::generated_name::{fit, seed, suffix};
use capstan_api::{MetaExt, contract};
use capstan_gotemplate::{Dialect, Template};
use serde_json::{Value, json};

use crate::unit::{Blueprint, Existing, Part, Role};

pub(super) struct Names {
    pub main: String,
    pub parts: BTreeMap<Part, String>,
}

impl Names {
    /// A template that does not exist yet has a name only for the first round.
    pub(super) fn of(blueprint: &Blueprint<'_>, role: Role<'_>, existing: &Existing) -> Result<Self, String> {
        let uid = blueprint.cluster.metadata.uid();
        let main = match &existing.name {
            Some(name) => name.clone(),
            None => of_main(blueprint, role, &suffix(seed(&format!("{uid}/{}", role.title())))).map_err(
                |problem| format!("The naming template of {} is refused: {problem}", role.title()),
            )?,
        };
        let mut parts = BTreeMap::new();
        for (part, template) in role.part_templates(blueprint.class) {
            let kind = if role.has_templates() {
                &template.kind
            } else {
                contract::Template::instance_kind(&template.kind)
            };
            let current = existing.parts.get(&part).map(|(current, _)| current);
            let name = match current
                .filter(|current| current.kind == kind && current.api_group == template.group())
            {
                Some(current) => current.name.clone(),
                None => of_part(blueprint, role, &format!("{uid}/{part:?}"))?,
            };
            parts.insert(part, name);
        }
        Ok(Self { main, parts })
    }

    /// It leaves out the Cluster's UID, so that it still holds after a move.
    pub(super) fn of_template(
        blueprint: &Blueprint<'_>,
        role: Role<'_>,
        spec: &Value,
    ) -> Result<String, String> {
        let mut spec = spec.clone();
        spec.sort_all_objects();
        of_part(blueprint, role, &spec.to_string())
    }

    pub(super) fn part(&self, part: Part) -> &str {
        self.parts.get(&part).map_or("", String::as_str)
    }
}

fn of_main(blueprint: &Blueprint<'_>, role: Role<'_>, random: &str) -> Result<String, String> {
    let class = &blueprint.class.spec;
    let mut data = json!({"cluster": {"name": blueprint.cluster.metadata.name()}, "random": random});
    let naming = match role {
        Role::Infrastructure => &class.infrastructure.naming,
        Role::ControlPlane => &class.control_plane.part.naming,
        Role::Deployment(entry, class) => {
            data["machineDeployment"] = json!({"topologyName": entry.group.name});
            &class.worker.part.naming
        }
        Role::Pool(entry, class) => {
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

fn of_part(blueprint: &Blueprint<'_>, role: Role<'_>, source: &str) -> Result<String, String> {
    let random = suffix(seed(&format!("{}/{}/{source}", blueprint.cluster.metadata.name(), role.title())));
    fit(format!("{}{random}", prefix(blueprint, role)), &random)
        .map_err(|_| format!("The name of {} cannot be part of an object's name", role.title()))
}

fn prefix(blueprint: &Blueprint<'_>, role: Role<'_>) -> String {
    let group = role.workers().map(|(group, _)| format!("{}-", group.name));
    format!("{}-{}", blueprint.cluster.metadata.name(), group.unwrap_or_default())
}
