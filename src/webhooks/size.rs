//! Keeps oversized objects away from the admission rules, which parse an object and copy it several times.
//!
//! An oversized object may already be stored, for example because the webhooks were off. It can still be edited, as
//! long as its oversized field does not change or comes within the limit.

use std::borrow::Cow;

use capstan_api::large_topology;
use capstan_api::raw_json::{field, with_field};
use capstan_limits::Exceeded;
use capstan_limits::weight::{self, MAX_SPEC_BYTES};
use serde_json::{Value, json};

const OBJECT: [&str; 2] = ["request", "object"];
const OLD_OBJECT: [&str; 2] = ["request", "oldObject"];
/// The fields that are removed from an oversized stored class before the rules see it.
const LARGE_CLASS_FIELDS: [[&str; 2]; 2] = [["spec", "variables"], ["spec", "patches"]];

/// The AdmissionReview that the rules are to see, or why the request is refused.
pub(super) fn check(review: &str) -> Result<Cow<'_, str>, String> {
    if weight::of_json(review) <= MAX_SPEC_BYTES {
        return Ok(review.into());
    }
    if let Some(object) = field(review, &OBJECT) {
        let path: &[&str] = if is_of_kind(object, "Cluster") { &["spec", "topology"] } else { &["spec"] };
        let weight = field(object, path).map_or(0, weight::of_json);
        if weight > MAX_SPEC_BYTES && !is_unchanged(review, path) {
            let excess = weight::excess(weight, MAX_SPEC_BYTES);
            return Err(format!("{} {excess}: make it smaller", path.join(".")));
        }
    }
    let mut shortened = review.to_owned();
    for path in [OBJECT, OLD_OBJECT] {
        let Some(object) = field(review, &path) else { continue };
        shortened = with_field(&shortened, &path, Some(&shorten(object))).unwrap_or(shortened);
    }
    Ok(shortened.into())
}

/// Removes the large fields that the rules can do without.
fn shorten(object: &str) -> String {
    let without = |object: String, path: &[&str]| with_field(&object, path, None).unwrap_or(object);
    let mut object =
        without(large_topology::without_large_topology(object).into_owned(), &["metadata", "managedFields"]);
    if is_of_kind(&object, "MachinePool") {
        // This list has an entry for each of up to 10,000 Nodes.
        object = without(object, &["status", "nodeRefs"]);
    }
    if is_of_kind(&object, "ClusterClass") {
        // This list repeats the definitions of the variables.
        object = without(object, &["status", "variables"]);
        if field(&object, &["spec"]).is_some_and(|spec| weight::of_json(spec) > MAX_SPEC_BYTES) {
            for path in LARGE_CLASS_FIELDS {
                object = without(object, &path);
            }
        }
    }
    object
}

/// The reply to a request whose check exceeded a limit. `rules_started` is whether there was enough memory to parse the
/// objects and start the rules.
pub(super) fn reply_over_limit(review: &str, exceeded: Exceeded, rules_started: bool) -> Value {
    if exceeded == Exceeded::Time {
        return refusal(review, 500, &format!("this cannot be checked just now, so try again: {exceeded}"));
    }
    // These requests are allowed unchecked. Otherwise a stored object could never be deleted, or lose its finalizers.
    let is_deletion = field(review, &["request", "operation"]) == Some(r#""DELETE""#);
    if (is_deletion && !rules_started) || (!is_deletion && is_unchanged(review, &["spec"])) {
        return reply(review, json!({"allowed": true, "warnings": [format!("not checked: {exceeded}")]}));
    }
    refusal(review, 413, &format!("this cannot be checked: {exceeded}"))
}

pub(super) fn refusal(review: &str, code: u16, message: &str) -> Value {
    reply(
        review,
        json!({"allowed": false, "status": {"status": "Failure", "code": code, "message": message}}),
    )
}

fn reply(review: &str, mut response: Value) -> Value {
    let uid = field(review, &["request", "uid"]).and_then(|uid| serde_json::from_str::<String>(uid).ok());
    response["uid"] = uid.into();
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}

fn is_of_kind(object: &str, kind: &str) -> bool {
    field(object, &["kind"]).is_some_and(|quoted| quoted.trim_matches('"') == kind)
}

/// Whether the field is the same in the new and the old object. Comparing text is enough, because the API server
/// serializes equal values alike.
fn is_unchanged(review: &str, path: &[&str]) -> bool {
    let part = |object: [&str; 2]| field(field(review, &object)?, path);
    part(OBJECT).is_some_and(|new| Some(new) == part(OLD_OBJECT))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(kind: &str, items: usize) -> Value {
        let variables = json!([{"name": "a", "value": vec![json!({"a": 1}); items]}]);
        let spec = match kind {
            "Cluster" => json!({"topology": {"version": "v1.34.0", "variables": variables}}),
            _ => json!({"variables": variables}),
        };
        json!({"kind": kind, "metadata": {"name": "a"}, "spec": spec})
    }

    fn review(operation: &str, object: &Value, old: &Value) -> String {
        json!({"request": {"uid": "u", "operation": operation, "object": object, "oldObject": old}})
            .to_string()
    }

    #[test]
    fn a_large_part_may_stay_shrink_or_go_but_not_come_or_change() {
        for kind in ["Cluster", "ClusterClass"] {
            let [small, large, larger] = [1, 10_000, 10_001].map(|items| object(kind, items));
            for refused in [review("CREATE", &large, &Value::Null), review("UPDATE", &larger, &large)] {
                assert!(check(&refused).unwrap_err().contains("8 MiB in memory, and the limit is 4 MiB"));
            }
            for (operation, new) in [("UPDATE", &large), ("UPDATE", &small), ("DELETE", &Value::Null)] {
                let passed = check(&review(operation, new, &large)).unwrap().into_owned();
                assert!(passed.len() < 1000 && passed.contains(r#""uid":"u""#), "{kind} {operation}");
            }
        }
    }

    #[test]
    fn the_largest_pool_can_be_checked() {
        let node = json!({"apiVersion": "v1", "kind": "Node", "name": "a", "uid": "b"});
        let pool = json!({"kind": "MachinePool", "spec": {}, "status": {"nodeRefs": vec![node; 10_000]}});
        assert!(check(&review("UPDATE", &pool, &pool)).unwrap().len() < 1000);
    }

    #[test]
    fn a_limit_refuses_only_a_change_to_the_spec_or_a_deletion_that_rules_may_forbid() {
        let (one, other) = (object("Machine", 1), object("Machine", 2));
        for (review, exceeded, rules_started, is_allowed) in [
            (review("UPDATE", &one, &one), Exceeded::Steps, true, true),
            (review("UPDATE", &one, &one), Exceeded::Time, true, false),
            (review("UPDATE", &one, &other), Exceeded::Memory, false, false),
            (review("CREATE", &one, &Value::Null), Exceeded::Steps, true, false),
            (review("DELETE", &Value::Null, &one), Exceeded::Memory, false, true),
            (review("DELETE", &Value::Null, &one), Exceeded::Memory, true, false),
        ] {
            let response = &reply_over_limit(&review, exceeded, rules_started)["response"];
            assert_eq!(
                (&response["uid"], &response["allowed"]),
                (&json!("u"), &json!(is_allowed)),
                "{review}"
            );
        }
    }
}
