//! Prints reports: once, on each change, or in place on a terminal.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::time::Duration;

use capstan_api::{Key, Timestamp};
use capstan_runtime::{Cache, View};
use console::Style;
use serde::Serialize;
use tokio::sync::Notify;

use crate::cli::output::Format;
use crate::cli::text;

/// One change usually causes several more in other objects. Waiting this long shows them all in one frame.
const DEBOUNCE: Duration = Duration::from_millis(200);
/// How often a terminal is redrawn to keep the ages current. A redraw makes no request.
const REDRAW_INTERVAL: Duration = Duration::from_secs(1);
/// The width at which messages wrap when the output is not a terminal.
const COLUMNS: usize = 100;

/// A report that can be printed as text or as JSON.
pub trait Printable: Serialize {
    fn page(&self, layout: Layout) -> Page;
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub now: Timestamp,
    pub is_terminal: bool,
    pub has_colour: bool,
    /// The width at which messages wrap.
    pub columns: usize,
}

impl Layout {
    pub fn paint(self, style: &Style, text: &str) -> String {
        if text.is_empty() {
            return String::new();
        }
        style.apply_to(text).force_styling(self.has_colour).to_string()
    }
}

/// A table and its summary. They are separate so that a short terminal can cut the table and still show the summary.
#[derive(PartialEq, Eq)]
pub struct Page {
    pub rows: Vec<String>,
    pub summary: Vec<String>,
}

impl Page {
    /// The page as at most `height` lines.
    pub fn lines(mut self, height: usize) -> Vec<String> {
        let space = height.saturating_sub(self.summary.len()).max(height / 3).max(1);
        if self.rows.len() > space {
            let hidden = self.rows.split_off(space - 1).len();
            self.rows.push(format!("… {hidden} more rows"));
        }
        self.rows.into_iter().chain(self.summary).take(height).collect()
    }
}

/// Tells a watching command that something which it has read has changed.
#[derive(Default)]
pub struct Changes(Arc<Notify>);

impl Changes {
    /// Changes to what is read through the view are reported for as long as the view lives.
    pub fn view(&self, cache: &Cache) -> View {
        let changed = self.0.clone();
        View::new(cache, Arc::new(move || changed.notify_one()))
    }
}

pub struct Screen {
    format: Format,
    is_watching: bool,
    is_terminal: bool,
    /// What was last printed. For text that scrolls, the ages are fixed, so that time alone does not count as a change.
    shown: Vec<String>,
    /// The terminal's rows and columns when the last frame was drawn.
    size: Option<(usize, usize)>,
}

impl Screen {
    pub fn new(format: Format, is_watching: bool) -> Self {
        let is_terminal =
            io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        Self { format, is_watching, is_terminal, shown: Vec::new(), size: None }
    }

    pub fn show(&mut self, report: &impl Printable) -> io::Result<()> {
        if self.redraws() {
            return self.refresh(report);
        }
        let (comparable, lines) = match self.format {
            Format::Json => {
                let json = if self.is_watching {
                    serde_json::to_string(report)
                } else {
                    serde_json::to_string_pretty(report)
                };
                let lines = vec![text::sanitize_json(&json?)];
                (lines.clone(), lines)
            }
            Format::Text => {
                let at = |now| self.page(report, now).lines(usize::MAX);
                let gap = (!self.shown.is_empty()).then(String::new);
                (at(Timestamp::UNIX_EPOCH), gap.into_iter().chain(at(Timestamp::now())).collect())
            }
        };
        if comparable == self.shown {
            return Ok(());
        }
        self.shown = comparable;
        print(&(lines.join("\n") + "\n"))
    }

    /// Keeps the report's ages current until there is a change to show.
    pub async fn refresh_until(&mut self, changes: &Changes, report: &impl Printable) -> io::Result<()> {
        while tokio::time::timeout(REDRAW_INTERVAL, changes.0.notified()).await.is_err() {
            self.refresh(report)?;
        }
        tokio::time::sleep(DEBOUNCE).await;
        Ok(())
    }

    /// Draws over the last frame. Does nothing unless this screen redraws in place.
    fn refresh(&mut self, report: &impl Printable) -> io::Result<()> {
        if !self.redraws() {
            return Ok(());
        }
        // The cursor can be moved back to the start of the frame only if no line wraps and nothing scrolls off the top.
        let size = terminal_size();
        let (rows, columns) = size.unwrap_or((24, 80));
        let lines = self.page(report, Timestamp::now()).lines(rows.saturating_sub(1).max(1));
        let lines: Vec<String> = lines.iter().map(|line| text::clip(line, columns)).collect();
        let rewind = match self.shown.len() {
            0 => String::new(),
            // A resized terminal reflows its contents, so start again from the top.
            _ if size != self.size => "\x1b[H".to_owned(),
            _ if lines == self.shown => return Ok(()),
            count => format!("\r\x1b[{count}A"),
        };
        let frame: String = lines.iter().map(|line| format!("\x1b[2K{line}\n")).collect();
        (self.shown, self.size) = (lines, size);
        print(&format!("{rewind}{frame}\x1b[J"))
    }

    pub fn show_gone(&self, key: &Key) -> io::Result<()> {
        let lead = match self.format {
            Format::Json => return Ok(()),
            Format::Text if self.redraws() => format!("\r\x1b[{}A\x1b[J", self.shown.len()),
            Format::Text => "\n".to_owned(),
        };
        print(&format!("{lead}Cluster {} is gone.\n", text::sanitize(&key.name)))
    }

    fn redraws(&self) -> bool {
        self.is_watching && self.is_terminal && self.format == Format::Text
    }

    fn page(&self, report: &impl Printable, now: Timestamp) -> Page {
        let has_colour =
            self.is_terminal && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let columns = terminal_size().map_or(COLUMNS, |(_, columns)| columns);
        report.page(Layout { now, is_terminal: self.is_terminal, has_colour, columns })
    }
}

/// Rows and columns.
fn terminal_size() -> Option<(usize, usize)> {
    console::Term::stdout().size_checked().map(|(rows, columns)| (rows.into(), columns.into()))
}

fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}
