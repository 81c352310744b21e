//! `capstan plan`: what applying some files would change, and which Machines it would replace.
//!
//! `input` reads the files, and `edit` sends them to the API server as dry runs. `server_side` and `admission` simulate
//! what a dry run cannot show. The results are overlaid on this command's own cache, and `forecast` runs the
//! controllers' code against that cache. `sequence` checks the intermediate states of the apply too. `report` has the
//! results, and `render` prints them.

mod admission;
mod diff;
mod edit;
mod forecast;
mod in_place;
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
use capstan_extensions::Extensions;
use capstan_runtime::{ApiClient, Cache, Filter, View, list_request};
use futures::StreamExt;
use serde_json::Value;

use self::edit::{ApplyMethod, Edit, Editor};
use self::input::Document;
use self::report::{Forecast, Report};
use crate::cli::output::{FAILED, Format};
use crate::cli::target::ConnectionArgs;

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
    /// Count only the Clusters in this namespace, even if Clusters in others use a changed ClusterClass.
    #[arg(long)]
    namespace_only: bool,
    #[command(flatten)]
    extensions: capstan_extensions::Options,
    #[command(flatten)]
    connection: ConnectionArgs,
    /// The output format.
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

impl Args {
    pub async fn run(self) -> ExitCode {
        let code =
            |report: &Report| if report.totals.errors > 0 { FAILED } else { report.has_changes().into() };
        self.output.print_report(self.plan().await, render::text, code)
    }

    async fn plan(self) -> anyhow::Result<Report> {
        let documents = input::read(&self.filename, self.recursive)?;
        let namespace_flag = self.connection.namespace().map(str::to_owned);
        let (client, namespace) = self.connection.locate().await?;
        let mut warnings = Vec::new();
        let scope = if may_list_everywhere(&client).await? {
            ""
        } else {
            warnings.push(format!("You may not list every Cluster, so only those in {namespace} are shown"));
            &namespace
        };
        let method = if self.server_side {
            ApplyMethod::ServerSide(self.field_manager)
        } else {
            ApplyMethod::ClientSide
        };
        let namespace_only = self.namespace_only;
        let extensions = Extensions::for_command(&self.extensions, &client);
        let preview = Preview {
            client,
            extensions,
            method,
            namespace: &namespace,
            namespace_flag,
            scope,
            namespace_only,
        };
        let (edits, mut clusters) = preview.of(&documents, &mut warnings).await?;
        for checkpoint in sequence::checkpoints(&edits) {
            // An intermediate state that is rejected, or cannot be computed, starts no rollout.
            let Ok((_, intermediate)) = preview.of(&documents[..checkpoint], &mut Vec::new()).await else {
                continue;
            };
            let last = &documents[checkpoint - 1].object;
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            let title = format!("{} {}", text(&last["kind"]), text(&last["metadata"]["name"]));
            sequence::compare(&intermediate, &title, &mut clusters);
        }
        Ok(Report::new(edits.iter().filter_map(Edit::change).collect(), clusters, warnings))
    }
}

/// The settings of one run. See [`Editor`] for the three namespaces.
struct Preview<'a> {
    client: ApiClient,
    extensions: Extensions,
    method: ApplyMethod,
    namespace: &'a str,
    namespace_flag: Option<String>,
    scope: &'a str,
    namespace_only: bool,
}

impl Preview<'_> {
    /// The edits that `documents` make, and the forecast for each affected Cluster.
    async fn of(
        &self,
        documents: &[Document],
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<(Vec<Edit>, Vec<Forecast>)> {
        let Self { namespace, scope, namespace_only, .. } = *self;
        let cache = Cache::new(self.client.clone(), scope);
        let view = View::new(&cache, Arc::new(|| {}));
        let (method, namespace_flag) = (self.method.clone(), self.namespace_flag.clone());
        let editor = Editor { cache: &cache, view: &view, method, namespace, namespace_flag, scope };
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
            .map(|cluster| async {
                // The extensions' replies are kept in the view, and must not add up over a fleet.
                let view = View::new(&cache, Arc::new(|| {}));
                forecast::of(&cache, &view, &self.extensions, cluster, &edits).await
            })
            .buffered(CLUSTERS_AT_A_TIME);
        let clusters = forecasts.collect().await;
        Ok((edits, clusters))
    }
}

/// Whether the user may list in all namespaces. MachineDeployments are tried too, because a user may be allowed to see
/// every Cluster but not its objects.
async fn may_list_everywhere(client: &ApiClient) -> anyhow::Result<bool> {
    for kind in [Cluster::KIND, MachineDeployment::KIND] {
        let path = list_request(&kind, &Filter::default(), 1, "")?;
        match client.read(&path, "application/json").await {
            Ok(_) => {}
            Err(error) if error.code() == Some(403) => return Ok(false),
            Err(error) => return Err(anyhow::Error::new(error).context(format!("listing {}s", kind.name))),
        }
    }
    Ok(true)
}
