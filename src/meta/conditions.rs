//! The two condition lists of a Cluster API object, and the rule for merging conditions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Time, Timestamp, schema};

/// The longest message that the schemas of both lists accept. A provider's message can be longer, and is then cut.
const MAX_MESSAGE_BYTES: usize = 10_240;

/// Whether the condition holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionStatus {
    True,
    False,
    #[default]
    #[serde(other)]
    Unknown,
}

/// A condition's status, reason and message, without its type and its time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConditionState {
    pub status: ConditionStatus,
    pub reason: String,
    pub message: String,
}

impl ConditionState {
    pub fn yes(reason: impl Into<String>) -> Self {
        Self { status: ConditionStatus::True, reason: reason.into(), message: String::new() }
    }

    pub fn no(reason: impl Into<String>) -> Self {
        Self { status: ConditionStatus::False, ..Self::yes(reason) }
    }

    pub fn unknown(reason: impl Into<String>) -> Self {
        Self { status: ConditionStatus::Unknown, ..Self::yes(reason) }
    }

    pub fn with_message(self, message: impl Into<String>) -> Self {
        let mut message: String = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { message, ..self }
    }

    pub fn is_true(&self) -> bool {
        self.status == ConditionStatus::True
    }

    /// Swaps True and False. Use it before merging a condition for which True is bad, such as Deleting.
    pub fn negated(self) -> Self {
        let status = match self.status {
            ConditionStatus::True => ConditionStatus::False,
            ConditionStatus::False => ConditionStatus::True,
            ConditionStatus::Unknown => ConditionStatus::Unknown,
        };
        Self { status, ..self }
    }

    /// Merges named conditions. The result is False if any of them is False, else Unknown if any is Unknown, else True.
    /// The message has a bullet for each condition that is not True, the False ones first.
    pub fn all<Name: AsRef<str>>(
        reasons: Reasons,
        parts: impl IntoIterator<Item = (Name, ConditionState)>,
    ) -> Self {
        let mut not_true: Vec<(Name, ConditionState)> =
            parts.into_iter().filter(|(_, part)| !part.is_true()).collect();
        not_true.sort_by_key(|(_, part)| part.status != ConditionStatus::False);
        let merged = match not_true.first().map(|(_, part)| part.status) {
            None => return Self::yes(reasons.yes),
            Some(ConditionStatus::False) => Self::no(reasons.no),
            Some(_) => Self::unknown(reasons.unknown),
        };
        merged.with_message(bullets(not_true.iter().map(|(name, part)| (name.as_ref(), part))))
    }

    /// Joins two merged states. The worse one gives the status and the reason, and its bullets come first.
    pub fn and(self, other: Self) -> Self {
        let mut both = [self, other];
        both.sort_by_key(|part| (part.is_true(), part.status != ConditionStatus::False));
        let [worse, better] = both;
        let message = format!("{}\n{}", worse.message, better.message);
        worse.with_message(message.trim())
    }

    /// [`ConditionState::all`] over any number of objects of one kind. Objects in the same state share a bullet and
    /// only the first few are named, so the message stays short and seldom changes.
    pub fn all_objects<'a>(
        reasons: Reasons,
        kind: &str,
        objects: impl IntoIterator<Item = (&'a str, ConditionState)>,
    ) -> Self {
        const MAX_GROUPS: usize = 3;
        let mut groups: Vec<(Vec<&str>, ConditionState)> = Vec::new();
        let mut not_true: Vec<(&str, ConditionState)> =
            objects.into_iter().filter(|(_, part)| !part.is_true()).collect();
        not_true.sort_by_key(|(name, part)| (part.status != ConditionStatus::False, *name));
        let mut has_more = false;
        for (name, part) in not_true {
            if let Some((names, _)) = groups.iter_mut().find(|(_, shared)| *shared == part) {
                names.push(name);
            } else if groups.len() < MAX_GROUPS {
                groups.push((vec![name], part));
            } else {
                has_more = true;
            }
        }
        let merged =
            Self::all(reasons, groups.into_iter().map(|(names, part)| (name_some(kind, &names), part)));
        let message = format!("{}{}", merged.message, if has_more { "\n* and others" } else { "" });
        merged.with_message(message)
    }
}

