//! Sprig's arithmetic and sequences. Integers wrap around. Floats are added and multiplied as decimals.

use num_bigint::BigInt;

use super::call::Parameter::{Any, Float, Int};
use super::call::{Call, Function, fixed, variadic};
use super::convert::{to_float, to_int};
use crate::Result;
use crate::bounds::join;
use crate::format::float::Digits;
use crate::value::{ListOf, Value};

const DIVISION_BY_ZERO: &str = "division by zero";
const QUOTIENT_DECIMALS: i32 = 16;

pub const FUNCTIONS: &[Function] = &[
    variadic("add", &[Any], |call| integers(call, i64::wrapping_add)),
    fixed("add1", &[Any], |call| Ok(Value::int64(to_int(call, 0)?.wrapping_add(1)))),
    fixed("sub", &[Any, Any], |call| integers(call, i64::wrapping_sub)),
    variadic("mul", &[Any, Any], |call| integers(call, i64::wrapping_mul)),
    fixed("div", &[Any, Any], |call| division(call, i64::wrapping_div)),
    fixed("mod", &[Any, Any], |call| division(call, i64::wrapping_rem)),
    variadic("max", &[Any, Any], |call| integers(call, i64::max)),
    variadic("biggest", &[Any, Any], |call| integers(call, i64::max)),
    variadic("min", &[Any, Any], |call| integers(call, i64::min)),
    variadic("addf", &[Any], |call| decimals(call, Decimal::add)),
    fixed("add1f", &[Any], |call| {
        Ok(Decimal::new(to_float(call, 0)?)?.add(Decimal::new(1.0)?)?.into_value())
    }),
    variadic("subf", &[Any, Any], |call| {
        decimals(call, |left, right| left.add(Decimal { units: -right.units, ..right }))
    }),
    variadic("mulf", &[Any, Any], |call| decimals(call, Decimal::multiply)),
    variadic("divf", &[Any, Any], |call| decimals(call, Decimal::divide)),
    variadic("maxf", &[Any, Any], |call| greatest(call, 1.0)),
    variadic("minf", &[Any, Any], |call| greatest(call, -1.0)),
    fixed("floor", &[Any], |call| Ok(Value::Float(to_float(call, 0)?.floor()))),
    fixed("ceil", &[Any], |call| Ok(Value::Float(to_float(call, 0)?.ceil()))),
    variadic("round", &[Any, Int, Float], round),
    fixed("until", &[Int], |call| {
        let end = call.int(0)?;
        sequence(call, 0, end, end.signum()).map(int_list)
    }),
    fixed("untilStep", &[Int, Int, Int], |call| {
        sequence(call, call.int(0)?, call.int(1)?, call.int(2)?).map(int_list)
    }),
    variadic("seq", &[Int], seq),
];

fn integers(call: &Call, combine: fn(i64, i64) -> i64) -> Result<Value> {
    let mut later = 1..call.arguments.len();
    later.try_fold(to_int(call, 0)?, |left, at| Ok(combine(left, to_int(call, at)?))).map(Value::int64)
}

fn division(call: &Call, divide: fn(i64, i64) -> i64) -> Result<Value> {
    if to_int(call, 1)? == 0 { Err(DIVISION_BY_ZERO.into()) } else { integers(call, divide) }
}

/// The greatest argument, or the least if `direction` is -1. As in Go, an infinity in that direction is the result even
/// if there is a NaN. Otherwise any NaN makes the result NaN.
fn greatest(call: &Call, direction: f64) -> Result<Value> {
    let mut greatest = f64::NEG_INFINITY;
    for position in 0..call.arguments.len() {
        let next = to_float(call, position)? * direction;
        greatest = match [greatest, next] {
            pair if pair.contains(&f64::INFINITY) => f64::INFINITY,
            _ if greatest.is_nan() || next.is_nan() => f64::NAN,
            _ => std::cmp::max_by(greatest, next, f64::total_cmp),
        };
    }
    Ok(Value::Float(greatest * direction))
}

