//! The RBAC objects that a version of kubeadm needs, and that a cluster which an older version created may lack.

use capstan_api::version::Version;
use capstan_api::{Key, Kind};
use capstan_runtime::Write;
use capstan_workload::SYSTEM_NAMESPACE;
use serde_json::{Value, json};

use super::settings::kubelet_config;
use super::{KUBEADM_CONFIG, find};
use crate::control_plane::observed::FetchedObjects;

const GROUP: &str = "rbac.authorization.k8s.io";
const ROLE: Kind = Kind::new(GROUP, "v1", "Role", "roles");
const BINDING: Kind = Kind::new(GROUP, "v1", "RoleBinding", "rolebindings");
const CLUSTER_ROLE: Kind = Kind::new(GROUP, "v1", "ClusterRole", "clusterroles");
const CLUSTER_BINDING: Kind = Kind::new(GROUP, "v1", "ClusterRoleBinding", "clusterrolebindings");
const JOINING_HOSTS: (&str, &str) = ("Group", "system:bootstrappers:kubeadm:default-node-token");

fn binding(role_kind: &Kind, role: &str, subjects: &[(&str, &str)]) -> Value {
    let subjects = subjects.iter().map(|(kind, name)| json!({"apiGroup": GROUP, "kind": kind, "name": name}));
    json!({
        "roleRef": {"apiGroup": GROUP, "kind": role_kind.name, "name": role},
        "subjects": subjects.collect::<Value>(),
    })
}

fn objects(version: &Version) -> Vec<(Kind, Key, Value)> {
    let mut all = Vec::new();
    let kubelet = kubelet_config(version.minor);
    for (name, map) in [
        ("kubeadm:nodes-kubeadm-config".to_owned(), KUBEADM_CONFIG),
        (format!("kubeadm:{kubelet}"), &kubelet),
    ] {
        let rule =
            json!({"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [map], "verbs": ["get"]});
        let key = Key::new(SYSTEM_NAMESPACE, &name);
        all.push((ROLE, key.clone(), json!({"rules": [rule]})));
        all.push((BINDING, key, binding(&ROLE, &name, &[("Group", "system:nodes"), JOINING_HOSTS])));
    }

    let get_nodes = "kubeadm:get-nodes";
    let rule = json!({"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]});
    all.push((CLUSTER_ROLE, Key::cluster_scoped(get_nodes), json!({"rules": [rule]})));
    let mut bindings = vec![(get_nodes, get_nodes, JOINING_HOSTS)];
    // These two bindings replace membership in system:masters. Any cluster that has reached 1.37 has them.
    if version.minor < 38 {
        bindings.push(("kubeadm:cluster-admins", "cluster-admin", ("Group", "kubeadm:cluster-admins")));
        let api_server = ("User", "kube-apiserver-kubelet-client");
        bindings.push(("kubeadm:apiserver-kubelet-client", "system:kubelet-api-admin", api_server));
    }
    all.extend(bindings.into_iter().map(|(name, role, subject)| {
        (CLUSTER_BINDING, Key::cluster_scoped(name), binding(&CLUSTER_ROLE, role, &[subject]))
    }));
    all
}

pub(super) fn reads(version: &Version) -> impl Iterator<Item = (Kind, Key)> {
    objects(version).into_iter().map(|(kind, key, _)| (kind, key))
}

/// Creates the objects that are missing. An object that exists is never changed.
pub(super) fn writes(version: &Version, fetched: &FetchedObjects) -> Vec<Write> {
    let missing =
        objects(version).into_iter().filter(|(kind, key, _)| find(fetched, kind, &key.name).is_none());
    let create = |(kind, key, mut body): (Kind, Key, Value)| {
        body["metadata"] = json!({"name": key.name, "namespace": key.namespace});
        Write::create_untyped(&kind, body)
    };
    missing.map(create).collect()
}
