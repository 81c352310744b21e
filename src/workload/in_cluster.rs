//! Detects a self-managed Cluster: the one in which the manager's own Pod runs. Pods often cannot reach their own
//! cluster's load balancer, so Capstan connects to that Cluster at its in-cluster address.
//!
//! Only the address changes. The credentials and the trusted CAs still come from the kubeconfig. So a kubeconfig that
//! imitates this cluster gains nothing over one that names the in-cluster address directly.

use std::collections::BTreeSet;

use anyhow::Result;
use capstan_api::{Index, Key, Machine, MachinePool, Resource};
use capstan_runtime::{ApiClient, Filter, JSON, Pages, View};
use http::Uri;
use serde::Deserialize;

use crate::Node;
use crate::kubeconfig::REQUEST_TIME_LIMIT;

const NODES_PER_PAGE: u32 = 50;

/// The API server of the cluster that the manager runs in, as the manager's Pod reaches it.
pub struct InClusterEndpoint {
    pub address: Uri,
    /// The cluster's CA certificates, as DER.
    pub authorities: Vec<Vec<u8>>,
}

impl InClusterEndpoint {
    /// Returns `None` if the manager does not run in a Pod.
    pub fn detect() -> Option<Self> {
        let config = kube::Config::incluster().ok()?;
        Some(Self { address: config.cluster_url, authorities: config.root_cert? })
    }

    /// Whether the kubeconfig could be for this cluster. The check needs no request, and rules out nearly every other
    /// cluster.
    pub(super) fn may_match(&self, config: &kube::Config) -> bool {
        !config.accept_invalid_certs
            && config.cluster_url.scheme_str() == Some("https")
            && config.cluster_url.authority() != self.address.authority()
            && config.root_cert.iter().flatten().any(|authority| self.authorities.contains(authority))
    }

    /// Points `config` at the in-cluster address. The server there must still have a certificate for the name in the
    /// kubeconfig.
    pub(super) fn redirect(&self, mut config: kube::Config) -> kube::Config {
        let host = config.cluster_url.host().map(|host| host.trim_matches(['[', ']']).to_owned());
        config.tls_server_name = config.tls_server_name.or(host);
        (config.cluster_url, config.proxy_url) = (self.address.clone(), None);
        config
    }

    /// Whether a Node at the in-cluster address has the provider ID of one of the Cluster's Machines or MachinePools.
    /// The kubeconfig alone cannot tell, because clusters can share a CA and a load balancer's name. After a wrong
    /// match, another Cluster's drains and upgrades would act on the management cluster.
    pub(super) async fn has_node_of(&self, view: &View, cluster: &Key, config: kube::Config) -> Result<bool> {
        #[derive(Deserialize)]
        struct List {
            items: Vec<Node>,
        }
        let machines = view.find::<Machine>(Index::cluster(cluster.clone())).await?;
        let pools = view.find::<MachinePool>(Index::cluster(cluster.clone())).await?;
        let provider_ids: BTreeSet<&String> = (machines.iter().flat_map(|machine| &machine.spec.provider_id))
            .chain(pools.iter().flat_map(|pool| &pool.spec.provider_id_list))
            .filter(|id| !id.is_empty())
            .collect();
        if provider_ids.is_empty() {
            return Ok(false);
        }
        let client = ApiClient::new(self.redirect(config), REQUEST_TIME_LIMIT)?;
        let (kind, all) = (Node::KIND, Filter::default());
        let mut pages = Pages::new(&client, &kind, &all, JSON, NODES_PER_PAGE);
        while let Some(page) = pages.next().await? {
            if serde_json::from_str::<List>(&page)?
                .items
                .iter()
                .any(|node| provider_ids.contains(&node.spec.provider_id))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
