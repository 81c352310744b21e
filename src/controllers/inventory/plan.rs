//! Decides the writes to clusterctl's inventory.

use std::sync::Arc;

use capstan_api::inventory::Provider;
use capstan_api::names::{annotation, label, provider};
use capstan_api::{MetaExt, Resource};
use capstan_runtime::Write;
use serde_json::json;

use super::FIELD_MANAGER;

/// The release of Cluster API that Capstan stands in for. `clusterctl move` compares it with the version in the source
/// cluster.
const VERSION: &str = "v1.14.0";

/// An upstream provider that Capstan replaces.
#[derive(Clone, Copy)]
pub struct ReplacedProvider {
    /// The value of the provider label, which is also the name of the inventory entry.
    label: &'static str,
    name: &'static str,
    r#type: &'static str,
}

pub const CORE: ReplacedProvider =
    ReplacedProvider { label: provider::CORE, name: "cluster-api", r#type: "CoreProvider" };
pub const KUBEADM_BOOTSTRAP: ReplacedProvider =
    ReplacedProvider { label: provider::BOOTSTRAP, name: "kubeadm", r#type: "BootstrapProvider" };
pub const KUBEADM_CONTROL_PLANE: ReplacedProvider = ReplacedProvider {
    label: provider::KUBEADM_CONTROL_PLANE,
    name: "kubeadm",
    r#type: "ControlPlaneProvider",
};

/// What to do about one provider's entry.
#[derive(Clone, Copy)]
pub enum InventoryTask {
    /// Creates the entry, or updates the existing one.
    Register(ReplacedProvider),
    /// Removes the entry if Capstan created it, so that clusterctl will install upstream's provider.
    Unregister(ReplacedProvider),
}

pub(super) fn plan(task: InventoryTask, entries: &[Arc<Provider>], own_namespace: &str) -> Vec<Write> {
    let (InventoryTask::Register(replaced) | InventoryTask::Unregister(replaced)) = task;
    // An entry that upstream's installation left is reused in its namespace, because clusterctl refuses a second one.
    let mut found = entries.iter().filter(|entry| entry.metadata.name() == replaced.label).peekable();
    match task {
        InventoryTask::Unregister(_) => found
            .filter(|entry| entry.metadata.annotation(annotation::STAND_IN).is_some())
            .filter_map(|entry| Write::delete_unchanged(&Provider::KIND, &entry.metadata))
            .collect(),
        InventoryTask::Register(_) if found.peek().is_none() => vec![create(replaced, own_namespace)],
        InventoryTask::Register(_) => found
            .filter_map(|entry| {
                let (provider_name, r#type) = (replaced.name.to_owned(), replaced.r#type.to_owned());
                let metadata = entry.metadata.clone();
                Write::edit(
                    &**entry,
                    &Provider { metadata, provider_name, r#type, version: VERSION.to_owned() },
                )
            })
            .collect(),
    }
}

/// This is an apply and not a create, because RBAC can restrict an apply to one object name.
fn create(replaced: ReplacedProvider, namespace: &str) -> Write {
    let entry = json!({
        "metadata": {
            "namespace": namespace,
            "name": replaced.label,
            "labels": {label::CLUSTERCTL: "", label::CLUSTERCTL_CORE: "inventory", label::PROVIDER: replaced.label},
            "annotations": {annotation::STAND_IN: ""},
        },
        "providerName": replaced.name,
        "type": replaced.r#type,
        "version": VERSION,
    });
    Write::apply_new(FIELD_MANAGER, &Provider::KIND, entry)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn an_entry_is_made_once_kept_at_the_version_and_withdrawn_only_by_its_maker() {
        let own = create(KUBEADM_BOOTSTRAP, "home").body().unwrap().clone();
        let upstreams = |version: &str| {
            let metadata = json!({"namespace": "theirs", "name": "bootstrap-kubeadm"});
            json!({"metadata": metadata, "providerName": "kubeadm", "type": "BootstrapProvider", "version": version})
        };
        let other = json!({"metadata": {"name": "control-plane-kubeadm"}, "providerName": "kubeadm", "version": "v1.13.0"});
        let (list, withdraw) =
            (InventoryTask::Register(KUBEADM_BOOTSTRAP), InventoryTask::Unregister(KUBEADM_BOOTSTRAP));
        for (task, entry, expected) in [
            (list, other, Some(("apply home/bootstrap-kubeadm", own.clone()))),
            (list, own.clone(), None),
            (list, upstreams("v1.14.0"), None),
            (
                list,
                upstreams("v1.13.2"),
                Some(("patch theirs/bootstrap-kubeadm", json!({"version": "v1.14.0"}))),
            ),
            (withdraw, own.clone(), Some(("delete home/bootstrap-kubeadm", Value::Null))),
            (withdraw, upstreams("v1.13.2"), None),
        ] {
            let writes = plan(task, &[Arc::new(serde_json::from_value(entry.clone()).unwrap())], "home");
            let found = writes.iter().map(|it| json!([format!("{} {}", it.verb_name(), it.key), it.body()]));
            assert_eq!(Vec::from_iter(found), Vec::from_iter(expected.map(|it| json!(it))), "{entry}");
        }
    }
}
