//! Reaches a Service from outside the management cluster, as `kubectl port-forward service/NAME` does.

use std::net::{Ipv4Addr, SocketAddr};

use capstan_api::{ExtensionService, Key};
use capstan_runtime::{ApiClient, JSON};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

/// A loopback port that leads to one of the Service's Pods. TLS runs through it, so the extension is still verified.
pub(crate) struct Tunnel {
    pub address: SocketAddr,
    _task: AbortOnDropHandle<()>,
}

impl Tunnel {
    /// `None` if no ready Pod can be found. The Service's name is then dialled, which works inside the cluster.
    pub(crate) async fn open(client: &ApiClient, service: &ExtensionService, port: i32) -> Option<Self> {
        let (pod, port) = ready_pod(client, service, port).await?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.ok()?;
        let (address, client) = (listener.local_addr().ok()?, client.clone());
        let task = tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let (client, pod) = (client.clone(), pod.clone());
                // If this fails, the caller sees its connection end.
                tokio::spawn(async move {
                    let (mut far, _forwarding) = client.port_forward(&pod, port).await?;
                    anyhow::Ok(tokio::io::copy_bidirectional(&mut near, &mut far).await?)
                });
            }
        });
        Some(Self { address, _task: AbortOnDropHandle::new(task) })
    }
}

/// A ready Pod behind the Service's port, and the Pod's own port.
async fn ready_pod(client: &ApiClient, service: &ExtensionService, port: i32) -> Option<(Key, u16)> {
    #[derive(Deserialize)]
    struct Slices {
        items: Vec<EndpointSlice>,
    }
    let ExtensionService { namespace, name, .. } = service;
    let found = client.read(&format!("/api/v1/namespaces/{namespace}/services/{name}"), JSON).await.ok()?;
    let ports = serde_json::from_str::<Service>(&found).ok()?.spec?.ports?;
    let port_name = ports.into_iter().find(|it| it.port == port)?.name.unwrap_or_default();
    let path = format!(
        "/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices?labelSelector=kubernetes.io/service-name%3D{name}"
    );
    let slices: Slices = serde_json::from_str(&client.read(&path, JSON).await.ok()?).ok()?;
    slices.items.into_iter().find_map(|slice| {
        let target =
            slice.ports?.into_iter().find(|it| it.name.clone().unwrap_or_default() == port_name)?.port?;
        let mut ready = slice
            .endpoints
            .into_iter()
            .filter(|it| it.conditions.as_ref().and_then(|it| it.ready) != Some(false));
        let pod = ready.find_map(|endpoint| endpoint.target_ref?.name)?;
        Some((Key::new(namespace, pod), target.try_into().ok()?))
    })
}
