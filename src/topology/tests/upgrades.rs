//! Tests of the order of an upgrade, which simulate it step by step.

use capstan_api::version::parse_tolerant;
use rand::prelude::*;

use crate::upgrade::{ControlPlaneState, UpgradePlan, UpgradeState, WorkerGroupState, path};

fn class_versions() -> Vec<String> {
    (28..=36).flat_map(|minor| [0, 1].map(|patch| format!("v1.{minor}.{patch}"))).collect()
}

fn group(name: &str, version: Option<&str>) -> WorkerGroupState {
    let running = Vec::from_iter(version.map(str::to_owned));
    let version = running.first().cloned();
    WorkerGroupState {
        title: name.to_owned(),
        is_pool: name.starts_with("pool"),
        version,
        running,
        is_upgrading: false,
        is_deferred: false,
    }
}

fn at<'a>(version: &str, target: &'a str, groups: &[&str], class_versions: &'a [String]) -> UpgradeState<'a> {
    UpgradeState {
        control_plane_blocker: None,
        target,
        class_versions,
        planned_steps: None,
        required_worker_stops: Vec::new(),
        control_plane: Some(ControlPlaneState {
            version: version.to_owned(),
            running: vec![version.to_owned()],
            shortfall: None,
        }),
        workers: groups.iter().map(|name| group(name, Some(version))).collect(),
        concurrency: 1,
        hook: None,
        blocker: None,
        is_unchecked: false,
    }
}

/// Gives each unit its planned version, and returns the changes.
fn hand_out(upgrade_state: &mut UpgradeState<'_>) -> Vec<String> {
    let UpgradePlan { control_plane, workers, .. } = upgrade_state.plan().unwrap();
    let mut news = Vec::new();
    let own = upgrade_state.control_plane.as_mut().unwrap();
    if let Some(version) = control_plane.filter(|version| *version != own.version) {
        news.push(format!("cp {version}"));
        own.version = version;
    }
    for (group, given) in upgrade_state.workers.iter_mut().zip(workers) {
        if let Some(version) = given.filter(|version| group.version.as_ref() != Some(version)) {
            news.push(format!("{} {version}", group.title));
            group.is_upgrading = !group.running.is_empty();
            group.version = Some(version);
        }
    }
    news
}

fn finish(group: &mut WorkerGroupState) {
    (group.running, group.is_upgrading) = (Vec::from_iter(group.version.clone()), false);
}

/// Runs the upgrade to its end. Each entry lists the upgrades that started together.
fn run(upgrade_state: &mut UpgradeState<'_>) -> Vec<String> {
    let rounds = std::iter::from_fn(|| {
        let news = hand_out(upgrade_state);
        assert_eq!(hand_out(upgrade_state), [""; 0], "nothing has finished");
        let control_plane = upgrade_state.control_plane.as_mut().unwrap();
        control_plane.running = vec![control_plane.version.clone()];
        upgrade_state.workers.iter_mut().for_each(finish);
        (!news.is_empty()).then(|| news.join(", "))
    });
    rounds.collect()
}

