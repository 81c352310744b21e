//! `--prune`: finds the objects that a GitOps tool, or `kubectl apply --prune`, would delete because the files no longer
//! have them, and works out what that does to their Clusters.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use capstan_api::names::{annotation, group, label};
use capstan_api::{
    Cluster, ClusterClass, CustomResourceDefinition, Index, Key, Kind, Machine, MachineDeployment,
    MachinePool, MetaExt, ObjectMeta, ObjectRef, Resource,
};
use capstan_runtime::{ApiError, Filter, METADATA_LIST, MetadataOnly, Pages, View};
use serde_json::{Value, json};

use super::diff::LAST_APPLIED;
use super::edit::Edit;
use super::input::Document;
use super::namespaces::{NAMESPACE, is_namespace};
use super::report::{Effect, Rollout};
use super::rollouts;

pub(super) struct Pruner<'a> {
    pub view: &'a View,
    /// With a selector, the objects that match it are candidates. Without, they are those that were applied in the same
    /// way as the files would be, in the namespaces that the files have objects in.
    pub selector: Option<&'a str>,
    pub field_manager: &'a str,
    /// The namespace of objects whose manifest names none.
    pub namespace: &'a str,
    /// The only namespace to look in, or empty for all.
    pub scope: &'a str,
}

impl Pruner<'_> {
    /// `edits` are those of the `documents`.
    pub(super) async fn find(&self, documents: &[Document], edits: &[Edit]) -> Result<Vec<Edit>> {
        let namespaces: BTreeSet<&str> = match self.selector {
            Some(_) => BTreeSet::from([self.scope]),
            None => documents.iter().map(|document| self.namespace_of(&document.object)).collect(),
        };
        let mut pruned: Vec<Edit> = Vec::new();
        for kind in self.kinds().await? {
            for namespace in &namespaces {
                let listed =
                    self.list(&kind, namespace).await.with_context(|| format!("listing {}", kind.plural))?;
                for key in listed {
                    if !edits.iter().any(|edit| edit.is(&kind.group, &kind.name, &key))
                        && let Some(found) = self.view.client().get(&kind, &key).await?
                    {
                        pruned.push(Edit::pruning(kind.clone(), key, serde_json::from_str(&found)?));
                    }
                }
            }
        }
        if self.selector.is_some() && self.scope.is_empty() {
            self.add_namespaces(documents, &mut pruned).await?;
        }
        Ok(pruned)
    }

    /// Built-in kinds count too. A namespace's last Cluster may have left the files while one of its Secrets stays.
    fn namespace_of<'a>(&'a self, object: &'a Value) -> &'a str {
        let declared = object["metadata"][if is_namespace(object) { "name" } else { "namespace" }].as_str();
        declared.filter(|name| !name.is_empty() && self.scope.is_empty()).unwrap_or(self.namespace)
    }

    /// The namespaced kinds of Cluster API and of the providers in its groups.
    async fn kinds(&self) -> Result<Vec<Kind>> {
        let definitions = self.view.all::<CustomResourceDefinition>().await?;
        let kinds = definitions.iter().filter_map(|definition| definition.namespaced_kind());
        Ok(kinds
            .filter(|kind| kind.group.ends_with(group::CORE) && !kind.group.starts_with("clusterctl."))
            .collect())
    }

    /// The candidates for pruning.
    async fn list(&self, kind: &Kind, namespace: &str) -> Result<Vec<Key>, ApiError> {
        let filter =
            Filter { labels: self.selector.unwrap_or_default().to_owned(), ..Filter::namespace(namespace) };
        let mut pages = Pages::new(self.view.client(), kind, &filter, METADATA_LIST, 500);
        let mut keys: Vec<Key> = Vec::new();
        while let Some(items) = pages.next_items::<MetadataOnly>().await? {
            keys.extend(
                items.iter().filter(|it| self.is_candidate(&it.metadata)).map(|it| it.metadata.key()),
            );
        }
        Ok(keys)
    }

    fn is_candidate(&self, object: &ObjectMeta) -> bool {
        let has_applied = object.annotation(LAST_APPLIED).is_some()
            || object.managed_fields.iter().flatten().any(|entry| {
                entry.manager.as_deref() == Some(self.field_manager)
                    && entry.operation.as_deref() == Some("Apply")
            });
        // A controller copies labels to the objects that it creates, so those may match the selector too.
        let is_generated = object.controller().is_some()
            || object.label(label::TOPOLOGY_OWNED).is_some()
            || object.annotation(annotation::CLONED_FROM_NAME).is_some();
        !object.is_deleting() && (has_applied || (self.selector.is_some() && !is_generated))
    }

    /// Adds the Namespaces that would be pruned, and the Clusters that are deleted with them.
    async fn add_namespaces(&self, documents: &[Document], pruned: &mut Vec<Edit>) -> Result<()> {
        let is_in_files = |name: &str| {
            documents.iter().any(|it| is_namespace(&it.object) && it.object["metadata"]["name"] == name)
        };
        let clusters = self.view.all::<Cluster>().await?;
        for key in self.list(&NAMESPACE, "").await.context("listing namespaces")? {
            if is_in_files(&key.name) {
                continue;
            }
            for cluster in clusters.iter().filter(|cluster| cluster.metadata.key().namespace == key.name) {
                if !is_pruned(pruned, &**cluster) {
                    pruned.push(Edit::pruning(Cluster::KIND, cluster.metadata.key(), json!(**cluster)));
                }
            }
            pruned.push(Edit::pruning(NAMESPACE, key, Value::Null));
        }
        Ok(())
    }
}

