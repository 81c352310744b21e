//! Brings a control plane up: each step runs only once the ones before it have nothing to wait for.

use super::{ApiServer, Observed, deletion, drift, members, scale, secrets, status};
use crate::api::{Cluster, ControlPlane, MetaExt, Resource, SignedDuration};
use crate::controllers::replica::adopt_template;
use crate::runtime::{Hold, Plan, WaitingFor};

/// The workload cluster's ConfigMaps are not watched, so nothing announces the last steps of `kubeadm init`.
const INIT_RECHECK: SignedDuration = SignedDuration::from_secs(5);

pub(super) fn plan(observed: &Observed) -> Plan<ControlPlane> {
    let mut plan = Plan::new(&*observed.control_plane);
    let stock = secrets::inspect(observed);
    let mut findings = status::Findings {
        certificates: secrets::verdict(observed, &stock, &mut plan),
        machines: drift::judge(observed, &mut plan),
        blocker: None,
        deleting: None,
    };

    if observed.control_plane.metadata.is_deleting() {
        findings.deleting = Some(deletion::plan(observed, &mut plan));
    } else {
        findings.blocker = build(observed, stock, &mut plan).err();
        if let Some(hold) = &findings.blocker {
            plan.wait(hold.reason, hold);
        }
        // These writes can lose a race with other controllers, so they come after all that makes progress.
        if let Ok(cluster) = owning_cluster(observed) {
            members::report(observed, &findings.machines, &mut plan);
            plan.write(adopt_template(&observed.infrastructure, cluster));
        }
        if observed.api_server == ApiServer::Starting && !is_initialized(observed) {
            plan.wake_by(observed.now + INIT_RECHECK);
        }
    }
    status::report(observed, findings, &mut plan);
    plan
}

fn build(
    observed: &Observed,
    stock: Result<secrets::Stock, Hold>,
    plan: &mut Plan<ControlPlane>,
) -> Result<(), Hold> {
    let cluster = owning_cluster(observed)?;
    plan.object.metadata.add_finalizer(observed.face.finalizer);
    members::adopt(observed, plan);
    secrets::adopt(observed, plan);
    if cluster.status.initialization.infrastructure_provisioned != Some(true) {
        return Err(Hold::new(WaitingFor::Infrastructure, "Waiting for the Cluster's infrastructure"));
    }
    if !cluster.spec.control_plane_endpoint.is_complete() {
        return Err(Hold::new(WaitingFor::Infrastructure, "Waiting for the Cluster's controlPlaneEndpoint"));
    }
    secrets::provide(observed, cluster, stock?, plan)?;
    scale::plan(observed, cluster, plan)
}

/// The Cluster to make things for.
fn owning_cluster(observed: &Observed) -> Result<&Cluster, Hold> {
    let (metadata, kind) = (&observed.control_plane.metadata, &observed.face.kind);
    let Some(owner) = metadata.owner_of_kind(&Cluster::KIND) else {
        return Err(Hold::new(
            WaitingFor::Owner,
            "Waiting for a Cluster to name this in spec.controlPlaneRef",
        ));
    };
    let held =
        |problem: &str| Err(Hold::new(WaitingFor::Cluster, format!("Cluster {} {problem}", owner.name)));
    let Some(cluster) = &observed.cluster else { return held("does not exist") };
    let is_in_use = cluster.spec.control_plane_ref.as_ref().is_some_and(|reference| {
        reference.api_group == kind.group && reference.kind == kind.name && reference.name == metadata.name()
    });
    if cluster.metadata.is_deleting() {
        held("is being deleted")
    } else if !is_in_use {
        held("no longer names this in spec.controlPlaneRef")
    } else {
        Ok(cluster)
    }
}

/// A latch. A restore loses it, so every other witness counts too.
pub(super) fn is_initialized(observed: &Observed) -> bool {
    let is_latched = observed.control_plane.status.initialization.control_plane_initialized == Some(true)
        || (observed.cluster.as_ref())
            .is_some_and(|cluster| cluster.status.initialization.control_plane_initialized == Some(true));
    // A Node is not required: on many clouds it gets its provider ID from an add-on, which waits for this.
    let mut staying = observed.members.iter().filter(|member| !member.machine.metadata.is_deleting());
    is_latched
        || staying.any(|member| {
            observed.api_server == ApiServer::Serving || member.machine.status.node_ref.is_some()
        })
}
