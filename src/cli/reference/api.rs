//! The reference pages for the API, from the schemas of the CustomResourceDefinitions.

use std::collections::HashMap;

use serde_json::Value;

use super::cell;

/// The file name and the text of the index and of each kind's page.
pub(super) fn pages() -> Vec<(String, String)> {
    let mut index = "# API\n\nThese are the current versions of the kinds that Capstan serves. `kubectl explain` shows the same \
        descriptions.\n[Old API versions](../old-versions.md) covers the others.\n\n| Kind | API version |\n|---|---|\n"
        .to_owned();
    let mut pages: Vec<(String, String)> = Vec::new();
    let mut crds = capstan_api::current_crds();
    crds.sort_by_key(|crd| text(&crd["spec"]["names"]["kind"]).to_owned());
    let mut writer = Writer::default();
    for crd in &crds {
        let (kind, version) = (text(&crd["spec"]["names"]["kind"]), &crd["spec"]["versions"][0]);
        let api_version = format!("{}/{}", text(&crd["spec"]["group"]), text(&version["name"]));
        let schema = &version["schema"]["openAPIV3Schema"];
        index += &format!("| [{kind}]({}) | `{api_version}` |\n", file_name(kind));
        let mut page =
            format!("# {kind}\n\n`apiVersion: {api_version}`\n\n{}\n", cell(text(&schema["description"])));
        for part in ["spec", "status"].into_iter().filter(|part| schema["properties"][part].is_object()) {
            page += &format!("\n## {part}\n\n| Field | Type | Meaning |\n|---|---|---|\n");
            writer.add_fields(&mut page, kind, part, &schema["properties"][part]);
        }
        pages.push((format!("api/{}", file_name(kind)), page));
    }
    pages.push(("api/index.md".to_owned(), index));
    pages
}

fn file_name(kind: &str) -> String {
    format!("{}.md", kind.to_lowercase())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[derive(Default)]
struct Writer {
    /// For each set of fields that has been listed, a link to that place. Many types are used more than once.
    listed: HashMap<String, String>,
}

impl Writer {
    fn add_fields(&mut self, page: &mut String, kind: &str, path: &str, object: &Value) {
        /// Repeating fewer rows than this is easier to read than a link.
        const MIN_SHARED_FIELDS: usize = 4;
        for (name, field) in object["properties"].as_object().into_iter().flatten() {
            let is_required =
                object["required"].as_array().is_some_and(|all| all.iter().any(|it| it == name));
            let (path, inner) = match &field["items"] {
                Value::Null => (format!("{path}.{name}"), field),
                item => (format!("{path}.{name}[]"), item),
            };
            let mut meaning = meaning(field, inner, is_required);
            let fields = inner["properties"].to_string();
            let earlier = self.listed.get(&fields).cloned();
            if let Some(link) = &earlier {
                meaning += &format!(" It has the fields of {link}.");
            } else if fields.matches("\"type\"").count() >= MIN_SHARED_FIELDS {
                self.listed.insert(fields, format!("[{kind}]({}) `{path}`", file_name(kind)));
            }
            *page += &format!("| `{path}` | {} | {} |\n", type_name(field), meaning.trim());
            if earlier.is_none() {
                self.add_fields(page, kind, &path, inner);
            }
        }
    }
}

/// `inner` is the schema of a list's items, or else the same as `field`.
fn meaning(field: &Value, inner: &Value, is_required: bool) -> String {
    let mut meaning = cell(text(&field["description"]));
    if let Some(choices) = inner["enum"].as_array() {
        let choices = Vec::from_iter(choices.iter().map(|choice| format!("`{choice}`")));
        meaning += &format!(" The choices are {}.", choices.join(", "));
    }
    if !field["default"].is_null() {
        meaning += &format!(" The default is `{}`.", field["default"]);
    }
    if is_required { meaning + " Required." } else { meaning }
}

fn type_name(schema: &Value) -> String {
    match text(&schema["type"]) {
        "array" => format!("list of {}", type_name(&schema["items"])),
        "object" if schema["additionalProperties"].is_object() => {
            format!("map of {}", type_name(&schema["additionalProperties"]))
        }
        "" if schema["x-kubernetes-int-or-string"] == true => "integer or string".to_owned(),
        "" => "any".to_owned(),
        "string" if schema["format"] == "date-time" => "time".to_owned(),
        other => other.to_owned(),
    }
}
