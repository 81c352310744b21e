//! Variables against their model: the API server, given the same schema in a CRD.

use capstan_topology::variables::{check_definitions, resolve};

use super::*;
use crate::support::provider::{GROUP, crd};

/// A schema, and values of which it accepts some and refuses others. Both are YAML.
const KEYWORDS: &[(&str, &str)] = &[
    ("{type: integer, minimum: 1, maximum: 3, exclusiveMaximum: true}", "[0, 1, 2.0, 2.5, 3, '2', true]"),
    ("{type: number, minimum: 1, exclusiveMinimum: true, maximum: 2}", "[1, 1.5, 2, 2.01]"),
    ("{type: string, minLength: 2, maxLength: 3}", "[a, éé, ééé, abcd, 12]"),
    ("{type: boolean, enum: [true]}", "[true, false, 'true']"),
    ("{x-kubernetes-int-or-string: true}", "[1, a, 1.5, true, {}]"),
    (
        "{type: array, minItems: 1, maxItems: 2, items: {type: integer, default: 7}}",
        "[[], [1], [null], [1, 2, 3], [a]]",
    ),
    (
        "{type: object, minProperties: 1, maxProperties: 1, additionalProperties: {type: string}}",
        "[{}, {a: b}, {a: 1}, {a: b, c: d}]",
    ),
    (
        "{type: object, required: [a], properties: {a: {type: integer}, b: {type: object, default: {}, properties: {c: {type: string, default: d}}}}}",
        "[{}, {a: null}, {a: 1}, {a: 1, b: null}, {a: 1, b: {c: e}}, {a: 1, z: 1}]",
    ),
    (
        "{type: object, x-kubernetes-preserve-unknown-fields: true, properties: {a: {type: object}}}",
        "[{z: {w: 1}}, {a: {z: 1}}]",
    ),
    (
        "{type: object, properties: {a: {type: integer}, b: {type: integer}}, oneOf: [{required: [a]}, {required: [b]}]}",
        "[{}, {a: 1}, {a: 1, b: 1}]",
    ),
    (
        "{type: integer, anyOf: [{maximum: 1}, {minimum: 5}], allOf: [{minimum: 0}], not: {enum: [6]}}",
        "[-1, 0, 3, 5, 6]",
    ),
    (r"{type: string, pattern: '^[\w-.]+\d$'}", "[a-b.1, é1, a٣]"),
    (r"{type: string, pattern: '^{\<[[&&a-c]+\>\ba\p{Greek}?\Q.*\E'}", "['{<[&b>a.*', '{<b>', a]"),
    (r"{type: string, pattern: '^[]a[:digit:]]{2}\pL$'}", "[']1é', a1, b1c]"),
];

const FORMATS: &[(&str, &str)] = &[
    ("bsonobjectid", "[507f1f77bcf86cd799439011, 507f]"),
    ("byte", "[YQ==, YQ, 'a b']"),
    ("cidr", "[10.0.0.1/8, 010.0.0.0/8, 'fd00::/48', 10.0.0.0/33, 10.0.0.0]"),
    ("creditcard", "[4111-1111-1111-1111, 4111-1111-1111-1112]"),
    ("date", "['2030-02-28', '2030-02-30', '20300228']"),
    (
        "date-time",
        "['2030-01-31T12:00:00.5+01:00', '2030-01-31t12:00:00z', '2030-01-31T24:00:00Z', '2030-01-31T12:00:00']",
    ),
    ("duration", "[1h30m, 1.5s, 3 days, '0', '5', soon, 2 moons]"),
    ("email", "[a@example.com, 'A B <a@example.com>', a, 'a@', a..b@example.com]"),
    ("hexcolor", "['#fff', aabbcc, '#ffff']"),
    ("hostname", "[a, a.example.com, my-host.example.com, -a, a..b, a_b, 1.2.3.4]"),
    ("ipv4", "[1.2.3.4, 01.2.3.4, 1.2.3, 1.2.3.256, '::1']"),
    ("ipv6", "['::1', 1.2.3.4, 'fd00:::1']"),
    ("isbn", "[0-306-40615-2, 978-0-306-40615-7, 0-306-40615-3, 978-0-306-40615-8]"),
    ("mac", "['02:00:5e:10:00:01', 0200.5e10.0001, '02:00:5e:10:00']"),
    ("rgbcolor", "['rgb(0, 128,255)', 'rgb(0,0,256)']"),
    ("ssn", "[123-45-6789, '123456789']"),
    ("uri", "['https://example.com:1/a?b', /a, 'urn:a', example.com, 'http://a b/', 'http://a:b/', /%zz]"),
    ("uuid4", "[123e4567-e89b-42d3-a456-426614174000, 123e4567-e89b-12d3-a456-426614174000]"),
];

const TEXT: &str = "{type: string, maxLength: 50}";
const NUMBERS: &str = "{type: array, maxItems: 9, items: {type: integer}}";
const RECORD: &str =
    "{type: object, properties: {a-b: {type: integer}, c_d: {type: integer}, namespace: {type: string},
    e: {type: object, properties: {f: {type: integer}}}}}";

