//! The metrics that are counted as things happen. docs/reference/metrics.md lists every name, and a test checks that.

use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use capstan_meta::Timestamp;
use lz4_flex::block::DecompressError;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

use super::process;
use super::scrape::{Scrape, Source};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

const SECONDS: [f64; 14] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0];

type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
type Histograms = Family<Labels, Histogram>;

pub struct Metrics {
    registry: Registry,
    sources: Mutex<Vec<Weak<dyn Source>>>,
    reconciles: Counters,
    failures: Counters,
    reconcile_seconds: Histograms,
    waits: Counters,
    queue_adds: Counters,
    queue_retries: Counters,
    queued_seconds: Histograms,
    work_seconds: Histograms,
    writes: Counters,
    disruptions: Counters,
    skipped_applies: Counters,
    sent_applies: Counters,
    requests: Counters,
    extension_requests: Counters,
    extension_seconds: Histograms,
    webhook_requests: Counters,
    webhook_seconds: Histograms,
    webhook_expiry: Mutex<Option<Timestamp>>,
    leases: Family<Labels, Gauge>,
}

impl Metrics {
    fn new() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, names: &[&str], help: &str, metric: M) -> M {
            names.iter().for_each(|name| registry.register(*name, help, metric.clone()));
            metric
        }
        let counters = |to: &mut Registry, names: &[&str], help| add(to, names, help, Counters::default());
        let histograms = |to: &mut Registry, names: &[&str], help| {
            add(to, names, help, Histograms::new_with_constructor(|| Histogram::new(SECONDS)))
        };
        let mut registry = Registry::default();
        let to = &mut registry;
        Self {
            reconciles: counters(
                to,
                &["controller_runtime_reconcile", "capi_reconcile"],
                "Reconciles, by result",
            ),
            failures: counters(to, &["controller_runtime_reconcile_errors"], "Reconciles that failed"),
            reconcile_seconds: histograms(
                to,
                &["controller_runtime_reconcile_time_seconds", "capi_reconcile_time_seconds"],
                "Duration of a reconcile",
            ),
            waits: counters(to, &["capstan_waits"], "Reconciles that ended waiting, by reason"),
            queue_adds: counters(to, &["workqueue_adds"], "Times that an object was queued for a reconcile"),
            queue_retries: counters(to, &["workqueue_retries"], "Reconciles scheduled after a back-off"),
            queued_seconds: histograms(to, &["workqueue_queue_duration_seconds"], "Wait for a worker"),
            work_seconds: histograms(to, &["workqueue_work_duration_seconds"], "Time that a worker was held"),
            writes: counters(to, &["capstan_writes"], "Writes made and skipped"),
            disruptions: counters(to, &["capstan_machine_deletions"], "Machines deleted, by reason"),
            skipped_applies: counters(to, &["capi_ssa_cache_hits"], "Applies skipped as changing nothing"),
            sent_applies: counters(to, &["capi_ssa_cache_misses"], "Applies sent"),
            requests: counters(to, &["rest_client_requests"], "Requests to API servers"),
            extension_requests: counters(to, &["capi_runtime_sdk_requests"], "Calls to Runtime Extensions"),
            extension_seconds: histograms(
                to,
                &["capi_runtime_sdk_request_duration_seconds"],
                "Duration of a call to a Runtime Extension",
            ),
            webhook_requests: counters(to, &["controller_runtime_webhook_requests"], "Admission requests"),
            webhook_seconds: histograms(
                to,
                &["controller_runtime_webhook_latency_seconds"],
                "Time to answer",
            ),
            leases: add(
                to,
                &["leader_election_master_status"],
                "1 while holding the Lease",
                Family::default(),
            ),
            webhook_expiry: Mutex::default(),
            sources: Mutex::default(),
            registry,
        }
    }

    /// Asks `source` at every scrape, for as long as it lives.
    pub fn add_source<S: Source + 'static>(&self, source: &Arc<S>) {
        let source: Weak<S> = Arc::downgrade(source);
        self.sources.lock().push(source);
    }

    /// Starts a controller's counters at zero, so that `rate` sees the first failure.
    pub fn add_controller(&self, controller: &str) {
        for result in ["success", "requeue", "error"] {
            drop(self.reconciles.get_or_create(&labels([("controller", controller), ("result", result)])));
        }
        drop(self.failures.get_or_create(&labels([("controller", controller)])));
        drop(self.queue_retries.get_or_create(&labels(queue_labels(controller))));
    }

    pub fn count_reconcile(&self, controller: &str, result: &str, took: Duration) {
        self.reconciles.get_or_create(&labels([("controller", controller), ("result", result)])).inc();
        let controller = labels([("controller", controller)]);
        self.reconcile_seconds.get_or_create(&controller).observe(took.as_secs_f64());
        if result == "error" {
            self.failures.get_or_create(&controller).inc();
        }
    }

    pub fn count_wait(&self, controller: &str, reason: &str) {
        self.waits.get_or_create(&labels([("controller", controller), ("reason", reason)])).inc();
    }

    pub fn count_queued(&self, controller: &str) {
        self.queue_adds.get_or_create(&labels(queue_labels(controller))).inc();
    }

    pub fn count_retry(&self, controller: &str) {
        self.queue_retries.get_or_create(&labels(queue_labels(controller))).inc();
    }

    pub fn time_queued(&self, controller: &str, took: Duration) {
        self.queued_seconds.get_or_create(&labels(queue_labels(controller))).observe(took.as_secs_f64());
    }

    pub fn time_work(&self, controller: &str, took: Duration) {
        self.work_seconds.get_or_create(&labels(queue_labels(controller))).observe(took.as_secs_f64());
    }

    pub fn count_write(&self, verb: &str, kind: &str, result: &str) {
        self.writes.get_or_create(&labels([("verb", verb), ("kind", kind), ("result", result)])).inc();
    }

    pub fn count_disruptions(&self, controller: &str, reason: &str, count: u64) {
        self.disruptions
            .get_or_create(&labels([("controller", controller), ("reason", reason)]))
            .inc_by(count);
    }

    pub fn count_apply(&self, controller: &str, kind: &str, was_skipped: bool) {
        let labels = labels([("controller", controller), ("kind", kind)]);
        self.skipped_applies.get_or_create(&labels).inc_by(was_skipped.into());
        self.sent_applies.get_or_create(&labels).inc_by((!was_skipped).into());
    }

    /// `code` is `None` when no reply came.
    pub fn count_request(&self, method: &str, code: Option<u16>) {
        let code = code.map_or_else(|| "<error>".to_owned(), |code| code.to_string());
        self.requests.get_or_create(&labels([("code", &code), ("method", method)])).inc();
    }

    /// `target` says what was called, and `result` how the call ended.
    pub fn count_extension_call(
        &self,
        target: [(&'static str, &str); 4],
        result: [(&'static str, &str); 2],
        took: Duration,
    ) {
        self.extension_requests.get_or_create(&[labels(target), labels(result)].concat()).inc();
        self.extension_seconds.get_or_create(&labels(target)).observe(took.as_secs_f64());
    }

    /// `path` must be a registered webhook's path, or a caller could add series without limit. `code` is the HTTP
    /// status.
    pub fn count_webhook(&self, path: &str, code: u16, took: Duration) {
        self.webhook_requests.get_or_create(&labels([("webhook", path), ("code", &code.to_string())])).inc();
        self.webhook_seconds.get_or_create(&labels([("webhook", path)])).observe(took.as_secs_f64());
    }

    /// The expiry time of the certificate that is being served.
    pub fn set_webhook_certificate_expiry(&self, not_after: Timestamp) {
        *self.webhook_expiry.lock() = Some(not_after);
    }

    /// Call it with `false` before the first attempt, so that a standby reports 0.
    pub fn set_leader(&self, lease: &str, is_leader: bool) {
        self.leases.get_or_create(&labels([("name", lease)])).set(is_leader.into());
    }

    /// OpenMetrics text, in pieces. For a large fleet this is too much work for an async thread.
    pub(super) fn render(
        &self,
    ) -> Result<impl Iterator<Item = Result<Vec<u8>, DecompressError>> + use<>, std::fmt::Error> {
        let mut scrape = Scrape::default();
        let version = [("version", env!("CARGO_PKG_VERSION"))];
        scrape.gauge("capstan_build_info", "Always 1").add(&version, 1);
        if let Some(expiry) = *self.webhook_expiry.lock() {
            let name = "capstan_webhook_certificate_expiration_timestamp_seconds";
            scrape.gauge(name, "When the serving certificate expires").add_time(&[], expiry);
        }
        process::measure(&mut scrape);
        let sources: Vec<_> = self.sources.lock().iter().filter_map(Weak::upgrade).collect();
        sources.iter().for_each(|source| source.measure(&mut scrape));
        let mut counters = String::new();
        prometheus_client::encoding::text::encode(&mut counters, &self.registry)?;
        Ok(scrape.into_chunks().chain([Ok(counters.into_bytes())]))
    }
}

/// Dashboards select a queue by either label.
pub fn queue_labels(controller: &str) -> [(&'static str, &str); 2] {
    [("name", controller), ("controller", controller)]
}

fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.map(|(name, value)| (name, value.to_owned())).into()
}
