//! Defaults and validates a MachinePool.

use super::{machine, replicas};
use crate::admission::defaults::Defaults;
use crate::admission::field::Field;
use crate::admission::findings::Findings;
use crate::admission::metadata;

pub(super) fn default(pool: &Field, stored: &Field, defaults: &mut Defaults) {
    machine::default_cluster_label(pool, defaults);
    machine::default_spec(&pool.at("spec.template.spec"), defaults);
    replicas::default(pool, current_size(stored), defaults);
}

/// The stored `spec.replicas`, or else `status.replicas`. A status of 0 counts only once the pool is provisioned.
fn current_size(stored: &Field) -> Option<i64> {
    let is_provisioned = stored.at("status.initialization.infrastructureProvisioned").value == true;
    let running = stored.at("status.replicas").integer().filter(|count| *count > 0 || is_provisioned);
    stored.at("spec.replicas").integer().or(running)
}

pub(super) fn validate(pool: &Field, findings: &mut Findings) {
    let (name, template) = (pool.at("spec.clusterName"), pool.at("spec.template"));
    metadata::validate_cluster_name(&name, findings);
    if template.at("spec.clusterName").value != name.value {
        findings
            .invalid(&template.at("spec.clusterName"), "differs from spec.clusterName: make them the same");
    }
    replicas::validate(pool, findings);
    machine::validate_worker_template(&template, findings);
}
