//! Tests of the objects that are built for each unit.

use std::time::Duration;

use capstan_api::contract::{Contract, ExternalLookup, ProviderKind, Template};
use capstan_api::names::annotation;
use capstan_api::{Cluster, ClusterClass, Kind, TemplateRef};
use capstan_limits::Budget;
use serde_json::{Value, json};

use crate::{
    BuildError, ClassTemplate, ClusterBlueprint, Comparison, ExistingUnit, RefField, Unit, UnitRole,
};

const INFRASTRUCTURE: usize = 0;
const CONTROL_PLANE: usize = 1;
const DEPLOYMENT: usize = 2;
const POOL: usize = 3;

struct Case {
    class: Value,
    cluster: Value,
    template: Value,
    contract: Contract,
    existing: ExistingUnit,
    comparisons: Vec<Comparison>,
}

impl Case {
    fn new() -> Self {
        let named = |kind: &str| json!({"templateRef": {"apiVersion": "example.com/v1", "kind": kind, "name": "base"}});
        let worker = json!({"class": "small", "bootstrap": named("ConfigTemplate"), "infrastructure": named("HostTemplate")});
        let mut class = json!({"metadata": {"name": "class", "namespace": "classes"}, "spec": {
            "infrastructure": named("NetworkTemplate"),
            "controlPlane": named("PlaneTemplate"),
            "workers": {"machineDeployments": [worker], "machinePools": [worker]},
        }});
        class["spec"]["controlPlane"]["machineInfrastructure"] = named("HostTemplate");
        let group = json!([{"class": "small", "name": "web"}]);
        let topology = json!({
            "version": "v1.34.0",
            "variables": [{"name": "proxy", "value": {"hosts": ["one", "two"]}}],
            "workers": {"machineDeployments": group, "machinePools": group},
        });
        Self {
            class,
            cluster: json!({"metadata": {"name": "demo", "namespace": "default", "uid": "1"}, "spec": {"topology": topology}}),
            template: json!({"spec": {"template": {"spec": {"list": ["a"]}}}}),
            contract: Contract::V1Beta2,
            existing: ExistingUnit::default(),
            comparisons: Vec::new(),
        }
    }

    /// The patch selects every template of this kind, whatever the template is used for.
    fn patch(mut self, kind: &str, steps: Value) -> Self {
        let all = json!({"names": ["*"]});
        let uses = json!({"controlPlane": true, "infrastructureCluster": true, "machineDeploymentClass": all, "machinePoolClass": all});
        let selector = json!({"apiVersion": "example.com/v1", "kind": kind, "matchResources": uses});
        let mut patches = self.class["spec"]["patches"].as_array().cloned().unwrap_or_default();
        patches.push(json!({"name": "p", "definitions": [{"selector": selector, "jsonPatches": steps}]}));
        self.class["spec"]["patches"] = patches.into();
        self
    }

    fn build(&self, unit: usize) -> Result<Unit, BuildError> {
        let class: ClusterClass = serde_json::from_value(self.class.clone()).unwrap();
        let cluster: Cluster = serde_json::from_value(self.cluster.clone()).unwrap();
        let read = |(_, reference): (_, &TemplateRef)| {
            let kind: &'static str = reference.kind.clone().leak();
            let instance = Kind::new("example.com", "v1", Template::instance_kind(kind), "");
            ClassTemplate {
                reference: reference.clone(),
                object: ExternalLookup::example(kind, self.contract, self.template.clone())
                    .found()
                    .unwrap()
                    .clone(),
                instance: Some(ProviderKind { kind: instance, contract: self.contract }),
            }
        };
        let templates: Vec<ClassTemplate> = class.spec.templates().into_iter().map(read).collect();
        let topology = cluster.spec.topology.as_ref().unwrap();
        let blueprint = ClusterBlueprint {
            cluster: &cluster,
            topology,
            class: &class,
            templates: &templates,
            missing_lists: crate::MissingLists::Create,
            renderings: crate::Renderings::default(),
        };
        blueprint.build(
            UnitRole::all(&class, topology).unwrap()[unit],
            "v1.33.0",
            &self.existing,
            &self.comparisons,
        )
    }

    fn spec(&self, unit: usize) -> Value {
        self.build(unit).unwrap().main.intent["spec"].take()
    }

    fn hosts(&self, unit: usize) -> Value {
        self.build(unit).unwrap().referenced[&RefField::Infrastructure].intent["spec"]["template"]["spec"]
            .clone()
    }

