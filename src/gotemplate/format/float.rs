//! Writes a finite float in Go's notations. Except for [`json`], these functions leave out the sign.

use std::fmt::LowerExp;
use std::str::FromStr;

/// A number's decimal digits, and the power of ten of the first digit.
pub struct Digits {
    pub digits: String,
    pub exponent: i32,
}

impl Digits {
    /// The fewest digits that parse back to the same number.
    pub fn shortest<Float: LowerExp + FromStr + PartialEq>(number: Float) -> Self {
        let shortest = Self::parse(&format!("{number:e}"));
        // If two shortest forms are equally near to the number, Rust picks the higher and Go picks the even one.
        let even = format!("{number:.*e}", shortest.digits.len() - 1);
        if even.parse().ok() == Some(number) { Self::parse(&even) } else { shortest }
    }

    pub fn rounded(number: f64, count: usize) -> Self {
        Self::parse(&format!("{:.*e}", count.saturating_sub(1), number.abs()))
    }

    fn parse(scientific: &str) -> Self {
        let (mantissa, exponent) = scientific.split_once('e').unwrap_or((scientific, "0"));
        Self { digits: mantissa.replace(['-', '.'], ""), exponent: exponent.parse().unwrap_or(0) }
    }

    pub fn scientific(&self) -> String {
        let (first, rest) = self.digits.split_at(1);
        format!("{first}{}{rest}e{:+03}", if rest.is_empty() { "" } else { "." }, self.exponent)
    }

    fn positional(&self) -> String {
        let digits = &self.digits;
        match usize::try_from(self.exponent + 1) {
            Ok(whole) if whole >= digits.len() => format!("{digits:0<whole$}"),
            Ok(whole @ 1..) => format!("{}.{}", &digits[..whole], &digits[whole..]),
            _ => format!("0.{}{digits}", "0".repeat(self.exponent.unsigned_abs() as usize - 1)),
        }
    }

    /// The notation of `%g`: scientific if the exponent is below -4, or there are more than `max_whole_digits` before
    /// the point.
    pub fn general(mut self, max_whole_digits: usize) -> String {
        self.digits.truncate(self.digits.trim_end_matches('0').len().max(1));
        let is_ordinary = (-4..max_whole_digits as i64).contains(&self.exponent.into());
        if is_ordinary { self.positional() } else { self.scientific() }
    }
}

/// The number as Go's `encoding/json` writes it, with its sign.
pub fn json(number: f64) -> String {
    let digits = Digits::shortest(number);
    let is_ordinary = (-6..21).contains(&digits.exponent);
    let unsigned = if is_ordinary { digits.positional() } else { digits.scientific().replace("e-0", "e-") };
    format!("{}{unsigned}", if number.is_sign_negative() { "-" } else { "" })
}

/// The notation of `%x`.
pub fn hexadecimal(number: f64) -> String {
    let (mantissa, exponent) = binary_parts(number);
    if mantissa == 0 {
        return "0x0p+00".to_owned();
    }
    let shift = mantissa.leading_zeros() - 11;
    let fraction = format!(".{:013x}", (mantissa << shift) - (1 << 52));
    format!(
        "0x1{}p{:+03}",
        fraction.trim_end_matches('0').trim_end_matches('.'),
        exponent + 52 - shift as i32
    )
}

/// The mantissa and exponent for which the number's magnitude is `mantissa * 2^exponent`.
pub fn binary_parts(number: f64) -> (u64, i32) {
    let bits = number.abs().to_bits();
    let fraction = bits & ((1 << 52) - 1);
    match (bits >> 52) as i32 {
        0 => (fraction, -1074),
        biased => (fraction | 1 << 52, biased - 1075),
    }
}
