//! From the entry point to each core's loop.

use core::fmt::{self, Write};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering};

use bartizan_abi::image::{MAX_IDENTITY, System};
use dtoolkit::fdt::Fdt;

use super::core_loop::Core;
use super::domain::{self, Domain};
use super::policy::Policy;
use super::reboot::keeps_run_going;
use super::{Board, DOMAINS, KERNEL, Kernel, measurement, spaces};
use crate::Lock;
use crate::arch::boot::{self, Initrd, Packed, TreeAddress};
use crate::arch::cpu;
use crate::arch::mmio::Device;
use crate::arch::ram::SystemRam;
use crate::channel;
use crate::drivers::Controller;
use crate::firmware::Firmware;
use crate::ids::{CoreId, DomainId, PhysAddr};
use crate::validate::{self, validate};
use crate::vgic::Gic;

/// How long the other cores get to appear, in milliseconds.
const CORE_PATIENCE: u64 = 20_000;

/// How many cores are ready to be kicked.
static CORES_READY: AtomicUsize = AtomicUsize::new(0);

/// Prints a line straight to the UART, as is safe before the domains start.
pub(super) fn print<B: Board>(line: fmt::Arguments) {
    // The UART never fails.
    let _ = write!({ B::SERIAL }, "[hv] {line}\r\n");
}

fn refuse<B: Board>(reason: impl fmt::Display) -> ! {
    print::<B>(format_args!("cannot start: {reason}"));
    die::<B>()
}

pub(super) fn die<B: Board>() -> ! {
    B::SERIAL.drain();
    B::power_off();
    loop {
        cpu::sleep();
    }
}

/// Gives up without calling the firmware, which needs EL2 too.
pub(super) fn stall<B: Board>(line: &str) -> ! {
    B::SERIAL.print(line);
    loop {
        cpu::sleep();
    }
}

/// Where the firmware enters.
pub fn first_core<B: Board>(tree: TreeAddress) -> ! {
    B::connect_console();
    B::SERIAL.reset();
    // Formatting goes through absolute addresses, so it has to wait for these two checks.
    if !cpu::is_at_el2() {
        stall::<B>("[hv] cannot start: the firmware did not enter at EL2\r\n");
    }
    if !boot::is_in_place() {
        stall::<B>("[hv] cannot start: the boot image was loaded at the wrong address\r\n");
    }
    print::<B>(format_args!(
        "Bartizan {} on {}",
        env!("CARGO_PKG_VERSION"),
        B::NAME
    ));
    let (packed, firmware, mut ram) = enable_mmu::<B>(tree);
    if firmware.is_emulated {
        crate::lock::assume_emulator();
    }
    B::GIC.reset();
    let dma_root = build_domains::<B>(&mut ram, packed.system, firmware.is_emulated);
    let kernel = prepare::<B>(packed, firmware, ram, dma_root);

    let cores = kernel.system().cores as usize;
    let this = Core::<B>::new(kernel);
    for domain in kernel.domains() {
        spaces::follow_policy(kernel, B::GIC, domain, || ());
    }
    for (core, ready) in CoreId::all(cores).skip(1).zip(1..) {
        let (started, deadline) = (B::start_core(core), cpu::now() + CORE_PATIENCE);
        while CORES_READY.load(Ordering::Acquire) < ready {
            if !started || cpu::now() > deadline {
                refuse::<B>(format_args!("core {} does not answer", core.index()));
            }
            cpu::relax();
        }
    }
    // No domain starts before every core can be kicked.
    for core in CoreId::all(cores) {
        B::GIC.kick(core);
    }
    this.run()
}

/// Where the other cores enter, with their MMUs on.
pub fn other_core<B: Board>() -> ! {
    let kernel = KERNEL.wait();
    let this = Core::<B>::new(kernel);
    let others = kernel.system().cores as usize - 1;
    CORES_READY.fetch_add(1, Ordering::Release);
    while CORES_READY.load(Ordering::Acquire) < others {
        cpu::sleep();
    }
    this.run()
}

