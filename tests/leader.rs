//! Leader election, between two managers and against a Lease that upstream holds.

use capstan_api::Timestamp;
use serde_json::{Value, json};

use crate::control_plane::{declare, next_machine, provide_template};
use crate::support::fixtures::{apply_cluster, boot};
use crate::support::provider::GROUP;
use crate::support::{Manager, Test, eventually, management};

const CORE: &str = "Lease/controller-leader-election-capi";
const BOOTSTRAP: &str = "kubeadm-bootstrap-manager-leader-election-capi";
const UPSTREAMS_NAMESPACE: &str = "capi-kubeadm-bootstrap-system";

fn electing(controllers: &str, lease_seconds: u32) -> Test {
    let mut test = Test::prepare(controllers, &["--leader-elect", "--leader-elect-retry-period=200ms"]);
    test.manager.flags.extend([
        format!("--leader-elect-lease-duration={lease_seconds}s"),
        format!("--leader-elect-renew-deadline={}s", lease_seconds - 1),
        format!("--core-lease={}/controller-leader-election-capi", test.namespace),
    ]);
    test
}

#[track_caller]
fn wait_for_line(manager: &Manager, message: &str) -> Value {
    eventually(|| {
        manager.log().into_iter().find(|line| line["message"] == message).ok_or(format!("{message:?}"))
    })
}

fn standby(test: &Test, name: &str) -> Manager {
    let mut replica = test.manager.replica(name);
    replica.start();
    wait_for_line(&replica, "standing by");
    replica
}

fn uids(test: &Test, kind: &str) -> Vec<Value> {
    test.list(kind).iter().map(|object| object["metadata"]["uid"].clone()).collect()
}

#[test]
fn a_leader_killed_or_frozen_in_a_scale_up_costs_no_machine_and_adds_none() {
    let mut test = electing("cluster,machine,controlplane", 5);
    test.manager.start();
    wait_for_line(&test.manager, "leading");
    let (mut second, mut seen) = (standby(&test, "second"), Vec::new());
    declare(&test, 3, json!({"apiGroup": GROUP, "kind": "BootstrapConfig"}));
    test.provision("InfraCluster/demo");
    provide_template(&test);
    // The Node of each Machine is what sets the leader off to make the next.
    let mut join_next = |test: &Test| {
        let name = next_machine(test);
        seen.push(test.get(&format!("Machine/{name}"))["metadata"]["uid"].clone());
        boot(test, &name);
        test.connect_workload("demo");
        test.add_node(&name);
        test.wait_field(&format!("Machine/{name}"), "/status/phase", "Running");
    };

    join_next(&test);
    assert!(second.log().iter().all(|line| line["span"]["controller"].is_null()), "a standby made a pass");
    test.manager.kill();
    wait_for_line(&second, "leading");
    let third = standby(&test, "third");

    join_next(&test);
    second.signal("STOP");
    wait_for_line(&third, "leading");
    join_next(&test);
    test.wait_field("ControlPlane/demo", "/status/availableReplicas", 3);
    second.signal("CONT");
    assert_eq!(second.wait_for_exit().code(), Some(1));
    assert!(wait_for_line(&second, "exiting")["error"].to_string().contains("lost Lease"));

    let machines = uids(&test, "Machine");
    assert!(
        machines.len() == 3 && seen.iter().all(|uid| machines.contains(uid)),
        "{seen:?} became {machines:?}"
    );
    assert_eq!([uids(&test, "InfraMachine").len(), uids(&test, "BootstrapConfig").len()], [3, 3]);
    assert_eq!(third.errors(), [""; 0]);
    drop(third);
    finish_alone(test);
}

/// Renewals are writes, so the final check for quiet is made without them.
fn finish_alone(mut test: Test) {
    test.manager.flags.retain(|flag| flag != "--leader-elect");
    test.manager.restart();
    test.finish();
}

#[test]
fn a_leader_that_is_told_to_stop_hands_over_without_the_lease_expiring() {
    let mut test = electing("cluster", 3600);
    test.manager.start();
    let first = wait_for_line(&test.manager, "leading")["identity"].clone();
    let second = standby(&test, "second");
    assert_eq!(test.get(CORE)["spec"]["holderIdentity"], first);

    assert!(test.manager.terminate().success());
    let successor = wait_for_line(&second, "leading")["identity"].clone();
    let lease = test.get(CORE)["spec"].clone();
    assert_eq!((&lease["holderIdentity"], &lease["leaseTransitions"]), (&successor, &json!(1)));
    drop(second);
    finish_alone(test);
}

