//! A provider removes the API version that a topology's objects were applied at.

use std::sync::Arc;

use capstan_api::names::label;
use serde_json::{Value, json};

use super::{
    CLUSTER, CONTROLLERS, RECONCILED, bring_up, class, cluster, edit_topology, referent, settle_workers,
};
use crate::support::provider::{GROUP, crd};
use crate::support::{Management, Test, eventually};

const KINDS: [&str; 8] = [
    "InfraCluster",
    "InfraClusterTemplate",
    "HostedControlPlane",
    "HostedControlPlaneTemplate",
    "InfraMachine",
    "InfraMachineTemplate",
    "BootstrapConfig",
    "BootstrapConfigTemplate",
];

/// The first version is the provider's choice. The last must be `v1`, at which the test plays the provider.
fn serve(test: &Test, versions: &[&str]) {
    let definitions = KINDS.map(crd).map(|mut definition| {
        let entry = |name: &&str| {
            let mut entry = definition["spec"]["versions"][0].clone();
            (entry["name"], entry["storage"]) = (json!(name), json!(*name == "v1"));
            entry
        };
        definition["spec"]["versions"] = Value::from_iter(versions.iter().map(entry));
        definition["metadata"]["labels"][label::CONTRACT_V1BETA2] = versions[0].into();
        definition
    });
    test.management.install(&definitions);
}

fn at(version: &str, class: &Value) -> String {
    class.to_string().replace(&format!("{GROUP}/v1"), &format!("{GROUP}/{version}"))
}

fn fleet(test: &Test) -> Vec<Vec<String>> {
    ["Machine", "MachineSet"].iter().chain(&KINDS).map(|kind| test.names(kind)).collect()
}

#[track_caller]
fn wait_until_no_record_names(test: &Test, version: &str) {
    eventually(|| {
        let mut all = KINDS.iter().flat_map(|kind| test.list(kind));
        let stale = all.find(|it| it["metadata"]["managedFields"].to_string().contains(version));
        stale.map_or(Ok(()), |object| Err(format!("the repair of {object}")))
    });
}

#[test]
fn records_are_repaired_edits_arrive_nothing_rolls_and_the_old_watches_end() {
    let mut test = Test::prepare_in(&Arc::new(Management::start()), "moving".to_owned(), CONTROLLERS, &[]);
    serve(&test, &["v1alpha1", "v1alpha2", "v1"]);
    let class = class(&test);
    let edit_template = |test: &Test, spec: Value| {
        test.patch("InfraClusterTemplate/base", json!({"spec": {"template": {"spec": spec}}}));
    };
    edit_template(&test, json!({"zone": "a"}));
    test.manager.start();
    test.apply(at("v1alpha1", &class));
    test.apply(cluster(&["a"]));
    bring_up(&test, 1);
    let (infrastructure, before) = (referent(&test, "infrastructureRef"), fleet(&test));

    // The records are repaired before the class is edited, so that `capstan plan` can preview that edit.
    serve(&test, &["v1alpha2", "v1"]);
    test.wait_condition(CLUSTER, RECONCILED, "False");
    test.wait(&infrastructure, |it| !it["metadata"]["managedFields"].to_string().contains("v1alpha1"));
    edit_template(&test, json!({"zone": null, "region": "north"}));
    test.apply(at("v1alpha2", &class));
    test.wait_field(&infrastructure, "/spec", json!({"from": "base", "region": "north"}));
    settle_workers(&test, 1);
    wait_until_no_record_names(&test, "v1alpha1");
    assert_eq!(fleet(&test), before);
    eventually(|| {
        let log = test.manager.log();
        let is_closed = |kind: &&str| {
            let mut closings =
                log.iter().filter(|line| line["message"].to_string().contains("closed the watch"));
            closings.any(|line| line["kind"] == *kind && line["version"] == "v1alpha1")
        };
        KINDS
            .iter()
            .find(|kind| !is_closed(kind))
            .map_or(Ok(()), |kind| Err(format!("the watch of {kind} to end")))
    });

    // This time the manager meets everything at once, with an edit that needs a dry run on the old template.
    test.patch("InfraMachineTemplate/base", json!({"metadata": {"labels": {"team": "red"}}}));
    test.wait_condition(CLUSTER, RECONCILED, "True");
    test.settle();
    test.manager.kill();
    edit_template(&test, json!({"region": null}));
    serve(&test, &["v1"]);
    let old = format!("/apis/{GROUP}/v1alpha2/bootstrapconfigtemplates");
    eventually(|| test.management.get(&old).err().ok_or("v1alpha2 to go".to_owned()));
    test.apply(at("v1", &class));
    edit_topology(&test, json!({"variables": [{"name": "size", "value": "large"}]}));
    test.manager.start();
    test.wait_field(&infrastructure, "/spec", json!({"from": "base"}));
    test.provision_until(
        CLUSTER,
        |_| matches!(&test.list("InfraMachine")[..], [host] if host["spec"]["size"] == "large"),
    );
    settle_workers(&test, 1);
    wait_until_no_record_names(&test, "v1alpha2");
    test.finish();
}
