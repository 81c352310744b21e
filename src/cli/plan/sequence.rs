//! kubectl applies one object at a time, and the manager acts on each. So a rollout can begin half-way through the files,
//! although their final state calls for none.

use std::collections::BTreeSet;

use capstan_api::{ClusterClass, Resource};

use super::edit::Edit;
use super::report::{Fate, Forecast, Rollout};

/// The numbers of documents after which the state is worth a forecast of its own. Only a class or a template reaches a
/// Cluster that another document changes too, so these are the states just before and just after the edit of one.
pub(super) fn stops(edits: &[Edit]) -> BTreeSet<usize> {
    let changed: Vec<&Edit> = edits.iter().filter(|edit| edit.change().is_some()).collect();
    let is_shared =
        |edit: &Edit| edit.kind.name == ClusterClass::KIND.name || edit.kind.name.ends_with("Template");
    let mut stops = BTreeSet::new();
    for (index, pair) in changed.windows(2).enumerate() {
        // New objects alone start nothing.
        let has_begun = changed[..=index].iter().any(|edit| edit.before.is_some());
        if has_begun && pair.iter().any(|edit| edit.before.is_some() && is_shared(edit)) {
            stops.insert(pair[0].position + 1);
        }
    }
    stops
}

/// Takes back the count of each Cluster that would lose Machines on the way which it keeps in the end.
pub(super) fn compare(on_the_way: &[Forecast], last_applied: &str, in_the_end: &mut Vec<Forecast>) {
    for early in on_the_way {
        let is_same = |late: &Forecast| (&late.namespace, &late.name) == (&early.namespace, &early.name);
        let position = in_the_end.iter().position(is_same);
        let late = position.map_or(&[][..], |position| &in_the_end[position].rollouts);
        let Some(rollout) = early.rollouts.iter().find(|it| going(&early.rollouts, it) > going(late, it))
        else {
            continue;
        };
        let error = format!(
            "{} {} starts to lose Machines once {last_applied} is applied, and a later object takes that back: \
             pause the class first, with an apply of its own",
            rollout.kind, rollout.name
        );
        let position = position.unwrap_or_else(|| {
            let (namespace, name) = (early.namespace.clone(), early.name.clone());
            in_the_end.push(Forecast { namespace, name, ..Forecast::default() });
            in_the_end.len() - 1
        });
        in_the_end[position].rollouts.clear();
        in_the_end[position].error.get_or_insert(error);
    }
}

/// How many Machines go from the group that `group` is about.
fn going(rollouts: &[Rollout], group: &Rollout) -> usize {
    let own = rollouts.iter().filter(|it| (&it.kind, &it.name) == (&group.kind, &group.name));
    own.filter(|it| it.fate != Fate::Outdated).map(|it| it.count).sum()
}
