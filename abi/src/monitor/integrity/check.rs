//! The payload's optional checks, and which of them the settings ask for.

use super::Header;

/// A check that can be left out. Code and read-only data are always checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// The kernel's virtual addresses lead to the checked pages.
    Mappings,
    /// Each core's vector base, translation base and MMU controls.
    Registers,
    /// Loaded modules' code and constants, and modules that are hidden.
    Modules,
    /// Executable memory that belongs to nothing known.
    ExecutableMemory,
    /// Processes that are hidden.
    Processes,
    /// Each loaded module is one of the files that `pack` was given. It is part of [`Self::Modules`].
    ModuleFiles,
}

impl Check {
    /// Every check, with its name in a system file.
    pub const ALL: [(&str, Self); 6] = [
        ("mappings", Self::Mappings),
        ("registers", Self::Registers),
        ("modules", Self::Modules),
        ("executable-memory", Self::ExecutableMemory),
        ("processes", Self::Processes),
        ("module-files", Self::ModuleFiles),
    ];

    /// Its name in a system file.
    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }

    /// Its bit in [`Header::checks`].
    pub fn bit(self) -> u32 {
        1 << self as u32
    }
}

impl Header {
    /// Whether `check` is to be made.
    pub fn makes(&self, check: Check) -> bool {
        self.checks & check.bit() != 0
    }
}
