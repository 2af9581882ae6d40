//! What the caller of a session chooses.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use bartizan_abi::identity::Identity;
use bartizan_abi::route;
use bartizan_card::contents;
use bartizan_keys::device_files::DeviceFiles;
use bartizan_parts::Sources;

use crate::network;

/// How to boot a system.
#[derive(Clone, Default)]
pub struct Options {
    /// Where the image's parts come from.
    pub sources: Sources,
    /// The QEMU to use, if not the one found or fetched.
    pub qemu: Option<PathBuf>,
    /// Further arguments for QEMU, which override the board's.
    pub qemu_arguments: Vec<OsString>,
    /// The uplink. Whether it is gated follows from the system.
    pub network: network::Options,
    /// An image to attach as a disk, which the guest can change. On a card it is the third partition.
    pub disk: Option<PathBuf>,
    /// A card's image to boot, in place of one that is made from the system.
    pub card: Option<PathBuf>,
    /// A provisioned device to boot as, in place of a throw-away one.
    pub device: Option<DeviceFiles>,
    /// Further arguments for `bartizan-proxy serve`.
    pub proxy_arguments: Vec<OsString>,
    /// Whether the proxy does without attestation.
    pub unattested: bool,
    /// Whether the proxy serves its status page and its API, on a port that it logs.
    pub admin: bool,
    /// Whether the console keeps the guest's requests for the cursor's position. Unless a terminal
    /// types on the console, its answers would go astray.
    pub keep_cursor_queries: bool,
    /// The domain to trace for a paging profile, if any.
    pub trace: Option<Trace>,
}

/// A trace for QEMU to take.
#[derive(Clone)]
pub struct Trace {
    /// The plugin that `host/tracer` builds.
    pub plugin: PathBuf,
    /// The index of an unpaged guest that has one core.
    pub domain: usize,
    /// Where the trace goes.
    pub file: PathBuf,
}

impl Options {
    /// Whether the device's identity sends it to a proxy beyond its link. A session then starts none.
    pub fn has_own_proxy(&self) -> Result<bool> {
        let Some(DeviceFiles { identity, .. }) = &self.device else {
            return Ok(false);
        };
        let identity = Identity::decode(&contents::read_identity(identity)?)?;
        Ok(identity.route.kind != route::kind::LINK)
    }
}
