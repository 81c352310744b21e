//! Log lines on standard error.

use std::io::IsTerminal;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// `verbosity` is on Kubernetes' scale, where 4 means debug.
pub fn start_logging(format: LogFormat, verbosity: u8) {
    let level = if verbosity >= 4 { LevelFilter::DEBUG } else { LevelFilter::INFO };
    // Libraries log as errors what are waits to us, and their debug lines can hold request bodies.
    let registry = tracing_subscriber::registry().with(Targets::new().with_target("capstan", level));
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    match format {
        LogFormat::Text => registry.with(lines.with_ansi(std::io::stderr().is_terminal())).init(),
        LogFormat::Json => registry.with(lines.json().flatten_event(true).with_span_list(false)).init(),
    }
    // A panic's message may quote data, a Secret's included, so only its place is logged.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!(at = panic.location().map(ToString::to_string), "panic");
    }));
}
