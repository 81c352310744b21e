//! Which version each unit gets now: the control plane first, one minor release at a time, and then the workers.
//!
//! A unit that is due a new version gets no other change until then, so one edit replaces its Machines once.

use std::collections::HashSet;

use capstan_api::names::annotation;
use capstan_api::topology::{Topology, WorkerGroup};
use capstan_api::version::{self, MAX_KUBELET_LAG, Version, is_behind};

pub struct Situation<'a> {
    pub target: &'a str,
    /// The class's `kubernetesVersions`.
    pub offered: &'a [String],
    /// `None` until it exists.
    pub control_plane: Option<ControlPlane>,
    pub workers: Vec<Workers>,
    /// How many deployments upgrade at a time, and how many pools.
    pub concurrency: usize,
    /// An annotation that keeps an upgrade from starting.
    pub hook: Option<&'a str>,
    /// Why no unit may get another version: a reason for the TopologyReconciled condition, and a sentence.
    pub hold: Option<(&'static str, String)>,
    /// Whether the user has turned the checks on versions off.
    pub is_unchecked: bool,
}

#[derive(Clone)]
pub struct ControlPlane {
    pub version: String,
    /// None while it is being provisioned.
    pub running: Vec<String>,
    /// A sentence, unless its replicas are all up to date and ready.
    pub shortfall: Option<String>,
}

