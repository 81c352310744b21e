//! Decides whether a Node belongs to a Machine when it has the name in `status.nodeRef`, but not the Machine's provider
//! ID.
//!
//! A Node that registers again may have no provider ID, or one that is spelled differently. But another host may also
//! have reused the name.

use std::sync::Arc;

use capstan_api::conditions::name_some;
use capstan_api::names::annotation;
use capstan_api::{Machine, MachinePool, MetaExt, Resource};
use capstan_workload::Node;
use k8s_openapi::api::core::v1::NodeSystemInfo;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum NodeOwnership {
    ThisMachine,
    OtherHost,
    /// Contains the reason as a whole sentence, for use in a condition.
    Ambiguous(String),
}

/// `machines` and `pools` are all those of the Machine's cluster.
pub(super) fn identify(
    machine: &Machine,
    node: &Node,
    machines: &[Arc<Machine>],
    pools: &[Arc<MachinePool>],
) -> NodeOwnership {
    let (name, id) = (node.metadata.name(), node.spec.provider_id.as_str());
    let own_id = machine.spec.provider_id.as_deref().unwrap_or_default();
    let others: Vec<&Machine> = machines
        .iter()
        .map(AsRef::as_ref)
        .filter(|other| other.metadata.name != machine.metadata.name)
        .collect();

    if !id.is_empty() {
        let of_machines = others.iter().filter_map(|other| other.spec.provider_id.as_deref());
        let of_pools = pools.iter().flat_map(|pool| &pool.spec.provider_id_list).map(String::as_str);
        let other_ids: Vec<&str> = of_machines.chain(of_pools).filter(|other| *other != own_id).collect();
        if other_ids.contains(&id) {
            return NodeOwnership::OtherHost;
        }
        match (is_same_host(id, own_id), other_ids.iter().any(|other| is_same_host(id, other))) {
            (true, false) => return NodeOwnership::ThisMachine,
            (false, true) => return NodeOwnership::OtherHost,
            _ => {}
        }
    }

    // A MachinePool that has no Machines annotates its Nodes, and may not list this Node's provider ID yet.
    if node.metadata.annotation(annotation::OWNER_KIND) == Some(&MachinePool::KIND.name)
        && node.metadata.annotation(annotation::MACHINE) != Some(machine.metadata.name())
    {
        return NodeOwnership::OtherHost;
    }

    match (system_uuid(machine.status.node_info.as_ref()), system_uuid(node.status.node_info.as_ref())) {
        (Some(recorded), Some(reported)) if recorded.eq_ignore_ascii_case(reported) => {
            return NodeOwnership::ThisMachine;
        }
        (Some(_), Some(_)) if !id.is_empty() => return NodeOwnership::OtherHost,
        _ => {}
    }

    // Nothing identifies the host. The Node is this Machine's unless another Machine has the same `nodeRef`, or may be
    // joining now.
    let could_own_node = |other: &&Machine| match &other.status.node_ref {
        Some(recorded) => recorded.name == name,
        None => other.spec.bootstrap.data_secret_name.is_some() || other.status.phase.is_none(),
    };
    let candidates = others.into_iter().filter(|other| !other.metadata.is_deleting()).filter(could_own_node);
    let candidates: Vec<&str> = candidates.map(|other| other.metadata.name()).collect();
    if candidates.is_empty() {
        return NodeOwnership::ThisMachine;
    }
    NodeOwnership::Ambiguous(format!(
        "Node {name} does not have this Machine's provider ID, and may belong to {}",
        name_some("Machine", &candidates)
    ))
}

/// Whether two provider IDs name the same host. They may differ in case, or in what comes before the host's own name,
/// such as a zone.
fn is_same_host(id: &str, other: &str) -> bool {
    let host =
        |id: &str| id.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
    host(id) == host(other)
}

fn system_uuid(info: Option<&NodeSystemInfo>) -> Option<&str> {
    info.map(|info| info.system_uuid.as_str()).filter(|uuid| !uuid.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::machine::tests::object;

    fn machine(name: &str, id: Option<&str>, status: Value) -> Arc<Machine> {
        let spec = json!({
            "clusterName": "demo", "providerID": id, "bootstrap": {"dataSecretName": "data"},
            "infrastructureRef": {"apiGroup": "example.com", "kind": "Host", "name": name},
        });
        object(name, json!({"spec": spec, "status": status}))
    }

    #[test]
    fn the_node_of_the_recorded_name_is_the_machines_unless_something_says_otherwise() {
        let info = |uuid: &str| NodeSystemInfo { system_uuid: uuid.to_owned(), ..NodeSystemInfo::default() };
        let own =
            machine("own", Some("aws:///a/i-1"), json!({"nodeRef": {"name": "n"}, "nodeInfo": info("u1")}));
        let joined = machine("joined", Some("aws:///a/i-2"), json!({"nodeRef": {"name": "other"}}));
        let joining = machine("joining", None, json!({"phase": "Provisioning"}));
        let same_node_ref = machine("namesake", Some("aws:///a/i-3"), json!({"nodeRef": {"name": "n"}}));
        let template = json!({"spec": own.spec});
        let listed = ["aws:///a/i-1", "aws:///a/i-9"];
        let pool = object(
            "p",
            json!({"spec": {"clusterName": "demo", "providerIDList": listed, "template": template}}),
        );
        for (id, uuid, other, expected) in [
            ("", "", &joined, "ThisMachine"),
            ("", "u2", &joined, "ThisMachine"),
            ("kubevirt://unknown", "", &joined, "ThisMachine"),
            ("", "U1", &joining, "ThisMachine"),
            ("AWS:///I-1", "", &joining, "ThisMachine"),
            ("aws:///a/i-2", "u1", &joined, "OtherHost"),
            ("aws:///i-2", "", &joined, "OtherHost"),
            ("aws:///a/i-9", "", &joined, "OtherHost"),
            ("kubevirt://unknown", "u2", &joined, "OtherHost"),
            ("", "", &joining, "may belong to Machine joining"),
            ("", "u2", &same_node_ref, "may belong to Machine namesake"),
        ] {
            let node: Arc<Node> =
                object("n", json!({"spec": {"providerID": id}, "status": {"nodeInfo": info(uuid)}}));
            let found = identify(&own, &node, &[own.clone(), other.clone()], std::slice::from_ref(&pool));
            assert!(format!("{found:?}").contains(expected), "{id:?} {uuid:?}: {found:?}");
        }
    }
}
