//! The memory that all the hooks share.

use anyhow::{Context, Result};
use bartizan_abi::hooks::UNANSWERED;
use bartizan_agent::excludes;
use bartizan_ebpf::Block;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Counters {
    /// How many files have been hashed.
    pub hashed: u64,
    /// How often a file in memory has been mapped so that it can change unseen.
    pub shared_mappings: u64,
    /// The thread whose module was last refused.
    pub refused_thread: u64,
}

pub struct Shared {
    /// The page whose stores the hypervisor traps. It holds [`UNANSWERED`], and a hook copies that
    /// from here: with a constant in its place, the verifier would take the answer for known.
    pub trap: Block,
    /// The [`Counters`].
    pub counters: Block,
    /// The table of [`excludes`] and its number of rows, if there are any.
    pub excludes: Option<(Block, usize)>,
}

impl Shared {
    pub fn new(patterns: &[String]) -> Result<Self> {
        let block = |bytes: &[u8]| Block::new(bytes).context("cannot make an eBPF map");
        let mut excludes = None;
        if !patterns.is_empty() {
            let table = excludes::compile(patterns)?;
            excludes = Some((block(table.as_bytes())?, table.len()));
        }
        Ok(Self {
            trap: block(UNANSWERED.as_bytes())?,
            counters: block(Counters::new_zeroed().as_bytes())?,
            excludes,
        })
    }

    pub fn hashed(&self) -> Result<u64> {
        let bytes = self.counters.read()?;
        let counters = Counters::read_from_bytes(&bytes);
        Ok(counters.expect("the block was made with this size").hashed)
    }
}
