//! Runs fleets through random edits, failures, crashes and clock changes, under a FleetPolicy and a RolloutPlan.
//!
//! The MachineDeployment planner, the grants and the waves are the real code. `fleet` models the rest, and `checker` judges
//! each decision by its own account of the windows, the budget and the waves.

mod checker;
mod fleet;

use std::ops::Range;

use self::fleet::{Fleet, Safeguard};

fn run(seeds: Range<u64>) {
    for seed in seeds {
        if let Err(violation) = Fleet::new(seed, None).run() {
            panic!("seed {seed}: {violation}");
        }
    }
}

#[test]
fn nothing_starts_outside_a_window_beyond_a_budget_or_ahead_of_its_wave_and_every_fleet_heals_and_converges()
{
    run(0..6);
}

#[test]
fn the_checker_fails_when_a_safeguard_is_removed() {
    for (removed, expected) in [
        (Safeguard::Windows, "outside a window"),
        (Safeguard::Budget, "beyond the budget"),
        (Safeguard::WaveOrder, "ahead of"),
        (Safeguard::Soak, "before the soak"),
        (Safeguard::RemediationWhileWaiting, "not remediated"),
    ] {
        let is_caught = |seed| Fleet::new(seed, Some(removed)).run().is_err_and(|it| it.contains(expected));
        assert!((0..20).any(is_caught), "{removed:?}");
    }
}

mod long {
    #[test]
    #[ignore = "slow: part of make test-long"]
    fn many_fleets_keep_every_rule() {
        super::run(6..500);
    }
}
