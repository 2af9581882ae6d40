//! How much of the hypervisor's machine code comes from the source that moves cores.
//!
//! Inlining leaves few symbols, so each instruction is traced through the debugging information to
//! every function that it is inlined from.

use std::fs;

use addr2line::Context;
use addr2line::gimli::{self, Dwarf, EndianSlice, LittleEndian};
use anyhow::{Context as _, Result, ensure};
use bartizan::workspace;
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection};

use crate::bench::Figure;

/// The paper's figure, in bytes.
const TARGET: u64 = 40_000;

/// The state machine, its requests, each core's loop, saving a context, and downloading and
/// scrubbing. A system with no sandbox needs much of this too.
const SOURCES: &[&str] = &[
    "domain-scaler/src/",
    "hypervisor/src/arch/context.rs",
    "hypervisor/src/arch/debug.rs",
    "hypervisor/src/cores.rs",
    "hypervisor/src/download.rs",
    "hypervisor/src/kernel/control.rs",
    "hypervisor/src/kernel/core_loop.rs",
    "hypervisor/src/kernel/reboot.rs",
    "hypervisor/src/load.rs",
];

type Sources<'a> = Context<EndianSlice<'a, LittleEndian>>;

pub fn measure() -> Result<Vec<Figure>> {
    for source in SOURCES {
        ensure!(
            workspace::root().join(source).exists(),
            "{source} has moved"
        );
    }
    let bytes = fs::read(workspace::build("bartizan-qemu-virt", "qemu-virt-gicv2")?)?;
    let file = ElfFile64::<object::LittleEndian>::parse(&*bytes)?;
    let dwarf = Dwarf::load(|id: gimli::SectionId| {
        let data = file
            .section_by_name(id.name())
            .map(|section| section.data());
        anyhow::Ok(EndianSlice::new(
            data.transpose()?.unwrap_or_default(),
            LittleEndian,
        ))
    });
    let sources = Context::from_dwarf(dwarf?)?;

    let text = file.section_by_name(".text").context("there is no code")?;
    let mut size = 0;
    for address in (text.address()..text.address() + text.size()).step_by(4) {
        size += 4 * u64::from(moves_cores(&sources, address)?);
    }
    ensure!(size > 0, "the hypervisor has no debugging information");
    let figure = Figure::new("scaling/code".into(), size, "bytes", Some(TARGET));
    Ok(vec![figure.beside("whole-el2", text.size())])
}

/// Helpers that everything shares count for whoever they are inlined into, so any frame will do.
fn moves_cores(sources: &Sources<'_>, address: u64) -> Result<bool> {
    let mut frames = sources.find_frames(address).skip_all_loads()?;
    while let Some(frame) = frames.next()? {
        let file = frame.location.and_then(|location| location.file);
        if file.is_some_and(|file| SOURCES.iter().any(|source| file.contains(source))) {
            return Ok(true);
        }
    }
    Ok(false)
}
