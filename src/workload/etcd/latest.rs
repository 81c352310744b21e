//! The result of probing that passes see, and when a new probe replaces it.
//!
//! Each replacement wakes the control plane and may rewrite statuses. So another kind of result counts at once, but
//! other words for the same kind, which can differ at every probe, count only when two probes in a row have them.

use std::sync::Arc;

use capstan_api::Timestamp;
use serde_json::json;

use super::Report;
use crate::{Cause, Outage};

pub(super) struct Latest {
    pub result: Result<Arc<Report>, Outage>,
    /// Of `result`: the report without its members' details, or the kind of failure.
    summary: String,
    /// Of `result`, and of the last probe.
    details: String,
    last_details: String,
}

impl Latest {
    pub(super) fn unprobed(now: Timestamp) -> Self {
        let outage =
            Outage { cause: Cause::Connecting, message: "Connecting to etcd".to_owned(), since: now };
        Self {
            result: Err(outage),
            summary: String::new(),
            details: String::new(),
            last_details: String::new(),
        }
    }

    fn of(probed: anyhow::Result<Report>, now: Timestamp) -> Self {
        let (summary, details) = match &probed {
            Ok(report) => {
                (json!(report).to_string(), report.members.iter().map(|it| it.detail.as_str()).collect())
            }
            Err(error) => (error.to_string(), format!("{error:#}")),
        };
        let outage = |_| Outage { cause: Cause::Unreachable, message: details.clone(), since: now };
        Self { result: probed.map(Arc::new).map_err(outage), summary, last_details: details.clone(), details }
    }

    /// Puts the outcome of a change into the report, where it stays until etcd changes.
    pub(super) fn record_change(&mut self, failure: Option<String>) {
        if let Ok(report) = &mut self.result {
            Arc::make_mut(report).failed_change = failure;
        }
    }

    /// `probed` is `None` while there is no connection to the cluster. Returns whether the result has changed.
    pub(super) fn update(&mut self, probed: Option<anyhow::Result<Report>>, now: Timestamp) -> bool {
        let mut found = probed.map_or_else(|| Self::unprobed(now), |probed| Self::of(probed, now));
        let is_reworded = found.details != self.details && found.details == self.last_details;
        if found.summary == self.summary && !is_reworded {
            self.last_details = found.details;
            return false;
        }
        // Grace periods run from the start of an outage, however its cause changes.
        if let (Err(known), Err(outage)) = (&self.result, &mut found.result)
            && known.cause == outage.cause
        {
            outage.since = known.since;
        }
        *self = found;
        true
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;
    use capstan_api::SignedDuration;

    use super::*;

    #[test]
    fn an_outage_gives_its_present_cause_without_following_every_change_of_words() {
        let start = Timestamp::UNIX_EPOCH;
        let (mut latest, mut now) = (Latest::unprobed(start), start);
        for (kind, detail, is_news, message) in [
            ("No answer", "reset", true, "No answer: reset"),
            ("No answer", "port 1", false, "No answer: reset"),
            ("No answer", "port 2", false, "No answer: reset"),
            ("No quorum", "no leader", true, "No quorum: no leader"),
            ("No quorum", "no reply", false, "No quorum: no leader"),
            ("No quorum", "no reply", true, "No quorum: no reply"),
            ("No quorum", "no reply", false, "No quorum: no reply"),
        ] {
            assert_eq!(
                latest.update(Some(Err(anyhow!(detail).context(kind))), now),
                is_news,
                "{kind}: {detail}"
            );
            let outage = latest.result.as_ref().unwrap_err();
            assert_eq!((outage.message.as_str(), outage.since), (message, start));
            now += SignedDuration::from_secs(10);
        }
    }
}
