//! Reads a time by a layout. `toDate` hides a failure behind the zero time, so this must accept exactly what Go does.

use jiff::SignedDuration;
use jiff::civil::{Date, DateTime};

use super::layout::{MONTHS, Padding, Piece, Unit, WEEKDAYS, pieces};
use super::{Time, UTC};

/// The fields that the text has given so far, and what is left of it.
#[derive(Default)]
struct Reader<'a> {
    rest: &'a [u8],
    year: i16,
    month: Option<i8>,
    day: Option<i8>,
    day_of_year: Option<i16>,
    hour: i8,
    minute: i8,
    second: i8,
    nanosecond: i32,
    /// Whether the text has the word for before noon, and for after it.
    halves: [bool; 2],
    is_utc: bool,
    offset: Option<i64>,
    zone: &'a str,
}

/// The result is the time on the wall before any shift, and how far Go then shifts it. See [`Reader::finish`].
pub fn parse(layout: &[u8], text: &[u8]) -> Option<(Time, SignedDuration)> {
    let (mut reader, mut pieces) = (Reader { rest: text, ..Reader::default() }, pieces(layout));
    pieces.dedup_by(|next, last| *next == Piece::Literal(b' ') && next == last);
    for (position, piece) in pieces.iter().enumerate() {
        reader.piece(*piece)?;
        // Seconds may have a fraction even if the layout shows none.
        if let Piece::Number(Unit::Second, _) = piece {
            let next = pieces[position + 1..].iter().find(|it| !matches!(it, Piece::Literal(_)));
            if !matches!(next, Some(Piece::Fraction { .. })) {
                reader.any_fraction()?;
            }
        }
    }
    reader.finish()
}

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..length)
    }

    fn take_while(&mut self, most: usize, is_wanted: fn(&u8) -> bool) -> &'a [u8] {
        self.take(self.rest.iter().take(most).take_while(|byte| is_wanted(byte)).count()).unwrap_or_default()
    }

    fn expect(&mut self, text: &[u8]) -> Option<()> {
        self.rest = self.rest.strip_prefix(text)?;
        Some(())
    }

    fn digits(&mut self, least: usize, most: usize) -> Option<i32> {
        integer(Some(self.take_while(most, u8::is_ascii_digit)).filter(|digits| digits.len() >= least)?)
    }

    fn piece(&mut self, piece: Piece) -> Option<()> {
        match piece {
            // A space stands for any number of them, and for none at the end.
            Piece::Literal(b' ') if self.rest.is_empty() => {}
            Piece::Literal(b' ') => _ = self.take_while(usize::MAX, |byte| *byte == b' ').first()?,
            Piece::Literal(byte) => self.expect(&[byte])?,
            Piece::Number(unit, padding) => self.number(unit, padding)?,
            Piece::MonthName { is_short } => self.month = Some(self.name(&MONTHS, is_short)? as i8 + 1),
            Piece::WeekdayName { is_short } => _ = self.name(&WEEKDAYS, is_short)?,
            Piece::HalfOfDay(words) => {
                self.halves[words.iter().position(|word| self.expect(word.as_bytes()).is_some())?] = true;
            }
            Piece::ZoneName if self.expect(UTC.as_bytes()).is_some() => self.is_utc = true,
            Piece::ZoneName => self.zone = str::from_utf8(self.take(zone_length(self.rest)?)?).ok()?,
            Piece::Offset { has_z: true, .. } if self.expect(b"Z").is_some() => self.is_utc = true,
            Piece::Offset { parts, separator, .. } => self.offset(parts, separator)?,
            Piece::Fraction { is_trimmed: true, .. } => self.any_fraction()?,
            Piece::Fraction { digits, .. } => {
                self.take_while(1, is_decimal_mark).first()?;
                self.nanosecond = nanoseconds(self.take(digits)?)?;
            }
        }
        Some(())
    }

    fn number(&mut self, unit: Unit, padding: Padding) -> Option<()> {
        if padding == Padding::Spaces {
            self.take_while(unit.width() - 1, |byte| *byte == b' ');
        }
        let number = match unit {
            Unit::YearOfCentury => integer(self.take(2)?)?,
            _ if padding == Padding::Zeros && unit != Unit::Hour => {
                self.digits(unit.width(), unit.width())?
            }
            _ => self.digits(1, unit.width())?,
        };
        let within = |least: i32, most: i32| (least..=most).contains(&number).then_some(number as i8);
        match unit {
            Unit::Year => self.year = number as i16,
            Unit::YearOfCentury => self.year = number as i16 + if number < 69 { 2000 } else { 1900 },
            Unit::Month => self.month = Some(within(1, 12)?),
            Unit::Day => self.day = Some(number as i8),
            Unit::DayOfYear => self.day_of_year = Some(number as i16),
            Unit::Hour => self.hour = within(0, 23)?,
            Unit::HourOfHalfDay => self.hour = within(0, 12)?,
            Unit::Minute => self.minute = within(0, 59)?,
            Unit::Second => self.second = within(0, 59)?,
        }
        Some(())
    }

    fn name(&mut self, names: &[&str], is_short: bool) -> Option<usize> {
        names.iter().position(|name| {
            let name = if is_short { &name[..3] } else { name }.as_bytes();
            self.rest.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name))
                && self.take(name.len()).is_some()
        })
    }

    fn offset(&mut self, parts: usize, separator: &str) -> Option<()> {
        let is_west = self.take_while(1, |byte| b"+-".contains(byte)).first()? == &b'-';
        let mut seconds = 0;
        for (before, most, unit) in
            [("", 24, 3600), (separator, 60, 60), (separator, 60, 1)].iter().take(parts)
        {
            self.expect(before.as_bytes())?;
            seconds += unit * i64::from(self.digits(2, 2).filter(|number| number <= most)?);
        }
        // To Go, an offset of minus one second means that none was given.
        self.offset = Some(if is_west { -seconds } else { seconds }).filter(|seconds| *seconds != -1);
        Some(())
    }

    fn any_fraction(&mut self) -> Option<()> {
        if matches!(self.rest, [mark, b'0'..=b'9', ..] if is_decimal_mark(mark)) {
            self.take(1)?;
            self.nanosecond = nanoseconds(self.take_while(usize::MAX, u8::is_ascii_digit))?;
        }
        Some(())
    }

    fn wall(&self) -> Option<DateTime> {
        let date = match self.day_of_year {
            Some(number) => Date::new(self.year, 1, 1).ok()?.with().day_of_year(number).build().ok()?,
            None => Date::new(self.year, self.month.unwrap_or(1), self.day.unwrap_or(1)).ok()?,
        };
        let hour = match (self.halves, self.hour) {
            ([_, true], hour @ ..12) => hour + 12,
            ([true, _], 12) => 0,
            (_, hour) => hour,
        };
        let clock = jiff::civil::Time::new(hour, self.minute, self.second, self.nanosecond).ok()?;
        let agrees = |given: Option<i8>, actual: i8| given.is_none_or(|given| given == actual);
        (agrees(self.month, date.month()) && agrees(self.day, date.day())).then(|| date.to_datetime(clock))
    }

    /// Cluster API's image has UTC as its local zone, so no other zone's name is known. Go reads a time in a zone such
    /// as `GMT+3` as UTC, and then shifts it into that zone.
    fn finish(self) -> Option<(Time, SignedDuration)> {
        let wall = self.wall().filter(|_| self.rest.is_empty())?;
        let (offset, zone, shift) = match (self.offset, self.zone) {
            _ if self.is_utc => (0, UTC, 0),
            (None | Some(0), "") => (0, UTC, 0),
            (Some(offset), zone) => (offset, zone, 0),
            (None, zone) => {
                let hours: i64 = zone.strip_prefix("GMT").and_then(|hours| hours.parse().ok()).unwrap_or(0);
                (hours * 3600, zone, hours)
            }
        };
        Some((Time { wall, offset, zone: zone.to_owned() }, SignedDuration::from_hours(shift)))
    }
}

