//! A refusal names the field and the cause. It never quotes the value, which may be a secret from a variable.

use capstan_api::{Key, Kind};
use capstan_runtime::{LeaseFence, Write, dry_run, writer};
use serde_json::json;

use super::Reader;
use crate::support::provider::{GROUP, crd};
use crate::support::{Test, management};

const STRICT: Kind = Kind::new(GROUP, "v1", "Strict", "stricts");

#[test]
fn a_refusal_gives_the_field_and_the_cause_without_the_value() {
    let rule = json!({"rule": "self.size() < 3", "messageExpression": "self + ' is too long'"});
    let fields = json!({
        "pattern": {"type": "string", "pattern": "^x$"},
        "choice": {"type": "string", "enum": ["x"]},
        "format": {"type": "string", "format": "ipv4"},
        "number": {"type": "integer", "maximum": 1},
        "set": {"type": "array", "items": {"type": "string"}, "x-kubernetes-list-type": "set"},
        "rule": {"type": "string", "maxLength": 99, "x-kubernetes-validations": [rule]},
    });
    let mut definition = crd("Strict");
    definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"] =
        json!({"type": "object", "properties": {"spec": {"type": "object", "properties": fields}}});
    management().install(&[definition]);
    let test = Test::prepare("", &[]);
    let (Reader { cache, runtime }, key) = (Reader::of(&test), Key::new(&test.namespace, "a"));

    for (field, value, cause) in [
        ("pattern", json!("hunter2\": \nhunter2"), "should match"),
        ("pattern", json!({"password": "hunter2"}), "expected string"),
        ("choice", json!("hunter2"), "supported values"),
        ("format", json!("hunter2"), "must be of type ipv4"),
        ("number", json!(73_737_373), "less than or equal to 1"),
        ("set", json!(["hunter2", "hunter2"]), "duplicate"),
        ("rule", json!("hunter2"), "is too long"),
    ] {
        let body =
            json!({"metadata": {"namespace": key.namespace, "name": key.name}, "spec": {field: value}});
        let write = Write::apply_new("test", &STRICT, body.clone());
        let applied = runtime
            .block_on(writer::send(&cache, &LeaseFence::always_open(), &write))
            .unwrap_err()
            .to_string();
        let tried = runtime.block_on(dry_run(cache.client(), "test", &STRICT, &key, body)).unwrap_err();
        for message in [applied, tried.to_string()] {
            assert!(message.contains(&format!("spec.{field}")) && message.contains(cause), "{message}");
            assert!(!message.contains("hunter2") && !message.contains("737"), "{message}");
        }
    }
    test.finish();
}
