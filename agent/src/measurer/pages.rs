//! The two things for which the measurer maps memory. Neither mapping outlasts its function.

#![allow(unsafe_code)]

use std::fs::File;
use std::num::NonZero;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use bartizan_ebpf::Block;
use nix::libc;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

/// The bits of an entry in `/proc/PID/pagemap` that hold the page's number.
const FRAME: u64 = (1 << 55) - 1;

/// Maps the first page of `file`, and gives `visit` its address.
fn with_first_page<T>(
    file: impl AsFd,
    protection: ProtFlags,
    visit: impl FnOnce(u64) -> T,
) -> Result<T> {
    let length = NonZero::<usize>::MIN;
    let flags = MapFlags::MAP_SHARED | MapFlags::MAP_POPULATE;
    // SAFETY: the kernel picks an unused address, and nothing reads or writes there.
    let page = unsafe { mmap(None, length, protection, flags, file, 0) }?;
    let outcome = visit(page.addr().get() as u64);
    // SAFETY: it is the mapping that was just made, to which no reference exists.
    unsafe { munmap(page, length.get()) }?;
    Ok(outcome)
}

/// Where a block's contents start. The kernel never moves a map's pages.
pub fn physical_address(block: &Block) -> Result<u64> {
    // SAFETY: it takes and returns plain integers.
    let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let table = File::open("/proc/self/pagemap").context("cannot open /proc/self/pagemap")?;
    let mut entry = [0; 8];
    let look_up = |address| table.read_exact_at(&mut entry, address / page_size * 8);
    with_first_page(block, ProtFlags::PROT_READ, look_up)??;
    let frame = u64::from_ne_bytes(entry) & FRAME;
    ensure!(frame != 0, "only root may see where a page is");
    Ok(frame * page_size)
}

/// Does to `file` what a loader does to a library.
pub fn map_as_code(file: &File) -> Result<()> {
    with_first_page(file, ProtFlags::PROT_READ | ProtFlags::PROT_EXEC, drop)
}
