use capstan_api::SignedDuration;
use capstan_api::fleet::StoredSnapshot;
use serde_json::{Value, json};

use super::{decode, time};
use crate::snapshots::{self, Schedule};

fn parse(field: &str, value: Value) -> Result<Schedule, String> {
    let mut spec = json!({
        "interval": "6h", "retention": "336h", "encryptionSecretName": "key",
        "store": {"endpoint": "https://[::1]:9000/", "region": "auto", "bucket": "a.b", "prefix": "/c/d/", "credentialsSecretName": "s3"},
    });
    *spec.pointer_mut(field).unwrap() = value;
    snapshots::parse(&decode(spec)).map_err(|problems| problems[0].path.clone())
}

#[test]
fn each_invalid_field_is_named() {
    for (field, value) in [
        ("/interval", "1m"),
        ("/interval", "daily"),
        ("/retention", "1h"),
        ("/retention", "87000h"),
        ("/store/endpoint", "s3.example.com"),
        ("/store/endpoint", "https://s3.example.com/bucket"),
        ("/store/endpoint", "https://user:password@s3.example.com"),
        ("/store/bucket", "a/b"),
        ("/store/region", "a b"),
        ("/store/prefix", "a/../other"),
    ] {
        assert_eq!(parse(field, value.into()), Err(format!("spec{}", field.replace('/', "."))), "{value}");
    }
}

#[test]
fn a_snapshot_is_due_after_the_interval_and_for_an_upgrade_that_has_no_recent_one() {
    let (schedule, taken) = (parse("/interval", "6h".into()).unwrap(), time("2027-01-01T00:00:00Z"));
    let newest: StoredSnapshot = decode(
        json!({"name": "a", "location": "b", "takenAt": taken, "storedAt": taken, "beforeUpgradeTo": "v1.35.0"}),
    );
    let hours_until_due = |elapsed: i64, upgrade: Option<&str>| {
        let now = taken + SignedDuration::from_hours(elapsed);
        schedule.due_at(Some(&newest), upgrade, now).duration_since(now).as_hours()
    };
    assert_eq!(schedule.due_at(None, None, taken), taken);
    assert_eq!([hours_until_due(2, None), hours_until_due(0, Some("v1.35.0"))], [4, 6]);
    assert_eq!([hours_until_due(0, Some("v1.36.0")), hours_until_due(1, Some("v1.35.0"))], [0, 0]);
    assert_eq!(hours_until_due(-1000, None), 0);
    let stored_at = taken + SignedDuration::from_hours(7);
    let slow = StoredSnapshot { stored_at: capstan_api::Time(stored_at), ..newest.clone() };
    assert_eq!(schedule.due_at(Some(&slow), None, stored_at).duration_since(stored_at).as_hours(), 3);
}
