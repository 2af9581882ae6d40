//! The tree that Linux gets, and the tree that the hypervisor reads its memory from.

use std::fs;

use anyhow::Context;
use bartizan_abi::image::{self, Header, Span};
use bartizan_harness::Result;
use bartizan_hypervisor::config::firmware::Firmware;
use bartizan_hypervisor::config::validate::{InvalidSystem, validate};
use bartizan_pack::{Image, System};
use bartizan_parts::Sources;
use dtoolkit::fdt::Fdt;
use dtoolkit::model::{DeviceTree, DeviceTreeNode};
use dtoolkit::{Node, Property};
use zerocopy::FromBytes;

use crate::rig::{ETHERNET, Folder, USB, change, node, overlay, vendor_tree, with};

const ETHERNET_ONLY: &str = "devices = ['ethernet']";

pub fn described(image: &Image) -> Result<image::System> {
    let (header, _) = Header::read_from_prefix(image.bytes())
        .ok()
        .context("no header")?;
    let system = image::System::read_from_prefix(&image.bytes()[header.footprint as usize..]);
    Ok(system.ok().context("no system")?.0)
}

/// Linux's tree, as it is loaded.
pub fn linux_tree(system: &mut System) -> Result<DeviceTree> {
    let image = Sources::default().pack(system)?;
    let tree = image.contents("linux").and_then(|linux| linux.tree);
    let tree = tree.context("no tree")?;
    let loads = described(&image)?.domains[0].loads;
    let load = (loads.iter()).find(|load| Span::new(load.guest, load.file.size).contains(tree));
    let load = load.context("the tree is not loaded")?;
    let bytes = &image.bytes()[(load.file.start + tree.start - load.guest) as usize..];
    Ok(DeviceTree::from_fdt(&Fdt::new(
        &bytes[..tree.size as usize],
    )?))
}

pub fn value<'a>(tree: &'a DeviceTree, path: &str, name: &str) -> Option<&'a [u8]> {
    tree.find_node(path)?.property(name)?.value_as().ok()
}

pub fn is_enabled(node: &DeviceTreeNode) -> bool {
    node.property("status")
        .is_none_or(|status| status.value() == b"okay\0")
}

/// The paths of the enabled nodes that have registers on one of the chip's buses.
pub fn enabled_devices(tree: &DeviceTree) -> Vec<String> {
    let mut paths = Vec::new();
    for bus in tree
        .root
        .children()
        .filter(|bus| bus.property("ranges").is_some())
    {
        let devices = bus.children().filter(|node| node.property("reg").is_some());
        let devices = devices.filter(|node| is_enabled(node) && bus.name() != "emulated");
        paths.extend(devices.map(|node| format!("/{}/{}", bus.name(), node.name())));
    }
    paths
}

#[test]
fn linux_sees_only_its_own_devices_cores_and_memory_in_every_vendor_tree() -> Result<()> {
    let folder = Folder::new()?;
    for (series, model) in [
        ("6.1", "4-b"),
        ("6.12", "4-b"),
        ("6.1", "cm4-io"),
        ("6.12", "400"),
    ] {
        let top = format!("device_tree = {:?}", vendor_tree(series, model)?);
        let mut system = folder.check(&top, ETHERNET_ONLY)?;
        let tree = linux_tree(&mut system)?;
        assert_eq!(enabled_devices(&tree), [USB, ETHERNET], "{series} {model}");
        assert!(!is_enabled(
            tree.find_node("/soc/firmware").context("no firmware")?
        ));

        let cpus = tree.find_node("/cpus").context("no cores")?.children();
        assert_eq!(
            cpus.filter(|cpu| cpu.name_without_address() == "cpu")
                .count(),
            2
        );
        assert_eq!(
            value(&tree, "/cpus/cpu@1", "enable-method"),
            Some(&b"psci\0"[..])
        );
        assert_eq!(value(&tree, "/cpus/cpu@1", "cpu-release-addr"), None);

        let ram = system.layout().domains[0].ram[0].host;
        let reg = [
            &ram.start.to_be_bytes()[..],
            &(ram.size as u32).to_be_bytes(),
        ]
        .concat();
        assert_eq!(value(&tree, "/memory", "reg"), Some(&reg[..]));

        // The Ethernet filter would refuse a buffer in these places, or above 4 GiB.
        let reserved = tree.memory_reservations.iter();
        assert_eq!(
            Vec::from_iter(reserved.map(|it| (it.address(), it.size()))),
            [(ram.end() - 0x1000, 0x1000), (ram.start, 0x1_0000)]
        );
        let ranges = [0, 0, 0, 0, 0xFC00_0000u32].map(u32::to_be_bytes).concat();
        assert_eq!(value(&tree, "/scb", "dma-ranges"), Some(&ranges[..]));
    }
    Ok(())
}

#[test]
fn a_device_works_without_the_pins_and_clocks_that_its_owner_lacks() -> Result<()> {
    const I2C: &str = "/soc/i2c@7e804000";
    const GPIO: &str = "/soc/gpio@7e200000";
    let folder = Folder::new()?;
    let tree = linux_tree(&mut folder.check("", "devices = ['i2c1']")?)?;
    assert_eq!(enabled_devices(&tree), [I2C]);
    assert_eq!(value(&tree, I2C, "pinctrl-0"), None);
    let handle = value(&tree, I2C, "clocks");
    let mut nodes = tree.root.children().map(|node| format!("/{}", node.name()));
    let clock = nodes.find(|path| value(&tree, path, "phandle") == handle);
    let hertz = value(&tree, &clock.context("no clock")?, "clock-frequency");
    assert_eq!(hertz, Some(&500_000_000u32.to_be_bytes()[..]));

    let keys = "devices = ['i2c1', 'gpio']\naccept.interference = ['gpio']";
    let tree = linux_tree(&mut folder.check("", keys)?)?;
    assert_eq!(enabled_devices(&tree), [GPIO, I2C]);
    assert!(value(&tree, I2C, "pinctrl-0").is_some());
    Ok(())
}

