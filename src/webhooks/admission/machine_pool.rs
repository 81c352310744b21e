//! MachinePool.

use super::defaults::Defaults;
use super::field::Field;
use super::findings::Findings;
use super::machine::{self, Role};
use super::metadata;
use crate::api::names::annotation::{AUTOSCALER_MAX_SIZE, AUTOSCALER_MIN_SIZE};

pub(super) fn default(pool: &Field, stored: &Field, defaults: &mut Defaults) {
    machine::default_cluster_label(pool, defaults);
    machine::default_spec(&pool.at("spec.template.spec"), defaults);
    let replicas = pool.at("spec.replicas");
    if pool.at("spec").is_set() && !replicas.is_set() {
        match (autoscaler_range(pool), current_size(stored)) {
            (Ok(Some((min, max))), size) => defaults.set(&replicas, size.unwrap_or(min).clamp(min, max)),
            (Ok(None), size) => defaults.set(&replicas, size.unwrap_or(1)),
            // Validation says why.
            (Err(_), _) => {}
        }
    }
}

/// Taking the field out of a manifest, so that something else can set it, must not shrink the pool.
fn current_size(stored: &Field) -> Option<i64> {
    let is_provisioned = stored.at("status.initialization.infrastructureProvisioned").value == true;
    let running = stored.at("status.replicas").integer().filter(|count| *count > 0 || is_provisioned);
    stored.at("spec.replicas").integer().or(running)
}

/// The least and the greatest size, if the autoscaler has both, or else the annotation that is at fault.
fn autoscaler_range<'a>(pool: &Field<'a>) -> Result<Option<(i64, i64)>, Field<'a>> {
    let [min, max] =
        [AUTOSCALER_MIN_SIZE, AUTOSCALER_MAX_SIZE].map(|key| pool.at("metadata.annotations").key(key));
    if !min.is_set() || !max.is_set() {
        return Ok(None);
    }
    let size = |field: Field<'a>, floor: i64| {
        let size = field.text().and_then(|text| text.parse::<i32>().ok()).map(i64::from);
        size.filter(|size| *size >= floor).ok_or(field)
    };
    let min = size(min, 0)?;
    Ok(Some((min, size(max, min)?)))
}

pub(super) fn validate(pool: &Field, found: &mut Findings) {
    let (name, template) = (pool.at("spec.clusterName"), pool.at("spec.template"));
    metadata::validate_cluster_name(&name, found);
    if template.at("spec.clusterName").value != name.value {
        found.invalid(&template.at("spec.clusterName"), "differs from spec.clusterName: make them the same");
    }
    if let (false, Err(annotation)) = (pool.at("spec.replicas").is_set(), autoscaler_range(pool)) {
        found.invalid(
            &annotation,
            "gives no default for spec.replicas: use whole numbers from 0, with the maximum not below the minimum",
        );
    }
    metadata::validate(&template.at("metadata"), found);
    machine::validate_bootstrap(&template.at("spec.bootstrap"), found);
    machine::validate_version(&template.at("spec.version"), found);
    machine::validate_taints(&template.at("spec.taints"), Role::Worker, found);
}
