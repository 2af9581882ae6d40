//! A whole hypervisor for the host tests: the real mechanisms on a fake [`platform`].
//!
//! Each test has its own, since the fake hardware belongs to its thread. One core runs at a time, and
//! the test says which, unless a search has the cores [`racing`].

mod driver;
pub mod platform;
pub mod racing;
pub mod system;

use bartizan_abi::call::{self, AlarmSource, Error};
use bartizan_abi::control::{self, Refusal, Reply, Request};
use bartizan_abi::image;
use bartizan_abi::machine::RAM;
use bartizan_abi::policy::TAKE_AUDIT;
use bartizan_domain_scaler::Outcome;
use zerocopy::{FromBytes, IntoBytes};

pub use self::driver::Driver;
use self::platform::{Fake, FakeContext, FakeMemory, Step, hardware, hvc};
use self::system::*;
use crate::config::firmware::Firmware;
use crate::config::image::BootImage;
use crate::config::validate::validate;
use crate::domain::Domain;
use crate::hypercall::{self, Next};
use crate::ids::{DomainId, GuestAddr};
use crate::main_loop;
use crate::platform::features::IdRegisters;
use crate::platform::gic::Controller;
use crate::platform::{Platform, Registers};
use crate::policy::{Caller, mappings};
use crate::sched::{Core, Work};
use crate::state::{Hypervisor, Storage};
use crate::vdev::console::{Multiplexer, Source};

/// Where the helpers below put a call's buffer, in any domain that is not paged.
pub const BUFFER: u64 = RAM + 0x8000;

