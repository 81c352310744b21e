//! The metrics, and their names.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    registry: Registry,
    passes: Family<Labels, Counter>,
    pass_seconds: Family<Labels, Histogram>,
    waits: Family<Labels, Counter>,
    writes: Family<Labels, Counter>,
}

impl Metrics {
    fn new() -> Self {
        let (passes, waits, writes) = (Family::default(), Family::default(), Family::default());
        let pass_seconds: Family<Labels, Histogram> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 9)));
        let mut registry = Registry::default();
        registry.register("controller_runtime_reconcile", "Passes, by how they ended", passes.clone());
        registry.register(
            "controller_runtime_reconcile_time_seconds",
            "Length of a pass",
            pass_seconds.clone(),
        );
        registry.register("capstan_waits", "Passes that ended waiting, by reason", waits.clone());
        registry.register("capstan_writes", "Writes that were planned, by result", writes.clone());
        Self { registry, passes, pass_seconds, waits, writes }
    }

    pub fn count_pass(&self, controller: &str, result: &str, took: Duration) {
        let controller = ("controller", controller.to_owned());
        self.passes.get_or_create(&vec![controller.clone(), ("result", result.to_owned())]).inc();
        self.pass_seconds.get_or_create(&vec![controller]).observe(took.as_secs_f64());
    }

    pub fn count_wait(&self, controller: &str, reason: String) {
        self.waits.get_or_create(&vec![("controller", controller.to_owned()), ("reason", reason)]).inc();
    }

    pub fn count_write(&self, verb: &str, kind: &str, result: &str) {
        let labels = [("verb", verb), ("kind", kind), ("result", result)];
        self.writes.get_or_create(&labels.map(|(name, value)| (name, value.to_owned())).to_vec()).inc();
    }

    pub(super) fn render(&self) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).map(|()| text)
    }
}
