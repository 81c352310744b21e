//! Lays a report out as lines of text. No I/O.

use capstan_api::{Machine, Resource, Timestamp};
use console::{Style, measure_text_width as width};

use super::tree::{Blocker, Node, Report, State, group};
use crate::cli::text::{age, clip, inert, wrap};

/// Up to this many Machines in the same trouble have a row each.
const MAX_NAMED: usize = 3;
/// For the Machines of one parent.
const MAX_MACHINE_ROWS: usize = 8;
const MAX_BLOCKERS: usize = 5;
const MAX_MESSAGE_LINES: usize = 8;
const MAX_NAME_CELLS: usize = 90;
const MAX_OTHER_CELLS: usize = 40;
const HEADINGS: [&str; 6] = ["NAME", "STATE", "READY", "VERSION", "FOR", "REASON"];

#[derive(Clone, Copy)]
pub struct Layout {
    pub now: Timestamp,
    pub has_colour: bool,
    /// Where messages wrap.
    pub columns: usize,
}

/// Kept apart so that a screen which is too short can cut the tree and keep the verdict.
#[derive(PartialEq, Eq)]
pub struct Page {
    pub tree: Vec<String>,
    pub verdict: Vec<String>,
}

struct Row {
    cells: [String; HEADINGS.len()],
    state: Style,
}

impl Page {
    /// At most `rows` lines.
    pub fn lines(mut self, rows: usize) -> Vec<String> {
        let room = rows.saturating_sub(self.verdict.len()).max(rows / 3).max(1);
        if self.tree.len() > room {
            let hidden = self.tree.split_off(room - 1).len();
            self.tree.push(format!("… {hidden} more rows"));
        }
        self.tree.into_iter().chain(self.verdict).take(rows).collect()
    }
}

impl Layout {
    pub fn page(self, report: &Report) -> Page {
        let mut rows = vec![Row { cells: HEADINGS.map(str::to_owned), state: Style::new() }];
        self.add_rows(&[&report.cluster], "", "", &mut rows);
        Page { tree: self.table(&rows), verdict: self.verdict(&report.blocking) }
    }

    /// One row for `nodes`, which are alike, and then their children's.
    fn add_rows(self, nodes: &[&Node], branch: &str, indent: &str, rows: &mut Vec<Row>) {
        let Some(node) = nodes.first() else { return };
        let name = match nodes.len() {
            1 if node.name.is_empty() => format!("{}s", node.kind),
            1 => format!("{}/{}", node.kind, node.name),
            count => format!("{count} {}s", node.kind),
        };
        let since = nodes.iter().filter_map(|node| Some(node.account.since.as_ref()?.0)).min();
        let notes = [(node.paused, ", paused"), (node.stale, ", stale")];
        let notes: String = notes.iter().filter_map(|(holds, note)| holds.then_some(*note)).collect();
        let cell = |text: &str| clip(&inert(text), MAX_OTHER_CELLS);
        let cells = [
            clip(&format!("{branch}{}", inert(&name)), MAX_NAME_CELLS),
            format!("{:?}{notes}", node.state),
            node.replicas.map(|count| format!("{}/{}", count.ready, count.desired)).unwrap_or_default(),
            cell(node.version.as_deref().unwrap_or_default()),
            since.map(|since| age(since, self.now)).unwrap_or_default(),
            cell(&node.account.reason),
        ];
        rows.push(Row { cells, state: colour(node) });

        let (groups, left_out) = fold(nodes);
        for (index, group) in groups.iter().enumerate() {
            let is_last = index + 1 == groups.len() && left_out == 0;
            let (branch, below) = if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            self.add_rows(group, &format!("{indent}{branch}"), &format!("{indent}{below}"), rows);
        }
        if left_out > 0 {
            let mut cells: [String; HEADINGS.len()] = Default::default();
            cells[0] = format!("{indent}└─ and {left_out} more");
            rows.push(Row { cells, state: Style::new() });
        }
    }

