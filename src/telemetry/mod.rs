//! Logs, metrics and health endpoints.

mod critical;
mod endpoints;
mod logs;
mod metrics;
mod process;
mod repeats;
mod scrape;

pub use critical::critical;
pub use endpoints::{ListenAddress, listen, metrics_routes, serve_health, serve_metrics};
pub use logs::{LogFormat, start_logging};
pub use metrics::{METRICS, queue_labels};
pub use repeats::gist;
pub use scrape::{Label, Scrape, Source};
