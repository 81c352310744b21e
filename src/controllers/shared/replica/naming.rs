//! Chooses the names of a parent's next Machines.

use std::collections::HashSet;

use capstan_api::generated_name::seed;
use capstan_api::names::annotation;
use capstan_api::{Key, Machine, MachineNaming, MetaExt, ObjectMeta};
use capstan_runtime::{Wait, WaitingFor};
use capstan_topology::machine_names::Scheme;

pub(crate) struct NextNames {
    /// Names that no known Machine has.
    pub free: Vec<Key>,
    /// How many names at the start of the parent's sequence have been used.
    used: u64,
}

impl NextNames {
    /// Stores the position in the sequence on the parent, so that the name of a deleted Machine is not used again.
    pub(crate) fn record(&self, parent: &mut ObjectMeta) {
        if self.used > 0 {
            parent.set_annotation(annotation::NAME_SEED, &self.used.to_string());
        }
    }
}

/// Returns `count` names that none of `machines` has.
///
/// The names look random, but they are a sequence that is computed from the parent's UID. So if a leader freezes during
/// a write and another takes over, both ask for the same Machine, and the API server creates it only once.
pub(crate) fn next<'a>(
    scheme: &Scheme,
    naming: &MachineNaming,
    cluster: &str,
    parent: &ObjectMeta,
    machines: impl Iterator<Item = &'a Machine>,
    count: usize,
) -> Result<NextNames, Wait> {
    let mut taken: HashSet<String> = machines.map(|machine| machine.metadata.name().to_owned()).collect();
    let name_at = |position: u64| {
        let seed = seed(&format!("{}/{position}", parent.uid()));
        scheme.render(naming.template.as_deref(), cluster, parent.name(), seed).map_err(|problem| {
            Wait::new(WaitingFor::ValidSpec, format!("spec.machineNaming.template is refused: {problem}"))
        })
    };
    let mut used: u64 =
        parent.annotation(annotation::NAME_SEED).and_then(|text| text.parse().ok()).unwrap_or(0);
    while taken.contains(&name_at(used)?) {
        used = used.wrapping_add(1);
    }
    let (mut free, mut position) = (Vec::new(), used);
    while free.len() < count {
        let name = name_at(position)?;
        if taken.insert(name.clone()) {
            free.push(parent.key().sibling(name));
        }
        position = position.wrapping_add(1);
    }
    Ok(NextNames { free, used })
}
