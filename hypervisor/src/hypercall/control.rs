//! A domain's [control requests](bartizan_abi::control), from its port or from a call.

use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::control::{self, Refusal, Reply, Request, Status, operation, reset};
use bartizan_abi::measure;
use bartizan_domain_scaler::Wake;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Board;
use super::domain::Domain;
use super::runner::Runner;
use super::signals::Signal;
use super::traffic::Buffer;
use crate::access::{Action, Permit, may};
use crate::arch::cpu;
use crate::cores::Cores;
use crate::devices::ports::Port;
use crate::download::program_room;
use crate::ids::{CoreId, CoreSet, DomainId};

/// What follows a reply's header.
pub type Data = heapless::Vec<u8, 256>;

pub fn data<T: IntoBytes + Immutable>(value: T) -> Data {
    Data::from_slice(value.as_bytes()).expect("every reply fits")
}

impl<B: Board> Runner<'_, B> {
    /// Carries out the request in the first `length` bytes of `message`, puts the reply in its place,
    /// and returns the reply's length.
    pub fn control(&mut self, Buffer(message): &mut Buffer, length: usize) -> usize {
        let parsed = message
            .get(..length)
            .and_then(|bytes| Request::read_from_prefix(bytes).ok());
        let request = parsed.map(|(request, _)| request).unwrap_or_default();
        let result = parsed
            .ok_or(Refusal::Malformed)
            .and_then(|(_, data)| self.carry_out(&request, data));
        let reply = Reply {
            version: control::VERSION,
            operation: request.operation,
            tag: request.tag,
            refusal: result.as_ref().err().map_or(0, |&refusal| refusal as u64),
        };
        let (header, rest) = message.split_at_mut(size_of::<Reply>());
        header.copy_from_slice(reply.as_bytes());
        let data = result.as_deref().unwrap_or_default();
        rest[..data.len()].copy_from_slice(data);
        header.len() + data.len()
    }

    fn carry_out(&self, request: &Request, body: &[u8]) -> Result<Data, Refusal> {
        if request.version != control::VERSION {
            return Err(Refusal::Unsupported);
        }
        let (kernel, named) = (self.core.kernel, request.domain);
        let core = CoreId::new(request.core as usize).ok_or(Refusal::NotLendable);
        let may_start = |sandbox| self.may_do(may::Start, sandbox);
        match request.operation {
            operation::STATUS => {
                return Ok(data(self.status(self.permit(may::ReadStatus, named)?)));
            }
            operation::PAGING => {
                return kernel
                    .paging_statistics(self.permit(may::ReadStatus, named)?)
                    .map(data);
            }
            operation::LEND if request.argument == control::REHEARSE => {
                let to = self.permit(may::Lend, named)?;
                kernel.scaler.lock().rehearse(&to, core?, may_start)?;
            }
            operation::LEND if request.argument != 0 => return Err(Refusal::Malformed),
            operation::LEND => {
                let to = self.permit(may::Lend, named)?;
                self.change(|cores| cores.lend(&to, core?, may_start))?;
                self.announce_cores(to.object());
            }
            operation::SWITCH => {
                let (to, core) = (self.permit(may::Switch, named)?, core?);
                let owner = kernel.scaler.lock().owner(core);
                let owner = owner.ok_or(Refusal::NotLendable)?.index() as u32;
                let from = self
                    .permit(may::Reclaim, owner)
                    .map_err(|refusal| match refusal {
                        Refusal::NotASandbox => Refusal::NotLent,
                        other => other,
                    })?;
                self.change(|cores| cores.switch(&from, &to, core, may_start))?;
                self.announce_cores(from.object());
                self.announce_cores(to.object());
            }
            operation::RECLAIM => {
                let from = self.permit(may::Reclaim, named)?;
                self.change(|cores| cores.reclaim(&from, core?))?;
                self.announce_cores(from.object());
            }
            operation::RESTART => {
                let permit = self.permit(may::Restart, named)?;
                self.change(|cores| cores.restart(&permit))?;
                self.announce_reset(kernel.object(&permit));
            }
            operation::DOWNLOAD => {
                let permit = self.permit(may::Load, named)?;
                let sandbox = kernel.object(&permit);
                (sandbox.store.lock()).receive(
                    &permit,
                    sandbox.config,
                    &sandbox.memory,
                    request.argument,
                    body,
                )?;
            }
            operation::INSTALL => {
                self.install(self.permit(may::Load, named)?, request.argument, body)?
            }
            measure::EXTEND => self.extend(request.argument, body)?,
            other => return self.policy_request(other, body),
        }
        Ok(Data::new())
    }

    /// Checks `action` on the domain that a request names.
    #[inline(always)]
    fn permit<A: Copy + Into<Action>>(&self, action: A, index: u32) -> Result<Permit<A>, Refusal> {
        let object = self.named(index, action.into() == Action::ReadStatus)?;
        self.may_do(action, object).ok_or(Refusal::Denied)
    }

    /// The domain that a request names. Unless it is `only_read`, it has to be a sandbox.
    fn named(&self, index: u32, only_read: bool) -> Result<DomainId, Refusal> {
        let index = match index {
            control::CALLER => self.domain.id.index(),
            index => index as usize,
        };
        let config = self.core.kernel.system().domains.get(index);
        let (id, config) = DomainId::new(index)
            .zip(config)
            .ok_or(Refusal::NoSuchDomain)?;
        match only_read || config.is_sandbox() {
            true => Ok(id),
            false if self.domain.is_base() => Err(Refusal::NotASandbox),
            false => Err(Refusal::Denied),
        }
    }

    fn change(
        &self,
        change: impl FnOnce(&mut Cores) -> Result<Wake, Refusal>,
    ) -> Result<(), Refusal> {
        let wake = change(&mut self.core.kernel.scaler.lock())?;
        self.core.kernel.wake(B::GIC, wake);
        Ok(())
    }

    fn announce_cores(&self, sandbox: DomainId) {
        let sandbox = self.core.kernel.domain(sandbox);
        if let Some(sandbox) = sandbox.filter(|sandbox| sandbox.port(Port::Control).is_some()) {
            sandbox.signal(B::GIC, Signal::CoresChanged);
        }
    }

    #[inline(never)]
    fn install(
        &self,
        permit: Permit<may::Load>,
        entry: u64,
        segments: &[u8],
    ) -> Result<(), Refusal> {
        let sandbox = self.core.kernel.object(&permit);
        // A core that is lent next waits for the store, and so loads the new program.
        let mut store = sandbox.store.lock();
        let program = store.describe(sandbox.config, entry, segments)?;
        if self.core.kernel.scaler.lock().cores(sandbox.id) != CoreSet::EMPTY {
            return Err(Refusal::NotStopped);
        }
        let digest = store.digest(sandbox.config, &sandbox.memory, entry, segments);
        self.core.kernel.admit_download(B::GIC, sandbox, digest)?;
        self.change(|cores| cores.reload(&permit))?;
        store.install(&permit, program);
        self.announce_reset(sandbox);
        Ok(())
    }

    fn announce_reset(&self, sandbox: &Domain) {
        sandbox.last_reset.store(reset::BASE, Relaxed);
        sandbox.ring_monitors(self.core.kernel, B::GIC);
    }

    #[inline(never)]
    fn status(&self, permit: Permit<may::ReadStatus>) -> Status {
        let domain = self.core.kernel.object(&permit);
        let (id, config, scaler) = (domain.id, domain.config, self.core.kernel.scaler.lock());
        Status {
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
                scaler.ticks(id, cpu::ticks())
            },
            frequency: cpu::frequency(),
            boots: scaler.generation(id).div_ceil(2),
            download_max: config.sandbox.downloads.size / 2,
            program_room: program_room(config).size,
            last_reset: domain.last_reset.load(Relaxed).into(),
        }
    }
}