#[test]
fn the_two_leases_of_a_dead_leader_expire_side_by_side() {
    let mut test = electing("cluster", 30);
    let name = test.namespace.clone();
    test.manager.flags.retain(|flag| !flag.starts_with("--core-lease"));
    test.manager.flags.push(format!("--core-lease=default/{name}"));
    for (namespace, seconds) in [(&*name, 4), ("default", 1)] {
        let lease = json!({"metadata": {"name": name}, "spec": {"holderIdentity": "dead", "leaseDurationSeconds": seconds}});
        let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases");
        management().request("POST", &leases, "application/json", &lease).unwrap();
    }
    test.manager.start();
    wait_for_line(&test.manager, "leading");
    let obstacles = test.manager.log().into_iter().filter(|line| line["message"] == "standing by");
    let causes = Vec::from_iter(obstacles.map(|line| line["cause"].clone()));
    assert_eq!(causes, [format!("Lease {name}/{name} is held by dead")]);
    finish_alone(test);
}

#[test]
fn a_group_never_acts_while_upstream_holds_its_lease_even_in_a_namespace_that_came_later() {
    let mut test = electing("cluster,machine,kubeadmconfig", 30);
    let leads = |manager: &Manager| {
        let led = manager
            .log()
            .into_iter()
            .filter(|line| line["message"] == "leading" && line["lease"] == BOOTSTRAP);
        led.count()
    };
    test.manager.start();
    eventually(|| (leads(&test.manager) == 1).then_some(()).ok_or("the lead".to_owned()));

    // Upstream's bootstrap provider is installed, and takes the Lease in its own namespace.
    test.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": UPSTREAMS_NAMESPACE}}));
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/{UPSTREAMS_NAMESPACE}/leases/{BOOTSTRAP}");
    eventually(|| management().get(&lease).map_err(|_| "the second Lease".to_owned()));
    let renewed = format!("{:.6}", Timestamp::now());
    let taken =
        json!({"spec": {"holderIdentity": "upstream", "leaseDurationSeconds": 3600, "renewTime": renewed}});
    management().request("PATCH", &lease, "application/merge-patch+json", &taken).unwrap();
    assert_eq!(test.manager.wait_for_exit().code(), Some(1));
    test.expect_error("to upstream");

    // Started again, it leads the core group alone. Deleting its old Leases saves waiting for them.
    for own in [CORE.to_owned(), format!("Lease/{BOOTSTRAP}")] {
        test.delete(&own);
    }
    test.manager.start();
    test.apply(
        "
        apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
        kind: KubeadmConfig
        metadata: {name: a, annotations: {cluster.x-k8s.io/paused: ''}}
        ",
    );
    apply_cluster(&test, "demo", json!({"paused": true}));
    test.wait_condition("Cluster/demo", "Paused", "True");
    assert_eq!((leads(&test.manager), &test.get("KubeadmConfig/a")["status"]), (1, &Value::Null));

    eventually(|| {
        let is_seen =
            test.manager.log().iter().any(|line| line["cause"].to_string().contains("held by upstream"));
        is_seen.then_some(()).ok_or("it to stand by".to_owned())
    });
    management().request("DELETE", &lease, "application/json", &json!({})).unwrap();
    // Renewals of its own Lease mark rounds in which it has found upstream's gone.
    for _ in 0..3 {
        let own = format!("Lease/{BOOTSTRAP}");
        let renewed = test.get(&own)["spec"]["renewTime"].clone();
        test.wait(&own, |now| now["spec"]["renewTime"] != renewed);
    }
    assert_eq!(leads(&test.manager), 1);

    let vacant = json!({"metadata": {"name": BOOTSTRAP}, "spec": {"holderIdentity": ""}});
    management().request("POST", lease.rsplit_once('/').unwrap().0, "application/json", &vacant).unwrap();
    test.wait_condition("KubeadmConfig/a", "Paused", "True");
    apply_cluster(&test, "demo", json!({"paused": false}));
    test.wait_condition("Cluster/demo", "Paused", "False");
    finish_alone(test);
}
