//! Works out from maintenance windows and freezes whether a change may start now, and when that will next be otherwise.

use std::ops::Range;

use capstan_api::conditions::name_some;
use capstan_api::fleet::{Day, Maintenance};
use capstan_api::{SignedDuration, Timestamp};
use jiff::civil::{self, Date};
use jiff::tz::{AmbiguousOffset, TimeZone, TimeZoneDatabase};

use crate::parse::Problems;
use crate::{Delay, reason};

/// Seconds since the epoch.
type Period = Range<i64>;

const DAY: i64 = 24 * 60 * 60;
/// Nothing starts this close to the end of an open period, so that what has started can finish within it.
const MARGIN: i64 = 15 * 60;
const SHORTEST_WINDOW: SignedDuration = SignedDuration::from_mins(30);
const LONGEST_WINDOW: SignedDuration = SignedDuration::from_hours(7 * 24);
/// Windows repeat every week. Two weeks also cover one in which a clock change keeps them from overlapping.
const LOOKAHEAD: i64 = 15 * DAY;

/// The windows and freezes of one FleetPolicy.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    policy: String,
    zone: TimeZone,
    windows: Vec<Window>,
    freezes: Vec<(String, Period)>,
}

#[derive(Clone, Debug)]
struct Window {
    /// Empty for every day.
    days: Vec<Day>,
    start: civil::Time,
    seconds: i64,
}

impl Schedule {
    pub(crate) fn parse(policy: &str, maintenance: &Maintenance, problems: &mut Problems) -> Self {
        let zone =
            TimeZoneDatabase::bundled().get(&maintenance.time_zone).ok().filter(|zone| !zone.is_unknown());
        if zone.is_none() {
            problems
                .add("spec.maintenance.timeZone", "must be an IANA time zone, such as Europe/Berlin or UTC");
        }
        let zone = zone.unwrap_or(TimeZone::UTC);
        let mut schedule = Self { policy: policy.to_owned(), zone, windows: Vec::new(), freezes: Vec::new() };
        for (index, window) in maintenance.windows.iter().enumerate() {
            let path = |field: &str| format!("spec.maintenance.windows[{index}].{field}");
            let start = civil::Time::strptime("%H:%M", &window.start).ok();
            if start.is_none() {
                problems.add(&path("start"), "must be a time of day such as \"22:00\", without a zone");
            }
            let duration = problems.duration(&path("duration"), &window.duration, SHORTEST_WINDOW);
            if duration.is_some_and(|duration| duration > LONGEST_WINDOW) {
                problems.add(&path("duration"), "must not be longer than a week, which is 168h");
            }
            if let Some((start, duration)) = start.zip(duration) {
                schedule.windows.push(Window {
                    days: window.days.clone(),
                    start,
                    seconds: duration.as_secs(),
                });
            }
        }
        for (index, freeze) in maintenance.freezes.iter().enumerate() {
            let path = format!("spec.maintenance.freezes[{index}]");
            match (freeze.from.parse::<Timestamp>(), freeze.until.parse::<Timestamp>()) {
                (Ok(from), Ok(until)) if from < until => {
                    schedule.freezes.push((freeze.name.clone(), from.as_second()..until.as_second()));
                }
                (Ok(_), Ok(_)) => problems.add(&path, "until must be later than from"),
                _ => problems.add(
                    &path,
                    "from and until must be times such as 2027-01-04T00:00:00Z, before the year 9999",
                ),
            }
        }
        schedule
    }

    /// The parts of `span` that are in a window and in no freeze, in order. No two of them touch.
    fn open_periods(&self, span: &Period) -> Vec<Period> {
        let windows =
            if self.windows.is_empty() { vec![span.clone()] } else { merged(self.windows_around(span)) };
        let mut open = intersection(&windows, std::slice::from_ref(span));
        for (_, freeze) in &self.freezes {
            open = intersection(&open, &[i64::MIN..freeze.start, freeze.end..i64::MAX]);
        }
        open
    }

    /// Every window that could overlap `span`.
    fn windows_around(&self, span: &Period) -> Vec<Period> {
        let date_at = |second: i64| Some(self.zone.to_datetime(Timestamp::from_second(second).ok()?).date());
        let (mut date, last) = (date_at(span.start - LONGEST_WINDOW.as_secs() - DAY), date_at(span.end));
        let mut periods: Vec<Period> = Vec::new();
        while let Some(today) = date.filter(|today| Some(*today) <= last) {
            for window in self.windows.iter().filter(|window| window.starts_on(today)) {
                let start = self.instant_of(today.to_datetime(window.start));
                periods.extend(start.map(|start| start..start + window.seconds));
            }
            date = today.tomorrow().ok();
        }
        periods
    }

