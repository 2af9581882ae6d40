//! Measuring what the hypervisor loads, and the requests and calls that reach the [`log`].
//!
//! Whatever is measured is listed before it takes effect. A system may keep no log, and then nothing
//! is listed or refused. No other lock is taken while the log's is held.

mod boot_digest;
mod index;
pub mod log;
pub mod measurer;
mod question;
#[cfg(test)]
mod tests;

use bartizan_abi::call::Error;
use bartizan_abi::control::Refusal;
use bartizan_abi::image::unpadded;
use bartizan_abi::measure::{Digest, Item, name};
use zerocopy::FromBytes;

use self::log::MeasurementLog;
use crate::access::may;
use crate::config::image::BootImage;
use crate::domain::Domain;
use crate::ids::GuestAddr;
use crate::lock::Lock;
use crate::platform::Platform;
use crate::policy::Caller;

/// The log, if the system keeps one.
pub struct Measurements<P: Platform>(Option<Lock<MeasurementLog<'static, P::Ram>>>);

impl<P: Platform> Measurements<P> {
    /// Measures the boot image into a log in `memory`. `None` if the image is damaged.
    #[inline(never)]
    pub fn new(image: &BootImage, memory: P::Ram) -> Option<Self> {
        let settings = &image.system.measure;
        if settings.memory.size == 0 {
            return Some(Self(None));
        }
        let allowed = <[Digest]>::ref_from_bytes(image.file(settings.allowed)?).ok()?;
        let allowed = (settings.enforces != 0).then_some(allowed);
        let mut log = MeasurementLog::new(memory, settings.memory, allowed);
        for item in <[Item]>::ref_from_bytes(image.file(settings.items)?).ok()? {
            let bytes = image
                .file(item.file)
                .or_else(|| image.own_code(item.file))?;
            let digest = boot_digest::of::<P::Cpu>(bytes, item, P::CRYPTO_EXTENSION);
            log.record(digest, &[unpadded(&item.name).as_bytes()]);
        }
        Some(Self(Some(Lock::new(log))))
    }

    /// Lists something that the hypervisor is about to put to use, under a name in two parts.
    pub fn record(&self, digest: Digest, name: [&str; 2]) {
        if let Some(log) = &self.0 {
            log.lock().record(digest, &name.map(str::as_bytes));
        }
    }

    /// Lists a program for `sandbox`, and says whether it may be installed.
    #[inline(never)]
    pub fn admit_download(&self, sandbox: &Domain<P>, digest: Digest) -> Result<(), Refusal> {
        let Some(log) = &self.0 else {
            return Ok(());
        };
        let name = sandbox.config.name();
        let verdict = log
            .lock()
            .admit(digest, [name, name::DOWNLOAD].map(str::as_bytes));
        if verdict.is_err() && sandbox.has_output_room() {
            let digits =
                core::fmt::from_fn(|f| digest.iter().try_for_each(|b| write!(f, "{b:02x}")));
            sandbox.log(format_args!(
                "refused a program for {name}: sha256 {digits}"
            ));
        }
        verdict
    }

    /// [`EXTEND`](bartizan_abi::measure::EXTEND).
    #[inline(never)]
    pub fn extend(&self, caller: Caller<P>, argument: u64, data: &[u8]) -> Result<(), Refusal> {
        let log = self.0.as_ref().ok_or(Refusal::NotMeasured)?;
        let permit = caller.may(may::Extend).ok_or(Refusal::Denied)?;
        log.lock().extend(permit, argument, data)
    }

    /// [`READ_STATE`](bartizan_abi::measure::READ_STATE).
    #[inline(never)]
    pub fn read_state(&self, caller: Caller<P>, to: GuestAddr) -> Result<u64, Error> {
        let permit = caller.may(may::Quote).ok_or(Error::Denied)?;
        let log = self.0.as_ref().ok_or(Error::NotSupported)?;
        let state = log.lock().state(&permit);
        caller.domain.ram().put(to, state)?;
        Ok(0)
    }

    /// [`READ_LIST`](bartizan_abi::measure::READ_LIST).
    #[inline(never)]
    pub fn read_list(
        &self,
        caller: Caller<P>,
        to: GuestAddr,
        size: u64,
        offset: u64,
    ) -> Result<u64, Error> {
        let permit = caller.may(may::Quote).ok_or(Error::Denied)?;
        let log = self.0.as_ref().ok_or(Error::NotSupported)?;
        let buffer = &mut caller.domain.storage.buffer.lock().0;
        let room = buffer.len().min(size as usize);
        let bytes = log.lock().read(&permit, offset, &mut buffer[..room]);
        caller.domain.ram().write(to, bytes)?;
        Ok(bytes.len() as u64)
    }

    /// [`RETIRE`](bartizan_abi::measure::RETIRE).
    #[inline(never)]
    pub fn retire(&self, caller: Caller<P>, digest: GuestAddr) -> Result<u64, Error> {
        let permit = caller.may(may::Quote).ok_or(Error::Denied)?;
        let log = self.0.as_ref().ok_or(Error::NotSupported)?;
        let digest = caller.domain.ram().get(digest)?;
        log.lock().retire(permit, digest);
        Ok(0)
    }

    /// [`LIST_ANEW`](bartizan_abi::measure::LIST_ANEW).
    #[inline(never)]
    pub fn list_anew(&self, caller: Caller<P>, each_path: u64) -> Result<u64, Error> {
        let permit = caller.may(may::Quote).ok_or(Error::Denied)?;
        let log = self.0.as_ref().ok_or(Error::NotSupported)?;
        Ok(log.lock().list_anew(permit, each_path != 0))
    }

    /// [`ADMIT_PAYLOAD`](bartizan_abi::measure::ADMIT_PAYLOAD).
    #[inline(never)]
    pub fn admit_payload(&self, caller: Caller<P>, digest: GuestAddr) -> Result<u64, Error> {
        let permit = caller.may(may::LoadPayload).ok_or(Error::Denied)?;
        let name = [caller.object(&permit).config.name(), name::PAYLOAD_UPDATE];
        self.record(caller.domain.ram().get(digest)?, name);
        Ok(0)
    }
}
