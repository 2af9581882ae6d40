//! The state in which a domain starts, each time that it boots: what is in its RAM, and its first
//! registers.

use bartizan_abi::image::{Fill, Loads, Mapping, Span};
use bartizan_program::elf::Elf;

use crate::error::Result;
use crate::model::Domain;
use crate::plan::Placement;
use crate::plan::descriptor::too_many;
use crate::units::KIB;

/// Loads that are this close become one, with zeros between them.
const LOAD_GAP: u64 = 64 * KIB;

/// Where a packed domain's files are, in its own addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contents {
    /// Its first instruction.
    pub entry: u64,
    /// Its kernel, or a monitor's runtime, including what is only zeroed.
    pub kernel: Span,
    /// Its device tree. A monitor has none.
    pub tree: Option<Span>,
    /// Its initramfs.
    pub initramfs: Option<Span>,
}

/// The state in which a domain starts.
pub(super) struct Boot {
    pub contents: Contents,
    /// Its `x0`.
    pub argument: u64,
    /// The values that the hypervisor writes into its RAM, such as seeds.
    pub fills: Vec<Fill>,
    pieces: Vec<Piece>,
}

/// Bytes that go into a domain's RAM.
pub(super) struct Piece {
    /// Guest-physical.
    pub address: u64,
    pub bytes: Vec<u8>,
    /// What they are, for the list of measurements.
    pub label: &'static str,
}

impl Piece {
    /// The label of a domain's own program.
    pub const PROGRAM: &str = "kernel";

    /// Whether they belong to its program, which a download replaces.
    pub fn is_program(&self) -> bool {
        self.label == Self::PROGRAM
    }
}

impl Boot {
    pub fn new(contents: Contents, argument: u64, fills: Vec<Fill>) -> Self {
        Self {
            contents,
            argument,
            fills,
            pieces: Vec::new(),
        }
    }

    pub fn load(&mut self, label: &'static str, address: u64, bytes: &[u8]) {
        let bytes = bytes.to_vec();
        self.pieces.push(Piece {
            address,
            bytes,
            label,
        });
    }

    pub fn load_elf(&mut self, label: &'static str, elf: &Elf) {
        for segment in &elf.segments {
            self.load(label, segment.memory.start, &segment.bytes);
        }
    }

    /// The bytes that were loaded at `address`.
    pub fn bytes_at(&self, address: u64) -> &[u8] {
        let piece = self.pieces.iter().find(|piece| piece.address == address);
        piece.map_or(&[], |piece| &piece.bytes)
    }

    /// The loads as the hypervisor takes them: few, each within one bank of `placement`, and the
    /// program's first.
    pub fn loads(&self, domain: &Domain, placement: &Placement) -> Result<Vec<Piece>> {
        let mut pieces = Vec::from_iter(&self.pieces);
        pieces.sort_by_key(|piece| piece.address);
        let mut loads: Vec<Piece> = Vec::new();
        for bank in placement.banks().iter().map(Mapping::guest_span) {
            for &piece in &pieces {
                let Piece {
                    address,
                    ref bytes,
                    label,
                } = *piece;
                let start = bank.start.max(address);
                let end = bank.end().min(address + bytes.len() as u64);
                if start >= end {
                    continue;
                }
                let bytes = &bytes[(start - address) as usize..(end - address) as usize];
                let joins = |last: &&mut Piece| {
                    let near = start <= last.address + last.bytes.len() as u64 + LOAD_GAP;
                    near && last.address >= bank.start && last.label == label
                };
                match loads.last_mut().filter(joins) {
                    Some(last) => {
                        last.bytes.resize((start - last.address) as usize, 0);
                        last.bytes.extend(bytes);
                    }
                    None => loads.push(Piece {
                        address: start,
                        bytes: bytes.to_vec(),
                        label,
                    }),
                }
            }
        }
        if loads.len() > Loads::CAPACITY {
            return Err(too_many(domain, "scattered segments"));
        }
        loads.sort_by_key(|load| !load.is_program());
        Ok(loads)
    }
}
