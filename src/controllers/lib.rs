//! The controllers, with a folder for each. `shared` has what more than one of them uses.

pub mod certificate_rotation;
pub mod cluster;
pub mod cluster_class;
pub mod control_plane;
mod etcd_restore;
pub mod etcd_snapshot;
pub mod extension_config;
#[cfg(test)]
mod fixtures;
#[cfg(test)]
mod fleet_tests;
pub mod health_check;
pub mod history;
pub mod inventory;
pub mod kubeadm_config;
pub mod machine;
pub mod machine_deployment;
pub mod machine_pool;
pub mod machine_set;
pub mod migration;
pub mod resource_set;
pub mod rollout_plan;
pub mod shard_report;
pub mod shared;
pub mod take_over;
pub mod topology;
