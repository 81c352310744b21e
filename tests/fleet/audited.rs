//! A fleet goes through three waves while its manager is killed at random, and is judged by the API server's audit log.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use capstan_api::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{Fleet, PLAN, class, freeze_until, in_seconds};
use crate::support::audit::{self, Tail};
use crate::support::{condition, kibibytes};

const WAVES: [&str; 3] = ["canary", "early", "rest"];
const SOAK: SignedDuration = SignedDuration::from_secs(3);
/// Each Cluster has two groups of one Machine, and a budget of one.
const GROUPS: [usize; 2] = [1, 1];

/// One of the manager's writes to a Machine that may have been stored. If the manager is killed during a request, the audit
/// log has an error for it, whether or not it was stored.
#[derive(Debug)]
struct MachineWrite {
    time: Timestamp,
    machine: String,
    is_deletion: bool,
    code: u64,
}

struct Run {
    fleet: Fleet,
    /// The names of each wave's Clusters.
    waves: [Vec<String>; 3],
    max_concurrent: [usize; 3],
    tail: Tail,
}

impl Run {
    fn start(namespace: &str, sizes: [usize; 3], max_concurrent: [usize; 3]) -> Self {
        let fleet = Fleet::start(namespace);
        let waves = [0, 1, 2]
            .map(|wave| Vec::from_iter((0..sizes[wave]).map(|number| format!("{}{number:02}", WAVES[wave]))));
        for (names, ring) in waves.iter().zip(WAVES) {
            names.iter().for_each(|name| fleet.add_cluster(name, ring, &GROUPS));
        }
        let mut run = Self { tail: Tail::of(&fleet.test.management), fleet, waves, max_concurrent };
        run.wait_for("small", None);
        run
    }

    fn cluster_count(&self) -> usize {
        self.waves.iter().map(Vec::len).sum()
    }

    /// Waits until every Cluster has converged on hosts of this size, and returns the manager's writes meanwhile. With
    /// `longest_life`, the manager is killed again and again.
    fn wait_for(&mut self, size: &str, longest_life: Option<Duration>) -> Vec<Value> {
        let life =
            || longest_life.map(|longest| Instant::now() + longest.mul_f64(rand::random_range(0.1..1.0)));
        let (mut events, mut last_write, mut end_of_life) = (Vec::new(), Instant::now(), life());
        let accounts = audit::accounts_of(&self.fleet.test.namespace);
        loop {
            std::thread::sleep(Duration::from_millis(200));
            let new = self.tail.events(&accounts);
            let (is_calm, test) = (new.is_empty(), &mut self.fleet.test);
            events.extend(new.into_iter().filter(|event| !audit::is_dry_run(event)));
            if end_of_life.is_some_and(|end| end < Instant::now()) {
                test.manager.restart();
                end_of_life = life();
            }
            if !is_calm {
                last_write = Instant::now();
            } else if test.list("InfraMachine").iter().all(|host| host["spec"]["size"] == size)
                && test.list("Cluster").iter().all(|it| condition(it, "Converged")["status"] == "True")
            {
                // The last writes may have been made since the log was read, as during the restart above.
                test.settle();
                events.extend(
                    self.tail.events(&accounts).into_iter().filter(|event| !audit::is_dry_run(event)),
                );
                return events;
            }
            assert!(
                last_write.elapsed() < Duration::from_mins(2),
                "nothing moves: {:#}",
                test.try_get(PLAN).unwrap_or_default()
            );
        }
    }

    fn restrict(&mut self, until: Timestamp) {
        let soak = format!("{SOAK:#}");
        self.fleet.set_plan(self.max_concurrent.map(|limit| json!({"maxConcurrent": limit, "soak": soak})));
        self.fleet.set_policy(json!({"maintenance": freeze_until(until), "budget": {"maxDisrupted": 1}}));
    }

    /// Returns the manager's writes during the rollout.
    fn roll_with_kills(&mut self, size: &str, longest_life: Duration) -> Vec<Value> {
        let (before, broken) = (self.fleet.test.names("Machine"), &self.waves[2][0]);
        self.fleet.test.apply(class(size));
        self.fleet.wait_for_delay(&self.waves[0][0], "Frozen");
        self.fleet.break_a_host(broken);
        self.fleet.wait_for_delay(broken, "WaitingForWave");
        let old = self.fleet.of_cluster("InfraMachine", &self.waves[0][0])[0]["spec"]["size"].take();
        self.fleet.wait_for_hosts(broken, &[format!("{} debian-12", old.as_str().unwrap()).as_str(); 2]);
        self.fleet.test.settle();
        let healed = self.fleet.test.names("Machine");
        assert_eq!(
            before.iter().filter(|it| !healed.contains(it)).count(),
            1,
            "only the broken Machine goes in a freeze"
        );

        self.tail = Tail::of(&self.fleet.test.management);
        let opening = in_seconds(3);
        let policy = format!("FleetPolicy/{}", self.fleet.test.namespace);
        self.fleet.test.patch(&policy, json!({"spec": {"maintenance": freeze_until(opening)}}));
        let events = self.wait_for(size, Some(longest_life));
        self.judge(&healed, &Vec::from_iter(events.iter().filter_map(machine_write)), opening);
        self.fleet.test.wait_condition(PLAN, "Completed", "True");
        events
    }

