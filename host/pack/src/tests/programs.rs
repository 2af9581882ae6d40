//! How guests' files are loaded, and that no file can do worse than be refused.

use std::io::Write;

use bartizan_abi::image::Span;
use bartizan_abi::machine::RAM;
use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::prelude::*;
use proptest::sample::Index;

use super::{Folder, Packed, RAW, arm64_image, elf, simple_elf};
use crate::units::MIB;
use bartizan_program::program::Program;

const SYSTEM: &str = "board = 'qemu-virt'
    [domain.a]
    kernel = 'kernel'
    memory = '8MiB'
    cores = [0]
";

fn pack(kernel: &[u8], more: &str) -> Packed {
    let folder = Folder::new();
    folder.put("kernel", kernel);
    folder.pack(&format!("{SYSTEM}{more}"))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// An ELF file with `count` segments of four bytes, `step` apart.
fn scattered(count: u64, step: u64) -> Vec<u8> {
    let addresses = (0..count).map(|number| RAM + number * step);
    let segments = addresses.map(|at| (at, Span::new(at, 4), &b"code"[..]));
    elf(RAM, &segments.collect::<Vec<_>>())
}

#[test]
fn a_raw_binary_starts_at_the_bottom_of_ram_or_at_its_load_address() {
    for (more, address) in [("", RAM), ("load_address = 0x4028_0000", 0x4028_0000)] {
        let packed = pack(RAW, more);
        assert_eq!(packed.domain("a").entry, address);
        assert_eq!(packed.read("a", address, RAW.len()), RAW);
    }
}

#[test]
fn an_image_starts_its_text_offset_above_a_block_compressed_or_not() {
    let image = arm64_image(0x1_0000, MIB, b"body");
    for file in [image.clone(), gzip(&image)] {
        let packed = pack(&file, "role = 'base'\naddress = 0x5010_0000");
        assert_eq!(packed.domain("a").entry, 0x5021_0000);
        assert_eq!(packed.read("a", 0x5021_0000, image.len()), image);
    }
}

#[test]
fn an_elf_file_is_loaded_and_entered_at_physical_addresses() {
    let high = 0xFFFF_0000_0000_0000;
    let data = (high + MIB, Span::new(RAM + MIB, 0x2000), &b"data"[..]);
    let code = (high, Span::new(RAM + 0x1000, 8), &b"codecode"[..]);
    let packed = pack(&elf(high + 4, &[data, code]), "");
    assert_eq!(packed.domain("a").entry, RAM + 0x1004);
    assert_eq!(packed.read("a", RAM + 0x1000, 8), b"codecode");
    assert_eq!(packed.read("a", RAM + MIB, 6), b"data\0\0");
}

#[test]
fn close_segments_share_a_load_without_moving() {
    let packed = pack(&scattered(40, 0x1000), "");
    assert_eq!(packed.read("a", RAM + 39 * 0x1000 - 1, 6), b"\0code\0");
}

#[test]
fn the_device_tree_keeps_clear_of_zeroed_data_at_the_top_of_ram() {
    let top = Span::new(RAM + 7 * MIB, MIB);
    let packed = pack(
        &elf(
            RAM,
            &[(RAM, Span::new(RAM, 4), b"code"), (top.start, top, b"")],
        ),
        "",
    );
    assert!(packed.image.contents("a").unwrap().tree.unwrap().end() <= top.start);
}

#[test]
fn a_file_that_could_not_run_is_refused_with_the_reason() {
    let patched = |mut file: Vec<u8>, at: usize, byte| {
        file[at] = byte;
        file
    };
    let good = || simple_elf(RAM, b"code");
    let at = |start, size| (start, Span::new(start, size), &b"code"[..]);
    let compressed = gzip(&[0; 4096]);
    // EFI's headers, with one section of 100 bytes at offset 200.
    let mut headers = [&b"PE\0\0"[..], &[0; 60]].concat();
    headers[6] = 1;
    headers[40] = 100;
    headers[44] = 200;
    let with_efi_stub = patched(arm64_image(0, 4096, &headers), 60, 64);
    let folder = Folder::new();
    for (file, reason) in [
        (patched(good(), 4, 1), "not for little-endian AArch64"),
        (patched(good(), 18, 62), "not for little-endian AArch64"),
        (patched(good(), 64, 3), "for an operating system"),
        (good()[..70].to_vec(), "damaged ELF"),
        (good()[..122].to_vec(), "past the end of the file"),
        (elf(RAM, &[]), "nothing to load"),
        (elf(RAM, &[at(RAM, 2)]), "larger in the file"),
        (
            elf(RAM, &[at(RAM, u64::MAX)]),
            "beyond any physical address",
        ),
        (elf(RAM, &[at(RAM, 8), at(RAM + 4, 4)]), "overlaps"),
        (elf(RAM + 4, &[at(RAM, 8)]), "entry point"),
        (elf(RAM + 2, &[at(RAM, 8)]), "entry point"),
        (elf(RAM, &[at(RAM, 8 * MIB + 1)]), "but the memory of `a`"),
        (scattered(17, MIB / 4), "scattered segments"),
        (scattered(257, 4), "more than 256 segments"),
        (arm64_image(0, 9 * MIB, b""), "but the memory of `a`"),
        (arm64_image(u64::MAX - 3, 64, b""), "header is damaged"),
        (patched(arm64_image(0, 64, b""), 24, 1), "big-endian"),
        (with_efi_stub, "cut short, at 128 of 300 bytes"),
        (
            [&[0; 0x38][..], b"RSC\x05\0\0\0\0"].concat(),
            "a RISC-V kernel",
        ),
        (compressed[..compressed.len() - 4].to_vec(), "damaged gzip"),
        (gzip(&compressed), "compressed twice"),
        (b"\xFD7zXZ\0....".to_vec(), "damaged xz"),
        (b"BZh91AY&SY".to_vec(), "compressed with bzip2"),
        ([&compressed[..], b"more"].concat(), "last 4 bytes"),
        (b"MZ\0\0zimg....".to_vec(), "zboot image that is cut short"),
        (
            b"MZ\0\0zimg\x10\0\0\0\x01\0\0\0.".to_vec(),
            "unknown compression",
        ),
    ] {
        folder.put("kernel", &file);
        let error = folder.check(SYSTEM).expect_err(reason);
        assert!(error.message().contains(reason), "{reason}: {error}");
    }
}

#[test]
fn decompression_stops_at_its_limit() {
    let bomb = gzip(&[0; 4096]);
    let size = |limit| Program::parse_within(bomb.clone(), limit).map(|raw| raw.file_size());
    assert_eq!(size(4096).unwrap(), 4096);
    let error = size(4095).unwrap_err();
    assert!(error.message.contains("expands to more than"), "{error}");
}

#[test]
fn no_damage_to_a_header_panics_or_loads_outside_the_domain() {
    let folder = Folder::new();
    let file = prop::sample::select(vec![scattered(2, MIB), arm64_image(0, MIB, b"body")]);
    let value = prop_oneof![any::<u64>(), 0..64u64, RAM..RAM + 9 * MIB, u64::MAX - 8..];
    proptest!(ProptestConfig::with_cases(500), |(mut file in file, at: Index, value in value)| {
            let at = at.index(file.len() / 8) * 8;
            file[at..at + 8].copy_from_slice(&value.to_le_bytes());
            folder.put("kernel", &file);
            if let Ok(system) = folder.check(SYSTEM) {
                let packed = Packed::new(&system);
    let ram = Span::new(RAM, 8 * MIB);
                let domain = packed.domain("a");
                prop_assert!(ram.contains(Span::new(domain.entry, 1)));
                for load in domain.loads.iter() {
                    prop_assert!(ram.contains(Span::new(load.guest, load.file.size)));
                }
            }
        });
}
