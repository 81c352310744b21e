use super::*;

const KUBEADM: &str = "spec.bootstrap.spec.clusterConfiguration";
const EXTERNAL_ETCD: &str = "spec.bootstrap.spec.clusterConfiguration.etcd.external:
    {endpoints: [a], caFile: a, certFile: a, keyFile: a}";
const SURGE: &str = "spec.rollout.strategy.rollingUpdate.maxSurge";
const RESTORED: &str = "metadata.finalizers: [capstan.cluster.x-k8s.io/control-plane]";

fn running(versions: &[&str]) -> String {
    let versions: Value = versions.iter().map(|version| json!({"version": version})).collect();
    format!(
        "status: {{replicas: 3, initialization: {{controlPlaneInitialized: true}}, versions: {versions}}}"
    )
}

#[test]
fn the_count_suits_etcd_and_the_rollout() {
    assert_creations(
        "ControlPlane",
        &[
            ("", &[]),
            ("spec.replicas: 0", &["spec.replicas: must be 1 or more"]),
            ("spec.replicas: 2", &["spec.replicas: an even number of etcd members"]),
            ("spec.replicas: 2, spec.bootstrap: null", &["spec.replicas: an even"]),
            (&format!("spec.replicas: 2, {EXTERNAL_ETCD}"), &[]),
            ("spec.replicas: 2, spec.bootstrap.kind: TalosConfig", &["warning spec.replicas: if etcd"]),
            (&format!("{SURGE}: 0"), &[]),
            (&format!("{SURGE}: '1', spec.replicas: 1"), &[]),
            (&format!("{SURGE}: '0\"', spec.replicas: 3"), &[]),
            (&format!("{SURGE}: '0%', spec.replicas: 1"), &[&format!("{SURGE}: a maxSurge of 0")]),
            (&format!("{SURGE}: '0.5', spec.replicas: 3"), &[&format!("{SURGE}: must be 0 or 1")]),
            (&format!("{SURGE}: '0', spec.replicas: 1"), &[&format!("{SURGE}: a maxSurge of 0")]),
            (&format!("{SURGE}: 2"), &[&format!("{SURGE}: must be 0 or 1")]),
            (&format!("{SURGE}: 50%"), &[&format!("{SURGE}: must be 0 or 1")]),
        ],
    );
    assert_updates("ControlPlane", &[("spec.replicas: 2", "spec.replicas: 4", &["spec.replicas: an even"])]);
}

#[test]
fn names_images_and_certificate_lifetimes_are_checked() {
    let validity = format!("{KUBEADM}.certificateValidityPeriodDays");
    let notice = "spec.rollout.before.certificatesExpiryDays";
    assert_creations(
        "ControlPlane",
        &[
            ("spec.version: v1.34", &["spec.version"]),
            ("spec.machineNaming.template: '{{ .cluster.name }}-{{ .random }}'", &[]),
            ("spec.machineNaming.template: fixed", &["spec.machineNaming.template: it does not use"]),
            (
                "spec.machineNaming.template: 'A{{ .random }}'",
                &["spec.machineNaming.template: it does not give"],
            ),
            (&format!("{KUBEADM}.dns.imageTag: v1.12.1_a"), &[]),
            (&format!("{KUBEADM}.dns.imageTag: v1+a"), &[&format!("{KUBEADM}.dns.imageTag")]),
            (&format!("{KUBEADM}.etcd.local.imageTag: a/b"), &[&format!("{KUBEADM}.etcd.local.imageTag")]),
            (
                &format!("{KUBEADM}.etcd.local.dataDir: /a, {EXTERNAL_ETCD}"),
                &[&format!("{KUBEADM}.etcd: has both local and external")],
            ),
            (&format!("{validity}: 90, {KUBEADM}.caCertificateValidityPeriodDays: 90, {notice}: 89"), &[]),
            (&format!("{validity}: 91, {KUBEADM}.caCertificateValidityPeriodDays: 90"), &[&validity]),
            (&format!("{validity}: 90, {notice}: 90"), &[notice]),
            (&format!("{notice}: 365"), &[notice]),
            (
                "spec.bootstrap.apiGroup: example.com, spec.bootstrap.spec: {format: ignition, any: thing}",
                &[],
            ),
        ],
    );
}

