//! The rules that KubeadmControlPlane and its template have in addition to those in `control_plane`.

use capstan_api::{
    ControlPlaneStrategy, ControlPlaneStrategyType, IntOrString, KubeadmControlPlane, ObjectRef,
    PartialKubeadmControlPlaneSpec, Resource,
};
use serde::Deserialize;
use serde_json::json;

use super::control_plane::{self, ControlPlaneSpec, FIXED_TEMPLATE};
use crate::admission::defaults::Defaults;
use crate::admission::field::Field;
use crate::admission::findings::Findings;
use crate::admission::metadata::is_dns_subdomain;
use crate::admission::related::{ObjectsToRead, RelatedObjects};

const HEALTH_TIMEOUT: &str = "timeouts.controlPlaneComponentHealthCheckSeconds";

pub(super) fn default(control_plane: &Field, _stored: &Field, defaults: &mut Defaults) {
    defaults.prefix_version(&control_plane.at("spec.version"));
    for (path, value) in [
        ("spec.replicas", json!(1)),
        ("spec.rollout.strategy.type", json!(ControlPlaneStrategyType::RollingUpdate)),
        ("spec.rollout.strategy.rollingUpdate.maxSurge", json!(1)),
    ] {
        if !control_plane.at(path).is_set() {
            defaults.set(&control_plane.at(path), value);
        }
    }
}

pub(super) fn validate(control_plane: &Field, findings: &mut Findings) {
    control_plane::validate(control_plane, findings);
    validate_inline(&ControlPlaneSpec::of(control_plane).inline, findings);
}

pub(super) fn validate_template(template: &Field, findings: &mut Findings) {
    control_plane::validate_template(template, findings);
    validate_inline(&ControlPlaneSpec::of(template).inline, findings);
}

/// Refuses settings that Cluster API's manager could not work with if the object were handed back to it.
fn validate_inline(inline: &Field, findings: &mut Findings) {
    let [init, join] =
        ["initConfiguration", "joinConfiguration"].map(|run| inline.at(run).at(HEALTH_TIMEOUT));
    if init.value != join.value {
        findings.invalid(&join, "must equal that of initConfiguration, since v1beta1 has one field for both");
    }
    let tag = inline.at("clusterConfiguration.dns.imageTag");
    if tag.text().is_some_and(|tag| !starts_with_version(tag)) {
        findings.invalid(&tag, "must start with CoreDNS's version, such as v1.12.0");
    }
}

fn starts_with_version(tag: &str) -> bool {
    let numbers: Vec<&str> = tag.strip_prefix('v').unwrap_or(tag).splitn(3, '.').collect();
    matches!(numbers[..], [major, minor, rest] if major.parse::<u64>().is_ok()
        && minor.parse::<u64>().is_ok()
        && rest.starts_with(|first: char| first.is_ascii_digit()))
}

/// The spec is immutable. Defaults that v1beta1 stored are ignored in the comparison, so a manifest need not repeat
/// them.
pub(super) fn validate_template_change(template: &Field, stored: &Field, findings: &mut Findings) {
    let meaning = |template: &Field| {
        let mut spec = PartialKubeadmControlPlaneSpec::deserialize(ControlPlaneSpec::of(template).root.value)
            .unwrap_or_default();
        let settings = &mut spec.settings;
        settings.kubeadm_config_spec =
            std::mem::take(&mut settings.kubeadm_config_spec).without_old_defaults();
        let is_default =
            |it: &mut ControlPlaneStrategy| it.rolling_update.max_surge == Some(IntOrString::Int(1));
        settings.rollout.strategy.take_if(is_default);
        spec
    };
    if meaning(template) != meaning(stored) {
        findings.forbidden(&ControlPlaneSpec::of(template).root, FIXED_TEMPLATE);
    }
}

/// A Scale contains only the replica count, and upstream's CRD has no rule that checks the count against the rest of
/// the spec. So a change to the count needs the whole control plane.
pub(super) fn objects_to_read(scale: &Field, stored: &Field) -> ObjectsToRead {
    let name = |path| scale.at(path).text().filter(|name| is_dns_subdomain(name)).map(str::to_owned);
    let is_scaling = scale.at("kind").value == "Scale"
        && scale.at("spec.replicas").value != stored.at("spec.replicas").value;
    let (api_group, kind) = (KubeadmControlPlane::KIND.group.into(), KubeadmControlPlane::KIND.name.into());
    let reference =
        name("metadata.name").filter(|_| is_scaling).map(|name| ObjectRef { api_group, kind, name });
    ObjectsToRead { control_plane: name("metadata.namespace").zip(reference), ..ObjectsToRead::default() }
}

pub(super) fn validate_scale(
    scale: &Field,
    _stored: &Field,
    related: &RelatedObjects,
    findings: &mut Findings,
) {
    if let Some(mut scaled) = related.control_plane.clone() {
        let count = scale.at("spec.replicas").integer().unwrap_or_default();
        json_patch::merge(&mut scaled, &json!({"spec": {"replicas": count}}));
        control_plane::validate_replicas(&ControlPlaneSpec::of(&Field::root(&scaled)), findings);
    }
}
