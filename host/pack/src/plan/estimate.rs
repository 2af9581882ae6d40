//! How much room to keep for a boot image whose parts have not been fetched or built.
//!
//! An estimate that is too low does no harm to a device: packing refuses an image that outgrows the
//! memory below the lowest domain.

use bartizan_abi::image::{self as abi, MAX_FOOTPRINT};
use bartizan_abi::measure::Digest;
use bartizan_abi::policy::MAX_TABLE;

use crate::model::{Domain, Guest, Initramfs, Kernel, Measurement};
use crate::units::MIB;

/// The room that the image keeps for each paged domain's worker.
pub(crate) const MAX_WORKER: u64 = MIB / 4;

/// How much room to keep for the image, counting generously for parts that are not yet known.
pub(super) fn image_size(domains: &[Domain], measurement: Option<&Measurement>) -> u64 {
    const DEBIAN_KERNEL: u64 = 48 * MIB;
    const GENERATED_INITRAMFS: u64 = 12 * MIB;
    const SAMPLE: u64 = MIB;
    const MONITOR: u64 = 3 * MIB;
    /// A device tree, and the padding around and between loads.
    const OVERHEAD: u64 = MIB / 4;

    let files = |guest: &Guest| {
        let kernel = match &guest.kernel.value {
            Kernel::Debian(_) => DEBIAN_KERNEL,
            Kernel::Sample(_) | Kernel::Unbuilt => SAMPLE,
            Kernel::File(program) => program.file_size(),
        };
        let initramfs = match &guest.initramfs {
            Initramfs::None => 0,
            Initramfs::Generated => GENERATED_INITRAMFS,
            Initramfs::File(bytes) => bytes.len() as u64,
        };
        let loader = guest.loader.as_ref();
        kernel + initramfs + loader.map_or(0, |it| it.program.extent().size) + OVERHEAD
    };
    let files: u64 = domains
        .iter()
        .map(|d| d.guest().map_or(MONITOR, files) + d.paging.as_ref().map_or(0, |_| MAX_WORKER))
        .sum();
    let enforced = measurement
        .filter(|m| m.enforces)
        .and_then(|m| m.allowed.as_ref());
    let allowed = enforced.map_or(0, |list| list.digests.len() * size_of::<Digest>());
    (MAX_FOOTPRINT + (size_of::<abi::System>() + MAX_TABLE + allowed) as u64 + files)
        .next_multiple_of(2 * MIB)
}
