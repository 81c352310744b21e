//! `capstan describe`: a cluster as a tree, with what is blocking it.
//!
//! `gather` reads the objects, `diagnose` turns them into a `tree`, and `render` lays that out.

mod diagnose;
mod discovery;
mod gather;
mod object_status;
mod render;
#[cfg(test)]
mod tests;
mod tree;

use capstan_api::MetaExt;
use capstan_runtime::Cache;

use self::gather::Gatherer;
use self::tree::Report;
use crate::cli::output::Format;
use crate::cli::screen::{Changes, Screen};
use crate::cli::target::{self, ClusterArgs};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: ClusterArgs,
    /// Keep showing the cluster as it changes, until it is gone.
    #[arg(short, long)]
    watch: bool,
    /// The output format.
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let (client, key) = self.target.locate().await?;
        let cache = Cache::new(client.clone(), &key.namespace);
        let changes = Changes::default();
        let mut gatherer = Gatherer::new(client.clone(), key.clone());
        let mut screen = Screen::new(self.output, self.watch);

        // The view's subscriptions last as long as it does.
        let mut view = changes.view(&cache);
        let Some(first) = gatherer.gather(&view).await? else {
            return Err(target::no_such_cluster(&client, &key).await);
        };
        let uid = first.cluster.metadata.uid().to_owned();
        let mut report = Report::new(&key, diagnose::cluster(&first));
        drop(first);
        screen.show(&report)?;
        if !self.watch {
            return Ok(());
        }
        loop {
            screen.refresh_until(&changes, &report).await?;
            view = changes.view(&cache);
            let tree = match gatherer.gather(&view).await {
                Ok(Some(found)) if found.cluster.metadata.uid() == uid => diagnose::cluster(&found),
                Ok(_) => return Ok(screen.show_gone(&key)?),
                Err(error) => diagnose::unreadable_cluster(&key, format!("{error:#}")),
            };
            report = Report::new(&key, tree);
            screen.show(&report)?;
        }
    }
}
