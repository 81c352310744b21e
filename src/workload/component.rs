//! The static Pods in which kubeadm runs a control plane.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use capstan_api::{Key, MetaExt, Timestamp, pki};
use capstan_runtime::Filter;

use crate::tunnel::Trust;
use crate::{Connection, Outage, Pod};

pub const SYSTEM_NAMESPACE: &str = "kube-system";
const ENDPOINT: &str = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint";
/// A pass waits for this.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Component {
    ApiServer,
    ControllerManager,
    Scheduler,
    Etcd,
}

impl Component {
    pub fn pod(self, node: &str) -> Key {
        let name = match self {
            Self::ApiServer => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
            Self::Etcd => "etcd",
        };
        Key::new(SYSTEM_NAMESPACE, format!("{name}-{node}"))
    }
}

impl Connection {
    pub async fn component_pods(&self) -> Result<Vec<Arc<Pod>>, Outage> {
        let filter =
            Filter { labels: "tier=control-plane".to_owned(), ..Filter::namespace(SYSTEM_NAMESPACE) };
        let pods = self.view.select(&filter).await;
        // The keeper does not see this watch fail, so it would never start the clock.
        let mut lost_at = self.link.pods_lost_at.lock();
        let since = lost_at.unwrap_or(self.view.now());
        *lost_at = pods.is_err().then_some(since);
        pods.map_err(|wait| Outage { since, ..self.outage(wait) })
    }

    /// When the certificate that an API server presents runs out. `authorities` is the cluster's CA, as PEM.
    pub async fn certificate_expiry(&self, api_server: &Pod, authorities: &str) -> anyhow::Result<Timestamp> {
        let port =
            api_server.metadata.annotation(ENDPOINT).and_then(|text| text.rsplit_once(':')?.1.parse().ok());
        // With a name that matched a `--tls-sni-cert-key`, it would not show kubeadm's certificate.
        let name = "kubernetes".try_into()?;
        let (stream, _forwarding) = Trust::new(authorities, None)?
            .connect(&self.server, &api_server.metadata.key(), port.unwrap_or(6443), name, HANDSHAKE_LIMIT)
            .await?;
        let own =
            stream.get_ref().1.peer_certificates().and_then(<[_]>::first).context("it has no certificate")?;
        Ok(pki::validity(&pem::encode(&pem::Pem::new("CERTIFICATE", own.to_vec())))?.not_after)
    }
}
