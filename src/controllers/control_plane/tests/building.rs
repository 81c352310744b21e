//! Which objects a control plane creates, and when.

use capstan_api::conditions::ConditionStatus;
use capstan_api::names::{annotation, finalizer, label};
use capstan_api::{Machine, SignedDuration};
use capstan_runtime::WaitingFor;
use capstan_workload::Component;
use serde_json::{Value, json};

use super::world::{CLUSTER, CONTROL_PLANE, TEMPLATE, World};
use super::{CA, Change, add_foreign_machine, assert_says, first_machine, supply, use_external_etcd};
use crate::control_plane::observed::ApiServer;

fn creations(log: Vec<String>) -> Vec<String> {
    log.into_iter().filter(|write| write.starts_with("create") || write.starts_with("apply")).collect()
}

#[test]
fn nothing_is_made_until_the_cluster_is_ready_for_it() {
    let cases: [(Change, WaitingFor, &str); 8] = [
        (
            |w| w.patch(CONTROL_PLANE, json!({"metadata": {"ownerReferences": null}})),
            WaitingFor::Owner,
            "a Cluster",
        ),
        (|w| w.remove(CLUSTER), WaitingFor::Cluster, "demo does not exist"),
        (
            |w| w.patch(CLUSTER, json!({"spec": {"controlPlaneRef": {"name": "b"}}})),
            WaitingFor::Cluster,
            "no longer",
        ),
        (
            |w| w.patch(CLUSTER, json!({"metadata": {"deletionTimestamp": w.now.to_string()}})),
            WaitingFor::Cluster,
            "being deleted",
        ),
        (|w| w.patch(CLUSTER, json!({"status": null})), WaitingFor::Infrastructure, "infrastructure"),
        (
            |w| w.patch(CLUSTER, json!({"spec": {"controlPlaneEndpoint": null}})),
            WaitingFor::Infrastructure,
            "controlPlaneEndpoint",
        ),
        (
            |w| {
                w.edit_spec(json!({"bootstrap": {"spec": {"files": [{"path": "/a", "contnet": "hunter2"}]}}}))
            },
            WaitingFor::ValidSpec,
            "spec.bootstrap.spec.files[0].contnet is not a field",
        ),
        (
            |w| w.edit_spec(json!({"bootstrap": {"spec": {"users": "hunter2"}}})),
            WaitingFor::ValidSpec,
            "wrong type",
        ),
    ];
    for (change, reason, words) in cases {
        let mut world = World::new(1);
        change(&mut world);
        assert_eq!(creations(world.settle()), [""; 0], "{words}");
        let plan = world.plan();
        assert_eq!((plan.waiting_for(), plan.requeue_at), (Some(reason), None), "{words}");
        assert_says(&world, "ScalingUp", ConditionStatus::True, words);
        assert_says(&world, "Available", ConditionStatus::False, words);
        assert!(!world.objects[CONTROL_PLANE]["status"].to_string().contains("hunter2"));
    }
}

#[test]
fn no_machine_is_made_without_all_that_it_needs() {
    let cases: [(Change, &str); 10] = [
        (|w| w.remove(TEMPLATE), "HostTemplate small does not exist"),
        (|w| w.uninstalled.push("HostTemplate"), "No CRD defines HostTemplate.example.com"),
        (|w| w.uninstalled.push("Host"), "No CRD defines Host.example.com"),
        (|w| w.uninstalled.push("KubeadmConfig"), "No CRD defines KubeadmConfig"),
        (
            |w| {
                w.add("Host/small", json!({}));
                w.edit_spec(json!({"machineTemplate": {"spec": {"infrastructureRef": {"kind": "Host"}}}}));
            },
            "Host small is not a template",
        ),
        (
            |w| w.edit_spec(json!({"machineNaming": {"template": "fixed"}})),
            "machineNaming.template is refused",
        ),
        (|w| w.api_server = ApiServer::Unknown, "not running already"),
        (|w| w.api_server = ApiServer::Serving, "answers, but it has no Machine"),
        (|w| w.api_server = ApiServer::Refusing, "answers, but it has no Machine"),
        (|w| w.api_server = ApiServer::Starting, "answers, but it has no Machine"),
    ];
    for (change, words) in cases {
        let mut world = World::new(1);
        change(&mut world);
        world.settle();
        assert_eq!(world.ids("Machine"), [""; 0], "{words}");
        assert_says(&world, "ScalingUp", ConditionStatus::True, words);
    }
}

