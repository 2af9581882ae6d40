//! Guests that follow a script, and a worker.

use super::*;

/// One exit of a guest's.
#[derive(Clone)]
pub enum Step {
    /// It sets its registers from `x0` up, and traps at an address.
    Trap(Syndrome, Vec<u64>, u64),
    /// It is interrupted by whatever is pending on its core.
    Interrupt,
}

impl Step {
    /// Sets the registers as a trap leaves them.
    pub fn prepare(self, context: &mut FakeContext) -> Syndrome {
        let Self::Trap(syndrome, registers, address) = self else {
            panic!("it is no trap");
        };
        context.x[..registers.len()].copy_from_slice(&registers);
        hardware(|hardware| hardware.fault_address = address);
        syndrome
    }
}

/// The syndrome of a 32-bit instruction.
pub fn syndrome(class: u64, details: u64) -> Syndrome {
    Syndrome(class << 26 | 1 << 25 | details)
}

pub fn hvc(function: u32, arguments: &[u64]) -> Step {
    let registers = [&[function.into()], arguments].concat();
    Step::Trap(syndrome(class::HVC, 0), registers, 0)
}

/// ISV, a word in `w0`, and a translation fault.
const WORD_ACCESS: u64 = 1 << 24 | 2 << 22 | 0b111;

/// `ldr w0` from an address that is not mapped.
pub fn load(address: u64) -> Step {
    Step::Trap(syndrome(class::DATA_ABORT, WORD_ACCESS), vec![], address)
}

/// `str w0`, likewise.
pub fn store(address: u64, value: u32) -> Step {
    let write = syndrome(class::DATA_ABORT, WORD_ACCESS | 1 << 6);
    Step::Trap(write, vec![value.into()], address)
}

/// `str w0` to a page that is read-only.
pub fn refused_store(address: u64, value: u32) -> Step {
    let write = syndrome(class::DATA_ABORT, WORD_ACCESS | 1 << 6 | 0b1000);
    Step::Trap(write, vec![value.into()], address)
}

#[derive(Clone, Default)]
pub struct FakeContext {
    x: [u64; 32],
    pc: u64,
    /// How many undefined instructions it has been told of.
    pub undefined: u32,
    /// The interrupts that were listed as pending when it was last entered.
    pub interrupts: heapless::Vec<u8, 4>,
    debug: u64,
}

impl Registers for FakeContext {
    fn get(&self, index: usize) -> u64 {
        self.x[index]
    }

    fn set(&mut self, index: usize, value: u64) {
        self.x[index] = value;
        self.x[31] = 0;
    }

    fn pc(&self) -> u64 {
        self.pc
    }

    fn set_pc(&mut self, pc: u64) {
        self.pc = pc;
    }

    fn skip(&mut self, syndrome: Syndrome) {
        self.pc += syndrome.length();
    }
}

impl Context for FakeContext {
    fn reset(&mut self, start: Start) {
        *self = Self::default();
        self.pc = start.entry;
        self.x[0] = start.argument;
    }

    fn load(&self, vcpu: VcpuId, _: &IdRegisters) {
        racing::set_vcpu(Some(vcpu.index()));
    }

    fn save(&mut self) {
        racing::set_vcpu(None);
    }

    /// Once it is saved, its VBAR_EL1 is its PC.
    fn controls(&self) -> ControlRegisters {
        ControlRegisters {
            vbar: self.pc,
            ..ControlRegisters::default()
        }
    }

    fn run(&mut self, lists: &ListRegisters) -> Exit {
        const CPU_OFF: u32 = 0x8400_0002;
        assert!(lists.is_filled());
        if let Some(core) = thread::number() {
            return racing::run(core, self);
        }
        let listed = (0..4).map(|slot| Fake.read_list(slot));
        self.interrupts = listed
            .filter(|entry| entry.pending)
            .map(|entry| entry.intid.0)
            .collect();
        hardware(|hardware| hardware.entries.push(self.clone()));
        match hardware(|hardware| hardware.script.pop_front()) {
            Some(Step::Interrupt) => Exit::Interrupt(Fake.acknowledge()),
            step => Exit::Trap(step.unwrap_or(hvc(CPU_OFF, &[])).prepare(self)),
        }
    }

    /// It is at EL0 while its `x30` is 1.
    fn is_privileged(&self) -> bool {
        self.x[30] != 1
    }

    fn raise(&mut self, syndrome: Syndrome, _: &IdRegisters) {
        self.undefined += u32::from(syndrome == Syndrome::UNDEFINED);
    }

    fn is_at_vector(&self) -> bool {
        false
    }

    fn use_pmu(&mut self) -> bool {
        true
    }

    fn snapshot(&self) -> bartizan_abi::supervision::Registers {
        std::array::from_fn(|index| *self.x[..31].get(index).unwrap_or(&self.pc))
    }

    fn read_debug(&mut self, _: Encoding) -> u64 {
        self.debug
    }

    fn write_debug(&mut self, _: Encoding, value: u64, _: &IdRegisters) {
        self.debug = value;
    }
}

/// It copies nothing.
#[derive(Default)]
pub struct FakeWorker(Vec<u64>);

impl Worker<FakeContext> for FakeWorker {
    fn new(_: DomainId, _: PhysAddr, arguments: [u64; 5]) -> Self {
        Self(arguments.into())
    }

    fn set_arguments(&mut self, values: &[u64]) {
        self.0 = values.into();
    }

    fn run(&mut self, _: Option<&FakeContext>, _: &ListRegisters) -> WorkerExit {
        record(Event::Worker(self.0.clone()));
        hardware(|hardware| hardware.worker_exits.pop_front()).unwrap_or(WorkerExit::Ready(INTACT))
    }
}
