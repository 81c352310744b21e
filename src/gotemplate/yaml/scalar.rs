//! Decides the type of a scalar as Go's YAML 1.1 parser does: with Go's syntax for numbers, and no base-60 numbers.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use serde_saphyr::granit_parser::{Event, ScalarStyle, Tag};

use crate::Result;
use crate::format::float::{self, Digits};
use crate::number::{parse_float, parse_integer};

const CORE_TAGS: &str = "tag:yaml.org,2002:";

#[derive(Clone)]
pub enum Scalar {
    Null,
    Bool(bool),
    Int(i128),
    Float(f64),
    String(String),
}

/// Whether the key is the merge key, `<<`.
pub fn is_merge(key: &Event) -> bool {
    let Event::Scalar(text, style, _, tag) = key else { return false };
    text == "<<"
        && tag.as_ref().map_or(*style == ScalarStyle::Plain, |tag| {
            tag.original() == "!" || tag.suffix_in_namespace(CORE_TAGS).as_deref() == Some("merge")
        })
}

impl Scalar {
    pub fn read(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Self> {
        let Some(tag) = tag else {
            return Ok(if style == ScalarStyle::Plain {
                resolve(text)
            } else {
                Self::String(text.to_owned())
            });
        };
        match (tag.suffix_in_namespace(CORE_TAGS).as_deref(), resolve(text)) {
            (Some("float"), Self::Int(number)) if i64::try_from(number).is_ok() => {
                Ok(Self::Float(number as f64))
            }
            (Some("null"), scalar @ Self::Null)
            | (Some("bool"), scalar @ Self::Bool(_))
            | (Some("int"), scalar @ Self::Int(_))
            | (Some("float"), scalar @ Self::Float(_)) => Ok(scalar),
            (Some("null" | "bool" | "int" | "float"), _) => Err("a value does not fit its tag".into()),
            (Some("timestamp"), _) => Err("!!timestamp is not supported".into()),
            (Some("binary"), _) => {
                let bytes = BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")).ok();
                let decoded = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
                decoded.map(Self::String).ok_or_else(|| "!!binary must be UTF-8 in base 64".into())
            }
            _ => Ok(Self::String(text.to_owned())),
        }
    }

    /// Upstream converts YAML to JSON text and parses that again, which turns a whole float such as `1e+06` into an
    /// integer. This does the same.
    pub fn into_json(self) -> Result<Value> {
        let number = match self {
            Self::Null => return Ok(Value::Null),
            Self::Bool(flag) => return Ok(Value::Bool(flag)),
            Self::String(text) => return Ok(Value::String(text)),
            Self::Int(number) => number.to_string(),
            Self::Float(0.0) => return Ok(0.into()),
            Self::Float(number) if number.is_finite() => float::json(number),
            Self::Float(_) => return Err("JSON has no infinity or NaN".into()),
        };
        number.parse().map(Value::Number).map_err(|_| "a number is out of range".into())
    }

    pub fn into_key(self) -> Result<String> {
        match self {
            Self::String(text) => Ok(text),
            Self::Bool(flag) => Ok(flag.to_string()),
            Self::Int(number) if i64::try_from(number).is_ok() => Ok(number.to_string()),
            Self::Null | Self::Int(_) => Err("a key is null or too large a number".into()),
            Self::Float(number) if number.is_nan() => Ok(".nan".to_owned()),
            Self::Float(number) => {
                let narrow = number as f32;
                let digits =
                    if narrow.is_finite() { Digits::shortest(narrow).general(6) } else { ".inf".to_owned() };
                Ok(format!("{}{digits}", if narrow.is_sign_negative() { "-" } else { "" }))
            }
        }
    }
}

/// The type and value of an unquoted scalar.
fn resolve(text: &str) -> Scalar {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Scalar::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            Scalar::Bool(true)
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            Scalar::Bool(false)
        }
        ".nan" | ".NaN" | ".NAN" => Scalar::Float(f64::NAN),
        ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF" => Scalar::Float(f64::INFINITY),
        "-.inf" | "-.Inf" | "-.INF" => Scalar::Float(f64::NEG_INFINITY),
        _ => number(text).unwrap_or_else(|| Scalar::String(text.to_owned())),
    }
}

fn number(text: &str) -> Option<Scalar> {
    match text.chars().next()? {
        '.' => parse_float(text).map(Scalar::Float),
        '+' | '-' | '0'..='9' => {
            let text = text.replace('_', "");
            // Go also takes a sign after `0b`.
            let binary = || i64::from_str_radix(text.strip_prefix("0b")?, 2).ok().map(i128::from);
            let float = || text.parse().ok().filter(|number: &f64| number.is_finite()).map(Scalar::Float);
            parse_integer(&text).or_else(binary).map(Scalar::Int).or_else(float)
        }
        _ => None,
    }
}
