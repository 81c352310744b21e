//! MachineDeployments, MachineSets and MachineDrainRules.

use capstan_api::names::label;

use super::*;

const GROUPS: [&str; 2] = ["MachineDeployment", "MachineSet"];
const PACE: &str = "spec.rollout.strategy.rollingUpdate";

#[test]
fn a_group_without_a_selector_selects_by_its_name() {
    let own = |key: &str| json!({key: "demo"});
    let both = json!({label::CLUSTER_NAME: "demo", label::DEPLOYMENT_NAME: "demo"});
    for empty in ["null", "{}", "{matchLabels: null}", "{matchLabels: {}, matchExpressions: []}"] {
        for (kind, labels) in [("MachineDeployment", &both), ("MachineSet", &own(label::SET_NAME))] {
            let given = edited(&valid(kind), &format!("spec.selector: {empty}"));
            let object = defaulted(kind, &given, &Value::Null);
            assert_eq!(object["metadata"]["labels"], own(label::CLUSTER_NAME));
            assert_eq!(object["spec"]["selector"]["matchLabels"], *labels, "{kind} {empty}");
            assert_eq!(object["spec"]["template"]["metadata"]["labels"], *labels);
            assert_problems(&problems(kind, &given, &Value::Null), &[], empty);
        }
    }
}

#[test]
fn a_complete_set_is_left_as_it_is_and_a_deployment_is_kept_to_its_cluster() {
    let chosen = "metadata.labels: {cluster.x-k8s.io/cluster-name: demo},
        spec.selector.matchLabels: {a: b}, spec.template.metadata.labels: {a: b, c: d}";
    let set = edited(&valid("MachineSet"), chosen);
    assert_eq!(defaulted("MachineSet", &set, &Value::Null), set);

    let given = edited(&set, "spec.template.spec.version: 1.34.3");
    let expected = edited(
        &set,
        "spec.selector.matchLabels: {a: b, cluster.x-k8s.io/cluster-name: demo},
         spec.template.metadata.labels: {a: b, c: d, cluster.x-k8s.io/cluster-name: demo},
         spec.rollout.strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}",
    );
    assert_eq!(defaulted("MachineDeployment", &given, &Value::Null), expected);
}

#[test]
fn only_a_rolling_update_gets_a_pace() {
    for (given, expected) in [
        ("{type: OnDelete}", "{type: OnDelete}"),
        (
            "{rollingUpdate: {maxUnavailable: 25%}}",
            "{type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 25%}}",
        ),
    ] {
        let with =
            |strategy| edited(&valid("MachineDeployment"), &format!("spec.rollout.strategy: {strategy}"));
        let object = defaulted("MachineDeployment", &with(given), &Value::Null);
        assert_eq!(object["spec"]["rollout"], with(expected)["spec"]["rollout"]);
    }
    let rolling =
        "spec.rollout.strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}";
    assert_updates("MachineDeployment", &[(rolling, "spec.rollout.strategy.type: OnDelete", &[])]);
}

