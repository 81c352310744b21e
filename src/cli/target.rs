//! The arguments that name a Cluster, as kubectl would take them.

use std::path::PathBuf;

use capstan_api::Key;
use capstan_runtime::ApiClient;

#[derive(clap::Args)]
pub struct ClusterArgs {
    /// The name of the Cluster.
    cluster: String,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(clap::Args)]
pub struct ConnectionArgs {
    /// The namespace [default: the context's].
    #[arg(short, long)]
    namespace: Option<String>,
    /// The management cluster's kubeconfig [default: KUBECONFIG, or ~/.kube/config].
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context of that kubeconfig to use.
    #[arg(long)]
    context: Option<String>,
}

impl ClusterArgs {
    /// Returns a client for the management cluster, and the Cluster's key.
    pub async fn locate(self) -> anyhow::Result<(ApiClient, Key)> {
        let (client, namespace) = self.connection.locate().await?;
        Ok((client, Key::new(namespace, self.cluster)))
    }
}

impl ConnectionArgs {
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|name| !name.is_empty())
    }

    /// Returns a client for the management cluster, and the namespace to work in.
    pub async fn locate(&self) -> anyhow::Result<(ApiClient, String)> {
        let (client, default) =
            ApiClient::locate(self.kubeconfig.as_deref(), self.context.as_deref()).await?;
        Ok((client, self.namespace().map_or(default, str::to_owned)))
    }
}

pub fn no_such_cluster(key: &Key) -> anyhow::Error {
    anyhow::anyhow!("there is no Cluster {} in namespace {}", key.name, key.namespace)
}
