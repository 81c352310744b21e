//! Lists and downloads the snapshots in a Cluster's bucket. This needs only a policy and its two Secrets, so it also works
//! in a new management cluster that has neither the Cluster nor a running manager.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use capstan_api::Timestamp;
use capstan_snapshots::{Details, Reason, SnapshotName};
use indicatif::HumanBytes;
use serde::Serialize;
use serde_json::json;

use super::bucket::{BucketArgs, OpenBucket};
use super::private_file::PrivateFile;
use crate::cli::output::Format;
use crate::cli::table;
use crate::cli::text::{age, sanitize, sanitize_json};

#[derive(clap::Args)]
pub(super) struct List {
    #[command(flatten)]
    bucket: BucketArgs,
    /// The output format.
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

#[derive(clap::Args)]
pub(super) struct Download {
    #[command(flatten)]
    bucket: BucketArgs,
    /// The snapshot, as `capstan etcd snapshots` lists it.
    #[arg(long, value_name = "NAME")]
    snapshot: SnapshotName,
    /// The file to create. It is not encrypted, and holds every Secret of the cluster, so only you can read it.
    #[arg(long, value_name = "FILE")]
    file: PathBuf,
    /// Also create this file, with the Secrets of the cluster's CAs and ServiceAccount key, for `kubectl create -f`.
    #[arg(long, value_name = "FILE")]
    keys_file: Option<PathBuf>,
}

/// `-o json` prints these, so their field names are a public interface.
#[derive(Serialize)]
#[serde(untagged)]
enum Listed {
    Readable(Details),
    Unreadable { name: String, problem: String },
}

impl List {
    pub(super) async fn run(self) -> Result<()> {
        let OpenBucket { bucket, location, .. } = self.bucket.open().await?;
        let mut listed: Vec<Listed> = Vec::new();
        for name in bucket.names().await? {
            listed.push(match bucket.manifest(name).await {
                Ok(manifest) => Listed::Readable(manifest.details),
                Err(it) if it.reason == Reason::Unreadable => {
                    Listed::Unreadable { name: name.to_string(), problem: it.message }
                }
                Err(failure) => return Err(failure.into()),
            });
        }
        let text = match self.output {
            Format::Json => sanitize_json(&serde_json::to_string_pretty(&json!({"snapshots": listed}))?),
            Format::Text if listed.is_empty() => format!("There is no snapshot in {location}."),
            Format::Text => {
                let headings = ["NAME", "AGE", "KUBERNETES", "ETCD", "REVISION", "SIZE", "STORED", "PROBLEM"];
                table::lines(headings, &Vec::from_iter(listed.iter().map(cells))).join("\n")
            }
        };
        Ok(writeln!(io::stdout(), "{text}")?)
    }
}

fn cells(listed: &Listed) -> [String; 8] {
    match listed {
        Listed::Readable(it) => [
            sanitize(&it.name),
            age(it.taken_at.0, Timestamp::now()),
            sanitize(&it.kubernetes_version),
            sanitize(&it.etcd_version),
            it.revision.to_string(),
            HumanBytes(it.size).to_string(),
            HumanBytes(it.stored_size).to_string(),
            String::new(),
        ],
        Listed::Unreadable { name, problem } => [name, "", "", "", "", "", "", problem].map(sanitize),
    }
}

impl Download {
    pub(super) async fn run(self) -> Result<()> {
        let (mut file, keys_file) = (
            PrivateFile::create(&self.file)?,
            self.keys_file.as_deref().map(PrivateFile::create).transpose()?,
        );
        let bucket = self.bucket.open().await?.bucket;
        let manifest = bucket.manifest(self.snapshot).await?;
        file.show_progress(manifest.details.size);
        bucket.download(&manifest, &mut file).await?;
        file.finish()?;
        if let Some(mut keys_file) = keys_file {
            serde_json::to_writer_pretty(
                &mut keys_file,
                &json!({"apiVersion": "v1", "kind": "List", "items": manifest.secrets()}),
            )?;
            keys_file.finish()?;
        }
        let Details { size, revision, .. } = manifest.details;
        eprintln!("Saved {} at revision {revision} in {}.", HumanBytes(size), self.file.display());
        Ok(())
    }
}