/// The fraction keeps its sign when it is compared with the threshold, so negative numbers round down.
fn round(call: &Call) -> Result<Value> {
    let places = call.int(1)?;
    // Larger powers of ten are not exact as floats, and each maths library rounds them differently.
    if places.unsigned_abs() > 22 {
        return Err("more than 22 places are not supported".into());
    }
    let power = 10i128.pow(places.unsigned_abs() as u32) as f64;
    let scale = if places < 0 { 1.0 / power } else { power };
    let threshold = if call.arguments.len() > 2 { to_float(call, 2)? } else { 0.5 };
    let scaled = to_float(call, 0)? * scale;
    Ok(Value::Float(if scaled.fract() >= threshold { scaled.ceil() } else { scaled.floor() } / scale))
}

/// The numbers from `start` up to but not including `end`. It is empty if `step` does not lead towards `end`.
fn sequence(call: &Call, start: i64, end: i64, step: i64) -> Result<Vec<i64>> {
    let distance = i128::from(end) - i128::from(start);
    if step == 0 || distance.signum() != step.signum().into() {
        return Ok(Vec::new());
    }
    let count = distance.unsigned_abs().div_ceil(step.unsigned_abs().into()).try_into().unwrap_or(usize::MAX);
    call.budget.spend(count)?;
    Ok(std::iter::successors(Some(start), |number| number.checked_add(step)).take(count).collect())
}

fn int_list(numbers: Vec<i64>) -> Value {
    Value::list(ListOf::Ints, numbers.into_iter().map(Value::int).collect())
}

fn seq(call: &Call) -> Result<Value> {
    let (start, step, last) = match call.arguments.len() {
        1 => (1, None, call.int(0)?),
        2 => (call.int(0)?, None, call.int(1)?),
        3 => (call.int(0)?, Some(call.int(1)?), call.int(2)?),
        _ => return Ok(Value::string("")),
    };
    let direction = if last < start { -1 } else { 1 };
    let numbers = sequence(call, start, last.wrapping_add(direction), step.unwrap_or(direction))?;
    join(numbers.iter().map(i64::to_string), b" ").map(Value::string)
}

fn decimals(call: &Call, combine: fn(Decimal, Decimal) -> Result<Decimal>) -> Result<Value> {
    let mut result = Decimal::new(to_float(call, 0)?)?;
    for position in 1..call.arguments.len() {
        result = combine(result, Decimal::new(to_float(call, position)?)?)?;
        // Multiplying and printing take time that is quadratic in the digits.
        let words = (result.units.bits() / 64) as usize + result.exponent.unsigned_abs() as usize / 16;
        call.budget.spend(words.saturating_mul(words) / 16 + 4)?;
    }
    Ok(result.into_value())
}

/// `units` times ten to the `exponent`.
struct Decimal {
    units: BigInt,
    exponent: i32,
}

impl Decimal {
    fn new(number: f64) -> Result<Self> {
        let Digits { digits, exponent } = Digits::shortest(number);
        let units: BigInt = digits.parse().map_err(|_| "a number is not finite")?;
        Ok(Self {
            units: if number < 0.0 { -units } else { units },
            exponent: exponent + 1 - digits.len() as i32,
        })
    }

    /// The units that express this number with the given exponent, which must not be above `self.exponent`.
    fn units_at(&self, exponent: i32) -> BigInt {
        &self.units * BigInt::from(10).pow(self.exponent.abs_diff(exponent))
    }

    fn add(self, other: Self) -> Result<Self> {
        let exponent = self.exponent.min(other.exponent);
        Ok(Self { units: self.units_at(exponent) + other.units_at(exponent), exponent })
    }

    fn multiply(self, other: Self) -> Result<Self> {
        Ok(Self { units: self.units * other.units, exponent: self.exponent + other.exponent })
    }

    /// Halves are rounded away from zero.
    fn divide(mut self, other: Self) -> Result<Self> {
        self.exponent += QUOTIENT_DECIMALS;
        let exponent = self.exponent.min(other.exponent);
        let doubled = self.units_at(exponent) * BigInt::from(2);
        let halves = doubled.checked_div(&other.units_at(exponent)).ok_or(DIVISION_BY_ZERO)?;
        Ok(Self { units: &halves / 2 + &halves % 2, exponent: -QUOTIENT_DECIMALS })
    }

    fn into_value(self) -> Value {
        Value::Float(format!("{}e{}", self.units, self.exponent).parse().unwrap_or(f64::NAN))
    }
}
