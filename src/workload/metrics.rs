//! What a cluster's keeper has seen, as metrics.

use capstan_api::{Cluster, MetaExt, Timestamp};
use capstan_runtime::telemetry::Scrape;

use crate::WorkloadClusters;

#[derive(Clone, Copy, Default)]
pub(super) struct Readings {
    pub last_probe_passed: Option<bool>,
    pub probes_passed: u32,
    pub probes_failed: u32,
    pub authority_expiry: Option<Timestamp>,
    pub kubeconfig_expiry: Option<Timestamp>,
}

impl Readings {
    pub(super) fn count_probe(&mut self, passed: bool) {
        self.last_probe_passed = Some(passed);
        let count = if passed { &mut self.probes_passed } else { &mut self.probes_failed };
        *count = count.wrapping_add(1);
    }
}

impl WorkloadClusters {
    /// Adds nothing for a cluster that no pass has asked for.
    pub fn measure(&self, cluster: &Cluster, scrape: &mut Scrape) {
        let Some(link) = self.links.lock().get(cluster.metadata.uid()).cloned() else { return };
        let (key, readings, is_up) = (cluster.metadata.key(), *link.readings.lock(), link.access().is_ok());
        let (namespace, name) =
            (("cluster_namespace", key.namespace.as_str()), ("cluster_name", key.name.as_str()));

        scrape
            .gauge("capi_cluster_cache_connection_up", "1 while the cluster can be read")
            .add(&[namespace, name], is_up);
        if let Some(passed) = readings.last_probe_passed {
            scrape
                .gauge("capi_cluster_cache_healthcheck", "1 if the last probe passed")
                .add(&[namespace, name], passed);
            let probes = scrape.counter("capi_cluster_cache_healthchecks", "Probes of the cluster");
            probes.add(&[namespace, name, ("status", "success")], readings.probes_passed);
            probes.add(&[namespace, name, ("status", "error")], readings.probes_failed);
        }
        for (certificate, expiry) in
            [("ca", readings.authority_expiry), ("kubeconfig", readings.kubeconfig_expiry)]
        {
            if let Some(expiry) = expiry {
                scrape
                    .certificate_expiries()
                    .add_time(&[namespace, name, ("certificate", certificate)], expiry);
            }
        }
    }
}
