//! The task that keeps one cluster's connection. It follows the Cluster and its kubeconfig Secret, and runs a prober
//! for the endpoint that they name.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, pending};
use k8s_openapi::api::core::v1::Secret;
use tokio::sync::{Notify, Semaphore};

use super::credentials::{Adoption, Keyring, MALFORMED, kubeconfig_in};
use super::kubeconfig::{self, Access, REQUEST_TIME_LIMIT};
use super::link::{self, Link};
use super::prober::Prober;
use super::{Cause, Outage, Workloads};
use crate::api::names::secret;
use crate::api::{Key, MetaExt};
use crate::pki::{self, Purpose};
use crate::runtime::{Backoff, Cache, Rate, Remote, Server, View};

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
    client: Option<Client>,
}

#[derive(Clone)]
struct Client {
    server: Server,
    remote: Arc<Remote>,
    keyring: Arc<Keyring>,
}

/// What ends the running prober.
enum Change {
    ClusterGone,
    NewEndpoint(Client),
    Unusable(Outage),
}

impl Keeper {
    pub(super) fn new(shared: &Workloads, cluster: Key, uid: &str, link: Arc<Link>) -> Self {
        let Workloads { management, probe_interval, rate, secret_readers, .. } = shared.clone();
        Self {
            management,
            cluster,
            uid: uid.to_owned(),
            link,
            probe_interval,
            rate,
            secret_readers,
            client: None,
        }
    }

    /// Returns when the Cluster is gone. Neither that nor a new kubeconfig waits for a probe that hangs.
    pub(super) async fn run(mut self) {
        let mut probing: BoxFuture<'static, Infallible> = pending().boxed();
        loop {
            let change = tokio::select! {
                change = self.next_change() => change,
                never = &mut probing => match never {},
            };
            match change {
                Change::ClusterGone => return self.link.readers.wake_all(),
                Change::NewEndpoint(client) => {
                    if self.client.replace(client.clone()).is_some() {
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
            match view.cluster(&self.cluster).await {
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
        let key = self.cluster.sibling(secret::kubeconfig(&self.cluster.name));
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
        let followed = async {
            let kubeconfig = kubeconfig?;
            if let Some((Client { server, remote, keyring }, in_use)) = &mut current {
                match keyring.adopt(in_use, server, kubeconfig).await? {
                    Adoption::Unchanged => return Ok(None),
                    Adoption::NewCredentials => {
                        remote.doubt();
                        return Ok(None);
                    }
                    Adoption::OtherEndpoint => {}
                }
            }
            self.new_client(&key, kubeconfig).await.map(|client| Some(Change::NewEndpoint(client)))
        };
        Ok(followed.await.unwrap_or_else(|why| {
            unusable(Cause::KubeconfigRefused, format!("Secret {} is refused: {why}", key.name))
        }))
    }

    async fn secret(&self, view: &View, key: &Key) -> anyhow::Result<Option<Arc<Secret>>> {
        let _turn = self.secret_readers.acquire().await;
        view.contents(key).await
    }

    async fn new_client(&self, secret: &Key, kubeconfig: &[u8]) -> Result<Client, String> {
        let Access { config, endpoint } = kubeconfig::read(kubeconfig).await?;
        let keyring = Arc::new(Keyring::new(&self.management, secret.clone(), kubeconfig, endpoint));
        let watch_term =
            (self.probe_interval.saturating_mul(5) / 2).clamp(SHORTEST_WATCH_TERM, LONGEST_WATCH_TERM);
        let remote = Arc::new(Remote::new(keyring.clone(), watch_term));
        let server =
            Server::of_workload(config, REQUEST_TIME_LIMIT, remote.clone()).map_err(|_| MALFORMED)?;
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
