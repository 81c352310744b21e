//! Finds the Clusters that the files affect, and forecasts what the controllers would do to each, up to the end of any
//! upgrade.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use capstan_api::fleet::{CertificateRotation, EtcdRestore};
use capstan_api::names::{annotation, condition, field_manager, group, label};
use capstan_api::{
    Cluster, ClusterClass, Key, Kind, Machine, MachineHealthCheck, MachineSet, MetaExt, Resource,
};
use capstan_controllers::topology::{self, Lookahead};
use capstan_extensions::Extensions;
use capstan_runtime::{Cache, View, dry_run};
use serde_json::Value;

use super::edit::Edit;
use super::report::{Action, Change, Effect, Forecast, Rollout};
use super::rollouts::{self, UpgradeSteps};
use super::{delays, diff, namespaces, prune, warnings};

/// The Clusters that the edits affect: directly, through their ClusterClass or its templates, or through a new
/// template.
pub(super) async fn affected(view: &View, edits: &[Edit]) -> Result<Vec<Arc<Cluster>>> {
    let changed: Vec<&Edit> = edits.iter().filter(|edit| edit.change().is_some()).collect();
    let mut clusters = Vec::new();
    for cluster in view.all::<Cluster>().await?.into_iter().filter(|cluster| !cluster.metadata.is_deleting())
    {
        let mut is_affected = changed.iter().any(|edit| belongs_to(edit, &cluster));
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
                if !edit.is_pruned && edit.kind.api_version() != reference.api_version {
                    bail!(
                        "ClusterClass {key} reads {} {template} as {}: give it in that version",
                        reference.kind,
                        reference.api_version
                    );
                }
                is_affected = true;
            }
        }
        // A rollout that has been waiting for a missing template begins when the template is created.
        let namespace = cluster.metadata.key().namespace;
        let is_new_template = |edit: &Edit| {
            edit.before.is_none() && edit.kind.name.ends_with("Template") && edit.key.namespace == namespace
        };
        if !is_affected && changed.iter().any(|edit| is_new_template(edit)) {
            is_affected = rollouts::templates(view, &cluster).await?.iter().any(|template| {
                let key = Key::new(&namespace, &template.name);
                changed.iter().any(|edit| edit.is(&template.api_group, &template.kind, &key))
            });
        }
        if is_affected || prune::still_in_use(view, &cluster, edits).await?.is_some() {
            clusters.push(cluster);
        }
    }
    Ok(clusters)
}

/// An existing ClusterClass that the edits change, directly or through a template. Clusters in any namespace may use
/// it.
pub(super) async fn shared_class(view: &View, edits: &[Edit]) -> Result<Option<Key>> {
    let changed: Vec<&Edit> =
        edits.iter().filter(|edit| edit.before.is_some() && edit.change().is_some()).collect();
    let is_changed =
        |group: &str, kind: &str, key: &Key| changed.iter().any(|edit| edit.is(group, kind, key));
    for class in view.all::<ClusterClass>().await? {
        let key = class.metadata.key();
        let mut templates = class.spec.templates().into_iter();
        if is_changed(group::CORE, &ClusterClass::KIND.name, &key)
            || templates.any(|(_, it)| is_changed(it.group(), &it.kind, &key.sibling(&it.name)))
        {
            return Ok(Some(key));
        }
    }
    Ok(None)
}

/// Whether the edited object is the Cluster or one of the Cluster's objects.
fn belongs_to(edit: &Edit, cluster: &Cluster) -> bool {
    let (key, object) = (cluster.metadata.key(), &edit.after);
    let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    edit.is(group::CORE, &Cluster::KIND.name, &key)
        || edit.is(group::CAPSTAN, &CertificateRotation::KIND.name, &key)
        || (edit.key.namespace == key.namespace
            && (object["spec"]["clusterName"] == key.name
                || object["metadata"]["labels"][label::CLUSTER_NAME] == key.name
                || owners.any(|owner| owner["uid"] == cluster.metadata.uid())))
}

pub(super) async fn of(
    cache: &Cache,
    view: &View,
    extensions: &Extensions,
    cluster: Arc<Cluster>,
    edits: &[Edit],
) -> Forecast {
    let key = cluster.metadata.key();
    let mut forecast = Forecast { namespace: key.namespace, name: key.name, ..Forecast::default() };
    match forecast_rollouts(cache, view, extensions, &cluster, edits, &mut forecast).await {
        Ok(rollouts) => forecast.rollouts = rollouts,
        Err(error) => forecast.error = Some(format!("{error:#}")),
    }
    forecast
}

