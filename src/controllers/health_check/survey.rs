//! A cluster's health as its checks would judge it, for a reader that is not one of them.

use capstan_api::{Cluster, Index, Machine, MachineHealthCheck, MetaExt};
use capstan_runtime::{View, Wait};
use capstan_workload::{Outage, WorkloadClusters};

use super::health::{Examiner, Nodes};
use super::{is_at_work, selects};
use crate::shared::machine_summary;
use crate::shared::remediation::RemediationReadiness;

/// The name of each health check that some of the Machines fail, with their names.
pub async fn failing<'a>(
    view: &View,
    workloads: &WorkloadClusters,
    cluster: &Cluster,
    all_machines: Vec<&'a Machine>,
) -> Result<Result<Vec<(String, Vec<&'a str>)>, Outage>, Wait> {
    let mut checks = view.find::<MachineHealthCheck>(Index::cluster(cluster.metadata.key())).await?;
    checks.retain(|check| is_at_work(check));
    let mut machines = all_machines.clone();
    machines.retain(|it| {
        !machine_summary::is_exempt(it) && checks.iter().any(|check| selects(check, &it.metadata))
    });
    let (mut cluster, mut nodes) = (cluster.clone(), Nodes::default());
    // A Cluster that has been moved has no status to say that it is up.
    if machines.iter().any(|machine| machine.spec.provider_id.is_some()) {
        match async { workloads.connect(view, &cluster)?.nodes().await }.await {
            Ok(all) => nodes = Nodes::new(all, all_machines.iter().copied()),
            Err(outage) => return Ok(Err(outage)),
        }
        cluster.status.initialization.control_plane_initialized = Some(true);
    }
    let examiner = Examiner {
        cluster: &cluster,
        nodes: &nodes,
        remediation_readiness: RemediationReadiness::Given,
        now: view.now(),
    };
    let failing = checks.iter().filter_map(|check| {
        let failed = machines.iter().copied().filter(|machine| {
            selects(check, &machine.metadata) && examiner.examine(&check.spec.checks, machine).has_failed()
        });
        let names: Vec<&str> = failed.map(|machine| machine.metadata.name()).collect();
        (!names.is_empty()).then(|| (check.metadata.name().to_owned(), names))
    });
    Ok(Ok(failing.collect()))
}
