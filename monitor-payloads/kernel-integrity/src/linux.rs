//! The kernel's virtual memory: where KASLR put it, and reads that may fail anywhere.

use core::ops::ControlFlow;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bartizan_abi::integrity::Header;
use bartizan_payload::{AddressSpace, ControlRegisters, Finding, PAGE, Source, Span, Watched};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::symbols::Symbols;

/// The MMU is on.
pub const SCTLR_M: u64 = 1 << 0;
/// In TCR_EL1: low addresses, which are some process's, lead nowhere.
const TCR_EPD0: u64 = 1 << 7;
/// The table that a core has in user space under KPTI lies this far before the kernel's own, and
/// an empty one lies between the two.
pub const USER_TABLE_DISTANCE: u64 = 2 * PAGE;

const TABLE_OR_PAGE: u64 = 0b11;
const VALID: u64 = 1 << 0;
/// The kernel may not execute this page or block.
const PXN: u64 = 1 << 53;
/// The kernel may not execute anything below this table.
const PXN_TABLE: u64 = 1 << 59;
const ADDRESS: u64 = (1 << 48) - PAGE;
/// The most tables that one search enters: enough for 32 GiB of `vmalloc` memory.
const MAX_TABLES: u32 = 1 << 14;

/// What differs from one boot of a kernel to the next.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Placement {
    /// A core's, with the kernel's top-level table in `ttbr1`.
    pub registers: ControlRegisters,
    /// The virtual address of the watched range.
    pub text: u64,
    /// The second mapping that KPTI gives to some of that range, or nothing.
    pub trampoline: Span,
    /// The offset that it leads to.
    pub trampoline_offset: u64,
}

impl Placement {
    /// Looks through a trusted kernel's page tables for its code.
    pub fn find(watched: &impl Watched, header: &Header) -> Result<Self, Finding> {
        let lost = Finding {
            source: Source::KERNEL_MAPPING,
            address: header.watched.start,
        };
        let mut cores = (0..watched.cores()).filter_map(|core| watched.registers(core));
        let sample = cores.find(|core| core.sctlr & SCTLR_M != 0).ok_or(lost)?;
        let mut found = Self {
            registers: ControlRegisters {
                tcr: sample.tcr | TCR_EPD0,
                ttbr1: header.watched.end(),
                ..sample
            },
            text: 0,
            trampoline: Span::new(0, 0),
            trampoline_offset: 0,
        };
        let _ = for_each_executable(watched, found.registers, &mut |pages, physical| {
            let offset = physical.wrapping_sub(header.watched.start);
            let distance = pages.start.wrapping_sub(offset);
            if offset == 0 {
                found.text = pages.start;
            } else if offset < header.watched.size && distance != found.text {
                if found.trampoline.size == 0 {
                    found.trampoline.start = pages.start;
                    found.trampoline_offset = offset;
                }
                if found.trampoline.end() == pages.start {
                    found.trampoline.size += pages.size;
                }
            }
        });
        let fits = found.text.checked_add(header.watched.size).is_some();
        (found.text != 0 && fits).then_some(found).ok_or(lost)
    }
}

/// Calls `visit` with each high page or block that the kernel could execute, in rising order, and
/// its physical address. Breaks off if there are too many tables.
///
/// A table may be freed under the search, so what it finds is only worth a second look.
pub fn for_each_executable(
    watched: &impl Watched,
    registers: ControlRegisters,
    visit: &mut impl FnMut(Span, u64),
) -> ControlFlow<()> {
    let width = (64 - (registers.tcr >> 16 & 63)).clamp(25, 52);
    let shift = 12 + (width - 13) / 9 * 9;
    let table = Span::new(registers.ttbr1, 8 << (width - shift));
    search(
        watched,
        table,
        !0 << width,
        shift,
        &mut { MAX_TABLES },
        visit,
    )
}

fn search(
    watched: &impl Watched,
    table: Span,
    start: u64,
    shift: u64,
    budget: &mut u32,
    visit: &mut impl FnMut(Span, u64),
) -> ControlFlow<()> {
    if *budget == 0 {
        return ControlFlow::Break(());
    }
    *budget -= 1;
    for (index, entry) in watched.read(table).unwrap_or_default().iter().enumerate() {
        let entry = entry.load(Relaxed);
        if entry & VALID == 0 {
            continue;
        }
        let address = start | (index as u64) << shift;
        if shift > 12 && entry & TABLE_OR_PAGE == TABLE_OR_PAGE {
            if entry & PXN_TABLE == 0 {
                let next = Span::new(entry & ADDRESS, PAGE);
                search(watched, next, address, shift - 9, budget, visit)?;
            }
        } else if entry & PXN == 0 {
            visit(
                Span::new(address, 1 << shift),
                (entry & ADDRESS) >> shift << shift,
            );
        }
    }
    ControlFlow::Continue(())
}

/// A running kernel. Every read gives `None` if the address leads nowhere.
pub struct Linux<'a, W> {
    pub watched: &'a W,
    pub header: &'a Header,
    pub placement: Placement,
    pub symbols: Symbols<'a>,
    pub space: AddressSpace<'a, W>,
}

impl<'a, W: Watched> Linux<'a, W> {
    pub fn new(
        watched: &'a W,
        header: &'a Header,
        placement: Placement,
        symbols: Symbols<'a>,
    ) -> Self {
        let space = AddressSpace::new(watched, placement.registers);
        Self {
            watched,
            header,
            placement,
            symbols,
            space,
        }
    }

    /// The virtual address of one of the settings' offsets.
    pub fn address(&self, offset: u64) -> u64 {
        self.placement.text.wrapping_add(offset)
    }

    /// The registers of a core that is in user space, if they lead to tables of their own.
    pub fn user_registers(&self) -> Option<ControlRegisters> {
        let mut registers = self.placement.registers;
        registers.ttbr1 = registers.ttbr1.checked_sub(USER_TABLE_DISTANCE)?;
        (self.placement.trampoline.size != 0).then_some(registers)
    }

    /// The 64-bit `field` of the structure at `base`.
    pub fn word(&self, base: u64, field: u64) -> Option<u64> {
        self.space.word(base.wrapping_add(field))
    }

    /// The 32-bit `field` of the structure at `base`.
    pub fn half(&self, base: u64, field: u64) -> Option<u32> {
        self.bytes(base, field).map(u32::from_le_bytes)
    }

    /// The `N` bytes of `field` in the structure at `base`.
    pub fn bytes<const N: usize>(&self, base: u64, field: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.space.copy(base.wrapping_add(field), &mut bytes)?;
        Some(bytes)
    }

    /// The page with this `number` in `span`.
    pub fn page(&self, span: Span, number: usize) -> Option<&'a [AtomicU64]> {
        let page = self
            .space
            .translate(span.start.wrapping_add(number as u64 * PAGE))?;
        self.watched.read(Span::new(page.physical, PAGE))
    }
}
