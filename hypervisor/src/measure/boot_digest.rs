//! The SHA-256 of a part of the boot image, which can be tens of megabytes.
//!
//! A core without the crypto extension is quickest with a message in each of four vector lanes, but
//! one message can only be hashed in order. So `pack` notes the state after each quarter of a part,
//! and the quarters are hashed side by side. The notes are not trusted: a lane counts only if it
//! started from the state in which the one before it ended.

use bartizan_abi::measure::{Digest, Item, SHA256_START};
use sha2::block_api::compress256;

use crate::platform::{Block, Sha256Vectors};

/// The digest of `bytes`, whatever `item` says of them.
pub fn of<C: Sha256Vectors>(bytes: &[u8], item: &Item, may_use_extension: bool) -> Digest {
    let (blocks, tail) = bytes.as_chunks();
    let mut state = SHA256_START;
    if !(may_use_extension && C::compress_with_extension(&mut state, blocks)) {
        let rest = in_quarters::<C>(&mut state, blocks, item);
        compress256(&mut state, rest);
    }

    let mut padded = [0; 128];
    let padded = &mut padded[..(tail.len() + 9).next_multiple_of(64)];
    padded[..tail.len()].copy_from_slice(tail);
    padded[tail.len()] = 0x80;
    *padded.last_chunk_mut().expect("it is a block") = (8 * bytes.len() as u64).to_be_bytes();
    compress256(&mut state, padded.as_chunks().0);
    zerocopy::transmute!(state.map(u32::to_be_bytes))
}

/// Takes `state` as far as the notes are right, and returns the blocks that are left.
fn in_quarters<'a, C: Sha256Vectors>(
    state: &mut [u32; 8],
    blocks: &'a [Block],
    item: &Item,
) -> &'a [Block] {
    let mut lanes = core::array::from_fn(|word| item.quarters.map(|start| start[word]));
    C::compress_quarters(&mut lanes, blocks);
    let mut rest = blocks;
    for (lane, start) in item.quarters.iter().enumerate() {
        if start != state {
            break;
        }
        *state = lanes.map(|words| words[lane]);
        rest = &rest[blocks.len() / 4..];
    }
    rest
}

#[cfg(test)]
mod tests {
    use sha2::{Digest as _, Sha256};
    use zerocopy::FromZeros;

    use super::*;
    use crate::fake::platform::Fake;

    fn noted(bytes: &[u8]) -> Item {
        let mut item = Item::new_zeroed();
        item.note_quarters(bytes, compress256);
        item
    }

    #[test]
    fn every_length_has_its_sha256() {
        let all = Vec::from_iter((0..700u32).map(|n| (n * n % 251) as u8));
        for bytes in (0..all.len()).map(|length| &all[..length]) {
            let expected: Digest = Sha256::digest(bytes).into();
            let item = noted(bytes);
            for extension in [false, true] {
                assert_eq!(of::<Fake>(bytes, &item, extension), expected);
            }
            let rest = in_quarters::<Fake>(&mut { SHA256_START }, bytes.as_chunks().0, &item);
            assert!(rest.len() < 4, "the notes were of no use");
        }
    }

    #[test]
    fn no_change_hides_behind_the_notes() {
        let packed = [7; 1100];
        for changed in (0..packed.len()).step_by(50) {
            let mut bytes = packed;
            bytes[changed] ^= 1;
            let expected: Digest = Sha256::digest(bytes).into();
            assert_eq!(of::<Fake>(&bytes, &noted(&packed), false), expected);
        }
        for lane in 0..4 {
            let mut item = noted(&packed);
            item.quarters[lane][7] ^= 1;
            let expected: Digest = Sha256::digest(packed).into();
            assert_eq!(of::<Fake>(&packed, &item, false), expected);
        }
    }
}
