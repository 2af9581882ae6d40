//! A domain's [control requests](bartizan_abi::control), from its port or from a call.

use bartizan_abi::control::{self, Refusal, Reply, Request, Status, operation, state};
use bartizan_domain_scaler::{Scaler, Wake};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Board;
use super::domain::Domain;
use super::runner::Runner;
use super::signals::Signal;
use super::traffic::Buffer;
use crate::access::Action;
use crate::arch::cpu;
use crate::arch::ram::Ram;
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
        let base = self.domain.id;
        let object = |action| self.object(request.domain, action);
        let core = CoreId::new(request.core as usize).ok_or(Refusal::NotLendable);
        match request.operation {
            operation::STATUS => return Ok(data(self.status(object(Action::ReadStatus)?))),
            operation::PAGING => {
                return object(Action::ReadStatus)?.paging_statistics().map(data);
            }
            operation::LEND if request.argument == control::REHEARSE => {
                let to = object(Action::Lend)?;
                let scaler = self.core.kernel.scaler.lock();
                scaler.can_lend(base, core?, self.taker(&scaler, to)?)?;
            }
            operation::LEND if request.argument != 0 => return Err(Refusal::Malformed),
            operation::LEND => {
                let to = object(Action::Lend)?;
                self.change(|scaler| scaler.lend(base, core?, self.taker(scaler, to)?))?;
                self.announce_cores(to);
            }
            operation::SWITCH => {
                let (to, core) = (object(Action::Switch)?, core?);
                let owner = self.core.kernel.scaler.lock().owner(core);
                let owner = owner.ok_or(Refusal::NotLendable)?.index() as u32;
                let from =
                    self.object(owner, Action::Reclaim)
                        .map_err(|refusal| match refusal {
                            Refusal::NotASandbox => Refusal::NotLent,
                            other => other,
                        })?;
                self.change(|scaler| scaler.switch(base, core, from.id, self.taker(scaler, to)?))?;
                [from, to]
                    .into_iter()
                    .for_each(|sandbox| self.announce_cores(sandbox));
            }
            operation::RECLAIM => {
                let from = object(Action::Reclaim)?;
                self.change(|scaler| scaler.reclaim(base, core?, from.id))?;
                self.announce_cores(from);
            }
            operation::RESTART => {
                let sandbox = object(Action::Restart)?;
                self.change(|scaler| scaler.restart(sandbox.id))?;
                sandbox.ring_monitors(self.core.kernel, B::GIC);
            }
            operation::DOWNLOAD => {
                let sandbox = object(Action::Load)?;
                sandbox
                    .store
                    .lock()
                    .receive(sandbox.config, &Ram, request.argument, body)?;
            }
            operation::INSTALL => self.install(object(Action::Load)?, request.argument, body)?,
            other => return self.policy_request(other, body),
        }
        Ok(Data::new())
    }

    /// The domain that a request names, if the caller may do `action` to it.
    fn object(&self, index: u32, action: Action) -> Result<&'static Domain, Refusal> {
        let kernel = self.core.kernel;
        let index = if index == control::CALLER {
            self.domain.id.index()
        } else {
            index as usize
        };
        let config = kernel.system().domains.get(index);
        let (id, config) = DomainId::new(index)
            .zip(config)
            .ok_or(Refusal::NoSuchDomain)?;
        match action {
            Action::ReadStatus if id == self.domain.id => return Ok(self.domain),
            Action::ReadStatus => {}
            _ if config.is_sandbox() => {}
            _ if self.domain.is_base() => return Err(Refusal::NotASandbox),
            _ => return Err(Refusal::Denied),
        }
        kernel
            .reach(B::GIC, self.domain, action, id)
            .ok_or(Refusal::Denied)
    }

    /// A sandbox that is to get a core. If that would boot it, the caller must be allowed to start it.
    fn taker(&self, scaler: &Scaler, sandbox: &Domain) -> Result<DomainId, Refusal> {
        match scaler.state(sandbox.id) {
            state::RUNNING | state::SUSPENDED => Ok(sandbox.id),
            _ => Ok(self.object(sandbox.id.index() as u32, Action::Start)?.id),
        }
    }

    fn change(
        &self,
        change: impl FnOnce(&mut Scaler) -> Result<Wake, Refusal>,
    ) -> Result<(), Refusal> {
        let wake = change(&mut self.core.kernel.scaler.lock())?;
        self.core.kernel.wake(B::GIC, wake);
        Ok(())
    }

    fn announce_cores(&self, sandbox: &Domain) {
        if sandbox.port(Port::Control).is_some() {
            sandbox.signal(B::GIC, Signal::CoresChanged);
        }
    }

    fn install(&self, sandbox: &Domain, entry: u64, segments: &[u8]) -> Result<(), Refusal> {
        // A core that is lent next waits for the store, and so loads the new program.
        let mut store = sandbox.store.lock();
        let program = store.describe(sandbox.config, entry, segments)?;
        self.change(|scaler| match scaler.cores(sandbox.id) {
            CoreSet::EMPTY => scaler.restart(sandbox.id),
            _ => Err(Refusal::NotStopped),
        })?;
        store.install(program);
        sandbox.ring_monitors(self.core.kernel, B::GIC);
        Ok(())
    }

    #[inline(never)]
    fn status(&self, domain: &Domain) -> Status {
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
        }
    }
}
