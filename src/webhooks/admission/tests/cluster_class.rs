use capstan_api::Key;

use super::*;

pub(super) const CLASS: &str = "{
    infrastructure: {templateRef: {apiVersion: example.com/v1, kind: NetTemplate, name: a}},
    controlPlane: {
        templateRef: {apiVersion: example.com/v1, kind: PlaneTemplate, name: a},
        machineInfrastructure: HOSTS, healthCheck: {checks: {nodeStartupTimeoutSeconds: 60}}},
    workers: {machineDeployments: [{class: web, WORKER}], machinePools: [{class: batch, WORKER}]},
    variables: [{name: size, required: true, schema: {openAPIV3Schema: {type: integer, default: 3}}}]}";

const KIND: &str = "ClusterClass";

fn deployment(fields: &str) -> String {
    format!("spec.workers.machineDeployments: [{{class: web, WORKER, {fields}}}]")
}

#[test]
fn a_class_needs_templates_and_settings_that_its_objects_can_have() {
    const WEB: &str = "spec.workers.machineDeployments[0]";
    let at = |rest: &str| format!("{WEB}.{rest}");
    assert_creations(
        KIND,
        &[
            ("", &[]),
            (
                "spec.infrastructure.templateRef.kind: Net",
                &["spec.infrastructure.templateRef.kind: \"Net\" is no"],
            ),
            (
                "spec.infrastructure.templateRef: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate}",
                &["spec.infrastructure.templateRef.kind: \"KubeadmConfigTemplate\" makes a bootstrap config"],
            ),
            (
                "spec.infrastructure.templateRef.kind: NetMachineTemplate",
                &["warning spec.infrastructure.templateRef.kind: \"NetMachineTemplate\" seems to make"],
            ),
            ("spec.controlPlane.templateRef.kind: Template", &["spec.controlPlane.templateRef.kind"]),
            (
                "spec.workers.machinePools: [{class: a, WORKER}, {class: a, WORKER}]",
                &["spec.workers.machinePools[1].class"],
            ),
            (
                "spec.controlPlane.machineInfrastructure: null",
                &["spec.controlPlane.healthCheck: has no Machines"],
            ),
            (
                "spec.controlPlane.healthCheck.checks.nodeStartupTimeoutSeconds: 5",
                &["spec.controlPlane.healthCheck.checks"],
            ),
            (&deployment("metadata: {labels: {a: '-'}}"), &[&at("metadata.labels[a]")]),
            (&deployment("taints: [{key: node-role.kubernetes.io/control-plane}]"), &[&at("taints[0].key")]),
            (
                &deployment("healthCheck: {remediation: {maxInFlight: few}}"),
                &[&at("healthCheck.remediation.maxInFlight")],
            ),
            (
                &deployment("rollout: {strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0}}}"),
                &[&at("rollout.strategy.rollingUpdate.maxUnavailable: must not be 0")],
            ),
            (&deployment("naming: {template: '{{ .machineDeployment.topologyName }}-{{ .random }}'}"), &[]),
            (&deployment("naming: {template: '{{ .machinePool.topologyName }}'}"), &[&at("naming.template")]),
            (
                "spec.controlPlane.naming.template: '{{ .cluster.name }}_'",
                &["spec.controlPlane.naming.template: gives"],
            ),
            (
                "spec.infrastructure.naming.template: '{{ .random'",
                &["spec.infrastructure.naming.template: is not"],
            ),
            (
                "spec.variables: [{name: a, schema: {openAPIV3Schema: {type: array, x-metadata: {labels: {a: '-'}}}}}]",
                &[
                    "spec.variables[0].schema.openAPIV3Schema.x-metadata",
                    "spec.variables[a].schema.openAPIV3Schema.items",
                ],
            ),
            ("spec.upgrade.external.generateUpgradePlanExtension: a", &[]),
            (
                "spec.patches: [{name: a, external: {}}]",
                &["spec.patches[0].external: set generatePatchesExtension"],
            ),
            ("spec.patches: [{name: a, external: {generatePatchesExtension: a.b}}]", &[]),
        ],
    );
}

