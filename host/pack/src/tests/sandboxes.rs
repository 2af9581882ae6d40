//! What the hypervisor is told about domains with no cores.

use bartizan_abi::image::flag;
use bartizan_abi::machine::RAM;

use super::trees::Tree;
use super::{Folder, RAW};
use crate::units::{KIB, MIB};

const SYSTEM: &str = "
    board = 'qemu-virt'
    gic = 3
    [domain]
    base = { role = 'base', kernel = 'raw.bin', memory = '1MiB', cores = [0, 1] }
    rtos = { kernel = 'raw.bin', memory = '1MiB', cores = [2] }
    small = { kernel = 'raw.bin', memory = '64KiB' }
    linux = { kernel = 'linux', memory = '64MiB' }
    wide = { kernel = 'sample:sandbox', memory = '8MiB', max_cores = 8, max_download = 0 }
";

#[test]
fn a_sandbox_has_its_virtual_cores_and_room_for_two_downloads() {
    let packed = Folder::new().pack(SYSTEM);
    for (name, vcpus, download) in [
        ("rtos", 0, 0),
        ("small", 1, 64 * KIB),
        ("linux", 3, 4 * MIB),
        ("wide", 8, 0),
    ] {
        let sandbox = packed.domain(name);
        assert_eq!(
            (sandbox.max_cores, sandbox.downloads.store.size),
            (vcpus, 2 * download)
        );
    }
    let tree = Tree::of(&packed, "wide");
    assert!(tree.has("/cpus/cpu@7"));
    assert_eq!(tree.cells("/interrupt-controller", "reg")[7], 8 * 0x2_0000);
    assert_eq!(packed.read("wide", RAM, 18), b"the sample sandbox");
}

#[test]
fn a_download_replaces_the_program_and_never_the_tree_however_near_they_lie() {
    let folder = Folder::new();
    for start in [RAM, RAM + 60 * KIB] {
        let moved = format!("'64KiB', load_address = {start}");
        let packed = folder.pack(&SYSTEM.replace("'64KiB'", &moved));
        let small = packed.domain("small");
        let (program, rest) = small.loads.split_at(small.downloads.program_loads as usize);
        let ([program], [tree]) = (program, rest) else {
            panic!("{:x?}", small.loads);
        };
        assert_eq!(
            (program.guest, program.file.size),
            (start, RAW.len() as u64)
        );
        assert_eq!(tree.guest, small.argument);
    }
}

#[test]
fn only_a_sandboxs_console_is_attachable_unless_the_file_says_otherwise() {
    let attachable = |text: &str| {
        let packed = Folder::new().pack(text);
        ["base", "rtos", "small"].map(|name| packed.domain(name).flags & flag::ATTACHABLE != 0)
    };
    assert_eq!(attachable(SYSTEM), [false, false, true]);
    let text = SYSTEM.replace("[2]", "[2], attachable = true");
    let text = text.replace("'64KiB'", "'64KiB', attachable = false");
    assert_eq!(attachable(&text), [false, true, false]);
}

#[test]
fn the_base_and_every_linux_have_ports_with_no_monitor() {
    let packed = Folder::new().pack(SYSTEM);
    let has_ports = |name| packed.domain(name).emulated.mailbox != 0;
    assert_eq!(
        ["base", "linux", "rtos", "small"].map(has_ports),
        [true, true, false, false]
    );
}
