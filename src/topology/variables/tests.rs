//! Tests of variables and their definitions. `tests/admission/variables.rs` has a longer table of values, and compares
//! the results with the API server's.

use serde::de::DeserializeOwned;

use super::*;

const VALUE: &str = "spec.topology.variables[v].value";

fn yaml<T: DeserializeOwned>(text: &str) -> T {
    let text = text.replace('\n', " ").replace("RULES", rules::KEYWORD);
    serde_json::from_value(serde_saphyr::from_str(&text).expect(&text)).expect(&text)
}

fn class_of(schema: Value) -> ClusterClassSpec {
    let variable = json!({"name": "v", "schema": {"openAPIV3Schema": schema}});
    serde_json::from_value(json!({"variables": [variable]})).unwrap()
}

fn holding(value: Value) -> Topology {
    Topology { variables: vec![Variable { name: "v".to_owned(), value }], ..Topology::default() }
}

fn faults(class: &ClusterClassSpec, topology: &Topology, previous: Option<&Topology>) -> Vec<String> {
    let faults = resolve(class, topology, previous).err().unwrap_or_default();
    faults.iter().map(|fault| fault.to_string().replace(VALUE, "")).collect()
}

#[track_caller]
fn assert_starts(found: &[String], expected: &[&str], case: &str) {
    let agree = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| a.starts_with(b));
    assert!(agree && !found.concat().contains("hunter2"), "{case}\nexpected {expected:#?}\nfound {found:#?}");
}

fn layered_class() -> ClusterClassSpec {
    yaml(
        "{variables: [
          {name: zone, required: true, schema: {openAPIV3Schema: {type: string}}},
          {name: size, required: true, schema: {openAPIV3Schema: {type: integer, default: 3}}},
          {name: proxy, schema: {openAPIV3Schema: {type: object, properties: {
            port: {type: integer, default: 80}, note: {type: string},
            tls: {type: object, default: {}, properties: {strict: {type: boolean, default: true}}}}}}}]}",
    )
}

#[test]
fn overrides_get_nested_defaults_but_no_new_variables() {
    let shape = |top: &str, proxy: &str| -> Topology {
        let part = format!("variables: {{overrides: [{{name: proxy, value: {proxy}}}]}}");
        yaml(&format!(
            "{{variables: [{{name: zone, value: a}}{top}], controlPlane: {{{part}}},
              workers: {{machineDeployments: [{{name: a, {part}}}, {{name: b}}], machinePools: [{{name: a, {part}}}]}}}}"
        ))
    };
    let resolved = resolve(&layered_class(), &shape("", "{port: null, note: null}"), None).unwrap();
    assert_eq!(resolved, shape(", {name: size, value: 3}", "{port: 80, tls: {strict: true}}"));
    assert_eq!(resolve(&layered_class(), &resolved, Some(&resolved)), Ok(resolved));
}

#[test]
fn a_fault_gives_its_scope_and_path_and_not_its_value() {
    let topology = yaml(
        "{variables: [{name: other, value: hunter2}, {name: size, value: 1}, {name: size, value: 2}],
          controlPlane: {variables: {overrides: [{name: size, value: hunter2}]}},
          workers: {machinePools: [{name: a, variables: {overrides: [{name: proxy, value: {tls: {key: hunter2}}}]}}]}}",
    );
    let expected = [
        "spec.topology.variables[zone]: is required",
        "spec.topology.variables[other]: is not a variable of the class",
        "spec.topology.variables[size]: is given twice",
        "spec.topology.controlPlane.variables.overrides[size].value: must be a whole number",
        "spec.topology.workers.machinePools[a].variables.overrides[proxy].value.tls.key: is not a known field",
    ];
    assert_starts(&faults(&layered_class(), &topology, None), &expected, "");
}

