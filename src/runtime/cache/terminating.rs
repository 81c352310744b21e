//! The namespaces that are being deleted, in which nothing can be created.
//!
//! The manager has no right to read Namespaces, and with `--namespace` it could not be given one to watch them. So it
//! learns this when the API server refuses a create.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// After this long one create is tried again, since a new namespace may have taken the name.
const REMEMBERED_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct TerminatingNamespaces(Mutex<HashMap<String, Instant>>);

impl TerminatingNamespaces {
    pub(crate) fn add(&self, namespace: &str) {
        let mut refusals = self.0.lock();
        refusals.retain(|_, time| time.elapsed() < REMEMBERED_FOR);
        refusals.insert(namespace.to_owned(), Instant::now());
    }

    pub(crate) fn contains(&self, namespace: &str) -> bool {
        self.0.lock().get(namespace).is_some_and(|time| time.elapsed() < REMEMBERED_FOR)
    }
}
