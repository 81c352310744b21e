use capstan_api::fleet::{Admission, RolloutPlan, WaveStatus};
use capstan_api::{Key, SignedDuration, Time, Timestamp};
use serde_json::{Value, json};

use super::{decode, time};
use crate::waves::{self, Health, Member, PlanState, Settings, Snapshot};

/// A plan with the waves canary, early and rest. A Cluster's name starts with its wave's first letter.
struct Fleet {
    plan: RolloutPlan,
    state: PlanState,
    members: Vec<Member>,
    waves: Vec<WaveStatus>,
    now: Timestamp,
}

impl Fleet {
    /// Every Cluster runs revision A at v1.33.0.
    fn new(names: &str, [canary, early, rest]: [Value; 3]) -> Self {
        let mut waves = json!([canary, early, rest]);
        for (wave, name) in waves.as_array_mut().unwrap().iter_mut().zip(["canary", "early", "rest"]) {
            wave["name"] = name.into();
            if name != "rest" {
                wave["clusterSelector"] = json!({"matchLabels": {"ring": name}});
            }
        }
        let mut fleet = Self {
            plan: decode(json!({"metadata": {"name": "plan"}, "spec": {"waves": waves}})),
            state: PlanState::starting_at("A", std::iter::empty()),
            members: Vec::new(),
            waves: Vec::new(),
            now: time("2027-01-01T00:00:00Z"),
        };
        names.split(' ').for_each(|name| fleet.add(name, Health::Available));
        fleet.step();
        names.split(' ').for_each(|name| fleet.succeed(name));
        fleet
    }

    fn plain(names: &str) -> Self {
        Self::new(names, [json!({}), json!({}), json!({})])
    }

    fn add(&mut self, name: &str, health: Health) {
        self.members.push(Member {
            key: Key::new("ns", name),
            wave: "cer".find(&name[..1]).unwrap(),
            version: "v1.33.0".to_owned(),
            health,
            is_open: true,
            admission: None,
            trouble: None,
        });
    }

    fn member(&mut self, name: &str) -> &mut Member {
        self.members.iter_mut().find(|it| it.key.name == name).unwrap()
    }

    fn admission(&mut self, name: &str) -> &mut Admission {
        self.member(name).admission.as_mut().unwrap()
    }

    fn succeed(&mut self, name: &str) {
        self.admission(name).succeeded_at = Some(Time(self.now));
    }

    fn fail(&mut self, name: &str) {
        self.member(name).trouble = Some("it has stalled".to_owned());
    }

    fn wait_hours(&mut self, hours: i64) {
        self.now += SignedDuration::from_hours(hours);
    }

    /// Runs the plan until it rests. Returns the admissions that it made, as "NAME:REVISION" or "NAME:VERSION".
    fn step(&mut self) -> String {
        let mut admitted: Vec<String> = Vec::new();
        for _ in 0..10 {
            let (settings, members) = (Settings::of(&self.plan.spec), self.members.clone());
            let decision = waves::decide(Snapshot {
                settings: &settings,
                state: self.state.clone(),
                settling: None,
                members,
                now: self.now,
            });
            self.waves = decision.waves;
            if decision.state != self.state {
                self.state = decision.state;
                continue;
            } else if decision.updates.is_empty() {
                return admitted.join(" ");
            }
            for update in decision.updates {
                let (member, new) = (&mut self.members[update.member], update.admission);
                let missing = match &member.admission {
                    Some(old) => waves::missing_changes(old, &new.revision, &new.topology.version).join("+"),
                    None => new.revision.clone(),
                };
                if !missing.is_empty() {
                    admitted.push(format!("{}:{missing}", member.key.name));
                    member.trouble = None;
                }
                member.admission = Some(new);
            }
        }
        panic!("the plan does not come to rest");
    }

    fn edit(&mut self, revision: &str) -> String {
        self.state.set_revision(revision);
        self.step()
    }

    fn blocker(&self, wave: usize) -> &str {
        self.waves[wave].blockers.first().map_or("", |it| &it.reason)
    }