fn reason(upgrade_state: &UpgradeState<'_>) -> &'static str {
    upgrade_state.plan().unwrap().notes.first().map_or("", |(reason, _)| reason)
}

#[test]
fn the_control_plane_goes_first_and_then_the_workers_up_to_the_concurrency() {
    let mut upgrade_state = at("v1.33.0", "v1.34.0", &["a", "b", "c", "pool"], &[]);
    assert_eq!(run(&mut upgrade_state), ["cp v1.34.0", "a v1.34.0, pool v1.34.0", "b v1.34.0", "c v1.34.0"]);
    assert_eq!(reason(&upgrade_state), "");
    upgrade_state = UpgradeState { concurrency: 2, ..at("v1.33.0", "v1.33.1", &["a", "b", "c"], &[]) };
    assert_eq!(run(&mut upgrade_state), ["cp v1.33.1", "a v1.33.1, b v1.33.1", "c v1.33.1"]);
}

#[test]
fn a_chain_visits_every_minor_and_workers_stop_only_where_they_must() {
    let class_versions = class_versions();
    let mut upgrade_state = at("v1.28.0", "v1.33.0", &["a"], &class_versions);
    let course = upgrade_state.plan().unwrap();
    assert_eq!(course.control_plane_plan, ["v1.30.1", "v1.31.1", "v1.32.1", "v1.33.0"]);
    assert_eq!(course.workers_plan, ["v1.31.1", "v1.33.0"]);
    let expected =
        ["cp v1.29.1", "cp v1.30.1", "cp v1.31.1", "a v1.31.1", "cp v1.32.1", "cp v1.33.0", "a v1.33.0"];
    assert_eq!(run(&mut upgrade_state), expected);
}

#[test]
fn a_step_that_kubernetes_does_not_allow_is_refused_unless_the_user_insists() {
    assert!(path(&[], "v1.32.0", "v1.34.0").unwrap_err().contains("skips v1.33"));
    let mut upgrade_state = at("v1.34.0", "v1.33.0", &[], &[]);
    assert!(upgrade_state.plan().unwrap_err().contains("cannot go from v1.34.0 to v1.33.0"));
    upgrade_state.is_unchecked = true;
    assert_eq!(run(&mut upgrade_state), ["cp v1.33.0"]);
}

#[test]
fn a_deferred_group_is_left_out_and_holds_the_control_plane_only_at_the_skew_limit() {
    let class_versions = class_versions();
    let mut upgrade_state = at("v1.30.0", "v1.31.0", &["a", "b"], &class_versions);
    upgrade_state.workers[0].is_deferred = true;
    assert_eq!(run(&mut upgrade_state), ["cp v1.31.0", "b v1.31.0"]);
    assert_eq!(reason(&upgrade_state), "MachineDeploymentsUpgradeDeferred");
    assert!(upgrade_state.deferred_group_in_the_way().is_none());
    upgrade_state.target = "v1.34.0";
    assert_eq!(upgrade_state.deferred_group_in_the_way().unwrap().title, "a");
    assert_eq!(run(&mut upgrade_state), ["cp v1.32.1", "cp v1.33.1", "b v1.33.1"]);
    upgrade_state.workers[0].is_deferred = false;
    assert_eq!(run(&mut upgrade_state), ["a v1.33.1", "cp v1.34.0", "a v1.34.0", "b v1.34.0"]);
}

#[test]
fn a_new_group_is_never_ahead_of_a_control_plane_that_is_held() {
    let mut upgrade_state = UpgradeState { hook: Some("backup"), ..at("v1.33.0", "v1.34.0", &["a"], &[]) };
    upgrade_state.workers.push(group("new", None));
    assert_eq!((run(&mut upgrade_state), reason(&upgrade_state)), (vec![], "LifecycleHookBlocking"));
    upgrade_state.hook = None;
    assert_eq!(run(&mut upgrade_state), ["cp v1.34.0", "a v1.34.0, new v1.34.0"]);
}

#[test]
fn a_hold_stops_every_step_and_a_new_group_with_it() {
    let blocker = Some(("Held", "Something is unknown".to_owned()));
    let mut upgrade_state =
        UpgradeState { blocker: blocker.clone(), ..at("v1.33.0", "v1.34.0", &["a"], &[]) };
    upgrade_state.workers.push(group("new", None));
    assert_eq!((run(&mut upgrade_state), reason(&upgrade_state)), (vec![], "Held"));
    upgrade_state.blocker = None;
    assert_eq!(hand_out(&mut upgrade_state), ["cp v1.34.0"]);
    upgrade_state.control_plane.as_mut().unwrap().running = vec!["v1.34.0".into()];
    upgrade_state.blocker = blocker;
    assert_eq!((run(&mut upgrade_state), reason(&upgrade_state)), (vec![], "Held"));
    upgrade_state.blocker = None;
    assert_eq!(run(&mut upgrade_state), ["a v1.34.0, new v1.34.0"]);
}

#[test]
fn workers_follow_only_a_control_plane_that_is_known_to_be_whole_but_a_new_group_is_made() {
    for (running, shortfall) in [(vec![], None), (vec!["v1.34.0".to_owned()], Some("Short".to_owned()))] {
        let mut upgrade_state = at("v1.33.0", "v1.34.0", &["a"], &[]);
        upgrade_state.workers.push(group("new", None));
        upgrade_state.control_plane =
            Some(ControlPlaneState { version: "v1.34.0".into(), running, shortfall });
        assert_eq!(hand_out(&mut upgrade_state), ["new v1.34.0"]);
        assert_eq!(upgrade_state.plan().unwrap().workers_plan, ["v1.34.0"]);
        upgrade_state.control_plane = at("v1.34.0", "", &[], &[]).control_plane;
        assert_eq!(hand_out(&mut upgrade_state), ["a v1.34.0"]);
    }
}

#[test]
fn a_control_plane_that_is_short_of_members_takes_a_patch_release_but_no_new_minor() {
    for (target, expected) in [("v1.33.1", &["cp v1.33.1"][..]), ("v1.34.0", &[])] {
        let mut upgrade_state = at("v1.33.0", target, &[], &[]);
        upgrade_state.control_plane.as_mut().unwrap().shortfall = Some("Short".to_owned());
        assert_eq!(hand_out(&mut upgrade_state), expected);
    }
}

#[test]
fn a_unit_that_waits_for_its_version_gets_no_other_change() {
    let mut upgrade_state = at("v1.33.0", "v1.34.0", &["a"], &[]);
    hand_out(&mut upgrade_state);
    let course = upgrade_state.plan().unwrap();
    assert_eq!((course.control_plane.as_deref(), course.workers), (Some("v1.34.0"), vec![None]));
}

#[test]
fn a_version_that_nothing_has_run_can_be_corrected_or_taken_back() {
    for (corrected, expected) in [("v1.34.1", &["cp v1.34.1", "a v1.34.1"][..]), ("v1.33.0", &["cp v1.33.0"])]
    {
        let mut upgrade_state = at("v1.33.0", "v1.34.99", &["a"], &[]);
        hand_out(&mut upgrade_state);
        upgrade_state.target = corrected;
        assert_eq!(run(&mut upgrade_state), expected);
    }
    let mut upgrade_state = at("v1.33.0", "v1.34.0", &[], &[]);
    hand_out(&mut upgrade_state);
    upgrade_state.control_plane.as_mut().unwrap().running.push("v1.34.0".into());
    upgrade_state.target = "v1.33.0";
    assert!(upgrade_state.plan().is_err(), "a member has run it");
}

#[test]
fn workers_that_are_stuck_on_a_version_take_its_correction() {
    let mut upgrade_state = at("v1.33.0", "v1.33.1", &["a", "b"], &[]);
    hand_out(&mut upgrade_state);
    upgrade_state.control_plane.as_mut().unwrap().running = vec!["v1.33.1".into()];
    assert_eq!(hand_out(&mut upgrade_state), ["a v1.33.1"]);
    upgrade_state.target = "v1.33.2";
    assert_eq!(hand_out(&mut upgrade_state), ["cp v1.33.2"]);
    upgrade_state.control_plane.as_mut().unwrap().running = vec!["v1.33.2".into()];
    assert_eq!(hand_out(&mut upgrade_state), ["a v1.33.2"]);
}

#[test]
fn in_any_order_of_events_the_skew_holds_and_the_upgrade_ends() {
    let (class_versions, minor) = (class_versions(), |text: &String| parse_tolerant(text).unwrap().minor);
    for seed in 0..300 {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut upgrade_state = at("v1.28.0", "v1.28.0", &["a", "b", "pool"], &class_versions);
        upgrade_state.concurrency = random.random_range(1..3);
        let mut position = 0;
        for _ in 0..80 {
            let index = random.random_range(0..upgrade_state.workers.len());
            let control_plane = upgrade_state.control_plane.as_mut().unwrap();
            match random.random_range(0..9) {
                0 => position = (position + random.random_range(0..6)).min(class_versions.len() - 1),
                1 => upgrade_state.workers[index].is_deferred = random.random_bool(0.3),
                2 if upgrade_state.workers.len() < 5 => upgrade_state.workers.push(group("new", None)),
                3 => control_plane.running.push(control_plane.version.clone()),
                4 | 5 => control_plane.running = vec![control_plane.version.clone()],
                _ => finish(&mut upgrade_state.workers[index]),
            }
            upgrade_state.target = &class_versions[position];
            hand_out(&mut upgrade_state);
            let control_plane = upgrade_state.control_plane.as_ref().unwrap();
            let (oldest, newest) =
                (control_plane.running.iter().map(minor).min().unwrap(), minor(&control_plane.version));
            assert!(newest <= oldest + 1, "seed {seed}: a minor release is skipped");
            for own in
                upgrade_state.workers.iter().flat_map(|it| it.version.iter().chain(&it.running)).map(minor)
            {
                assert!(
                    own <= oldest && own + 3 >= newest,
                    "seed {seed}: v1.{own} under v1.{oldest} to v1.{newest}"
                );
            }
        }
        upgrade_state.workers.iter_mut().for_each(|group| group.is_deferred = false);
        for _ in 0..2 {
            run(&mut upgrade_state);
        }
        assert_eq!(reason(&upgrade_state), "", "seed {seed}");
        assert!(
            upgrade_state.workers.iter().all(|group| group.running == [upgrade_state.target]),
            "seed {seed}"
        );
    }
}
