//! Whether the objects that were made from one class can be kept under another.

use crate::admission::field::Field;
use crate::admission::parts::WORKER_LISTS;

/// The templates that every Cluster of a class uses.
pub(super) const FIXED: [&str; 3] = ["infrastructure", "controlPlane", "controlPlane.machineInfrastructure"];

/// Both are specs. Each problem completes a sentence about its field. A bootstrap template may change its kind, since
/// that only replaces Machines.
pub(in crate::admission) fn breaches<'a>(spec: &Field<'a>, former: &Field) -> Vec<(Field<'a>, String)> {
    let mut pairs: Vec<(Field<'a>, Option<String>)> =
        FIXED.iter().map(|path| (spec.at(path), group_kind(&former.at(path)))).collect();
    for list in WORKER_LISTS {
        let namesake = |class: &Field| {
            former.at(list).items().find(|it| it.at("class").value == class.at("class").value)
        };
        // A list that is as it was may still have one name twice.
        for class in spec.at(list).items().filter(|_| spec.at(list).value != former.at(list).value) {
            pairs.extend(
                namesake(&class).map(|it| (class.at("infrastructure"), group_kind(&it.at("infrastructure")))),
            );
        }
    }
    let changed = pairs.into_iter().filter(|(user, before)| group_kind(user) != *before);
    changed
        .map(|(user, before)| match before {
            Some(before) => (user.at("templateRef"), format!("must still name a {before}")),
            None => (user.at("templateRef"), "must stay unset".to_owned()),
        })
        .collect()
}

pub(in crate::admission) fn group(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

fn group_kind(user: &Field) -> Option<String> {
    let reference = user.at("templateRef");
    Some(format!("{}.{}", reference.at("kind").text()?, group(reference.at("apiVersion").text()?)))
}