#[test]
fn a_machine_is_created_complete_and_before_its_infrastructure_and_bootstrap_objects() {
    let mut world = World::new(3);
    let settings =
        json!({"deletion": {"nodeDrainTimeoutSeconds": 5}, "readinessGates": [{"conditionType": "A"}]});
    let metadata = json!({"labels": {"team": "a", "size": "l", label::CLUSTER_NAME: "wrong"}});
    world.edit_spec(json!({
        "machineTemplate": {"metadata": metadata, "spec": settings},
        "machineNaming": {"template": "{{ .cluster.name }}-x{{ .random }}"},
    }));
    let made = creations(world.settle());
    let id = first_machine(&world);
    let name = id.strip_prefix("Machine/").unwrap();
    assert!(name.starts_with("demo-x"), "{name}");
    let secrets =
        ["ca", "etcd", "proxy", "sa", "kubeconfig"].map(|suffix| format!("create Secret demo-{suffix}"));
    let objects = ["Machine", "Host", "KubeadmConfig"].map(|kind| format!("apply {kind} {name}"));
    assert_eq!(made, [&secrets[..], &objects].concat());

    let [machine, host, config] =
        [&id, &World::object_ids(&id)[0], &World::object_ids(&id)[1]].map(|id| &world.objects[id]);
    assert_eq!(machine["metadata"]["finalizers"], json!([finalizer::MACHINE]));
    assert_eq!(machine["spec"]["deletion"], settings["deletion"]);
    assert_eq!(machine["spec"]["readinessGates"][4], json!({"conditionType": "EtcdMemberHealthy"}));
    assert_eq!(machine["spec"]["readinessGates"][5], settings["readinessGates"][0]);
    assert_eq!(machine["metadata"]["annotations"], json!({annotation::ETCD_HOOK: ""}));
    assert_eq!(host["spec"], json!({"cpus": 2}));
    assert_eq!(host["metadata"]["annotations"][annotation::CLONED_FROM_NAME], "small");
    assert_eq!(config["spec"], world.objects[CONTROL_PLANE]["spec"]["bootstrap"]["spec"]);
    // The control plane's `size` wins over the host template's, as it would if it were set later.
    for (object, owner) in [(machine, CONTROL_PLANE), (host, &id), (config, &id)] {
        let labels = json!({
            "team": "a", "size": "l",
            label::CLUSTER_NAME: "demo", label::CONTROL_PLANE: "", label::CONTROL_PLANE_NAME: "cp",
        });
        assert_eq!(object["metadata"]["labels"], labels);
        let reference = &object["metadata"]["ownerReferences"][0];
        assert_eq!(reference["uid"], world.objects[owner]["metadata"]["uid"]);
        assert_eq!(reference["controller"], true);
    }
    assert_eq!(world.objects[TEMPLATE]["metadata"]["ownerReferences"][0]["kind"], "Cluster");
    assert_says(&world, "MachinesUpToDate", ConditionStatus::True, "");
}

#[test]
fn an_empty_list_that_a_kubeadm_config_may_not_have_is_left_out() {
    let mut world = World::new(1);
    let untainted = json!({"nodeRegistration": {"taints": []}});
    world.edit_spec(json!({"bootstrap": {"spec": {"files": [], "joinConfiguration": untainted}}}));
    world.settle();
    let spec = &world.objects[&World::object_ids(&first_machine(&world))[1]]["spec"];
    assert_eq!((spec.get("files"), &spec["joinConfiguration"]), (None, &untainted));
}

