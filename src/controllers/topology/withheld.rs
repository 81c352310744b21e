//! A MachinePool, or another provider's control plane, replaces its hosts as soon as its spec changes. So while a Cluster's
//! rollouts wait, its topology keeps such a change back. `scaling` still sets their replicas.

use capstan_runtime::{View, Wait};
use capstan_topology::UnitRole;

use super::comparison;
use super::state::Change;
use crate::control_plane;

/// Whether writing the unit's `chain` could start a rollout that does not ask the disruption gate. Only the provider knows
/// which fields do, so every change to a spec counts, except to its replicas.
pub(super) async fn starts_ungated_rollout(
    view: &View,
    role: UnitRole<'_>,
    chain: &[Change],
) -> Result<bool, Wait> {
    let Some(main) = chain.last().filter(|main| main.live.is_some()) else { return Ok(false) };
    let is_ungated = match role {
        UnitRole::ControlPlane => !control_plane::is_built_in_kind(&main.desired.reference()),
        UnitRole::Pool(..) => true,
        UnitRole::Infrastructure | UnitRole::Deployment(..) => false,
    };
    for change in chain.iter().filter(|_| is_ungated) {
        let Some(live) = &change.live else { return Ok(true) };
        let mut desired = change.desired.clone();
        if let Some(replicas) = desired.intent.pointer_mut("/spec/replicas") {
            replicas.clone_from(&live.fields.0["spec"]["replicas"]);
        }
        if !desired.intent["spec"].is_null() && !comparison::compare(view, desired, Some(live)).await?.is_same
        {
            return Ok(true);
        }
    }
    Ok(false)
}
