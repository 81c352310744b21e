//! What control planes and MachineDeployments share of in-place updates, in which a Runtime Extension changes a running
//! host where a rollout would otherwise replace it.
//!
//! The owner asks whether the extension can make the change (`question`), and then gives the Machine its new spec and
//! marks it (`start`). From there the Machine controller has the extension carry the update out, for any owner.

pub(crate) mod question;
pub(crate) mod start;

use capstan_api::conditions::ConditionState;
use capstan_api::names::{annotation, condition};
use capstan_api::{Cluster, Machine, MetaExt, ObjectMeta};
use capstan_extensions::QueryError;
use capstan_runtime::{Wait, WaitingFor};

use super::machine_summary;

/// How outdated Machines are brought up to date.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Method {
    Replace,
    InPlace,
    /// They cannot be updated in place, and the user forbids replacing them.
    Forbidden(Wait),
    /// The extension has not said. A Machine must not be replaced only because an extension is down.
    Undecided(QueryError),
}

impl Method {
    /// For a change of which `fields` cannot be made in place. `owner` is the control plane or the MachineDeployment.
    pub(crate) fn refused(fields: &[impl AsRef<str>], owner: &ObjectMeta, cluster: Option<&Cluster>) -> Self {
        const MAX_FIELDS: usize = 10;
        if !is_replacement_forbidden(owner, cluster) {
            return Self::Replace;
        }
        let named: Vec<&str> = fields.iter().take(MAX_FIELDS).map(AsRef::as_ref).collect();
        let more = if fields.len() > MAX_FIELDS { ", and more" } else { "" };
        Self::forbidden(&format!("these cannot be changed in place: {}{more}", named.join(", ")))
    }

    pub(crate) fn forbidden(cause: &str) -> Self {
        let message =
            format!("Annotation {} forbids replacing Machines, and {cause}", annotation::IN_PLACE_ONLY);
        Self::Forbidden(Wait::new(WaitingFor::ValidSpec, message))
    }

    /// Why the Machines can be neither replaced nor updated now.
    pub fn wait(&self) -> Option<&Wait> {
        match self {
            Self::Replace | Self::InPlace => None,
            Self::Forbidden(wait) => Some(wait),
            Self::Undecided(error) => Some(error.wait()),
        }
    }
}

/// The owner's annotation takes precedence over the Cluster's. Any value but `false` forbids, so that a typing error
/// errs on the side of keeping the hosts.
pub fn is_replacement_forbidden(owner: &ObjectMeta, cluster: Option<&Cluster>) -> bool {
    let value = owner
        .annotation(annotation::IN_PLACE_ONLY)
        .or_else(|| cluster?.metadata.annotation(annotation::IN_PLACE_ONLY));
    value.is_some_and(|value| value != "false")
}

/// Whether a user or a health check has asked for the Machine to go, which makes an update pointless.
pub(crate) fn is_marked_for_removal(machine: &Machine) -> bool {
    let has = |key: &str| machine.metadata.annotation(key).is_some();
    has(annotation::DELETE_MACHINE)
        || has(annotation::REMEDIATE_MACHINE)
        || machine_summary::needs_remediation(machine)
}

/// The state of a condition, such as Ready, that is False during an update.
pub(crate) fn not_while_updating() -> ConditionState {
    ConditionState::no(condition::UPDATING).with_message("The Machine is being updated in place")
}
