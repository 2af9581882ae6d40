//! Whether a board's cores have the page size that a Linux kernel was built for.
//!
//! A kernel that finds its size missing stops before it has a console, so nothing would say why.

use bartizan_abi::image::flag;
use bartizan_program::program::Program;

use crate::board::Board;
use crate::error::{Result, error};
use crate::model::{Flavour, Guest, Kernel, Series};
use crate::units::{KIB, Size};

/// The byte of an `Image`'s header whose bits 1 and 2 give the size: see Linux's `booting.rst`.
const FLAGS: usize = 24;

/// The size of the pages of `kernel`, if it is Linux and says.
pub(crate) fn of(kernel: &Program) -> Option<u64> {
    let Program::Image { bytes, linux, .. } = kernel else {
        return None;
    };
    let sizes = [None, Some(4 * KIB), Some(16 * KIB), Some(64 * KIB)];
    sizes[usize::from(bytes.get(FLAGS)? >> 1 & 3)].filter(|_| *linux)
}

/// The size as far as it is known before anything is fetched.
pub(crate) fn foreseen(kernel: &Kernel) -> Option<u64> {
    match kernel {
        Kernel::File(program) => of(program),
        Kernel::Debian(series) => {
            (Series::parse(series).ok()?.flavour == Flavour::Pages16K).then_some(16 * KIB)
        }
        Kernel::Sample(_) | Kernel::Unbuilt => None,
    }
}

/// Refuses pages of `size`, unless the board has them or can be given a CPU that does.
pub(crate) fn check(board: &Board, guest: &Guest, size: Option<u64>) -> Result<()> {
    let Some(size) = size.filter(|size| !board.cores.page_sizes.contains(size)) else {
        return Ok(());
    };
    if !board.qemu.every_page_size.is_empty() {
        return Ok(());
    }
    let title = &guest.title;
    let size = Size(size);
    let board = board.name;
    Err(
        error!("{title} is built for pages of {size}, which the cores of {board} do not have")
            .at(&guest.kernel.place)
            .help("use a kernel that is built with CONFIG_ARM64_4K_PAGES"),
    )
}

/// The flags that have the hypervisor ask the real cores, which may not be the ones expected.
pub(crate) fn flags(size: Option<u64>) -> u32 {
    match size.map(|size| size / KIB) {
        Some(16) => flag::PAGES_16K,
        Some(64) => flag::PAGES_64K,
        _ => 0,
    }
}
