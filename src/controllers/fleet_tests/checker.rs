//! The rules, stated without the code under test.

use std::collections::{BTreeMap, BTreeSet};

use capstan_api::names::annotation;
use capstan_api::{MachineSet, MetaExt, SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::machine_deployment::tests::world::{World, is_available};
use crate::machine_set::ranking;

const HOUR: i64 = 3600;
pub const SOAK: SignedDuration = SignedDuration::from_hours(2);
/// When Berlin's clocks go forward and back in 2027.
pub const CLOCK_CHANGES: [&str; 2] = ["2027-03-28T01:00:00Z", "2027-10-31T01:00:00Z"];
const FREEZES: [[&str; 2]; 2] =
    [["2027-03-29T03:00:00Z", "2027-03-30T02:00:00Z"], ["2027-11-01T03:00:00Z", "2027-11-02T02:00:00Z"]];

pub fn second(text: &str) -> i64 {
    text.parse::<Timestamp>().unwrap().as_second()
}

/// The window starts in the very hour that a clock change skips or repeats.
pub fn maintenance() -> Value {
    let freezes = FREEZES
        .iter()
        .zip(["a", "b"])
        .map(|([from, until], name)| json!({"name": name, "from": from, "until": until}));
    json!({
        "timeZone": "Europe/Berlin", "windows": [{"start": "02:30", "duration": "10h"}], "freezes": Vec::from_iter(freezes),
    })
}

/// Whether [`maintenance`] lets a change start.
pub fn is_open(now: Timestamp) -> bool {
    let (now, [spring, autumn]) = (now.as_second(), CLOCK_CHANGES.map(second));
    let midnight = now - now % (24 * HOUR);
    let start = match midnight + HOUR {
        one_o_clock if one_o_clock == spring => spring,
        one_o_clock if (spring..=autumn).contains(&one_o_clock) => midnight + HOUR / 2,
        _ => midnight + 3 * HOUR / 2,
    };
    let is_frozen =
        FREEZES.iter().any(|[from, until]| (second(from) - HOUR / 4..second(until)).contains(&now));
    (start..start + 10 * HOUR - HOUR / 4).contains(&now) && !is_frozen
}

/// The available Machines that their sets are not about to delete.
pub fn in_service(world: &World) -> BTreeSet<String> {
    let kept = |set: &MachineSet| {
        let machines = ranking::in_deletion_order(set, world.machines_of(set));
        let kept = machines.into_iter().rev().take(set.spec.desired_replicas()).filter(|it| is_available(it));
        Vec::from_iter(kept.map(|it| it.metadata.name().to_owned()))
    };
    world.sets.iter().flat_map(kept).collect()
}

pub fn desired(world: &World) -> usize {
    world.deployment.spec.set.desired_replicas()
}

fn replicas_of_template(world: &World) -> usize {
    let template = &world.deployment.spec.set.template.spec.infrastructure_ref;
    let sets = world.sets.iter().filter(|set| set.spec.template.spec.infrastructure_ref == *template);
    sets.map(|set| set.spec.desired_replicas()).sum()
}

/// Whether a reconcile has taken capacity away, or has added a Machine of the new template that scaling does not need.
pub fn starts_a_disruption(before: &World, after: &World) -> bool {
    let takes_capacity = in_service(after).len() < in_service(before).len().min(desired(before));
    let surges = replicas_of_template(after) > replicas_of_template(before)
        && after.sizes().iter().sum::<usize>() > desired(before);
    takes_capacity || surges
}

/// What rollouts and expiry have cost one group.
#[derive(Clone, Default)]
pub struct Disruptions {
    /// The Machines that were taken while they served.
    taken: BTreeSet<String>,
    /// How many of those have yet to go or to be made up for.
    pub count: usize,
    /// A removal may be the user's scale-down, until the group is next at its size.
    pub is_scaling: bool,
}

impl Disruptions {
    /// Returns whether the reconcile has taken a Machine.
    pub fn add(&mut self, before: &World, after: &World) -> bool {
        // A plan that was made before a scale-down may have raised a set after it.
        let has_surplus = before.sets.iter().any(|set| {
            let recorded = set.metadata.annotation(annotation::DESIRED_REPLICAS);
            recorded.is_some_and(|it| it.parse::<usize>().unwrap() > desired(before))
        });
        let taken = if self.is_scaling || has_surplus {
            BTreeSet::new()
        } else {
            &in_service(before) - &in_service(after)
        };
        self.count += taken.len();
        self.taken.extend(taken.iter().cloned());
        !taken.is_empty()
    }

    pub fn update(&mut self, world: &World) {
        self.taken.retain(|name| world.machines.iter().any(|it| it.metadata.name() == name));
        self.count =
            self.count.min(self.taken.len().max(desired(world).saturating_sub(in_service(world).len())));
        self.is_scaling &=
            world.sizes().iter().sum::<usize>() != desired(world) || world.machines.len() != desired(world);
    }
}

/// What one Cluster has been through.
#[derive(Clone, Default)]
pub struct History {
    /// When all its Machines had each revision, if they still have it.
    pub finished: BTreeMap<String, Timestamp>,
    /// The plan may go on without it: it is unavailable, or a failure of it was accepted.
    pub is_excused: bool,
}

/// Judges the admission of a Cluster to a revision that the fleet has never had. `earlier` has each earlier wave.
pub fn check_admission(revision: &str, earlier: &[Vec<&History>], now: Timestamp) -> Result<(), String> {
    for wave in earlier {
        let finished = Vec::from_iter(wave.iter().filter_map(|it| it.finished.get(revision)));
        if finished.is_empty() || wave.iter().any(|it| !it.is_excused && !it.finished.contains_key(revision))
        {
            return Err(format!("{revision} was admitted ahead of an earlier wave"));
        }
        let mut soaking = wave.iter().filter(|it| !it.is_excused).filter_map(|it| it.finished.get(revision));
        if soaking.any(|time| now < *time + SOAK) {
            return Err(format!("{revision} was admitted before the soak of an earlier wave had ended"));
        }
    }
    Ok(())
}
