//! Detects rollouts that an intermediate state of an apply would start. kubectl applies one object at a time, and the
//! manager acts on each. So a rollout can begin half-way through the files, although their final state calls for none.

use std::collections::BTreeSet;

use capstan_api::{Cluster, ClusterClass, Resource};

use super::edit::Edit;
use super::report::{Effect, Forecast, Rollout};

/// The intermediate states that need their own forecast, each as the number of documents applied so far. Only a
/// ClusterClass or a template can affect a Cluster that another document also changes. So these are the states just
/// before and just after an edit to one of those.
pub(super) fn checkpoints(edits: &[Edit]) -> BTreeSet<usize> {
    let changed: Vec<&Edit> =
        edits.iter().filter(|edit| !edit.is_pruned && edit.change().is_some()).collect();
    let is_shared =
        |edit: &Edit| edit.kind.name == ClusterClass::KIND.name || edit.kind.name.ends_with("Template");
    let mut checkpoints = BTreeSet::new();
    for (index, pair) in changed.windows(2).enumerate() {
        // Creating objects starts no rollout, so skip the states in which no existing object has changed yet.
        let has_begun = changed[..=index].iter().any(|edit| edit.before.is_some());
        if has_begun && pair.iter().any(|edit| edit.before.is_some() && is_shared(edit)) {
            checkpoints.insert(pair[0].position + 1);
        }
    }
    checkpoints
}

/// If a Cluster would lose more Machines in an intermediate state than in the final one, replaces its final rollouts
/// with an error. `last_applied` names the last object applied in that intermediate state.
pub(super) fn compare(intermediate: &[Forecast], last_applied: &str, final_state: &mut Vec<Forecast>) {
    for early in intermediate {
        let is_same = |late: &Forecast| (&late.namespace, &late.name) == (&early.namespace, &early.name);
        let position = final_state.iter().position(is_same);
        let late = position.map_or(&[][..], |position| &final_state[position].rollouts);
        // A Cluster that is pruned loses all its Machines anyway.
        if late.iter().any(|rollout| rollout.kind == Cluster::KIND.name) {
            continue;
        }
        let Some(rollout) =
            early.rollouts.iter().find(|it| machines_lost(&early.rollouts, it) > machines_lost(late, it))
        else {
            continue;
        };
        let error = format!(
            "{} {} starts to lose Machines once {last_applied} is applied, and a later object reverts that change: \
             pause the class first, with an apply of its own",
            rollout.kind, rollout.name
        );
        let position = position.unwrap_or_else(|| {
            let (namespace, name) = (early.namespace.clone(), early.name.clone());
            final_state.push(Forecast { namespace, name, ..Forecast::default() });
            final_state.len() - 1
        });
        final_state[position].rollouts.clear();
        final_state[position].error.get_or_insert(error);
    }
}

/// How many Machines `rollouts` replace or delete in the object that `group` is about.
fn machines_lost(rollouts: &[Rollout], group: &Rollout) -> usize {
    let own = rollouts.iter().filter(|it| (&it.kind, &it.name) == (&group.kind, &group.name));
    own.filter(|it| it.effect != Effect::Outdated).map(|it| it.count).sum()
}
