//! The command line. Each subcommand has its own module.

mod crds;
mod describe;
mod kubeconfig;
mod output;
mod plan;
mod preflight;
mod run;
#[cfg(feature = "sandbox")]
mod sandbox;
mod target;
mod text;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

/// Creates, upgrades, heals and deletes Kubernetes clusters through Cluster API's resources.
#[derive(Parser)]
#[command(name = "capstan", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the manager.
    // The last value of a flag wins, so that the chart's extraArgs can override its own.
    #[command(args_override_self = true)]
    Run(Box<run::Args>),
    /// Print the CustomResourceDefinitions.
    Crds(crds::Args),
    /// Show a cluster as a tree, with what is blocking it.
    Describe(describe::Args),
    /// Print a workload cluster's kubeconfig.
    Kubeconfig(kubeconfig::Args),
    /// Show what applying some files would change, and which Machines it would replace.
    Plan(plan::Args),
    /// Show what would stop a safe take-over from Cluster API, or a return to it.
    Preflight(preflight::Args),
    /// Run real clusters as processes on this computer.
    #[cfg(feature = "sandbox")]
    Sandbox(sandbox::Args),
}

pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error)
            if error.use_stderr() && error.kind() != ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            // Print the error as one line, so that a Pod's log or termination message shows all of it.
            let text = error.to_string();
            let parts = text.lines().map(str::trim).filter(|line| !line.is_empty());
            let parts = parts.take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
            eprintln!("{}", parts.collect::<Vec<&str>>().join(" "));
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    match execute(cli.command) {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> anyhow::Result<ExitCode> {
    // The runtime is never shut down, since the process is about to exit. A watch that is decoding a large object would
    // outlive the shutdown, and then panic at its next timer.
    let runtime = std::mem::ManuallyDrop::new(tokio::runtime::Runtime::new()?);
    runtime.block_on(async {
        let done = match command {
            Command::Plan(args) => return Ok(args.run().await),
            Command::Preflight(args) => return Ok(args.run().await),
            Command::Run(args) => args.run().await,
            Command::Crds(args) => args.run(),
            Command::Describe(args) => args.run().await,
            Command::Kubeconfig(args) => args.run().await,
            #[cfg(feature = "sandbox")]
            Command::Sandbox(args) => args.run().await,
        };
        done.map(|()| ExitCode::SUCCESS)
    })
}
