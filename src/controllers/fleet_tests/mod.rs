//! Runs fleets through random edits, failures, crashes and clock changes, under a FleetPolicy and a RolloutPlan.
//!
//! The MachineDeployment planner, the grants and the waves are the real code. `fleet` models the rest, and `checker` judges
//! each decision by its own account of the windows, the budget and the waves.

mod checker;
mod fleet;

use self::fleet::{Fleet, Safeguard};

fn run(seeds: impl IntoIterator<Item = u64>) {
    let violation = |seed| Fleet::new(seed, None).run().err().map(|it| format!("seed {seed}: {it}"));
    assert_eq!(Vec::from_iter(seeds.into_iter().filter_map(violation)), [""; 0]);
}

#[test]
fn nothing_starts_outside_a_window_beyond_a_budget_or_ahead_of_its_wave_and_every_fleet_heals_and_converges()
{
    // The larger ones lead to a spare Machine, and to a remediation while a replacement is missing.
    run([0, 1, 2, 89, 309, 416]);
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
        super::run(0..500);
    }
}
