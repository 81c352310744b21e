//! The task that keeps one cluster's connection: it follows the kubeconfig Secret, and probes.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::etcd::Monitor;
use super::metrics::Readings;
use super::{Cause, Node, Outage, Workloads, kubeconfig};
use crate::api::names::secret;
use crate::api::{Key, MetaExt, Timestamp};
use crate::pki::{self, Purpose};
use crate::runtime::{Backoff, Cache, Rate, Readers, Server, View};

const REQUEST_TIME_LIMIT: Duration = Duration::from_secs(10);
/// An empty list, for which the API server needs its etcd. It answers `/version` even without.
const PROBE: &str = "/api/v1/nodes?limit=1&fieldSelector=metadata.name%3Dcapstan-probe";

/// What passes see of a keeper.
pub(super) struct Link {
    pub state: Mutex<Result<Cache, Outage>>,
    pub connected_at: Mutex<Timestamp>,
    pub readers: Arc<Readers>,
    pub readings: Mutex<Readings>,
    /// From when a control plane first asks.
    pub etcd: OnceLock<Arc<Monitor>>,
    /// Since when the control plane's Pods cannot be watched.
    pub pods_lost_at: Mutex<Option<Timestamp>>,
}

impl Link {
    pub(super) fn new() -> Self {
        let message = "Connecting to the cluster".to_owned();
        let connecting = Outage { cause: Cause::Connecting, message, since: Timestamp::now() };
        Self {
            state: Mutex::new(Err(connecting)),
            connected_at: Mutex::new(Timestamp::now()),
            readers: Arc::default(),
            readings: Mutex::default(),
            etcd: OnceLock::new(),
            pods_lost_at: Mutex::default(),
        }
    }
}

type Trouble = (Cause, String);

pub(super) struct Keeper {
    management: Cache,
    cluster: Key,
    uid: String,
    link: Arc<Link>,
    probe_interval: Duration,
    rate: Rate,
    client: Option<Client>,
}

struct Client {
    kubeconfig: Vec<u8>,
    expiry: Option<Timestamp>,
    endpoint: serde_json::Value,
    server: Server,
    /// Dropped in an outage: a watch that went silent may have missed anything.
    cache: Option<Cache>,
}

impl Keeper {
    pub(super) fn new(shared: &Workloads, cluster: Key, uid: &str, link: Arc<Link>) -> Self {
        let Workloads { management, probe_interval, rate, .. } = shared.clone();
        Self { management, cluster, uid: uid.to_owned(), link, probe_interval, rate, client: None }
    }

    /// Returns when the Cluster is gone.
    pub(super) async fn run(mut self) {
        let backoff = Backoff { first: Duration::from_millis(500), longest: self.probe_interval };
        let mut failures = 0;
        loop {
            let ((view, inputs_changed), (nodes_view, watch_changed)) = (self.view(), self.view());
            let cluster = view.cluster(&self.cluster).await;
            if cluster.is_ok_and(|found| found.is_none_or(|found| found.metadata.uid() != self.uid)) {
                return self.link.readers.wake_all();
            }
            let result = self.check(&view, &nodes_view).await;
            failures = if result.is_ok() { 0 } else { failures + 1 };
            if result.is_err() {
                self.client.iter_mut().for_each(|client| client.cache = None);
            }
            self.publish(result);
            self.note_expiries(&view).await;
            let pause = if failures == 0 { self.probe_interval } else { backoff.after(failures) };
            tokio::select! {
                () = tokio::time::sleep(pause) => {}
                () = inputs_changed.notified() => {}
                // The failure that has just been handled must not cut its own back-off short.
                () = watch_changed.notified(), if failures == 0 => {}
            }
        }
    }

    fn view(&self) -> (View, Arc<Notify>) {
        let changed = Arc::new(Notify::new());
        let notify = changed.clone();
        (View::new(&self.management, Arc::new(move || notify.notify_one())), changed)
    }

