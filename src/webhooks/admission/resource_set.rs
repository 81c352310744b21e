//! ClusterResourceSet. Its Binding has only the rule that `clusterName` stays.

use capstan_api::{LabelSelector, ResourceSetStrategy};
use serde::Deserialize;

use super::defaults::Defaults;
use super::field::{Field, quoted};
use super::findings::Findings;
use super::metadata;

pub(super) fn default(set: &Field, _stored: &Field, defaults: &mut Defaults) {
    let strategy = set.at("spec.strategy");
    if !strategy.is_set() || strategy.value == "" {
        defaults.set(&strategy, ResourceSetStrategy::ApplyOnce.as_str());
    }
}

pub(super) fn validate(set: &Field, found: &mut Findings) {
    let field = set.at("spec.clusterSelector");
    metadata::validate_whole_selector(&field, found);
    if selector(set).is_some_and(|selector| selector.is_empty()) {
        found.required(&field, "must not be empty: name a label that the Clusters have");
    }
}

pub(super) fn validate_change(set: &Field, stored: &Field, found: &mut Findings) {
    let (strategy, before) = (set.at("spec.strategy"), stored.at("spec.strategy").text());
    if let Some(before) = before.filter(|before| !before.is_empty() && strategy.value != before) {
        found
            .forbidden(&strategy, format!("cannot be changed: keep {}, or create a new set", quoted(before)));
    }
    if selector(set) != selector(stored) {
        let message = "cannot be changed: label the Clusters to match it, or create a new set";
        found.forbidden(&set.at("spec.clusterSelector"), message);
    }
}

fn selector(set: &Field) -> Option<LabelSelector> {
    LabelSelector::deserialize(set.at("spec.clusterSelector").value).ok()
}
