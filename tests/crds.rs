//! The generated CustomResourceDefinitions.

use std::process::Command;

use serde_json::Value;

/// The path and schema of every field below `schema`.
fn fields<'a>(path: &str, schema: &'a Value) -> Vec<(String, &'a Value)> {
    let mut found = schema.get("items").map(|item| fields(path, item)).unwrap_or_default();
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}.{name}");
        found.extend(fields(&path, field));
        found.push((path, field));
    }
    found
}

#[test]
fn every_field_has_a_description_that_helm_leaves_alone() {
    let mut undescribed = Vec::new();
    for crd in capstan::api::crds() {
        let kind = crd["spec"]["names"]["kind"].as_str().unwrap();
        let root = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        for (path, field) in fields(kind, root).into_iter().chain([(kind.to_owned(), root)]) {
            match field["description"].as_str() {
                Some(text) => assert!(!text.contains("{{"), "{path} looks like a Helm template"),
                None if path == format!("{kind}.metadata") => {}
                None => undescribed.push(path),
            }
        }
    }
    assert!(undescribed.is_empty(), "no description: {undescribed:#?}");
}

#[test]
fn the_printed_yaml_reads_back_as_the_definitions() {
    let output = Command::new(env!("CARGO_BIN_EXE_capstan")).arg("crds").output().unwrap();
    assert!(output.status.success());
    let printed: Vec<Value> = serde_saphyr::from_multiple(str::from_utf8(&output.stdout).unwrap()).unwrap();
    assert!(printed == capstan::api::crds());
}
