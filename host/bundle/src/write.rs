//! Writes a bundle.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use bartizan_abi::bundle::{CHUNK, Digest, HEAD, MAX_FITS, Manifest};
use bartizan_abi::payload::Name;
use bartizan_abi::signed::purpose;
use bartizan_attestation::Reference;
use bartizan_keys::signing::SecretKey;
use sha2::{Digest as _, Sha256};
use zerocopy::IntoBytes;

use crate::{ZEROS, links};

/// One release.
pub struct Contents<'a> {
    /// The board's name.
    pub board: Name,
    /// The names of the systems that it may replace, its own first. There are at most [`MAX_FITS`].
    pub fits: &'a [Name],
    /// Its version.
    pub version: u64,
    /// Its security level.
    pub security: u32,
    /// What a device that boots it must list.
    pub reference: &'a Reference,
    /// The start of its boot slot, as far as that is in use.
    pub boot: &'a [u8],
    /// Its root file system, and that one's length.
    pub root: Option<(&'a File, u64)>,
}

/// Fills the empty file `out`. The same contents and key always give the same bytes.
pub fn write(out: &File, contents: &Contents<'_>, key: &SecretKey) -> io::Result<()> {
    let reference = contents.reference.encode();
    let chunks_in = |length: u64| length.div_ceil(CHUNK as u64) as usize;
    let boot_chunks = chunks_in(contents.boot.len() as u64);
    let root_chunks = chunks_in(contents.root.map_or(0, |(_, length)| length));
    let index_at = (HEAD + reference.len()) as u64;

    let mut end = index_at + ((boot_chunks + root_chunks) * size_of::<Digest>()) as u64;
    let mut digests: Vec<Digest> = Vec::new();
    let mut copy = |part: &mut dyn Read, length: u64| {
        let mut chunk = vec![0; CHUNK];
        for start in (0..length).step_by(CHUNK) {
            let (used, padding) = chunk.split_at_mut(CHUNK.min((length - start) as usize));
            part.read_exact(used)?;
            padding.fill(0);
            digests.push(Sha256::digest(&chunk).into());
            if digests.last() != Some(&ZEROS) {
                out.write_all_at(&chunk, end)?;
                end += CHUNK as u64;
            }
        }
        io::Result::Ok(())
    };
    copy(&mut { contents.boot }, contents.boot.len() as u64)?;
    if let Some((mut file, length)) = contents.root {
        copy(&mut file, length)?;
    }

    let mut fits = [[0; _]; MAX_FITS];
    fits[..contents.fits.len()].copy_from_slice(contents.fits);
    let manifest = Manifest {
        board: contents.board,
        fits,
        security: contents.security.into(),
        boot_chunks: (boot_chunks as u32).into(),
        root_chunks: (root_chunks as u32).into(),
        reference_length: (reference.len() as u32).into(),
        reference: Sha256::digest(&reference).into(),
        chain: links(&digests)[0],
    };
    let head = key.sign(purpose::BUNDLE, contents.version, manifest.as_bytes());
    out.write_all_at(
        &[&head, reference.as_bytes(), digests.as_bytes()].concat(),
        0,
    )
}
