//! Lays the rows of `capstan status` out as a table.

use capstan_api::{ReplicaSummary, version};
use console::{Style, measure_text_width as width};

use super::Report;
use super::row::{Row, Severity};
use crate::cli::screen::{Layout, Page, Printable};
use crate::cli::table;
use crate::cli::text::{age, clip, counted, sanitize};

const HEADINGS: [&str; 12] = [
    "NAMESPACE",
    "NAME",
    "CLASS",
    "VERSIONS",
    "STATE",
    "UPDATED",
    "HEALTH",
    "HOLDS",
    "CERTIFICATE",
    "SNAPSHOT",
    "FOR",
    "BLOCKER",
];
/// Longer values are clipped, so that one of them cannot widen the whole table.
const MAX_COLUMN_WIDTH: usize = 63;
/// On a terminal, a blocker gets this much room, even if the line then wraps.
const MIN_BLOCKER_WIDTH: usize = 80;

impl Printable for Report {
    fn page(&self, layout: Layout) -> Page {
        if let Some(error) = &self.error {
            return Page { rows: Vec::new(), summary: vec![format!("error: {}", sanitize(error))] };
        }
        if self.clusters.is_empty() {
            let place =
                self.namespace.as_ref().map(|name| format!(" in namespace {name}")).unwrap_or_default();
            return Page { rows: Vec::new(), summary: vec![sanitize(&format!("No Clusters found{place}."))] };
        }
        let mut rows: Vec<[String; HEADINGS.len()]> =
            self.clusters.iter().map(|row| self.cells(row, layout)).collect();
        // The table leaves out empty columns, so this is the width of all but the blocker, which follows two spaces.
        let used = table::lines(HEADINGS, &rows).first().map_or(0, |headings| width(headings));
        let room = if layout.is_terminal {
            layout.columns.saturating_sub(used + 2).max(MIN_BLOCKER_WIDTH)
        } else {
            usize::MAX
        };
        for ([.., cell], row) in rows.iter_mut().zip(&self.clusters) {
            *cell = row.blocker.as_ref().map(|it| clip(&sanitize(&it.message), room)).unwrap_or_default();
        }
        Page { rows: table::lines(HEADINGS, &rows), summary: vec![String::new(), self.summary()] }
    }
}

impl Report {
    /// The blocker is left empty, because its width depends on the other columns.
    fn cells(&self, row: &Row, layout: Layout) -> [String; HEADINGS.len()] {
        let cell = |text: &str| clip(&sanitize(text), MAX_COLUMN_WIDTH);
        let colour = match row.severity {
            Severity::Problem => Style::new().red(),
            Severity::Warning | Severity::Progressing => Style::new().yellow(),
            Severity::Ok => Style::new().green(),
        };
        let since = row.blocker.as_ref().and_then(|blocker| blocker.since.as_ref());
        let health = format!("{:?} {}", row.health, share(row, |it| it.available_replicas));
        [
            if self.namespace.is_none() { sanitize(&row.namespace) } else { String::new() },
            sanitize(&row.name),
            cell(row.class.as_deref().unwrap_or_default()),
            cell(&running_versions(row)),
            layout.paint(&colour, &cell(&row.state)),
            if row.rolling_out { share(row, |it| it.up_to_date_replicas) } else { String::new() },
            format!("{}{}", health.trim_end(), if row.stale { ", stale" } else { "" }),
            Vec::from_iter(row.holds.iter().map(|hold| format!("{hold:?}"))).join(","),
            row.first_expiry
                .as_ref()
                .map(|it| cell(&format!("{} {}", it.date, it.certificate)))
                .unwrap_or_default(),
            row.newest_snapshot.as_ref().map(|time| age(time.0, layout.now)).unwrap_or_default(),
            since.map(|since| age(since.0, layout.now)).unwrap_or_default(),
            String::new(),
        ]
    }

    fn summary(&self) -> String {
        let labels = [
            (Severity::Problem, "with a problem"),
            (Severity::Warning, "with a warning"),
            (Severity::Progressing, "in progress"),
            (Severity::Ok, "converged"),
        ];
        let mut parts: Vec<String> = Vec::new();
        for (severity, label) in labels {
            match self.clusters.iter().filter(|row| row.severity == severity).count() {
                0 => {}
                count => parts.push(format!("{count} {label}")),
            }
        }
        format!("{}: {}.", counted(self.clusters.len(), "Cluster"), parts.join(", "))
    }
}

/// The versions that the control plane and the workers report, oldest first.
fn running_versions(row: &Row) -> String {
    let counts = row.control_plane.versions.iter().chain(&row.workers.versions);
    let mut versions: Vec<&str> = counts.map(|count| count.version.as_str()).collect();
    versions.sort_by_cached_key(|text| (version::parse_tolerant(text).ok(), *text));
    versions.dedup();
    versions.join(",")
}

/// One counter of the control plane and the workers together, out of their desired replicas: "3/5".
fn share(row: &Row, counter: fn(&ReplicaSummary) -> Option<i32>) -> String {
    let sum = |counter: fn(&ReplicaSummary) -> Option<i32>| {
        [&row.control_plane, &row.workers].into_iter().filter_map(counter).reduce(i32::saturating_add)
    };
    let desired = sum(|it| it.desired_replicas);
    desired.map(|desired| format!("{}/{desired}", sum(counter).unwrap_or_default())).unwrap_or_default()
}
