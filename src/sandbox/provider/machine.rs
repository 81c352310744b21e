//! The LocalMachine controller. It boots a host from the Machine's bootstrap data, and reports it as provisioned once
//! its Node is registered.

use std::sync::Arc;

use anyhow::Result;
use capstan_api::conditions::{ConditionState, Conditions, ObservedAt};
use capstan_api::local::{LocalMachine, LocalMachinePool};
use capstan_api::names::{condition, secret};
use capstan_api::{AddressType, Key, Machine, MachineAddress, MachinePool, MetaExt, ObjectMeta, Resource};
use capstan_controllers::shared::Controller;
use capstan_runtime::{Plan, ReconcileError, View, Wait, WaitingFor};
use k8s_openapi::api::core::v1::Secret;

use super::{FINALIZER, ProviderState, RESTART_DELAY, failed, owner, pool};
use crate::binaries::{self, KUBERNETES_VERSION};
use crate::cluster_dir::ClusterDir;
use crate::host::{BootStatus, Host, HostSpec, Sockets};

pub(super) struct LocalMachineController(pub Arc<ProviderState>);

/// What a Machine or a MachinePool specifies for a new host.
struct HostRequest {
    version: Option<String>,
    failure_domain: Option<String>,
    data_secret: Option<String>,
}

impl Controller for LocalMachineController {
    type Object = LocalMachine;
    const NAME: &'static str = "localmachine";

    async fn reconcile(
        &self,
        view: &View,
        local: &Arc<LocalMachine>,
    ) -> Result<Plan<LocalMachine>, ReconcileError> {
        let mut plan = Plan::new(&**local);
        let metadata = &local.metadata;
        let cluster_dir =
            Self::cluster_name(local).map(|name| self.0.sandbox.cluster_dir(&metadata.key().sibling(name)));
        if metadata.is_deleting() {
            if let Some(cluster_dir) = cluster_dir {
                cluster_dir.host(metadata.name()).remove().await.map_err(failed)?;
            }
            plan.object.metadata.remove_finalizer(FINALIZER);
            return Ok(plan);
        }
        let is_owned =
            [Machine::KIND, LocalMachinePool::KIND].iter().any(|kind| metadata.owner_of_kind(kind).is_some());
        let Some(cluster_dir) = cluster_dir.filter(|_| is_owned) else {
            plan.wait(WaitingFor::Owner, "Waiting for a Machine to own it");
            return Ok(plan);
        };
        if !metadata.has_finalizer(FINALIZER) {
            plan.object.metadata.add_finalizer(FINALIZER);
            return Ok(plan);
        }

        view.subscribe(&self.0.changes);
        let host = cluster_dir.host(metadata.name());
        let created = if host.exists() { Ok(()) } else { self.create_host(view, local, &cluster_dir).await };
        let ready = match created {
            Ok(()) => {
                // As in a cloud, the load balancer sends new connections to other hosts before this host loses its etcd
                // member.
                if owner::<Machine>(view, metadata)
                    .await?
                    .is_some_and(|machine| machine.metadata.is_deleting())
                {
                    host.mark_deleting().map_err(failed)?;
                }
                self.run(view, &host, &mut plan).map_err(failed)?
            }
            Err(ReconcileError::Waiting(wait)) => {
                plan.wait(wait.reason, &wait.message);
                ConditionState::no("NotCreated").with_message(wait.message)
            }
            Err(error) => return Err(error),
        };
        plan.object.status.conditions.set(condition::READY, ready, ObservedAt::new(metadata, view.now()));
        Ok(plan)
    }

    fn conditions(local: &mut LocalMachine) -> &mut Conditions {
        &mut local.status.conditions
    }
}

