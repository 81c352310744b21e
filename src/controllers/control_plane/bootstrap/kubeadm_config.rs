//! Builds and compares the KubeadmConfigs of a KubeadmControlPlane.
//!
//! Cluster API compares each KubeadmConfig with the control plane's spec field by field, and keeps no other record of
//! its origin. So a take-over or a hand-back causes no rollout only if Capstan builds and compares the configs in the
//! same way.

use capstan_api::bootstrap::{JoinControlPlane, KubeadmConfigSpec};
use capstan_api::version::Version;

/// Without this feature gate, a new kubelet talks to the old API servers, which violates the version skew policy.
pub(crate) const LOCAL_KUBELET_GATE: &str = "ControlPlaneKubeletLocalMode";

/// Whether kubeadm has the gate at this version. In later versions the behaviour is built in.
pub(crate) fn has_local_kubelet_gate(version: &Version) -> bool {
    (31..=35).contains(&version.minor)
}

/// The spec of one Machine's KubeadmConfig. It has the settings of `kubeadm join` if `joins` is true, and otherwise
/// those of `kubeadm init`.
pub(crate) fn for_machine(
    mut spec: KubeadmConfigSpec,
    version: Option<&Version>,
    joins: bool,
) -> KubeadmConfigSpec {
    if joins {
        spec.init_configuration = Default::default();
        spec.join_configuration.control_plane.get_or_insert_default();
    } else {
        spec.join_configuration = Default::default();
    }
    if version.is_some_and(has_local_kubelet_gate) {
        spec.cluster_configuration.feature_gates.entry(LOCAL_KUBELET_GATE.to_owned()).or_insert(true);
    }
    spec
}

/// Cluster API replaces a Machine whose config lacks the gate, even if nothing else differs.
pub(crate) fn lacks_gate(config: &KubeadmConfigSpec, version: Option<&Version>) -> bool {
    version.is_some_and(has_local_kubelet_gate)
        && !config.cluster_configuration.feature_gates.contains_key(LOCAL_KUBELET_GATE)
}

/// Whether the config is for `kubeadm join`. Cluster API v1.11 set `joinConfiguration.controlPlane` in a later write,
/// which it did not retry. A config that missed that write is recognized by having join settings and no init settings.
pub(crate) fn joins(config: &KubeadmConfigSpec) -> bool {
    let own = comparable(config.clone());
    own.join_configuration.control_plane.is_some()
        || (own.init_configuration == Default::default() && own.join_configuration != Default::default())
}

/// Cluster API v1.14.0 takes every config without `joinConfiguration.controlPlane` for that of the first Machine. This
/// says whether it would then find a difference, and replace the Machine.
pub(crate) fn fails_as_first_machine(
    config: &KubeadmConfigSpec,
    spec: &KubeadmConfigSpec,
    version: Option<&Version>,
) -> bool {
    config.join_configuration.control_plane.is_none() && !satisfies_as_first_machine(config, spec, version)
}

/// Whether the host that was given `config` is set up as `spec` asks. The first Machine also matches if it has
/// everything that a joining host would get, so an edit to `initConfiguration` alone need not replace it.
pub(crate) fn satisfies(
    config: &KubeadmConfigSpec,
    spec: &KubeadmConfigSpec,
    version: Option<&Version>,
) -> bool {
    if !joins(config) {
        return satisfies_as_first_machine(config, spec, version);
    }
    // Without `joinConfiguration.controlPlane`, the settings do not prove that the host joined. Cluster API then
    // compares the config as that of the first Machine.
    satisfies_as_joined(config, spec, version)
        || (config.join_configuration.control_plane.is_none()
            && satisfies_as_first_machine(config, spec, version))
}

fn satisfies_as_joined(
    config: &KubeadmConfigSpec,
    spec: &KubeadmConfigSpec,
    version: Option<&Version>,
) -> bool {
    let for_join = |spec: &KubeadmConfigSpec| comparable(for_machine(spec.clone(), version, true));
    for_join(config) == for_join(spec)
}

fn satisfies_as_first_machine(
    config: &KubeadmConfigSpec,
    spec: &KubeadmConfigSpec,
    version: Option<&Version>,
) -> bool {
    let for_init = |spec: &KubeadmConfigSpec| comparable(for_machine(spec.clone(), version, false));
    for_init(config) == for_init(spec) || satisfies_as_joined(&as_joined(config, spec), spec, version)
}

/// The first Machine's config, with the settings that would have set its host up in the same way by `kubeadm join`.
fn as_joined(config: &KubeadmConfigSpec, spec: &KubeadmConfigSpec) -> KubeadmConfigSpec {
    let mut as_joined = config.clone();
    let (init, join) = (&config.init_configuration, &mut as_joined.join_configuration);
    join.run = init.run.clone();
    join.control_plane = Some(JoinControlPlane { local_api_endpoint: init.local_api_endpoint.clone() });
    join.ca_cert_path.clone_from(&spec.join_configuration.ca_cert_path);
    as_joined
}

/// A Machine's config and the control plane's spec, both in the form of `kubeadm join`, so that they differ only in what
/// an in-place update would have to change on the host.
pub(crate) fn for_comparison(
    config: &KubeadmConfigSpec,
    spec: &KubeadmConfigSpec,
    version: Option<&Version>,
) -> [KubeadmConfigSpec; 2] {
    let current = if joins(config) { config.clone() } else { as_joined(config, spec) };
    [current, spec.clone()].map(|it| comparable(for_machine(it, version, true)))
}

