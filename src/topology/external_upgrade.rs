//! Checks the steps that a GenerateUpgradePlan handler gives. A wrong step would break a cluster, so none is trusted.

use capstan_api::version::{self, MAX_KUBELET_LAG, Version};
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GeneratedPlan {
    control_plane_upgrades: Option<Vec<Step>>,
    workers_upgrades: Option<Vec<Step>>,
}

#[derive(Deserialize)]
struct Step {
    version: String,
}

/// The versions that an upgrade starts from and ends at.
#[derive(Hash)]
pub struct Span<'a> {
    pub control_plane: &'a str,
    /// `None` if there are no workers.
    pub workers: Option<&'a str>,
    pub target: &'a str,
}

impl GeneratedPlan {
    /// The control plane's steps, and the workers' steps. If the latter are empty, the caller chooses them.
    pub fn checked(&self, span: &Span<'_>) -> Result<(Vec<String>, Vec<String>), String> {
        let texts = |steps: &Option<Vec<Step>>| {
            Vec::from_iter(steps.iter().flatten().map(|step| step.version.clone()))
        };
        let (control_plane, workers) = (texts(&self.control_plane_upgrades), texts(&self.workers_upgrades));
        let (start, target) =
            (version::parse_tolerant(span.control_plane)?, version::parse_tolerant(span.target)?);
        let stops = check_steps("controlPlaneUpgrades", &control_plane, &start, &target, 1)?;
        let Some(oldest) = span.workers.filter(|_| !workers.is_empty()) else {
            return Ok((control_plane, Vec::new()));
        };
        let worker_stops = check_steps(
            "workersUpgrades",
            &workers,
            &version::parse_tolerant(oldest)?,
            &target,
            MAX_KUBELET_LAG,
        )?;
        match worker_stops.iter().find(|stop| **stop != start && !stops.contains(stop)) {
            Some(stop) => {
                Err(format!("workersUpgrades has v{stop}, at which the control plane does not stop"))
            }
            None => Ok((control_plane, workers)),
        }
    }
}

/// The steps must rise by at most `max_minors` each, and end at the target.
fn check_steps(
    list: &str,
    steps: &[String],
    start: &Version,
    target: &Version,
    max_minors: u64,
) -> Result<Vec<Version>, String> {
    let mut versions: Vec<Version> = Vec::new();
    for text in steps {
        let step = version::parse(text).filter(|_| text.starts_with('v'));
        let step =
            step.ok_or_else(|| format!("{list} has an entry that is not a version such as v1.34.3"))?;
        let previous = versions.last().unwrap_or(start);
        if step == *previous || version::is_behind(&step, previous) {
            return Err(format!("{list} does not rise from v{previous} to v{step}"));
        } else if step.major != previous.major || step.minor > previous.minor.saturating_add(max_minors) {
            return Err(format!("{list} skips too far, from v{previous} to v{step}"));
        }
        versions.push(step);
    }
    if versions.last().unwrap_or(start) != target {
        return Err(format!("{list} does not end at v{target}"));
    }
    Ok(versions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_must_rise_skip_nothing_and_end_at_the_target() {
        let span = Span { control_plane: "v1.32.0", workers: Some("v1.30.0"), target: "v1.34.1" };
        for (control_plane, workers, problem) in [
            ("v1.33.0 v1.33.5 v1.34.1", "", None),
            ("v1.33.0 v1.34.1", "v1.32.0 v1.34.1", None),
            ("", "", Some("does not end")),
            ("v1.34.1", "", Some("skips")),
            ("v1.33.5 v1.33.0 v1.34.1", "", Some("does not rise")),
            ("v1.33.0 v1.34.1 v1.35.0", "", Some("does not end")),
            ("latest v1.34.1", "", Some("not a version")),
            ("v1.33.0 v1.34.1", "v1.34.1", Some("workersUpgrades skips")),
            ("v1.33.0 v1.34.1", "v1.33.2 v1.34.1", Some("does not stop")),
            ("v1.33.0 v1.34.1", "v1.33.0", Some("workersUpgrades does not end")),
        ] {
            let steps = |list: &str| {
                Some(list.split_whitespace().map(|it| Step { version: it.to_owned() }).collect())
            };
            let plan = GeneratedPlan {
                control_plane_upgrades: steps(control_plane),
                workers_upgrades: steps(workers),
            };
            let found = plan.checked(&span).err();
            assert_eq!(found.is_some(), problem.is_some(), "{control_plane}; {workers}: {found:?}");
            assert!(
                found.unwrap_or_default().contains(problem.unwrap_or_default()),
                "{control_plane}; {workers}"
            );
        }
    }
}
