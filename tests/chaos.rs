//! Fleets live their lives under seeded faults, and are judged by what the API server saw: see docs/contributing/chaos.md.

mod faults;
mod judge;
mod life;
mod proxy;
mod records;
mod setup;
mod site;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Runtime;

use self::life::Life;
use self::setup::Setup;
use self::site::Site;
use crate::support::setting;

/// Seeds that run at a time. They share the API server, and one of this many restarts it.
const LANES: u64 = 8;

#[test]
fn fleets_stay_safe_under_faults() {
    const SEEDS: [u64; 2] = [24, 122];
    let [first, second] = SEEDS.map(|seed| Setup::of(seed).features());
    for ((feature, first), (_, second)) in first.into_iter().zip(second) {
        assert!(first || second, "neither seed has this: {feature}");
    }
    let reaches_max_surge = |setup: Setup| !setup.has_window && !setup.updates_in_place;
    assert!(SEEDS.map(Setup::of).into_iter().any(reaches_max_surge), "neither seed reaches maxSurge");
    run(SEEDS.into_iter());
}

#[test]
#[ignore = "run by `make chaos`"]
fn many_seeds() {
    let first: u64 = setting("FIRST_SEED");
    run(first..first + setting::<u64>("SEEDS"));
}

fn run(seeds: impl Iterator<Item = u64> + Send) {
    let runtime = Runtime::new().unwrap();
    let (site, seeds) = (Arc::new(Site::start(runtime.handle().clone())), Mutex::new(seeds));
    let (failed, injected) = (Mutex::new(Vec::new()), Mutex::new(BTreeMap::<String, usize>::new()));
    let next = || seeds.lock().next();
    let lane = || {
        while let Some(seed) = next() {
            match catch_unwind(AssertUnwindSafe(|| Life::begin(&site, seed, seed % LANES == 0).live())) {
                Ok(faults) => faults.into_iter().for_each(|it| *injected.lock().entry(it).or_default() += 1),
                Err(_) => failed.lock().push(seed),
            }
        }
    };
    std::thread::scope(|scope| (0..LANES).for_each(|_| drop(scope.spawn(lane))));
    // Its tasks share the site, which cannot be dropped inside one.
    drop(runtime);
    println!("The faults and features of the seeds that passed: {:#?}", injected.lock());
    assert_eq!(*failed.lock(), [0_u64; 0], "these seeds failed");
}
