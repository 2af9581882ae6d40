//! Arranges the RAM of a domain that is not a monitor.
//!
//! The kernel is at the bottom, or where it is linked. The initramfs and then the device tree
//! take the highest pages that are left.

use bartizan_abi::image::{Mapping, PAGE, Span};
use bartizan_program::program::Program;

use super::boot::{Boot, Contents, Piece};
use super::tree::board_tree::BoardTree;
use super::{loader, tree};
use crate::error::{Error, Result, error};
use crate::model::{Domain, Guest, Role};
use crate::plan::space::Space;
use crate::plan::{DomainPlan, overrun, page_size};
use crate::units::{Addresses, KIB, Size};

/// The largest page that a kernel may use. Linux frees its initramfs in whole pages.
const LINUX_PAGE: u64 = 64 * KIB;

/// The state in which the domain of `plan` starts `kernel`.
pub(super) fn boot(
    plan: &DomainPlan<'_>,
    guest: &Guest,
    kernel: &Program,
    initramfs: Option<&[u8]>,
    board_tree: Option<&BoardTree>,
) -> Result<Boot> {
    let DomainPlan {
        domain, placement, ..
    } = *plan;
    page_size::check(plan.hardware.board, guest, page_size::of(kernel))?;
    if let Some(first) = &guest.loader {
        return loader::boot(plan, first, kernel, initramfs);
    }
    let ram = Space::new(placement.guest_ranges());
    let load_address = guest.load_address.as_ref().map(|address| address.value);
    let linked = kernel.check_address(placement.ram[0].guest, load_address);
    linked.map_err(|error| linked_elsewhere(guest, error.into()))?;
    let elf = kernel.locate(placement.ram[0].guest, load_address);

    // Taken bank by bank, so that the tree and the values filled into it are never split.
    let mut space = Space::new(placement.ram.iter().map(Mapping::guest_span));
    for segment in &elf.segments {
        if !ram.is_free(segment.memory) {
            return Err(outside_ram(domain, guest, &ram, segment.memory));
        }
        space.remove(segment.memory);
    }
    let mut reserved = overrun::before_ends(plan);
    if kernel.is_linux() {
        reserved.extend(overrun::before_code(plan, elf.extent().start));
    }
    // Linux would free a reservation with its initramfs.
    reserved.iter().for_each(|&span| space.remove(span));
    let align = if kernel.is_linux() { LINUX_PAGE } else { PAGE };
    let mut take = |what: &str, bytes: &[u8]| {
        let size = bytes.len() as u64;
        let room = space.take(size.next_multiple_of(align), align, u64::MAX);
        room.map(|room| Span::new(room.start, size)).ok_or_else(|| {
            let name = &domain.name;
            let size = Size(size.next_multiple_of(PAGE));
            error!("the memory of `{name}` has no room for its {what}, of {size}")
                .at(&domain.memory_place)
        })
    };

    let initramfs_span = initramfs
        .map(|bytes| take("initramfs", bytes))
        .transpose()?;
    let tree = tree::build(plan, initramfs_span, &reserved, board_tree)?;
    let tree_span = take("device tree", &tree.bytes)?;

    let contents = Contents {
        entry: elf.entry,
        kernel: elf.extent(),
        tree: Some(tree_span),
        initramfs: initramfs_span,
    };
    let mut boot = Boot::new(contents, tree_span.start, tree.fills_at(tree_span.start));
    boot.load_elf(Piece::PROGRAM, &elf);
    boot.load("device-tree", tree_span.start, &tree.bytes);
    if let Some((span, bytes)) = initramfs_span.zip(initramfs) {
        boot.load("initramfs", span.start, bytes);
    }
    Ok(boot)
}

fn linked_elsewhere(guest: &Guest, error: Error) -> Error {
    let given = guest.load_address.as_ref().map(|address| &address.place);
    (error.context(format!("cannot run {}", guest.title)))
        .at(given.unwrap_or(&guest.kernel.place))
        .help("give its ELF file, or its link address as `load_address`")
        .help("for qemu-armv8a, that is load_address = 0x4028_0000")
}

fn outside_ram(domain: &Domain, guest: &Guest, ram: &Space, segment: Span) -> Error {
    let ranges: Vec<_> = ram.ranges().map(|r| Addresses(r).to_string()).collect();
    let title = &guest.title;
    let name = &domain.name;
    let needs = Addresses(segment);
    let error = error!(
        "{title} needs {needs}, but the memory of `{name}` is {}",
        ranges.join(", ")
    );
    let error = match &guest.load_address {
        Some(address) => error.at(&address.place),
        None => error.at(&guest.kernel.place),
    };
    if ram.is_free(Span::new(segment.start, 1)) {
        error.help("give the domain more memory")
    } else if domain.role == Role::Base {
        error.help("the base sees physical addresses: `address` says where its memory starts")
    } else {
        error.help("link the program to lie within the domain's memory")
    }
}
