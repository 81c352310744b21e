//! Code that more than one controller uses.

pub mod class_revision;
pub(crate) mod controller;
pub(crate) mod deletion_hook;
pub(crate) mod digest;
pub mod disruption;
pub(crate) mod etcd_restore;
pub mod external;
pub(crate) mod foreground;
pub mod in_place;
pub(crate) mod kubeconfig;
pub(crate) mod machine_summary;
pub(crate) mod metadata;
pub(crate) mod metrics;
pub(crate) mod node_removal;
pub(crate) mod owners;
pub mod preflight;
pub(crate) mod progress;
pub mod remediation;
pub(crate) mod replica;
pub(crate) mod restore;
pub mod restrictions;
pub(crate) mod taints;
pub(crate) mod template_hash;
pub(crate) mod trust;
mod view;

pub use self::controller::{Controller, ControllerGroup};
pub use self::view::ClusterApiView;
