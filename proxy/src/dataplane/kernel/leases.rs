//! Keeps the kernel's maps in step with the devices' leases, while their interfaces come and go.
//!
//! The maps are keyed by an interface's index, and a device by its port's name. Nothing here
//! blocks.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use zerocopy::FromZeros;

use super::ebpf::{Maps, PortKey, Programs, ShutState};
use super::guard::Binding;
use crate::config::{Exceptions, Seat};

/// The devices of one interface: the end of each one's lease, by its slot.
#[derive(Default)]
struct Interface {
    binding: Option<Binding>,
    devices: HashMap<u32, Option<Instant>>,
}

pub struct Leases {
    pub gate: Arc<Programs>,
    interfaces: HashMap<String, Interface>,
    exceptions: Arc<Exceptions>,
}

impl Leases {
    pub fn new(gate: Programs) -> Self {
        Self {
            gate: Arc::new(gate),
            interfaces: HashMap::new(),
            exceptions: Arc::default(),
        }
    }

    /// Has just these `ports` in the maps. One that was there keeps its lease.
    pub fn configure(
        &mut self,
        ports: &HashSet<Seat<'_>>,
        exceptions: &Arc<Exceptions>,
    ) -> io::Result<()> {
        let maps = &self.gate.maps;
        // A failure for one port must not leave the others as they were.
        let mut outcome = maps.replace_exceptions(&self.exceptions, exceptions);
        self.exceptions = exceptions.clone();
        for (name, interface) in &mut self.interfaces {
            let has_gone = |&slot: &u32, _: &mut _| {
                !ports.contains(&Seat {
                    interface: name,
                    slot,
                })
            };
            for (slot, _) in interface.devices.extract_if(has_gone) {
                outcome = outcome.and(interface.binding.map_or(Ok(()), |it| erase(maps, it, slot)));
            }
        }
        self.interfaces
            .retain(|_, interface| !interface.devices.is_empty());
        for port in ports {
            let interface = self
                .interfaces
                .entry(port.interface.to_owned())
                .or_default();
            if let Entry::Vacant(lease) = interface.devices.entry(port.slot) {
                lease.insert(None);
                outcome = outcome.and(
                    interface
                        .binding
                        .map_or(Ok(()), |it| enter(maps, it, port.slot, None)),
                );
            }
        }
        outcome
    }

    /// Moves each name's devices to the interface that `binding_of` now gives for it.
    pub fn rebind(&mut self, binding_of: impl Fn(&str) -> Option<Binding>) -> io::Result<()> {
        let maps = &self.gate.maps;
        let mut outcome = Ok(());
        // All leave before any arrives, since two interfaces may have swapped names.
        for (name, interface) in &self.interfaces {
            let stays = |old: &Binding| binding_of(name).is_some_and(|new| new.index == old.index);
            if let Some(old) = interface.binding.filter(|old| !stays(old)) {
                for &slot in interface.devices.keys() {
                    outcome = outcome.and(erase(maps, old, slot));
                }
            }
        }
        for (name, interface) in &mut self.interfaces {
            let old = std::mem::replace(&mut interface.binding, binding_of(name));
            if let Some(new) = interface.binding.filter(|&new| Some(new) != old) {
                for (&slot, &until) in &interface.devices {
                    outcome = outcome.and(enter(maps, new, slot, until));
                }
            }
        }
        outcome
    }

    /// Gives `port` a lease, or ends the one that it has. That is in force when this returns.
    pub fn set(&mut self, port: Seat<'_>, until: Option<Instant>) -> io::Result<()> {
        let interface = self.interfaces.get_mut(port.interface);
        if let Some(lease) = interface.and_then(|interface| interface.devices.get_mut(&port.slot)) {
            *lease = until;
        }
        self.key(port)
            .map_or(Ok(()), |key| write_lease(&self.gate.maps, &key, until))
    }

    /// Ends every lease.
    pub fn end_all(&mut self) -> io::Result<()> {
        let mut outcome = Ok(());
        for interface in self.interfaces.values_mut() {
            for (&slot, lease) in &mut interface.devices {
                if let (Some(_), Some(binding)) = (lease.take(), interface.binding) {
                    outcome = outcome.and(self.gate.maps.leases.remove(&key(binding, slot)));
                }
            }
        }
        outcome
    }

    /// Asks the kernel whether `port` has a live lease.
    pub fn is_open(&self, port: Seat<'_>) -> io::Result<bool> {
        let whole = Seat { slot: 0, ..port };
        let Some(key) = self.key(port).or_else(|| self.key(whole)) else {
            return Ok(false);
        };
        Ok(self.gate.maps.leases.get(&key)? > Some(kernel_time()?.as_nanos() as u64))
    }

    /// Has the kernel hand over the replies to the DHCP request with this ID.
    pub fn expect_dhcp(&self, port: Seat<'_>, transaction: [u8; 4]) -> io::Result<()> {
        self.key(port).map_or(Ok(()), |key| {
            self.gate.maps.transactions.insert(&key, &transaction)
        })
    }

    fn key(&self, port: Seat<'_>) -> Option<PortKey> {
        let interface = self.interfaces.get(port.interface)?;
        interface.devices.get(&port.slot)?;
        Some(key(interface.binding?, port.slot))
    }
}

fn key(binding: Binding, slot: u32) -> PortKey {
    PortKey::new(binding.index, slot)
}

fn enter(maps: &Maps, binding: Binding, slot: u32, until: Option<Instant>) -> io::Result<()> {
    let mut state = ShutState::new_zeroed();
    state.stand_in[..6].copy_from_slice(&binding.stand_in);
    let key = key(binding, slot);
    write_lease(maps, &key, until).and(maps.devices.insert(&key, &state))
}

fn erase(maps: &Maps, binding: Binding, slot: u32) -> io::Result<()> {
    let key = key(binding, slot);
    maps.leases
        .remove(&key)
        .and(maps.devices.remove(&key))
        .and(maps.transactions.remove(&key))
}

fn write_lease(maps: &Maps, key: &PortKey, until: Option<Instant>) -> io::Result<()> {
    let Some(until) = until else {
        return maps.leases.remove(key);
    };
    // The kernel's clock is read first, so a delay between the two only shortens the lease.
    let end = kernel_time()? + until.saturating_duration_since(Instant::now());
    let written = maps.leases.insert(key, &(end.as_nanos() as u64));
    // The old lease may be longer than this one.
    written.or_else(|error| maps.leases.remove(key).and(Err(error)))
}

/// The clock that the programs read.
fn kernel_time() -> io::Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_MONOTONIC)?.into())
}
