//! Defaults and validates a ControlPlane and a ControlPlaneTemplate. KubeadmControlPlane and its template use these
//! rules too.

use std::sync::LazyLock;

use capstan_api::bootstrap::{KubeadmConfig, KubeadmConfigSpec};
use capstan_api::names::finalizer;
use capstan_api::version::{self, Version};
use capstan_api::{ControlPlane, ControlPlaneStrategyType, Resource};
use capstan_topology::machine_names;
use serde_json::Value;

use super::kubeadm_config;
use super::machine::{self, NodeRole};
use crate::admission::defaults::Defaults;
use crate::admission::field::Field;
use crate::admission::findings::Findings;
use crate::admission::{metadata, schema};

pub(super) const FIXED_TEMPLATE: &str = "cannot be changed: create a template with another name";
pub(super) const NO_REPLICAS: &str = "must be 1 or more: to remove the control plane, delete its Cluster";
pub(super) const MAYBE_EVEN_MEMBERS: &str = "if etcd runs on these Machines, choose an odd number";
const DEFAULT_CERTIFICATE_DAYS: i64 = 365;
const DEFAULT_CA_DAYS: i64 = 3650;

static KUBEADM_SCHEMA: LazyLock<Value> = LazyLock::new(capstan_api::schema::of::<KubeadmConfigSpec>);

/// The spec of a ControlPlane, a KubeadmControlPlane, or the template of either.
pub(super) struct ControlPlaneSpec<'a> {
    pub root: Field<'a>,
    /// The inline spec that each Machine's bootstrap object gets.
    pub inline: Field<'a>,
}

impl<'a> ControlPlaneSpec<'a> {
    pub(super) fn of(object: &Field<'a>) -> Self {
        let kind = object.at("kind").text().unwrap_or_default();
        let root = object.at(if kind.ends_with("Template") { "spec.template.spec" } else { "spec" });
        Self {
            inline: root.at(if kind.starts_with("Kubeadm") { "kubeadmConfigSpec" } else { "bootstrap.spec" }),
            root,
        }
    }

    fn at(&self, path: &'a str) -> Field<'a> {
        self.root.at(path)
    }

    fn cluster_configuration(&self) -> Field<'a> {
        self.inline.at("clusterConfiguration")
    }
}

pub(super) fn default(control_plane: &Field, _stored: &Field, defaults: &mut Defaults) {
    defaults.prefix_version(&control_plane.at("spec.version"));
    // Providers' templates often give maxSurge alone.
    let strategy = control_plane.at("spec.rollout.strategy");
    if strategy.is_set() && !strategy.at("type").is_set() {
        defaults.set(&strategy.at("type"), ControlPlaneStrategyType::RollingUpdate.as_str());
    }
}

pub(super) fn validate(control_plane: &Field, findings: &mut Findings) {
    let spec = ControlPlaneSpec::of(control_plane);
    validate_replicas(&spec, findings);
    machine::validate_version(&spec.at("version"), findings);
    validate_settings(&spec, findings);
}

pub(super) fn validate_template(template: &Field, findings: &mut Findings) {
    metadata::validate(&template.at("spec.template.metadata"), findings);
    validate_settings(&ControlPlaneSpec::of(template), findings);
}

pub(super) fn validate_template_change(template: &Field, stored: &Field, findings: &mut Findings) {
    let spec = template.at("spec.template.spec");
    if spec.value != stored.at("spec.template.spec").value {
        findings.forbidden(&spec, FIXED_TEMPLATE);
    }
}

pub(super) fn is_kubeadm(spec: &ControlPlaneSpec) -> bool {
    let is = |path, default: &str| spec.at(path).text().is_none_or(|given| given == default);
    is("bootstrap.apiGroup", &KubeadmConfig::KIND.group) && is("bootstrap.kind", &KubeadmConfig::KIND.name)
}

pub(super) fn has_external_etcd(spec: &ControlPlaneSpec) -> bool {
    spec.cluster_configuration().at("etcd.external").is_set()
}

/// The `maxSurge` field, and its value if that is set and can be read as a count.
pub(super) fn max_surge<'a>(spec: &ControlPlaneSpec<'a>) -> (Field<'a>, Option<i64>) {
    let field = spec.at("rollout.strategy.rollingUpdate.maxSurge");
    let count = field.integer().or_else(|| ControlPlane::parse_max_surge(field.text()?));
    (field, count)
}

pub(super) fn validate_replicas(spec: &ControlPlaneSpec, findings: &mut Findings) {
    let replicas = spec.at("replicas");
    let count = replicas.integer().unwrap_or(1);
    if count < 1 {
        findings.invalid(&replicas, NO_REPLICAS);
    } else if count % 2 == 0 && !is_kubeadm(spec) {
        findings.warn(&replicas, MAYBE_EVEN_MEMBERS);
    } else if count % 2 == 0 && !has_external_etcd(spec) {
        findings.invalid(&replicas, ControlPlane::EVEN_REPLICAS);
    }
    if let (field, Some(0)) = max_surge(spec)
        && count < 3
    {
        findings.invalid(&field, ControlPlane::TOO_FEW_TO_REMOVE_FIRST);
    }
}

