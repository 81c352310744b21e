//! Which MachineSets are a deployment's.

use capstan_api::names::{annotation, label};
use capstan_api::{MachineDeployment, MachineSet, MetaExt, ObjectMeta, Owner, Resource};
use capstan_runtime::{Wait, Write};

use super::Observed;
use crate::shared::restore;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Claim {
    /// The set's controller has the deployment's name. After a restore, the UID is another.
    Controlled,
    /// It has no controller, and its deployment-name label has the name.
    Named,
    /// It has neither, and the deployment's selector matches it.
    Selected,
}

pub(super) fn claim(deployment: &MachineDeployment, set: &ObjectMeta) -> Option<Claim> {
    let selector = &deployment.spec.set.selector;
    match (set.controller(), set.label(label::DEPLOYMENT_NAME)) {
        (Some(controller), _) => Owner::of(deployment).is_named_by(controller).then_some(Claim::Controlled),
        // A deployment on its way out takes nothing up, least of all the sets that it was told to leave behind.
        _ if deployment.metadata.is_deleting() => None,
        (None, Some(name)) => (name == deployment.metadata.name()).then_some(Claim::Named),
        (None, None) => {
            (!selector.is_empty() && selector.matches(set.labels.as_ref())).then_some(Claim::Selected)
        }
    }
}

pub fn claims(deployment: &MachineDeployment, set: &MachineSet) -> bool {
    claim(deployment, &set.metadata).is_some()
}

/// A restored deployment's revision says that it had a set, and that set says how many replicas all of them had.
pub(super) fn awaited(observed: &Observed) -> Option<Wait> {
    let deployment = &*observed.deployment;
    if !restore::is_restored(deployment) || deployment.revision() == 0 {
        return None;
    }
    let sets = || observed.sets.iter().map(|held| &held.set);
    let desired = deployment.spec.set.desired_replicas();
    let expected = sets().find(|set| set.revision() >= deployment.revision()).map(|newest| {
        let sized_for = newest.metadata.annotation(annotation::DESIRED_REPLICAS);
        sized_for.and_then(|text| text.parse().ok()).unwrap_or(desired).min(desired)
    });
    let replicas: usize = sets().map(|set| set.spec.desired_replicas()).sum();
    expected.is_none_or(|expected| replicas < expected).then(|| restore::wait_for("its MachineSets"))
}

/// Names a set that another deployment could adopt as well.
pub(super) fn ambiguity(observed: &Observed) -> Option<String> {
    observed.sets.iter().find_map(|held| {
        let set = &held.set.metadata;
        let rival = observed.rivals.iter().find(|rival| claim(rival, set) == Some(Claim::Selected))?;
        Some(format!(
            "MachineSet {} also matches the selector of MachineDeployment {}: give it the label {}",
            set.name(),
            rival.metadata.name(),
            label::DEPLOYMENT_NAME
        ))
    })
}

pub(super) fn adoptions(observed: &Observed) -> Vec<Write> {
    let owner = Owner::of(&*observed.deployment).controlling();
    let sets = observed.sets.iter().map(|held| &held.set.metadata).filter(|set| !set.is_deleting());
    sets.filter_map(|set| {
        let mut wanted = set.clone();
        owner.add_to(&mut wanted);
        Write::edit_metadata(&MachineSet::KIND, set, &wanted)
    })
    .collect()
}
