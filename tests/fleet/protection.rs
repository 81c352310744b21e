//! Deletion protection, which the API server enforces by itself.

use capstan_api::names::annotation;
use serde_json::json;

use super::{Fleet, name_of};
use crate::support::{Test, eventually};

const CLUSTER_CRD: &str = "CustomResourceDefinition/clusters.cluster.x-k8s.io";

/// The refusal's message, if a dry run of the deletion is refused.
fn refusal(test: &Test, object: &str) -> Option<String> {
    let options = json!({"dryRun": ["All"]});
    let reply = test.management.request("DELETE", &test.path(object), "application/json", &options);
    reply
        .err()
        .map(|(code, message)| if code == 403 { message } else { panic!("{object}: {code} {message}") })
}

fn wait_for_refusal(test: &Test, object: &str) -> String {
    eventually(|| refusal(test, object).ok_or(format!("the deletion of {object} to be refused")))
}

fn annotate(test: &Test, object: &str, key: &str, value: &serde_json::Value) {
    test.patch(object, json!({"metadata": {"annotations": {key: value}}}));
}

#[test]
fn a_protected_cluster_and_its_parts_are_deleted_only_once_that_is_confirmed_even_with_no_manager() {
    let mut fleet = Fleet::start("protected");
    for (name, ring) in [("prod", "rest"), ("dev", "canary")] {
        fleet.add_cluster(name, ring, &[1]);
        fleet.wait_until_converged(name);
    }
    fleet.set_policy(
        json!({"clusterSelector": {"matchLabels": {"ring": "rest"}}, "deletionProtection": true}),
    );
    wait_for_refusal(&fleet.test, "Cluster/prod");
    fleet.test.manager.kill();

    // The user's own CA, which has no label and no owner.
    let test = &fleet.test;
    for name in ["prod-etcd", "unrelated"] {
        test.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}));
    }
    test.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "unrelated"}}));
    let part = |kind: &str, cluster: &str| format!("{kind}/{}", name_of(&fleet.of_cluster(kind, cluster)[0]));
    let parts = [
        part("HostedControlPlane", "prod"),
        part("InfraCluster", "prod"),
        "Secret/prod-ca".into(),
        "Secret/prod-etcd".into(),
    ];
    let uid = test.get("Cluster/prod")["metadata"]["uid"].take();
    let remedy = format!(
        "kubectl annotate cluster prod -n protected {}={}",
        annotation::CONFIRM_DELETION,
        uid.as_str().unwrap()
    );
    for object in parts.iter().map(String::as_str).chain(["Cluster/prod", "Namespace/protected"]) {
        let message = refusal(test, object).expect(object);
        assert!(message.ends_with(&remedy), "{object}: {message}");
    }
    let secrets = test.path("Secret/").trim_end_matches('/').to_owned();
    assert!(
        test.management.request("DELETE", &secrets, "application/json", &json!({"dryRun": ["All"]})).is_err()
    );
    for object in [CLUSTER_CRD, "FleetPolicy/protected"] {
        assert!(wait_for_refusal(test, object).contains("FleetPolicy protected has deletionProtection"));
    }
    let unrelated = ["Cluster/dev", "Secret/dev-ca", "Secret/unrelated", "Namespace/unrelated"];
    for object in
        unrelated.into_iter().chain([part("Machine", "prod").as_str(), &part("HostedControlPlane", "dev")])
    {
        assert_eq!(refusal(test, object), None, "{object}");
    }

    // These are the steps of `clusterctl move`.
    let for_move = "clusterctl.cluster.x-k8s.io/delete-for-move";
    for object in parts.iter().map(String::as_str).chain(["Cluster/prod"]) {
        annotate(test, object, for_move, &json!(""));
    }
    assert!(refusal(test, "Cluster/prod").is_some(), "a Cluster that is not paused is not being moved");
    test.patch("Cluster/prod", json!({"spec": {"paused": true}}));
    for object in parts.iter().map(String::as_str).chain(["Cluster/prod"]) {
        assert_eq!(refusal(test, object), None, "{object}");
        annotate(test, object, for_move, &json!(null));
    }
    test.patch("Cluster/prod", json!({"spec": {"paused": null}}));

    annotate(test, "Cluster/prod", annotation::CONFIRM_DELETION, &json!("true"));
    assert!(refusal(test, "Cluster/prod").is_some());
    annotate(test, "Cluster/prod", annotation::CONFIRM_DELETION, &uid);
    test.delete("Cluster/prod");
    fleet.test.manager.start();
    for object in ["Cluster/prod", "Secret/prod-ca", "ClusterRecord/prod"] {
        fleet.test.wait_gone(object);
    }
    fleet.set_policy(json!({}));
    eventually(|| {
        refusal(&fleet.test, CLUSTER_CRD).or(refusal(&fleet.test, "Namespace/protected")).map_or(Ok(()), Err)
    });
    fleet.finish();
}
