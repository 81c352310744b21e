//! A RolloutPlan's spec, checked and with its defaults.

use capstan_api::fleet::{RolloutPlanSpec, Wave};
use capstan_api::{IntOrPercent, ObjectMeta, SignedDuration};

use crate::parse::{Problem, Problems};

const DEFAULT_SETTLE: SignedDuration = SignedDuration::from_mins(1);

pub struct Settings<'a> {
    pub spec: &'a RolloutPlanSpec,
    pub settle: SignedDuration,
    /// One for each wave of the spec.
    pub(super) waves: Vec<WaveSettings<'a>>,
    /// The first thing that is wrong with the spec. Such a plan admits no Cluster to a change.
    pub problem: Option<Problem>,
}

pub(super) struct WaveSettings<'a> {
    pub name: &'a str,
    pub max_concurrent: IntOrPercent,
    pub max_failures: IntOrPercent,
    pub soak: SignedDuration,
    pub needs_approval: bool,
}

/// What is wrong with a plan. The webhook refuses one for which this is not empty.
pub fn problems(spec: &RolloutPlanSpec) -> Vec<Problem> {
    Settings::parse(spec).1
}

/// The position of the Cluster's wave.
pub fn wave_of(spec: &RolloutPlanSpec, cluster: &ObjectMeta) -> usize {
    let first = spec.waves.iter().position(|wave| wave.cluster_selector.matches(cluster.labels.as_ref()));
    first.unwrap_or(spec.waves.len().saturating_sub(1))
}

impl<'a> Settings<'a> {
    pub fn of(spec: &'a RolloutPlanSpec) -> Self {
        let (settings, problems) = Self::parse(spec);
        Self { problem: problems.into_iter().next(), ..settings }
    }

    /// A field that has a problem gets its default.
    fn parse(spec: &'a RolloutPlanSpec) -> (Self, Vec<Problem>) {
        let mut problems = Problems::default();
        let settle =
            spec.settle.as_ref().and_then(|it| problems.duration("spec.settle", it, SignedDuration::ZERO));
        let mut waves: Vec<WaveSettings<'a>> = Vec::new();
        for (index, wave) in spec.waves.iter().enumerate() {
            let path = |field: &str| format!("spec.waves[{index}].{field}");
            if waves.iter().any(|earlier| earlier.name == wave.name) {
                problems.add(&path("name"), "is also the name of an earlier wave");
            }
            problems.selector(&path("clusterSelector"), &wave.cluster_selector);
            match (wave.cluster_selector.is_empty(), index + 1 == spec.waves.len()) {
                (false, true) => problems.add(
                    &path("clusterSelector"),
                    "must be unset in the last wave, which takes all remaining Clusters",
                ),
                (true, false) => problems.add(
                    &path("clusterSelector"),
                    "is needed in every wave but the last, or no Cluster would be left for the later ones",
                ),
                _ => {}
            }
            waves.push(WaveSettings::parse(wave, path, &mut problems));
        }
        for (index, approval) in spec.approvals.iter().enumerate() {
            if waves.iter().all(|wave| wave.name != approval.wave) {
                problems.add(&format!("spec.approvals[{index}].wave"), "is not the name of a wave");
            }
        }
        let settings = Self { spec, settle: settle.unwrap_or(DEFAULT_SETTLE), waves, problem: None };
        (settings, problems.or(()).err().unwrap_or_default())
    }

    pub(super) fn is_approved(&self, wave: &WaveSettings<'_>, change: &str) -> bool {
        self.spec.approvals.iter().any(|approval| approval.wave == wave.name && approval.change == change)
    }
}

impl<'a> WaveSettings<'a> {
    fn parse(wave: &'a Wave, path: impl Fn(&str) -> String, problems: &mut Problems) -> Self {
        let max_concurrent =
            wave.max_concurrent.as_ref().and_then(|it| problems.count(&path("maxConcurrent"), it));
        if max_concurrent.is_some_and(IntOrPercent::is_zero) {
            problems.add(&path("maxConcurrent"), "must not be 0: to stop the plan, set spec.paused");
        }
        let max_failures = wave.max_failures.as_ref().and_then(|it| problems.count(&path("maxFailures"), it));
        let soak =
            wave.soak.as_ref().and_then(|it| problems.duration(&path("soak"), it, SignedDuration::ZERO));
        Self {
            name: &wave.name,
            max_concurrent: max_concurrent.unwrap_or(IntOrPercent::Count(1)),
            max_failures: max_failures.unwrap_or(IntOrPercent::Count(0)),
            soak: soak.unwrap_or_default(),
            needs_approval: wave.needs_approval,
        }
    }
}
