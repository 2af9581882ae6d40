//! The generator, against small made-up programs and modules.

mod formats;

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;

use tempfile::TempDir;

use self::formats::filter;
use super::*;

const EM_X86_64: u16 = 62;
const EM_AARCH64: u16 = 183;
const PT_LOAD: u32 = 1;
const PT_INTERP: u32 = 3;

/// An ELF file with one empty segment of type `segment`, and `modinfo` as its `.modinfo`.
fn elf_file(machine: u16, segment: u32, modinfo: &[u8]) -> Vec<u8> {
    const NAMES: &[u8] = b"\0.modinfo\0";
    const SEGMENT_AT: usize = 64;
    const SECTIONS_AT: usize = 128;
    const DATA_AT: usize = SECTIONS_AT + 3 * 64;
    let mut file = vec![0; DATA_AT];
    let mut put = |at: usize, bytes: &[u8]| file[at..][..bytes.len()].copy_from_slice(bytes);
    put(0, b"\x7fELF\x02\x01\x01");
    put(18, &machine.to_le_bytes());
    put(32, &SEGMENT_AT.to_le_bytes());
    put(40, &SECTIONS_AT.to_le_bytes());
    // Sizes and counts of the header, the segments and the sections; the names' section.
    put(52, &[64, 0, 56, 0, 1, 0, 64, 0, 3, 0, 1, 0]);
    put(SEGMENT_AT, &segment.to_le_bytes());
    for (index, name, kind, at, size) in [
        (1, 0, 3, DATA_AT, NAMES.len()),
        (2, 1, 1, DATA_AT + NAMES.len(), modinfo.len()),
    ] {
        let header = SECTIONS_AT + index * 64;
        put(header, &[name, 0, 0, 0, kind]);
        put(header + 24, &at.to_le_bytes());
        put(header + 32, &size.to_le_bytes());
    }
    [&file, NAMES, modinfo].concat()
}

fn module(modinfo: &str) -> Vec<u8> {
    elf_file(EM_AARCH64, PT_LOAD, modinfo.as_bytes())
}

