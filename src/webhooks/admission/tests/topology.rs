use capstan_api::Key;
use capstan_api::names::annotation::{
    AUTOSCALER_MIN_SIZE, SKIP_CLASS_NAME_CHECK, SKIP_VERSION_CHECK, UPGRADE_CONCURRENCY,
};

use super::*;

const KIND: &str = "Cluster";

fn cluster(edit: &str) -> Value {
    let base = "metadata.namespace: team, spec.topology: {classRef: {name: a}, version: v1.34.3}";
    edited(&edited(&valid(KIND), base), edit)
}

/// Each class is given by its key, and an edit to the valid one.
fn related(classes: &[(&str, &str)], control_plane: Option<Value>) -> Result<RelatedObjects, String> {
    let classes = classes.iter().map(|(key, edit)| {
        let (namespace, name) = key.split_once('/').unwrap();
        (Key::new(namespace, name), ClassLookup::read(&edited(&valid("ClusterClass"), edit).to_string()))
    });
    Ok(RelatedObjects { classes: classes.collect(), control_plane, ..RelatedObjects::default() })
}

fn web(fields: &str) -> String {
    format!("spec.topology.workers.machineDeployments: [{{class: web, name: a, {fields}}}]")
}

#[test]
fn a_topology_must_fit_its_class() {
    let at = |rest: &str| format!("spec.topology.workers.machineDeployments[0].{rest}");
    let hosted = "spec.controlPlane.machineInfrastructure: null";
    let rows: &[(&str, &str, &[&str])] = &[
        ("", &web("replicas: 1"), &[]),
        ("", &web("replicas: -2"), &[&at("replicas")]),
        (
            "",
            "spec.topology.controlPlane.replicas: -1",
            &["spec.topology.controlPlane.replicas: must not be"],
        ),
        (
            "",
            "spec.topology.workers.machinePools: [{class: batch, name: a, replicas: -2}]",
            &["spec.topology.workers.machinePools[0].replicas: must not be negative"],
        ),
        (
            "",
            "spec.topology.controlPlane.replicas: 2",
            &["warning spec.topology.controlPlane.replicas: if etcd"],
        ),
        (hosted, "spec.topology.controlPlane.replicas: 2", &[]),
        (hosted, "spec.topology.controlPlane.replicas: 0", &[]),
        ("", "metadata.annotations: {before-upgrade.hook.cluster.cluster.x-k8s.io/backup: ''}", &[]),
        (
            "",
            "spec.topology.classRef.namespace: other",
            &["warning spec.topology.classRef: ClusterClass other/a does not"],
        ),
        (
            "",
            "spec.topology.workers.machinePools: [{class: web, name: a}]",
            &["spec.topology.workers.machinePools[0].class"],
        ),
        (
            "",
            "spec.topology.workers.machinePools: [{class: batch, name: a}, {class: batch, name: a}, {class: batch, name: a-}]",
            &["spec.topology.workers.machinePools[1].name", "spec.topology.workers.machinePools[2].name"],
        ),
        ("", &web("healthCheck: {enabled: true}"), &[&at("healthCheck.enabled")]),
        (
            "",
            &web("healthCheck: {enabled: true, checks: {nodeStartupTimeoutSeconds: 5}}"),
            &[&at("healthCheck.checks")],
        ),
        ("", "spec.topology.controlPlane.healthCheck.enabled: true", &[]),
        (
            hosted,
            "spec.topology.controlPlane.healthCheck.checks: {}",
            &["spec.topology.controlPlane.healthCheck: has no"],
        ),
        (
            "",
            &web(&format!("replicas: 1, metadata: {{annotations: {{{AUTOSCALER_MIN_SIZE}: '1'}}}}")),
            &[&at("replicas")],
        ),
        ("", &web("taints: [{key: node.kubernetes.io/a}]"), &[&at("taints[0].key")]),
        ("", &web("replicas: 9999999999"), &["spec.topology: holds a number"]),
        (
            "",
            &format!("metadata.annotations: {{{UPGRADE_CONCURRENCY}: '0'}}"),
            &["metadata.annotations[topology"],
        ),
        (
            "",
            "spec.topology.variables: [{name: size, value: SECRET}]",
            &["spec.topology.variables[size].value: must be"],
        ),
        ("spec.kubernetesVersions: [v1.34.3]", "spec.topology.version: 1.34.3", &[]),
        ("spec.kubernetesVersions: [v1.34.4]", "", &["spec.topology.version: v1.34.3 is not among"]),
        (
            "spec.patches: [{name: a, external: {discoverVariablesExtension: b.c}}]",
            "spec.topology.variables: [{name: b, value: 1}]",
            &["warning spec.topology.classRef"],
        ),
    ];
    for (class, edit, expected) in rows {
        let (object, related) = (cluster(edit), related(&[("team/a", class)], None));
        assert_problems(&problems_given(KIND, &object, &Value::Null, &related), expected, edit);
        // A Cluster that is stored with the fault can still lose its finalizers without a read, and gain a default.
        let stored = edited(&object, "metadata.finalizers: [a]");
        assert_eq!(needed(KIND, &object, &stored), ObjectsToRead::default());
        assert_problems(&problems(KIND, &object, &stored), &[], edit);
        let found = problems_given(
            KIND,
            &edited(&object, "spec.topology.controlPlane.replicas: 3"),
            &stored,
            &related,
        );
        assert!(found.iter().all(|line| line.starts_with("warning")), "{edit}: {found:?}");
    }
}

