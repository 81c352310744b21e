//! Tests of parsing a Secret or a ConfigMap, and of what messages may quote from it.

use capstan_runtime::ApiError;

use super::*;
use crate::resource_set::applier::{ApplyError, explain};

fn objects(payload: &Contents) -> Vec<Value> {
    let manifests = payload.manifests.as_ref().map_err(PayloadError::to_string).unwrap();
    manifests.iter().map(|manifest| serde_json::from_str(&manifest.json).unwrap()).collect()
}

fn read(text: &str) -> Vec<Value> {
    objects(&config_map("a", json!({"a": text})))
}

#[test]
fn the_digest_is_that_of_the_values_in_order_of_key() {
    // `printf abc | sha256sum`
    let expected = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(config_map("a", json!({"b": "c", "B": "a", "a": "b"})).hash.unwrap(), expected);
    assert_eq!(in_secret(secret::RESOURCE_SET_TYPE, "abc").hash.unwrap(), expected);
}

#[test]
fn the_way_a_file_was_saved_changes_nothing() {
    let second = "apiVersion: v1\nkind: Namespace\nmetadata:\n  name: b\n";
    let clean = format!("{MANIFEST}---\n{second}");
    let expected = read(&clean);
    assert_eq!(expected.len(), 2);
    let bare = json!([{"metadata": {"name": "a"}}, {"metadata": {"name": "b"}}]);
    for saved in [
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{MANIFEST}---\n\u{feff}{second}"),
        format!("---\n\n---\n# nothing\n--- # a note\n{clean}---\n"),
        format!("{clean}  uid: u\n  resourceVersion: '5'\n  creationTimestamp: null"),
        format!("\u{feff}\r\n{:#}", json!(expected)),
        format!("{}\n{}", expected[0], expected[1]),
        json!({"apiVersion": "v1", "kind": "List", "items": expected}).to_string(),
        format!(
            "apiVersion: v1\nkind: List\nitems:\n- {}\n- {}\n---\n{{kind: List, items: []}}",
            expected[0], expected[1]
        ),
        json!({"apiVersion": "v1", "kind": "NamespaceList", "items": bare}).to_string(),
    ] {
        assert_eq!(read(&saved), expected, "{saved:?}");
    }
    assert!(read("# nothing\n").is_empty());
    assert_eq!(read(&MANIFEST.replace("Namespace", "AllowList")).len(), 1);
}

#[test]
fn what_others_need_comes_first_and_the_rest_keeps_its_order() {
    let file = |kinds: &[&str]| {
        kinds.iter().map(|kind| MANIFEST.replace("Namespace", kind)).collect::<Vec<_>>().join("---\n")
    };
    let data = json!({
        "1": file(&["Widget", "Secret", "Deployment"]),
        "2": file(&["Role", "ServiceAccount", "CustomResourceDefinition", "Namespace"]),
    });
    let kinds: Vec<Value> = objects(&config_map("a", data)).iter().map(|it| it["kind"].clone()).collect();
    assert_eq!(
        kinds,
        ["Namespace", "CustomResourceDefinition", "ServiceAccount", "Secret", "Widget", "Deployment", "Role"]
    );
}

#[test]
fn a_flaw_is_named_by_its_place_and_never_quoted() {
    let aliases = format!("{MANIFEST}a: &a {}\nb: [{}]\n---\n", "x".repeat(1000), "*a,".repeat(900));
    for (text, expected) in [
        (
            format!("{MANIFEST}---\n{SECRET}: {SECRET}: {SECRET}"),
            "key a.yaml: line 5: invalid YAML at column",
        ),
        (
            format!("{MANIFEST}a: *{SECRET}"),
            "key a.yaml: line 4: invalid YAML at column 4: while parsing node, found unknown anchor",
        ),
        (format!("{MANIFEST}a: !!int {SECRET}"), "key a.yaml: line 4: a value does not fit its tag"),
        (format!("[{{\"{SECRET}\": "), "invalid YAML"),
        (SECRET.to_owned(), "key a.yaml: document 1 has no apiVersion"),
        (format!("{MANIFEST}---\n{{apiVersion: v1, kind: {SECRET}}}"), "document 2 has no metadata.name"),
        (MANIFEST.replace("v1", &format!("../{SECRET}")), "has an apiVersion that is not GROUP/VERSION"),
        (MANIFEST.replace("a}", "a, namespace: ..}"), "has a metadata.namespace that is not a DNS name"),
        (
            format!("{MANIFEST}---\n").repeat(2001),
            "document 2001 passes the limit of 2000 objects for one resource",
        ),
        (format!("{MANIFEST}a: [{}]", "{a: 1},".repeat(140_000)), "exceeds the limit of 16 MiB in memory"),
        (format!("[{}1]", r#"{"a":1},"#.repeat(100_000)), "in memory, and the limit is 16 MiB"),
        (format!("{{kind: AList, apiVersion: {}, items: [{{}}]}}", "a".repeat(1000)), "is too long"),
        (aliases.repeat(50), "document 10 passes the limit of 8 MiB for one resource"),
    ] {
        let error = in_secret(secret::RESOURCE_SET_TYPE, text).manifests.err().expect(expected).to_string();
        assert!(error.contains(expected) && !error.contains(SECRET), "{error}");
    }

    let binary = json!({"data": {"a": MANIFEST}, "binaryData": {"b.yaml": "//5hAA=="}});
    for (payload, expected) in [
        (in_secret(secret::RESOURCE_SET_TYPE, b"\xff\xfea\0"), "key a.yaml is not text: save it as UTF-8"),
        (Contents::in_config_map(&decode(binary)), "key b.yaml is binaryData: save it as UTF-8"),
        (config_map("a", Value::Null), "it has no data"),
    ] {
        assert_eq!(payload.manifests.err(), Some(PayloadError::Unreadable(expected.to_owned())));
    }
}

#[test]
fn a_refusal_is_repeated_only_if_it_cannot_quote_a_secret() {
    let refusal = ApplyError::Api(ApiError::refusal(422, &json!({"message": format!("bad\n{SECRET}")})));
    let withheld = "the cluster answered 422 Unprocessable Entity, in words that may quote a Secret";
    for (payload, expected) in [
        (config_map("a", json!({"a": MANIFEST})), format!("Namespace a: bad {SECRET}")),
        (
            config_map("a", json!({"a": MANIFEST.replace("Namespace", "Secret")})),
            format!("Secret a: {withheld}"),
        ),
        (in_secret(secret::RESOURCE_SET_TYPE, MANIFEST), format!("object 1 of key a.yaml: {withheld}")),
    ] {
        assert_eq!(explain(&payload.manifests.ok().unwrap()[0], &refusal), expected);
    }
}
