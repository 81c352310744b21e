//! Kubernetes versions.

pub use semver::Version;

/// How many minor versions a kubelet may be behind its API server.
pub const MAX_KUBELET_LAG: u64 = 3;

/// Reads a semantic version, with or without its `v`.
pub fn parse(text: &str) -> Option<Version> {
    text.strip_prefix('v').unwrap_or(text).parse().ok()
}

/// [`parse`], for what a provider reports. Hosted control planes often give no patch number.
pub fn read(text: &str) -> Result<Version, String> {
    parse(text).or_else(|| parse(&format!("{text}.0"))).ok_or_else(|| format!("{text:?} is not a version"))
}

/// Distributions number their builds, but do not all report the number back.
pub fn is_behind(running: &Version, desired: &Version) -> bool {
    let has_builds = !running.build.is_empty() && !desired.build.is_empty();
    (if has_builds { running.cmp(desired) } else { running.cmp_precedence(desired) }).is_lt()
}

/// The form that a spec holds, such as `v1.34.3`.
pub fn normalized(text: &str) -> Option<String> {
    parse(text).map(|version| format!("v{version}"))
}

/// Whether a control plane whose Machines are at `running` may go to `wanted`.
pub fn check_step(running: &[Version], wanted: &Version) -> Result<(), String> {
    let minors = || running.iter().map(|version| (version.major, version.minor));
    let Some((oldest, newest)) = minors().min().zip(minors().max()) else { return Ok(()) };
    let (wanted, next) = ((wanted.major, wanted.minor), (oldest.0, oldest.1.saturating_add(1)));
    let name = |(major, minor): (u64, u64)| format!("v{major}.{minor}");
    if wanted > next {
        let (wanted, oldest, next) = (name(wanted), name(oldest), name(next));
        Err(format!(
            "going from {oldest} to {wanted} skips a minor version: bring every Machine to {next} first"
        ))
    } else if wanted < newest {
        let (wanted, newest) = (name(wanted), name(newest));
        Err(format!("Kubernetes cannot go back from {newest} to {wanted}: stay on {newest}"))
    } else {
        Ok(())
    }
}