#[test]
fn versions_are_in_order_and_skip_no_minor() {
    let list = |versions: &str| format!("spec.kubernetesVersions: [{versions}]");
    assert_creations(
        KIND,
        &[
            (&list("v1.33.0-rc.1, v1.33.0, v1.33.0+b, v1.33.0+a, v1.34.1"), &[]),
            (
                &list("v1.33.0, v1.35.0"),
                &["spec.kubernetesVersions[1]: skips a minor version: list a version of v1.34"],
            ),
            (&list("v1.34.0, v1.33.9"), &["spec.kubernetesVersions[1]: must be later"]),
            (&list("v1.34.0, v1.34.0"), &["spec.kubernetesVersions[1]: must be later"]),
            (&list("v1.34"), &["spec.kubernetesVersions[0]"]),
        ],
    );
}

#[test]
fn a_patch_must_select_something_and_have_a_value_that_exists() {
    let patch = |uses: &str, operation: &str| {
        let selector =
            format!("{{apiVersion: example.com/v1, kind: HostTemplate, matchResources: {{{uses}}}}}");
        format!(
            "spec.patches: [{{name: a, definitions: [{{selector: {selector}, jsonPatches: [{{{operation}}}]}}]}}]"
        )
    };
    let check = |edit: String, place: &str, problem: &str| {
        let expected = format!("spec.patches[0].definitions[0].{place}{problem}");
        let expected = if problem.is_empty() { vec![] } else { vec![expected.as_str()] };
        assert_creations(KIND, &[(&edit, &expected)]);
    };
    for (uses, problem) in [
        ("controlPlane: true, machineDeploymentClass: {names: [web, 'w*', '*b', '*']}", ""),
        ("controlPlane: false", ": selects nothing"),
        (
            "controlPlane: true, infrastructureCluster: true",
            ".infrastructureCluster: matches no HostTemplate",
        ),
        ("machinePoolClass: {names: [batch, web]}", ".machinePoolClass.names[1]: matches no"),
        ("machinePoolClass: {names: ['b*h']}", ".machinePoolClass.names[0]: matches no"),
    ] {
        check(patch(uses, "op: remove, path: /spec/a"), "selector.matchResources", problem);
    }
    for (operation, problem) in [
        ("op: add, path: /spec/a/0/b/-, value: false", ""),
        ("op: add, path: /metadata/a, value: 1", ".path: must start"),
        ("op: add, path: /spec/a/1, value: 1", ".path: can add to a list only"),
        ("op: remove, path: /spec/a/0", ".path: cannot replace or remove"),
        ("op: replace, path: /spec/a", ": needs exactly one"),
        ("op: add, path: /spec/a, value: SECRET, valueFrom: {variable: size}", ": needs exactly one"),
        ("op: add, path: /spec/a, valueFrom: {variable: 'size[0].a'}", ""),
        ("op: add, path: /spec/a, valueFrom: {variable: sizes}", ".valueFrom.variable: \"sizes\" is not in"),
        ("op: add, path: /spec/a, valueFrom: {variable: builtin.machinePool.bootstrap.configRef.name}", ""),
        ("op: add, path: /spec/a, valueFrom: {variable: builtin.controlPlane.class}", ".valueFrom.variable"),
        (
            "op: add, path: /spec/a, valueFrom: {template: '{{ toYaml .size }}'}",
            ".valueFrom.template: is not",
        ),
    ] {
        check(patch("controlPlane: true", operation), "jsonPatches[0]", problem);
    }
    assert_creations(
        KIND,
        &[(
            "spec.patches: [{name: a, definitions: [], enabledIf: '{{ if }}'}, {name: a}]",
            &[
                "spec.patches[1].name",
                "spec.patches[0].enabledIf",
                "spec.patches[1].definitions: is required",
            ],
        )],
    );
}

