//! Replaces the one Machine of a deployment that has been granted for its age. The template is unchanged, so this happens
//! within the current set: it is raised for the replacement, and then lowered with that Machine marked for deletion.

use capstan_api::fleet::GrantReason;
use capstan_api::names::{annotation, condition};
use capstan_api::{Machine, MetaExt, Resource, RollingUpdateBounds};
use capstan_runtime::Write;

use super::Observed;
use super::sizing::SetState;
use crate::shared::{disruption, machine_summary};

pub(super) struct Step {
    /// The current set's replicas.
    pub size: usize,
    /// Marks the Machine. This must be stored before the set is lowered.
    pub mark: Option<Write>,
}

/// The Machine that is to be replaced, unless a rollout has taken precedence.
pub(super) fn granted_machine(observed: &Observed) -> Option<&Machine> {
    let mut grants = observed.restrictions.grants(Some(observed.deployment.metadata.name()));
    let grant = grants.find(|grant| grant.reason == GrantReason::Expiry)?;
    let mut machines = observed.sets[observed.current_index()?].machines.iter().map(AsRef::as_ref);
    let machine = machines.find(|it: &&Machine| it.metadata.name() == grant.machine)?;
    (!machine.metadata.is_deleting() && observed.old_sets().next().is_none()).then_some(machine)
}

/// `None` if the set is sized as usual. That is so while the deployment is being scaled, which comes first.
pub(super) fn step(observed: &Observed, current: &SetState, bounds: RollingUpdateBounds) -> Option<Step> {
    let (machine, desired) = (granted_machine(observed)?, observed.deployment.spec.set.desired_replicas());
    if current.last_desired != Some(desired) || current.machines.len() > current.replicas {
        return None;
    }
    let remove = |size: usize| {
        let mut marked = machine.metadata.clone();
        marked.set_annotation(annotation::DELETE_MACHINE, annotation::DELETE_AS_EXPIRED);
        Step { size, mark: Write::edit_metadata(&Machine::KIND, &machine.metadata, &marked) }
    };
    let available = current.machines.iter().filter(|it| it.is_available).count();
    // A replacement that has been asked for displaces the old Machine even if the window has closed since.
    if current.replicas == desired + 1 {
        let is_available = machine_summary::condition_state(machine, condition::AVAILABLE).is_true();
        return Some(if available >= desired + usize::from(is_available) {
            remove(desired)
        } else {
            Step { size: desired + 1, mark: None }
        });
    }
    let may_start = disruption::delay(&observed.restrictions).is_none()
        && observed.preflight_failure().is_none()
        && (current.replicas, available) == (desired, desired);
    match bounds {
        _ if !may_start => None,
        RollingUpdateBounds { surge: 1.., .. } => Some(Step { size: desired + 1, mark: None }),
        RollingUpdateBounds { unavailable: 1.., .. } => Some(remove(desired.saturating_sub(1))),
        _ => None,
    }
}