#[test]
fn defaults_reach_every_scope_and_touch_nothing_else() {
    let class = "spec.variables: [{name: disk, schema: {openAPIV3Schema:
        {type: object, default: {}, properties: {size: {type: integer, default: 9}}}}}]";
    let shape = |value: &str, top: &str| {
        let overrides = format!("variables: {{overrides: [{{name: disk, value: {value}}}]}}");
        let group = web(&format!("metadata: {{labels: {{}}}}, {overrides}"));
        cluster(&format!("{group}, spec.topology.controlPlane: {{{overrides}}}, {top}"))
    };
    let given = shape("{}", "spec.topology.version: 1.34.3");
    let expected = shape("{size: 9}", "spec.topology.variables: [{name: disk, value: {size: 9}}]");
    assert_eq!(defaulted_given(KIND, &given, &Value::Null, &related(&[("team/a", class)], None)), expected);
}

#[test]
fn a_stored_fault_in_a_variable_may_stay_but_not_change() {
    let size = |value: &str| cluster(&format!("spec.topology.variables: [{{name: size, value: {value}}}]"));
    let found = problems_given(KIND, &size("worse"), &size("bad"), &related(&[("team/a", "")], None));
    assert_problems(&found, &["spec.topology.variables[size].value"], "");
}

#[test]
fn a_version_is_judged_by_what_the_control_plane_runs() {
    const CHAINED: &str = "spec.kubernetesVersions: [v1.33.0, v1.34.3, v1.35.0, v1.36.0]";
    const SKIPS: &[&str] = &["spec.topology.version: going from v1.34 to v1.36 skips"];
    const GOES_BACK: &[&str] = &["spec.topology.version: the control plane has"];
    let running = |versions: &[&str]| {
        let counts: Value = versions.iter().map(|version| json!({"version": version})).collect();
        json!({"versions": counts, "initialization": {"controlPlaneInitialized": true}})
    };
    let (old, mixed) = (running(&["v1.34.3+distro1"]), running(&["v1.34.3", "v1.35.0"]));
    let oldest_only = json!({"version": "v1.34", "initialized": true});
    let never_started = json!({"replicas": 1, "versions": [{"version": "v1.35.9"}]});
    let rows: &[(&str, &Value, &str, &str, &[&str])] = &[
        ("", &old, "v1.34.3", "v1.35.0", &[]),
        ("", &old, "v1.34.3", "v1.36.0", SKIPS),
        ("", &old, "v1.34.3", "v1.34.2", GOES_BACK),
        ("", &old, "v1.35.9", "v1.34.3", &[]),
        ("", &old, "v1.35.9", "v1.35.0", &[]),
        ("", &old, "v1.35.0", "v1.36.0", SKIPS),
        ("", &mixed, "v1.35.0", "v1.35.1", &[]),
        ("", &mixed, "v1.35.0", "v1.34.3", GOES_BACK),
        ("", &mixed, "v1.35.0", "v1.36.0", SKIPS),
        (CHAINED, &mixed, "v1.35.0", "v1.36.0", &[]),
        (CHAINED, &old, "v1.34.3", "v1.33.0", GOES_BACK),
        ("", &never_started, "v1.35.9", "v1.33.0", &[]),
        ("", &oldest_only, "v1.35.0", "v1.34.3", GOES_BACK),
        ("", &Value::Null, "v1.35.0", "v1.34.3", GOES_BACK),
    ];
    for (class, status, before, wanted, expected) in rows {
        let related =
            related(&[("team/a", class)], Some(json!({"spec": {"version": before}, "status": status})));
        let [stored, object] =
            [before, wanted].map(|version| cluster(&format!("spec.topology.version: {version}")));
        let case = format!("{status} from {before} to {wanted}");
        assert!(needed(KIND, &object, &stored).control_plane.is_some());
        assert_problems(&problems_given(KIND, &object, &stored, &related), expected, &case);
        let unchecked = edited(&object, &format!("metadata.annotations: {{{SKIP_VERSION_CHECK}: ''}}"));
        assert_problems(
            &problems_given(KIND, &unchecked, &stored, &related),
            &["warning spec.topology.version"],
            &case,
        );
    }
}

#[test]
fn without_a_control_plane_object_the_cluster_says_what_has_run() {
    let rows: &[(&str, &[&str])] = &[
        ("spec.controlPlaneRef: null", &[]),
        ("status.controlPlane.versions: [{version: v1.33.0}]", &[]),
        ("", &["spec.topology.version: the control plane has v1.34.3"]),
    ];
    for (before, expected) in rows {
        let stored = cluster(before);
        let object = edited(&stored, "spec.topology.version: v1.33.0");
        assert_problems(
            &problems_given(KIND, &object, &stored, &related(&[("team/a", "")], None)),
            expected,
            before,
        );
    }
}

