//! The example extension's handlers, one for each hook. It puts the variable `motd` into the workers' `/etc/motd`, and
//! agrees to change a Machine's files in place.

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::hooks::{API_VERSION, Hook};
use capstan_api::version;
use serde_json::{Value, json};

use crate::client::{items, text};

/// While a Cluster has this annotation, the lifecycle hook that it names blocks.
const BLOCK: &str = "example.capstan.cluster.x-k8s.io/block";
const MAX_MOTD_CHARS: usize = 80;

/// The reply to a request. `None` if the request's `kind` names no hook.
pub fn answer(request: &Value) -> Option<Value> {
    let name = text(&request["kind"]).strip_suffix("Request")?;
    let hook = if name == "Discovery" { Hook::Discovery } else { Hook::parse(name)? };
    let mut reply = match hook {
        Hook::Discovery => json!({"handlers": Vec::from_iter(Hook::all().map(handler))}),
        Hook::DiscoverVariables => {
            let schema = json!({"openAPIV3Schema": {"type": "string", "default": "Welcome"}});
            json!({"variables": [{"name": "motd", "required": false, "schema": schema}]})
        }
        Hook::GeneratePatches => generate_patches(request),
        Hook::ValidateTopology if text(motd(request)).chars().count() > MAX_MOTD_CHARS => {
            json!({"status": "Failure", "message": format!("motd has more than {MAX_MOTD_CHARS} characters")})
        }
        Hook::ValidateTopology => json!({}),
        Hook::GenerateUpgradePlan => generate_upgrade_plan(request)?,
        Hook::CanUpdateMachine => {
            let files = &request["desired"]["bootstrapConfig"]["spec"]["files"];
            json!({"bootstrapConfigPatch": merge_patch(&json!({"spec": {"files": files}}))})
        }
        Hook::CanUpdateMachineSet => {
            let files = &request["desired"]["bootstrapConfigTemplate"]["spec"]["template"]["spec"]["files"];
            json!({"bootstrapConfigTemplatePatch": template_patch(files)})
        }
        // The sandbox's hosts have no file system. A real extension would start its work here, and reply with
        // `retryAfterSeconds` until the work is done.
        Hook::UpdateMachine => json!({}),
        _ if request["cluster"]["metadata"]["annotations"][BLOCK] == name => {
            json!({"retryAfterSeconds": 2, "message": format!("the Cluster has the annotation {BLOCK}")})
        }
        _ => json!({}),
    };
    reply["apiVersion"] = API_VERSION.into();
    reply["kind"] = format!("{hook}Response").into();
    if reply["status"].is_null() {
        reply["status"] = "Success".into();
    }
    Some(reply)
}

/// The handler of GeneratePatches is named `generate-patches`, and so on.
fn handler(hook: Hook) -> Value {
    let mut name = String::new();
    for letter in hook.to_string().chars() {
        if letter.is_ascii_uppercase() && !name.is_empty() {
            name.push('-');
        }
        name.push(letter.to_ascii_lowercase());
    }
    json!({"name": name, "requestHook": {"apiVersion": API_VERSION, "hook": hook.to_string()}})
}

/// `holder` is a request, or one of its items.
fn motd(holder: &Value) -> &Value {
    items(&holder["variables"])
        .find(|variable| variable["name"] == "motd")
        .map_or(&Value::Null, |it| &it["value"])
}

fn generate_patches(request: &Value) -> Value {
    let mut patches: Vec<Value> = Vec::new();
    for item in items(&request["items"]) {
        if item["holderReference"]["fieldPath"] != "spec.template.spec.bootstrap.configRef" {
            continue;
        }
        // An item has the variable only if its group overrides the Cluster's value.
        let content = if motd(item).is_null() { motd(request) } else { motd(item) };
        let others = items(&item["object"]["spec"]["template"]["spec"]["files"]).cloned();
        let mut patch =
            template_patch(&others.chain([json!({"path": "/etc/motd", "content": content})]).collect());
        patch["uid"] = item["uid"].clone();
        patches.push(patch);
    }
    json!({"items": patches})
}

/// The control plane goes through the first release of each minor version. The workers' steps are left to the manager.
fn generate_upgrade_plan(request: &Value) -> Option<Value> {
    let [from, to] =
        ["fromControlPlaneKubernetesVersion", "toKubernetesVersion"].map(|field| text(&request[field]));
    let minors = version::parse(from)?.minor + 1..version::parse(to)?.minor;
    let steps = minors.map(|minor| format!("v1.{minor}.0")).chain((from != to).then(|| to.to_owned()));
    Some(json!({"controlPlaneUpgrades": Vec::from_iter(steps.map(|version| json!({"version": version})))}))
}

fn template_patch(files: &Value) -> Value {
    merge_patch(&json!({"spec": {"template": {"spec": {"files": files}}}}))
}

fn merge_patch(patch: &Value) -> Value {
    json!({"patchType": "JSONMergePatch", "patch": BASE64_STANDARD.encode(patch.to_string())})
}
