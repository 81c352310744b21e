//! Decides which Kubernetes version each unit gets in this reconcile. The control plane is upgraded first, one minor
//! release at a time, and the workers follow.
//!
//! A unit that is waiting for a new version gets no other change in the meantime. An edit that changes both the version
//! and something else therefore replaces the unit's Machines only once.

use std::collections::HashSet;

use capstan_api::names::annotation;
use capstan_api::topology::{Topology, WorkerGroup};
use capstan_api::version::{self, MAX_KUBELET_LAG, Version, is_behind};

/// The observed versions of a Cluster's units, and the settings that control its upgrade.
pub struct UpgradeState<'a> {
    /// The Cluster's `spec.topology.version`.
    pub target: &'a str,
    /// The class's `kubernetesVersions`.
    pub class_versions: &'a [String],
    /// The control plane's remaining steps, if a Runtime Extension has planned them.
    pub planned_steps: Option<Vec<String>>,
    /// Versions of the control plane that the workers must get, even if the version skew would let them skip.
    pub required_worker_stops: Vec<String>,
    /// `None` until the control plane exists.
    pub control_plane: Option<ControlPlaneState>,
    pub workers: Vec<WorkerGroupState>,
    /// How many MachineDeployments may upgrade at a time. The same limit applies separately to MachinePools.
    pub concurrency: usize,
    /// The key of a before-upgrade hook annotation on the Cluster, which keeps an upgrade from starting.
    pub hook: Option<&'a str>,
    /// Set if no unit may get another version. It has a reason for the TopologyReconciled condition, and a sentence.
    pub blocker: Option<(&'static str, String)>,
    /// Like `blocker`, but only the control plane is kept from its next version.
    pub control_plane_blocker: Option<(&'static str, String)>,
    /// Whether the user has turned off the version checks with an annotation.
    pub is_unchecked: bool,
}

#[derive(Clone)]
pub struct ControlPlaneState {
    /// The control plane's `spec.version`.
    pub version: String,
    /// The versions that the control plane's members run. Empty while it is being provisioned.
    pub running: Vec<String>,
    /// A sentence about the replicas that are not up to date or not ready. `None` if all of them are.
    pub shortfall: Option<String>,
}

impl ControlPlaneState {
    /// If no member runs `spec.version` yet, an upgrade starts from the newest version that a member runs. So a mistyped
    /// version can be corrected or reverted.
    pub fn upgrade_starts_from(&self) -> String {
        let newest = self.running.iter().filter_map(|it| version::parse_tolerant(it).ok()).max();
        match (newest, version::parse_tolerant(&self.version)) {
            (Some(newest), Ok(current)) if is_behind(&newest, &current) => format!("v{newest}"),
            _ => self.version.clone(),
        }
    }
}

/// The state of one MachineDeployment or MachinePool.
#[derive(Clone)]
pub struct WorkerGroupState {
    /// The group's name in messages.
    pub title: String,
    pub is_pool: bool,
    /// The version in the group's Machine template. `None` until the group exists.
    pub version: Option<String>,
    /// The versions of the group's Machines, including those that are still being provisioned.
    pub running: Vec<String>,
    pub is_upgrading: bool,
    /// Whether an annotation defers the group's upgrade. See [`deferred_groups`].
    pub is_deferred: bool,
}

/// The versions to set in this reconcile, and the steps that remain.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct UpgradePlan {
    /// The version to build the control plane with. `None` if the control plane must not be changed at all.
    pub control_plane: Option<String>,
    /// The same for each worker group, in the order of [`UpgradeState::workers`].
    pub workers: Vec<Option<String>>,
    /// The version that the control plane has, or gets in this reconcile.
    pub step: Option<String>,
    /// The versions that the control plane has yet to get, in order.
    pub control_plane_plan: Vec<String>,
    /// The versions that the workers have yet to get, in order.
    pub workers_plan: Vec<String>,
    /// Reasons for the TopologyReconciled condition, each with a line for its message. The most important comes first.
    pub notes: Vec<(&'static str, String)>,
}

pub const UPGRADING: &str = "ClusterUpgrading";
pub const HOOK_BLOCKING: &str = "LifecycleHookBlocking";

/// The names of the MachineDeployments, and of the MachinePools, whose upgrade is deferred by an annotation.
/// `hold-upgrade-sequence` also defers all later groups in the same list.
pub fn deferred_groups(topology: &Topology) -> (HashSet<&str>, HashSet<&str>) {
    fn among<'a>(groups: impl Iterator<Item = &'a WorkerGroup>) -> HashSet<&'a str> {
        let (mut deferred, mut is_sequence_held) = (HashSet::new(), false);
        for group in groups {
            let annotations = &group.part.metadata.annotations;
            is_sequence_held |= annotations.contains_key(annotation::HOLD_UPGRADE_SEQUENCE);
            if is_sequence_held || annotations.contains_key(annotation::DEFER_UPGRADE) {
                deferred.insert(group.name.as_str());
            }
        }
        deferred
    }
    let workers = &topology.workers;
    (
        among(workers.machine_deployments.iter().map(|entry| &entry.group)),
        among(workers.machine_pools.iter().map(|entry| &entry.group)),
    )
}

