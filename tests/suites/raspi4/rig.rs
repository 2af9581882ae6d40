//! Files and systems that the tests share.

use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use bartizan_fetch::linux::Kernel;
use bartizan_harness::{Boot, Machine, Result, binary};
use bartizan_pack::System;
use dtoolkit::ToPropertyValue;
use dtoolkit::model::{DeviceTree, DeviceTreeNode, DeviceTreeProperty};
use tempfile::TempDir;

pub const WATCHDOG: &str = "/soc/watchdog@7e100000";
pub const ETHERNET: &str = "/scb/ethernet@7d580000";
pub const USB: &str = "/soc/usb@7e980000";

pub fn boot(text: &str) -> Boot {
    Boot::new(text).board("raspi4")
}

/// The table of a domain in which the test guest runs `commands`.
pub fn guest(core: u32, commands: &str) -> Result<String> {
    let kernel = binary("bartizan-test-guests", "test-guest")?;
    Ok(format!(
        "[domain.guest]\nkernel = {kernel:?}\nmemory = '4MiB'\ncores = [{core}]\n\
         cmdline = {commands:?}\n"
    ))
}

/// One of the trees that come with a series of Debian kernels, such as `4-b`.
pub fn vendor_tree(series: &str, model: &str) -> Result<PathBuf> {
    Ok(Kernel::debian(series)?.device_tree(&format!("broadcom/bcm2711-rpi-{model}.dtb")))
}

/// Reads one of the board's registers.
pub fn register(machine: &mut Machine, address: u64) -> Result<u32> {
    let bytes = machine.read_memory(address, 4)?;
    Ok(u32::from_le_bytes(bytes.try_into().ok().context("short")?))
}

pub fn with(mut node: DeviceTreeNode, name: &str, value: impl ToPropertyValue) -> DeviceTreeNode {
    node.add_property(DeviceTreeProperty::new_unchecked(name, value));
    node
}

pub fn node(name: &str, children: impl IntoIterator<Item = DeviceTreeNode>) -> DeviceTreeNode {
    let mut node = DeviceTreeNode::new_unchecked(name);
    children.into_iter().for_each(|child| node.add_child(child));
    node
}

/// An overlay that merges each node into the one at its path.
pub fn overlay(changes: impl IntoIterator<Item = (&'static str, DeviceTreeNode)>) -> Vec<u8> {
    let mut tree = DeviceTree::new();
    for (number, (path, change)) in changes.into_iter().enumerate() {
        let fragment = node(&format!("fragment@{number}"), [change]);
        tree.root.add_child(with(fragment, "target-path", path));
    }
    tree.to_dtb()
}

/// What an overlay adds to a node.
pub fn change(children: impl IntoIterator<Item = DeviceTreeNode>) -> DeviceTreeNode {
    node("__overlay__", children)
}

/// A folder for a test's files.
pub struct Folder(pub TempDir);

impl Folder {
    pub fn new() -> Result<Self> {
        Ok(Self(TempDir::new()?))
    }

    pub fn put(&self, name: &str, bytes: &[u8]) -> Result<PathBuf> {
        let path = self.0.path().join(name);
        fs::write(&path, bytes)?;
        Ok(path)
    }

    /// The line of a system file that makes the hypervisor take QEMU for a real board, by adding
    /// the node that only the real firmware adds.
    pub fn pass_for_real(&self, watchdog: &str) -> Result<String> {
        let bytes = overlay([
            ("/", change([node("system", [])])),
            (WATCHDOG, with(change([]), "status", watchdog)),
        ]);
        Ok(format!(
            "overlays = [{:?}]\n",
            self.put("real.dtbo", &bytes)?
        ))
    }

    /// A system with `top` at its top, whose base has `keys` and a kernel that passes for Linux.
    pub fn check(&self, top: &str, keys: &str) -> Result<System> {
        let header = [0, 0, 1 << 20, 0, 0, 0, 0].map(u64::to_le_bytes).concat();
        self.put(
            "linux",
            &[&header, &b"ARM\x64\0\0\0\0Linux version 6"[..]].concat(),
        )?;
        let memory = if keys.starts_with("memory") {
            ""
        } else {
            "memory = '64MiB'"
        };
        let text = format!(
            "board = 'raspi4'\n{top}\n[domain.linux]\nrole = 'base'\nkernel = 'linux'\n\
             initramfs = false\ncores = [1, 2]\n{memory}\n{keys}"
        );
        Ok(System::parse(&text, self.0.path().join("system.toml"))?)
    }

    /// Why [`Self::check`] refuses.
    pub fn refusal(&self, top: &str, keys: &str) -> String {
        self.check(top, keys).expect_err("accepted").to_string()
    }
}
