//! When a template is replaced, with a provider whose webhook adds defaults.

use std::time::{Duration, Instant};

use super::*;
use crate::fights::rival::Rival;
use crate::workload::proxy::{Fault, Proxy};

const HOSTS: &str = "InfraMachineTemplate";

fn set_ports(test: &Test, ports: Value) {
    let mut class = class(test);
    let step = json!([{"op": "add", "path": "/spec/template/spec/ports", "value": ports}]);
    class["spec"]["patches"] = json!([worker_patch(HOSTS, step)]);
    test.apply(class);
}

#[test]
fn only_a_difference_that_is_left_after_defaulting_replaces_a_template() {
    let mut test = Test::start(CONTROLLERS);
    let _provider = Rival::defaulting(&test, HOSTS, "/spec/template/spec");
    set_ports(&test, json!([{"port": 1}]));
    test.apply(cluster(&["a"]));
    bring_up(&test, 1);
    let workers = deployment(&test, "a");
    let first = hosts_template(&test, &workers);
    let defaulted = json!([{"port": 1, "protocol": "TCP"}]);
    assert_eq!(test.get(&first)["spec"]["template"]["spec"]["ports"], defaulted);

    for ports in [defaulted, json!([{"port": 1}])] {
        set_ports(&test, ports);
        test.assert_quiet();
        assert_eq!((hosts_template(&test, &workers), created(&test, "machines")), (first.clone(), 1));
    }

    set_ports(&test, json!([{"port": 1, "protocol": "UDP"}]));
    test.provision_until(&workers, |_| test.try_get(&first).is_none());
    settle_workers(&test, 1);
    let second = test.get(&hosts_template(&test, &workers));
    assert_eq!(second["spec"]["template"]["spec"]["ports"][0]["protocol"], "UDP");
    assert_eq!(created(&test, "machines"), 2);
    test.finish();
}

#[test]
fn a_copy_that_another_manager_made_is_kept_while_it_says_the_same() {
    let mut test = Test::start("topology");
    let _provider = Rival::defaulting(&test, HOSTS, "/spec/template/spec");
    set_ports(&test, json!([{"port": 1}]));
    test.apply(cluster(&["a"]));
    test.wait_condition(CLUSTER, RECONCILED, "True");
    let workers = deployment(&test, "a");

    test.manager.kill();
    let own = hosts_template(&test, &workers);
    let mut copy = test.get(&own);
    let old = copy["metadata"].take();
    copy["metadata"] = json!({"name": "inherited", "labels": old["labels"],
        "annotations": old["annotations"], "ownerReferences": old["ownerReferences"]});
    copy["metadata"]["annotations"].as_object_mut().unwrap().remove(annotation::APPLIED).unwrap();
    let inherited = format!("{HOSTS}/inherited");
    let path = format!("{}?fieldManager=capi-topology", test.path(&inherited));
    test.management.request("PATCH", &path, "application/apply-patch+yaml", &copy).unwrap();
    test.patch(
        &workers,
        json!({"spec": {"template": {"spec": {"infrastructureRef": {"name": "inherited"}}}}}),
    );
    test.manager.start();
    test.wait_gone(&own);
    test.assert_quiet();
    assert_eq!(hosts_template(&test, &workers), inherited);
    assert!(!test.writes().iter().any(|write| write.contains(" inherited ")), "{:#?}", test.writes());

    // Nothing in the manager's memory tells this edit from an edit to the class.
    test.manager.kill();
    test.patch(&inherited, json!({"spec": {"template": {"spec": {"ports": [{"port": 9}]}}}}));
    test.manager.start();
    test.wait_field(&inherited, "/spec/template/spec/ports/0/port", 1);
    test.assert_quiet();
    assert_eq!(hosts_template(&test, &workers), inherited);

    set_ports(&test, json!([{"port": 2}]));
    test.wait_gone(&inherited);
    assert_eq!(test.get(&hosts_template(&test, &workers))["spec"]["template"]["spec"]["ports"][0]["port"], 2);
    test.finish();
}

#[test]
fn a_throttled_dry_run_or_write_delays_a_replacement_and_is_no_failure() {
    let mut test = Test::prepare(CONTROLLERS, &[]);
    let proxy = Proxy::for_manager(&test);
    test.manager.start();
    set_ports(&test, json!([{"port": 0}]));
    test.apply(cluster(&["a"]));
    bring_up(&test, 1);
    let workers = deployment(&test, "a");

    let (dry_run, write) =
        (["/inframachinetemplates/", "dryRun=All"], ["/machinedeployments/", "=capi-topology"]);
    for (port, words) in [(1, &dry_run), (2, &write)] {
        let old = hosts_template(&test, &workers);
        proxy.fail_requests(Fault::Throttle(2), words);
        let started = Instant::now();
        set_ports(&test, json!([{"port": port}]));
        proxy.await_requests(2, words);
        assert!(started.elapsed() >= Duration::from_secs(2), "{words:?} was repeated too soon");
        assert_eq!(condition(&test.get(CLUSTER), RECONCILED)["reason"], "ReconcileSucceeded", "{words:?}");
        proxy.heal();
        test.provision_until(&workers, |_| test.try_get(&old).is_none());
        settle_workers(&test, 1);
    }
    test.finish();
}
