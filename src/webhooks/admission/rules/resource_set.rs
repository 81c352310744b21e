//! Defaults and validates a ClusterResourceSet. The only rule for a ClusterResourceSetBinding is that `clusterName`
//! cannot change, which `machine::forbid_cluster_name_change` checks.

use capstan_api::{LabelSelector, ResourceSetStrategy};
use serde::Deserialize;

use crate::admission::defaults::Defaults;
use crate::admission::field::{Field, quoted};
use crate::admission::findings::Findings;
use crate::admission::metadata;

pub(super) fn default(set: &Field, _stored: &Field, defaults: &mut Defaults) {
    let strategy = set.at("spec.strategy");
    if !strategy.is_set() || strategy.value == "" {
        defaults.set(&strategy, ResourceSetStrategy::ApplyOnce.as_str());
    }
}

pub(super) fn validate(set: &Field, findings: &mut Findings) {
    let field = set.at("spec.clusterSelector");
    metadata::validate_whole_selector(&field, findings);
    if selector(set).is_some_and(|selector| selector.is_empty()) {
        findings.required(&field, "must not be empty: name a label that the Clusters have");
    }
}

pub(super) fn validate_change(set: &Field, stored: &Field, findings: &mut Findings) {
    let (strategy, before) = (set.at("spec.strategy"), stored.at("spec.strategy").text());
    if let Some(before) = before.filter(|before| !before.is_empty() && strategy.value != before) {
        findings
            .forbidden(&strategy, format!("cannot be changed: keep {}, or create a new set", quoted(before)));
    }
    if selector(set) != selector(stored) {
        let message = "cannot be changed: label the Clusters to match it, or create a new set";
        findings.forbidden(&set.at("spec.clusterSelector"), message);
    }
}

fn selector(set: &Field) -> Option<LabelSelector> {
    LabelSelector::deserialize(set.at("spec.clusterSelector").value).ok()
}
