//! What passes see of one cluster's connection, and what the log says of it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use capstan_api::{Resource, Timestamp};
use capstan_runtime::{Cache, Subscribers};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::etcd::Monitor;
use crate::metrics::Readings;
use crate::{Cause, Node, Outage};

pub(super) struct Link {
    state: Mutex<State>,
    pub readers: Arc<Subscribers>,
    pub readings: Mutex<Readings>,
    /// From when a control plane first asks.
    pub etcd: OnceLock<(Arc<Monitor>, AbortOnDropHandle<()>)>,
    /// Since when the control plane's Pods cannot be watched.
    pub pods_lost_at: Mutex<Option<Timestamp>>,
}

struct State {
    /// With the time since when its Nodes have been watched.
    access: Result<(Cache, Timestamp), Outage>,
    logged: Logged,
    /// The Cluster is being deleted, so it is expected to stop answering.
    is_leaving: bool,
}

/// The log's last word on the connection.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Logged {
    Nothing,
    Up,
    Down,
}

impl Link {
    pub(super) fn new() -> Self {
        Self {
            state: Mutex::new(State {
                access: Err(connecting()),
                logged: Logged::Nothing,
                is_leaving: false,
            }),
            readers: Arc::default(),
            readings: Mutex::default(),
            etcd: OnceLock::new(),
            pods_lost_at: Mutex::default(),
        }
    }

    /// The cluster's cache, and since when it has been current. The Node watch is asked too, because it knows of a
    /// gap before the prober does.
    pub(super) fn access(&self) -> Result<(Cache, Timestamp), Outage> {
        let (cache, since) = self.state.lock().access.clone()?;
        if cache.synced_since(&Node::KIND) == Some(since) { Ok((cache, since)) } else { Err(interruption()) }
    }

    pub(super) fn set_leaving(&self, is_leaving: bool) {
        self.state.lock().is_leaving = is_leaving;
    }

    pub(super) fn go_up(&self, cache: &Cache, since: Timestamp) {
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
        self.readers.notify_all();
    }

    /// Readers learn of it at once, and the log when it has lasted for `patience`. Returns how long it has lasted.
    pub(super) fn go_down(&self, mut outage: Outage, patience: Duration) -> Duration {
        let mut state = self.state.lock();
        let is_news = match &state.access {
            Ok(_) => {
                tracing::debug!(cause = outage.message, "interrupted");
                true
            }
            Err(known) => {
                outage.since = known.since;
                // A dead cluster fails in varying words. Repeating them all would rewrite every status each time.
                let is_reworded = matches!(known.cause, Cause::Unreachable | Cause::Refusing)
                    && headline(known) == headline(&outage);
                *known != outage && !(is_reworded && state.logged == Logged::Down)
            }
        };
        let lasted = Timestamp::now().duration_since(outage.since).try_into().unwrap_or_default();
        if lasted >= patience {
            state.log(&outage);
        }
        if is_news {
            state.access = Err(outage);
            drop(state);
            self.readers.notify_all();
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
            (Logged::Up, _) if self.is_leaving => tracing::info!(cause, "disconnected"),
            (Logged::Up, _) => tracing::warn!(cause, "disconnected"),
        }
        self.logged = Logged::Down;
    }
}

/// Our own words, without the error that they introduce.
fn headline(outage: &Outage) -> &str {
    outage.message.split_once(": ").map_or(&outage.message, |(headline, _)| headline)
}

pub(super) fn outage(cause: Cause, message: impl Into<String>) -> Outage {
    Outage { cause, message: message.into(), since: Timestamp::now() }
}

pub(super) fn connecting() -> Outage {
    outage(Cause::Connecting, "Connecting to the cluster")
}

/// A broken watch does not show that the cluster is down, and some planners act on that. The next request tells.
pub(super) fn interruption() -> Outage {
    outage(Cause::Connecting, "The watch of the cluster's Nodes was interrupted")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_keeps_its_start_and_its_words_until_it_becomes_another_kind() {
        let link = Link::new();
        let start = link.access().err().unwrap().since;
        for (reported, kept) in [
            ("No answer: refused", "No answer: refused"),
            ("No answer: timed out", "No answer: refused"),
            ("No access: Unauthorized", "No access: Unauthorized"),
        ] {
            link.go_down(outage(Cause::Unreachable, reported), Duration::ZERO);
            let known = link.access().err().unwrap();
            assert_eq!((known.message.as_str(), known.since), (kept, start));
        }
    }
}
