//! Declares a kind once, and gets both its Rust type and its CustomResourceDefinition.
//!
//! ```text
//! object! {
//!     /// A doc comment is what `kubectl explain` shows.
//!     pub struct Widget {
//!         metadata: ObjectMeta,
//!         required spec: WidgetSpec,
//!         /// A `status` field brings the status subresource with it.
//!         status: WidgetStatus,
//!     }
//!
//!     /// A field with no comment of its own takes its type's.
//!     pub struct WidgetSpec [non_empty] {
//!         /// A required field is always sent. Any other is left out while it equals its `Default`.
//!         required cluster_name: String [len(1, 63)],
//!         /// The JSON name is the camel case of the Rust name, unless it is given.
//!         provider_id as "providerID": Option<String> [len(1, 512)],
//!         /// The brackets hold calls to methods of `Schema`.
//!         zones: Vec<String> [items(1, 100), each(|zone| zone.len(1, 256))],
//!         // Takes in another struct's fields.
//!         ..timeouts: MachineDeletion,
//!     }
//! }
//!
//! choice! {
//!     /// A string from a fixed list.
//!     pub enum Format { CloudConfig = "cloud-config", Ignition = "ignition" }
//! }
//!
//! resource!(Widget, group::CORE, "v1beta2", "widgets");
//! Crd::of::<Widget>("cluster-api").short_name("wi").age_column().build()
//! ```
//!
//! An optional struct is a plain value when its schema is `non_empty`, and an `Option` when it has required fields.
//! After changing a type, run `cargo run -- crds --dir crds`.
//!
//! The schemas must equal upstream's keyword for keyword, and be structural. A JSON Schema generator gives neither:
//! it adds null types, defaults and `oneOf`, which would all have to be taken out again.

mod crd;
mod kubernetes;
mod macros;

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value, json};

pub use crd::Crd;
pub(crate) use macros::{choice, object};

const DNS_LABEL: &str = "[a-z0-9]([-a-z0-9]*[a-z0-9])?";
const NAME_PART: &str = "([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]";

fn dns_subdomain() -> String {
    format!(r"{DNS_LABEL}(\.{DNS_LABEL})*")
}

/// A type that can be a field of a custom resource.
pub trait HasSchema {
    fn schema() -> Schema;
}

/// One node of an OpenAPI schema.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Schema {
    #[serde(flatten)]
    keywords: Map<String, Value>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    properties: BTreeMap<String, Schema>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    required: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    items: Option<Box<Schema>>,
}

