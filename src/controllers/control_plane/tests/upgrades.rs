//! What an upgrade changes in the workload cluster, and when.

use capstan_api::conditions::ConditionStatus;
use capstan_api::names::annotation;
use serde_json::{Value, json};

use super::workload::KUBEADM_CONFIG;
use super::world::{CONTROL_PLANE, World};
use super::{Change, assert_says, changes};

const PROXY: &str = "DaemonSet/kube-proxy";
const DNS: &str = "Deployment/coredns";

fn configure(world: &mut World, configuration: Value) {
    world.edit_spec(json!({"bootstrap": {"spec": {"clusterConfiguration": configuration}}}));
}

#[test]
fn the_cluster_is_prepared_before_the_first_machine_and_its_add_ons_follow_the_last() {
    let mut world = World::running(3);
    assert!(world.workload.objects.keys().all(|id| !id.contains("Role")), "a new cluster needs nothing");
    world.edit_spec(json!({"version": "v1.35.0+acme.1"}));
    configure(
        &mut world,
        json!({"apiServer": {"extraArgs": [{"name": "profiling", "value": "off"}]}, "dns": {"imageTag": "v1.13.1"}}),
    );
    let log = world.converge();
    let last = |start: &str| log.iter().rposition(|write| write.starts_with(start)).unwrap();
    let first_machine = log.iter().position(|write| write.starts_with("apply Machine")).unwrap();
    assert!(last("patch ConfigMap").max(last("create ClusterRoleBinding")) < first_machine);
    assert!(last("remove EtcdMember") < last("patch DaemonSet").min(last("patch Deployment")));

    let expected = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "kubernetesVersion": "v1.35.0+acme.1",
        "apiServer": {"extraArgs": [{"name": "profiling", "value": "off"}]}, "dns": {"imageTag": "v1.13.1"},
        "encryptionAlgorithm": "ECDSA-P256", "featureGates": {"ControlPlaneKubeletLocalMode": true},
        "imageRepository": "registry.k8s.io", "networking": {"dnsDomain": "cluster.local"},
    });
    assert_eq!(world.workload.configuration(), expected);
    assert_eq!(world.workload.image(PROXY), "registry.k8s.io/kube-proxy:v1.35.0_acme.1");
    assert_eq!(world.workload.image(DNS), "registry.k8s.io/coredns/coredns:v1.13.1");
    let binding = &world.workload.objects["ClusterRoleBinding/kubeadm:apiserver-kubelet-client"];
    assert_eq!(binding["roleRef"]["name"], "system:kubelet-api-admin");
    assert_eq!(
        world.workload.objects["Role/kubeadm:kubelet-config"]["rules"][0]["resourceNames"],
        json!(["kubelet-config"])
    );
    world.assert_finished(3);

    configure(&mut world, json!({"apiServer": null}));
    assert!(world.converge().iter().all(|write| !write.starts_with("create")));
    assert!(world.workload.configuration().get("apiServer").is_none());
}

#[test]
fn an_image_keeps_what_the_spec_does_not_set() {
    for (current, configuration, expected) in [
        ("a.example:5000/dns/coredns:1", json!({"dns": {"imageTag": "2"}}), "a.example:5000/dns/coredns:2"),
        ("a.example/coredns:1@sha256:00", json!({"dns": {"imageTag": "2"}}), "a.example/coredns:2"),
        (
            "a.example/coredns:1@sha256:00",
            json!({"imageRepository": "b.example/k8s"}),
            "b.example/k8s/coredns:1@sha256:00",
        ),
        (
            "a.example/coredns:1",
            json!({"imageRepository": "registry.k8s.io"}),
            "registry.k8s.io/coredns/coredns:1",
        ),
        ("a.example/coredns:1", json!({"imageRepository": "k8s.gcr.io/"}), "k8s.gcr.io/coredns/coredns:1"),
        ("a:1/coredns:v1.21.1-b", json!({"dns": {"imageTag": "v1.12.1"}}), "a:1/coredns:v1.12.1"),
        ("a.example/coredns:1.7.0", json!({"imageRepository": "b.example"}), "b.example/coredns:1.7.0"),
        (
            "coredns",
            json!({"imageRepository": "b.example", "dns": {"imageRepository": "c.example"}}),
            "c.example/coredns",
        ),
    ] {
        let mut world = World::running(1);
        world.workload.objects.get_mut(DNS).unwrap()["spec"]["template"]["spec"]["containers"][1]["image"] =
            current.into();
        configure(&mut world, configuration);
        world.converge();
        assert_eq!(world.workload.image(DNS), expected);
    }
}

#[test]
fn an_add_on_that_is_skipped_or_absent_is_left_alone() {
    let mut world = World::running(1);
    let skips = json!({annotation::SKIP_KUBE_PROXY: "", annotation::SKIP_COREDNS: ""});
    world.patch(CONTROL_PLANE, json!({"metadata": {"annotations": skips}}));
    world.edit_spec(json!({"version": "v1.35.0"}));
    configure(&mut world, json!({"dns": {"imageTag": "v2"}}));
    world.converge();
    assert!(
        world.workload.image(PROXY).ends_with(":v1.34.3") && world.workload.image(DNS).ends_with(":v1.12.0")
    );
    world.assert_finished(1);

    world.workload.objects.remove(PROXY);
    let skips = json!({annotation::SKIP_KUBE_PROXY: null, annotation::SKIP_COREDNS: null});
    world.patch(CONTROL_PLANE, json!({"metadata": {"annotations": skips}}));
    assert_eq!(changes(&world.converge()), [""; 0]);
    assert!(world.workload.image(DNS).ends_with(":v2") && !world.workload.objects.contains_key(PROXY));
    world.assert_finished(1);
}

