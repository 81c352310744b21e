//! The types that Kubernetes' operators and functions take and give.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::types::Type;

const NUMBERS: &str = "int uint double";
const ORDERED: &str = "int uint double bool string bytes duration timestamp";
const ORDER: &str = "_<_ _<=_ _>_ _>=_";
const PARTS_OF_TIME: &str = "getHours getMinutes getSeconds getMilliseconds";
const PARTS_OF_DATE: &str = "getFullYear getMonth getDayOfYear getDayOfMonth getDate getDayOfWeek";

/// Each row has names, their signature, and the types that `#` stands for in it, one at a time. A method's signature
/// starts with its receiver. `A` and `B` are any type.
///
/// A function that is listed must have all of its signatures here. One that is not listed is not checked.
const TABLE: &[(&str, &str, &str)] = &[
    // Operators
    ("_?_:_", "(bool, A, A) A", ""),
    ("_&&_ _||_", "(bool, bool) bool", ""),
    ("!_", "(bool) bool", ""),
    ("_==_ _!=_", "(A, A) bool", ""),
    (ORDER, "(#, #) bool", "bool string bytes duration timestamp"),
    (ORDER, "(int, #) bool", NUMBERS),
    (ORDER, "(uint, #) bool", NUMBERS),
    (ORDER, "(double, #) bool", NUMBERS),
    ("_+_ _-_ _*_ _/_", "(#, #) #", NUMBERS),
    ("_+_", "(#, #) #", "string bytes list(A)"),
    ("_+_ _-_", "(#, duration) #", "duration timestamp"),
    ("_+_", "(duration, timestamp) timestamp", ""),
    ("_-_", "(timestamp, timestamp) duration", ""),
    ("_%_", "(#, #) #", "int uint"),
    ("-_", "(#) #", "int double"),
    ("@in", "(A, #) bool", "list(A) map(A,B)"),
    ("_[_]", "(list(A), int) A", ""),
    ("_[_]", "(map(A, B), A) B", ""),
    ("_[?_]", "(list(A), int) optional(A)", ""),
    ("_[?_]", "(map(A, B), A) optional(B)", ""),
    ("_[_] _[?_]", "(optional(list(A)), int) optional(A)", ""),
    ("_[_] _[?_]", "(optional(map(A, B)), A) optional(B)", ""),
    // Conversions
    ("type", "(A) type", ""),
    ("bool", "(#) bool", "bool string"),
    ("bytes", "(#) bytes", "bytes string"),
    ("double", "(#) double", "int uint double string"),
    ("int", "(#) int", "int uint double string duration timestamp"),
    ("uint", "(#) uint", "int uint double string"),
    ("string", "(#) string", ORDERED),
    ("string", "(#) string", "IP CIDR"),
    ("duration", "(#) duration", "duration string"),
    ("timestamp", "(#) timestamp", "timestamp string int"),
    // Times
    (PARTS_OF_TIME, "#.() int", "timestamp duration"),
    (PARTS_OF_TIME, "timestamp.(string) int", ""),
    (PARTS_OF_DATE, "timestamp.() int", ""),
    (PARTS_OF_DATE, "timestamp.(string) int", ""),
    // Strings
    ("size", "(#) int", "string bytes list(A) map(A,B)"),
    ("size", "#.() int", "string bytes list(A) map(A,B)"),
    ("contains startsWith endsWith matches", "string.(string) bool", ""),
    ("matches", "(string, string) bool", ""),
    ("find", "string.(string) string", ""),
    ("findAll split", "string.(string) list(string)", ""),
    ("findAll split", "string.(string, int) list(string)", ""),
    ("charAt substring", "string.(int) string", ""),
    ("substring", "string.(int, int) string", ""),
    ("indexOf lastIndexOf", "string.(string) int", ""),
    ("indexOf lastIndexOf", "string.(string, int) int", ""),
    ("lowerAscii upperAscii trim", "string.() string", ""),
    ("replace", "string.(string, string) string", ""),
    ("replace", "string.(string, string, int) string", ""),
    ("format", "string.(list(A)) string", ""),
    ("strings.quote", "(string) string", ""),
    ("join", "list(string).() string", ""),
    ("join", "list(string).(string) string", ""),
    // Lists and sets
    ("indexOf lastIndexOf", "list(A).(A) int", ""),
    ("isSorted", "list(#).() bool", ORDERED),
    ("min max", "list(#).() #", ORDERED),
    ("sum", "list(#).() #", "int uint double duration"),
    ("sort", "list(#).() list(#)", ORDERED),
    ("distinct reverse", "list(A).() list(A)", ""),
    ("slice", "list(A).(int, int) list(A)", ""),
    ("flatten", "list(list(A)).() list(A)", ""),
    ("flatten", "list(A).(int) list(dyn)", ""),
    ("first last", "list(A).() optional(A)", ""),
    ("lists.range", "(int) list(int)", ""),
    ("sets.contains sets.equivalent sets.intersects", "(list(A), list(A)) bool", ""),
    // Optional values
    ("optional.none", "() optional(A)", ""),
    ("optional.of optional.ofNonZeroValue", "(A) optional(A)", ""),
    ("hasValue", "optional(A).() bool", ""),
    ("value", "optional(A).() A", ""),
    ("or", "optional(A).(optional(A)) optional(A)", ""),
    ("orValue", "optional(A).(A) A", ""),
    // URLs and addresses
    ("isURL isIP isCIDR ip.isCanonical isQuantity isSemver", "(string) bool", ""),
    ("url", "(string) URL", ""),
    ("getScheme getHost getHostname getPort getEscapedPath", "URL.() string", ""),
    ("getQuery", "URL.() map(string, list(string))", ""),
    ("ip", "(string) IP", ""),
    ("family", "IP.() int", ""),
    ("isUnspecified isLoopback isLinkLocalMulticast isLinkLocalUnicast isGlobalUnicast", "IP.() bool", ""),
    ("cidr", "(string) CIDR", ""),
    ("containsIP", "CIDR.(#) bool", "IP string"),
    ("containsCIDR", "CIDR.(#) bool", "CIDR string"),
    ("ip", "CIDR.() IP", ""),
    ("masked", "CIDR.() CIDR", ""),
    ("prefixLength", "CIDR.() int", ""),
    // Quantities and versions
    ("quantity", "(string) Quantity", ""),
    ("isInteger", "Quantity.() bool", ""),
    ("asInteger sign", "Quantity.() int", ""),
    ("sign", "(Quantity) int", ""),
    ("asApproximateFloat", "Quantity.() double", ""),
    ("add sub", "Quantity.(#) Quantity", "Quantity int"),
    ("semver", "(string) Semver", ""),
    ("semver", "(string, bool) Semver", ""),
    ("isSemver", "(string, bool) bool", ""),
    ("major minor patch", "Semver.() int", ""),
    ("isGreaterThan isLessThan", "#.(#) bool", "Quantity Semver"),
    ("compareTo", "#.(#) int", "Quantity Semver"),
    // Formats
    (
        "format.dns1123Label format.dns1123Subdomain format.dns1035Label format.qualifiedName format.labelValue \
         format.dns1123LabelPrefix format.dns1123SubdomainPrefix format.dns1035LabelPrefix format.uri format.uuid \
         format.byte format.date format.datetime",
        "() Format",
        "",
    ),
    ("format.named", "(string) optional(Format)", ""),
    ("validate", "Format.(string) optional(list(string))", ""),
];