/// Adds the topology's changes and any notes to `forecast`, and returns the rollouts.
async fn forecast_rollouts(
    cache: &Cache,
    view: &View,
    extensions: &Extensions,
    cluster: &Arc<Cluster>,
    edits: &[Edit],
    forecast: &mut Forecast,
) -> Result<Vec<Rollout>> {
    if let Some(deletion) = prune::cluster_deletion(view, cluster, edits).await? {
        return Ok(vec![deletion]);
    }
    prune::refuse_if_in_use(view, cluster, edits).await?;
    let mut changes = Vec::new();
    for edit in edits.iter().filter(|edit| belongs_to(edit, cluster)) {
        let Some(change) = edit.change() else { continue };
        forecast.notes.extend(note_for(edit)?);
        changes.push(change);
    }
    let pause = pause(view, cluster).await;
    // If only the topology is paused, the rollouts that the files cause directly still happen.
    let mut unpaused = Vec::new();
    if pause.as_ref().is_some_and(|pause| !pause.is_cluster_wide) {
        unpaused =
            rollouts::find(view, extensions, cluster, edits, &changes, UpgradeSteps::default()).await?;
    }
    let steps = preview_topology(cache, view, extensions, cluster, edits, forecast).await?;
    changes.extend(forecast.changes.iter().cloned());
    let mut rollouts = rollouts::find(view, extensions, cluster, edits, &changes, steps).await?;

    let is_health_check =
        |change: &Change| change.kind == MachineHealthCheck::KIND.name && change.action != Action::Delete;
    if changes.iter().any(is_health_check)
        && cluster.status.initialization.control_plane_initialized == Some(true)
    {
        forecast.notes.push(
            "A health check changes. Machines that fail it are remediated too, and are not counted here"
                .to_owned(),
        );
    }
    // FieldConflict is checked too, because TopologyReconciled may give another reason first, such as an upgrade.
    let conditions = &cluster.status.conditions;
    let has_field_conflict = conditions.is_false(condition::TOPOLOGY_RECONCILED)
        && (conditions.is_true(condition::FIELD_CONFLICT)
            || conditions.state(condition::TOPOLOGY_RECONCILED).reason == condition::FIELD_CONFLICT);
    ensure!(
        !has_field_conflict || rollouts.is_empty(),
        "another writer keeps changing a field of the topology, so its rollouts cannot be forecast: end the conflict first"
    );
    if !rollouts.is_empty() {
        forecast.notes.extend(delays::notes(view, cluster).await);
    }
    let Some(pause) = pause else { return Ok(rollouts) };
    forecast.notes.push(format!("{}, so this waits until that ends", pause.cause));
    rollouts.retain(|later| unpaused.iter().all(|now| (&now.kind, &now.name) != (&later.kind, &later.name)));
    rollouts.iter_mut().for_each(|rollout| rollout.effect = Effect::Outdated);
    Ok(unpaused.into_iter().chain(rollouts).collect())
}

/// A note about an edit to one of a Cluster's objects, if its effect may surprise the user. Fails if the effect cannot
/// be forecast.
fn note_for(edit: &Edit) -> Result<Option<String>> {
    let (title, metadata) = (format!("{} {}", edit.kind.name, edit.key.name), &edit.after["metadata"]);
    let is = |kind: Kind| edit.is(&kind.group, &kind.name, &edit.key);
    let changes_spec = edit.before.as_ref().is_none_or(|before| before["spec"] != edit.after["spec"]);
    ensure!(
        edit.is_pruned || !changes_spec || !(is(EtcdRestore::KIND) || is(CertificateRotation::KIND)),
        "{title} replaces Machines in stages, which are not previewed: apply it on its own"
    );
    if edit.before.is_none() || edit.is_pruned {
        return Ok(None);
    }
    let has_controller =
        metadata["ownerReferences"].as_array().into_iter().flatten().any(|it| it["controller"] == true);
    ensure!(
        !(has_controller && (is(Machine::KIND) || is(MachineSet::KIND))),
        "{title} is edited, and what its owner then does is not previewed: edit the owner"
    );
    let is_in_place =
        edit.kind.name.ends_with("Template") && metadata["labels"][label::TOPOLOGY_OWNED].is_null();
    Ok(is_in_place
        .then(|| format!("{title} is edited in place, which affects only Machines that are created later")))
}

struct Pause {
    cause: String,
    /// False if only the topology controller is paused, so that the control plane and the workers are still reconciled.
    is_cluster_wide: bool,
}

async fn pause(view: &View, cluster: &Cluster) -> Option<Pause> {
    if cluster.spec.paused == Some(true) {
        return Some(Pause { cause: "It is paused".to_owned(), is_cluster_wide: true });
    }
    if cluster.status.conditions.is_true(condition::TAKE_OVER_HELD) && cluster.is_take_over_held() {
        return Some(Pause { cause: "It is held after a take-over".to_owned(), is_cluster_wide: true });
    }
    cluster.spec.topology.as_ref()?;
    let cause = match cluster.metadata.annotation(annotation::PAUSED) {
        Some(_) => "Its topology is paused".to_owned(),
        None => topology::class_pause(view, cluster).await?,
    };
    Some(Pause { cause, is_cluster_wide: false })
}

