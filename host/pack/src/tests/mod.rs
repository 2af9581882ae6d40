//! Tests of the whole crate, and the small files and parts that they are made from.

mod boards;
mod channels;
mod files;
mod filters;
mod image;
mod layout;
mod loaders;
mod omissions;
mod paging;
mod programs;
mod sandboxes;
mod trees;
mod updates;

use std::fs;
use std::sync::LazyLock;

use bartizan_abi::image::{self as abi, Header, MAGIC, Span, VERSION};
use bartizan_abi::monitor::{PAYLOAD, PAYLOAD_MAGIC, PAYLOAD_VERSION, PayloadHeader, RUNTIME};
use tempfile::TempDir;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::units::KIB;
use crate::{Board, Error, Image, InitramfsRequest, Parts, System};

const RAW: &[u8] = b"a raw binary";
const INITRAMFS: &[u8] = b"a generated initramfs";
const FOOTPRINT: u64 = 0x3000;

/// qemu-virt, raspi4, and `fixtures/board.toml` as `awkward`.
fn boards() -> &'static [Board] {
    static BOARDS: LazyLock<[Board; 3]> = LazyLock::new(|| {
        let qemu = include_str!("../../../../boards/qemu-virt/board.toml");
        let pi = include_str!("../../../../boards/raspi4/board.toml");
        let awkward = include_str!("../../fixtures/board.toml");
        [("qemu-virt", qemu), ("awkward", awkward), ("raspi4", pi)]
            .map(|(name, text)| Board::parse(name, text, "").unwrap())
    });
    &*BOARDS
}

/// The start of a payload's memory.
fn payload() -> Vec<u8> {
    let [code, data] = [0x1000, 0x2000].map(|offset| PAYLOAD.start + offset);
    let header = PayloadHeader {
        magic: PAYLOAD_MAGIC,
        version: PAYLOAD_VERSION,
        code,
        entry: code,
        data,
        end: data,
        name: [b'p'; _],
        reference_format: 1,
    };
    header.as_bytes().to_vec()
}

/// A folder of guest files.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.put("raw.bin", RAW);
        folder.put("large.bin", &[7; 128 * KIB as usize]);
        folder.put("empty", b"");
        folder.put("linux", &linux());
        folder.put("linux-16k", &linux_with_16k_pages());
        folder.put("payload.elf", &simple_elf(PAYLOAD.start, &payload()));
        folder.put("runtime.elf", &simple_elf(RUNTIME.start, b"runtime"));
        folder
    }

    fn put(&self, name: &str, bytes: &[u8]) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn check(&self, text: &str) -> Result<System, Error> {
        System::parse_among(boards(), text, self.0.path().join("system.toml"))
    }

    fn pack(&self, text: &str) -> Packed {
        Packed::new(&self.check(text).unwrap())
    }
}

/// An ELF file whose segments are a virtual address, a physical range and the range's first bytes.
fn elf(entry: u64, segments: &[(u64, Span, &[u8])]) -> Vec<u8> {
    let mut file = b"\x7FELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    file.extend([2u16, 183, 1, 0].as_bytes()); // an AArch64 executable, version 1
    file.extend([entry, 64, 0].as_bytes()); // program headers follow, and there are no sections
    file.extend([0, 0, 64, 56, segments.len() as u16, 0, 0, 0].as_bytes());
    let mut offset = 64 + 56 * segments.len() as u64;
    for (address, memory, bytes) in segments {
        let length = bytes.len() as u64;
        file.extend([1u32, 7].as_bytes()); // loadable, with every permission
        file.extend([offset, *address, memory.start, length, memory.size, 4].as_bytes());
        offset += length;
    }
    file.extend(segments.iter().flat_map(|(.., bytes)| *bytes));
    file
}

fn simple_elf(address: u64, bytes: &[u8]) -> Vec<u8> {
    let memory = Span::new(address, bytes.len() as u64);
    elf(address, &[(address, memory, bytes)])
}

