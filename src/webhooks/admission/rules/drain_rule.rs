//! Validates a MachineDrainRule.

use capstan_api::DrainBehavior;

use crate::admission::field::Field;
use crate::admission::findings::Findings;
use crate::admission::metadata;

pub(super) fn validate(rule: &Field, findings: &mut Findings) {
    let (spec, order) = (rule.at("spec"), rule.at("spec.drain.order"));
    if order.is_set() && spec.at("drain.behavior").value != DrainBehavior::Drain.as_str() {
        findings.forbidden(&order, "is only for Pods that are evicted: remove it, or set behavior to Drain");
    }
    for (list, second) in [("machines", "clusterSelector"), ("pods", "namespaceSelector")] {
        for selector in spec.at(list).items().flat_map(|entry| [entry.at("selector"), entry.at(second)]) {
            metadata::validate_whole_selector(&selector, findings);
        }
    }
}