    fn refusal(&self, unit: usize) -> String {
        let Err(BuildError::Invalid(message)) = self.build(unit) else { panic!("it is not refused") };
        message
    }

    /// The unit as it would exist after it was applied.
    fn apply(&mut self, unit: usize) -> Unit {
        let built = self.build(unit).unwrap();
        self.existing.name = Some(built.main.name().to_owned());
        self.existing.referenced =
            built.referenced.iter().map(|(part, desired)| (*part, (desired.reference(), true))).collect();
        built
    }
}

fn add(field: &str, from: Value) -> Value {
    json!([{"op": "add", "path": format!("/spec/template/spec/{field}"), "valueFrom": from}])
}

#[test]
fn patches_run_in_order_on_what_they_select_while_they_are_enabled() {
    let steps = json!([
        {"op": "add", "path": "/spec/template/spec/list/-", "valueFrom": {"variable": "proxy.hosts[1]"}},
        {"op": "add", "path": "/spec/template/spec/list/0", "valueFrom": {"template": "{name: {{ .builtin.cluster.name }}}"}},
        {"op": "add", "path": "/spec/template/spec/gone", "value": 1},
    ]);
    let mut case = Case::new()
        .patch("HostTemplate", steps)
        .patch("HostTemplate", json!([{"op": "remove", "path": "/spec/template/spec/gone"}]));
    assert_eq!(case.hosts(DEPLOYMENT), json!({"list": [{"name": "demo"}, "a", "two"]}));
    assert_eq!(case.spec(INFRASTRUCTURE), json!({"list": ["a"]}));
    for (condition, is_enabled) in
        [("{{ if .proxy }}true{{ end }}", true), ("'true'", false), ("{{ .unset }}", false)]
    {
        case.class["spec"]["patches"][1]["enabledIf"] = condition.into();
        assert_eq!(case.hosts(DEPLOYMENT)["gone"].is_null(), is_enabled, "{condition}");
    }
    for (name, is_selected) in
        [("small", true), ("sm*", true), ("*all", true), ("mall", false), ("*sm", false)]
    {
        case.class["spec"]["patches"][0]["definitions"][0]["selector"]["matchResources"] =
            json!({"machineDeploymentClass": {"names": [name]}});
        assert_eq!(case.hosts(DEPLOYMENT)["gone"] == 1, is_selected, "{name}");
        assert!(case.hosts(CONTROL_PLANE)["gone"].is_null());
    }
}

#[test]
fn an_override_counts_for_its_own_unit_alone() {
    let mut case = Case::new().patch("HostTemplate", add("proxy", json!({"variable": "proxy"})));
    case.cluster["spec"]["topology"]["controlPlane"] =
        json!({"variables": {"overrides": [{"name": "proxy", "value": "own"}]}});
    assert_eq!(case.hosts(CONTROL_PLANE)["proxy"], "own");
    assert_eq!(case.hosts(DEPLOYMENT)["proxy"], json!({"hosts": ["one", "two"]}));
}

#[test]
fn builtins_describe_the_cluster_and_the_unit() {
    let mut case = Case::new().patch("ConfigTemplate", add("all", json!({"variable": "builtin"})));
    case.cluster["metadata"]["annotations"] = json!({"team": "red", "capstan.cluster.x-k8s.io/outage": "{}"});
    case.cluster["spec"]["clusterNetwork"] = json!({"pods": {"cidrBlocks": ["10.0.0.0/8"]}});
    case.class["spec"]["patches"][0]["definitions"][0]["jsonPatches"] = json!([
        add("cluster", json!({"variable": "builtin.cluster"}))[0],
        add("version", json!({"variable": "builtin.machineDeployment.version"}))[0],
        add("hosts", json!({"variable": "builtin.machineDeployment.infrastructureRef.name"}))[0],
    ]);
    let unit = case.build(DEPLOYMENT).unwrap();
    let seen = &unit.referenced[&RefField::Bootstrap].intent["spec"]["template"]["spec"];
    let topology = json!({"version": "v1.34.0", "classRef": {"name": "class", "namespace": "classes"}, "class": "class", "classNamespace": "classes"});
    let cluster = json!({
        "name": "demo", "namespace": "default", "uid": "1", "metadata": {"annotations": {"team": "red"}},
        "topology": topology, "network": {"pods": ["10.0.0.0/8"]},
    });
    assert_eq!((&seen["cluster"], &seen["version"]), (&cluster, &json!("v1.33.0")));
    assert_eq!(seen["hosts"], unit.referenced[&RefField::Infrastructure].name());
}

