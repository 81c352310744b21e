//! The report of `capstan rollout status`. It has nothing but what the manager keeps in the plan's status.

use capstan_api::MetaExt;
use capstan_api::conditions::first_cause;
use capstan_api::fleet::{RolloutPlan, WaveStatus};
use capstan_api::names::condition;
use serde::Serialize;

use crate::cli::screen::{Layout, Page, Printable};
use crate::cli::table;
use crate::cli::text::sanitize;

/// `-o json` prints this type, so its field names are a public interface.
#[derive(Serialize)]
pub(super) struct Report {
    namespace: String,
    name: String,
    class: String,
    revision: Option<String>,
    /// The reason of the Completed condition.
    state: String,
    message: String,
    /// Whether the manager has yet to act on the plan's latest spec.
    stale: bool,
    waves: Vec<WaveStatus>,
}

impl Report {
    pub(super) fn of(RolloutPlan { metadata, spec, status }: &RolloutPlan) -> Self {
        let completed = status.conditions.state(condition::COMPLETED);
        Self {
            namespace: metadata.key().namespace,
            name: metadata.name().to_owned(),
            class: spec.class_name.clone(),
            revision: status.revision.clone(),
            state: completed.reason,
            message: completed.message,
            stale: status.observed_generation != metadata.generation,
            waves: status.waves.clone(),
        }
    }
}

impl Printable for Report {
    fn page(&self, _layout: Layout) -> Page {
        const HEADINGS: [&str; 8] =
            ["WAVE", "WAITING", "CHANGING", "SOAKING", "UP-TO-DATE", "FAILED", "SKIPPED", "BLOCKER"];
        let cells = |wave: &WaveStatus| {
            let [waiting, changing, soaking, done, failed, skipped] =
                wave.counts().map(|(_, count)| count.to_string());
            // A halt blocks every wave, and the summary explains it once.
            let blocker = wave
                .blockers
                .first()
                .map(|it| if it.message == self.message { &it.reason } else { &it.message });
            [
                sanitize(&wave.name),
                waiting,
                changing,
                soaking,
                done,
                failed,
                skipped,
                blocker.map(|it| sanitize(it)).unwrap_or_default(),
            ]
        };
        let mut rows = table::lines(HEADINGS, &Vec::from_iter(self.waves.iter().map(cells)));
        let clusters = self.waves.iter().flat_map(|wave| wave.clusters.iter().map(move |it| (wave, it)));
        let clusters = clusters.map(|(wave, it)| {
            [&it.name, &wave.name, &it.state, &first_cause(&it.message)].map(|it| sanitize(it))
        });
        let clusters = Vec::from_iter(clusters);
        if !clusters.is_empty() {
            rows.push(String::new());
            rows.extend(table::lines(["CLUSTER", "WAVE", "STATE", "CAUSE"], &clusters));
        }
        let revision = self.revision.as_deref().unwrap_or("no revision");
        let stale = if self.stale { " (stale)" } else { "" };
        let title = format!(
            "RolloutPlan {} for class {}, at {revision}: {}{stale}",
            self.name, self.class, self.state
        );
        let summary = ["", &title].into_iter().chain(self.message.lines()).map(sanitize).collect();
        Page { rows, summary }
    }
}
