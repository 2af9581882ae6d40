//! Signing a new program for a domain.

use bartizan_abi::program::{HEAD, Manifest};
use bartizan_abi::signed::{Unverified, purpose};
use bartizan_keys::lifecycle;
use bartizan_keys::signing::SecretKey;

use super::*;

const RAM: u64 = 0x4000_0000;
const SYSTEM: &str = "board = 'qemu-virt'
    keys = { ring = 'keys', release = false }
    domain.base = { role = 'base', kernel = 'raw.bin', memory = '8MiB', cores = [0] }
    monitor.watcher = { payload = 'payload.elf', watch = 'base', core = 3 }
    [domain.rtos]
    kernel = 'raw.bin'
    memory = '1MiB'
    cores = [1]
    updatable = true
    version = 2
    max_download = '8KiB'
    paging = { local = '256KiB', mode = 'hashed', pin = [{ address = 0x4000_0000, size = '8KiB' }] }";

fn system() -> (Folder, System) {
    let folder = Folder::new();
    lifecycle::create(&folder.0.path().join("keys")).unwrap();
    let system = folder.check(SYSTEM).unwrap();
    (folder, system)
}

fn sign(system: &System, domain: &str, program: Vec<u8>, version: u64) -> Result<Vec<u8>, Error> {
    let key = SecretKey::new(&[7; _]);
    system.sign_program(domain, program, &key, version, &mut TestParts::new())
}

#[test]
fn a_program_of_format_1_still_fits_its_system() {
    let (_folder, system) = system();
    let file = sign(&system, "rtos", simple_elf(RAM + 16, b"the next one"), 3).unwrap();
    let sample = &fs::read("fixtures/version-1.program").unwrap();
    assert_eq!(&file, sample);
    let head = Unverified::split(&sample[..HEAD], purpose::PROGRAM).unwrap();
    let manifest = Manifest::read_from_bytes(head.body).unwrap();
    let downloads = Packed::new(&system).domain("rtos").downloads;
    assert_eq!((manifest.layout, downloads.version), (downloads.layout, 2));
    assert_eq!(
        (manifest.entry, manifest.segments[0]),
        (RAM + 16, [RAM + 16, 0, 12])
    );
    assert_eq!(&sample[HEAD..], b"the next one");
}

#[test]
fn a_program_that_no_device_would_take_is_not_signed() {
    let (_folder, system) = system();
    for (domain, program, version, cause) in [
        ("rtso", RAW.to_vec(), 3, "rtos"),
        ("base", RAW.to_vec(), 3, "not updatable"),
        ("rtos", RAW.to_vec(), 2, "above 2"),
        ("rtos", linux(), 3, "it is Linux"),
        ("rtos", vec![7; 8193], 3, "`max_download`"),
        (
            "rtos",
            simple_elf(RAM + 0xF_F000, b"tree"),
            3,
            "has room at",
        ),
        ("rtos", Vec::new(), 3, "empty"),
        (
            "rtos",
            sign(&system, "rtos", RAW.to_vec(), 3).unwrap(),
            4,
            "signed already",
        ),
    ] {
        let message = sign(&system, domain, program, version)
            .unwrap_err()
            .to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_file_that_is_no_program_does_not_replace_an_elf_file() {
    let (folder, _) = system();
    let text = SYSTEM.replace(
        "'raw.bin'\n    memory = '1MiB'",
        "'payload.elf'\nmemory = '4MiB'",
    );
    let error = sign(
        &folder.check(&text).unwrap(),
        "rtos",
        b"int main;".to_vec(),
        3,
    )
    .unwrap_err();
    assert!(error.to_string().contains("neither an ELF file"), "{error}");
}
