//! Asks before a command does what cannot be undone.

use std::io::{self, Write};

use anyhow::{Result, ensure};

#[derive(clap::Args)]
pub struct Confirmation {
    /// Do not ask for confirmation.
    #[arg(long)]
    yes: bool,
}

impl Confirmation {
    /// The user has to type the Cluster's name, because a "y" is also typed for the wrong cluster.
    pub async fn ask(&self, cluster: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        print!("To go on, type the Cluster's name: ");
        io::stdout().flush()?;
        // On a thread of its own, so that Ctrl-C is noticed meanwhile.
        let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next().transpose()).await??;
        ensure!(answer.is_some_and(|it| it.trim() == cluster), "not confirmed, so nothing was changed");
        Ok(())
    }
}
