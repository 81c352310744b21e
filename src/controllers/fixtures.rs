//! Helpers that the planners' unit tests share.

use std::sync::Arc;

use capstan_api::Timestamp;
use capstan_api::conditions::{
    ConditionState, ConditionStatus, LegacyCondition, LegacyConditions, ObservedAt, Severity,
};
use capstan_api::fleet::FleetPolicy;
use capstan_fleet::policy::Policy;
use capstan_runtime::{Plan, Precondition, Write};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::shared::restrictions::Restrictions;

#[track_caller]
pub fn decode<T: DeserializeOwned>(object: Value) -> T {
    serde_json::from_value(object).unwrap()
}

/// A copy of the object with a JSON merge patch applied.
#[track_caller]
pub fn patched<T: Serialize + DeserializeOwned>(object: &T, patch: &Value) -> T {
    let mut object = json!(object);
    merge(&mut object, patch);
    decode(object)
}

/// Applies a JSON merge patch.
pub fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(fields) = patch else {
        *target = patch.clone();
        return;
    };
    if !target.is_object() {
        *target = json!({});
    }
    for (name, value) in fields {
        match value {
            Value::Null => _ = target.as_object_mut().unwrap().remove(name),
            _ => merge(&mut target[name], value),
        }
    }
}

/// Legacy (v1beta1) conditions as text, in order of type: `Type` if True, `Type?Reason` if Unknown, and
/// `Type:Reason/Severity` if False.
pub fn describe_legacy_conditions(conditions: &LegacyConditions) -> String {
    let describe = |found: &LegacyCondition| match (found.status, &found.reason, &found.severity) {
        (ConditionStatus::True, None, None) => found.r#type.clone(),
        (ConditionStatus::Unknown, Some(reason), None) => format!("{}?{reason}", found.r#type),
        (ConditionStatus::False, Some(reason), Some(severity)) => {
            format!("{}:{reason}/{severity}", found.r#type)
        }
        _ => panic!("{found:?} is not a valid legacy condition"),
    };
    let mut all: Vec<String> = conditions.0.iter().map(describe).collect();
    all.sort();
    all.join(" ")
}

/// Adds a False legacy condition, such as Cluster API's manager may have left before a take-over.
pub fn inherit(conditions: &mut LegacyConditions, r#type: &str, reason: &str) {
    let observed_at = ObservedAt { generation: None, now: Default::default() };
    conditions.set(r#type, ConditionState::no(reason), Severity::Info, observed_at);
}

/// A patch that puts a Cluster under the take-over hold, with the take-over check already run.
pub fn take_over_hold() -> Value {
    let time = "2026-01-01T00:00:00Z";
    let condition = json!({"type": "TakeOverHeld", "status": "True", "reason": "R", "message": "", "lastTransitionTime": time});
    json!({"status": {"phase": "Provisioned", "conditions": [condition]}})
}

/// A precondition or a write of a plan.
#[derive(Clone, Copy)]
pub enum PlanStep<'a> {
    Check(&'a Precondition),
    Write(&'a Write),
}

/// The plan's preconditions and writes, in the order in which they are carried out.
pub fn steps<K: Clone>(plan: &Plan<K>) -> Vec<PlanStep<'_>> {
    let mut steps = Vec::from_iter(plan.preconditions.iter().map(PlanStep::Check));
    for write in plan.writes() {
        steps.extend(write.preconditions.iter().map(PlanStep::Check).chain([PlanStep::Write(write)]));
    }
    steps
}

impl std::fmt::Display for PlanStep<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Check(precondition) => precondition.fmt(f),
            Self::Write(write) => write.fmt(f),
        }
    }
}

/// [`steps`] as text, such as "confirm-absent Host a" and "apply Host a".
pub fn described<K: Clone>(plan: &Plan<K>) -> Vec<String> {
    steps(plan).iter().map(ToString::to_string).collect()
}

impl PlanStep<'_> {
    /// The verb and the kind, such as "apply Host".
    pub fn without_name(self) -> String {
        Vec::from_iter(self.to_string().split(' ').take(2)).join(" ")
    }
}

/// The restrictions of a running Cluster under one FleetPolicy, with a ClusterRecord that has these grants.
pub fn restrictions(policy: Value, grants: Value) -> Restrictions {
    let policy: FleetPolicy = decode(json!({"metadata": {"name": "policy"}, "spec": policy}));
    let cluster = decode(json!({
        "spec": {"controlPlaneRef": {"name": "cp"}}, "status": {"initialization": {"controlPlaneInitialized": true}},
    }));
    let record = Arc::new(decode(json!({"spec": {"grants": grants}})));
    Restrictions::new(&cluster, Policy::combine([&policy]), None, Some(record), Timestamp::UNIX_EPOCH)
}

/// The spec of a FleetPolicy under which no rollout may run.
pub fn frozen() -> Value {
    let freeze = json!({"name": "all", "from": "1960-01-01T00:00:00Z", "until": "2100-01-01T00:00:00Z"});
    json!({"maintenance": {"timeZone": "UTC", "freezes": [freeze]}})
}
