//! The names of Debian's kernels, as they follow `debian:` in a system file.
//!
//! Only the form of a name is checked here. Whether Debian has such a kernel shows at fetching.

use crate::error::{Result, error};

/// A name such as `6.12`, `6.1-rt` or `trixie-backports-cloud`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Series<'a> {
    /// Which kernel.
    pub origin: Origin<'a>,
    /// Which build of it.
    pub flavour: Flavour,
}

/// How a name picks a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin<'a> {
    /// The newest release of a version, such as `6.12`.
    Version(&'a str),
    /// Whatever a suite such as `trixie` or `stable-backports` installs.
    Suite(&'a str),
}

/// One of the configurations in which Debian builds each kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flavour {
    /// The usual one.
    Plain,
    /// With `PREEMPT_RT`.
    RealTime,
    /// With drivers for virtual machines only.
    Cloud,
    /// With pages of 16 KiB.
    Pages16K,
}

impl Flavour {
    /// Every flavour. `Plain` is last, because the others' endings may contain its own.
    pub const ALL: [Self; 4] = [Self::RealTime, Self::Cloud, Self::Pages16K, Self::Plain];

    /// How the name of a series ends.
    pub fn ending(self) -> &'static str {
        match self {
            Self::Plain => "",
            Self::RealTime => "-rt",
            Self::Cloud => "-cloud",
            Self::Pages16K => "-16k",
        }
    }

    /// How the name of a Debian package ends.
    pub fn package_ending(self) -> &'static str {
        match self {
            Self::Plain => "-arm64",
            Self::RealTime => "-rt-arm64",
            Self::Cloud => "-cloud-arm64",
            Self::Pages16K => "-arm64-16k",
        }
    }
}

impl<'a> Series<'a> {
    /// Reads a name in lower case.
    pub fn parse(name: &'a str) -> Result<Self> {
        let split = |flavour: Flavour| Some((name.strip_suffix(flavour.ending())?, flavour));
        let (stem, flavour) =
            (Flavour::ALL.into_iter().find_map(split)).expect("the plain ending is empty");
        let all = |text: &str, test: fn(&u8) -> bool| {
            (1..=20).contains(&text.len()) && text.as_bytes().iter().all(test)
        };
        let is_number = |text| all(text, u8::is_ascii_digit);
        let release = stem.strip_suffix("-backports").unwrap_or(stem);
        let origin = match stem.split_once('.') {
            Some((major, minor)) if is_number(major) && is_number(minor) => Origin::Version(stem),
            _ if ["experimental", "rc-buggy"].contains(&release) => {
                return Err(error!("kernels are not fetched from Debian's experimental")
                    .help(r#"the newest are "debian:stable-backports" and "debian:unstable""#));
            }
            _ if all(release, u8::is_ascii_lowercase) => Origin::Suite(stem),
            _ => {
                return Err(error!("`{name}` is not a series of Debian kernels").help(
                    r#"write a version like "debian:6.1", or a suite like "debian:trixie" or "debian:trixie-backports"; either may end in -rt, -cloud or -16k"#,
                ));
            }
        };
        Ok(Self { origin, flavour })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_version_or_a_suite_and_then_a_flavour() {
        let backports = Origin::Suite("trixie-backports");
        for (name, origin, flavour) in [
            ("6.1", Origin::Version("6.1"), Flavour::Plain),
            ("5.10-rt", Origin::Version("5.10"), Flavour::RealTime),
            ("sid-16k", Origin::Suite("sid"), Flavour::Pages16K),
            ("trixie-backports-cloud", backports, Flavour::Cloud),
        ] {
            assert_eq!(Series::parse(name).unwrap(), Series { origin, flavour });
        }
        let wrong = "13 6. 6.1.170 6.1-backports 6.1-rt-cloud -rt ../sid sid/ trixie-security \
                     experimental experimental-rt rc-buggy";
        for name in wrong.split(' ').chain([""]) {
            assert!(Series::parse(name).is_err(), "{name}");
        }
    }
}
