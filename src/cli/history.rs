//! `capstan history`: the Machines of a Cluster that were deleted or updated in place, with when and why.

use std::process::ExitCode;

use capstan_controllers::history::{self, Entry};
use serde::Serialize;

use crate::cli::output::Format;
use crate::cli::table;
use crate::cli::target::{self, ClusterArgs};
use crate::cli::text::sanitize;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: ClusterArgs,
    /// The output format.
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

/// `-o json` prints this type, so its field names are a public interface.
#[derive(Serialize)]
struct Report {
    entries: Vec<Entry>,
}

impl Args {
    pub async fn run(self) -> ExitCode {
        let report = async {
            let (client, key) = self.target.locate().await?;
            let cluster = target::read_cluster(&client, &key).await?;
            Ok(Report { entries: history::read(&client, &cluster).await? })
        };
        self.output.print_report(report.await, text, |_| 0)
    }
}

fn text(report: &Report) -> String {
    if report.entries.is_empty() {
        return "No Machine is on record as deleted or updated.\n".to_owned();
    }
    let cells = |entry: &Entry| {
        let (time, action) = (entry.time.0.to_string(), format!("{:?}", entry.action));
        let [node, cause] = [&entry.node, &entry.cause].map(|text| text.as_deref().unwrap_or_default());
        [&time, &entry.machine, node, &action, &entry.reason, cause].map(sanitize)
    };
    let rows = Vec::from_iter(report.entries.iter().map(cells));
    table::lines(["TIME", "MACHINE", "NODE", "ACTION", "REASON", "CAUSE"], &rows).join("\n") + "\n"
}
