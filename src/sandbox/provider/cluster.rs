//! The LocalCluster controller. It runs a load balancer for as long as the object exists.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, bail};
use capstan_api::conditions::{ConditionState, Conditions, ObservedAt};
use capstan_api::local::{LocalCluster, LocalMachine};
use capstan_api::names::{annotation, condition};
use capstan_api::{ApiEndpoint, Index, MetaExt};
use capstan_controllers::shared::Controller;
use capstan_runtime::{Plan, ReconcileError, View, WaitingFor};

use super::{FINALIZER, ProviderState, RESTART_DELAY, failed};
use crate::network;

pub(super) struct LocalClusterController(pub Arc<ProviderState>);

impl Controller for LocalClusterController {
    type Object = LocalCluster;
    const NAME: &'static str = "localcluster";

    async fn reconcile(
        &self,
        view: &View,
        local: &Arc<LocalCluster>,
    ) -> Result<Plan<LocalCluster>, ReconcileError> {
        let mut plan = Plan::new(&**local);
        let metadata = &local.metadata;
        let is_ours = metadata.annotation(annotation::MANAGED_BY).is_none();
        let Some(cluster) = Self::cluster_name(local).filter(|_| is_ours) else {
            plan.object.metadata.remove_finalizer(FINALIZER);
            plan.wait(WaitingFor::Owner, "Waiting for a Cluster to hand it to this provider");
            return Ok(plan);
        };
        let cluster = metadata.key().sibling(cluster);
        let cluster_dir = self.0.sandbox.cluster_dir(&cluster);

        if metadata.is_deleting() {
            let machines = view.find::<LocalMachine>(Index::cluster(cluster)).await?;
            if machines.iter().any(|machine| machine.metadata.has_finalizer(FINALIZER)) {
                plan.wait(WaitingFor::Machines, "Waiting for the cluster's LocalMachines to be deleted");
            } else {
                cluster_dir.remove().await.map_err(failed)?;
                plan.object.metadata.remove_finalizer(FINALIZER);
            }
            return Ok(plan);
        }
        if !metadata.has_finalizer(FINALIZER) {
            plan.object.metadata.add_finalizer(FINALIZER);
            return Ok(plan);
        }

        view.subscribe(&self.0.changes);
        let opened = async {
            cluster_dir
                .start_balancer(&self.0.capstan, desired_endpoint(&local.spec.control_plane_endpoint)?)
                .await
        };
        let ready = match opened.await {
            Ok(socket) => {
                plan.object.spec.control_plane_endpoint =
                    ApiEndpoint { host: Some(socket.ip().to_string()), port: Some(socket.port().into()) };
                plan.object.status.initialization.provisioned = Some(true);
                plan.object.status.failure_domains.clone_from(&local.spec.failure_domains);
                ConditionState::yes("Ready")
            }
            Err(error) => {
                plan.wait(WaitingFor::Infrastructure, format!("{error:#}"));
                plan.requeue_at(view.now() + RESTART_DELAY);
                ConditionState::no("LoadBalancerNotRunning").with_message(format!("{error:#}"))
            }
        };
        plan.object.status.conditions.set(condition::READY, ready, ObservedAt::new(metadata, view.now()));
        Ok(plan)
    }

    fn conditions(local: &mut LocalCluster) -> &mut Conditions {
        &mut local.status.conditions
    }
}

/// The socket that the user has put in `controlPlaneEndpoint`, or `None` if the provider is to choose one.
fn desired_endpoint(endpoint: &ApiEndpoint) -> Result<Option<SocketAddr>> {
    match endpoint.address() {
        Some(address) => network::loopback(&address).map(Some),
        None if *endpoint == ApiEndpoint::default() => Ok(None),
        None => bail!("controlPlaneEndpoint needs both a host and a port, or neither"),
    }
}
