//! `capstan run`: the manager's flags, and the start-up of its servers, webhooks and controllers.

mod groups;
mod ignored_flags;
mod leadership;
mod selection;
mod sharding;

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use capstan_api::Key;
use capstan_controllers::shared::{preflight, remediation};
use capstan_controllers::{
    cluster, cluster_class, control_plane, etcd_snapshot, extension_config, health_check, kubeadm_config,
    machine, machine_deployment, machine_pool, machine_set, migration, resource_set, rollout_plan, topology,
};
use capstan_runtime::telemetry::{self, ListenAddress, LogFormat};
use capstan_runtime::{
    ApiClient, Backoff, Cache, Claimant, LeaderElection, LeaseTiming, Rate, parse_duration, parse_qps,
    termination,
};
use futures::FutureExt;

use self::groups::{CORE, add_inventory_jobs, group_of};
use self::ignored_flags::IgnoredFlags;
use self::leadership::Leadership;
use self::selection::{ControllerName, Selection};
use self::sharding::{Role, Sharding};

const NOTES: &str = "\
Flags that Cluster API's managers also have keep their names and meanings. A duration is written as `30s` or `1m30s`, and
must be above zero. An address is `host:port`, `:port` for every interface, or `0` for off. A switch is turned off with
`=false`. If a flag is given twice the last value counts, but lists add up.

A concurrency limit does not count reconciles that are calling a workload cluster. While all of a controller's workers are
busy, a namespace that has none of them may use one of 4 spare ones.

These flags of Cluster API are accepted with a warning, and have no effect:

- `--sync-period`, because changes trigger reconciles and there is no periodic resync.
- `--clustercache-concurrency`, because each workload cluster has a task of its own.
- `--tls-cipher-suites`, because only forward-secret AEAD suites are offered.
- `--profiler-address`, `--contention-profiling`, `--vmodule`, `--log-*` and `--etcd-client-log-level`, which configure
  Go's profiler and logger.";