    /// A local time that a clock change skips becomes the first instant after the gap. One that it repeats is the first
    /// of the two.
    fn instant_of(&self, local: civil::DateTime) -> Option<i64> {
        let ambiguous = self.zone.to_ambiguous_timestamp(local);
        let earlier = ambiguous.earlier().ok()?;
        match ambiguous.offset() {
            AmbiguousOffset::Gap { .. } => Some(self.zone.following(earlier).next()?.timestamp().as_second()),
            _ => Some(earlier.as_second()),
        }
    }
}

impl Window {
    fn starts_on(&self, date: Date) -> bool {
        let weekday = date.weekday().to_monday_zero_offset();
        self.days.is_empty() || self.days.iter().any(|day| *day as i8 == weekday)
    }
}

/// Returns the delay, unless every schedule lets a change start at `now`. The time says when to ask again.
pub(crate) fn check(schedules: &[Schedule], now: Timestamp) -> (Option<Delay>, Option<Timestamp>) {
    if schedules.is_empty() {
        return (None, None);
    }
    let (now, time) = (now.as_second(), |second: i64| Timestamp::from_second(second).ok());
    let policies = name_policies(schedules);
    let Some(period) = next_open_period(schedules, now) else {
        let message =
            format!("The maintenance windows and freezes of {policies} leave no time for a rollout");
        return (Some(Delay::new(reason::NEVER_OPEN, message)), time(now + DAY));
    };
    if period.start <= now {
        return (None, time(period.end - MARGIN));
    }
    let opening = time(period.start);
    let until = opening.map(|opening| format!(" until {opening}")).unwrap_or_default();
    for schedule in schedules {
        if let Some((name, _)) =
            schedule.freezes.iter().find(|(_, it)| it.start <= now + MARGIN && now < it.end)
        {
            let message = format!("Freeze {name} of FleetPolicy {} delays rollouts{until}", schedule.policy);
            return (Some(Delay::new(reason::FROZEN, message)), opening);
        }
    }
    let message = format!("The maintenance windows of {policies} delay rollouts{until}");
    (Some(Delay::new(reason::OUTSIDE_WINDOW, message)), opening)
}

fn name_policies(schedules: &[Schedule]) -> String {
    let names = Vec::from_iter(schedules.iter().map(|schedule| schedule.policy.as_str()));
    name_some("FleetPolicy", &names).replacen("FleetPolicys", "FleetPolicies", 1)
}

/// The first period from `now` on in which all schedules are open for longer than the margin.
fn next_open_period(schedules: &[Schedule], now: i64) -> Option<Period> {
    let mut from = now;
    loop {
        let span = from..from + LOOKAHEAD;
        let mut open = vec![span.clone()];
        for schedule in schedules {
            open = intersection(&open, &schedule.open_periods(&span));
        }
        if let Some(period) = open.into_iter().find(|period| period.end - period.start > MARGIN) {
            return Some(period);
        }
        // The span had no opening, so a later one can differ only once one of its freezes has ended.
        let freezes = schedules.iter().flat_map(|schedule| &schedule.freezes).map(|(_, freeze)| freeze);
        let ends = freezes.filter(|it| it.start < span.end && it.end > from).map(|it| it.end);
        from = ends.min()?;
    }
}

fn merged(mut periods: Vec<Period>) -> Vec<Period> {
    periods.sort_by_key(|period| period.start);
    let mut merged: Vec<Period> = Vec::new();
    for period in periods {
        match merged.last_mut().filter(|last| period.start <= last.end) {
            Some(last) => last.end = last.end.max(period.end),
            None => merged.push(period),
        }
    }
    merged
}

/// Both lists must be in order, and must not overlap themselves.
fn intersection(mut left: &[Period], mut right: &[Period]) -> Vec<Period> {
    let mut common: Vec<Period> = Vec::new();
    while let ([a, rest_of_left @ ..], [b, rest_of_right @ ..]) = (left, right) {
        let overlap = a.start.max(b.start)..a.end.min(b.end);
        if !overlap.is_empty() {
            common.push(overlap);
        }
        if a.end <= b.end { left = rest_of_left } else { right = rest_of_right }
    }
    common
}
