//! Patches that make an empty list for later ones to add to, which kubeadm's schemas do not accept.

use super::*;
use crate::take_over::preflight;

#[test]
fn an_empty_list_from_a_patch_is_left_out_unless_it_has_a_meaning() {
    const API_VERSION: &str = "bootstrap.cluster.x-k8s.io/v1beta2";
    const KIND: &str = "KubeadmConfigTemplate";
    let test = Test::start(CONTROLLERS);
    let spec = json!({"template": {"spec": {"verbosity": 1}}});
    test.apply(json!({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "base"}, "spec": spec}));
    let add = |field: &str, value: Value| json!({"op": "add", "path": format!("/spec/template/spec/{field}"), "value": value});
    let steps = json!([
        add("files", json!([])),
        add("clusterConfiguration", json!({"apiServer": {"certSANs": []}})),
        add("ntp", json!({"servers": []})),
        add("joinConfiguration", json!({"nodeRegistration": {"taints": [], "kubeletExtraArgs": []}})),
        add("postKubeadmCommands/-", json!("true")),
    ]);
    let mut patch = worker_patch(KIND, steps);
    patch["definitions"][0]["selector"]["apiVersion"] = API_VERSION.into();
    let mut class = class(&test);
    class["spec"]["patches"] = json!([patch]);
    class["spec"]["workers"]["machineDeployments"][0]["bootstrap"]["templateRef"] =
        json!({"apiVersion": API_VERSION, "kind": KIND, "name": "base"});
    test.apply(class.clone());
    test.apply(cluster(&["a"]));

    let workers = test.get(&deployment(&test, "a"));
    let copy = test.get(&named(&workers["spec"]["template"]["spec"]["bootstrap"]["configRef"]));
    // The schema accepts `servers: []`, so stored copies have it, and leaving it out would replace their Machines.
    let expected = json!({
        "verbosity": 1, "postKubeadmCommands": ["true"], "ntp": {"servers": []},
        "joinConfiguration": {"nodeRegistration": {"taints": []}},
    });
    assert_eq!(copy["spec"]["template"]["spec"], expected);
    let (code, said) = preflight(&test, &["--hand-back"]);
    assert!(code == 1 && said.contains("/spec/template/spec/postKubeadmCommands/-"), "{said}");

    // Nothing is left of the template.
    let steps = json!([{"op": "remove", "path": "/spec/template/spec/verbosity"}, add("files", json!([]))]);
    class["spec"]["patches"][0]["definitions"][0]["jsonPatches"] = steps;
    test.apply(class);
    let config = |workers: &Value| named(&workers["spec"]["template"]["spec"]["bootstrap"]["configRef"]);
    let rotated = test.wait(&deployment(&test, "a"), |now| config(now) != config(&workers));
    assert_eq!(test.get(&config(&rotated))["spec"], Value::Null);
    test.finish();
}