    /// A column that no row fills is left out.
    fn table(self, rows: &[Row]) -> Vec<String> {
        let is_used = |column: &usize| rows.iter().skip(1).any(|row| !row.cells[*column].is_empty());
        let widest =
            |column: usize| rows.iter().map(|row| width(&row.cells[column])).max().unwrap_or_default();
        let columns: Vec<(usize, usize)> =
            (0..HEADINGS.len()).filter(is_used).map(|column| (column, widest(column))).collect();
        let line = |row: &Row| {
            let cells = columns.iter().map(|&(column, cells)| {
                let text = &row.cells[column];
                let painted = if column == 1 { self.paint(&row.state, text) } else { text.clone() };
                painted + &" ".repeat(cells - width(text) + 2)
            });
            cells.collect::<String>().trim_end().to_owned()
        };
        rows.iter().map(line).collect()
    }

    fn verdict(self, blocking: &[Blocker]) -> Vec<String> {
        if blocking.is_empty() {
            return vec![String::new(), self.paint(&Style::new().green(), "Nothing is blocking.")];
        }
        let room = self.columns.saturating_sub(4).max(20);
        let mut lines = vec![String::new(), self.paint(&Style::new().red().bold(), "Blocking:")];
        for blocker in blocking.iter().take(MAX_BLOCKERS) {
            let title = wrap(&self.title(blocker), room);
            lines.extend(title.iter().map(|line| format!("  {}", self.paint(&Style::new().bold(), line))));
            let mut message = wrap(&blocker.account.message, room);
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

    fn title(self, Blocker { kind, names, account }: &Blocker) -> String {
        let objects = match names.as_slice() {
            [] => format!("{kind}s"),
            [name] => format!("{kind}/{name}"),
            [name, others @ ..] => format!("{kind}/{name} and {} more", others.len()),
        };
        let duration = account.since.as_ref().map(|since| format!(", for {}", age(since.0, self.now)));
        let reason = clip(&inert(&account.reason), MAX_NAME_CELLS);
        format!("{}: {reason}{}", inert(&objects), duration.unwrap_or_default())
    }

    fn paint(self, style: &Style, text: &str) -> String {
        if text.is_empty() {
            return String::new();
        }
        style.apply_to(text).force_styling(self.has_colour).to_string()
    }
}

fn colour(node: &Node) -> Style {
    match node.state {
        State::Ready if !node.paused && !node.stale => Style::new().green(),
        State::NotReady | State::Missing | State::NotInstalled if !node.is_explained => Style::new().red(),
        _ => Style::new().yellow(),
    }
}

/// The children of `parents`, a group for each row, and how many Machines get no row.
fn fold<'a>(parents: &[&'a Node]) -> (Vec<Vec<&'a Node>>, usize) {
    let children = parents.iter().flat_map(|parent| &parent.children);
    if parents.len() > 1 {
        return (group(children, |child| likeness(child)), 0);
    }
    let (machines, others): (Vec<&Node>, Vec<&Node>) =
        children.partition(|child| child.kind == Machine::KIND.name);
    let (mut well, troubled): (Vec<_>, Vec<_>) = group(machines, |machine| likeness(machine))
        .into_iter()
        .partition(|alike| alike.iter().all(|machine| machine.is_well()));
    let mut troubled: Vec<Vec<&Node>> = (troubled.into_iter())
        .flat_map(|alike| match alike.len() {
            ..=MAX_NAMED => alike.into_iter().map(|machine| vec![machine]).collect(),
            _ => vec![alike],
        })
        .collect();
    let cut =
        |groups: &mut Vec<Vec<&Node>>| groups.drain(groups.len().min(MAX_MACHINE_ROWS)..).flatten().count();
    let left_out = cut(&mut troubled) + cut(&mut well);
    (others.into_iter().map(|other| vec![other]).chain(troubled).chain(well).collect(), left_out)
}

/// Equal for nodes whose rows, and whose children's, would differ only in names and ages.
fn likeness(node: &Node) -> String {
    let children: Vec<String> = node.children.iter().map(likeness).collect();
    let Node { kind, state, account, paused, stale, version, .. } = node;
    format!("{:?}", (kind, state, &account.reason, paused, stale, version, children))
}