#[test]
fn a_preparation_that_was_cut_short_is_undone_when_the_spec_goes_back() {
    let mut world = World::running(1);
    world.edit_spec(json!({"version": "v1.35.0"}));
    while world.workload.configuration()["kubernetesVersion"] != "v1.35.0" {
        world.reconcile(|world, _| world.workload.configuration()["kubernetesVersion"] != "v1.35.0");
    }
    world.edit_spec(json!({"version": "v1.34.3"}));
    assert_eq!(changes(&world.converge()), [""; 0]);
    assert_eq!(world.workload.configuration()["kubernetesVersion"], "v1.34.3");
}

#[test]
fn an_old_clusters_kubelet_settings_are_carried_to_their_new_name() {
    let mut world = World::new(1);
    world.edit_spec(json!({"version": "v1.23.9"}));
    world.converge();
    let settings = world.workload.objects.remove("ConfigMap/kubelet-config").unwrap();
    world.workload.objects.insert("ConfigMap/kubelet-config-1.23".to_owned(), settings.clone());
    world.edit_spec(json!({"version": "v1.24.0"}));
    world.converge();
    assert_eq!(world.workload.objects["ConfigMap/kubelet-config"]["data"], settings["data"]);
    assert_eq!(world.workload.configuration()["apiVersion"], "kubeadm.k8s.io/v1beta3");
    world.assert_finished(1);
}

#[test]
fn an_upgrade_that_could_not_work_does_not_start() {
    let cases: [(Change, &str); 6] = [
        (|w| w.edit_spec(json!({"version": "v1.36.0"})), "skips a minor version"),
        (|w| w.edit_spec(json!({"version": "v1.33.0"})), "cannot go back"),
        (
            |w| {
                w.add(
                    "MachinePool/old",
                    json!({"status": {"versions": [{"version": "v1.31.9", "replicas": 1}]}}),
                )
            },
            "workers at v1.31.9 would be more than 3 minor versions behind",
        ),
        (|w| _ = w.workload.objects.remove(KUBEADM_CONFIG), "kube-system/kubeadm-config does not exist"),
        (|w| _ = w.workload.objects.remove("ConfigMap/kubelet-config"), "kubelet-config does not exist"),
        (
            |w| {
                w.workload.objects.get_mut(KUBEADM_CONFIG).unwrap()["data"] =
                    json!({"ClusterConfiguration": "[a"})
            },
            "no readable",
        ),
    ];
    for (change, words) in cases {
        let mut world = World::running(1);
        world.edit_spec(json!({"version": "v1.35.0"}));
        change(&mut world);
        let before = world.workload.objects.clone();
        assert_eq!(changes(&world.converge()), [""; 0]);
        assert_eq!(world.workload.objects, before);
        assert_says(&world, "RollingOut", ConditionStatus::True, words);
    }
}

#[test]
fn a_cluster_whose_provider_only_imitates_kubeadm_is_upgraded() {
    let mut world = World::running(1);
    world.workload.objects.remove("ConfigMap/kubelet-config");
    world.workload.objects.get_mut(KUBEADM_CONFIG).unwrap()["data"] = json!({"ClusterConfiguration": ""});
    for version in ["v1.35.0", "v1.36.0"] {
        world.edit_spec(json!({"version": version}));
        assert_eq!(changes(&world.converge()), ["add", "move-leader", "delete", "remove"]);
        let stored = world.workload.objects[KUBEADM_CONFIG]["data"]["ClusterConfiguration"].to_string();
        assert!(stored.contains(version), "{stored}");
    }
}

#[test]
fn kubeadms_record_of_skipped_add_ons_outlasts_an_upgrade() {
    let mut world = World::running(1);
    let stored = &mut world.workload.objects.get_mut(KUBEADM_CONFIG).unwrap()["data"]["ClusterConfiguration"];
    *stored =
        format!("{}dns: {{disabled: true}}\nproxy: {{disabled: true}}\n", stored.as_str().unwrap()).into();
    world.edit_spec(json!({"version": "v1.35.0"}));
    world.converge();
    let after = world.workload.configuration();
    assert_eq!(after["kubernetesVersion"], "v1.35.0");
    assert_eq!([&after["dns"], &after["proxy"]], [&json!({"disabled": true}); 2]);
}

#[test]
fn a_move_of_coredns_that_needs_a_corefile_migration_is_refused_and_kube_proxy_still_follows() {
    for (current, tag) in [("a.example/coredns:1.7.0", "v1.12.1"), ("a.example/coredns:v1.12.1", "v1.2.1")] {
        let mut world = World::running(1);
        let run = |world: &mut World, image: &str| {
            world.workload.objects.get_mut(DNS).unwrap()["spec"]["template"]["spec"]["containers"][1]["image"] =
                image.into();
        };
        run(&mut world, current);
        world.edit_spec(json!({"version": "v1.35.0"}));
        configure(&mut world, json!({"dns": {"imageTag": tag}}));
        world.converge();
        assert_eq!(world.workload.image(DNS), current);
        assert!(world.workload.image(PROXY).ends_with(":v1.35.0"));
        assert_says(&world, "Ready", ConditionStatus::False, "Corefile");

        run(&mut world, &format!("a.example/coredns:{tag}"));
        world.converge();
        world.assert_finished(1);
    }
}
