//! FleetPolicies, RolloutPlans and EtcdSnapshotPolicies. `capstan_fleet` has a test for each rule.

use super::*;

fn refusals(kind: &str, spec: Value) -> Vec<String> {
    problems(kind, &json!({"metadata": {"name": "a"}, "spec": spec}), &Value::Null)
}

#[test]
fn an_invalid_schedule_zone_or_selector_is_refused_with_its_field() {
    let window = |zone: &str, start: &str| json!({"maintenance": {"timeZone": zone, "windows": [{"start": start, "duration": "1h"}]}});
    let selector = json!({"matchExpressions": [{"key": "env", "operator": "In"}]});
    let store = json!({"endpoint": "s3.example.com", "bucket": "a", "credentialsSecretName": "b"});
    let rows: [(&str, Value, &[&str]); 8] = [
        (
            "EtcdSnapshotPolicy",
            json!({"interval": "daily", "retention": "336h", "store": store, "encryptionSecretName": "c"}),
            &["spec.interval: must be", "spec.store.endpoint: must be"],
        ),
        ("FleetPolicy", window("America/Argentina/Buenos_Aires", "22:00"), &[]),
        (
            "FleetPolicy",
            window("CEST", "10pm"),
            &["spec.maintenance.timeZone: must be", "spec.maintenance.windows[0].start: must be"],
        ),
        ("FleetPolicy", json!({"clusterSelector": selector}), &["spec.clusterSelector"]),
        (
            "FleetPolicy",
            json!({"namespaceSelector": {"matchLabels": {"a b": "c"}}}),
            &["spec.namespaceSelector"],
        ),
        ("RolloutPlan", json!({"waves": [{"name": "all"}]}), &[]),
        (
            "RolloutPlan",
            json!({"waves": [{"name": "a", "clusterSelector": selector}, {"name": "b"}]}),
            &["spec.waves[0].clusterSelector"],
        ),
        (
            "RolloutPlan",
            json!({"waves": [{"name": "a"}], "approvals": [{"wave": "b"}]}),
            &["spec.approvals[0].wave: is not"],
        ),
    ];
    for (kind, spec, expected) in rows {
        assert_problems(&refusals(kind, spec.clone()), expected, &spec.to_string());
    }
}
