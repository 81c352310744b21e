//! `capstan describe`: a cluster as a tree, with what is blocking it.
//!
//! `gather` reads the objects, `diagnose` turns them into a `tree`, `render` lays that out, and `screen` prints it.

mod diagnose;
mod discovery;
mod gather;
mod render;
mod screen;
mod subject;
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
use crate::cli::target::{self, Target};
use crate::cli::text;

/// One change usually brings several more, on other kinds. This makes them one frame.
const SETTLE: Duration = Duration::from_millis(200);
/// Keeps the ages on a terminal current. It makes no request.
const TICK: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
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
            // An error may quote the server, or an object.
            result => result.map_err(|error| anyhow::anyhow!(text::inert(&format!("{error:#}")))),
        }
    }

    async fn describe(self) -> anyhow::Result<()> {
        let (server, key) = self.target.locate().await?;
        let cache = Cache::new(server.clone(), &key.namespace);
        let changed = Arc::new(Notify::new());
        let open_view = || {
            let changed = changed.clone();
            View::new(&cache, Arc::new(move || changed.notify_one()))
        };
        let mut gatherer = Gatherer::new(server, key.clone());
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
            while tokio::time::timeout(TICK, changed.notified()).await.is_err() {
                screen.refresh(&report)?;
            }
            tokio::time::sleep(SETTLE).await;
            view = open_view();
            let tree = match gatherer.gather(&view).await {
                Ok(Some(found)) if found.cluster.metadata.uid() == uid => diagnose::cluster(&found),
                Ok(_) => return Ok(screen.show_gone(&key)?),
                Err(error) => diagnose::out_of_sight(&key, format!("{error:#}")),
            };
            report = Report::new(&key, tree);
            screen.show(&report)?;
        }
    }
}
