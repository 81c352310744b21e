//! The state that the two controllers share.

use std::sync::Arc;

use capstan_workload::WorkloadClusters;

use super::payload_cache::PayloadCache;
use super::progress::ApplyProgress;

pub(super) struct SharedState {
    pub workloads: WorkloadClusters,
    pub payload_cache: PayloadCache,
    pub progress: Arc<ApplyProgress>,
}
