//! Parses dates and times. A value without a time zone is in UTC.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::Offset;
use jiff::{Timestamp, fmt::rfc2822, fmt::strtime};

use crate::model::Millis;

const INVALID_DATE_MESSAGE: &str = "is not a date: write it as 2030-01-31 or 2030-01-31T12:00:00Z";
/// The spreadsheet serial date of 1 January 1970.
const UNIX_EPOCH_SERIAL_DATE: f64 = 25_569.0;
const MONTHS: [&str; 12] = [
    "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec",
];

/// How to read 01/02/2030.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum DateOrder {
    /// The day comes first
    Dmy,
    /// The month comes first
    Mdy,
}

impl DateOrder {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Dmy => "dmy",
            Self::Mdy => "mdy",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParsedTime {
    Unambiguous(Millis),
    /// Valid in only this order, which determines the order for the rest of the file.
    ImpliesOrder(DateOrder, Millis),
    Ambiguous {
        dmy: Millis,
        mdy: Millis,
    },
}

impl ParsedTime {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let from_timestamp = |timestamp: Timestamp| Self::Unambiguous(timestamp.as_millisecond());
        if text.as_bytes().get(4) == Some(&b'-')
            && let Ok(timestamp) = text.parse()
        {
            return Ok(from_timestamp(timestamp));
        }
        let text = &super::normalize_full_width(text);
        let parsed = (parse_numeric_date(text).map(from_timestamp))
            .or_else(|| parse_formatted_date(text))
            .or_else(|| Some(from_timestamp(rfc2822::parse(text).ok()?.timestamp())));
        parsed.ok_or(INVALID_DATE_MESSAGE)
    }

    /// Returns `None` if the date is ambiguous and `order` is `None`.
    pub fn resolve_millis(self, order: Option<DateOrder>) -> Option<Millis> {
        match (self, order) {
            (Self::Unambiguous(millis) | Self::ImpliesOrder(_, millis), _) => Some(millis),
            (Self::Ambiguous { dmy, .. }, Some(DateOrder::Dmy)) => Some(dmy),
            (Self::Ambiguous { mdy, .. }, Some(DateOrder::Mdy)) => Some(mdy),
            (Self::Ambiguous { .. }, None) => None,
        }
    }
}

/// Parses a spreadsheet serial date, 20300131, or Unix seconds or milliseconds, distinguished by
/// magnitude.
fn parse_numeric_date(text: &str) -> Option<Timestamp> {
    let number: f64 = text.replacen(',', ".", 1).parse().ok()?;
    let millis = match number {
        30_000.0..100_000.0 => ((number - UNIX_EPOCH_SERIAL_DATE) * 86_400.0).round() * 1000.0,
        1e7..1e8 => return Offset::UTC.to_timestamp(text.parse().ok()?).ok(),
        1e8..1e11 => number * 1000.0,
        1e11..1e14 => number,
        _ => return None,
    };
    Timestamp::from_millisecond(millis as i64).ok()
}

fn parse_formatted_date(text: &str) -> Option<ParsedTime> {
    let (date, time_text) = match text.find(':') {
        Some(colon) => text.split_at(text[..colon].trim_end_matches(is_digit).len()),
        None => (text, "0:00"),
    };
    let (time, offset) = parse_time_of_day(time_text)?;
    let to_millis = |year: &str, month: i8, day: &str| {
        let year = match (year.len(), year.parse::<i16>().ok()?) {
            (4, year) => year,
            (2, year) => year + if year < 70 { 2000 } else { 1900 },
            _ => return None,
        };
        let day = day.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let date = Date::new(year, month, day.parse().ok()?).ok()?;
        let timestamp = offset.to_timestamp(DateTime::from_parts(date, time));
        Some(timestamp.ok()?.as_millisecond())
    };
    let words = date
        .trim_end_matches('T')
        .split(|c: char| !c.is_alphanumeric());
    // Drop weekday names and words such as "at".
    let words = words.filter(|word| word.starts_with(is_digit) || parse_month_name(word).is_some());
    let [first, second, third] = words.collect::<Vec<_>>()[..] else {
        return None;
    };
    let parse_number = |word: &str| word.parse().ok();
    Some(ParsedTime::Unambiguous(
        match (parse_month_name(first), parse_month_name(second)) {
            (Some(month), _) => to_millis(third, month, second)?,
            (None, month) if first.len() == 4 && first.ends_with(is_digit) => {
                to_millis(first, month.or(parse_number(second))?, third)?
            }
            (None, Some(month)) => to_millis(third, month, first)?,
            (None, None) if date.contains('.') => to_millis(third, parse_number(second)?, first)?,
            (None, None) => match (
                to_millis(third, parse_number(second)?, first),
                to_millis(third, parse_number(first)?, second),
            ) {
                (Some(dmy), Some(mdy)) if dmy == mdy => dmy,
                (Some(dmy), Some(mdy)) => return Some(ParsedTime::Ambiguous { dmy, mdy }),
                (Some(dmy), None) => return Some(ParsedTime::ImpliesOrder(DateOrder::Dmy, dmy)),
                (None, mdy) => return Some(ParsedTime::ImpliesOrder(DateOrder::Mdy, mdy?)),
            },
        },
    ))
}

