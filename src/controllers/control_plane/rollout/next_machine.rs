//! What the control plane makes its Machines from.

use capstan_api::names::annotation;
use capstan_api::{
    Cluster, ControlPlane, Gate, Key, MachineSpec, MetaExt, ObjectMeta, TemplateMeta, conversion, version,
};
use capstan_runtime::{Plan, Precondition, Wait, WaitingFor, Write};
use capstan_topology::machine_names;
use serde_json::json;

use super::remediation;
use crate::control_plane::bootstrap::{self, kubeadm_config};
use crate::control_plane::condition_types;
use crate::control_plane::observed::{Observed, machines};
use crate::shared::replica::{Blueprint, Part, Pattern, naming};

/// `remediation` is the record of the Machine that this one replaces.
pub(crate) fn pattern(observed: &Observed, cluster: &str, remediation: Option<&str>) -> Pattern {
    let Observed { control_plane, face, datastore, .. } = observed;
    let template = &control_plane.spec.machine_template;
    let mut metadata = ObjectMeta {
        labels: Some(template.metadata.labels.clone()),
        annotations: Some(template.metadata.annotations.clone()),
        ..ObjectMeta::default()
    };
    machines::set_labels(&mut metadata, control_plane, cluster);
    if datastore.is_kubeadm() {
        metadata.set_annotation(face.hook, "");
    }
    remediation.into_iter().for_each(|record| metadata.set_annotation(annotation::REMEDIATION_FOR, record));
    let given = &template.spec.readiness_gates;
    let own =
        (condition_types::role_type(&observed.face).into_iter().chain(condition_types::types(*datastore)))
            .filter(|r#type| given.iter().all(|gate| gate.condition_type != *r#type))
            .map(|r#type| Gate { condition_type: r#type.to_owned(), polarity: None });
    Pattern {
        managers: face.managers,
        owner: face.owner.clone(),
        // Cluster API's first apply under the same name would take it off.
        declares_finalizer: !face.is_upstreams(),
        metadata: TemplateMeta {
            labels: metadata.labels.unwrap_or_default(),
            annotations: metadata.annotations.unwrap_or_default(),
        },
        spec: MachineSpec {
            cluster_name: cluster.to_owned(),
            version: Some(control_plane.spec.version.clone()),
            readiness_gates: own.chain(given.iter().cloned()).collect(),
            deletion: template.spec.deletion.clone(),
            taints: template.spec.taints.clone(),
            ..MachineSpec::default()
        },
    }
}

pub(crate) fn pattern_for_next(observed: &Observed, cluster: &Cluster) -> Pattern {
    pattern(observed, cluster.metadata.name(), remediation::inheritance(observed))
}

/// Proof that the next Machine can be made.
pub(crate) struct Supply<'a> {
    blueprint: Blueprint<'a>,
    key: Key,
}

impl<'a> Supply<'a> {
    /// Also completes the Machines that a crash has left without their parts.
    pub(crate) fn gather(
        observed: &Observed,
        pattern: &'a Pattern,
        plan: &mut Plan<ControlPlane>,
    ) -> Result<Self, Wait> {
        let ControlPlane { metadata, spec, .. } = &*observed.control_plane;
        let blueprint = blueprint(observed, pattern)?;
        let machines = observed.machines().chain(observed.other_machines.iter().map(AsRef::as_ref));
        let cluster = &pattern.spec.cluster_name;
        let mut names = naming::next(
            &machine_names::CONTROL_PLANE,
            &spec.machine_naming,
            cluster,
            metadata,
            machines,
            1,
        )?;
        names.record(&mut plan.object.metadata);
        for member in &observed.members {
            plan.write_all(blueprint.complete(member)?);
        }
        Ok(Self { blueprint, key: names.free.swap_remove(0) })
    }

    pub(crate) fn create(
        &self,
        failure_domain: Option<&str>,
        precondition: Option<Precondition>,
        plan: &mut Plan<ControlPlane>,
    ) -> Wait {
        plan.write_all(Write::all_requiring(precondition, self.blueprint.create(&self.key, failure_domain)));
        plan.normal_event("SuccessfulCreate", format!("Created Machine {}", self.key.name));
        Wait::new(WaitingFor::Node, format!("Waiting for a Node on Machine {}", self.key.name))
    }
}

fn blueprint<'a>(observed: &Observed, pattern: &'a Pattern) -> Result<Blueprint<'a>, Wait> {
    let infrastructure = observed.infrastructure.part(WaitingFor::Infrastructure)?;
    let kind = observed.bootstrap_kind.as_ref();
    let kind = kind.map_err(|cause| Wait::new(WaitingFor::ReadableObject, &cause.message))?.kind.clone();
    let inline = &observed.control_plane.spec.bootstrap;
    let mut metadata = ObjectMeta::default();
    metadata.set_annotation(annotation::BOOTSTRAP_DIGEST, &bootstrap::spec_digest(inline));
    let spec = match bootstrap::kubeadm_spec(inline) {
        Ok(Some(spec)) if observed.face.is_upstreams() => {
            let version = version::parse(&observed.control_plane.spec.version);
            json!(kubeadm_config::for_machine(spec, version.as_ref(), observed.is_initialized()))
        }
        _ => {
            // No schema has seen an inline spec.
            let mut object = json!({"spec": inline.spec});
            conversion::drop_refused_empties(&kind, &mut object);
            object.get_mut("spec").map_or(json!({}), serde_json::Value::take)
        }
    };
    let bootstrap = Part { kind, metadata, spec: Some(spec) };
    Ok(Blueprint { pattern, infrastructure, bootstrap: Some(bootstrap.without_empty_spec()) })
}
