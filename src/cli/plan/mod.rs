//! `capstan plan`: what applying some files would change, and which Machines it would replace.
//!
//! `input` reads the files, and `edit` has the API server try them. `server_side` and `admission` do what a dry run
//! cannot. The results are put into a cache of this command's own, over which `forecast` runs the controllers' code.
//! `sequence` does that for the states on the way too. `report` holds the findings, and `render` prints them.

mod admission;
mod diff;
mod edit;
mod forecast;
mod input;
mod render;
mod report;
mod rollouts;
mod sequence;
mod server_side;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::bail;
use capstan_api::{Cluster, MachineDeployment, MetaExt, Resource};
use capstan_runtime::{ApiClient, Cache, Filter, View, list_request};
use futures::StreamExt;
use serde_json::Value;

use self::edit::{Edit, Editor, Method};
use self::input::Document;
use self::report::{Forecast, Report};
use crate::cli::output::{FAILED, Format};
use crate::cli::target::Access;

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
        let method =
            if self.server_side { Method::ServerSide(self.field_manager) } else { Method::ClientSide };
        let namespace_only = self.namespace_only;
        let preview = Preview { server, method, namespace: &namespace, demanded, scope, namespace_only };
        let (edits, mut clusters) = preview.of(&documents, &mut warnings).await?;
        for stop in sequence::stops(&edits) {
            // A state that is refused or cannot be built starts nothing.
            let Ok((_, on_the_way)) = preview.of(&documents[..stop], &mut Vec::new()).await else { continue };
            let last = &documents[stop - 1].object;
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            let title = format!("{} {}", text(&last["kind"]), text(&last["metadata"]["name"]));
            sequence::compare(&on_the_way, &title, &mut clusters);
        }
        Ok(Report::new(edits.iter().filter_map(Edit::change).collect(), clusters, warnings))
    }
}

struct Preview<'a> {
    server: ApiClient,
    method: Method,
    namespace: &'a str,
    demanded: Option<String>,
    scope: &'a str,
    namespace_only: bool,
}

impl Preview<'_> {
    /// What follows from the state that `documents` leave.
    async fn of(
        &self,
        documents: &[Document],
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<(Vec<Edit>, Vec<Forecast>)> {
        let Self { namespace, scope, namespace_only, .. } = *self;
        let cache = Cache::new(self.server.clone(), scope);
        let view = View::new(&cache, Arc::new(|| {}));
        let (method, demanded) = (self.method.clone(), self.demanded.clone());
        let editor = Editor { cache: &cache, view: &view, method, namespace, demanded, scope };
        let edits = editor.overlay(documents, warnings).await?;

        if !scope.is_empty()
            && !namespace_only
            && let Some(class) = forecast::shared_class(&view, &edits).await?
        {
            bail!(
                "Clusters in any namespace may use ClusterClass {class}, and you may list only those in {namespace}: \
                 to count them alone, pass --namespace-only"
            );
        }

        let mut affected = forecast::affected(&view, &edits).await?;
        affected.retain(|cluster| !namespace_only || cluster.metadata.key().namespace == namespace);
        let forecasts = futures::stream::iter(affected)
            .map(|cluster| forecast::of(&cache, &view, cluster, &edits))
            .buffered(CLUSTERS_AT_A_TIME);
        let clusters = forecasts.collect().await;
        Ok((edits, clusters))
    }
}

/// Someone may see every Cluster and yet not its parts.
async fn may_list_everywhere(server: &ApiClient) -> anyhow::Result<bool> {
    for kind in [Cluster::KIND, MachineDeployment::KIND] {
        let path = list_request(&kind, &Filter::default(), 1, "")?;
        match server.read(&path, "application/json").await {
            Ok(_) => {}
            Err(error) if error.code() == Some(403) => return Ok(false),
            Err(error) => return Err(anyhow::Error::new(error).context(format!("listing {}s", kind.name))),
        }
    }
    Ok(true)
}
