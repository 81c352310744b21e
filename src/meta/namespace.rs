//! Kubernetes' Namespace, of which only the labels are needed.

use serde::{Deserialize, Serialize};

use crate::caching::Caching;
use crate::{ObjectMeta, resource};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Namespace {
    pub metadata: ObjectMeta,
}

resource!(Namespace, "", "v1", "namespaces", scope = ClusterResourceScope, caching = Caching::KNOWN_FIELDS);
