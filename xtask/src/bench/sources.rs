//! Traces each of the hypervisor's instructions to its source, through the debugging information.

use std::collections::BTreeSet;
use std::fs;

use addr2line::gimli::{self, Dwarf, EndianSlice, LittleEndian};
use anyhow::{Context, Result, ensure};
use bartizan_workspace as workspace;
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection};

/// The length of an instruction.
pub const INSTRUCTION: u64 = 4;

/// For each instruction of a board's GICv2 hypervisor, the files of every function that it is inlined
/// from. This workspace's start with `./`.
pub fn of_each_instruction(board: &str) -> Result<Vec<BTreeSet<String>>> {
    let binary = workspace::build(&format!("bartizan-{board}"), &format!("{board}-gicv2"))?;
    let bytes = fs::read(binary)?;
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
    let sources = addr2line::Context::from_dwarf(dwarf?)?;
    let text = file.section_by_name(".text").context("there is no code")?;
    let mut all = Vec::new();
    for address in (text.address()..text.address() + text.size()).step_by(INSTRUCTION as usize) {
        let mut frames = sources.find_frames(address).skip_all_loads()?;
        let mut files = BTreeSet::new();
        while let Some(frame) = frames.next()? {
            files.extend(frame.location.and_then(|at| at.file).map(str::to_owned));
        }
        all.push(files);
    }
    ensure!(
        all.iter().any(|files| !files.is_empty()),
        "it has no debugging information"
    );
    Ok(all)
}
