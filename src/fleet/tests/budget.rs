use capstan_api::Timestamp;
use capstan_api::fleet::Grant;

use crate::budget::{self, Activity, Deployment, Snapshot, Worker, WorkerState};

/// Each worker is a letter for its state (Starting, Available, Unavailable, Leaving) and a number. A small letter means
/// outdated, and a `!` expired, the lowest number longest ago.
fn deployment(name: &str, desired: usize, workers: &str) -> Deployment {
    let worker = |text: &str| {
        let number: i64 = text[1..].trim_end_matches('!').parse().unwrap();
        let state = match text[..1].to_uppercase().as_str() {
            "S" => WorkerState::Starting,
            "A" => WorkerState::Available,
            "U" => WorkerState::Unavailable,
            _ => WorkerState::Leaving,
        };
        let expired_at = text.ends_with('!').then(|| Timestamp::from_second(number).unwrap());
        Worker {
            name: format!("{name}{number}"),
            state,
            is_outdated: text.starts_with(char::is_lowercase),
            expired_at,
        }
    };
    let workers = workers.split(' ').map(worker).collect();
    Deployment { name: name.to_owned(), desired, max_in_flight: 1, activity: Activity::Active, workers }
}

#[derive(Default)]
struct Record {
    limit: Option<usize>,
    is_closed: bool,
    grants: Vec<Grant>,
    last_granted: Option<String>,
}

impl Record {
    fn with_limit(limit: usize) -> Self {
        Self { limit: Some(limit), ..Self::default() }
    }

    /// Returns the granted Machines. A second step with the same workers must change nothing.
    fn step(&mut self, deployments: &[Deployment]) -> String {
        let snapshot = Snapshot {
            deployments,
            others_disrupted: 0,
            max_disrupted: self.limit,
            may_grant: !self.is_closed,
        };
        self.grants = budget::grants(&snapshot, &self.grants, &mut self.last_granted);
        assert_eq!(budget::grants(&snapshot, &self.grants, &mut self.last_granted.clone()), self.grants);
        Vec::from_iter(self.grants.iter().map(|it| it.machine.as_str())).join(" ")
    }
}

#[test]
fn groups_share_one_budget_and_take_turns() {
    let mut record = Record::with_limit(1);
    let b = deployment("b", 2, "a1 a2");
    assert_eq!(record.step(&[deployment("a", 2, "a1 a2"), b.clone()]), "a1");
    assert_eq!(record.step(&[deployment("a", 2, "l1 a2 A3"), b.clone()]), "a1");
    assert_eq!(record.step(&[deployment("a", 2, "a2 A3"), b]), "b1");
    assert_eq!(record.step(&[deployment("a", 2, "a2 A3"), deployment("b", 2, "a2 A3")]), "a2");
}

#[test]
fn a_budget_limits_how_many_at_once_and_not_how_many_in_a_window() {
    let mut record = Record::with_limit(2);
    let wide = |workers: &str| [Deployment { max_in_flight: 5, ..deployment("a", 4, workers) }];
    assert_eq!(record.step(&wide("a1 a2 a3 a4")), "a1 a2");
    assert_eq!(record.step(&wide("a3 a4 A5 A6")), "a3 a4");
}

#[test]
fn a_grant_lasts_until_the_replacement_is_available_so_a_bad_image_costs_one_budget() {
    let mut record = Record::with_limit(1);
    let b = deployment("b", 1, "a1");
    record.step(&[deployment("a", 2, "a1 a2"), b.clone()]);
    for workers in ["a2", "a2 S3", "a2 U3"] {
        assert_eq!(record.step(&[deployment("a", 2, workers), b.clone()]), "a1", "{workers}");
    }
    assert_eq!(record.step(&[deployment("a", 2, "a2 A3"), b]), "b1");
}

#[test]
fn a_failing_group_takes_no_more_than_its_own_bounds_and_starves_no_other() {
    let mut record = Record::with_limit(2);
    let stuck = deployment("a", 3, "a1 a2 a3 S4");
    assert_eq!(record.step(&[stuck.clone(), deployment("b", 2, "a1 a2")]), "a1 b1");
    assert_eq!(record.step(&[stuck, deployment("b", 2, "a2 A3")]), "a1 b2");
}

#[test]
fn unavailable_machines_use_up_the_budget_but_can_still_be_rolled_to_their_fix() {
    let mut record = Record::with_limit(1);
    assert_eq!(record.step(&[deployment("a", 3, "u1 u2 a3"), deployment("b", 1, "a1")]), "a1");
    // It has recovered, so removing it is no longer free.
    assert_eq!(record.step(&[deployment("a", 3, "U2 a1 a3"), deployment("b", 1, "a1")]), "a1");
    assert_eq!(record.grants[0].reason, capstan_api::fleet::GrantReason::Unavailable);
}

#[test]
fn a_grant_is_taken_back_only_from_a_group_that_is_known_to_be_idle() {
    let mut record = Record::with_limit(1);
    let groups =
        |activity: Activity| [Deployment { activity, ..deployment("a", 1, "a1") }, deployment("b", 1, "a1")];
    assert_eq!(record.step(&groups(Activity::Active)), "a1");
    assert_eq!(record.step(&groups(Activity::Unknown)), "a1");
    record.is_closed = true;
    assert_eq!(record.step(&groups(Activity::Active)), "a1");
    assert_eq!(record.step(&groups(Activity::Idle)), "");
    record.is_closed = false;
    assert_eq!(record.step(&groups(Activity::Idle)), "b1");
}

#[test]
fn the_oldest_machine_expires_first_one_at_a_time_and_not_during_a_rollout_or_past_a_failed_replacement() {
    let mut record = Record::default();
    assert_eq!(record.step(&[deployment("a", 3, "A3 A2! A1!"), deployment("b", 2, "a1! A2!")]), "a1");
    assert_eq!(record.step(&[deployment("a", 3, "A3 A2! S4")]), "a1");
    assert_eq!(record.step(&[deployment("a", 3, "A3 A2! A4")]), "a2");
    let both = [deployment("a", 1, "A1!"), deployment("b", 1, "A1!")];
    assert_eq!([Record::with_limit(1).step(&both), Record::with_limit(2).step(&both)], ["a1", "a1 b1"]);
}
