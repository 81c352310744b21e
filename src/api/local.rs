//! The kinds of the Local provider.

pub fn crds() -> Vec<serde_json::Value> {
    Vec::new()
}