#[test]
fn a_cluster_moves_only_to_a_class_that_suits_its_objects() {
    const UNSUITED: &str = "spec.topology.classRef: the new class does not suit this Cluster: ";
    let other = "spec.infrastructure.templateRef.kind: OtherTemplate";
    let built = "spec.infrastructureRef.kind: Net, spec.controlPlaneRef.kind: Plane";
    let unbuilt = "spec.infrastructureRef: null, spec.controlPlaneRef: null";
    let check = |before: &str, classes: &[(&str, &str)], expected: &[&str]| {
        let stored = cluster(before);
        let object = edited(&stored, "spec.topology.classRef: {name: b, namespace: shared}");
        assert_eq!(needed(KIND, &object, &stored).classes, [Key::new("shared", "b"), Key::new("team", "a")]);
        assert_problems(
            &problems_given(KIND, &object, &stored, &related(classes, None)),
            expected,
            &format!("{classes:?}"),
        );
    };
    check(built, &[("team/a", ""), ("shared/b", "")], &[]);
    check(
        built,
        &[("team/a", ""), ("shared/b", other)],
        &[&format!("{UNSUITED}its spec.infrastructure.templateRef")],
    );
    check(built, &[("shared/b", "")], &[]);
    check(
        built,
        &[("shared/b", other)],
        &[&format!("{UNSUITED}spec.infrastructureRef is not of kind Other.example.com")],
    );
    check(built, &[("team/a", "")], &["spec.topology.classRef: ClusterClass shared/b does not exist"]);
    check(unbuilt, &[("shared/b", other)], &[]);
    check(unbuilt, &[], &["warning spec.topology.classRef"]);

    let (stored, related) =
        (edited(&cluster(built), "spec.topology: null"), related(&[("team/a", "")], None));
    assert_problems(
        &problems_given(KIND, &cluster(built), &stored, &related),
        &["spec.topology: cannot be added"],
        "",
    );
    let adopted = cluster(&format!("{built}, metadata.annotations: {{{SKIP_CLASS_NAME_CHECK}: ''}}"));
    assert_problems(&problems_given(KIND, &adopted, &stored, &related), &[], "");
}

#[test]
fn a_failed_read_refuses_the_request_and_says_to_try_again() {
    let response =
        send_given(hook(KIND, false).unwrap(), &cluster(""), &Value::Null, &Err("no reply".to_owned()));
    assert_eq!((&response["allowed"], &response["status"]["code"]), (&json!(false), &json!(500)));
    assert_eq!(response["status"]["message"], "this cannot be checked just now, so try again: no reply");
}

#[test]
fn the_control_planes_count_must_suit_the_classs_template() {
    const KUBEADM: &str =
        "apiVersion: controlplane.cluster.x-k8s.io/v1beta2, kind: KubeadmControlPlaneTemplate";
    const AT: &str = "spec.topology.controlPlane.replicas";
    let patch = |path: &str| {
        let selector = format!("{{{KUBEADM}, matchResources: {{controlPlane: true}}}}");
        let step = format!(
            "{{op: add, path: /spec/template/spec/kubeadmConfigSpec/{path}, valueFrom: {{variable: size}}}}"
        );
        format!("spec.patches: [{{name: a, definitions: [{{selector: {selector}, jsonPatches: [{step}]}}]}}]")
    };
    let external = "spec.template.spec.kubeadmConfigSpec.clusterConfiguration.etcd.external: {}";
    let no_surge = "spec.template.spec.rollout.strategy.rollingUpdate.maxSurge: 0";
    for (count, template, patches, expected) in [
        (3, no_surge, "", None),
        (2, "", "", Some(format!("{AT}: an even number"))),
        (2, "", &patch("clusterConfiguration/etcd/local/imageTag"), Some(format!("{AT}: an even number"))),
        (2, "", &patch("clusterConfiguration/etcd"), Some(format!("warning {AT}: if etcd"))),
        (2, external, "", None),
        (0, "", "", Some(format!("{AT}: must be 1 or more"))),
        (1, no_surge, "", Some(format!("{AT}: must be 3 or more"))),
    ] {
        let class = format!("spec.controlPlane.templateRef: {{{KUBEADM}, name: a}}, {patches}");
        let mut related = related(&[("team/a", &class)], None);
        related.as_mut().unwrap().control_plane_template =
            Some(edited(&valid("KubeadmControlPlaneTemplate"), template));
        let object = cluster(&format!("{AT}: {count}"));
        let found = problems_given(KIND, &object, &cluster(&format!("{AT}: 5")), &related);
        assert_problems(&found, expected.as_deref().as_slice(), &format!("{count}, {template}, {patches}"));
        let elsewhere = edited(&object, &web("replicas: 1"));
        assert_problems(&problems_given(KIND, &elsewhere, &object, &related), &[], "a count that is stored");
    }
}

#[test]
fn a_paused_class_gives_no_defaults() {
    let related = related(&[("team/a", "metadata.annotations: {cluster.x-k8s.io/paused: ''}")], None);
    assert_eq!(defaulted_given(KIND, &cluster(""), &Value::Null, &related), cluster(""));
}
