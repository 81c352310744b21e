//! Providers and tools that write to the fields that Capstan declares.

mod patches;
mod real;
pub mod rival;

use serde_json::{Value, json};

use self::rival::{RIVAL, Rival, drop_empties};
use crate::support::{Test, condition, eventually, management};
use crate::topology::{
    CLUSTER, CONTROLLERS, bring_up, class, cluster, deployment, named, referent, template_ref,
};

const CONFLICT: &str = "FieldConflict";
const RECONCILED: &str = "TopologyReconciled";
const INFRASTRUCTURE: &str = "InfraClusterTemplate/base";

/// Merges `spec` into what a template of the class describes.
fn edit_template(test: &Test, template: &str, spec: Value) {
    test.patch(template, json!({"spec": {"template": {"spec": spec}}}));
}

/// A running Cluster with one Machine. Returns its InfraCluster, which is declared with `spec`.
fn running(test: &Test, spec: Value) -> String {
    test.apply(class(test));
    edit_template(test, INFRASTRUCTURE, spec);
    test.apply(cluster(&["a"]));
    bring_up(test, 1);
    test.settle();
    referent(test, "infrastructureRef")
}

/// Refused ones included.
fn writes_to(test: &Test, object: &str) -> usize {
    let (kind, name) = object.split_once('/').unwrap();
    let subject = format!(" {}s {name} ", kind.to_lowercase());
    test.writes().iter().filter(|write| write.contains(&subject)).count()
}

fn series(test: &Test, words: &str) -> Vec<String> {
    let metrics = test.manager.get("/metrics").unwrap();
    metrics.lines().filter(|line| line.contains(words)).map(str::to_owned).collect()
}

