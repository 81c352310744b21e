//! Builds the control plane's next Machine, with its infrastructure and bootstrap objects.

use capstan_api::names::annotation;
use capstan_api::{
    Cluster, ControlPlane, Gate, Key, MachineSpec, MetaExt, ObjectMeta, TemplateMeta, conversion, version,
};
use capstan_runtime::{Plan, Precondition, Wait, WaitingFor, Write};
use capstan_topology::machine_names;
use serde_json::json;

use super::{remediation, waiting};
use crate::control_plane::bootstrap::{self, kubeadm_config};
use crate::control_plane::condition_types;
use crate::control_plane::observed::{Observed, machines};
use crate::shared::replica::{DesiredMachine, MachineFactory, ResolvedTemplate, naming};

/// What every Machine of the control plane should have. `remediation` is the record of the Machine that this one
/// replaces.
pub(crate) fn desired_machine(
    observed: &Observed,
    cluster: &str,
    remediation: Option<&str>,
) -> DesiredMachine {
    let Observed { control_plane, kind, datastore, .. } = observed;
    let template = &control_plane.spec.machine_template;
    let mut metadata = ObjectMeta {
        labels: Some(template.metadata.labels.clone()),
        annotations: Some(template.metadata.annotations.clone()),
        ..ObjectMeta::default()
    };
    machines::set_labels(&mut metadata, control_plane, cluster);
    if datastore.is_kubeadm() {
        metadata.set_annotation(kind.hook, "");
    }
    if let Some(record) = remediation {
        metadata.set_annotation(annotation::REMEDIATION_FOR, record);
    }
    let given = &template.spec.readiness_gates;
    let own = (condition_types::node_role(&observed.kind)
        .into_iter()
        .chain(condition_types::machine_health(*datastore)))
    .filter(|r#type| given.iter().all(|gate| gate.condition_type != *r#type))
    .map(|r#type| Gate { condition_type: r#type.to_owned(), polarity: None });
    DesiredMachine {
        managers: kind.managers,
        owner: kind.owner.clone(),
        // Cluster API applies with the same field manager and no finalizer, so its first apply would remove the
        // finalizer.
        declares_finalizer: !kind.is_kubeadm_control_plane(),
        metadata: TemplateMeta {
            labels: metadata.labels.unwrap_or_default(),
            annotations: metadata.annotations.unwrap_or_default(),
        },
        spec: MachineSpec {
            cluster_name: cluster.to_owned(),
            version: Some(waiting::next_version(observed).to_owned()),
            readiness_gates: own.chain(given.iter().cloned()).collect(),
            deletion: template.spec.deletion.clone(),
            taints: template.spec.taints.clone(),
            ..MachineSpec::default()
        },
    }
}

pub(crate) fn desired_next_machine(observed: &Observed, cluster: &Cluster) -> DesiredMachine {
    desired_machine(observed, cluster.metadata.name(), remediation::record_for_replacement(observed))
}

/// The name and the templates of the next Machine. Having this value proves that the Machine can be created.
pub(crate) struct NextMachine<'a> {
    pub factory: MachineFactory<'a>,
    key: Key,
    /// The same, with the stage of a CertificateRotation. An update in place gives a host no new certificates, so it uses the other.
    marked: MachineFactory<'a>,
}

impl<'a> NextMachine<'a> {
    /// Also creates the infrastructure and bootstrap objects that existing Machines lack after a crash.
    pub(crate) fn prepare(
        observed: &Observed,
        desired_machine: &'a DesiredMachine,
        plan: &mut Plan<ControlPlane>,
    ) -> Result<Self, Wait> {
        let ControlPlane { metadata, spec, .. } = &*observed.control_plane;
        let factory = machine_factory(observed, desired_machine)?;
        let machines = observed.machines().chain(observed.other_machines.iter().map(AsRef::as_ref));
        let cluster = &desired_machine.spec.cluster_name;
        let mut names = naming::next(
            &machine_names::CONTROL_PLANE,
            &spec.machine_naming,
            cluster,
            metadata,
            machines,
            1,
        )?;
        names.record(&mut plan.object.metadata);
        // After `kubeadm init`, a host's kubelet trusts only the signing CA. So a rotation has to replace a restored host.
        let mark =
            metadata.annotation(annotation::CERTIFICATES).filter(|_| observed.booting_restore().is_none());
        let mut marked = factory.clone();
        if let Some((bootstrap, mark)) = marked.bootstrap.as_mut().zip(mark) {
            bootstrap.metadata.set_annotation(annotation::CERTIFICATES, mark);
        }
        for owned in &observed.owned_machines {
            plan.write_all(marked.complete(owned)?);
        }
        Ok(Self { factory, key: names.free.swap_remove(0), marked })
    }

    /// Returns the wait for the new Machine's Node.
    pub(crate) fn create(
        &self,
        failure_domain: Option<&str>,
        preconditions: impl IntoIterator<Item = Precondition>,
        plan: &mut Plan<ControlPlane>,
    ) -> Wait {
        plan.write_all(Write::all_requiring(preconditions, self.marked.create(&self.key, failure_domain)));
        plan.normal_event("SuccessfulCreate", format!("Created Machine {}", self.key.name));
        Wait::new(WaitingFor::Node, format!("Waiting for a Node on Machine {}", self.key.name))
    }
}

pub(crate) fn machine_factory<'a>(
    observed: &Observed,
    desired_machine: &'a DesiredMachine,
) -> Result<MachineFactory<'a>, Wait> {
    let infrastructure = observed.infrastructure.resolve(WaitingFor::Infrastructure)?;
    let kind = observed.bootstrap_kind.as_ref();
    let kind = kind.map_err(|cause| Wait::new(WaitingFor::ReadableObject, &cause.message))?.kind.clone();
    let inline = &observed.control_plane.spec.bootstrap;
    let mut metadata = ObjectMeta::default();
    metadata.set_annotation(annotation::BOOTSTRAP_DIGEST, &bootstrap::spec_digest(inline));
    if let Some(request) = observed.booting_restore() {
        metadata.set_annotation(annotation::ETCD_RESTORE, request.metadata.name());
    }
    let spec = match bootstrap::kubeadm_spec(inline) {
        Ok(Some(spec)) if observed.kind.is_kubeadm_control_plane() => {
            let version = version::parse(waiting::next_version(observed));
            let joins = observed.is_initialized() && observed.booting_restore().is_none();
            json!(kubeadm_config::for_machine(spec, version.as_ref(), joins))
        }
        _ => {
            // An inline spec has not been validated by any schema, so it may have empty values that its kind refuses.
            let mut object = json!({"spec": inline.spec});
            conversion::drop_refused_empties(&kind, &mut object);
            object.get_mut("spec").map_or(json!({}), serde_json::Value::take)
        }
    };
    let bootstrap = ResolvedTemplate { kind, metadata, spec: Some(spec) };
    Ok(MachineFactory { desired_machine, infrastructure, bootstrap: Some(bootstrap.without_empty_spec()) })
}