fn is_pruned<K: Resource>(edits: &[Edit], object: &K) -> bool {
    edits.iter().any(|edit| edit.is_pruned && edit.is(&K::KIND.group, &K::KIND.name, &object.meta().key()))
}

/// If the Cluster itself is pruned, the deletion of all its hosts.
pub(super) async fn cluster_deletion(
    view: &View,
    cluster: &Cluster,
    edits: &[Edit],
) -> Result<Option<Rollout>> {
    if !is_pruned(edits, cluster) {
        return Ok(None);
    }
    let in_cluster = || Index::cluster(cluster.metadata.key());
    let mut machines: Vec<Arc<Machine>> = view.find(in_cluster()).await?;
    machines.retain(|machine| !machine.metadata.is_deleting());
    // A MachinePool may have instances without Machine objects.
    let mut count = machines.len();
    for pool in view.find::<MachinePool>(in_cluster()).await? {
        let is_own = |it: &&Arc<Machine>| {
            it.metadata.controller().is_some_and(|owner| owner.uid == pool.metadata.uid())
        };
        count += pool.spec.provider_id_list.len().saturating_sub(machines.iter().filter(is_own).count());
    }
    let names = machines.iter().map(|machine| machine.metadata.name().to_owned()).collect();
    let deletion = Rollout::new(
        &Cluster::KIND.name,
        cluster.metadata.name(),
        Effect::Deleted,
        names,
        [rollouts::PRUNED],
    );
    Ok(Some(Rollout { count, ..deletion }))
}

/// The first pruned object that the Cluster, or one of its groups that stays, refers to.
pub(super) async fn still_in_use<'a>(
    view: &View,
    cluster: &Cluster,
    edits: &'a [Edit],
) -> Result<Option<&'a Edit>> {
    let pruned: Vec<&Edit> = edits.iter().filter(|edit| edit.is_pruned).collect();
    if pruned.is_empty() {
        return Ok(None);
    }
    let (key, spec) = (cluster.metadata.key(), &cluster.spec);
    let mut references: Vec<ObjectRef> =
        spec.control_plane_ref.iter().chain(&spec.infrastructure_ref).cloned().collect();
    references.extend(rollouts::control_plane_template(view, cluster).await?);
    for it in view.find::<MachineDeployment>(Index::cluster(key.clone())).await? {
        references.extend(
            rollouts::references(&it.spec.set.template.spec).filter(|_| !is_pruned(edits, &*it)).cloned(),
        );
    }
    for it in view.find::<MachinePool>(Index::cluster(key.clone())).await? {
        references.extend(
            rollouts::references(&it.spec.template.spec).filter(|_| !is_pruned(edits, &*it)).cloned(),
        );
    }
    let mut used: Vec<(String, String, Key)> =
        references.into_iter().map(|it| (it.api_group, it.kind, key.sibling(it.name))).collect();
    if let Some(class_key) = cluster.class_key() {
        let class = view.get::<ClusterClass>(&class_key).await?;
        for (_, it) in class.iter().flat_map(|class| class.spec.templates()) {
            used.push((it.group().to_owned(), it.kind.clone(), class_key.sibling(&it.name)));
        }
        used.push((group::CORE.to_owned(), ClusterClass::KIND.name.into(), class_key));
    }
    Ok(pruned.into_iter().find(|edit| used.iter().any(|(group, kind, key)| edit.is(group, kind, key))))
}

/// Such a deletion is refused, waits for the Cluster's, or breaks the Cluster. None of those has a count.
pub(super) async fn refuse_if_in_use(view: &View, cluster: &Cluster, edits: &[Edit]) -> Result<()> {
    match still_in_use(view, cluster, edits).await? {
        Some(edit) => {
            bail!("{} {} would be pruned, but the Cluster still uses it", edit.kind.name, edit.key.name)
        }
        None => Ok(()),
    }
}
