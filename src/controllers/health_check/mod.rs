//! The MachineHealthCheck controller. It checks Machines, and decides which unhealthy ones may be remediated now.
//!
//! It never deletes a Machine. Either it "marks" the Machine, by setting its OwnerRemediated condition to False so that
//! the owner replaces it, or it creates an external remediation request for another controller to act on.

mod backoff;
mod cleanup;
mod decision;
mod external;
mod failing_checks;
mod health;
mod machine_conditions;
mod neighbours;
mod nodes;
mod outage;
mod owners;
mod plan;
mod status;
mod templates;
#[cfg(test)]
mod tests;

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::conditions::Conditions;
use capstan_api::{Cluster, Machine, MachineHealthCheck, MetaExt, Timestamp};
use capstan_runtime::telemetry::Scrape;
use capstan_runtime::{Plan, ReconcileError, View, parse_duration};
use capstan_workload::{Connection, Outage};

use self::external::ExternalRemediation;
pub(super) use self::failing_checks::failing_checks;
use self::neighbours::Neighbours;
use self::nodes::NodeIndex;
use self::templates::TemplateDigests;
use crate::shared::remediation::{self, RemediationGuard, RemediationReadiness};
use crate::shared::{ClusterApiView, Controller, ControllerGroup, etcd_restore, machine_summary, metrics};

#[derive(Clone, Copy, clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most MachineHealthChecks that are reconciled at a time.
    #[arg(long, default_value = "50", value_name = "COUNT")]
    machinehealthcheck_concurrency: NonZeroU16,
    /// Delete a MachinePool's unhealthy Machines, for its provider to replace.
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_name = "BOOL")]
    pub remediate_pool_machines: bool,
    /// Delay remediation for longer each time that a replacement Machine fails without ever having been healthy.
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_name = "BOOL")]
    remediation_backoff: bool,
    /// The first delay of the remediation back-off.
    #[arg(long, default_value = "30s", value_parser = parse_duration, value_name = "DURATION")]
    remediation_min_backoff: Duration,
    /// The longest delay of the remediation back-off.
    #[arg(long, default_value = "30m", value_parser = parse_duration, value_name = "DURATION")]
    remediation_max_backoff: Duration,
    /// When most of a cluster's Nodes become unreachable together, replace one Machine first, and the others only if
    /// that works.
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_name = "BOOL")]
    remediation_outage_hold: bool,
    /// How long the first replacement in an outage must stay healthy. A Node that dies still shows as Ready for most of
    /// a minute.
    #[arg(long, default_value = "90s", value_parser = parse_duration, value_name = "DURATION")]
    remediation_outage_settle_time: Duration,
    /// How long a Machine that is being updated in place cannot fail a health check.
    #[arg(long, default_value = "30m", value_parser = parse_duration, value_name = "DURATION")]
    in_place_update_grace_period: Duration,
}

impl Options {
    /// For as long as `grace_period`, the health checks of an unreachable cluster keep their last known status.
    pub fn register(
        &self,
        controllers: &mut ControllerGroup,
        remediation_guard: &RemediationGuard,
        grace_period: Duration,
    ) {
        let settings = Settings { options: *self, grace_period };
        controllers.add(
            HealthCheckController { remediation_guard: remediation_guard.clone(), settings },
            self.machinehealthcheck_concurrency,
        );
        controllers.add(cleanup::Cleanup, self.machinehealthcheck_concurrency);
    }
}

/// The settings that come from flags.
#[derive(Clone, Copy)]
struct Settings {
    options: Options,
    /// How long an unreachable cluster keeps its last known status.
    grace_period: Duration,
}

struct HealthCheckController {
    remediation_guard: RemediationGuard,
    settings: Settings,
}

/// Everything that one reconcile reads. The plan is computed from this alone.
struct Observed {
    check: Arc<MachineHealthCheck>,
    cluster: Option<Arc<Cluster>>,
    /// The other active health checks that may select any of `machines`.
    other_checks: Vec<Arc<MachineHealthCheck>>,
    /// The cluster's Machines, sorted by name. While all is well, those of other groups may be left out: see [`Neighbours`].
    machines: Vec<Arc<Machine>>,
    /// The Nodes of the selected Machines, or all Nodes if there may be an outage. This is empty until the control
    /// plane is initialized, and an error while the workload cluster cannot be read.
    nodes: Result<NodeIndex, Outage>,
    remediation_readiness: RemediationReadiness,
    templates: TemplateDigests,
    /// `None` unless the check has a `spec.remediation.templateRef`.
    external: Option<ExternalRemediation>,
    settings: Settings,
    now: Timestamp,
}