/// Clears the fields that a comparison must ignore: those that the bootstrap provider writes back, those that do not
/// affect the host, and a timeout that conversion from v1beta1 copies to both commands.
fn comparable(spec: KubeadmConfigSpec) -> KubeadmConfigSpec {
    let mut spec = spec.without_old_defaults();
    spec.join_configuration.discovery = Default::default();
    spec.cluster_configuration.control_plane_endpoint = None;
    spec.cluster_configuration.dns = Default::default();
    for run in [&mut spec.init_configuration.run, &mut spec.join_configuration.run] {
        run.timeouts.control_plane_component_health_check_seconds = None;
    }
    spec
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{decode, patched};

    fn spec() -> KubeadmConfigSpec {
        let node =
            |name: &str| json!({"nodeRegistration": {"kubeletExtraArgs": [{"name": name, "value": ""}]}});
        decode(json!({"verbosity": 1, "initConfiguration": node("init"), "joinConfiguration": node("join")}))
    }

    #[test]
    fn a_machine_gets_the_settings_of_one_command_and_the_gate_of_its_version() {
        let made =
            |minor: u64, joins: bool| json!(for_machine(spec(), Some(&Version::new(1, minor, 0)), joins));
        assert_eq!(made(30, false), json!({"verbosity": 1, "initConfiguration": spec().init_configuration}));
        let joining = made(36, true);
        assert_eq!(joining["joinConfiguration"]["controlPlane"], json!({}));
        assert_eq!([&joining["initConfiguration"], &joining["clusterConfiguration"]], [&Value::Null; 2]);
        assert_eq!(
            made(31, true)["clusterConfiguration"],
            json!({"featureGates": {LOCAL_KUBELET_GATE: true}})
        );
    }

    #[test]
    fn only_an_edit_that_would_change_the_host_outdates_it() {
        let version = Some(&Version::new(1, 34, 3));
        let like =
            |name: &str| json!({"nodeRegistration": {"kubeletExtraArgs": [{"name": name, "value": ""}]}});
        let timeout = json!({"timeouts": {"controlPlaneComponentHealthCheckSeconds": 9}});
        for (edit, first_machine, joiner) in [
            (json!({}), true, true),
            (json!({"format": "cloud-config"}), true, true),
            (
                json!({"joinConfiguration": {"nodeRegistration": {"imagePullPolicy": "IfNotPresent"}}}),
                true,
                true,
            ),
            (json!({"clusterConfiguration": {"dns": {"imageTag": "v1.12.0"}}}), true, true),
            (json!({"clusterConfiguration": {"featureGates": {LOCAL_KUBELET_GATE: true}}}), true, true),
            (json!({"initConfiguration": timeout, "joinConfiguration": timeout}), true, true),
            (json!({"initConfiguration": like("other")}), false, true),
            (json!({"joinConfiguration": like("other")}), true, false),
            (json!({"initConfiguration": null, "joinConfiguration": like("init")}), true, false),
            (json!({"joinConfiguration": {"nodeRegistration": {"taints": []}}}), true, false),
            (json!({"clusterConfiguration": {"featureGates": {LOCAL_KUBELET_GATE: false}}}), false, false),
            (json!({"verbosity": 2}), false, false),
        ] {
            let written_back = json!({"clusterConfiguration": {"controlPlaneEndpoint": "a:1"}});
            let found = [false, true].map(|joins| {
                let mut config = patched(&for_machine(spec(), version, joins), &written_back);
                config.join_configuration.discovery = decode(json!({"bootstrapToken": {"token": "a"}}));
                satisfies(&config, &patched(&spec(), &edit), version)
            });
            assert_eq!(found, [first_machine, joiner], "{edit}");
        }
    }

    #[test]
    fn a_joined_machine_is_known_without_its_control_plane_field() {
        let version = Some(&Version::new(1, 34, 3));
        // Conversion from v1beta1 gives both commands this time limit.
        let timeout = json!({"timeouts": {"controlPlaneComponentHealthCheckSeconds": 9}});
        for converted in [json!({}), json!({"initConfiguration": timeout, "joinConfiguration": timeout})] {
            let first_machine = patched(&for_machine(spec(), version, false), &converted);
            let mut joiner = patched(&for_machine(spec(), version, true), &converted);
            joiner.join_configuration.control_plane = None;
            assert_eq!([joins(&first_machine), joins(&joiner)], [false, true], "{converted}");
            assert!(satisfies(&first_machine, &spec(), version) && satisfies(&joiner, &spec(), version));
            assert_eq!(
                [&first_machine, &joiner].map(|it| fails_as_first_machine(it, &spec(), version)),
                [false, true]
            );
            let edit = json!({"joinConfiguration": {"skipPhases": ["preflight"]}});
            assert!(!satisfies(&joiner, &patched(&spec(), &edit), version));
        }
    }

    #[test]
    fn a_machine_that_cluster_api_keeps_as_the_first_is_kept() {
        let version = Some(&Version::new(1, 34, 3));
        let mut config = for_machine(spec(), version, true);
        config.join_configuration.control_plane = None;
        let edit = json!({"initConfiguration": null, "joinConfiguration": {"skipPhases": ["preflight"]}});
        let edited = patched(&spec(), &edit);
        assert!(!fails_as_first_machine(&config, &edited, version) && satisfies(&config, &edited, version));
    }
}
