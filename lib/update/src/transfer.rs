//! Writes the spare slot and its root, in order, one chunk at a time.
//!
//! Nothing is written before it has been checked against the signed chain, and nothing counts as
//! written before it has been read back. A chunk that the card already has, in either slot, is not
//! asked for. That is all that resuming takes after a reset, so no progress is stored.

use bartizan_abi::bundle::{CHUNK, Digest};
use bartizan_abi::card::{BOOTING, ROOT_HEADER, SPARE, Table};
use bartizan_abi::update::Outcome;
use sha2::{Digest as _, Sha256};

use crate::board::{Board, Result, with_card};
use crate::manifest::{Signed, link};

/// Room for one chunk.
pub type Buffer = [u8; CHUNK];

pub struct Transfer {
    pub signed: Signed,
    /// How many chunks are written.
    pub written: u32,
    /// How many bytes of the next one are in the buffer.
    pub received: usize,
    /// The next one's link.
    link: Digest,
    /// The digest of a chunk of zeros.
    zeros: Digest,
}

fn digest_of(buffer: &Buffer) -> Digest {
    Sha256::digest(buffer).into()
}

impl Transfer {
    /// Refuses a bundle that does not fit the card.
    pub fn new(signed: Signed, table: &Table, buffer: &mut Buffer) -> Result<Self> {
        let manifest = &signed.manifest;
        let [boot, root] = [manifest.boot_chunks, manifest.root_chunks];
        let [boot, root] = [boot, root].map(|chunks| u64::from(chunks.get()) * CHUNK as u64);
        let root_slot = table.root(SPARE);
        if root_slot.is_some() != (root != 0) {
            return Err(Outcome::OTHER_LAYOUT);
        }
        let slots = [BOOTING, SPARE].map(|slot| table.span(slot));
        if slots.iter().any(|slot| boot > slot.end - slot.start)
            || root_slot.is_some_and(|slot| ROOT_HEADER + root > slot.end - slot.start)
        {
            return Err(Outcome::TOO_LARGE);
        }
        buffer.fill(0);
        Ok(Self {
            signed,
            written: 0,
            received: 0,
            link: manifest.chain,
            zeros: digest_of(buffer),
        })
    }

    pub fn is_whole(&self) -> bool {
        u64::from(self.written) == self.signed.manifest.chunks()
    }

    /// Takes some bytes of the next chunk.
    pub fn receive(&mut self, offset: u32, bytes: &[u8], buffer: &mut Buffer) -> Result<()> {
        let room = buffer[self.received..].get_mut(..bytes.len());
        let room = room.filter(|_| offset as usize == self.received);
        room.ok_or(Outcome::OUT_OF_ORDER)?.copy_from_slice(bytes);
        self.received += bytes.len();
        Ok(())
    }

    /// Writes the next chunk, if the buffer or the card has it. The spare slot has to be hidden.
    pub fn store(
        &mut self,
        [digest, next]: [Digest; 2],
        table: &Table,
        buffer: &mut Buffer,
        board: &mut dyn Board,
    ) -> Result<()> {
        if link(&digest, &next) != self.link {
            return Err(Outcome::ALTERED);
        }
        let place = self.place(table, SPARE);
        match self.received {
            CHUNK if digest_of(buffer) != digest => {
                self.received = 0;
                return Err(Outcome::ALTERED);
            }
            CHUNK => {}
            0 if card_has(&digest, place, buffer, board)? => return self.advance(next),
            0 if digest == self.zeros => buffer.fill(0),
            0 if card_has(&digest, self.place(table, BOOTING), buffer, board)? => {}
            _ => return Err(Outcome::NEEDS_DATA),
        }
        // If Linux has the card now, the chunk is still in the buffer at the next try.
        self.received = CHUNK;
        with_card(board, |board| {
            self.received = 0;
            board.write(place, buffer)?;
            board.read(place, buffer)
        })?;
        if digest_of(buffer) != digest {
            return Err(Outcome::READ_BACK);
        }
        self.advance(next)
    }

    fn advance(&mut self, next: Digest) -> Result<()> {
        self.link = next;
        self.written += 1;
        Ok(())
    }

    /// The offset of the next chunk in a boot slot, or in that slot's root.
    fn place(&self, table: &Table, slot: usize) -> u64 {
        let in_root = self
            .written
            .checked_sub(self.signed.manifest.boot_chunks.get());
        let (start, index) = match in_root.zip(table.root(slot)) {
            Some((index, root)) => (root.start + ROOT_HEADER, index),
            None => (table.span(slot).start, self.written),
        };
        start + u64::from(index) * CHUNK as u64
    }
}

/// Reads the chunk at `offset`, and returns whether it has that digest.
fn card_has(
    digest: &Digest,
    offset: u64,
    buffer: &mut Buffer,
    board: &mut dyn Board,
) -> Result<bool> {
    with_card(board, |board| board.read(offset, buffer))?;
    Ok(digest_of(buffer) == *digest)
}
