//! The boot image in memory, and EL2's own address space.
//!
//! Until `enable_mmu` returns, all memory is Device memory: no locks, and no atomic updates.

use core::marker::PhantomData;
use core::ops::Range;
use core::sync::atomic::AtomicU64;

use aarch64_cpu::registers::{MPIDR_EL1, Readable, SCTLR_EL2, TCR_EL2};
use bartizan_abi::image::{Header, MAX_CORES, PAGE, Span, System, TRAILER, VERSION};
use dtoolkit::fdt::Fdt;
use zerocopy::FromBytes;

use super::mmio::MmioDevice;
use super::ram;
use crate::config::firmware;
use crate::config::image::BootImage;
use crate::config::validate::{self, Validated};
use crate::ids::PhysAddr;
use crate::memory::tables::{self, Attributes, MAIR_EL2, Tables};
use crate::platform::features::IdRegisters;

/// Each core's stack takes 32 KiB, of which the lowest page is left unmapped.
pub(super) const STACK_SHIFT: u32 = 15;
const SCTLR_RES1: u64 = 0x30C5_0830;
const TCR_RES1: u64 = 0x8080_0000;

#[repr(align(4096))]
struct Pool([AtomicU64; 64 * 512]);
static TABLES: Pool = Pool([const { AtomicU64::new(0) }; _]);

core::arch::global_asm!(
    include_str!("boot.S"),
    VERSION = const VERSION,
    MAX_CORES = const MAX_CORES,
    STACK_SHIFT = const STACK_SHIFT,
    TABLES = sym TABLES,
    MAIR = const MAIR_EL2,
    TCR = const TCR_RES1
        | TCR_EL2::T0SZ.val(64 - 39).value
        | TCR_EL2::PS::Bits_40.value
        | TCR_EL2::SH0::Inner.value
        | TCR_EL2::ORGN0::WriteBack_ReadAlloc_WriteAlloc_Cacheable.value
        | TCR_EL2::IRGN0::WriteBack_ReadAlloc_WriteAlloc_Cacheable.value,
    SCTLR_OFF = const SCTLR_RES1,
    SCTLR_ON = const SCTLR_RES1
        | SCTLR_EL2::M::SET.value
        | SCTLR_EL2::C::SET.value
        | SCTLR_EL2::I::SET.value
        | SCTLR_EL2::SA::SET.value
        | SCTLR_EL2::WXN::SET.value,
);

unsafe extern "C" {
    #[link_name = "_start"]
    safe static HEADER: Header;
    static CONSTANTS: u8;
    static VARIABLES: u8;
    static STACKS: u8;
    static other_core: u8;
    #[link_name = "enable_mmu"]
    fn turn_mmu_on();
    safe fn read_id_registers(into: &mut IdRegisters);
}

/// The address that the firmware passed in `x0`. Only the entry code can make one.
#[repr(transparent)]
pub struct TreeAddress(*const u8);

impl TreeAddress {
    /// Lends the firmware's device tree, if it is sound.
    pub fn with<T>(self, read: impl FnOnce(Fdt, Option<Initrd>) -> T) -> Option<T> {
        if self.0.is_null() {
            return None;
        }
        // SAFETY: the boot protocol puts a device tree here. Only the first core is running, and
        // the loan ends before any memory is reused.
        let tree = unsafe { Fdt::from_raw(self.0) }.ok()?;
        let initrd = firmware::identity_file(tree).map(|span| Initrd(span, PhantomData));
        Some(read(tree, initrd))
    }
}

/// The initial RAM disk, which is the identity file. It is lent only with the firmware's tree, and
/// so cannot be read once its memory has other uses.
pub struct Initrd<'tree>(Span, PhantomData<Fdt<'tree>>);

impl Initrd<'_> {
    /// Where the boot loader put it.
    pub fn span(&self) -> Span {
        self.0
    }

    /// Copies it out. Panics if `into` has another length, or if it lies in the boot image.
    pub fn read(&self, into: &mut [u8]) {
        assert!(into.len() as u64 == self.0.size && !self.0.overlaps(image_span()));
        // SAFETY: the boot protocol puts a file here, and all Rust objects are still in the image.
        unsafe { ram::copy(self.0.start as *const u8, into.as_mut_ptr(), into.len()) };
    }
}

