//! Logs, metrics and health endpoints.

mod critical;
mod endpoints;
mod logs;
mod metrics;
mod process;
mod repeats;
mod scrape;

pub use self::critical::critical;
pub use self::endpoints::{ListenAddress, listen, metrics_routes, serve_health, serve_metrics};
pub use self::logs::{LogFormat, set_verbosity, start_logging};
pub use self::metrics::{METRICS, queue_labels};
pub use self::repeats::error_signature;
pub use self::scrape::{Label, Scrape, Source};
