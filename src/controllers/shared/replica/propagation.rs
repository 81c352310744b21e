//! Brings the settings that need no new host to the Machines that exist, and to their parts.
//!
//! What the parent once declared and no longer wants is removed. What others added stays.

use std::collections::BTreeMap;

use capstan_api::contract::{ExternalLookup, ExternalObject, Unusable};
use capstan_api::names::{annotation, finalizer};
use capstan_api::{
    Bootstrap, Machine, MachineDeletion, MachineSpec, MetaExt, ObjectMeta, Resource, TemplateMeta,
};
use capstan_runtime::{Declared, Write, intent};
use serde_json::json;

use super::{Member, Pattern, named};

/// One chain of writes, which is empty if all is in place.
pub fn plan<R>(pattern: &Pattern, member: &Member<R>) -> Vec<Write> {
    let mut writes = Vec::new();
    if !member.machine.metadata.is_deleting() {
        let declared = &member.declared;
        for (part, own) in
            [(&member.infrastructure, &declared.infrastructure), (&member.bootstrap, &declared.bootstrap)]
        {
            match part {
                Some(ExternalLookup::Found(part)) => {
                    writes.extend(to_part(pattern, part, [own, &declared.machine]))
                }
                Some(ExternalLookup::Unusable(Unusable { reason: Unusable::UNREADABLE, .. }))
                    if has_dropped(&member.machine.metadata, &pattern.metadata, &declared.machine) =>
                {
                    return writes;
                }
                _ => {}
            }
        }
    }
    if let Some(write) = to_machine(pattern, member) {
        // The Machine's record of what was declared also serves its parts, so a key leaves it last. Otherwise it goes
        // first, where a provider that refuses a change to its object cannot hold it up.
        match has_dropped(&member.machine.metadata, &pattern.metadata, &member.declared.machine) {
            true => writes.push(write),
            false => writes.insert(0, write),
        }
    }
    writes
}

/// For a Machine that is about to be deleted, and then gets no more metadata. Put this in one chain before the
/// deletion: if it changes the Machine, the deletion loses its race and is planned again. If the writer holds it back
/// as contested, the deletion goes ahead. So it does if the edit is refused, unless the Machine would lack a hook.
pub fn before_deletion<R>(pattern: &Pattern, member: &Member<R>) -> Option<Write> {
    let hooks = [annotation::PRE_DRAIN_HOOK_PREFIX, annotation::PRE_TERMINATE_HOOK_PREFIX];
    let lacks_hook = pattern.metadata.annotations.keys().any(|key| {
        hooks.iter().any(|prefix| key.starts_with(prefix))
            && member.machine.metadata.annotation(key).is_none()
    });
    let edit = to_machine(pattern, member)?;
    Some(if lacks_hook { edit } else { edit.best_effort() })
}

pub fn to_machine<R>(pattern: &Pattern, member: &Member<R>) -> Option<Write> {
    let (Machine { metadata: live, spec, .. }, declared) = (&*member.machine, &member.declared.machine);
    // A hook that has been released must not come back, so a Machine on its way out keeps the metadata that it has.
    let frozen = live.is_deleting().then(|| declared_metadata(declared, live));
    let wanted = frozen.as_ref().unwrap_or(&pattern.metadata);
    if has_all(live, wanted)
        && !declared.is_lost
        && !has_dropped(live, wanted, declared)
        && settings(spec) == settings(&pattern.spec)
    {
        return None;
    }
    // A field that was declared at birth would be removed if it were left out now.
    let is_given = spec.bootstrap.config_ref.is_none() || pattern.spec.bootstrap.data_secret_name.is_some();
    let data_secret_name = spec.bootstrap.data_secret_name.clone().filter(|_| is_given);
    let spec = MachineSpec {
        bootstrap: Bootstrap { config_ref: spec.bootstrap.config_ref.clone(), data_secret_name },
        infrastructure_ref: spec.infrastructure_ref.clone(),
        version: spec.version.clone(),
        failure_domain: spec.failure_domain.clone(),
        ..pattern.spec.clone()
    };
    let mut machine = pattern.machine(&live.key(), wanted, spec);
    if live.is_deleting() && !live.has_finalizer(finalizer::MACHINE) {
        machine.metadata.finalizers = None;
    }
    // If this was applied before, the settings that differ are someone else's.
    let body = intent(&machine);
    (!declared.equals(&body)).then(|| Write::apply_to(pattern.managers.main, &Machine::KIND, live, body))
}

/// A part is born in one write, so its first keys belong to the main manager, and no apply by the other can remove
/// them. Hence removals are patches. Additions then follow in the next pass.
fn to_part<R>(pattern: &Pattern, part: &ExternalObject<R>, records: [&Declared; 2]) -> Option<Write> {
    let (live, wanted) = (&part.metadata, pattern.part_metadata());
    if live.is_deleting() {
        return None;
    }
    let mut kept = live.clone();
    for ours in records.map(|declared| declared_metadata(declared, live)) {
        for (map, ours, wanted) in [
            (&mut kept.labels, &ours.labels, &wanted.labels),
            (&mut kept.annotations, &ours.annotations, &wanted.annotations),
        ] {
            let is_dropped = |key: &String| {
                ours.contains_key(key)
                    && !wanted.contains_key(key)
                    && !super::blueprint::ORIGIN.contains(&key.as_str())
            };
            map.iter_mut().for_each(|map| map.retain(|key, _| !is_dropped(key)));
        }
    }
    if kept != *live {
        return Write::edit_metadata(&part.kind, live, &kept);
    }
    let body = || json!({"metadata": named(&live.key(), &wanted)});
    let [own, _] = records;
    (own.is_lost || !has_all(live, &wanted))
        .then(|| Write::apply_to(pattern.managers.metadata, &part.kind, live, body()))
}

fn has_all(live: &ObjectMeta, wanted: &TemplateMeta) -> bool {
    wanted.labels.iter().all(|(key, value)| live.label(key) == Some(value))
        && wanted.annotations.iter().all(|(key, value)| live.annotation(key) == Some(value))
}

/// The object's labels and annotations whose keys the parent has declared.
fn declared_metadata(declared: &Declared, live: &ObjectMeta) -> TemplateMeta {
    TemplateMeta { labels: declared.labels(live), annotations: declared.annotations(live) }
}

fn has_dropped(live: &ObjectMeta, wanted: &TemplateMeta, declared: &Declared) -> bool {
    let ours = declared_metadata(declared, live);
    let exceeds = |ours: &BTreeMap<String, String>, wanted: &BTreeMap<String, String>| {
        ours.keys().any(|key| !wanted.contains_key(key))
    };
    exceeds(&ours.labels, &wanted.labels) || exceeds(&ours.annotations, &wanted.annotations)
}

/// The fields that change in place, with the webhook's default.
fn settings(spec: &MachineSpec) -> impl PartialEq {
    let mut deletion = spec.deletion.clone();
    deletion.node_deletion_timeout_seconds.get_or_insert(MachineDeletion::DEFAULT_NODE_DELETION_SECONDS);
    (spec.min_ready_seconds, &spec.readiness_gates, &spec.taints, deletion)
}
