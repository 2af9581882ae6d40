//! What a `[domain.NAME]` runs: its kernel, its initramfs and its command line.

use bartizan_program::program::Program;

use crate::source::Located;

/// What a `[domain.NAME]` runs.
pub(crate) struct Guest {
    pub kernel: Located<Kernel>,
    /// The kernel's name in the system file.
    pub title: String,
    pub load_address: Option<Located<u64>>,
    pub cmdline: Located<String>,
    pub initramfs: Initramfs,
}

pub(crate) enum Kernel {
    /// A series, such as `6.1`.
    Debian(String),
    /// A program that ships with Bartizan, such as `sandbox`.
    Sample(&'static str),
    File(Program),
}

pub(crate) enum Initramfs {
    None,
    Generated,
    File(Vec<u8>),
}

impl Kernel {
    pub fn is_linux(&self) -> bool {
        match self {
            Self::Debian(_) => true,
            Self::Sample(_) => false,
            Self::File(program) => program.is_linux(),
        }
    }
}
