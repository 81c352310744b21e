//! The task that keeps one cluster's connection. It follows the Cluster and its kubeconfig Secret, and runs a prober
//! for the endpoint that they name.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::names::secret;
use capstan_api::pki::{self, Purpose};
use capstan_api::{Cluster, Key, MetaExt};
use capstan_runtime::{ApiClient, Backoff, Cache, Rate, ReconcileError, View, WorkloadTransport};
use futures::FutureExt;
use futures::future::{BoxFuture, pending};
use k8s_openapi::api::core::v1::Secret;
use tokio::sync::{Notify, Semaphore};

use crate::credentials::{Adoption, Keyring, MALFORMED, kubeconfig_in};
use crate::kubeconfig::{self, Access, REQUEST_TIME_LIMIT};
use crate::link::{self, Link};
use crate::prober::Prober;
use crate::{Cause, Home, Outage, WorkloadClusters};

/// The API server sends a watch a bookmark two seconds before its end, which keeps its version fresh.
const SHORTEST_WATCH_TERM: Duration = Duration::from_secs(4);
/// With the watch's slack, a dead connection is noticed within 30 s.
const LONGEST_WATCH_TERM: Duration = Duration::from_secs(25);

pub(super) struct Keeper {
    management: Cache,
    cluster: Key,
    uid: String,
    link: Arc<Link>,
    probe_interval: Duration,
    rate: Rate,
    secret_readers: Arc<Semaphore>,
    home: Option<Arc<Home>>,
    client: Option<Client>,
}

#[derive(Clone)]
struct Client {
    server: ApiClient,
    remote: Arc<WorkloadTransport>,
    keyring: Arc<Keyring>,
}

/// What ends the running prober.
enum Change {
    ClusterGone,
    NewEndpoint(Client),
    Unusable(Outage),
}

impl Keeper {
    pub(super) fn new(shared: &WorkloadClusters, cluster: Key, uid: &str, link: Arc<Link>) -> Self {
        let WorkloadClusters { management, probe_interval, rate, secret_readers, home, .. } = shared.clone();
        Self {
            management,
            cluster,
            uid: uid.to_owned(),
            link,
            probe_interval,
            rate,
            secret_readers,
            home,
            client: None,
        }
    }

    /// Returns when the Cluster is gone. Neither that nor a new kubeconfig waits for a probe that hangs.
    pub(super) async fn run(mut self) {
        let mut probing: BoxFuture<'static, Infallible> = pending().boxed();
        loop {
            let change = tokio::select! {
                change = self.next_change() => change,
                client = self.find_at_home() => Change::NewEndpoint(client),
                never = &mut probing => match never {},
            };
            match change {
                Change::ClusterGone => return self.link.readers.notify_all(),
                Change::NewEndpoint(client) => {
                    let is_replacement = self.client.replace(client.clone()).is_some();
                    if client.keyring.home.is_some() {
                        tracing::info!(
                            "the manager runs in this cluster, and connects to its in-cluster address"
                        );
                    } else if is_replacement {
                        tracing::info!("the kubeconfig names another endpoint or authority");
                    }
                    self.link.go_down(link::connecting(), Duration::ZERO);
                    let prober =
                        Prober::new(self.link.clone(), client.server, client.remote, self.probe_interval);
                    probing = prober.run().boxed();
                }
                Change::Unusable(outage) => {
                    self.link.go_down(outage, Duration::ZERO);
                    (self.client, probing) = (None, pending().boxed());
                }
            }
        }
    }

    async fn next_change(&self) -> Change {
        let backoff = Backoff { first: Duration::from_millis(500), longest: self.probe_interval };
        let mut failures = 0_u32;
        loop {
            let changed = Arc::new(Notify::new());
            let notify = changed.clone();
            let view = View::new(&self.management, Arc::new(move || notify.notify_one()));
            match view.get_parent::<Cluster>(&self.cluster).await {
                Ok(Some(found)) if found.metadata.uid() == self.uid => {
                    self.link.set_leaving(found.metadata.is_deleting());
                }
                Ok(_) => return Change::ClusterGone,
                Err(_) => {}
            }
            // On the heap, so that the task holds no room for it while it sleeps.
            let is_read = match Box::pin(self.follow_kubeconfig(&view)).await {
                Ok(Some(Change::Unusable(outage))) if self.client.is_none() => {
                    self.link.go_down(outage, Duration::ZERO);
                    true
                }
                Ok(Some(change)) => return change,
                Ok(None) => true,
                // Trouble in the management cluster says nothing about this one.
                Err(_) if self.client.is_some() => false,
                Err(error) => {
                    self.link.go_down(link::outage(Cause::Connecting, format!("{error:#}")), Duration::ZERO);
                    false
                }
            };
            if Box::pin(self.note_authority_expiry(&view)).await.is_ok() && is_read {
                failures = 0;
                changed.notified().await;
            } else {
                // No event tells when a read that failed would succeed.
                failures = failures.saturating_add(1);
                _ = tokio::time::timeout(backoff.after(failures), changed.notified()).await;
            }
        }
    }