    /// Why the Cluster must not go on with what it has been admitted to.
    fn delay(&mut self, name: &str) -> Option<&'static str> {
        self.state.store(&mut self.plan.metadata);
        let admission = self.admission(name).clone();
        waves::delay_of(&self.plan, &admission).map(|it| it.reason)
    }

    fn approve(&mut self, wave: &str, change: &str) {
        self.plan.spec.approvals.push(decode(json!({"wave": wave, "change": change})));
    }
}

#[test]
fn a_revision_passes_each_wave_in_turn_with_its_limit_soak_and_approval() {
    let waves = [json!({"soak": "24h"}), json!({"maxConcurrent": "50%"}), json!({"needsApproval": true})];
    let mut fleet = Fleet::new("c1 e1 e2 e3 r1", waves);
    assert_eq!((fleet.edit("B"), fleet.blocker(1)), ("c1:B".to_owned(), "WaitingForWave"));
    fleet.wait_hours(30);
    fleet.succeed("c1");
    fleet.wait_hours(23);
    assert_eq!(fleet.step(), "");
    assert_eq!(fleet.waves[1].blockers[0].message, "Wave canary soaks B until 2027-01-03T06:00:00Z");
    fleet.wait_hours(1);
    assert_eq!(fleet.step(), "e1:B e2:B");
    fleet.succeed("e2");
    assert_eq!(fleet.step(), "e3:B");
    ["e1", "e3"].into_iter().for_each(|name| fleet.succeed(name));
    fleet.approve("rest", "A");
    assert_eq!((fleet.step(), fleet.blocker(2)), (String::new(), "WaitingForApproval"));
    fleet.approve("rest", "B");
    assert_eq!((fleet.step(), fleet.state.stable_revision.as_str()), ("r1:B".to_owned(), "A"));
    fleet.succeed("r1");
    assert_eq!((fleet.step(), fleet.state.stable_revision.as_str()), (String::new(), "B"));

    // The canary's outage long after its soak is no failure of the change.
    fleet.fail("c1");
    assert!(fleet.step().is_empty() && fleet.state.halts.is_empty());
}

#[test]
fn a_failure_halts_the_change_until_a_resume_even_if_the_failed_cluster_is_deleted() {
    let mut fleet = Fleet::new("c1 c2 c3 e1 r1", [json!({"maxConcurrent": 2}), json!({}), json!({})]);
    assert_eq!(fleet.edit("B"), "c1:B c2:B");
    fleet.fail("c1");
    assert_eq!((fleet.step(), fleet.delay("c2"), fleet.delay("e1")), (String::new(), Some("Halted"), None));
    assert_eq!(fleet.state.halts[0].message, "Cluster ns/c1 of wave canary failed: it has stalled");
    fleet.members.remove(0);
    assert_eq!((fleet.step(), fleet.blocker(0)), (String::new(), "Halted"));
    fleet.plan.spec.resume = "now".to_owned();
    assert_eq!((fleet.step(), fleet.delay("c2")), ("c3:B".to_owned(), None));
    fleet.fail("c3");
    assert_eq!((fleet.step(), fleet.state.halts.len()), (String::new(), 1));
}

#[test]
fn tolerated_and_accepted_failures_are_passed_over_but_a_wave_needs_one_success() {
    let mut fleet = Fleet::new("c1 c2 e1 r1", [json!({"maxFailures": 1}), json!({}), json!({})]);
    fleet.edit("B");
    fleet.fail("c1");
    assert_eq!(fleet.step(), "c2:B");
    fleet.fail("c2");
    assert_eq!((fleet.step(), fleet.blocker(1)), (String::new(), "Halted"));
    fleet.plan.spec.resume = "now".to_owned();
    fleet.approve("early", "B");
    assert_eq!((fleet.step(), fleet.blocker(1)), (String::new(), "NoSuccess"));
    fleet.member("c2").trouble = None;
    fleet.succeed("c2");
    assert_eq!(fleet.step(), "e1:B");
}

