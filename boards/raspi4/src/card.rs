//! What the SD filter has to be told: where the card's disk is, and how this chip's controller
//! addresses RAM.

use core::fmt::Arguments;
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use bartizan_filters::sd::{self, Disk, SECTOR, Sd};
use bartizan_filters::{Memory, Registers};
use bartizan_hypervisor::config::firmware::Firmware;
use bartizan_hypervisor::lock::BusyLock;
use dtoolkit::fdt::Fdt;
use dtoolkit::{Node, Property};

/// Too large for a bus address until it is known. It is written once, before any other core runs.
static BUS_OFFSET: AtomicU64 = AtomicU64::new(u64::MAX);
/// The entry of the partition table that has booted. Likewise.
static BOOTED: AtomicUsize = AtomicUsize::new(0);
/// The card is asked only once, before any guest can have put it in a strange state.
static DISK: BusyLock<Option<Result<Disk, &str>>> = BusyLock::new(None);

/// Notes the chip's window for DMA. The firmware corrects it only in a tree that has this alias, so
/// in any other it may be another chip's, and is not used.
pub fn probe(tree: Fdt, firmware: &Firmware) {
    BOOTED.store(firmware.has_booted_spare.into(), Relaxed);
    let offset = || {
        let path = tree.find_node("/aliases")?.property("emmc2bus")?;
        let bus = tree.find_node(path.value_as().ok()?)?;
        sd::bus_offset(bus.property("dma-ranges")?.value_as().ok()?)
    };
    if let Some(offset) = offset() {
        BUS_OFFSET.store(offset.into(), Relaxed);
    }
}

/// The filter for a boot of the card's owner. The first call reads the card, which takes up to three
/// seconds, and has `log` say what it found.
pub fn filter(
    device: &mut impl Registers,
    memory: Memory,
    pause: impl FnMut(),
    log: impl Fn(Arguments),
) -> Sd {
    let known = *DISK.lock();
    let find = || sd::find_disk(&mut Pausing(device, pause), BOOTED.load(Relaxed));
    let disk = known.unwrap_or_else(find);
    *DISK.lock() = Some(disk);
    let filter = Sd::new(
        device,
        disk.ok(),
        memory,
        BUS_OFFSET.load(Relaxed).try_into().ok(),
    );
    match (known, disk) {
        (Some(_), _) => {}
        (None, Err(reason)) => log(format_args!("card: no disk, as {reason}")),
        (None, Ok(disk)) => {
            let size = u64::from(disk.sectors()) * u64::from(SECTOR) / 1024;
            let start = disk.start();
            let how = if filter.has_dma() { "SDMA" } else { "PIO" };
            log(format_args!(
                "card: a disk of {size} KiB from sector {start}, by {how}"
            ));
        }
    }
    filter
}

/// A device whose every wait gives the core's other work a turn.
struct Pausing<'a, R, P>(&'a mut R, P);

impl<R: Registers, P: FnMut()> Registers for Pausing<'_, R, P> {
    fn read(&mut self, offset: usize) -> u32 {
        self.0.read(offset)
    }

    fn write(&mut self, offset: usize, value: u32) {
        self.0.write(offset, value);
    }

    fn wait(&mut self, nanoseconds: u32) {
        self.1();
        self.0.wait(nanoseconds);
    }
}
