//! What a domain runs: an ELF file, an arm64 `Image` or a raw binary, told apart by content.

use std::borrow::Cow;

use bartizan_abi::image::{ADDRESS_LIMIT, Span};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::compression;
use crate::elf::{Elf, Segment};
use crate::error::{Result, error};

const MIB: u64 = 1 << 20;
/// The most that a compressed kernel may expand to.
const MAX_EXPANDED: u64 = 256 * MIB;

const FORMATS: &str = "give an arm64 Image, an ELF file or a raw binary, plain or compressed by gzip, zstd, xz or lz4";

/// Wrappers that would crash a domain if they were run as raw binaries: offset, magic, name.
const WRAPPERS: &[(usize, &[u8], &str)] = &[
    (4, b"1AY&SY", "compressed with bzip2"),
    (0, b"\x5D\0\0\x80\0\xFF\xFF\xFF\xFF", "compressed with lzma"),
    (0, b"\x5D\0\0\0\x04\xFF\xFF\xFF\xFF", "compressed with lzma"),
    (0, b"\x89LZO\0", "compressed with lzop"),
    (0, b"\x27\x05\x19\x56", "a U-Boot image"),
    (0, b"\xD0\x0D\xFE\xED", "a device tree or FIT image"),
    (0, b"!<arch>\n", "a Debian package or a static library"),
    (0, b"version https://git-lfs", "a Git LFS pointer"),
    (0x24, b"\x18\x28\x6F\x01", "a 32-bit Arm kernel"),
    (0x38, b"RSC\x05", "a RISC-V kernel"),
    (0x38, b"\xCD\x23\x82\x81", "a LoongArch kernel"),
    (0x202, b"HdrS", "an x86 kernel"),
];

/// The start of an arm64 `Image`, from Linux's `booting.rst`.
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct ImageHeader {
    _code: [U32; 2],
    text_offset: U64,
    image_size: U64,
    flags: U64,
    _reserved: [U64; 3],
    magic: [u8; 4],
    pe_offset: U32,
}

impl ImageHeader {
    const MAGIC: [u8; 4] = *b"ARM\x64";
    const BIG_ENDIAN: u64 = 1;
    /// What `text_offset` is taken to be when `image_size` is zero.
    const LEGACY_TEXT_OFFSET: u64 = 0x8_0000;
}

/// The start of an EFI zboot image: a compressed `Image`, in a program by which UEFI expands it.
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct ZbootHeader {
    _magic: [u8; 8],
    payload_offset: U32,
    payload_size: U32,
}

impl ZbootHeader {
    const MAGIC: &[u8] = b"MZ\0\0zimg";
}

/// A file that a domain can run.
#[derive(Clone)]
pub enum Program {
    /// It says where it goes.
    Elf(Elf),
    /// It goes near the start of RAM.
    Image {
        /// The whole file.
        bytes: Vec<u8>,
        /// Its distance from a multiple of 2 MiB.
        text_offset: u64,
        /// Its size in memory.
        size: u64,
        /// Whether it is Linux, rather than a program that borrows the header.
        linux: bool,
    },
    /// Anything else. It starts at its first byte.
    Raw(Vec<u8>),
}

impl Program {
    /// Reads a file, which may be compressed or an EFI zboot image.
    pub fn parse(bytes: Vec<u8>) -> Result<Self> {
        Self::parse_within(bytes, MAX_EXPANDED)
    }

    /// Likewise, but it may expand to no more than `limit` bytes.
    pub fn parse_within(file: Vec<u8>, limit: u64) -> Result<Self> {
        let mut bytes = compression::expand(file, limit)?;
        if bytes.starts_with(ZbootHeader::MAGIC) {
            bytes = compression::expand(zboot_payload(&bytes)?.to_vec(), limit)?;
        }
        if compression::is_compressed(&bytes) || bytes.starts_with(ZbootHeader::MAGIC) {
            return Err(error!("it is compressed twice").help(FORMATS));
        }
        if bytes.is_empty() {
            return Err(error!("it is empty"));
        }
        if bytes.starts_with(b"\x7FELF") {
            return Elf::parse(&bytes).map(Self::Elf);
        }
        if let Ok((header, _)) = ImageHeader::read_from_prefix(&bytes)
            && header.magic == ImageHeader::MAGIC
        {
            return Self::image(&header, bytes);
        }
        let has = |at: usize, magic| bytes.get(at..).is_some_and(|rest| rest.starts_with(magic));
        match WRAPPERS.iter().find(|(at, magic, _)| has(*at, magic)) {
            Some((.., name)) => Err(error!("it is {name}").help(FORMATS)),
            None => Ok(Self::Raw(bytes)),
        }
    }

