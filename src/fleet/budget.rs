//! Shares a Cluster's disruption budget among its MachineDeployments, by granting them single Machines.
//!
//! Two deployments could both see the same free share. So one controller stores each grant in the ClusterRecord, and a
//! deployment removes only what it has been granted. A grant is never taken back while its deployment may be acting on
//! it, and lasts until the deployment has its Available Machines again. So a bad image costs one budget, and no more.

use capstan_api::Timestamp;
use capstan_api::fleet::{Grant, GrantReason};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkerState {
    /// It has no Node yet.
    Starting,
    Available,
    /// It has a Node, and is not Available.
    Unavailable,
    /// It is being deleted or updated in place, or its set has been told to give it up.
    Leaving,
}

#[derive(Clone, Debug)]
pub struct Worker {
    pub name: String,
    pub state: WorkerState,
    pub is_outdated: bool,
    /// When it passed its maximum age, if it has.
    pub expired_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It will use what it is granted.
    Active,
    /// It is paused or blocked, so what it has not used yet can go to another.
    Idle,
    /// It has yet to report on its latest spec, and may still be acting on an earlier one.
    Unknown,
}

#[derive(Clone, Debug)]
pub struct Deployment {
    pub name: String,
    pub desired: usize,
    /// How many Machines its own bounds let it replace at once. More grants would only keep others waiting.
    pub max_in_flight: usize,
    pub activity: Activity,
    /// In the order in which a rollout removes them.
    pub workers: Vec<Worker>,
}

pub struct Snapshot<'a> {
    /// In order of name.
    pub deployments: &'a [Deployment],
    /// How many workers outside `deployments` are unavailable or leaving.
    pub others_disrupted: usize,
    /// `None` if there is no budget. Rollouts then need no grants, and only expiry does.
    pub max_disrupted: Option<usize>,
    /// False outside a window, and while the cluster cannot be reached.
    pub may_grant: bool,
}

/// Returns the grants as they should be. `last_granted` moves on to the last deployment that got a share of the budget,
/// so that the deployments take turns.
pub fn grants(snapshot: &Snapshot<'_>, previous: &[Grant], last_granted: &mut Option<String>) -> Vec<Grant> {
    let has_budget = snapshot.max_disrupted.is_some();
    let mut shares =
        Vec::from_iter(snapshot.deployments.iter().map(|it| Share::carried_over(it, previous, has_budget)));
    let mut active = Vec::from_iter(shares.iter_mut());
    let used = snapshot.others_disrupted + active.iter().map(|share| share.disrupted()).sum::<usize>();
    let mut free = snapshot.max_disrupted.map_or(usize::MAX, |limit| limit.saturating_sub(used));

    active.retain(|share| snapshot.may_grant && share.deployment.activity == Activity::Active);
    let first = active.iter().position(|share| Some(&share.deployment.name) > last_granted.as_ref());
    active.rotate_left(first.unwrap_or_default());
    if has_budget {
        active.iter_mut().for_each(|share| share.grant_unavailable());
    }
    while !active.is_empty() {
        active.retain_mut(|share| {
            let is_granted = free > 0 && ((has_budget && share.grant_rollout()) || share.grant_expiry());
            if is_granted {
                free -= 1;
                *last_granted = Some(share.deployment.name.clone());
            }
            is_granted
        });
    }
    let mut all =
        Vec::from_iter(shares.into_iter().flat_map(|share| share.current.into_iter().chain(share.finished)));
    all.sort_by(|a, b| a.machine.cmp(&b.machine));
    all
}

/// The grants of one deployment.
struct Share<'a> {
    deployment: &'a Deployment,
    /// Those whose Machine has yet to be removed or updated.
    current: Vec<Grant>,
    /// Those whose Machine is done with, and whose replacement is not Available yet.
    finished: Vec<Grant>,
}

