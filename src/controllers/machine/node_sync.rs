//! Copies a Machine's labels, annotations and taints to its Node.
//!
//! Annotations on the Node list the keys that were copied, so that those can be removed later without touching any
//! others.

use std::collections::BTreeMap;

use capstan_api::contract::ExternalLookup;
use capstan_api::names::{annotation, label};
use capstan_api::{Machine, MetaExt};
use capstan_runtime::Write;
use capstan_workload::Node;
use regex::Regex;

use super::Observed;
use crate::shared::taints;

const NODE_DOMAIN: &str = "node.cluster.x-k8s.io";

type Pairs = BTreeMap<String, String>;

/// Patterns for the label and annotation keys that are copied in addition to those in Cluster API's own domains.
#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct SyncPatterns {
    /// Regular expressions for further Machine labels to copy to the Node.
    #[arg(long, value_delimiter = ',', value_parser = parse_pattern, value_name = "LIST")]
    additional_sync_machine_labels: Vec<Regex>,
    /// Regular expressions for further Machine annotations to copy to the Node.
    #[arg(long, value_delimiter = ',', value_parser = parse_pattern, value_name = "LIST")]
    additional_sync_machine_annotations: Vec<Regex>,
}

/// An empty flag must match no key, but an empty regular expression would match every key.
fn parse_pattern(text: &str) -> Result<Regex, regex::Error> {
    Regex::new(if text.is_empty() { "^$" } else { text })
}

impl SyncPatterns {
    fn labels(&self, machine: &Machine) -> Pairs {
        select(&machine.metadata.labels, &self.additional_sync_machine_labels, |prefix| {
            prefix == "node-role.kubernetes.io"
                || is_in_domain(prefix, "node-restriction.kubernetes.io")
                || is_in_domain(prefix, NODE_DOMAIN)
        })
    }

    fn annotations(&self, machine: &Machine) -> Pairs {
        let patterns = &self.additional_sync_machine_annotations;
        select(&machine.metadata.annotations, patterns, |prefix| is_in_domain(prefix, NODE_DOMAIN))
    }

    /// The keys that were copied to the Node and that the Machine still has, but that these patterns do not match. Each
    /// is returned as `("label", key)` or `("annotation", key)`.
    pub fn no_longer_synced<'a>(&self, machine: &Machine, node: &'a Node) -> Vec<(&'static str, &'a str)> {
        let (labels, annotations) = (self.labels(machine), self.annotations(machine));
        let mut lost = Vec::new();
        for key in copied_keys(node, annotation::LABELS_FROM_MACHINE) {
            if machine.metadata.label(key).is_some() && !labels.contains_key(key) {
                lost.push(("label", key));
            }
        }
        for key in copied_keys(node, annotation::ANNOTATIONS_FROM_MACHINE) {
            if machine.metadata.annotation(key).is_some() && !annotations.contains_key(key) {
                lost.push(("annotation", key));
            }
        }
        lost
    }
}

/// The keys in the annotation `list`, which records either the labels or the annotations that were copied to the Node.
fn copied_keys<'a>(node: &'a Node, list: &str) -> Vec<&'a str> {
    node.metadata.annotation(list).unwrap_or_default().split(',').collect()
}

pub(super) fn plan(observed: &Observed, live: &Node) -> Option<Write> {
    Write::edit(live, &synced(observed, live)).map(Write::in_workload)
}

/// The Node as it should be.
pub(super) fn synced(observed: &Observed, live: &Node) -> Node {
    let (machine, patterns) = (&*observed.machine, &observed.options.sync_patterns);
    let mut labels = patterns.labels(machine);
    let is_interruptible = match observed.infrastructure.as_ref().and_then(ExternalLookup::found) {
        Some(found) => found.fields.is_interruptible,
        None => live.metadata.label(label::INTERRUPTIBLE).is_some(),
    };
    if is_interruptible {
        labels.insert(label::INTERRUPTIBLE.to_owned(), String::new());
    }

    // While the Cluster is held for take-over, no copied key is removed, because the previous manager may have had
    // other patterns.
    let is_take_over_held = observed.cluster.as_ref().is_some_and(|cluster| cluster.is_take_over_held());
    let mut node = live.clone();
    let labels = replace_copied(
        &mut node.metadata.labels,
        &copied_keys(live, annotation::LABELS_FROM_MACHINE),
        labels,
        is_take_over_held,
    );
    let annotations = replace_copied(
        &mut node.metadata.annotations,
        &copied_keys(live, annotation::ANNOTATIONS_FROM_MACHINE),
        patterns.annotations(machine),
        is_take_over_held,
    );
    observed.parents.sync_outdated_taint(&mut node);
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

fn is_in_domain(name: &str, domain: &str) -> bool {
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

/// Removes the `previous_keys` from `target`, unless `keep_previous` is set, and adds `desired`. Returns the new
/// comma-separated list of copied keys.
fn replace_copied(
    target: &mut Option<Pairs>,
    previous_keys: &[&str],
    mut desired: Pairs,
    keep_previous: bool,
) -> String {
    let target = target.get_or_insert_default();
    for key in previous_keys {
        if let Some((key, value)) = target.remove_entry(*key).filter(|_| keep_previous) {
            desired.entry(key).or_insert(value);
        }
    }
    let list = desired.keys().map(String::as_str).collect::<Vec<&str>>().join(",");
    target.extend(desired);
    list
}