#[test]
fn a_revert_returns_at_once_and_a_newer_revision_starts_again_with_the_failed_clusters() {
    let mut fleet =
        Fleet::new("c1 e1 e2 r1", [json!({}), json!({"maxConcurrent": 2, "needsApproval": true}), json!({})]);
    fleet.edit("B");
    fleet.succeed("c1");
    fleet.approve("early", "B");
    fleet.step();
    fleet.fail("e2");
    fleet.member("e2").health = Health::NotAvailable;
    fleet.step();
    assert_eq!((fleet.edit("C"), fleet.delay("e1")), ("c1:C".to_owned(), Some("WaitingForWave")));
    assert_eq!(fleet.edit("A"), "c1:A e2:A e1:A");
    // A Cluster that fails to return must not keep the others on the bad revision.
    fleet.fail("c1");
    assert_eq!((fleet.step(), fleet.delay("e1")), (String::new(), None));
}

#[test]
fn a_rollback_after_a_completed_rollout_goes_wave_by_wave_without_soak_or_approval() {
    let mut fleet =
        Fleet::new("c1 e1 r1", [json!({"soak": "1h"}), json!({"needsApproval": true}), json!({})]);
    fleet.approve("early", "B");
    fleet.edit("B");
    for name in ["c1", "e1", "r1"] {
        fleet.succeed(name);
        fleet.wait_hours(1);
        fleet.step();
    }
    assert_eq!(fleet.edit("A"), "c1:A");
    fleet.succeed("c1");
    assert_eq!(fleet.step(), "e1:A");
}

#[test]
fn a_version_that_git_sets_everywhere_goes_in_waves_and_one_that_no_earlier_wave_has_needs_an_approval() {
    let mut fleet = Fleet::plain("c1 e1 r1");
    fleet.members.iter_mut().for_each(|it| it.version = "v1.34.0".to_owned());
    assert_eq!(fleet.step(), "c1:v1.34.0");
    fleet.member("r1").version = "v1.33.9".to_owned();
    fleet.succeed("c1");
    assert_eq!((fleet.step(), fleet.blocker(2)), ("e1:v1.34.0".to_owned(), "Unproven"));
    fleet.approve("rest", "v1.33.9");
    assert_eq!(fleet.step(), "r1:v1.33.9");

    fleet.fail("e1");
    fleet.step();
    fleet.member("e1").version = "v1.33.0".to_owned();
    assert_eq!(fleet.step(), "e1:v1.33.0");
}

#[test]
fn a_cluster_that_was_paused_unavailable_or_outside_its_window_gets_the_change_later() {
    let mut fleet = Fleet::plain("c1 c2 c3 c4 e1 r1");
    (fleet.member("c1").health, fleet.member("c2").health) = (Health::Paused, Health::NotAvailable);
    fleet.member("c3").is_open = false;
    assert_eq!(fleet.edit("B"), "c4:B");
    fleet.succeed("c4");
    assert_eq!((fleet.step(), fleet.waves[0].skipped, fleet.waves[0].waiting), (String::new(), 2, 1));
    fleet.member("c3").is_open = true;
    fleet.step();
    fleet.succeed("c3");
    assert_eq!(fleet.step(), "e1:B");
    fleet.member("c2").health = Health::Available;
    assert_eq!(fleet.step(), "c2:B");
}

#[test]
fn a_soak_stands_still_while_the_cluster_is_not_known_to_be_available() {
    let mut fleet = Fleet::new("c1 e1 r1", [json!({"soak": "10h"}), json!({}), json!({})]);
    fleet.edit("B");
    fleet.succeed("c1");
    for (hours, health, admitted) in [
        (4, Health::NotAvailable, ""),
        (20, Health::Available, ""),
        (5, Health::Available, ""),
        (1, Health::Available, "e1:B"),
    ] {
        fleet.wait_hours(hours);
        fleet.member("c1").health = health;
        assert_eq!(fleet.step(), admitted);
    }
}

