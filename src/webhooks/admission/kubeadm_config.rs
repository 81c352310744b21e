//! KubeadmConfig and its template. A spec holds secrets, so no message quotes from it.

use std::collections::HashSet;

use capstan_api::bootstrap::KubeadmConfigSpec;
use capstan_bootstrap::ignition;
use serde::Deserialize;

use super::field::Field;
use super::findings::Findings;
use super::metadata;

pub(super) fn validate(config: &Field, found: &mut Findings) {
    validate_spec(&config.at("spec"), found);
}

pub(super) fn validate_template(template: &Field, found: &mut Findings) {
    metadata::validate(&template.at("spec.template.metadata"), found);
    validate_spec(&template.at("spec.template.spec"), found);
}

/// What the schema cannot say.
pub(super) fn validate_spec(spec: &Field, found: &mut Findings) {
    let mut paths = HashSet::new();
    for file in spec.at("files").items() {
        at_most_one(&file, ["content", "contentFrom"], found);
        if file.at("path").text().is_some_and(|path| !paths.insert(path)) {
            found.invalid(&file.at("path"), "an earlier file has this path: merge the two, or rename one");
        }
    }
    for user in spec.at("users").items() {
        at_most_one(&user, ["passwd", "passwdFrom"], found);
    }
    at_most_one(
        &spec.at("joinConfiguration.discovery.file.kubeConfig.user"),
        ["authProvider", "exec"],
        found,
    );
    for layout in spec.at("diskSetup.partitions").items().map(|disk| disk.at("diskLayout")) {
        let shares = layout.items().filter_map(|partition| partition.at("percentage").integer());
        let total = shares.fold(0, i64::saturating_add);
        if total > 100 {
            found.invalid(&layout, format!("the percentages add up to {total}: bring them to 100 or less"));
        }
    }
    validate_format(spec, found);
}

fn validate_format(spec: &Field, found: &mut Findings) {
    // What does not decode is for the schema to refuse.
    let Ok(typed) = KubeadmConfigSpec::deserialize(spec.value) else { return };
    for fault in ignition::faults(&typed) {
        let mut field = spec.at(fault.field);
        if let Some((position, name)) = fault.item
            && let Some(item) = field.items().nth(position)
        {
            field = name.map(|name| item.child(name)).unwrap_or(item);
        }
        if fault.is_warning {
            found.warn(&field, fault.message);
        } else {
            found.forbidden(&field, fault.message);
        }
    }
}

pub(super) fn at_most_one(parent: &Field, [first, second]: [&str; 2], found: &mut Findings) {
    if parent.at(first).is_set() && parent.at(second).is_set() {
        found.invalid(parent, format!("has both {first} and {second}: remove one"));
    }
}