/// With a rule in the middle.
const RULES: &[(&str, &str, &str)] = &[
    (TEXT, "size(self) == 2 && self.lowerAscii().startsWith('a')", "[Aé, abc, bb]"),
    (TEXT, r"self.matches('^\\d+$') || self.findAll('a.', 2) == ['ab', 'ac']", "['12', '٣', abacad, ab]"),
    (TEXT, "self.replace('-', '.').split('.') == ['a', 'b'] && self.indexOf('b') > 0", "[a-b, a.b, ba]"),
    (TEXT, "isCIDR(self) && cidr(self).containsIP(ip('10.0.0.1'))", "[10.0.0.0/8, 11.0.0.0/8, a]"),
    (TEXT, "isQuantity(self) && quantity(self).isLessThan(quantity('1Gi'))", "[500Mi, 2G, a]"),
    (
        TEXT,
        "isURL(self) && url(self).getScheme() == 'https'",
        "['https://example.com', 'http://example.com']",
    ),
    (TEXT, "!format.dns1123Label().validate(self).hasValue()", "[a, A]"),
    (NUMBERS, "self.all(a, self.exists_one(b, a == b)) && self.isSorted()", "[[1, 2], [1, 1], [2, 1]]"),
    (
        NUMBERS,
        "self.filter(a, a > 1).map(a, a * 2).sum() == 10 && sets.contains(self, [1])",
        "[[1, 2, 3], [2, 3], [1]]",
    ),
    (NUMBERS, "self[0] in [1, 2] ? true : self.exists(a, a == 9)", "[[1], [3, 9], [3], []]"),
    (RECORD, "has(self.a__dash__b) && self.a__dash__b < self.c_d", "[{a-b: 1, c_d: 2}, {a-b: 1}, {}]"),
    (RECORD, "self.__namespace__ == 'a'", "[{namespace: a}, {namespace: b}]"),
    (RECORD, "self.?e.f.orValue(1) == 1", "[{}, {e: {}}, {e: {f: 1}}, {e: {f: 2}}]"),
    (
        "{type: object, maxProperties: 9, additionalProperties: {type: integer}}",
        "self.all(k, self[k] > 0) && 'a-b' in self",
        "[{a-b: 1}, {a-b: 0}, {}]",
    ),
    (
        "{x-kubernetes-int-or-string: true}",
        "type(self) == string ? self == 'all' : self > 0",
        "[all, some, 1, 0]",
    ),
    ("{type: number}", "self / 2.0 > 1", "[3, 2, 2.5]"),
    ("{type: string, format: duration}", "self > duration('1h')", "[90m, 2 days, 1h]"),
    (
        "{type: string, format: date-time}",
        "self.getFullYear() > 2029",
        "['2030-01-01T00:00:00Z', '2029-01-01T00:00:00Z']",
    ),
    ("{type: string, format: byte}", "size(self) == 1", "[YQ==, YWI=]"),
];

fn cases() -> Vec<(Value, Vec<Value>)> {
    let yaml = |text: &str| serde_saphyr::from_str::<Value>(text).expect(text);
    let keywords = KEYWORDS.iter().map(|(schema, values)| (yaml(schema), values));
    let formats =
        FORMATS.iter().map(|(format, values)| (json!({"type": "string", "format": format}), values));
    let rules = RULES.iter().map(|(schema, rule, values)| {
        let mut schema = yaml(schema);
        schema["x-kubernetes-validations"] = json!([{"rule": rule}]);
        (schema, values)
    });
    let all = keywords.chain(formats).chain(rules);
    all.map(|(schema, values)| (schema, yaml(values).as_array().unwrap().clone())).collect()
}

#[test]
fn variables_are_defaulted_and_judged_as_a_custom_resource_is() {
    let (test, cases) = (Test::prepare("*", &[]), cases());
    let properties: Value =
        cases.iter().enumerate().map(|(index, case)| (format!("v{index}"), case.0.clone())).collect();
    let mut definition = crd("VariableModel");
    definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"] =
        json!({"type": "object", "properties": properties});
    management().install(&[definition]);

    let mut differences: Vec<String> = Vec::new();
    for (index, (schema, values)) in cases.iter().enumerate() {
        let name = format!("v{index}");
        let class: capstan_api::cluster_class::ClusterClassSpec = serde_json::from_value(
            json!({"variables": [{"name": name, "schema": {"openAPIV3Schema": schema}}]}),
        )
        .unwrap();
        differences
            .extend(check_definitions(&class.variables).iter().map(|it| format!("{schema}: {}", it.fault)));
        let mut accepted = 0;
        for value in values {
            let model = json!({"apiVersion": format!("{GROUP}/v1"), "kind": "VariableModel", "metadata": {"name": "a"}, &name: value});
            let theirs = dry_run(&test, &model).map(|mut stored| stored[&name].take());
            let topology =
                serde_json::from_value(json!({"variables": [{"name": name, "value": value}]})).unwrap();
            let ours =
                resolve(&class, &topology, None).map(|mut resolved| resolved.variables.remove(0).value);
            accepted += usize::from(theirs.is_ok());
            // The API server writes 2.0 back as 2.
            let text =
                |value: &Value| value.as_f64().map_or_else(|| value.to_string(), |number| number.to_string());
            if ours.as_ref().ok().map(text) != theirs.as_ref().ok().map(text) {
                differences.push(format!("{schema} with {value}: {ours:?}, not {theirs:?}"));
            }
        }
        if !(1..values.len()).contains(&accepted) {
            differences.push(format!("{schema} accepts all of its values, or none"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    test.finish();
}
