//! Formats strings and numbers for a `printf` verb and its flags.

use super::float::{self, Digits};
use super::{Flags, Printer, unsupported};
use crate::Result;
use crate::text::{characters, hex, is_printable, quote};
use crate::value::{IntType, Value};

impl Flags {
    fn sign(self, is_negative: bool) -> &'static str {
        match self {
            _ if is_negative => "-",
            Self { plus: true, .. } => "+",
            Self { space: true, .. } => " ",
            _ => "",
        }
    }

    fn fills_with_zeros(self) -> bool {
        self.zero && !self.minus
    }
}

impl Printer<'_> {
    pub(super) fn pad(&mut self, bytes: &[u8]) -> Result<()> {
        self.pad_with(if self.flags.fills_with_zeros() { b"0" } else { b" " }, bytes)
    }

    fn pad_with(&mut self, filler: &[u8], bytes: &[u8]) -> Result<()> {
        let lacking = self.flags.width - characters(bytes).take(self.flags.width).count();
        let (before, after) = if self.flags.minus { (0, lacking) } else { (lacking, 0) };
        self.output.repeat(filler, before)?;
        self.output.push(bytes)?;
        self.output.repeat(filler, after)
    }

    pub(super) fn string(&mut self, bytes: &[u8], verb: char) -> Result<()> {
        let flags = self.flags;
        if matches!(verb, 'x' | 'X') {
            return self.hexadecimal_string(bytes, verb);
        }
        let bytes = match flags.precision {
            Some(most) => {
                self.budget.spend_bytes(bytes.len())?;
                &bytes[..characters(bytes).take(most).map(|(_, bytes)| bytes.len()).sum()]
            }
            None => bytes,
        };
        if verb != 'q' && !flags.go_syntax {
            return self.pad(bytes);
        }
        let needs_escape = |next: char| next.is_ascii_control() && next != '\t' || "`\u{feff}".contains(next);
        match str::from_utf8(bytes) {
            Ok(text) if flags.sharp && !text.contains(needs_escape) => {
                self.pad(format!("`{text}`").as_bytes())
            }
            _ => self.pad(quote(bytes, '"', flags.plus).as_bytes()),
        }
    }

    fn hexadecimal_string(&mut self, bytes: &[u8], verb: char) -> Result<()> {
        let bytes = &bytes[..bytes.len().min(self.flags.precision.unwrap_or(usize::MAX))];
        let prefix = if self.flags.sharp { "0x" } else { "" };
        let groups = bytes.chunks(if self.flags.space { 1 } else { usize::MAX });
        let groups: Vec<String> = groups.map(|group| format!("{prefix}{}", hex(group))).collect();
        self.pad(in_case_of(verb, groups.join(" ")).as_bytes())
    }

    pub(super) fn integer(&mut self, number: i128, of: IntType, verb: char) -> Result<()> {
        let flags = self.flags;
        if matches!(verb, 'c' | 'q' | 'U') {
            return self.code_point(number, verb);
        }
        if number == 0 && flags.precision == Some(0) {
            return self.pad_with(b" ", b"");
        }
        let is_go_unsigned = flags.go_syntax && matches!(of, IntType::Uint8 | IntType::Uint64);
        let magnitude = number.unsigned_abs();
        let (digits, prefix) = match verb {
            'b' => (format!("{magnitude:b}"), "0b"),
            'o' | 'O' => (format!("{magnitude:o}"), "0"),
            _ if is_go_unsigned || matches!(verb, 'x' | 'X') => (format!("{magnitude:x}"), "0x"),
            _ => (magnitude.to_string(), ""),
        };
        let sign = flags.sign(number < 0);
        let filled = if flags.fills_with_zeros() { flags.width.saturating_sub(sign.len()) } else { 0 };
        let digits = with_zeros(&digits, flags.precision.unwrap_or(filled));
        let has_prefix = (flags.sharp || is_go_unsigned) && !(prefix == "0" && digits.starts_with('0'));
        let prefix = if has_prefix { prefix } else { "" };
        let text = match verb {
            'O' => format!("{sign}0o{prefix}{digits}"),
            _ => in_case_of(verb, format!("{sign}{prefix}{digits}")),
        };
        self.pad_with(b" ", text.as_bytes())
    }

    fn code_point(&mut self, number: i128, verb: char) -> Result<()> {
        let character = u32::try_from(number).ok().and_then(char::from_u32);
        let text = character.unwrap_or(char::REPLACEMENT_CHARACTER).to_string();
        match verb {
            'c' => self.pad(text.as_bytes()),
            'q' => self.pad(quote(text.as_bytes(), '\'', self.flags.plus).as_bytes()),
            _ => {
                let code = with_zeros(&format!("{:04X}", number as u64), self.flags.precision.unwrap_or(0));
                let is_shown = self.flags.sharp && character.is_some_and(is_printable);
                let shown = if is_shown { format!(" '{text}'") } else { String::new() };
                self.pad_with(b" ", format!("U+{code}{shown}").as_bytes())
            }
        }
    }

    pub(super) fn float(&mut self, number: f64, verb: char) -> Result<()> {
        let flags = self.flags;
        if number.is_nan() {
            return self.pad_with(b" ", format!("{}NaN", flags.sign(false)).as_bytes());
        }
        let sign = flags.sign(number.is_sign_negative());
        if number.is_infinite() {
            return self
                .pad_with(b" ", format!("{}Inf", if sign.is_empty() { "+" } else { sign }).as_bytes());
        }
        self.budget.spend(flags.precision.unwrap_or(0) / 4)?;
        let unsigned =
            notation(number, verb, flags).ok_or_else(|| unsupported(verb, &Value::Float(number)))?;
        let filled = if flags.fills_with_zeros() { flags.width.saturating_sub(sign.len()) } else { 0 };
        self.pad_with(b" ", format!("{sign}{}", with_zeros(&in_case_of(verb, unsigned), filled)).as_bytes())
    }
}

/// The number without its sign, or `None` if this combination of verb and flags is not supported.
fn notation(number: f64, verb: char, flags: Flags) -> Option<String> {
    // No float has more than 1100 decimals, and Rust's formatter panics if the precision is much greater.
    let precision = Some(flags.precision.unwrap_or(6)).filter(|precision| *precision <= 1100)?;
    let (text, least_digits) = match verb {
        'b' => {
            let (whole, power) = float::binary_parts(number);
            return Some(format!("{whole}p{power:+}"));
        }
        'x' | 'X' => return (!flags.sharp && flags.precision.is_none()).then(|| float::hexadecimal(number)),
        'e' | 'E' => (Digits::rounded(number, precision + 1).scientific(), 0),
        'f' | 'F' => (format!("{:.precision$}", number.abs()), 0),
        _ if flags.precision.is_none() => (Digits::shortest(number).general(precision), precision),
        _ => (Digits::rounded(number, precision).general(precision.max(1)), precision),
    };
    if !flags.sharp {
        return Some(text);
    }
    let (mantissa, exponent) = text.split_at(text.find('e').unwrap_or(text.len()));
    let significant = mantissa.replace('.', "").trim_start_matches('0').len().max(1);
    let point = if mantissa.contains('.') { "" } else { "." };
    Some(format!("{mantissa}{point}{}{exponent}", "0".repeat(least_digits.saturating_sub(significant))))
}

fn with_zeros(digits: &str, length: usize) -> String {
    "0".repeat(length.saturating_sub(digits.len())) + digits
}

fn in_case_of(verb: char, text: String) -> String {
    if verb.is_ascii_uppercase() { text.to_ascii_uppercase() } else { text }
}
