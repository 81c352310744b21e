//! The message of a Cluster's CertificatesExpiring condition, which the manager writes and `capstan status` reads.

use serde::Serialize;

use crate::Timestamp;

const BEFORE_NAME: &str = "The first certificate to expire is ";
const BEFORE_DATE: &str = ", on ";

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct FirstExpiry {
    /// `ca`, `kubeconfig` or `machines`, as in the metrics.
    pub certificate: String,
    /// The day in UTC. With the exact time, a kubeconfig that is renewed every few minutes would cause as many writes.
    pub date: String,
}

impl FirstExpiry {
    pub fn new(certificate: &str, expiry: Timestamp) -> Self {
        Self { certificate: certificate.to_owned(), date: expiry.strftime("%Y-%m-%d").to_string() }
    }

    pub fn message(&self) -> String {
        format!("{BEFORE_NAME}{}{BEFORE_DATE}{}", self.certificate, self.date)
    }

    pub fn from_message(message: &str) -> Option<Self> {
        let (certificate, date) = message.strip_prefix(BEFORE_NAME)?.split_once(BEFORE_DATE)?;
        Some(Self { certificate: certificate.to_owned(), date: date.to_owned() })
    }
}
