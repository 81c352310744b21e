//! The command line. Each subcommand has its own module.

mod certs;
mod confirm;
mod crds;
mod describe;
mod etcd;
mod history;
mod kubeconfig;
mod output;
mod plan;
mod preflight;
mod reference;
mod rollout;
mod run;
#[cfg(feature = "sandbox")]
mod sandbox;
mod screen;
mod status;
mod table;
mod target;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (commit ", env!("CAPSTAN_COMMIT"), ")");

/// Creates, upgrades, heals and deletes Kubernetes clusters through Cluster API's resources.
#[derive(Parser)]
#[command(name = "capstan", version = VERSION)]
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
    /// Show a row for each Cluster, problems first.
    Status(status::Args),
    /// Show a cluster as a tree, with what is blocking it.
    Describe(describe::Args),
    /// Show the Machines of a cluster that were deleted or updated in place, with when and why.
    History(history::Args),
    /// Print a workload cluster's kubeconfig, or issue a short-lived one.
    Kubeconfig(kubeconfig::Args),
    /// Show what applying some files would change, and which Machines it would replace.
    Plan(plan::Args),
    /// Show a RolloutPlan's progress, approve a change, or lift a halt.
    Rollout(rollout::Args),
    /// Take, list, download and restore snapshots of a workload cluster's etcd.
    Etcd(etcd::Args),
    /// Show when a cluster's certificates expire, or rotate its CAs.
    Certs(certs::Args),
    /// Show what would stop a safe take-over from Cluster API, or a return to it.
    Preflight(preflight::Args),
    /// Run real clusters as processes on this computer.
    #[cfg(feature = "sandbox")]
    Sandbox(sandbox::Args),
    /// Print the CustomResourceDefinitions.
    Crds(crds::Args),
    /// Print the script with which a shell completes Capstan's commands and flags.
    Completion {
        /// The shell.
        shell: clap_complete::Shell,
    },
    /// Write the pages of the manual that are generated from the code.
    #[command(hide = true)]
    Reference(reference::Args),
}

fn parse() -> Result<Cli, clap::Error> {
    let mut command = Cli::command();
    // kubectl runs a program of this name for `kubectl capstan`, so that is what the help must show.
    let program = std::env::args_os().next().map(std::path::PathBuf::from).unwrap_or_default();
    if program.ends_with("kubectl-capstan") {
        command = command.bin_name("kubectl capstan");
    }
    Cli::from_arg_matches(&command.try_get_matches()?)
}

pub fn main() -> ExitCode {
    let cli = match parse() {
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
        // The reader, such as `head`, has closed the pipe. That is not an error.
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            // An error may quote the API server or an object, so its control characters are escaped.
            let lines: Vec<String> = format!("{error:#}").lines().map(text::sanitize).collect();
            eprintln!("error: {}", lines.join("\n"));
            ExitCode::FAILURE
        }
    }
}

/// Only for an error that comes straight from printing. With a context, it may be about some other pipe.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let outermost = error.chain().next().and_then(|error| error.downcast_ref::<io::Error>());
    outermost.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn print_completion(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // clap_complete panics if it cannot write, so it gets a buffer.
    let mut script: Vec<u8> = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "capstan", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

fn execute(command: Command) -> anyhow::Result<ExitCode> {
    // The runtime is never shut down, since the process is about to exit. A watch that is decoding a large object would
    // outlive the shutdown, and then panic at its next timer.
    let runtime = std::mem::ManuallyDrop::new(tokio::runtime::Runtime::new()?);
    runtime.block_on(async {
        let done = match command {
            Command::Plan(args) => return Ok(args.run().await),
            Command::Preflight(args) => return Ok(args.run().await),
            Command::History(args) => return Ok(args.run().await),
            Command::Rollout(args) => args.run().await,
            Command::Etcd(args) => args.run().await,
            Command::Certs(args) => args.run().await,
            Command::Status(args) => args.run().await,
            Command::Completion { shell } => print_completion(shell),
            Command::Reference(args) => args.run(Cli::command()),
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
