//! Go's durations: a number of nanoseconds that fits in an `i64`.

use crate::Result;
use crate::functions::call::Call;
use crate::value::{IntType, Value};

const SECOND: u64 = 1_000_000_000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

/// Sprig's `duration`. It reads only a string or an `int64`, and takes any other value as no seconds.
pub fn from_seconds(call: &Call) -> Result<Value> {
    let seconds = match call.any(0) {
        Value::String(_) => crate::functions::convert::atoi(call.bytes(0)?),
        Value::Int(seconds, IntType::Int64) => *seconds as i64,
        _ => 0,
    };
    Ok(Value::string(format(seconds.wrapping_mul(SECOND as i64))))
}

/// Sprig's `durationRound`, which counts the largest unit that the duration exceeds, and drops the sign.
pub fn round(call: &Call) -> Result<Value> {
    let length = match call.any(0) {
        Value::String(_) => parse(call, 0)?.unwrap_or(0).unsigned_abs(),
        Value::Int(nanoseconds, IntType::Int64) => nanoseconds.unsigned_abs() as u64,
        value if value.as_time().is_some() => {
            return Err("the time since a date depends on the clock, so it would replace Machines".into());
        }
        _ => 0,
    };
    let units = [(365 * DAY, "y"), (30 * DAY, "mo"), (DAY, "d"), (HOUR, "h"), (MINUTE, "m"), (SECOND, "s")];
    let largest = units.into_iter().find(|(unit, _)| length > *unit);
    Ok(Value::string(largest.map_or("0s".to_owned(), |(unit, name)| format!("{}{name}", length / unit))))
}

fn format(nanoseconds: i64) -> String {
    let length = nanoseconds.unsigned_abs();
    let decimal = |amount: u64, places: u32| {
        let (unit, width) = (10_u64.pow(places), places as usize);
        let text = format!("{}.{:0width$}", amount / unit, amount % unit);
        text.trim_end_matches('0').trim_end_matches('.').to_owned()
    };
    let seconds = decimal(length % MINUTE, 9);
    let text = match length {
        1..1000 => format!("{length}ns"),
        1000..1_000_000 => format!("{}µs", decimal(length, 3)),
        1_000_000..SECOND => format!("{}ms", decimal(length, 6)),
        0 | SECOND..MINUTE => format!("{seconds}s"),
        MINUTE..HOUR => format!("{}m{seconds}s", length / MINUTE),
        HOUR.. => format!("{}h{}m{seconds}s", length / HOUR, length % HOUR / MINUTE),
    };
    if nanoseconds < 0 { format!("-{text}") } else { text }
}

/// Reads an argument such as `-1h30.5m`. Gives `None` if it is malformed or out of range.
pub fn parse(call: &Call, position: usize) -> Result<Option<i64>> {
    let bytes = call.bytes(position)?;
    call.budget.spend(bytes.len() / 2)?;
    Ok(str::from_utf8(bytes).ok().and_then(sum_of_terms))
}

fn sum_of_terms(text: &str) -> Option<i64> {
    let mut rest = text.strip_prefix(['-', '+']).filter(|rest| !rest.is_empty()).unwrap_or(text);
    if rest == "0" {
        return Some(0);
    }
    let is_numeric = |character: char| character == '.' || character.is_ascii_digit();
    let mut sum: Option<i128> = None;
    while !rest.is_empty() {
        let (amount, after) = rest.split_at(rest.find(|character| !is_numeric(character))?);
        let (unit, after) = after.split_at(after.find(is_numeric).unwrap_or(after.len()));
        sum = Some(sum.unwrap_or(0) + term(amount, unit)?);
        rest = after;
    }
    (if text.starts_with('-') { -sum? } else { sum? }).try_into().ok()
}

fn term(amount: &str, unit: &str) -> Option<i128> {
    let unit = match unit {
        "ns" => 1,
        "us" | "µs" | "μs" => 1000,
        "ms" => 1_000_000,
        "s" => SECOND,
        "m" => MINUTE,
        "h" => HOUR,
        _ => return None,
    };
    let (whole, fraction) = amount.split_once('.').unwrap_or((amount, ""));
    if fraction.contains('.') || whole.is_empty() && fraction.is_empty() {
        return None;
    }
    let whole: u64 = if whole.is_empty() { 0 } else { whole.parse().ok()? };
    // Go keeps as many digits of the fraction as fit in 63 bits, and scales them in floating point.
    let kept = fraction.bytes().scan((0_u64, 1.0), |(digits, scale), digit| {
        *digits = digits.checked_mul(10)?.checked_add((digit - b'0').into()).filter(|it| *it <= 1 << 63)?;
        *scale *= 10.0;
        Some(*digits as f64 * (unit as f64 / *scale))
    });
    Some(i128::from(whole) * i128::from(unit) + kept.last().unwrap_or(0.0) as i128)
}
