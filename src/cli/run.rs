//! `capstan run`: the manager.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;

use crate::controllers::{cluster, control_plane, kubeadm_config, machine, machine_pool};
use crate::runtime::{Backoff, Cache, Manager, Pacing, Server, parse_duration, termination};
use crate::telemetry::{self, ListenAddress, LogFormat};
use crate::workload::Workloads;
use crate::{serving, webhooks};

#[derive(clap::Args)]
pub struct Args {
    /// The management cluster's kubeconfig [default: KUBECONFIG, ~/.kube/config, or the Pod's ServiceAccount].
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Watch this namespace alone.
    #[arg(long, default_value = "", hide_default_value = true)]
    namespace: String,
    /// The controllers to run: `*` for all, `name` to add one, `-name` to leave one out. The names are cluster,
    /// machine, machinepool, controlplane and kubeadmconfig.
    #[arg(long, value_delimiter = ',', default_value = "*", allow_hyphen_values = true, value_name = "LIST")]
    controllers: Vec<Choice>,

    /// The format of log lines.
    #[arg(long, value_enum, default_value = "text", value_name = "FORMAT")]
    logging_format: LogFormat,
    /// Log verbosity. From 4, every pass and write is logged.
    #[arg(short, long = "v", default_value_t = 2, value_name = "LEVEL")]
    verbosity: u8,
    /// Where to serve /healthz and /readyz; 0 for nowhere.
    #[arg(long, default_value = ":9440", value_name = "ADDRESS")]
    health_addr: ListenAddress,
    /// Where to serve /metrics; 0 for nowhere.
    #[arg(long, default_value = ":8443", value_name = "ADDRESS")]
    diagnostics_address: ListenAddress,
    /// Serve /metrics over plain HTTP, to anyone.
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_name = "BOOL")]
    insecure_diagnostics: bool,

    /// The longest that one pass over one object may take.
    #[arg(long, default_value = "1m", value_parser = parse_duration, value_name = "DURATION")]
    reconcile_timeout: Duration,
    /// The longest delay before a failed pass is tried again.
    #[arg(long, default_value = "2m", value_parser = parse_duration, value_name = "DURATION")]
    reconcile_max_backoff: Duration,
    /// How often each workload cluster is probed.
    #[arg(long, default_value = "10s", value_parser = parse_duration, value_name = "DURATION")]
    remote_probe_interval: Duration,

    #[command(flatten)]
    webhooks: webhooks::Options,
    #[command(flatten)]
    cluster: cluster::Options,
    #[command(flatten)]
    machine: machine::Options,
    #[command(flatten)]
    machine_pool: machine_pool::Options,
    #[command(flatten)]
    control_plane: control_plane::Options,
    #[command(flatten)]
    kubeadm_config: kubeadm_config::Options,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "lower")]
enum Name {
    Cluster,
    Machine,
    MachinePool,
    ControlPlane,
    KubeadmConfig,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Choice {
    All,
    With(Name),
    Without(Name),
}

impl std::str::FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = |text: &str| Name::from_str(text, false).map_err(|_| "no controller has this name");
        match text.strip_prefix('-') {
            Some(rest) => name(rest).map(Self::Without),
            None if text == "*" => Ok(Self::All),
            None => name(text).map(Self::With),
        }
    }
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let chosen: Vec<Name> =
            Name::value_variants().iter().copied().filter(|name| self.runs(*name)).collect();
        anyhow::ensure!(!chosen.is_empty(), "--controllers selects none: to leave one out, write '*,-name'");
        let mut stop = std::pin::pin!(termination()?);
        let (server, own_namespace) = Server::locate(self.kubeconfig.as_deref(), None).await?;
        telemetry::start_logging(self.logging_format, self.verbosity);

        let webhooks = tokio::select! {
            started = self.webhooks.start(&server, &own_namespace) => started?,
            () = &mut stop => return Ok(()),
        };
        let cache = Cache::new(server, &self.namespace);
        let backoff = Backoff { longest: self.reconcile_max_backoff, ..Pacing::default().backoff };
        let mut manager = Manager::new(&cache, Pacing { time_limit: self.reconcile_timeout, backoff });
        let workloads = Workloads::new(&cache, self.remote_probe_interval);
        for name in chosen {
            match name {
                Name::Cluster => self.cluster.register(&mut manager, &workloads),
                Name::Machine => self.machine.register(&mut manager, &workloads),
                Name::MachinePool => self.machine_pool.register(
                    &mut manager,
                    &workloads,
                    self.machine.remote_conditions_grace_period,
                ),
                Name::ControlPlane => self.control_plane.register(&mut manager, &workloads),
                Name::KubeadmConfig => self.kubeadm_config.register(&mut manager, &workloads),
            }
        }

        telemetry::serve_health(&self.health_addr, manager.readiness()).await?;
        if self.insecure_diagnostics {
            telemetry::serve_metrics(&self.diagnostics_address).await?;
        } else {
            serving::serve_metrics(&self.diagnostics_address, cache.server(), self.webhooks.tls_min_version)
                .await?;
        }
        tracing::info!(version = env!("CARGO_PKG_VERSION"), "started");
        manager.run(stop).await;
        webhooks.stop().await;
        tracing::info!("stopped");
        Ok(())
    }

    fn runs(&self, name: Name) -> bool {
        let has = |choice| self.controllers.contains(&choice);
        !has(Choice::Without(name)) && (has(Choice::All) || has(Choice::With(name)))
    }
}
