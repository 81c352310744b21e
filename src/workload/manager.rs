//! The background task that manages one workload cluster's connection. It watches the Cluster and its kubeconfig
//! Secret, and runs a [`Prober`] for the endpoint in that kubeconfig.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::names::secret;
use capstan_api::pki::{self, SecretPurpose};
use capstan_api::{Cluster, Key, MetaExt};
use capstan_runtime::{ApiClient, Backoff, Cache, Rate, ReconcileError, View, WorkloadTransport};
use futures::FutureExt;
use futures::future::{BoxFuture, pending};
use k8s_openapi::api::core::v1::Secret;
use tokio::sync::{Notify, Semaphore};

use crate::accessor::{self, ClusterAccessor};
use crate::credentials::{KubeconfigChange, KubeconfigCredentials, MALFORMED, kubeconfig_in};
use crate::kubeconfig::{self, ParsedKubeconfig, REQUEST_TIME_LIMIT};
use crate::prober::Prober;
use crate::{Cause, InClusterEndpoint, Outage, WorkloadClusters};

/// The lower limit for how long one watch request lasts. The API server sends a bookmark two seconds before a watch
/// ends, which keeps the watch's resource version fresh.
const MIN_WATCH_TIMEOUT: Duration = Duration::from_secs(4);
/// The upper limit. Together with the extra time that the client allows a watch, it ensures that a dead connection is
/// noticed within 30 s.
const MAX_WATCH_TIMEOUT: Duration = Duration::from_secs(25);

pub(super) struct ConnectionManager {
    management: Cache,
    cluster: Key,
    uid: String,
    accessor: Arc<ClusterAccessor>,
    probe_interval: Duration,
    rate: Rate,
    secret_read_permits: Arc<Semaphore>,
    in_cluster: Option<Arc<InClusterEndpoint>>,
    /// `None` while there is no usable kubeconfig.
    endpoint: Option<Endpoint>,
}

/// A client for one endpoint of the workload cluster, with its transport and credentials.
#[derive(Clone)]
struct Endpoint {
    client: ApiClient,
    transport: Arc<WorkloadTransport>,
    credentials: Arc<KubeconfigCredentials>,
}

/// An event that stops the running prober.
enum Change {
    ClusterGone,
    NewEndpoint(Endpoint),
    Unusable(Outage),
}

impl ConnectionManager {
    pub(super) fn new(
        shared: &WorkloadClusters,
        cluster: Key,
        uid: &str,
        accessor: Arc<ClusterAccessor>,
    ) -> Self {
        let WorkloadClusters { management, probe_interval, rate, secret_read_permits, in_cluster, .. } =
            shared.clone();
        Self {
            management,
            cluster,
            uid: uid.to_owned(),
            accessor,
            probe_interval,
            rate,
            secret_read_permits,
            in_cluster,
            endpoint: None,
        }
    }

    /// Runs until the Cluster is gone. The prober runs concurrently, so a probe that hangs delays neither that nor the
    /// switch to a new kubeconfig.
    pub(super) async fn run(mut self) {
        let mut probing: BoxFuture<'static, Infallible> = pending().boxed();
        loop {
            let change = tokio::select! {
                change = self.next_change() => change,
                endpoint = self.wait_for_in_cluster_match() => Change::NewEndpoint(endpoint),
                never = &mut probing => match never {},
            };
            match change {
                Change::ClusterGone => return self.accessor.subscribers.notify_all(),
                Change::NewEndpoint(endpoint) => {
                    let is_replacement = self.endpoint.replace(endpoint.clone()).is_some();
                    if endpoint.credentials.in_cluster.is_some() {
                        tracing::info!(
                            "the manager runs in this cluster, and connects to its in-cluster address"
                        );
                    } else if is_replacement {
                        tracing::info!("the kubeconfig names another endpoint or authority");
                    }
                    self.accessor.set_disconnected(accessor::connecting(), Duration::ZERO);
                    let prober = Prober::new(
                        self.accessor.clone(),
                        endpoint.client,
                        endpoint.transport,
                        self.probe_interval,
                    );
                    probing = prober.run().boxed();
                }
                Change::Unusable(outage) => {
                    self.accessor.set_disconnected(outage, Duration::ZERO);
                    (self.endpoint, probing) = (None, pending().boxed());
                }
            }
        }
    }

