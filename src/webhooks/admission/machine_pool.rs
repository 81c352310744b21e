//! MachinePool.

use super::defaults::Defaults;
use super::field::Field;
use super::findings::Findings;
use super::{machine, metadata, replicas};

pub(super) fn default(pool: &Field, stored: &Field, defaults: &mut Defaults) {
    machine::default_cluster_label(pool, defaults);
    machine::default_spec(&pool.at("spec.template.spec"), defaults);
    replicas::default(pool, current_size(stored), defaults);
}

fn current_size(stored: &Field) -> Option<i64> {
    let is_provisioned = stored.at("status.initialization.infrastructureProvisioned").value == true;
    let running = stored.at("status.replicas").integer().filter(|count| *count > 0 || is_provisioned);
    stored.at("spec.replicas").integer().or(running)
}

pub(super) fn validate(pool: &Field, found: &mut Findings) {
    let (name, template) = (pool.at("spec.clusterName"), pool.at("spec.template"));
    metadata::validate_cluster_name(&name, found);
    if template.at("spec.clusterName").value != name.value {
        found.invalid(&template.at("spec.clusterName"), "differs from spec.clusterName: make them the same");
    }
    replicas::validate(pool, found);
    machine::validate_worker_template(&template, found);
}
