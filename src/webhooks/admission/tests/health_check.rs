//! MachineHealthChecks.

use capstan_api::names::label;

use super::*;

const KIND: &str = "MachineHealthCheck";

#[test]
fn a_health_check_gets_its_clusters_label_and_a_startup_timeout() {
    for (edit, seconds) in [("", 600), ("spec.checks.nodeStartupTimeoutSeconds: 0", 0)] {
        let object = defaulted(KIND, &edited(&valid(KIND), edit), &Value::Null);
        assert_eq!(object["metadata"]["labels"][label::CLUSTER_NAME], "demo");
        assert_eq!(object["spec"]["checks"]["nodeStartupTimeoutSeconds"], seconds);
    }
}

#[test]
fn a_health_check_that_could_not_work_as_meant_is_refused() {
    assert_creations(
        KIND,
        &[
            ("spec.checks.nodeStartupTimeoutSeconds: 30", &[]),
            (
                "spec.checks.nodeStartupTimeoutSeconds: 29",
                &["spec.checks.nodeStartupTimeoutSeconds: must be at least 30"],
            ),
            ("spec.checks.unhealthyNodeConditions: [{type: Ready, status: Unknown}, {type: Own, status: 'True'}]", &[]),
            (
                "spec.checks.unhealthyNodeConditions: [{type: Ready, status: unknown}]",
                &["spec.checks.unhealthyNodeConditions[0].status: is not a status that Ready can have"],
            ),
            (
                "spec.checks.unhealthyNodeConditions: [{type: Own, status: unknown}, {type: ready, status: 'False'},
                 {type: Ready, status: 'True'}]",
                &[
                    "warning spec.checks.unhealthyNodeConditions[0].status: is not a usual status",
                    "warning spec.checks.unhealthyNodeConditions[1].type: matches no condition",
                    "warning spec.checks.unhealthyNodeConditions[2].status: is the status of a healthy Node",
                ],
            ),
            (
                "spec.checks.unhealthyNodeConditions: [{type: Ready, status: unknown}],
                 metadata.labels: {topology.cluster.x-k8s.io/owned: ''}",
                &[],
            ),
            ("spec.selector: {}", &["spec.selector: must not be empty"]),
            ("spec.selector.matchExpressions: [{key: a, operator: In}]", &["spec.selector: is not valid"]),
            ("spec.selector.matchLabels: {cluster.x-k8s.io/cluster-name: demo}", &[]),
            (
                "spec.selector.matchLabels: {cluster.x-k8s.io/cluster-name: other}",
                &["spec.selector.matchLabels[cluster.x-k8s.io/cluster-name]: differs from spec.clusterName"],
            ),
            ("spec.remediation.triggerIf: {unhealthyLessThanOrEqualTo: 40%, unhealthyInRange: '[3-3]'}", &[]),
            (
                "spec.remediation.triggerIf.unhealthyLessThanOrEqualTo: '40'",
                &["spec.remediation.triggerIf.unhealthyLessThanOrEqualTo: must be a number"],
            ),
            (
                "spec.remediation.triggerIf.unhealthyInRange: '[5-3]'",
                &["spec.remediation.triggerIf.unhealthyInRange: must be a range"],
            ),
        ],
    );
    assert_updates(KIND, &[("", "spec.clusterName: other", &["spec.clusterName: cannot be changed"])]);
}
