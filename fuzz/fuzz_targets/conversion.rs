//! Any object converts or gives an error, and none fails on its way to an old version, which would fail a list.
//!
//! Random text is hardly ever an object, so the input picks a kind, and then fields of its schemas and values for them.
#![no_main]

use std::sync::LazyLock;

use capstan_api::conversion;
use serde_json::{Value, json};

struct Kind {
    name: Value,
    /// The current one is first.
    api_versions: Vec<String>,
    /// Of every version. `0` stands for a list's item.
    paths: Vec<Vec<String>>,
}

static KINDS: LazyLock<Vec<Kind>> = LazyLock::new(|| {
    let mut kinds = Vec::new();
    for crd in capstan_api::crds() {
        let spec = &crd["spec"];
        let mut versions = spec["versions"].as_array().unwrap().clone();
        versions.sort_by_key(|version| version["storage"] != true);
        let mut kind =
            Kind { name: spec["names"]["kind"].clone(), api_versions: Vec::new(), paths: Vec::new() };
        for version in &versions {
            let (group, name) = (spec["group"].as_str().unwrap(), version["name"].as_str().unwrap());
            kind.api_versions.push(format!("{group}/{name}"));
            for part in ["spec", "status"] {
                let schema = &version["schema"]["openAPIV3Schema"]["properties"][part];
                collect_paths(schema, vec![part.to_owned()], &mut kind.paths);
            }
        }
        if versions.len() > 1 {
            kinds.push(kind);
        }
    }
    kinds
});

fn collect_paths(schema: &Value, path: Vec<String>, paths: &mut Vec<Vec<String>>) {
    let fields = schema["properties"].as_object().into_iter().flatten().map(|(name, it)| (name.as_str(), it));
    let others = [("0", &schema["items"]), ("key", &schema["additionalProperties"])];
    for (name, inner) in fields.chain(others).filter(|(_, inner)| inner.is_object()) {
        collect_paths(inner, [&path[..], &[name.to_owned()]].concat(), paths);
    }
    paths.push(path);
}

fn set(object: &mut Value, path: &[String], value: Value) {
    let Some((name, rest)) = path.split_first() else { return *object = value };
    if name == "0" {
        if object.as_array().is_none_or(Vec::is_empty) {
            *object = json!([null]);
        }
        set(&mut object[0], rest, value);
    } else {
        if !object.is_object() {
            *object = json!({});
        }
        set(&mut object[name], rest, value);
    }
}

/// Applies the edits, each of which is two bytes for a path and then its value: JSON if it parses, or else text.
fn edit<'a>(object: &mut Value, kind: &Kind, edits: impl Iterator<Item = &'a [u8]>) {
    for edit in edits {
        let Some((position, text)) = edit.split_first_chunk() else { continue };
        let value = match text {
            [choice] => json!([
                null,
                true,
                false,
                0,
                -1,
                i64::MIN,
                u64::MAX,
                0.5,
                "",
                "a/b",
                "1h1s",
                [],
                {},
                [{}, {}]
            ])[usize::from(*choice) % 14]
                .take(),
            _ => serde_json::from_slice(text).unwrap_or_else(|_| String::from_utf8_lossy(text).into()),
        };
        set(object, &kind.paths[usize::from(u16::from_le_bytes(*position)) % kind.paths.len()], value);
    }
}

fn convert(object: &Value, api_version: &str) -> Result<Value, String> {
    let json = conversion::convert_json(&object.to_string(), api_version, &|_, _| "v1".to_owned())?;
    Ok(serde_json::from_str(&json).unwrap_or_default())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, rest)) = input.split_first() else { return };
    let kind = &KINDS[usize::from(*choice) % KINDS.len()];
    let edits = || rest.split(|byte| *byte == b'\n');
    let current = &kind.api_versions[0];
    let mut object = json!({"apiVersion": current, "kind": kind.name, "metadata": {"namespace": "a"}});
    edit(&mut object, kind, edits().step_by(2));
    for old in &kind.api_versions[1..] {
        // An old client reads the object, edits it, and writes it back.
        let mut lowered = convert(&object, old).unwrap();
        edit(&mut lowered, kind, edits().skip(1).step_by(2));
        if let Ok(raised) = convert(&lowered, current) {
            convert(&raised, old).unwrap();
        }
    }
});
