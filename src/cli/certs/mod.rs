//! `capstan certs`: shows a cluster's certificates, and rotates its CAs and its ServiceAccount key.

mod rotate;
mod status;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show when each CA and certificate expires, and how far a rotation has come.
    Status(status::Args),
    /// Replace the CAs and the ServiceAccount key, go on with a rotation that has stopped, or take one back.
    Rotate(rotate::Args),
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        match self.command {
            Command::Status(args) => args.run().await,
            Command::Rotate(args) => args.run().await,
        }
    }
}
