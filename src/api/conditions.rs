//! The two condition lists of a Cluster API object, and the rule for merging conditions.

use serde::{Deserialize, Serialize};

use super::{Time, Timestamp};

/// The most that the schemas accept. A provider's message can be longer.
const MAX_MESSAGE_BYTES: usize = 10_240;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Truth {
    True,
    False,
    #[default]
    #[serde(other)]
    Unknown,
}

/// What a condition says, before it has a type and a time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub status: Truth,
    pub reason: String,
    pub message: String,
}

impl Verdict {
    pub fn yes(reason: impl Into<String>) -> Self {
        Self { status: Truth::True, reason: reason.into(), message: String::new() }
    }

    pub fn no(reason: impl Into<String>) -> Self {
        Self { status: Truth::False, ..Self::yes(reason) }
    }

    pub fn unknown(reason: impl Into<String>) -> Self {
        Self { status: Truth::Unknown, ..Self::yes(reason) }
    }

    pub fn saying(self, message: impl Into<String>) -> Self {
        let mut message: String = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { message, ..self }
    }

    pub fn is_true(&self) -> bool {
        self.status == Truth::True
    }

    /// Turns a verdict where True is bad, such as Deleting, into one where True is good.
    pub fn negated(self) -> Self {
        let status = match self.status {
            Truth::True => Truth::False,
            Truth::False => Truth::True,
            Truth::Unknown => Truth::Unknown,
        };
        Self { status, ..self }
    }

    /// False if any part is, else Unknown if any part is, else True. The message has a bullet for each part that
    /// is not True, the False ones first.
    pub fn all<Name: AsRef<str>>(reasons: Reasons, parts: impl IntoIterator<Item = (Name, Verdict)>) -> Self {
        let mut troubled: Vec<(Name, Verdict)> =
            parts.into_iter().filter(|(_, part)| !part.is_true()).collect();
        troubled.sort_by_key(|(_, part)| part.status != Truth::False);
        let merged = match troubled.first().map(|(_, part)| part.status) {
            None => return Self::yes(reasons.yes),
            Some(Truth::False) => Self::no(reasons.no),
            Some(_) => Self::unknown(reasons.unknown),
        };
        merged.saying(bullets(troubled.iter().map(|(name, part)| (name.as_ref(), part))))
    }

    /// Joins two merged verdicts. The worse one gives the reason, and its bullets come first.
    pub fn and(self, other: Self) -> Self {
        let mut both = [self, other];
        both.sort_by_key(|part| (part.is_true(), part.status != Truth::False));
        let [worse, better] = both;
        let message = format!("{}\n{}", worse.message, better.message);
        worse.saying(message.trim())
    }

    /// [`Verdict::all`] over any number of objects of one kind. Objects in the same trouble share a bullet and only
    /// the first few are named, so the message stays short and seldom changes.
    pub fn all_objects<'a>(
        reasons: Reasons,
        kind: &str,
        objects: impl IntoIterator<Item = (&'a str, Verdict)>,
    ) -> Self {
        const MAX_GROUPS: usize = 3;
        let mut groups: Vec<(Vec<&str>, Verdict)> = Vec::new();
        let mut troubled: Vec<(&str, Verdict)> =
            objects.into_iter().filter(|(_, part)| !part.is_true()).collect();
        troubled.sort_by_key(|(name, part)| (part.status != Truth::False, *name));
        let mut has_more = false;
        for (name, part) in troubled {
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
        merged.saying(message)
    }
}

/// "Machine a", "Machines a, b" or "Machines a, b, c and more".
pub fn name_some(kind: &str, names: &[&str]) -> String {
    match names {
        [name] => format!("{kind} {name}"),
        [first, second, third, _, ..] => format!("{kind}s {first}, {second}, {third} and more"),
        _ => format!("{kind}s {}", names.join(", ")),
    }
}

fn bullets<'a>(parts: impl Iterator<Item = (&'a str, &'a Verdict)>) -> String {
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
pub struct Stamp {
    pub generation: Option<i64>,
    pub now: Timestamp,
}

impl Truth {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::True => "True",
            Self::False => "False",
            Self::Unknown => "Unknown",
        }
    }
}

