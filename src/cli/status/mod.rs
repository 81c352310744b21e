//! `capstan status`: a row for each Cluster, problems first.
//!
//! It reads nothing but the Clusters. Everything in a row is something that the manager keeps in a Cluster's status.

mod render;
mod row;
#[cfg(test)]
mod tests;

use capstan_api::Cluster;
use capstan_runtime::{Cache, Filter, View};
use serde::Serialize;

use self::row::Row;
use crate::cli::output::Format;
use crate::cli::screen::{Changes, Screen};
use crate::cli::target::ConnectionArgs;

#[derive(clap::Args)]
pub struct Args {
    /// Show the Clusters of all namespaces.
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Show only the Clusters that this label selector matches, such as env=prod.
    #[arg(short = 'l', long, default_value = "", hide_default_value = true)]
    selector: String,
    #[command(flatten)]
    connection: ConnectionArgs,
    /// Keep showing the Clusters as they change.
    #[arg(short, long)]
    watch: bool,
    /// The output format.
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

/// `-o json` prints this type, so its field names are a public interface.
#[derive(Serialize)]
struct Report {
    /// `None` stands for all namespaces.
    #[serde(skip)]
    namespace: Option<String>,
    clusters: Vec<Row>,
    /// Why a watch cannot read the Clusters just now.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let (client, namespace) = self.connection.locate().await?;
        let namespace = (!self.all_namespaces).then_some(namespace);
        let filter =
            Filter { labels: self.selector, ..Filter::namespace(namespace.as_deref().unwrap_or_default()) };
        let (cache, changes) = (Cache::new(client, &filter.namespace), Changes::default());
        let mut screen = Screen::new(self.output, self.watch);

        let mut view = changes.view(&cache);
        let mut report = Report { namespace, clusters: read(&view, &filter).await?, error: None };
        screen.show(&report)?;
        if !self.watch {
            return Ok(());
        }
        loop {
            screen.refresh_until(&changes, &report).await?;
            // The watch lasts only while some view uses it, so the old view stays until the new one has read.
            let _previous = std::mem::replace(&mut view, changes.view(&cache));
            (report.clusters, report.error) = match read(&view, &filter).await {
                Ok(rows) => (rows, None),
                Err(error) => (Vec::new(), Some(format!("{error:#}"))),
            };
            screen.show(&report)?;
        }
    }
}

async fn read(view: &View, filter: &Filter) -> anyhow::Result<Vec<Row>> {
    let listed = view.select_partial::<Cluster>(filter).await?;
    let unreadable = listed.undecodable.iter().map(|broken| Row::unreadable(&broken.metadata, &broken.cause));
    let mut rows: Vec<Row> =
        listed.objects.iter().map(|cluster| Row::of(cluster)).chain(unreadable).collect();
    rows.sort_by(|a, b| (a.severity, &a.namespace, &a.name).cmp(&(b.severity, &b.namespace, &b.name)));
    Ok(rows)
}
