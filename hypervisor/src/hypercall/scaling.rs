//! The control requests that move cores, and restart and load domains. Each method is the
//! [operation](bartizan_abi::control::operation) of its name.
//!
//! A request changes the scaler once, under its lock, and then wakes the cores concerned. It never
//! waits for them.

use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::control::{self, Refusal, Request, Status, reset};
use bartizan_abi::image::{flag, role};
use bartizan_abi::measure::name;
use bartizan_abi::program::Manifest;
use bartizan_domain_scaler::Wake;

use crate::access::{Action, Permit, may};
use crate::domain::cores::Cores;
use crate::domain::download::program_room;
use crate::domain::{Domain, Signal};
use crate::ids::{CoreId, CoreSet, DomainId};
use crate::ipc::doorbell;
use crate::measure::Measurements;
use crate::platform::{Clock, Platform};
use crate::policy::Caller;
use crate::vdev::ports::Port;

fn core_of(request: &Request) -> Result<CoreId, Refusal> {
    CoreId::new(request.core as usize).ok_or(Refusal::NotLendable)
}

impl<P: Platform> Caller<'_, P> {
    pub(super) fn lend(self, request: &Request) -> Result<(), Refusal> {
        if !matches!(request.argument, 0 | control::REHEARSE) {
            return Err(Refusal::Malformed);
        }
        let to = self.permit(may::Lend, request.domain)?;
        let core = core_of(request)?;
        let may_start = |sandbox| self.may_do(may::Start, sandbox);
        if request.argument == control::REHEARSE {
            return self.domain.scaler.lock().rehearse(&to, core, may_start);
        }
        self.change(|cores| cores.lend(&to, core, may_start))?;
        announce_cores(self.object(&to));
        Ok(())
    }

    pub(super) fn switch(self, request: &Request) -> Result<(), Refusal> {
        let to = self.permit(may::Switch, request.domain)?;
        let core = core_of(request)?;
        // The switch is refused if the core has changed hands since.
        let owner = self.domain.scaler.lock().owner(core);
        let owner = owner.ok_or(Refusal::NotLendable)?;
        let from = match self.permit(may::Reclaim, owner.index() as u32) {
            Err(Refusal::NotASandbox) => return Err(Refusal::NotLent),
            checked => checked?,
        };
        let may_start = |sandbox| self.may_do(may::Start, sandbox);
        self.change(|cores| cores.switch(&from, &to, core, may_start))?;
        announce_cores(self.object(&from));
        announce_cores(self.object(&to));
        Ok(())
    }

    pub(super) fn reclaim(self, request: &Request) -> Result<(), Refusal> {
        let from = self.permit(may::Reclaim, request.domain)?;
        let core = core_of(request)?;
        self.change(|cores| cores.reclaim(&from, core))?;
        announce_cores(self.object(&from));
        Ok(())
    }

    pub(super) fn restart(self, request: &Request) -> Result<(), Refusal> {
        let permit = self.permit(may::Restart, request.domain)?;
        self.reset(self.object(&permit), reset::BASE, |cores| {
            cores.restart(&permit)
        })
    }

    pub(super) fn download(self, request: &Request, bytes: &[u8]) -> Result<(), Refusal> {
        let permit = self.permit(may::Load, request.domain)?;
        let sandbox = self.object(&permit);
        let mut store = sandbox.downloads.lock();
        store.receive(
            &permit,
            sandbox.config,
            &sandbox.memory,
            request.argument,
            bytes,
        )
    }

    #[inline(never)]
    pub(super) fn install(
        self,
        measurements: &Measurements<P>,
        request: &Request,
        segments: &[u8],
    ) -> Result<(), Refusal> {
        let permit = self.permit(may::Load, request.domain)?;
        let sandbox = self.object(&permit);
        let entry = request.argument;
        // A core that is lent next waits for the store, and so loads the new program.
        let mut store = sandbox.downloads.lock();
        let program = store.describe(sandbox.config, entry, segments)?;
        if self.domain.scaler.lock().cores(sandbox.id) != CoreSet::EMPTY {
            return Err(Refusal::NotStopped);
        }
        let digest = store.digest(sandbox.config, &sandbox.memory, entry, segments);
        measurements.admit_download(sandbox, digest)?;
        self.reset(sandbox, reset::BASE, |cores| cores.reload(&permit))?;
        store.install(&permit, program);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn update(
        self,
        measurements: &Measurements<P>,
        request: &Request,
        manifest: &Manifest,
    ) -> Result<(), Refusal> {
        // Only a monitor's runtime verifies signatures.
        if self.domain.config.role != role::MONITOR {
            return Err(Refusal::Denied);
        }
        let permit = self.permit(may::Load, request.domain)?;
        let restart = self
            .may_do(may::Restart, permit.object())
            .ok_or(Refusal::Denied)?;
        let domain = self.object(&permit);
        let mut store = domain.downloads.lock();
        let program = store.describe_signed(domain.config, request.argument, manifest)?;
        measurements.record(
            manifest.digest,
            [domain.config.name(), name::PROGRAM_UPDATE],
        );
        self.reset(domain, reset::UPDATE, |cores| cores.restart(&restart))?;
        store.install(&permit, program);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn status(self, request: &Request) -> Result<Status, Refusal> {
        let domain = self.object(&self.permit(may::ReadStatus, request.domain)?);
        let id = domain.id;
        let config = domain.config;
        let version = domain.downloads.lock().version(config);
        let scaler = self.domain.scaler.lock();
        Ok(Status {
            name: config.name,
            domain: id.index() as u32,
            role: config.role,
            state: scaler.state(id),
            vcpus: domain.vcpus as u32,
            vcpus_on: scaler.vcpus_on(id).0.into(),
            cores: scaler.cores(id).0.into(),
            own_cores: core::array::from_fn(|vcpu| *config.cores.get(vcpu).unwrap_or(&u8::MAX)),
            // It would tell the base just when a secret run begins.
            ticks: if config.is_scheduled() {
                0
            } else {
                scaler.ticks(id, P::Cpu::ticks())
            },
            frequency: P::Cpu::frequency(),
            boots: scaler.generation(id).div_ceil(2),
            download_max: config.downloads.store.size / 2,
            program_room: program_room(config).size,
            last_reset: domain.last_reset.load(Relaxed).into(),
            version,
        })
    }

    /// Checks `action` on the domain that a request names by `index`.
    #[inline(always)]
    pub(super) fn permit<A: Copy + Into<Action>>(
        self,
        action: A,
        index: u32,
    ) -> Result<Permit<A>, Refusal> {
        let object = self.named(index, action.into())?;
        self.may_do(action, object).ok_or(Refusal::Denied)
    }

    /// The domain that a request names. It has to be a sandbox, unless its description allows `action`.
    #[inline(always)]
    fn named(self, index: u32, action: Action) -> Result<DomainId, Refusal> {
        let index = match index {
            control::CALLER => self.domain.id.index(),
            index => index as usize,
        };
        let config = self.policy.system.domains.get(index);
        let (id, config) = DomainId::new(index)
            .zip(config)
            .ok_or(Refusal::NoSuchDomain)?;
        let is_possible = match action {
            Action::ReadStatus => true,
            Action::Restart => config.flags & flag::RESTARTABLE != 0,
            Action::Load => config.downloads.version != 0,
            _ => false,
        };
        if is_possible || config.is_sandbox() {
            Ok(id)
        } else if self.domain.is_base() {
            Err(Refusal::NotASandbox)
        } else {
            Err(Refusal::Denied)
        }
    }

    fn change(self, how: impl FnOnce(&mut Cores) -> Result<Wake, Refusal>) -> Result<(), Refusal> {
        let wake = how(&mut self.domain.scaler.lock())?;
        self.domain.scaler.wake(wake);
        Ok(())
    }

    /// Makes a change that restarts `domain`. `cause` is one of [`reset`].
    fn reset(
        self,
        domain: &'static Domain<P>,
        cause: u8,
        how: impl FnOnce(&mut Cores) -> Result<Wake, Refusal>,
    ) -> Result<(), Refusal> {
        self.change(|cores| how(cores).inspect(|_| domain.note_restart(cause)))?;
        doorbell::notify_monitors(self.policy.caller(domain));
        Ok(())
    }
}

fn announce_cores<P: Platform>(sandbox: &Domain<P>) {
    if sandbox.port(Port::Control).is_some() {
        sandbox.signal(Signal::CoresChanged);
    }
}
