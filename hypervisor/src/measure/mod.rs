//! Measuring what the hypervisor loads, and the requests and calls that reach the list.

use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::call::{AlarmSource, Error};
use bartizan_abi::control::Refusal;
use bartizan_abi::image::unpadded;
use bartizan_abi::measure::{Digest, Item, name};
use sha2::{Digest as _, Sha256};
use zerocopy::FromBytes;

use super::domain::{Alarm, Domain};
use super::runner::Runner;
use super::{Board, Kernel};
use crate::Lock;
use crate::access::may;
use crate::arch::boot::Packed;
use crate::arch::ram::Ram;
use crate::devices::ports::Port;
use crate::ids::GuestAddr;
use crate::ledger::Ledger;
use crate::vgic::Gic;

/// The list, if the system keeps one. No other lock is taken while its own is held.
pub type Measurements = Option<Lock<Ledger<'static, Ram>>>;

/// Values of [`Domain::measurer`].
pub mod measurer {
    pub const AWAITED: u8 = 0;
    pub const PRESENT: u8 = 1;
    pub const LOST: u8 = 2;
}

/// Measures the boot image, which every boot of every domain is loaded from. `None` if it is damaged.
#[inline(never)]
pub fn start(packed: &Packed, memory: Ram) -> Option<Measurements> {
    let settings = &packed.system.measure;
    if settings.memory.size == 0 {
        return Some(None);
    }
    let allowed = <[Digest]>::ref_from_bytes(packed.file(settings.allowed)?).ok()?;
    let allowed = (settings.enforces != 0).then_some(allowed);
    let mut ledger = Ledger::new(memory, settings.memory, allowed);
    for item in <[Item]>::ref_from_bytes(packed.file(settings.items)?).ok()? {
        let bytes = packed
            .file(item.file)
            .or_else(|| packed.own_code(item.file))?;
        ledger.record(
            Sha256::digest(bytes).into(),
            &[unpadded(&item.name).as_bytes()],
        );
    }
    Some(Some(Lock::new(ledger)))
}

impl Kernel {
    /// Lists something that the hypervisor is about to put to use.
    pub fn record(&self, digest: Digest, name: [&str; 2]) {
        if let Some(ledger) = &self.measurements {
            ledger.lock().record(digest, &name.map(str::as_bytes));
        }
    }

    /// Lists a program for `sandbox`, and says whether it may be installed.
    #[inline(never)]
    pub fn admit_download(
        &self,
        gic: &impl Gic,
        sandbox: &Domain,
        digest: Digest,
    ) -> Result<(), Refusal> {
        let Some(ledger) = &self.measurements else {
            return Ok(());
        };
        let name = sandbox.config.name();
        let verdict = ledger
            .lock()
            .admit(digest, [name, name::DOWNLOAD].map(str::as_bytes));
        if verdict.is_err() && sandbox.outbox.lock().has_room() {
            let digits =
                core::fmt::from_fn(|f| digest.iter().try_for_each(|b| write!(f, "{b:02x}")));
            sandbox.remark(
                self,
                gic,
                format_args!("refused a program for {name}: sha256 {digits}"),
            );
        }
        verdict
    }
}

impl Domain {
    /// Tells its monitors if its measurer has been lost in this boot.
    pub fn report_lost_measurer(&self, kernel: &Kernel, gic: &impl Gic) {
        if self.measurer.load(Relaxed) == measurer::LOST {
            let address = GuestAddr(kernel.scaler.lock().generation(self.id));
            let source = AlarmSource::Measurer;
            self.raise_alarm(
                kernel,
                gic,
                Alarm {
                    source,
                    address,
                    pc: 0,
                },
            );
        }
    }
}

impl<B: Board> Runner<'_, B> {
    /// Notices the measurer's port being opened or closed. A suspend does neither.
    pub fn follow_measurer(&self) {
        let domain = self.domain;
        let Some(port) = domain.port(Port::Measurer) else {
            return;
        };
        // Locked, so that two cores see the changes in order.
        let ports = domain.ports.lock();
        match (domain.measurer.load(Relaxed), ports.is_held(port)) {
            (measurer::AWAITED, true) => domain.measurer.store(measurer::PRESENT, Relaxed),
            (measurer::PRESENT, false) => {
                domain.measurer.store(measurer::LOST, Relaxed);
                drop(ports);
                domain.report_lost_measurer(self.core.kernel, B::GIC);
            }
            _ => {}
        }
    }

    /// [`EXTEND`](bartizan_abi::measure::EXTEND).
    #[inline(never)]
    pub fn extend(&self, argument: u64, data: &[u8]) -> Result<(), Refusal> {
        let ledger = self
            .core
            .kernel
            .measurements
            .as_ref()
            .ok_or(Refusal::NotMeasured)?;
        let permit = self.may(may::Extend).ok_or(Refusal::Denied)?;
        ledger.lock().extend(permit, argument, data)
    }

    fn ledger(&self) -> Result<&'static Lock<Ledger<'static, Ram>>, Error> {
        self.core
            .kernel
            .measurements
            .as_ref()
            .ok_or(Error::NotSupported)
    }

    /// [`READ_STATE`](bartizan_abi::measure::READ_STATE).
    #[inline(never)]
    pub fn read_state(&self, to: GuestAddr) -> Result<u64, Error> {
        let permit = self.may(may::Quote).ok_or(Error::Denied)?;
        let state = self.ledger()?.lock().state(&permit);
        self.domain.ram().put(to, state)?;
        Ok(0)
    }

    /// [`READ_LIST`](bartizan_abi::measure::READ_LIST).
    #[inline(never)]
    pub fn read_list(&self, to: GuestAddr, size: u64, offset: u64) -> Result<u64, Error> {
        let (permit, buffer) = (
            self.may(may::Quote).ok_or(Error::Denied)?,
            &mut self.buffer().0,
        );
        let room = buffer.len().min(size as usize);
        let bytes = self
            .ledger()?
            .lock()
            .read(&permit, offset, &mut buffer[..room]);
        self.domain.ram().write(to, bytes)?;
        Ok(bytes.len() as u64)
    }

    /// [`ADMIT_PAYLOAD`](bartizan_abi::measure::ADMIT_PAYLOAD).
    #[inline(never)]
    pub fn admit_payload(&self, digest: GuestAddr) -> Result<u64, Error> {
        let permit = self.may(may::LoadPayload).ok_or(Error::Denied)?;
        let name = [
            self.core.kernel.object(&permit).config.name(),
            name::PAYLOAD_UPDATE,
        ];
        self.core
            .kernel
            .record(self.domain.ram().get(digest)?, name);
        Ok(0)
    }
}
