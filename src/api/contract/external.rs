//! What all external objects have in common: metadata, conditions and failure fields.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Contract, LookupError, ProviderKind};
use crate::conditions::{ConditionState, ConditionStatus, Severity};
use crate::{Key, Kind, MetaExt, ObjectMeta, Timestamp};

/// The fields that a controller needs from one sort of external object, such as an infrastructure machine.
pub trait ContractFields: Sized + Send {
    /// Whether the type keeps the whole object, and not just a few fields.
    const KEEPS_WHOLE_OBJECT: bool = false;

    fn read(fields: FieldReader<'_>) -> Result<Self, String>;
}

/// Reads fields from an external object's JSON.
#[derive(Clone, Copy)]
pub struct FieldReader<'a> {
    pub(super) contract: Contract,
    pub(super) object: &'a Value,
}

impl FieldReader<'_> {
    /// The field at a dotted path. Missing, null and "" all give the default. A wrong type is an error, which names
    /// the path but not the value.
    pub fn at<T: DeserializeOwned + Default>(self, path: &str) -> Result<T, String> {
        match path.split('.').fold(self.object, |parent, name| &parent[name]) {
            value if value.is_null() || value == "" => Ok(T::default()),
            value => T::deserialize(value).map_err(|_| format!("{path} does not have the contract's type")),
        }
    }

    /// The field at the path `v1beta1` or `v1beta2`, whichever is for the object's contract.
    pub(super) fn by_contract<T: DeserializeOwned + Default>(
        self,
        v1beta1: &str,
        v1beta2: &str,
    ) -> Result<T, String> {
        self.at(if self.contract == Contract::V1Beta1 { v1beta1 } else { v1beta2 })
    }
}

/// A condition as a provider wrote it, in the shape of either contract.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ProviderCondition {
    r#type: String,
    status: ConditionStatus,
    reason: String,
    message: String,
    severity: String,
    /// Any JSON, so that a malformed time does not make the object unreadable.
    last_transition_time: Value,
}

