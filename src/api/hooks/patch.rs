//! A patch in an extension's reply.

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_limits::weight;
use json_patch::PatchOperation;
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Patch {
    pub patch_type: Option<String>,
    /// JSON, in base64.
    pub patch: Option<String>,
}

impl Patch {
    /// No error quotes a value, because values may be secret. After an error, `document` is partly patched.
    pub fn apply_to(&self, document: &mut Value) -> Result<(), String> {
        let Some(encoded) = self.patch.as_deref().filter(|text| !text.is_empty()) else { return Ok(()) };
        let text = BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let text = text.ok_or("it is not JSON in base64")?;
        let size = weight::of_value(document) + weight::of_json(&text);
        check_size(size)?;
        match self.patch_type.as_deref() {
            Some("JSONPatch") => {
                let operations: Option<Vec<PatchOperation>> =
                    serde_json::from_str(&text).map_err(|_| "it is not a JSON patch")?;
                apply_operations(operations.unwrap_or_default(), size, document)
            }
            Some("JSONMergePatch") => {
                let patch: Value = serde_json::from_str(&text).map_err(|_| "it is not JSON")?;
                if !patch.is_object() {
                    return Err("it is not a JSON object".to_owned());
                }
                json_patch::merge(document, &patch);
                Ok(())
            }
            _ => Err("its patchType is neither JSONPatch nor JSONMergePatch".to_owned()),
        }
    }
}

/// `size` is an estimate of the document's memory once every value in the operations has been added.
fn apply_operations(
    operations: Vec<PatchOperation>,
    mut size: usize,
    document: &mut Value,
) -> Result<(), String> {
    for operation in operations {
        // Each copy can double the document.
        if let PatchOperation::Copy(copy) = &operation {
            size += document.pointer(copy.from.as_str()).map_or(0, weight::of_value);
            check_size(size)?;
        }
        capstan_limits::spend(1)?;
        json_patch::patch_unsafe(document, &[operation])
            .map_err(|error| format!("at {}: {}", error.path, error.kind))?;
    }
    if document.is_object() { Ok(()) } else { Err("the result is not an object".to_owned()) }
}

fn check_size(size: usize) -> Result<(), String> {
    if size > weight::MAX_SPEC_BYTES {
        return Err(format!("the result {}", weight::excess(size, weight::MAX_SPEC_BYTES)));
    }
    Ok(capstan_limits::spend_on_copy(size)?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn applied(patch_type: &str, patch: &Value) -> Result<Value, String> {
        let patch = Patch {
            patch_type: Some(patch_type.into()),
            patch: Some(BASE64_STANDARD.encode(patch.to_string())),
        };
        let mut document = json!({"spec": {"a": 1}});
        patch.apply_to(&mut document).map(|()| document)
    }

    #[test]
    fn both_types_apply_and_a_bad_patch_is_refused_without_its_values() {
        let add = |path: &str| json!([{"op": "add", "path": path, "value": "hunter2"}]);
        assert_eq!(applied("JSONPatch", &add("/spec/b")), Ok(json!({"spec": {"a": 1, "b": "hunter2"}})));
        assert_eq!(applied("JSONPatch", &Value::Null), Ok(json!({"spec": {"a": 1}})));
        assert_eq!(applied("JSONMergePatch", &json!({"spec": {"a": null}})), Ok(json!({"spec": {}})));
        let doubling =
            (0..64).map(|index| json!({"op": "copy", "from": "/spec", "path": format!("/spec/{index}")}));
        for (patch_type, patch, problem) in [
            ("JSONPatch", add("/spec/b/c"), "at /spec/b/c"),
            ("JSONPatch", add(""), "not an object"),
            ("JSONPatch", json!({"a": "hunter2"}), "not a JSON patch"),
            ("JSONPatch", doubling.collect(), "the result"),
            ("JSONMergePatch", json!("hunter2"), "not a JSON object"),
            ("Strategic", json!({}), "patchType"),
        ] {
            let error = applied(patch_type, &patch).unwrap_err();
            assert!(error.contains(problem) && !error.contains("hunter2"), "{error}");
        }
    }
}
