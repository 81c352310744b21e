//! Combines the FleetPolicies that select one Cluster. The strictest setting of each kind applies.

use aws_lc_rs::digest::{SHA256, digest};
use capstan_api::fleet::{FleetPolicy, FleetPolicySpec, MachineAge};
use capstan_api::names::annotation;
use capstan_api::{IntOrPercent, LabelSelector, MetaExt, ObjectMeta, SignedDuration, Timestamp};

use crate::parse::{Problem, Problems};
use crate::schedule::{self, Schedule};
use crate::{Delay, reason};

const ONE_SECOND: SignedDuration = SignedDuration::from_secs(1);
/// A smaller age is surely a typing error, and would replace Machines without end.
const LEAST_AGE: SignedDuration = SignedDuration::from_hours(1);

/// The default is that of a Cluster which no policy selects.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// The FleetPolicies that select the Cluster.
    pub names: Vec<String>,
    pub progress_deadline: Option<SignedDuration>,
    pub is_deletion_protected: bool,
    /// Set if a policy that may select the Cluster cannot be read. The other fields may then be incomplete.
    pub unreadable: Option<String>,
    schedules: Vec<Schedule>,
    /// Each with the name of its policy.
    budgets: Vec<(String, IntOrPercent)>,
    ages: Vec<MaxAge>,
}

#[derive(Clone, Copy, Debug)]
struct MaxAge {
    max: SignedDuration,
    jitter: SignedDuration,
}

/// What is wrong with a policy. The webhook refuses one for which this is not empty.
pub fn problems(policy: &FleetPolicy) -> Vec<Problem> {
    Policy::parse(policy).err().unwrap_or_default()
}

/// Whether the policy is for a Cluster. `namespace` is needed only if the policy has a namespace selector.
///
/// An invalid selector matches, because a typing error must not lift a restriction.
pub fn selects(policy: &FleetPolicySpec, cluster: &ObjectMeta, namespace: Option<&ObjectMeta>) -> bool {
    let matches = |selector: &LabelSelector, object: Option<&ObjectMeta>| {
        selector.problem().is_some() || selector.matches(object.and_then(|it| it.labels.as_ref()))
    };
    matches(&policy.cluster_selector, Some(cluster)) && matches(&policy.namespace_selector, namespace)
}

/// The time in a Cluster's `open-until` annotation. `Some(Err(_))` if that is no time.
pub fn open_until(cluster: &ObjectMeta) -> Option<Result<Timestamp, jiff::Error>> {
    cluster.annotation(annotation::OPEN_UNTIL).map(str::parse)
}

impl Policy {
    pub fn combine<'a>(policies: impl IntoIterator<Item = &'a FleetPolicy>) -> Self {
        let mut all = Self::default();
        for policy in policies {
            let name = policy.metadata.name();
            all.names.push(name.to_owned());
            all.is_deletion_protected |= policy.spec.deletion_protection;
            match Self::parse(policy) {
                Ok(one) => {
                    all.schedules.extend(one.schedules);
                    all.budgets.extend(one.budgets);
                    all.ages.extend(one.ages);
                    all.progress_deadline =
                        all.progress_deadline.into_iter().chain(one.progress_deadline).min();
                }
                Err(problems) => {
                    let first = problems.first().map(Problem::to_string).unwrap_or_default();
                    all.unreadable.get_or_insert(format!("FleetPolicy {name} is invalid: {first}"));
                }
            }
        }
        all
    }

    /// For when it is not known which policies there are.
    pub fn unreadable(cause: String) -> Self {
        Self { unreadable: Some(cause), ..Self::default() }
    }

    fn parse(FleetPolicy { metadata, spec }: &FleetPolicy) -> Result<Self, Vec<Problem>> {
        let (name, mut problems, mut policy) = (metadata.name(), Problems::default(), Self::default());
        problems.selector("spec.namespaceSelector", &spec.namespace_selector);
        problems.selector("spec.clusterSelector", &spec.cluster_selector);
        policy.schedules.extend(spec.maintenance.iter().map(|it| Schedule::parse(name, it, &mut problems)));
        if let Some(budget) = &spec.budget {
            let limit = problems.count("spec.budget.maxDisrupted", &budget.max_disrupted);
            policy.budgets.extend(limit.map(|limit| (name.to_owned(), limit)));
        }
        policy.ages.extend(spec.machine_age.as_ref().and_then(|age| MaxAge::parse(age, &mut problems)));
        if let Some(deadline) = &spec.progress_deadline {
            policy.progress_deadline = problems.duration("spec.progressDeadline", deadline, ONE_SECOND);
        }
        problems.or(policy)
    }

    /// Returns the delay, unless a voluntary change may start in the Cluster at `now`. The time says when to ask again.
    pub fn check(&self, cluster: &ObjectMeta, now: Timestamp) -> (Option<Delay>, Option<Timestamp>) {
        if let Some(cause) = &self.unreadable {
            return (
                Some(Delay::new(reason::POLICY_UNREADABLE, format!("No rollout may run. {cause}"))),
                None,
            );
        }
        if let Some((name, _)) = self.budgets.iter().find(|(_, limit)| limit.is_zero()) {
            return (
                Some(Delay::new(reason::BUDGET, format!("The budget of FleetPolicy {name} is 0"))),
                None,
            );
        }
        match open_until(cluster) {
            Some(Ok(until)) if now < until => (None, Some(until)),
            _ => schedule::check(&self.schedules, now),
        }
    }

    pub fn has_budget(&self) -> bool {
        !self.budgets.is_empty()
    }

    /// How many of a Cluster's `desired` workers may be disrupted at once. `None` if there is no budget.
    pub fn max_disrupted(&self, desired: usize) -> Option<usize> {
        self.budgets.iter().map(|(_, limit)| limit.rounded_up(desired)).min()
    }

    pub fn has_max_age(&self) -> bool {
        !self.ages.is_empty()
    }

    /// When a Machine is due to be replaced. Its share of the jitter comes from its name, which survives a move.
    pub fn expiry(&self, machine: &str, node_created: Timestamp) -> Option<Timestamp> {
        let hash = digest(&SHA256, machine.as_bytes());
        let share = f64::from(u16::from_be_bytes(*hash.as_ref().first_chunk()?)) / f64::from(u16::MAX);
        let age = self.ages.iter().map(|age| (age.max - age.jitter.mul_f64(share)).as_secs()).min()?;
        node_created.checked_add(SignedDuration::from_secs(age)).ok()
    }
}

impl MaxAge {
    fn parse(age: &MachineAge, problems: &mut Problems) -> Option<Self> {
        const JITTER: &str = "spec.machineAge.jitter";
        let max = problems.duration("spec.machineAge.max", &age.max, LEAST_AGE)?;
        let jitter = match &age.jitter {
            Some(text) => problems.duration(JITTER, text, SignedDuration::ZERO)?,
            None => max / 10,
        };
        if jitter > max / 2 {
            problems
                .add(JITTER, "must not be more than half of max, or some new Machines would expire at once");
        }
        Some(Self { max, jitter })
    }
}
