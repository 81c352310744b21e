//! Requests to an HTTPS server that is not an API server.

use http::StatusCode;
use http::header::CONTENT_TYPE;
use hyper::body::Bytes;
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
        let (head, body) = self.send(request, max_bytes).await?.into_parts();
        Ok((head.status, body))
    }

    /// [`Self::post`], for any request. It goes to the base URL's server, whichever its own URL names.
    pub async fn send(
        &self,
        request: http::Request<Bytes>,
        max_bytes: usize,
    ) -> Result<http::Response<Vec<u8>>, ApiError> {
        let client = self.0.lock().client()?;
        let (head, body) = (*client).clone().oneshot(request.map(Into::into)).await?.into_parts();
        Ok(http::Response::from_parts(head, collect(body, max_bytes).await?))
    }
}