/// Where the boot image is.
pub fn image_span() -> Span {
    Span::new(&raw const HEADER as u64, HEADER.size)
}

/// Whether it is this image and its system that were validated. Safe code can validate any other.
pub(super) fn is_this_image(validated: Validated) -> bool {
    let system = image_span().start + HEADER.footprint;
    validated.image() == image_span() && core::ptr::from_ref(validated.system()) as u64 == system
}

/// The addresses of the hypervisor's instructions.
pub(super) fn code() -> Range<u64> {
    image_span().start..&raw const CONSTANTS as u64
}

/// The mapped part of this core's stack.
pub(super) fn stack() -> Range<u64> {
    let index = MPIDR_EL1.get() % MAX_CORES as u64;
    let bottom = &raw const STACKS as u64 + (index << STACK_SHIFT);
    bottom + PAGE..bottom + (1 << STACK_SHIFT)
}

/// Whether the image is where it was linked to be.
pub fn is_in_place() -> bool {
    image_span().start == HEADER.address
}

/// Where the other cores start.
pub fn entry_point() -> PhysAddr {
    PhysAddr(&raw const other_core as u64)
}

/// The boot image. `None` if it was not loaded whole.
pub(crate) fn image() -> Option<BootImage> {
    let start = image_span().start;
    let footprint = HEADER.footprint;
    let size = HEADER.size.checked_sub(footprint)? as usize;
    // SAFETY: the boot loader reserved `size` bytes past the footprint. Nothing writes them:
    // EL2 maps them read-only, and `validate` keeps domains off them.
    let packed = unsafe { core::slice::from_raw_parts((start + footprint) as *const u8, size) };
    let size = (&raw const VARIABLES as u64 - start) as usize;
    // SAFETY: everything before the variables is in the image, and is mapped read-only.
    let code = unsafe { core::slice::from_raw_parts(start as *const u8, size) };
    let (system, _) = System::ref_from_prefix(packed).ok()?;
    packed.ends_with(&TRAILER).then_some(BootImage {
        system,
        start,
        code,
        footprint,
        packed,
    })
}

/// This core's ID registers.
pub fn id_registers() -> IdRegisters {
    let mut registers = IdRegisters::default();
    read_id_registers(&mut registers);
    registers
}

/// Maps the boot image, the system's RAM and `devices` one to one, and turns the MMU on. Nothing is
/// both writable and executable. The first core calls this once.
pub(crate) fn enable_mmu(
    validated: Validated,
    devices: impl Iterator<Item = MmioDevice>,
) -> Result<(), tables::Error> {
    assert!(is_this_image(validated) && !SCTLR_EL2.is_set(SCTLR_EL2::M));
    let mut tables = Tables::new(&TABLES.0, PhysAddr(&raw const TABLES as u64));
    let mut map = |start: u64, end: u64, attributes| {
        tables.map(start, Span::new(start, end - start), attributes)
    };
    let image = image_span();
    let [constants, variables, stacks] = [
        &raw const CONSTANTS,
        &raw const VARIABLES,
        &raw const STACKS,
    ]
    .map(|at| at as u64);
    let packed = image.start + HEADER.footprint;

    map(image.start, constants, Attributes::CODE)?;
    map(constants, variables, Attributes::CONSTANT)?;
    map(variables, stacks, Attributes::DATA)?;
    for stack in (stacks..packed).step_by(1 << STACK_SHIFT) {
        map(stack + PAGE, stack + (1 << STACK_SHIFT), Attributes::DATA)?;
    }
    map(
        packed,
        image.end().next_multiple_of(PAGE),
        Attributes::CONSTANT,
    )?;
    for (_, span) in validate::memory(validated.system()) {
        map(span.start, span.end(), Attributes::DATA)?;
    }
    for span in devices.map(MmioDevice::pages) {
        map(span.start, span.end(), Attributes::DEVICE)?;
    }

    // The boot loader left no dirty lines, but clean ones would hide what was written past them.
    ram::clean_and_invalidate(Span::new(variables, packed - variables));
    // SAFETY: the tables map this code, its data and its stack at the addresses that they have now.
    unsafe { turn_mmu_on() };
    Ok(())
}