#[test]
fn machines_spread_over_the_domains_that_take_a_control_plane() {
    let domains = |world: &World| {
        let machines = world.all::<Machine>();
        let mut domains: Vec<_> =
            machines.iter().map(|machine| machine.spec.failure_domain.clone()).collect();
        domains.sort();
        json!(domains)
    };
    assert_eq!(domains(&World::running(5)), json!(["a", "a", "a", "c", "c"]));
    let mut world = World::new(2);
    world.patch(CLUSTER, json!({"status": {"failureDomains": [{"name": "b"}]}}));
    world.converge();
    assert_eq!(domains(&world), json!([null, null]));
}

#[test]
fn a_machine_joins_only_a_healthy_control_plane() {
    let cases: [(Change, &str); 7] = [
        (
            |w| w.workload.hosts.values_mut().for_each(|host| host.broken = Some(Component::Scheduler)),
            "SchedulerPodHealthy on Machine cp-",
        ),
        (|w| w.host(&first_machine(w)).is_dead = true, "No etcd member answers"),
        (|w| w.delete(&first_machine(w)), "to be deleted"),
        (|w| w.edit_spec(json!({"version": "v1.36.0"})), "skips a minor version"),
        (
            |w| add_foreign_machine(w, "other", json!({label::CONTROL_PLANE: ""})),
            "another owner: Machine other",
        ),
        (|w| w.remove("Secret/demo-sa"), "demo-sa does not exist"),
        (|w| w.ids("Machine").iter().for_each(|id| w.remove(id)), "no Machine left to join"),
    ];
    for (change, words) in cases {
        let mut world = World::running(2);
        world.edit_spec(json!({"replicas": 3}));
        change(&mut world);
        assert_eq!(creations(world.settle()), [""; 0], "{words}");
        assert_says(&world, "ScalingUp", ConditionStatus::True, words);
    }
}

#[test]
fn only_objects_that_never_did_their_work_are_made_again() {
    let cases: [(Value, &[&str]); 5] = [
        (json!({}), &["Host", "KubeadmConfig"]),
        (json!({"spec": {"bootstrap": {"dataSecretName": "a"}}}), &["Host"]),
        (json!({"spec": {"providerID": "a"}}), &[]),
        (json!({"status": {"initialization": {"infrastructureProvisioned": true}}}), &[]),
        (json!({"metadata": {"deletionTimestamp": "2027-01-01T00:00:00Z"}}), &[]),
    ];
    for (patch, kinds) in cases {
        let mut world = World::new(1);
        world.settle();
        let id = first_machine(&world);
        World::object_ids(&id).iter().for_each(|object| world.remove(object));
        world.patch(&id, patch);
        let made = creations(world.settle());
        assert_eq!(made.iter().map(|write| write.split(' ').nth(1).unwrap()).collect::<Vec<_>>(), kinds);
    }

    let mut world = World::new(1);
    world.settle();
    world.remove(&World::object_ids(&first_machine(&world))[1]);
    world.edit_spec(json!({"bootstrap": {"kind": "TalosConfig"}}));
    world.settle();
    assert_eq!(["Machine", "KubeadmConfig", "TalosConfig"].map(|kind| world.ids(kind).len()), [1, 0, 0]);
    assert_says(&world, "ScalingUp", ConditionStatus::True, "lacks its KubeadmConfig");
}

#[test]
fn a_certificate_that_something_may_trust_is_never_generated_again() {
    let cases: [(Change, &str); 5] = [
        (|w| *w = World::running(1), "is initialized"),
        (
            |w| w.patch(CLUSTER, json!({"status": {"initialization": {"controlPlaneInitialized": true}}})),
            "is initialized",
        ),
        (
            |w| {
                w.settle();
                w.restore(false);
            },
            "has control-plane Machines",
        ),
        (
            |w| add_foreign_machine(w, "other", json!({label::CONTROL_PLANE: ""})),
            "has control-plane Machines",
        ),
        (|w| w.add("Secret/demo-kubeconfig", json!({})), "has a kubeconfig"),
    ];
    for (change, words) in cases {
        let mut world = World::new(1);
        change(&mut world);
        world.objects.remove(CA);
        assert_eq!(creations(world.settle()), [""; 0], "{words}");
        assert_says(&world, "CertificatesAvailable", ConditionStatus::False, "Secret demo-ca does not exist");
        assert_says(&world, "CertificatesAvailable", ConditionStatus::False, words);
    }

    let mut world = World::running(1);
    world.remove("Secret/demo-kubeconfig");
    assert_eq!(world.settle(), ["create Secret demo-kubeconfig"]);
}

