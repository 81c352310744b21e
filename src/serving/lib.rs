//! HTTPS: the listener that the webhooks use, and `/metrics` behind Kubernetes' access control.

mod access;
mod listener;
mod metrics;
mod tls;

pub use self::listener::Https;
pub use self::metrics::serve_metrics;
pub use self::tls::{ServerCertificate, TlsVersion};
