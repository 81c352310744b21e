//! The cluster in which the manager's Pod runs, which may be one of its Clusters too. Pods often cannot reach their
//! own cluster's load balancer, so that Cluster is reached at its in-cluster address.
//!
//! Only the address changes. The credentials and the trusted authorities stay the kubeconfig's, so a kubeconfig that
//! imitates this cluster gains nothing over one that names the address outright.

use std::collections::BTreeSet;

use anyhow::Result;
use capstan_api::{Index, Key, Machine, MachinePool, Resource};
use capstan_runtime::{ApiClient, Filter, JSON, Pages, View};
use http::Uri;
use serde::Deserialize;

use crate::Node;
use crate::kubeconfig::REQUEST_TIME_LIMIT;

const NODES_PER_PAGE: u32 = 50;

pub struct Home {
    pub address: Uri,
    /// As DER.
    pub authorities: Vec<Vec<u8>>,
}

impl Home {
    /// `None` outside a Pod.
    pub fn of_pod() -> Option<Self> {
        let config = kube::Config::incluster().ok()?;
        Some(Self { address: config.cluster_url, authorities: config.root_cert? })
    }

    /// This takes no request, and rules out nearly every cluster.
    pub(super) fn may_be(&self, config: &kube::Config) -> bool {
        !config.accept_invalid_certs
            && config.cluster_url.scheme_str() == Some("https")
            && config.cluster_url.authority() != self.address.authority()
            && config.root_cert.iter().flatten().any(|authority| self.authorities.contains(authority))
    }

    /// The server there must still have a certificate for the name in the kubeconfig.
    pub(super) fn redirect(&self, mut config: kube::Config) -> kube::Config {
        let host = config.cluster_url.host().map(|host| host.trim_matches(['[', ']']).to_owned());
        config.tls_server_name = config.tls_server_name.or(host);
        (config.cluster_url, config.proxy_url) = (self.address.clone(), None);
        config
    }

    /// Whether a Node here is one of the Cluster's hosts. Clusters can share an authority and a load balancer's name, and
    /// to take this one for another would turn that one's drains and upgrades on it.
    pub(super) async fn is(&self, view: &View, cluster: &Key, config: kube::Config) -> Result<bool> {
        #[derive(Deserialize)]
        struct List {
            items: Vec<Node>,
        }
        let machines = view.find::<Machine>(Index::cluster(cluster.clone())).await?;
        let pools = view.find::<MachinePool>(Index::cluster(cluster.clone())).await?;
        let ids: BTreeSet<&String> = (machines.iter().flat_map(|machine| &machine.spec.provider_id))
            .chain(pools.iter().flat_map(|pool| &pool.spec.provider_id_list))
            .filter(|id| !id.is_empty())
            .collect();
        if ids.is_empty() {
            return Ok(false);
        }
        let server = ApiClient::new(self.redirect(config), REQUEST_TIME_LIMIT)?;
        let (kind, all) = (Node::KIND, Filter::default());
        let mut pages = Pages::new(&server, &kind, &all, JSON, NODES_PER_PAGE);
        while let Some(page) = pages.next().await? {
            if serde_json::from_str::<List>(&page)?
                .items
                .iter()
                .any(|node| ids.contains(&node.spec.provider_id))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
