//! The controller of ControlPlane and KubeadmControlPlane. It generates a cluster's certificates and kubeconfig, and
//! manages the Machines that serve the cluster's API.
//!
//! A reconcile reads its inputs (`observe`) into an `Observed`, and then plans with no further reads (`plan`). The
//! planner makes at most one change to the Machines or to etcd's members at a time: `rollout` chooses the change, and
//! `etcd` checks that it keeps quorum.

mod bootstrap;
mod certificates;
mod condition_types;
mod deletion;
mod etcd;
mod forecast;
mod kind;
mod kubeadm_cluster;
mod machine_writes;
mod observe;
mod observed;
mod plan;
mod rollout;
mod status;
#[cfg(test)]
mod tests;

use std::marker::PhantomData;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::conditions::Conditions;
use capstan_api::{ControlPlane, KubeadmControlPlane};
use capstan_runtime::{Plan, ReconcileError, View, parse_duration};
use capstan_workload::etcd::Timeouts;

pub use self::forecast::{ReconciledBy, UpdateMethods, certificate_problem, forecast, update_methods};
use self::kind::ControlPlaneResource;
pub(super) use self::kind::is_built_in_kind;
pub(super) use self::kubeadm_cluster::KubeadmCluster;
use self::observe::Observer;
pub use self::observed::GracePeriods;
use self::observed::cluster_name;
use crate::shared::remediation::RemediationGuard;
use crate::shared::{Controller, ControllerGroup, disruption};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most ControlPlanes that are reconciled at a time.
    #[arg(long, default_value = "10", value_name = "COUNT")]
    controlplane_concurrency: NonZeroU16,
    /// The most KubeadmControlPlanes that are reconciled at a time.
    #[arg(long, default_value = "10", value_name = "COUNT")]
    kubeadmcontrolplane_concurrency: NonZeroU16,
    /// The longest wait for a connection to an etcd member.
    #[arg(long, default_value = "10s", value_parser = parse_duration, value_name = "DURATION")]
    etcd_dial_timeout_duration: Duration,
    /// The longest wait for an etcd member's reply.
    #[arg(long, default_value = "15s", value_parser = parse_duration, value_name = "DURATION")]
    etcd_call_timeout_duration: Duration,
}

impl Options {
    pub fn register(
        &self,
        controllers: &mut ControllerGroup,
        remediation_guard: &RemediationGuard,
        grace: GracePeriods,
    ) {
        controllers.add(
            self.controller::<ControlPlane>(controllers, remediation_guard, grace),
            self.controlplane_concurrency,
        );
    }

    pub fn register_kubeadm(
        &self,
        controllers: &mut ControllerGroup,
        remediation_guard: &RemediationGuard,
        grace: GracePeriods,
    ) {
        controllers.add(
            self.controller::<KubeadmControlPlane>(controllers, remediation_guard, grace),
            self.kubeadmcontrolplane_concurrency,
        );
    }

    fn controller<K: ControlPlaneResource>(
        &self,
        controllers: &ControllerGroup,
        remediation_guard: &RemediationGuard,
        grace: GracePeriods,
    ) -> ControlPlaneController<K> {
        let reasons = [
            disruption::SCALE_DOWN,
            disruption::ROLLOUT,
            disruption::EXPIRY,
            disruption::REMEDIATION,
            disruption::OWNER_DELETED,
        ];
        disruption::register_metrics(K::CONTROLLER, &reasons);
        let timeouts =
            Timeouts { dial: self.etcd_dial_timeout_duration, call: self.etcd_call_timeout_duration };
        let observer = Observer {
            remediation_guard: remediation_guard.clone(),
            extensions: controllers.extensions.clone(),
            timeouts,
            grace,
        };
        ControlPlaneController { observer, kind: PhantomData }
    }
}

struct ControlPlaneController<K> {
    observer: Observer,
    kind: PhantomData<K>,
}

impl<K: ControlPlaneResource> Controller for ControlPlaneController<K> {
    type Object = K;
    const NAME: &'static str = K::CONTROLLER;

    async fn reconcile(&self, view: &View, object: &Arc<K>) -> Result<Plan<K>, ReconcileError> {
        let observed =
            self.observer.observe(view, K::to_control_plane(object), object.control_plane_kind()).await?;
        // Planning may generate RSA keys, which is slow enough to delay every other task on this thread.
        let plan = tokio::task::spawn_blocking(move || plan::plan(&observed))
            .await
            .map_err(|error| ReconcileError::Failed(error.to_string()))?;
        Ok(crate::shared::restore::status_first(&**object, plan.map(|planned| object.with_planned(planned))))
    }

    fn conditions(control_plane: &mut K) -> &mut Conditions {
        control_plane.status_mut().0
    }

    fn cluster_name(control_plane: &K) -> Option<&str> {
        cluster_name(control_plane.meta())
    }
}
