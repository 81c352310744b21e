//! Generates and checks the cluster's certificate Secrets and kubeconfig, and tracks when certificates expire.

pub(super) mod expiry;
pub(super) mod secrets;
mod trusted_keys;
