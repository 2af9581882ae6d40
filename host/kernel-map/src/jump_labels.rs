//! The jump table, which lists every instruction that a static key switches between a NOP and a
//! branch.

use bartizan_abi::image::Span;
use bartizan_abi::integrity::{self, NOP, Site};

use crate::error::Error;
use crate::kernel::Kernel;
use crate::tables::Table;

pub const TABLE: Table = Table {
    title: "jump table",
    bounds: ["__start___jump_table", "__stop___jump_table"],
    reader: "jump_label_init",
    // An entry holds the distances to the instruction, to its target and to its key.
    entry_size: 16,
};

/// The table and its sites, or `None` in a kernel built without `CONFIG_JUMP_LABEL`.
pub fn find(kernel: &Kernel) -> Result<Option<(Span, Vec<Site>)>, Error> {
    let Some(table) = TABLE.find(kernel, |at| entry(kernel, at).is_some())? else {
        return Ok(None);
    };
    let mut sites = Vec::new();
    let entries = (table.start..table.end()).step_by(TABLE.entry_size as usize);
    for (at, branch) in entries.filter_map(|at| entry(kernel, at)) {
        kernel.prove("jump label", at, |word| word == NOP || word == branch)?;
        // The rest are in code that is freed after boot.
        let site = |offset| Site {
            offset,
            rule: branch,
        };
        sites.extend(kernel.in_code(at).map(site));
    }
    Ok(Some((table, sites)))
}

/// The instruction that the entry at `at` names, and the branch that it may hold.
fn entry(kernel: &Kernel, at: u64) -> Option<(u64, u32)> {
    let instruction = |field| {
        let target = kernel.image.relative(at + field);
        target.filter(|&target| kernel.is_instruction(target))
    };
    let site = instruction(0)?;
    let target = instruction(4)?;
    Some((site, integrity::branch(site as i64, target as i64)?))
}
