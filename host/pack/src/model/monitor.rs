//! What a `[monitor.NAME]` runs, and what it may see.

use std::path::PathBuf;
use std::time::Duration;

use bartizan_kernel_map::{DebugInfo, Rules};

use super::payload::Payload;
use crate::source::{Located, Place};

/// What a `[monitor.NAME]` runs.
pub struct Monitor {
    /// The payload's name, or its path as the system file gives it.
    pub payload: String,
    /// The index of the watched domain.
    pub watch: usize,
    /// The index of the domain whose agent carries its messages.
    pub relay: usize,
    /// How long it sleeps between its own checks: at most, or on average if it is scheduled.
    pub period: Duration,
    /// If it is scheduled, the time from the end of one of the proxy's runs to the next.
    pub every: Option<Duration>,
    /// How long the payload may work on one job.
    pub time_limit: Duration,
    /// What it may see.
    pub access: Rights,
    /// Whether the watched kernel's code is write-protected.
    pub enforces: bool,
    /// The version that `pack` signs the payload as.
    pub version: u64,
    /// The payload, if the system file gives its path.
    pub(crate) file: Option<Payload>,
    /// The settings of a payload that is the user's own.
    pub(crate) settings: Vec<u8>,
    /// What the built-in payload is asked to do.
    pub(crate) rules: Rules,
    /// Whether the system file leaves it to the default whether it enforces.
    pub(crate) has_default_enforcement: bool,
    /// Whether the system file leaves its amount of RAM to be worked out.
    pub(crate) has_default_memory: bool,
    /// The types and variables of the watched kernel, if the system file names a file of them.
    pub(crate) debug_info: Option<DebugInfo>,
    /// The files and folders of modules that the system file names, if it has the key.
    pub(crate) module_files: Option<Vec<Located<PathBuf>>>,
    pub(crate) payload_place: Place,
}

/// What a monitor may see of the domain that it watches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    /// Its RAM.
    pub memory: bool,
    /// Its cores' control registers.
    pub registers: bool,
}

impl Monitor {
    /// Its payload, unless that is `kernel-integrity`, whether built in or in a file.
    pub(crate) fn own_payload(&self) -> Option<&Payload> {
        (self.file.as_ref()).filter(|file| !file.is_kernel_integrity())
    }
}
