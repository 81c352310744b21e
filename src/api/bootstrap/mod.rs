//! KubeadmConfig and its template.

pub fn crds() -> Vec<serde_json::Value> {
    Vec::new()
}
