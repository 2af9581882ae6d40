//! What a bare-metal domain will find when it boots, worked out without its program.
//!
//! It comes from the code that packs the domain. The initramfs and the device tree take the top of
//! RAM, so they are the same for every program that keeps below them.

use bartizan_abi::image::Span;
use bartizan_program::program::Program;

use super::guest;
use crate::board::BoardDevice;
use crate::error::{Result, error};
use crate::model::{Initramfs, Model};
use crate::plan::{self, Layout};

/// What the author of a bare-metal domain's program builds against.
pub struct Preview {
    /// The domain's name.
    pub name: String,
    /// Its device tree. The seeds in it are zeros, which the hypervisor replaces at each boot.
    pub tree: Vec<u8>,
    /// Where that is.
    pub tree_address: u64,
    /// The part of its RAM that a program can be linked in.
    pub room: Span,
    /// The real devices that it owns. Some have no node in the tree.
    pub devices: Vec<&'static BoardDevice>,
}

/// The preview of the domain at `index`.
pub(crate) fn preview(model: &Model, layout: &Layout, index: usize) -> Result<Preview> {
    let plans = plan::domains(model, layout);
    let plan = &plans[index];
    let domain = plan.domain;
    let name = &domain.name;
    let refusal = match domain.guest() {
        None => error!("`{name}` is a monitor, which runs a payload and has no device tree"),
        Some(_) if domain.is_linux() => error!("`{name}` runs Linux, and a kit is for bare metal")
            .help("Linux shows its device tree in /sys/firmware/fdt"),
        Some(_) if domain.loader().is_some() => {
            error!("`{name}` runs U-Boot, which needs no kit")
        }
        Some(software) => {
            let initramfs = match &software.initramfs {
                Initramfs::File(bytes) => Some(bytes.as_slice()),
                Initramfs::Generated | Initramfs::None => None,
            };
            let one_instruction = Program::Raw(vec![0; 4]);
            let boot = guest::boot(plan, software, &one_instruction, initramfs, None)?;
            let contents = boot.contents;
            let tree = contents.tree.expect("every guest has a tree");
            let mut ram = plan.placement.guest_ranges().into_iter();
            let ram = ram.find(|range| range.contains(contents.kernel));
            let ram = ram.expect("the program was checked to lie in RAM");
            let taken = [Some(tree), contents.initramfs].into_iter().flatten();
            let above = taken.map(|it| it.start).filter(|&it| it > contents.entry);
            let end = above.fold(ram.end(), u64::min);
            return Ok(Preview {
                name: name.clone(),
                tree: boot.bytes_at(tree.start).to_vec(),
                tree_address: tree.start,
                room: Span::new(contents.entry, end - contents.entry),
                devices: domain.devices.clone(),
            });
        }
    };
    Err(refusal.at(&domain.place))
}
