//! `capstan kubeconfig`: prints a workload cluster's kubeconfig.

use std::io::Write;

use anyhow::Context;
use capstan_api::names::secret;
use capstan_api::{Cluster, Resource};
use k8s_openapi::api::core::v1::Secret;

use crate::cli::target::{self, ClusterArgs};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: ClusterArgs,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let (client, cluster) = self.target.locate().await?;
        let key = cluster.sibling(secret::kubeconfig(&cluster.name));
        let found = client.get(&Secret::KIND, &key).await.with_context(|| format!("reading Secret {key}"))?;
        let Some(found) = found else {
            match client.get(&Cluster::KIND, &cluster).await {
                Ok(None) => return Err(target::no_such_cluster(&cluster)),
                _ => anyhow::bail!(
                    "Secret {key} does not exist: a control plane makes it once it has an endpoint"
                ),
            }
        };
        let data =
            serde_json::from_str::<Secret>(&found)?.data.and_then(|mut data| data.remove(secret::VALUE));
        let data = data.with_context(|| format!("Secret {key} has no key {:?}", secret::VALUE))?;
        Ok(std::io::stdout().write_all(&data.0)?)
    }
}
