//! Finds a Linux kernel's symbols, for tests that tamper with it.

use anyhow::{Context, Result};
use bartizan_fetch::linux::Kernel;
use bartizan_kernel_map::KernelMap;
use bartizan_pack::Image;
use bartizan_program::program::Program;

use crate::machine::Machine;

/// A system call that nothing here makes, so Linux runs on with it damaged.
pub const UNUSED_CALL: &str = "__arm64_sys_acct";

/// What the monitor would watch in `kernel`.
pub fn kernel_map(kernel: &Kernel) -> Result<KernelMap> {
    match Program::parse(std::fs::read(&kernel.image)?)? {
        Program::Image { bytes, .. } => Ok(KernelMap::parse(&bytes)?),
        _ => anyhow::bail!("{} is not an Image", kernel.image.display()),
    }
}

/// The virtual address of the range that `map` watches, by Linux's own account of this boot.
pub fn watched_address(machine: &mut Machine, map: &KernelMap) -> Result<u64> {
    let text = machine.run("grep -m 1 -w _stext /proc/kallsyms | cut -c -16")?;
    let header = map.symbol("_stext").context("no _stext")? - map.watched().start;
    Ok(u64::from_str_radix(&text, 16)? - header)
}

/// The physical address of a symbol in the domain `linux`, which runs `kernel`.
pub fn kernel_symbol(image: &Image, kernel: &Kernel, name: &str) -> Result<u64> {
    let offset = kernel_map(kernel)?
        .symbol(name)
        .with_context(|| format!("no {name}"))?;
    Ok(image.contents("linux").context("no Linux")?.kernel.start + offset)
}
