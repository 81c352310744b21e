//! Defaults and validates objects on their way into the API server. No I/O.
//!
//! Rules read raw JSON, not the types in `api`. A mutating hook sees an object before its schema is checked, and a
//! stored object that does not decode must still be able to lose its finalizers.
//!
//! A rule that depends on other objects says so through [`needs`], and is given them as [`Facts`].

mod cluster;
mod cluster_class;
mod control_plane;
mod defaults;
mod drain_rule;
mod extension_config;
mod facts;
mod field;
mod findings;
mod health_check;
mod ipam;
mod kubeadm_config;
mod kubeadm_control_plane;
mod machine;
mod machine_pool;
mod metadata;
mod parts;
mod replicas;
mod resource_set;
mod schema;
#[cfg(test)]
mod tests;
mod topology;
mod workers;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::bootstrap::{KubeadmConfig, KubeadmConfigTemplate};
use capstan_api::{
    Cluster, ClusterClass, ClusterResourceSet, ClusterResourceSetBinding, ControlPlane, ControlPlaneTemplate,
    ExtensionConfig, IPAddress, IPAddressClaim, Kind, KubeadmControlPlane, KubeadmControlPlaneTemplate,
    Machine, MachineDeployment, MachineDrainRule, MachineHealthCheck, MachinePool, MachineSet, Resource,
    raw_json,
};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use self::defaults::Defaults;
pub use self::facts::{Class, Facts, Needs, User, class_key};
use self::field::Field;
use self::findings::Findings;

