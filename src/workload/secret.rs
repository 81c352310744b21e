//! A workload cluster's Secret, of which Capstan keeps only the metadata.

use capstan_api::{ObjectMeta, resource};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Secret {
    pub metadata: ObjectMeta,
}

resource!(Secret, "", "v1", "secrets");
