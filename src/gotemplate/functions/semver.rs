//! Sprig's `semver` functions, and the methods of a version. The `semver` crate is too strict for these, as sprig
//! accepts `v1.02`.

use std::cmp::Ordering;
use std::fmt;
use std::rc::Rc;

use super::call::Parameter::{Semver, Text};
use super::call::{Call, Function, fixed};
use super::constraint;
use crate::Result;
use crate::value::{IntType, Value};

/// Keeps the cost of a version's methods constant.
const MAX_LENGTH: usize = 256;
const INVALID: &str = "the version is invalid";

pub const FUNCTIONS: &[Function] = &[
    fixed("semver", &[Text], |call| {
        Ok(Value::Version(Rc::new(Version::parse(call.text(0)?).ok_or(INVALID)?)))
    }),
    fixed("semverCompare", &[Text, Text], |call| {
        let (constraint, version) = (call.text(0)?, Version::parse(call.text(1)?).ok_or(INVALID)?);
        call.budget.spend(constraint.len())?;
        constraint::is_satisfied_by(constraint, &version)
            .map(Value::Bool)
            .ok_or_else(|| "the constraint is invalid".into())
    }),
];

const METHODS: &[Function] = &[
    fixed("String", &[], |call| Ok(Value::string(version(call, 0)?.to_string()))),
    fixed("Major", &[], |call| number(call, 0)),
    fixed("Minor", &[], |call| number(call, 1)),
    fixed("Patch", &[], |call| number(call, 2)),
    fixed("Prerelease", &[], |call| Ok(Value::string(&version(call, 0)?.prerelease))),
    fixed("Metadata", &[], |call| Ok(Value::string(&version(call, 0)?.metadata))),
    fixed("IncMajor", &[], |call| increase(call, 0)),
    fixed("IncMinor", &[], |call| increase(call, 1)),
    fixed("IncPatch", &[], |call| increase(call, 2)),
    fixed("SetPrerelease", &[Text], |call| {
        let prerelease = Some(call.text(1)?).filter(|text| text.is_empty() || is_prerelease(text));
        derived(Version { prerelease: prerelease.ok_or(INVALID)?.to_owned(), ..version(call, 0)?.clone() })
    }),
    fixed("SetMetadata", &[Text], |call| {
        let metadata = Some(call.text(1)?).filter(|text| text.is_empty() || is_dotted(text));
        derived(Version { metadata: metadata.ok_or(INVALID)?.to_owned(), ..version(call, 0)?.clone() })
    }),
];

const POINTER_METHODS: &[Function] = &[
    fixed("Original", &[], |call| Ok(Value::string(&version(call, 0)?.original))),
    fixed("Compare", &[Semver], |call| Ok(Value::int(order(call)? as i64))),
    fixed("Equal", &[Semver], |call| Ok(Value::Bool(!call.any(1).is_nil() && order(call)?.is_eq()))),
    fixed("LessThan", &[Semver], |call| Ok(Value::Bool(order(call)?.is_lt()))),
    fixed("LessThanEqual", &[Semver], |call| Ok(Value::Bool(order(call)?.is_le()))),
    fixed("GreaterThan", &[Semver], |call| Ok(Value::Bool(order(call)?.is_gt()))),
    fixed("GreaterThanEqual", &[Semver], |call| Ok(Value::Bool(order(call)?.is_ge()))),
];

pub fn method(version: &Version, name: &str) -> Option<&'static Function> {
    METHODS
        .iter()
        .chain(POINTER_METHODS.iter().filter(|_| version.is_pointer))
        .find(|method| method.name == name)
}

#[derive(Clone, PartialEq, Eq)]
pub struct Version {
    /// Major, minor and patch.
    pub numbers: [u64; 3],
    pub prerelease: String,
    metadata: String,
    original: String,
    /// Whether the Go value is a pointer, as the result of `semver` is. A version that a method returns is not, and so
    /// lacks [`POINTER_METHODS`].
    pub is_pointer: bool,
}

