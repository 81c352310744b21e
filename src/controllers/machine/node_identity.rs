//! Finds a Machine's Node when it has the recorded name, but not the Machine's provider ID.
//!
//! A Node that registers again may have no ID, or one in another spelling. But names are also used again by other hosts.

use std::sync::Arc;

use capstan_api::conditions::name_some;
use capstan_api::names::annotation;
use capstan_api::{Machine, MachinePool, MetaExt, Resource};
use capstan_workload::Node;
use k8s_openapi::api::core::v1::NodeSystemInfo;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Identity {
    Own,
    Anothers,
    /// With the reason, as a whole sentence.
    InDoubt(String),
}

/// `machines` and `pools` are all those of the Machine's cluster.
pub(super) fn identify(
    machine: &Machine,
    node: &Node,
    machines: &[Arc<Machine>],
    pools: &[Arc<MachinePool>],
) -> Identity {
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
            return Identity::Anothers;
        }
        match (is_respelled(id, own_id), other_ids.iter().any(|other| is_respelled(id, other))) {
            (true, false) => return Identity::Own,
            (false, true) => return Identity::Anothers,
            _ => {}
        }
    }

    // A pool that has no Machines marks its Nodes, and may not list this one's ID yet.
    if node.metadata.annotation(annotation::OWNER_KIND) == Some(&MachinePool::KIND.name)
        && node.metadata.annotation(annotation::MACHINE) != Some(machine.metadata.name())
    {
        return Identity::Anothers;
    }

    match (system_uuid(machine.status.node_info.as_ref()), system_uuid(node.status.node_info.as_ref())) {
        (Some(recorded), Some(reported)) if recorded.eq_ignore_ascii_case(reported) => return Identity::Own,
        (Some(_), Some(_)) if !id.is_empty() => return Identity::Anothers,
        _ => {}
    }

    let could_have_it = |other: &&Machine| match &other.status.node_ref {
        Some(recorded) => recorded.name == name,
        None => other.spec.bootstrap.data_secret_name.is_some() || other.status.phase.is_none(),
    };
    let rivals = others.into_iter().filter(|other| !other.metadata.is_deleting()).filter(could_have_it);
    let rivals: Vec<&str> = rivals.map(|other| other.metadata.name()).collect();
    if rivals.is_empty() {
        return Identity::Own;
    }
    Identity::InDoubt(format!(
        "Node {name} does not have this Machine's provider ID, and may belong to {}",
        name_some("Machine", &rivals)
    ))
}

/// Spellings of one ID differ in case, or in what comes before the host's own name, such as a zone.
fn is_respelled(id: &str, other: &str) -> bool {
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
        let namesake = machine("namesake", Some("aws:///a/i-3"), json!({"nodeRef": {"name": "n"}}));
        let template = json!({"spec": own.spec});
        let listed = ["aws:///a/i-1", "aws:///a/i-9"];
        let pool = object(
            "p",
            json!({"spec": {"clusterName": "demo", "providerIDList": listed, "template": template}}),
        );
        for (id, uuid, other, expected) in [
            ("", "", &joined, "Own"),
            ("", "u2", &joined, "Own"),
            ("kubevirt://unknown", "", &joined, "Own"),
            ("", "U1", &joining, "Own"),
            ("AWS:///I-1", "", &joining, "Own"),
            ("aws:///a/i-2", "u1", &joined, "Anothers"),
            ("aws:///i-2", "", &joined, "Anothers"),
            ("aws:///a/i-9", "", &joined, "Anothers"),
            ("kubevirt://unknown", "u2", &joined, "Anothers"),
            ("", "", &joining, "may belong to Machine joining"),
            ("", "u2", &namesake, "may belong to Machine namesake"),
        ] {
            let node: Arc<Node> =
                object("n", json!({"spec": {"providerID": id}, "status": {"nodeInfo": info(uuid)}}));
            let found = identify(&own, &node, &[own.clone(), other.clone()], std::slice::from_ref(&pool));
            assert!(format!("{found:?}").contains(expected), "{id:?} {uuid:?}: {found:?}");
        }
    }
}
