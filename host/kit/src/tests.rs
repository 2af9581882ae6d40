//! What a kit says of a domain. The suite `tool` builds and boots one.

use std::fs;

use anyhow::Result;
use bartizan_pack::{Preview, System};
use dtoolkit::fdt::Fdt;
use dtoolkit::model::{DeviceTree, DeviceTreeNode, DeviceTreeProperty};

const SYSTEM: &str = r#"
    [domain.linux]
    role = "base"
    kernel = "debian:6.12"
    memory = "256MiB"
    cores = [0]
    [channel.motor-1]
    between = ["linux", "rtos"]
    [domain.rtos]
    kernel = "unbuilt.elf"
    memory = "4MiB"
"#;

/// In a system that has `top` before its tables and `rest` after them.
fn preview(domain: &str, top: &str, rest: &str) -> Result<Preview> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("system.toml");
    fs::write(&path, format!("{top}\n{SYSTEM}{rest}"))?;
    Ok(System::preview(&path, domain)?)
}

struct Kit(Vec<super::File>);

impl Kit {
    fn new(top: &str, rest: &str) -> Result<Self> {
        Self::of("rtos", top, rest)
    }

    fn of(domain: &str, top: &str, rest: &str) -> Result<Self> {
        super::files(&preview(domain, top, rest)?).map(Self)
    }

    #[track_caller]
    fn has(&self, name: &str, pieces: &[&str]) {
        let file = self.0.iter().find(|file| file.name == name).unwrap();
        let text = String::from_utf8_lossy(&file.bytes);
        for piece in pieces {
            assert!(text.contains(piece), "{piece} is not in {text}");
        }
    }
}

#[test]
fn the_header_has_the_domains_channels_and_devices() -> Result<()> {
    let kit = Kit::new(
        "board = 'raspi4'",
        "cores = [2]\ndevices = ['spi0']\nwatchdog = '1s'",
    )?;
    let macros = [
        "RAM_SIZE 0x400000\n",
        "MEMORY_GIBS 0x6\n",
        "DEVICE_TREE 0x403ff000\n",
        "CONSOLE_INTID 33\n",
        "CHANNEL_MOTOR_1_BASE 0x80000000\n",
        "CHANNEL_MOTOR_1_INTID 64\n",
        "CHANNEL_MOTOR_1_INDEX 0\n",
        "WATCHDOG_BASE_1 0xf000000\n",
        "SPI0_BASE 0xfe204000\n",
        "SPI0_INTID 150\n",
        "SPI0_CLOCK_HZ 500000000\n",
    ];
    kit.has("include/bartizan_domain.h", &macros);
    kit.has("link.ld", &["ORIGIN = 0x40000000, LENGTH = 0x3ff000"]);
    Ok(())
}

#[test]
fn the_overlay_has_the_boards_gic_and_the_domains_cores() -> Result<()> {
    let v2 = Kit::new("board = 'raspi4'", "cores = [2]")?;
    let gic = "\"arm,gic-v2\", \"arm,gic\";\n\treg = <0x0 0x8000000 0x0 0x1000>, <0x0 0x8010000 0x0 0x2000>;";
    let doorbell = "<GIC_SPI 32 IRQ_TYPE_EDGE IRQ_DEFAULT_PRIORITY>";
    v2.has("zephyr.overlay", &[gic, doorbell, "/delete-node/ cpu@1;"]);

    let v3 = Kit::new("board = 'qemu-virt'\ngic = 3", "cores = '1-3'")?;
    let redistributors = "<0x0 0x80a0000 0x0 0x60000>";
    v3.has(
        "zephyr.overlay",
        &["\"arm,gic-v3\"", redistributors, "cpu@2 {"],
    );
    v3.has("zephyr.conf", &["CONFIG_MP_MAX_NUM_CPUS=3\n"]);
    Ok(())
}

#[test]
fn a_node_of_a_new_kind_reaches_the_header_with_the_pins_that_are_not_the_domains() -> Result<()> {
    let mut domain = preview("rtos", "board = 'qemu-virt'", "cores = [2]")?;
    let mut tree = DeviceTree::from_fdt(&Fdt::new(&domain.tree)?);
    let mut node = DeviceTreeNode::new("novelty@1000")?;
    node.add_property(DeviceTreeProperty::new("reg", [0u32, 0x1000, 0, 8])?);
    node.add_property(DeviceTreeProperty::new(
        "gpio-reserved-ranges",
        [0u32, 4, 6, 30],
    )?);
    tree.root.add_child(node);
    domain.tree = tree.to_dtb();
    let macros = [
        "NOVELTY_BASE 0x1000\n",
        "NOVELTY_RESERVED_MASK 0xfffffffcf\n",
    ];
    Kit(super::files(&domain)?).has("include/bartizan_domain.h", &macros);
    Ok(())
}

#[test]
fn a_command_line_stays_one_string() -> Result<()> {
    let kit = Kit::new("board = 'qemu-virt'", r#"cmdline = 'a"; x = "\'"#)?;
    kit.has("domain.dts", &[r#"bootargs = "a\"; x = \"\\";"#]);
    Ok(())
}

#[test]
fn a_load_address_and_pins_by_name_need_no_program() -> Result<()> {
    let rest = "cores = [2]\nload_address = 0x4028_0000
        paging = { local = '256KiB', mode = 'hashed', pin = ['.text'] }";
    let kit = Kit::new("board = 'qemu-virt'", rest)?;
    kit.has("link.ld", &["ORIGIN = 0x40280000, LENGTH = 0x17f000"]);
    Ok(())
}

#[test]
fn a_domain_that_can_have_no_kit_is_refused_with_the_reason() {
    let twin = "[channel.motor_1]\nbetween = ['linux', 'rtos']";
    for (domain, rest, reason) in [
        ("linux", "", "a kit is for bare metal"),
        ("rtoss", "", "no domain called `rtoss`"),
        ("rtos", twin, "`motor-1` and `motor_1` would both define"),
    ] {
        let error = Kit::of(domain, "board = 'qemu-virt'", rest).err().unwrap();
        assert!(error.to_string().contains(reason), "{error}");
    }
}
