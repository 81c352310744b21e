//! What the control plane makes its Machines from.

use serde_json::Value;

use super::{Observed, bootstrap, members};
use crate::api::names::annotation;
use crate::api::{MachineSpec, MetaExt, ObjectMeta, TemplateMeta};
use crate::controllers::replica::{Blueprint, Part, Pattern};
use crate::runtime::{Hold, WaitingFor};

pub(super) fn pattern(observed: &Observed, cluster: &str) -> Pattern {
    let Observed { control_plane, face, .. } = observed;
    let template = &control_plane.spec.machine_template;
    let mut marked = ObjectMeta { labels: Some(template.metadata.labels.clone()), ..ObjectMeta::default() };
    members::set_labels(&mut marked, control_plane, cluster);
    Pattern {
        managers: face.managers,
        owner: face.owner.clone(),
        metadata: TemplateMeta { labels: marked.labels.unwrap_or_default(), ..template.metadata.clone() },
        spec: MachineSpec {
            cluster_name: cluster.to_owned(),
            version: Some(control_plane.spec.version.clone()),
            readiness_gates: template.spec.readiness_gates.clone(),
            deletion: template.spec.deletion.clone(),
            taints: template.spec.taints.clone(),
            ..MachineSpec::default()
        },
    }
}

pub(super) fn of<'a>(observed: &Observed, pattern: &'a Pattern) -> Result<Blueprint<'a>, Hold> {
    let infrastructure = observed.infrastructure.part(WaitingFor::Infrastructure)?;
    let kind = observed.bootstrap_kind.as_ref();
    let kind = kind.map_err(|cause| Hold::new(WaitingFor::ReadableObject, &cause.message))?.kind.clone();
    let inline = &observed.control_plane.spec.bootstrap;
    let mut metadata = ObjectMeta::default();
    metadata.set_annotation(annotation::BOOTSTRAP_DIGEST, &bootstrap::spec_digest(inline));
    let bootstrap = Part { kind, metadata, spec: Some(Value::Object(inline.spec.clone())) };
    Ok(Blueprint { pattern, infrastructure, bootstrap: Some(bootstrap.without_empty_spec()) })
}
