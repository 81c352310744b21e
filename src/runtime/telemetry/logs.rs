//! Log lines on standard error.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::{Level, Metadata, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use super::critical;
use super::repeats::{RepeatFilter, SwitchedFilter};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

static IS_DEBUG: AtomicBool = AtomicBool::new(false);

/// `verbosity` is on Kubernetes' scale, where 4 means debug. At debug level, repeated lines are not suppressed.
pub fn set_verbosity(verbosity: u8) {
    IS_DEBUG.store(verbosity >= 4, Ordering::Relaxed);
    tracing::callsite::rebuild_interest_cache();
}

pub fn start_logging(format: LogFormat, verbosity: u8) {
    set_verbosity(verbosity);
    let repeats = RepeatFilter::default();
    tokio::spawn(critical("log summaries", repeats.clone().summarize_for_ever()));
    subscriber(format, &IS_DEBUG, repeats, io::stderr().is_terminal(), io::stderr).init();
    // A panic's message may quote data, a Secret's included, so only its location is logged.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!(at = panic.location().map(ToString::to_string), "panic");
    }));
}

fn subscriber<W: Write + 'static>(
    format: LogFormat,
    is_debug: &'static AtomicBool,
    repeats: RepeatFilter,
    has_colour: bool,
    output: impl Fn() -> W + Send + Sync + 'static,
) -> impl Subscriber + Send + Sync {
    let is_logged = |line: &Metadata<'_>| {
        let level = if is_debug.load(Ordering::Relaxed) { Level::DEBUG } else { Level::INFO };
        line.target().starts_with("capstan") && *line.level() <= level
    };
    let lines = tracing_subscriber::fmt::layer().with_writer(move || OneLine(output())).with_target(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(has_colour).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry()
        .with(lines)
        .with(SwitchedFilter { filter: repeats, is_off: is_debug })
        // Only Capstan's own lines are logged. Libraries log errors for what Capstan treats as waits, and their debug
        // lines can contain request bodies.
        .with(filter_fn(is_logged).with_max_level_hint(Level::DEBUG))
}

/// Escapes line breaks, so that text from a user or a server cannot split an entry. Each write must be one whole entry.
struct OneLine<W>(W);

impl<W: Write> Write for OneLine<W> {
    fn write(&mut self, entry: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(entry).trim_end().replace('\n', "\\n").replace('\r', "\\r");
        self.0.write_all((line + "\n").as_bytes()).map(|()| entry.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logged(format: LogFormat, is_debug: bool, act: impl FnOnce(&RepeatFilter)) -> Vec<String> {
        let (file, repeats) = (tempfile::NamedTempFile::new().unwrap(), RepeatFilter::default());
        let output = file.reopen().unwrap();
        let subscriber =
            subscriber(format, Box::leak(Box::new(is_debug.into())), repeats.clone(), false, move || {
                output.try_clone().unwrap()
            });
        tracing::subscriber::with_default(subscriber, || act(&repeats));
        std::fs::read_to_string(file).unwrap().lines().map(str::to_owned).collect()
    }

    fn fail(error: &str) {
        tracing::error!(%error, "failed");
    }

    fn fail_a_thousand() {
        (0..1000).for_each(|n| fail(&format!("patch Machine m-{n}: machines \"m-{n}\" is forbidden")));
    }

    #[test]
    fn an_entry_is_one_line_and_names_its_reconcile() {
        for format in [LogFormat::Text, LogFormat::Json] {
            let lines = logged(format, false, |_| {
                tracing::info_span!("reconcile", reconcileID = "f00d").in_scope(|| fail("a\r\nERROR b"));
            });
            assert!(
                matches!(&lines[..], [line] if line.contains("f00d") && line.contains(r"a\r\nERROR b")),
                "{lines:?}"
            );
        }
    }

    #[test]
    fn a_repeating_cause_is_counted_and_hides_no_other() {
        let lines = logged(LogFormat::Json, false, |repeats| {
            fail_a_thousand();
            fail("patch Machine m-1: the disk is full");
            repeats.summarize();
            fail_a_thousand();
        });
        assert_eq!(lines.len(), 5 + 1 + 1 + 5, "{lines:#?}");
        assert!(lines[5].contains("the disk is full"));
        assert!(lines[6].contains(r#""count":995"#) && lines[6].contains("m-999"), "{}", lines[6]);
        assert_eq!(logged(LogFormat::Json, true, |_| fail_a_thousand()).len(), 1000);
    }

    #[test]
    fn causes_that_all_differ_are_limited_too() {
        let lines = logged(LogFormat::Text, false, |_| (1..1000).for_each(|n| fail(&"a".repeat(n))));
        assert_eq!(lines.len(), 20 + 5);
    }
}
