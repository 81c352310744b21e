//! Label selectors.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Picks objects by their labels. All of its parts must hold, so an empty one picks everything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct LabelSelector {
    /// Labels that must have exactly these values.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub match_labels: BTreeMap<String, String>,
    /// Further requirements.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<LabelRequirement>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LabelRequirement {
    /// The label's key.
    pub key: String,
    /// In, NotIn, Exists or DoesNotExist.
    pub operator: String,
    /// At least one for In and NotIn, and none for the other operators.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

impl LabelSelector {
    pub fn is_empty(&self) -> bool {
        self.match_labels.is_empty() && self.match_expressions.is_empty()
    }

    /// A selector with a [`Self::problem`] matches nothing.
    pub fn matches(&self, labels: Option<&BTreeMap<String, String>>) -> bool {
        let value_of = |key: &String| labels.and_then(|labels| labels.get(key));
        self.match_labels.iter().all(|(key, value)| value_of(key) == Some(value))
            && self.match_expressions.iter().all(|required| required.is_met_by(value_of(&required.key)))
    }

    /// The first requirement that the CRD's schema accepts but Kubernetes would refuse, as a message.
    pub fn problem(&self) -> Option<String> {
        self.match_expressions.iter().find_map(LabelRequirement::problem)
    }
}

impl LabelRequirement {
    fn is_met_by(&self, value: Option<&String>) -> bool {
        let is_listed = value.is_some_and(|value| self.values.contains(value));
        match (self.operator.as_str(), self.values.is_empty()) {
            ("In", false) => is_listed,
            ("NotIn", false) => !is_listed,
            ("Exists", true) => value.is_some(),
            ("DoesNotExist", true) => value.is_none(),
            _ => false,
        }
    }

    fn problem(&self) -> Option<String> {
        let Self { key, operator, values } = self;
        match (operator.as_str(), values.is_empty()) {
            ("In" | "NotIn", false) | ("Exists" | "DoesNotExist", true) => None,
            ("In" | "NotIn", true) => Some(format!("{operator} on {key:?} needs at least one value")),
            ("Exists" | "DoesNotExist", false) => Some(format!("{operator} on {key:?} takes no values")),
            _ => Some(format!("operator {operator:?} is not In, NotIn, Exists or DoesNotExist")),
        }
    }
}

/// The form that `kubectl get -l` takes, in order of key.
impl fmt::Display for LabelSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equal = self.match_labels.iter().map(|(key, value)| (key, format!("{key}={value}")));
        let other = self.match_expressions.iter().map(|LabelRequirement { key, operator, values }| {
            let text = match operator.as_str() {
                "Exists" => key.clone(),
                "DoesNotExist" => format!("!{key}"),
                _ => format!("{key} {} ({})", operator.to_lowercase(), values.join(",")),
            };
            (key, text)
        });
        let mut parts: Vec<(&String, String)> = equal.chain(other).collect();
        parts.sort();
        f.write_str(&parts.into_iter().map(|(_, text)| text).collect::<Vec<String>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_operator_picks_and_prints_as_in_kubernetes() {
        let labels = BTreeMap::from([("a".to_owned(), "1".to_owned())]);
        for (key, operator, values, matches, text) in [
            ("a", "In", json!(["1", "2"]), true, Some("a in (1,2)")),
            ("b", "In", json!(["1"]), false, Some("b in (1)")),
            ("a", "NotIn", json!(["1"]), false, Some("a notin (1)")),
            ("b", "NotIn", json!(["1"]), true, Some("b notin (1)")),
            ("a", "Exists", json!([]), true, Some("a")),
            ("a", "DoesNotExist", json!([]), false, Some("!a")),
            ("b", "NotIn", json!([]), false, None),
            ("a", "Exists", json!(["1"]), false, None),
            ("a", "Equals", json!(["1"]), false, None),
        ] {
            let selector =
                json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
            let selector: LabelSelector = serde_json::from_value(selector).unwrap();
            assert_eq!(selector.matches(Some(&labels)), matches, "{selector:?}");
            assert_eq!(selector.problem().is_none().then(|| selector.to_string()).as_deref(), text);
        }
    }
}
