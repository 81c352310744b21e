//! `capstan describe`: a cluster as a tree, with what is blocking it.
//!
//! `gather` reads the objects, `diagnose` turns them into a `tree`, `render` lays that out, and `screen` prints it.

mod diagnose;
mod discovery;
mod gather;
mod object_status;
mod render;
mod screen;

#[cfg(test)]
mod tests;
mod tree;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::MetaExt;
use capstan_runtime::{Cache, View};
use tokio::sync::Notify;

use self::gather::Gatherer;
use self::screen::Screen;
use self::tree::Report;
use crate::cli::output::Format;
use crate::cli::target::{self, ClusterArgs};
use crate::cli::text;

/// One change usually causes several more in other objects. Waiting this long shows them all in one frame.
const DEBOUNCE: Duration = Duration::from_millis(200);
/// How often a terminal is redrawn to keep the ages current. A redraw makes no request.
const REDRAW_INTERVAL: Duration = Duration::from_secs(1);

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
        match self.describe().await {
            Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => {
                Ok(())
            }
            // An error may quote the API server or an object, so its control characters are escaped.
            result => result.map_err(|error| anyhow::anyhow!(text::sanitize(&format!("{error:#}")))),
        }
    }

    async fn describe(self) -> anyhow::Result<()> {
        let (client, key) = self.target.locate().await?;
        let cache = Cache::new(client.clone(), &key.namespace);
        let changed = Arc::new(Notify::new());
        let open_view = || {
            let changed = changed.clone();
            View::new(&cache, Arc::new(move || changed.notify_one()))
        };
        let mut gatherer = Gatherer::new(client, key.clone());
        let mut screen = Screen::new(self.output, self.watch);

        // The view's subscriptions last as long as it does.
        let mut view = open_view();
        let first = gatherer.gather(&view).await?.ok_or_else(|| target::no_such_cluster(&key))?;
        let uid = first.cluster.metadata.uid().to_owned();
        let mut report = Report::new(&key, diagnose::cluster(&first));
        drop(first);
        screen.show(&report)?;
        if !self.watch {
            return Ok(());
        }
        loop {
            while tokio::time::timeout(REDRAW_INTERVAL, changed.notified()).await.is_err() {
                screen.refresh(&report)?;
            }
            tokio::time::sleep(DEBOUNCE).await;
            view = open_view();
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
