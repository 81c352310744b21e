//! Writes a time in a layout.

use super::Time;
use super::layout::{MONTHS, Padding, Piece, Unit, WEEKDAYS, pieces};

pub fn format(time: &Time, layout: &[u8]) -> Vec<u8> {
    pieces(layout).into_iter().flat_map(|piece| written(time, piece)).collect()
}

fn written(time: &Time, piece: Piece) -> Vec<u8> {
    let name = |name: &str, is_short: bool| if is_short { &name[..3] } else { name }.to_owned();
    let text = match piece {
        Piece::Literal(byte) => return vec![byte],
        Piece::Number(unit, Padding::None) => number(time, unit).to_string(),
        Piece::Number(unit, Padding::Zeros) => with_zeros(number(time, unit), unit.width()),
        Piece::Number(unit, Padding::Spaces) => format!("{:1$}", number(time, unit), unit.width()),
        Piece::MonthName { is_short } => name(MONTHS[time.wall.month() as usize - 1], is_short),
        Piece::WeekdayName { is_short } => {
            name(WEEKDAYS[time.wall.weekday().to_monday_zero_offset() as usize], is_short)
        }
        Piece::HalfOfDay(words) => words[usize::from(time.wall.hour() >= 12)].to_owned(),
        Piece::ZoneName if time.zone.is_empty() => offset(time.offset, 2, ""),
        Piece::ZoneName => time.zone.clone(),
        Piece::Offset { has_z: true, .. } if time.offset == 0 => "Z".to_owned(),
        Piece::Offset { parts, separator, .. } => offset(time.offset, parts, separator),
        Piece::Fraction { mark, digits, is_trimmed } => {
            let mut text = format!("{}{:09}", char::from(mark), time.wall.subsec_nanosecond());
            text.truncate(1 + digits);
            if is_trimmed { text.trim_end_matches(['0', '.', ',']).to_owned() } else { text }
        }
    };
    text.into_bytes()
}

pub fn number(time: &Time, unit: Unit) -> i64 {
    let wall = time.wall;
    match unit {
        Unit::Year => wall.year().into(),
        Unit::YearOfCentury => (wall.year().max(0) % 100).into(),
        Unit::Month => wall.month().into(),
        Unit::Day => wall.day().into(),
        Unit::DayOfYear => wall.day_of_year().into(),
        Unit::Hour => wall.hour().into(),
        Unit::HourOfHalfDay => ((wall.hour() + 11) % 12 + 1).into(),
        Unit::Minute => wall.minute().into(),
        Unit::Second => wall.second().into(),
    }
}

/// A sign does not count towards the width.
fn with_zeros(number: i64, width: usize) -> String {
    let width = width + usize::from(number < 0);
    format!("{number:0width$}")
}

fn offset(seconds: i64, parts: usize, separator: &str) -> String {
    // Go takes the sign from the whole minutes, so an offset of under a minute has its sign on the seconds.
    let (sign, seconds) = if seconds <= -60 { ('-', -seconds) } else { ('+', seconds) };
    let numbers = [seconds / 3600, seconds / 60 % 60, seconds % 60].map(|number| with_zeros(number, 2));
    format!("{sign}{}", numbers[..parts].join(separator))
}
