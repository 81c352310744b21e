//! Prints reports: once, on each change, or in place on a terminal.

use std::io::{self, IsTerminal, Write};

use capstan_api::{Key, Timestamp};

use super::render::{Layout, Page};
use super::tree::Report;
use crate::cli::output::Format;
use crate::cli::text;

/// The width at which messages wrap when the output is not a terminal.
const COLUMNS: usize = 100;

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

    pub fn show(&mut self, report: &Report) -> io::Result<()> {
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

    /// Draws over the last frame. Does nothing unless this screen redraws in place.
    pub fn refresh(&mut self, report: &Report) -> io::Result<()> {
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

    fn page(&self, report: &Report, now: Timestamp) -> Page {
        let has_colour =
            self.is_terminal && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let columns = terminal_size().map_or(COLUMNS, |(_, columns)| columns);
        Layout { now, has_colour, columns }.page(report)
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
