//! Copies a Machine's labels, annotations and taints to its Node.
//!
//! Annotations on the Node list what was copied, so that a key can be taken back without touching anyone else's.

use std::collections::BTreeMap;

use regex::Regex;

use super::Observed;
use crate::api::MetaExt;
use crate::api::names::{annotation, label};
use crate::contract::Referent;
use crate::controllers::taints;
use crate::runtime::Write;
use crate::workload::Node;

const NODE_DOMAIN: &str = "node.cluster.x-k8s.io";

type Pairs = BTreeMap<String, String>;

pub(super) fn plan(observed: &Observed, live: &Node) -> Option<Write> {
    Write::edit(live, &synced(observed, live)).map(Write::in_workload)
}

pub(super) fn synced(observed: &Observed, live: &Node) -> Node {
    let (machine, options) = (&*observed.machine, &observed.options);
    let mut labels = select(&machine.metadata.labels, &options.additional_sync_machine_labels, |prefix| {
        prefix == "node-role.kubernetes.io"
            || is_within(prefix, "node-restriction.kubernetes.io")
            || is_within(prefix, NODE_DOMAIN)
    });
    let is_interruptible = match observed.infrastructure.as_ref().and_then(Referent::found) {
        Some(found) => found.fields.is_interruptible,
        None => live.metadata.label(label::INTERRUPTIBLE).is_some(),
    };
    if is_interruptible {
        labels.insert(label::INTERRUPTIBLE.to_owned(), String::new());
    }
    let patterns = &options.additional_sync_machine_annotations;
    let annotations =
        select(&machine.metadata.annotations, patterns, |prefix| is_within(prefix, NODE_DOMAIN));

    let mut node = live.clone();
    let listed = |key| live.metadata.annotation(key).unwrap_or_default();
    let labels = replace(&mut node.metadata.labels, listed(annotation::LABELS_FROM_MACHINE), labels);
    let annotations =
        replace(&mut node.metadata.annotations, listed(annotation::ANNOTATIONS_FROM_MACHINE), annotations);
    observed.lineage.taint(&mut node);
    taints::sync(&machine.spec.taints, &mut node);

    let (key, parent) = (machine.metadata.key(), machine.metadata.controller());
    for (name, value) in [
        (annotation::LABELS_FROM_MACHINE, Some(&labels)),
        (annotation::ANNOTATIONS_FROM_MACHINE, Some(&annotations)),
        (annotation::CLUSTER_NAME, Some(&machine.spec.cluster_name)),
        (annotation::CLUSTER_NAMESPACE, Some(&key.namespace)),
        (annotation::MACHINE, Some(&key.name)),
        (annotation::OWNER_KIND, parent.map(|parent| &parent.kind)),
        (annotation::OWNER_NAME, parent.map(|parent| &parent.name)),
    ] {
        if let Some(value) = value {
            node.metadata.set_annotation(name, value);
        }
    }
    node
}

fn is_within(name: &str, domain: &str) -> bool {
    name.strip_suffix(domain).is_some_and(|sub| sub.is_empty() || sub.ends_with('.'))
}

fn select(all: &Option<Pairs>, patterns: &[Regex], is_synced_prefix: impl Fn(&str) -> bool) -> Pairs {
    let is_synced = |key: &str| {
        key.split('/').next().is_some_and(&is_synced_prefix)
            || patterns.iter().any(|pattern| pattern.is_match(key))
    };
    all.iter()
        .flatten()
        .filter(|(key, _)| is_synced(key))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

/// Swaps the pairs in the comma-separated `listed` for `wanted`, and returns the new list.
fn replace(target: &mut Option<Pairs>, listed: &str, wanted: Pairs) -> String {
    let target = target.get_or_insert_default();
    target.retain(|key, _| !listed.split(',').any(|stale| stale == key));
    let list = wanted.keys().map(String::as_str).collect::<Vec<&str>>().join(",");
    target.extend(wanted);
    list
}
