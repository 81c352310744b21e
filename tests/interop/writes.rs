//! The managers' writes, and waiting for them to end.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::site::{BOOTSTRAP, CONTROL_PLANE, CORE, Site};
use crate::support::Audit;

/// Upstream makes one reconcile over an object in a second, and retries some only after 30.
const PATIENCE: Duration = Duration::from_secs(400);
/// Longer than upstream's longest pause between passes over a changed object, which is a health check's.
const CALM: Duration = Duration::from_secs(17);

pub struct Writes {
    /// Each with the number of its writes that `all` has.
    audits: [(Audit, Mutex<usize>); 3],
    all: Mutex<Vec<String>>,
}

impl Site {
    /// From now on.
    pub fn writes(&self) -> Writes {
        let audit = |prefix| (Audit::of(&self.cluster, &format!("{prefix}-system")), Mutex::new(0));
        Writes { audits: [CORE, BOOTSTRAP, CONTROL_PLANE].map(audit), all: Mutex::default() }
    }
}

impl Writes {
    /// Apart from those to Leases and Events. A later list starts with an earlier one.
    pub fn list(&self) -> Vec<String> {
        let mut all = self.all.lock();
        for (audit, taken) in &self.audits {
            let new = audit.writes().split_off(*taken.lock());
            *taken.lock() += new.len();
            all.extend(new.into_iter().filter(|it| !it.contains(" leases ") && !it.contains(" events ")));
        }
        all.clone()
    }

    /// Repeats `step` until it names nothing that is unfinished, and the managers have stopped writing.
    #[track_caller]
    pub fn settle(&self, step: impl Fn() -> Vec<String>) {
        let (start, mut last) = (Instant::now(), (0, Instant::now()));
        loop {
            let (unfinished, writes) = (step(), self.list());
            if !unfinished.is_empty() || writes.len() != last.0 {
                last = (writes.len(), Instant::now());
            } else if last.1.elapsed() > CALM {
                return;
            }
            let latest = &writes[writes.len().saturating_sub(10)..];
            assert!(start.elapsed() < PATIENCE, "timed out waiting for {unfinished:#?}, after {latest:#?}");
            std::thread::sleep(Duration::from_secs(2));
        }
    }
}
