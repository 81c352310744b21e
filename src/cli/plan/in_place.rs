//! Tells the Machines that an extension would update in place from those that would be replaced.

use anyhow::{Result, bail};
use capstan_controllers::shared::in_place::Method;

use super::report::{Effect, Rollout};

/// Splits a rollout that replaces Machines by how each would really be brought up to date. If `replaces_one`, the rollout
/// adds one Machine to stay available, and so deletes one that it could have updated.
pub(super) fn split(
    rollout: Rollout,
    method_of: impl Fn(&str) -> Method,
    replaces_one: bool,
) -> Result<Vec<Rollout>> {
    if rollout.effect != Effect::Replaced {
        return Ok(vec![rollout]);
    }
    let like =
        |effect: Effect| Rollout::new(&rollout.kind, &rollout.name, effect, Vec::new(), &rollout.reasons);
    let [mut replaced, mut updated, mut kept] =
        [Effect::Replaced, Effect::UpdatedInPlace, Effect::Outdated].map(like);
    for machine in &rollout.machines {
        let part = match method_of(machine) {
            Method::Replace => &mut replaced,
            Method::InPlace => &mut updated,
            Method::Forbidden(wait) => {
                kept.reasons = [wait.message].into();
                &mut kept
            }
            Method::Undecided(error) => {
                bail!(
                    "it is not known whether {} {} would be updated in place. {}",
                    rollout.kind,
                    rollout.name,
                    error.wait()
                )
            }
        };
        part.machines.push(machine.clone());
        part.count += 1;
    }
    if replaces_one && replaced.count == 0 && updated.count > 0 {
        // The controller chooses that Machine later.
        (replaced.count, updated.count) = (1, updated.count - 1);
        updated.machines.clear();
    }
    Ok(vec![replaced, updated, kept])
}