impl ProviderCondition {
    fn state(&self) -> ConditionState {
        // A v1beta1 condition may have any reason, or none. But Capstan copies the reason into its own conditions,
        // where the API server accepts only a single word. So any other reason is replaced, and serves as the message
        // if there is none.
        let is_valid_reason = self.reason.len() <= 256
            && self.reason.starts_with(|first: char| first.is_ascii_alphabetic())
            && !self.reason.ends_with([',', ':'])
            && self.reason.chars().all(|letter| letter.is_ascii_alphanumeric() || "_,:".contains(letter));
        let reason = match self.status {
            _ if is_valid_reason => self.reason.clone(),
            ConditionStatus::True => self.r#type.clone(),
            ConditionStatus::False => format!("Not{}", self.r#type),
            ConditionStatus::Unknown => format!("{}Unknown", self.r#type),
        };
        let message = if self.message.is_empty() && !is_valid_reason { &self.reason } else { &self.message };
        ConditionState { status: self.status, reason, message: String::new() }.with_message(message)
    }
}

/// An object of a provider's kind. `R` has the fields that are specific to its sort: see [`ContractFields`].
#[derive(Clone, Debug, PartialEq)]
pub struct ExternalObject<R> {
    pub kind: Kind,
    pub contract: Contract,
    pub metadata: ObjectMeta,
    pub fields: R,
    pub failure_reason: Option<String>,
    pub failure_message: Option<String>,
    /// The failure reason and message, for display only. This also covers a v1beta2 provider that keeps them under
    /// `status.deprecated`, where no controller may act on them.
    pub failure: Option<ConditionState>,
    /// Whether `status.observedGeneration` is behind the generation, so that the status describes an earlier spec.
    pub is_status_behind: bool,
    conditions: Vec<ProviderCondition>,
    legacy_conditions: Vec<ProviderCondition>,
}

impl ProviderKind {
    pub fn read<R: ContractFields>(&self, object: &Value) -> Result<ExternalObject<R>, String> {
        let fields = FieldReader { contract: self.contract, object };
        let conditions = |preferred: &str| match fields.at::<Option<Vec<ProviderCondition>>>(preferred)? {
            Some(conditions) => Ok(conditions),
            None => fields.at("status.conditions"),
        };
        let metadata: ObjectMeta = fields.at("metadata")?;
        let observed: Option<i64> = fields.at("status.observedGeneration")?;
        Ok(ExternalObject {
            kind: self.kind.clone(),
            contract: self.contract,
            fields: R::read(fields)?,
            failure_reason: fields.at("status.failureReason")?,
            failure_message: fields.at("status.failureMessage")?,
            failure: failure_at(fields, "status").or_else(|| failure_at(fields, "status.deprecated.v1beta1")),
            is_status_behind: observed.is_some() && observed < metadata.generation,
            conditions: conditions("status.v1beta2.conditions")?,
            legacy_conditions: conditions("status.deprecated.v1beta1.conditions")?,
            metadata,
        })
    }
}

fn failure_at(fields: FieldReader<'_>, parent: &str) -> Option<ConditionState> {
    let [reason, message] = ["failureReason", "failureMessage"]
        .map(|name| fields.at::<Option<String>>(&format!("{parent}.{name}")).unwrap_or_default());
    (reason.is_some() || message.is_some()).then(|| {
        ConditionState::no(reason.as_deref().unwrap_or("Failed")).with_message(message.unwrap_or_default())
    })
}

impl<R> ExternalObject<R> {
    /// The kind and name for messages, such as "AWSCluster demo".
    pub fn title(&self) -> String {
        format!("{} {}", self.kind.name, self.metadata.name())
    }

    pub fn condition(&self, r#type: &str) -> Option<ConditionState> {
        self.conditions.iter().find(|reported| reported.r#type == r#type).map(ProviderCondition::state)
    }

    /// When the condition's status last changed.
    pub fn transition_time(&self, r#type: &str) -> Option<Timestamp> {
        let reported = self.conditions.iter().find(|reported| reported.r#type == r#type)?;
        reported.last_transition_time.as_str()?.parse().ok()
    }

    /// The condition from the list that has v1beta1's conditions, with its severity.
    pub fn legacy_condition(&self, r#type: &str) -> Option<(ConditionState, Severity)> {
        let reported = self.legacy_conditions.iter().find(|reported| reported.r#type == r#type)?;
        let severity = match reported.severity.as_str() {
            "Error" => Severity::Error,
            "Warning" => Severity::Warning,
            _ => Severity::Info,
        };
        Some((reported.state(), severity))
    }
}

/// The result of following a reference to an external object.
#[derive(Clone, Debug, PartialEq)]
pub enum ExternalLookup<R> {
    Found(Box<ExternalObject<R>>),
    /// The kind is served, and the cache has no such object.
    Absent(Kind, Key),
    /// The lookup failed. The object may still exist.
    Unusable(LookupError),
}

impl<R> ExternalLookup<R> {
    pub fn found(&self) -> Option<&ExternalObject<R>> {
        match self {
            Self::Found(object) => Some(object),
            _ => None,
        }
    }
}

impl<R: ContractFields> ExternalLookup<R> {
    /// Builds a found object for the tests of planners. Missing metadata gets default values.
    #[expect(clippy::unwrap_used, reason = "only tests call this")]
    pub fn example(kind: &'static str, contract: Contract, mut object: Value) -> Self {
        for (field, default) in
            [("name", "a"), ("namespace", "default"), ("uid", kind), ("resourceVersion", "1")]
        {
            if object["metadata"][field].is_null() {
                object["metadata"][field] = default.into();
            }
        }
        let provider = ProviderKind { kind: Kind::new("example.com", "v1", kind, "examples"), contract };
        Self::Found(Box::new(provider.read(&object).unwrap()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::contract::WholeObject;

    fn ready(status: Value) -> ConditionState {
        let lookup =
            ExternalLookup::<WholeObject>::example("A", Contract::V1Beta1, json!({"status": status}));
        lookup.found().unwrap().condition("Ready").unwrap()
    }

    #[test]
    fn the_new_condition_list_wins_when_there_are_two() {
        let list = |status: &str| json!([{"type": "Ready", "status": status, "reason": "Because"}]);
        let status = json!({"conditions": list("True"), "v1beta2": {"conditions": list("False")}});
        assert_eq!(ready(status), ConditionState::no("Because"));
    }

    #[test]
    fn a_reason_that_the_api_server_would_refuse_is_replaced_and_kept_as_the_message() {
        let with = |status: &str, reason: &str| {
            ready(json!({"conditions": [{"type": "Ready", "status": status, "reason": reason}]}))
        };
        assert_eq!(with("True", ""), ConditionState::yes("Ready"));
        assert_eq!(
            with("False", "Booting @ Host/a"),
            ConditionState::no("NotReady").with_message("Booting @ Host/a")
        );
        assert_eq!(with("Maybe", ""), ConditionState::unknown("ReadyUnknown"));
    }
}
