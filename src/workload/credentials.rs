//! Keeps one endpoint's client in step with the kubeconfig Secret.

use std::sync::Arc;

use capstan_api::Key;
use capstan_api::names::secret;
use capstan_runtime::{ApiClient, Cache, Credentials, View};
use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::Secret;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::Home;
use crate::kubeconfig::{self, Access};

pub(super) const MALFORMED: &str = "its certificates, key or token are malformed";

pub(super) struct Keyring {
    management: Cache,
    secret: Key,
    endpoint: serde_json::Value,
    /// Where requests go in place of the endpoint.
    pub home: Option<Arc<Home>>,
    /// Locked from reading the Secret to using it, so that an older version cannot replace a newer one.
    pub in_use: Mutex<InUse>,
}

pub(super) struct InUse {
    pub kubeconfig: Vec<u8>,
    /// When the latest live read that was answered began.
    reread_at: Option<Instant>,
}

pub(super) enum Adoption {
    Unchanged,
    NewCredentials,
    OtherEndpoint,
}

impl Keyring {
    pub(super) fn new(
        management: &Cache,
        secret: Key,
        kubeconfig: &[u8],
        endpoint: serde_json::Value,
        home: Option<Arc<Home>>,
    ) -> Self {
        let in_use = Mutex::new(InUse { kubeconfig: kubeconfig.to_vec(), reread_at: None });
        Self { management: management.clone(), secret, endpoint, home, in_use }
    }

    pub(super) fn route(&self, config: kube::Config) -> kube::Config {
        match &self.home {
            Some(home) => home.redirect(config),
            None => config,
        }
    }

    /// New credentials are used from the next request on. Those for another endpoint are never sent to this one.
    pub(super) fn adopt(
        &self,
        in_use: &mut InUse,
        server: &ApiClient,
        kubeconfig: &[u8],
    ) -> Result<Adoption, String> {
        if in_use.kubeconfig == kubeconfig {
            return Ok(Adoption::Unchanged);
        }
        let Access { config, endpoint } = kubeconfig::read(kubeconfig)?;
        if endpoint != self.endpoint {
            return Ok(Adoption::OtherEndpoint);
        }
        server.reconfigure(self.route(config)).map_err(|_| MALFORMED)?;
        in_use.kubeconfig = kubeconfig.to_vec();
        tracing::debug!("using new credentials");
        Ok(Adoption::NewCredentials)
    }
}

impl Credentials for Keyring {
    /// The Secret is read live, because a revocation can overtake the watch event of its successor.
    fn renew<'a>(&'a self, server: &'a ApiClient, refused_at: Instant) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let mut in_use = self.in_use.lock().await;
            // Requests that were refused together share one read.
            if in_use.reread_at.is_some_and(|reread_at| reread_at > refused_at) {
                return;
            }
            let (view, started) = (View::new(&self.management, Arc::new(|| {})), Instant::now());
            let Ok(found) = view.live::<Secret>(&self.secret).await else { return };
            // The read has updated the cache, so the keeper is woken to report whatever cannot be used here.
            if let Some(Ok(kubeconfig)) = found.as_ref().map(kubeconfig_in) {
                _ = self.adopt(&mut in_use, server, kubeconfig);
            }
            in_use.reread_at = Some(started);
        })
    }
}

pub(super) fn kubeconfig_in(found: &Secret) -> Result<&[u8], String> {
    let value = found.data.as_ref().and_then(|data| data.get(secret::VALUE));
    Ok(&value.ok_or_else(|| format!("it has no key {:?}", secret::VALUE))?.0)
}
