//! MachineHealthCheck: judges Machines, and decides which of the unhealthy ones may be repaired now.
//!
//! It deletes no Machine. It marks one for its owner to replace, or makes a request for another controller.

mod cleanup;
mod external;
mod gate;
mod health;
mod ledger;
mod marks;
mod outage;
mod owners;
mod plan;
mod status;
mod survey;
#[cfg(test)]
mod tests;

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::conditions::Conditions;
use capstan_api::names::{annotation, condition};
use capstan_api::{Cluster, Index, Machine, MachineHealthCheck, MetaExt, ObjectMeta, Timestamp};
use capstan_runtime::telemetry::Scrape;
use capstan_runtime::{Plan, ReconcileError, View, parse_duration};
use capstan_workload::{Connection, Outage};

use self::external::External;
use self::health::Nodes;
use self::owners::Templates;
pub(super) use self::survey::failing;
use crate::shared::remediation::{self, RemediationGuard, RemediationReadiness};
use crate::shared::{Controller, ControllerGroup, machine_summary, metrics};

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
    /// Wait longer each time that a replacement fails without having been healthy.
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_name = "BOOL")]
    remediation_backoff: bool,
    /// The first of those waits.
    #[arg(long, default_value = "30s", value_parser = parse_duration, value_name = "DURATION")]
    remediation_min_backoff: Duration,
    /// The longest of those waits.
    #[arg(long, default_value = "30m", value_parser = parse_duration, value_name = "DURATION")]
    remediation_max_backoff: Duration,
    /// When most of a cluster's Nodes become unreachable together, replace one and see how that goes.
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_name = "BOOL")]
    remediation_outage_hold: bool,
    /// How long that replacement must stay healthy. A Node that dies is still Ready for most of a minute.
    #[arg(long, default_value = "90s", value_parser = parse_duration, value_name = "DURATION")]
    remediation_outage_settle_time: Duration,
}

impl Options {
    /// For as long as `grace_period`, the health checks of an unreachable cluster keep their last known status.
    pub fn register(
        &self,
        controllers: &mut ControllerGroup,
        remediation_guard: &RemediationGuard,
        grace_period: Duration,
    ) {
        let policy = Policy { options: *self, grace_period };
        controllers.add(
            HealthChecks { remediation_guard: remediation_guard.clone(), policy },
            self.machinehealthcheck_concurrency,
        );
        controllers.add(cleanup::Cleanup, self.machinehealthcheck_concurrency);
    }
}

#[derive(Clone, Copy)]
struct Policy {
    options: Options,
    grace_period: Duration,
}

struct HealthChecks {
    remediation_guard: RemediationGuard,
    policy: Policy,
}

struct Observed {
    check: Arc<MachineHealthCheck>,
    cluster: Option<Arc<Cluster>>,
    /// The cluster's other health checks that are at work.
    siblings: Vec<Arc<MachineHealthCheck>>,
    /// All of the cluster's, in order of name.
    machines: Vec<Arc<Machine>>,
    /// Those of the selected Machines, or all if there may be an outage. None until the control plane is initialized.
    nodes: Result<Nodes, Outage>,
    remediation_readiness: RemediationReadiness,
    templates: Templates,
    external: Option<External>,
    policy: Policy,
    now: Timestamp,
}

impl Observed {
    /// With those that are exempt.
    fn selected(&self) -> impl Iterator<Item = &Machine> {
        let machines = self.machines.iter().map(AsRef::as_ref);
        machines.filter(|machine: &&Machine| selects(&self.check, &machine.metadata))
    }

    fn targets(&self) -> impl Iterator<Item = &Machine> {
        self.selected().filter(|machine| !machine_summary::is_exempt(machine))
    }
}

fn selects(check: &MachineHealthCheck, machine: &ObjectMeta) -> bool {
    check.spec.selector.matches(machine.labels.as_ref())
}

fn is_at_work(check: &MachineHealthCheck) -> bool {
    !check.metadata.is_deleting()
        && check.metadata.annotation(annotation::PAUSED).is_none()
        && check.spec.problem().is_none()
}

/// Whether the check is keeping the Machine's verdict up to date. After an edit, or a pause of its Cluster, its status
/// shows when it has looked at its Machines again.
pub(super) fn is_checking(check: &MachineHealthCheck, machine: &Machine) -> bool {
    let status = &check.status;
    is_at_work(check)
        && selects(check, &machine.metadata)
        && status.observed_generation == check.metadata.generation
        && !status.conditions.is_true(condition::PAUSED)
        && !status.conditions.is_true(condition::BLOCKED)
}

impl Controller for HealthChecks {
    type Object = MachineHealthCheck;
    const NAME: &'static str = "machinehealthcheck";

    async fn reconcile(
        &self,
        view: &View,
        check: &Arc<MachineHealthCheck>,
    ) -> Result<Plan<MachineHealthCheck>, ReconcileError> {
        let cluster = check.metadata.key().sibling(&check.spec.cluster_name);
        let in_cluster = || Index::cluster(cluster.clone());
        let mut siblings = view.find_partial::<MachineHealthCheck>(in_cluster()).await?.objects;
        siblings.retain(|other| other.metadata.name != check.metadata.name && is_at_work(other));
        let mut observed = Observed {
            check: check.clone(),
            // Not its outline: the time since when its infrastructure is ready counts too.
            cluster: view.get(&cluster).await?,
            siblings,
            // Before the Nodes, so that no Machine names a Node that is newer than the list.
            machines: view.find_partial(in_cluster()).await?.requiring(|machine| selects(check, machine))?,
            nodes: Ok(Nodes::default()),
            remediation_readiness: RemediationReadiness::Given,
            templates: Templates::default(),
            external: None,
            policy: self.policy,
            now: view.now(),
        };
        if let Some(cluster) =
            observed.cluster.as_ref().filter(|cluster| remediation::is_initialized(cluster))
        {
            let connection = self.remediation_guard.workloads.connect(view, cluster);
            observed.remediation_readiness =
                self.remediation_guard.over(connection.as_ref().ok(), observed.now);
            observed.nodes = async { nodes(&connection?, cluster, &observed).await }.await;
        }
        observed.templates = Templates::observe(view, &observed).await?;
        observed.external = External::observe(view, &observed).await?;
        Ok(plan::plan(&observed))
    }

    fn measure(&self, checks: impl Iterator<Item = Arc<MachineHealthCheck>>, scrape: &mut Scrape) {
        checks.for_each(|check| metrics::health_check(&check, scrape));
    }

    fn conditions(check: &mut MachineHealthCheck) -> &mut Conditions {
        &mut check.status.conditions
    }

    fn cluster_name(check: &MachineHealthCheck) -> Option<&str> {
        Some(&check.spec.cluster_name)
    }
}

async fn nodes(connection: &Connection, cluster: &Cluster, observed: &Observed) -> Result<Nodes, Outage> {
    let mut nodes = Vec::new();
    for Machine { spec, status, .. } in observed.selected().collect::<Vec<&Machine>>() {
        let known = nodes.len();
        if let Some(id) = &spec.provider_id {
            nodes.extend(connection.nodes_with(id).await?);
        }
        if let Some(node) = status.node_ref.as_ref().filter(|_| nodes.len() == known) {
            nodes.extend(connection.node(&node.name).await?);
        }
    }
    if outage::Record::of(cluster).is_some() || nodes.iter().any(|node| node.is_unreachable()) {
        nodes = connection.nodes().await?;
    }
    Ok(Nodes::new(nodes, observed.machines.iter().map(AsRef::as_ref)))
}
