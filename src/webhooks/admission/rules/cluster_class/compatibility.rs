//! Checks whether objects that were built from one ClusterClass spec can be kept under another. They can if their
//! templates keep their kinds.

use crate::admission::field::Field;
use crate::admission::rules::topology_settings::WORKER_LISTS;

/// The templates that every Cluster of a class uses.
pub(super) const FIXED: [&str; 3] = ["infrastructure", "controlPlane", "controlPlane.machineInfrastructure"];

/// The template references in `spec` whose kind differs from that in the `former` spec. Each comes with the end of a
/// sentence about that field. A bootstrap template may change its kind, because that only replaces Machines.
pub(in crate::admission::rules) fn changed_kinds<'a>(
    spec: &Field<'a>,
    former: &Field,
) -> Vec<(Field<'a>, String)> {
    let mut pairs: Vec<(Field<'a>, Option<String>)> =
        FIXED.iter().map(|path| (spec.at(path), group_kind(&former.at(path)))).collect();
    for list in WORKER_LISTS {
        // An unchanged list is skipped. It may have two classes of one name, which would be compared with each other.
        if spec.at(list).value == former.at(list).value {
            continue;
        }
        for class in spec.at(list).items() {
            let name = class.at("class").value;
            if let Some(before) = former.at(list).items().find(|before| before.at("class").value == name) {
                pairs.push((class.at("infrastructure"), group_kind(&before.at("infrastructure"))));
            }
        }
    }
    let changed = pairs.into_iter().filter(|(parent, before)| group_kind(parent) != *before);
    changed
        .map(|(parent, before)| match before {
            Some(before) => (parent.at("templateRef"), format!("must still name a {before}")),
            None => (parent.at("templateRef"), "must stay unset".to_owned()),
        })
        .collect()
}

pub(in crate::admission::rules) fn group(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

/// The `Kind.group` of the `templateRef` in `parent`.
fn group_kind(parent: &Field) -> Option<String> {
    let reference = parent.at("templateRef");
    Some(format!("{}.{}", reference.at("kind").text()?, group(reference.at("apiVersion").text()?)))
}
