//! Go's syntax for numbers, which template literals, sprig's conversions and Kubernetes' YAML all accept.

/// Whether the number is negative, and its text without the sign.
fn split_sign(text: &str) -> (bool, &str) {
    match text.strip_prefix('-') {
        Some(unsigned) => (true, unsigned),
        None => (false, text.strip_prefix('+').unwrap_or(text)),
    }
}

fn split_radix(unsigned: &str) -> Option<(u32, &str)> {
    let radix = match unsigned.get(..2)? {
        "0x" | "0X" => 16,
        "0o" | "0O" => 8,
        "0b" | "0B" => 2,
        _ => return None,
    };
    Some((radix, &unsigned[2..]))
}

/// An underscore must follow a digit or a radix prefix, and precede a digit.
fn without_underscores(digits: &str, radix: u32, has_prefix: bool) -> Option<String> {
    let is_digit = |neighbour: Option<char>| neighbour.is_some_and(|digit| digit.is_digit(radix));
    let is_placed_well = |(at, _): (usize, &str)| {
        (is_digit(digits[..at].chars().next_back()) || at == 0 && has_prefix)
            && is_digit(digits[at + 1..].chars().next())
    };
    digits.match_indices('_').all(is_placed_well).then(|| digits.replace('_', ""))
}

/// Parses an integer that fits an `int64`, or a `uint64` if it has no sign. A leading zero means octal.
pub fn parse_integer(text: &str) -> Option<i128> {
    let (is_negative, unsigned) = split_sign(text);
    let prefixed = split_radix(unsigned);
    let (radix, digits) = prefixed.unwrap_or((if unsigned.starts_with('0') { 8 } else { 10 }, unsigned));
    let digits =
        without_underscores(digits, radix, prefixed.is_some()).filter(|rest| !rest.starts_with('+'))?;
    let magnitude = i128::from(u64::from_str_radix(&digits, radix).ok()?);
    let number = if is_negative { -magnitude } else { magnitude };
    (unsigned.len() == text.len() || i64::try_from(number).is_ok()).then_some(number)
}

/// Returns `None` for a number that is too large for a `float64`, although it accepts `inf`.
pub fn parse_float(text: &str) -> Option<f64> {
    let (is_negative, unsigned) = split_sign(text);
    let magnitude = match (unsigned.to_ascii_lowercase().as_str(), split_radix(unsigned)) {
        ("inf" | "infinity", _) => f64::INFINITY,
        ("nan", _) if unsigned.len() == text.len() => f64::NAN,
        _ if unsigned.starts_with(['+', '-']) => return None,
        (_, Some((16, digits))) => parse_hexadecimal(&without_underscores(digits, 16, true)?)?,
        _ => without_underscores(unsigned, 10, false)?
            .parse()
            .ok()
            .filter(|number: &f64| number.is_finite())?,
    };
    Some(if is_negative { -magnitude } else { magnitude })
}

fn parse_hexadecimal(text: &str) -> Option<f64> {
    let (mantissa, exponent) = text.split_once(['p', 'P'])?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = Some(format!("{whole}{fraction}")).filter(|digits| !digits.starts_with('+'))?;
    let mantissa = u128::from_str_radix(&digits, 16).ok()? as f64;
    let exponent = i32::from(exponent.parse::<i16>().ok()?) - 4 * i32::try_from(fraction.len()).ok()?;
    // The power is applied in two halves, because the whole power may be out of range when the product is not.
    let number = mantissa * 2f64.powi(exponent / 2) * 2f64.powi(exponent - exponent / 2);
    number.is_finite().then_some(number)
}

/// Go's `int64(number)`. For a number that is out of range, Go's result depends on the processor. This gives amd64's.
pub fn truncate(number: f64) -> i64 {
    if number.abs() < 2f64.powi(63) { number as i64 } else { i64::MIN }
}