#[derive(clap::Args)]
#[command(after_long_help = NOTES)]
pub struct Args {
    /// The management cluster's kubeconfig [default: KUBECONFIG, ~/.kube/config, or the Pod's ServiceAccount].
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Watch this namespace alone.
    #[arg(long, default_value = "", hide_default_value = true)]
    namespace: String,
    /// Reconcile only objects whose label cluster.x-k8s.io/watch-filter, or else their Cluster's, has this value. All
    /// objects are still watched.
    #[arg(long, default_value = "", hide_default_value = true, value_name = "VALUE")]
    watch_filter: String,
    /// List Capstan in clusterctl's inventory, as the providers that it replaces.
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_name = "BOOL")]
    clusterctl_inventory: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    leadership: Leadership,
    #[command(flatten)]
    sharding: Sharding,

    /// The format of log lines.
    #[arg(long, value_enum, default_value = "text", value_name = "FORMAT")]
    logging_format: LogFormat,
    /// Log verbosity. From 4, every reconcile and write is logged. It can be changed while the manager runs.
    #[arg(short, long = "v", default_value_t = 2, value_name = "LEVEL")]
    verbosity: u8,
    /// Where to serve /healthz and /readyz; 0 for nowhere.
    #[arg(long, default_value = ":9440", value_name = "ADDRESS")]
    health_addr: ListenAddress,
    /// Where to serve /metrics, over HTTPS, to those whom Kubernetes authorizes; 0 for nowhere.
    #[arg(long, default_value = ":8443", value_name = "ADDRESS")]
    diagnostics_address: ListenAddress,
    /// Serve /metrics over plain HTTP, to anyone.
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_name = "BOOL")]
    insecure_diagnostics: bool,

    /// The most requests per second that controllers send to the management cluster. Watches, Leases and the upkeep of
    /// the webhooks do not count.
    #[arg(long, default_value = "100", value_parser = parse_qps, value_name = "RATE")]
    kube_api_qps: f64,
    /// The largest burst of requests to the management cluster.
    #[arg(long, default_value = "200", value_name = "COUNT")]
    kube_api_burst: NonZeroU32,
    /// The most requests per second to each workload cluster. Watches and probes do not count.
    #[arg(long, default_value = "20", value_parser = parse_qps, value_name = "RATE")]
    clustercache_client_qps: f64,
    /// The largest burst of requests to each workload cluster.
    #[arg(long, default_value = "30", value_name = "COUNT")]
    clustercache_client_burst: NonZeroU32,
    /// The longest that one reconcile of one object may take.
    #[arg(long, default_value = "1m", value_parser = parse_duration, value_name = "DURATION")]
    reconcile_timeout: Duration,
    /// The longest delay before a failed reconcile is retried.
    #[arg(long, default_value = "2m", value_parser = parse_duration, value_name = "DURATION")]
    reconcile_max_backoff: Duration,
    /// How often each workload cluster and its etcd are probed. A shorter outage is not logged.
    #[arg(long, default_value = "10s", value_parser = parse_duration, value_name = "DURATION")]
    remote_probe_interval: Duration,

    #[command(flatten)]
    webhooks: capstan_webhooks::Options,
    #[command(flatten)]
    extensions: capstan_extensions::Options,
    #[command(flatten)]
    cluster: cluster::Options,
    #[command(flatten)]
    cluster_class: cluster_class::Options,
    #[command(flatten)]
    topology: topology::Options,
    #[command(flatten)]
    rollout_plan: rollout_plan::Options,
    #[command(flatten)]
    etcd_snapshot: etcd_snapshot::Options,
    #[command(flatten)]
    machine: machine::Options,
    #[command(flatten)]
    machine_set: machine_set::Options,
    #[command(flatten)]
    machine_deployment: machine_deployment::Options,
    #[command(flatten)]
    preflight: preflight::Options,
    #[command(flatten)]
    machine_pool: machine_pool::Options,
    #[command(flatten)]
    health_check: health_check::Options,
    #[command(flatten)]
    remediation_readiness: remediation::Options,
    #[command(flatten)]
    resource_set: resource_set::Options,
    #[command(flatten)]
    extension_config: extension_config::Options,
    #[command(flatten)]
    control_plane: control_plane::Options,
    #[command(flatten)]
    kubeadm_config: kubeadm_config::Options,
    #[command(flatten)]
    migration: migration::Options,
    #[command(flatten)]
    ignored_flags: IgnoredFlags,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let (chosen, lease_timing) = (self.selection.chosen()?, self.leadership.lease_timing()?);
        let role = self.sharding.role(lease_timing.is_some())?;
        let stop = termination()?;
        let (client, own_namespace) = ApiClient::locate(self.kubeconfig.as_deref(), None).await?;
        telemetry::start_logging(self.logging_format, self.verbosity);
        for flag in self.ignored_flags.0.iter().cloned().chain(self.selection.ignored_gates()) {
            tracing::warn!("{flag} has no effect in Capstan");
        }
        let serving = self.serve(&client, &own_namespace, &chosen, &role, lease_timing, stop);
        if let Err(error) = telemetry::critical("manager", serving).await {
            tracing::error!(error = format!("{error:#}"), "exiting");
            // Exit without a graceful shutdown, because a manager that has lost its Lease must not finish its work.
            std::process::exit(1);
        }
        tracing::info!("stopped");
        Ok(())
    }

    /// Runs the manager until `stop`. The order of start-up matters: the API server may need Capstan's conversion
    /// webhook to answer a list, and calls only Pods that are Ready. So the manager starts the webhooks, reports Ready,
    /// waits until conversion works, takes the Leases, and fills the caches last.
    async fn serve(
        &self,
        client: &ApiClient,
        own_namespace: &str,
        chosen: &[ControllerName],
        role: &Role,
        lease_timing: Option<LeaseTiming>,
        stop: impl Future<Output = ()>,
    ) -> anyhow::Result<()> {
        let rate = Rate { per_second: self.kube_api_qps, burst: self.kube_api_burst.get() };
        let cache = Cache::new(client.limited_to(rate), &self.namespace);
        let mut groups = self.groups(&cache, chosen, role);
        if let (Role::Shard(shard), Some(lease_timing)) = (role, lease_timing) {
            let claimant = Claimant::new(&cache, shard.clone(), own_namespace, lease_timing);
            groups[CORE].manager.add_job("shard claims", |fence| claimant.run(fence));
        } else {
            self.migration.register(&mut groups, &cache, client, &self.namespace);
            if self.clusterctl_inventory {
                add_inventory_jobs(&mut groups, client, own_namespace);
            }
        }
        let has_started = Arc::new(AtomicBool::new(false));
        // Readiness waits for the caches only without leader election and webhooks. A standby replica has no caches,
        // and the webhooks must be Ready before the caches can be filled.
        let waits_for_caches = lease_timing.is_none() && !self.webhooks.is_on();
        let synced: Vec<_> =
            groups.iter().filter(|_| waits_for_caches).map(|group| group.manager.readiness()).collect();
        let started = has_started.clone();
        let is_ready = move || started.load(Ordering::Relaxed) && synced.iter().all(|is_synced| is_synced());
        telemetry::serve_health(&self.health_addr, is_ready).await?;
        if self.insecure_diagnostics {
            telemetry::serve_metrics(&self.diagnostics_address).await?;
        } else {
            capstan_serving::serve_metrics(&self.diagnostics_address, client, self.webhooks.tls_min_version)
                .await?;
        }

        let mut stop = pin!(stop.map(|()| has_started.store(false, Ordering::Relaxed)));
        let start = async {
            wait_for_api_server(client).await?;
            self.webhooks.start(client, &cache, own_namespace, &self.namespace).await
        };
        let webhooks = tokio::select! {
            started = start => started?,
            () = &mut stop => return Ok(()),
        };
        has_started.store(true, Ordering::Relaxed);
        tracing::info!(version = env!("CARGO_PKG_VERSION"), commit = env!("CAPSTAN_COMMIT"), "started");
        tokio::select! {
            () = capstan_webhooks::await_conversion(client, &self.namespace) => {}
            () = &mut stop => return Ok(()),
        }

        let leases = self.leadership.leases();
        let groups = groups
            .into_iter()
            .map(|group| group.manager)
            .zip(leases)
            .filter(|(manager, _)| !manager.is_empty());
        if let Some(lease_timing) = lease_timing {
            let mut election = LeaderElection::new(client.clone(), lease_timing);
            if matches!(role, Role::Coordinator(_)) {
                election.act_as_coordinator(own_namespace);
            }
            for (manager, lease) in groups {
                if let Role::Shard(shard) = role {
                    let needed: BTreeSet<&Key> = chosen.iter().map(|&name| leases[group_of(name)]).collect();
                    election.add_shard(manager, own_namespace, shard, &Vec::from_iter(needed));
                } else {
                    election.add(manager, own_namespace, lease);
                }
            }
            election.run(stop).await?;
        } else {
            let stop = stop.shared();
            futures::future::join_all(groups.map(|(manager, _)| manager.run(stop.clone()))).await;
        }
        // The webhooks stop last, because the writes of the final reconciles go through them.
        webhooks.stop().await;
        Ok(())
    }
}

/// Waits until the API server answers. Fails at once if it rejects the credentials, because retrying would not help.
async fn wait_for_api_server(client: &ApiClient) -> anyhow::Result<()> {
    let backoff = Backoff { first: Duration::from_millis(200), longest: Duration::from_secs(5) };
    for failures in 1_u32.. {
        let Err(error) = client.read("/version", "application/json").await else { break };
        anyhow::ensure!(error.code() != Some(401), "the API server refuses the kubeconfig's credentials");
        if failures.is_power_of_two() {
            tracing::warn!(%error, "waiting for the API server");
        }
        tokio::time::sleep(backoff.after(failures).max(error.retry_after().unwrap_or_default())).await;
    }
    Ok(())
}
