//! Flag values in Go's grammar, for `#[arg(value_parser = …)]`.

use std::time::Duration;

use kubemoor_model::ConfigError;

/// A duration such as `1m30s`, or `0`.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    // The library also takes nothing at all, several signs, and a last zero without a unit.
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let is_whole = unsigned == "0"
        || unsigned.starts_with(|c: char| c.is_ascii_digit() || c == '.')
            && unsigned.ends_with(char::is_alphabetic);
    match text.parse::<kube::core::Duration>() {
        Ok(parsed) if parsed.is_negative() => Err("a duration cannot be negative".into()),
        // Go's own limit, about 292 years, which also keeps sums with an `Instant` from overflowing.
        Ok(parsed) if Duration::from(parsed).as_nanos() >= i64::MAX as u128 => {
            Err("the duration is over the limit of 292 years".into())
        }
        Ok(parsed) if is_whole => Ok(parsed.into()),
        _ => Err("expected a duration such as 30s or 1m30s, in ns, us, ms, s, m or h".into()),
    }
}

/// A duration above zero, for the time between two rounds of a loop.
pub(crate) fn period(text: &str) -> Result<Duration, String> {
    match duration(text)? {
        Duration::ZERO => Err("the duration must be above zero".into()),
        period => Ok(period),
    }
}

/// A whole number above zero.
pub(crate) fn count(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| *count > 0);
    count.ok_or_else(|| "expected a whole number above zero".into())
}

/// A boolean. Every `bool` flag gets this parser without asking.
pub(crate) fn boolean(text: &str) -> Result<bool, String> {
    kubemoor_model::go_bool(text).ok_or_else(|| "expected true or false".into())
}

/// The items of a flag that takes a comma list and may be repeated. An empty value adds none.
pub(crate) fn list(flag: &str, given: &[String]) -> Result<Vec<String>, ConfigError> {
    let lists = given.iter().filter(|list| !list.is_empty());
    let items = lists.flat_map(|list| list.split(',')).map(unquoted);
    let items: Vec<_> = items
        .filter(|it| !it.is_empty())
        .map(String::from)
        .collect();
    // A list of allowed names that lost its items would allow any.
    if items.is_empty() && given.iter().any(|list| !list.is_empty()) {
        return Err(ConfigError::new(flag, "has only empty items"));
    }
    Ok(items)
}

/// An item of a list. Go reads lists as CSV, so the quotes that a manifest leaves around one go.
pub(crate) fn unquoted(item: &str) -> &str {
    item.trim().trim_matches('"')
}

/// Refuses a value of `flag` that no Kubernetes object can have as its name.
pub(crate) fn object_name(flag: &str, name: &str) -> Result<(), ConfigError> {
    let is_part = |part: &str| {
        let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        !part.is_empty() && part.trim_matches('-') == part && part.chars().all(allowed)
    };
    if name.len() <= 253 && name.split('.').all(is_part) {
        return Ok(());
    }
    let rule = "up to 253 lower-case letters, digits, '-' and '.'";
    Err(ConfigError::new(
        flag,
        format!("{name:?} is not a valid name: {rule}"),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_add_up_and_never_become_empty_by_accident() {
        let read = |given: &[&str]| {
            let given: Vec<_> = given.iter().copied().map(String::from).collect();
            list("--flag", &given).ok().map(|items| items.join("|"))
        };
        assert_eq!(read(&["a, b", "", "\"c\","]).unwrap(), "a|b|c");
        assert_eq!(read(&[""]).unwrap(), "");
        assert_eq!(read(&[" ,"]), None);
    }

    #[test]
    fn durations_follow_go() {
        for (text, millis) in [("0", 0), ("1m30s", 90_000), ("1.5s", 1500), ("2000µs", 2)] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in [
            "",
            "+",
            "2",
            "1d",
            "-1s",
            "s",
            "1 s",
            "1h0",
            "+-1s",
            "99999999999999999999h",
        ] {
            assert!(duration(text).is_err(), "{text}");
        }
        assert!(period("0s").is_err());
    }
}