#[test]
fn an_empty_wave_blocks_until_an_approval_and_a_paused_plan_stops_half_way() {
    let mut fleet = Fleet::plain("e1 r1");
    assert_eq!((fleet.edit("B"), fleet.blocker(1)), (String::new(), "WaveEmpty"));
    fleet.approve("early", "B");
    assert_eq!(fleet.step(), "e1:B");
    fleet.plan.spec.paused = true;
    assert_eq!(fleet.delay("e1"), Some("PlanPaused"));
    fleet.succeed("e1");
    fleet.approve("rest", "B");
    assert_eq!((fleet.step(), fleet.delay("e1")), (String::new(), None));
}

#[test]
fn a_new_cluster_starts_on_the_newest_revision_that_its_wave_has_completed() {
    let mut fleet = Fleet::plain("c1 e1 r1");
    fleet.edit("B");
    fleet.succeed("c1");
    fleet.step();
    ["c2", "r2"].into_iter().for_each(|name| fleet.add(name, Health::New));
    assert_eq!(fleet.step(), "c2:B r2:A");
}

#[test]
fn a_plan_that_has_lost_its_state_does_not_take_an_unfinished_revision_for_stable() {
    assert_eq!(PlanState::starting_at("B", ["B", "B", "B", "A"].into_iter()).stable_revision, "A");
    assert_eq!(PlanState::starting_at("B", ["B"].into_iter()).stable_revision, "B");
}

#[test]
fn each_invalid_field_of_a_plan_is_named_and_such_a_plan_admits_nothing() {
    for (waves, expected) in [
        ([json!({"soak": "1 week"}), json!({}), json!({})], "spec.waves[0].soak"),
        ([json!({}), json!({"maxConcurrent": 0}), json!({})], "spec.waves[1].maxConcurrent"),
        ([json!({}), json!({"maxFailures": "many"}), json!({})], "spec.waves[1].maxFailures"),
        (
            [json!({}), json!({}), json!({"clusterSelector": {"matchLabels": {"a": "b"}}})],
            "spec.waves[2].clusterSelector",
        ),
    ] {
        let mut fleet = Fleet::new("c1 e1 r1", waves);
        let problems = waves::problems(&fleet.plan.spec);
        assert!(problems.len() == 1 && problems[0].path == expected, "{problems:?}");
        assert_eq!((fleet.edit("B"), fleet.blocker(0)), (String::new(), "PlanInvalid"));
    }
}

#[test]
fn a_revision_becomes_stable_although_the_last_wave_is_empty() {
    let mut fleet = Fleet::plain("c1 e1");
    fleet.edit("B");
    for name in ["c1", "e1"] {
        assert_eq!(fleet.state.stable_revision, "A");
        fleet.succeed(name);
        fleet.step();
    }
    assert_eq!(fleet.state.stable_revision, "B");
}

#[test]
fn a_cluster_that_was_paused_before_the_plan_does_not_join_at_a_halted_revision() {
    let mut fleet = Fleet::plain("c1 e1");
    fleet.add("r1", Health::Paused);
    assert_eq!(fleet.step(), "r1:A");
    fleet.edit("B");
    fleet.fail("c1");
    fleet.step();
    fleet.member("r1").health = Health::Available;
    assert_eq!(fleet.step(), "");
    assert!(!fleet.waves[2].blockers[0].message.contains("c1"), "one tenant must not read of another");
}

#[test]
fn a_wave_waits_for_a_cluster_that_is_held_or_is_paused_in_mid_change_as_in_a_move() {
    for (concurrent, health) in [(1, Health::Held), (2, Health::Held), (2, Health::Paused)] {
        let mut fleet = Fleet::new("c1 c2 e1", [json!({"maxConcurrent": concurrent}), json!({}), json!({})]);
        fleet.edit("B");
        fleet.member("c2").health = health;
        fleet.succeed("c1");
        assert_eq!((fleet.step(), fleet.waves[0].clusters[0].state.as_str()), (String::new(), "Blocking"));
        fleet.member("c2").health = Health::Available;
        fleet.step();
        fleet.succeed("c2");
        assert_eq!(fleet.step(), "e1:B");
    }
}
