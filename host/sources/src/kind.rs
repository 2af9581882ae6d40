//! Tells what an input or a partition is from its first bytes.

use bartizan_program::compression::without_padding;

/// How many bytes that takes. Btrfs keeps its mark furthest in.
pub const START: u64 = 68 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Tar,
    Deb,
    Cpio,
    Ext,
    /// A disk with an MBR or a GPT.
    Partitioned,
    Fat,
    Swap,
    /// A format that holds files and is not read here.
    Unreadable(&'static Unreadable),
    Zeros,
    /// What may be a saved allow-list.
    Text,
    Unknown,
}

#[derive(PartialEq)]
pub struct Unreadable {
    offset: usize,
    mark: &'static [u8],
    pub name: &'static str,
    pub remedy: &'static str,
}

pub const MOUNT: &str = "mount it read-only, and list that folder";
const CONVERT: &str = "convert it with `qemu-img convert -O raw`";

const fn unreadable(
    offset: usize,
    mark: &'static [u8],
    name: &'static str,
    remedy: &'static str,
) -> Unreadable {
    Unreadable {
        offset,
        mark,
        name,
        remedy,
    }
}

#[rustfmt::skip]
static UNREADABLE: &[Unreadable] = &[
    unreadable(0, b"QFI\xFB", "a qcow2 image", CONVERT),
    unreadable(0, b"KDMV", "a VMDK image", CONVERT),
    unreadable(0, b"vhdxfile", "a VHDX image", CONVERT),
    unreadable(64, b"\x7F\x10\xDA\xBE", "a VDI image", CONVERT),
    unreadable(0, b"\x3A\xFF\x26\xED", "an Android sparse image", "convert it with `simg2img`"),
    unreadable(0, b"hsqs", "a squashfs file system", "unpack it with `unsquashfs`, and list that folder"),
    unreadable(1024, b"\xE2\xE1\xF5\xE0", "an erofs file system", "unpack it with `fsck.erofs --extract`, and list that folder"),
    unreadable(0x1_0040, b"_BHRfS_M", "a btrfs file system", MOUNT),
    unreadable(0, b"XFSB", "an XFS file system", MOUNT),
    unreadable(1024, b"\x10\x20\xF5\xF2", "an F2FS file system", MOUNT),
    unreadable(3, b"NTFS    ", "an NTFS file system", MOUNT),
    unreadable(3, b"EXFAT   ", "an exFAT file system", MOUNT),
    unreadable(0x8001, b"CD001", "an ISO 9660 file system", MOUNT),
    unreadable(0, b"UBI#", "a UBI image", MOUNT),
    unreadable(0, b"LUKS\xBA\xBE", "encrypted with LUKS", "open it with `cryptsetup`, and list that device"),
    unreadable(512, b"LABELONE", "an LVM volume", "activate it, and list each logical volume"),
    unreadable(4096, b"\xFC\x4E\x2B\xA9", "a member of a RAID array", "assemble the array, and list that device"),
    unreadable(0, b"PK\x03\x04", "a zip archive", "unpack it, and list what it holds"),
    unreadable(0, b"\xED\xAB\xEE\xDB", "an RPM package", "convert it with `rpm2cpio`"),
];

/// Swap space has its mark at the end of its first page, whose size depends on the kernel.
const SWAP_MARKS: [usize; 3] = [(4 << 10) - 10, (16 << 10) - 10, (64 << 10) - 10];

impl Kind {
    pub fn of(start: &[u8]) -> Self {
        let has = |offset: usize, mark: &[u8]| {
            (start.get(offset..)).is_some_and(|rest| rest.starts_with(mark))
        };
        // An archive comes first, because a file in it may put any mark anywhere. A list's digest
        // may start as a cpio header does, but is shorter.
        let header = without_padding(start).get(..110).unwrap_or_default();
        let is_cpio = header.starts_with(b"07070") && header.iter().all(u8::is_ascii_hexdigit);
        if is_tar(start) {
            Self::Tar
        } else if has(0, b"!<arch>\ndebian-binary") {
            Self::Deb
        } else if is_cpio {
            Self::Cpio
        } else if is_text(start) {
            Self::Text
        } else if let Some(format) = UNREADABLE.iter().find(|it| has(it.offset, it.mark)) {
            Self::Unreadable(format)
        } else if has(510, b"\x55\xAA") && (has(54, b"FAT") || has(82, b"FAT32")) {
            Self::Fat
        } else if has(510, b"\x55\xAA") && has_partitions(start) {
            Self::Partitioned
        } else if has(1080, b"\x53\xEF") {
            Self::Ext
        } else if SWAP_MARKS.into_iter().any(|at| has(at, b"SWAPSPACE2")) {
            Self::Swap
        } else if start.iter().all(|&byte| byte == 0) {
            Self::Zeros
        } else {
            Self::Unknown
        }
    }
}

/// The oldest format has no mark, so this goes by the header's checksum.
fn is_tar(start: &[u8]) -> bool {
    start.get(..512).is_some_and(|block| {
        let stated = tar::Header::from_byte_slice(block);
        let mut computed = stated.clone();
        computed.set_cksum();
        matches!((stated.cksum(), computed.cksum()), (Ok(a), Ok(b)) if a == b)
    })
}

/// Whether an MBR's four records are plausible, and any is in use. Other boot sectors end as it does.
fn has_partitions(start: &[u8]) -> bool {
    let records = start[446..510].as_chunks::<16>().0;
    records.iter().all(|record| matches!(record[0], 0 | 0x80))
        && records.iter().any(|record| record[4] != 0)
}

/// UTF-16 has zeros in it, and `sha256sum -z` ends each line with one, but neither has a run of them.
fn is_text(start: &[u8]) -> bool {
    let is_printable = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    let is_marked = matches!(
        start,
        [0xEF, 0xBB, 0xBF, ..] | [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..]
    );
    let starts_well = is_marked || start.first().is_some_and(is_printable);
    let has_run = start.windows(8).any(|run| run == [0; 8]);
    let is_control = |byte: &u8| matches!(byte, 1..=8 | 14..=31);
    starts_well && !has_run && (is_marked || !start.iter().take(64).any(is_control))
}
