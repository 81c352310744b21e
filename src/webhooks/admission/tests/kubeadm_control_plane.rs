use super::*;

const KIND: &str = "KubeadmControlPlane";
const CLUSTER: &str = "spec.kubeadmConfigSpec.clusterConfiguration";
const TIMEOUT: &str = "timeouts.controlPlaneComponentHealthCheckSeconds";

#[test]
fn the_count_and_the_strategy_are_filled_in() {
    let spec = |edit: &str| defaulted(KIND, &edited(&valid(KIND), edit), &Value::Null)["spec"].take();
    let strategy =
        |surge: i32| json!({"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge}}});
    let plain = spec("spec.version: 1.34.3");
    assert_eq!(
        json!([plain["replicas"], plain["version"], plain["rollout"]]),
        json!([1, "v1.34.3", strategy(1)])
    );
    assert_eq!(spec("spec.rollout.strategy.rollingUpdate.maxSurge: 0")["rollout"], strategy(0));
}

#[test]
fn refusals_name_its_own_fields() {
    let [init, join] =
        ["init", "join"].map(|run| format!("spec.kubeadmConfigSpec.{run}Configuration.{TIMEOUT}"));
    assert_creations(
        KIND,
        &[
            ("", &[]),
            ("spec.replicas: 2", &["spec.replicas: an even number of etcd members"]),
            (&format!("{init}: 60, {join}: 60"), &[]),
            (&format!("{init}: 60"), &[&format!("{join}: must equal")]),
            (&format!("{CLUSTER}.dns.imageTag: v1.12.0_vendor.1"), &[]),
            (
                &format!("{CLUSTER}.dns.imageTag: latest"),
                &[&format!("{CLUSTER}.dns.imageTag: must start with")],
            ),
            (
                "spec.kubeadmConfigSpec.users: [{name: a, passwd: SECRET, passwdFrom: {secret: {name: a, key: a}}}]",
                &["spec.kubeadmConfigSpec.users[0]: has both"],
            ),
        ],
    );
    let restored = "metadata.finalizers: [kubeadm.controlplane.cluster.x-k8s.io]";
    assert_updates(
        KIND,
        &[
            (restored, "spec.version: v1.36.0", &["spec.version: going from v1.34 to v1.36"]),
            (
                restored,
                &format!("{CLUSTER}.certificatesDir: /a"),
                &[&format!("{CLUSTER}.certificatesDir: cannot")],
            ),
        ],
    );
}

#[test]
fn a_template_is_fixed_but_may_drop_old_defaults() {
    let old = "spec.template.spec: {
        kubeadmConfigSpec: {verbosity: 1, format: cloud-config},
        rollout: {strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1}}}}";
    assert_updates(
        "KubeadmControlPlaneTemplate",
        &[
            (old, "spec.template.spec: {kubeadmConfigSpec: {verbosity: 1}}", &[]),
            (
                old,
                "spec.template.spec.kubeadmConfigSpec.verbosity: 2",
                &["spec.template.spec: cannot be changed"],
            ),
        ],
    );
}