#[test]
fn a_broken_ca_is_named_and_left_alone() {
    let cases: [(Change, &str); 4] = [
        (
            |w| w.patch(CA, json!({"data": {"tls.crt": "anVuaw=="}})),
            "demo-ca cannot be used: it holds no certificate",
        ),
        (|w| w.patch(CA, json!({"data": {"tls.key": null}})), "no private key"),
        (
            |w| w.patch(CA, json!({"data": {"tls.key": World::running(1).objects[CA]["data"]["tls.key"]}})),
            "belongs to none of the certificates",
        ),
        (|w| w.now += SignedDuration::from_hours(24 * 3651), "demo-ca expired at 2037"),
    ];
    for (change, words) in cases {
        let mut world = World::new(1);
        supply(&mut world, CA, CA);
        change(&mut world);
        assert!(world.settle().iter().all(|write| !write.contains("Secret") && !write.contains("Machine")));
        assert_eq!(world.plan().waiting_for(), Some(WaitingFor::Secret));
        assert_says(&world, "CertificatesAvailable", ConditionStatus::False, words);
    }
}

#[test]
fn an_external_etcds_secrets_are_the_users_to_supply() {
    let mut world = World::new(3);
    use_external_etcd(&mut world);
    for id in ["Secret/demo-etcd", "Secret/demo-apiserver-etcd-client"] {
        assert_eq!(creations(world.settle()), [""; 0]);
        assert_says(&world, "CertificatesAvailable", ConditionStatus::False, &id.replace('/', " "));
        supply(&mut world, id, CA);
    }
    world.patch("Secret/demo-etcd", json!({"data": {"tls.key": null}}));
    world.converge();
    for id in &world.ids("Machine")[1..] {
        world.host(id).is_dead = true;
    }
    world.settle();
    assert_says(&world, "Available", ConditionStatus::True, "");
}

#[test]
fn a_restore_adopts_what_was_made_here_and_nothing_else() {
    for keeps_owners in [false, true] {
        let mut world = World::new(3);
        supply(&mut world, CA, CA);
        world.converge();
        world.restore(keeps_owners);
        add_foreign_machine(&mut world, "other", json!({label::CONTROL_PLANE_NAME: "another"}));
        assert_eq!(creations(world.settle()), [""; 0]);
        assert_says(&world, "Initialized", ConditionStatus::True, "");

        let uid = &world.objects[CONTROL_PLANE]["metadata"]["uid"];
        for id in [world.ids("Machine"), world.ids("Secret")].concat() {
            let owners = &world.objects[&id]["metadata"]["ownerReferences"];
            assert_eq!(owners[0]["uid"] == *uid, id != CA && id != "Machine/other", "{id}");
            assert!(owners[1].is_null());
        }
    }
}

#[test]
fn a_control_plane_is_debounced_longer_the_more_workers_can_trigger_it() {
    let mut world = World::running(1);
    assert_eq!(world.plan().debounce.as_millis(), 0);
    (0..5).for_each(|number| add_foreign_machine(&mut world, &format!("worker-{number}"), json!({})));
    assert_eq!(world.plan().debounce.as_millis(), 50);
}

#[test]
fn two_leaders_ask_for_the_same_machine_but_a_deleted_machines_name_is_not_used_again() {
    let mut world = World::running(1);
    world.edit_spec(json!({"replicas": 2}));
    let next = |world: &mut World| {
        world.plan().writes().find(|write| write.kind.name == "Machine").unwrap().key.clone()
    };
    let frozen = next(&mut world);
    world.edit_spec(json!({"replicas": 3}));
    assert_eq!(next(&mut world), frozen);

    world.settle();
    world.remove(&format!("Machine/{}", frozen.name));
    assert_ne!(next(&mut world), frozen);
}