/// The upgrade steps after `from`, ending with `target`. Each minor release in between contributes the last version
/// that `class_versions` lists for it.
pub fn path(class_versions: &[String], from: &str, target: &str) -> Result<Vec<String>, String> {
    let (start, end) = (version::parse_tolerant(from)?, version::parse_tolerant(target)?);
    if start.major != end.major || end.minor < start.minor {
        return Err(format!("Kubernetes cannot go from {from} to {target}"));
    }
    let stop = |minor: u64| {
        let listed = class_versions
            .iter()
            .rfind(|text| version::parse(text).is_some_and(|it| (it.major, it.minor) == (end.major, minor)));
        listed.cloned().ok_or_else(|| {
            format!("Going from {from} to {target} skips v{}.{minor}, and the class's kubernetesVersions has none", end.major)
        })
    };
    let stops = (start.minor.saturating_add(1)..end.minor).map(stop);
    stops.chain((start != end).then(|| Ok(target.to_owned()))).collect()
}

impl UpgradeState<'_> {
    /// Whether any existing unit has yet to get the target version. Deferred groups do not count.
    pub fn is_upgrade_due(&self) -> bool {
        self.is_control_plane_due() || self.has_group_due(self.target)
    }

    /// The oldest version in a group's Machine template.
    pub fn oldest_workers_version(&self) -> Option<&str> {
        let versions = self.workers.iter().filter_map(|group| group.version.as_deref());
        versions.min_by_key(|text| version::parse_tolerant(text).ok())
    }

    /// The first group that has yet to finish its upgrade to `version`.
    pub fn group_short_of(&self, version: &str) -> Option<&WorkerGroupState> {
        let is_older =
            |own: &String| version::parse_tolerant(own).ok() < version::parse_tolerant(version).ok();
        self.workers.iter().find(|group| group.is_upgrading || group.version.as_ref().is_some_and(is_older))
    }

    /// A deferred group that keeps the control plane from reaching the target, because its kubelets would be too old.
    pub fn deferred_group_in_the_way(&self) -> Option<&WorkerGroupState> {
        let target = version::parse_tolerant(self.target).ok().filter(|_| self.is_control_plane_due())?;
        self.workers.iter().find(|group| group.is_deferred && would_exceed_skew(group, &target))
    }

    fn is_control_plane_due(&self) -> bool {
        self.control_plane.as_ref().is_some_and(|it| !is_same(&it.version, self.target))
    }

    fn has_group_due(&self, version: &str) -> bool {
        let is_due = |group: &WorkerGroupState| {
            group.version.as_ref().is_some_and(|current| !is_same(current, version))
        };
        self.workers.iter().any(|group| !group.is_deferred && is_due(group))
    }

    /// Fails if a version cannot be parsed, or if there is no upgrade path to the target.
    pub fn plan(&self) -> Result<UpgradePlan, String> {
        let mut upgrade = UpgradePlan::default();
        let Some(control_plane) = &self.control_plane else {
            upgrade.control_plane = Some(self.target.to_owned());
            self.plan_workers(self.target, true, &mut upgrade)?;
            return Ok(upgrade);
        };
        let current = version::parse_tolerant(&control_plane.version)?;
        let running: Vec<Version> =
            control_plane.running.iter().map(|it| version::parse_tolerant(it)).collect::<Result<_, _>>()?;
        let is_rolling = running.iter().any(|version| is_behind(version, &current));
        upgrade.control_plane_plan = self.control_plane_plan(control_plane, &current, &running)?;
        let mut version = control_plane.version.clone();
        let mut is_busy = is_rolling;
        upgrade.control_plane = Some(version.clone());
        if is_rolling {
            upgrade.notes.push((UPGRADING, format!("The control plane is upgrading to {version}")));
        }
        if let Some(next) = upgrade.control_plane_plan.first().cloned() {
            match self.control_plane_delay(&current, &running, &version::parse_tolerant(&next)?) {
                None => {
                    upgrade.control_plane_plan.remove(0);
                    upgrade.notes = vec![(UPGRADING, format!("The control plane is upgrading to {next}"))];
                    (version, is_busy) = (next.clone(), true);
                    upgrade.control_plane = Some(next);
                }
                Some((reason, cause)) => {
                    // A control plane that is being provisioned or rolled out still gets other changes, because it may
                    // need them to finish.
                    if !is_rolling && !running.is_empty() {
                        upgrade.control_plane = None;
                    }
                    upgrade
                        .notes
                        .push((reason, format!("The control plane's upgrade to {next} waits {cause}")));
                }
            }
        }
        self.plan_workers(&version, !is_busy, &mut upgrade)?;
        upgrade.step = Some(version);
        Ok(upgrade)
    }

    /// The versions that the control plane has yet to get.
    fn control_plane_plan(
        &self,
        control_plane: &ControlPlaneState,
        current: &Version,
        running: &[Version],
    ) -> Result<Vec<String>, String> {
        if version::parse_tolerant(self.target)? == *current {
            return Ok(Vec::new());
        }
        if let Some(steps) = &self.planned_steps {
            let taken = steps.iter().position(|step| is_same(step, &control_plane.version));
            return Ok(steps[taken.map_or(0, |position| position + 1)..].to_vec());
        }
        let start = control_plane.upgrade_starts_from();
        let mut plan = match path(self.class_versions, &start, self.target) {
            Err(_)
                if self.is_unchecked
                    || (running.is_empty() && version::parse_tolerant(self.target)? < *current) =>
            {
                Vec::new()
            }
            other => other?,
        };
        if plan.is_empty() {
            plan.push(self.target.to_owned());
        }
        plan.retain(|step| *step != control_plane.version);
        Ok(plan)
    }

    /// Why the control plane cannot go to `next` yet: a condition reason, and the end of a sentence after "waits".
    fn control_plane_delay(
        &self,
        current: &Version,
        running: &[Version],
        next: &Version,
    ) -> Option<(&'static str, String)> {
        let is_rolling = running.iter().any(|version| is_behind(version, current));
        let no_member_runs_current = running.iter().all(|version| is_behind(version, current));
        let is_new_minor = next.minor > current.minor;
        let is_planned = |step: &String| version::parse_tolerant(step).as_ref() == Ok(current);
        let is_current_planned = self.planned_steps.iter().flatten().any(is_planned);
        let upgrading = self.workers.iter().find(|group| group.is_upgrading).filter(|_| is_new_minor);
        let shortfall = self.control_plane.as_ref().and_then(|it| it.shortfall.as_ref());
        if let Some((reason, cause)) = self.blocker.as_ref().or(self.control_plane_blocker.as_ref()) {
            Some((reason, format!("for now. {cause}")))
        } else if no_member_runs_current && !is_new_minor && !is_current_planned {
            // This corrects a version that no member has started on, so it need not wait for that version's rollout.
            None
        } else if is_rolling || running.is_empty() {
            Some((UPGRADING, "until it runs its present version".to_owned()))
        } else if let Some(shortfall) = shortfall.filter(|_| is_new_minor) {
            Some((UPGRADING, format!("for now. {shortfall}")))
        } else if let Some(hook) = self.hook {
            Some((HOOK_BLOCKING, format!("while annotation {hook} is set")))
        } else {
            let required_stop = self
                .required_worker_stops
                .iter()
                .find(|stop| version::parse_tolerant(stop).as_ref() == Ok(current));
            let group = upgrading
                .or_else(|| self.workers.iter().find(|group| would_exceed_skew(group, next)))
                .or_else(|| self.group_short_of(required_stop?))?;
            Some((UPGRADING, format!("for {} to be upgraded", group.title)))
        }
    }

    /// Adds the workers' versions and notes to `upgrade`. `version` is the control plane's version, and `is_rolled_out`
    /// says whether the control plane has finished rolling out to it.
    fn plan_workers(
        &self,
        version: &str,
        is_rolled_out: bool,
        upgrade: &mut UpgradePlan,
    ) -> Result<(), String> {
        let stops: Vec<&str> =
            [version].into_iter().chain(upgrade.control_plane_plan.iter().map(String::as_str)).collect();
        // Whether the control plane has no further step to take.
        let is_last = stops.len() == 1;
        let mut plan = self.workers_plan(&stops)?;
        // Whether the workers' next version is the one that the control plane has reached.
        let is_workers_stop = is_rolled_out && plan.first().is_some_and(|stop| stop == version);
        let delay = self.workers_delay().filter(|_| is_workers_stop && self.has_group_due(version));
        if let Some((reason, cause)) = &delay {
            upgrade.notes.push((reason, format!("The workers' upgrade to {version} waits for now. {cause}")));
        }
        let may_upgrade_workers = is_workers_stop && delay.is_none();
        // A control plane may need workers to become ready. So unready replicas do not delay a new group, but a
        // `blocker` does.
        let is_blocked =
            self.blocker.as_ref().is_some_and(|(reason, _)| delay.is_some() || *reason == HOOK_BLOCKING);
        let can_create_groups = is_rolled_out && is_last && !is_blocked;
        let upgrading = || self.workers.iter().filter(|group| group.is_upgrading);
        let mut upgrading_pools = upgrading().filter(|group| group.is_pool).count();
        let mut upgrading_deployments = upgrading().filter(|group| !group.is_pool).count();
        let (mut pending, mut deferred) = (Vec::new(), Vec::new());
        for group in &self.workers {
            let title = &group.title;
            let upgrading_count =
                if group.is_pool { &mut upgrading_pools } else { &mut upgrading_deployments };
            let assigned = match group.version.as_deref() {
                None if can_create_groups => Some(version),
                None => {
                    pending.push((
                        UPGRADING,
                        format!("{title} will be created once the control plane is at {}", self.target),
                    ));
                    None
                }
                Some(current) if is_same(current, self.target) && is_last => Some(current),
                Some(_) if group.is_deferred => {
                    let reason = if group.is_pool {
                        "MachinePoolsUpgradeDeferred"
                    } else {
                        "MachineDeploymentsUpgradeDeferred"
                    };
                    deferred.push((reason, format!("The upgrade of {title} is deferred by an annotation")));
                    None
                }
                Some(current)
                    if may_upgrade_workers
                        && !is_same(current, version)
                        && (group.is_upgrading || *upgrading_count < self.concurrency) =>
                {
                    if !group.is_upgrading {
                        *upgrading_count += 1;
                    }
                    Some(version)
                }
                // Like the control plane, a group that is rolling out still gets other changes.
                Some(current) if group.is_upgrading && is_same(current, version) => Some(current),
                Some(_) => {
                    pending.push((UPGRADING, format!("{title} waits for its turn to upgrade")));
                    None
                }
            };
            let gets_new_version =
                group.version.is_some() && assigned.is_some() && assigned != group.version.as_deref();
            if (gets_new_version || group.is_upgrading)
                && let Some(to) = assigned.or(group.version.as_deref())
            {
                upgrade.notes.push((UPGRADING, format!("{title} is upgrading to {to}")));
            }
            upgrade.workers.push(assigned.map(str::to_owned));
        }
        let has_version = |(group, assigned): (&WorkerGroupState, &Option<String>)| {
            assigned.as_ref().or(group.version.as_ref()).is_none_or(|current| is_same(current, version))
        };
        if may_upgrade_workers && self.workers.iter().zip(&upgrade.workers).all(has_version) {
            plan.remove(0);
        }
        upgrade.workers_plan = plan;
        upgrade.notes.extend(pending.into_iter().chain(deferred));
        Ok(())
    }

    /// Why the workers must wait although no control plane member runs an older version: a reason and a sentence.
    fn workers_delay(&self) -> Option<(&'static str, String)> {
        let control_plane = self.control_plane.as_ref()?;
        let cause = if control_plane.running.is_empty() {
            Some("The control plane reports no version".to_owned())
        } else {
            control_plane.shortfall.clone()
        };
        self.blocker.clone().or(cause.map(|cause| (UPGRADING, cause)))
    }

    /// The versions that the workers must get, out of the control plane's `stops`. Workers skip a version unless the
    /// control plane's next step would exceed the kubelet version skew. They always end at the target.
    fn workers_plan(&self, stops: &[&str]) -> Result<Vec<String>, String> {
        let versions = self.workers.iter().filter_map(|group| group.version.as_deref());
        let versions: Vec<Version> = versions.map(version::parse_tolerant).collect::<Result<_, _>>()?;
        let Some(mut oldest) = versions.iter().map(|version| version.minor).min() else {
            return Ok(Vec::new());
        };
        let mut plan = Vec::new();
        for pair in stops.windows(2) {
            let stop = version::parse_tolerant(pair[0])?;
            let is_required = self.required_worker_stops.iter().any(|it| is_same(it, pair[0]))
                && versions.iter().any(|version| *version < stop);
            if is_required || version::parse_tolerant(pair[1])?.minor > oldest.saturating_add(MAX_KUBELET_LAG)
            {
                oldest = stop.minor;
                plan.push(pair[0].to_owned());
            }
        }
        let target = version::parse_tolerant(self.target)?;
        if versions.iter().any(|version| *version != target) {
            plan.push(self.target.to_owned());
        }
        Ok(plan)
    }
}

/// Whether two texts are the same version.
pub fn is_same(one: &str, other: &str) -> bool {
    version::parse_tolerant(one) == version::parse_tolerant(other)
}

/// Whether the group's kubelets would be too old for a control plane at `next`.
fn would_exceed_skew(group: &WorkerGroupState, next: &Version) -> bool {
    let versions =
        group.version.iter().chain(&group.running).filter_map(|text| version::parse_tolerant(text).ok());
    versions.into_iter().any(|current| next.minor > current.minor.saturating_add(MAX_KUBELET_LAG))
}