/// An initramfs over a kernel whose `virtio_console` is built in.
fn fixture() -> (TempDir, Initramfs) {
    let root = TempDir::new().unwrap();
    let packed = filter(&["xz"], &module("depends=core\0"));
    for (name, contents) in [
        ("agent", module("")),
        ("busybox", module("[\0z\0sh\0\0[\0[[\0busybox\0ls\0sh\0\0x")),
        ("9.9/modules.builtin", "kernel/virtio_console.ko\n".into()),
        ("9.9/a/virtio_mmio.ko", module("depends=\0")),
        ("9.9/a/core.ko", module("depends=virtio_mmio\0")),
        ("9.9/b/fail-over.ko.xz", packed),
        ("9.9/b/phy.ko", module("softdep=pre: net\0")),
        (
            "9.9/b/net.ko",
            module("depends=fail-over\0softdep=pre: phy an-alias post: spare\0"),
        ),
        (
            "9.9/b/files.ko",
            module("softdep=pre: crypto-sum crypto-none\0"),
        ),
        ("9.9/b/sum_generic.ko", module("")),
        ("9.9/b/spare.ko", module("")),
        ("9.9/b/orphan.ko", module("depends=lost\0")),
        ("9.9/b/circle.ko", module("depends=circle\0")),
        ("9.9/b/cut.ko.xz", b"\xfd7zXZ\0".into()),
    ] {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    let mut initramfs = Initramfs::new(root.path().join("agent"), root.path().join("busybox"));
    initramfs.module_dir = Some(root.path().join("9.9"));
    initramfs.monitors = vec!["kernel".into()];
    initramfs.load = vec!["net".into()];
    (root, initramfs)
}

/// Unpacks as Linux does, which needs each directory before its contents.
fn unpack(initramfs: &Initramfs) -> BTreeMap<String, Vec<u8>> {
    let archive = initramfs.build().unwrap();
    let mut rest = archive.as_slice();
    let mut files = BTreeMap::new();
    loop {
        let mut reader = cpio::NewcReader::new(rest).unwrap();
        if reader.entry().is_trailer() {
            return files;
        }
        let path = format!("/{}", reader.entry().name());
        let (parent, _) = path.rsplit_once('/').unwrap();
        assert!(parent.is_empty() || files.contains_key(parent), "{path}");
        let mut contents = Vec::new();
        reader.read_to_end(&mut contents).unwrap();
        files.insert(path, contents);
        rest = reader.finish().unwrap();
    }
}

fn plan_of(initramfs: &Initramfs) -> Plan {
    let files = unpack(initramfs);
    str::from_utf8(&files[plan::PATH]).unwrap().parse().unwrap()
}

fn refusal(change: impl FnOnce(&mut Initramfs)) -> String {
    let (_root, mut initramfs) = fixture();
    change(&mut initramfs);
    format!("{:#}", initramfs.build().unwrap_err())
}

#[test]
fn a_module_that_asks_for_an_algorithm_gets_its_plain_implementation_if_there_is_one() {
    let (_root, mut initramfs) = fixture();
    initramfs.load = vec!["files".into()];
    assert!(unpack(&initramfs).contains_key("/lib/modules/9.9/sum_generic.ko"));
}

#[test]
fn the_same_inputs_in_another_place_give_the_same_bytes() {
    let (_first_root, first) = fixture();
    let (_second_root, second) = fixture();
    assert_eq!(first.build().unwrap(), second.build().unwrap());
}

#[test]
fn only_the_mailbox_loads_before_the_reference_and_dependencies_load_first() {
    let (_root, initramfs) = fixture();
    let plan = plan_of(&initramfs);
    assert_eq!(plan.mailbox_modules, ["/lib/modules/9.9/virtio_mmio.ko"]);
    let order = ["core", "fail_over", "phy", "net"];
    let paths = order.map(|name| format!("/lib/modules/9.9/{name}.ko"));
    assert_eq!(plan.modules, paths);
}

#[test]
fn a_system_without_a_monitor_still_has_its_ports() {
    let (_root, mut initramfs) = fixture();
    initramfs.monitors.clear();
    let plan = plan_of(&initramfs);
    assert!(!plan.mailbox_modules.is_empty() && plan.monitors.is_empty());
}

#[test]
fn carried_modules_are_unpacked_and_listed_for_modprobe_but_not_loaded() {
    let (_root, mut initramfs) = fixture();
    initramfs.carry = vec!["fail-over".into()];
    initramfs.load.clear();
    assert!(plan_of(&initramfs).modules.is_empty());
    let files = unpack(&initramfs);
    let image = &files["/lib/modules/9.9/fail_over.ko"];
    assert_eq!(*image, module("depends=core\0"));
    assert_eq!(
        str::from_utf8(&files["/lib/modules/9.9/modules.dep"]).unwrap(),
        "virtio_mmio.ko:\ncore.ko: virtio_mmio.ko\nfail_over.ko: core.ko virtio_mmio.ko\n"
    );
    assert!(!files.contains_key("/lib/modules/9.9/spare.ko"));
}

#[test]
fn applets_are_linked_and_a_given_file_replaces_one() {
    let (_root, mut initramfs) = fixture();
    initramfs.files.push(File::program("/bin/ls", "mine"));
    let files = unpack(&initramfs);
    assert_eq!(files["/bin/sh"], BUSYBOX_PATH.as_bytes());
    assert_eq!(files["/bin/ls"], b"mine");
    assert!(files[BUSYBOX_PATH].starts_with(b"\x7fELF"));
    assert!(!files.contains_key("/bin/z"));
}

#[test]
fn a_command_arrives_byte_for_byte_and_only_its_own_status_counts() {
    let (_root, mut initramfs) = fixture();
    let script: Vec<u8> = (0..=u8::MAX).cycle().take(300_001).collect();
    let command = Command::new(script.clone());
    initramfs.command = Some(command.clone());
    assert_eq!(unpack(&initramfs)[plan::COMMAND_PATH], script);

    let report = status::report(&plan_of(&initramfs).command_tag.unwrap(), 3);
    let line = report.lines().next().unwrap().as_bytes();
    assert_eq!(command.status_in(line), Some((&b""[..], 3)));
    assert_eq!(Command::new("true").status_in(line), None);
}

#[test]
fn a_module_that_cannot_load_is_refused_by_name() {
    for (name, cause) in [
        ("absent", "no module `absent`"),
        ("orphan", "`orphan` needs `lost`"),
        ("circle", "`circle` depends on itself"),
        ("cut", "cut.ko.xz: it is a damaged xz file"),
    ] {
        let message = refusal(|initramfs| initramfs.load.push(name.into()));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_program_that_cannot_start_is_refused() {
    for (contents, cause) in [
        (elf_file(EM_X86_64, PT_LOAD, b""), "not arm64"),
        (elf_file(EM_AARCH64, PT_INTERP, b""), "dynamically linked"),
        (b"#!/bin/sh".into(), "not a 64-bit ELF"),
        (module(""), "not a BusyBox"),
    ] {
        let message = refusal(|initramfs| fs::write(&initramfs.busybox, contents).unwrap());
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_file_that_linux_would_misplace_is_refused() {
    for (path, cause) in [
        ("etc/x", "not a plain absolute path"),
        ("/etc/../x", "not a plain absolute path"),
        ("/", "not a plain absolute path"),
        ("/etc", "both a file and a directory"),
        ("/init/x", "both a file and a directory"),
        (&format!("/{}", "x".repeat(256)), "too long"),
    ] {
        let message = refusal(|initramfs| initramfs.files.push(File::data(path, "")));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_name_cannot_add_lines_to_the_plan() {
    let message = refusal(|initramfs| initramfs.monitors.push("a\nmodule /x".into()));
    assert!(message.contains("line break"), "{message}");
}
