//! The part of the gate that runs in the kernel: two eBPF programs for ports, two for tunnels, and the
//! maps that steer them.
//!
//! The kernel keeps both for as long as a filter uses them, so they outlive the proxy.

mod maps;
mod programs;

use anyhow::{Context, Result};
use bartizan_ebpf::{Kind, Program};

pub use self::maps::{Maps, PortKey, ShutState};

/// The side of a port that a filter is on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    /// Frames from the device.
    Ingress,
    /// Frames to it.
    Egress,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];
}

/// What an interface carries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Medium {
    Ethernet,
    /// IP packets with no other header.
    Tunnel,
}

/// The packet marks by which the proxy and the programs hand each other frames. No frame brings a
/// mark in from a cable, a virtual machine or another network namespace.
pub mod mark {
    /// From the proxy to the device.
    pub const TO_DEVICE: u32 = 0xB2A7_0001;
    /// From the proxy, to enter the bridge as if the device had sent it.
    pub const AS_DEVICE: u32 = 0xB2A7_0002;
    /// On its way to the device, and given to the proxy instead.
    pub const FOR_PROXY: u32 = 0xB2A7_0003;
}

/// One proxy's programs, which all its ports share.
pub struct Programs {
    pub maps: Maps,
    programs: [[Program; 2]; 2],
}

impl Programs {
    pub fn load() -> Result<Self> {
        let maps =
            Maps::new().context("the kernel gate needs CAP_BPF, CAP_NET_ADMIN and CAP_NET_RAW")?;
        let load = |medium| {
            let [ingress, egress] = Direction::BOTH
                .map(|it| Program::load(Kind::Classifier, &programs::assemble(&maps, medium, it)));
            anyhow::Ok([ingress?, egress?])
        };
        Ok(Self {
            programs: [load(Medium::Ethernet)?, load(Medium::Tunnel)?],
            maps,
        })
    }

    pub fn program(&self, medium: Medium, direction: Direction) -> &Program {
        &self.programs[medium as usize][direction as usize]
    }
}