/// Checks the system first.
#[inline(never)]
fn enable_mmu<B: Board>(tree: TreeAddress) -> (Packed, Firmware, SystemRam) {
    let Some(packed) = Packed::find() else {
        refuse::<B>("the boot image is incomplete");
    };
    let Some(firmware) = tree.with(read_firmware::<B>) else {
        refuse::<B>("the firmware passed no device tree");
    };
    let system = packed.system;
    let validated = validate(system, boot::image_span(), &firmware)
        .unwrap_or_else(|refusal| refuse::<B>(refusal));
    for domain in system.domains.iter() {
        if let Some(size) = boot::id_registers().missing_page_size(domain.flags) {
            let name = domain.name();
            refuse::<B>(format_args!("{name} needs a CPU with pages of {size}KiB"));
        }
    }
    if let Err(error) = boot::enable_mmu(validated, own_devices::<B>()) {
        refuse::<B>(format_args!("its memory cannot be mapped ({error:?})"));
    }

    (packed, firmware, SystemRam::claim(validated))
}

/// Builds what the cores share, once the domains exist.
#[inline(never)]
fn prepare<B: Board>(
    packed: Packed,
    firmware: Firmware,
    mut ram: SystemRam,
    dma_root: Option<PhysAddr>,
) -> &'static Kernel {
    let system = packed.system;
    if let Some(smmu) = B::SMMU.filter(|_| firmware.has_smmu)
        && !smmu.confine(dma_root)
    {
        refuse::<B>("the SMMU has no coherent stage 2");
    }
    let real_features = boot::id_registers();
    let live = system
        .domains
        .iter()
        .filter(|domain| keeps_run_going(domain));
    let measurements = measurement::start(&packed, ram.measurements())
        .unwrap_or_else(|| refuse::<B>(validate::Refusal::Damaged));
    let policy =
        Policy::new(&packed, &mut ram).unwrap_or_else(|| refuse::<B>(validate::Refusal::Damaged));
    let kinds = (system.domains.iter()).map(|config| domain::kind(system, config));
    KERNEL.call_once(|| Kernel {
        packed,
        ram,
        firmware,
        real_features,
        shown_features: real_features.for_guests(),
        policy,
        measurements,
        scaler: Lock::new(kinds.collect()),
        woken: AtomicU8::new(0),
        service_core: CoreId::new(system.service_core as usize).unwrap_or_default(),
        console_awake: AtomicBool::new(false),
        live_domains: AtomicUsize::new(live.count()),
        unanswered: AtomicU8::new(0),
        samples: Default::default(),
        ending: AtomicBool::new(false),
    })
}

fn read_firmware<B: Board>(tree: Fdt, initrd: Option<Initrd>) -> Firmware {
    let mut firmware = Firmware::read(tree);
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

fn own_devices<B: Board>() -> impl Iterator<Item = Device> {
    let smmu = B::SMMU.map(|smmu| smmu.registers);
    let devices = B::DEVICES
        .iter()
        .copied()
        .chain([B::SERIAL.registers])
        .chain(smmu);
    devices.chain(B::GIC.devices())
}

/// Returns the tables that DMA goes through, if a domain owns the SMMU's streams.
#[inline(never)]
fn build_domains<B: Board>(
    ram: &mut SystemRam,
    system: &'static System,
    emulated: bool,
) -> Option<PhysAddr> {
    let mut dma_root = None;
    for id in DomainId::all(system.domains.len()) {
        let (stage2, dma) =
            spaces::build(B::GIC, ram, system, id, emulated).unwrap_or_else(|error| {
                let name = system.domains[id.index()].name();
                refuse::<B>(format_args!("{name} cannot be mapped ({error:?})"))
            });
        dma_root = dma_root.or(dma);
        DOMAINS[id.index()].call_once(|| Domain::new(B::GIC, system, id, stage2, ram.domain(id)));
    }
    for (index, config) in system.channels.iter().enumerate() {
        channel::format(config, &ram.channel(index));
    }
    cpu::complete_writes();
    dma_root
}
