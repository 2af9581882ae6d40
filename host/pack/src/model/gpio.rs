//! A domain's pins, and their safe levels.

use std::fmt::{self, Display};

/// A pin that a domain's table names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpioPin {
    /// Its number on the board's GPIO controller.
    pub number: u8,
    /// What it is while the domain does not run.
    pub safe: SafeLevel,
}

/// The state of a pin whose owner does not run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SafeLevel {
    /// An input with the pull that it has at power-on, which the circuit has to bear anyway.
    Input,
    /// Driven low.
    Low,
    /// Driven high.
    High,
    /// An input that is pulled up.
    PullUp,
    /// An input that is pulled down.
    PullDown,
    /// An input with no pull.
    Floating,
}

impl SafeLevel {
    /// The word for each in a system file.
    pub(crate) const WORDS: [(&str, Self); 6] = [
        ("input", Self::Input),
        ("low", Self::Low),
        ("high", Self::High),
        ("pull-up", Self::PullUp),
        ("pull-down", Self::PullDown),
        ("floating", Self::Floating),
    ];

    /// Whether the pin is an output.
    pub fn is_driven(self) -> bool {
        matches!(self, Self::Low | Self::High)
    }
}

impl Display for SafeLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::WORDS[*self as usize].0)
    }
}
