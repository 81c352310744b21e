//! The state of one workload cluster's connection as reconciles see it, and the logging of changes to that state.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use capstan_api::{Resource, Timestamp};
use capstan_runtime::{Cache, Subscribers};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::etcd::Monitor;
use crate::metrics::{CertificateExpiries, ConnectionMetrics};
use crate::{Cause, Node, Outage};

/// Shared between a cluster's connection manager, which updates it, and the reconciles that read it.
pub(super) struct ClusterAccessor {
    state: Mutex<State>,
    pub subscribers: Arc<Subscribers>,
    pub metrics: Mutex<ConnectionMetrics>,
    /// This is `None` until the Secrets of the cluster's CA and kubeconfig have been read.
    pub certificate_expiries: Mutex<Option<CertificateExpiries>>,
    /// These are separate from `subscribers`, so that new credentials trigger no reconcile of a Machine.
    pub certificate_subscribers: Arc<Subscribers>,
    /// The etcd monitor and its task. They are started when a control plane first asks about etcd.
    pub etcd: OnceLock<(Arc<Monitor>, AbortOnDropHandle<()>)>,
    /// When the watch of the control plane's Pods began to fail, or `None` while it works.
    pub pods_lost_at: Mutex<Option<Timestamp>>,
}

struct State {
    /// The cluster's cache and the time since when its Nodes have been watched, or the reason why it cannot be read.
    access: Result<(Cache, Timestamp), Outage>,
    logged: Logged,
    /// The Cluster is being deleted, so it is expected to stop answering.
    is_deleting: bool,
}

/// The state of the connection that was last logged.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Logged {
    Nothing,
    Up,
    Down,
}

impl ClusterAccessor {
    pub(super) fn new() -> Self {
        Self {
            state: Mutex::new(State {
                access: Err(connecting()),
                logged: Logged::Nothing,
                is_deleting: false,
            }),
            subscribers: Arc::default(),
            metrics: Mutex::default(),
            certificate_expiries: Mutex::default(),
            certificate_subscribers: Arc::default(),
            etcd: OnceLock::new(),
            pods_lost_at: Mutex::default(),
        }
    }

    /// The cluster's cache, and since when it has been current. This also checks the Node watch, because the watch
    /// detects a gap before the prober does.
    pub(super) fn access(&self) -> Result<(Cache, Timestamp), Outage> {
        let (cache, since) = self.state.lock().access.clone()?;
        if cache.synced_since(&Node::KIND) == Some(since) { Ok((cache, since)) } else { Err(interruption()) }
    }

    pub(super) fn publish_certificate_expiries(&self) {
        let expiries = self.metrics.lock().expiries;
        let previous = self.certificate_expiries.lock().replace(expiries);
        if previous != Some(expiries) {
            self.certificate_subscribers.notify_all();
        }
    }

    pub(super) fn set_deleting(&self, is_deleting: bool) {
        self.state.lock().is_deleting = is_deleting;
    }

    /// Records that the Nodes have been watched since `since`, and notifies the subscribers if that is a change.
    pub(super) fn set_connected(&self, cache: &Cache, since: Timestamp) {
        let mut state = self.state.lock();
        if state.access.as_ref().is_ok_and(|(_, known)| *known == since) {
            return;
        }
        if std::mem::replace(&mut state.logged, Logged::Up) == Logged::Up {
            tracing::debug!("resumed");
        } else {
            tracing::info!("connected");
        }
        state.access = Ok((cache.clone(), since));
        drop(state);
        self.subscribers.notify_all();
    }

    /// Records an outage. Subscribers are notified at once, but the outage is logged only when it has lasted for
    /// `log_after`. Returns how long it has lasted.
    pub(super) fn set_disconnected(&self, mut outage: Outage, log_after: Duration) -> Duration {
        let mut state = self.state.lock();
        let has_changed = match &state.access {
            Ok(_) => {
                tracing::debug!(cause = outage.message, "interrupted");
                true
            }
            Err(known) => {
                outage.since = known.since;
                // The errors from an unreachable cluster vary in wording. Reporting each variant would rewrite every
                // status after every probe.
                let is_reworded = matches!(known.cause, Cause::Unreachable | Cause::Refusing)
                    && headline(known) == headline(&outage);
                *known != outage && !(is_reworded && state.logged == Logged::Down)
            }
        };
        let lasted = Timestamp::now().duration_since(outage.since).try_into().unwrap_or_default();
        if lasted >= log_after {
            state.log(&outage);
        }
        if has_changed {
            state.access = Err(outage);
            drop(state);
            self.subscribers.notify_all();
        }
        lasted
    }
}

impl State {
    fn log(&mut self, outage: &Outage) {
        let cause = &outage.message;
        match (self.logged, outage.cause) {
            (Logged::Down, _) | (_, Cause::Connecting) | (Logged::Nothing, Cause::NoKubeconfig) => return,
            // Every new cluster starts out like this.
            (Logged::Nothing, _) => tracing::info!(cause, "cannot connect"),
            (Logged::Up, _) if self.is_deleting => tracing::info!(cause, "disconnected"),
            (Logged::Up, _) => tracing::warn!(cause, "disconnected"),
        }
        self.logged = Logged::Down;
    }
}

/// The fixed first part of an outage's message, without the underlying error that follows the colon.
fn headline(outage: &Outage) -> &str {
    outage.message.split_once(": ").map_or(&outage.message, |(headline, _)| headline)
}

pub(super) fn outage(cause: Cause, message: impl Into<String>) -> Outage {
    Outage { cause, message: message.into(), since: Timestamp::now() }
}

pub(super) fn connecting() -> Outage {
    outage(Cause::Connecting, "Connecting to the cluster")
}

/// The outage for a broken Node watch. Its cause is `Connecting`, because only the next request shows whether the API
/// server is down. `Unreachable` could let the control plane's controller create or delete its first Machine.
pub(super) fn interruption() -> Outage {
    outage(Cause::Connecting, "The watch of the cluster's Nodes was interrupted")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_keeps_its_start_and_its_words_until_it_becomes_another_kind() {
        let accessor = ClusterAccessor::new();
        let start = accessor.access().err().unwrap().since;
        for (reported, kept) in [
            ("No answer: refused", "No answer: refused"),
            ("No answer: timed out", "No answer: refused"),
            ("No access: Unauthorized", "No access: Unauthorized"),
        ] {
            accessor.set_disconnected(outage(Cause::Unreachable, reported), Duration::ZERO);
            let known = accessor.access().err().unwrap();
            assert_eq!((known.message.as_str(), known.since), (kept, start));
        }
    }
}
