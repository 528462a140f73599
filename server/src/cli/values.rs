//! Parsers for the values of flags.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use jumar::Switch;
use serde_json::{Map, Value};

/// A JSON object given as a flag's value.
pub type Object = Map<String, Value>;

/// A whole number with an optional unit. As in vLLM, `40k` is 40,000 and `40K` is 40,960.
pub fn size(text: &str) -> Result<usize, String> {
    let text = text.trim().replace('_', "");
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let invalid = || "expected a whole number such as 4096, 4k (4,000) or 4K (4,096)".to_owned();
    let unit: u128 = match unit.trim() {
        "" | "B" => 1,
        "k" | "kB" | "KB" => 1_000,
        "m" | "MB" => 1_000_000,
        "g" | "GB" => 1_000_000_000,
        "K" | "Ki" | "KiB" => 1 << 10,
        "M" | "Mi" | "MiB" => 1 << 20,
        "G" | "Gi" | "GiB" => 1 << 30,
        _ => return Err(invalid()),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u64 = format!("{whole}{fraction}").parse().map_err(|_| invalid())?;
    let scale = 10u128.checked_pow(fraction.len() as u32).ok_or_else(invalid)?;
    if unit == 1 && !u128::from(digits).is_multiple_of(scale) {
        return Err(invalid());
    }
    // Half the range, so that two sizes can be added.
    isize::try_from(u128::from(digits) * unit / scale).map(isize::cast_unsigned).map_err(|_| "too large".to_owned())
}

/// A [`size`] of at least 1.
pub fn count(text: &str) -> Result<usize, String> {
    size(text).and_then(|count| if count == 0 { Err("must be at least 1".to_owned()) } else { Ok(count) })
}

/// The bytes in so many GiB.
pub fn gibibytes(text: &str) -> Result<usize, String> {
    size(&format!("{text}G")).map_err(|_| "expected a number of GiB, such as 64 or 0.5".to_owned())
}

/// A [`count`], or none where the engine is to choose.
#[derive(Clone, Copy, Debug)]
pub struct CountOrAuto(pub Option<usize>);

/// Reads a [`count`], `auto` or `-1`.
pub fn count_or_auto(text: &str) -> Result<CountOrAuto, String> {
    if matches!(text, "auto" | "-1") { Ok(CountOrAuto(None)) } else { count(text).map(Some).map(CountOrAuto) }
}

/// A number of seconds, from 0 to a year.
pub fn seconds(text: &str) -> Result<Duration, String> {
    const YEAR: f64 = 365.0 * 86_400.0;
    match text.strip_suffix('s').unwrap_or(text).parse() {
        Ok(seconds @ 0.0..=YEAR) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected seconds, such as 30 or 0.5".to_owned()),
    }
}

/// A number of [`seconds`] above 0.
pub fn timeout(text: &str) -> Result<Duration, String> {
    seconds(text).and_then(|time| if time.is_zero() { Err("must be above 0".to_owned()) } else { Ok(time) })
}

/// A share above 0 and at most 1.
pub fn share(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|share| *share > 0.0 && *share <= 1.0)
        .ok_or("expected a number above 0 and at most 1".into())
}

/// True or false, in any of the words that launch lines and YAML use for them.
pub fn boolean(text: &str) -> Option<bool> {
    match text.trim().to_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Some(true),
        "false" | "0" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// A JSON object.
pub fn object(text: &str) -> Result<Object, String> {
    serde_json::from_str(text)
        .map_err(|error| format!("expected a JSON object in single quotes, such as '{{\"key\": true}}': {error}"))
}

/// One of a few names, each of which stands for a value.
pub fn one_of<T: Copy + Send + Sync + 'static>(
    choices: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|(name, _)| *name)).try_map(|given| {
        choices.iter().find(|(name, _)| *name == given).map(|(_, value)| *value).ok_or("not one of the choices")
    })
}

/// The first name that [`one_of`] has for `value`.
pub fn name_of<T: PartialEq>(choices: &[(&'static str, T)], value: &T) -> &'static str {
    choices.iter().find(|(_, choice)| choice == value).map_or("?", |(name, _)| name)
}

/// The names of a [`Switch`].
pub const SWITCH: &[(&str, Switch)] = &[("auto", Switch::Auto), ("on", Switch::On), ("off", Switch::Off)];

/// Overwrites `setting` if its flag was given.
pub fn set<T>(setting: &mut T, flag: Option<T>) {
    if let Some(value) = flag {
        *setting = value;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_case_of_a_unit_picks_its_base() {
        let cases = [("40K", 40_960), ("40k", 40_000), ("25.6k", 25_600), ("1.5G", 3 << 29), ("2 GiB", 2 << 30)];
        for (text, expected) in cases.into_iter().chain([("8192.0", 8192), ("32_768", 32_768)]) {
            assert_eq!(size(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in ["", "K", "-1", "1.5", "1e3", "4x", "1.2.3k", "4,096", "18446744073709551615G"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_are_finite() {
        assert_eq!(seconds("0.5"), Ok(Duration::from_millis(500)));
        for text in ["inf", "nan", "-1", "1e30", "soon"] {
            assert!(seconds(text).is_err(), "{text}");
        }
    }
}
