use capstan_api::fleet::FleetPolicy;
use capstan_api::names::annotation;
use capstan_api::{MetaExt, ObjectMeta, SignedDuration};
use serde_json::{Value, json};

use super::{decode, time};
use crate::policy::{self, Policy};

fn combine(specs: &[Value]) -> Policy {
    let named = specs
        .iter()
        .zip(["a", "b"])
        .map(|(spec, name)| decode(json!({"metadata": {"name": name}, "spec": spec})));
    Policy::combine(&Vec::<FleetPolicy>::from_iter(named))
}

fn window(zone: &str, days: &[&str], start: &str, duration: &str) -> Value {
    let window = json!({"days": days, "start": start, "duration": duration});
    json!({"maintenance": {"timeZone": zone, "windows": [window]}})
}

fn freeze(from: &str, until: &str) -> Value {
    json!({"maintenance": {"timeZone": "UTC", "freezes": [{"name": "year-end", "from": from, "until": until}]}})
}

/// "REASON until TIME", or "Open until TIME".
fn at(policy: &Policy, now: &str) -> String {
    let (delay, changes_at) = policy.check(&ObjectMeta::default(), time(now));
    format!("{} until {}", delay.map_or("Open", |it| it.reason), changes_at.unwrap())
}

#[test]
fn a_window_keeps_its_local_time_in_summer_and_winter_and_belongs_to_the_day_on_which_it_starts() {
    let policy = combine(&[window("Europe/Berlin", &["Sat"], "22:00", "6h")]);
    for (now, expected) in [
        ("2027-01-01T12:00:00Z", "OutsideWindow until 2027-01-02T21:00:00Z"),
        ("2027-01-02T20:59:59Z", "OutsideWindow until 2027-01-02T21:00:00Z"),
        ("2027-01-02T21:00:00Z", "Open until 2027-01-03T02:45:00Z"),
        ("2027-01-03T02:44:59Z", "Open until 2027-01-03T02:45:00Z"),
        ("2027-01-03T02:45:00Z", "OutsideWindow until 2027-01-09T21:00:00Z"),
        ("2027-07-01T12:00:00Z", "OutsideWindow until 2027-07-03T20:00:00Z"),
        // The clocks go forward within this one, and it still lasts six hours.
        ("2027-03-27T21:00:00Z", "Open until 2027-03-28T02:45:00Z"),
    ] {
        assert_eq!(at(&policy, now), expected, "at {now}");
    }
    let auckland = combine(&[window("Pacific/Auckland", &["Mon"], "01:00", "1h")]);
    assert_eq!(at(&auckland, "2027-01-01T00:00:00Z"), "OutsideWindow until 2027-01-03T12:00:00Z");
}

#[test]
fn a_start_that_a_clock_change_skips_moves_to_the_end_of_the_gap_and_a_repeated_one_opens_once() {
    let policy = combine(&[window("Europe/Berlin", &[], "02:30", "30m")]);
    assert_eq!(at(&policy, "2027-03-27T12:00:00Z"), "OutsideWindow until 2027-03-28T01:00:00Z");
    assert_eq!(at(&policy, "2027-10-30T12:00:00Z"), "OutsideWindow until 2027-10-31T00:30:00Z");
    assert_eq!(at(&policy, "2027-10-31T01:30:00Z"), "OutsideWindow until 2027-11-01T01:30:00Z");
}

#[test]
fn windows_that_touch_have_no_margin_between_them() {
    let policy = combine(&[window("UTC", &["Sat", "Sun"], "00:00", "24h")]);
    assert_eq!(at(&policy, "2027-01-02T23:55:00Z"), "Open until 2027-01-03T23:45:00Z");
}

#[test]
fn a_freeze_beats_a_window_however_long_it_lasts_and_the_message_says_until_when() {
    let policy = combine(&[
        window("UTC", &["Sat"], "10:00", "4h"),
        freeze("2027-01-02T12:00:00Z", "2027-06-01T00:00:00+02:00"),
    ]);
    assert_eq!(at(&policy, "2027-01-02T11:00:00Z"), "Open until 2027-01-02T11:45:00Z");
    assert_eq!(at(&policy, "2027-01-02T11:45:00Z"), "Frozen until 2027-06-05T10:00:00Z");
    let (delay, _) = policy.check(&ObjectMeta::default(), time("2027-03-01T00:00:00Z"));
    assert_eq!(
        delay.unwrap().message,
        "Freeze year-end of FleetPolicy b delays rollouts until 2027-06-05T10:00:00Z"
    );
}

#[test]
fn the_windows_of_several_policies_intersect_and_an_empty_intersection_is_reported() {
    let both =
        |start: &str| combine(&[window("UTC", &[], "10:00", "4h"), window("Asia/Tokyo", &[], start, "4h")]);
    assert_eq!(at(&both("21:00"), "2027-01-01T10:30:00Z"), "OutsideWindow until 2027-01-01T12:00:00Z");
    assert_eq!(at(&both("21:00"), "2027-01-01T12:00:00Z"), "Open until 2027-01-01T13:45:00Z");
    assert!(at(&both("22:50"), "2027-01-01T13:55:00Z").starts_with("NeverOpen"));
}