#[test]
fn each_fault_says_what_is_wanted() {
    let rows: &[(&str, &str, &[&str])] = &[
        ("{type: string, enum: [a, b]}", "hunter2", &[r#": must be one of "a", "b""#]),
        (
            "{type: string, pattern: ^a, format: cidr}",
            "hunter2",
            &[": must match ^a", ": must have the format cidr"],
        ),
        ("{type: integer, minimum: 2, exclusiveMinimum: true}", "2", &[": must be more than 2"]),
        ("{type: array, uniqueItems: true, items: {type: number}}", "[1, 2, 1.0]", &["[2]: repeats"]),
        (
            "{type: object, additionalProperties: {type: boolean}}",
            "{a.b: hunter2}",
            &["[a.b]: must be true or"],
        ),
        ("{type: object, required: [a]}", "{}", &[".a: is required"]),
        ("{type: string, RULES: [{rule: self == 'a'}]}", "hunter2", &[": must satisfy self == 'a'"]),
        ("{type: string, RULES: [{rule: 'false', message: Never}]}", "a", &[": Never"]),
        (
            "{type: integer, RULES: [{rule: 'false', messageExpression: \"'not %d'.format([self])\"}]}",
            "4",
            &[": not 4"],
        ),
        (
            "{type: integer, RULES: [{rule: 'false', messageExpression: string(1 / self), message: Plain}]}",
            "0",
            &[": Plain"],
        ),
        (
            "{type: string, RULES: [{rule: int(self) > 0}]}",
            "hunter2",
            &[": cannot be checked, as an operation"],
        ),
        ("{type: string, RULES: [{rule: self}]}", "hunter2", &[": cannot be checked, as the result"]),
        ("{type: string, RULES: [{rule: 'self >'}]}", "hunter2", &[": has a rule that is not valid CEL"]),
        (
            "{type: string, maxLength: 1, RULES: [{rule: 'false'}]}",
            "hunter2",
            &[": the length must be 1 or less"],
        ),
        (
            "{type: array, items: {type: integer, RULES: [{rule: self > 0}]}}",
            "[1, 0]",
            &["[1]: must satisfy"],
        ),
    ];
    for (schema, value, expected) in rows {
        assert_starts(&faults(&class_of(yaml(schema)), &holding(yaml(value)), None), expected, schema);
    }
}

#[test]
fn a_rule_on_the_old_value_needs_one_and_ignores_new_defaults() {
    let class = class_of(yaml(
        "{type: object, properties: {a: {type: integer}, b: {type: integer, default: 1}},
          RULES: [{rule: self == oldSelf, message: Fixed, reason: FieldValueForbidden, fieldPath: .a}]}",
    ));
    let [one, two, defaulted] = ["{a: 1}", "{a: 2}", "{a: 1, b: 1}"].map(|value| holding(yaml(value)));
    for (now, before) in [(&two, None), (&two, Some(&Topology::default())), (&defaulted, Some(&one))] {
        assert_starts(&faults(&class, now, before), &[], "");
    }
    assert_starts(&faults(&class, &two, Some(&one)), &[".a: Fixed"], "");
    assert_eq!(
        resolve_with_findings(&class, &two, Some(&one)).1[0].reason,
        Some(RefusalReason::FieldValueForbidden)
    );
}

#[test]
fn a_runaway_rule_is_stopped() {
    let doubling = format!("[self]{}.size() > 0", ".map(x, x + x)".repeat(40));
    for rule in [
        "lists.range(999).all(a, lists.range(999).all(b, lists.range(999).all(c, a >= 0)))",
        "lists.range(9000000000000).size() > 0 || true",
        "lists.range(100000).distinct().size() > 0",
        "self.replace('', self).size() > 0",
        "self.split('').join(self).size() > 0",
        "self.findAll('.*b|a').size() > 0",
        &doubling,
    ] {
        let class = class_of(json!({"type": "string", rules::KEYWORD: [{"rule": rule}]}));
        let found = faults(&class, &holding("a".repeat(100_000).into()), None);
        assert_starts(&found, &[": checking the variables takes over"], rule);
    }
}

#[test]
fn a_rule_can_compare_each_of_a_hundred_items_with_all_others() {
    let class = class_of(yaml(
        "{type: array, items: {type: object, properties: {name: {type: string}}},
          RULES: [{rule: 'self.all(a, self.exists_one(b, a.name == b.name))'}]}",
    ));
    let list = (0..100).map(|index| json!({"name": format!("item-{index}")})).collect();
    assert_starts(&faults(&class, &holding(list), None), &[], "");
}