fn dry_runs(test: &Test) -> Vec<String> {
    let mut counters = series(test, r#"verb="dry-run""#);
    counters.sort();
    counters
}

fn conflict_events(test: &Test) -> Vec<Value> {
    test.list("Event").into_iter().filter(|event| event["reason"] == CONFLICT).collect()
}

/// Changes if a template is rotated or a Machine replaced.
fn fleet(test: &Test, hosts: &str) -> [Vec<String>; 4] {
    [hosts, "BootstrapConfigTemplate", "MachineSet", "Machine"].map(|kind| test.names(kind))
}

#[track_caller]
fn assert_drift(test: &Test, object: &str, field: &str) {
    let message = test.wait_condition(CLUSTER, RECONCILED, "DriftAccepted")["message"].to_string();
    assert!(
        message.contains(&format!("* {}: {field} is not as declared", object.replace('/', " "))),
        "{message}"
    );
    assert_eq!(condition(&test.get(CLUSTER), CONFLICT)["status"], "False");
}

fn default_protocols(object: &mut Value) {
    for port in object["spec"].get_mut("ports").and_then(Value::as_array_mut).into_iter().flatten() {
        port["protocol"] = "TCP".into();
    }
}

#[test]
fn a_provider_that_drops_empty_values_causes_one_write_and_a_list_can_still_be_cleared() {
    let mut test = Test::start(CONTROLLERS);
    let spec = json!({"args": [], "selector": {}, "hosts": ["a"], "disks": [{"name": "a", "flags": []}]});
    let infrastructure = running(&test, spec);
    let (before, written) = (fleet(&test, "InfraMachineTemplate"), writes_to(&test, &infrastructure));
    let _rival =
        Rival::rewriting(&test, &infrastructure, |object| drop_empties(&mut object["spec"], &["selector"]));
    // An empty object can be a switch, so it is put back once. An empty list is the same as none.
    assert_drift(&test, &infrastructure, "spec.selector");
    test.wait_field(
        &infrastructure,
        "/spec",
        json!({"from": "base", "hosts": ["a"], "disks": [{"name": "a"}]}),
    );
    test.assert_quiet();
    assert_eq!(writes_to(&test, &infrastructure), written + 1);

    // The answer to the dry run is remembered.
    let asked = dry_runs(&test);
    assert_eq!(asked.len(), 1, "{asked:?}");
    test.patch_status(&infrastructure, json!({"note": "this wakes the topology"}));
    test.settle();
    assert_eq!(dry_runs(&test), asked);

    edit_template(&test, INFRASTRUCTURE, json!({"hosts": []}));
    test.wait_field(&infrastructure, "/spec/hosts", Value::Null);
    test.settle();
    // No manager owns a list that was dropped, but it is still declared to be empty.
    test.patch(&infrastructure, json!({"spec": {"args": ["--insecure"]}}));
    test.wait_field(&infrastructure, "/spec/args", Value::Null);

    test.manager.kill();
    edit_template(&test, INFRASTRUCTURE, json!({"addOn": {}}));
    test.manager.start();
    test.wait_field(&infrastructure, "/spec/addOn", json!({}));
    assert_eq!((fleet(&test, "InfraMachineTemplate"), conflict_events(&test)), (before, Vec::new()));
    test.finish();
}

#[test]
fn defaults_inside_an_atomic_list_cause_one_write_and_its_keys_can_still_be_removed() {
    let mut test = Test::start(CONTROLLERS);
    let infrastructure = running(&test, json!({"ports": [{"port": 1, "name": "a", "tls": true}]}));
    let written = writes_to(&test, &infrastructure);
    let _rival = Rival::rewriting(&test, &infrastructure, default_protocols);
    assert_drift(&test, &infrastructure, "spec.ports[*].protocol");
    test.assert_quiet();
    assert_eq!(writes_to(&test, &infrastructure), written + 1);

    edit_template(&test, INFRASTRUCTURE, json!({"ports": [{"port": 1, "name": "a"}]}));
    test.wait_field(&infrastructure, "/spec/ports", json!([{"port": 1, "name": "a", "protocol": "TCP"}]));
    test.manager.kill();
    edit_template(&test, INFRASTRUCTURE, json!({"ports": [{"port": 1}]}));
    test.manager.start();
    let defaulted = json!([{"port": 1, "protocol": "TCP"}]);
    test.wait_field(&infrastructure, "/spec/ports", defaulted.clone());

    let by_hand = json!({"spec": {"ports": [{"port": 1, "protocol": "TCP", "open": true}]}});
    let path = format!("{}?fieldManager=kubectl-edit", test.path(&infrastructure));
    management().request("PATCH", &path, "application/merge-patch+json", &by_hand).unwrap();
    test.wait_field(&infrastructure, "/spec/ports", defaulted);

    // By now the provider is the list's only owner.
    edit_template(&test, INFRASTRUCTURE, json!({"ports": null}));
    test.wait_field(&infrastructure, "/spec", json!({"from": "base"}));

    edit_template(&test, INFRASTRUCTURE, json!({"ports": [{"port": 2}]}));
    test.wait_field(&infrastructure, "/spec/ports/0/protocol", "TCP");
    test.manager.kill();
    edit_template(&test, INFRASTRUCTURE, json!({"ports": null}));
    test.manager.start();
    test.wait_field(&infrastructure, "/spec", json!({"from": "base"}));
    test.finish();
}

#[test]
fn drift_is_put_back_once_unless_that_could_replace_machines() {
    let test = Test::start("cluster,topology");
    let mut class = class(&test);
    class["spec"]["controlPlane"]["machineInfrastructure"] = template_ref("InfraMachineTemplate");
    let declared = json!({"addOn": {}, "ports": [{"port": 1}]});
    for template in [INFRASTRUCTURE, "HostedControlPlaneTemplate/base"] {
        edit_template(&test, template, declared.clone());
    }
    test.apply(class);
    test.apply(cluster(&[]));
    bring_up(&test, 0);
    let [infrastructure, control_plane] =
        ["infrastructureRef", "controlPlaneRef"].map(|it| referent(&test, it));
    let edit = json!({"spec": {"addOn": null, "ports": [{"port": 1, "open": true}]}});
    test.patch(&infrastructure, edit.clone());
    test.wait_field(&infrastructure, "/spec", json!({"from": "base", "addOn": {}, "ports": [{"port": 1}]}));

    test.patch(&control_plane, edit);
    assert_drift(&test, &control_plane, "spec.ports[*].open");
    assert_eq!(test.get(&control_plane)["spec"]["ports"][0]["open"], true);
    test.patch(&control_plane, json!({"spec": declared}));
    test.wait_condition(CLUSTER, RECONCILED, "ReconcileSucceeded");
    test.finish();
}

#[test]
fn a_contested_list_that_is_no_longer_declared_is_left_to_the_winner() {
    let mut test = Test::start(CONTROLLERS);
    let infrastructure = running(&test, json!({"ports": [{"port": 1}]}));
    let rival =
        Rival::rewriting(&test, &infrastructure, |object| object["spec"]["ports"] = json!([{"port": 2}]));
    test.wait_condition(CLUSTER, CONFLICT, "True");
    drop(rival);
    edit_template(&test, INFRASTRUCTURE, json!({"ports": null}));
    test.wait_condition(CLUSTER, CONFLICT, "False");
    test.assert_quiet();
    assert_eq!(test.get(&infrastructure)["spec"]["ports"], json!([{"port": 2}]));
    test.finish();
}

#[test]
fn an_object_that_is_taken_over_with_its_providers_changes_gets_no_write() {
    let mut test = Test::start(CONTROLLERS);
    let infrastructure = running(&test, json!({"args": [], "ports": [{"port": 1}]}));
    test.manager.kill();
    // Upstream applies under the same name, and leaves no receipt.
    let spec = json!({"args": null, "ports": [{"port": 1, "protocol": "TCP"}]});
    let annotations = json!({"capstan.cluster.x-k8s.io/applied": null});
    test.patch(&infrastructure, json!({"metadata": {"annotations": annotations}, "spec": spec}));
    test.manager.start();
    test.settle();
    assert_eq!((writes_to(&test, &infrastructure), dry_runs(&test).len()), (1, 1));
    assert_drift(&test, &infrastructure, "spec.ports[*].protocol");
    test.finish();
}

#[test]
fn defaults_from_a_webhook_cause_no_write() {
    let mut test = Test::start(CONTROLLERS);
    let _rival = Rival::defaulting(&test, "InfraCluster", "/spec");
    let infrastructure = running(&test, json!({"ports": [{"port": 1, "name": "a"}]}));
    assert_eq!(test.get(&infrastructure)["spec"]["ports"][0]["protocol"], "TCP");
    test.assert_quiet();
    assert_eq!(writes_to(&test, &infrastructure), 1);
    edit_template(&test, INFRASTRUCTURE, json!({"ports": [{"port": 1}]}));
    test.wait_field(&infrastructure, "/spec/ports", json!([{"port": 1, "protocol": "TCP"}]));
    // Without the webhook, its default would count as drift.
    let webhook = test.path(&format!("MutatingWebhookConfiguration/{}-rival", test.namespace));
    test.finish();
    management().request("DELETE", &webhook, "application/json", &json!({})).unwrap();
}

#[test]
fn a_changed_intent_needs_no_dry_run_and_a_one_off_edit_is_reverted() {
    let test = Test::start(CONTROLLERS);
    let infrastructure = running(&test, json!({}));
    let asked = dry_runs(&test);
    for region in ["north", "south", "north", "south"] {
        edit_template(&test, INFRASTRUCTURE, json!({"region": region}));
        test.wait_field(&infrastructure, "/spec/region", region);
    }
    assert_eq!(dry_runs(&test), asked);
    for edit in [json!("east"), Value::Null] {
        test.patch(&infrastructure, json!({"spec": {"region": edit}}));
        test.wait_field(&infrastructure, "/spec/region", "south");
    }
    test.settle();
    assert_eq!(condition(&test.get(CLUSTER), CONFLICT)["status"], "False");
    test.finish();
}

#[test]
fn a_provider_that_overwrites_a_field_is_named_and_the_rest_of_the_object_is_kept_up() {
    let mut test = Test::start(CONTROLLERS);
    let infrastructure =
        running(&test, json!({"keys": {"secret": "hunter2"}, "access": {"user": "a", "shell": "a"}}));
    let before = fleet(&test, "InfraMachineTemplate");
    let _rival = Rival::rewriting(&test, &infrastructure, |object| {
        object["spec"]["keys"]["secret"] = "generated".into();
        object["spec"]["access"]["user"] = "generated".into();
    });
    let line = |field: &str| {
        format!(
            r#"* {}: field manager "{RIVAL}" keeps reverting spec.{field}"#,
            infrastructure.replace('/', " ")
        )
    };
    let message = format!("{}\n{}", line("access.user"), line("keys.secret"));
    assert_eq!(test.wait_condition(CLUSTER, CONFLICT, "True")["message"], message);
    let labels = format!(r#"field="spec.keys.secret",manager="{RIVAL}"}} 1"#);
    assert_eq!(series(&test, &labels).len(), 1);
    let event = eventually(|| conflict_events(&test).pop().ok_or("an event".to_owned()));
    assert_eq!([&event["message"], &event["involvedObject"]["name"]], [&json!(message), &json!("demo")]);

    edit_template(&test, INFRASTRUCTURE, json!({"access": {"shell": "b"}, "from": null}));
    let expected = json!({"keys": {"secret": "generated"}, "access": {"user": "generated", "shell": "b"}});
    let edited = test.wait_field(&infrastructure, "/spec", expected);
    test.settle();
    assert_eq!(conflict_events(&test).len(), 1);
    let reconciled = test.wait_condition(CLUSTER, RECONCILED, "False");
    assert_eq!([&reconciled["reason"], &reconciled["message"]], [CONFLICT, &message]);
    assert!(edited["metadata"]["managedFields"].to_string().contains(RIVAL));

    let (written, since) =
        (writes_to(&test, &infrastructure), condition(&test.get(CLUSTER), CONFLICT).clone());
    test.manager.restart();
    eventually(|| series(&test, &labels).pop().ok_or("the conflict to be found again".to_owned()));
    assert!(writes_to(&test, &infrastructure) <= written + 3, "{:#?}", test.writes());
    assert_eq!(*condition(&test.get(CLUSTER), CONFLICT), since);

    // Either way of giving in ends the conflict, and neither deletes the field.
    edit_template(&test, INFRASTRUCTURE, json!({"access": {"user": null}}));
    test.wait(CLUSTER, |cluster| condition(cluster, CONFLICT)["message"] == line("keys.secret"));
    edit_template(&test, INFRASTRUCTURE, json!({"keys": {"secret": "generated"}}));
    test.wait_condition(CLUSTER, CONFLICT, "False");
    assert_eq!(series(&test, "capstan_field_conflict{"), [""; 0]);
    assert_eq!(fleet(&test, "InfraMachineTemplate"), before);
    assert!(!json!(test.manager.log()).to_string().contains("hunter2"));
    test.finish();
}

#[test]
fn leaving_a_contested_field_out_does_not_delete_it() {
    let test = Test::start(CONTROLLERS);
    let infrastructure = running(&test, json!({"keys": {"secret": "ours"}}));
    let overwrite = || test.patch(&infrastructure, json!({"spec": {"keys": {"secret": "theirs"}}}));
    for _ in 0..2 {
        overwrite();
        test.wait_field(&infrastructure, "/spec/keys/secret", "ours");
    }
    overwrite();
    test.wait_condition(CLUSTER, CONFLICT, "True");
    for region in ["north", "south"] {
        edit_template(&test, INFRASTRUCTURE, json!({"region": region}));
        assert_eq!(
            test.wait_field(&infrastructure, "/spec/region", region)["spec"]["keys"]["secret"],
            "theirs"
        );
    }
    // Nothing but a timer leads to the retry.
    test.wait_field(&infrastructure, "/spec/keys/secret", "ours");
    test.delete(CLUSTER);
    test.wait_gone(CLUSTER);
    eventually(|| {
        series(&test, "capstan_field_conflict{").is_empty().then_some(()).ok_or("no series".to_owned())
    });
    test.finish();
}

#[test]
fn a_fight_over_a_template_rotates_nothing() {
    let test = Test::start(CONTROLLERS);
    running(&test, json!({}));
    let before = fleet(&test, "InfraMachineTemplate");
    let template = named(&test.get(&deployment(&test, "a"))["spec"]["template"]["spec"]["infrastructureRef"]);
    let rival = Rival::rewriting(&test, &template, |object| {
        object["spec"]["template"]["spec"]["size"] = "huge".into()
    });
    test.wait_condition(CLUSTER, CONFLICT, "True");
    drop(rival);
    test.wait_field(&template, "/spec/template/spec/size", "small");
    assert_eq!(fleet(&test, "InfraMachineTemplate"), before);
    test.delete(CLUSTER);
    test.wait_gone(CLUSTER);
    test.finish();
}

#[test]
fn a_contested_field_of_a_machine_template_is_not_retried_even_by_the_next_process() {
    let mut test = Test::start("cluster,topology");
    test.apply(class(&test));
    let mut cluster = cluster(&["a"]);
    cluster["spec"]["topology"]["workers"]["machineDeployments"][0]["failureDomain"] = "north".into();
    test.apply(&cluster);
    let (deployment, infrastructure) = (deployment(&test, "a"), referent(&test, "infrastructureRef"));
    let rival = Rival::rewriting(&test, &deployment, |object| {
        object["spec"]["template"]["spec"]["failureDomain"] = "south".into();
    });
    let message = test.wait_condition(CLUSTER, CONFLICT, "True")["message"].to_string();
    assert!(message.contains("spec.template.spec.failureDomain. It is left as it is"), "{message}");
    test.settle();
    let written = writes_to(&test, &deployment);
    test.manager.restart();
    eventually(|| series(&test, "capstan_field_conflict{").pop().ok_or("the conflict".to_owned()));
    assert_eq!(writes_to(&test, &deployment), written);
    drop(rival);

    // A conflict that begins later, and is retried, shows that the first one's turn has passed.
    let clock = Rival::rewriting(&test, &infrastructure, |object| object["spec"]["from"] = "rival".into());
    test.wait(CLUSTER, |cluster| condition(cluster, CONFLICT)["message"].to_string().contains("spec.from"));
    drop(clock);
    test.wait_field(&infrastructure, "/spec/from", "base");
    cluster["spec"]["topology"]["workers"]["machineDeployments"][0]["replicas"] = 2.into();
    test.apply(&cluster);
    assert_eq!(
        test.wait_field(&deployment, "/spec/replicas", 2)["spec"]["template"]["spec"]["failureDomain"],
        "south"
    );

    cluster["spec"]["topology"]["workers"]["machineDeployments"][0]["failureDomain"] = "west".into();
    test.apply(&cluster);
    test.wait_field(&deployment, "/spec/template/spec/failureDomain", "west");
    test.wait(CLUSTER, |cluster| !cluster["metadata"]["annotations"].to_string().contains("-conflicts"));
    test.finish();
}
