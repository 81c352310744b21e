//! Keeps a cluster's etcd snapshots in an S3 bucket, compressed and encrypted. `docs/concepts/etcd-snapshots.md` gives the
//! format, which is a stored one.
//!
//! A snapshot is two objects. Its data is written first, and it counts only once its manifest is there too.

mod bucket;
mod download;
mod manifest;
mod name;
mod prune;
#[cfg(test)]
mod tests;
mod transport;
mod upload;

use std::fmt;

use k8s_openapi::api::core::v1::Secret;

pub use self::bucket::Bucket;
pub use self::manifest::{Details, EncryptionKeys, Manifest};
pub use self::name::SnapshotName;

/// Why a snapshot cannot be taken or read. No message quotes a Secret, or more of a server's reply than its error code.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
}

/// These are also the reasons of a Cluster's condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    InvalidPolicy,
    /// The Cluster has no etcd that Capstan has the keys to.
    NotSupported,
    EtcdFailed,
    StoreUnreachable,
    StoreRefused,
    StoreFull,
    TimedOut,
    Unreadable,
}

impl Failure {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    pub fn of_etcd(error: anyhow::Error) -> Self {
        Self::new(Reason::EtcdFailed, format!("No snapshot could be read from etcd: {error:#}"))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

/// An entry of a Secret, without the BOM and the line end that it has if it was created from a file.
fn entry(secret: &Secret, name: &str) -> Option<String> {
    let text = String::from_utf8_lossy(&secret.data.as_ref()?.get(name)?.0);
    Some(text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|it| !it.is_empty())
}
