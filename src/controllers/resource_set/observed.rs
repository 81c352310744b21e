//! What one reconcile of a ClusterResourceSet has read.

use std::sync::Arc;

use capstan_api::{ClusterResourceSetBinding, Kind, ObjectMeta, Timestamp};

use super::payload::SetWithPayloads;
use super::progress::Attempts;

pub(super) struct Observed {
    /// The payloads are empty if the set is being deleted.
    pub resource_set: SetWithPayloads,
    /// This is empty if the set is being deleted.
    pub clusters: Vec<SelectedCluster>,
    /// The Bindings that have an entry for the set.
    pub bindings: Vec<BindingWithCluster>,
    /// The Secrets and ConfigMaps that the set owns, whether or not it still lists them.
    pub owned: Vec<(Kind, ObjectMeta)>,
    pub now: Timestamp,
}

/// A Binding, with whether its Cluster exists.
pub(super) struct BindingWithCluster {
    pub binding: Arc<ClusterResourceSetBinding>,
    pub has_cluster: bool,
}

/// A Cluster that the set selects.
pub(super) struct SelectedCluster {
    pub name: String,
    pub apply_state: ApplyState,
    pub binding: Option<Arc<ClusterResourceSetBinding>>,
    pub attempts: Attempts,
}

/// Whether resources can be applied to a Cluster now, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ApplyState {
    Ready,
    Paused,
    /// The Cluster is under the take-over hold, and has no Binding.
    TakeOverHeld,
    Unreachable,
}
