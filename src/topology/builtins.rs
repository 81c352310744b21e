//! Builds the variables that patches can read: the Cluster's variables, a unit's overrides, and `builtin`.

use capstan_api::names::annotation;
use capstan_api::topology::Variable;
use capstan_api::{MetaExt, TemplateMeta};
use serde_json::{Map, Value, json};

use crate::unit::{ClusterBlueprint, UnitRole};

/// All variables for one unit's inline patches, by name. `unit_builtin` is the unit's entry in `builtin`, such as
/// `builtin.controlPlane`.
pub(super) fn for_inline_patches(
    blueprint: &ClusterBlueprint<'_>,
    role: UnitRole<'_>,
    unit_builtin: &Value,
) -> Value {
    let class = &blueprint.class.spec;
    let (key, overrides) = of_unit(blueprint, role);
    let mut builtin = json!({"cluster": cluster(blueprint)});
    if let Some(key) = key {
        builtin[key] = unit_builtin.clone();
    }
    // A patch sees only the variables that were defined for it.
    let is_visible = |given: &&Variable| {
        !class.discovers_variables() || class.variables.iter().any(|it| it.name == given.name)
    };
    let given = blueprint.topology.variables.iter().chain(overrides).filter(is_visible);
    let given = given.map(|it| (it.name.clone(), it.value.clone()));
    given.chain([("builtin".to_owned(), without_nulls(builtin))]).collect::<Map<String, Value>>().into()
}

/// The name of the unit's entry in `builtin`, and the unit's overrides.
pub(super) fn of_unit<'a>(
    blueprint: &ClusterBlueprint<'a>,
    role: UnitRole<'a>,
) -> (Option<&'static str>, &'a [Variable]) {
    match role {
        UnitRole::Infrastructure => (None, &[]),
        UnitRole::ControlPlane => {
            (Some("controlPlane"), &blueprint.topology.control_plane.part.variables.overrides)
        }
        UnitRole::Deployment(entry, _) => (Some("machineDeployment"), &entry.group.part.variables.overrides),
        UnitRole::Pool(entry, _) => (Some("machinePool"), &entry.group.part.variables.overrides),
    }
}

/// The value of `builtin.cluster`.
pub(super) fn cluster(blueprint: &ClusterBlueprint<'_>) -> Value {
    let (cluster, class) = (&blueprint.cluster.metadata, blueprint.class.metadata.key());
    let mut metadata = TemplateMeta {
        labels: cluster.labels.clone().unwrap_or_default(),
        annotations: cluster.annotations.clone().unwrap_or_default(),
    };
    // Controllers add and remove these annotations. A patch that copied them would cause a rollout each time.
    metadata.annotations.retain(|key, _| {
        !key.starts_with(annotation::OWN_PREFIX)
            && ![annotation::UPGRADE_STEP, annotation::PENDING_HOOKS, annotation::CONVERSION_DATA]
                .contains(&key.as_str())
    });
    let network = &blueprint.cluster.spec.cluster_network;
    let listed = |blocks: &[String]| (!blocks.is_empty()).then(|| json!(blocks));
    let network = without_nulls(json!({
        "serviceDomain": network.service_domain,
        "services": listed(&network.services.cidr_blocks),
        "pods": listed(&network.pods.cidr_blocks),
    }));
    json!({
        "name": cluster.name,
        "namespace": cluster.namespace,
        "uid": cluster.uid,
        "metadata": metadata,
        "topology": {
            "version": blueprint.topology.version,
            "classRef": {"name": class.name, "namespace": class.namespace},
            "class": class.name,
            "classNamespace": class.namespace,
        },
        "network": (network != json!({})).then_some(network),
    })
}

/// Removes null fields, because a Go template treats a missing key differently from a key with no value.
pub(super) fn without_nulls(value: Value) -> Value {
    let Value::Object(fields) = value else { return value };
    let kept = fields.into_iter().filter(|(_, value)| !value.is_null());
    kept.map(|(name, value)| (name, without_nulls(value))).collect::<Map<String, Value>>().into()
}
