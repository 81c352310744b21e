//! `capstan plan`: what applying some files would change, and which Machines it would replace.
//!
//! `input` reads the files, and `edit` sends them to the API server as dry runs. `server_side` and `admission` simulate
//! what a dry run cannot show. The results are overlaid on this command's own cache, and `forecast` runs the
//! controllers' code against that cache. `sequence` checks the intermediate states of the apply too. `report` has the
//! results, and `render` and `markdown` print them.

mod admission;
mod apply_method;
mod delays;
mod diff;
mod edit;
mod forecast;
mod grouping;
mod in_place;
mod input;
mod markdown;
mod namespaces;
mod prune;
mod render;
mod report;
mod rollouts;
mod sequence;
mod server_side;
mod warnings;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::bail;
use capstan_api::{Cluster, MachineDeployment, MetaExt, Resource};
use capstan_extensions::Extensions;
use capstan_runtime::{ApiClient, Cache, Filter, View, list_request};
use futures::StreamExt;
use serde_json::Value;

use self::apply_method::ApplyMethod;
use self::edit::{Edit, Editor};
use self::input::Document;
use self::namespaces::Namespaces;
use self::prune::Pruner;
use self::report::{Forecast, Report};
use crate::cli::output::{FAILED, Format};
use crate::cli::target::ConnectionArgs;
use clap::builder::NonEmptyStringValueParser;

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
    /// Also preview the deletion of objects that were applied before and are no longer in the files. Without --selector,
    /// it looks in the namespaces that the files have objects in.
    #[arg(long)]
    prune: bool,
    /// With --prune, the label selector that the objects of these files were applied with, such as your GitOps tool's.
    #[arg(short = 'l', long, requires = "prune", value_parser = NonEmptyStringValueParser::new())]
    selector: Option<String>,
    /// Exit with 1 only if more than this many Machines would be replaced, deleted, outdated or left to their provider.
    #[arg(long, value_name = "COUNT")]
    max_replaced: Option<usize>,
    /// Count only the Clusters in this namespace, even if Clusters in others use a changed ClusterClass.
    #[arg(long)]
    namespace_only: bool,
    #[command(flatten)]
    extensions: capstan_extensions::Options,
    #[command(flatten)]
    connection: ConnectionArgs,
    /// The output format.
    #[arg(short, long, value_enum, default_value = "text")]
    output: Output,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Text,
    Json,
    Markdown,
}

impl Args {
    pub async fn run(self) -> ExitCode {
        let (output, max_replaced) = (self.output, self.max_replaced);
        let report = self.plan().await.map(|report| Report { max_replaced, ..report });
        match output {
            Output::Text => Format::Text.print_report(report, render::text, exit_code),
            Output::Json => Format::Json.print_report(report, render::text, exit_code),
            Output::Markdown => {
                // The comment is posted whatever the exit status is, so it must say why there is no plan.
                if let Err(error) = &report {
                    _ = io::stdout().write_all(markdown::failure(error).as_bytes());
                }
                Format::Text.print_report(report, markdown::text, exit_code)
            }
        }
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
            ApplyMethod::ServerSide(self.field_manager.clone())
        } else {
            ApplyMethod::ClientSide
        };
        let namespace_only = self.namespace_only;
        let extensions = Extensions::for_command(&self.extensions, &client);
        let namespaces = Namespaces::read(&client, &documents, &method, &namespace).await?;
        let preview = Preview {
            namespaces: &namespaces,
            client,
            extensions,
            method,
            namespace: &namespace,
            namespace_flag,
            scope,
            namespace_only,
        };
        let prune = self
            .prune
            .then_some(Prune { selector: self.selector.as_deref(), field_manager: &self.field_manager });
        let (edits, mut clusters) = preview.of(&documents, prune, &mut warnings).await?;
        warnings.extend(warnings::missing_values(&clusters));
        for checkpoint in sequence::checkpoints(&edits) {
            // An intermediate state that is rejected, or cannot be computed, starts no rollout.
            let Ok((_, intermediate)) = preview.of(&documents[..checkpoint], None, &mut Vec::new()).await
            else {
                continue;
            };
            let last = &documents[checkpoint - 1].object;
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            let title = format!("{} {}", text(&last["kind"]), text(&last["metadata"]["name"]));
            sequence::compare(&intermediate, &title, &mut clusters);
        }
        let changes = namespaces.changes.iter().cloned().chain(edits.iter().filter_map(Edit::change));
        Ok(Report::new(changes.collect(), clusters, warnings))
    }
}

fn exit_code(report: &Report) -> u8 {
    match report.max_replaced {
        _ if report.totals.errors > 0 => FAILED,
        Some(_) => report.excess().is_some().into(),
        None => report.has_changes().into(),
    }
}

/// The flags of `--prune`. See [`Pruner`].
struct Prune<'a> {
    selector: Option<&'a str>,
    field_manager: &'a str,
}

/// The settings of one run. See [`Editor`] for the three namespaces.
struct Preview<'a> {
    client: ApiClient,
    namespaces: &'a Namespaces,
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
        prune: Option<Prune<'_>>,
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<(Vec<Edit>, Vec<Forecast>)> {
        let Self { namespace, namespaces, scope, namespace_only, .. } = *self;
        let cache = Cache::new(self.client.clone(), scope);
        let view = View::new(&cache, Arc::new(|| {}));
        let (method, namespace_flag) = (self.method.clone(), self.namespace_flag.clone());
        let editor =
            Editor { cache: &cache, view: &view, method, namespace, namespace_flag, namespaces, scope };
        let mut edits = editor.overlay(documents, warnings).await?;
        warnings.extend(warnings::unreached_defaults(&view, &edits).await?);
        if let Some(Prune { selector, field_manager }) = prune {
            let scope = self.namespace_flag.as_deref().unwrap_or(scope);
            edits.extend(
                Pruner { view: &view, selector, field_manager, namespace, scope }
                    .find(documents, &edits)
                    .await?,
            );
        }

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
