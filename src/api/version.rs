//! Parses and compares Kubernetes versions.

pub use semver::Version;

/// How many minor versions a kubelet may be behind its API server.
pub const MAX_KUBELET_LAG: u64 = 3;

/// Reads a semantic version, with or without its `v`.
pub fn parse(text: &str) -> Option<Version> {
    text.strip_prefix('v').unwrap_or(text).parse().ok()
}

/// Like [`parse`], but also accepts a version with no patch number, as hosted control planes often report.
pub fn parse_tolerant(text: &str) -> Result<Version, String> {
    parse(text).or_else(|| parse(&format!("{text}.0"))).ok_or_else(|| format!("{text:?} is not a version"))
}

/// Whether `running` is older than `desired`. Build metadata counts only if both have it, because distributions number
/// their builds there but do not all report the number back.
pub fn is_behind(running: &Version, desired: &Version) -> bool {
    let has_builds = !running.build.is_empty() && !desired.build.is_empty();
    (if has_builds { running.cmp(desired) } else { running.cmp_precedence(desired) }).is_lt()
}

/// Whether the version that a kubelet or a provider reports is the one that a spec asks for.
///
/// Vendors add suffixes, and often not the same one in both places. So suffixes are ignored, unless they differ only in
/// their numbers, as `+rke2r1` and `+rke2r2` do.
pub fn reported_matches(reported: &str, desired: &str) -> bool {
    let (Ok(reported), Ok(desired)) = (parse_tolerant(reported), parse_tolerant(desired)) else {
        return reported == desired;
    };
    let ((release, suffix), (desired_release, desired_suffix)) =
        (split_vendor_suffix(&reported), split_vendor_suffix(&desired));
    let without_digits = |suffix: &str| suffix.replace(|character: char| character.is_ascii_digit(), "");
    release == desired_release
        && (suffix == desired_suffix || without_digits(&suffix) != without_digits(&desired_suffix))
}

/// Whether a reported version is older than `desired`, ignoring the vendor suffixes that [`reported_matches`] ignores.
pub fn reported_is_behind(reported: &str, desired: &str) -> Result<bool, String> {
    Ok(is_behind(&parse_tolerant(reported)?, &parse_tolerant(desired)?)
        && !reported_matches(reported, desired))
}

/// Splits a version into two strings to compare: Kubernetes' own release, such as 1.35.0 or 1.35.0-rc.1, and the
/// vendor's suffix.
fn split_vendor_suffix(version: &Version) -> (String, String) {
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

/// The version as a spec has it, with a leading `v`, such as `v1.34.3`.
pub fn normalized(text: &str) -> Option<String> {
    parse(text).map(|version| format!("v{version}"))
}

/// Checks that a control plane whose Machines are at the `running` versions may go to `desired`. It may not skip a
/// minor version, or go back to an earlier one.
pub fn check_upgrade(running: &[Version], desired: &Version) -> Result<(), String> {
    let minors = || running.iter().map(|version| (version.major, version.minor));
    let Some((oldest, newest)) = minors().min().zip(minors().max()) else { return Ok(()) };
    let (desired, next) = ((desired.major, desired.minor), (oldest.0, oldest.1.saturating_add(1)));
    let name = |(major, minor): (u64, u64)| format!("v{major}.{minor}");
    if desired > next {
        let (desired, oldest, next) = (name(desired), name(oldest), name(next));
        Err(format!(
            "going from {oldest} to {desired} skips a minor version: bring every Machine to {next} first"
        ))
    } else if desired < newest {
        let (desired, newest) = (name(desired), name(newest));
        Err(format!("Kubernetes cannot go back from {newest} to {desired}: stay on {newest}"))
    } else {
        Ok(())
    }
}
