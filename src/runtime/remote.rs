//! What sets a workload cluster's API server apart: its credentials run out, and it may stop answering at any time.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::Instant;

use super::server::{ApiError, Server};
use super::worker;

/// Over HTTP/1.1 each takes a socket. It also keeps the queue out of the rate limiter, which cannot take a turn back.
const MAX_REQUESTS_IN_FLIGHT: usize = 16;

/// Where a server's credentials come from.
pub trait Credentials: Send + Sync {
    /// Calls [`Server::reconfigure`] if there are newer ones. Only a look after `refused_at` can tell.
    fn renew<'a>(&'a self, server: &'a Server, refused_at: Instant) -> BoxFuture<'a, ()>;
}

pub struct Remote {
    pub(super) credentials: Arc<dyn Credentials>,
    /// The longest that one watch request lasts. Its punctual end is the proof that its connection is alive.
    pub(super) watch_term: Duration,
    lanes: Semaphore,
    is_cut_off: watch::Sender<bool>,
    doubt: Notify,
}

impl Remote {
    pub fn new(credentials: Arc<dyn Credentials>, watch_term: Duration) -> Self {
        Self {
            credentials,
            watch_term,
            lanes: Semaphore::new(MAX_REQUESTS_IN_FLIGHT),
            is_cut_off: watch::Sender::new(false),
            doubt: Notify::new(),
        }
    }

    /// Asks for an early probe.
    pub fn doubt(&self) {
        self.doubt.notify_one();
    }

    pub async fn doubted(&self) {
        self.doubt.notified().await;
    }

    pub(super) fn set_cut_off(&self, is_cut_off: bool) {
        self.is_cut_off.send_if_modified(|held| std::mem::replace(held, is_cut_off) != is_cut_off);
    }

    pub(super) fn is_cut_off(&self) -> bool {
        *self.is_cut_off.borrow()
    }

    pub(super) async fn restored(&self) {
        _ = self.is_cut_off.subscribe().wait_for(|is_cut_off| !is_cut_off).await;
    }

    /// Drops `work` as soon as the server is cut off, however briefly.
    pub(super) async fn unless_cut_off<T>(&self, work: impl Future<Output = T>) -> Result<T, ApiError> {
        let mut is_cut_off = self.is_cut_off.subscribe();
        if *is_cut_off.borrow_and_update() {
            return Err(ApiError::CutOff);
        }
        tokio::select! {
            biased;
            _ = is_cut_off.changed() => Err(ApiError::CutOff),
            result = work => Ok(result),
        }
    }

    /// Runs one request in its turn.
    pub(super) async fn admit<T>(
        &self,
        request: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let _waiting = worker::wait_for_workload();
        let in_turn = async {
            let _lane = self.lanes.acquire().await;
            request.await
        };
        let result = self.unless_cut_off(in_turn).await?;
        if result.as_ref().is_err_and(ApiError::may_be_outage) {
            self.doubt();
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
        fn renew<'a>(&'a self, _: &'a Server, _: Instant) -> BoxFuture<'a, ()> {
            Box::pin(async {})
        }
    }

    fn remote() -> Remote {
        Remote::new(Arc::new(Fixed), Duration::from_secs(25))
    }

    #[tokio::test]
    async fn the_briefest_cut_ends_the_requests_in_flight_and_those_that_wait_for_them() {
        let (remote, started) = (remote(), AtomicUsize::new(0));
        let hang = || async {
            started.fetch_add(1, Ordering::Relaxed);
            pending::<Result<(), ApiError>>().await
        };
        let mut requests = Box::pin(join_all((0..25).map(|_| remote.admit(hang()))));
        assert!((&mut requests).now_or_never().is_none());
        remote.set_cut_off(true);
        assert!(matches!(remote.admit(hang()).await, Err(ApiError::CutOff)));
        remote.set_cut_off(false);
        assert!(requests.await.iter().all(|result| matches!(result, Err(ApiError::CutOff))));
        assert_eq!(started.load(Ordering::Relaxed), MAX_REQUESTS_IN_FLIGHT);
    }

    #[tokio::test]
    async fn only_a_failure_that_may_be_an_outage_asks_for_a_probe() {
        for (code, expected) in [(401, true), (404, false), (409, false), (429, true), (500, true)] {
            let remote = remote();
            let refusal = ApiError::refusal(code, &serde_json::Value::Null);
            remote.admit(async { Err::<(), _>(refusal) }).await.unwrap_err();
            assert_eq!(remote.doubted().now_or_never().is_some(), expected, "{code}");
        }
    }
}