    fn judge(&self, old: &[String], writes: &[MachineWrite], opening: Timestamp) {
        let mut earliest_start = opening;
        for (names, limit) in self.waves.iter().zip(self.max_concurrent) {
            let periods = Vec::from_iter(names.iter().map(|name| judge_cluster(name, old, writes)));
            for (name, (start, _)) in names.iter().zip(&periods) {
                assert!(*start >= earliest_start, "{name} started at {start}, before {earliest_start}");
                let at_once = periods.iter().filter(|(from, until)| from <= start && start < until).count();
                assert!(at_once <= limit, "{at_once} Clusters were changing when {name} started");
            }
            // A success is stored in whole seconds.
            earliest_start =
                periods.iter().map(|(_, end)| *end).max().unwrap() + SOAK - SignedDuration::from_secs(1);
        }
    }

    /// The manager's heap and stacks at rest after a restart, in KiB.
    fn memory(&mut self) -> f64 {
        self.fleet.test.assert_quiet();
        // The allocator returns freed pages after a delay.
        std::thread::sleep(Duration::from_secs(15));
        kibibytes(self.fleet.test.manager.id(), "RssAnon") as f64
    }
}

fn machine_write(event: &Value) -> Option<MachineWrite> {
    let write = || MachineWrite {
        time: event["requestReceivedTimestamp"].as_str().unwrap().parse().unwrap(),
        machine: event["objectRef"]["name"].as_str().unwrap().to_owned(),
        is_deletion: event["verb"] == "delete",
        code: event["responseStatus"]["code"].as_u64().unwrap_or_default(),
    };
    (audit::resource(event) == "machines").then(write).filter(|it| ![404, 409].contains(&it.code))
}

/// Checks that the Cluster replaced each of its `old` Machines once, and one at a time. Returns when it began and ended.
fn judge_cluster(name: &str, old: &[String], writes: &[MachineWrite]) -> (Timestamp, Timestamp) {
    let mut by_machine: BTreeMap<&String, Vec<&MachineWrite>> = BTreeMap::new();
    for write in writes.iter().filter(|it| it.machine.starts_with(&format!("{name}-"))) {
        by_machine.entry(&write.machine).or_default().push(write);
    }
    let mut changes: Vec<(Timestamp, &str)> = Vec::new();
    for (machine, own) in &by_machine {
        let times = || own.iter().map(|it| it.time);
        changes.extend(times().min().filter(|_| !old.contains(machine)).map(|first| (first, "create")));
        if let Some(deleted) = own.iter().filter(|it| it.is_deletion).map(|it| it.time).min() {
            // The last write to a deleted Machine removes its finalizer.
            changes.extend([(deleted, "delete"), (times().max().unwrap(), "gone")]);
        }
    }
    changes.sort();
    let verbs = Vec::from_iter(changes.iter().map(|(_, verb)| *verb));
    assert_eq!(verbs, ["create", "delete", "gone"].repeat(GROUPS.len()), "{by_machine:?}");
    (changes[0].0, changes[changes.len() - 1].0)
}

#[test]
fn a_small_fleet_keeps_its_window_its_budget_and_its_waves_through_crashes() {
    let mut run = Run::start("audited", [1, 1, 3], [1, 1, 2]);
    run.restrict(in_seconds(3600));
    run.roll_with_kills("large", Duration::from_secs(6));
    run.fleet.finish();
}

mod long {
    use super::*;

    #[test]
    #[ignore = "slow: part of make test-long"]
    fn a_hundred_clusters_keep_their_windows_budgets_and_waves_through_crashes() {
        let mut run = Run::start("hundred", [5, 25, 70], [2, 10, 20]);
        let clusters = run.cluster_count() as f64;
        let per_cluster = |events: &[Value]| {
            let mut counts: BTreeMap<String, f64> = BTreeMap::new();
            events
                .iter()
                .for_each(|event| *counts.entry(audit::resource(event)).or_default() += 1.0 / clusters);
            format!("{:.1} writes for each Cluster: {counts:.1?}", events.len() as f64 / clusters)
        };
        run.fleet.test.apply(class("medium"));
        println!("With neither kind: {}", per_cluster(&run.wait_for("medium", None)));
        let unrestricted = run.memory();

        run.restrict(in_seconds(3600));
        println!("Coming under both: {}", per_cluster(&run.wait_for("medium", None)));
        let restricted = run.memory();
        println!(
            "Memory: {unrestricted} KiB, then {:.1} KiB more for each Cluster",
            (restricted - unrestricted) / clusters
        );

        let earlier = run.fleet.test.writes().len();
        let events = run.roll_with_kills("large", Duration::from_secs(40));
        println!("With both, once the window is open: {}", per_cluster(&events));
        println!("From the edit on: {:.1}", (run.fleet.test.writes().len() - earlier) as f64 / clusters);
        let starts = run.fleet.test.manager.log().iter().filter(|line| line["message"] == "started").count();
        println!("The manager started {starts} times");
        run.fleet.finish();
    }
}