impl Observed {
    /// The Machines that match the selector, including those that are exempt from remediation.
    fn selected(&self) -> impl Iterator<Item = &Machine> {
        let machines = self.machines.iter().map(AsRef::as_ref);
        machines.filter(|machine: &&Machine| self.check.selects(&machine.metadata))
    }

    /// Whether each Node that was read is reachable, and has the provider ID of one of [`Self::machines`]. Otherwise it
    /// takes all the cluster's Machines to tell whether there is an outage, or whose Node it is.
    fn has_no_lost_node(&self) -> bool {
        self.nodes.iter().all(NodeIndex::are_all_reachable_and_known)
    }

    /// The selected Machines that are not exempt from remediation.
    fn targets(&self) -> impl Iterator<Item = &Machine> {
        self.selected().filter(|machine| !machine_summary::is_exempt(machine))
    }
}

impl Controller for HealthCheckController {
    type Object = MachineHealthCheck;
    const NAME: &'static str = "machinehealthcheck";

    async fn reconcile(
        &self,
        view: &View,
        check: &Arc<MachineHealthCheck>,
    ) -> Result<Plan<MachineHealthCheck>, ReconcileError> {
        let key = check.metadata.key().sibling(&check.spec.cluster_name);
        let cluster = view.cluster(&key).await?;
        let mut observed = None;
        if let Some(group) = Neighbours::of_group(view, check, cluster.as_deref()).await? {
            observed =
                Some(self.observe(view, check, &cluster, group).await).filter(Observed::has_no_lost_node);
        }
        let mut observed = match observed {
            Some(observed) => observed,
            None => self.observe(view, check, &cluster, Neighbours::of_cluster(view, check).await?).await,
        };
        if etcd_restore::is_under_way(view, &key).await? {
            observed.remediation_readiness = RemediationReadiness::Restoring;
        }
        observed.templates = TemplateDigests::observe(view, &observed).await?;
        observed.external = ExternalRemediation::observe(view, &observed).await?;
        Ok(plan::plan(&observed))
    }

    fn measure(&self, checks: impl Iterator<Item = Arc<MachineHealthCheck>>, scrape: &mut Scrape) {
        for check in checks {
            metrics::health_check(&check, scrape);
        }
    }

    fn conditions(check: &mut MachineHealthCheck) -> &mut Conditions {
        &mut check.status.conditions
    }

    fn cluster_name(check: &MachineHealthCheck) -> Option<&str> {
        Some(&check.spec.cluster_name)
    }
}

impl HealthCheckController {
    /// Machines are read before Nodes, so that no Machine refers to a Node that is newer than the list of Nodes.
    async fn observe(
        &self,
        view: &View,
        check: &Arc<MachineHealthCheck>,
        cluster: &Option<Arc<Cluster>>,
        Neighbours { machines, other_checks }: Neighbours,
    ) -> Observed {
        let mut observed = Observed {
            check: check.clone(),
            cluster: cluster.clone(),
            other_checks,
            machines,
            nodes: Ok(NodeIndex::default()),
            remediation_readiness: RemediationReadiness::Ready,
            templates: TemplateDigests::default(),
            external: None,
            settings: self.settings,
            now: view.now(),
        };
        if let Some(cluster) = cluster.as_ref().filter(|cluster| remediation::is_initialized(cluster)) {
            let connection = self.remediation_guard.workloads.connect(view, cluster);
            observed.remediation_readiness =
                self.remediation_guard.readiness_for_connection(connection.as_ref().ok(), observed.now);
            observed.nodes = async { read_nodes(&connection?, cluster, &observed).await }.await;
        }
        observed
    }
}

/// Reads the Nodes for [`Observed::nodes`]. A Node is looked up by provider ID first, and then by the name in
/// `nodeRef`.
async fn read_nodes(
    connection: &Connection,
    cluster: &Cluster,
    observed: &Observed,
) -> Result<NodeIndex, Outage> {
    let mut nodes = Vec::new();
    for Machine { spec, status, .. } in observed.selected().collect::<Vec<&Machine>>() {
        let count_before = nodes.len();
        if let Some(id) = &spec.provider_id {
            nodes.extend(connection.nodes_with(id).await?);
        }
        if let Some(node) = status.node_ref.as_ref().filter(|_| nodes.len() == count_before) {
            nodes.extend(connection.node(&node.name).await?);
        }
    }
    if outage::OutageRecord::of(cluster).is_some() || nodes.iter().any(|node| node.is_unreachable()) {
        nodes = connection.nodes().await?;
    }
    Ok(NodeIndex::new(nodes, observed.machines.iter().map(AsRef::as_ref)))
}
