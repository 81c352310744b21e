//! Random rollouts, with the two controllers' steps in any order and a crash after any write.

use std::ops::Range;

use capstan_api::conditions::ConditionStatus;
use capstan_api::names::annotation;
use capstan_api::{Machine, MetaExt};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::world::{World, is_available, on_delete, rolling_update, template};
use crate::machine_set::ranking;

/// Machines of the template "broken" never become available.
const TEMPLATES: [&str; 4] = ["a", "b", "c", "broken"];

#[derive(Clone, Copy)]
enum Amount {
    Count(usize),
    Percent(usize),
}

#[derive(Clone, Copy)]
enum Strategy {
    Rolling(Amount, Amount),
    OnDelete,
}

impl Strategy {
    fn pick(random: &mut StdRng) -> Self {
        let mut amount = || {
            if random.random_bool(0.6) {
                Amount::Count(random.random_range(0..4))
            } else {
                Amount::Percent(*[0, 5, 25, 35, 50, 100].choose(random).unwrap())
            }
        };
        match (amount(), amount()) {
            (Amount::Count(0) | Amount::Percent(0), Amount::Count(0) | Amount::Percent(0)) => Self::OnDelete,
            (surge, unavailable) => Self::Rolling(surge, unavailable),
        }
    }

    fn spec(self) -> Value {
        let written = |amount| match amount {
            Amount::Count(count) => json!(count),
            Amount::Percent(percent) => json!(format!("{percent}%")),
        };
        match self {
            Self::Rolling(surge, unavailable) => rolling_update(written(surge), written(unavailable)),
            Self::OnDelete => on_delete(),
        }
    }

    /// The fewest available Machines and the most Machines, by Kubernetes' rules for a Deployment.
    fn bounds(self, desired: usize) -> (usize, usize) {
        let Self::Rolling(surge, unavailable) = self else { return (desired, desired) };
        let of = |amount, rounding: usize| match amount {
            Amount::Count(count) => count,
            Amount::Percent(percent) => (desired * percent + rounding) / 100,
        };
        let (surge, unavailable) = (of(surge, 99), of(unavailable, 0));
        (desired.saturating_sub(if surge + unavailable == 0 { 1 } else { unavailable }), desired + surge)
    }
}

/// What the sets' replicas commit the deployment to.
struct Outlook {
    /// The most Machines that there can be.
    room: usize,
    /// The available Machines that the sets keep.
    available: usize,
    /// Those of `available` that have no `delete-machine` annotation.
    unmarked: usize,
}

struct History {
    world: World,
    strategy: Strategy,
    random: StdRng,
}

impl History {
    fn new(seed: u64) -> Self {
        println!("seed {seed}");
        let mut random = StdRng::seed_from_u64(seed);
        let strategy = Strategy::pick(&mut random);
        Self { world: World::running(random.random_range(0..9), strategy.spec()), strategy, random }
    }

    fn bounds(&self) -> (usize, usize) {
        self.strategy.bounds(self.world.deployment.spec.set.desired_replicas())
    }

    fn outlook(&self) -> Outlook {
        let (mut room, mut staying) = (0, Vec::<&Machine>::new());
        for set in &self.world.sets {
            let machines = ranking::in_deletion_order(set, self.world.machines_of(set));
            room += machines.len().max(set.spec.desired_replicas());
            let kept = machines.into_iter().rev().take(set.spec.desired_replicas());
            staying.extend(kept.filter(|machine| is_available(machine)));
        }
        let unmarked =
            staying.iter().filter(|kept| kept.metadata.annotation(annotation::DELETE_MACHINE).is_none());
        Outlook { room, available: staying.len(), unmarked: unmarked.count() }
    }

    /// Edits and failures can put a deployment out of bounds, but none of its own writes may take it further out.
    fn reconcile(&mut self) {
        let (plan, (floor, ceiling)) = (self.world.plan(), self.bounds());
        for write in plan.writes() {
            let unmarked_before = self.outlook().unmarked;
            let replicas_before: usize = self.world.sizes().iter().sum();
            self.world.carry_out(write);
            let Outlook { room, available, unmarked } = self.outlook();
            let is_raise = self.world.sizes().iter().sum::<usize>() > replicas_before;
            assert!(!is_raise || room <= ceiling, "{write} makes room for {room}, over {ceiling}");
            assert!(
                unmarked >= unmarked_before || available >= floor,
                "{write} leaves {available}, under {floor}"
            );
            if self.random.random_bool(0.15) {
                return;
            }
        }
        self.world.deployment = plan.object;
    }

    fn pick(&mut self, count: usize) -> Option<usize> {
        (count > 0).then(|| self.random.random_range(0..count))
    }

