//! Tests of the ClusterClass planner.

use capstan_api::contract::Contract;
use capstan_api::{Kind, Timestamp};
use capstan_runtime::{Outcome, WaitingFor};
use serde_json::{Value, json};

use super::*;
use crate::fixtures::{decode, patched};

fn reference(name: &str) -> Value {
    json!({"templateRef": {"apiVersion": "example.com/v1", "kind": "ThingTemplate", "name": name}})
}

fn referenced(metadata: Value) -> ReferencedTemplate {
    ReferencedTemplate {
        reference: decode(reference("a")["templateRef"].take()),
        template: ExternalLookup::example("ThingTemplate", Contract::V1Beta2, json!({"metadata": metadata})),
        latest_api_version: Some("example.com/v1".to_owned()),
    }
}

fn observed(spec: Value, templates: Vec<ReferencedTemplate>) -> Observed {
    let metadata = json!({"name": "demo", "namespace": "default", "uid": "u", "generation": 4});
    let class = decode(json!({"metadata": metadata, "spec": spec}));
    Observed { class: Arc::new(class), templates, discovered: Ok(Vec::new()), now: Timestamp::UNIX_EPOCH }
}

fn variable(name: &str, schema: Value) -> Value {
    json!({"name": name, "required": true, "schema": {"openAPIV3Schema": schema}})
}

#[test]
fn every_template_is_named_once_with_those_of_health_checks() {
    let check = |name| json!({"remediation": reference(name)});
    let spec = decode(json!({
        "infrastructure": reference("a"),
        "controlPlane": {"templateRef": reference("b")["templateRef"], "healthCheck": check("c")},
        "workers": {
            "machineDeployments": [{"bootstrap": reference("d"), "infrastructure": reference("a"), "healthCheck": check("e")}],
            "machinePools": [{"bootstrap": reference("d"), "infrastructure": reference("f")}],
        },
    }));
    let names: Vec<&str> = template_refs(&spec).iter().map(|it| it.name.as_str()).collect();
    assert_eq!(names, ["a", "b", "c", "d", "e", "f"]);
}

#[test]
fn a_template_gets_one_write_and_a_converged_class_plans_nothing() {
    let spec = json!({"variables": (["b", "a"].map(|name| variable(name, json!({"type": "string"}))))});
    let first = plan::plan(&observed(spec, vec![referenced(json!({})), referenced(json!({}))]));
    assert_eq!((first.writes().count(), &first.outcome), (1, &Outcome::Done));
    let status = &first.object.status;
    assert_eq!(status.variables.iter().map(|it| it.name.as_str()).collect::<Vec<_>>(), ["a", "b"]);
    assert_eq!(status.observed_generation, Some(4));

    let owner =
        json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "ClusterClass", "name": "demo", "uid": "u"});
    let templates = vec![referenced(json!({"ownerReferences": [owner]}))];
    let later = Observed {
        class: Arc::new(first.object.clone()),
        now: Timestamp::now(),
        ..observed(json!({}), templates)
    };
    assert_eq!(plan::plan(&later), Plan::new(&first.object));
}

#[test]
fn a_class_that_is_being_deleted_owns_nothing_more() {
    let mut observed = observed(json!({}), vec![referenced(json!({}))]);
    observed.class =
        patched(&observed.class, &json!({"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}}));
    assert_eq!(plan::plan(&observed).chains.concat(), []);
}

#[test]
fn an_old_version_is_reported_and_a_missing_template_is_waited_for() {
    let outdated =
        ReferencedTemplate { latest_api_version: Some("example.com/v2".to_owned()), ..referenced(json!({})) };
    let plan = plan::plan(&observed(json!({}), vec![outdated]));
    let (status, r#type) = (&plan.object.status, "RefVersionsUpToDate");
    assert!(status.conditions.is_false(r#type) && plan.outcome == Outcome::Done);
    assert!(status.conditions.state(r#type).message.ends_with("its provider is at example.com/v2"));
    let legacy = status.deprecated.v1beta1.conditions.get(r#type).unwrap();
    assert_eq!(legacy.reason.as_deref(), Some("OutdatedRefVersions"));

    let template = ExternalLookup::Absent(
        Kind::new("example.com", "v1", "ThingTemplate", "things"),
        Key::new("default", "b"),
    );
    let plan = plan::plan(&observed(
        json!({}),
        vec![ReferencedTemplate { template, ..referenced(json!({})) }, referenced(json!({}))],
    ));
    assert_eq!((plan.waiting_for(), plan.writes().count()), (Some(WaitingFor::ReadableObject), 1));
    assert_eq!(plan.object.status.conditions.state(r#type).message, "* ThingTemplate b does not exist");
}

#[test]
fn a_bad_definition_is_waited_on() {
    let plan =
        plan::plan(&observed(json!({"variables": [variable("a", json!({"type": "array"}))]}), Vec::new()));
    let condition = plan.object.status.conditions.state("VariablesReady");
    assert!(!condition.is_true() && condition.message.contains("items: is required"), "{condition:?}");
    assert_eq!(plan.waiting_for(), Some(WaitingFor::ValidSpec));
}

#[test]
fn discovered_variables_join_the_inline_ones_and_conflict_only_if_they_differ() {
    let inline = json!({"variables": [variable("a", json!({"type": "integer"}))]});
    for (schema, conflicts) in
        [(json!({"type": "integer", "exclusiveMaximum": false}), false), (json!({"type": "string"}), true)]
    {
        let definitions = decode(json!([variable("a", schema), variable("b", json!({"type": "string"}))]));
        let discovered = Ok(vec![("patch".to_owned(), definitions)]);
        let status =
            plan::plan(&Observed { discovered, ..observed(inline.clone(), Vec::new()) }).object.status;
        let sources =
            status.variables.iter().map(|it| Vec::from_iter(it.definitions.iter().map(|it| &*it.from)));
        assert_eq!(Vec::from_iter(sources), [vec!["inline", "patch"], vec!["patch"]]);
        assert_eq!(status.variables[0].definitions_conflict, Some(conflicts));
        assert_eq!(status.conditions.is_false("VariablesReady"), conflicts);
    }
}