#[test]
fn what_would_stop_the_controller_is_refused() {
    let requiring = |requirement: &str| format!("spec.selector.matchExpressions: [{requirement}]");
    let skipping = |list: &str| {
        format!("metadata.annotations: {{machineset.cluster.x-k8s.io/skip-preflight-checks: '{list}'}}")
    };
    for kind in GROUPS {
        assert_creations(
            kind,
            &[
                ("", &[]),
                ("spec.machineNaming.template: '{{ .machineSet.name }}{{ .random }}'", &[]),
                ("spec.machineNaming.template: fixed", &["spec.machineNaming.template: it does not use"]),
                ("spec.replicas: 10000", &[]),
                ("spec.replicas: 10001", &["spec.replicas: must be between 0 and 10000"]),
                ("spec.replicas: -1", &["spec.replicas"]),
                (
                    "spec.selector.matchLabels: {a: b}",
                    &["spec.template.metadata.labels: must match spec.selector (a=b"],
                ),
                (&requiring("{key: a, operator: DoesNotExist}"), &[]),
                (&requiring("{key: a, operator: Equals}"), &["spec.selector: is not valid: operator"]),
                (
                    &requiring("{key: a b, operator: DoesNotExist}"),
                    &["spec.selector.matchExpressions[0].key"],
                ),
                (
                    &requiring("{key: a, operator: NotIn, values: [b, c d]}"),
                    &["spec.selector.matchExpressions[0].values[1]: is not a label value"],
                ),
                ("metadata: {generateName: a-}", &["spec.selector: has no default without metadata.name"]),
                ("spec.template.spec.clusterName: b", &["spec.template.spec.clusterName: must equal"]),
                ("spec.template.spec.bootstrap: {}", &["spec.template.spec.bootstrap: set"]),
                ("spec.template.spec.version: v1", &["spec.template.spec.version"]),
                (&skipping(""), &[]),
                (&skipping("All"), &[]),
                (&skipping("KubeadmVersionSkew, ControlPlaneIsStable"), &[]),
                (
                    &skipping("All,all"),
                    &[
                        "metadata.annotations[machineset.cluster.x-k8s.io/skip-preflight-checks]: \"all\" is not",
                    ],
                ),
            ],
        );
    }
    let long = format!("metadata.name: {}", "a".repeat(64));
    assert_creations("MachineSet", &[(&long, &[])]);
    let [surge, unavailable] = ["maxSurge", "maxUnavailable"].map(|name| format!("{PACE}.{name}"));
    let stuck = format!("{unavailable}: must not be 0 while maxSurge is 0");
    assert_creations(
        "MachineDeployment",
        &[
            (&long, &["metadata.name: a MachineDeployment's name must fit in a label"]),
            (&format!("{PACE}: {{maxSurge: 0, maxUnavailable: 1%}}"), &[]),
            (&format!("{surge}: 0"), &[&stuck]),
            (&format!("{PACE}: {{maxSurge: 0%, maxUnavailable: 0%}}"), &[&stuck]),
            (&format!("{surge}: -1"), &[&surge]),
            (&format!("{unavailable}: some"), &[&unavailable]),
            (
                &format!("{surge}: 4294967296"),
                &["spec.rollout: holds a number or a time that is out of range"],
            ),
            ("spec.remediation.maxInFlight: half", &["spec.remediation.maxInFlight: must be a number"]),
        ],
    );
}

#[test]
fn a_stored_fault_neither_hides_a_new_one_nor_blocks_other_edits() {
    let unmatched = "spec.selector.matchLabels: {a: b}";
    let twice = format!("{unmatched}, {PACE}.maxSurge: 0");
    assert_updates(
        "MachineDeployment",
        &[
            (unmatched, &format!("{PACE}.maxSurge: 0"), &[PACE]),
            (unmatched, "spec.template.metadata.labels: {c: d}", &[]),
            (unmatched, "spec.selector.matchLabels: {a: c}", &["spec.template.metadata.labels"]),
            (&twice, "spec.template.metadata.labels: {a: b}", &[]),
        ],
    );
}

#[test]
fn a_selector_is_quoted_briefly_and_on_one_line() {
    let selector = format!(r#"spec.selector.matchLabels: {{a: "b\n{}"}}"#, "c".repeat(5000));
    let found = problems("MachineSet", &edited(&valid("MachineSet"), &selector), &Value::Null);
    assert!(
        found.len() == 2 && found.iter().all(|line| line.len() < 600 && !line.contains('\n')),
        "{found:?}"
    );
}

#[test]
fn a_scale_is_judged_by_its_count_alone() {
    for kind in GROUPS {
        let hook = hook(kind, false).unwrap();
        let is_allowed = |count: i32| {
            let scale = |count| json!({"metadata": {"name": "demo"}, "spec": {"replicas": count}});
            let request = json!({
                "uid": "7", "operation": "UPDATE", "subResource": "scale", "object": scale(count), "oldObject": scale(3),
            });
            let body = json!({"request": request}).to_string();
            review(&hook.path(), body.as_bytes(), &no_facts()).unwrap()["response"]["allowed"] == true
        };
        assert_eq!([0, 10_000, 10_001].map(is_allowed), [true, true, false]);
    }
}

#[test]
fn a_drain_rule_needs_sound_selectors_and_an_order_only_to_drain() {
    let bad = "{matchExpressions: [{key: a, operator: In}]}";
    assert_creations(
        "MachineDrainRule",
        &[
            ("spec.drain.order: -5, spec.pods: [{selector: {}}]", &[]),
            ("spec.drain: {behavior: Skip}", &[]),
            ("spec.drain: {behavior: Skip, order: 0}", &["spec.drain.order: is only for"]),
            ("spec.drain: {behavior: WaitCompleted, order: 1}", &["spec.drain.order"]),
            (
                &format!("spec.machines: [{{selector: {bad}}}, {{clusterSelector: {bad}}}]"),
                &["spec.machines[0].selector: is not valid: In on", "spec.machines[1].clusterSelector"],
            ),
            (
                &format!("spec.pods: [{{selector: {{matchLabels: {{a: b c}}}}, namespaceSelector: {bad}}}]"),
                &["spec.pods[0].selector.matchLabels[a]: is not a label", "spec.pods[0].namespaceSelector"],
            ),
        ],
    );
}
