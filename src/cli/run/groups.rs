//! Puts each controller into the group of its Lease.

use capstan_controllers::history::OwnDeletions;
use capstan_controllers::inventory::{self, InventoryTask};
use capstan_controllers::shared::ControllerGroup;
use capstan_controllers::shared::remediation::RemediationGuard;
use capstan_controllers::{certificate_rotation, control_plane, shard_report};
use capstan_extensions::Extensions;
use capstan_runtime::{ApiClient, Backoff, Cache, Manager, Rate, ReconcileOptions};
use capstan_workload::{InClusterEndpoint, WorkloadClusters};

use super::Args;
use super::selection::ControllerName;
use super::sharding::Role;

pub(super) const CORE: usize = 0;
const KUBEADM_BOOTSTRAP: usize = 1;
const KUBEADM_CONTROL_PLANE: usize = 2;

impl Args {
    /// The controllers under each of upstream's Leases, in the order of `Leadership::leases`. They share one cache.
    pub(super) fn groups(
        &self,
        cache: &Cache,
        chosen: &[ControllerName],
        role: &Role,
    ) -> [ControllerGroup; 3] {
        let rate =
            Rate { per_second: self.clustercache_client_qps, burst: self.clustercache_client_burst.get() };
        let workloads = WorkloadClusters::new(cache, self.remote_probe_interval, rate)
            .with_in_cluster_endpoint(InClusterEndpoint::detect());
        let backoff = Backoff { longest: self.reconcile_max_backoff, ..ReconcileOptions::default().backoff };
        let options =
            ReconcileOptions { time_limit: self.reconcile_timeout, backoff, ..ReconcileOptions::default() };
        let filter = Some(self.watch_filter.clone()).filter(|value| !value.is_empty());
        let extensions = Extensions::for_manager(&self.extensions, self.selection.extension_gates());
        let deletions = OwnDeletions::default();
        let mut groups = [(); 3].map(|()| ControllerGroup {
            manager: Manager::new(cache, options),
            watch_filter: filter.clone(),
            extensions: extensions.clone(),
            deletions: deletions.clone(),
        });
        let grace = self.machine.remote_conditions_grace_period;
        let graces = control_plane::GracePeriods {
            availability: self.cluster.remote_connection_grace_period,
            machines: grace,
        };
        let checks = self.preflight.checks(self.selection.has_preflight_checks());
        let remediation_guard =
            RemediationGuard { workloads: workloads.clone(), options: self.remediation_readiness };
        for &name in chosen {
            // A shard has one Lease for all its controllers.
            let group = &mut groups[if matches!(role, Role::Shard(_)) { CORE } else { group_of(name) }];
            if !role.runs(name) {
                // The group must not count as empty, or the coordinator would not hold its Lease for the shards.
                group.manager.add_job("delegated", |_| std::future::pending());
                continue;
            }
            match name {
                ControllerName::Cluster => self.cluster.register(
                    group,
                    &workloads,
                    chosen.contains(&ControllerName::KubeadmConfig),
                    &self.machine.sync_patterns,
                ),
                ControllerName::ClusterClass => self.cluster_class.register(group),
                ControllerName::Topology => self.topology.register(group),
                ControllerName::RolloutPlan => self.rollout_plan.register(group),
                ControllerName::EtcdSnapshot => self.etcd_snapshot.register(group, cache, &workloads),
                ControllerName::EtcdRestore => self.etcd_snapshot.register_restores(group, &workloads),
                ControllerName::CertificateRotation => certificate_rotation::register(group, &workloads),
                ControllerName::Machine => self.machine.register(group, &workloads),
                ControllerName::MachineSet => {
                    self.machine_set.register(group, &remediation_guard, checks.clone())
                }
                ControllerName::MachineDeployment => self.machine_deployment.register(group, checks.clone()),
                ControllerName::MachinePool => {
                    self.machine_pool.register(
                        group,
                        &remediation_guard,
                        grace,
                        self.health_check.remediate_pool_machines,
                    );
                }
                ControllerName::MachineHealthCheck => {
                    self.health_check.register(group, &remediation_guard, grace)
                }
                ControllerName::ClusterResourceSet => self.resource_set.register(group, &workloads),
                ControllerName::ExtensionConfig => self.extension_config.register(group),
                ControllerName::ControlPlane => {
                    self.control_plane.register(group, &remediation_guard, graces)
                }
                ControllerName::KubeadmControlPlane => {
                    self.control_plane.register_kubeadm(group, &remediation_guard, graces);
                }
                ControllerName::KubeadmConfig => self.kubeadm_config.register(group, &workloads),
            }
        }
        if let Role::Coordinator(shards) = role {
            shard_report::register(&mut groups[CORE], shards.clone());
        }
        groups
    }
}

/// The position of a controller's group in `Leadership::leases`.
pub(super) fn group_of(controller: ControllerName) -> usize {
    match controller {
        ControllerName::KubeadmConfig => KUBEADM_BOOTSTRAP,
        ControllerName::KubeadmControlPlane => KUBEADM_CONTROL_PLANE,
        _ => CORE,
    }
}

/// Adds the jobs that keep Capstan in clusterctl's inventory. Each entry is maintained under its provider's Lease, so
/// that it is left alone while upstream's manager is the leader. The core group withdraws the entry of a kubeadm
/// provider whose controller does not run.
pub(super) fn add_inventory_jobs(groups: &mut [ControllerGroup; 3], client: &ApiClient, own_namespace: &str) {
    let [core, bootstrap, kubeadm_control_plane] = groups;
    let keep = |group: &mut ControllerGroup, duties: Vec<InventoryTask>| {
        let job = |fence| inventory::run(client.clone(), fence, own_namespace.to_owned(), duties);
        group.manager.add_job("clusterctl inventory", job);
    };
    let mut duties = vec![InventoryTask::Register(inventory::CORE)];
    for (group, provider) in
        [(bootstrap, inventory::KUBEADM_BOOTSTRAP), (kubeadm_control_plane, inventory::KUBEADM_CONTROL_PLANE)]
    {
        if group.manager.is_empty() {
            duties.push(InventoryTask::Unregister(provider));
        } else {
            keep(group, vec![InventoryTask::Register(provider)]);
        }
    }
    if !core.manager.is_empty() {
        keep(core, duties);
    }
}
