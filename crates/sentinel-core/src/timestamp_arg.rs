//! Parses the values of `--since` and `--until`: a timestamp, a UTC date or time, or a duration before now.

use jiff::{
    Timestamp,
    civil::{Date, DateTime, Time},
    tz::Offset,
};

use crate::policy::PolicyDuration;

/// The error for a value that is not a timestamp, a date or a duration.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("give a UTC date or time, such as 2027-01-31 or \"2027-01-31 14:00\", or how long ago, such as 7d")]
pub struct InvalidTimestamp;

/// Parses `text` as the start of a time range. A date without a time means the start of that day.
pub fn parse_since(text: &str) -> Result<Timestamp, InvalidTimestamp> {
    parse_timestamp(text, Time::MIN)
}

/// Parses `text` as the end of a time range. A date without a time means the end of that day.
pub fn parse_until(text: &str) -> Result<Timestamp, InvalidTimestamp> {
    parse_timestamp(text, Time::MAX)
}

fn parse_timestamp(text: &str, default_time: Time) -> Result<Timestamp, InvalidTimestamp> {
    let text = text.trim();
    text.parse()
        .ok()
        .or_else(|| parse_utc_datetime(text, default_time))
        .or_else(|| parse_duration_ago(text))
        .ok_or(InvalidTimestamp)
}

/// Parses a UTC date and time without an offset. `default_time` applies if `text` has only a date.
fn parse_utc_datetime(text: &str, default_time: Time) -> Option<Timestamp> {
    let datetime = if text.contains(':') {
        text.parse::<DateTime>().ok()?
    } else {
        text.parse::<Date>().ok()?.to_datetime(default_time)
    };
    Offset::UTC.to_timestamp(datetime).ok()
}

/// Parses a duration such as `7d`, and subtracts it from the current time.
fn parse_duration_ago(text: &str) -> Option<Timestamp> {
    Timestamp::now().checked_sub(text.parse::<PolicyDuration>().ok()?.duration()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn date_covers_whole_utc_day() {
        let format_seconds = |time: Result<Timestamp, _>| format!("{:.0}", time.unwrap());
        assert_eq!(format_seconds(parse_since("2027-01-31")), "2027-01-31T00:00:00Z");
        assert_eq!(format_seconds(parse_until("2027-01-31")), "2027-01-31T23:59:59Z");
        assert_eq!(format_seconds(parse_until("2027-01-31 14:00")), "2027-01-31T14:00:00Z");
        assert_eq!(format_seconds(parse_since("2027-01-31T14:00+02:00")), "2027-01-31T12:00:00Z");
        assert!(parse_since("01/02/2027").is_err());
    }
}
