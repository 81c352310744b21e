//! Tests of the macros and the type check. `recorded/rules.jsonl` has Cluster API's verdict on each rule, for the
//! variable in `recorded/variable.json`.

use capstan_api::cluster_class::ClusterClassSpec;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::variables::{check_definitions, resolve, rules};

fn variable() -> Value {
    serde_json::from_str(include_str!("recorded/variable.json")).unwrap()
}

fn class_with(mut schema: Value, rule: Value) -> ClusterClassSpec {
    schema[rules::KEYWORD] = json!([rule]);
    serde_json::from_value(json!({"variables": [{"name": "v", "schema": {"openAPIV3Schema": schema}}]}))
        .unwrap()
}

fn class_faults(class: &ClusterClassSpec) -> Vec<String> {
    check_definitions(&class.variables).into_iter().map(|finding| finding.fault.message).collect()
}

fn value_faults(class: &ClusterClassSpec, value: &Value) -> Vec<String> {
    let topology = serde_json::from_value(json!({"variables": [{"name": "v", "value": value}]})).unwrap();
    resolve(class, &topology, None).err().unwrap_or_default().into_iter().map(|fault| fault.message).collect()
}

#[test]
fn rules_are_refused_and_evaluated_as_in_cluster_api() {
    #[derive(Deserialize)]
    struct Case {
        rule: String,
        verdict: String,
    }
    let (variable, mut differences) = (variable(), Vec::new());
    for line in include_str!("recorded/rules.jsonl").lines() {
        let Case { rule, verdict } = serde_json::from_str(line).unwrap();
        let class = class_with(variable["schema"].clone(), json!({"rule": rule}));
        let (of_class, of_value) = (class_faults(&class), value_faults(&class, &variable["value"]));
        let ours = match of_value.first() {
            _ if !of_class.is_empty() => "refused",
            None => "true",
            Some(fault) if fault.starts_with("must satisfy") => "false",
            Some(_) => "error",
        };
        if ours != verdict {
            differences.push(format!("{rule}: {ours}, not {verdict}: {of_class:?} {of_value:?}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn a_type_fault_names_the_types() {
    for (rule, expected) in [
        ("self.name > 1", "applies > to (string, int), which it does not take"),
        ("self.sizes.startsWith('a')", "calls list(int).startsWith(string), which does not exist"),
        ("self.labels", "gives map(string, string), but must give bool"),
        ("self.sizes.all(x, x)", "uses int as a condition, which must be bool"),
        ("self.name.all(i, x, true)", "loops over string, which is not a list or a map"),
        ("self.?disk.colour.hasValue()", "uses the field colour, which the schema does not have"),
        (
            "self.disk == self.pools[0]",
            "compares objects from two places in the schema: compare their fields",
        ),
        ("self.name.optMap(x, x).hasValue()", "has string where optMap needs optional(dyn)"),
        ("self.pools.sortBy(p, p) == []", "sorts by object, which has no order"),
        ("self.sizes.all(x, x, true)", "uses all wrongly: write x.all(k, v, expression)"),
    ] {
        assert_eq!(class_faults(&class_with(variable()["schema"].take(), json!({"rule": rule}))), [expected]);
    }
}

#[test]
fn a_message_expression_must_give_a_string() {
    let faults = |expression: &str| {
        class_faults(&class_with(
            json!({"type": "integer"}),
            json!({"rule": "true", "messageExpression": expression}),
        ))
    };
    assert_eq!(faults("self + 1"), ["gives int, but must give string"]);
    assert_eq!(faults("'not ' + string(self)"), [""; 0]);
}

#[test]
fn what_has_no_known_type_passes() {
    for rule in ["self.port", "self.free.anything + 1 > 0", "cel.bind(n, self.count, math.abs(n) > n)"] {
        assert_eq!(class_faults(&class_with(variable()["schema"].take(), json!({"rule": rule}))), [""; 0]);
    }
}

#[test]
fn the_fields_of_a_resource_are_not_checked_at_the_top_level() {
    let metadata = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true,
        rules::KEYWORD: [{"rule": "self.name != ''"}]});
    let schema = json!({"type": "object", "properties": {"metadata": metadata}});
    assert_eq!(
        class_faults(&class_with(schema.clone(), json!({"rule": "self.metadata.name != ''"}))),
        [""; 0]
    );
    let nested = class_with(json!({"type": "array", "items": schema}), json!({"rule": "true"}));
    assert_eq!(class_faults(&nested), ["uses the field name, which the schema does not have"]);
}

#[test]
fn a_type_fault_stops_no_stored_class_and_hides_no_other_fault() {
    let rule = json!({"rule": "self != 'none' && self < 9"});
    let class = class_with(json!({"type": "integer", "default": 9}), rule);
    let unsatisfied = "must satisfy self != 'none' && self < 9";
    assert_eq!(class_faults(&class), ["applies != to (int, string), which it does not take", unsatisfied]);
    assert_eq!(value_faults(&class, &json!(1)), [""; 0]);
    assert_eq!(value_faults(&class, &json!(9)), [unsatisfied]);
}

#[test]
fn a_type_that_doubles_with_each_macro_is_checked_quickly() {
    let rule = format!("[self]{}.size() > 0", ".transformList(i, x, {x: x})".repeat(60));
    assert_eq!(class_faults(&class_with(json!({"type": "string"}), json!({"rule": rule}))), [""; 0]);
}

#[test]
fn the_macros_count_towards_the_limit_on_nested_loops() {
    let list = json!({"type": "array", "items": {"type": "integer"}});
    for rule in
        ["self.all(i, a, self.exists(j, b, a == b))", "self.sortBy(a, self.filter(b, b < a).size()) == []"]
    {
        let faults = class_faults(&class_with(list.clone(), json!({"rule": rule})));
        assert!(faults.concat().starts_with("could loop over"), "{rule}: {faults:?}");
    }
}

#[test]
fn a_runaway_macro_is_stopped_and_a_long_one_is_not() {
    let faults =
        |rule: &str| value_faults(&class_with(json!({"type": "string"}), json!({"rule": rule})), &json!("a"));
    for rule in [
        "lists.range(999).all(i, a, lists.range(999).all(j, b, lists.range(999).all(k, c, true)))".to_owned(),
        "lists.range(999).exists(i, a, lists.range(9999).exists(j, b, 1 / 0 > 0))".to_owned(),
        format!("lists.range(100000).transformList(i, a, '{}').size() > 0", "a".repeat(3000)),
        format!("[self]{}.size() > 0", ".transformList(i, x, x + x)".repeat(40)),
        format!("optional.of(self){}.hasValue()", ".optMap(x, x + x)".repeat(40)),
        "lists.range(999).sortBy(a, lists.range(999).sortBy(b, -b)[0]).size() > 0".to_owned(),
    ] {
        let found = faults(&rule);
        assert!(found.concat().starts_with("checking the variables takes over"), "{rule:.80}: {found:?}");
    }
    assert_eq!(faults("lists.range(9999).transformList(i, a, a).sortBy(a, -a)[0] == 9998"), [""; 0]);
}

#[test]
fn keys_that_have_no_order_fail_the_sort() {
    for keys in ["[1.0, 0.0 / 0.0, 2.0]", "[1, 'a']", "[1, 2.0]"] {
        let class =
            class_with(json!({"type": "string"}), json!({"rule": format!("{keys}.sortBy(x, x) != []")}));
        let found = value_faults(&class, &json!("a")).concat();
        assert!(found.starts_with("cannot be checked, as an operation does not suit"), "{keys}: {found}");
    }
}

mod conformance {
    use std::path::Path;

    use super::*;
    use crate::variables::cel::check_types;
    use crate::variables::items;
    use crate::variables::report::Report;

    fn documents(path: &Path) -> Vec<Value> {
        if path.is_dir() {
            return path.read_dir().unwrap().flat_map(|entry| documents(&entry.unwrap().path())).collect();
        }
        let text = std::fs::read_to_string(path).unwrap();
        match path.extension().and_then(|it| it.to_str()) {
            Some("json") => vec![serde_json::from_str(&text).unwrap()],
            Some("yaml") if text.contains(rules::KEYWORD) => serde_saphyr::from_multiple(&text).unwrap(),
            _ => Vec::new(),
        }
    }

    /// Checks each expression under `node`, and returns it with its fault.
    fn check_all(node: &Value, is_top_level: bool) -> Vec<(String, Result<(), String>)> {
        let mut all = Vec::new();
        // A variable's rule cannot have `optionalOldSelf`, which changes the type of `oldSelf`.
        for rule in items(&node[rules::KEYWORD]).iter().filter(|rule| rule["optionalOldSelf"] != true) {
            for (field, gives) in [("rule", "bool"), ("messageExpression", "string")] {
                let Some(source) = rule[field].as_str() else { continue };
                let engine = Report::default().engine();
                let checked = engine.compile(source.trim());
                let checked = checked.and_then(|it| check_types(&engine, &it, node, is_top_level, gives));
                all.push((source.to_owned(), checked));
            }
        }
        let fields = node.as_object().into_iter().flatten();
        all.extend(fields.flat_map(|(name, field)| check_all(field, name == "openAPIV3Schema")));
        all.extend(items(node).iter().flat_map(|item| check_all(item, false)));
        all
    }

    #[test]
    #[ignore = "needs the corpus"]
    fn the_rules_of_real_classes_and_crds_have_no_type_fault() {
        let documents = documents(Path::new(&std::env::var("CORPUS").expect("CORPUS")));
        let check = || documents.iter().flat_map(|it| check_all(it, false)).collect::<Vec<_>>();
        let checked = rules::with_large_stack(true, check);
        println!("{} expressions", checked.len());
        assert!(checked.len() > 100);
        assert_eq!(checked.into_iter().filter(|(_, outcome)| outcome.is_err()).collect::<Vec<_>>(), []);
    }
}
