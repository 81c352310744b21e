//! The fields of VolumeAttachments and PersistentVolumes that show which claims' volumes are attached to a Node.

use capstan_api::{Key, ObjectMeta, resource};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct VolumeAttachment {
    pub metadata: ObjectMeta,
    spec: AttachmentSpec,
    status: AttachmentStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AttachmentSpec {
    node_name: String,
    source: AttachmentSource,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AttachmentSource {
    persistent_volume_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct AttachmentStatus {
    attached: bool,
}

impl VolumeAttachment {
    pub fn is_attached_to(&self, node: &str) -> bool {
        self.status.attached && self.spec.node_name == node
    }

    /// The name of the PersistentVolume. A volume that a Pod declares inline has none.
    pub fn persistent_volume(&self) -> Option<&str> {
        self.spec.source.persistent_volume_name.as_deref()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PersistentVolume {
    pub metadata: ObjectMeta,
    spec: VolumeSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeSpec {
    claim_ref: Option<ClaimRef>,
    csi: Option<CsiSource>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct ClaimRef {
    namespace: String,
    name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CsiSource {
    driver: String,
    volume_handle: String,
}

impl PersistentVolume {
    pub fn claim(&self) -> Option<Key> {
        self.spec.claim_ref.as_ref().map(|claim| Key::new(&claim.namespace, &claim.name))
    }

    /// The volume's name in a Node's `status.volumesAttached`.
    pub fn attached_name(&self) -> Option<String> {
        self.spec.csi.as_ref().map(|csi| format!("kubernetes.io/csi/{}^{}", csi.driver, csi.volume_handle))
    }
}

resource!(VolumeAttachment, "storage.k8s.io", "v1", "volumeattachments", scope = ClusterResourceScope);
resource!(PersistentVolume, "", "v1", "persistentvolumes", scope = ClusterResourceScope);
