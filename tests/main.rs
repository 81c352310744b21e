//! The one integration-test binary: the real manager against a real etcd and kube-apiserver.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "test helpers fail by panicking")]

mod admission;
mod chart;
mod cluster;
mod cluster_class;
mod conformance;
mod control_plane;
mod crds;
mod describe;
mod drain;
mod fights;
mod flags;
mod health_check;
mod interop;
mod kubeadm_config;
mod kubeadm_control_plane;
mod leader;
mod machine;
mod machine_deployment;
mod machine_pool;
mod machine_set;
mod metrics;
mod nodes;
mod old_versions;
mod plan;
mod resource_set;
mod restore;
mod runtime;
mod sandbox;
mod serving;
mod support;
mod take_over;
mod topology;
mod workload;
mod writer;
