//! The choices of `--output`, and how a report is printed in them.

use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;

use crate::cli::text;

pub const FAILED: u8 = 2;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    /// `code` gives the exit code of a report that could be made and printed.
    pub fn deliver<R: Serialize>(
        self,
        report: anyhow::Result<R>,
        render: fn(&R) -> String,
        code: fn(&R) -> u8,
    ) -> ExitCode {
        let shown = report.and_then(|report| {
            let output = match self {
                Self::Text => render(&report),
                Self::Json => text::inert_json(&serde_json::to_string_pretty(&report)?) + "\n",
            };
            match io::stdout().write_all(output.as_bytes()) {
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
                _ => Ok(code(&report)),
            }
        });
        ExitCode::from(shown.unwrap_or_else(|error| {
            eprintln!("error: {}", text::inert(&format!("{error:#}")));
            FAILED
        }))
    }
}
