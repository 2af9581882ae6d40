//! A monitor's look at the control registers of the domain that it watches.

use core::sync::atomic::{AtomicU8, Ordering};

use bartizan_abi::call::{ControlRegisters, Error};
use bartizan_abi::image::MAX_CORES;
use bartizan_domain_scaler::State;
use zerocopy::IntoBytes;

use super::Board;
use super::runner::Runner;
use crate::access::{Permit, may};
use crate::arch::context::Context;
use crate::arch::cpu;
use crate::ids::{CoreId, CoreSet, DomainId, GuestAddr, VcpuId};
use crate::lock::Lock;
use crate::vgic::Gic;

#[derive(Default)]
pub struct Samples {
    /// A bit for each core that is to take one.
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
    pub fn answer(&self, core: CoreId, loaded: Option<(DomainId, VcpuId)>) {
        let own = CoreSet::only(core).0;
        if self.wanted.load(Ordering::Relaxed) & own != 0 {
            let mut last = self.taken[core.index()].lock();
            self.wanted.fetch_and(!own, Ordering::Relaxed);
            *last = loaded.map(|of| Sample {
                of,
                at: cpu::ticks(),
                registers: Context::loaded_controls(),
            });
        }
    }
}

impl<B: Board> Runner<'_, B> {
    /// [`WATCH_REGISTERS`](bartizan_abi::call::WATCH_REGISTERS).
    #[inline(never)]
    pub fn watch_registers(&self, index: u64, to: GuestAddr, since: u64) -> Result<u64, Error> {
        let permit = self.watched(may::ReadRegisters)?;
        let vcpu = VcpuId::new(index as usize).ok_or(Error::Invalid)?;
        let Some(registers) = self.sample(permit, vcpu, since)? else {
            return Ok(0);
        };
        self.domain.ram().write(to, registers.as_bytes())?;
        Ok(1)
    }

    fn sample(
        &self,
        permit: Permit<may::ReadRegisters>,
        vcpu: VcpuId,
        since: u64,
    ) -> Result<Option<ControlRegisters>, Error> {
        let watched = self.core.kernel.object(&permit);
        let (samples, scaler) = (&self.core.kernel.samples, self.core.kernel.scaler.lock());
        if scaler.vcpu_state(watched.id, vcpu).ok_or(Error::Invalid)? != State::On {
            return Ok(None);
        }
        let Some(core) = scaler.place(watched.id, vcpu) else {
            // No core can take it up while this one has the scaler.
            let saved = watched.saved[vcpu.index()].lock();
            return Ok(saved.as_ref().map(|saved| saved.context.controls()));
        };
        // Held while asking, so that a sample that is being taken is not asked for again.
        let last = samples.taken[core.index()].lock();
        match last.filter(|last| last.of == (watched.id, vcpu) && last.at >= since) {
            Some(sample) => Ok(Some(sample.registers)),
            None => {
                let bit = CoreSet::only(core).0;
                if samples.wanted.fetch_or(bit, Ordering::Relaxed) & bit == 0 {
                    B::GIC.kick(core);
                }
                Err(Error::Again)
            }
        }
    }
}
