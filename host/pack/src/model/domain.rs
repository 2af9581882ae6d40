//! A domain: its cores, its memory, its devices and what it runs.

use bartizan_abi::image::{Supervision, Wiring};

use super::gpio::GpioPin;
use super::guest::{Guest, Loader};
use super::monitor::Monitor;
use super::paging::Paging;
use crate::board::{BoardDevice, Risk};
use crate::source::{Located, Place};

/// What a domain is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It sees a small `virt` machine.
    Guest,
    /// It has the console and the board's usual devices, and its RAM is one to one.
    Base,
    /// It watches another domain.
    Monitor,
}

/// A `[domain.NAME]` or `[monitor.NAME]`.
pub struct Domain {
    /// Its name.
    pub name: String,
    /// What it is for.
    pub role: Role,
    /// The physical core of each of its virtual cores.
    pub cores: Vec<u8>,
    /// Its RAM, in bytes.
    pub memory: u64,
    /// The real devices that it owns.
    pub devices: Vec<&'static BoardDevice>,
    /// Its settings as a sandbox, if it has no cores.
    pub sandbox: Option<Sandbox>,
    /// Its settings, if it is paged.
    pub paging: Option<Paging>,
    /// Whether the base can attach to its console.
    pub attachable: bool,
    pub(crate) device_request: DeviceRequest,
    pub(crate) sharing: Sharing,
    /// The physical address of its RAM, if the file chooses one.
    pub(crate) address: Option<Located<u64>>,
    pub(crate) care: Care,
    pub(crate) updates: Option<Updates>,
    pub(crate) software: Software,
    /// Where the file gives its name.
    pub(crate) place: Place,
    /// Where the file gives its memory, or else its name.
    pub(crate) memory_place: Place,
}

/// The limits of a domain that runs only on cores that it is lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sandbox {
    /// How many virtual cores it has, and so the most cores that it can be lent.
    pub max_cores: u32,
    /// The most bytes in a program that is downloaded into it.
    pub max_download: u64,
}

/// What is done when a domain fails, and how much its neighbours may disturb it.
#[derive(Clone, Copy)]
pub(crate) struct Care {
    /// Whether it restarts after a failure.
    pub restarts: bool,
    /// Whether it takes a stray access as an abort of its own.
    pub aborts: bool,
    /// Whether the base can restart it, though it has cores.
    pub is_restartable: bool,
    /// Doorbells get one part in so many of a core.
    pub signal_share: u32,
    pub supervision: Supervision,
}

/// The settings of a domain that takes signed programs.
#[derive(Clone, Copy)]
pub(crate) struct Updates {
    /// That of its `kernel`.
    pub version: u64,
    pub max_download: u64,
}

pub(crate) enum Software {
    Guest(Guest),
    Monitor(Monitor),
}

/// What a domain's table says about devices. `plan` decides from this which devices it gets.
#[derive(Default)]
pub(crate) struct DeviceRequest {
    /// Without a list, the base gets the board's usual devices and any other domain gets none.
    pub devices: Option<Vec<Located<&'static BoardDevice>>>,
    /// The risks that the table acknowledges.
    pub accepted: Vec<(Risk, Located<&'static BoardDevice>)>,
    /// Its `pins`, if it has that key.
    pub pins: Option<Located<Vec<Located<GpioPin>>>>,
}

/// What `plan` has decided about a domain's pins and shared devices.
#[derive(Default)]
pub(crate) struct Sharing {
    pub wiring: Wiring,
    /// A bit for each shared device that it reaches through the board's filter.
    pub filtered: u32,
}

impl Domain {
    /// The pins that its table names, without those of its devices.
    pub fn pins(&self) -> impl Iterator<Item = GpioPin> {
        let lists = self.device_request.pins.iter();
        lists.flat_map(|list| list.iter().map(|pin| pin.value))
    }

    /// Whether it reaches `device`, which it owns, only through a filter.
    pub fn is_filtered(&self, device: &BoardDevice) -> bool {
        device.filtered || (device.shared).is_some_and(|it| self.sharing.filtered & 1 << it != 0)
    }

    /// Whether another domain holds the interrupt line of `device`, which it owns.
    pub fn is_polled(&self, device: &BoardDevice) -> bool {
        (device.shared).is_some_and(|it| self.sharing.wiring.polled & 1 << it != 0)
    }

    /// Whether it runs Linux.
    pub fn is_linux(&self) -> bool {
        self.guest().is_some_and(|guest| guest.kernel.is_linux())
    }

    /// What it gets under QEMU in place of devices that QEMU lacks.
    pub(crate) fn stand_ins(&self) -> impl Iterator<Item = &'static BoardDevice> {
        (self.devices.iter()).filter_map(|device| device.qemu.stand_in.as_deref())
    }

    /// Its devices, and their stand-ins.
    pub(crate) fn all_devices(&self) -> impl Iterator<Item = &'static BoardDevice> {
        self.devices.iter().copied().chain(self.stand_ins())
    }

    /// Whether it is a bare-metal guest with cores of its own, whose interrupts must not wait.
    pub(crate) fn is_real_time(&self) -> bool {
        self.role == Role::Guest && !self.cores.is_empty() && !self.is_linux()
    }

    /// The most bytes in a program that replaces its own, if one can.
    pub(crate) fn max_download(&self) -> Option<u64> {
        let sandbox = self.sandbox.map(|it| it.max_download);
        sandbox.or(self.updates.map(|it| it.max_download))
    }

    /// How many cores it sees.
    pub fn virtual_cores(&self) -> u32 {
        let own = self.cores.len().max(1) as u32;
        self.sandbox.map_or(own, |sandbox| sandbox.max_cores)
    }

    /// Its settings as a monitor, if it is one.
    pub fn monitor(&self) -> Option<&Monitor> {
        match &self.software {
            Software::Monitor(monitor) => Some(monitor),
            Software::Guest(_) => None,
        }
    }

    /// Whether its first program is a boot loader.
    pub fn starts_from_flash(&self) -> bool {
        self.loader().is_some()
    }

    pub(crate) fn loader(&self) -> Option<&Loader> {
        self.guest()?.loader.as_ref()
    }

    pub(crate) fn guest(&self) -> Option<&Guest> {
        match &self.software {
            Software::Guest(guest) => Some(guest),
            Software::Monitor(_) => None,
        }
    }
}

/// The index of the base domain, if there is one.
pub(crate) fn base_index(domains: &[Domain]) -> Option<usize> {
    domains.iter().position(|domain| domain.role == Role::Base)
}

/// Each monitor among `domains`, with its settings.
pub(crate) fn monitors(domains: &[Domain]) -> impl Iterator<Item = (&Domain, &Monitor)> {
    domains
        .iter()
        .filter_map(|domain| Some((domain, domain.monitor()?)))
}

/// The names of the monitors whose messages the domain at `index` carries.
pub(crate) fn relayed_by(domains: &[Domain], index: usize) -> Vec<&str> {
    let relayed = monitors(domains).filter(|(_, monitor)| monitor.relay == index);
    relayed.map(|(domain, _)| domain.name.as_str()).collect()
}