    /// Gives the cluster's cache, and whether it is a new one.
    async fn check(&mut self, view: &View, nodes_view: &View) -> Result<(Cache, bool), Trouble> {
        let key = self.cluster.sibling(secret::kubeconfig(&self.cluster.name));
        match view.contents::<Secret>(&key).await {
            Ok(Some(found)) => {
                let adopted = self.adopt(&found).await.inspect_err(|_| self.client = None);
                adopted.map_err(|why| {
                    (Cause::KubeconfigRefused, format!("Secret {} is refused: {why}", key.name))
                })?;
            }
            Ok(None) => self.client = None,
            // Trouble in the management cluster says nothing about this one.
            Err(_) if self.client.is_some() => {}
            Err(error) => return Err((Cause::Connecting, format!("{error:#}"))),
        }
        let Some(client) = &mut self.client else {
            return Err((Cause::NoKubeconfig, format!("Secret {} does not exist", key.name)));
        };

        let unreachable = |why: String| (Cause::Unreachable, format!("The cluster does not answer: {why}"));
        let probe = client.server.read(PROBE, "application/json").await;
        self.link.readings.lock().count_probe(probe.is_ok());
        probe.map_err(|error| unreachable(error.to_string()))?;
        let is_new = client.cache.is_none();
        let cache =
            client.cache.get_or_insert_with(|| Cache::new(client.server.limited_to(self.rate), "")).clone();
        nodes_view.enter_workload(&cache).sync::<Node>().await.map_err(|hold| unreachable(hold.message))?;
        Ok((cache, is_new))
    }

    /// New credentials are used from the next request on. Only another endpoint costs the Node cache.
    async fn adopt(&mut self, found: &Secret) -> Result<(), String> {
        let value = found.data.as_ref().and_then(|data| data.get(secret::VALUE));
        let bytes = &value.ok_or_else(|| format!("it has no key {:?}", secret::VALUE))?.0;
        if self.client.as_ref().is_some_and(|client| client.kubeconfig == *bytes) {
            return Ok(());
        }
        let kubeconfig::Access { config, endpoint } = kubeconfig::read(bytes).await?;
        let malformed = |_| "its certificates, key or token are malformed".to_owned();
        let expiry = pki::kubeconfig_validity(bytes).map(|validity| validity.not_after);
        match &mut self.client {
            Some(client) if client.endpoint == endpoint => {
                client.server.reconfigure(config).map_err(malformed)?;
                client.kubeconfig.clone_from(bytes);
                client.expiry = expiry;
            }
            _ => {
                let server = Server::new(config, REQUEST_TIME_LIMIT).map_err(malformed)?;
                self.client =
                    Some(Client { kubeconfig: bytes.clone(), expiry, endpoint, server, cache: None });
            }
        }
        Ok(())
    }

    async fn note_expiries(&self, view: &View) {
        self.link.readings.lock().kubeconfig_expiry = self.client.as_ref().and_then(|client| client.expiry);
        let key = self.cluster.sibling(Purpose::ClusterCa.secret_name(&self.cluster.name));
        if let Ok(found) = view.contents::<Secret>(&key).await {
            let validity = found
                .and_then(|found| pki::validity(&Purpose::ClusterCa.read(&found).ok()?.certificate).ok());
            self.link.readings.lock().authority_expiry = validity.map(|validity| validity.not_after);
        }
    }

    fn publish(&self, result: Result<(Cache, bool), Trouble>) {
        let mut state = self.link.state.lock();
        *state = match (result, &*state) {
            (Ok((_, false)), _) => return,
            (Ok((cache, true)), _) => {
                tracing::info!("connected");
                *self.link.connected_at.lock() = Timestamp::now();
                Ok(cache)
            }
            (Err((cause, message)), Ok(_)) => {
                tracing::warn!(cause = message, "disconnected");
                Err(Outage { cause, message, since: Timestamp::now() })
            }
            // A dead cluster fails in varying words. Repeating them all would rewrite every status each time.
            (Err((Cause::Unreachable, _)), Err(known)) if known.cause == Cause::Unreachable => return,
            (Err((_, message)), Err(known)) if known.message == message => return,
            (Err((cause, message)), Err(known)) => Err(Outage { cause, message, since: known.since }),
        };
        drop(state);
        self.link.readers.wake_all();
    }
}