    /// Watches the Cluster and its Secrets until something happens that must stop the running prober.
    async fn next_change(&self) -> Change {
        let backoff = Backoff { first: Duration::from_millis(500), longest: self.probe_interval };
        let mut failures = 0_u32;
        loop {
            let changed = Arc::new(Notify::new());
            let notify = changed.clone();
            let view = View::new(&self.management, Arc::new(move || notify.notify_one()));
            match view.get_parent::<Cluster>(&self.cluster).await {
                Ok(Some(found)) if found.metadata.uid() == self.uid => {
                    self.accessor.set_deleting(found.metadata.is_deleting());
                }
                Ok(_) => return Change::ClusterGone,
                Err(_) => {}
            }
            // The future is boxed so that it does not add to the size of this task, which is idle most of the time.
            let was_read = match Box::pin(self.sync_kubeconfig(&view)).await {
                Ok(Some(Change::Unusable(outage))) if self.endpoint.is_none() => {
                    self.accessor.set_disconnected(outage, Duration::ZERO);
                    true
                }
                Ok(Some(change)) => return change,
                Ok(None) => true,
                // A failed read in the management cluster says nothing about the workload cluster, so the connection
                // stays.
                Err(_) if self.endpoint.is_some() => false,
                Err(error) => {
                    self.accessor.set_disconnected(
                        accessor::outage(Cause::Connecting, format!("{error:#}")),
                        Duration::ZERO,
                    );
                    false
                }
            };
            if Box::pin(self.record_ca_expiry(&view)).await.is_ok() && was_read {
                self.accessor.publish_certificate_expiries();
                failures = 0;
                changed.notified().await;
            } else {
                // No event tells when a read that failed would succeed.
                failures = failures.saturating_add(1);
                _ = tokio::time::timeout(backoff.after(failures), changed.notified()).await;
            }
        }
    }

    /// Reads the kubeconfig Secret and applies new credentials to the current client. Returns `None` if that client can
    /// stay. Fails only if the Secret cannot be read.
    async fn sync_kubeconfig(&self, view: &View) -> anyhow::Result<Option<Change>> {
        let key = self.kubeconfig_key();
        let mut current = match &self.endpoint {
            Some(endpoint) => Some((endpoint, endpoint.credentials.active.lock().await)),
            None => None,
        };
        let found = self.secret(view, &key).await?;
        let kubeconfig = found.as_deref().map(kubeconfig_in);
        let validity = kubeconfig.clone().and_then(|bytes| pki::kubeconfig_validity(bytes.ok()?));
        self.accessor.metrics.lock().expiries.kubeconfig = validity.map(|validity| validity.not_after);
        let unusable =
            |cause: Cause, message: String| Some(Change::Unusable(accessor::outage(cause, message)));
        let Some(kubeconfig) = kubeconfig else {
            return Ok(unusable(Cause::NoKubeconfig, format!("Secret {} does not exist", key.name)));
        };
        let apply = || {
            let kubeconfig = kubeconfig?;
            if let Some((Endpoint { client, transport, credentials }, active)) = &mut current {
                match credentials.update(active, client, kubeconfig)? {
                    KubeconfigChange::Unchanged => return Ok(None),
                    KubeconfigChange::NewCredentials => {
                        transport.request_probe();
                        return Ok(None);
                    }
                    KubeconfigChange::OtherEndpoint => {}
                }
            }
            self.new_endpoint(kubeconfig, None).map(|endpoint| Some(Change::NewEndpoint(endpoint)))
        };
        Ok(apply().unwrap_or_else(|why| {
            unusable(Cause::KubeconfigRefused, format!("Secret {} is refused: {why}", key.name))
        }))
    }

