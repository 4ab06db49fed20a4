//! Sizes and CPU amounts in Kubernetes' quantity notation.

use std::num::IntErrorKind;

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum QuantityError {
    #[error(
        "{0:?} is not a size below 8Ei; write it as Kubernetes does, such as 512Mi, 1.5Gi or 500M"
    )]
    Size(String),
    #[error("{0:?} is not an amount of CPU; write it as Kubernetes does, such as 2, 0.5 or 250m")]
    Cpu(String),
}

/// Parses a quantity of bytes, rounding a fraction up as Kubernetes does.
pub fn parse_bytes(text: &str) -> Result<u64, QuantityError> {
    scaled(text, 0).ok_or_else(|| QuantityError::Size(text.chars().take(40).collect()))
}

/// Parses an amount of CPU into thousandths, rounding up.
pub fn parse_millis(text: &str) -> Result<u64, QuantityError> {
    scaled(text, 3).ok_or_else(|| QuantityError::Cpu(text.chars().take(40).collect()))
}

/// For what the API server has accepted, however large: past 2⁶³ − 1 it counts as that.
pub(crate) fn saturating(
    parse: fn(&str) -> Result<u64, QuantityError>,
    text: &str,
) -> Result<u64, QuantityError> {
    parse(text).or_else(|error| {
        exact(text.trim(), 0)
            .map(|_| i64::MAX.unsigned_abs())
            .ok_or(error)
    })
}

fn scaled(text: &str, decimals: i32) -> Option<u64> {
    let value = i64::try_from(exact(text.trim(), decimals)?).ok()?;
    Some(value.unsigned_abs())
}

/// `None` if it is no quantity. It stops at the largest `u128`.
fn exact(text: &str, decimals: i32) -> Option<u128> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let suffix = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = text.strip_suffix(suffix)?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = match [whole, fraction].concat().parse::<u128>() {
        Err(error) if *error.kind() == IntErrorKind::PosOverflow && fraction.is_empty() => {
            u128::MAX
        }
        digits => digits.ok()?,
    };

    let (power_of_two, power_of_ten): (u32, i32) = match suffix {
        "Ki" => (10, 0),
        "Mi" => (20, 0),
        "Gi" => (30, 0),
        "Ti" => (40, 0),
        "Pi" => (50, 0),
        "Ei" => (60, 0),
        "n" => (0, -9),
        "u" => (0, -6),
        "m" => (0, -3),
        "" => (0, 0),
        "k" => (0, 3),
        "M" => (0, 6),
        "G" => (0, 9),
        "T" => (0, 12),
        "P" => (0, 15),
        "E" => (0, 18),
        exponent => (0, exponent.strip_prefix(['e', 'E'])?.parse().ok()?),
    };
    let power_of_ten = power_of_ten.checked_add(decimals - i32::try_from(fraction.len()).ok()?)?;
    let scale = 10_u128.saturating_pow(power_of_ten.unsigned_abs());
    let value = digits.saturating_mul(1 << power_of_two);
    Some(match power_of_ten {
        ..0 if value < u128::MAX => value.div_ceil(scale),
        _ => value.saturating_mul(scale),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_is_exact() {
        for (text, bytes) in [
            ("0", 0),
            (" 512Mi\n", 512 << 20),
            ("1.5Gi", 3 << 29),
            (".5Ki", 512),
            ("+129M", 129_000_000),
            ("129e6", 129_000_000),
            ("1E", 1_000_000_000_000_000_000),
            ("1E3", 1000),
            ("1500m", 2),
            ("7Ei", 7 << 60),
        ] {
            assert_eq!(parse_bytes(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn cpu_is_counted_in_thousandths() {
        for (text, millis) in [("2", 2000), ("0.5", 500), ("250m", 250), ("1500u", 2)] {
            assert_eq!(parse_millis(text), Ok(millis), "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in [
            "",
            ".",
            "Mi",
            "-1",
            "1K",
            "512MB",
            "512 Mi",
            "1.2.3",
            "8Ei",
            "1e999999999999",
        ] {
            assert_eq!(parse_bytes(text), Err(QuantityError::Size(text.into())));
        }
    }
}
