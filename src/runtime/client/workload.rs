//! The extra state of a client for a workload cluster, whose credentials expire, and which may stop answering at any
//! time.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::Instant;

use super::{ApiClient, ApiError};
use crate::permits;

/// Over HTTP/1.1 each request takes a socket. This limit also keeps queued requests out of the rate limiter, which
/// cannot give back the time that a cancelled request has reserved.
const MAX_REQUESTS_IN_FLIGHT: usize = 16;

/// Where a server's credentials come from.
pub trait Credentials: Send + Sync {
    /// Calls [`ApiClient::reconfigure`] if there are newer credentials. They must be read after `refused_at`, because
    /// an earlier read may have missed them.
    fn renew<'a>(&'a self, client: &'a ApiClient, refused_at: Instant) -> BoxFuture<'a, ()>;
}

pub struct WorkloadTransport {
    pub(crate) credentials: Arc<dyn Credentials>,
    /// The longest that one watch request lasts. Its ending on time proves that its connection is alive.
    pub(crate) watch_timeout: Duration,
    in_flight: Semaphore,
    is_disconnected: watch::Sender<bool>,
    probe_request: Notify,
}

impl WorkloadTransport {
    pub fn new(credentials: Arc<dyn Credentials>, watch_timeout: Duration) -> Self {
        Self {
            credentials,
            watch_timeout,
            in_flight: Semaphore::new(MAX_REQUESTS_IN_FLIGHT),
            is_disconnected: watch::Sender::new(false),
            probe_request: Notify::new(),
        }
    }

    /// Asks for an early probe.
    pub fn request_probe(&self) {
        self.probe_request.notify_one();
    }

    /// Completes when a probe has been requested.
    pub async fn probe_requested(&self) {
        self.probe_request.notified().await;
    }

    pub(crate) fn set_disconnected(&self, is_disconnected: bool) {
        self.is_disconnected
            .send_if_modified(|current| std::mem::replace(current, is_disconnected) != is_disconnected);
    }

    pub(crate) fn is_disconnected(&self) -> bool {
        *self.is_disconnected.borrow()
    }

    pub(crate) async fn reconnected(&self) {
        _ = self.is_disconnected.subscribe().wait_for(|is_disconnected| !is_disconnected).await;
    }

    /// Cancels `work` as soon as the client is disconnected, however briefly.
    pub(crate) async fn unless_disconnected<T>(&self, work: impl Future<Output = T>) -> Result<T, ApiError> {
        let mut is_disconnected = self.is_disconnected.subscribe();
        if *is_disconnected.borrow_and_update() {
            return Err(ApiError::Disconnected);
        }
        tokio::select! {
            biased;
            _ = is_disconnected.changed() => Err(ApiError::Disconnected),
            result = work => Ok(result),
        }
    }

    /// Runs one request within the limit on requests in flight. Asks for a probe if the request's failure may be an
    /// outage.
    pub(crate) async fn admit<T>(
        &self,
        request: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let _waiting = permits::wait_for_workload();
        let when_admitted = async {
            let _permit = self.in_flight.acquire().await;
            request.await
        };
        let result = self.unless_disconnected(when_admitted).await?;
        if result.as_ref().is_err_and(ApiError::may_be_outage) {
            self.request_probe();
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures::FutureExt;
    use futures::future::{join_all, pending};

    use super::*;

    struct Fixed;

    impl Credentials for Fixed {
        fn renew<'a>(&'a self, _: &'a ApiClient, _: Instant) -> BoxFuture<'a, ()> {
            Box::pin(async {})
        }
    }

    fn workload() -> WorkloadTransport {
        WorkloadTransport::new(Arc::new(Fixed), Duration::from_secs(25))
    }

    #[tokio::test]
    async fn the_briefest_disconnect_ends_the_requests_in_flight_and_those_that_wait_for_them() {
        let (workload, started) = (workload(), AtomicUsize::new(0));
        let hang = || async {
            started.fetch_add(1, Ordering::Relaxed);
            pending::<Result<(), ApiError>>().await
        };
        let mut requests = Box::pin(join_all((0..25).map(|_| workload.admit(hang()))));
        assert!((&mut requests).now_or_never().is_none());
        workload.set_disconnected(true);
        assert!(matches!(workload.admit(hang()).await, Err(ApiError::Disconnected)));
        workload.set_disconnected(false);
        assert!(requests.await.iter().all(|result| matches!(result, Err(ApiError::Disconnected))));
        assert_eq!(started.load(Ordering::Relaxed), MAX_REQUESTS_IN_FLIGHT);
    }

    #[tokio::test]
    async fn only_a_failure_that_may_be_an_outage_asks_for_a_probe() {
        for (code, expected) in [(401, true), (404, false), (409, false), (429, true), (500, true)] {
            let workload = workload();
            let refusal = ApiError::refusal(code, &serde_json::Value::Null);
            workload.admit(async { Err::<(), _>(refusal) }).await.unwrap_err();
            assert_eq!(workload.probe_requested().now_or_never().is_some(), expected, "{code}");
        }
    }
}
