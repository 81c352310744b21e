//! The control plane of any provider, through its contract.

use std::collections::BTreeMap;

use capstan_api::MachineDeletion;
use capstan_api::contract::{Contract, ExternalObject, Whole};
use capstan_api::names::label;
use serde_json::{Value, json};

use crate::names::Names;
use crate::objects::{self, Maker, merged};
use crate::unit::{Blueprint, Part, Role, Unit, Wanted};
use crate::{health_check, workers};

pub(super) fn render(
    blueprint: &Blueprint<'_>,
    version: &str,
    names: &Names,
    live: Option<&ExternalObject<Whole>>,
) -> Result<Unit, String> {
    let (class, entry) = (&blueprint.class.spec.control_plane, &blueprint.topology.control_plane);
    let role = Role::ControlPlane;
    let extra =
        merged(&objects::ownership(blueprint, role), &merged(&entry.part.metadata, &class.part.metadata));
    let hosts = class.machine_infrastructure.as_ref().map(|it| &it.template_ref);
    let builtin = json!({
        "name": names.main,
        "version": version,
        "replicas": entry.part.replicas,
        "metadata": objects::instance_metadata(blueprint, role, &class.template_ref, &extra)?,
        "machineTemplate": hosts.map(|_| json!({"infrastructureRef": {"name": names.part(Part::Hosts)}})),
    });
    let maker = Maker::new(blueprint, role, builtin);
    let hosts = hosts.map(|reference| maker.copy(reference, names.part(Part::Hosts))).transpose()?;
    let mut main = maker.instance(&class.template_ref, &names.main, &extra)?;

    // These come after the patches, which cannot change them.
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
            listed(workers::chosen(&entry.readiness_gates, &class.readiness_gates)),
        ),
        ("taints".to_owned(), listed(workers::chosen(&entry.part.taints, &class.part.taints))),
    ];
    machine.extend(timeouts(&workers::deletion(&entry.deletion, &class.deletion), contract));
    if let Some(hosts) = &hosts {
        let own = &template.object.fields.0["spec"]["template"]["spec"]["machineTemplate"]["metadata"];
        fields.push((
            "machineTemplate.metadata".to_owned(),
            json!(merged(&extra, &objects::metadata_at(own)?)),
        ));
        machine.push(("infrastructureRef".to_owned(), reference(hosts, contract, live)));
    }
    let prefix = if contract == Contract::V1Beta1 { "machineTemplate" } else { "machineTemplate.spec" };
    fields.extend(machine.into_iter().map(|(path, value)| (format!("{prefix}.{path}"), value)));
    for (path, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
        objects::set(&mut main.intent["spec"], &path.split('.').collect::<Vec<&str>>(), value);
    }

    let settings = health_check::Settings::chosen(
        entry.health_check.enabled,
        (&entry.health_check.checks, &entry.health_check.remediation),
        (&class.health_check.checks, &class.health_check.remediation),
    );
    let settings = settings.filter(|_| hosts.is_some());
    Ok(Unit {
        parts: BTreeMap::from_iter(hosts.map(|hosts| (Part::Hosts, hosts))),
        health_check: settings.map(|it| it.wanted(blueprint, &names.main, (label::CONTROL_PLANE, ""))),
        main,
    })
}

fn listed<T: serde::Serialize>(items: Vec<T>) -> Value {
    json!((!items.is_empty()).then_some(items))
}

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

/// A provider writes it back in this form, so any other would look like a change.
fn go_duration(seconds: i32) -> String {
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (0, 0, seconds) => format!("{seconds}s"),
        (0, minutes, seconds) => format!("{minutes}m{seconds}s"),
        (hours, minutes, seconds) => format!("{hours}h{minutes}m{seconds}s"),
    }
}

fn reference(hosts: &Wanted, contract: Contract, live: Option<&ExternalObject<Whole>>) -> Value {
    if contract == Contract::V1Beta2 {
        return json!(hosts.reference());
    }
    // The provider moves the reference to newer API versions by itself.
    let current =
        live.map_or(&Value::Null, |live| &live.fields.0["spec"]["machineTemplate"]["infrastructureRef"]);
    let version = current["apiVersion"].as_str().filter(|version| {
        current["kind"] == *hosts.kind.name && version.split('/').next() == Some(&hosts.kind.group)
    });
    json!({
        "apiVersion": version.map_or_else(|| hosts.kind.api_version(), str::to_owned),
        "kind": hosts.kind.name,
        "name": hosts.name(),
        "namespace": hosts.intent["metadata"]["namespace"],
    })
}
