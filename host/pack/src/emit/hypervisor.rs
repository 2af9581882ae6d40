//! Turns the hypervisor's ELF file into the start of a boot image.
//!
//! A hypervisor for another board, GIC or version of the image is refused here, where the user
//! can be told why, and not on the device.

use bartizan_abi::image::{Header, MAGIC, MAX_FOOTPRINT, PAGE, Span, VERSION};
use bartizan_program::elf::Elf;
use zerocopy::FromBytes;

use crate::error::{Result, error};
use crate::model::Hardware;

/// The hypervisor as it lies in memory.
pub(super) struct Hypervisor {
    /// All of its footprint, which is whole pages.
    pub bytes: Vec<u8>,
    /// The offsets of its code and constants, which never change and so can be measured.
    pub read_only: Span,
}

/// Reads the ELF `file`, which must be the hypervisor for `hardware`.
pub(super) fn flatten(hardware: &Hardware, file: &[u8]) -> Result<Hypervisor> {
    let elf = Elf::parse(file)?;
    let header = Header::read_from_prefix(&elf.segments[0].bytes).ok();
    let Some((header, _)) = header.filter(|(header, _)| header.magic == MAGIC) else {
        return Err(error!("it does not start with Bartizan's header"));
    };
    let address = hardware.board.firmware.address;
    let extent = elf.extent();
    if header.version != VERSION {
        let version = header.version;
        return Err(error!(
            "it reads version {version} of the boot image, not {VERSION}"
        ));
    }
    if header.gic_version != hardware.gic {
        return Err(error!(
            "it drives a GICv{}, not a GICv{}",
            header.gic_version, hardware.gic
        ));
    }
    if header.address != address || extent.start != address {
        return Err(error!(
            "it is not linked at {address:#x}, as {} needs",
            hardware.board.name
        ));
    }
    let footprint = header.footprint;
    if !(extent.size..=MAX_FOOTPRINT).contains(&footprint) || !footprint.is_multiple_of(PAGE) {
        let size = extent.size;
        let max = MAX_FOOTPRINT;
        return Err(error!(
            "its footprint, {footprint:#x}, is not whole pages from {size:#x} to {max:#x}"
        ));
    }

    let mut bytes = vec![0; footprint as usize];
    for segment in &elf.segments {
        let offset = (segment.memory.start - address) as usize;
        bytes[offset..][..segment.bytes.len()].copy_from_slice(&segment.bytes);
    }
    let constants = elf
        .sections
        .iter()
        .find(|section| section.name == ".rodata");
    let end = constants
        .map_or(elf.segments[0].memory, |section| section.loaded)
        .end();
    let read_only = Span::new(0, end - address);
    Ok(Hypervisor { bytes, read_only })
}
