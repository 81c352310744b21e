//! `capstan sandbox`: the subcommands that start, inspect and stop a sandbox, and the hidden ones that run its daemons.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use capstan_api::Key;
use capstan_runtime::telemetry::{self, LogFormat};
use capstan_sandbox::{ClusterDir, Host, Sandbox, Status, UpTo};

#[derive(clap::Args)]
pub struct Args {
    /// The sandbox's folder [default: ~/.local/state/capstan/sandbox]
    #[arg(long, global = true, env = "CAPSTAN_SANDBOX_DIR")]
    dir: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Start a management cluster, the manager and an example cluster. They keep running afterwards.
    ///
    /// In a sandbox that exists, this starts whatever has stopped. A machine that is off stays off, unless nothing
    /// was running at all.
    Up {
        /// Leave out the example cluster.
        #[arg(long)]
        no_example: bool,
        /// Start only the management cluster, with the CRDs.
        #[arg(long, hide = true)]
        bare: bool,
    },
    /// Show the sandbox's files and running processes.
    Status {
        #[arg(short, long, value_enum, default_value = "text")]
        output: Output,
    },
    /// Kill a machine's processes, as a power cut would. It stays off.
    PowerOff(Machine),
    /// Boot a machine that is off.
    PowerOn(Machine),
    /// Run an example Runtime Extension until you stop it, and print each call to it.
    Extension,
    /// Stop every process of the sandbox, and remove its data.
    Down,
    /// Run the Local provider's controllers.
    #[command(hide = true)]
    Provider,
    /// Run a workload cluster's load balancer.
    #[command(hide = true)]
    Balancer { folder: PathBuf },
    /// Boot a machine, and keep it running.
    #[command(hide = true)]
    Host { folder: PathBuf },
}

#[derive(clap::Args)]
struct Machine {
    /// The name of its LocalMachine.
    name: String,
    /// The namespace of its LocalMachine.
    #[arg(short, long, default_value = "default")]
    namespace: String,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Text,
    Json,
}

impl Args {
    pub async fn run(self) -> Result<()> {
        let sandbox = Sandbox::at(self.dir.as_deref())?;
        let report = match self.command {
            Command::Up { no_example, bare } => {
                let up_to = match (bare, no_example) {
                    (true, _) => UpTo::ManagementCluster,
                    (false, true) => UpTo::Controllers,
                    (false, false) => UpTo::Example,
                };
                sandbox.up(up_to).await?;
                next_steps(&sandbox.status()?, up_to, self.dir.is_some())?
            }
            Command::PowerOff(Machine { name, namespace }) => {
                sandbox.power_off(&Key::new(namespace, &name)).await?;
                format!("Powered off {name}")
            }
            Command::PowerOn(Machine { name, namespace }) => {
                sandbox.power_on(&Key::new(namespace, &name))?;
                format!("Powered on {name}")
            }
            Command::Extension => {
                return sandbox.run_extension(|line| _ = writeln!(io::stdout(), "{line}")).await;
            }
            Command::Provider => return run_with_logging(sandbox.run_provider()).await,
            Command::Balancer { folder } => {
                return run_with_logging(ClusterDir::at(&folder).run_balancer()).await;
            }
            Command::Host { folder } => return run_with_logging(Host::at(&folder).run_agent()).await,
            Command::Status { output: Output::Json } => serde_json::to_string_pretty(&sandbox.status()?)?,
            Command::Status { output: Output::Text } => describe(&sandbox.status()?),
            Command::Down if sandbox.down().await? => {
                format!("Removed the sandbox in {}", sandbox.dir().display())
            }
            Command::Down => format!("There is no sandbox in {}", sandbox.dir().display()),
        };
        Ok(writeln!(io::stdout(), "{report}")?)
    }
}

async fn run_with_logging(daemon: impl Future<Output = Result<()>>) -> Result<()> {
    telemetry::start_logging(LogFormat::Json, 2);
    daemon.await
}

fn describe(status: &Status) -> String {
    let mut lines = vec![
        format!("Folder       {}", status.dir.display()),
        format!("Kubeconfig   {}", status.kubeconfig.display()),
        format!("Programs     {}", status.bin_dir.display()),
        format!("Manager log  {}", status.manager_log.display()),
        format!("Audit log    {}", status.audit_log.display()),
        format!("Metrics      {}", status.metrics_url),
        String::new(),
    ];
    if status.processes.is_empty() {
        lines.push("Nothing is running. `capstan sandbox up` starts it again.".to_owned());
    } else {
        lines.push("PID      PROCESS".to_owned());
        lines.extend(status.processes.iter().map(|(name, id)| format!("{id:<8} {name}")));
    }
    lines.join("\n")
}

/// The commands to suggest after `up`. `has_dir_flag` says whether the user chose the sandbox's folder.
fn next_steps(status: &Status, up_to: UpTo, has_dir_flag: bool) -> Result<String> {
    let capstan = std::env::current_exe()?;
    let own_dir = capstan.parent().unwrap_or(&capstan);
    let mut commands = vec![
        format!("export KUBECONFIG={}", quote(&status.kubeconfig)),
        format!("export PATH={}:{}:\"$PATH\"", quote(own_dir), quote(&status.bin_dir)),
        "kubectl get clusters,machines".to_owned(),
    ];
    if up_to == UpTo::Example {
        commands.extend(
            [
                "capstan describe demo",
                "capstan kubeconfig demo > demo.kubeconfig",
                "kubectl --kubeconfig demo.kubeconfig get nodes",
                "kubectl scale machinepool demo-workers --replicas 4",
                "kubectl scale kubeadmcontrolplane demo --replicas 3",
            ]
            .map(str::to_owned),
        );
    }
    let dir = if has_dir_flag { format!(" --dir {}", quote(&status.dir)) } else { String::new() };
    commands.push(format!("capstan sandbox down{dir}"));
    Ok(format!("\nThe sandbox is ready. Try:\n\n  {}", commands.join("\n  ")))
}

/// A path as one word of a shell command.
fn quote(path: &Path) -> String {
    let text = path.display().to_string();
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) {
        text
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
