//! A rotation's stage, with the old and the new keys. They are in one Secret, so that they change together, and so that a move or a
//! backup takes them along. Its JSON is a stored format.

use std::collections::BTreeMap;

use capstan_api::fleet::{CertificateRotation, RotationStage};
use capstan_api::names::secret;
use capstan_api::pki::{self, KeyPair, SecretPurpose};
use capstan_api::{Key, MetaExt, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct State {
    /// Tells this rotation from the cluster's earlier ones.
    pub id: String,
    pub stage: RotationStage,
    /// When each stage so far began.
    pub began_at: BTreeMap<RotationStage, Timestamp>,
    /// Whether the control plane is being replaced for the second time in this stage.
    pub is_second_pass: bool,
    /// When the control plane had finished the stage. A host that has joined since has the stage's certificates.
    pub workers_since: Option<Timestamp>,
    /// Empty once the rotation has ended.
    pub keys: BTreeMap<SecretPurpose, OldAndNew>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct OldAndNew {
    pub old: KeyPair,
    pub new: KeyPair,
}

impl State {
    pub(super) fn key(request: &CertificateRotation) -> Key {
        request.metadata.key().sibling(format!("{}-certificate-rotation", request.metadata.name()))
    }

    pub(super) fn of(stored: &Secret) -> Option<Self> {
        serde_json::from_slice(&stored.data.as_ref()?.get(secret::VALUE)?.0).ok()
    }

    pub(super) fn store_in(&self, stored: &mut Secret) {
        stored.data =
            Some([(secret::VALUE.to_owned(), ByteString(json!(self).to_string().into_bytes()))].into());
    }

    pub(super) fn at(&self, stage: RotationStage, now: Timestamp) -> Self {
        let keys = if stage.is_final() { BTreeMap::new() } else { self.keys.clone() };
        let began_at = self.began_at.clone().into_iter().chain([(stage, now)]).collect();
        Self { id: self.id.clone(), stage, began_at, is_second_pass: false, workers_since: None, keys }
    }

    pub(super) fn control_plane_mark(&self) -> String {
        self.mark() + if self.is_second_pass { "Again" } else { "" }
    }

    /// Whether this stage has another CA and key sign than the one before.
    pub(super) fn changes_signer(&self) -> bool {
        matches!(self.stage, RotationStage::Sign | RotationStage::UndoSign)
    }

    pub(super) fn mark(&self) -> String {
        pki::stage_mark(&self.id, self.stage)
    }

    /// What the Secret holds during this stage. `None` for one that is not rotated.
    pub(super) fn pair(&self, purpose: SecretPurpose) -> Option<KeyPair> {
        let OldAndNew { old, new } = self.keys.get(&purpose)?;
        Some(match self.stage {
            RotationStage::Trust | RotationStage::UndoSign => old.also_trusting(new),
            RotationStage::Sign => new.also_trusting(old),
            RotationStage::Drop | RotationStage::Completed => new.clone(),
            RotationStage::UndoTrust | RotationStage::Reverted => old.clone(),
        })
    }
}