fn parse_time_of_day(text: &str) -> Option<(Time, Offset)> {
    let text: String = text.to_uppercase().split_whitespace().collect();
    let (time_text, zone) =
        text.split_at(text.find(['+', '-', 'Z', 'U', 'G']).unwrap_or(text.len()));
    let offset = match ["Z", "UTC", "GMT"]
        .iter()
        .find_map(|prefix| zone.strip_prefix(prefix))
        .unwrap_or(zone)
    {
        "" => Offset::UTC,
        zone => strtime::parse("%z", zone.replace(':', "")).ok()?.offset()?,
    };
    let mut formats = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%p", "%I:%M%p"].into_iter();
    let time = formats.find_map(|format| Time::strptime(format, time_text).ok())?;
    Some((time, offset))
}

fn parse_month_name(word: &str) -> Option<i8> {
    let prefix = word.get(..3)?;
    let month = MONTHS
        .iter()
        .position(|name| name.eq_ignore_ascii_case(prefix));
    month.map(|month| month as i8 + 1)
}

fn is_digit(c: char) -> bool {
    c.is_ascii_digit()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_millis(text: &str) -> Millis {
        text.parse::<Timestamp>().unwrap().as_millisecond()
    }

    #[test]
    fn all_formats_parse_to_same_timestamp() {
        for text in [
            "2021-06-07T20:30:00+02:00",
            "2021-06-07 18:30:00",
            "2021-06-07T18:30:00.000",
            "2021-06-07 18:30:00 UTC",
            "2021-06-07 13:30:00 -0500",
            "2021/6/7 18:30",
            "07.06.21 18:30",
            "7-Jun-2021 6:30 pm",
            "Monday, June 7th, 2021 at 6:30:00\u{202f}PM",
            "Mon, 07 Jun 2021 14:30:00 EDT",
            "1623090600",
            "1623090600000",
            "44354,7708333",
        ] {
            let expected = ParsedTime::Unambiguous(parse_millis("2021-06-07T18:30:00Z"));
            assert_eq!(ParsedTime::parse(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn ambiguous_slash_date_requires_order() {
        let ambiguous = ParsedTime::parse("6/7/2021").unwrap();
        assert_eq!(ambiguous.resolve_millis(None), None);
        let july = parse_millis("2021-07-06T00:00:00Z");
        assert_eq!(ambiguous.resolve_millis(Some(DateOrder::Dmy)), Some(july));
        let expected =
            ParsedTime::ImpliesOrder(DateOrder::Mdy, parse_millis("2021-06-17T00:00:00Z"));
        assert_eq!(ParsedTime::parse("6/17/21"), Ok(expected));
    }

    #[test]
    fn invalid_dates_are_rejected() {
        for text in [
            "soon",
            "12",
            "2021-02-30",
            "13/13/2021",
            "1/2/3",
            "2021-06-07 18:30 CET",
            ":",
        ] {
            assert!(ParsedTime::parse(text).is_err(), "{text}");
        }
    }
}
