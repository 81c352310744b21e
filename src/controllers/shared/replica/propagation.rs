//! Propagates changes to existing Machines, and to their infrastructure and bootstrap objects. This covers labels,
//! annotations and the fields of the spec that do not affect the host.
//!
//! What the parent applied earlier and no longer has in its template is removed. What others have added stays.

use std::collections::BTreeMap;

use capstan_api::contract::{ExternalLookup, ExternalObject, LookupError};
use capstan_api::names::{annotation, finalizer, label};
use capstan_api::{
    Bootstrap, Machine, MachineDeletion, MachineSpec, MachineTemplate, MetaExt, ObjectMeta, Resource,
    TemplateMeta,
};
use capstan_runtime::{Declared, Write, intent};
use serde_json::json;

use super::factory::ORIGIN_ANNOTATIONS;
use super::{DesiredMachine, ObservedMachine, object_meta};

/// Returns one chain of writes, which is empty if everything is up to date.
pub fn plan<R>(desired: &DesiredMachine, observed: &ObservedMachine<R>) -> Vec<Write> {
    let declared = &observed.declared;
    // The Machine's managed fields also tell which keys to remove from its two objects, so a key must be removed from
    // the Machine last.
    let removes_keys = has_keys_to_remove(&observed.machine.metadata, &desired.metadata, &declared.machine);
    let mut writes = Vec::new();
    if !observed.machine.metadata.is_deleting() {
        for (lookup, on_object) in
            [(&observed.infrastructure, &declared.infrastructure), (&observed.bootstrap, &declared.bootstrap)]
        {
            match lookup {
                Some(ExternalLookup::Found(object)) => {
                    writes.extend(update_external_object(desired, object, on_object, &declared.machine));
                }
                // The keys cannot be removed from this object now, so the Machine has to keep them too.
                Some(ExternalLookup::Unusable(LookupError { reason: LookupError::UNREADABLE, .. }))
                    if removes_keys =>
                {
                    return writes;
                }
                _ => {}
            }
        }
    }
    if let Some(write) = update_machine(desired, observed) {
        if removes_keys {
            writes.push(write);
        } else {
            // At the front of the chain, the write cannot be blocked by a provider that refuses changes to its object.
            writes.insert(0, write);
        }
    }
    writes
}

/// The last update of a Machine that is about to be deleted. Once it is being deleted, its metadata is not updated.
///
/// Put this write before the deletion, in the same chain. What happens to the deletion then depends on this write:
///
/// - If it changes the Machine, the deletion fails with a conflict and is planned again.
/// - If it is skipped because another writer keeps reverting it, the deletion goes ahead.
/// - If it is refused, the deletion goes ahead, unless the Machine would lack a pre-drain or pre-terminate hook.
pub fn before_deletion<R>(desired: &DesiredMachine, observed: &ObservedMachine<R>) -> Option<Write> {
    let hooks = [annotation::PRE_DRAIN_HOOK_PREFIX, annotation::PRE_TERMINATE_HOOK_PREFIX];
    let lacks_hook = desired.metadata.annotations.keys().any(|key| {
        hooks.iter().any(|prefix| key.starts_with(prefix))
            && observed.machine.metadata.annotation(key).is_none()
    });
    let edit = update_machine(desired, observed)?;
    Some(if lacks_hook { edit } else { edit.best_effort() })
}

/// Whether the Machine has all that its parent propagates from this template. Keys that have yet to be removed are not
/// noticed, because only the Machine's managed fields show them.
pub fn has_received(machine: &Machine, template: &MachineTemplate) -> bool {
    // The parent overrides these labels.
    let mut metadata = template.metadata.clone();
    metadata.labels.retain(|key, _| {
        ![label::CLUSTER_NAME, label::SET_NAME, label::DEPLOYMENT_NAME].contains(&key.as_str())
    });
    // Others may add to the Machine's spec, such as a readiness gate, so only what the template sets is compared.
    let (own, wanted) = (&machine.spec, &template.spec);
    let has =
        |own: Option<i32>, wanted: Option<i32>| wanted.is_none_or(|wanted| own.unwrap_or_default() == wanted);
    has_all(&machine.metadata, &metadata)
        && wanted.taints.iter().all(|taint| own.taints.contains(taint))
        && wanted.readiness_gates.iter().all(|gate| own.readiness_gates.contains(gate))
        && has(own.min_ready_seconds, wanted.min_ready_seconds)
        && has(own.deletion.node_drain_timeout_seconds, wanted.deletion.node_drain_timeout_seconds)
        && has(
            own.deletion.node_volume_detach_timeout_seconds,
            wanted.deletion.node_volume_detach_timeout_seconds,
        )
        && has(own.deletion.node_deletion_timeout_seconds, wanted.deletion.node_deletion_timeout_seconds)
}

