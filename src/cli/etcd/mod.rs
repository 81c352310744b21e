//! `capstan etcd`: takes a snapshot of a workload cluster's etcd, and lists, downloads and restores those in its bucket.

mod bucket;
mod private_file;
mod restore;
mod stored;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use capstan_api::pki::SecretPurpose;
use capstan_workload::etcd::EtcdSnapshot;
use indicatif::HumanBytes;
use k8s_openapi::api::core::v1::Secret;

use self::private_file::PrivateFile;
use crate::cli::kubeconfig::admin_kubeconfig;
use crate::cli::target::{self, ClusterArgs};
use crate::cli::text::sanitize;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Take a snapshot now, and save it in a file that etcd's own tools restore.
    Snapshot(Snapshot),
    /// List the snapshots that an EtcdSnapshotPolicy has stored.
    Snapshots(stored::List),
    /// Decrypt a stored snapshot into a file that etcd's own tools restore.
    Download(stored::Download),
    /// Replace the control plane with one that starts from a stored snapshot. Every later write is lost.
    Restore(restore::Args),
}

#[derive(clap::Args)]
struct Snapshot {
    #[command(flatten)]
    target: ClusterArgs,
    /// The file to create. It is not encrypted, and holds every Secret of the cluster, so only you can read it.
    #[arg(long, value_name = "FILE")]
    file: PathBuf,
}

impl Args {
    pub async fn run(self) -> Result<()> {
        // To drop the work removes a file that is not complete.
        tokio::select! {
            result = self.command.run() => result,
            _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
        }
    }
}

impl Command {
    async fn run(self) -> Result<()> {
        match self {
            Self::Snapshot(args) => args.run().await,
            Self::Snapshots(args) => args.run().await,
            Self::Download(args) => args.run().await,
            Self::Restore(args) => args.run().await,
        }
    }
}

impl Snapshot {
    async fn run(self) -> Result<()> {
        let mut file = PrivateFile::create(&self.file)?;
        let (management, cluster) = self.target.locate().await?;
        let workload = capstan_workload::client_of(&admin_kubeconfig(&management, &cluster).await?)?;
        let key = cluster.sibling(SecretPurpose::EtcdCa.secret_name(&cluster.name));
        let secret = target::read::<Secret>(&management, &key).await?;
        let secret = secret.with_context(|| {
            format!("Secret {key} does not exist, so Capstan does not run this cluster's etcd")
        })?;
        let authority = SecretPurpose::EtcdCa.read(&secret)?;
        ensure!(
            !authority.key.is_empty(),
            "Secret {key} has no private key, as with an external etcd: use that etcd's own tools"
        );

        let mut snapshot = EtcdSnapshot::start(&workload, &authority).await?;
        file.show_progress(snapshot.source.size);
        while let Some(chunk) = snapshot.next().await? {
            file.write_all(&chunk)?;
        }
        file.finish()?;
        let source = &snapshot.source;
        let (size, version) = (HumanBytes(source.size), sanitize(&source.etcd_version));
        eprintln!(
            "Saved {size} at revision {} of etcd {version} in {}.",
            source.revision,
            self.file.display()
        );
        Ok(())
    }
}
