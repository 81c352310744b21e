//! Updates the credentials of a workload cluster's client when the kubeconfig Secret changes.

use std::sync::Arc;

use capstan_api::Key;
use capstan_api::names::secret;
use capstan_runtime::{ApiClient, Cache, Credentials, View};
use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::Secret;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::InClusterEndpoint;
use crate::kubeconfig::{self, ParsedKubeconfig};

pub(super) const MALFORMED: &str = "its certificates, key or token are malformed";

/// Supplies the credentials for one endpoint of a workload cluster.
pub(super) struct KubeconfigCredentials {
    management: Cache,
    secret: Key,
    /// See [`ParsedKubeconfig::endpoint`].
    endpoint: serde_json::Value,
    /// If this is set, requests go to the in-cluster address and not to the kubeconfig's server.
    pub in_cluster: Option<Arc<InClusterEndpoint>>,
    /// The lock is kept from reading the Secret until it is applied, so that an older version cannot replace a newer
    /// one.
    pub active: Mutex<ActiveKubeconfig>,
}

pub(super) struct ActiveKubeconfig {
    pub kubeconfig: Vec<u8>,
    /// The start of the latest successful read of the Secret from the API server.
    reread_at: Option<Instant>,
}

/// How a kubeconfig differs from the one that is in use.
pub(super) enum KubeconfigChange {
    Unchanged,
    NewCredentials,
    OtherEndpoint,
}

impl KubeconfigCredentials {
    pub(super) fn new(
        management: &Cache,
        secret: Key,
        kubeconfig: &[u8],
        endpoint: serde_json::Value,
        in_cluster: Option<Arc<InClusterEndpoint>>,
    ) -> Self {
        let active = Mutex::new(ActiveKubeconfig { kubeconfig: kubeconfig.to_vec(), reread_at: None });
        Self { management: management.clone(), secret, endpoint, in_cluster, active }
    }

    /// Points `config` at the in-cluster address, if this cluster is reached there.
    pub(super) fn route(&self, config: kube::Config) -> kube::Config {
        match &self.in_cluster {
            Some(in_cluster) => in_cluster.redirect(config),
            None => config,
        }
    }

    /// Makes `client` use the credentials in `kubeconfig` from its next request on. If the kubeconfig names another
    /// endpoint, nothing changes, so that its credentials are never sent to this endpoint.
    pub(super) fn update(
        &self,
        active: &mut ActiveKubeconfig,
        client: &ApiClient,
        kubeconfig: &[u8],
    ) -> Result<KubeconfigChange, String> {
        if active.kubeconfig == kubeconfig {
            return Ok(KubeconfigChange::Unchanged);
        }
        let ParsedKubeconfig { config, endpoint } = kubeconfig::read(kubeconfig)?;
        if endpoint != self.endpoint {
            return Ok(KubeconfigChange::OtherEndpoint);
        }
        client.reconfigure(self.route(config)).map_err(|_| MALFORMED)?;
        active.kubeconfig = kubeconfig.to_vec();
        tracing::debug!("using new credentials");
        Ok(KubeconfigChange::NewCredentials)
    }
}

impl Credentials for KubeconfigCredentials {
    /// Reads the Secret from the API server and not from the cache, because the old credentials can be revoked before
    /// the watch event with the new ones arrives.
    fn renew<'a>(&'a self, client: &'a ApiClient, refused_at: Instant) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let mut active = self.active.lock().await;
            // Requests that were refused together share one read.
            if active.reread_at.is_some_and(|reread_at| reread_at > refused_at) {
                return;
            }
            let (view, started) = (View::new(&self.management, Arc::new(|| {})), Instant::now());
            let Ok(found) = view.live::<Secret>(&self.secret).await else { return };
            // An unusable kubeconfig is ignored here. The read has updated the cache, which notifies the connection
            // manager, and that reports the problem.
            if let Some(Ok(kubeconfig)) = found.as_ref().map(kubeconfig_in) {
                _ = self.update(&mut active, client, kubeconfig);
            }
            active.reread_at = Some(started);
        })
    }
}

pub(super) fn kubeconfig_in(found: &Secret) -> Result<&[u8], String> {
    let value = found.data.as_ref().and_then(|data| data.get(secret::VALUE));
    Ok(&value.ok_or_else(|| format!("it has no key {:?}", secret::VALUE))?.0)
}
