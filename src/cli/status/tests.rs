use capstan_api::Timestamp;
use serde_json::{Value, json};

use super::row::Severity;
use super::*;
use crate::cli::screen::{Layout, Printable};

/// A converged Cluster, with these changes to its fields and conditions.
fn row(name: &str, patch: Value, conditions: &[(&str, &str, &str, &str)]) -> Row {
    let expiry = "The first certificate to expire is machines, on 2027-06-01";
    let usual = [
        ("Converged", "True", "Converged", ""),
        ("Available", "True", "Available", ""),
        ("CertificatesExpiring", "False", "NotExpiring", expiry),
    ];
    let conditions = conditions.iter().chain(&usual).map(|(r#type, status, reason, message)| {
        json!({
            "type": r#type, "status": status, "reason": reason, "message": message, "observedGeneration": 1,
            "lastTransitionTime": "1970-01-01T00:00:00Z",
        })
    });
    let counts = json!({
        "desiredReplicas": 3, "availableReplicas": 3, "upToDateReplicas": 3, "versions": [{"version": "v1.9.0"}],
    });
    let mut cluster = json!({
        "metadata": {"namespace": "shop", "name": name, "generation": 1},
        "spec": {"topology": {"classRef": {"name": "small"}, "version": "v1.10.0"}},
        "status": {
            "observedGeneration": 1, "initialization": {"controlPlaneInitialized": true},
            "conditions": Vec::from_iter(conditions), "controlPlane": counts, "workers": counts,
        },
    });
    json_patch::merge(&mut cluster, &patch);
    Row::of(&serde_json::from_value(cluster).unwrap())
}

#[test]
fn a_row_shows_the_running_versions_the_progress_and_the_first_cause() {
    let upgraded = json!({"versions": [{"version": "v1.10.0"}]});
    let rolling = row(
        "rolling",
        json!({"status": {"controlPlane": upgraded, "workers": {"upToDateReplicas": 1}}}),
        &[
            ("Converged", "False", "RollingOut", "Upgrading"),
            ("RollingOut", "True", "RollingOut", ""),
            (
                "WorkerMachinesReady",
                "False",
                "NotReady",
                "* Machine a:\n  * NodeHealthy: \u{1b}[2J\n* Machine b: x",
            ),
        ],
    );
    let clusters =
        vec![row("paused", json!({"spec": {"paused": true}}), &[]), rolling, row("fine", json!({}), &[])];
    let layout = Layout {
        now: Timestamp::from_second(90).unwrap(),
        is_terminal: false,
        has_colour: false,
        columns: 200,
    };
    assert_eq!(
        Report { namespace: Some("shop".to_owned()), clusters, error: None }.page(layout).lines(usize::MAX),
        [
            "NAME     CLASS  VERSIONS        STATE       UPDATED  HEALTH                HOLDS   CERTIFICATE          FOR    BLOCKER",
            "paused   small  v1.9.0          Paused               Available 6/6, stale  Paused  2027-06-01 machines",
            "rolling  small  v1.9.0,v1.10.0  RollingOut  4/6      Available 6/6                 2027-06-01 machines  1m30s  Machine a: NodeHealthy: \\u001b[2J",
            "fine     small  v1.9.0          Converged            Available 6/6                 2027-06-01 machines",
            "",
            "3 Clusters: 1 with a warning, 1 in progress, 1 converged.",
        ]
    );
}

#[test]
fn only_a_cluster_with_nothing_to_look_at_is_ok() {
    let unavailable = ("Available", "False", "NotAvailable", "down");
    let new = json!({"status": {"initialization": null}});
    for (patch, conditions, severity, state) in [
        (json!({}), vec![], Severity::Ok, "Converged"),
        (json!({"metadata": {"generation": 2}}), vec![], Severity::Progressing, "Progressing"),
        (
            new.clone(),
            vec![("TopologyReconciled", "False", "TemplateMissing", "")],
            Severity::Problem,
            "Provisioning",
        ),
        (new, vec![unavailable], Severity::Progressing, "Provisioning"),
        (json!({}), vec![("CertificatesExpiring", "True", "Expiring", "")], Severity::Warning, "Converged"),
        (
            json!({}),
            vec![("Converged", "False", "NotAvailable", ""), unavailable],
            Severity::Problem,
            "NotAvailable",
        ),
        (json!({}), vec![("Stalled", "True", "DrainStalled", "a budget")], Severity::Problem, "Stalled"),
    ] {
        let row = row("a", patch.clone(), &conditions);
        assert_eq!((row.severity, row.state.as_str()), (severity, state), "{patch} {conditions:?}");
    }
}
