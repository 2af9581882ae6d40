//! What a domain reads in the device tree at `x0`.

use bartizan_abi::image::fill;
use dtoolkit::fdt::Fdt;
use dtoolkit::model::DeviceTree;
use dtoolkit::{Node, Property};

use super::{Folder, Packed};

const SYSTEM: &str = r#"
    board = 'qemu-virt'
    monitor.guard = { payload = 'payload.elf', watch = 'linux', core = 3 }

    [domain.linux]
    role = 'base'
    kernel = 'linux'
    memory = '64MiB'
    cores = [0]
    cmdline = 'a=b'

    [domain.rtos]
    kernel = 'raw.bin'
    memory = '4MiB'
    cores = [2, 1]
    devices = ['rtc']
    cmdline = "x\n  y"
"#;

pub(super) struct Tree(DeviceTree);

impl Tree {
    /// The tree of the domain called `name`, with every filled-in byte set to 0xFF.
    pub fn of(packed: &Packed, name: &str) -> Self {
        let domain = packed.domain(name);
        let size = packed.image.contents(name).unwrap().tree.unwrap().size;
        let mut bytes = packed.read(name, domain.argument, size as usize);
        for filled in domain.fills.iter() {
            assert_eq!(filled.kind, fill::SEED);
            let offset = (filled.guest.start - domain.argument) as usize;
            bytes[offset..][..filled.guest.size as usize].fill(0xFF);
        }
        Self(DeviceTree::from_fdt(&Fdt::new(&bytes).unwrap()))
    }

    pub fn has(&self, path: &str) -> bool {
        self.0.find_node(path).is_some()
    }

    pub fn bytes(&self, path: &str, name: &str) -> Vec<u8> {
        let node = self.0.find_node(path).expect(path);
        node.property(name).expect(name).value().to_vec()
    }

    pub fn cells(&self, path: &str, name: &str) -> Vec<u32> {
        let bytes = self.bytes(path, name);
        let cells = bytes.as_chunks().0.iter();
        cells.copied().map(u32::from_be_bytes).collect()
    }
}

#[test]
fn a_domain_sees_its_own_cores_memory_and_devices_only() {
    let packed = Folder::new().pack(SYSTEM);
    let linux = Tree::of(&packed, "linux");
    let rtos = Tree::of(&packed, "rtos");
    let nodes = [
        "/cpus/cpu@1",
        "/cpus/cpu@2",
        "/rtc",
        "/pcie",
        "/virtio_mmio",
    ];
    assert_eq!(
        nodes.map(|node| rtos.has(node)),
        [true, false, true, false, false]
    );
    assert_eq!(
        nodes.map(|node| linux.has(node)),
        [false, false, false, true, true]
    );

    let ram = packed.domain("linux").ram[0].host.start as u32;
    assert_eq!(linux.cells("/memory", "reg"), [0, ram, 0, 64 << 20]);
    assert_eq!(rtos.cells("/memory", "reg"), [0, 0x4000_0000, 0, 4 << 20]);
    assert_eq!(rtos.cells("/rtc", "interrupts"), [0, 2, 4]);
    assert_eq!(
        rtos.cells("/rtc", "clocks"),
        rtos.cells("/apb-pclk", "phandle")
    );
    assert_eq!(linux.cells("/virtio_mmio", "interrupts"), [0, 16, 4]);
}

#[test]
fn a_second_uart_never_takes_the_consoles_number() {
    let packed = Folder::new().pack(&SYSTEM.replace("'rtc'", "'uart1'"));
    let tree = Tree::of(&packed, "rtos");
    assert_eq!(tree.bytes("/aliases", "serial0"), b"/serial@9000000\0");
    assert_eq!(tree.bytes("/aliases", "serial1"), b"/serial@9040000\0");
}

#[test]
fn linux_gets_defaults_before_its_command_line_and_other_guests_do_not() {
    let packed = Folder::new().pack(SYSTEM);
    let bootargs = |name| Tree::of(&packed, name).bytes("/chosen", "bootargs");
    assert_eq!(
        bootargs("linux"),
        b"console=ttyAMA0 quiet panic=-1 earlycon=pl011,0x9000000 hibernate=no a=b\0"
    );
    assert_eq!(bootargs("rtos"), b"x y\0");
}

#[test]
fn chosen_points_at_the_initramfs_and_the_fills_land_on_its_seeds() {
    let packed = Folder::new().pack(SYSTEM);
    let tree = Tree::of(&packed, "linux");
    assert_eq!(tree.bytes("/chosen", "rng-seed"), [0xFF; 32]);
    assert_eq!(tree.bytes("/chosen", "kaslr-seed"), [0xFF; 8]);
    let [start, end] = ["linux,initrd-start", "linux,initrd-end"]
        .map(|name| u64::from(tree.cells("/chosen", name)[1]));
    assert_eq!(
        packed.read("linux", start, (end - start) as usize),
        super::INITRAMFS
    );
}

#[test]
fn the_gic_is_described_as_the_hypervisor_emulates_it() {
    let folder = Folder::new();
    for (gic, compatible, registers) in [
        (
            2,
            "arm,cortex-a15-gic\0",
            [0, 0x0800_0000, 0, 0x1000, 0, 0x0801_0000, 0, 0x2000],
        ),
        (
            3,
            "arm,gic-v3\0",
            [0, 0x0800_0000, 0, 0x1_0000, 0, 0x080A_0000, 0, 0x4_0000],
        ),
    ] {
        let packed = folder.pack(&format!("gic = {gic}{SYSTEM}"));
        let tree = Tree::of(&packed, "rtos");
        assert_eq!(
            tree.bytes("/interrupt-controller", "compatible"),
            compatible.as_bytes()
        );
        assert_eq!(tree.cells("/interrupt-controller", "reg"), registers);
        assert_eq!(
            packed.domain("rtos").emulated.gic_cpu,
            u64::from(registers[5])
        );
    }
}

#[test]
fn a_board_moves_the_bases_emulated_devices_and_nobody_elses() {
    let text = SYSTEM.replace("qemu-virt", "awkward").replace("'rtc'", "");
    let packed = Folder::new().pack(&text);
    for (name, uart, spi) in [("linux", 0xFE20_1000u32, 121), ("rtos", 0x0900_0000, 1)] {
        let tree = Tree::of(&packed, name);
        let path = format!("/serial@{uart:x}");
        assert_eq!(
            tree.bytes("/chosen", "stdout-path"),
            format!("{path}\0").as_bytes()
        );
        assert_eq!(tree.cells(&path, "interrupts"), [0, spi, 4]);
        assert_eq!(packed.domain(name).emulated.uart, u64::from(uart));
    }
}
