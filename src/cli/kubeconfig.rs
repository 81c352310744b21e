//! `capstan kubeconfig`: prints a workload cluster's kubeconfig.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use k8s_openapi::api::core::v1::Secret;

use crate::api::names::secret;
use crate::api::{Cluster, Key, Resource};
use crate::runtime::Server;

#[derive(clap::Args)]
pub struct Args {
    /// The name of the Cluster.
    cluster: String,
    /// The Cluster's namespace [default: the context's].
    #[arg(short, long)]
    namespace: Option<String>,
    /// The management cluster's kubeconfig [default: KUBECONFIG, or ~/.kube/config].
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context of that kubeconfig to use.
    #[arg(long)]
    context: Option<String>,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let (server, default) = Server::locate(self.kubeconfig.as_deref(), self.context.as_deref()).await?;
        let cluster =
            Key::new(self.namespace.filter(|name| !name.is_empty()).unwrap_or(default), self.cluster);
        let key = cluster.sibling(secret::kubeconfig(&cluster.name));
        let found = server.get(&Secret::KIND, &key).await.with_context(|| format!("reading Secret {key}"))?;
        let Some(found) = found else {
            match server.get(&Cluster::KIND, &cluster).await {
                Ok(None) => {
                    anyhow::bail!("there is no Cluster {} in namespace {}", cluster.name, key.namespace)
                }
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
