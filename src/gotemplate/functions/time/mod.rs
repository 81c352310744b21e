//! Sprig's functions for dates and durations that do not read the clock, and the methods of a time.

mod durations;
mod layout;
mod read;
mod write;

use std::cmp::Ordering;
use std::rc::Rc;

use jiff::SignedDuration;
use jiff::civil::{Date, DateTime, date};

use self::layout::Unit;
use super::call::Parameter::{self, Any, Int, Text};
use super::call::{Call, Function, fixed};
use crate::Result;
use crate::bounds::Budget;
use crate::value::{Struct, Value};

pub const FUNCTIONS: &[Function] = &[
    fixed("duration", &[Any], durations::from_seconds),
    fixed("durationRound", &[Any], durations::round),
    fixed("toDate", &[Text, Text], |call| Ok(parse(call)?.unwrap_or_else(Time::zero).into())),
    fixed("mustToDate", &[Text, Text], |call| {
        Ok(parse(call)?.ok_or("the text does not fit the layout")?.into())
    }),
    fixed("mustDateModify", &[Text, Parameter::Time], modify),
    fixed("must_date_modify", &[Text, Parameter::Time], modify),
    fixed("unixEpoch", &[Parameter::Time], |call| Ok(Value::string(time(call, 0)?.unix(SECOND).to_string()))),
];

pub const METHODS: &[Function] = &[
    fixed("Format", &[Text], |call| Ok(Value::string(write::format(time(call, 0)?, short(call, 1)?)))),
    fixed("String", &[], |call| Ok(Value::string(time(call, 0)?.text(call.budget)?))),
    fixed("Year", &[], |call| number(call, Unit::Year)),
    fixed("YearDay", &[], |call| number(call, Unit::DayOfYear)),
    fixed("Day", &[], |call| number(call, Unit::Day)),
    fixed("Hour", &[], |call| number(call, Unit::Hour)),
    fixed("Minute", &[], |call| number(call, Unit::Minute)),
    fixed("Second", &[], |call| number(call, Unit::Second)),
    fixed("Nanosecond", &[], |call| Ok(Value::int(time(call, 0)?.wall.subsec_nanosecond().into()))),
    fixed("Unix", &[], |call| Ok(Value::int64(time(call, 0)?.unix(SECOND)))),
    fixed("UnixMilli", &[], |call| Ok(Value::int64(time(call, 0)?.unix(1_000_000)))),
    fixed("UnixMicro", &[], |call| Ok(Value::int64(time(call, 0)?.unix(1000)))),
    fixed("UnixNano", &[], |call| Ok(Value::int64(time(call, 0)?.unix(1)))),
    fixed("UTC", &[], in_utc),
    fixed("Local", &[], in_utc),
    fixed("AddDate", &[Int, Int, Int], add_date),
    fixed("IsZero", &[], |call| Ok(Value::Bool(time(call, 0)?.since_epoch() == Time::zero().since_epoch()))),
    fixed("Before", &[Parameter::Time], |call| Ok(Value::Bool(order(call)?.is_lt()))),
    fixed("After", &[Parameter::Time], |call| Ok(Value::Bool(order(call)?.is_gt()))),
    fixed("Equal", &[Parameter::Time], |call| Ok(Value::Bool(order(call)?.is_eq()))),
    fixed("Compare", &[Parameter::Time], |call| Ok(Value::int(order(call)? as i64))),
];

const UTC: &str = "UTC";
const SECOND: i128 = 1_000_000_000;
/// The longest layout, and the longest text of a time.
const MAX_LENGTH: usize = 1024;
/// About what it costs to write a time.
const STEPS_PER_TIME: usize = 32;
const OUT_OF_RANGE: &str = "a year beyond 9999 or -9999 is not supported";

#[derive(Clone)]
pub struct Time {
    /// What a clock in the time's zone shows.
    wall: DateTime,
    /// How many seconds the zone is ahead of UTC.
    offset: i64,
    /// Empty if the zone has no name.
    zone: String,
}

impl Time {
    fn zero() -> Self {
        Self { wall: date(1, 1, 1).into(), offset: 0, zone: UTC.to_owned() }
    }

