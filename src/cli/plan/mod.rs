//! `capstan plan`: what applying some files would change, and which Machines it would replace.
//!
//! `input` reads the files, and `edit` has the API server try them. `server_side` and `admission` do what a dry run
//! cannot. The results are put into a cache of this command's own, over which `forecast` runs the controllers' code.
//! `report` holds the findings, and `render` prints them.

mod admission;
mod diff;
mod edit;
mod forecast;
mod input;
mod render;
mod report;
mod rollouts;
mod server_side;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::bail;
use futures::StreamExt;

use self::edit::{Editor, Method};
use self::report::Report;
use super::output::{FAILED, Format};
use super::target::Access;
use crate::api::{Cluster, MachineDeployment, MetaExt, Resource};
use crate::runtime::{Cache, Server, View};

const CLUSTERS_AT_A_TIME: usize = 8;

#[derive(clap::Args)]
#[command(after_help = "Exits with 0 if nothing would change, 1 if something would, and 2 on an error.")]
pub struct Args {
    /// A file, a folder of .yaml, .yml and .json files, or - for standard input.
    #[arg(short, long, required = true, value_delimiter = ',', value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// Read the folders within a folder too.
    #[arg(short = 'R', long)]
    recursive: bool,
    /// Preview `kubectl apply --server-side --force-conflicts`.
    #[arg(long)]
    server_side: bool,
    /// The field manager of that apply.
    #[arg(long, default_value = "kubectl", value_name = "NAME")]
    field_manager: String,
    /// Count only the Clusters of the namespace, though a class may have others.
    #[arg(long)]
    namespace_only: bool,
    #[command(flatten)]
    access: Access,
    /// The output format.
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

impl Args {
    pub async fn run(self) -> ExitCode {
        let code =
            |report: &Report| if report.totals.errors > 0 { FAILED } else { report.has_changes().into() };
        self.output.deliver(self.plan().await, render::text, code)
    }

    async fn plan(self) -> anyhow::Result<Report> {
        let documents = input::read(&self.filename, self.recursive)?;
        let demanded = self.access.namespace().map(str::to_owned);
        let (server, namespace) = self.access.locate().await?;
        let mut warnings = Vec::new();
        let scope = if may_list_everywhere(&server).await? {
            ""
        } else {
            warnings.push(format!("You may not list every Cluster, so only those in {namespace} are shown"));
            &namespace
        };
        let cache = Cache::new(server, scope);
        let view = View::new(&cache, Arc::new(|| {}));
        let method =
            if self.server_side { Method::ServerSide(self.field_manager) } else { Method::ClientSide };
        let editor = Editor { cache: &cache, view: &view, method, namespace: &namespace, demanded, scope };
        let edits = editor.suppose(documents, &mut warnings).await?;

        if !scope.is_empty()
            && !self.namespace_only
            && let Some(class) = forecast::shared_class(&view, &edits).await?
        {
            bail!(
                "Clusters in any namespace may use ClusterClass {class}, and you may list only those in {namespace}: \
                 to count them alone, pass --namespace-only"
            );
        }

        let mut affected = forecast::affected(&view, &edits).await?;
        affected.retain(|cluster| !self.namespace_only || cluster.metadata.key().namespace == namespace);
        let forecasts = futures::stream::iter(affected);
        let forecasts = forecasts
            .map(|cluster| forecast::of(&cache, &view, cluster, &edits))
            .buffered(CLUSTERS_AT_A_TIME);
        let clusters = forecasts.collect().await;
        Ok(Report::new(edits.iter().filter_map(edit::Edit::change).collect(), clusters, warnings))
    }
}

/// Someone may see every Cluster and yet not its parts.
async fn may_list_everywhere(server: &Server) -> anyhow::Result<bool> {
    for kind in [Cluster::KIND, MachineDeployment::KIND] {
        let path = format!("/apis/{}/{}?limit=1", kind.api_version(), kind.plural);
        match server.read(&path, "application/json").await {
            Ok(_) => {}
            Err(error) if error.code() == Some(403) => return Ok(false),
            Err(error) => return Err(anyhow::Error::new(error).context(format!("listing {}s", kind.name))),
        }
    }
    Ok(true)
}
