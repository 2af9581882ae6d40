//! Write-protecting a watched kernel's code in stage 2, and making its legitimate patches for it.

use core::sync::atomic::{AtomicU64, Ordering};

use bartizan_abi::call::{AlarmSource, Error};
use bartizan_abi::image::{Load, PAGE, Span};
use bartizan_abi::integrity::Settings;

use super::Board;
use super::domain::Domain;
use super::runner::{Flow, Runner};
use crate::access::{Permit, may};
use crate::arch::cpu;
use crate::ids::{DomainId, GuestAddr};
use crate::lock::Lock;
use crate::memory::locate;
use crate::patching::Patcher;
use crate::syndrome::{PostIndexedStore, Syndrome};
use crate::tables::Attributes;

/// The one domain whose code is protected. Its lock comes before the scaler's and any stage 2's.
static PATCHER: Lock<Option<(DomainId, Patcher<'static>)>> = Lock::new(None);

/// A domain's protected pages, for those who take no lock: the first in one half, and how many.
#[derive(Default)]
pub struct Protected(AtomicU64);

impl Protected {
    pub fn get(&self) -> Span {
        let both = self.0.load(Ordering::Acquire);
        Span::new((both >> 32) * PAGE, u64::from(both as u32) * PAGE)
    }

    fn set(&self, pages: Span) {
        (self.0).store(
            (pages.start / PAGE) << 32 | (pages.size / PAGE),
            Ordering::Release,
        );
    }
}

/// Undoes the protection of a domain whose cores have all left.
#[inline(never)]
pub fn lift(domain: &Domain) {
    let mut patching = PATCHER.lock();
    if let Some((_, patcher)) = patching.as_ref().filter(|(id, _)| *id == domain.id) {
        let lifted =
            (domain.stage2.lock()).change(patcher.pages(), Some(Attributes::GUEST_RAM), drop);
        lifted.expect("its blocks have been split");
        cpu::forget_all_mappings();
        domain.protected.set(Span::new(0, 0));
        *patching = None;
    }
}

impl<B: Board> Runner<'_, B> {
    /// [`ENFORCE`](bartizan_abi::call::ENFORCE).
    #[cold]
    #[inline(never)]
    pub fn enforce(&self, settings: Span, generation: u64) -> Result<u64, Error> {
        let permit = self.watched(may::Protect)?;
        let settings = self.as_packed(settings).and_then(Settings::parse);
        self.protect(
            permit,
            Patcher::new(settings.ok_or(Error::Invalid)?),
            generation,
        )
    }

    fn protect(
        &self,
        permit: Permit<may::Protect>,
        patcher: Patcher<'static>,
        generation: u64,
    ) -> Result<u64, Error> {
        let (watched, code) = (self.core.kernel.object(&permit), patcher.pages());
        locate(&watched.config.ram, GuestAddr(code.start), code.size)?;

        let mut patching = PATCHER.lock();
        // A reset changes the generation before it lifts the protection.
        let now = self.core.kernel.scaler.lock().generation(watched.id);
        if now != generation || now.is_multiple_of(2) {
            return Err(Error::Again);
        }
        if patching.is_some() || code.size == 0 {
            return Err(Error::Invalid);
        }
        *patching = Some((watched.id, patcher));
        watched.protected.set(code);

        // Only the blocks at the ends are split. The rest changes in nothing but its permission,
        // for which one invalidation at the end will do.
        let (mut stage2, rights) = (watched.stage2.lock(), Some(Attributes::GUEST_CODE));
        for page in [code.start, code.end() - PAGE] {
            let forget = |address| cpu::forget_mapping(watched.id, address);
            (stage2.change(Span::new(page, PAGE), rights, forget)).expect("there are spare tables");
        }
        (stage2.change(code, rights, drop)).expect("its blocks have been split");
        cpu::forget_all_mappings();
        Ok(0)
    }

    /// What the boot image loaded at `span` in this domain.
    fn as_packed(&self, span: Span) -> Option<&'static [u8]> {
        let holds = |load: &&Load| Span::new(load.guest, load.file.size).contains(span);
        let load = self.domain.config.loads.iter().find(holds)?;
        let start = load.file.start + (span.start - load.guest);
        self.core.kernel.packed.file(Span::new(start, span.size))
    }

    /// A write to protected code. The guest goes on to its next instruction, whether or not it landed.
    #[cold]
    pub fn write_code(&mut self, syndrome: Syndrome, address: GuestAddr) -> Flow {
        let (domain, pc) = (self.domain, self.registers.pc);
        // Linux 5.10 makes its patches with the loop that copies to user space.
        let described = syndrome.refused_store();
        let decode = || PostIndexedStore::decode(domain.ram().get(cpu::translate(pc)?).ok()?);
        let indexed = described.map_or_else(decode, |_| None);
        let store = described.or(indexed.map(|store| store.transfer));
        let landed = store.and_then(|store| {
            let bytes = self.registers.get(store.operand()).to_le_bytes();
            let mut patching = PATCHER.lock();
            let (_, patcher) = patching.as_mut().filter(|(id, _)| *id == domain.id)?;
            patcher.patch(domain.ram(), address, &bytes[..store.size()])
        });
        // The guest's cache maintenance comes after, as it would after its own store.
        cpu::complete_writes();
        if landed.is_none() {
            let (name, at) = (domain.config.name(), address.0);
            let report =
                format_args!("blocked a write to the code of {name}: address {at:#x}, pc {pc:#x}");
            self.accuse(AlarmSource::CodeWrite, address, report);
        }
        if let Some(PostIndexedStore { base, step, .. }) = indexed {
            let next = self.registers.get(base).wrapping_add_signed(step);
            self.registers.set(base, next);
        }
        self.registers.skip(syndrome);
        Ok(())
    }
}
