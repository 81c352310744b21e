//! The CertificateRotation kind.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::conditions::Conditions;
use crate::crd::Crd;
use crate::names::{condition, group, provider};
use crate::pki::SecretPurpose;
use crate::schema::{self, is_default};
use crate::{ObjectMeta, resource};

/// Replaces the CAs and the ServiceAccount key of the Cluster that has its name. That takes three stages, and each replaces every
/// Machine. Deleting it lets the present rollout end and starts no other, which leaves the cluster working.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CertificateRotation {
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: CertificateRotationSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: CertificateRotationStatus,
}

/// The request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CertificateRotationSpec {
    pub until: LastStage,
    /// Goes back to the old CAs and key. It has no effect once Drop has begun, and cannot be undone.
    #[serde(skip_serializing_if = "is_default")]
    pub revert: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub new_secret_names: NewSecretNames,
}

/// The rotation stops after this stage, until the field is changed. Drop is the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum LastStage {
    Trust,
    Sign,
    #[default]
    Drop,
}

/// Secrets with the entries tls.crt and tls.key, which are read once as the rotation starts. Capstan generates what is not given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NewSecretNames {
    /// For the cluster's CA.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub ca: Option<String>,
    /// For etcd's CA.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub etcd: Option<String>,
    /// For the front proxy's CA.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub proxy: Option<String>,
    /// For the ServiceAccount key. Its tls.crt is the public key.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub sa: Option<String>,
}

impl NewSecretNames {
    pub fn get(&self, purpose: SecretPurpose) -> Option<&str> {
        match purpose {
            SecretPurpose::ClusterCa => self.ca.as_deref(),
            SecretPurpose::EtcdCa => self.etcd.as_deref(),
            SecretPurpose::FrontProxyCa => self.proxy.as_deref(),
            SecretPurpose::ServiceAccount => self.sa.as_deref(),
            SecretPurpose::EtcdClient => None,
        }
    }
}

/// How far the rotation has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CertificateRotationStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<RotationStage>,
}

/// A rotation goes through Trust, Sign and Drop to Completed. A revert goes through UndoSign, if Sign had begun, and UndoTrust to
/// Reverted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum RotationStage {
    Trust,
    Sign,
    Drop,
    Completed,
    UndoSign,
    UndoTrust,
    Reverted,
}

impl RotationStage {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Reverted)
    }
}

resource!(CertificateRotation, group::CAPSTAN, "v1alpha1", "certificaterotations");

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<CertificateRotation>(provider::CORE)
        .moved_by_clusterctl()
        .column("Stage", "string", ".status.stage")
        .column("Until", "string", ".spec.until")
        .condition_column("Completed", condition::COMPLETED)
        .age_column()
        .build()
}
