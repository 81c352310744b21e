//! ControlPlane: makes a cluster's certificates and kubeconfig, and the Machines that serve its API.

mod blueprint;
mod bootstrap;
mod deletion;
mod drift;
mod members;
mod plan;
mod scale;
mod secrets;
mod status;
#[cfg(test)]
mod tests;

use std::num::NonZeroU16;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use super::disruption::{self, Reason};
use super::replica::{FieldManagers, Member, Source};
use crate::api::conditions::Conditions;
use crate::api::names::{finalizer, label};
use crate::api::{
    Cluster, ControlPlane, Key, Kind, Machine, MachinePool, MetaExt, ObjectMeta, Resource, Timestamp,
};
use crate::contract::{ProviderKind, Unusable};
use crate::runtime::{Controller, Index, Manager, Owner, Plan, View};
use crate::workload::{Cause, Workloads};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most ControlPlanes that are reconciled at a time.
    #[arg(long, default_value = "10", value_name = "COUNT")]
    controlplane_concurrency: NonZeroU16,
}

impl Options {
    pub fn register(&self, manager: &mut Manager, workloads: &Workloads) {
        disruption::announce(ControlPlanes::NAME, &[Reason::OwnerDeleted]);
        manager.add(ControlPlanes { workloads: workloads.clone() }, self.controlplane_concurrency);
    }
}

struct ControlPlanes {
    workloads: Workloads,
}

/// All that the planner knows of the kind that it works for, beside a ControlPlane's spec and status.
struct Face {
    kind: Kind,
    owner: Owner,
    finalizer: &'static str,
    managers: FieldManagers,
}

impl Face {
    fn of(control_plane: &ControlPlane) -> Self {
        Self {
            kind: ControlPlane::KIND,
            owner: Owner::of(control_plane).controlling(),
            finalizer: finalizer::CONTROL_PLANE,
            managers: FieldManagers {
                main: "capstan-controlplane",
                metadata: "capstan-controlplane-metadata",
            },
        }
    }
}

struct Observed {
    control_plane: Arc<ControlPlane>,
    face: Face,
    cluster: Option<Arc<Cluster>>,
    /// In order of name.
    members: Vec<Member>,
    /// The rest of the cluster's Machines.
    other_machines: Vec<Arc<Machine>>,
    /// Read only while the Cluster is being deleted.
    pools: Vec<Arc<MachinePool>>,
    infrastructure: Source,
    bootstrap_kind: Result<ProviderKind, Unusable>,
    /// Those of `secrets::names` that exist.
    secrets: Vec<Arc<Secret>>,
    api_server: ApiServer,

    now: Timestamp,
}

/// The workload cluster's API server. It is looked at only until the control plane is initialized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ApiServer {
    Unknown,
    Silent,
    /// It answers, but `kubeadm init` has not yet stored what joining hosts read.
    Starting,
    Serving,
}

impl Controller for ControlPlanes {
    type Object = ControlPlane;
    const NAME: &'static str = "controlplane";

    async fn reconcile(&self, view: &View, object: &Arc<ControlPlane>) -> anyhow::Result<Plan<ControlPlane>> {
        let mut observed = observe(view, object.clone(), Face::of(object)).await?;
        if let Some(cluster) = observed.cluster.as_ref().filter(|_| !plan::is_initialized(&observed)) {
            observed.api_server = self.api_server(view, cluster, object).await;
        }
        // Planning may generate RSA keys, which takes long enough to hold up every other task.
        Ok(tokio::task::spawn_blocking(move || plan::plan(&observed)).await?)
    }

    fn conditions(control_plane: &mut ControlPlane) -> &mut Conditions {
        &mut control_plane.status.conditions
    }

    fn cluster_name(control_plane: &ControlPlane) -> Option<&str> {
        let owner = control_plane.metadata.owner_of_kind(&Cluster::KIND);
        owner.map(|owner| owner.name.as_str()).or_else(|| control_plane.metadata.label(label::CLUSTER_NAME))
    }
}

impl ControlPlanes {
    async fn api_server(&self, view: &View, cluster: &Cluster, control_plane: &ControlPlane) -> ApiServer {
        match self.workloads.connect(view, cluster) {
            Err(outage) if outage.cause == Cause::Connecting => ApiServer::Unknown,
            Err(_) => ApiServer::Silent,
            Ok(_) if !bootstrap::is_kubeadm(&control_plane.spec.bootstrap) => ApiServer::Serving,
            Ok(connection) => {
                match connection.live::<ConfigMap>(&Key::new("kube-system", "kubeadm-config")).await {
                    Ok(Some(_)) => ApiServer::Serving,
                    _ => ApiServer::Starting,
                }
            }
        }
    }
}

async fn observe(view: &View, control_plane: Arc<ControlPlane>, face: Face) -> anyhow::Result<Observed> {
    let key = control_plane.metadata.key();
    let mut machines = view.find::<Machine>(Index::Owner(control_plane.metadata.uid().to_owned())).await?;
    let (mut cluster, mut pools, mut secrets) = (None, Vec::new(), Vec::new());
    if let Some(name) = ControlPlanes::cluster_name(&control_plane) {
        cluster = view.cluster(&key.sibling(name)).await?;
        let is_leaving = cluster.as_ref().is_some_and(|cluster| cluster.metadata.is_deleting());
        let matters = |machine: &ObjectMeta| is_leaving || machine.label(label::CONTROL_PLANE).is_some();
        machines.extend(view.survey(Index::Cluster(key.sibling(name))).await?.requiring(matters)?);
        if is_leaving {
            pools = view.find(Index::Cluster(key.sibling(name))).await?;
        }
        for secret in secrets::names(name) {
            secrets.extend(view.contents(&key.sibling(secret)).await?);
        }
    }
    machines.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
    machines.dedup_by(|a, b| a.metadata.name == b.metadata.name);

    let (mut members, mut other_machines) = (Vec::new(), Vec::new());
    for machine in machines {
        match members::belongs(&machine, &control_plane, &face) {
            true => members.push(Member::observe(view, machine, face.managers).await?),
            false => other_machines.push(machine),
        }
    }
    let template = &control_plane.spec.machine_template.spec.infrastructure_ref;
    let bootstrap = control_plane.spec.bootstrap.reference("");
    Ok(Observed {
        infrastructure: Source::observe(view, &key.namespace, template).await?,
        bootstrap_kind: view.provider_kind(&bootstrap.api_group, &bootstrap.kind).await?,
        control_plane,
        face,
        cluster,
        members,
        other_machines,
        pools,
        secrets,
        api_server: ApiServer::Unknown,

        now: view.now(),
    })
}
