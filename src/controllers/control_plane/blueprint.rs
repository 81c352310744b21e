//! Makes a Machine and its two parts.
//!
//! The Machine is written first and owns its parts from their birth. A crash in between leaves a Machine that is
//! counted and can be completed, where the other order would leave parts that nothing refers to.

use serde_json::{Value, json};

use super::members::{self, Member};
use super::naming::NextName;
use super::{Observed, bootstrap, naming};
use crate::api::names::{annotation, finalizer};
use crate::api::{
    Bootstrap, Cluster, ControlPlane, Kind, Machine, MachineSpec, MetaExt, ObjectMeta, ObjectRef, Resource,
};
use crate::contract::{Provided, Referent, Template, Unusable};
use crate::runtime::{Hold, Owner, Plan, WaitingFor, Write, intent};

/// Proof that all it takes to make a Machine is there.
pub(super) struct Blueprint<'a> {
    observed: &'a Observed,
    cluster: &'a str,
    template: &'a Provided<Template>,
    infrastructure_kind: &'a Kind,
    bootstrap_kind: &'a Kind,
    next: NextName<'a>,
}

impl<'a> Blueprint<'a> {
    pub(super) fn new(observed: &'a Observed, cluster: &'a Cluster) -> Result<Self, Hold> {
        let unusable = |cause: &Unusable| Hold::new(WaitingFor::ReadableObject, &cause.message);
        let template = match &observed.template {
            Referent::Found(template) => template,
            Referent::Absent(kind, key) => {
                let message = format!("{} {} does not exist", kind.name, key.name);
                return Err(Hold::new(WaitingFor::Infrastructure, message));
            }
            Referent::Unusable(cause) => return Err(unusable(cause)),
        };
        let invalid = |message: String| Hold::new(WaitingFor::ValidSpec, message);
        let infrastructure_kind = &observed.infrastructure_kind.as_ref().map_err(unusable)?.kind;
        if infrastructure_kind.name == template.kind.name {
            return Err(invalid(format!("{} is not a template", template.title())));
        }
        let cluster = cluster.metadata.name();
        let next = naming::next(observed, cluster)
            .map_err(|problem| invalid(format!("spec.machineNaming.template is refused: {problem}")))?;
        let bootstrap_kind = &observed.bootstrap_kind.as_ref().map_err(unusable)?.kind;
        Ok(Self { observed, cluster, template, infrastructure_kind, bootstrap_kind, next })
    }

    pub(super) fn record_names_used(&self, plan: &mut Plan<ControlPlane>) {
        if let Some(seed) = self.next.seed {
            plan.object.metadata.set_annotation(annotation::NAME_SEED, seed);
        }
    }

    pub(super) fn create(&self, failure_domain: Option<&str>, plan: &mut Plan<ControlPlane>) {
        let (Observed { control_plane, face, .. }, name) = (self.observed, &self.next.name);
        let settings = &control_plane.spec.machine_template.spec;
        let mut metadata = self.metadata(name, ObjectMeta::default(), &face.owner);
        metadata.add_finalizer(finalizer::MACHINE);
        let spec = MachineSpec {
            cluster_name: self.cluster.to_owned(),
            bootstrap: Bootstrap {
                config_ref: Some(reference(self.bootstrap_kind, name)),
                data_secret_name: None,
            },
            infrastructure_ref: reference(self.infrastructure_kind, name),
            version: Some(control_plane.spec.version.clone()),
            failure_domain: failure_domain.map(str::to_owned),
            readiness_gates: settings.readiness_gates.clone(),
            deletion: settings.deletion.clone(),
            taints: settings.taints.clone(),
            ..MachineSpec::default()
        };
        let machine = Machine { metadata, spec, ..Machine::default() };
        plan.write(Write::apply_new(face.field_manager, &Machine::KIND, intent(&machine)));
        let owner = Owner::created_earlier::<Machine>(name).controlling();
        plan.writes.extend([self.infrastructure(name, &owner), self.bootstrap(name, &owner)]);
        plan.note("SuccessfulCreate", format!("Created Machine {name}"));
    }

    /// Makes the parts that [`Member::unmade_parts`] lists.
    pub(super) fn complete(&self, member: &Member, plan: &mut Plan<ControlPlane>) -> Result<(), Hold> {
        let machine = &*member.machine;
        let owner = Owner::of(machine).controlling();
        for (kind, key) in member.unmade_parts() {
            let part = match kind {
                _ if kind == self.infrastructure_kind => self.infrastructure(&key.name, &owner),
                _ if kind == self.bootstrap_kind => self.bootstrap(&key.name, &owner),
                _ => {
                    let (name, kind) = (machine.metadata.name(), &kind.name);
                    let message =
                        format!("Machine {name} lacks its {kind}, which the spec no longer makes: delete it");
                    return Err(Hold::new(WaitingFor::Machines, message));
                }
            };
            plan.writes.extend([Write::confirm_absent(kind, key.clone()), part]);
        }
        Ok(())
    }

    fn infrastructure(&self, name: &str, owner: &Owner) -> Write {
        let (metadata, spec) = self.template.instance(name);
        let body = json!({"metadata": self.metadata(name, metadata, owner), "spec": spec});
        Write::apply_new(self.observed.face.field_manager, self.infrastructure_kind, body)
    }

    fn bootstrap(&self, name: &str, owner: &Owner) -> Write {
        let inline = &self.observed.control_plane.spec.bootstrap;
        let mut metadata = ObjectMeta::default();
        metadata.set_annotation(annotation::BOOTSTRAP_DIGEST, &bootstrap::spec_digest(inline));
        let mut body = json!({"metadata": self.metadata(name, metadata, owner)});
        // A KubeadmConfig may have no spec, but not an empty one.
        if !inline.spec.is_empty() {
            body["spec"] = Value::Object(inline.spec.clone());
        }
        Write::apply_new(self.observed.face.field_manager, self.bootstrap_kind, body)
    }

    /// What is in `base` already wins over the Machine template's labels and annotations.
    fn metadata(&self, name: &str, mut base: ObjectMeta, owner: &Owner) -> ObjectMeta {
        let control_plane = &*self.observed.control_plane;
        let shared = &control_plane.spec.machine_template.metadata;
        for (map, entries) in
            [(&mut base.labels, &shared.labels), (&mut base.annotations, &shared.annotations)]
        {
            for (key, value) in entries {
                map.get_or_insert_default().entry(key.clone()).or_insert_with(|| value.clone());
            }
        }
        base.name = Some(name.to_owned());
        base.namespace.clone_from(&control_plane.metadata.namespace);
        members::set_labels(&mut base, control_plane, self.cluster);
        owner.add_to(&mut base);
        base
    }
}

fn reference(kind: &Kind, name: &str) -> ObjectRef {
    ObjectRef { api_group: kind.group.to_string(), kind: kind.name.to_string(), name: name.to_owned() }
}

/// A template goes with the last Cluster that uses it. It gets no cluster label, since Clusters may share it.
pub(super) fn adopt_template(observed: &Observed, cluster: &Cluster) -> Option<Write> {
    let template = observed.template.found().filter(|found| found.kind.name.ends_with("Template"))?;
    let mut wanted = template.metadata.clone();
    Owner::of(cluster).add_to(&mut wanted);
    Write::edit_metadata(&template.kind, &template.metadata, &wanted)
}
