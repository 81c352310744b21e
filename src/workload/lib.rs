//! Connections to workload clusters: one client and one Node watch per cluster, shared by all controllers.
//!
//! A background task for each cluster does all the connecting and probing. A reconcile only reads that task's latest
//! result, so an unreachable cluster does not slow reconciles down.

mod accessor;
mod component;
mod credentials;
pub mod etcd;
mod in_cluster;
mod kubeconfig;
mod manager;
mod metrics;
mod node;
mod pod;
mod prober;
mod secret;
mod storage;
mod tunnel;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::{Cluster, Index, Key, Kind, MetaExt, Resource, Timestamp};
use capstan_runtime::telemetry::critical;
use capstan_runtime::{ApiClient, Cache, Rate, View, Wait, WaitingFor};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tracing::Instrument;

use self::accessor::ClusterAccessor;
pub use self::component::{Component, SYSTEM_NAMESPACE};
pub use self::in_cluster::InClusterEndpoint;
pub use self::kubeconfig::client_of;
use self::manager::ConnectionManager;
pub use self::metrics::CertificateExpiries;
pub use self::node::{Node, NodeCondition};
pub use self::pod::{DaemonSet, Namespace, Pod, PodDisruptionBudget};
pub use self::secret::Secret;
pub use self::storage::{PersistentVolume, VolumeAttachment};

/// Limits concurrent reads of Secrets. At startup, every cluster's Secrets are needed. Reading them all at once would
/// take a socket each, and use up the rate limit for seconds while a user's edit waits.
const MAX_SECRET_READERS: usize = 8;

/// The connections to all workload clusters. A connection is opened when a reconcile first asks for it.
#[derive(Clone)]
pub struct WorkloadClusters {
    management: Cache,
    probe_interval: Duration,
    rate: Rate,
    secret_read_permits: Arc<Semaphore>,
    in_cluster: Option<Arc<InClusterEndpoint>>,
    /// By the Cluster's UID.
    accessors: Arc<Mutex<HashMap<String, Arc<ClusterAccessor>>>>,
}

impl WorkloadClusters {
    /// `rate` limits the requests to each cluster separately.
    pub fn new(management: &Cache, probe_interval: Duration, rate: Rate) -> Self {
        let secret_read_permits = Arc::new(Semaphore::new(MAX_SECRET_READERS));
        let management = management.clone();
        Self {
            management,
            probe_interval,
            rate,
            secret_read_permits,
            in_cluster: None,
            accessors: Arc::default(),
        }
    }

    /// Sets the in-cluster address, which is used for the Cluster that the manager itself runs in.
    pub fn with_in_cluster_endpoint(self, in_cluster: Option<InClusterEndpoint>) -> Self {
        Self { in_cluster: in_cluster.map(Arc::new), ..self }
    }

    /// Returns the connection's current state without waiting. When the cluster becomes reachable or unreachable,
    /// another reconcile is triggered. The workload writes in this reconcile's plan are sent to this cluster.
    pub fn connect(&self, view: &View, cluster: &Cluster) -> Result<Connection, Outage> {
        let accessor = self.accessor(cluster);
        view.subscribe(&accessor.subscribers);
        let (cache, since) = accessor.access().inspect_err(|_| view.note_outage())?;
        Ok(Connection { view: view.enter_workload(&cache), client: cache.client().clone(), accessor, since })
    }

    /// Whether nothing is known of the cluster yet, as after a restart. The outcome triggers another reconcile.
    pub fn is_connecting(&self, view: &View, cluster: &Cluster) -> bool {
        self.connect(view, cluster).is_err_and(|outage| outage.cause == Cause::Connecting)
    }

    /// Returns the Cluster's accessor. The first call starts the Cluster's connection manager.
    fn accessor(&self, cluster: &Cluster) -> Arc<ClusterAccessor> {
        let (key, uid) = (cluster.metadata.key(), cluster.metadata.uid());
        let mut accessors = self.accessors.lock();
        if let Some(accessor) = accessors.get(uid) {
            return accessor.clone();
        }
        let accessor = Arc::new(ClusterAccessor::new());
        accessors.insert(uid.to_owned(), accessor.clone());
        let span = tracing::info_span!(parent: None, "workload", cluster = %key);
        let manager = ConnectionManager::new(self, key, uid, accessor.clone());
        let (accessors, uid) = (self.accessors.clone(), uid.to_owned());
        let task = async move {
            manager.run().await;
            accessors.lock().remove(&uid);
        };
        tokio::spawn(critical("workload connection", task).instrument(span));
        accessor
    }
}

