//! Validates a KubeadmConfig and its template. A spec contains secrets, so no message quotes from it.

use std::collections::HashSet;

use capstan_api::bootstrap::KubeadmConfigSpec;
use capstan_bootstrap::ignition;
use serde::Deserialize;

use crate::admission::field::Field;
use crate::admission::findings::Findings;
use crate::admission::metadata;

pub(super) fn validate(config: &Field, findings: &mut Findings) {
    validate_spec(&config.at("spec"), findings);
}

pub(super) fn validate_template(template: &Field, findings: &mut Findings) {
    metadata::validate(&template.at("spec.template.metadata"), findings);
    validate_spec(&template.at("spec.template.spec"), findings);
}

/// Checks the rules that the CRD's schema cannot express.
pub(super) fn validate_spec(spec: &Field, findings: &mut Findings) {
    let mut paths = HashSet::new();
    for file in spec.at("files").items() {
        at_most_one(&file, ["content", "contentFrom"], findings);
        if file.at("path").text().is_some_and(|path| !paths.insert(path)) {
            findings.invalid(&file.at("path"), "an earlier file has this path: merge the two, or rename one");
        }
    }
    for user in spec.at("users").items() {
        at_most_one(&user, ["passwd", "passwdFrom"], findings);
    }
    at_most_one(
        &spec.at("joinConfiguration.discovery.file.kubeConfig.user"),
        ["authProvider", "exec"],
        findings,
    );
    for layout in spec.at("diskSetup.partitions").items().map(|disk| disk.at("diskLayout")) {
        let shares = layout.items().filter_map(|partition| partition.at("percentage").integer());
        let total = shares.fold(0, i64::saturating_add);
        if total > 100 {
            findings
                .invalid(&layout, format!("the percentages add up to {total}: bring them to 100 or less"));
        }
    }
    validate_format(spec, findings);
}

fn validate_format(spec: &Field, findings: &mut Findings) {
    // A spec that does not decode is refused by the schema check.
    let Ok(typed) = KubeadmConfigSpec::deserialize(spec.value) else { return };
    for fault in ignition::faults(&typed) {
        let mut field = spec.at(fault.field);
        if let Some((position, name)) = fault.item
            && let Some(item) = field.items().nth(position)
        {
            field = name.map(|name| item.child(name)).unwrap_or(item);
        }
        if fault.is_warning {
            findings.warn(&field, fault.message);
        } else {
            findings.forbidden(&field, fault.message);
        }
    }
}

pub(super) fn at_most_one(parent: &Field, [first, second]: [&str; 2], findings: &mut Findings) {
    if parent.at(first).is_set() && parent.at(second).is_set() {
        findings.invalid(parent, format!("has both {first} and {second}: remove one"));
    }
}
