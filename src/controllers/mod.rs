//! A folder per kind, and what they share.

pub mod clearance;
pub mod cluster;
pub mod cluster_class;
pub mod control_plane;
mod digest;
pub mod disruption;
pub mod extension_config;
#[cfg(test)]
mod fixtures;
mod foreground;
pub mod health_check;
pub mod inventory;
pub mod kubeadm_config;
mod kubeconfig;
pub mod machine;
pub mod machine_deployment;
pub mod machine_pool;
pub mod machine_set;
mod metrics;
pub mod migration;
mod node_removal;
pub mod preflight;
pub(crate) mod provided;
pub(crate) mod replica;
pub mod resource_set;
mod restore;
mod rollup;
mod taints;
pub mod take_over;
pub mod topology;