impl Version {
    pub fn parse(text: &str) -> Option<Self> {
        let (core, prerelease, metadata) = split(text)?;
        let mut numbers = [0; 3];
        for (position, digits) in core.split('.').enumerate() {
            *numbers.get_mut(position)? = digits.parse().ok()?;
        }
        (prerelease.is_empty() || is_prerelease(prerelease)).then(|| Self {
            numbers,
            prerelease: prerelease.to_owned(),
            metadata: metadata.to_owned(),
            original: text.to_owned(),
            is_pointer: true,
        })
    }

    pub fn precedence(&self, other: &Self) -> Ordering {
        let rank = |version: &Self| (version.numbers, version.prerelease.is_empty());
        rank(self).cmp(&rank(other)).then_with(|| self.identifiers().cmp(other.identifiers()))
    }

    /// The parts of the prerelease, in a form that sorts in order of precedence.
    fn identifiers(&self) -> impl Iterator<Item = Identifier<'_>> {
        self.prerelease
            .split('.')
            .map(|identifier| identifier.parse().map_or(Identifier::Word(identifier), Identifier::Number))
    }
}

/// One dot-separated part of a prerelease. The derived order puts numbers before words, as semver requires.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Identifier<'a> {
    Number(u64),
    Word(&'a str),
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [major, minor, patch] = self.numbers;
        write!(formatter, "{major}.{minor}.{patch}")?;
        let suffixes = [('-', &self.prerelease), ('+', &self.metadata)];
        let mut present = suffixes.into_iter().filter(|(_, suffix)| !suffix.is_empty());
        present.try_for_each(|(mark, suffix)| write!(formatter, "{mark}{suffix}"))
    }
}

/// Splits a version into three texts: the dotted numbers, the prerelease and the build metadata.
pub fn split(text: &str) -> Option<(&str, &str, &str)> {
    fn cut(text: &str, mark: char) -> Option<(&str, &str)> {
        text.split_once(mark).map_or(Some((text, "")), |parts| is_dotted(parts.1).then_some(parts))
    }
    let (rest, metadata) = cut(text.strip_prefix('v').unwrap_or(text), '+')?;
    let (core, prerelease) = cut(rest, '-')?;
    (text.len() <= MAX_LENGTH).then_some((core, prerelease, metadata))
}

fn is_dotted(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    text.len() <= MAX_LENGTH && text.split('.').all(|part| !part.is_empty() && part.bytes().all(is_allowed))
}

fn is_prerelease(text: &str) -> bool {
    let is_padded_number = |part: &str| {
        part.len() > 1 && part.starts_with('0') && part.bytes().all(|byte| byte.is_ascii_digit())
    };
    is_dotted(text) && !text.split('.').any(is_padded_number)
}

fn version<'a>(call: &'a Call, position: usize) -> Result<&'a Version> {
    match call.any(position) {
        Value::Version(version) => call.budget.spend_bytes(MAX_LENGTH).map(|()| &**version),
        _ => Err("the version is nil".into()),
    }
}

fn number(call: &Call, position: usize) -> Result<Value> {
    Ok(Value::Int(version(call, 0)?.numbers[position].into(), IntType::Uint64))
}

fn order(call: &Call) -> Result<Ordering> {
    Ok(version(call, 0)?.precedence(version(call, 1)?))
}

/// Increments the major (0), minor (1) or patch (2) number.
fn increase(call: &Call, position: usize) -> Result<Value> {
    let old = version(call, 0)?;
    let mut numbers = old.numbers;
    // The next patch of a prerelease is its release.
    numbers[position] = numbers[position].wrapping_add((position < 2 || old.prerelease.is_empty()).into());
    numbers[position + 1..].fill(0);
    derived(Version { numbers, prerelease: String::new(), metadata: String::new(), ..old.clone() })
}

/// The value that a method returns for a changed version. Its original text is rewritten, keeping any leading `v`.
fn derived(version: Version) -> Result<Value> {
    let original = format!("{}{version}", if version.original.starts_with('v') { "v" } else { "" });
    Ok(Value::Version(Rc::new(Version { original, is_pointer: false, ..version })))
}
