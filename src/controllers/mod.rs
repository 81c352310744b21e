//! A folder per kind.

pub mod cluster;
pub mod control_plane;
pub mod kubeadm_config;
pub mod machine;
pub mod machine_pool;
