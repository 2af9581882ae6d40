//! Arranges a domain that starts in a boot loader, as QEMU's `virt` does with `-bios`.
//!
//! The loader is in flash and the device tree at the start of RAM. U-Boot moves itself to the top of
//! RAM, so the kernel and the initramfs lie low, and the tree has the command that boots them.

use bartizan_abi::image::Span;
use bartizan_abi::machine::RAM;
use bartizan_program::program::Program;

use super::boot::{Boot, Contents, Piece};
use super::tree;
use crate::error::{Result, error};
use crate::model::Loader;
use crate::plan::DomainPlan;
use crate::units::{MIB, Size};

/// U-Boot's `kernel_addr_r`. Its first stack and its scripts are below that.
const KERNEL: u64 = RAM + 4 * MIB;
/// What U-Boot takes at the top of RAM. Half of it is its heap.
const LOADERS_RAM: u64 = 32 * MIB;

/// The state in which the domain of `plan` starts `loader`.
pub(super) fn boot(
    plan: &DomainPlan<'_>,
    loader: &Loader,
    kernel: &Program,
    initramfs: Option<&[u8]>,
) -> Result<Boot> {
    let kernel = loader.boots_kernel.then(|| kernel.locate(KERNEL, None));
    let kernel_end = kernel.as_ref().map_or(KERNEL, |elf| elf.extent().end());
    let files_end = kernel_end.next_multiple_of(2 * MIB);
    let size = initramfs.map_or(0, |bytes| bytes.len() as u64);
    let initramfs_span = initramfs.map(|_| Span::new(files_end, size));

    // U-Boot makes a copy of the initramfs, just below itself.
    let needed = (files_end - RAM + 2 * size + LOADERS_RAM).next_multiple_of(MIB);
    let domain = plan.domain;
    if domain.memory < needed {
        let title = &loader.title;
        let with = if kernel.is_some() {
            " to boot this kernel"
        } else {
            ""
        };
        let error = error!("{title} needs {} of memory{with}", Size(needed));
        return Err(error.at(&domain.memory_place));
    }

    let command = kernel.as_ref().map(|elf| {
        let initramfs = initramfs_span.map(|span| format!("{:#x}:{:#x}", span.start, span.size));
        let initramfs = initramfs.as_deref().unwrap_or("-");
        format!("booti {:#x} {initramfs} {RAM:#x}", elf.entry)
    });
    let mut tree = tree::build(plan, initramfs_span, &[], None)?;
    if let Some(command) = &command {
        tree.set_boot_command(command);
    }
    let contents = Contents {
        entry: loader.program.entry,
        kernel: kernel.as_deref().unwrap_or(&loader.program).extent(),
        tree: Some(Span::new(RAM, tree.bytes.len() as u64)),
        initramfs: initramfs_span,
    };
    let mut boot = Boot::new(contents, RAM, tree.fills_at(RAM));
    boot.load_elf("boot-loader", &loader.program);
    boot.load("device-tree", RAM, &tree.bytes);
    if let Some(elf) = &kernel {
        boot.load_elf(Piece::PROGRAM, elf);
    }
    if let Some(bytes) = initramfs {
        boot.load("initramfs", files_end, bytes);
    }
    Ok(boot)
}
