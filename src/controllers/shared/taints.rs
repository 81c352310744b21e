//! Puts the taints that a Machine or a MachinePool declares on its Nodes.

use std::collections::BTreeSet;

use capstan_api::names::{annotation, taint};
use capstan_api::{MachineTaint, MetaExt, TaintPropagation};
use capstan_workload::Node;
use k8s_openapi::api::core::v1::Taint;

/// A taint whose propagation is Always is kept on the Node. Any other is added only once, to a new Node.
///
/// An annotation on the Node lists the taints that are kept, so that they can later be removed without touching the
/// taints that others have set.
pub fn sync(taints: &[MachineTaint], node: &mut Node) {
    let id = |taint: &Taint| format!("{}:{}", taint.key, taint.effect);
    // A Node that does not have the annotation yet is new.
    let listed = node.metadata.annotation(annotation::TAINTS_FROM_MACHINE).map(str::to_owned);
    let mut stale: BTreeSet<&str> = listed.as_deref().unwrap_or_default().split(',').collect();
    let mut kept: BTreeSet<String> = BTreeSet::new();
    for declared in taints {
        let desired = Taint {
            key: declared.key.clone(),
            value: declared.value.clone(),
            effect: declared.effect.as_str().to_owned(),
            time_added: None,
        };
        stale.remove(id(&desired).as_str());
        let is_kept = declared.propagation == TaintPropagation::Always;
        if is_kept {
            kept.insert(id(&desired));
        }
        if is_kept || listed.is_none() {
            match node.spec.taints.iter_mut().find(|present| id(present) == id(&desired)) {
                Some(present) => present.value = desired.value,
                None => node.spec.taints.push(desired),
            }
        }
    }
    // The uninitialized taint is removed in the same write that gives the Node its labels and taints, so that no Pod is
    // scheduled before the Node has them.
    node.spec
        .taints
        .retain(|present| present.key != taint::UNINITIALIZED && !stale.contains(id(present).as_str()));
    node.metadata.set_annotation(annotation::TAINTS_FROM_MACHINE, &Vec::from_iter(kept).join(","));
}
