//! Requests to an HTTPS server that is not an API server.

use http::StatusCode;
use http::header::CONTENT_TYPE;
use parking_lot::Mutex;
use tower::ServiceExt;

use super::dialer::{Dialer, Protocol};
use super::{ApiError, JSON, collect};

/// It follows no redirect and repeats no request. The caller sets the time limit.
pub struct HttpsClient(Mutex<Dialer>);

impl HttpsClient {
    /// `config` has the base URL, the certificate authority, the client certificate and the proxy.
    pub fn new(config: kube::Config) -> Result<Self, ApiError> {
        Ok(Self(Mutex::new(Dialer::new(config, Protocol::Http1)?)))
    }

    /// Sends JSON to `path` below the base URL. Fails with [`ApiError::TooLarge`] as soon as the reply is longer than
    /// `max_bytes`.
    pub async fn post(
        &self,
        path: &str,
        body: Vec<u8>,
        max_bytes: usize,
    ) -> Result<(StatusCode, Vec<u8>), ApiError> {
        let request = http::Request::post(path).header(CONTENT_TYPE, JSON).body(body.into())?;
        let client = self.0.lock().client()?;
        let reply = (*client).clone().oneshot(request).await?;
        Ok((reply.status(), collect(reply.into_body(), max_bytes).await?))
    }
}
