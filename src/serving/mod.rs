//! HTTPS: the listener that the webhooks use, and `/metrics` behind Kubernetes' access control.

mod access;
mod listener;
mod metrics;
mod tls;

pub use listener::Https;
pub use metrics::serve_metrics;
pub use tls::{Identity, TlsVersion};
