//! The ClassRevision kind.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cluster_class::ClusterClassSpec;
use crate::crd::Crd;
use crate::names::{group, provider};
use crate::variable::VariableStatus;
use crate::{ObjectMeta, caching, resource, schema};

/// A copy of a ClusterClass and its templates, which Capstan keeps for a RolloutPlan. Its name is the class's with a digest
/// of the content.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClassRevision {
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: ClassRevisionSpec,
}

/// The content.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClassRevisionSpec {
    /// The class's spec.
    #[schemars(with = "schema::AnyObject")]
    pub class: ClusterClassSpec,
    /// The variables in the class's status, if it has patches that Runtime Extensions implement.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<schema::AnyObject>")]
    pub variables: Vec<VariableStatus>,
    /// The templates that the class refers to, with their labels, annotations and specs.
    #[schemars(with = "Vec<schema::AnyObject>")]
    pub templates: Vec<Value>,
}

resource!(ClassRevision, group::CAPSTAN, "v1alpha1", "classrevisions", caching = caching::CLASS_REVISION);

pub(super) fn crd() -> Value {
    Crd::of::<ClassRevision>(provider::CORE).without_category().class_column().age_column().build()
}
