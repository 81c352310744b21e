//! Go's layouts, which show a format by writing the time `Mon Jan 2 15:04:05 MST 2006` in it.

pub const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
pub const WEEKDAYS: [&str; 7] =
    ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Year,
    YearOfCentury,
    Month,
    Day,
    DayOfYear,
    Hour,
    HourOfHalfDay,
    Minute,
    Second,
}

/// What fills a number that is narrower than its unit's width.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Padding {
    None,
    Zeros,
    Spaces,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Piece {
    Literal(u8),
    Number(Unit, Padding),
    MonthName {
        is_short: bool,
    },
    WeekdayName {
        is_short: bool,
    },
    /// The words for before and after noon.
    HalfOfDay([&'static str; 2]),
    ZoneName,
    /// `parts` counts hours, minutes and seconds.
    Offset {
        parts: usize,
        separator: &'static str,
        has_z: bool,
    },
    Fraction {
        mark: u8,
        digits: usize,
        is_trimmed: bool,
    },
}

impl Unit {
    pub fn width(self) -> usize {
        match self {
            Self::Year => 4,
            Self::DayOfYear => 3,
            _ => 2,
        }
    }
}

/// Where one spelling starts another, the longer comes first.
const SPELLINGS: [(&str, Piece); 23] = [
    ("January", Piece::MonthName { is_short: false }),
    ("Jan", Piece::MonthName { is_short: true }),
    ("Monday", Piece::WeekdayName { is_short: false }),
    ("Mon", Piece::WeekdayName { is_short: true }),
    ("MST", Piece::ZoneName),
    ("PM", Piece::HalfOfDay(["AM", "PM"])),
    ("pm", Piece::HalfOfDay(["am", "pm"])),
    ("2006", Piece::Number(Unit::Year, Padding::Zeros)),
    ("06", Piece::Number(Unit::YearOfCentury, Padding::Zeros)),
    ("15", Piece::Number(Unit::Hour, Padding::Zeros)),
    ("01", Piece::Number(Unit::Month, Padding::Zeros)),
    ("1", Piece::Number(Unit::Month, Padding::None)),
    ("02", Piece::Number(Unit::Day, Padding::Zeros)),
    ("_2", Piece::Number(Unit::Day, Padding::Spaces)),
    ("2", Piece::Number(Unit::Day, Padding::None)),
    ("002", Piece::Number(Unit::DayOfYear, Padding::Zeros)),
    ("__2", Piece::Number(Unit::DayOfYear, Padding::Spaces)),
    ("03", Piece::Number(Unit::HourOfHalfDay, Padding::Zeros)),
    ("3", Piece::Number(Unit::HourOfHalfDay, Padding::None)),
    ("04", Piece::Number(Unit::Minute, Padding::Zeros)),
    ("4", Piece::Number(Unit::Minute, Padding::None)),
    ("05", Piece::Number(Unit::Second, Padding::Zeros)),
    ("5", Piece::Number(Unit::Second, Padding::None)),
];
const OFFSETS: [(&str, usize, &str); 5] =
    [("070000", 3, ""), ("07:00:00", 3, ":"), ("0700", 2, ""), ("07:00", 2, ":"), ("07", 1, "")];

pub fn pieces(mut layout: &[u8]) -> Vec<Piece> {
    let mut all = Vec::new();
    while let [first, rest @ ..] = layout {
        let (length, piece) = (spelled(layout).or_else(|| offset(*first, rest)))
            .or_else(|| fraction(*first, rest))
            .unwrap_or((1, Piece::Literal(*first)));
        all.push(piece);
        layout = &layout[length..];
    }
    all
}

fn spelled(layout: &[u8]) -> Option<(usize, Piece)> {
    SPELLINGS.into_iter().find_map(|(spelling, piece)| {
        let rest = layout.strip_prefix(spelling.as_bytes())?;
        let starts_something_else = match spelling {
            "Jan" | "Mon" => rest.first().is_some_and(u8::is_ascii_lowercase),
            "_2" => rest.starts_with(b"006"),
            _ => false,
        };
        (!starts_something_else).then_some((spelling.len(), piece))
    })
}

fn offset(sign: u8, rest: &[u8]) -> Option<(usize, Piece)> {
    let (spelling, parts, separator) = OFFSETS.into_iter().find(|it| rest.starts_with(it.0.as_bytes()))?;
    let piece = Piece::Offset { parts, separator, has_z: sign == b'Z' };
    b"-Z".contains(&sign).then_some((1 + spelling.len(), piece))
}

fn fraction(mark: u8, rest: &[u8]) -> Option<(usize, Piece)> {
    let digit = *rest.first().filter(|digit| b".,".contains(&mark) && b"09".contains(digit))?;
    let digits = rest.iter().take_while(|byte| **byte == digit).count();
    let piece = Piece::Fraction { mark, digits, is_trimmed: digit == b'9' };
    (!rest.get(digits).is_some_and(u8::is_ascii_digit)).then_some((1 + digits, piece))
}
