//! Defaults and validates objects on their way into the API server. No I/O.
//!
//! Rules read raw JSON, not the types in `api`. A mutating hook sees an object before its schema is checked, and a
//! stored object that does not decode must still be able to lose its finalizers.

mod cluster;
mod control_plane;
mod defaults;
mod field;
mod findings;
mod kubeadm_config;
mod machine;
mod machine_pool;
mod metadata;
mod schema;
#[cfg(test)]
mod tests;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use self::defaults::Defaults;
use self::field::Field;
use self::findings::Findings;
use crate::api::bootstrap::{KubeadmConfig, KubeadmConfigTemplate};
use crate::api::{Cluster, ControlPlane, ControlPlaneTemplate, Kind, Machine, MachinePool, Resource};

pub static HOOKS: [Hook; 11] = [
    Hook::mutating::<Cluster>(cluster::default),
    Hook::mutating::<Machine>(machine::default),
    Hook::mutating::<MachinePool>(machine_pool::default),
    Hook::mutating::<ControlPlane>(control_plane::default),
    Hook::validating::<Cluster>(cluster::validate, Some(cluster::validate_change)),
    Hook::validating::<Machine>(machine::validate, Some(machine::validate_change)),
    Hook::validating::<MachinePool>(machine_pool::validate, Some(machine::validate_change)),
    Hook::validating::<ControlPlane>(control_plane::validate, Some(control_plane::validate_change)),
    Hook::validating::<ControlPlaneTemplate>(
        control_plane::validate_template,
        Some(control_plane::validate_template_change),
    ),
    Hook::validating::<KubeadmConfig>(kubeadm_config::validate, None),
    Hook::validating::<KubeadmConfigTemplate>(kubeadm_config::validate_template, None),
];

/// Takes the object and the stored one, which is unset on creation.
type Defaulter = fn(&Field, &Field, &mut Defaults);
/// Judges an object by itself.
type Validator = fn(&Field, &mut Findings);
/// Takes the object and the stored one.
type ChangeValidator = fn(&Field, &Field, &mut Findings);

/// One entry of a webhook configuration.
pub struct Hook {
    pub kind: Kind,
    rules: Rules,
}

enum Rules {
    Mutating(Defaulter),
    Validating(Validator, Option<ChangeValidator>),
}

impl Hook {
    pub const OPERATIONS: [&str; 2] = ["CREATE", "UPDATE"];

    const fn mutating<R: Resource>(default: Defaulter) -> Self {
        Self { kind: R::KIND, rules: Rules::Mutating(default) }
    }

    const fn validating<R: Resource>(validate: Validator, validate_change: Option<ChangeValidator>) -> Self {
        Self { kind: R::KIND, rules: Rules::Validating(validate, validate_change) }
    }

    pub fn is_mutating(&self) -> bool {
        matches!(self.rules, Rules::Mutating(_))
    }

    pub fn name(&self) -> String {
        let purpose = if self.is_mutating() { "default" } else { "validation" };
        format!("{purpose}.{}.{}", self.kind.name.to_lowercase(), self.kind.group)
    }

    pub fn path(&self) -> String {
        let Kind { group, version, name, .. } = &self.kind;
        let verb = if self.is_mutating() { "mutate" } else { "validate" };
        format!("/{verb}-{}-{version}-{}", group.replace('.', "-"), name.to_lowercase())
    }

    fn answer(&self, request: &Request) -> Value {
        // Cluster API's own configuration, if it is still installed, also sends deletions.
        if !Self::OPERATIONS.contains(&request.operation.as_str()) {
            return json!({"allowed": true});
        }
        let read =
            |raw: Option<&RawValue>| raw.map_or(Ok(Value::Null), |raw| serde_json::from_str(raw.get()));
        let (Ok(object), Ok(stored)) = (read(request.object), read(request.old_object)) else {
            return bad_request("the object is nested too deeply, or holds a number that is too large");
        };
        let (object, stored) = (Field::root(&object), Field::root(&stored));
        match self.rules {
            Rules::Mutating(default) => {
                let mut defaults = Defaults::new(&object);
                default(&object, &stored, &mut defaults);
                patched(&defaults.into_patch())
            }
            Rules::Validating(validate, validate_change) => {
                let mut found = Findings::default();
                validate(&object, &mut found);
                if stored.is_set() {
                    let mut known = Findings::default();
                    validate(&stored, &mut known);
                    found.forgive(&known);
                    if let Some(validate_change) = validate_change {
                        validate_change(&object, &stored, &mut found);
                    }
                }
                found.response(&self.kind, object.at("metadata.name").text().unwrap_or_default())
            }
        }
    }
}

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
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    #[serde(borrow)]
    old_object: Option<&'a RawValue>,
}

/// Answers the AdmissionReview in `body`, or gives `None` if no hook has this path.
pub fn review(path: &str, body: &[u8]) -> Option<Value> {
    let hook = HOOKS.iter().find(|hook| hook.path() == path)?;
    let (uid, mut response) = match serde_json::from_slice(body) {
        Ok(Review { request }) => (request.uid.clone(), hook.answer(&request)),
        // serde's message could quote the body.
        Err(_) => (String::new(), bad_request("the body is not an AdmissionReview with a request")),
    };
    response["uid"] = uid.into();
    Some(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}

fn patched(operations: &[Value]) -> Value {
    if operations.is_empty() {
        return json!({"allowed": true});
    }
    let patch = BASE64_STANDARD.encode(json!(operations).to_string());
    json!({"allowed": true, "patchType": "JSONPatch", "patch": patch})
}

fn bad_request(message: &str) -> Value {
    let status = json!({"status": "Failure", "code": 400, "reason": "BadRequest", "message": message});
    json!({"allowed": false, "status": status})
}
