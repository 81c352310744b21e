//! `capstan kubeconfig`: prints a workload cluster's kubeconfig, or issues a short-lived one for a user.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use capstan_api::names::secret;
use capstan_api::pki::{self, Algorithm, Authority, SecretPurpose, Subject};
use capstan_api::{Key, Timestamp};
use capstan_runtime::{ApiClient, parse_duration};
use clap::builder::NonEmptyStringValueParser;
use k8s_openapi::api::core::v1::Secret;

use crate::cli::target::{self, ClusterArgs};

/// Kubernetes cannot revoke a client certificate, so its lifetime is the only limit on it.
const MAX_TTL: Duration = Duration::from_hours(30 * 24);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: ClusterArgs,
    /// Issue a new kubeconfig for this user of the workload cluster, instead of printing the administrator's.
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    user: Option<String>,
    /// A group that the user is in. It may be repeated.
    #[arg(long, requires = "user", value_parser = NonEmptyStringValueParser::new())]
    group: Vec<String>,
    /// How long the new kubeconfig is valid, up to 720h. It cannot be revoked before then.
    #[arg(long, requires = "user", default_value = "8h", value_parser = parse_ttl, value_name = "DURATION")]
    ttl: Duration,
}

fn parse_ttl(text: &str) -> Result<Duration, &'static str> {
    let ttl = parse_duration(text)?;
    if ttl <= MAX_TTL { Ok(ttl) } else { Err("it must be at most 720h") }
}

impl Args {
    pub async fn run(self) -> Result<()> {
        let (client, cluster) = self.target.locate().await?;
        let mut kubeconfig = admin_kubeconfig(&client, &cluster).await?;
        if let Some(user) = &self.user {
            kubeconfig = self.issue(&client, &cluster, &kubeconfig, user).await?.into_bytes();
        }
        Ok(std::io::stdout().write_all(&kubeconfig)?)
    }

    /// The key is generated here and stored nowhere. The address and the trusted CAs are those of `admin`.
    async fn issue(&self, client: &ApiClient, cluster: &Key, admin: &[u8], user: &str) -> Result<String> {
        let server = pki::kubeconfig_server(admin).context("the cluster's kubeconfig names no server")?;
        let authority = client_authority(client, cluster, admin).await?;
        let trusted = pki::kubeconfig_authorities(admin).context("the cluster's kubeconfig has no CA")?;
        let groups: Vec<&str> = self.group.iter().map(String::as_str).collect();
        let subject = Subject::Client { name: user, groups: &groups };
        let pair = authority.issue(subject, Algorithm::EcdsaP256, self.ttl.try_into()?, Timestamp::now())?;
        eprintln!("Issued a kubeconfig that is valid until {}.", pki::validity(&pair.certificate)?.not_after);
        Ok(pki::kubeconfig(&cluster.name, &server, &trusted, user, &pair))
    }
}

pub(super) async fn admin_kubeconfig(client: &ApiClient, cluster: &Key) -> Result<Vec<u8>> {
    let key = cluster.sibling(secret::kubeconfig(&cluster.name));
    let Some(found) = target::read::<Secret>(client, &key).await? else {
        target::read_cluster(client, cluster).await?;
        bail!("Secret {key} does not exist: a control plane creates it once it has an endpoint");
    };
    let data = found.data.and_then(|mut data| data.remove(secret::VALUE));
    Ok(data.with_context(|| format!("Secret {key} has no key {:?}", secret::VALUE))?.0)
}

/// The CA that issued the administrator's certificate, which is therefore one that the API server trusts for clients.
/// With kubeadm that is the cluster's CA. RKE2 and k3s have a separate one.
async fn client_authority(client: &ApiClient, cluster: &Key, admin: &[u8]) -> Result<Authority> {
    let certificate = pki::kubeconfig_client_certificate(admin).context(
        "the cluster's kubeconfig has no client certificate: get a short-lived one from its provider instead",
    )?;
    let names = [SecretPurpose::ClusterCa.secret_name(&cluster.name), format!("{}-cca", cluster.name)];
    for key in names.iter().map(|name| cluster.sibling(name)) {
        let Some(found) = target::read::<Secret>(client, &key).await? else { continue };
        let pair = SecretPurpose::ClusterCa.read(&found)?;
        ensure!(
            !pair.key.is_empty(),
            "Secret {key} has no private key, so only the CA's owner can issue certificates"
        );
        let authority = Authority::load(&pair).with_context(|| format!("Secret {key}"))?;
        if authority.is_issuer_of(&certificate)? {
            return Ok(authority);
        }
    }
    bail!("neither Secret {} nor {} has the CA that issued the cluster's kubeconfig", names[0], names[1])
}
