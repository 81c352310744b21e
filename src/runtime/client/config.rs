//! Turns a kubeconfig into a client's settings.
//!
//! kube's own loader applies `NO_PROXY` by rules that are not Go's, fails on values that Go accepts, and cannot be told
//! to leave the environment alone. No message here quotes the file, which holds credentials.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use kube::config::{AuthInfo, Cluster, ExecAuthCluster, Kubeconfig, KubeconfigError};

use super::proxy;

/// Reads a kubeconfig. With no `path`, it reads the files that kubectl would.
pub fn read(path: Option<&Path>) -> Result<Kubeconfig> {
    path.map_or_else(Kubeconfig::read, Kubeconfig::read_from).map_err(|error| match error {
        KubeconfigError::ReadConfig(cause, _) => cause.into(),
        KubeconfigError::Parse(cause) => match cause.location() {
            Some(place) => anyhow!("line {} is not valid in a kubeconfig", place.line()),
            None => anyhow!("it is not a valid kubeconfig"),
        },
        other => anyhow!("{other}"),
    })
}

/// The settings of a context. With no `name`, it uses the current context.
pub fn of_context(file: &Kubeconfig, name: Option<&str>) -> Result<kube::Config> {
    let name = name.or(file.current_context.as_deref()).context("the kubeconfig has no current context")?;
    let context =
        file.contexts.iter().find(|named| named.name == name).and_then(|named| named.context.as_ref());
    let context = context.with_context(|| format!("the kubeconfig has no context {name}"))?;
    let cluster = file.clusters.iter().find(|named| named.name == context.cluster);
    let cluster = cluster.and_then(|named| named.cluster.as_ref()).context("the context names no cluster")?;
    let user = file.auth_infos.iter().find(|named| Some(&named.name) == context.user.as_ref());
    let mut config = of(cluster, user.and_then(|named| named.auth_info.clone()).unwrap_or_default())?;
    if let Some(namespace) = &context.namespace {
        config.default_namespace.clone_from(namespace);
    }
    Ok(config)
}

/// The settings for a cluster and a user. This reads the certificate authority's file, if `cluster` names one.
pub fn of(cluster: &Cluster, user: AuthInfo) -> Result<kube::Config> {
    const UNREADABLE: &str = "the kubeconfig's certificate authority cannot be read";
    let server = cluster.server.as_ref().and_then(|url| url.parse().ok());
    let mut config = kube::Config::new(server.context("the kubeconfig's server is not a URL")?);
    let loaded = ExecAuthCluster::try_from(cluster).ok().context(UNREADABLE)?;
    if let Some(bundle) = &loaded.certificate_authority_data {
        let blocks = pem::parse_many(bundle).ok().context(UNREADABLE)?;
        let certificates = blocks.into_iter().filter(|block| block.tag() == "CERTIFICATE");
        config.root_cert = Some(certificates.map(pem::Pem::into_contents).collect());
    }
    let own = cluster.proxy_url.clone().filter(|url| !url.is_empty());
    let proxy = own.or_else(|| proxy::choose(&config.cluster_url, |name| std::env::var(name).ok()));
    config.proxy_url = proxy.map(|url| url.parse().ok().context("the proxy is not a URL")).transpose()?;
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
    config.disable_compression = cluster.disable_compression == Some(true);
    config.tls_server_name.clone_from(&cluster.tls_server_name);
    config.auth_info = user;
    if let Some(plugin) = config.auth_info.exec.as_mut().filter(|plugin| plugin.provide_cluster_info) {
        plugin.cluster = Some(loaded);
    }
    Ok(config)
}
