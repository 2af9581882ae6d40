//! Write-protecting a watched kernel's code in stage 2, and making its legitimate patches for it.
//!
//! The protection lasts until that domain is reset, and not even its monitor can lift it. Which
//! patches are legitimate is read from the boot image, never from a domain's RAM.

use bartizan_abi::call::{AlarmSource, Error};
use bartizan_abi::image::{PAGE, Span};

use super::patching::Patcher;
use crate::access::may;
use crate::config::image::BootImage;
use crate::domain::Domain;
use crate::ids::{DomainId, GuestAddr};
use crate::ipc::doorbell;
use crate::lock::Lock;
use crate::memory::locate;
use crate::memory::tables::Attributes;
use crate::platform::syndrome::{PostIndexedStore, Syndrome};
use crate::platform::{LoadedGuest, Platform, Processor, Registers, Tlb};
use crate::policy::Caller;

/// The one domain whose code is protected, if any. The lock comes before the scaler's and any
/// stage 2's, so that protecting and lifting cannot interleave.
pub struct Enforcement(Lock<Option<(DomainId, Patcher<'static>)>>);

impl Enforcement {
    /// With no domain protected.
    pub const fn none() -> Self {
        Self(Lock::new(None))
    }

    /// [`ENFORCE`](bartizan_abi::call::ENFORCE).
    #[cold]
    #[inline(never)]
    pub fn enforce<P: Platform>(
        &self,
        monitor: Caller<P>,
        image: &BootImage,
        settings: Span,
        generation: u64,
    ) -> Result<u64, Error> {
        let watched = monitor.object(&monitor.on_watched(may::Protect)?);
        let packed = &monitor.domain.config.protection;
        let sites = image
            .file(packed.sites)
            .filter(|_| packed.settings == settings);
        let patcher = sites.and_then(|sites| Patcher::new(packed, sites));
        let patcher = patcher.ok_or(Error::Invalid)?;
        let code = packed.pages;
        locate(&watched.config.ram, GuestAddr(code.start), code.size)?;

        let mut protected = self.0.lock();
        // A reset changes the generation before it lifts the protection.
        let now = watched.generation();
        if now != generation || now.is_multiple_of(2) {
            return Err(Error::Again);
        }
        if protected.is_some() || code.size == 0 {
            return Err(Error::Invalid);
        }
        *protected = Some((watched.id, patcher));
        watched.protected.set(code);
        write_protect(watched, code);
        Ok(0)
    }

    /// Undoes the protection of a domain whose cores have all left.
    #[inline(never)]
    pub fn lift<P: Platform>(&self, domain: &Domain<P>) {
        let mut protected = self.0.lock();
        if let Some((_, patcher)) = protected.as_ref().filter(|(id, _)| *id == domain.id) {
            let writable = Some(Attributes::GUEST_RAM);
            let lifted = domain.stage2.lock().change(patcher.pages(), writable, drop);
            lifted.expect("its blocks have been split");
            // Only permissions have changed, so one invalidation at the end will do.
            P::Cpu::invalidate_all();
            domain.protected.set(Span::new(0, 0));
            *protected = None;
        }
    }

    /// Handles a write to protected code. The guest goes on to its next instruction, whether or not
    /// the write landed.
    #[cold]
    pub fn emulate_write<P: Platform>(
        &self,
        caller: Caller<P>,
        registers: &mut impl Registers,
        syndrome: Syndrome,
        address: GuestAddr,
    ) {
        let domain = caller.domain;
        let pc = registers.pc();
        let described = syndrome.refused_store();
        // Linux 5.10 makes its patches with the loop that copies to user space.
        let decode = || PostIndexedStore::decode(domain.ram().get(P::Cpu::translate(pc)?).ok()?);
        let indexed = described.map_or_else(decode, |_| None);
        let store = described.or(indexed.map(|store| store.transfer));
        let landed = store.and_then(|store| {
            let bytes = registers.get(store.operand()).to_le_bytes();
            let mut protected = self.0.lock();
            let (_, patcher) = protected.as_mut().filter(|(id, _)| *id == domain.id)?;
            patcher.patch(domain.ram(), address, &bytes[..store.size()])
        });
        // The guest's cache maintenance comes after, as it would after its own store.
        P::Cpu::complete_writes();
        if landed.is_none() {
            let name = domain.config.name();
            let at = address.0;
            domain.log(format_args!(
                "blocked a write to the code of {name}: address {at:#x}, pc {pc:#x}"
            ));
            doorbell::raise_alarm(caller, AlarmSource::CodeWrite, address, pc);
        }
        if let Some(PostIndexedStore { base, step, .. }) = indexed {
            registers.set(base, registers.get(base).wrapping_add_signed(step));
        }
        registers.skip(syndrome);
    }
}

/// Only the blocks at the ends are split, which needs break-before-make. The rest changes in nothing
/// but its permission, for which one invalidation at the end will do.
fn write_protect<P: Platform>(domain: &Domain<P>, code: Span) {
    let mut stage2 = domain.stage2.lock();
    let read_only = Some(Attributes::GUEST_CODE);
    for page in [code.start, code.end() - PAGE] {
        let invalidate = |address| P::Cpu::invalidate_page(domain.id, address);
        let split = stage2.change(Span::new(page, PAGE), read_only, invalidate);
        split.expect("there are spare tables");
    }
    let changed = stage2.change(code, read_only, drop);
    changed.expect("its blocks have been split");
    P::Cpu::invalidate_all();
}