#[test]
fn a_patch_that_cannot_be_made_says_where_and_quotes_no_value() {
    for (steps, says) in [
        (
            add("a", json!({"variable": "proxy.port"})),
            "at /spec/template/spec/a: variable proxy.port is not set",
        ),
        (add("a/b", json!({"variable": "proxy"})), "no such parent"),
        (
            add("name", json!({"variable": "builtin.machineDeployment.infrastructureRef.name"})),
            "its own name",
        ),
    ] {
        let message = Case::new().patch("HostTemplate", steps).refusal(DEPLOYMENT);
        assert!(message.contains(says) && !message.contains("two"), "{message}");
    }
}

#[test]
fn no_patch_overrides_what_the_topology_sets_under_either_contract() {
    let steps = json!([
        {"op": "add", "path": "/spec/template/spec", "value": {"version": "v9", "replicas": 9, "machineTemplate": 9, "own": 1}},
        {"op": "add", "path": "/spec/template/metadata/labels", "value": {"a": "b"}},
    ]);
    let mut case = Case::new().patch("PlaneTemplate", steps);
    case.class["spec"]["controlPlane"]["deletion"] =
        json!({"nodeDrainTimeoutSeconds": 5, "nodeDeletionTimeoutSeconds": 3690});
    case.cluster["spec"]["topology"]["controlPlane"] =
        json!({"replicas": 3, "deletion": {"nodeDrainTimeoutSeconds": 0}});
    let unit = case.build(CONTROL_PLANE).unwrap();
    let labels = json!({"cluster.x-k8s.io/cluster-name": "demo", "topology.cluster.x-k8s.io/owned": ""});
    let hosts = unit.referenced[&RefField::Infrastructure].name();
    let machine = json!({"metadata": {"labels": labels}, "spec": {
        "infrastructureRef": {"apiGroup": "example.com", "kind": "HostTemplate", "name": hosts},
        "deletion": {"nodeDrainTimeoutSeconds": 0, "nodeDeletionTimeoutSeconds": 3690},
    }});
    assert_eq!(
        unit.main.intent["spec"],
        json!({"version": "v1.33.0", "replicas": 3, "own": 1, "machineTemplate": machine})
    );
    assert_eq!(unit.main.intent["metadata"]["labels"].as_object().unwrap().len(), 3);

    case.contract = Contract::V1Beta1;
    let reference = json!({"apiVersion": "example.com/v1", "kind": "HostTemplate", "name": hosts, "namespace": "default"});
    assert_eq!(
        case.spec(CONTROL_PLANE)["machineTemplate"],
        json!({"metadata": {"labels": labels}, "infrastructureRef": reference, "nodeDrainTimeout": "0s", "nodeDeletionTimeout": "1h1m30s"})
    );
}

#[test]
fn a_copy_gets_its_templates_annotations_but_not_the_stash_of_a_conversion() {
    let mut case = Case::new();
    case.template["metadata"] = json!({"annotations": {annotation::CONVERSION_DATA: "{}", "note": "kept"}});
    let copy = case.build(DEPLOYMENT).unwrap().referenced[&RefField::Infrastructure].intent["metadata"]["annotations"].clone();
    assert_eq!([&copy["note"], &copy[annotation::CONVERSION_DATA]], [&json!("kept"), &Value::Null]);
}

#[test]
fn only_a_kubeadm_config_loses_an_empty_spec() {
    let mut case = Case::new();
    case.template = json!({"spec": {"template": {"spec": {}}}});
    for (kind, spec) in [("ConfigTemplate", json!({})), ("KubeadmConfigTemplate", Value::Null)] {
        case.class["spec"]["workers"]["machinePools"][0]["bootstrap"]["templateRef"]["kind"] = kind.into();
        assert_eq!(case.build(POOL).unwrap().referenced[&RefField::Bootstrap].intent["spec"], spec, "{kind}");
    }
}

#[test]
fn an_empty_endpoint_is_left_for_the_provider_to_fill_in() {
    let mut case = Case::new();
    case.template["spec"]["template"]["spec"] = json!({"controlPlaneEndpoint": {"host": "", "port": 0}});
    assert_eq!(case.spec(INFRASTRUCTURE), json!({}));
}

