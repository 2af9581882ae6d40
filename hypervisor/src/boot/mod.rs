//! From the firmware's entry to each core's [`main_loop`].
//!
//! Either the whole system starts, or no domain does and the console says why. The first core works
//! alone until then, at first with its MMU off, when it may use no lock and no atomic update.

mod board;
mod panic;

use core::fmt::{self, Write};
use core::sync::atomic::{AtomicUsize, Ordering};

use bartizan_abi::image::MAX_IDENTITY;
use dtoolkit::fdt::Fdt;

pub use self::board::{Board, Hardware, quick_call, quick_interrupt};
pub use self::panic::panic;
use crate::arch::Cpu;
use crate::arch::boot::{self, Initrd, TreeAddress};
use crate::arch::mmio::MmioDevice;
use crate::arch::ram::SystemRam;
use crate::config::firmware::Firmware;
use crate::config::image::BootImage;
use crate::config::validate::{InvalidSystem, validate};
use crate::drivers::GicDriver;
use crate::ids::CoreId;
use crate::platform::syndrome::Syndrome;
use crate::platform::{Clock, LoadedGuest, Platform, Processor};
use crate::policy::mappings;
use crate::sched::Core;
use crate::state::{Hypervisor, Storage, Unmappable};
use crate::vgic::Gic;
use crate::{lock, main_loop};

/// How long each other core gets to appear, in milliseconds.
const CORE_TIMEOUT: u64 = 20_000;

/// How many of the other cores are ready to be kicked.
static CORES_READY: AtomicUsize = AtomicUsize::new(0);

/// Where the firmware enters.
pub fn first_core<B: Board>(storage: &'static Storage<Hardware<B>>, tree: TreeAddress) -> ! {
    B::connect_console();
    B::SERIAL.reset();
    // Formatting goes through absolute addresses, so it has to wait for these two checks.
    if !Cpu::is_at_el2() {
        stall::<B>("[hv] cannot start: the firmware did not enter at EL2\r\n");
    }
    if !boot::is_in_place() {
        stall::<B>("[hv] cannot start: the boot image was loaded at the wrong address\r\n");
    }
    let version = env!("CARGO_PKG_VERSION");
    print::<B>(format_args!("Bartizan {version} on {}", B::NAME));
    if !Cpu::is_first_of_cluster() {
        refuse::<B>("the cores are not numbered from 0 in Aff0, as a Cortex-A55 or A76 is not");
    }
    let hv = build(storage, tree);

    let this = prepare_core(hv);
    for domain in hv.domains.iter() {
        mappings::follow_policy(hv.policy.caller(domain), || ());
    }
    start_other_cores::<B>(hv.image.system.cores as usize);
    main_loop::run(this)
}

/// Where the other cores enter, with their MMUs on.
pub fn other_core<B: Board>(storage: &'static Storage<Hardware<B>>) -> ! {
    let hv = storage.wait();
    let this = prepare_core(hv);
    let others = hv.image.system.cores as usize - 1;
    CORES_READY.fetch_add(1, Ordering::Release);
    while CORES_READY.load(Ordering::Acquire) < others {
        Cpu::sleep();
    }
    main_loop::run(this)
}

/// The cores come here one at a time. Only a core that is configured can take an SError, such as one
/// that the firmware or the probe has left.
fn prepare_core<B: Board>(hv: &'static Hypervisor<Hardware<B>>) -> Core<Hardware<B>> {
    let this = Core::new(hv);
    if let Some(Syndrome(esr)) = Cpu::take_system_error() {
        print::<B>(format_args!("bus error before boot, syndrome {esr:#x}"));
    }
    this
}

