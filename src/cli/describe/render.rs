//! Lays a report out as lines of text. This module does no I/O.

use capstan_api::{Machine, Resource};
use console::Style;

use super::tree::{Blocker, Report, State, TreeNode, group};
use crate::cli::screen::{Layout, Page, Printable};
use crate::cli::table;
use crate::cli::text::{age, clip, sanitize, wrap};

/// Up to this many Machines with the same problem get a row each. More share one row.
const MAX_NAMED: usize = 3;
/// The most rows for the unhealthy Machines of one parent, and also for its healthy Machines.
const MAX_MACHINE_ROWS: usize = 8;
const MAX_BLOCKERS: usize = 5;
const MAX_MESSAGE_LINES: usize = 8;
const MAX_NAME_CELLS: usize = 90;
const MAX_OTHER_CELLS: usize = 40;
const HEADINGS: [&str; 6] = ["NAME", "STATE", "READY", "VERSION", "FOR", "REASON"];

type Row = [String; HEADINGS.len()];

impl Printable for Report {
    fn page(&self, layout: Layout) -> Page {
        let mut rows: Vec<Row> = Vec::new();
        layout.add_rows(&[&self.cluster], "", "", &mut rows);
        Page { rows: table::lines(HEADINGS, &rows), summary: layout.summary(&self.blocking) }
    }
}

impl Layout {
    /// Adds one row for `nodes`, which look alike, and then the rows of their children.
    fn add_rows(self, nodes: &[&TreeNode], branch: &str, indent: &str, rows: &mut Vec<Row>) {
        let Some(node) = nodes.first() else { return };
        let name = match nodes.len() {
            1 if node.name.is_empty() => format!("{}s", node.kind),
            1 => format!("{}/{}", node.kind, node.name),
            count => format!("{count} {}s", node.kind),
        };
        let since = nodes.iter().filter_map(|node| Some(node.explanation.since.as_ref()?.0)).min();
        let notes = [(node.paused, ", paused"), (node.stale, ", stale")];
        let notes: String = notes.iter().filter_map(|(applies, note)| applies.then_some(*note)).collect();
        let cell = |text: &str| clip(&sanitize(text), MAX_OTHER_CELLS);
        let cells = [
            clip(&format!("{branch}{}", sanitize(&name)), MAX_NAME_CELLS),
            self.paint(&colour(node), &format!("{:?}{notes}", node.state)),
            node.replicas.map(|count| format!("{}/{}", count.ready, count.desired)).unwrap_or_default(),
            cell(node.version.as_deref().unwrap_or_default()),
            since.map(|since| age(since, self.now)).unwrap_or_default(),
            cell(&node.explanation.reason),
        ];
        rows.push(cells);

        let (groups, left_out) = child_rows(nodes);
        for (index, group) in groups.iter().enumerate() {
            let is_last = index + 1 == groups.len() && left_out == 0;
            let (branch, below) = if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            self.add_rows(group, &format!("{indent}{branch}"), &format!("{indent}{below}"), rows);
        }
        if left_out > 0 {
            let mut cells: [String; HEADINGS.len()] = Default::default();
            cells[0] = format!("{indent}└─ and {left_out} more");
            rows.push(cells);
        }
    }

    /// Aligns the rows in columns. A column that is empty in every row is left out.
    fn summary(self, blocking: &[Blocker]) -> Vec<String> {
        if blocking.is_empty() {
            return vec![String::new(), self.paint(&Style::new().green(), "Nothing is blocking.")];
        }
        let space = self.columns.saturating_sub(4).max(20);
        let mut lines = vec![String::new(), self.paint(&Style::new().red().bold(), "Blocking:")];
        for blocker in blocking.iter().take(MAX_BLOCKERS) {
            let title = wrap(&self.title(blocker), space);
            lines.extend(title.iter().map(|line| format!("  {}", self.paint(&Style::new().bold(), line))));
            let mut message = wrap(&blocker.explanation.message, space);
            if message.len() > MAX_MESSAGE_LINES {
                message.truncate(MAX_MESSAGE_LINES - 1);
                message.push("… (-o json has the rest)".to_owned());
            }
            lines.extend(message.iter().map(|line| format!("    {line}")));
        }
        if blocking.len() > MAX_BLOCKERS {
            lines.push(format!("  and {} more (-o json has them all)", blocking.len() - MAX_BLOCKERS));
        }
        lines
    }

    fn title(self, Blocker { kind, names, explanation }: &Blocker) -> String {
        let objects = match names.as_slice() {
            [] => format!("{kind}s"),
            [name] => format!("{kind}/{name}"),
            [name, others @ ..] => format!("{kind}/{name} and {} more", others.len()),
        };
        let duration = explanation.since.as_ref().map(|since| format!(", for {}", age(since.0, self.now)));
        let reason = clip(&sanitize(&explanation.reason), MAX_NAME_CELLS);
        format!("{}: {reason}{}", sanitize(&objects), duration.unwrap_or_default())
    }
}

fn colour(node: &TreeNode) -> Style {
    match node.state {
        State::Ready if !node.paused && !node.stale => Style::new().green(),
        State::NotReady | State::Missing | State::NotInstalled if !node.is_explained => Style::new().red(),
        _ => Style::new().yellow(),
    }
}

/// Groups the children of `parents` into rows. Also returns how many Machines get no row.
fn child_rows<'a>(parents: &[&'a TreeNode]) -> (Vec<Vec<&'a TreeNode>>, usize) {
    let children = parents.iter().flat_map(|parent| &parent.children);
    if parents.len() > 1 {
        return (group(children, |child| row_key(child)), 0);
    }
    let (machines, others): (Vec<&TreeNode>, Vec<&TreeNode>) =
        children.partition(|child| child.kind == Machine::KIND.name);
    let (mut healthy, unhealthy): (Vec<_>, Vec<_>) = group(machines, |machine| row_key(machine))
        .into_iter()
        .partition(|alike| alike.iter().all(|machine| machine.is_healthy()));
    let mut unhealthy: Vec<Vec<&TreeNode>> = (unhealthy.into_iter())
        .flat_map(|alike| match alike.len() {
            ..=MAX_NAMED => alike.into_iter().map(|machine| vec![machine]).collect(),
            _ => vec![alike],
        })
        .collect();
    let cut = |groups: &mut Vec<Vec<&TreeNode>>| {
        groups.drain(groups.len().min(MAX_MACHINE_ROWS)..).flatten().count()
    };
    let left_out = cut(&mut unhealthy) + cut(&mut healthy);
    (others.into_iter().map(|other| vec![other]).chain(unhealthy).chain(healthy).collect(), left_out)
}

/// A key that is equal for nodes whose rows, and whose children's rows, would differ only in names and ages.
fn row_key(node: &TreeNode) -> String {
    let children: Vec<String> = node.children.iter().map(row_key).collect();
    let TreeNode { kind, state, explanation, paused, stale, version, .. } = node;
    format!("{:?}", (kind, state, &explanation.reason, paused, stale, version, children))
}