    /// As `%v` prints it.
    pub fn text(&self, budget: &Budget) -> Result<Vec<u8>> {
        budget.spend(STEPS_PER_TIME)?;
        Ok(write::format(self, b"2006-01-02 15:04:05.999999999 -0700 MST"))
    }

    /// The string that stands for the time in JSON.
    pub fn json(&self, budget: &Budget) -> Result<Vec<u8>> {
        budget.spend(STEPS_PER_TIME)?;
        if self.wall.year() < 0 || self.offset.abs() >= 24 * 3600 {
            return Err("the time has no form in JSON".into());
        }
        Ok(write::format(self, b"2006-01-02T15:04:05.999999999Z07:00"))
    }

    fn since_epoch(&self) -> SignedDuration {
        self.wall.duration_since(date(1970, 1, 1).into()) - SignedDuration::from_secs(self.offset)
    }

    /// As in Go, a count that does not fit wraps around.
    fn unix(&self, nanoseconds_per_unit: i128) -> i64 {
        self.since_epoch().as_nanos().div_euclid(nanoseconds_per_unit) as i64
    }

    fn shifted(&self, by: SignedDuration) -> Result<Self> {
        Ok(Self { wall: self.wall.checked_add(by).map_err(|_| OUT_OF_RANGE)?, ..self.clone() })
    }
}

impl From<Time> for Value {
    fn from(time: Time) -> Self {
        Self::Struct(Rc::new(Struct::Time(time)))
    }
}

fn time<'a>(call: &'a Call, position: usize) -> Result<&'a Time> {
    call.budget.spend(STEPS_PER_TIME)?;
    call.any(position).as_time().ok_or_else(|| format!("argument {} must be a time", position + 1))
}

/// A layout, or the text of a time. Each byte of it may be a piece of its own.
fn short<'a>(call: &'a Call, position: usize) -> Result<&'a [u8]> {
    let bytes = call.bytes(position)?;
    if bytes.len() > MAX_LENGTH {
        return Err(format!("a layout or a time exceeds the limit of {MAX_LENGTH} bytes"));
    }
    call.budget.spend(bytes.len()).map(|()| &**bytes)
}

fn parse(call: &Call) -> Result<Option<Time>> {
    read::parse(short(call, 0)?, short(call, 1)?).map(|(time, shift)| time.shifted(shift)).transpose()
}

fn modify(call: &Call) -> Result<Value> {
    let nanoseconds = durations::parse(call, 0)?.ok_or("the duration is invalid")?;
    Ok(time(call, 1)?.shifted(SignedDuration::from_nanos(nanoseconds))?.into())
}

fn number(call: &Call, unit: Unit) -> Result<Value> {
    Ok(Value::int(write::number(time(call, 0)?, unit)))
}

fn order(call: &Call) -> Result<Ordering> {
    Ok(time(call, 0)?.since_epoch().cmp(&time(call, 1)?.since_epoch()))
}

fn in_utc(call: &Call) -> Result<Value> {
    let time = time(call, 0)?;
    Ok(Time { wall: time.shifted(SignedDuration::from_secs(-time.offset))?.wall, ..Time::zero() }.into())
}

/// A day that the new month lacks runs over into the next, so a month after 31 January is early in March.
fn add_date(call: &Call) -> Result<Value> {
    let amount = |position| -> Result<i64> {
        Ok(i32::try_from(call.int(position)?).map_err(|_| OUT_OF_RANGE)?.into())
    };
    let old = time(call, 0)?;
    let field = |unit| write::number(old, unit);
    let months = (field(Unit::Year) + amount(1)?) * 12 + field(Unit::Month) - 1 + amount(2)?;
    let year = i16::try_from(months.div_euclid(12)).map_err(|_| OUT_OF_RANGE)?;
    let first = Date::new(year, months.rem_euclid(12) as i8 + 1, 1).map_err(|_| OUT_OF_RANGE)?;
    let days = SignedDuration::from_hours(24 * (field(Unit::Day) - 1 + amount(3)?));
    Ok(Time { wall: first.to_datetime(old.wall.time()), ..old.clone() }.shifted(days)?.into())
}
