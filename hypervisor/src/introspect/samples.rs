//! A monitor's look at the control registers of the domain that it watches.
//!
//! A virtual core that is running has them in its physical core, which is kicked to take a sample.
//! The monitor never waits for that in EL2: it is told to ask again.

use core::sync::atomic::{AtomicU8, Ordering};

use bartizan_abi::call::{ControlRegisters, Error};
use bartizan_abi::image::MAX_CORES;
use bartizan_domain_scaler::State;
use zerocopy::IntoBytes;

use crate::access::may;
use crate::domain::Domain;
use crate::ids::{CoreId, CoreSet, DomainId, GuestAddr, VcpuId};
use crate::lock::Lock;
use crate::platform::{Clock, Context, LoadedGuest, Platform};
use crate::policy::Caller;
use crate::vgic::Gic;

/// The samples of every physical core.
#[derive(Default)]
pub struct Samples {
    /// A bit for each core that is to take one. It changes only under that core's lock below.
    wanted: AtomicU8,
    /// Each core's last.
    taken: [Lock<Option<Sample>>; MAX_CORES],
}

#[derive(Clone, Copy)]
struct Sample {
    of: (DomainId, VcpuId),
    at: u64,
    registers: ControlRegisters,
}

impl Samples {
    /// Samples the virtual core that the calling `core` has loaded, if that is wanted.
    #[inline(always)]
    pub fn take_if_wanted<P: Platform>(&self, core: CoreId, loaded: Option<(DomainId, VcpuId)>) {
        let own = CoreSet::only(core).0;
        if self.wanted.load(Ordering::Relaxed) & own != 0 {
            let mut last = self.taken[core.index()].lock();
            self.wanted.fetch_and(!own, Ordering::Relaxed);
            *last = loaded.map(|of| Sample {
                of,
                at: P::Cpu::ticks(),
                registers: P::Cpu::loaded_controls(),
            });
        }
    }

    /// [`WATCH_REGISTERS`](bartizan_abi::call::WATCH_REGISTERS).
    #[inline(never)]
    pub fn read<P: Platform>(
        &self,
        monitor: Caller<P>,
        vcpu: u64,
        to: GuestAddr,
        since: u64,
    ) -> Result<u64, Error> {
        let watched = monitor.object(&monitor.on_watched(may::ReadRegisters)?);
        let vcpu = VcpuId::new(vcpu as usize).ok_or(Error::Invalid)?;
        let Some(registers) = self.find(watched, vcpu, since)? else {
            return Ok(0);
        };
        monitor.domain.ram().write(to, registers.as_bytes())?;
        Ok(1)
    }

    /// `None` if `vcpu` is not on.
    fn find<P: Platform>(
        &self,
        watched: &Domain<P>,
        vcpu: VcpuId,
        since: u64,
    ) -> Result<Option<ControlRegisters>, Error> {
        let scaler = watched.scaler.lock();
        if scaler.vcpu_state(watched.id, vcpu).ok_or(Error::Invalid)? != State::On {
            return Ok(None);
        }
        let Some(core) = scaler.place(watched.id, vcpu) else {
            // No core can take it up while this one has the scaler, so its lock is free.
            let saved = watched.storage.vcpus[vcpu.index()].lock();
            return Ok(saved.as_ref().map(|saved| saved.context.controls()));
        };
        // Held while asking, so that a sample that is being taken is not asked for again.
        let last = self.taken[core.index()].lock();
        if let Some(sample) = last.filter(|last| last.of == (watched.id, vcpu) && last.at >= since)
        {
            return Ok(Some(sample.registers));
        }
        let bit = CoreSet::only(core).0;
        if self.wanted.fetch_or(bit, Ordering::Relaxed) & bit == 0 {
            P::GIC.kick(core);
        }
        Err(Error::Again)
    }
}
