//! The integration tests that `make test` runs: the real manager against a real etcd and kube-apiserver.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "test helpers fail by panicking")]

mod admission;
mod chaos;
mod chart;
mod cluster;
mod cluster_class;
mod conformance;
mod control_plane;
mod crds;
mod deletion;
mod describe;
mod drain;
mod etcd_restore;
mod extensions;
mod fights;
mod flags;
mod fleet;
mod harness;
mod health_check;
mod kubeadm_config;
mod kubeadm_control_plane;
mod leader;
mod limits;
mod machine;
mod machine_deployment;
mod machine_pool;
mod machine_set;
mod manual;
mod metrics;
mod migration;
mod old_versions;
mod on_call;
mod owners;
mod plan;
mod resource_set;
mod restore;
mod runtime;
mod sandbox;
mod serving;
#[allow(dead_code, unused_imports, reason = "each of the two test binaries uses a part of it")]
mod simulator;
#[allow(dead_code, unused_imports, reason = "each of the two test binaries uses a part of it")]
mod support;
mod take_over;
mod topology;
mod workload;
mod writer;