#[derive(Clone)]
pub struct Workers {
    pub title: String,
    pub is_pool: bool,
    /// `None` until the group exists.
    pub version: Option<String>,
    /// What its hosts run or are to run.
    pub running: Vec<String>,
    pub is_upgrading: bool,
    pub is_deferred: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Course {
    /// `None` for a unit that is to be left as it is.
    pub control_plane: Option<String>,
    pub workers: Vec<Option<String>>,
    /// The version that the control plane has, or gets now.
    pub step: Option<String>,
    /// The versions that are still to be handed out.
    pub control_plane_plan: Vec<String>,
    pub workers_plan: Vec<String>,
    /// A reason for the TopologyReconciled condition, and a line for its message. The first says most.
    pub notes: Vec<(&'static str, String)>,
}

pub const UPGRADING: &str = "ClusterUpgrading";
pub const HOOK_BLOCKING: &str = "LifecycleHookBlocking";

/// The names of the deployments, and of the pools, whose upgrade an annotation defers.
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

/// The versions after `from`, up to `target`: the latest that is offered of each minor release between them.
pub fn path(offered: &[String], from: &str, target: &str) -> Result<Vec<String>, String> {
    let (start, end) = (version::read(from)?, version::read(target)?);
    if start.major != end.major || end.minor < start.minor {
        return Err(format!("Kubernetes cannot go from {from} to {target}"));
    }
    let stop = |minor: u64| {
        let listed = offered
            .iter()
            .rfind(|text| version::parse(text).is_some_and(|it| (it.major, it.minor) == (end.major, minor)));
        listed.cloned().ok_or_else(|| {
            format!("Going from {from} to {target} skips v{}.{minor}, and the class's kubernetesVersions has none", end.major)
        })
    };
    let stops = (start.minor.saturating_add(1)..end.minor).map(stop);
    stops.chain((start != end).then(|| Ok(target.to_owned()))).collect()
}

impl Situation<'_> {
    /// Whether a unit that exists is yet to be given the target.
    pub fn is_upgrade_due(&self) -> bool {
        self.is_control_plane_due() || self.has_group_due(self.target)
    }

    /// A deferred group that would fall too far behind for the control plane to reach the target.
    pub fn deferred_group_in_the_way(&self) -> Option<&Workers> {
        let target = version::read(self.target).ok().filter(|_| self.is_control_plane_due())?;
        self.workers.iter().find(|group| group.is_deferred && would_lag(group, &target))
    }

    fn is_control_plane_due(&self) -> bool {
        self.control_plane.as_ref().is_some_and(|it| !is_same(&it.version, self.target))
    }

    fn has_group_due(&self, version: &str) -> bool {
        let is_due = |group: &Workers| group.version.as_ref().is_some_and(|own| !is_same(own, version));
        self.workers.iter().any(|group| !group.is_deferred && is_due(group))
    }

    pub fn course(&self) -> Result<Course, String> {
        let mut course = Course::default();
        let Some(control_plane) = &self.control_plane else {
            course.control_plane = Some(self.target.to_owned());
            self.steer_workers(self.target, true, &mut course)?;
            return Ok(course);
        };
        let current = version::read(&control_plane.version)?;
        let running: Vec<Version> =
            control_plane.running.iter().map(|it| version::read(it)).collect::<Result<_, _>>()?;
        let is_rolling = running.iter().any(|version| is_behind(version, &current));
        course.control_plane_plan = self.control_plane_plan(control_plane, &current, &running)?;
        let mut version = control_plane.version.clone();
        let mut is_busy = is_rolling;
        course.control_plane = Some(version.clone());
        if is_rolling {
            course.notes.push((UPGRADING, format!("The control plane is upgrading to {version}")));
        }
        if let Some(next) = course.control_plane_plan.first().cloned() {
            match self.obstacle(&current, &running, &version::read(&next)?) {
                None => {
                    course.control_plane_plan.remove(0);
                    course.notes = vec![(UPGRADING, format!("The control plane is upgrading to {next}"))];
                    (version, is_busy) = (next.clone(), true);
                    course.control_plane = Some(next);
                }
                Some((reason, cause)) => {
                    // One that is on its way takes changes, since they may be what it needs to get there.
                    course.control_plane.take_if(|_| !is_rolling && !running.is_empty());
                    course
                        .notes
                        .push((reason, format!("The control plane's upgrade to {next} waits {cause}")));
                }
            }
        }
        self.steer_workers(&version, !is_busy, &mut course)?;
        course.step = Some(version);
        Ok(course)
    }

    /// A version that no member has run is no commitment, so a mistyped one can be corrected or taken back.
    fn control_plane_plan(
        &self,
        control_plane: &ControlPlane,
        current: &Version,
        running: &[Version],
    ) -> Result<Vec<String>, String> {
        if version::read(self.target)? == *current {
            return Ok(Vec::new());
        }
        let newest = running.iter().max().filter(|newest| is_behind(newest, current));
        let start = newest.map_or_else(|| control_plane.version.clone(), |newest| format!("v{newest}"));
        let mut plan = match path(self.offered, &start, self.target) {
            Err(_) if self.is_unchecked || (running.is_empty() && version::read(self.target)? < *current) => {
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

    fn obstacle(
        &self,
        current: &Version,
        running: &[Version],
        next: &Version,
    ) -> Option<(&'static str, String)> {
        let is_rolling = running.iter().any(|version| is_behind(version, current));
        let is_untried = running.iter().all(|version| is_behind(version, current));
        let is_new_minor = next.minor > current.minor;
        let upgrading = self.workers.iter().find(|group| group.is_upgrading).filter(|_| is_new_minor);
        let shortfall = self.control_plane.as_ref().and_then(|it| it.shortfall.as_ref());
        if let Some((reason, cause)) = &self.hold {
            Some((reason, format!("for now. {cause}")))
        } else if is_untried && !is_new_minor {
            None
        } else if is_rolling || running.is_empty() {
            Some((UPGRADING, "until it runs its present version".to_owned()))
        } else if let Some(shortfall) = shortfall.filter(|_| is_new_minor) {
            Some((UPGRADING, format!("for now. {shortfall}")))
        } else if let Some(hook) = self.hook {
            Some((HOOK_BLOCKING, format!("for annotation {hook} to be removed")))
        } else {
            let group = upgrading.or_else(|| self.workers.iter().find(|group| would_lag(group, next)))?;
            Some((UPGRADING, format!("for {} to be upgraded", group.title)))
        }
    }

    /// `version` is the control plane's, and `is_there` whether it has got there.
    fn steer_workers(&self, version: &str, is_there: bool, course: &mut Course) -> Result<(), String> {
        let stops: Vec<&str> =
            [version].into_iter().chain(course.control_plane_plan.iter().map(String::as_str)).collect();
        let is_last = stops.len() == 1;
        let mut plan = self.workers_plan(&stops)?;
        let is_workers_stop = is_there && plan.first().is_some_and(|stop| stop == version);
        let delay = self.workers_delay().filter(|_| is_workers_stop && self.has_group_due(version));
        if let Some((reason, cause)) = &delay {
            course.notes.push((reason, format!("The workers' upgrade to {version} waits for now. {cause}")));
        }
        let is_workers_turn = is_workers_stop && delay.is_none();
        // A control plane may need workers to become ready, so only a hold keeps a new group back.
        let takes_new_groups = is_there && is_last && (delay.is_none() || self.hold.is_none());
        let mut busy = [false, true]
            .map(|is_pool| self.workers.iter().filter(|it| it.is_pool == is_pool && it.is_upgrading).count());
        let (mut pending, mut deferred) = (Vec::new(), Vec::new());
        for group in &self.workers {
            let (title, busy) = (&group.title, &mut busy[usize::from(group.is_pool)]);
            let given = match group.version.as_deref() {
                None if takes_new_groups => Some(version),
                None => {
                    pending.push((
                        UPGRADING,
                        format!("{title} is made once the control plane is at {}", self.target),
                    ));
                    None
                }
                Some(own) if is_same(own, self.target) && is_last => Some(own),
                Some(_) if group.is_deferred => {
                    let reason = if group.is_pool {
                        "MachinePoolsUpgradeDeferred"
                    } else {
                        "MachineDeploymentsUpgradeDeferred"
                    };
                    deferred.push((reason, format!("The upgrade of {title} is deferred by an annotation")));
                    None
                }
                Some(own)
                    if is_workers_turn
                        && !is_same(own, version)
                        && (group.is_upgrading || *busy < self.concurrency) =>
                {
                    *busy += usize::from(!group.is_upgrading);
                    Some(version)
                }
                // As with the control plane, one that is on its way takes changes.
                Some(own) if group.is_upgrading && is_same(own, version) => Some(own),
                Some(_) => {
                    pending.push((UPGRADING, format!("{title} waits for its turn")));
                    None
                }
            };
            let is_moving = group.version.is_some() && given.is_some() && given != group.version.as_deref();
            if let Some(to) = given.or(group.version.as_deref()).filter(|_| is_moving || group.is_upgrading) {
                course.notes.push((UPGRADING, format!("{title} is upgrading to {to}")));
            }
            course.workers.push(given.map(str::to_owned));
        }
        let is_handed_out = |(group, given): (&Workers, &Option<String>)| {
            given.as_ref().or(group.version.as_ref()).is_none_or(|own| is_same(own, version))
        };
        if is_workers_turn && self.workers.iter().zip(&course.workers).all(is_handed_out) {
            plan.remove(0);
        }
        course.workers_plan = plan;
        course.notes.extend(pending.into_iter().chain(deferred));
        Ok(())
    }

    /// What keeps the workers from following a control plane that has no member of an older version.
    fn workers_delay(&self) -> Option<(&'static str, String)> {
        let control_plane = self.control_plane.as_ref()?;
        let cause = match control_plane.running.is_empty() {
            true => Some("The control plane reports no version".to_owned()),
            false => control_plane.shortfall.clone(),
        };
        self.hold.clone().or(cause.map(|cause| (UPGRADING, cause)))
    }

    /// Workers stop only where the next step would leave them too far behind, and at the end.
    fn workers_plan(&self, stops: &[&str]) -> Result<Vec<String>, String> {
        let versions = self.workers.iter().filter_map(|group| group.version.as_deref());
        let versions: Vec<Version> = versions.map(version::read).collect::<Result<_, _>>()?;
        let Some(mut oldest) = versions.iter().map(|version| version.minor).min() else {
            return Ok(Vec::new());
        };
        let mut plan = Vec::new();
        for pair in stops.windows(2) {
            if version::read(pair[1])?.minor > oldest.saturating_add(MAX_KUBELET_LAG) {
                oldest = version::read(pair[0])?.minor;
                plan.push(pair[0].to_owned());
            }
        }
        let target = version::read(self.target)?;
        plan.extend(versions.iter().any(|version| *version != target).then(|| self.target.to_owned()));
        Ok(plan)
    }
}

pub fn is_same(one: &str, other: &str) -> bool {
    version::read(one) == version::read(other)
}

fn would_lag(group: &Workers, next: &Version) -> bool {
    let versions = group.version.iter().chain(&group.running).filter_map(|text| version::read(text).ok());
    versions.into_iter().any(|own| next.minor > own.minor.saturating_add(MAX_KUBELET_LAG))
}
