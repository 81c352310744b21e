//! The constraints of `semverCompare`, such as `>= 1.30.0-0, < 1.33 || ~2.1`.

use super::semver::{self, Version};

/// Longer operators come first, so that `>=` is not read as `>`.
const OPERATORS: [&str; 11] = ["!=", ">=", "=>", "<=", "=<", "~>", "=", ">", "<", "~", "^"];
const SPACE: [char; 5] = [' ', '\t', '\n', '\r', '\x0c'];

/// Whether `version` satisfies `constraint`, or `None` if the constraint is invalid.
pub fn is_satisfied_by(constraint: &str, version: &Version) -> Option<bool> {
    if constraint.split("||").skip(1).any(starts_with_bare_range) {
        return None;
    }
    let alternatives: Vec<Vec<Bound>> = constraint.split("||").map(bounds).collect::<Option<_>>()?;
    Some(alternatives.iter().any(|bounds| {
        let takes_prereleases = bounds.iter().any(|bound| !bound.version.prerelease.is_empty());
        (takes_prereleases || version.prerelease.is_empty())
            && bounds.iter().all(|bound| bound.is_satisfied_by(version))
    }))
}

/// Whether the text starts with a range and no space before it. Such a constraint is refused: in `1||2 - 3`, Go reads
/// the `||` as part of the range's first version, and then fails or gives a different meaning.
fn starts_with_bare_range(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_digit() || "xX*".contains(first))
        && word(text).1.starts_with('-')
}

fn bounds(text: &str) -> Option<Vec<Bound>> {
    let mut bounds = Vec::new();
    let mut rest = text.trim_start_matches(SPACE);
    loop {
        let operator = OPERATORS.into_iter().find(|operator| rest.starts_with(operator)).unwrap_or_default();
        let (version, after) = word(&rest[operator.len()..]);
        match after.strip_prefix('-').filter(|after| operator.is_empty() && after.starts_with(SPACE)) {
            Some(after) => {
                let (last, after) = word(after);
                bounds.extend([Bound::parse(">=", version)?, Bound::parse("<=", last)?]);
                rest = after;
            }
            None => {
                bounds.push(Bound::parse(operator, version)?);
                rest = after;
            }
        }
        if rest.is_empty() {
            return Some(bounds);
        }
        rest = rest.strip_prefix(',').unwrap_or(rest).trim_start_matches(SPACE);
    }
}

/// The next word and what follows it, without the space around the word.
fn word(text: &str) -> (&str, &str) {
    let text = text.trim_start_matches(SPACE);
    let (word, rest) =
        text.split_at(text.find(|next| next == ',' || SPACE.contains(&next)).unwrap_or(text.len()));
    (word, rest.trim_start_matches(SPACE))
}

struct Bound {
    operator: &'static str,
    /// The version, with zeros for the numbers that are absent or wildcards.
    version: Version,
    /// How many numbers come before the first that is a wildcard or absent.
    given: usize,
}

impl Bound {
    fn parse(operator: &'static str, text: &str) -> Option<Self> {
        let (core, prerelease, _) = semver::split(text)?;
        let parts: Vec<&str> = core.split('.').collect();
        let is_part = |part: &&str| {
            !part.is_empty() && part.chars().all(|character| "0123456789xX*".contains(character))
        };
        if parts.len() > 3 || !parts.iter().all(is_part) {
            return None;
        }
        let given = parts.iter().take_while(|part| !["x", "X", "*"].contains(part)).count();
        let numbers = if given == 0 { "0".to_owned() } else { parts[..given].join(".") };
        let dash = if prerelease.is_empty() { "" } else { "-" };
        Some(Self { operator, version: Version::parse(&format!("{numbers}{dash}{prerelease}"))?, given })
    }

    fn is_satisfied_by(&self, version: &Version) -> bool {
        let order = version.precedence(&self.version);
        let order_of_first = |count: usize| version.numbers[..count].cmp(&self.version.numbers[..count]);
        let is_from_here_within = |count: usize| order.is_ge() && order_of_first(count).is_eq();
        // A lone wildcard means "any version" only with some operators. With the others it behaves much like 0.0.0.
        match (self.operator, self.given) {
            ("<", _) => order.is_lt(),
            (">=" | "=>", _) => order.is_ge(),
            (">", 0 | 3) => order.is_gt(),
            (">", given) => order_of_first(given).is_gt(),
            ("<=" | "=<", 3) => order.is_le(),
            ("<=" | "=<", 0) => order_of_first(2).is_le(),
            ("<=" | "=<", given) => order_of_first(given).is_le(),
            ("!=", 1) => order_of_first(1).is_ne(),
            ("!=", 2) => order_of_first(2).is_ne() || version.prerelease != self.version.prerelease,
            ("!=", _) => order.is_ne(),
            ("^", given) => {
                let zeros = self.version.numbers.iter().take_while(|number| **number == 0).count();
                is_from_here_within((zeros + 1).min(if given == 0 { 3 } else { given }))
            }
            ("" | "=", 3) => order.is_eq(),
            (_, 0 | 3) if self.version.numbers == [0; 3] => order.is_ge(),
            (_, given) => is_from_here_within(given.min(2)),
        }
    }
}