#[test]
fn a_version_moves_one_minor_forward_from_what_runs() {
    let (skips, goes_back) = ("spec.version: going from", "spec.version: Kubernetes cannot go back");
    let steady = running(&["v1.34.3"]);
    let mixed = running(&["v1.34.3", "v1.35.0+vendor"]);
    for (state, stored, wanted, problem) in [
        (&*steady, "v1.34.3", "v1.35.9", None),
        (&steady, "v1.34.3", "1.34.1", None),
        (
            &steady,
            "v1.34.3",
            "v1.36.0-rc.1",
            Some(
                "spec.version: going from v1.34 to v1.36 skips a minor version: bring every Machine to v1.35",
            ),
        ),
        (&steady, "v1.34.3", "v2.34.3", Some(skips)),
        (&steady, "v1.34.3", "v1.33.9", Some(goes_back)),
        // No Machine has the stored version.
        (&steady, "v1.35.0", "v1.34.3", None),
        (&steady, "v1.43.3", "v1.35.0", None),
        (&steady, "v1.35.0", "v1.36.0", Some(skips)),
        (&steady, "1.43.3", "v1.43.3", None),
        (&mixed, "v1.35.0", "v1.35.1", None),
        (&mixed, "v1.35.0", "v1.34.3", Some(goes_back)),
        (&mixed, "v1.35.0", "v1.36.0", Some(skips)),
        // The first Machine never came up.
        ("status: {replicas: 1, versions: [{version: v1.43.3}]}", "v1.43.3", "v1.34.3", None),
        ("", "v1.43.3", "v1.34.3", None),
        (RESTORED, "v1.34.3", "v1.35.0", None),
        (RESTORED, "v1.34.3", "v1.36.0", Some(skips)),
        (RESTORED, "v1.34.3", "v1.33.0", Some(goes_back)),
    ] {
        let (before, edit) = (format!("spec.version: {stored}, {state}"), format!("spec.version: {wanted}"));
        assert_updates("ControlPlane", &[(&before, &edit, problem.as_slice())]);
    }
}

#[test]
fn what_the_first_machine_builds_in_is_fixed_from_then_on() {
    let no_machine_yet = format!("{RESTORED}, status.replicas: 0");
    for (edit, path) in [
        ("spec.bootstrap.kind: TalosConfig".to_owned(), "spec.bootstrap.kind".to_owned()),
        ("spec.bootstrap.apiGroup: example.com".to_owned(), "spec.bootstrap.apiGroup".to_owned()),
        (EXTERNAL_ETCD.to_owned(), format!("{KUBEADM}.etcd.external")),
        (format!("{KUBEADM}.controlPlaneEndpoint: a"), format!("{KUBEADM}.controlPlaneEndpoint")),
        (format!("{KUBEADM}.certificatesDir: /a"), format!("{KUBEADM}.certificatesDir")),
        (format!("{KUBEADM}.caCertificateValidityPeriodDays: 999"), format!("{KUBEADM}.caCertificate")),
    ] {
        assert_updates(
            "ControlPlane",
            &[
                ("", &edit, &[]),
                (&no_machine_yet, &edit, &[]),
                ("status.replicas: 1", &edit, &[&path]),
                (RESTORED, &edit, &[&path]),
            ],
        );
    }
    let external = format!("{EXTERNAL_ETCD}, {}", running(&["v1.34.3"]));
    assert_updates(
        "ControlPlane",
        &[
            (
                &external,
                &format!("{KUBEADM}.etcd.external.endpoints: [b], {KUBEADM}.imageRepository: a"),
                &[],
            ),
            (
                &external,
                "spec.bootstrap.spec: null",
                &[&format!("{KUBEADM}.etcd.external: cannot be added or")],
            ),
        ],
    );
}

#[test]
fn only_a_templates_metadata_can_change() {
    assert_updates(
        "ControlPlaneTemplate",
        &[
            ("", "spec.template.metadata.labels.a: b", &[]),
            ("", "spec.template.spec.remediation.maxRetry: 1", &["spec.template.spec: cannot be changed"]),
        ],
    );
}