    fn image(header: &ImageHeader, bytes: Vec<u8>) -> Result<Self> {
        if header.flags.get() & ImageHeader::BIG_ENDIAN != 0 {
            return Err(error!("it is a big-endian kernel"));
        }
        let text_offset = match header.image_size.get() {
            0 => ImageHeader::LEGACY_TEXT_OFFSET,
            _ => header.text_offset.get(),
        };
        let size = header.image_size.get().max(bytes.len() as u64);
        if text_offset.saturating_add(size) > ADDRESS_LIMIT || !text_offset.is_multiple_of(4) {
            return Err(error!("its Image header is damaged"));
        }
        let declared = declared_length(&bytes, header.pe_offset.get() as usize);
        if let Some(declared) = declared.filter(|&declared| declared > bytes.len() as u64) {
            return Err(
                error!("it is cut short, at {} of {declared} bytes", bytes.len())
                    .help("copy or download it again"),
            );
        }
        Ok(Self::Image {
            linux: memchr::memmem::find(&bytes, b"Linux version ").is_some(),
            bytes,
            text_offset,
            size,
        })
    }

    /// Whether it is a Linux kernel.
    pub fn is_linux(&self) -> bool {
        matches!(self, Self::Image { linux: true, .. })
    }

    /// How many of its bytes a boot image must carry.
    pub fn file_size(&self) -> u64 {
        match self {
            Self::Elf(elf) => elf.segments.iter().map(|s| s.bytes.len() as u64).sum(),
            Self::Image { bytes, .. } | Self::Raw(bytes) => bytes.len() as u64,
        }
    }

    /// Whether it can be told where to go. Linux and an ELF file know that better.
    pub fn takes_load_address(&self) -> bool {
        matches!(self, Self::Raw(_) | Self::Image { linux: false, .. })
    }

    /// Fixes the program's addresses, for RAM that starts at `ram`.
    pub fn locate(&self, ram: u64, load_address: Option<u64>) -> Cow<'_, Elf> {
        let (entry, size, bytes) = match self {
            Self::Elf(elf) => return Cow::Borrowed(elf),
            Self::Raw(bytes) => (load_address.unwrap_or(ram), bytes.len() as u64, bytes),
            Self::Image {
                bytes,
                text_offset,
                size,
                ..
            } => {
                let usual = ram.next_multiple_of(2 * MIB) + text_offset;
                (load_address.unwrap_or(usual), *size, bytes)
            }
        };
        let segments = vec![Segment {
            memory: Span::new(entry, size),
            bytes: bytes.clone(),
        }];
        Cow::Owned(Elf {
            entry,
            segments,
            sections: Vec::new(),
        })
    }
}

/// Where an `Image`'s last section ends, if it has EFI's headers. Its own gives no length of file.
fn declared_length(image: &[u8], pe_offset: usize) -> Option<u64> {
    const SECTION: usize = 40;
    let pe = image.get(pe_offset..)?.strip_prefix(b"PE\0\0")?;
    let half = |at: usize| {
        Some(usize::from(u16::from_le_bytes(
            *pe.get(at..)?.first_chunk()?,
        )))
    };
    let count = half(2)?;
    let optional_header = half(16)?;
    let (sections, _) = pe.get(20 + optional_header..)?.as_chunks::<SECTION>();
    let end = |section: &[u8; SECTION]| {
        let word = |index: usize| u64::from(u32::from_le_bytes(section.as_chunks().0[index]));
        word(4) + word(5)
    };
    sections.iter().take(count).map(end).max()
}

fn zboot_payload(file: &[u8]) -> Result<&[u8]> {
    let payload = ZbootHeader::read_from_prefix(file)
        .ok()
        .and_then(|(header, _)| {
            let rest = file.get(header.payload_offset.get() as usize..)?;
            rest.get(..header.payload_size.get() as usize)
        });
    match payload {
        Some(payload) if compression::is_compressed(payload) => Ok(payload),
        Some(_) => {
            Err(error!("it is an EFI zboot image with an unknown compression").help(FORMATS))
        }
        None => {
            Err(error!("it is an EFI zboot image that is cut short")
                .help("copy or download it again"))
        }
    }
}
