//! Checks that an inode's tree of extents ends, and is of a bounded size.
//!
//! The library would follow a tree that loops for ever.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::superblock::{le16, le32};
use crate::budget::Budget;
use crate::region::Region;

const I_FLAGS: usize = 0x20;
const I_BLOCK: Range<usize> = 0x28..0x64;
const EXTENTS_FL: u64 = 0x8_0000;

/// The size of a node's header, and of each entry after it.
const ENTRY: usize = 12;
const EH_ENTRIES: usize = 2;
const EH_DEPTH: usize = 6;
const EI_LEAF_LO: usize = 4;
const EI_LEAF_HI: usize = 8;

const MAX_DEPTH: u64 = 5;
const MAX_ENTRIES: usize = 1 << 20;

/// Reads each node of the tree of `inode`, if it has one.
pub fn check(
    region: &Region,
    inode: &[u8; 128],
    block_size: u64,
    budget: &mut Budget,
) -> Result<()> {
    const DAMAGED: &str = "its extents are damaged; repair a copy with `e2fsck -f`";
    if le32(inode, I_FLAGS) & EXTENTS_FL == 0 {
        return Ok(());
    }
    let mut node = inode[I_BLOCK].to_vec();
    let mut depth = le16(&node, EH_DEPTH);
    ensure!(depth <= MAX_DEPTH, DAMAGED);
    // The block of each node that is still to be read, and the depth that it must have.
    let mut pending = Vec::new();
    let mut total = 0;
    loop {
        ensure!(le16(&node, EH_DEPTH) == depth, DAMAGED);
        let count = le16(&node, EH_ENTRIES) as usize;
        total += count;
        ensure!(
            total <= MAX_ENTRIES,
            "it has more than {MAX_ENTRIES} extents"
        );
        let entries = node.as_chunks::<ENTRY>().0.get(1..=count);
        for entry in entries.context(DAMAGED)? {
            if depth > 0 {
                let block = le16(entry, EI_LEAF_HI) << 32 | le32(entry, EI_LEAF_LO);
                pending.push((block, depth - 1));
            }
        }
        let Some(next) = pending.pop() else { break };
        let block;
        (block, depth) = next;
        budget.bytes(block_size)?;
        node.resize(block_size as usize, 0);
        region.fill(block * block_size, &mut node)?;
    }
    Ok(())
}
