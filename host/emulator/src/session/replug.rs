//! Plugs the USB network card in again whenever the base restarts.
//!
//! A real DWC2 finds what is on its port after a reset. QEMU's reports a device only once, so the
//! second Linux would have no network.

use std::thread;

use bartizan_pack::System;

use crate::network::{Network, Nic};

/// Watches the console for the base's restarts.
#[derive(Clone)]
pub(super) struct Replug {
    network: Network,
    /// Its first byte appears nowhere else in it, so a mismatch never needs to look back.
    line: Vec<u8>,
    matched: usize,
}

impl Replug {
    pub fn new(system: &System, network: Option<&Network>) -> Option<Self> {
        Some(Self {
            network: network.filter(|network| network.nic() == Nic::Usb)?.clone(),
            line: format!("[hv] {} restarting", system.base()?.name).into_bytes(),
            matched: 0,
        })
    }

    pub fn watch(&mut self, console: &[u8]) {
        for &byte in console {
            self.matched = if byte == self.line[self.matched] {
                self.matched + 1
            } else {
                usize::from(byte == self.line[0])
            };
            if self.matched == self.line.len() {
                self.matched = 0;
                let network = self.network.clone();
                // QEMU may be waiting for the console to be read. This fails only if it has ended.
                thread::spawn(move || network.replug());
            }
        }
    }
}