/// Names up to three objects: "Machine a", "Machines a, b" or "Machines a, b, c and more".
pub fn name_some(kind: &str, names: &[&str]) -> String {
    match names {
        [name] => format!("{kind} {name}"),
        [first, second, third, _, ..] => format!("{kind}s {first}, {second}, {third} and more"),
        _ => format!("{kind}s {}", names.join(", ")),
    }
}

/// The first cause in a message, as one line. A merged condition's message is a nested list, in which a line that ends
/// in a colon introduces the lines below it.
pub fn first_cause(message: &str) -> String {
    let mut parts: Vec<&str> = Vec::new();
    for line in message.lines().map(|line| line.trim_start_matches([' ', '*'])) {
        parts.push(line);
        if !line.ends_with(':') {
            break;
        }
    }
    parts.join(" ")
}

fn bullets<'a>(parts: impl Iterator<Item = (&'a str, &'a ConditionState)>) -> String {
    let lines: Vec<String> = parts
        .map(|(name, part)| {
            let detail = if part.message.is_empty() { &part.reason } else { &part.message };
            let separator = if detail.starts_with("* ") { "\n" } else { " " };
            format!("* {name}:{separator}{detail}").replace('\n', "\n  ")
        })
        .collect();
    lines.join("\n")
}

/// The reason that a merged condition gives for each status.
#[derive(Clone, Copy, Debug)]
pub struct Reasons {
    pub yes: &'static str,
    pub no: &'static str,
    pub unknown: &'static str,
}

impl Reasons {
    pub const READY: Self = Self { yes: "Ready", no: "NotReady", unknown: "ReadyUnknown" };
    pub const AVAILABLE: Self = Self { yes: "Available", no: "NotAvailable", unknown: "AvailableUnknown" };
    pub const UP_TO_DATE: Self = Self { yes: "UpToDate", no: "NotUpToDate", unknown: "UpToDateUnknown" };
}

/// The generation that a status describes, and when it was computed.
#[derive(Clone, Copy, Debug)]
pub struct ObservedAt {
    pub generation: Option<i64>,
    pub now: Timestamp,
}

impl ConditionStatus {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::True => "True",
            Self::False => "False",
            Self::Unknown => "Unknown",
        }
    }
}

impl ObservedAt {
    pub fn new(metadata: &crate::ObjectMeta, now: Timestamp) -> Self {
        Self { generation: metadata.generation, now }
    }

    /// The time in whole seconds, as the API server stores it, so that a written status equals the one that is read
    /// back.
    pub fn time(self) -> Time {
        Time(Timestamp::from_second(self.now.as_second()).unwrap_or(self.now))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// What the condition is about.
    #[schemars(length(max = 316), pattern(schema::condition_type_pattern()))]
    pub r#type: String,
    pub status: ConditionStatus,
    /// The cause, as one word for programs.
    #[schemars(length(min = 1, max = 1024), pattern("^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"))]
    pub reason: String,
    /// The cause, for people.
    #[schemars(length(max = 32_768))]
    pub message: String,
    /// The generation that this describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub observed_generation: Option<i64>,
    /// When the status last changed.
    #[schemars(with = "schema::Time")]
    pub last_transition_time: Time,
}

/// `status.conditions`. Several controllers share one list, so each sets only its own types.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(description = "The object's state, one aspect at a time.")]
pub struct Conditions(#[schemars(length(max = 32), transform = keyed_by_type)] pub Vec<Condition>);

/// The derive macro parses a call in its attribute only if another dependency enables syn's `full`, and none of this crate's does.
fn keyed_by_type(schema: &mut schemars::Schema) {
    schema::list_map_keys(&["type"])(schema);
}

impl Conditions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, r#type: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.r#type == r#type)
    }

