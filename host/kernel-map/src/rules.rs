//! What the user allows the watched kernel to do, and which checks the user gives up.

use bartizan_abi::integrity::{Check, ModuleName, Permission};

/// What a system file asks of `kernel-integrity`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rules {
    /// For each of [`Feature::ALL`](bartizan_abi::integrity::Feature::ALL).
    pub permissions: [Permission; 4],
    /// The checks that are not to be made.
    pub skipped: Vec<Check>,
    /// Modules that may each be loaded once, whatever the permission.
    pub expected_modules: Vec<ModuleName>,
}

impl Rules {
    /// Whether `check` is given up, by name or with the check that it is part of.
    pub fn skips(&self, check: Check) -> bool {
        self.skipped.contains(&check) || check == Check::ModuleFiles && self.skips(Check::Modules)
    }
}

impl Default for Rules {
    /// Allows what an ordinary system does unasked, and forbids what only a person would start.
    fn default() -> Self {
        use Permission::{Allow, Forbid};
        Self {
            permissions: [Forbid, Forbid, Allow, Allow],
            skipped: Vec::new(),
            expected_modules: Vec::new(),
        }
    }
}