#[test]
fn the_annotation_opens_a_window_until_its_time_but_lifts_no_budget() {
    let mut cluster = ObjectMeta::default();
    cluster.set_annotation(annotation::OPEN_UNTIL, "2027-01-01T12:00:00Z");
    let frozen = freeze("2026-12-20T00:00:00Z", "2027-01-04T00:00:00Z");
    let reason = |policy: &Policy, now: &str| policy.check(&cluster, time(now)).0.map(|it| it.reason);
    let policy = combine(std::slice::from_ref(&frozen));
    assert_eq!(
        [reason(&policy, "2027-01-01T11:59:59Z"), reason(&policy, "2027-01-01T12:00:00Z")],
        [None, Some("Frozen")]
    );
    let stopped = combine(&[frozen, json!({"budget": {"maxDisrupted": "0%"}})]);
    assert_eq!(reason(&stopped, "2027-01-01T11:00:00Z"), Some("WaitingForBudget"));
}

#[test]
fn the_smallest_number_holds_and_any_protection_applies() {
    let policy = combine(&[
        json!({"budget": {"maxDisrupted": "10%"}, "progressDeadline": "45m", "deletionProtection": true}),
        json!({"budget": {"maxDisrupted": 3}, "progressDeadline": "1h"}),
    ]);
    assert_eq!([1, 11, 100].map(|desired| policy.max_disrupted(desired)), [Some(1), Some(2), Some(3)]);
    assert_eq!(
        (policy.progress_deadline, policy.is_deletion_protected),
        (Some(SignedDuration::from_mins(45)), true)
    );
}

#[test]
fn machines_that_were_created_together_expire_apart_and_none_after_the_maximum() {
    let (policy, created) =
        (combine(&[json!({"machineAge": {"max": "720h"}})]), time("2027-01-01T00:00:00Z"));
    let age = |name: &str| policy.expiry(name, created).unwrap().duration_since(created).as_hours();
    let ages: std::collections::BTreeSet<i64> =
        (0..200).map(|number| age(&format!("worker-{number}"))).collect();
    assert!(ages.len() > 50 && ages.iter().all(|hours| (648..=720).contains(hours)), "{ages:?}");
    // The share of the jitter must not change between releases. `printf a | sha256sum` starts with ca97, which is 0.79.
    assert_eq!(age("a"), 663);
}

#[test]
fn each_invalid_field_is_named_and_such_a_policy_delays_every_rollout() {
    let start = "spec.maintenance.windows[0].start: must be a time of day";
    for (spec, expected) in [
        (window("Europe/Berlim", &[], "22:00", "6h"), "spec.maintenance.timeZone: must be an IANA"),
        (window("+02:00", &[], "22:00", "6h"), "spec.maintenance.timeZone"),
        (window("Etc/Unknown", &[], "22:00", "6h"), "spec.maintenance.timeZone"),
        (window("UTC", &[], "24:00", "6h"), start),
        (window("UTC", &[], "0 22 * * *", "6h"), start),
        (window("UTC", &[], "22:00Z", "6h"), start),
        (window("UTC", &[], "22:00", "29m"), "duration: must be from 30m"),
        (window("UTC", &[], "22:00", "169h"), "duration: must not be longer than a week"),
        (window("UTC", &[], "22:00", "2d"), "duration: must be a duration in hours"),
        (freeze("2027-01-04T00:00:00Z", "2027-01-04T00:00:00Z"), "until must be later"),
        (freeze("2027-01-04T00:00:00Z", "9999-12-31T23:59:59Z"), "before the year 9999"),
        (json!({"budget": {"maxDisrupted": "150%"}}), "must not be above 100%"),
        (json!({"budget": {"maxDisrupted": -1}}), "not negative"),
        (json!({"machineAge": {"max": "30m"}}), "spec.machineAge.max: must be from 1h"),
        (json!({"machineAge": {"max": "10h", "jitter": "6h"}}), "half of max"),
        (json!({"progressDeadline": "-5m"}), "spec.progressDeadline: must be from 1s"),
        (
            json!({"clusterSelector": {"matchExpressions": [{"key": "a", "operator": "Is"}]}}),
            "spec.clusterSelector",
        ),
    ] {
        let given: FleetPolicy = decode(json!({"spec": spec}));
        let problems = Vec::from_iter(policy::problems(&given).iter().map(ToString::to_string));
        assert!(problems.len() == 1 && problems[0].contains(expected), "{spec}: {problems:?}");
        assert!(policy::selects(&given.spec, &ObjectMeta::default(), None));
        let (delay, _) = combine(&[spec]).check(&ObjectMeta::default(), time("2027-01-01T00:00:00Z"));
        assert_eq!(delay.unwrap().reason, "PolicyUnreadable");
    }
}
