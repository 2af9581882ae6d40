//! Decompresses a region as it is read, in the format that its content shows.
//!
//! To the formats of kernels, this adds two that only archives and old packages still come in.

use std::io::{BufReader, Read};

use anyhow::{Context, Result};
use bartizan_program::compression::{MAX_XZ_MEMORY_KIB, Stream};
use bzip2::bufread::MultiBzDecoder;
use lzma_rust2::LzmaReader;

use crate::kind::Kind;
use crate::region::Region;

const BUFFER: usize = 64 << 10;

/// What `region` expands to, if it is compressed.
pub fn expanded(region: &Region) -> Result<Option<Box<dyn Read>>> {
    let start = region.first(512)?;
    // A tar's first name may start as a compressed stream does.
    if Kind::of(&start) == Kind::Tar {
        return Ok(None);
    }
    let input = BufReader::with_capacity(BUFFER, region.clone());
    Ok(match start[..] {
        [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, ..] => {
            Some(Box::new(MultiBzDecoder::new(input)))
        }
        // This format has no mark, but every preset starts it with these settings.
        [0x5D, 0, 0, high, highest, ..] if high | highest != 0 => {
            let decoder = LzmaReader::new_mem_limit(input, MAX_XZ_MEMORY_KIB, None);
            Some(Box::new(decoder.context("its lzma data is damaged")?))
        }
        _ => Stream::new(&start, input).map(|stream| Box::new(stream) as _),
    })
}

/// The contents of `region`, whether or not it is compressed.
pub fn contents(region: &Region) -> Result<Box<dyn Read>> {
    let plain = || Box::new(BufReader::with_capacity(BUFFER, region.clone())) as _;
    Ok(expanded(region)?.unwrap_or_else(plain))
}
