//! Simulates the parts of `kubectl apply --server-side` that a dry run cannot show.

use std::sync::LazyLock;

use capstan_api::Kind;
use serde_json::{Value, json};

use super::diff::LAST_APPLIED;

/// The schema of the kind's current version. It is null for a provider's kind, all of whose lists then count as atomic.
pub(super) fn schema_of(kind: &Kind) -> &'static Value {
    static CRDS: LazyLock<Vec<Value>> = LazyLock::new(capstan_api::current_crds);
    let crd = CRDS
        .iter()
        .find(|crd| crd["spec"]["group"] == *kind.group && crd["spec"]["names"]["kind"] == *kind.name);
    crd.map_or(&Value::Null, |crd| &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"])
}

/// The object that the API server passes to its webhooks when `manager` applies `manifest`. A dry run shows only the
/// object after the webhooks, and nothing if they deny it.
pub(super) fn applied(live: &Value, manifest: &Value, manager: &str, schema: &Value) -> Value {
    let mut object = live.clone();
    merge(&mut object, manifest, schema);
    let is_own = |entry: &Value| entry["manager"] == manager && entry["operation"] == "Apply";
    remove_dropped(&object, manifest, |entry| is_own(entry) || is_client_side(entry))
}

/// The object after kubectl's migration from client-side apply. After a server-side apply, kubectl takes ownership of
/// the fields that client-side applies had set, and applies again. That removes those of the fields that the manifest
/// no longer has.
pub(super) fn after_migration(applied: &Value, manifest: &Value) -> Value {
    remove_dropped(applied, manifest, is_client_side)
}

/// Whether a `managedFields` entry comes from a client-side `kubectl apply`.
fn is_client_side(entry: &Value) -> bool {
    let annotations = &entry["fieldsV1"]["f:metadata"]["f:annotations"];
    entry["operation"] == "Update" && !annotations[format!("f:{LAST_APPLIED}")].is_null()
}

fn merge(live: &mut Value, manifest: &Value, schema: &Value) {
    let keys = schema["x-kubernetes-list-map-keys"].as_array();
    match (live, manifest, keys) {
        (Value::Object(fields), Value::Object(given), _) if schema["x-kubernetes-map-type"] != "atomic" => {
            for (name, value) in given {
                merge(fields.entry(name).or_insert(Value::Null), value, &schema["properties"][name]);
            }
            fields.retain(|_, value| !value.is_null());
        }
        (Value::Array(items), Value::Array(given), Some(keys)) => {
            for new in given {
                let is_same = |item: &&mut Value| {
                    keys.iter().filter_map(Value::as_str).all(|key| item[key] == new[key])
                };
                match items.iter_mut().find(is_same) {
                    Some(item) => merge(item, new, &schema["items"]),
                    None => items.push(new.clone()),
                }
            }
            order_as(given, items, keys);
        }
        (live, ..) => live.clone_from(manifest),
    }
}

/// Sorts the items that the manifest declares into the manifest's order. The other items keep their positions.
fn order_as(given: &[Value], items: &mut [Value], keys: &[Value]) {
    let rank = |item: &Value| {
        given.iter().position(|new| keys.iter().filter_map(Value::as_str).all(|key| item[key] == new[key]))
    };
    let mut declared: Vec<Value> = items.iter().filter(|item| rank(item).is_some()).cloned().collect();
    declared.sort_by_key(rank);
    for (place, item) in items.iter_mut().filter(|item| rank(item).is_some()).zip(declared) {
        *place = item;
    }
}

/// Removes the fields that the applier's `managedFields` entries own, unless the manifest declares them or another
/// entry owns them too.
fn remove_dropped(object: &Value, manifest: &Value, is_appliers: impl Fn(&Value) -> bool) -> Value {
    let entries = object["metadata"]["managedFields"].as_array().into_iter().flatten();
    let (own, others): (Vec<&Value>, Vec<&Value>) = entries.partition(|entry| is_appliers(entry));
    let others: Vec<&Value> = others.into_iter().map(|entry| &entry["fieldsV1"]).collect();
    let mut result = object.clone();
    for entry in own {
        prune(&mut result, &entry["fieldsV1"], &others, manifest);
    }
    result
}

/// Does the work of [`remove_dropped`] for one value. `owned` and `others` are in the `fieldsV1` format, where `f:`
/// names a field, `k:` a list item by its keys, and `v:` a list item by its value.
fn prune(value: &mut Value, owned: &Value, others: &[&Value], manifest: &Value) {
    for (step, below) in owned.as_object().into_iter().flatten() {
        let others: Vec<&Value> = others.iter().filter_map(|set| set.get(step)).collect();
        match (&mut *value, step.split_once(':')) {
            (Value::Object(fields), Some(("f", name))) => {
                if manifest.get(name).is_none() && others.is_empty() {
                    fields.remove(name);
                } else if let Some(field) = fields.get_mut(name) {
                    prune(field, below, &others, &manifest[name]);
                }
            }
            (Value::Array(items), Some(("k", keys))) => {
                let Ok(Value::Object(keys)) = serde_json::from_str(keys) else { continue };
                let has_keys = |item: &Value| keys.iter().all(|(name, key)| item[name] == *key);
                let declared = manifest.as_array().into_iter().flatten().find(|item| has_keys(item));
                // Another manager keeps an item only if it owns the item itself, and not just one of its fields.
                let is_shared = others.iter().any(|set| set.get(".").is_some() || **set == json!({}));
                if declared.is_none() && !is_shared {
                    items.retain(|item| !has_keys(item));
                } else if let Some(item) = items.iter_mut().find(|item| has_keys(item)) {
                    prune(item, below, &others, declared.unwrap_or(&Value::Null));
                }
            }
            (Value::Array(items), Some(("v", member))) if others.is_empty() => {
                let member: Value = serde_json::from_str(member).unwrap_or_default();
                if !manifest.as_array().is_some_and(|declared| declared.contains(&member)) {
                    items.retain(|item| *item != member);
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_apply_removes_only_what_its_manager_alone_has_declared() {
        let item = |name: &str| format!(r#"k:{{"name":"{name}"}}"#);
        let whole = json!({".": {}, "f:name": {}, "f:value": {}});
        let own = json!({item("dropped"): whole, item("shared"): whole, item("kept"): {".": {}, "f:value": {"f:old": {}}}});
        let entries = json!([
            {"manager": "us", "operation": "Apply", "fieldsV1": {"f:list": own}},
            {"manager": "other", "operation": "Update", "fieldsV1": {"f:list": {item("shared"): whole}}},
        ]);
        let [dropped, shared, unowned] =
            ["dropped", "shared", "unowned"].map(|name| json!({"name": name, "value": 1}));
        let kept = json!({"name": "kept", "value": {"old": 1, "default": 1}});
        let live = json!({"metadata": {"managedFields": entries}, "list": [dropped, kept, shared, unowned]});
        let manifest = json!({"list": [{"name": "new"}, {"name": "kept", "value": {"new": 1}}]});
        let schema = json!({"properties": {"list": {"x-kubernetes-list-map-keys": ["name"]}}});
        assert_eq!(
            applied(&live, &manifest, "us", &schema)["list"],
            json!([{"name": "new"}, shared, unowned, {"name": "kept", "value": {"new": 1, "default": 1}}])
        );
    }
}
