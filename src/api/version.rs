//! Kubernetes versions.

pub use semver::Version;

/// Reads a semantic version, with or without its `v`.
pub fn parse(text: &str) -> Option<Version> {
    text.strip_prefix('v').unwrap_or(text).parse().ok()
}

/// The form that a spec holds, such as `v1.34.3`.
pub fn normalized(text: &str) -> Option<String> {
    parse(text).map(|version| format!("v{version}"))
}