fn update_machine<R>(desired: &DesiredMachine, observed: &ObservedMachine<R>) -> Option<Write> {
    let (Machine { metadata: live, spec, .. }, declared) = (&*observed.machine, &observed.declared.machine);
    // A hook that its owner has removed must not come back, so a Machine that is being deleted keeps its metadata.
    let frozen = live.is_deleting().then(|| declared_metadata(declared, live));
    let metadata = frozen.as_ref().unwrap_or(&desired.metadata);
    if has_all(live, metadata)
        && !declared.is_lost
        && !has_keys_to_remove(live, metadata, declared)
        && propagated_fields(spec) == propagated_fields(&desired.spec)
    {
        return None;
    }
    // Server-side apply would remove a field that was applied at creation and is left out now. So those fields are
    // applied again, with the Machine's own values. `dataSecretName` is one of them only if the parent supplied it.
    let has_supplied_secret =
        spec.bootstrap.config_ref.is_none() || desired.spec.bootstrap.data_secret_name.is_some();
    let data_secret_name = spec.bootstrap.data_secret_name.clone().filter(|_| has_supplied_secret);
    let spec = MachineSpec {
        bootstrap: Bootstrap { config_ref: spec.bootstrap.config_ref.clone(), data_secret_name },
        infrastructure_ref: spec.infrastructure_ref.clone(),
        version: spec.version.clone(),
        failure_domain: spec.failure_domain.clone(),
        ..desired.spec.clone()
    };
    let mut machine = desired.machine(&live.key(), metadata, spec);
    if live.is_deleting() && !live.has_finalizer(finalizer::MACHINE) {
        machine.metadata.finalizers = None;
    }
    // If exactly this was applied before, the fields that differ belong to another manager, and are left alone.
    let body = intent(&machine);
    (!declared.equals(&body)).then(|| Write::apply_to(desired.managers.main, &Machine::KIND, live, body))
}

/// Updates the labels and annotations of an infrastructure or bootstrap object. `on_object` and `on_machine` are what
/// the parent last applied to the object and to its Machine.
///
/// The object is created in one write, so its first keys belong to the main field manager, and an apply by the metadata
/// field manager cannot remove them. So keys are removed with a patch, and any additions follow in the next reconcile.
fn update_external_object<R>(
    desired: &DesiredMachine,
    object: &ExternalObject<R>,
    on_object: &Declared,
    on_machine: &Declared,
) -> Option<Write> {
    let (live, metadata) = (&object.metadata, desired.external_object_metadata());
    if live.is_deleting() {
        return None;
    }
    let mut pruned = live.clone();
    for declared in [on_object, on_machine] {
        let applied = declared_metadata(declared, live);
        remove_stale_keys(pruned.labels.as_mut(), &applied.labels, &metadata.labels);
        remove_stale_keys(pruned.annotations.as_mut(), &applied.annotations, &metadata.annotations);
    }
    if pruned != *live {
        return Write::edit_metadata(&object.kind, live, &pruned);
    }
    if !on_object.is_lost && has_all(live, &metadata) {
        return None;
    }
    let body = json!({"metadata": object_meta(&live.key(), &metadata)});
    Some(Write::apply_to(desired.managers.metadata, &object.kind, live, body))
}

/// Removes the keys that the parent has applied and no longer desires, except the origin annotations.
fn remove_stale_keys(
    live: Option<&mut BTreeMap<String, String>>,
    applied: &BTreeMap<String, String>,
    desired: &BTreeMap<String, String>,
) {
    let Some(live) = live else { return };
    let is_stale = |key: &String| {
        applied.contains_key(key) && !desired.contains_key(key) && !ORIGIN_ANNOTATIONS.contains(&key.as_str())
    };
    live.retain(|key, _| !is_stale(key));
}

fn has_all(live: &ObjectMeta, desired: &TemplateMeta) -> bool {
    desired.labels.iter().all(|(key, value)| live.label(key) == Some(value))
        && desired.annotations.iter().all(|(key, value)| live.annotation(key) == Some(value))
}

/// The object's labels and annotations whose keys the parent has applied.
fn declared_metadata(declared: &Declared, live: &ObjectMeta) -> TemplateMeta {
    TemplateMeta { labels: declared.labels(live), annotations: declared.annotations(live) }
}

/// Whether the object has a label or an annotation that the parent has applied and no longer desires.
fn has_keys_to_remove(live: &ObjectMeta, desired: &TemplateMeta, declared: &Declared) -> bool {
    let applied = declared_metadata(declared, live);
    applied.labels.keys().any(|key| !desired.labels.contains_key(key))
        || applied.annotations.keys().any(|key| !desired.annotations.contains_key(key))
}

/// The fields of the spec that are propagated. The webhook's default is filled in, so that it is not taken for a
/// difference.
fn propagated_fields(spec: &MachineSpec) -> impl PartialEq {
    let mut deletion = spec.deletion.clone();
    deletion.node_deletion_timeout_seconds.get_or_insert(MachineDeletion::DEFAULT_NODE_DELETION_SECONDS);
    (spec.min_ready_seconds, &spec.readiness_gates, &spec.taints, deletion)
}
