//! Answers an AdmissionReview: decodes the request, runs the hook's rules, and encodes the response.

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::{Kind, raw_json};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::defaults::Defaults;
use super::field::Field;
use super::findings::Findings;
use super::hook::{Hook, RelatedObjectRules, Rules};
use super::related::{ObjectsToRead, RelatedObjects};
use super::rules::HOOKS;

#[derive(Deserialize)]
struct Review<'a> {
    #[serde(borrow)]
    request: Request<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a> {
    uid: String,
    operation: String,
    sub_resource: Option<String>,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    #[serde(borrow)]
    old_object: Option<&'a RawValue>,
}

impl Request<'_> {
    /// The new object and the stored object, each null if absent. `None` if either cannot be parsed.
    fn objects(&self) -> Option<(Value, Value)> {
        let read = |raw: Option<&RawValue>| {
            raw.map_or(Some(Value::Null), |raw| raw_json::without_managed_fields(raw.get()).ok())
        };
        read(self.object).zip(read(self.old_object))
    }
}

/// The objects that must be read before [`review`] can answer.
pub fn objects_to_read(path: &str, body: &[u8]) -> ObjectsToRead {
    let find_needs = || {
        let hook = HOOKS.iter().find(|hook| hook.fact_rules.is_some() && hook.path() == path)?;
        let Review { request } = serde_json::from_slice(body).ok()?;
        let (objects_to_read, _) =
            hook.fact_rules.filter(|_| hook.operations().contains(&request.operation.as_str()))?;
        let (object, stored) = request.objects()?;
        Some(objects_to_read(&Field::root(&object), &Field::root(&stored)))
    };
    find_needs().unwrap_or_default()
}

/// Answers the AdmissionReview in `body`, or returns `None` if no hook has this path. `related` has the objects that
/// [`objects_to_read`] asked for, or says why they could not be read.
pub fn review(path: &str, body: &[u8], related: &Result<RelatedObjects, String>) -> Option<Value> {
    let hook = HOOKS.iter().find(|hook| hook.path() == path)?;
    let (uid, mut response) = match (serde_json::from_slice(body), related) {
        (Ok(Review { request }), Ok(related)) => (request.uid.clone(), respond(hook, &request, related)),
        (Ok(Review { request }), Err(cause)) => {
            let message = format!("this cannot be checked just now, so try again: {cause}");
            // This is a 500 because some clients retry a 503 for minutes, and never show its message.
            (request.uid, failure(500, "InternalError", &message))
        }
        // serde's message could quote the body.
        (Err(_), _) => (String::new(), bad_request("the body is not an AdmissionReview with a request")),
    };
    response["uid"] = uid.into();
    Some(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}

fn respond(hook: &Hook, request: &Request, related: &RelatedObjects) -> Value {
    // Cluster API's own webhook configuration, if it is still installed, also sends deletions.
    if !hook.operations().contains(&request.operation.as_str()) {
        return json!({"allowed": true});
    }
    let Some((object, stored)) = request.objects() else {
        return bad_request("the object is nested too deeply, or holds a number that is too large");
    };
    let (object, stored) = (Field::root(&object), Field::root(&stored));
    let mut findings = Findings::default();
    if request.sub_resource.as_deref() == Some("scale")
        && let Some(validate_scale) = hook.validate_scale
    {
        validate_scale(&object, &mut findings);
    } else {
        match hook.rules {
            Rules::Mutating(_) => {
                let mut defaults = defaults_of(&hook.kind, &object, &stored);
                if let Some((_, RelatedObjectRules::Defaults(default))) = hook.fact_rules {
                    default(&object, &stored, related, &mut defaults);
                }
                return patched(&defaults.into_patch());
            }
            Rules::Validating(..) if request.operation == "DELETE" => {}
            Rules::Validating(validate, validate_change) => {
                validate(&object, &mut findings);
                if stored.is_set() {
                    // The stored object is defaulted before its faults are collected. If it was stored without its
                    // defaults, this update adds them, and that must not make its old faults look new.
                    let defaulted = defaults_of(&hook.kind, &stored, &stored).into_object();
                    let mut known = Findings::default();
                    validate(&Field::root(&defaulted), &mut known);
                    findings.drop_preexisting(&known);
                    if let Some(validate_change) = validate_change {
                        validate_change(&object, &stored, &mut findings);
                    }
                }
            }
        }
    }
    if let Some((_, RelatedObjectRules::Checks(validate))) = hook.fact_rules {
        validate(&object, &stored, related, &mut findings);
    }
    let name = [&object, &stored].into_iter().find_map(|it| it.at("metadata.name").text());
    findings.response(&hook.kind, name.unwrap_or_default())
}

/// The defaults that the kind's mutating hook gives `object`, except those that depend on other objects.
fn defaults_of(kind: &Kind, object: &Field, stored: &Field) -> Defaults {
    let mut defaults = Defaults::new(object);
    for hook in HOOKS.iter().filter(|hook| hook.kind == *kind) {
        if let Rules::Mutating(default) = hook.rules {
            default(object, stored, &mut defaults);
        }
    }
    defaults
}

fn patched(operations: &[Value]) -> Value {
    if operations.is_empty() {
        return json!({"allowed": true});
    }
    let patch = BASE64_STANDARD.encode(json!(operations).to_string());
    json!({"allowed": true, "patchType": "JSONPatch", "patch": patch})
}

fn bad_request(message: &str) -> Value {
    failure(400, "BadRequest", message)
}

fn failure(code: u16, reason: &str, message: &str) -> Value {
    let status = json!({"status": "Failure", "code": code, "reason": reason, "message": message});
    json!({"allowed": false, "status": status})
}
