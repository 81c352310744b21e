//! `capstan preflight`: what would stop a safe take-over from Cluster API, or a return to it.
//!
//! Each Cluster gets the same check that the manager makes, from `controllers::take_over`. `installation` checks the
//! management cluster as a whole.

mod installation;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use capstan_api::names::provider;
use capstan_api::{Cluster, Key, MetaExt, Resource};
use capstan_controllers::machine::SyncPatterns;
use capstan_controllers::take_over::{self, Direction, Finding, Reason};
use capstan_extensions::Extensions;
use capstan_runtime::{Cache, Filter, Rate, View, list_request};
use capstan_workload::WorkloadClusters;
use futures::StreamExt;
use serde::Serialize;
use tokio::sync::Notify;

use crate::cli::output::Format;
use crate::cli::target::ConnectionArgs;
use crate::cli::text;

const CLUSTERS_AT_A_TIME: usize = 16;
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
const WORKLOAD_RATE: Rate = Rate { per_second: 20.0, burst: 30 };
const TIME_TO_CONNECT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(
    mut_arg("namespace", |flag| flag.help("Check this namespace alone [default: all]")),
    after_help = "Exits with 0 if nothing is found, 1 if something is, and 2 on an error."
)]
pub struct Args {
    /// Check a return to Cluster API, not a take-over.
    #[arg(long)]
    hand_back: bool,
    /// Whether Capstan is to take KubeadmConfigs over too, as the chart's kubeadmBootstrap.enabled says.
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_name = "BOOL")]
    kubeadm_bootstrap: bool,
    /// Whether Capstan is to take KubeadmControlPlanes over too, as the chart's kubeadmControlPlane.enabled says.
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_name = "BOOL")]
    kubeadm_control_plane: bool,
    #[command(flatten)]
    sync_patterns: SyncPatterns,
    #[command(flatten)]
    extensions: capstan_extensions::Options,
    #[command(flatten)]
    connection: ConnectionArgs,
    /// The output format.
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

/// `-o json` prints this type, so its field names are a public interface.
#[derive(Serialize)]
struct Report {
    /// The findings about the management cluster as a whole.
    findings: Vec<Finding>,
    clusters: Vec<ClusterFindings>,
}

#[derive(Serialize)]
struct ClusterFindings {
    namespace: String,
    name: String,
    findings: Vec<Finding>,
}

impl Args {
    pub async fn run(self) -> ExitCode {
        self.output.print_report(self.check().await, Report::text, |report| (report.count() > 0).into())
    }

    /// The Cluster API providers that Capstan does not take over, and that therefore keep running.
    fn providers_left(&self) -> Vec<&'static str> {
        let taken = [
            (provider::BOOTSTRAP, self.kubeadm_bootstrap),
            (provider::KUBEADM_CONTROL_PLANE, self.kubeadm_control_plane),
        ];
        taken.into_iter().filter(|(_, is_taken)| !is_taken).map(|(name, _)| name).collect()
    }

    async fn check(&self) -> anyhow::Result<Report> {
        let (client, _) = self.connection.locate().await?;
        let namespace = self.connection.namespace().unwrap_or_default();
        let (direction, mut findings) = if self.hand_back {
            (Direction::HandBack, installation::hand_back_findings(&client, namespace).await?)
        } else {
            (
                Direction::TakeOver { with_kubeadm_bootstrap: self.kubeadm_bootstrap },
                installation::take_over_findings(&client, &self.providers_left()).await?,
            )
        };
        let Some(listed) = installation::list(&client, &Cluster::KIND, namespace).await? else {
            anyhow::ensure!(!findings.is_empty(), "this cluster does not serve Cluster API's resources");
            return Ok(Report { findings, clusters: Vec::new() });
        };
        // A ClusterClass may be in another namespace, so read all namespaces if the user is allowed to.
        let everywhere = list_request(&Cluster::KIND, &Filter::default(), 1, "")?;
        let scope = match client.read(&everywhere, "application/json").await {
            Err(error) if error.code() == Some(403) => namespace,
            other => other.map(|_| "").context("listing Clusters")?,
        };
        let extensions = Extensions::for_command(&self.extensions, &client);
        let cache = Cache::new(client, scope);
        if !self.hand_back {
            let idle = take_over::check_idle_classes(&View::new(&cache, Arc::new(|| {})), namespace).await;
            findings.extend(idle.unwrap_or_else(|wait| vec![Finding::new(Reason::NotChecked, wait.message)]));
        }
        let workloads = WorkloadClusters::new(&cache, PROBE_INTERVAL, WORKLOAD_RATE);
        let checks = futures::stream::iter(listed).map(async |metadata| {
            let key = metadata.key();
            let findings =
                check_cluster(&cache, &workloads, &extensions, &key, direction, &self.sync_patterns).await;
            ClusterFindings { namespace: key.namespace, name: key.name, findings }
        });
        Ok(Report { findings, clusters: checks.buffered(CLUSTERS_AT_A_TIME).collect().await })
    }
}

/// Checks one Cluster. While the connection to the workload cluster is still being opened, the check is repeated on
/// each change, for up to [`TIME_TO_CONNECT`].
async fn check_cluster(
    cache: &Cache,
    workloads: &WorkloadClusters,
    extensions: &Extensions,
    key: &Key,
    direction: Direction,
    sync_patterns: &SyncPatterns,
) -> Vec<Finding> {
    let deadline = tokio::time::Instant::now() + TIME_TO_CONNECT;
    loop {
        let changed = Arc::new(Notify::new());
        let notify = changed.clone();
        let view = View::new(cache, Arc::new(move || notify.notify_one()));
        let findings = match view.get::<Cluster>(key).await {
            Ok(Some(cluster)) => {
                take_over::check(&view, workloads, extensions, &cluster, direction, sync_patterns).await
            }
            Ok(None) => Vec::new(),
            Err(wait) => vec![Finding::new(Reason::NotChecked, wait.message)],
        };
        let is_connecting = findings.iter().any(|finding| finding.reason == Reason::Connecting);
        let has_time = tokio::time::Instant::now() < deadline;
        if !is_connecting || !has_time || tokio::time::timeout_at(deadline, changed.notified()).await.is_err()
        {
            return findings;
        }
    }
}

impl Report {
    fn count(&self) -> usize {
        self.findings.len() + self.clusters.iter().map(|cluster| cluster.findings.len()).sum::<usize>()
    }

    fn text(&self) -> String {
        let clusters =
            self.clusters.iter().map(|it| (format!("Cluster {}/{}", it.namespace, it.name), &it.findings));
        let sections = [("Management cluster".to_owned(), &self.findings)].into_iter().chain(clusters);
        let mut lines = Vec::new();
        for (title, findings) in sections.filter(|(_, findings)| !findings.is_empty()) {
            lines.push(title);
            lines.extend(
                findings.iter().map(|finding| format!("  {:?}: {}", finding.reason, finding.message)),
            );
            lines.push(String::new());
        }
        let counted =
            |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        lines.push(format!(
            "{} checked: {}.",
            counted(self.clusters.len(), "Cluster"),
            counted(self.count(), "finding")
        ));
        lines.iter().map(|line| text::sanitize(line) + "\n").collect()
    }
}
