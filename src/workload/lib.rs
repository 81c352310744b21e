//! Connections to workload clusters: one client and one Node watch per cluster, shared by all controllers.
//!
//! A task per cluster does all the connecting and probing. A pass only looks at its latest result, so a dead
//! cluster costs a pass no time.

mod component;
mod credentials;
pub mod etcd;
mod home;
mod keeper;
mod kubeconfig;
mod link;
mod metrics;
mod node;
mod pod;
mod prober;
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

pub use self::component::{Component, SYSTEM_NAMESPACE};
pub use self::home::Home;
use self::keeper::Keeper;
use self::link::Link;
pub use self::node::{Node, NodeCondition};
pub use self::pod::{DaemonSet, Namespace, Pod, PodDisruptionBudget};
pub use self::storage::{PersistentVolume, VolumeAttachment};

/// At a start every cluster wants its Secrets. Asked for all at once, they would take a socket each, and book the rate
/// limit for seconds ahead of a user's edit.
const MAX_SECRET_READERS: usize = 8;

#[derive(Clone)]
pub struct WorkloadClusters {
    management: Cache,
    probe_interval: Duration,
    rate: Rate,
    secret_readers: Arc<Semaphore>,
    home: Option<Arc<Home>>,
    /// By the Cluster's UID.
    links: Arc<Mutex<HashMap<String, Arc<Link>>>>,
}

impl WorkloadClusters {
    /// Each cluster gets `rate` to itself.
    pub fn new(management: &Cache, probe_interval: Duration, rate: Rate) -> Self {
        let secret_readers = Arc::new(Semaphore::new(MAX_SECRET_READERS));
        let management = management.clone();
        Self { management, probe_interval, rate, secret_readers, home: None, links: Arc::default() }
    }

    pub fn running_in(self, home: Option<Home>) -> Self {
        Self { home: home.map(Arc::new), ..self }
    }

    /// Returns at once. The pass is woken when the cluster comes up or goes down, and its plan's workload writes go
    /// to this cluster.
    pub fn connect(&self, view: &View, cluster: &Cluster) -> Result<Connection, Outage> {
        let link = self.link(cluster);
        view.subscribe(&link.readers);
        let (cache, since) = link.access().inspect_err(|_| view.note_outage())?;
        Ok(Connection { view: view.enter_workload(&cache), server: cache.client().clone(), link, since })
    }

    fn link(&self, cluster: &Cluster) -> Arc<Link> {
        let (key, uid) = (cluster.metadata.key(), cluster.metadata.uid());
        let mut links = self.links.lock();
        if let Some(link) = links.get(uid) {
            return link.clone();
        }
        let link = Arc::new(Link::new());
        links.insert(uid.to_owned(), link.clone());
        let span = tracing::info_span!(parent: None, "workload", cluster = %key);
        let keeper = Keeper::new(self, key, uid, link.clone());
        let (links, uid) = (self.links.clone(), uid.to_owned());
        let task = async move {
            keeper.run().await;
            links.lock().remove(&uid);
        };
        tokio::spawn(critical("workload connection", task).instrument(span));
        link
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
    /// The first attempt, or the first since the Node watch broke, is under way. So nothing is known yet.
    Connecting,
    NoKubeconfig,
    KubeconfigRefused,
    Unreachable,
    /// A server that has the cluster's certificate answers, but not with what was asked for.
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

/// One pass's access to a workload cluster that is up.
pub struct Connection {
    view: View,
    server: ApiClient,
    link: Arc<Link>,
    since: Timestamp,
}

impl Connection {
    /// When the cluster last went from unreadable to readable, as far as this process knows. Every Node that this
    /// connection gives has been watched without a gap since then.
    pub fn since(&self) -> Timestamp {
        self.since
    }

    pub async fn nodes(&self) -> Result<Vec<Arc<Node>>, Outage> {
        self.current(self.view.all()).await
    }

    pub async fn node(&self, name: &str) -> Result<Option<Arc<Node>>, Outage> {
        self.current(self.view.get(&Key::cluster_scoped(name))).await
    }

    /// More than one is a fault in the cluster.
    pub async fn nodes_with(&self, provider_id: &str) -> Result<Vec<Arc<Node>>, Outage> {
        self.current(self.view.find(Index::provider_id(provider_id.to_owned()))).await
    }

    /// Asks the cluster, and subscribes to nothing. Returned from a pass, the error makes it wait and try again.
    pub async fn live<K: Resource>(&self, key: &Key) -> Result<Option<K>, Wait> {
        self.view
            .live(key)
            .await
            .map_err(|error| Wait::new(WaitingFor::WorkloadCluster, format!("{error:#}")))
    }

    /// False only if discovery lists Pods without their eviction subresource, which kube-apiserver always has.
    pub async fn serves_evictions(&self) -> Result<bool, Wait> {
        let listed = self.server.api_resources("v1").await.map_err(|error| {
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
            async { Ok(self.server.get(kind, key).await?.as_deref().map(serde_json::from_str).transpose()?) };
        found.await.map_err(|error: anyhow::Error| {
            Wait::new(WaitingFor::WorkloadCluster, format!("{} {key} cannot be read: {error}", kind.name))
        })
    }

    /// For [`View::select`] and its like. Other reads would start watches that last as long as the connection.
    pub fn view(&self) -> &View {
        &self.view
    }

    /// The check before keeps the pass from waiting for a watch, and the one after vouches for what was read.
    async fn current<T>(&self, read: impl Future<Output = Result<T, Wait>>) -> Result<T, Outage> {
        self.confirm_unbroken()?;
        let found = read.await;
        self.confirm_unbroken()?;
        found.map_err(|wait| self.outage(wait))
    }

    fn confirm_unbroken(&self) -> Result<(), Outage> {
        let confirmed = match self.link.access() {
            Ok((_, since)) if since == self.since => Ok(()),
            Ok(_) => Err(link::interruption()),
            Err(outage) => Err(outage),
        };
        confirmed.inspect_err(|_| self.view.note_outage())
    }

    /// For the moment between a watch breaking and the keeper saying so.
    fn outage(&self, wait: Wait) -> Outage {
        Outage { cause: Cause::Unreachable, message: wait.message, since: self.view.now() }
    }
}
