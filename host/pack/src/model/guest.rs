//! What a `[domain.NAME]` runs: its kernel, its initramfs and its command line.

use bartizan_abi::image::Span;
use bartizan_program::elf::Elf;
use bartizan_program::program::Program;

use crate::source::{Located, Place};
use crate::units::{KIB, MIB};

/// What a `[domain.NAME]` runs.
pub(crate) struct Guest {
    pub kernel: Located<Kernel>,
    /// The kernel's name in the system file.
    pub title: String,
    pub load_address: Option<Located<u64>>,
    pub cmdline: Located<String>,
    pub initramfs: Initramfs,
    pub loader: Option<Loader>,
}

/// A boot loader that is built for QEMU's `virt`, and so starts from that machine's flash.
pub(crate) struct Loader {
    pub program: Elf,
    /// Its name in the system file.
    pub title: String,
    /// False if the system file gives it as the `kernel`, so that it has none to boot.
    pub boots_kernel: bool,
    pub place: Place,
}

impl Loader {
    /// The first bank of flash.
    pub const FLASH: Span = Span::new(0, 64 * MIB);
    /// The sector of the second bank in which U-Boot looks for a saved environment.
    const ENVIRONMENT: Span = Span::new(Self::FLASH.end(), 256 * KIB);

    /// The parts of the flash that it gets. They are RAM, and so are blank again at each boot.
    pub fn flash(&self) -> [Span; 2] {
        let code = self.program.extent().end().next_multiple_of(2 * MIB);
        [Span::new(0, code), Self::ENVIRONMENT]
    }
}

pub(crate) enum Kernel {
    /// A series, such as `6.1`.
    Debian(String),
    /// A program that ships with Bartizan, such as `sandbox`.
    Sample(&'static str),
    File(Program),
    /// A bare-metal program that is still to be built, in a system that is not to be packed.
    Unbuilt,
}

pub(crate) enum Initramfs {
    None,
    Generated,
    File(Vec<u8>),
}

impl Kernel {
    pub fn takes_load_address(&self) -> bool {
        match self {
            Self::Debian(_) | Self::Sample(_) => false,
            Self::File(program) => program.takes_load_address(),
            Self::Unbuilt => true,
        }
    }

    pub fn is_linux(&self) -> bool {
        match self {
            Self::Debian(_) => true,
            Self::Sample(_) | Self::Unbuilt => false,
            Self::File(program) => program.is_linux(),
        }
    }
}
