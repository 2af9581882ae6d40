//! Decompresses kernels, modules and initramfs files, in the formats that Linux's build makes.
//!
//! The format is told from the content. Every decoder is in Rust, since the agent is built with no
//! C compiler, and each checks the checksums that its stream carries.

mod stream;

use std::io::{self, Read};

use flate2::bufread::GzDecoder;
use lzma_rust2::XzReader;
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

pub use self::stream::Stream;
use crate::error::{Result, error};

const MIB: usize = 1 << 20;
/// The most memory that an xz stream may ask for. `xz -9` asks for 65 MiB.
pub const MAX_XZ_MEMORY_KIB: u32 = 256 << 10;

#[derive(Clone, Copy)]
enum Format {
    Gzip,
    Xz,
    Zstd,
    /// A note that decoders pass over. `pzstd` writes one before each frame.
    SkippableFrame,
    Lz4,
    /// What `lz4 -l` writes, and the only lz4 that Linux itself reads.
    LegacyLz4,
}

impl Format {
    fn of(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [0x1F, 0x8B, 0x08, ..] => Some(Self::Gzip),
            [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [0x28, 0xB5, 0x2F, 0xFD, ..] => Some(Self::Zstd),
            [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => Some(Self::SkippableFrame),
            [0x04, 0x22, 0x4D, 0x18, ..] => Some(Self::Lz4),
            [0x02, 0x21, 0x4C, 0x18, ..] => Some(Self::LegacyLz4),
            _ => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Xz => "xz",
            Self::Zstd | Self::SkippableFrame => "zstd",
            Self::Lz4 | Self::LegacyLz4 => "lz4",
        }
    }

    /// Moves one stream from `input` to `output`. It stops early once it has added over `room`
    /// bytes.
    fn decode(self, input: &mut &[u8], output: &mut Vec<u8>, room: u64) -> io::Result<()> {
        let mut drain = |decoder: &mut dyn Read| {
            let mut bounded = decoder.take(room.saturating_add(1));
            bounded.read_to_end(output).map(drop)
        };
        match self {
            Self::Gzip => drain(&mut GzDecoder::new(input)),
            Self::Xz => drain(&mut XzReader::new_mem_limit(
                input,
                false,
                MAX_XZ_MEMORY_KIB,
            )),
            Self::Zstd => {
                let mut stream = StreamingDecoder::new(input).map_err(io::Error::other)?;
                drain(&mut stream)?;
                check_zstd(&stream.decoder)
            }
            Self::SkippableFrame => {
                take(input, 4)?;
                take_counted(input).map(drop)
            }
            Self::Lz4 => drain(&mut lz4_flex::frame::FrameDecoder::new(input)),
            Self::LegacyLz4 => legacy_lz4(input, output, room),
        }
    }
}

/// Compares the checksums of a frame that has ended, which the decoder leaves to its caller.
fn check_zstd(frame: &FrameDecoder) -> io::Result<()> {
    match frame.get_checksum_from_data() {
        stated @ Some(_) if stated != frame.get_calculated_checksum() => {
            Err(io::Error::other("wrong checksum"))
        }
        _ => Ok(()),
    }
}

/// Whether `bytes` start with a stream that [`expand`] reads.
pub fn is_compressed(bytes: &[u8]) -> bool {
    Format::of(bytes).is_some()
}

/// Refuses an initramfs that starts with a stream that [`expand`] reads, but Linux does not. Each
/// is what its tool writes by default.
pub fn check_initramfs(bytes: &[u8]) -> Result<()> {
    /// In an xz stream's header: the kind of its checksum, of which 0 is none and 1 is CRC32.
    const XZ_CHECK: usize = 7;
    match (Format::of(bytes), bytes.get(XZ_CHECK)) {
        (Some(Format::Lz4), _) => {
            Err(error!("it is in lz4's frame format").help("compress it with `lz4 -l`"))
        }
        (Some(Format::Xz), Some(2..)) => {
            Err(error!("its xz checksum is not CRC32").help("compress it with `xz --check=crc32`"))
        }
        _ => Ok(()),
    }
}

/// The contents of a file, which may be compressed and then expand to at most `limit` bytes.
pub fn expand(file: Vec<u8>, limit: u64) -> Result<Vec<u8>> {
    if !is_compressed(&file) {
        return Ok(file);
    }
    match expand_prefix(&file, limit)? {
        (contents, []) => Ok(contents),
        (_, rest) => Err(error!(
            "its last {} bytes are not part of the compressed data",
            rest.len()
        )
        .help("give the file alone, with no device tree or other data after it")),
    }
}

/// Expands the streams at the start of `input` to at most `limit` bytes. Returns those bytes, and
/// whatever follows the streams and their padding.
pub fn expand_prefix(mut input: &[u8], limit: u64) -> Result<(Vec<u8>, &[u8])> {
    let mut output = Vec::new();
    while let Some(format) = Format::of(input) {
        let room = limit - output.len() as u64;
        let decoded = format.decode(&mut input, &mut output, room);
        if output.len() as u64 > limit {
            return Err(error!("it expands to more than {}MiB", limit / MIB as u64));
        }
        decoded.map_err(|cause| {
            if input.is_empty() {
                error!("it is a damaged {} file, or is cut short", format.name())
            } else {
                error!("it is a damaged {} file ({cause})", format.name())
            }
        })?;
        // Linux's build ends a compressed kernel with its expanded size.
        if input == (output.len() as u32).to_le_bytes() {
            input = &[];
        }
        input = without_padding(input);
    }
    Ok((output, input))
}

/// `bytes` from the first that is not zero.
pub fn without_padding(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.iter().take_while(|&&byte| byte == 0).count()..]
}

/// This framing has no end mark, so a frame decoder would take what follows for a block. It ends
/// with the first block that is not full, or where no block can be.
fn legacy_lz4(input: &mut &[u8], output: &mut Vec<u8>, room: u64) -> io::Result<()> {
    const FULL: usize = 8 * MIB;
    const MAX_STORED: usize = FULL + FULL / 255 + 16;
    /// No stored byte stands for more than this many.
    const MAX_RATIO: usize = 255;
    let start = output.len();
    take(input, 4)?;
    while let Some((length, [_, ..])) = input.split_first_chunk()
        && (1..=MAX_STORED).contains(&(u32::from_le_bytes(*length) as usize))
        && (output.len() - start) as u64 <= room
    {
        let stored = take_counted(input)?;
        let mut block = vec![0; FULL.min(stored.len() * MAX_RATIO)];
        let size =
            lz4_flex::block::decompress_into(stored, &mut block).map_err(io::Error::other)?;
        output.extend(&block[..size]);
        if size < FULL {
            break;
        }
    }
    Ok(())
}

fn take<'a>(input: &mut &'a [u8], count: usize) -> io::Result<&'a [u8]> {
    (input.split_off(..count)).ok_or(io::ErrorKind::UnexpectedEof.into())
}

/// Takes a 32-bit length, and then that many bytes.
fn take_counted<'a>(input: &mut &'a [u8]) -> io::Result<&'a [u8]> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    take(input, u32::from_le_bytes(length) as usize)
}
