//! What a system file says, as plain data.
//!
//! Nothing here reads a file or decides anything. A value that `read` has built is valid: its names
//! fit the boot image's fields, and each index of a domain is in range.

mod boot_loader;
mod channel;
mod domain;
mod gpio;
mod guest;
mod hardware;
mod measurement;
mod monitor;
mod paging;
mod payload;
mod policy;
mod release;
mod series;

use bartizan_keys::trust::Trust;

pub(crate) use self::boot_loader::BootLoader;
pub use self::channel::Channel;
pub(crate) use self::domain::{
    Care, DeviceRequest, Software, Updates, base_index, monitors, relayed_by,
};
pub use self::domain::{Domain, Role, Sandbox};
pub use self::gpio::{GpioPin, SafeLevel};
pub(crate) use self::guest::{Guest, Initramfs, Kernel, Loader};
pub(crate) use self::hardware::Hardware;
pub use self::measurement::Measurement;
pub use self::monitor::{Monitor, Rights};
pub use self::paging::Paging;
pub(crate) use self::paging::{POLICIES, PRIMITIVES, Pin};
pub use self::payload::KERNEL_INTEGRITY;
pub(crate) use self::payload::{Payload, PayloadForm};
pub(crate) use self::policy::{Object, ObjectKind, PolicyChoices, Types};
pub use self::release::{Release, Root};
pub use self::series::{Flavour, Origin, Series};

/// The whole of a system file, with the contents of the files that it names.
pub(crate) struct Model {
    pub hardware: Hardware,
    /// Each `[domain.NAME]` in the order of the file, then each `[monitor.NAME]`.
    pub domains: Vec<Domain>,
    pub channels: Vec<Channel>,
    pub trust: Trust,
    pub measurement: Option<Measurement>,
    pub boot_loader: BootLoader,
    pub policy: PolicyChoices,
    pub release: Option<Release>,
}

impl Model {
    /// The base domain, if there is one.
    pub fn base(&self) -> Option<&Domain> {
        base_index(&self.domains).map(|index| &self.domains[index])
    }

    pub fn has_monitor(&self) -> bool {
        monitors(&self.domains).next().is_some()
    }
}
