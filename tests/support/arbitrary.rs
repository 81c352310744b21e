//! Random objects that fit a CRD's schema.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

/// The API group of every reference.
pub const GROUP: &str = "test.cluster.x-k8s.io";

/// `version` is one of the CRD's. References are to `InfraMachine`, in `provider_version`.
pub fn object(crd: &Value, version: &Value, provider_version: &str, seed: u64) -> Value {
    let mut random = StdRng::seed_from_u64(seed);
    let density = *[0.3, 0.7, 1.0].choose(&mut random).unwrap();
    let mut object =
        Maker { random, density, provider_version }.value("", &version["schema"]["openAPIV3Schema"]);
    let group = crd["spec"]["group"].as_str().unwrap();
    object["apiVersion"] = format!("{group}/{}", version["name"].as_str().unwrap()).into();
    object["kind"] = crd["spec"]["names"]["kind"].clone();
    object["metadata"] = json!({"name": "a", "namespace": "default"});
    object
}

struct Maker<'a> {
    random: StdRng,
    /// The share of optional fields that are set.
    density: f64,
    provider_version: &'a str,
}

impl Maker<'_> {
    fn value(&mut self, name: &str, schema: &Value) -> Value {
        let least = |keyword: &str| schema[keyword].as_u64().unwrap_or_default();
        if let Some(choices) = schema["enum"].as_array() {
            return choices.choose(&mut self.random).unwrap().clone();
        }
        match schema["type"].as_str() {
            Some("string") => self.text(name, schema).into(),
            Some("boolean") => self.random.random::<bool>().into(),
            Some("integer") => self.random.random_range(least("minimum")..least("minimum") + 4).into(),
            Some("array") => {
                let count = self.random.random_range(least("minItems")..=3);
                (0..count).map(|_| self.value(name, &schema["items"])).collect()
            }
            Some(_) if schema["properties"].is_object() => self.fields(schema),
            Some(_) if schema["additionalProperties"].is_object() => {
                let count = self.random.random_range(0..=3);
                (0..count).map(|_| (self.word(), self.value("", &schema["additionalProperties"]))).collect()
            }
            Some(_) => json!({}),
            None if name == "divisor" => "1".into(),
            None if schema["x-kubernetes-int-or-string"] == true => {
                self.pick([json!(0), json!(2), json!("40%")])
            }
            None => self.free_form(name),
        }
    }

    fn fields(&mut self, schema: &Value) -> Value {
        let is_required =
            |name: &str| schema["required"].as_array().is_some_and(|all| all.contains(&name.into()));
        // A reference with no name is none.
        let is_reference =
            schema["properties"].get("fieldPath").is_some() && schema["properties"].get("uid").is_some();
        let mut object = serde_json::Map::new();
        loop {
            for (name, field) in schema["properties"].as_object().unwrap() {
                if is_required(name) || is_reference || self.random.random_bool(self.density) {
                    object.insert(name.clone(), self.value(name, field));
                }
            }
            if !object.is_empty() || schema["minProperties"].is_null() {
                return object.into();
            }
        }
    }

    fn text(&mut self, name: &str, schema: &Value) -> String {
        let is_duration = ["timeout", "ttl", "timeoutForControlPlane"].contains(&name)
            || name.ends_with("Timeout")
            || name.ends_with("Period");
        match (name, schema["format"].as_str()) {
            (_, Some("date-time")) => format!("2026-01-{:02}T10:00:00Z", self.random.random_range(1..=28)),
            (_, Some("byte")) => "Y2E=".to_owned(),
            _ if is_duration => self.pick(["0s", "45s", "1m30s", "10m0s", "26h0m5s"]).to_owned(),
            ("apiVersion", _) => format!("{GROUP}/{}", self.provider_version),
            ("apiGroup", _) => GROUP.to_owned(),
            ("kind", _) => "InfraMachine".to_owned(),
            ("token", _) => "abcdef.0123456789abcdef".to_owned(),
            _ if schema["minLength"] == 0 && self.random.random_bool(0.3) => String::new(),
            _ => self.word(),
        }
    }

    /// A CRD leaves the nested parts of a variable's schema unchecked.
    fn free_form(&mut self, name: &str) -> Value {
        let schema = json!({"type": "array", "uniqueItems": self.random.random::<bool>(), "items": {"type": "string"}});
        match name {
            "properties" => json!({"a": schema}),
            "allOf" | "anyOf" | "oneOf" => json!([schema]),
            "items" | "additionalProperties" | "not" => schema,
            _ => self.pick([json!(""), json!(false), json!(0), json!([]), json!({"a": {}, "b": [1.5, ""]})]),
        }
    }

    fn word(&mut self) -> String {
        format!("w{}", self.random.random::<u32>())
    }

    fn pick<T: Clone, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices.choose(&mut self.random).unwrap().clone()
    }
}