#[test]
fn an_overlay_reaches_linux_but_cannot_hand_it_a_device() -> Result<()> {
    let folder = Folder::new()?;
    let clock = with(node("rtc@68", []), "reg", 0x68u32);
    let changes = [
        ("/soc/i2c@7e804000", change([clock])),
        ("/soc/spi@7e204000", with(change([]), "status", "okay")),
    ];
    folder.put("hat.dtbo", &overlay(changes))?;
    let tree = linux_tree(&mut folder.check("overlays = ['hat.dtbo']", "devices = ['i2c1']")?)?;
    assert!(is_enabled(
        tree.find_node("/soc/i2c@7e804000/rtc@68")
            .context("no clock")?
    ));
    assert_eq!(enabled_devices(&tree), ["/soc/i2c@7e804000"]);
    Ok(())
}

#[test]
fn a_tree_or_overlay_that_cannot_serve_is_refused_by_check() -> Result<()> {
    let folder = Folder::new()?;
    let vendor = fs::read(vendor_tree("6.1", "4-b")?)?;
    let mut bare = DeviceTree::from_fdt(&Fdt::new(&vendor)?);
    bare.root.remove_child("scb");
    folder.put("pi.dtb", &vendor)?;
    folder.put("bare.dtb", &bare.to_dtb())?;
    folder.put("short.dtb", &vendor[..vendor.len() / 2])?;
    folder.put("source.dts", b"/dts-v1/;")?;
    folder.put("other.dtb", &DeviceTree::new().to_dtb())?;
    folder.put("astray.dtbo", &overlay([("/nowhere", change([]))]))?;
    for (top, reason) in [
        ("device_tree = 'missing.dtb'", "cannot read"),
        ("device_tree = 'short.dtb'", "not a compiled device tree"),
        ("overlays = ['source.dts']", "not a compiled device tree"),
        ("device_tree = 'other.dtb'", "not for a `brcm,bcm2711`"),
        ("device_tree = 'bare.dtb'", "has no `ethernet`"),
        (
            "device_tree = 'pi.dtb'\noverlays = ['pi.dtb']",
            "not an overlay",
        ),
        (
            "device_tree = 'pi.dtb'\noverlays = ['astray.dtbo']",
            "does not apply",
        ),
    ] {
        let refusal = folder.refusal(top, ETHERNET_ONLY);
        assert!(
            refusal.contains(reason) && refusal.contains("system.toml:"),
            "{refusal}"
        );
    }
    Ok(())
}

/// QEMU has one model only, so this runs the hypervisor's own checks on the host.
#[test]
fn a_system_starts_on_its_own_model_and_larger_ones_and_on_no_smaller() -> Result<()> {
    const LOW: [u32; 3] = [0, 0, 0x3B40_0000];
    const HIGH: [u32; 3] = [0, 0x4000_0000, 0xBC00_0000];
    let models: [(&str, &str, &[[u32; 3]]); 4] = [
        ("1GiB", "896MiB", &[LOW]),
        ("2GiB", "1900MiB", &[LOW, [0, 0x4000_0000, 0x4000_0000]]),
        ("4GiB", "3900MiB", &[LOW, HIGH]),
        (
            "8GiB",
            "8000MiB",
            &[LOW, HIGH, [1, 0, 1 << 31], [1, 1 << 31, 1 << 31]],
        ),
    ];
    let folder = Folder::new()?;
    for (needed, (model, memory, _)) in models.iter().enumerate() {
        let keys = format!("memory = '{memory}'\n{ETHERNET_ONLY}");
        let mut system = folder.check(&format!("memory = '{model}'"), &keys)?;
        let image = Sources::default().pack(&mut system)?;
        let described = described(&image)?;

        for (fitted, (_, _, banks)) in models.iter().enumerate() {
            let mut tree = DeviceTree::from_fdt(&Fdt::new(image.board_tree().context("no tree")?)?);
            let bank = with(node("memory@0", []), "reg", banks.concat());
            tree.root.add_child(bank);
            tree.root
                .add_child(with(node("chosen", []), "rng-seed", [1u8; 64]));
            let firmware = Firmware::read(Fdt::new(&tree.to_dtb())?);
            match validate(&described, image.span(), &firmware) {
                Ok(_) => assert!(fitted >= needed, "{model}"),
                Err(InvalidSystem::NoMemory(..)) => assert!(fitted < needed, "{model}"),
                Err(other) => panic!("{model}: {other}"),
            }
        }

        let tree = linux_tree(&mut system)?;
        let banks = value(&tree, "/memory", "reg")
            .context("no memory")?
            .as_chunks::<12>()
            .0;
        let size = |bank: &[u8; 12]| u64::from(u32::from_be_bytes(bank.as_chunks().0[2]));
        assert_eq!(
            banks.iter().map(size).sum::<u64>(),
            system.domains()[0].memory
        );
    }
    Ok(())
}