static SIGNATURES: LazyLock<HashMap<&str, Vec<Signature>>> = LazyLock::new(|| {
    let mut all: HashMap<&str, Vec<Signature>> = HashMap::new();
    for (names, text, choices) in TABLE {
        for name in names.split(' ') {
            all.entry(name).or_default().extend(choices.split(' ').map(|it| Signature::read(text, it)));
        }
    }
    all
});

pub(super) fn of(function: &str) -> Option<&'static [Signature]> {
    SIGNATURES.get(function).map(Vec::as_slice)
}

pub(super) struct Signature {
    is_method: bool,
    operands: Vec<Type<'static>>,
    result: Type<'static>,
}

/// What `A` and `B` stand for in one call.
type Bindings<'a> = [Type<'a>; 2];

impl Signature {
    fn read(text: &'static str, choice: &'static str) -> Self {
        let words = |text: &'static str| text.split(['(', ')', ',', '.', ' ']).filter(|it| !it.is_empty());
        let mut words = words(text).flat_map(|word| words(if word == "#" { choice } else { word }));
        let mut operands: Vec<Type> = std::iter::from_fn(|| read_type(&mut words)).collect();
        Self { is_method: !text.starts_with('('), result: operands.pop().unwrap_or(Type::Unknown), operands }
    }

    /// The type of a call's result, if the call fits. A method's first operand is its receiver.
    pub(super) fn apply<'a>(&self, is_method: bool, operands: &[Type<'a>]) -> Option<Type<'a>> {
        if is_method != self.is_method || operands.len() != self.operands.len() {
            return None;
        }
        let mut bindings = [Type::Open, Type::Open];
        self.operands
            .iter()
            .zip(operands)
            .try_for_each(|(wanted, given)| fit(wanted, given, &mut bindings))?;
        let result: &Type<'a> = &self.result;
        Some(result.map_leaves(&|leaf| match leaf {
            Type::Parameter(number) => bindings[*number].clone(),
            other => other.clone(),
        }))
    }
}

fn read_type(words: &mut impl Iterator<Item = &'static str>) -> Option<Type<'static>> {
    Some(match words.next()? {
        "A" => Type::Parameter(0),
        "B" => Type::Parameter(1),
        "dyn" => Type::Unknown,
        "list" => Type::list(read_type(words)?),
        "map" => Type::map(read_type(words)?, read_type(words)?),
        "optional" => Type::optional(read_type(words)?),
        name => Type::Plain(name),
    })
}

fn fit<'a>(wanted: &Type<'a>, given: &Type<'a>, bindings: &mut Bindings<'a>) -> Option<()> {
    match (wanted, given) {
        (Type::Parameter(number), _) => bindings[*number] = bindings[*number].join(given)?,
        (Type::Generic(kind, wanted), Type::Generic(other, given)) if kind == other => {
            wanted.iter().zip(given).try_for_each(|(wanted, given)| fit(wanted, given, bindings))?;
        }
        (Type::Generic(_, inner), _) => {
            wanted.join(given)?;
            inner.iter().try_for_each(|wanted| fit(wanted, &Type::Unknown, bindings))?;
        }
        _ => _ = wanted.join(given)?,
    }
    Some(())
}
