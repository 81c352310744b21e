//! What the topology controller would do to one Cluster, to the end of any upgrade.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::diff;
use super::edit::Edit;
use super::report::{Action, Change, Forecast};
use super::rollouts::{self, Rounds};
use crate::api::names::{annotation, field_manager, group, label};
use crate::api::{Cluster, ClusterClass, MetaExt, Resource};
use crate::controllers::topology::{self, Pace};
use crate::runtime::{Cache, View, dry_run};

pub(super) async fn affected(view: &View, edits: &[Edit]) -> Result<Vec<Arc<Cluster>>> {
    let changed: Vec<&Edit> = edits.iter().filter(|edit| edit.change().is_some()).collect();
    let mut clusters = Vec::new();
    for cluster in view.all::<Cluster>().await?.into_iter().filter(|cluster| !cluster.metadata.is_deleting())
    {
        let mut is_affected = changed.iter().any(|edit| belongs(edit, &cluster));
        if let Some(key) = cluster.class_key() {
            is_affected |= changed.iter().any(|edit| edit.is(group::CORE, &ClusterClass::KIND.name, &key));
            let class = view.get::<ClusterClass>(&key).await?;
            for (_, reference) in class.iter().flat_map(|class| class.spec.templates()) {
                let template = key.sibling(&reference.name);
                let Some(edit) =
                    changed.iter().find(|edit| edit.is(reference.group(), &reference.kind, &template))
                else {
                    continue;
                };
                if edit.kind.api_version() != reference.api_version {
                    bail!(
                        "ClusterClass {key} reads {} {template} as {}: give it in that version",
                        reference.kind,
                        reference.api_version
                    );
                }
                is_affected = true;
            }
        }
        clusters.extend(is_affected.then_some(cluster));
    }
    Ok(clusters)
}

fn belongs(edit: &Edit, cluster: &Cluster) -> bool {
    let (key, object) = (cluster.metadata.key(), &edit.after);
    let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    edit.is(group::CORE, &Cluster::KIND.name, &key)
        || (edit.key.namespace == key.namespace
            && (object["spec"]["clusterName"] == key.name
                || object["metadata"]["labels"][label::CLUSTER_NAME] == key.name
                || owners.any(|owner| owner["uid"] == cluster.metadata.uid())))
}

pub(super) async fn of(cache: &Cache, view: &View, cluster: Arc<Cluster>, edits: &[Edit]) -> Forecast {
    let key = cluster.metadata.key();
    let mut forecast = Forecast { namespace: key.namespace, name: key.name, ..Forecast::default() };
    if cluster.spec.paused == Some(true) || cluster.metadata.annotation(annotation::PAUSED).is_some() {
        forecast.notes.push("It is paused, so none of this happens until that ends".to_owned());
    }
    let own = || edits.iter().filter(|edit| belongs(edit, &cluster));
    for edit in own().filter(|edit| edit.kind.name.ends_with("Template") && edit.before.is_some()) {
        if edit.change().is_some() && edit.after["metadata"]["labels"][label::TOPOLOGY_OWNED].is_null() {
            let title = format!("{} {}", edit.kind.name, edit.key.name);
            forecast
                .notes
                .push(format!("{title} is edited in place, which reaches only Machines that are made later"));
        }
    }
    let foreseen = async {
        let rounds = follow_topology(cache, view, &cluster, edits, &mut forecast).await?;
        let changes: Vec<Change> = own().filter_map(Edit::change).chain(forecast.changes.clone()).collect();
        rollouts::find(view, &cluster, &changes, rounds, &mut forecast).await
    };
    forecast.error = foreseen.await.err().map(|error| format!("{error:#}"));
    forecast
}

async fn follow_topology(
    cache: &Cache,
    view: &View,
    cluster: &Arc<Cluster>,
    edits: &[Edit],
    forecast: &mut Forecast,
) -> Result<Rounds> {
    let Some(goal) = topology::observe(view, cluster, Pace::Outcome).await?.goal else {
        return Ok(Rounds::default());
    };
    let goal = goal.map_err(|obstacle| obstacle.hold)?;
    for change in goal.chains.iter().flatten() {
        let (kind, key) = (&change.wanted.kind, cluster.metadata.key().sibling(change.wanted.name()));
        let is_edited = edits.iter().any(|edit| edit.is(&kind.group, &kind.name, &key));
        let Some(after) =
            outcome(view, change, is_edited).await.with_context(|| format!("{} {}", kind.name, key.name))?
        else {
            continue;
        };
        let live = change.live.as_ref().map(|live| &live.fields.0);
        if let Some(old) = &change.replaces {
            let before = view.server().get(kind, &key.sibling(old)).await?;
            let before: Value = before.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default();
            let fields = diff::between(&before, &after);
            forecast.changes.push(Change {
                replaces: Some(old.clone()),
                fields,
                ..Change::new(Action::Replace, kind, &key)
            });
        } else if let Some(before) = live {
            let update = Change::update(kind, &key, before, &after);
            if is_edited && update.is_some() {
                forecast.notes.push(format!(
                    "The topology sets fields of {} {}, and takes them back",
                    kind.name, key.name
                ));
            }
            forecast.changes.extend(update);
        } else {
            forecast.changes.push(Change::new(Action::Create, kind, &key));
        }
        cache.suppose(kind, &after)?;
    }
    let leaving = goal.surplus.iter().filter(|(_, metadata)| !metadata.is_deleting());
    forecast
        .changes
        .extend(leaving.map(|(kind, metadata)| Change::new(Action::Delete, kind, &metadata.key())));
    let waits =
        goal.course.notes.into_iter().filter(|(reason, _)| *reason != crate::topology::upgrade::UPGRADING);
    forecast.notes.extend(waits.map(|(_, line)| line));
    Ok(Rounds { control_plane: goal.course.control_plane_plan, workers: goal.course.workers_plan })
}

/// The object after the topology's apply. `None` if it is known to stay as it is.
async fn outcome(view: &View, change: &topology::Change, is_edited: bool) -> Result<Option<Value>> {
    let (kind, mut intent) = (&change.wanted.kind, change.wanted.intent.clone());
    let key = crate::api::Key::new(
        intent["metadata"]["namespace"].as_str().unwrap_or_default(),
        change.wanted.name(),
    );
    let mut version = None;
    if let Some(live) = &change.live {
        // The server has not got the edit, so it cannot say what would become of it.
        if is_edited {
            let mut merged = live.fields.0.clone();
            json_patch::merge(&mut merged, &intent);
            return Ok(Some(merged));
        }
        if view.declared(kind, &live.metadata, field_manager::TOPOLOGY).equals(&intent) {
            return Ok(None);
        }
        // A control plane refuses to be given the last version of a chain at once.
        if let Some((wanted, own)) =
            intent.pointer_mut("/spec/version").zip(live.fields.0.pointer("/spec/version"))
        {
            version = Some(std::mem::replace(wanted, own.clone()));
        }
    }
    let mut after = dry_run(view.server(), field_manager::TOPOLOGY, kind, &key, intent).await?;
    version.into_iter().for_each(|version| after["spec"]["version"] = version);
    Ok(Some(after))
}