    async fn secret(&self, view: &View, key: &Key) -> Result<Option<Arc<Secret>>, ReconcileError> {
        let _permit = self.secret_read_permits.acquire().await;
        view.contents(key).await
    }

    /// Returns a client for the in-cluster address if this is the cluster that the manager runs in, and never returns
    /// otherwise. The check is made once, and repeated while the cluster is down, because a restore from a backup may
    /// create the Machines that identify the cluster later.
    async fn wait_for_in_cluster_match(&self) -> Endpoint {
        let not_redirected =
            self.endpoint.as_ref().filter(|endpoint| endpoint.credentials.in_cluster.is_none());
        let (Some(in_cluster), Some(endpoint)) = (&self.in_cluster, not_redirected) else {
            return pending().await;
        };
        loop {
            // The future is boxed so that it does not add to the size of this task, which is idle most of the time.
            match Box::pin(self.try_in_cluster(in_cluster, &endpoint.credentials)).await {
                Ok(Some(endpoint)) => return endpoint,
                Ok(None) => return pending().await,
                Err(cause) => tracing::debug!(cause, "not known to be the cluster that the manager runs in"),
            }
            tokio::time::sleep(self.probe_interval).await;
            while self.accessor.access().is_ok() {
                tokio::time::sleep(self.probe_interval).await;
            }
        }
    }

    /// Returns `None` if the kubeconfig alone shows that this is another cluster. An error means that a later check may
    /// still succeed.
    async fn try_in_cluster(
        &self,
        in_cluster: &Arc<InClusterEndpoint>,
        credentials: &KubeconfigCredentials,
    ) -> Result<Option<Endpoint>, String> {
        let kubeconfig = credentials.active.lock().await.kubeconfig.clone();
        let config = kubeconfig::read(&kubeconfig)?.config;
        if !in_cluster.may_match(&config) {
            return Ok(None);
        }
        let view = View::new(&self.management, Arc::new(|| {}));
        if !in_cluster
            .has_node_of(&view, &self.cluster, config)
            .await
            .map_err(|error| format!("{error:#}"))?
        {
            return Err("no Node at the in-cluster address has one of the Cluster's provider IDs".to_owned());
        }
        self.new_endpoint(&kubeconfig, Some(in_cluster.clone())).map(Some)
    }

    fn kubeconfig_key(&self) -> Key {
        self.cluster.sibling(secret::kubeconfig(&self.cluster.name))
    }

    fn new_endpoint(
        &self,
        kubeconfig: &[u8],
        in_cluster: Option<Arc<InClusterEndpoint>>,
    ) -> Result<Endpoint, String> {
        let ParsedKubeconfig { config, endpoint: address } = kubeconfig::read(kubeconfig)?;
        let credentials = Arc::new(KubeconfigCredentials::new(
            &self.management,
            self.kubeconfig_key(),
            kubeconfig,
            address,
            in_cluster,
        ));
        let config = credentials.route(config);
        let watch_timeout =
            (self.probe_interval.saturating_mul(5) / 2).clamp(MIN_WATCH_TIMEOUT, MAX_WATCH_TIMEOUT);
        let transport = Arc::new(WorkloadTransport::new(credentials.clone(), watch_timeout));
        let client =
            ApiClient::of_workload(config, REQUEST_TIME_LIMIT, transport.clone()).map_err(|_| MALFORMED)?;
        Ok(Endpoint { client: client.limited_to(self.rate), transport, credentials })
    }

    async fn record_ca_expiry(&self, view: &View) -> anyhow::Result<()> {
        let key = self.cluster.sibling(SecretPurpose::ClusterCa.secret_name(&self.cluster.name));
        let found = self.secret(view, &key).await?;
        let validity = found
            .and_then(|found| pki::validity(&SecretPurpose::ClusterCa.read(&found).ok()?.certificate).ok());
        self.accessor.metrics.lock().expiries.authority = validity.map(|validity| validity.not_after);
        Ok(())
    }
}
