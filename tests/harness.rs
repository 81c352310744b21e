//! The checks that every other test relies on do fail when they should.

use serde_json::json;

use crate::support::fixtures::apply_cluster;
use crate::support::{Test, eventually};
use crate::workload::proxy::{Fault, Proxy};

#[test]
#[should_panic(expected = "did not call finish()")]
fn a_test_that_skips_its_final_checks_fails() {
    drop(Test::prepare("*", &[]));
}

#[test]
#[should_panic(expected = "wrote to converged objects")]
fn a_write_after_the_restart_fails_the_test() {
    let mut test = Test::start("machine");
    test.running_cluster("demo");
    // Only the restarted manager sees work to do.
    test.manager.flags.push("--controllers=cluster".to_owned());
    test.finish();
}

#[test]
#[should_panic(expected = "unexpected error")]
fn an_error_in_the_log_fails_the_test() {
    let test = Test::start_without_webhooks("machine", &[]);
    // The schema allows this name, but the label that the controller copies it to does not.
    let infrastructure = crate::support::provider::reference("InfraMachine/a");
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "Machine",
        "metadata": {"name": "a"},
        "spec": {"clusterName": "not a label", "bootstrap": {}, "infrastructureRef": infrastructure},
    }));
    eventually(|| test.manager.errors().pop().ok_or_else(|| "an error".to_owned()));
    test.delete("Machine/a");
    test.finish();
}

#[test]
fn a_manager_is_not_quiet_while_a_retry_is_due() {
    let mut test = Test::prepare("cluster", &[]);
    let proxy = Proxy::for_manager(&test);
    test.manager.start();
    proxy.fail_requests(Fault::Answer(409), &["PATCH ", "/clusters/demo"]);
    apply_cluster(&test, "demo", json!({"paused": false}));
    let shows_retry = || test.manager.pending_work().iter().any(|line| line.contains(r#"cause="retry""#));
    eventually(|| shows_retry().then_some(()).ok_or("a retry to be pending".to_owned()));
    proxy.heal();
    test.settle();
    assert!(test.get("Cluster/demo")["status"].is_object());
    test.finish();
}
