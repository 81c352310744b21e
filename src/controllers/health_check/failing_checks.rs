//! Tells which of a cluster's health checks would fail, without writing anything. The take-over check uses this.

use std::time::Duration;

use capstan_api::{Cluster, Index, Machine, MachineHealthCheck, MetaExt};
use capstan_runtime::{View, Wait};
use capstan_workload::{Outage, WorkloadClusters};

use super::health::HealthEvaluator;
use super::nodes::NodeIndex;
use crate::shared::machine_summary;
use crate::shared::remediation::RemediationReadiness;

/// Returns the name of each health check that some of the Machines fail, with the names of those Machines. The inner
/// error means that the workload cluster cannot be read.
pub async fn failing_checks<'a>(
    view: &View,
    workloads: &WorkloadClusters,
    cluster: &Cluster,
    all_machines: Vec<&'a Machine>,
) -> Result<Result<Vec<(String, Vec<&'a str>)>, Outage>, Wait> {
    let mut checks = view.find::<MachineHealthCheck>(Index::cluster(cluster.metadata.key())).await?;
    checks.retain(|check| check.is_active());
    let mut machines = all_machines.clone();
    machines.retain(|machine| {
        !machine_summary::is_exempt(machine) && checks.iter().any(|check| check.selects(&machine.metadata))
    });
    let (mut cluster, mut nodes) = (cluster.clone(), NodeIndex::default());
    // A Cluster that has been moved has no status, so it does not say that its control plane is initialized. If a
    // Machine has a provider ID and the Nodes can be read, treat it as initialized.
    if machines.iter().any(|machine| machine.spec.provider_id.is_some()) {
        match async { workloads.connect(view, &cluster)?.nodes().await }.await {
            Ok(all) => nodes = NodeIndex::new(all, all_machines.iter().copied()),
            Err(outage) => return Ok(Err(outage)),
        }
        cluster.status.initialization.control_plane_initialized = Some(true);
    }
    let evaluator = HealthEvaluator {
        cluster: &cluster,
        nodes: &nodes,
        remediation_readiness: RemediationReadiness::Ready,
        update_grace_period: Duration::ZERO,
        now: view.now(),
    };
    let failing = checks.iter().filter_map(|check| {
        let failed = machines.iter().copied().filter(|machine| {
            check.selects(&machine.metadata) && evaluator.evaluate(&check.spec.checks, machine).has_failed()
        });
        let names: Vec<&str> = failed.map(|machine| machine.metadata.name()).collect();
        (!names.is_empty()).then(|| (check.metadata.name().to_owned(), names))
    });
    Ok(Ok(failing.collect()))
}
