//! Finds where the restored cluster and its Machines disagree, because they have changed since the snapshot.

use capstan_api::names::{annotation, label};
use capstan_api::pki::SecretPurpose;
use capstan_api::{Machine, MachineSet, MetaExt, Resource};
use capstan_runtime::{Wait, Write};
use capstan_workload::{Component, Node};

use super::{Observed, Workload};
use crate::shared::disruption::{self, Cause};
use crate::shared::machine_summary;

const CONTROL_PLANE_ROLE: &str = "node-role.kubernetes.io/control-plane";

fn is_node_of(machine: &Machine, node: &Node) -> bool {
    machine.status.node_ref.as_ref().is_some_and(|it| it.name == node.metadata.name())
        || machine.spec.provider_id.as_ref() == Some(&node.spec.provider_id)
}

fn nodes_without_machine<'a>(observed: &Observed, workload: &'a Workload) -> impl Iterator<Item = &'a Node> {
    let nodes = workload.nodes.iter().map(AsRef::as_ref);
    nodes.filter(|node: &&Node| !observed.machines.iter().any(|machine| is_node_of(machine, node)))
}

/// The Nodes of the control plane that the snapshot was taken from.
pub(super) fn old_control_plane_nodes<'a>(observed: &Observed, workload: &'a Workload) -> Vec<&'a Node> {
    let is_control_plane = |node: &&Node| {
        node.metadata.label(CONTROL_PLANE_ROLE).is_some()
            || etcd_hosts(workload).any(|name| name == node.metadata.name())
    };
    nodes_without_machine(observed, workload).filter(is_control_plane).collect()
}

/// Whether an old member's Pod is still listed. `kubeadm join` would look for etcd at its address.
pub(super) fn has_old_etcd_pods(workload: &Workload) -> bool {
    let has_node = |name: &str| workload.nodes.iter().any(|node| node.metadata.name() == name);
    etcd_hosts(workload).any(|name| !has_node(name))
}

/// The names of the Nodes that have etcd's static Pod. Add-ons may have the same labels as that.
fn etcd_hosts(workload: &Workload) -> impl Iterator<Item = &str> {
    let pods = workload.component_pods.iter();
    pods.filter(|pod| Component::Etcd.pod(&pod.spec.node_name) == pod.metadata.key())
        .map(|pod| pod.spec.node_name.as_str())
}

/// The workers' Nodes whose Machines are gone. After the loss of a management cluster their hosts may still run.
pub(super) fn abandoned_nodes<'a>(observed: &Observed, workload: &'a Workload) -> Vec<&'a Node> {
    nodes_without_machine(observed, workload)
        .filter(|node| node.metadata.annotation(annotation::MACHINE).is_some())
        .collect()
}

pub(super) fn delete_node(node: &Node) -> Option<Write> {
    Write::delete(&Node::KIND, &node.metadata).map(Write::in_workload)
}

/// Deletes the workers that joined after the snapshot, for their MachineSets to replace. A kubelet registers its Node only when
/// it starts, and stops every Pod that the API server does not list.
pub(super) fn replace_unknown_workers(observed: &Observed, workload: &Workload) -> Result<Vec<Write>, Wait> {
    let cause = Cause::EtcdRestore(format!("its Node is not in snapshot {}", observed.request.spec.snapshot));
    let permit = disruption::request(observed.cluster.as_deref(), cause)?;
    let is_unknown = |machine: &&Machine| {
        machine.metadata.label(label::CONTROL_PLANE).is_none()
            && machine.metadata.controller().is_some_and(|owner| MachineSet::KIND.is_kind_of(owner))
            && !machine_summary::is_exempt(machine)
            && machine.status.node_ref.is_some()
            && !workload.nodes.iter().any(|node| is_node_of(machine, node))
    };
    let unknown = observed.machines.iter().map(AsRef::as_ref).filter(is_unknown);
    Ok(unknown.filter_map(|machine| permit.delete_machine(&machine.metadata)).collect())
}

/// A snapshot from before a rotation has the old CAs, which must not be trusted again.
pub(super) fn publish_present_cas(observed: &Observed, workload: &Workload) -> Vec<Write> {
    let bundle = |purpose: SecretPurpose| {
        let name = purpose.secret_name(&observed.request.spec.cluster_name);
        let secret = observed.keys.iter().find(|it| it.metadata.name() == name)?;
        Some(purpose.read(secret).ok()?.certificate)
    };
    let Some((cluster_ca, front_proxy_ca)) =
        bundle(SecretPurpose::ClusterCa).zip(bundle(SecretPurpose::FrontProxyCa))
    else {
        return Vec::new();
    };
    let to_hosts = workload.trust.publish_to_hosts(&cluster_ca);
    to_hosts.into_iter().chain(workload.trust.publish_to_extensions(&cluster_ca, &front_proxy_ca)).collect()
}
