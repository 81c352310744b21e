//! Constraints that many fields share, for `#[schemars(transform = ...)]`.

use schemars::Schema;
use serde_json::{Value, json};

const DNS_LABEL: &str = "[a-z0-9]([-a-z0-9]*[a-z0-9])?";
const NAME_PART: &str = "([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]";
/// A marker that is taken out again before the schema is used.
pub(super) const NO_LIST_TYPE: &str = "x-capstan-no-list-type";

/// Has server-side apply merge a list as a map with these keys.
pub fn list_map_keys(keys: &'static [&'static str]) -> impl Fn(&mut Schema) {
    move |schema| {
        set(schema, "x-kubernetes-list-type", "map");
        set(schema, "x-kubernetes-list-map-keys", keys);
    }
}

/// For the few lists to which Cluster API gives no `x-kubernetes-list-type`.
pub fn no_list_type(schema: &mut Schema) {
    set(schema, NO_LIST_TYPE, true);
}

pub fn cel_rule(rule: impl AsRef<str>, message: impl AsRef<str>) -> impl Fn(&mut Schema) {
    move |schema| {
        set(
            schema,
            "x-kubernetes-validations",
            json!([{"rule": rule.as_ref(), "message": message.as_ref()}]),
        );
    }
}

/// An object's name, or an API group.
pub fn dns_subdomain(schema: &mut Schema) {
    constrain_text(schema, 253, &format!("^{}$", subdomain_pattern()));
}

/// A name that also has to fit into a label's value.
pub fn short_dns_subdomain(schema: &mut Schema) {
    constrain_text(schema, 63, &format!("^{}$", subdomain_pattern()));
}

pub fn dns_label(schema: &mut Schema) {
    constrain_text(schema, 63, &format!("^{DNS_LABEL}$"));
}

pub fn kind_name(schema: &mut Schema) {
    constrain_text(schema, 63, "^[a-zA-Z]([-a-zA-Z0-9]*[a-zA-Z0-9])?$");
}

pub fn group_and_version(schema: &mut Schema) {
    constrain_text(schema, 317, &format!(r"^{}\/[a-z]([-a-z0-9]*[a-z0-9])?$", subdomain_pattern()));
}

pub fn condition_type(schema: &mut Schema) {
    constrain_text(schema, 316, &condition_type_pattern());
}

pub fn label_key(schema: &mut Schema) {
    constrain_text(schema, 317, &format!(r"^({}\/)?{NAME_PART}$", subdomain_pattern()));
}

pub fn label_value(schema: &mut Schema) {
    constrain_text(schema, 63, &format!("^({NAME_PART})?$"));
}

pub(crate) fn condition_type_pattern() -> String {
    format!("^({}/)?({NAME_PART})$", subdomain_pattern())
}

fn subdomain_pattern() -> String {
    format!(r"{DNS_LABEL}(\.{DNS_LABEL})*")
}

fn constrain_text(schema: &mut Schema, max_length: u32, pattern: &str) {
    set(schema, "minLength", 1);
    set(schema, "maxLength", max_length);
    set(schema, "pattern", pattern);
}

fn set(schema: &mut Schema, keyword: &str, value: impl Into<Value>) {
    schema.insert(keyword.to_owned(), value.into());
}
