//! Decides which MachineSets belong to a MachineDeployment, and adopts those that it does not control yet.

use std::sync::Arc;

use capstan_api::names::label;
use capstan_api::{MachineDeployment, MachineSet, MetaExt, ObjectMeta, Owner, Resource};
use capstan_runtime::Write;

/// Why a set belongs to a deployment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SetMatch {
    /// The set's controller reference has the deployment's name. The UID is not compared, because a restore changes it.
    OwnerReference,
    /// The set has no controller, and its deployment-name label has the deployment's name.
    NameLabel,
    /// The set has neither a controller nor that label, and the deployment's selector matches it.
    Selector,
}

pub(super) fn match_set(deployment: &MachineDeployment, set: &ObjectMeta) -> Option<SetMatch> {
    if let Some(controller) = set.controller() {
        return Owner::of(deployment).is_named_by(controller).then_some(SetMatch::OwnerReference);
    }
    // A deployment that is being deleted adopts nothing. Otherwise it would take back the sets that it is orphaning.
    if deployment.metadata.is_deleting() {
        return None;
    }
    if let Some(name) = set.label(label::DEPLOYMENT_NAME) {
        return (name == deployment.metadata.name()).then_some(SetMatch::NameLabel);
    }
    let selector = &deployment.spec.set.selector;
    (!selector.is_empty() && selector.matches(set.labels.as_ref())).then_some(SetMatch::Selector)
}

/// Whether the deployment controls the set or may adopt it.
pub fn claims(deployment: &MachineDeployment, set: &MachineSet) -> bool {
    match_set(deployment, &set.metadata).is_some()
}

/// A message about the first of the `claimed` sets that one of `other_deployments` could adopt as well.
pub(super) fn ambiguity<'a>(
    mut claimed: impl Iterator<Item = &'a MachineSet>,
    other_deployments: &[Arc<MachineDeployment>],
) -> Option<String> {
    claimed.find_map(|set| {
        let set = &set.metadata;
        let other =
            other_deployments.iter().find(|other| match_set(other, set) == Some(SetMatch::Selector))?;
        Some(format!(
            "MachineSet {} also matches the selector of MachineDeployment {}: give it the label {}",
            set.name(),
            other.metadata.name(),
            label::DEPLOYMENT_NAME
        ))
    })
}

/// Returns a write for each of the `claimed` sets whose controller reference is missing or out of date.
pub(super) fn adoptions<'a>(
    deployment: &MachineDeployment,
    claimed: impl Iterator<Item = &'a MachineSet>,
) -> Vec<Write> {
    let owner = Owner::of(deployment).controlling();
    let mut writes = Vec::new();
    for live in claimed.map(|set| &set.metadata).filter(|set| !set.is_deleting()) {
        let mut desired = live.clone();
        owner.add_to(&mut desired);
        writes.extend(Write::edit_metadata(&MachineSet::KIND, live, &desired));
    }
    writes
}