/// Builds what the cores share.
#[inline(never)]
fn build<B: Board>(
    storage: &'static Storage<Hardware<B>>,
    tree: TreeAddress,
) -> &'static Hypervisor<Hardware<B>> {
    let (image, firmware, mut ram) = enable_mmu::<B>(tree);
    board::SYSTEM.call_once(|| image.system);
    if firmware.is_emulated {
        lock::assume_emulator();
    }
    B::GIC.reset().unwrap_or_else(|why| refuse::<B>(why));
    let dma_root = match storage.build_domains(&image, &mut ram, firmware.is_emulated) {
        Ok(root) => root,
        Err(Unmappable(domain, error)) => refuse::<B>(format_args!(
            "{} cannot be mapped ({error:?})",
            domain.name()
        )),
    };
    if let Some(smmu) = B::SMMU.filter(|_| firmware.has_smmu) {
        smmu.confine(dma_root)
            .unwrap_or_else(|why| refuse::<B>(why));
    }
    let built = storage.build(image, firmware, ram, boot::id_registers());
    built.unwrap_or_else(|| refuse::<B>(InvalidSystem::Damaged))
}

/// Checks the system against the board, and then maps and claims its RAM.
#[inline(never)]
fn enable_mmu<B: Board>(tree: TreeAddress) -> (BootImage, Firmware, SystemRam) {
    let Some(firmware) = tree.with(read_firmware::<B>) else {
        refuse::<B>("the firmware passed no device tree");
    };
    let Some(image) = boot::image() else {
        refuse::<B>("the boot image is incomplete");
    };
    let validated = match validate(image.system, boot::image_span(), &firmware) {
        Ok(validated) => validated,
        Err(invalid) => refuse::<B>(invalid),
    };
    for domain in image.system.domains.iter() {
        if let Some(size) = boot::id_registers().missing_page_size(domain.flags) {
            let name = domain.name();
            refuse::<B>(format_args!("{name} needs a CPU with pages of {size}KiB"));
        }
    }
    if let Err(error) = boot::enable_mmu(validated, own_devices::<B>()) {
        refuse::<B>(format_args!("its memory cannot be mapped ({error:?})"));
    }
    (image, firmware, SystemRam::claim(validated))
}

fn read_firmware<B: Board>(tree: Fdt, initrd: Option<Initrd>) -> Firmware {
    let mut firmware = Firmware::read(tree);
    Hardware::<B>::reset_at_end(firmware.is_trial);
    if let Some(initrd) = initrd {
        let file = initrd.span();
        if file.overlaps(boot::image_span()) {
            refuse::<B>("the identity file was loaded over the boot image");
        }
        if firmware.identity.resize(file.size as usize, 0).is_err() {
            refuse::<B>(format_args!(
                "the identity file is longer than {MAX_IDENTITY} bytes"
            ));
        }
        initrd.read(&mut firmware.identity);
    }
    B::probe(tree, &mut firmware);
    firmware
}

fn own_devices<B: Board>() -> impl Iterator<Item = MmioDevice> {
    let smmu = B::SMMU.map(|smmu| smmu.registers);
    let listed = B::DEVICES.iter().copied();
    listed
        .chain([B::SERIAL.registers])
        .chain(smmu)
        .chain(B::GIC.devices())
}

fn start_other_cores<B: Board>(cores: usize) {
    for (core, ready) in CoreId::all(cores).skip(1).zip(1..) {
        let started = B::start_core(core);
        let deadline = Cpu::now() + CORE_TIMEOUT;
        while CORES_READY.load(Ordering::Acquire) < ready {
            if !started || Cpu::now() > deadline {
                refuse::<B>(format_args!("core {} does not answer", core.index()));
            }
            Cpu::relax();
        }
    }
    // No domain starts before every core can be kicked.
    for core in CoreId::all(cores) {
        B::GIC.kick(core);
    }
}

/// Prints a line straight to the UART, as is safe before the domains start.
fn print<B: Board>(line: fmt::Arguments) {
    // The UART never fails.
    let _ = write!({ B::SERIAL }, "[hv] {line}\r\n");
}

fn refuse<B: Board>(reason: impl fmt::Display) -> ! {
    print::<B>(format_args!("cannot start: {reason}"));
    Hardware::<B>::power_off()
}

/// Gives up without calling the firmware, which needs EL2 too.
fn stall<B: Board>(line: &str) -> ! {
    B::SERIAL.print(line);
    loop {
        Cpu::sleep();
    }
}
