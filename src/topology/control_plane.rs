//! Builds the control plane unit. It sets only fields of the provider contract, so it works for any provider.

use std::collections::BTreeMap;

use capstan_api::contract::{Contract, ExternalObject, WholeObject};
use capstan_api::names::label;
use capstan_api::{MachineDeletion, TemplateMeta};
use serde_json::{Value, json};

use crate::draft::Draft;
use crate::names::UnitNames;
use crate::objects::{self, ObjectBuilder, merged};
use crate::unit::{ClusterBlueprint, DesiredObject, RefField, Unit, UnitRole};
use crate::{health_check, workers};

/// The labels and annotations that the Cluster and the class give the control plane and its Machines.
pub(super) fn metadata(blueprint: &ClusterBlueprint<'_>) -> TemplateMeta {
    let (class, entry) = (&blueprint.class.spec.control_plane, &blueprint.topology.control_plane);
    merged(
        &objects::ownership_labels(blueprint, UnitRole::ControlPlane),
        &merged(&entry.part.metadata, &class.part.metadata),
    )
}

/// The value of `builtin.controlPlane`.
pub(super) fn builtin(
    blueprint: &ClusterBlueprint<'_>,
    version: &str,
    names: &UnitNames,
) -> Result<Value, String> {
    let class = &blueprint.class.spec.control_plane;
    let infrastructure = json!({"infrastructureRef": {"name": names.of_field(RefField::Infrastructure)}});
    Ok(json!({
        "name": names.main,
        "version": version,
        "replicas": blueprint.topology.control_plane.part.replicas,
        "metadata": objects::instance_metadata(blueprint, UnitRole::ControlPlane, &class.template_ref, &metadata(blueprint))?,
        "machineTemplate": class.machine_infrastructure.as_ref().map(|_| infrastructure),
    }))
}

/// `live` is the current control plane object, if it exists.
pub(super) fn render(
    blueprint: &ClusterBlueprint<'_>,
    mut draft: Draft<'_>,
    live: Option<&ExternalObject<WholeObject>>,
) -> Result<Unit, String> {
    let (class, entry) = (&blueprint.class.spec.control_plane, &blueprint.topology.control_plane);
    let (main, infrastructure) = (draft.take(None), draft.take(Some(RefField::Infrastructure)));
    let (version, names, extra) = (draft.version, &draft.names, metadata(blueprint));
    let builder = ObjectBuilder { blueprint, role: UnitRole::ControlPlane };
    let infrastructure = (class.machine_infrastructure.as_ref())
        .map(|it| builder.copy(&it.template_ref, names.of_field(RefField::Infrastructure), infrastructure))
        .transpose()?;
    let mut main = builder.instance(&class.template_ref, &names.main, main)?;

    // These fields are set after the patches have run, so that no patch can change them.
    let template = blueprint.template(&class.template_ref)?;
    let contract = template.instance.as_ref().map_or(Contract::V1Beta2, |kind| kind.contract);
    let mut fields = vec![
        ("version".to_owned(), json!(version)),
        ("replicas".to_owned(), json!(entry.part.replicas)),
        ("rollout.after".to_owned(), json!(entry.rollout.after)),
    ];
    let mut machine = vec![
        (
            "readinessGates".to_owned(),
            listed(workers::from_cluster_or_class(&entry.readiness_gates, &class.readiness_gates)),
        ),
        ("taints".to_owned(), listed(workers::from_cluster_or_class(&entry.part.taints, &class.part.taints))),
    ];
    machine.extend(timeouts(&workers::deletion(&entry.deletion, &class.deletion), contract));
    if let Some(infrastructure) = &infrastructure {
        let own = &template.object.fields.0["spec"]["template"]["spec"]["machineTemplate"]["metadata"];
        fields.push((
            "machineTemplate.metadata".to_owned(),
            json!(merged(&extra, &objects::metadata_at(own)?)),
        ));
        machine.push(("infrastructureRef".to_owned(), reference(infrastructure, contract, live)));
    }
    let prefix = if contract == Contract::V1Beta1 { "machineTemplate" } else { "machineTemplate.spec" };
    fields.extend(machine.into_iter().map(|(path, value)| (format!("{prefix}.{path}"), value)));
    for (path, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
        objects::set(&mut main.intent["spec"], &path.split('.').collect::<Vec<&str>>(), value);
    }

    let settings = health_check::HealthCheckSettings::from_cluster_or_class(
        entry.health_check.enabled,
        (&entry.health_check.checks, &entry.health_check.remediation),
        (&class.health_check.checks, &class.health_check.remediation),
    );
    let settings = settings.filter(|_| infrastructure.is_some());
    Ok(Unit {
        referenced: BTreeMap::from_iter(
            infrastructure.map(|infrastructure| (RefField::Infrastructure, infrastructure)),
        ),
        health_check: settings.map(|it| it.build(blueprint, &names.main, (label::CONTROL_PLANE, ""))),
        main,
    })
}

/// Null for an empty list, so that the field is left out.
fn listed<T: serde::Serialize>(items: Vec<T>) -> Value {
    json!((!items.is_empty()).then_some(items))
}

/// The paths and values of the deletion timeouts, as this version of the contract writes them.
fn timeouts(deletion: &MachineDeletion, contract: Contract) -> [(String, Value); 3] {
    let all = [
        ("nodeDrainTimeout", deletion.node_drain_timeout_seconds),
        ("nodeVolumeDetachTimeout", deletion.node_volume_detach_timeout_seconds),
        ("nodeDeletionTimeout", deletion.node_deletion_timeout_seconds),
    ];
    all.map(|(name, seconds)| match contract {
        Contract::V1Beta1 => (name.to_owned(), json!(seconds.map(go_duration))),
        Contract::V1Beta2 => (format!("deletion.{name}Seconds"), json!(seconds)),
    })
}

/// Formats a duration as Go does. Providers write durations back in this form, so any other form would look like a
/// change.
fn go_duration(seconds: i32) -> String {
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (0, 0, seconds) => format!("{seconds}s"),
        (0, minutes, seconds) => format!("{minutes}m{seconds}s"),
        (hours, minutes, seconds) => format!("{hours}h{minutes}m{seconds}s"),
    }
}

/// The control plane's reference to its infrastructure machine template. Under contract v1beta1 it has an API version.
fn reference(
    infrastructure: &DesiredObject,
    contract: Contract,
    live: Option<&ExternalObject<WholeObject>>,
) -> Value {
    if contract == Contract::V1Beta2 {
        return json!(infrastructure.reference());
    }
    // The provider updates the reference to newer API versions by itself, so the current API version is kept.
    let current =
        live.map_or(&Value::Null, |live| &live.fields.0["spec"]["machineTemplate"]["infrastructureRef"]);
    let version = current["apiVersion"].as_str().filter(|version| {
        current["kind"] == *infrastructure.kind.name
            && version.split('/').next() == Some(&infrastructure.kind.group)
    });
    json!({
        "apiVersion": version.map_or_else(|| infrastructure.kind.api_version(), str::to_owned),
        "kind": infrastructure.kind.name,
        "name": infrastructure.name(),
        "namespace": infrastructure.intent["metadata"]["namespace"],
    })
}
