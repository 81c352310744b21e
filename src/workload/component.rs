//! The static Pods in which kubeadm runs a control plane.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use capstan_api::{Key, MetaExt, Timestamp, pki};
use capstan_runtime::Filter;

use crate::tunnel::TlsSettings;
use crate::{Connection, Outage, Pod};

pub const SYSTEM_NAMESPACE: &str = "kube-system";
const ENDPOINT_ANNOTATION: &str = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint";
/// The time limit for reading an API server's certificate. It is short, because a reconcile waits for the result.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Component {
    ApiServer,
    ControllerManager,
    Scheduler,
    Etcd,
}

impl Component {
    /// The key of this component's static Pod on the given Node.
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
        // The connection manager does not notice when this watch fails, so the start of the outage is recorded here.
        let mut lost_at = self.accessor.pods_lost_at.lock();
        let since = lost_at.unwrap_or(self.view.now());
        *lost_at = pods.is_err().then_some(since);
        pods.map_err(|wait| Outage { since, ..self.outage(wait) })
    }

    /// When the serving certificate of an API server expires. `authorities` is the cluster's CA, as PEM.
    pub async fn certificate_expiry(&self, api_server: &Pod, authorities: &str) -> anyhow::Result<Timestamp> {
        let port = api_server
            .metadata
            .annotation(ENDPOINT_ANNOTATION)
            .and_then(|text| text.rsplit_once(':')?.1.parse().ok());
        // If this name matched a `--tls-sni-cert-key`, the API server would present that certificate and not kubeadm's.
        let name = "kubernetes".try_into()?;
        let (stream, _forwarding) = TlsSettings::new(authorities, None)?
            .connect(&self.client, &api_server.metadata.key(), port.unwrap_or(6443), name, HANDSHAKE_LIMIT)
            .await?;
        let certificate =
            stream.get_ref().1.peer_certificates().and_then(<[_]>::first).context("it has no certificate")?;
        Ok(pki::validity(&pem::encode(&pem::Pem::new("CERTIFICATE", certificate.to_vec())))?.not_after)
    }
}
