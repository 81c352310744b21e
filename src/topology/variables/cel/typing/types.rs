//! The static types of CEL, and the type that a schema gives its values.

use std::fmt;

use serde_json::Value;

use crate::variables::keywords::INT_OR_STRING;

/// Below this depth a type counts as unknown. A rule can double the size of a type with each macro.
const MAX_DEPTH: usize = 4;

pub(super) const BOOL: Type = Type::Plain("bool");
pub(super) const INT: Type = Type::Plain("int");
pub(super) const STRING: Type = Type::Plain("string");
pub(super) const NULL: Type = Type::Plain("null");

#[derive(Clone)]
pub(super) enum Type<'a> {
    /// Not known before there is a value. It fits everything.
    Unknown,
    /// The type of the items of `[]`, which becomes whatever it meets.
    Open,
    /// A type with no parameters, such as `int` or `Quantity`.
    Plain(&'a str),
    /// An object with the fields of this schema.
    Object(&'a Value),
    Generic(Generic, Vec<Type<'a>>),
    /// In a signature, a type that is the same wherever its number appears.
    Parameter(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Generic {
    List,
    Map,
    Optional,
}

impl<'a> Type<'a> {
    pub(super) fn list(item: Self) -> Self {
        Self::Generic(Generic::List, vec![item])
    }

    pub(super) fn map(key: Self, value: Self) -> Self {
        Self::Generic(Generic::Map, vec![key, value])
    }

    pub(super) fn optional(value: Self) -> Self {
        Self::Generic(Generic::Optional, vec![value])
    }

    pub(super) fn of_schema(schema: &'a Value) -> Self {
        if schema[INT_OR_STRING] == true {
            return Self::Unknown;
        }
        match (schema["type"].as_str().unwrap_or_default(), schema["format"].as_str()) {
            ("boolean", _) => BOOL,
            ("integer", _) => INT,
            ("number", _) => Self::Plain("double"),
            ("string", Some("byte")) => Self::Plain("bytes"),
            ("string", Some("duration")) => Self::Plain("duration"),
            ("string", Some("date" | "date-time")) => Self::Plain("timestamp"),
            ("string", _) => STRING,
            ("array", _) => Self::list(Self::of_schema(&schema["items"])),
            ("object", _) if schema["additionalProperties"].is_null() => Self::Object(schema),
            ("object", _) => Self::map(STRING, Self::of_schema(&schema["additionalProperties"])),
            _ => Self::Unknown,
        }
    }

    pub(super) fn is_known(&self) -> bool {
        !matches!(self, Self::Unknown | Self::Open)
    }

    /// The type that covers both, or `None` if no value can be of both.
    pub(super) fn join(&self, other: &Self) -> Option<Self> {
        match (self, other) {
            (Self::Open, both) | (both, Self::Open) => Some(both.clone()),
            (Self::Unknown, _) | (_, Self::Unknown) => Some(Self::Unknown),
            (Self::Plain(left), Self::Plain(right)) if left == right => Some(self.clone()),
            (Self::Plain("null"), other) | (other, Self::Plain("null")) => {
                other.may_be_null().then_some(Self::Unknown)
            }
            // Objects in two places of a schema differ in type, even if their fields are alike.
            (Self::Object(left), Self::Object(right)) if std::ptr::eq(*left, *right) => Some(self.clone()),
            (Self::Generic(kind, left), Self::Generic(other, right)) if kind == other => {
                let joined = left.iter().zip(right).map(|(left, right)| left.join(right));
                Some(Self::Generic(*kind, joined.collect::<Option<_>>()?))
            }
            _ => None,
        }
    }

    fn may_be_null(&self) -> bool {
        !matches!(
            self,
            Self::Plain("bool" | "bytes" | "double" | "int" | "string" | "type" | "uint")
                | Self::Generic(Generic::List | Generic::Map, _)
        )
    }

    /// Replaces each type that is not generic with the result of `replace`.
    pub(super) fn map_leaves(&self, replace: &impl Fn(&Self) -> Self) -> Self {
        match self {
            Self::Generic(kind, inner) => {
                Self::Generic(*kind, inner.iter().map(|it| it.map_leaves(replace)).collect())
            }
            leaf => replace(leaf),
        }
    }

    /// The type of a variable with this value. What is open would depend on how the variable is used.
    pub(super) fn closed(&self) -> Self {
        self.map_leaves(&|leaf| if leaf.is_known() { leaf.clone() } else { Self::Unknown })
    }

    pub(super) fn pruned(self, depth: usize) -> Self {
        match self {
            Self::Generic(..) if depth == MAX_DEPTH => Self::Unknown,
            Self::Generic(kind, inner) => {
                Self::Generic(kind, inner.into_iter().map(|it| it.pruned(depth + 1)).collect())
            }
            other => other,
        }
    }

    pub(super) fn size(&self) -> u64 {
        if let Self::Generic(_, inner) = self { 1 + inner.iter().map(Self::size).sum::<u64>() } else { 1 }
    }
}

impl fmt::Display for Type<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unknown | Self::Open | Self::Parameter(_) => write!(formatter, "dyn"),
            Self::Plain(name) => write!(formatter, "{name}"),
            Self::Object(_) => write!(formatter, "object"),
            Self::Generic(Generic::List, inner) => write!(formatter, "list({})", listed(inner)),
            Self::Generic(Generic::Map, inner) => write!(formatter, "map({})", listed(inner)),
            Self::Generic(Generic::Optional, inner) => write!(formatter, "optional({})", listed(inner)),
        }
    }
}

pub(super) fn listed(types: &[Type]) -> String {
    types.iter().map(ToString::to_string).collect::<Vec<String>>().join(", ")
}
