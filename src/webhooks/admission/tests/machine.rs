//! Machines, MachinePools, and what all groups of workers share.

use capstan_api::names::annotation::{AUTOSCALER_MAX_SIZE, AUTOSCALER_MIN_SIZE};

use super::*;

const GROUPS: [&str; 3] = ["MachineDeployment", "MachineSet", "MachinePool"];
const LABELLED: &str = "metadata.labels: {cluster.x-k8s.io/cluster-name: demo}";

fn autoscaled(min: &str, max: &str) -> String {
    format!("metadata.annotations: {{{AUTOSCALER_MIN_SIZE}: '{min}', {AUTOSCALER_MAX_SIZE}: '{max}'}}")
}

#[test]
fn defaults_touch_nothing_else() {
    let timeout = "spec.deletion.nodeDeletionTimeoutSeconds: 10";
    for (kind, given, added) in [
        ("Machine", "", &*format!("{LABELLED}, {timeout}")),
        (
            "Machine",
            "spec.version: 1.34.3-rc.1+a, spec.novel: {}, spec.taints: [], spec.deletion.nodeDrainTimeoutSeconds: 5",
            &format!("{LABELLED}, {timeout}, spec.version: v1.34.3-rc.1+a"),
        ),
        (
            "Machine",
            "metadata.labels: {a: b, cluster.x-k8s.io/cluster-name: other}, spec.deletion.nodeDeletionTimeoutSeconds: 0",
            "metadata.labels: {a: b, cluster.x-k8s.io/cluster-name: demo}",
        ),
        ("Machine", "spec.version: latest, spec.clusterName: not a label", timeout),
        ("Machine", "spec: null", ""),
        ("Machine", "spec: [1]", ""),
        ("Machine", "metadata.labels: 5, spec.deletion: soon", ""),
        (
            "MachinePool",
            "spec.template.spec.version: 1.34.3",
            &format!(
                "{LABELLED}, spec.template.spec.version: v1.34.3,
                 spec.template.spec.deletion.nodeDeletionTimeoutSeconds: 10"
            ),
        ),
        ("MachinePool", "spec: null", ""),
        ("Cluster", "", ""),
        ("Cluster", "spec.topology.version: 1.34.3", "spec.topology.version: v1.34.3"),
        (
            "ControlPlane",
            "spec.rollout.strategy.rollingUpdate.maxSurge: 0",
            "spec.rollout.strategy.type: RollingUpdate",
        ),
        ("ControlPlane", "spec.version: 1.34.3", "spec.version: v1.34.3"),
    ] {
        let object = edited(&valid(kind), given);
        assert_eq!(defaulted(kind, &object, &Value::Null), edited(&object, added), "{kind} {given}");
    }
}

#[test]
fn a_group_without_replicas_keeps_its_size_within_the_autoscalers_range() {
    let (range, only_min) =
        (autoscaled("3", "5"), format!("metadata.annotations: {{{AUTOSCALER_MIN_SIZE}: '3'}}"));
    let never_set = |status: &str| format!("spec.replicas: null, status: {status}");
    for (annotations, stored, replicas) in [
        ("", None, 1),
        (&only_min, None, 1),
        (&range, None, 3),
        (&autoscaled("0", "0"), None, 0),
        ("", Some("spec.replicas: 9"), 9),
        ("", Some("spec.replicas: 0"), 0),
        (&range, Some("spec.replicas: 1"), 3),
        (&range, Some("spec.replicas: 4, status.replicas: 5"), 4),
        (&range, Some("spec.replicas: 9"), 5),
        (&range, Some(&never_set("{replicas: 4}")), 4),
        ("", Some(&never_set("{replicas: 0}")), 1),
    ] {
        for kind in GROUPS {
            let group = edited(&valid(kind), &format!("spec.replicas: null, {annotations}"));
            let stored = stored.map_or(Value::Null, |edit| edited(&valid(kind), edit));
            let found = defaulted(kind, &group, &stored)["spec"]["replicas"].take();
            assert_eq!(found, replicas, "{kind} {annotations} {stored}");
        }
    }
    for kind in GROUPS {
        assert_eq!(defaulted(kind, &edited(&valid(kind), &range), &Value::Null)["spec"]["replicas"], 2);
        let unbounded = format!("spec.replicas: null, {}", autoscaled("3", "many"));
        assert_updates(kind, &[("", &unbounded, &["metadata.annotations["])]);
    }
    let emptied = never_set("{replicas: 0, initialization: {infrastructureProvisioned: true}}");
    let pool = edited(&valid("MachinePool"), &emptied);
    assert_eq!(defaulted("MachinePool", &pool, &pool)["spec"]["replicas"], 0);
}

