//! Prints the report of `capstan plan` as text, in colour on a terminal.

use console::Style;
use serde_json::Value;

use super::report::{Action, Change, Effect, Report, Rollout};
use crate::cli::text::sanitize;

#[derive(Default)]
struct Page(String);

impl Page {
    fn line(&mut self, depth: usize, style: &Style, text: &str) {
        self.0 += &format!("{}{}\n", "  ".repeat(depth), style.apply_to(sanitize(text)));
    }

    fn change(&mut self, depth: usize, change: &Change, name: &str) {
        let (sign, style) = match change.action {
            Action::Create => ("+", Style::new().green()),
            Action::Update => ("~", Style::new().yellow()),
            Action::Replace => ("±", Style::new().yellow()),
            Action::Delete => ("-", Style::new().red()),
        };
        let replaced = change.replaces.as_ref().map(|old| format!(", in place of {old}")).unwrap_or_default();
        self.line(depth, &style.bold(), &format!("{sign} {} {name}{replaced}", change.kind));
        for field in &change.fields {
            self.value(depth + 2, &Style::new().red(), "-", &field.path, &field.before);
            self.value(depth + 2, &Style::new().green(), "+", &field.path, &field.after);
        }
    }

    fn value(&mut self, depth: usize, style: &Style, sign: &str, path: &str, value: &Value) {
        match value {
            Value::Null => {}
            Value::String(text) if text.trim_end().contains('\n') => {
                self.line(depth, style, &format!("{sign} {path}: |"));
                text.lines().for_each(|line| self.line(depth, style, &format!("{sign}   {line}")));
            }
            other => self.line(depth, style, &format!("{sign} {path}: {other}")),
        }
    }
}

pub(super) fn text(report: &Report) -> String {
    let (mut page, plain, bold) = (Page::default(), Style::new(), Style::new().bold());
    for change in &report.changes {
        page.change(0, change, &format!("{}/{}", change.namespace, change.name));
    }
    for cluster in &report.clusters {
        page.0.push('\n');
        page.line(0, &bold, &format!("Cluster {}/{}", cluster.namespace, cluster.name));
        cluster.changes.iter().for_each(|change| page.change(1, change, &change.name));
        cluster
            .rollouts
            .iter()
            .for_each(|rollout| page.line(1, &bold, &format!("! {}", rollout_line(rollout))));
        cluster.notes.iter().for_each(|note| page.line(1, &plain, &format!("Note: {note}")));
        if let Some(error) = &cluster.error {
            page.line(1, &Style::new().red().bold(), &format!("Error: {error}"));
        }
    }
    if !page.0.is_empty() {
        page.0.push('\n');
    }
    report
        .warnings
        .iter()
        .for_each(|warning| page.line(0, &Style::new().yellow(), &format!("Warning: {warning}")));
    page.line(0, &bold, &total(report));
    page.0
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn verb(effect: Effect) -> &'static str {
    match effect {
        Effect::Replaced => "replaced",
        Effect::UpdatedInPlace => "updated in place",
        Effect::Deleted => "deleted",
        Effect::Outdated => "outdated, but left until deleted or unpaused",
        Effect::UpToProvider => "left for the provider to replace or keep",
    }
}

fn rollout_line(rollout: &Rollout) -> String {
    let reasons = Vec::from_iter(rollout.reasons.iter().map(String::as_str)).join(", ");
    let steps = match rollout.versions.as_slice() {
        [] => String::new(),
        versions => format!(" {} times, at {}", versions.len(), versions.join(", ")),
    };
    format!(
        "{} {}: {} {}{steps} ({reasons})",
        rollout.kind,
        rollout.name,
        counted(rollout.count, "Machine"),
        verb(rollout.effect)
    )
}

fn total(report: &Report) -> String {
    let totals = &report.totals;
    if !report.has_changes() {
        return "No changes.".to_owned();
    }
    let Some(replaced) = totals.replaced else {
        return format!("No total: {} could not be foreseen.", counted(totals.errors, "cluster"));
    };
    let mut parts = vec![format!("{} replaced", counted(replaced, "Machine"))];
    let others = [
        (totals.updated_in_place, Effect::UpdatedInPlace),
        (totals.deleted, Effect::Deleted),
        (totals.outdated, Effect::Outdated),
        (totals.up_to_provider, Effect::UpToProvider),
    ];
    for (count, effect) in others {
        parts.extend(count.filter(|count| *count > 0).map(|count| format!("{count} {}", verb(effect))));
    }
    format!("Total, in {}: {}.", counted(totals.clusters, "cluster"), parts.join("; "))
}
