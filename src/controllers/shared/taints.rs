//! The taints that a Machine or a pool declares for its Nodes.

use std::collections::BTreeSet;

use capstan_api::names::{annotation, taint};
use capstan_api::{MachineTaint, MetaExt, TaintPropagation};
use capstan_workload::Node;
use k8s_openapi::api::core::v1::Taint;

/// An annotation lists the taints that are kept in place, so that one can be taken back without touching others'.
pub fn sync(taints: &[MachineTaint], node: &mut Node) {
    let id = |taint: &Taint| format!("{}:{}", taint.key, taint.effect);
    // A Node without the annotation is a new one.
    let listed = node.metadata.annotation(annotation::TAINTS_FROM_MACHINE).map(str::to_owned);
    let mut stale: BTreeSet<&str> = listed.as_deref().unwrap_or_default().split(',').collect();
    let mut kept: BTreeSet<String> = BTreeSet::new();
    for declared in taints {
        let wanted = Taint {
            key: declared.key.clone(),
            value: declared.value.clone(),
            effect: declared.effect.as_str().to_owned(),
            time_added: None,
        };
        stale.remove(id(&wanted).as_str());
        let is_kept = declared.propagation == TaintPropagation::Always;
        if is_kept {
            kept.insert(id(&wanted));
        }
        if is_kept || listed.is_none() {
            match node.spec.taints.iter_mut().find(|present| id(present) == id(&wanted)) {
                Some(present) => present.value = wanted.value,
                None => node.spec.taints.push(wanted),
            }
        }
    }
    // The same write that gives the Node its labels and taints opens it to Pods.
    node.spec
        .taints
        .retain(|present| present.key != taint::UNINITIALIZED && !stale.contains(id(present).as_str()));
    node.metadata.set_annotation(annotation::TAINTS_FROM_MACHINE, &Vec::from_iter(kept).join(","));
}
