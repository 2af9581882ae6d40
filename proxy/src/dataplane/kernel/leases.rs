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
use crate::config::{BridgePort, Exceptions};

/// The devices of one interface: the end of each one's lease, by VLAN.
#[derive(Default)]
struct Interface {
    binding: Option<Binding>,
    devices: HashMap<Option<u16>, Option<Instant>>,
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
        ports: &HashSet<&BridgePort>,
        exceptions: &Arc<Exceptions>,
    ) -> io::Result<()> {
        let maps = &self.gate.maps;
        // A failure for one port must not leave the others as they were.
        let mut outcome = maps.replace_exceptions(&self.exceptions, exceptions);
        self.exceptions = exceptions.clone();
        for (name, interface) in &mut self.interfaces {
            let has_gone = |&vlan: &Option<u16>, _: &mut _| {
                !ports.contains(&BridgePort {
                    interface: name.clone(),
                    vlan,
                })
            };
            for (vlan, _) in interface.devices.extract_if(has_gone) {
                outcome = outcome.and(interface.binding.map_or(Ok(()), |it| erase(maps, it, vlan)));
            }
        }
        self.interfaces
            .retain(|_, interface| !interface.devices.is_empty());
        for port in ports {
            let interface = self.interfaces.entry(port.interface.clone()).or_default();
            if let Entry::Vacant(lease) = interface.devices.entry(port.vlan) {
                lease.insert(None);
                outcome = outcome.and(
                    interface
                        .binding
                        .map_or(Ok(()), |it| enter(maps, it, port.vlan, None)),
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
                for &vlan in interface.devices.keys() {
                    outcome = outcome.and(erase(maps, old, vlan));
                }
            }
        }
        for (name, interface) in &mut self.interfaces {
            let old = std::mem::replace(&mut interface.binding, binding_of(name));
            if let Some(new) = interface.binding.filter(|&new| Some(new) != old) {
                for (&vlan, &until) in &interface.devices {
                    outcome = outcome.and(enter(maps, new, vlan, until));
                }
            }
        }
        outcome
    }

    /// Gives `port` a lease, or ends the one that it has. That is in force when this returns.
    pub fn set(&mut self, port: &BridgePort, until: Option<Instant>) -> io::Result<()> {
        let interface = self.interfaces.get_mut(&port.interface);
        if let Some(lease) = interface.and_then(|interface| interface.devices.get_mut(&port.vlan)) {
            *lease = until;
        }
        self.key(port)
            .map_or(Ok(()), |key| write_lease(&self.gate.maps, &key, until))
    }

    /// Ends every lease.
    pub fn end_all(&mut self) -> io::Result<()> {
        let mut outcome = Ok(());
        for interface in self.interfaces.values_mut() {
            for (&vlan, lease) in &mut interface.devices {
                if let (Some(_), Some(binding)) = (lease.take(), interface.binding) {
                    outcome = outcome.and(self.gate.maps.leases.remove(&key(binding, vlan)));
                }
            }
        }
        outcome
    }

    /// Asks the kernel whether `port` has a live lease.
    pub fn is_open(&self, port: &BridgePort) -> io::Result<bool> {
        let whole = BridgePort {
            vlan: None,
            ..port.clone()
        };
        let Some(key) = self.key(port).or_else(|| self.key(&whole)) else {
            return Ok(false);
        };
        Ok(self.gate.maps.leases.get(&key)? > Some(kernel_time()?.as_nanos() as u64))
    }

    /// Has the kernel hand over the replies to the DHCP request with this ID.
    pub fn expect_dhcp(&self, port: &BridgePort, transaction: [u8; 4]) -> io::Result<()> {
        self.key(port).map_or(Ok(()), |key| {
            self.gate.maps.transactions.insert(&key, &transaction)
        })
    }

    fn key(&self, port: &BridgePort) -> Option<PortKey> {
        let interface = self.interfaces.get(&port.interface)?;
        interface.devices.get(&port.vlan)?;
        Some(key(interface.binding?, port.vlan))
    }
}

fn key(binding: Binding, vlan: Option<u16>) -> PortKey {
    PortKey::new(binding.index, vlan)
}

fn enter(
    maps: &Maps,
    binding: Binding,
    vlan: Option<u16>,
    until: Option<Instant>,
) -> io::Result<()> {
    let mut state = ShutState::new_zeroed();
    state.stand_in[..6].copy_from_slice(&binding.stand_in);
    let key = key(binding, vlan);
    write_lease(maps, &key, until).and(maps.devices.insert(&key, &state))
}

fn erase(maps: &Maps, binding: Binding, vlan: Option<u16>) -> io::Result<()> {
    let key = key(binding, vlan);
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