fn arm64_image(text_offset: u64, size: u64, body: &[u8]) -> Vec<u8> {
    let header = [0, text_offset, size, 0, 0, 0, 0];
    [header.as_bytes(), b"ARM\x64\0\0\0\0", body].concat()
}

fn linux() -> Vec<u8> {
    arm64_image(0, 0x10_0000, b"Linux version 6.1.0")
}

fn linux_with_16k_pages() -> Vec<u8> {
    let mut image = linux();
    image[24] = 2 << 1;
    image
}

/// Parts that hold no code, and a note of what was asked for.
struct TestParts {
    /// Changes the hypervisor's header.
    alter: fn(&mut Header),
    initramfs: Vec<u8>,
    asked: Vec<String>,
}

impl TestParts {
    fn new() -> Self {
        Self {
            alter: |_| {},
            initramfs: INITRAMFS.to_vec(),
            asked: Vec::new(),
        }
    }
}

impl Parts for TestParts {
    fn hypervisor(&mut self, board: &Board, gic: u32) -> anyhow::Result<Vec<u8>> {
        let mut header = Header {
            magic: MAGIC,
            version: VERSION,
            gic_version: gic,
            address: board.firmware.address,
            footprint: FOOTPRINT,
            ..Header::new_zeroed()
        };
        (self.alter)(&mut header);
        Ok(simple_elf(board.firmware.address, header.as_bytes()))
    }

    fn monitor_runtime(&mut self) -> anyhow::Result<Vec<u8>> {
        Ok(simple_elf(RUNTIME.start, b"runtime"))
    }

    fn payload(&mut self, name: &str) -> anyhow::Result<Vec<u8>> {
        anyhow::bail!("{name} needs a real kernel to watch")
    }

    fn debian_kernel(&mut self, series: &str) -> anyhow::Result<Vec<u8>> {
        anyhow::ensure!(series == "6.1", "Debian has no such kernel");
        Ok(linux())
    }

    fn sample(&mut self, name: &str) -> anyhow::Result<Vec<u8>> {
        Ok(format!("the sample {name}").into())
    }

    fn pager_worker(&mut self, crypto_extension: bool) -> anyhow::Result<Vec<u8>> {
        Ok(if crypto_extension { "crypto" } else { "plain" }.into())
    }

    fn initramfs(&mut self, request: &InitramfsRequest<'_>) -> anyhow::Result<Vec<u8>> {
        let series = request.debian_series;
        let monitors = &request.monitors;
        let request = format!("{series:?} {monitors:?} {:?}", request.modules);
        self.asked.push(request);
        Ok(self.initramfs.clone())
    }
}

/// An image, read back as the hypervisor reads it.
struct Packed {
    image: Image,
    system: abi::System,
    asked: Vec<String>,
}

impl Packed {
    fn new(system: &System) -> Self {
        let mut parts = TestParts::new();
        let image = system.pack(&mut parts).unwrap();
        let after_hypervisor = &image.bytes()[FOOTPRINT as usize..];
        Self {
            system: abi::System::read_from_prefix(after_hypervisor).unwrap().0,
            image,
            asked: parts.asked,
        }
    }

    fn domain(&self, name: &str) -> &abi::Domain {
        let mut domains = self.system.domains.iter();
        domains.find(|domain| domain.name() == name).unwrap()
    }

    /// What a domain's RAM holds once it is loaded.
    fn read(&self, name: &str, address: u64, size: usize) -> Vec<u8> {
        let loads = &self.domain(name).loads;
        let byte = |address: u64| {
            let loaded = loads.iter().find_map(|load| {
                let offset = address.checked_sub(load.guest)?;
                (offset < load.file.size).then(|| load.file.start + offset)
            });
            loaded.map_or(0, |offset| self.image.bytes()[offset as usize])
        };
        (address..).take(size).map(byte).collect()
    }
}
