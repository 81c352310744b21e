//! Ways to find objects of a kind without scanning it.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;

use crate::api::names::label;
use crate::api::{Cluster, ClusterResourceSet, ClusterResourceSetBinding, Key, Machine, Resource};

/// No name or provider ID that a Machine can hold is as long. An index is kept uncompressed.
const MAX_TEXT_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Index {
    /// By `spec.clusterName`, or else the cluster-name label.
    Cluster(Key),
    /// By the UID of any owner.
    Owner(String),
    /// Machines, by the set-name label.
    SetName(Key),
    /// The Machines of a cluster that have no controller.
    Uncontrolled(Key),
    /// The Machines of a cluster that have the control-plane label.
    ControlPlane(Key),
    /// By `spec.providerID`.
    ProviderId(String),
    /// The Clusters, ClusterResourceSets or Bindings of a namespace, which a selector joins. Only a change to the
    /// outline of one wakes the reader: see `View::outline`.
    Namespace(String),
    /// The CRD that defines a kind.
    Defines { group: String, kind: String },
}

impl Index {
    pub(super) fn all(key: &Key, object: &Value) -> Box<[Arc<Self>]> {
        let text = |value: &Value| {
            value.as_str().filter(|text| (1..=MAX_TEXT_BYTES).contains(&text.len())).map(str::to_owned)
        };
        let (metadata, spec) = (&object["metadata"], &object["spec"]);
        let cluster = text(&spec["clusterName"]).or_else(|| text(&metadata["labels"][label::CLUSTER_NAME]));
        let owners = metadata["ownerReferences"].as_array().into_iter().flatten();
        let defined = text(&spec["group"]).zip(text(&spec["names"]["kind"]));
        let is_machine = object["kind"] == *Machine::KIND.name;
        let is_uncontrolled = is_machine && owners.clone().all(|owner| owner["controller"] != true);
        let is_of_control_plane = is_machine && metadata["labels"][label::CONTROL_PLANE].is_string();
        let set = text(&metadata["labels"][label::SET_NAME]).filter(|_| is_machine);
        let selecting = [Cluster::KIND, ClusterResourceSet::KIND, ClusterResourceSetBinding::KIND];
        let is_selecting = selecting.iter().any(|kind| object["kind"] == *kind.name);
        let cluster_if = |applies: bool| cluster.as_ref().filter(|_| applies).map(|name| key.sibling(name));
        (cluster_if(true).map(Self::Cluster).into_iter())
            .chain(cluster_if(is_uncontrolled).map(Self::Uncontrolled))
            .chain(cluster_if(is_of_control_plane).map(Self::ControlPlane))
            .chain(is_selecting.then(|| Self::Namespace(key.namespace.clone())))
            .chain(set.map(|name| Self::SetName(key.sibling(name))))
            .chain(owners.filter_map(|owner| text(&owner["uid"])).map(Self::Owner))
            .chain(text(&spec["providerID"]).map(Self::ProviderId))
            .chain(defined.map(|(group, kind)| Self::Defines { group, kind }))
            .map(Arc::new)
            .collect()
    }
}

/// Which keys are under which index. One ordered set, since most indexes have one key, and a set each would dwarf it.
#[derive(Default)]
pub(super) struct Register(BTreeSet<(Arc<Index>, Arc<Key>)>);

impl Register {
    /// In order.
    pub(super) fn keys(&self, index: &Index) -> impl Iterator<Item = &Key> {
        self.under(Arc::new(index.clone())).map(|(_, key)| &**key)
    }

    /// Swaps `index` for an equal one that is held already, so that the two share their text.
    pub(super) fn add(&mut self, index: &mut Arc<Index>, key: &Arc<Key>) {
        if let Some((held, _)) = self.under(index.clone()).next() {
            index.clone_from(held);
        }
        self.0.insert((index.clone(), key.clone()));
    }

    pub(super) fn remove(&mut self, index: &Arc<Index>, key: &Arc<Key>) {
        self.0.remove(&(index.clone(), key.clone()));
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn under(&self, index: Arc<Index>) -> impl Iterator<Item = &(Arc<Index>, Arc<Key>)> {
        self.0
            .range((index.clone(), Arc::new(Key::new("", "")))..)
            .take_while(move |(held, _)| *held == index)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_labelled_machine_is_of_the_control_plane() {
        let (key, wanted) = (Key::new("a", "b"), Arc::new(Index::ControlPlane(Key::new("a", "demo"))));
        for (kind, labels, expected) in [
            ("Machine", json!({label::CONTROL_PLANE: ""}), true),
            ("Machine", json!({}), false),
            ("KubeadmConfig", json!({label::CONTROL_PLANE: ""}), false),
        ] {
            let object =
                json!({"kind": kind, "metadata": {"labels": labels}, "spec": {"clusterName": "demo"}});
            assert_eq!(Index::all(&key, &object).contains(&wanted), expected, "{object}");
        }
    }
}
