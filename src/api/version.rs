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

/// Whether what a kubelet or a provider reports is the version that a spec asks for. Vendors add suffixes, and often
/// not the same one in both places. So two suffixes differ only if they are alike but for their numbers, as `+rke2r1`
/// and `+rke2r2` are.
pub fn is_spelling_of(reported: &str, wanted: &str) -> bool {
    let (Ok(reported), Ok(wanted)) = (read(reported), read(wanted)) else { return reported == wanted };
    let ((release, suffix), (wanted_release, wanted_suffix)) = (split(&reported), split(&wanted));
    let words = |suffix: &str| suffix.replace(|character: char| character.is_ascii_digit(), "");
    release == wanted_release && (suffix == wanted_suffix || words(&suffix) != words(&wanted_suffix))
}

/// [`is_behind`], for a version that is reported.
pub fn lags(reported: &str, wanted: &str) -> Result<bool, String> {
    Ok(is_behind(&read(reported)?, &read(wanted)?) && !is_spelling_of(reported, wanted))
}

/// Kubernetes' own version, such as `1.35.0` or `1.35.0-rc.1`, and what a vendor has added.
fn split(version: &Version) -> (String, String) {
    let pre = version.pre.as_str();
    let rest = ["alpha.", "beta.", "rc."].iter().find_map(|stage| pre.strip_prefix(stage));
    let added =
        rest.map_or(pre, |rest| rest.trim_start_matches(|character: char| character.is_ascii_digit()));
    let stage = pre.strip_suffix(added).unwrap_or_default();
    (
        format!("{}.{}.{}-{stage}", version.major, version.minor, version.patch),
        format!("{added}+{}", version.build),
    )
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
