//! Connections to workload clusters.

pub struct Workloads;
