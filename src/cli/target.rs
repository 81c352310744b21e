//! The arguments that name a Cluster, as kubectl would take them.

use std::path::PathBuf;

use capstan_api::Key;
use capstan_runtime::ApiClient;

#[derive(clap::Args)]
pub struct Target {
    /// The name of the Cluster.
    cluster: String,
    #[command(flatten)]
    access: Access,
}

#[derive(clap::Args)]
pub struct Access {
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

impl Target {
    pub async fn locate(self) -> anyhow::Result<(ApiClient, Key)> {
        let (server, namespace) = self.access.locate().await?;
        Ok((server, Key::new(namespace, self.cluster)))
    }
}

impl Access {
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|name| !name.is_empty())
    }

    /// Also gives the namespace to work in.
    pub async fn locate(&self) -> anyhow::Result<(ApiClient, String)> {
        let (server, default) =
            ApiClient::locate(self.kubeconfig.as_deref(), self.context.as_deref()).await?;
        Ok((server, self.namespace().map_or(default, str::to_owned)))
    }
}

pub fn no_such_cluster(key: &Key) -> anyhow::Error {
    anyhow::anyhow!("there is no Cluster {} in namespace {}", key.name, key.namespace)
}
