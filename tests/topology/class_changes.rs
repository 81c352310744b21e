//! A class that is paused, loses a template, or is deleted.

use super::*;
use crate::support::webhooks;

#[test]
fn no_edit_to_a_paused_class_or_its_templates_reaches_a_cluster() {
    let test = Test::start("topology,clusterclass");
    test.apply(class(&test));
    test.apply(cluster(&["a"]));
    test.wait_condition(CLUSTER, RECONCILED, "True");
    let workers = deployment(&test, "a");
    let before = test.get(&workers)["spec"].take();

    let worker = json!({"bootstrap": template_ref("BootstrapConfigTemplate"), "class": "worker",
        "infrastructure": template_ref("InfraMachineTemplate"), "failureDomain": "north"});
    let spec = json!({"workers": {"machineDeployments": [worker]}});
    test.patch(CLASS, json!({"metadata": {"annotations": {annotation::PAUSED: ""}}, "spec": spec}));
    test.wait_condition(CLASS, "Paused", "True");
    test.patch("InfraMachineTemplate/base", json!({"spec": {"template": {"spec": {"from": "new"}}}}));
    test.settle();
    assert_eq!(test.get(&workers)["spec"], before);
    test.wait_condition(CLUSTER, RECONCILED, "ClusterClassPaused");

    test.patch(CLASS, json!({"metadata": {"annotations": null}}));
    test.wait_field(&workers, "/spec/template/spec/failureDomain", "north");
    assert_eq!(test.get(&hosts_template(&test, &workers))["spec"]["template"]["spec"]["from"], "new");
    test.finish();
}

#[test]
fn a_lost_template_is_named_the_cluster_stays_available_and_both_can_be_deleted_in_one_go() {
    let mut test = webhooks::prepare("cluster,topology,clusterclass");
    webhooks::enforce(&mut test);
    test.apply(class(&test));
    test.apply(cluster(&[]));
    bring_up(&test, 0);
    test.wait_condition(CLUSTER, "Available", "True");

    test.delete("InfraClusterTemplate/base");
    wait_for_message(&test, "InfraClusterTemplate");
    test.settle();
    assert_eq!(condition(&test.get(CLUSTER), "Available")["status"], "True");
    test.wait_condition(CLUSTER, RECONCILED, "TemplateMissing");
    let lacking = test.wait_condition(CLASS, "TemplatesAvailable", "False");
    assert_eq!(lacking["message"], "* InfraClusterTemplate base does not exist");
    eventually(|| {
        let events = test.list("Event").into_iter().filter(|it| it["reason"] == "TemplateMissing");
        let mut subjects = Vec::from_iter(events.map(|it| named(&it["involvedObject"])));
        subjects.sort();
        (subjects == [CLUSTER, CLASS]).then_some(()).ok_or(format!("two events, not {subjects:?}"))
    });

    // As Helm does it: by kind, and without waiting.
    let infrastructure = referent(&test, "infrastructureRef");
    test.patch(&infrastructure, json!({"metadata": {"finalizers": ["example.com/slow"]}}));
    [CLUSTER, CLASS].iter().for_each(|object| test.delete(object));
    test.wait_gone(CLASS);
    test.patch(&infrastructure, json!({"metadata": {"finalizers": null}}));
    test.wait_gone(CLUSTER);
    test.finish();
}