#[test]
fn depth_and_the_growth_by_defaults_are_limited() {
    let open = class_of(json!({keywords::PRESERVE_UNKNOWN: true}));
    let nested = |levels: usize| holding((0..levels).fold(json!(1), |inner, _| json!([inner])));
    assert_starts(&faults(&open, &nested(MAX_DEPTH), None), &[], "");
    assert_starts(&faults(&open, &nested(MAX_DEPTH + 1), None), &[": is nested more than 32"], "");

    let item =
        json!({"type": "object", "properties": {"a": {"type": "string", "default": "a".repeat(10_000)}}});
    let (class, many) =
        (class_of(json!({"type": "array", "items": item})), holding(json!(vec![json!({}); 1000])));
    assert_starts(&faults(&class, &many, None), &[": checking the variables takes over"], "");
    assert_eq!(with_defaults(&class, &many), many);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn other_tasks_run_while_rules_do() {
    let outcome = tokio::spawn(async {
        let (sender, receiver) = std::sync::mpsc::channel();
        tokio::spawn(async move { sender.send(()) });
        let receiver = parking_lot::Mutex::new(receiver);
        rules::with_large_stack(true, || receiver.lock().recv_timeout(std::time::Duration::from_secs(30)))
    });
    assert_eq!(outcome.await.unwrap(), Ok(()));
}

fn definition_faults(class: &ClusterClassSpec) -> Vec<String> {
    let line =
        |it: &VariableFinding| format!("{}{}", if it.reason.is_none() { "warning " } else { "" }, it.fault);
    let short = |line: String| {
        line.replace("spec.variables[v].schema.openAPIV3Schema", "").replace(rules::KEYWORD, "RULES")
    };
    check_definitions(&class.variables).iter().map(line).map(short).collect()
}

#[test]
fn a_name_is_unique_and_can_be_told_from_a_path() {
    let variable = |name| json!({"name": name, "schema": {"openAPIV3Schema": {"type": "string"}}});
    let class =
        serde_json::from_value(json!({"variables": (["a", "a", "builtin", "a.b"].map(variable))})).unwrap();
    let expected = [
        "spec.variables[a].name: is defined twice",
        "spec.variables[builtin].name",
        "spec.variables[a.b].name",
    ];
    assert_starts(&definition_faults(&class), &expected, "");
}

#[test]
fn a_schema_must_be_structural_and_agree_with_itself() {
    let rows: &[(&str, &[&str])] = &[
        ("{description: a}", &[".type: is required"]),
        ("{x-kubernetes-int-or-string: true, anyOf: [{type: integer}, {type: string}]}", &[]),
        ("{type: array}", &[".items: is required"]),
        ("{type: array, items: [{type: string}]}", &[".items: must be a schema"]),
        ("{type: object, properties: {a: {type: text}}}", &[".properties[a].type: must be one of"]),
        (
            "{type: object, properties: {a: {type: string, maxLength: b}}}",
            &[".properties[a].maxLength: must be"],
        ),
        (
            "{type: object, properties: {a: {type: string, maxLenght: 1}}}",
            &["warning .properties[a].maxLenght"],
        ),
        (
            "{type: object, properties: {a: {type: string}}, additionalProperties: {type: string}}",
            &[".additionalProperties"],
        ),
        ("{type: object, oneOf: [{required: [a]}, {default: {}}]}", &[".oneOf[1].default: cannot be under"]),
        ("{type: string, pattern: '('}", &[".pattern: is not a regular expression: unclosed group"]),
        (
            "{type: string, default: 1, example: 2, enum: [a, 3]}",
            &[".default: must be", ".example: must be", ".enum[1]: must be"],
        ),
        ("{type: object, default: {a: 1}}", &[".default.a: is not a known field"]),
        ("{type: integer, default: 0, RULES: [{rule: self > 0}]}", &[".default: must satisfy"]),
        ("{type: integer, RULES: [{rule: 'self >'}]}", &[".RULES[0].rule: is not valid CEL at 1:"]),
        ("{type: integer, RULES: [{rule: slef > 0}]}", &[".RULES[0].rule: uses slef"]),
        ("{type: integer, RULES: [{rule: self.isPrime()}]}", &[".RULES[0].rule: calls isPrime"]),
        ("{type: integer, RULES: [{rule: 'A{b: 1} == self'}]}", &[".RULES[0].rule: builds a message"]),
        ("{type: string, RULES: [{rule: \"self.matches('(')\"}]}", &[".RULES[0].rule: has a bad regular"]),
        (
            "{type: array, items: {type: object}, RULES: [{rule: 'self.all(x, x.a)'}]}",
            &[".RULES[0].rule: uses the field a"],
        ),
        (
            "{type: array, items: {type: string, RULES: [{rule: self == oldSelf}]}}",
            &[".items.RULES[0].rule: uses oldSelf"],
        ),
        (
            "{type: array, items: {type: integer}, RULES: [{rule: 'self.all(a, self.all(b, a == b))'}]}",
            &[".RULES[0].rule: could loop"],
        ),
        (
            "{type: array, maxItems: 99, items: {type: integer}, RULES: [{rule: 'self.all(a, self.all(b, a == b))'}]}",
            &[],
        ),
        (
            "{type: object, additionalProperties: {type: string}, RULES: [{rule: 'true', fieldPath: \"['a.b']\"}]}",
            &[],
        ),
        (
            "{type: object, RULES: [{rule: 'true', messageExpression: other, message: ' ', fieldPath: .a}]}",
            &[".RULES[0].messageExpression", ".RULES[0].message", ".RULES[0].fieldPath"],
        ),
    ];
    for (schema, expected) in rows {
        assert_starts(&definition_faults(&class_of(yaml(schema))), expected, schema);
    }
}

#[test]
fn the_deepest_rules_are_refused_and_overflow_no_stack() {
    let repeated = |head: &str, part: &str| format!("{head}{}", part.repeat(4000 / part.len()));
    for rule in [
        repeated("1", "+1"),
        repeated("self", ".a"),
        repeated("", "("),
        repeated("", "["),
        repeated("", "a?b:"),
    ] {
        let class = class_of(json!({"type": "string", rules::KEYWORD: [{"rule": rule}]}));
        assert_starts(&definition_faults(&class), &[".RULES[0].rule: is n"], &rule[..10]);
    }
}

#[test]
fn large_patterns_are_paid_for_wherever_they_are() {
    let pattern = |number: usize| format!(r"\pL{{60}}{number}");
    let keyword = |number| (format!("p{number}"), json!({"type": "string", "pattern": pattern(number)}));
    let rule = |number| json!({"rule": format!("self.matches(r'{}')", pattern(number))});
    for schema in [
        json!({"type": "object", "properties": Value::from_iter((0..100).map(keyword))}),
        json!({"type": "string", rules::KEYWORD: Value::from_iter((0..100).map(rule))}),
    ] {
        let faults = definition_faults(&class_of(schema)).concat();
        assert!(faults.contains("takes over 2000000 steps"), "{faults}");
    }
}

#[test]
fn defaults_are_paid_for_by_their_memory() {
    let item = json!({"type": "object", "properties": {"a": {"type": "integer", "default": 1}}});
    let class = class_of(json!({"type": "array", "items": item}));
    let found = faults(&class, &holding(vec![json!({}); 50_000].into()), None);
    assert_starts(&found, &[": checking the variables takes over"], "empty objects");
}
