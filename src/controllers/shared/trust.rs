//! The ConfigMaps from which joining hosts and aggregated API servers learn a workload cluster's CAs. Nothing in the
//! cluster ever takes a CA out of them.

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::{Key, Resource};
use capstan_runtime::{Wait, Write};
use capstan_workload::{Connection, SYSTEM_NAMESPACE};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::Value;

const KUBECONFIG: &str = "kubeconfig";
const AUTHORITIES: &str = "/clusters/0/cluster/certificate-authority-data";

#[derive(Default)]
pub(crate) struct PublishedTrust {
    pub cluster_info: Option<ConfigMap>,
    pub extension_authentication: Option<ConfigMap>,
}

impl PublishedTrust {
    pub(crate) async fn read(connection: &Connection) -> Result<Self, Wait> {
        let fetch = async |namespace: &str, name: &str| {
            let found = connection.fetch(&ConfigMap::KIND, &Key::new(namespace, name)).await?;
            Ok::<_, Wait>(found.and_then(|object| serde_json::from_value(object).ok()))
        };
        Ok(Self {
            cluster_info: fetch("kube-public", "cluster-info").await?,
            extension_authentication: fetch(SYSTEM_NAMESPACE, "extension-apiserver-authentication").await?,
        })
    }

    /// Has joining hosts trust exactly the CAs in `bundle`.
    pub(crate) fn publish_to_hosts(&self, bundle: &str) -> Option<Write> {
        let live = self.cluster_info.as_ref()?;
        let mut kubeconfig: Value = serde_saphyr::from_str(live.data.as_ref()?.get(KUBECONFIG)?).ok()?;
        let (published, encoded) = (kubeconfig.pointer_mut(AUTHORITIES)?, BASE64_STANDARD.encode(bundle));
        if *published == encoded {
            return None;
        }
        *published = encoded.into();
        let mut desired = live.clone();
        let data = desired.data.get_or_insert_default();
        data.insert(KUBECONFIG.to_owned(), capstan_bootstrap::yaml::literal(&kubeconfig));
        // kubeadm gives up at a token's signature that is wrong, but waits for one that is missing.
        data.retain(|name, _| !name.starts_with("jws-kubeconfig-"));
        Write::edit(live, &desired).map(Write::in_workload)
    }

    /// Has aggregated API servers trust only these CAs. Send it once, because each API server adds any others that it needs.
    pub(crate) fn publish_to_extensions(&self, cluster_ca: &str, front_proxy_ca: &str) -> Option<Write> {
        let live = self.extension_authentication.as_ref()?;
        let mut desired = live.clone();
        for (name, bundle) in
            [("client-ca-file", cluster_ca), ("requestheader-client-ca-file", front_proxy_ca)]
        {
            if let Some(entry) = desired.data.as_mut()?.get_mut(name) {
                bundle.clone_into(entry);
            }
        }
        Write::edit(live, &desired).map(Write::in_workload)
    }
}