#[test]
fn a_clusters_settings_win_and_its_health_check_replaces_the_classes() {
    let mut case = Case::new();
    let class = &mut case.class["spec"]["workers"]["machineDeployments"][0];
    class["metadata"] = json!({"labels": {"a": "class", "b": "class"}});
    class["failureDomain"] = "north".into();
    class["rollout"] = json!({"strategy": {"type": "OnDelete"}});
    class["healthCheck"] =
        json!({"checks": {"nodeStartupTimeoutSeconds": 30}, "remediation": {"maxInFlight": 2}});
    let entry = &mut case.cluster["spec"]["topology"]["workers"]["machineDeployments"][0];
    entry["metadata"] =
        json!({"labels": {"a": "own"}, "annotations": {"topology.cluster.x-k8s.io/defer-upgrade": ""}});
    entry["healthCheck"] = json!({"remediation": {"triggerIf": {"unhealthyInRange": "[1-2]"}}});
    let unit = case.build(DEPLOYMENT).unwrap();
    let (metadata, spec) = (&unit.main.intent["metadata"], &unit.main.intent["spec"]);
    assert_eq!(
        [&metadata["labels"]["a"], &metadata["labels"]["b"], &spec["template"]["spec"]["failureDomain"]],
        ["own", "class", "north"]
    );
    assert!(metadata["annotations"].is_null() && spec["replicas"].is_null());
    assert_eq!(
        (&spec["remediation"]["maxInFlight"], &spec["rollout"]["strategy"]["type"]),
        (&json!(2), &json!("OnDelete"))
    );
    let check = unit.health_check.unwrap();
    assert_eq!(
        (check.name(), &check.intent["spec"]["checks"]),
        (unit.main.name(), &json!({"nodeStartupTimeoutSeconds": 600}))
    );
}

#[test]
fn names_follow_the_naming_template_and_stay_once_given() {
    let mut case = Case::new();
    let naming = |case: &mut Case, text: &str| {
        case.class["spec"]["workers"]["machinePools"][0]["naming"] = json!({"template": text})
    };
    assert!(case.build(POOL).unwrap().main.name().starts_with("demo-web-"));
    naming(&mut case, &format!("{{{{ .machinePool.topologyName }}}}{}", "x".repeat(70)));
    let name = case.apply(POOL).main.name().to_owned();
    assert!(name.len() == 63 && name.starts_with("webxx") && !name.ends_with("xxxxx"), "{name}");
    naming(&mut case, "Upper");
    assert_eq!(case.build(POOL).unwrap().main.name(), name);
    case.existing = ExistingUnit::default();
    assert!(case.refusal(POOL).contains("lower-case DNS name"));
}

#[test]
fn a_template_is_replaced_only_when_a_comparison_says_that_it_differs() {
    let mut case = Case::new();
    let before = case.apply(DEPLOYMENT);
    case.cluster["metadata"]["uid"] = "moved".into();
    assert_eq!(
        case.build(DEPLOYMENT).unwrap().referenced[&RefField::Infrastructure].name(),
        before.referenced[&RefField::Infrastructure].name()
    );

    case = case.patch("HostTemplate", add("size", json!({"variable": "proxy"})));
    let Err(BuildError::NeedsComparison(desired)) = case.build(DEPLOYMENT) else {
        panic!("nothing is asked")
    };
    let desired = *desired;
    assert_eq!(desired.name(), before.referenced[&RefField::Infrastructure].name());
    for is_same in [true, false] {
        case.comparisons = vec![Comparison { desired: desired.clone(), is_same }];
        let after = case.build(DEPLOYMENT).unwrap();
        assert_eq!(after.referenced[&RefField::Infrastructure].name() == desired.name(), is_same);
        assert_eq!(
            after.referenced[&RefField::Bootstrap].name(),
            before.referenced[&RefField::Bootstrap].name()
        );
        assert_eq!(
            after.main.intent["spec"]["template"]["spec"]["infrastructureRef"]["name"],
            after.referenced[&RefField::Infrastructure].name()
        );
    }
}

#[test]
fn a_lost_template_is_made_again_only_if_it_said_the_same() {
    let mut case = Case::new();
    let before = case.apply(DEPLOYMENT);
    case.existing.referenced.get_mut(&RefField::Infrastructure).unwrap().1 = false;
    assert_eq!(case.build(DEPLOYMENT).unwrap(), before);
    case = case.patch("HostTemplate", add("size", json!({"variable": "proxy"})));
    assert_eq!(case.refusal(DEPLOYMENT), "HostTemplate demo-web-dk9sm does not exist: restore it");
}