impl Schema {
    pub fn of_type(r#type: &str) -> Self {
        Self::default().with("type", r#type)
    }

    /// Sets a keyword that has no method of its own.
    pub fn with(mut self, keyword: &str, value: impl Into<Value>) -> Self {
        self.keywords.insert(keyword.to_owned(), value.into());
        self
    }

    pub fn without(mut self, keyword: &str) -> Self {
        self.keywords.remove(keyword);
        self
    }

    /// Takes the lines of a doc comment. With none, the description stays as it is.
    pub fn describe(self, lines: &[&str]) -> Self {
        let words: Vec<&str> = lines.iter().flat_map(|line| line.split_whitespace()).collect();
        if words.is_empty() { self } else { self.with("description", words.join(" ")) }
    }

    pub fn optional(mut self, name: &str, field: Schema) -> Self {
        self.properties.insert(name.to_owned(), field);
        self
    }

    pub fn required(mut self, name: &str, field: Schema) -> Self {
        self.required.push(name.to_owned());
        self.required.sort();
        self.optional(name, field)
    }

    /// Constrains a field of a struct that is also used without that constraint.
    pub fn within(mut self, name: &str, constrain: impl FnOnce(Schema) -> Schema) -> Self {
        let field = self.properties.remove(name).map(constrain);
        self.properties.extend(field.map(|field| (name.to_owned(), field)));
        self
    }

    /// Leaves out an optional field of such a struct.
    pub fn lacking(mut self, name: &str) -> Self {
        self.properties.remove(name);
        self
    }

    fn flatten(mut self, other: Schema) -> Self {
        self.properties.extend(other.properties);
        self.required.extend(other.required);
        self.required.sort();
        self
    }

    /// Refuses `{}`.
    pub fn non_empty(self) -> Self {
        self.with("minProperties", 1)
    }

    /// Server-side apply replaces the object whole.
    pub fn atomic(self) -> Self {
        self.with("x-kubernetes-map-type", "atomic")
    }

    pub fn defaults_to(self, value: impl Into<Value>) -> Self {
        self.with("default", value)
    }

    /// Adds a CEL rule.
    pub fn rule(mut self, rule: &str, message: &str) -> Self {
        if let Value::Array(rules) = self.keywords.entry("x-kubernetes-validations").or_insert(json!([])) {
            rules.push(json!({ "rule": rule, "message": message }));
        }
        self
    }

    pub fn min(self, min: i64) -> Self {
        self.with("minimum", min)
    }

    pub fn range(self, min: i64, max: i64) -> Self {
        self.min(min).with("maximum", max)
    }

    pub fn min_len(self, min: u32) -> Self {
        self.with("minLength", min)
    }

    pub fn max_len(self, max: u32) -> Self {
        self.with("maxLength", max)
    }

    pub fn len(self, min: u32, max: u32) -> Self {
        self.min_len(min).max_len(max)
    }

    pub fn pattern(self, pattern: &str) -> Self {
        self.with("pattern", pattern)
    }

    pub fn one_of(self, values: &[&str]) -> Self {
        self.with("enum", values)
    }

    pub fn max_items(self, max: u32) -> Self {
        self.with("maxItems", max)
    }

    pub fn items(self, min: u32, max: u32) -> Self {
        self.with("minItems", min).max_items(max)
    }

    /// Makes a list a map under these keys. Lists are otherwise atomic.
    pub fn keyed(self, keys: &[&str]) -> Self {
        self.with("x-kubernetes-list-type", "map").with("x-kubernetes-list-map-keys", keys)
    }

    /// Constrains the items of a list.
    pub fn each(mut self, constrain: impl FnOnce(Schema) -> Schema) -> Self {
        self.items = self.items.map(|item| Box::new(constrain(*item)));
        self
    }

    /// An object's name, or an API group.
    pub fn dns_subdomain(self) -> Self {
        self.len(1, 253).pattern(&format!("^{}$", dns_subdomain()))
    }

    pub fn dns_label(self) -> Self {
        self.len(1, 63).pattern(&format!("^{DNS_LABEL}$"))
    }

    pub fn kind_name(self) -> Self {
        self.len(1, 63).pattern("^[a-zA-Z]([-a-zA-Z0-9]*[a-zA-Z0-9])?$")
    }

    pub fn group_and_version(self) -> Self {
        self.len(1, 317).pattern(&format!(r"^{}\/[a-z]([-a-z0-9]*[a-z0-9])?$", dns_subdomain()))
    }

    pub fn condition_type(self) -> Self {
        self.len(1, 316).pattern(&format!("^({}/)?({NAME_PART})$", dns_subdomain()))
    }

    pub fn label_key(self) -> Self {
        self.len(1, 317).pattern(&format!(r"^({}\/)?{NAME_PART}$", dns_subdomain()))
    }

    pub fn label_value(self) -> Self {
        self.len(1, 63).pattern(&format!("^({NAME_PART})?$"))
    }
}

impl HasSchema for String {
    fn schema() -> Schema {
        Schema::of_type("string")
    }
}

impl HasSchema for bool {
    fn schema() -> Schema {
        Schema::of_type("boolean")
    }
}

impl HasSchema for i32 {
    fn schema() -> Schema {
        Schema::of_type("integer").with("format", "int32")
    }
}

impl HasSchema for i64 {
    fn schema() -> Schema {
        Schema::of_type("integer").with("format", "int64")
    }
}

/// Any JSON value.
impl HasSchema for Value {
    fn schema() -> Schema {
        Schema::default().with("x-kubernetes-preserve-unknown-fields", true)
    }
}

/// Any JSON object.
impl HasSchema for Map<String, Value> {
    fn schema() -> Schema {
        Value::schema().with("type", "object")
    }
}

impl<T: HasSchema> HasSchema for Option<T> {
    fn schema() -> Schema {
        T::schema()
    }
}

impl<T: HasSchema> HasSchema for Vec<T> {
    fn schema() -> Schema {
        let list = Schema::of_type("array").with("x-kubernetes-list-type", "atomic");
        Schema { items: Some(Box::new(T::schema())), ..list }
    }
}

impl<T: HasSchema> HasSchema for BTreeMap<String, T> {
    fn schema() -> Schema {
        Schema::of_type("object").with("additionalProperties", json!(T::schema()))
    }
}

/// How `object!` adds a field to its struct's schema.
pub(crate) enum Presence {
    Required,
    Optional,
    Flattened,
}

impl Presence {
    pub(crate) fn add(self, object: Schema, rust_name: &str, json_name: &[&str], field: Schema) -> Schema {
        let name = json_name.first().map_or_else(|| camel_case(rust_name), |name| (*name).to_owned());
        match self {
            Self::Required => object.required(&name, field),
            Self::Optional => object.optional(&name, field),
            Self::Flattened => object.flatten(field),
        }
    }
}

fn camel_case(rust_name: &str) -> String {
    let mut words = rust_name.trim_start_matches("r#").split('_');
    let mut name = words.next().unwrap_or_default().to_owned();
    for word in words {
        let mut letters = word.chars();
        name.extend(letters.next().map(|first| first.to_ascii_uppercase()));
        name.extend(letters);
    }
    name
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::api::{Machine, MachinePhase};

    #[test]
    fn empty_fields_are_left_out_unless_required() {
        let reference = json!({ "apiGroup": "", "kind": "", "name": "" });
        let spec = json!({ "clusterName": "", "bootstrap": {}, "infrastructureRef": reference });
        assert_eq!(json!(Machine::default()), json!({ "spec": spec }));
    }

    #[test]
    fn a_value_from_a_newer_schema_survives_a_round_trip() {
        let status = json!({ "phase": "Hibernating" });
        let machine: Machine = serde_json::from_value(json!({ "status": status })).unwrap();
        assert_eq!(machine.status.phase, Some(MachinePhase::Other("Hibernating".into())));
        assert_eq!(json!(machine.status), status);
    }
}