/// Adds the topology controller's changes to `forecast`, and overlays them on the cache. Returns the steps of any
/// upgrade.
async fn preview_topology(
    cache: &Cache,
    view: &View,
    extensions: &Extensions,
    cluster: &Arc<Cluster>,
    edits: &[Edit],
    forecast: &mut Forecast,
) -> Result<UpgradeSteps> {
    let Some(goal) = topology::observe(view, extensions, cluster, Lookahead::FinalState).await?.desired_state
    else {
        return Ok(UpgradeSteps::default());
    };
    let goal = goal.map_err(|obstacle| obstacle.wait)?;
    let own_edit =
        edits.iter().find(|edit| edit.is(group::CORE, &Cluster::KIND.name, &cluster.metadata.key()));
    let stand_in = own_edit.and_then(|edit| edit.stand_in.as_deref());
    for change in goal.chains.iter().flatten() {
        let path = format!("{} spec", change.desired.kind.name);
        forecast
            .fields_with_no_value
            .extend(warnings::paths_with_no_value(&path, &change.desired.intent["spec"]));
        let (kind, key) = (&change.desired.kind, cluster.metadata.key().sibling(change.desired.name()));
        let edit =
            edits.iter().find(|edit| edit.is(&kind.group, &kind.name, &key) && edit.change().is_some());
        let Some(after) = object_after_topology(view, change, &key, edit, stand_in)
            .await
            .with_context(|| format!("{} {}", kind.name, key.name))?
        else {
            continue;
        };
        let live = change.live.as_ref().map(|live| &live.fields.0);
        if let Some(old) = &change.replaces {
            let before = view.client().get(kind, &key.sibling(old)).await?;
            let before: Value = before.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default();
            let fields = diff::between(&before, &after);
            forecast.changes.push(Change {
                replaces: Some(old.clone()),
                fields,
                ..Change::new(Action::Replace, kind, &key)
            });
        } else if let Some(before) = live {
            let update = Change::update(kind, &key, before, &after);
            if edit.is_some() && update.is_some() {
                forecast.notes.push(format!(
                    "The topology sets fields of {} {}, and will revert this edit to them",
                    kind.name, key.name
                ));
            }
            forecast.changes.extend(update);
        } else {
            forecast.changes.push(Change::new(Action::Create, kind, &key));
        }
        cache.overlay(kind, &after)?;
    }
    let to_delete = goal.surplus.iter().filter(|(_, metadata)| !metadata.is_deleting());
    forecast
        .changes
        .extend(to_delete.map(|(kind, metadata)| Change::new(Action::Delete, kind, &metadata.key())));
    let waits = goal
        .upgrade_plan
        .notes
        .into_iter()
        .filter(|(reason, _)| *reason != capstan_topology::upgrade::UPGRADING);
    forecast.notes.extend(waits.map(|(_, line)| line));
    Ok(UpgradeSteps {
        control_plane: goal.upgrade_plan.control_plane_plan,
        workers: goal.upgrade_plan.workers_plan,
    })
}

/// The object as it would be after the topology controller has applied it. `None` if it is known not to change.
async fn object_after_topology(
    view: &View,
    change: &topology::Change,
    key: &Key,
    edit: Option<&Edit>,
    stand_in: Option<&str>,
) -> Result<Option<Value>> {
    let (kind, mut intent) = (&change.desired.kind, change.desired.intent.clone());
    if let Some(stand_in) = stand_in {
        return Ok(Some(namespaces::try_create_in(view.client(), stand_in, kind, key, &intent).await?));
    }
    let Some(live) = &change.live else {
        return Ok(Some(dry_run(view.client(), field_manager::TOPOLOGY, kind, key, intent).await?));
    };
    if edit.is_none() && view.declared(kind, &live.metadata, field_manager::TOPOLOGY).equals(&intent) {
        return Ok(None);
    }
    // A control plane rejects a jump to the last version of a chained upgrade. So the dry run keeps the current
    // version, and the desired version is put into the result.
    let mut version = None;
    if let Some((desired, current)) =
        intent.pointer_mut("/spec/version").zip(live.fields.0.pointer("/spec/version"))
    {
        version = Some(std::mem::replace(desired, current.clone()));
    }
    let mut after = view.client().try_as_topology(kind, key, intent).await?;
    if let Some(version) = version {
        after["spec"]["version"] = version;
    }
    let Some(edit) = edit else { return Ok(Some(after)) };

    // The files edit this object too. The API server has not stored that edit, so no dry run shows the result of both
    // writes. Machines could also be deleted between the two.
    let mut merged = live.fields.0.clone();
    json_patch::merge(&mut merged, &change.desired.intent);
    let changes_spec = |before: &Value, after: &Value| {
        diff::between(before, after).iter().any(|it| it.path.starts_with("spec"))
    };
    let is_in_race = changes_spec(&live.fields.0, &merged)
        || edit.before.as_ref().is_some_and(|it| changes_spec(it, &after));
    ensure!(
        !is_in_race || kind.name.ends_with("Template"),
        "the files and the topology both change its spec, and the result depends on their timing: edit the Cluster or its class"
    );
    Ok(Some(merged))
}
