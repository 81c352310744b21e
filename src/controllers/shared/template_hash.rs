//! The template-hash label and the name suffix that a MachineDeployment gives to each of its MachineSets.
//!
//! Despite its name, the hash is not computed from the template. It is computed from the deployment's UID and the set's
//! revision, so every leader arrives at the same set name.

use capstan_api::names::label;
use capstan_api::{MachineDeployment, MachineSet, MetaExt, generated_name};

pub struct TemplateHash {
    pub label_value: String,
    /// The five characters that end both the label's value and the set's name.
    pub suffix: String,
}

impl TemplateHash {
    /// `attempt` starts at 0, and goes up each time that the resulting name is already taken.
    pub fn for_revision(deployment: &MachineDeployment, revision: u64, attempt: u32) -> Self {
        Self::of(&format!("{}/{revision}/{attempt}", deployment.metadata.uid()))
    }

    pub fn of(source: &str) -> Self {
        let seed = generated_name::seed(source);
        let suffix = generated_name::suffix(seed);
        Self { label_value: format!("{}-{suffix}", seed >> 32), suffix }
    }
}

/// Whether the deployment created the set while it had its present UID, which a restore changes. A deployment creates
/// its sets with their finalizer, so only the hash can tell a new set from a restored one.
pub fn is_created_by(set: &MachineSet, deployment: &MachineDeployment) -> bool {
    const MAX_NAME_CLASHES: u32 = 16;
    let Some(hash) = set.metadata.label(label::TEMPLATE_HASH) else { return false };
    (0..MAX_NAME_CLASHES)
        .any(|attempt| hash == TemplateHash::for_revision(deployment, set.revision(), attempt).label_value)
}
