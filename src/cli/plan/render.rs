//! Prints the report of `capstan plan` as text, in colour on a terminal.

use console::Style;
use serde_json::Value;

use super::grouping;
use super::report::{Action, Change, Effect, Forecast, Report, Rollout};
use crate::cli::text::{counted, sanitize};

/// How many of the other objects that change in the same way are named.
const MAX_NAMED: usize = 10;

#[derive(Default)]
pub(super) struct Line {
    pub depth: usize,
    pub sign: Option<char>,
    pub text: String,
    style: Style,
}

#[derive(Default)]
struct Page(Vec<Line>);

impl Page {
    fn line(&mut self, depth: usize, style: Style, sign: Option<char>, text: impl Into<String>) {
        self.0.push(Line { depth, sign, text: text.into(), style });
    }

    fn gap(&mut self) {
        if !self.0.is_empty() {
            self.0.push(Line::default());
        }
    }

    fn change(&mut self, depth: usize, change: &Change, name: &str) {
        let (sign, style) = match change.action {
            Action::Create => ('+', Style::new().green()),
            Action::Update => ('~', Style::new().yellow()),
            Action::Replace => ('±', Style::new().yellow()),
            Action::Delete => ('-', Style::new().red()),
        };
        let replaced = change.replaces.as_ref().map(|old| format!(", in place of {old}")).unwrap_or_default();
        self.line(depth, style.bold(), Some(sign), format!("{} {name}{replaced}", change.kind));
        for field in &change.fields {
            self.value(depth + 2, &Style::new().red(), '-', &field.path, &field.before);
            self.value(depth + 2, &Style::new().green(), '+', &field.path, &field.after);
        }
    }

    fn value(&mut self, depth: usize, style: &Style, sign: char, path: &str, value: &Value) {
        let mut line = |text: String| self.line(depth, style.clone(), Some(sign), text);
        match value {
            Value::Null => {}
            Value::String(text) if text.trim_end().contains('\n') => {
                line(format!("{path}: |"));
                text.lines().for_each(|text| line(format!("  {text}")));
            }
            other => line(format!("{path}: {other}")),
        }
    }

    /// What happens to the Cluster's Machines.
    fn outcome(&mut self, cluster: &Forecast) {
        for rollout in &cluster.rollouts {
            self.line(1, Style::new().bold(), Some('!'), rollout_line(rollout));
        }
        for note in &cluster.notes {
            self.line(1, Style::new(), None, format!("Note: {note}"));
        }
        if let Some(error) = &cluster.error {
            self.line(1, Style::new().red().bold(), None, format!("Error: {error}"));
        }
    }

    /// Names the other objects for which the lines above hold too.
    fn repeats(&mut self, depth: usize, kind: &str, names: &[String]) {
        if !names.is_empty() {
            let (named, rest) = names.split_at(names.len().min(MAX_NAMED));
            let others = counted(names.len(), &format!("other {kind}"));
            let rest = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            self.line(
                depth,
                Style::new().bold(),
                None,
                format!("The same in {others}: {}{rest}", named.join(", ")),
            );
        }
    }
}

fn full_name(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { name.to_owned() } else { format!("{namespace}/{name}") }
}

/// The files' changes, and then each Cluster's. The text has not been sanitized.
pub(super) fn details(report: &Report) -> Vec<Line> {
    let mut page = Page::default();
    for group in grouping::equal_changes(&report.changes) {
        let names: Vec<String> = group.iter().map(|it| full_name(&it.namespace, &it.name)).collect();
        // A change without fields takes one line anyway, and no deletion should hide behind a count.
        if group[0].fields.is_empty() {
            group.iter().zip(&names).for_each(|(change, name)| page.change(0, change, name));
        } else {
            page.change(0, group[0], &names[0]);
            page.repeats(2, &group[0].kind, &names[1..]);
        }
    }
    for with_equal_changes in grouping::equal_forecasts(&report.clusters) {
        let first = with_equal_changes[0][0];
        for (position, group) in with_equal_changes.iter().enumerate() {
            let names: Vec<String> = group.iter().map(|it| full_name(&it.namespace, &it.name)).collect();
            page.gap();
            page.line(0, Style::new().bold(), None, format!("Cluster {}", names[0]));
            if position == 0 {
                first.changes.iter().for_each(|change| page.change(1, change, &change.name));
            } else if !first.changes.is_empty() {
                let first = full_name(&first.namespace, &first.name);
                page.line(1, Style::new(), None, format!("Its objects change as in {first}"));
            }
            page.outcome(group[0]);
            page.repeats(1, "Cluster", &names[1..]);
        }
    }
    page.0
}

pub(super) fn text(report: &Report) -> String {
    let mut page = Page(details(report));
    page.gap();
    for warning in &report.warnings {
        page.line(0, Style::new().yellow(), None, format!("Warning: {warning}"));
    }
    page.line(0, Style::new().bold(), None, total(report));
    if let Some(excess) = report.excess() {
        page.line(0, Style::new().red().bold(), None, excess);
    }
    let print = |Line { depth, sign, text, style }: &Line| {
        let sign = sign.map(|sign| format!("{sign} ")).unwrap_or_default();
        format!("{}{}\n", "  ".repeat(*depth), style.apply_to(sign + &sanitize(text)))
    };
    page.0.iter().map(print).collect()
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

pub(super) fn total(report: &Report) -> String {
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