#[test]
fn a_machine_needs_bootstrap_data_and_a_sound_version() {
    assert_creations(
        "Machine",
        &[
            ("", &[]),
            ("spec.version: null", &[]),
            ("spec.version: 1.34.3", &[]),
            ("spec.version: '1.34'", &[r#"spec.version: "1.34" is not a Kubernetes version: write"#]),
            ("spec.version: vv1.34.3", &["spec.version"]),
            ("spec.clusterName: a b", &["spec.clusterName: a Cluster's name must fit"]),
            ("spec.bootstrap: {}", &["spec.bootstrap: set configRef"]),
            ("spec.bootstrap: {dataSecretName: ''}", &[]),
            ("spec.bootstrap: {}, metadata.labels: {cluster.x-k8s.io/pool-name: a}", &[]),
            ("spec.bootstrap: {}, metadata.ownerReferences: [{kind: MachinePool}]", &[]),
        ],
    );
    for kind in GROUPS.into_iter().chain(["Machine"]) {
        let moved = "spec.clusterName: b, spec.template.spec.clusterName: b";
        assert_updates(kind, &[("", moved, &[r#"spec.clusterName: cannot be changed: keep "demo""#])]);
    }
}

#[test]
fn taints_that_belong_to_others_are_refused() {
    let long = format!("example.com/{}", "a".repeat(64));
    for (key, for_worker, for_control_plane) in [
        ("example.com/gpu", true, true),
        ("node.kubernetes.io/out-of-service", true, true),
        ("node-role.kubernetes.io/control-plane", false, true),
        ("node-role.kubernetes.io/master", false, false),
        ("node.kubernetes.io/not-ready", false, false),
        ("node.cloudprovider.kubernetes.io/uninitialized", false, false),
        ("node.cluster.x-k8s.io/uninitialized", false, false),
        ("node.cluster.x-k8s.io/outdated-revision", false, false),
        (&long, false, false),
    ] {
        for (kind, spec, more, is_allowed) in [
            ("Machine", "spec", "", for_worker),
            ("Machine", "spec", "metadata.labels: {cluster.x-k8s.io/control-plane: ''}", for_control_plane),
            ("MachineDeployment", "spec.template.spec", "", for_worker),
            ("MachineSet", "spec.template.spec", "", for_worker),
            ("MachinePool", "spec.template.spec", "", for_worker),
            ("ControlPlane", "spec.machineTemplate.spec", "", for_control_plane),
            ("ControlPlaneTemplate", "spec.template.spec.machineTemplate.spec", "", for_control_plane),
        ] {
            let problem = [&*format!("{spec}.taints[0].key")];
            let expected = if is_allowed { &[][..] } else { &problem };
            assert_creations(kind, &[(&format!("{spec}.taints: [{{key: {key}}}], {more}"), expected)]);
        }
    }
}

#[test]
fn a_pool_is_checked_as_its_machines_will_be() {
    let unsized_pool = |min, max| format!("spec.replicas: null, {}", autoscaled(min, max));
    let [min, max] =
        [AUTOSCALER_MIN_SIZE, AUTOSCALER_MAX_SIZE].map(|key| format!("metadata.annotations[{key}]"));
    assert_creations(
        "MachinePool",
        &[
            ("", &[]),
            ("spec.template.spec.bootstrap: {}", &["spec.template.spec.bootstrap: set"]),
            ("spec.template.spec.clusterName: b", &["spec.template.spec.clusterName: differs"]),
            ("spec.template.spec.version: v1", &["spec.template.spec.version"]),
            (&autoscaled("few", "5"), &[]),
            (&unsized_pool("few", "5"), &[&min]),
            (&unsized_pool("-1", "5"), &[&min]),
            (&unsized_pool("3", "2"), &[&max]),
            (&unsized_pool("3", "4294967296"), &[&max]),
        ],
    );
}

#[test]
fn metadata_for_other_objects_follows_kubernetes_rules() {
    let large = format!("{{annotations: {{a: {}}}}}", "b".repeat(256 * 1024));
    for (kind, path) in [
        ("MachineDeployment", "spec.template.metadata"),
        ("MachineSet", "spec.template.metadata"),
        ("MachinePool", "spec.template.metadata"),
        ("KubeadmConfigTemplate", "spec.template.metadata"),
        ("ControlPlane", "spec.machineTemplate.metadata"),
        ("ControlPlaneTemplate", "spec.template.metadata"),
        ("ControlPlaneTemplate", "spec.template.spec.machineTemplate.metadata"),
    ] {
        for (metadata, problem) in [
            ("{labels: {a.b/C_d.e: '', f: G-1}, annotations: {Example.com/a: any text}}", None),
            ("{labels: {a: SECRET!}}", Some("labels[a]: is not a label value")),
            ("{labels: {Example.com/a: b}}", Some("labels[Example.com/a]")),
            ("{labels: {a/b/c: d}}", Some("labels[a/b/c]")),
            ("{labels: {/a: b}}", Some("labels[/a]")),
            (r#"{annotations: {"a\nb": SECRET}}"#, Some(r#"annotations[a\nb]: "a\nb" is not a key"#)),
            (&large, Some("annotations: are over 256 KiB")),
        ] {
            let problem = problem.map(|problem| format!("{path}.{problem}"));
            assert_creations(kind, &[(&format!("{path}: {metadata}"), problem.as_deref().as_slice())]);
        }
    }
}
