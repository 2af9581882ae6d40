//! Findings, and the number and log text of each thing that can raise one.
//!
//! Logs and payloads in the field use these numbers, so none is ever given another meaning.

use core::fmt;

/// What raised a finding. Every value is a finding, including those that a reader cannot name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source(pub u16);

impl Source {
    /// The kernel's code differs from the baseline.
    pub const KERNEL_CODE: Self = Self(1);
    /// The kernel's read-only data differs from the baseline.
    pub const KERNEL_DATA: Self = Self(2);
    /// The watched domain faulted: [`AlarmSource::Fault`](crate::call::AlarmSource::Fault).
    pub const FAULT: Self = Self(3);
    /// The SMMU blocked a device: [`AlarmSource::Dma`](crate::call::AlarmSource::Dma).
    pub const DMA: Self = Self(4);
    /// The payload crashed or gave up.
    pub const PAYLOAD: Self = Self(5);
    /// The watched domain asked for a second baseline in one boot.
    pub const SECOND_REFERENCE: Self = Self(6);
    /// The payload worked beyond its time limit.
    pub const HUNG: Self = Self(8);
    /// A write was kept from kernel code: [`AlarmSource::CodeWrite`](crate::call::AlarmSource::CodeWrite).
    pub const CODE_WRITE: Self = Self(9);
    /// Linux's measurer has gone: [`AlarmSource::Measurer`](crate::call::AlarmSource::Measurer).
    pub const MEASURER: Self = Self(10);
    /// A device's filter refused an access: [`AlarmSource::Filter`](crate::call::AlarmSource::Filter).
    pub const FILTER: Self = Self(11);
    /// The policy refused an action: [`AlarmSource::Denial`](crate::call::AlarmSource::Denial).
    pub const DENIAL: Self = Self(16);
    /// A paged domain's store was changed: [`AlarmSource::Pager`](crate::call::AlarmSource::Pager).
    /// The address is that domain's.
    pub const PAGER: Self = Self(7);
    /// The kernel's virtual addresses do not lead to its pages, or allow writes.
    pub const KERNEL_MAPPING: Self = Self(20);
    /// A core's vector base, translation base or MMU controls are not the kernel's.
    pub const CORE_REGISTER: Self = Self(21);
    /// A module's code differs from what it was when it was compared with its file.
    pub const MODULE_CODE: Self = Self(22);
    /// The kernel can execute memory that belongs to nothing known.
    pub const UNKNOWN_CODE: Self = Self(23);
    /// A running module is missing from one of the kernel's records.
    pub const HIDDEN_MODULE: Self = Self(24);
    /// A running process is missing from one of the kernel's records.
    pub const HIDDEN_PROCESS: Self = Self(25);
    /// Function tracing is in use, and the system file forbids that.
    pub const FUNCTION_TRACING: Self = Self(26);
    /// A kprobe is in use, and the system file forbids that.
    pub const KPROBE: Self = Self(27);
    /// BPF is in use, and the system file forbids that.
    pub const BPF: Self = Self(28);
    /// A module was loaded, and the system file forbids that.
    pub const MODULE_LOADED: Self = Self(29);
    /// A module is none of the files that the boot image knows, or cannot be compared with one.
    pub const UNKNOWN_MODULE: Self = Self(30);
    /// A module's read-only data differs from what it was when it was compared with its file.
    pub const MODULE_DATA: Self = Self(31);

    /// The sources from 256 to 511, which are kept for users' own payloads.
    pub const fn custom(number: u8) -> Self {
        Self(0x100 | number as u16)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::KERNEL_CODE => "kernel code changed",
            Self::KERNEL_DATA => "kernel read-only data changed",
            Self::FAULT => "the watched domain faulted",
            Self::DMA => "a device's DMA was blocked",
            Self::PAYLOAD => "the monitor's payload failed",
            Self::SECOND_REFERENCE => "a second reference was requested",
            Self::DENIAL => "the policy denied an action",
            Self::PAGER => "a page was changed in the pager's store",
            Self::KERNEL_MAPPING => "a kernel mapping changed",
            Self::CORE_REGISTER => "a core's control register changed",
            Self::MODULE_CODE => "module code changed",
            Self::UNKNOWN_CODE => "unknown memory is executable",
            Self::HIDDEN_MODULE => "a module is hidden",
            Self::HIDDEN_PROCESS => "a process is hidden",
            Self::FUNCTION_TRACING => "function tracing is in use",
            Self::KPROBE => "a kprobe is in use",
            Self::BPF => "BPF is in use",
            Self::MODULE_LOADED => "a module was loaded",
            Self::UNKNOWN_MODULE => "a module matches no known file",
            Self::MODULE_DATA => "module read-only data changed",
            Self::CODE_WRITE => "a write to kernel code was blocked",
            Self::MEASURER => "programs are no longer measured",
            Self::FILTER => "a device's filter refused an access",
            Self::HUNG => "the monitor's payload hung",
            Self(code @ 0x100..0x200) => {
                return write!(f, "the payload's check {} failed", code as u8);
            }
            Self(code) => return write!(f, "finding from source {code}"),
        })
    }
}

/// Evidence that the watched domain cannot be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Finding {
    /// What raised it.
    pub source: Source,
    /// The guest-physical address concerned, or 0 if there is none.
    pub address: u64,
}

impl Finding {
    /// The finding that `source` raised about `address`.
    pub const fn new(source: Source, address: u64) -> Self {
        Self { source, address }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, address {:#x}", self.source, self.address)
    }
}