#[test]
fn only_a_bootstrap_template_can_change_its_kind() {
    let workers = |bootstrap: &str, hosts: &str| {
        let [bootstrap, hosts] = [bootstrap, hosts]
            .map(|kind| format!("{{templateRef: {{apiVersion: example.com/v1, kind: {kind}}}}}"));
        format!(
            "spec.workers.machinePools: [{{class: batch, bootstrap: {bootstrap}, infrastructure: {hosts}}}]"
        )
    };
    let hosted = "spec.controlPlane.machineInfrastructure: null, spec.controlPlane.healthCheck: null";
    assert_updates(
        KIND,
        &[
            (
                "",
                "spec.infrastructure.templateRef.apiVersion: example.com/v2, spec.infrastructure.templateRef.name: b",
                &[],
            ),
            (
                "",
                "spec.infrastructure.templateRef.apiVersion: other.com/v1",
                &["spec.infrastructure.templateRef: must still"],
            ),
            (
                "",
                "spec.controlPlane.templateRef.kind: OtherTemplate",
                &["spec.controlPlane.templateRef: must still"],
            ),
            ("", hosted, &["spec.controlPlane.machineInfrastructure.templateRef: must still"]),
            (
                hosted,
                "spec.controlPlane.machineInfrastructure: HOSTS",
                &["spec.controlPlane.machineInfrastructure.templateRef: must stay"],
            ),
            ("", &workers("OtherTemplate", "HostTemplate"), &[]),
            (
                "",
                &workers("BootTemplate", "OtherTemplate"),
                &["spec.workers.machinePools[0].infrastructure.templateRef"],
            ),
        ],
    );
}

#[test]
fn a_class_keeps_what_its_clusters_use() {
    let stored = edited(&valid(KIND), "metadata.namespace: classes");
    let topology = edited(
        &json!({}),
        "version: v1.34.3, controlPlane.healthCheck.enabled: true,
         workers.machineDeployments: [{class: web, name: a, replicas: 1}, {class: long-gone, name: b}]",
    );
    let related = || RelatedObjects {
        clusters: vec![ClusterOfClass { key: Key::new("team", "a"), topology: topology.to_string() }],
        ..RelatedObjects::default()
    };
    let harm = |rest: &str| {
        format!("spec: this would break Cluster team/a, so change that first: spec.topology.{rest}")
    };
    let autoscaled =
        "metadata: {annotations: {cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size: '3'}}";
    for (edit, expected) in [
        ("spec.workers.machinePools: null, spec.kubernetesVersions: [v1.34.3]", None),
        ("spec.workers.machineDeployments: null", Some(harm("workers.machineDeployments[0].class"))),
        ("spec.controlPlane.healthCheck: null", Some(harm("controlPlane.healthCheck.enabled"))),
        ("spec.kubernetesVersions: [v1.34.4]", Some(harm("version: v1.34.3 is not among"))),
        (&deployment(autoscaled), Some(harm("workers.machineDeployments[0].replicas"))),
    ] {
        let class = edited(&stored, edit);
        assert_eq!(needed(KIND, &class, &stored).clusters_of_class, Some(Key::new("classes", "demo")));
        assert_problems(
            &problems_given(KIND, &class, &stored, &Ok(related())),
            expected.as_deref().as_slice(),
            edit,
        );
    }
    assert_eq!(needed(KIND, &edited(&stored, "metadata.labels.a: b"), &stored), ObjectsToRead::default());

    let refusal = "metadata.name: cannot be deleted while it is used by Cluster team/a";
    assert_problems(&problems_given(KIND, &Value::Null, &stored, &Ok(related())), &[refusal], "deletion");
    assert_problems(&problems(KIND, &Value::Null, &stored), &[], "deletion of an unused class");
}