impl<'a> Share<'a> {
    fn carried_over(deployment: &'a Deployment, previous: &[Grant], has_budget: bool) -> Self {
        let mut share = Self { deployment, current: Vec::new(), finished: Vec::new() };
        let own = previous.iter().filter(|grant| grant.deployment.as_ref() == Some(&deployment.name));
        let mut unused_for_rollout = 0;
        for grant in own.filter(|grant| has_budget || grant.reason == GrantReason::Expiry) {
            let Some(worker) = share.worker(&grant.machine) else {
                share.finished.push(grant.clone());
                continue;
            };
            let is_due = match grant.reason {
                GrantReason::Rollout => worker.is_outdated,
                GrantReason::Unavailable => worker.is_outdated && worker.state != WorkerState::Available,
                GrantReason::Expiry => worker.expired_at.is_some() && !share.is_rolling_out(),
            };
            match deployment.activity {
                _ if worker.state == WorkerState::Leaving => share.current.push(grant.clone()),
                Activity::Unknown => share.current.push(grant.clone()),
                _ if !is_due => share.finished.push(grant.clone()),
                Activity::Idle => {}
                _ if grant.reason == GrantReason::Rollout && worker.state == WorkerState::Available => {
                    unused_for_rollout += 1;
                }
                Activity::Active => share.current.push(grant.clone()),
            }
        }
        // A set can remove its Machines only in its own order, and that changes with their health.
        for _ in 0..unused_for_rollout {
            share.grant(share.next_outdated(), GrantReason::Rollout);
        }
        // A Machine that leaves for another reason, such as remediation, makes up for none that the rollout has taken.
        let accounted_for = share.count(WorkerState::Available) + share.granted_in(WorkerState::Leaving);
        share.finished.truncate(deployment.desired.saturating_sub(accounted_for));
        share
    }

    fn worker(&self, name: &str) -> Option<&'a Worker> {
        self.deployment.workers.iter().find(|worker| worker.name == name)
    }

    fn count(&self, state: WorkerState) -> usize {
        self.deployment.workers.iter().filter(|worker| worker.state == state).count()
    }

    fn is_granted(&self, worker: &Worker) -> bool {
        self.current.iter().chain(&self.finished).any(|grant| grant.machine == worker.name)
    }

    fn is_rolling_out(&self) -> bool {
        self.deployment.workers.iter().any(|worker| worker.is_outdated)
    }

    /// How many Available Machines the deployment lacks, apart from those that are still leaving.
    fn shortfall(&self) -> usize {
        self.deployment
            .desired
            .saturating_sub(self.count(WorkerState::Available) + self.count(WorkerState::Leaving))
    }

    /// The replacements that have no Node yet. Once one has a Node, it counts as unavailable instead.
    fn missing_replacements(&self) -> usize {
        self.finished.len().min(self.shortfall().saturating_sub(self.count(WorkerState::Unavailable)))
    }

    fn granted_in(&self, state: WorkerState) -> usize {
        self.current.iter().filter(|it| self.worker(&it.machine).is_some_and(|it| it.state == state)).count()
    }

    /// How much of the budget the deployment takes. Each Machine counts once.
    fn disrupted(&self) -> usize {
        self.count(WorkerState::Leaving)
            + self.count(WorkerState::Unavailable)
            + self.granted_in(WorkerState::Available)
            + self.missing_replacements()
    }

    fn next_outdated(&self) -> Option<&'a Worker> {
        let mut workers = self.deployment.workers.iter();
        workers.find(|it| {
            it.is_outdated
                && it.state == WorkerState::Available
                && self.current.iter().all(|grant| grant.machine != it.name)
        })
    }

    /// Returns whether there was a worker to grant.
    fn grant(&mut self, worker: Option<&Worker>, reason: GrantReason) -> bool {
        let Some(worker) = worker else { return false };
        self.finished.retain(|grant| grant.machine != worker.name);
        let deployment = Some(self.deployment.name.clone());
        self.current.push(Grant { machine: worker.name.clone(), deployment, reason });
        true
    }

    /// A broken deployment uses up the budget by itself, and must still be able to roll to its fix. Any one grant lets it
    /// replace all of its unavailable Machines.
    fn grant_unavailable(&mut self) {
        let is_broken = |it: &&Worker| {
            it.is_outdated
                && matches!(it.state, WorkerState::Unavailable | WorkerState::Starting)
                && !self.is_granted(it)
        };
        if self.current.is_empty() {
            let broken = self.deployment.workers.iter().find(is_broken);
            self.grant(broken, GrantReason::Unavailable);
        }
    }

    fn grant_rollout(&mut self) -> bool {
        let in_flight = self.granted_in(WorkerState::Available)
            + self.granted_in(WorkerState::Leaving)
            + self.missing_replacements();
        in_flight < self.deployment.max_in_flight && self.grant(self.next_outdated(), GrantReason::Rollout)
    }

    /// One Machine expires at a time, the oldest first, and only in a deployment that is whole and at rest.
    fn grant_expiry(&mut self) -> bool {
        let Deployment { workers, desired, .. } = self.deployment;
        let is_at_rest = self.current.is_empty()
            && !self.is_rolling_out()
            && workers.len() == *desired
            && self.count(WorkerState::Available) == *desired;
        let oldest = workers.iter().filter(|it| it.expired_at.is_some()).min_by_key(|it| it.expired_at);
        is_at_rest && self.grant(oldest, GrantReason::Expiry)
    }
}
