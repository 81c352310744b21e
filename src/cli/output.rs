//! The choices of `--output`, and how a report is printed in them.

use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;

use crate::cli::text;

/// The exit code for an error.
pub const FAILED: u8 = 2;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    /// Prints the report and returns the exit code that `code` gives for it. If the report could not be made or
    /// printed, prints the error and returns [`FAILED`].
    pub fn print_report<R: Serialize>(
        self,
        report: anyhow::Result<R>,
        render: fn(&R) -> String,
        code: impl Fn(&R) -> u8,
    ) -> ExitCode {
        let shown = report.and_then(|report| {
            let output = match self {
                Self::Text => render(&report),
                Self::Json => text::sanitize_json(&serde_json::to_string_pretty(&report)?) + "\n",
            };
            match io::stdout().write_all(output.as_bytes()) {
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
                _ => Ok(code(&report)),
            }
        });
        ExitCode::from(shown.unwrap_or_else(|error| {
            eprintln!("error: {}", text::sanitize(&format!("{error:#}")));
            FAILED
        }))
    }
}