/// Validates the fields that a ControlPlane and its template have in common.
fn validate_settings(spec: &ControlPlaneSpec, findings: &mut Findings) {
    metadata::validate(&spec.at("machineTemplate.metadata"), findings);
    machine::validate_taints(&spec.at("machineTemplate.spec.taints"), NodeRole::ControlPlane, findings);
    let (field, surge) = max_surge(spec);
    if field.is_set() && !matches!(surge, Some(0 | 1)) {
        findings.invalid(&field, "must be 0 or 1, as Machines are replaced one at a time");
    }
    machine::validate_naming(&spec.root, &machine_names::CONTROL_PLANE, findings);
    if is_kubeadm(spec) {
        validate_kubeadm(spec, findings);
    }
}

fn validate_kubeadm(spec: &ControlPlaneSpec, findings: &mut Findings) {
    let inline = &spec.inline;
    // An empty spec is not checked, because it is left out of the KubeadmConfig.
    if inline.names().next().is_some() {
        schema::validate(inline, &KUBEADM_SCHEMA, findings);
        kubeadm_config::validate_spec(inline, findings);
    }
    let configuration = spec.cluster_configuration();
    kubeadm_config::at_most_one(&configuration.at("etcd"), ["local", "external"], findings);
    for tag in [configuration.at("etcd.local.imageTag"), configuration.at("dns.imageTag")] {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        if tag.text().is_some_and(|tag| !tag.chars().all(is_allowed)) {
            findings.invalid(&tag, "is not an image tag: use only letters, digits, '-', '_' and '.'");
        }
    }

    let validity = configuration.at("certificateValidityPeriodDays");
    let ca_days = configuration.at("caCertificateValidityPeriodDays").integer().unwrap_or(DEFAULT_CA_DAYS);
    if validity.integer().is_some_and(|days| days > ca_days) {
        findings.invalid(&validity, format!("a certificate cannot outlast its CA: use {ca_days} or less"));
    }
    let (notice, days) = (
        spec.at("rollout.before.certificatesExpiryDays"),
        validity.integer().unwrap_or(DEFAULT_CERTIFICATE_DAYS),
    );
    if notice.integer().is_some_and(|notice| notice >= days) {
        let message =
            format!("every new Machine would be due at once: use less than the certificates' {days} days");
        findings.invalid(&notice, message);
    }
}

pub(super) fn validate_change(control_plane: &Field, stored: &Field, findings: &mut Findings) {
    let machines = stored.at("status.replicas").integer();
    // An object that was restored from a backup has its finalizer, but no status.
    let is_restored = machines.is_none()
        && stored.at("metadata.finalizers").items().any(|name| {
            name.value == finalizer::CONTROL_PLANE || name.value == finalizer::KUBEADM_CONTROL_PLANE
        });
    let is_initialized =
        is_restored || stored.at("status.initialization.controlPlaneInitialized").value == true;
    if is_initialized {
        validate_version_change(&control_plane.at("spec.version"), stored, findings);
    }
    if is_initialized || machines.is_some_and(|count| count > 0) {
        validate_fixed_fields(&ControlPlaneSpec::of(control_plane), &ControlPlaneSpec::of(stored), findings);
    }
}

/// The new version is compared with what the Machines run, not with the stored spec. So a mistyped version can be
/// reverted, and two quick edits cannot together skip a minor version.
fn validate_version_change(field: &Field, stored: &Field, findings: &mut Findings) {
    let read = |field: &Field| field.text().and_then(version::parse);
    let before = read(&stored.at("spec.version"));
    let Some(desired) = read(field).filter(|desired| Some(desired) != before.as_ref()) else { return };
    let mut running: Vec<Version> =
        stored.at("status.versions").items().filter_map(|count| read(&count.at("version"))).collect();
    if running.is_empty() {
        running.extend(before);
    }
    if let Err(problem) = version::check_upgrade(&running, &desired) {
        findings.invalid(field, problem);
    }
}

/// Refuses changes to the settings that become permanent when the first Machine initializes the cluster.
fn validate_fixed_fields(spec: &ControlPlaneSpec, stored: &ControlPlaneSpec, findings: &mut Findings) {
    const REMEDY: &str = "once the cluster has a Machine: undo the edit, or create a new cluster";
    let mut keep = |parent: Field, before: Field, names: &[&'static str]| {
        for name in names {
            let field = parent.at(name);
            if field.value != before.at(name).value {
                findings.forbidden(&field, format!("cannot be changed {REMEDY}"));
            }
        }
    };
    keep(spec.at("bootstrap"), stored.at("bootstrap"), &["apiGroup", "kind"]);
    if is_kubeadm(spec) && is_kubeadm(stored) {
        keep(
            spec.cluster_configuration(),
            stored.cluster_configuration(),
            &["controlPlaneEndpoint", "certificatesDir", "caCertificateValidityPeriodDays"],
        );
        if has_external_etcd(spec) != has_external_etcd(stored) {
            let external = spec.cluster_configuration().at("etcd.external");
            findings.forbidden(&external, format!("cannot be added or removed {REMEDY}"));
        }
    }
}