pub static HOOKS: [Hook; 29] = [
    Hook::mutating::<Cluster>(cluster::default)
        .informed(topology::needs_for_defaults, Informed::Defaults(topology::default_variables)),
    Hook::mutating::<Machine>(machine::default),
    Hook::mutating::<MachineDeployment>(workers::default_deployment),
    Hook::mutating::<MachineSet>(workers::default_set),
    Hook::mutating::<MachinePool>(machine_pool::default),
    Hook::mutating::<MachineHealthCheck>(health_check::default),
    Hook::mutating::<ClusterResourceSet>(resource_set::default),
    Hook::mutating::<ExtensionConfig>(extension_config::default),
    Hook::mutating::<ControlPlane>(control_plane::default),
    Hook::mutating::<KubeadmControlPlane>(kubeadm_control_plane::default),
    Hook::validating::<Cluster>(cluster::validate, Some(cluster::validate_change))
        .informed(topology::needs, Informed::Checks(topology::validate_with_class)),
    Hook::validating::<ClusterClass>(cluster_class::validate, Some(cluster_class::validate_change))
        .informed(cluster_class::needs, Informed::Checks(cluster_class::validate_for_users))
        .with_deletion(),
    Hook::validating::<Machine>(machine::validate, Some(machine::validate_change)),
    Hook::validating::<MachineDeployment>(workers::validate_deployment, Some(machine::validate_change))
        .with_scale(workers::validate_count),
    Hook::validating::<MachineSet>(workers::validate_set, Some(machine::validate_change))
        .with_scale(workers::validate_count),
    Hook::validating::<MachineDrainRule>(drain_rule::validate, None),
    Hook::validating::<MachinePool>(machine_pool::validate, Some(machine::validate_change)),
    Hook::validating::<MachineHealthCheck>(health_check::validate, Some(machine::validate_change)),
    Hook::validating::<ClusterResourceSet>(resource_set::validate, Some(resource_set::validate_change)),
    Hook::validating::<ClusterResourceSetBinding>(|_, _| {}, Some(machine::validate_change)),
    Hook::validating::<IPAddress>(ipam::validate_address, Some(ipam::validate_change))
        .informed(ipam::needs, Informed::Checks(ipam::validate_with_claim)),
    Hook::validating::<IPAddressClaim>(|_, _| {}, Some(ipam::validate_change)),
    Hook::validating::<ExtensionConfig>(extension_config::validate, None),
    Hook::validating::<ControlPlane>(control_plane::validate, Some(control_plane::validate_change)),
    Hook::validating::<ControlPlaneTemplate>(
        control_plane::validate_template,
        Some(control_plane::validate_template_change),
    ),
    Hook::validating::<KubeadmControlPlane>(
        kubeadm_control_plane::validate,
        Some(control_plane::validate_change),
    )
    .with_scale(|_, _| {})
    .informed(kubeadm_control_plane::needs, Informed::Checks(kubeadm_control_plane::validate_scale)),
    Hook::validating::<KubeadmControlPlaneTemplate>(
        kubeadm_control_plane::validate_template,
        Some(kubeadm_control_plane::validate_template_change),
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
/// Takes the same two, and says what to read.
type Enquiry = fn(&Field, &Field) -> Needs;

/// One entry of a webhook configuration.
pub struct Hook {
    pub kind: Kind,
    rules: Rules,
    /// Judges a Scale. A write to that subresource passes no hook on the object itself.
    validate_scale: Option<Validator>,
    informed: Option<(Enquiry, Informed)>,
    /// The informed checks alone judge a deletion, with the object unset.
    judges_deletion: bool,
}

/// Rules that take the object, the stored one and what was read for them.
#[derive(Clone, Copy)]
enum Informed {
    Defaults(fn(&Field, &Field, &Facts, &mut Defaults)),
    Checks(fn(&Field, &Field, &Facts, &mut Findings)),
}

enum Rules {
    Mutating(Defaulter),
    Validating(Validator, Option<ChangeValidator>),
}

impl Hook {
    const fn new<R: Resource>(rules: Rules) -> Self {
        Self { kind: R::KIND, rules, validate_scale: None, informed: None, judges_deletion: false }
    }

    const fn mutating<R: Resource>(default: Defaulter) -> Self {
        Self::new::<R>(Rules::Mutating(default))
    }

    const fn validating<R: Resource>(validate: Validator, validate_change: Option<ChangeValidator>) -> Self {
        Self::new::<R>(Rules::Validating(validate, validate_change))
    }

    const fn informed(mut self, needs: Enquiry, rules: Informed) -> Self {
        self.informed = Some((needs, rules));
        self
    }

    const fn with_deletion(mut self) -> Self {
        self.judges_deletion = true;
        self
    }

    const fn with_scale(mut self, validate: Validator) -> Self {
        self.validate_scale = Some(validate);
        self
    }

    pub fn operations(&self) -> &'static [&'static str] {
        if self.judges_deletion { &["CREATE", "UPDATE", "DELETE"] } else { &["CREATE", "UPDATE"] }
    }

    pub fn resources(&self) -> Vec<String> {
        let scale = self.validate_scale.map(|_| format!("{}/scale", self.kind.plural));
        [self.kind.plural.to_string()].into_iter().chain(scale).collect()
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

    fn answer(&self, request: &Request, facts: &Facts) -> Value {
        // Cluster API's own configuration, if it is still installed, also sends deletions.
        if !self.operations().contains(&request.operation.as_str()) {
            return json!({"allowed": true});
        }
        let Some((object, stored)) = request.objects() else {
            return bad_request("the object is nested too deeply, or holds a number that is too large");
        };
        let (object, stored) = (Field::root(&object), Field::root(&stored));
        let mut found = Findings::default();
        match (&self.rules, self.validate_scale.filter(|_| request.sub_resource.as_deref() == Some("scale")))
        {
            (_, Some(validate_scale)) => validate_scale(&object, &mut found),
            (Rules::Mutating(_), None) => {
                let mut defaults = self.defaults(&object, &stored);
                if let Some((_, Informed::Defaults(default))) = self.informed {
                    default(&object, &stored, facts, &mut defaults);
                }
                return patched(&defaults.into_patch());
            }
            (Rules::Validating(..), None) if request.operation == "DELETE" => {}
            (Rules::Validating(validate, validate_change), None) => {
                validate(&object, &mut found);
                if stored.is_set() {
                    // One that was stored without its defaults gets them now, and they must not make its faults new.
                    let mut known = Findings::default();
                    validate(&Field::root(&self.defaults(&stored, &stored).into_object()), &mut known);
                    found.forgive(&known);
                    if let Some(validate_change) = validate_change {
                        validate_change(&object, &stored, &mut found);
                    }
                }
            }
        }
        if let Some((_, Informed::Checks(validate))) = self.informed {
            validate(&object, &stored, facts, &mut found);
        }
        let name = [&object, &stored].into_iter().find_map(|it| it.at("metadata.name").text());
        found.response(&self.kind, name.unwrap_or_default())
    }

    /// What the kind's mutating hook, if it has one, does to `object`.
    fn defaults(&self, object: &Field, stored: &Field) -> Defaults {
        let mut defaults = Defaults::new(object);
        for hook in HOOKS.iter().filter(|hook| hook.kind == self.kind) {
            if let Rules::Mutating(default) = hook.rules {
                default(object, stored, &mut defaults);
            }
        }
        defaults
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
    sub_resource: Option<String>,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    #[serde(borrow)]
    old_object: Option<&'a RawValue>,
}

impl Request<'_> {
    /// The object and the stored one.
    fn objects(&self) -> Option<(Value, Value)> {
        let read = |raw: Option<&RawValue>| {
            raw.map_or(Some(Value::Null), |raw| raw_json::without_managed_fields(raw.get()).ok())
        };
        read(self.object).zip(read(self.old_object))
    }
}

/// What must be read before [`review`] can answer.
pub fn needs(path: &str, body: &[u8]) -> Needs {
    let enquire = || {
        let hook = HOOKS.iter().find(|hook| hook.informed.is_some() && hook.path() == path)?;
        let Review { request } = serde_json::from_slice(body).ok()?;
        let (needs, _) = hook.informed.filter(|_| hook.operations().contains(&request.operation.as_str()))?;
        let (object, stored) = request.objects()?;
        Some(needs(&Field::root(&object), &Field::root(&stored)))
    };
    enquire().unwrap_or_default()
}

/// Answers the AdmissionReview in `body`, or gives `None` if no hook has this path. In place of the facts, `facts` may
/// say why they could not be read.
pub fn review(path: &str, body: &[u8], facts: &Result<Facts, String>) -> Option<Value> {
    let hook = HOOKS.iter().find(|hook| hook.path() == path)?;
    let (uid, mut response) = match (serde_json::from_slice(body), facts) {
        (Ok(Review { request }), Ok(facts)) => (request.uid.clone(), hook.answer(&request, facts)),
        (Ok(Review { request }), Err(cause)) => {
            let message = format!("this cannot be checked just now, so try again: {cause}");
            // Some clients repeat a 503 for minutes, and never show its message.
            (request.uid, failure(500, "InternalError", &message))
        }
        // serde's message could quote the body.
        (Err(_), _) => (String::new(), bad_request("the body is not an AdmissionReview with a request")),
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
    failure(400, "BadRequest", message)
}

fn failure(code: u16, reason: &str, message: &str) -> Value {
    let status = json!({"status": "Failure", "code": code, "reason": reason, "message": message});
    json!({"allowed": false, "status": status})
}