    /// Fails only if the Secret cannot be read.
    async fn follow_kubeconfig(&self, view: &View) -> anyhow::Result<Option<Change>> {
        let key = self.kubeconfig_key();
        let mut current = match &self.client {
            Some(client) => Some((client, client.keyring.in_use.lock().await)),
            None => None,
        };
        let found = self.secret(view, &key).await?;
        let kubeconfig = found.as_deref().map(kubeconfig_in);
        let validity = kubeconfig.clone().and_then(|bytes| pki::kubeconfig_validity(bytes.ok()?));
        self.link.readings.lock().kubeconfig_expiry = validity.map(|validity| validity.not_after);
        let unusable = |cause: Cause, message: String| Some(Change::Unusable(link::outage(cause, message)));
        let Some(kubeconfig) = kubeconfig else {
            return Ok(unusable(Cause::NoKubeconfig, format!("Secret {} does not exist", key.name)));
        };
        let follow = || {
            let kubeconfig = kubeconfig?;
            if let Some((Client { server, remote, keyring }, in_use)) = &mut current {
                match keyring.adopt(in_use, server, kubeconfig)? {
                    Adoption::Unchanged => return Ok(None),
                    Adoption::NewCredentials => {
                        remote.doubt();
                        return Ok(None);
                    }
                    Adoption::OtherEndpoint => {}
                }
            }
            self.new_client(kubeconfig, None).map(|client| Some(Change::NewEndpoint(client)))
        };
        Ok(follow().unwrap_or_else(|why| {
            unusable(Cause::KubeconfigRefused, format!("Secret {} is refused: {why}", key.name))
        }))
    }

    async fn secret(&self, view: &View, key: &Key) -> Result<Option<Arc<Secret>>, ReconcileError> {
        let _turn = self.secret_readers.acquire().await;
        view.contents(key).await
    }

    /// Returns only if this is the cluster that the manager runs in. It looks once, and again while the cluster is down,
    /// since a restore may bring the Machines that tell later.
    async fn find_at_home(&self) -> Client {
        let away = self.client.as_ref().filter(|client| client.keyring.home.is_none());
        let Some((home, client)) = self.home.as_ref().zip(away) else { return pending().await };
        loop {
            // On the heap, so that the task holds no room for it while it sleeps.
            match Box::pin(self.look_at_home(home, &client.keyring)).await {
                Ok(Some(client)) => return client,
                Ok(None) => return pending().await,
                Err(cause) => tracing::debug!(cause, "not known to be the cluster that the manager runs in"),
            }
            tokio::time::sleep(self.probe_interval).await;
            while self.link.access().is_ok() {
                tokio::time::sleep(self.probe_interval).await;
            }
        }
    }

    /// `None` if the kubeconfig alone rules it out.
    async fn look_at_home(&self, home: &Arc<Home>, keyring: &Keyring) -> Result<Option<Client>, String> {
        let kubeconfig = keyring.in_use.lock().await.kubeconfig.clone();
        let config = kubeconfig::read(&kubeconfig)?.config;
        if !home.may_be(&config) {
            return Ok(None);
        }
        let view = View::new(&self.management, Arc::new(|| {}));
        match home.is(&view, &self.cluster, config).await.map_err(|error| format!("{error:#}"))? {
            true => self.new_client(&kubeconfig, Some(home.clone())).map(Some),
            false => Err("none of its hosts is a Node there".to_owned()),
        }
    }

    fn kubeconfig_key(&self) -> Key {
        self.cluster.sibling(secret::kubeconfig(&self.cluster.name))
    }

    fn new_client(&self, kubeconfig: &[u8], home: Option<Arc<Home>>) -> Result<Client, String> {
        let Access { config, endpoint } = kubeconfig::read(kubeconfig)?;
        let keyring =
            Arc::new(Keyring::new(&self.management, self.kubeconfig_key(), kubeconfig, endpoint, home));
        let config = keyring.route(config);
        let watch_term =
            (self.probe_interval.saturating_mul(5) / 2).clamp(SHORTEST_WATCH_TERM, LONGEST_WATCH_TERM);
        let remote = Arc::new(WorkloadTransport::new(keyring.clone(), watch_term));
        let server =
            ApiClient::of_workload(config, REQUEST_TIME_LIMIT, remote.clone()).map_err(|_| MALFORMED)?;
        Ok(Client { server: server.limited_to(self.rate), remote, keyring })
    }

    async fn note_authority_expiry(&self, view: &View) -> anyhow::Result<()> {
        let key = self.cluster.sibling(Purpose::ClusterCa.secret_name(&self.cluster.name));
        let found = self.secret(view, &key).await?;
        let validity =
            found.and_then(|found| pki::validity(&Purpose::ClusterCa.read(&found).ok()?.certificate).ok());
        self.link.readings.lock().authority_expiry = validity.map(|validity| validity.not_after);
        Ok(())
    }
}
