//! KubeadmConfig and its template. A spec holds secrets, so no message quotes from it.

use std::collections::HashSet;

use super::field::Field;
use super::findings::Findings;
use super::metadata;
use crate::api::bootstrap::Format;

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
    let (format, ignition) = (spec.at("format"), spec.at("ignition"));
    if format.text() == Some(Format::Ignition.as_str()) {
        found.forbidden(&format, "Capstan does not generate Ignition: use cloud-config, and remove ignition");
    } else if ignition.is_set() {
        found.forbidden(&ignition, "Capstan does not generate Ignition: remove this");
    }
}

pub(super) fn at_most_one(parent: &Field, [first, second]: [&str; 2], found: &mut Findings) {
    if parent.at(first).is_set() && parent.at(second).is_set() {
        found.invalid(parent, format!("has both {first} and {second}: remove one"));
    }
}