impl Stamp {
    pub fn new(metadata: &super::ObjectMeta, now: Timestamp) -> Self {
        Self { generation: metadata.generation, now }
    }

    /// Whole seconds, as the API server stores them, so that a written status equals the one read back.
    pub fn time(self) -> Time {
        Time(Timestamp::from_second(self.now.as_second()).unwrap_or(self.now))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    pub r#type: String,
    pub status: Truth,
    pub reason: String,
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    pub last_transition_time: Time,
}

/// `status.conditions`. Several controllers share one list, so each sets only its own types.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Conditions(pub Vec<Condition>);

impl Conditions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, r#type: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.r#type == r#type)
    }

    pub fn is_true(&self, r#type: &str) -> bool {
        self.get(r#type).is_some_and(|condition| condition.status == Truth::True)
    }

    pub fn is_false(&self, r#type: &str) -> bool {
        self.get(r#type).is_some_and(|condition| condition.status == Truth::False)
    }

    /// What the condition says. One that is missing is Unknown.
    pub fn verdict(&self, r#type: &str) -> Verdict {
        match self.get(r#type) {
            Some(found) => {
                Verdict { status: found.status, reason: found.reason.clone(), message: found.message.clone() }
            }
            None => {
                Verdict::unknown("NotYetReported").saying(format!("Condition {type} is not reported yet"))
            }
        }
    }

    /// Sets one condition in place. Its transition time moves only when its status does.
    pub fn set(&mut self, r#type: &str, verdict: Verdict, stamp: Stamp) {
        let unchanged = self.get(r#type).filter(|old| old.status == verdict.status);
        let condition = Condition {
            r#type: r#type.to_owned(),
            last_transition_time: unchanged
                .map_or_else(|| stamp.time(), |old| old.last_transition_time.clone()),
            status: verdict.status,
            reason: verdict.reason,
            message: verdict.message,
            observed_generation: stamp.generation,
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

/// How bad a False condition of the old list is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Info,
    Warning,
    Error,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LegacyCondition {
    pub r#type: String,
    pub status: Truth,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub severity: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    pub last_transition_time: Time,
}

/// `status.deprecated.v1beta1.conditions`: the only list that v1beta1 clients and providers see.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct LegacyConditions(pub Vec<LegacyCondition>);

impl LegacyConditions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, r#type: &str) -> Option<&LegacyCondition> {
        self.0.iter().find(|condition| condition.r#type == r#type)
    }

    pub fn is_true(&self, r#type: &str) -> bool {
        self.get(r#type).is_some_and(|condition| condition.status == Truth::True)
    }

    pub fn remove(&mut self, r#type: &str) {
        self.0.retain(|condition| condition.r#type != r#type);
    }

    /// Sets one condition in place. In this list a True condition has no reason, and only a False one a severity.
    pub fn set(&mut self, r#type: &str, verdict: Verdict, severity: Severity, stamp: Stamp) {
        const MAX_REASON_BYTES: usize = 256;
        let unchanged = self.get(r#type).filter(|old| old.status == verdict.status);
        let unless_true = |text: &str| (!verdict.is_true() && !text.is_empty()).then(|| text.to_owned());
        let condition = LegacyCondition {
            r#type: r#type.to_owned(),
            last_transition_time: unchanged
                .map_or_else(|| stamp.time(), |old| old.last_transition_time.clone()),
            status: verdict.status,
            severity: (verdict.status == Truth::False).then(|| format!("{severity:?}")),
            reason: unless_true(&verdict.reason[..verdict.reason.floor_char_boundary(MAX_REASON_BYTES)]),
            message: unless_true(&verdict.message),
        };
        match self.0.iter_mut().find(|old| old.r#type == r#type) {
            Some(old) => *old = condition,
            None => self.0.push(condition),
        }
    }
}
