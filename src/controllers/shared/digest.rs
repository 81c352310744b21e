//! Digests that are stored on objects, and so must come out the same in every release.

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::Value;

/// The first 16 bytes of the SHA-256 of the value's JSON, with sorted keys, in hexadecimal.
pub fn digest_of(mut value: Value) -> String {
    value.sort_all_objects();
    let hash = digest(&SHA256, value.to_string().as_bytes());
    hash.as_ref().iter().take(16).map(|byte| format!("{byte:02x}")).collect()
}
