//! The ClusterClass engine: from a class and a Cluster to the objects that the Cluster should have. No I/O.

pub mod template;
pub mod variables;
