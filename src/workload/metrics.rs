//! Metrics for each workload cluster's connection: probe results and certificate expiry.

use capstan_api::{Cluster, MetaExt, Timestamp};
use capstan_runtime::telemetry::Scrape;

use crate::WorkloadClusters;
use capstan_runtime::View;

#[derive(Clone, Copy, Default)]
pub(super) struct ConnectionMetrics {
    pub last_probe_succeeded: Option<bool>,
    pub probes_succeeded: u32,
    pub probes_failed: u32,
    pub expiries: CertificateExpiries,
}

/// When the certificates in a cluster's Secrets expire. A field is `None` if there is no such certificate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CertificateExpiries {
    pub authority: Option<Timestamp>,
    pub kubeconfig: Option<Timestamp>,
}

impl ConnectionMetrics {
    pub(super) fn count_probe(&mut self, succeeded: bool) {
        self.last_probe_succeeded = Some(succeeded);
        let count = if succeeded { &mut self.probes_succeeded } else { &mut self.probes_failed };
        *count = count.wrapping_add(1);
    }
}

impl WorkloadClusters {
    /// `None` until the cluster's Secrets have been read. A change triggers another reconcile.
    pub fn certificate_expiries(&self, view: &View, cluster: &Cluster) -> Option<CertificateExpiries> {
        let accessor = self.accessor(cluster);
        view.subscribe(&accessor.certificate_subscribers);
        *accessor.certificate_expiries.lock()
    }

    /// Adds the cluster's metrics to `scrape`. A cluster that no reconcile has connected to has none.
    pub fn measure(&self, cluster: &Cluster, scrape: &mut Scrape) {
        let Some(accessor) = self.accessors.lock().get(cluster.metadata.uid()).cloned() else { return };
        let (key, metrics, is_up) =
            (cluster.metadata.key(), *accessor.metrics.lock(), accessor.access().is_ok());
        let (namespace, name) =
            (("cluster_namespace", key.namespace.as_str()), ("cluster_name", key.name.as_str()));

        scrape
            .gauge("capi_cluster_cache_connection_up", "1 while the cluster can be read")
            .add(&[namespace, name], is_up);
        if let Some(succeeded) = metrics.last_probe_succeeded {
            scrape
                .gauge("capi_cluster_cache_healthcheck", "1 if the last probe passed")
                .add(&[namespace, name], succeeded);
            let probes = scrape.counter("capi_cluster_cache_healthchecks", "Probes of the cluster");
            probes.add(&[namespace, name, ("status", "success")], metrics.probes_succeeded);
            probes.add(&[namespace, name, ("status", "error")], metrics.probes_failed);
        }
        for (certificate, expiry) in
            [("ca", metrics.expiries.authority), ("kubeconfig", metrics.expiries.kubeconfig)]
        {
            if let Some(expiry) = expiry {
                scrape
                    .certificate_expiries()
                    .add_time(&[namespace, name, ("certificate", certificate)], expiry);
            }
        }
    }
}