    pub fn is_true(&self, r#type: &str) -> bool {
        self.get(r#type).is_some_and(|condition| condition.status == ConditionStatus::True)
    }

    pub fn is_false(&self, r#type: &str) -> bool {
        self.get(r#type).is_some_and(|condition| condition.status == ConditionStatus::False)
    }

    /// The state of a condition. A missing condition is Unknown.
    pub fn state(&self, r#type: &str) -> ConditionState {
        match self.get(r#type) {
            Some(found) => ConditionState {
                status: found.status,
                reason: found.reason.clone(),
                message: found.message.clone(),
            },
            None => ConditionState::unknown("NotYetReported")
                .with_message(format!("Condition {type} is not reported yet")),
        }
    }

    /// Sets one condition in place. Its transition time moves only when its status does.
    pub fn set(&mut self, r#type: &str, state: ConditionState, observed_at: ObservedAt) {
        let unchanged = self.get(r#type).filter(|old| old.status == state.status);
        let condition = Condition {
            r#type: r#type.to_owned(),
            last_transition_time: unchanged
                .map_or_else(|| observed_at.time(), |old| old.last_transition_time.clone()),
            status: state.status,
            reason: state.reason,
            message: state.message,
            observed_generation: observed_at.generation,
        };
        match self.0.iter_mut().find(|old| old.r#type == r#type) {
            Some(old) => *old = condition,
            None => self.0.push(condition),
        }
    }

    pub fn remove(&mut self, r#type: &str) {
        self.0.retain(|condition| condition.r#type != r#type);
    }
}

/// The severity of a False condition in the v1beta1 list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Info,
    Warning,
    Error,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LegacyCondition {
    /// What the condition is about.
    #[schemars(length(min = 1, max = 256))]
    pub r#type: String,
    /// Whether the condition holds.
    #[schemars(with = "String")]
    pub status: ConditionStatus,
    /// How bad a False status is: Info, Warning or Error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 32))]
    pub severity: Option<String>,
    /// The cause, as one word for programs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub reason: Option<String>,
    /// The cause, for people.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 10_240))]
    pub message: Option<String>,
    /// When the status last changed.
    #[schemars(with = "schema::Time")]
    pub last_transition_time: Time,
}

/// `status.deprecated.v1beta1.conditions`: the only list that v1beta1 clients and providers see.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(description = "The conditions that v1beta1 clients see.", transform = schema::no_list_type)]
pub struct LegacyConditions(pub Vec<LegacyCondition>);

impl LegacyConditions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, r#type: &str) -> Option<&LegacyCondition> {
        self.0.iter().find(|condition| condition.r#type == r#type)
    }

    pub fn is_true(&self, r#type: &str) -> bool {
        self.get(r#type).is_some_and(|condition| condition.status == ConditionStatus::True)
    }

    pub fn remove(&mut self, r#type: &str) {
        self.0.retain(|condition| condition.r#type != r#type);
    }

    /// Sets one condition in place. In this list a True condition has no reason, and only a False one a severity.
    pub fn set(&mut self, r#type: &str, state: ConditionState, severity: Severity, observed_at: ObservedAt) {
        const MAX_REASON_BYTES: usize = 256;
        let unchanged = self.get(r#type).filter(|old| old.status == state.status);
        let unless_true = |text: &str| (!state.is_true() && !text.is_empty()).then(|| text.to_owned());
        let condition = LegacyCondition {
            r#type: r#type.to_owned(),
            last_transition_time: unchanged
                .map_or_else(|| observed_at.time(), |old| old.last_transition_time.clone()),
            status: state.status,
            severity: (state.status == ConditionStatus::False).then(|| format!("{severity:?}")),
            reason: unless_true(&state.reason[..state.reason.floor_char_boundary(MAX_REASON_BYTES)]),
            message: unless_true(&state.message),
        };
        match self.0.iter_mut().find(|old| old.r#type == r#type) {
            Some(old) => *old = condition,
            None => self.0.push(condition),
        }
    }
}
