//! Progress on standard error: a spinner on a terminal, and a line for each change anywhere else.

use std::io::{self, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

#[derive(Default)]
pub(super) struct Progress {
    current: Option<ProgressBar>,
}

impl Progress {
    /// Marks the current step as done, and begins the next.
    pub fn step(&mut self, title: impl Into<String>) {
        self.finish();
        let title = title.into();
        let bar = ProgressBar::new_spinner().with_style(style("{spinner:.cyan} {prefix}  {wide_msg:.dim}"));
        if bar.is_hidden() {
            say(&title);
        }
        bar.set_prefix(title);
        bar.enable_steady_tick(Duration::from_millis(100));
        self.current = Some(bar);
    }

    /// Says what the current step is waiting for.
    pub fn detail(&self, detail: String) {
        let Some(bar) = self.current.as_ref().filter(|bar| bar.message() != detail) else { return };
        if bar.is_hidden() {
            say(&format!("  {detail}"));
        }
        bar.set_message(detail);
    }

    pub fn finish(&mut self) {
        if let Some(bar) = self.current.take() {
            bar.set_style(style("✓ {prefix}  {elapsed:.dim}"));
            bar.finish();
            // indicatif leaves the cursor at the end of its line.
            if !bar.is_hidden() {
                say("");
            }
        }
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner())
}

/// Prints a line and ignores errors. `eprintln!` would panic on a closed pipe, which would skip the clean-up.
fn say(line: &str) {
    writeln!(io::stderr(), "{line}").ok();
}
