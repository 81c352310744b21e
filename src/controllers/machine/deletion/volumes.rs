//! Waits for a drained Node's volumes to detach. Some providers destroy a disk along with its host.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use capstan_api::conditions::name_some;
use capstan_api::{Key, Machine, MetaExt};
use capstan_runtime::Plan;
use capstan_workload::{Node, PersistentVolume, VolumeAttachment};

use super::rules::Treatment;
use crate::machine::Observed;

#[derive(Default)]
pub(super) struct Storage {
    /// Those that are attached to the Node.
    pub attachments: Vec<Arc<VolumeAttachment>>,
    pub volumes: Vec<Arc<PersistentVolume>>,
}

/// Until they are detached, names the volumes.
pub(super) fn plan(observed: &Observed, node: &Node, plan: &mut Plan<Machine>) -> Option<String> {
    if node.is_unreachable() {
        return None;
    }
    let evacuation = &observed.evacuation;
    let Some(storage) = &evacuation.storage else {
        return Some(evacuation.wait_for_reading(observed.now, plan));
    };
    // A change to any of the cluster's volumes wakes every Machine that waits for one.
    plan.debounce_for(storage.volumes.len());
    let mut in_use: HashSet<Key> = HashSet::new();
    if let Some(occupants) = &evacuation.occupants {
        let left = occupants.pods.iter().filter(|pod| occupants.treatment(observed, pod) == Treatment::Leave);
        in_use.extend(left.flat_map(|pod| pod.claims()));
    }

    // Each with its PersistentVolume, or else with what is known of it.
    let reported = node.status.volumes_attached.iter().map(|attached| {
        let found =
            storage.volumes.iter().find(|volume| volume.attached_name().as_ref() == Some(&attached.name));
        found.ok_or(("Volume", attached.name.as_str()))
    });
    let recorded = storage.attachments.iter().map(|attachment| {
        let name = attachment.persistent_volume().ok_or(("VolumeAttachment", attachment.metadata.name()))?;
        storage.volumes.iter().find(|volume| volume.metadata.name() == name).ok_or(("PersistentVolume", name))
    });
    let blocking: BTreeSet<(&str, String)> = (reported.chain(recorded))
        .filter_map(|found| match found.map(|volume| (volume, volume.claim())) {
            Ok((_, Some(claim))) => {
                (!in_use.contains(&claim)).then(|| ("PersistentVolumeClaim", claim.to_string()))
            }
            Ok((volume, None)) => Some(("PersistentVolume", volume.metadata.name().to_owned())),
            Err((kind, name)) => Some((kind, name.to_owned())),
        })
        .collect();

    let blocking = Vec::from_iter(blocking);
    let bullets = blocking.chunk_by(|first, second| first.0 == second.0).map(|same_kind| {
        let names: Vec<&str> = same_kind.iter().map(|(_, name)| name.as_str()).collect();
        format!("\n* {}", name_some(same_kind[0].0, &names))
    });
    let bullets: String = bullets.collect();
    // Cluster API's end-to-end suite looks for this phrase.
    (!bullets.is_empty())
        .then(|| format!("Waiting for Node volumes to be detached from {}:{bullets}", node.metadata.name()))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::machine::tests::deleting;

    #[test]
    fn a_wait_among_many_volumes_rests_between_passes_but_never_for_over_a_second() {
        for (volumes, millis) in [(0, 0), (30, 300), (5000, 1000)] {
            let mut observed = deleting();
            observed.evacuation.storage.as_mut().unwrap().volumes = vec![Arc::default(); volumes];
            let mut planned = Plan::new(&*observed.machine);
            plan(&observed, observed.node().unwrap(), &mut planned);
            assert_eq!(planned.debounce, Duration::from_millis(millis));
        }
    }
}
