//! Sizes, durations and lists of cores, as people write them.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::time::Duration;

use bartizan_abi::image::Span;

use crate::error::{Result, error};

pub(crate) const KIB: u64 = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

/// Displays a number of bytes in the largest unit that is exact.
pub(crate) struct Size(pub u64);

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, name) = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")]
            .into_iter()
            .find(|(unit, _)| self.0 >= *unit && self.0.is_multiple_of(*unit))
            .unwrap_or((1, " bytes"));
        write!(f, "{}{name}", self.0 / unit)
    }
}

/// Displays a range of addresses by its first and last byte.
pub(crate) struct Addresses(pub Span);

impl Display for Addresses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let last = self.0.start.saturating_add(self.0.size.saturating_sub(1));
        write!(f, "{:#010x}-{last:#010x}", self.0.start)
    }
}

/// Reads a whole number, in decimal or after `0x`.
pub(crate) fn integer(text: &str) -> Option<u64> {
    let text = text.trim().replace('_', "").to_lowercase();
    match text.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => text.parse().ok(),
    }
}

/// Reads a number of bytes. `M`, `MB` and `MiB` all mean 2^20, as they do wherever RAM is sold.
pub(crate) fn size(text: &str) -> Result<u64> {
    let unit = |name: &str| match name {
        "b" | "bytes" => Some(1),
        "k" | "kb" | "ki" | "kib" => Some(KIB),
        "m" | "mb" | "mi" | "mib" => Some(MIB),
        "g" | "gb" | "gi" | "gib" => Some(GIB),
        _ => None,
    };
    integer(text).or_else(|| scaled(text, unit)).ok_or_else(|| {
        error!("{text:?} is not a size").help(r#"write it like "256KiB", "16MiB" or "1.5GiB""#)
    })
}

/// Reads a length of time, which always has a unit.
pub(crate) fn duration(text: &str) -> Result<Duration> {
    let unit = |name: &str| match name {
        "us" | "µs" => Some(1),
        "ms" => Some(1_000),
        "s" | "sec" => Some(1_000_000),
        "min" => Some(60_000_000),
        _ => None,
    };
    let micros = scaled(text, unit).ok_or_else(|| {
        error!("{text:?} is not a length of time").help(r#"write it like "200ms" or "1.5s""#)
    })?;
    Ok(Duration::from_micros(micros))
}

/// Multiplies a decimal number by the unit after it, if the product is whole and fits.
fn scaled(text: &str, unit: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let text = text.trim().replace('_', "").to_lowercase();
    let (number, name) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.')?);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let product = digits.checked_mul(unit(name.trim())?.into())?;
    let exact = product.is_multiple_of(divisor).then_some(product / divisor);
    exact?.try_into().ok()
}

/// Reads a list such as `0-1,3`.
pub(crate) fn ranges(text: &str) -> Result<Vec<RangeInclusive<u64>>> {
    let range = |part: &str| {
        let (first, last) = part.split_once(['-', '–']).unwrap_or((part, part));
        let first = integer(first)?;
        let last = integer(last)?;
        (first <= last).then_some(first..=last)
    };
    let ranges: Option<_> = text.split(',').map(range).collect();
    ranges.ok_or_else(|| {
        error!("{text:?} is not a list of cores").help(r#"write it like [0, 1] or "0-2""#)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_size_means_the_same() {
        for text in [
            "16MiB",
            "16 mib",
            " 16M ",
            "16MB",
            "16_384KiB",
            "0x100_0000",
            "16.0Mi",
        ] {
            assert_eq!(size(text).unwrap(), 16 * MIB, "{text}");
        }
        assert_eq!(size("1.5GiB").unwrap(), 1536 * MIB);
    }

    #[test]
    fn a_size_is_never_rounded_wrapped_or_guessed() {
        for text in [
            "",
            "MiB",
            "1,5GiB",
            "0.3KiB",
            "-1MiB",
            "1.2.3M",
            "17179869184GiB",
            "1 6M",
        ] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_displayed_size_reads_back() {
        for bytes in [0, 1, 4096, 1536 * MIB, GIB, GIB + KIB, u64::MAX] {
            assert_eq!(size(&Size(bytes).to_string()).unwrap(), bytes);
        }
    }

    #[test]
    fn a_duration_needs_its_unit() {
        assert_eq!(duration("1.5 S").unwrap(), Duration::from_millis(1500));
        assert!(duration("200").is_err());
    }
}