/// Generated names are a stored format. If they changed, each existing template would need a dry run, and a provider's
/// edits to it could cause a rotation.
#[test]
fn a_templates_name_is_the_same_in_every_release() {
    assert_eq!(
        Case::new().build(DEPLOYMENT).unwrap().referenced[&RefField::Infrastructure].name(),
        "demo-web-dk9sm"
    );
}

#[test]
fn patches_together_cannot_make_a_template_large() {
    let maps = json!({"template": r#"[{{ repeat 2000 "{a: 1}," }}]"#});
    let case = Case::new()
        .patch("HostTemplate", ["a", "b", "c"].map(|field| add(field, maps.clone())[0].take()).into());
    assert!(case.refusal(DEPLOYMENT).ends_with("takes 5 MiB in memory, and the limit is 4 MiB"));
}

#[tokio::test(start_paused = true)]
async fn rendering_ends_at_the_limits_of_its_reconcile() {
    // They differ, or the first one's output would serve for all.
    let loops = |number: u32| json!({"template": format!("{{{{ range until 100 }}}}{{{{ range until 100 }}}}{{{{ end }}}}{{{{ end }}}}{number}")});
    let case =
        Case::new().patch("HostTemplate", (0..3).map(|number| add("a", loops(number))[0].take()).collect());
    let new_budget = || Budget::for_reconcile("default", Duration::from_secs(60));

    let budget = new_budget();
    budget.sync_scope(|| case.build(DEPLOYMENT)).unwrap();
    tokio::time::sleep(Duration::from_secs(60)).await;
    let before = budget.used().0;
    assert!(budget.sync_scope(|| case.refusal(DEPLOYMENT)).contains("cancelled at the time limit"));
    assert!(budget.used().0 - before < 1000);
    drop(budget);

    let budget = new_budget();
    budget.scope(capstan_limits::reserve(capstan_limits::MAX_BYTES / 2)).await.unwrap();
    budget.sync_scope(|| capstan_limits::spend(capstan_limits::MAX_STEPS - 50_000)).unwrap();
    let refusal = budget.sync_scope(|| case.refusal(DEPLOYMENT));
    assert!(refusal.starts_with("Patch \"p\" fails") && refusal.contains("20000000 steps"), "{refusal}");
}

#[tokio::test]
async fn two_hundred_patches_for_each_of_two_hundred_deployments_fit_in_one_reconcile() {
    let mut case = Case::new();
    for number in 0..200 {
        let template = format!("{{{{ .builtin.machineDeployment.topologyName }}}}-{number}");
        case = case.patch("HostTemplate", add(&format!("tag{number}"), json!({"template": template})));
        case.class["spec"]["patches"][number]["enabledIf"] = "{{ not (empty .proxy.hosts) }}".into();
    }
    let budget = Budget::for_reconcile("default", Duration::MAX);
    assert_eq!(budget.sync_scope(|| case.hosts(DEPLOYMENT))["tag199"], "web-199");
    let steps = 200 * budget.used().0;
    assert!(steps < capstan_limits::MAX_STEPS / 2, "{steps}");
}

#[test]
fn a_patch_takes_an_absent_list_for_an_empty_one() {
    let step = |op: &str, field: &str, value: Value| {
        let step = json!({"op": op, "path": format!("/spec/template/spec/{field}"), "value": value});
        Case::new().patch("HostTemplate", json!([step]))
    };
    for (case, expected) in [
        (step("add", "new/-", json!(1)), json!({"list": ["a"], "new": [1]})),
        (step("add", "new/0", json!(1)), json!({"list": ["a"], "new": [1]})),
        (step("add", "a~1b/new/-", json!(1)), json!({"list": ["a"], "a/b": {"new": [1]}})),
        (step("replace", "new", json!([1])), json!({"list": ["a"], "new": [1]})),
        (step("add", "new", json!([])), json!({"list": ["a"], "new": []})),
    ] {
        assert_eq!(case.hosts(DEPLOYMENT), expected);
    }
    for case in [
        step("replace", "new", json!(1)),
        step("add", "list/3/new/-", json!(1)),
        step("add", "list/0/new/-", json!(1)),
        step("add", "new/0/inner/-", json!(1)),
        step("add", "nodeRegistration/taints/-", json!({})),
    ] {
        assert!(case.refusal(DEPLOYMENT).contains("the template has no such"));
    }
}