/// Why a workload cluster cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outage {
    pub cause: Cause,
    pub message: String,
    /// When the cluster was first found unreadable, or else when this process first tried it.
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The first attempt to connect, or the first since the Node watch broke, is in progress, so nothing is known yet.
    Connecting,
    NoKubeconfig,
    /// Capstan does not accept the kubeconfig, because it is malformed or has a forbidden setting.
    KubeconfigRefused,
    Unreachable,
    /// The API server presents a valid certificate, but answers with an error status.
    Refusing,
}

impl Outage {
    /// The end of a grace period, if it is still ahead. Until then, status keeps what was last known.
    pub fn grace_ends(&self, grace: Duration, now: Timestamp) -> Option<Timestamp> {
        self.since.checked_add(grace).ok().filter(|end| now < *end)
    }
}

impl From<Outage> for Wait {
    fn from(outage: Outage) -> Self {
        Self::new(WaitingFor::WorkloadCluster, outage.message)
    }
}

/// One reconcile's access to a workload cluster that is reachable.
pub struct Connection {
    view: View,
    client: ApiClient,
    accessor: Arc<ClusterAccessor>,
    since: Timestamp,
}

impl Connection {
    /// When the cluster last went from unreadable to readable, as far as this process knows. Every Node that this
    /// connection gives has been watched without a gap since then.
    pub fn since(&self) -> Timestamp {
        self.since
    }

    pub async fn nodes(&self) -> Result<Vec<Arc<Node>>, Outage> {
        self.read_checked(self.view.all()).await
    }

    pub async fn node(&self, name: &str) -> Result<Option<Arc<Node>>, Outage> {
        self.read_checked(self.view.get(&Key::cluster_scoped(name))).await
    }

    /// The Nodes with this provider ID. More than one means that the cluster is misconfigured.
    pub async fn nodes_with(&self, provider_id: &str) -> Result<Vec<Arc<Node>>, Outage> {
        self.read_checked(self.view.find(Index::provider_id(provider_id.to_owned()))).await
    }

    /// Reads an object from the API server, without subscribing to it. A reconcile that returns the error waits and is
    /// retried.
    pub async fn live<K: Resource>(&self, key: &Key) -> Result<Option<K>, Wait> {
        self.view
            .live(key)
            .await
            .map_err(|error| Wait::new(WaitingFor::WorkloadCluster, format!("{error:#}")))
    }

    /// False only if discovery lists Pods without their eviction subresource, which kube-apiserver always has.
    pub async fn serves_evictions(&self) -> Result<bool, Wait> {
        let listed = self.client.api_resources("v1").await.map_err(|error| {
            Wait::new(
                WaitingFor::WorkloadCluster,
                format!("The cluster's API resources cannot be read: {error}"),
            )
        })?;
        let has = |name: &str| listed.resources.iter().any(|resource| resource.name == name);
        Ok(has("pods/eviction") || !has("pods"))
    }

    /// [`Self::live`], for an object of any kind.
    pub async fn fetch(&self, kind: &Kind, key: &Key) -> Result<Option<serde_json::Value>, Wait> {
        let found =
            async { Ok(self.client.get(kind, key).await?.as_deref().map(serde_json::from_str).transpose()?) };
        found.await.map_err(|error: anyhow::Error| {
            Wait::new(WaitingFor::WorkloadCluster, format!("{} {key} cannot be read: {error}", kind.name))
        })
    }

    /// The view of the workload cluster, for filtered reads such as [`View::select`]. Other reads would start watches
    /// that last as long as the connection.
    pub fn view(&self) -> &View {
        &self.view
    }

    /// Runs a read of the Node cache between two checks of the connection. The first keeps the reconcile from waiting
    /// for a broken watch. The second shows that the watch had no gap during the read.
    async fn read_checked<T>(&self, read: impl Future<Output = Result<T, Wait>>) -> Result<T, Outage> {
        self.check_uninterrupted()?;
        let found = read.await;
        self.check_uninterrupted()?;
        found.map_err(|wait| self.outage(wait))
    }

    fn check_uninterrupted(&self) -> Result<(), Outage> {
        let confirmed = match self.accessor.access() {
            Ok((_, since)) if since == self.since => Ok(()),
            Ok(_) => Err(accessor::interruption()),
            Err(outage) => Err(outage),
        };
        confirmed.inspect_err(|_| self.view.note_outage())
    }

    /// The outage to report when a watch has broken and the connection manager has not recorded that yet.
    fn outage(&self, wait: Wait) -> Outage {
        Outage { cause: Cause::Unreachable, message: wait.message, since: self.view.now() }
    }
}
