//! Reads a bundle, which may be damaged in any way.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bartizan_abi::bundle::{CHUNK, Digest, HEAD};
use bartizan_abi::signed::MAGIC;
use bartizan_abi::update::Outcome;
use bartizan_attestation::Reference;
use bartizan_update::manifest::Signed;
use sha2::{Digest as _, Sha256};

use crate::{ZEROS, links};

/// Those of the largest root slot and boot slot, and to spare.
const MAX_CHUNKS: u64 = 1 << 22;
const CUT_SHORT: &str = "it is cut short; copy it again";

/// An open bundle. Its file may be moved, replaced or deleted meanwhile.
pub struct Bundle {
    /// The signed manifest, as a device takes it.
    pub head: [u8; HEAD],
    /// What that says.
    pub signed: Signed,
    /// What a device that boots it must list.
    pub reference: Arc<Reference>,
    file: File,
    digests: Vec<Digest>,
    links: Vec<Digest>,
    /// Where each chunk is in the file, if it is not all zeros.
    offsets: Vec<u64>,
}

impl Bundle {
    /// Checks all but the chunks themselves, which [`Self::chunk`] checks.
    pub fn open(path: &Path) -> Result<Self> {
        let file = bartizan_files::open(path)?;
        let length = file.metadata()?.len();
        let read = |offset: u64, count: u64| {
            ensure!(offset + count <= length, CUT_SHORT);
            let mut bytes = vec![0; count as usize];
            file.read_exact_at(&mut bytes, offset)?;
            Ok(bytes)
        };
        let is_signed = read(0, MAGIC.len() as u64).is_ok_and(|start| start == MAGIC);
        ensure!(is_signed, "it is not a bundle from `bartizan bundle`");
        let head = *read(0, HEAD as u64)?.first_chunk().context(CUT_SHORT)?;
        let signed = Signed::verify(&head)?;
        let manifest = &signed.manifest;
        let reference_length = u64::from(manifest.reference_length.get());
        ensure!(
            manifest.chunks() <= MAX_CHUNKS && reference_length <= Reference::MAX_FILE,
            "it is larger than any card's slots"
        );

        let reference = read(HEAD as u64, reference_length)?;
        let index_at = HEAD as u64 + reference_length;
        let index = read(index_at, manifest.chunks() * size_of::<Digest>() as u64)?;
        let digests = index.as_chunks().0.to_vec();
        let links = links(&digests);
        let is_whole =
            Sha256::digest(&reference)[..] == manifest.reference && links[0] == manifest.chain;
        ensure!(is_whole, Outcome::ALTERED);

        let mut end = index_at + index.len() as u64;
        let offsets = Vec::from_iter(digests.iter().map(|digest| {
            let offset = end;
            end += if *digest == *ZEROS { 0 } else { CHUNK as u64 };
            offset
        }));
        ensure!(end <= length, CUT_SHORT);
        ensure!(end == length, "something has been added at its end");
        Ok(Self {
            head,
            signed,
            reference: Arc::new(Reference::decode(&reference)?),
            file,
            digests,
            links,
            offsets,
        })
    }

    /// How many chunks it has.
    pub fn chunks(&self) -> usize {
        self.digests.len()
    }

    /// A chunk's digest, and the link of the one after it.
    pub fn step(&self, index: usize) -> Option<[Digest; 2]> {
        Some([*self.digests.get(index)?, self.links[index + 1]])
    }

    /// Reads every chunk, and checks it.
    pub fn verify(&self) -> io::Result<()> {
        (0..self.chunks()).try_for_each(|index| self.chunk(index).map(drop))
    }

    /// Reads a chunk, and checks it.
    pub fn chunk(&self, index: usize) -> io::Result<Vec<u8>> {
        let mut chunk = vec![0; CHUNK];
        if self.digests[index] != *ZEROS {
            self.file.read_exact_at(&mut chunk, self.offsets[index])?;
        }
        if Sha256::digest(&chunk)[..] != self.digests[index] {
            return Err(io::Error::other(Outcome::ALTERED));
        }
        Ok(chunk)
    }
}