/// The [`system`], with every domain that has a core loaded and about to run.
pub struct Rig {
    pub hv: &'static Hypervisor<Fake>,
    cores: Vec<Core<Fake>>,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(&[], |_| {})
    }

    /// With a policy that lacks the rules which contain one of `denied`.
    pub fn denying(denied: &[&str]) -> Self {
        Self::with(denied, |_| {})
    }

    /// Likewise, and after a `change` to the domains.
    pub fn with(denied: &[&str], change: impl FnOnce(&mut Vec<image::Domain>)) -> Self {
        Self::boot(boot_image(denied, change))
    }

    /// With any system.
    pub fn boot(image: BootImage) -> Self {
        hardware(|hardware| *hardware = Default::default());
        let cores = image.system.cores as usize;
        let firmware = Firmware {
            memory: [ALL_RAM].into(),
            entropy: [7; 32].into(),
            has_smmu: true,
            has_watchdog: true,
            ..Firmware::default()
        };
        let mut memory = FakeMemory(validate(image.system, IMAGE, &firmware).unwrap());
        // It is too large for a test's own stack.
        let roomy = std::thread::Builder::new().stack_size(32 << 20);
        let storage = roomy.spawn(|| &*Box::leak(Box::new(Storage::empty())));
        let storage = storage.unwrap().join().unwrap();
        platform::note_as_own(storage);
        storage.build_domains(&image, &mut memory, false).unwrap();
        let hv = storage.build(image, firmware, memory, IdRegisters::default());
        let hv = hv.unwrap();
        for domain in hv.domains.iter() {
            mappings::follow_policy(hv.policy.caller(domain), || ());
        }

        let mut rig = Self {
            hv,
            cores: Vec::new(),
        };
        for index in 0..cores {
            hardware(|hardware| hardware.core = index);
            rig.cores.push(Core::new(hv));
            rig.turn(index);
        }
        (0..cores).for_each(|index| rig.take_interrupts(index));
        hardware(|hardware| hardware.core = 0);
        rig.forget();
        rig
    }

    /// Forgets what has been recorded, printed and signalled so far.
    pub fn forget(&self) {
        self.console();
        for domain in self.hv.domains.iter() {
            domain.signals.clear();
        }
        platform::take_events();
    }

    pub fn domain(&self, index: usize) -> &'static Domain<Fake> {
        self.hv.domains.get(id(index)).unwrap()
    }

    pub fn caller(&self, index: usize) -> Caller<'static, Fake> {
        self.hv.policy.caller(self.domain(index))
    }

    /// Makes a core the one that runs.
    pub fn core(&mut self, index: usize) -> &mut Core<Fake> {
        hardware(|hardware| hardware.core = index);
        &mut self.cores[index]
    }

    /// Has a core carry out one work item.
    pub fn turn(&mut self, core: usize) {
        let scaler = self.hv.scaler.lock();
        drop(main_loop::turn(self.core(core), scaler));
    }

    /// Has a core take a work item, and leaves it at that.
    pub fn begin(&mut self, core: usize) -> Work<Fake> {
        let scaler = self.hv.scaler.lock();
        self.core(core).begin_work(scaler).expect("it has work")
    }

    /// Ends what [`Self::begin`] began, as an eviction does.
    pub fn evict(&mut self, core: usize, work: Work<Fake>) {
        drop(self.core(core).end_work(work, Outcome::Evicted));
    }

    pub fn take_interrupts(&mut self, core: usize) {
        let this = self.core(core);
        while hardware(|hardware| !hardware.pending[core].is_empty()) {
            this.interrupt(Fake::GIC.acknowledge());
        }
    }

    /// Has the virtual core that is due on `core` take these `steps`, and then turn itself off.
    /// Returns its registers after each step that it came back from.
    pub fn run(&mut self, core: usize, steps: impl IntoIterator<Item = Step>) -> Vec<FakeContext> {
        hardware(|hardware| hardware.script = steps.into_iter().collect());
        self.turn(core);
        hardware(|hardware| hardware.entries.split_off(0).split_off(1))
    }

    /// Handles a call, and returns the registers that it leaves.
    pub fn hypercall(
        &self,
        domain: usize,
        function: u32,
        arguments: &[u64],
    ) -> (Next, FakeContext) {
        let mut context = FakeContext::default();
        let syndrome = hvc(function, arguments).prepare(&mut context);
        let next = hypercall::handle(self.hv, self.domain(domain), &mut context, syndrome);
        (next, context)
    }

    /// Handles a call that just returns.
    pub fn call(&self, domain: usize, function: u32, arguments: &[u64]) -> Result<u64, Error> {
        let (next, context) = self.hypercall(domain, function, arguments);
        assert_eq!(next, Next::Resume);
        Error::check(context.get(0))
    }

    /// Makes a control request by a call, and returns the reply's data.
    pub fn request(
        &self,
        domain: usize,
        request: Request,
        body: &[u8],
    ) -> Result<Vec<u8>, Refusal> {
        let message = [request.as_bytes(), body].concat();
        self.write(domain, BUFFER, &message);
        let length = self.call(
            domain,
            call::CONTROL,
            &[BUFFER, message.len() as u64, 0x1000],
        );
        let bytes = self.read(domain, BUFFER, length.unwrap());
        let (reply, data) = Reply::read_from_prefix(&bytes).unwrap();
        assert_eq!(reply.tag, request.tag);
        Refusal::from_code(reply.refusal).map_or(Ok(data.to_vec()), Err)
    }

    pub fn write(&self, domain: usize, address: u64, bytes: &[u8]) {
        self.domain(domain)
            .ram()
            .write(GuestAddr(address), bytes)
            .unwrap();
    }

    pub fn read(&self, domain: usize, address: u64, length: u64) -> Vec<u8> {
        let mut bytes = vec![0; length as usize];
        self.domain(domain)
            .ram()
            .read(GuestAddr(address), &mut bytes)
            .unwrap();
        bytes
    }

    /// Takes the monitor's alarms, each with its address.
    pub fn alarms(&self) -> Vec<(AlarmSource, u64)> {
        let take = || crate::introspect::take_alarm(self.caller(EYES)).ok();
        core::iter::from_fn(take)
            .map(|alarm| (alarm.source, alarm.address.0))
            .collect()
    }

    /// Takes the audit log.
    pub fn audit_lines(&self) -> Vec<String> {
        let take = || self.call(EYES, TAKE_AUDIT, &[BUFFER]).ok();
        let text = |length| String::from_utf8(self.read(EYES, BUFFER, length)).unwrap();
        core::iter::from_fn(take).map(text).collect()
    }

    /// Takes all that waits to be printed.
    pub fn console(&self) -> String {
        let source = |domain: &'static Domain<Fake>| Source {
            tx_queue: &domain.storage.tx_queue,
            name: domain.config.name(),
            tagged: !domain.is_base(),
            interactive: false,
        };
        let sources = Vec::from_iter(self.hv.domains.iter().map(source));
        let mut text = String::new();
        Multiplexer::default().flush(&sources, |byte| text.push(byte.into()));
        text.replace('\r', "")
    }

    pub fn state(&self, domain: usize) -> u32 {
        self.hv.scaler.lock().state(id(domain))
    }
}

pub fn id(index: usize) -> DomainId {
    DomainId::new(index).unwrap()
}

/// A control request about `domain` and `core`.
pub fn request(operation: u16, domain: usize, core: u32) -> Request {
    Request {
        version: control::VERSION,
        operation,
        tag: 77,
        domain: domain as u32,
        core,
        argument: 0,
    }
}
