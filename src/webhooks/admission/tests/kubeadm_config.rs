use super::*;

const INLINE: [(&str, &str); 2] =
    [("ControlPlane", "spec.bootstrap.spec"), ("ControlPlaneTemplate", "spec.template.spec.bootstrap.spec")];

fn assert_specs(places: &[(&str, &str)], rows: &[(&str, &str)]) {
    for (kind, path) in places {
        for (spec, problem) in rows {
            let problem = (!problem.is_empty()).then(|| format!("{path}.{problem}"));
            assert_creations(kind, &[(&format!("{path}: {{{spec}}}"), problem.as_deref().as_slice())]);
        }
    }
}

#[test]
fn a_spec_has_the_same_rules_wherever_it_is() {
    let own = [("KubeadmConfig", "spec"), ("KubeadmConfigTemplate", "spec.template.spec")];
    let disk = |second| {
        format!(
            "diskSetup: {{partitions: [{{device: a, diskLayout: [{{percentage: 60}}, {{percentage: {second}}}]}}]}}"
        )
    };
    assert_specs(
        &[own, INLINE].concat(),
        &[
            ("", ""),
            (
                "files: [{path: /a, content: SECRET}, {path: /b, contentFrom: {secret: {name: a, key: b}}}]",
                "",
            ),
            (
                "files: [{path: /a, content: SECRET, contentFrom: {secret: {name: a, key: b}}}]",
                "files[0]: has both content and contentFrom",
            ),
            ("files: [{path: /a, content: SECRET}, {path: /a}]", "files[1].path: an earlier file"),
            (
                "users: [{name: a, passwd: SECRET, passwdFrom: {secret: {name: a, key: b}}}]",
                "users[0]: has both passwd and passwdFrom",
            ),
            (
                "joinConfiguration: {discovery: {file: {kubeConfigPath: /a, kubeConfig: {user: {
                    authProvider: {name: a, config: {token: SECRET}}, exec: {command: a}}}}}}",
                "joinConfiguration.discovery.file.kubeConfig.user: has both",
            ),
            (&disk(40), ""),
            (&disk(41), "diskSetup.partitions[0].diskLayout: the percentages add up to 101"),
            ("format: cloud-config", ""),
            ("format: ignition", ""),
            ("format: ignition, bootCommands: [SECRET]", "bootCommands: cannot be used with format ignition"),
            ("format: ignition, files: [{path: /a}, {path: SECRET}]", "files[1].path: must be a full path"),
            ("format: ignition, mounts: [[SECRET, /a]]", "mounts[0]: must start with the label"),
            (
                "format: ignition, ignition: {containerLinuxConfig: {additionalConfig: 'etcd: {name: SECRET}'}}",
                "ignition.containerLinuxConfig.additionalConfig: etcd is not supported",
            ),
            ("ignition: {containerLinuxConfig: {strict: true}}", "format: must be ignition"),
        ],
    );
}

#[test]
fn a_stored_config_that_asks_too_much_of_ignition_stays_editable() {
    let ignition = "spec.format: ignition, spec.bootCommands: [a]";
    assert_updates(
        "KubeadmConfig",
        &[
            (ignition, "spec.ignition.containerLinuxConfig.strict: true", &[]),
            (ignition, "spec.format: cloud-config", &[]),
            ("", ignition, &["spec.bootCommands"]),
        ],
    );
}

#[test]
fn an_inline_spec_is_held_to_the_schema() {
    let environment = |source| {
        format!("clusterConfiguration: {{scheduler: {{extraEnvs: [{{name: a, valueFrom: {source}}}]}}}}")
    };
    let partition = |kind| {
        format!(
            "diskSetup: {{partitions: [{{device: a, diskLayout: [{{percentage: 1, partitionType: {kind}}}]}}]}}"
        )
    };
    let source = "clusterConfiguration.scheduler.extraEnvs[0].valueFrom";
    assert_specs(
        &INLINE,
        &[
            ("verbosity: 1, files: null", ""),
            ("file: []", "file: is not a known field"),
            ("users: [{name: a, password: SECRET}]", "users[0].password: is not a known field"),
            ("users: SECRET", "users: must be a list"),
            ("users: [SECRET]", "users[0]: must be an object"),
            ("users: [null]", "users[0]: must be an object"),
            ("users: []", "users: the number of items must be 1 or more"),
            ("users: [{passwd: SECRET}]", "users[0].name: is required"),
            ("users: [{name: ''}]", "users[0].name: the length must be 1 or more"),
            (&format!("users: [{{name: {}}}]", "é".repeat(256)), ""),
            (
                &format!("users: [{{name: {}}}]", "é".repeat(257)),
                "users[0].name: the length must be 256 or less",
            ),
            ("files: [{path: /a, permissions: 644}]", "files[0].permissions: must be a string"),
            ("files: [{path: /a, encoding: SECRET}]", "files[0].encoding: must be one of base64, gzip"),
            ("ntp: {}", "ntp: is empty"),
            ("ntp: {enabled: null}", "ntp: is empty"),
            ("verbosity: 2147483648", "verbosity: must be a whole number"),
            (
                "clusterConfiguration: {featureGates: {A: 1}}",
                "clusterConfiguration.featureGates[A]: must be true",
            ),
            (
                "initConfiguration: {timeouts: {discoverySeconds: -1}}",
                "initConfiguration.timeouts.discoverySeconds: must be 0 or more",
            ),
            (
                "initConfiguration: {bootstrapTokens: [{token: SECRET, expires: soon}]}",
                "initConfiguration.bootstrapTokens[0].expires: must be a time",
            ),
            (
                "clusterConfiguration: {apiServer: {extraArgs: [{name: a, value: SECRET}, {name: a, value: ''}]}}",
                "clusterConfiguration.apiServer.extraArgs: extraArgs name must be unique",
            ),
            ("diskSetup: {partitions: [{device: a}]}", "diskSetup.partitions[0]: exactly one"),
            (&partition("LVM"), ""),
            (&partition("lvm"), "diskSetup.partitions[0].diskLayout[0].partitionType"),
            (&environment("{resourceFieldRef: {resource: a, divisor: 1Mi}}"), ""),
            (
                &environment("{resourceFieldRef: {resource: a, divisor: lots}}"),
                &format!("{source}.resourceFieldRef.divisor: must match"),
            ),
        ],
    );
}
