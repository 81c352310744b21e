//! Waits for a drained Node's volumes to detach, because some providers destroy an attached disk along with its host.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use capstan_api::conditions::name_some;
use capstan_api::{Key, Machine, MetaExt};
use capstan_runtime::Plan;
use capstan_workload::{Node, PersistentVolume, VolumeAttachment};

use super::rules::DrainAction;
use crate::machine::Observed;

#[derive(Default)]
pub(super) struct NodeVolumes {
    /// The VolumeAttachments of this Node.
    pub attachments: Vec<Arc<VolumeAttachment>>,
    /// All of the cluster's PersistentVolumes. They are read only if something is attached to the Node.
    pub volumes: Vec<Arc<PersistentVolume>>,
}

/// Returns a message that names the volumes that are still attached, or `None` if there is nothing to wait for.
pub(super) fn plan(observed: &Observed, node: &Node, plan: &mut Plan<Machine>) -> Option<String> {
    if node.is_unreachable() {
        return None;
    }
    let node_contents = &observed.node_contents;
    let Some(node_volumes) = &node_contents.node_volumes else {
        return Some(node_contents.wait_for_reading(observed.now, plan));
    };
    // A change to any of the cluster's volumes triggers every Machine that is waiting for one.
    plan.debounce_for(node_volumes.volumes.len());
    // The claims of Pods that the drain leaves on the Node. Their volumes will not detach, so they are not waited for.
    let mut skipped_claims: HashSet<Key> = HashSet::new();
    if let Some(node_pods) = &node_contents.node_pods {
        let skipped =
            node_pods.pods.iter().filter(|pod| node_pods.drain_action(observed, pod) == DrainAction::Skip);
        skipped_claims.extend(skipped.flat_map(|pod| pod.claims()));
    }

    // Attached volumes are listed both in the Node's status and in VolumeAttachments. Each becomes its PersistentVolume
    // or, if that is not found, an `Err` with the kind and name to show instead.
    let from_node_status = node.status.volumes_attached.iter().map(|attached| {
        let found = node_volumes
            .volumes
            .iter()
            .find(|volume| volume.attached_name().as_ref() == Some(&attached.name));
        found.ok_or(("Volume", attached.name.as_str()))
    });
    let from_attachments = node_volumes.attachments.iter().map(|attachment| {
        let name = attachment.persistent_volume().ok_or(("VolumeAttachment", attachment.metadata.name()))?;
        node_volumes
            .volumes
            .iter()
            .find(|volume| volume.metadata.name() == name)
            .ok_or(("PersistentVolume", name))
    });
    let blocking: BTreeSet<(&str, String)> = (from_node_status.chain(from_attachments))
        .filter_map(|found| match found.map(|volume| (volume, volume.claim())) {
            Ok((_, Some(claim))) => {
                (!skipped_claims.contains(&claim)).then(|| ("PersistentVolumeClaim", claim.to_string()))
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
    // Upstream's end-to-end suite looks for this phrase.
    (!bullets.is_empty())
        .then(|| format!("Waiting for Node volumes to be detached from {}:{bullets}", node.metadata.name()))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::machine::tests::deleting;

    #[test]
    fn the_debounce_grows_with_the_number_of_volumes_up_to_a_second() {
        for (volumes, millis) in [(0, 0), (30, 300), (5000, 1000)] {
            let mut observed = deleting();
            observed.node_contents.node_volumes.as_mut().unwrap().volumes = vec![Arc::default(); volumes];
            let mut planned = Plan::new(&*observed.machine);
            plan(&observed, observed.node().unwrap(), &mut planned);
            assert_eq!(planned.debounce, Duration::from_millis(millis));
        }
    }
}
