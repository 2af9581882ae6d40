//! Kernels, modules and archives as the real tools write them.

use std::io::{Seek, Write};

use bartizan_attestation::files;
use bartizan_fetch::host;
use bartizan_program::compression;
use bartizan_program::program::Program;

use super::*;

/// A module's ending, and the command. Those with options are as Linux's build runs them.
const COMPRESSORS: [(&str, &[&str]); 8] = [
    ("gz", &["gzip", "-n", "-9"]),
    ("xz", &["xz"]),
    (
        "xz",
        &["xz", "--check=crc32", "--arm64", "--lzma2=dict=1MiB"],
    ),
    ("zst", &["zstd"]),
    ("zst", &["zstd", "-1", "--long=27"]),
    ("zst", &["pzstd", "-p1"]),
    ("lz4", &["lz4"]),
    ("lz4", &["lz4", "-l", "-9"]),
];

/// What `command` writes when it reads `input`.
pub fn filter(command: &[&str], input: &[u8]) -> Vec<u8> {
    let package = match command[0] {
        "xz" => "xz-utils",
        "pzstd" => "zstd",
        program => program,
    };
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input).unwrap();
    file.rewind().unwrap();
    let mut tool = host::tool(command[0], package).unwrap();
    let output = tool.args(&command[1..]).stdin(file).output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    output.stdout
}

/// An Image full of calls, which xz's ARM64 filter rewrites.
fn image() -> Vec<u8> {
    let calls = (0..999_u32).flat_map(|index| (0x9400_0000 | (index % 7)).to_le_bytes());
    [&[0; 56][..], b"ARM\x64\0\0\0\0", &Vec::from_iter(calls)].concat()
}

fn with_size(compressed: &[u8], size: usize) -> Vec<u8> {
    [compressed, &(size as u32).to_le_bytes()].concat()
}

fn zboot(payload: &[u8]) -> Vec<u8> {
    let place = [64, payload.len() as u32].map(u32::to_le_bytes).concat();
    [b"MZ\0\0zimg", &place[..], &[0; 48], payload, b"its code"].concat()
}

/// The archive that `cpio` makes of all that is in `folder`.
fn cpio(folder: &Path) -> Vec<u8> {
    let paths = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let names = paths.map(|entry| format!("{}\n", entry.file_name().display()));
    let command = ["cpio", "-o", "-H", "newc", "-D", folder.to_str().unwrap()];
    filter(&command, String::from_iter(names).as_bytes())
}

fn archive_of(name: &str) -> Vec<u8> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(name), name).unwrap();
    cpio(folder.path())
}

#[test]
fn a_kernel_is_the_same_however_it_is_compressed() {
    let image = image();
    for (_, command) in COMPRESSORS {
        let whole = filter(command, &image);
        let halves = image.chunks(2500).flat_map(|half| filter(command, half));
        let sized = with_size(&whole, image.len());
        for file in [zboot(&whole), zboot(&sized), sized, halves.collect(), whole] {
            match Program::parse(file) {
                Ok(Program::Image { bytes, .. }) => assert_eq!(bytes, image, "{command:?}"),
                other => panic!("{command:?}: {:?}", other.err()),
            }
        }
    }
}

#[test]
fn an_initramfs_that_linux_could_not_unpack_is_refused_with_the_option_that_it_needs() {
    let folder = TempDir::new().unwrap();
    let text = "board = 'qemu-virt'
        domain.linux = { kernel = 'debian:6.1', initramfs = 'own', memory = '256MiB', cores = [0] }";
    for (_, command) in COMPRESSORS {
        fs::write(
            folder.path().join("own"),
            filter(command, &archive_of("init")),
        )
        .unwrap();
        let checked = bartizan_pack::System::parse(text, folder.path().join("my.toml"));
        match (command, checked.map_err(|error| error.to_string())) {
            (["lz4"], Err(error)) => assert!(error.contains("`lz4 -l`"), "{error}"),
            (["xz"], Err(error)) => assert!(error.contains("--check=crc32"), "{error}"),
            (command, checked) => assert!(checked.is_ok() && !matches!(command, ["lz4" | "xz"])),
        }
    }
}

#[test]
fn legacy_lz4_may_end_with_a_full_block() {
    for size in [8 << 20, (8 << 20) + 1] {
        let file = with_size(&filter(&["lz4", "-l"], &vec![7; size]), size);
        assert!(compression::expand(file.clone(), size as u64).unwrap() == vec![7; size]);
        assert!(compression::expand(file, size as u64 - 1).is_err());
    }
}

#[test]
fn a_stream_that_is_cut_or_changed_or_too_large_is_refused() {
    let image = image();
    for (_, command) in COMPRESSORS {
        let whole = filter(command, &image);
        let error = compression::expand(whole.clone(), image.len() as u64 - 1).unwrap_err();
        assert!(error.message.contains("expands to more"), "{error}");
        for length in 16..whole.len() {
            let cut = Program::parse(whole[..length].to_vec());
            assert!(cut.is_err(), "{command:?} cut at {length}");
        }
        // The legacy framing alone has no checksum.
        for at in (16..whole.len()).filter(|_| !command.contains(&"-l")) {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            let read = compression::expand(changed, 1 << 20);
            assert!(read.is_err() || read.unwrap() == image, "{command:?} {at}");
        }
    }
}

#[test]
fn a_module_is_unpacked_however_it_is_compressed() {
    for (ending, command) in COMPRESSORS {
        let (root, mut initramfs) = fixture();
        let path = root.path().join(format!("9.9/a/small.ko.{ending}"));
        fs::write(path, filter(command, &module("depends=\0"))).unwrap();
        initramfs.carry = vec!["small".into()];
        let unpacked = &unpack(&initramfs)["/lib/modules/9.9/small.ko"];
        assert_eq!(*unpacked, module("depends=\0"), "{command:?}");
    }
}

#[test]
fn every_archive_of_a_joined_initramfs_is_listed() {
    let [first, second, third] = ["a", "b", "c"].map(archive_of);
    let expected = ["a", "b", "c", "b", "a"]
        .map(|name| (format!("/{name}").into_bytes(), Sha256::digest(name).into()));
    let bootconfig = b"a=b\0\x04\0\0\0\0\x01\0\0#BOOTCONFIG\n";
    let gzipped = filter(&["gzip"], &second);
    for (_, command) in COMPRESSORS {
        let both = filter(command, &[&second[..], &third].concat());
        for padding in [&[][..], &[0; 7]] {
            let joined = [&first[..], &both, &gzipped, &first, bootconfig].join(padding);
            let found = files::in_initramfs(&joined);
            assert_eq!(found.unwrap(), expected, "{command:?}");
        }
        for unreadable in [&first[..130], b"no archive", &[0; 512]] {
            assert!(files::in_initramfs(&filter(command, unreadable)).is_err());
        }
    }
}

#[test]
fn hard_links_have_their_digest_under_every_name() {
    let folder = TempDir::new().unwrap();
    let path = |name| folder.path().join(name);
    for (contents, names) in [("one", ["a", "b", "c"]), ("", ["d", "e", "f"])] {
        fs::write(path(names[0]), contents).unwrap();
        for link in &names[1..] {
            fs::hard_link(path(names[0]), path(link)).unwrap();
        }
    }
    let mut found = files::in_initramfs(&cpio(folder.path())).unwrap();
    found.sort();
    assert_eq!(found, files::in_folder(folder.path()).unwrap());
}
