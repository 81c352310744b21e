//! The lifecycle hooks of Runtime Extensions. Capstan calls no extension, so a deletion or an upgrade that a hook could
//! block waits until the user releases it with an annotation.

use std::sync::Arc;

use capstan_api::conditions::name_some;
use capstan_api::{
    Cluster, CustomResourceDefinition, ExtensionConfig, MetaExt, ObjectMeta, Resource, resource, version,
};
use capstan_runtime::{Filter, View, Wait};
use serde::{Deserialize, Serialize};

/// Cluster API sets this annotation once every BeforeClusterDelete hook has passed.
const OK_TO_DELETE: &str = "runtime.cluster.x-k8s.io/ok-to-delete";
/// This annotation's value is a version, so that it releases one upgrade and not the next.
pub(super) const OK_TO_UPGRADE: &str = "capstan.cluster.x-k8s.io/ok-to-upgrade";

const DELETION_HOOKS: [&str; 1] = ["BeforeClusterDelete"];
/// The "After" hooks are included because each of them can block the next step, or the next upgrade.
const UPGRADE_HOOKS: [&str; 6] = [
    "BeforeClusterUpgrade",
    "BeforeControlPlaneUpgrade",
    "AfterControlPlaneUpgrade",
    "BeforeWorkersUpgrade",
    "AfterWorkersUpgrade",
    "AfterClusterUpgrade",
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Namespace {
    metadata: ObjectMeta,
}

resource!(Namespace, "", "v1", "namespaces", scope = ClusterResourceScope);

/// If a hook blocks the Cluster's deletion, returns a message that says so and how to release it. Only a Cluster with a
/// topology has hooks.
pub async fn deletion_hook(view: &View, cluster: &Cluster) -> Option<String> {
    let is_released = cluster.metadata.annotation(OK_TO_DELETE).is_some();
    if !cluster.metadata.is_deleting() || cluster.spec.topology.is_none() || is_released {
        return None;
    }
    let cause = describe_uncallable(view, cluster, &DELETION_HOOKS).await?;
    Some(format!("{cause}. To delete the Cluster without it, set the annotation {OK_TO_DELETE}"))
}

/// If a hook blocks the Cluster's upgrade to `target`, returns a message that says so and how to release it.
pub(super) async fn upgrade_hook(view: &View, cluster: &Cluster, target: &str) -> Option<String> {
    let released = cluster.metadata.annotation(OK_TO_UPGRADE).and_then(version::parse);
    if released.is_some() && released == version::parse(target) {
        return None;
    }
    let cause = describe_uncallable(view, cluster, &UPGRADE_HOOKS).await?;
    Some(format!("{cause}. To upgrade without it, set the annotation {OK_TO_UPGRADE}={target}"))
}

/// Names the extensions that Cluster API would call for these hooks, or returns `None` if there are none. If the
/// ExtensionConfigs cannot be read, one of them is assumed to have a hook.
async fn describe_uncallable(view: &View, cluster: &Cluster, hooks: &[&str]) -> Option<String> {
    let configs = match matching_configs(view, cluster, hooks).await {
        Ok(configs) => configs,
        Err(wait) => return Some(format!("A Runtime Extension may have a lifecycle hook, as {wait}")),
    };
    let names: Vec<&str> = configs.iter().map(|config| config.metadata.name()).collect();
    if names.is_empty() {
        return None;
    }
    let hook = configs.iter().find_map(|config| first_handled_hook(config, hooks));
    let configs = name_some("ExtensionConfig", &names);
    match hook {
        Some(hook) => Some(format!("Capstan cannot call the hook {hook} of {configs}")),
        None => Some(format!("Capstan cannot call {configs}, which may have a lifecycle hook")),
    }
}

/// The ExtensionConfigs that apply to the Cluster and may handle one of `hooks`.
async fn matching_configs(
    view: &View,
    cluster: &Cluster,
    hooks: &[&str],
) -> Result<Vec<Arc<ExtensionConfig>>, Wait> {
    let kind = ExtensionConfig::KIND;
    let crd_index = CustomResourceDefinition::of_kind(&kind.group, &kind.name);
    if view.find::<CustomResourceDefinition>(crd_index).await?.is_empty() {
        return Ok(Vec::new());
    }
    let mut matching = Vec::new();
    for config in view.all::<ExtensionConfig>().await? {
        // Capstan does not discover handlers, so an ExtensionConfig that lists none may handle any hook.
        let may_handle = config.status.handlers.is_empty() || first_handled_hook(&config, hooks).is_some();
        if may_handle && !config.metadata.is_deleting() && selects_namespace(view, &config, cluster).await? {
            matching.push(config);
        }
    }
    Ok(matching)
}

fn first_handled_hook<'a>(config: &'a ExtensionConfig, hooks: &[&str]) -> Option<&'a str> {
    let mut handled = config.status.handlers.iter().map(|handler| handler.request_hook.hook.as_str());
    handled.find(|hook| hooks.contains(hook))
}

async fn selects_namespace(view: &View, config: &ExtensionConfig, cluster: &Cluster) -> Result<bool, Wait> {
    let Some(selector) = config.spec.namespace_selector.as_ref().filter(|it| !it.is_empty()) else {
        return Ok(true);
    };
    let fields = format!("metadata.name={}", cluster.metadata.key().namespace);
    let found = view.select::<Namespace>(&Filter { fields, ..Filter::default() }).await?;
    Ok(found.iter().all(|namespace| selector.matches(namespace.metadata.labels.as_ref())))
}
