//! What the host tests share with the fuzz targets and the models: a small system and RAM. The feature
//! `testing` exports it, and no firmware has that.

use std::cell::RefCell;

use bartizan_abi::image::{Domain, MAGIC, Mapping, Span, System, VERSION, role};
use zerocopy::FromZeros;

use crate::ids::{CoreId, PhysAddr, VcpuId};
use crate::memory::PhysicalMemory;

/// The physical core with this number.
pub fn core(index: usize) -> CoreId {
    CoreId::new(index).unwrap()
}

/// The virtual core with this number.
pub fn vcpu(index: usize) -> VcpuId {
    VcpuId::new(index).unwrap()
}

/// A bank of `size` bytes at `host`, which a domain finds at `guest`.
pub fn mapping(guest: u64, host: u64, size: u64) -> Mapping {
    let host = Span::new(host, size);
    Mapping { guest, host }
}

/// A base on core 0 and its monitor on core 1, each with 1 MiB of the RAM from 16 MiB up.
pub fn watched_system() -> System {
    let mut system = System::new_zeroed();
    system.magic = MAGIC;
    system.version = VERSION;
    system.cores = 2;
    system.policy.memory = Span::new(15 << 20, 1 << 20);
    for (index, name) in [*b"base", *b"eyes"].into_iter().enumerate() {
        let start = (16 + 2 * index as u64) << 20;
        let mut domain = Domain::empty();
        domain.name[..4].copy_from_slice(&name);
        domain.cores.push(index as u8).unwrap();
        domain
            .ram
            .push(mapping(0x4000_0000, start, 1 << 20))
            .unwrap();
        domain.tables = Span::new(start + (1 << 20), 1 << 20);
        domain.role = role::BASE;
        if index == 1 {
            domain.role = role::MONITOR;
            domain.watch = 0;
            domain.relay = 0;
            domain.flags = bartizan_abi::image::flag::READS_MEMORY;
        }
        system.domains.push(domain).unwrap();
    }
    system
}

/// RAM from address 0, behind a write-back cache.
pub struct FakeMemory {
    /// What the hypervisor sees.
    pub cached: RefCell<Vec<u8>>,
    /// What a guest with its MMU off sees.
    pub coherent: RefCell<Vec<u8>>,
}

impl FakeMemory {
    /// With `size` bytes, each of which is `fill`.
    pub fn new(size: usize, fill: u8) -> Self {
        Self {
            cached: vec![fill; size].into(),
            coherent: vec![fill; size].into(),
        }
    }
}

impl PhysicalMemory for FakeMemory {
    fn read(&self, from: PhysAddr, into: &mut [u8]) {
        into.copy_from_slice(&self.cached.borrow()[from.0 as usize..][..into.len()]);
    }

    fn write(&self, to: PhysAddr, bytes: &[u8]) {
        self.cached.borrow_mut()[to.0 as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn zero(&self, pages: Span) {
        self.write(PhysAddr(pages.start), &vec![0; pages.size as usize]);
    }

    fn flush(&self, span: Span) {
        let range = span.start as usize..span.end() as usize;
        self.coherent.borrow_mut()[range.clone()].copy_from_slice(&self.cached.borrow()[range]);
    }
}
