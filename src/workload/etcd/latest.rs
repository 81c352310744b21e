//! The etcd probe result that reconciles see, and the rule for when a new probe replaces it.
//!
//! Each replacement triggers a reconcile of the control plane, which may rewrite statuses. The wording of an error can
//! differ at every probe. So a different summary replaces the result at once, but different details replace it only
//! when two probes in a row agree on them.

use std::sync::Arc;

use capstan_api::Timestamp;
use serde_json::json;

use super::Report;
use crate::{Cause, Outage};

pub(super) struct LatestResult {
    pub result: Result<Arc<Report>, Outage>,
    /// What `result` says in essence: the report without its members' error details, or the kind of failure.
    summary: String,
    /// The error details in `result`.
    details: String,
    /// The error details of the last probe, even if that probe did not replace `result`.
    last_details: String,
}

impl LatestResult {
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
        let (mut latest, mut now) = (LatestResult::unprobed(start), start);
        for (kind, detail, has_changed, message) in [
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
                has_changed,
                "{kind}: {detail}"
            );
            let outage = latest.result.as_ref().unwrap_err();
            assert_eq!((outage.message.as_str(), outage.since), (message, start));
            now += SignedDuration::from_secs(10);
        }
    }
}