fn is_decimal_mark(byte: &u8) -> bool {
    b".,".contains(byte)
}

/// As in Go, the digits may have a sign.
fn integer(digits: &[u8]) -> Option<i32> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn nanoseconds(digits: &[u8]) -> Option<i32> {
    let kept = digits.get(..9).unwrap_or(digits);
    Some(integer(kept).filter(|number| *number >= 0)? * 10_i32.pow(9 - kept.len() as u32))
}

/// The length of what Go takes for the name of a zone at the start of `text`.
fn zone_length(text: &[u8]) -> Option<usize> {
    let signed_hours = |text: &[u8]| {
        let digits = text.get(1..)?.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let hours = integer(&text[..=digits]).filter(|_| b"+-".contains(&text[0]))?;
        (-23..=23).contains(&hours).then_some(1 + digits)
    };
    let capitals = &text[..text.iter().take_while(|byte| byte.is_ascii_uppercase()).count()];
    match (text, capitals) {
        ([] | [_] | [_, _], _) => None,
        ([b'C', b'h', b'S', b'T', ..] | [b'M', b'e', b'S', b'T', ..], _) => Some(4),
        ([b'G', b'M', b'T', rest @ ..], _) => Some(3 + signed_hours(rest).unwrap_or(0)),
        (_, [_, _, _] | b"WITA" | [_, _, _, b'T'] | [_, _, _, _, b'T']) => Some(capitals.len()),
        _ => signed_hours(text),
    }
}