impl LocalMachineController {
    async fn create_host(
        &self,
        view: &View,
        local: &LocalMachine,
        cluster_dir: &ClusterDir,
    ) -> Result<(), ReconcileError> {
        let key = local.metadata.key();
        if local.spec.provider_id.is_some() {
            let message = "This sandbox has no host with this providerID, and a machine is never made twice";
            return Err(Wait::new(WaitingFor::ValidSpec, message).into());
        }
        let request = host_request(view, &local.metadata).await?;
        let request =
            request.ok_or_else(|| Wait::new(WaitingFor::Owner, "Waiting for its Machine or MachinePool"))?;
        let version = request.version.unwrap_or_else(|| format!("v{KUBERNETES_VERSION}"));
        binaries::ensure_available(&version)
            .map_err(|error| Wait::new(WaitingFor::ValidSpec, error.to_string()))?;
        if !cluster_dir.balancer().is_running() {
            return Err(Wait::new(WaitingFor::Infrastructure, "Waiting for the LocalCluster").into());
        }
        let secret = match request.data_secret.filter(|name| !name.is_empty()) {
            Some(name) => view.contents::<Secret>(&key.sibling(name)).await?,
            None => None,
        };
        let data = secret.as_ref().and_then(|found| found.data.as_ref()?.get(secret::VALUE));
        let data = data.ok_or_else(|| Wait::new(WaitingFor::Bootstrap, "Waiting for bootstrap data"))?;

        let spec = HostSpec {
            provider_id: format!("local://{key}"),
            name: key.name,
            version,
            failure_domain: request.failure_domain,
            bin_dir: self.0.bin_dir.clone(),
            sockets: Sockets::reserve().map_err(failed)?,
        };
        cluster_dir.host(&spec.name).create(&spec, &data.0).map_err(failed)
    }

    /// Boots a host that has not run yet, and turns its agent's report into the status. Returns the Ready condition.
    fn run(&self, view: &View, host: &Host, plan: &mut Plan<LocalMachine>) -> Result<ConditionState> {
        if !host.agent().is_running() && !host.is_off() {
            host.power_on(&self.0.capstan)?;
            plan.requeue_at(view.now() + RESTART_DELAY);
        }
        let (reason, message) = match host.boot_status() {
            _ if host.is_off() => {
                let Key { namespace, name } = plan.object.metadata.key();
                let remedy = format!("capstan sandbox power-on {name} -n {namespace}");
                ("PoweredOff", format!("The host is off. `{remedy}` starts it"))
            }
            BootStatus::Booting(step) => ("Booting", step),
            BootStatus::Failing(error) => ("BootFailing", error),
            BootStatus::Running => {
                let spec = host.spec()?;
                let local = &mut plan.object;
                local.status.initialization.provisioned = Some(true);
                local.status.addresses =
                    vec![MachineAddress { r#type: AddressType::InternalIp, address: spec.sockets.address() }];
                local.status.failure_domain = spec.failure_domain;
                local.spec.provider_id = Some(spec.provider_id);
                return Ok(ConditionState::yes("Ready"));
            }
        };
        plan.wait(WaitingFor::Infrastructure, &message);
        Ok(ConditionState::no(reason).with_message(message))
    }
}

/// Reads the host's settings from the LocalMachine's owner, or returns `None` if that is missing. A pool's LocalMachine
/// uses the MachinePool, because it exists before its Machine does, and that Machine has no bootstrap data.
async fn host_request(view: &View, local: &ObjectMeta) -> Result<Option<HostRequest>, Wait> {
    if local.owner_of_kind(&LocalMachinePool::KIND).is_none() {
        return Ok(owner::<Machine>(view, local).await?.map(|machine| HostRequest {
            version: machine.spec.version.clone(),
            failure_domain: machine.spec.failure_domain.clone(),
            data_secret: machine.spec.bootstrap.data_secret_name.clone(),
        }));
    }
    let Some(local_pool) = owner::<LocalMachinePool>(view, local).await? else { return Ok(None) };
    Ok(owner::<MachinePool>(view, &local_pool.metadata).await?.map(|pool| HostRequest {
        version: local.annotation(pool::VERSION).map(str::to_owned),
        failure_domain: local.annotation(pool::FAILURE_DOMAIN).map(str::to_owned),
        data_secret: pool.spec.template.spec.bootstrap.data_secret_name.clone(),
    }))
}