    /// Takes one random step of either controller, or of a Machine's lifecycle.
    fn work(&mut self) {
        let (set, machine) = (self.pick(self.world.sets.len()), self.pick(self.world.machines.len()));
        match (self.random.random_range(0..8), set, machine) {
            (0..=3, Some(at), _) => {
                self.world.step_set(at);
                self.world.sets[at].status.counts.available_replicas = Some(self.random.random_range(0..20));
            }
            (4 | 5, _, Some(at)) => match &self.world.machines[at] {
                machine if machine.metadata.is_deleting() => _ = self.world.machines.remove(at),
                machine if !machine.status.conditions.is_empty() => {}
                machine => self.world.set_health(at, machine.spec.infrastructure_ref.name != "broken"),
            },
            _ => self.reconcile(),
        }
    }

    fn edit_template(&mut self) {
        match self.random.random_range(0..5) {
            0 => self.world.edit(json!({"paused": self.random.random_bool(0.3)})),
            _ => self.world.edit(template(TEMPLATES.choose(&mut self.random).unwrap())),
        }
    }

    fn disturb(&mut self) {
        let desired = self.world.deployment.spec.set.desired_replicas();
        match (self.random.random_range(0..11), self.pick(self.world.machines.len())) {
            (0, _) => self.world.edit(json!({"replicas": self.random.random_range(0..12)})),
            (1, _) => {
                self.strategy = Strategy::pick(&mut self.random);
                self.world.edit(self.strategy.spec());
            }
            (2 | 3, Some(at)) => self.world.set_health(at, false),
            (4, Some(at)) => self.world.delete_machine(at),
            (5, Some(at)) => {
                self.world.annotate_for_deletion(at);
                self.world.edit(json!({"replicas": desired.saturating_sub(1)}));
            }
            (6 | 7, Some(at)) => self.world.annotate_for_deletion(at),
            _ => self.edit_template(),
        }
    }

    /// Only the final template's Machines are made healthy. Unavailable old Machines must not block the rollout.
    fn assert_converges(mut self) {
        let last = *TEMPLATES[..3].choose(&mut self.random).unwrap();
        self.world.edit(json!({"paused": false}));
        self.world.edit(template(last));
        self.world.made_from(last).into_iter().for_each(|at| self.world.set_health(at, true));
        self.world.converge();
        if let Strategy::OnDelete = self.strategy {
            let old = TEMPLATES.into_iter().filter(|name| *name != last);
            let old: Vec<usize> = old.flat_map(|name| self.world.made_from(name)).collect();
            old.into_iter().for_each(|at| self.world.delete_machine(at));
            self.world.converge();
        }
        let (world, desired) = (&self.world, self.world.deployment.spec.set.desired_replicas());
        assert_eq!((world.sizes(), world.made_from(last).len()), (vec![desired], desired));
        let counts = &world.deployment.status.counts;
        assert_eq!(
            [counts.replicas, counts.available_replicas, counts.up_to_date_replicas],
            [Some(desired as i32); 3]
        );
        assert_eq!(
            [world.condition("Available").status, world.condition("RollingOut").status],
            [ConditionStatus::True, ConditionStatus::False]
        );
    }
}

fn edit_templates(seeds: Range<u64>) {
    for seed in seeds {
        let mut history = History::new(seed);
        let (floor, ceiling) = history.bounds();
        for step in 0..300 {
            if step == 0 || history.random.random_bool(0.03) {
                history.edit_template();
            }
            history.work();
            let machines = &history.world.machines;
            let available = machines.iter().filter(|machine| is_available(machine)).count();
            assert!(machines.len() <= ceiling, "{} Machines, over {ceiling}", machines.len());
            assert!(available >= floor, "{available} available, under {floor}");
        }
        history.assert_converges();
    }
}

fn disturb_rollouts(seeds: Range<u64>) {
    for seed in seeds {
        let mut history = History::new(seed);
        for _ in 0..history.random.random_range(0..300) {
            if history.random.random_bool(0.08) {
                history.disturb();
            }
            history.work();
        }
        history.assert_converges();
    }
}

#[test]
fn the_machines_stay_within_max_surge_and_max_unavailable_through_any_series_of_templates() {
    edit_templates(0..50);
}

#[test]
fn no_write_breaks_a_bound_amid_edits_and_failures_and_the_rollout_converges() {
    disturb_rollouts(0..80);
}

mod long {
    #[test]
    #[ignore = "slow: part of make test-long"]
    fn the_bounds_hold_in_many_more_histories() {
        super::edit_templates(50..300);
        super::disturb_rollouts(80..500);
    }
}
