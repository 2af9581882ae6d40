//! A cache-coherent SMMUv3 that puts every stream behind one stage-2 translation.

use core::sync::atomic::{AtomicU64, Ordering, fence};

use tock_registers::register_bitfields;

use crate::arch::cpu::{self, STAGE2_SHAPE};
use crate::arch::mmio::Device;
use crate::ids::{GuestAddr, PhysAddr};
use crate::vgic::Intid;

const IDR0: usize = 0x00;
const CR0: usize = 0x20;
const CR1: usize = 0x28;
const CR2: usize = 0x2C;
const GBPA: usize = 0x44;
const IRQ_CTRL: usize = 0x50;
const STRTAB_BASE: usize = 0x80;
const STRTAB_BASE_CFG: usize = 0x88;
const CMDQ_BASE: usize = 0x90;
const CMDQ_PROD: usize = 0x98;
const CMDQ_CONS: usize = 0x9C;
const EVENTQ_BASE: usize = 0xA0;
const EVENTQ_PROD: usize = 0x1_00A8;
const EVENTQ_CONS: usize = 0x1_00AC;
/// How far after CR0 and IRQ_CTRL their acknowledgements are.
const ACK: usize = 4;

/// There are 256 streams, which is PCI bus 0. The DMA of any other is blocked.
const STREAM_BITS: u32 = 8;
const QUEUE_BITS: u32 = 3;
/// A queue's index, with its wrap bit.
const POSITION: u32 = (2 << QUEUE_BITS) - 1;

/// Forget every configuration, forget every translation, and wait for both.
const COMMANDS: [[u64; 2]; 3] = [[0x04, 31], [0x30, 0], [0x46, 0]];

register_bitfields![u32,
    Features [
        STAGE2 OFFSET(0) NUMBITS(1) [],
        COHERENT OFFSET(4) NUMBITS(1) [],
    ],
    Enable [
        TRANSLATION OFFSET(0) NUMBITS(1) [],
        EVENTS OFFSET(2) NUMBITS(1) [],
        COMMANDS OFFSET(3) NUMBITS(1) [],
    ],
    Caching [
        QUEUES OFFSET(0) NUMBITS(6) [WriteBackInnerShared = 0b11_01_01],
        TABLES OFFSET(6) NUMBITS(6) [WriteBackInnerShared = 0b11_01_01],
    ],
    Options [
        REPORT_UNKNOWN_STREAMS OFFSET(1) NUMBITS(1) [],
        IGNORE_CORES_TLBI OFFSET(2) NUMBITS(1) [],
    ],
    Bypass [
        ABORT OFFSET(20) NUMBITS(1) [],
        UPDATE OFFSET(31) NUMBITS(1) [],
    ]
];

register_bitfields![u64,
    Stream0 [
        VALID OFFSET(0) NUMBITS(1) [],
        STAGES OFFSET(1) NUMBITS(3) [OnlySecond = 0b110],
    ],
    Stream1 [SHARING OFFSET(44) NUMBITS(2) [AsIncoming = 1]],
    Stream2 [
        SHAPE OFFSET(32) NUMBITS(19) [],
        AARCH64 OFFSET(51) NUMBITS(1) [],
        REPORT_FAULTS OFFSET(58) NUMBITS(1) [],
    ],
    Event0 [STREAM OFFSET(32) NUMBITS(32) []]
];

/// Each part is aligned to its own size.
#[repr(C, align(16384))]
struct Shared {
    streams: [[AtomicU64; 8]; 1 << STREAM_BITS],
    events: [[AtomicU64; 4]; 1 << QUEUE_BITS],
    commands: [[AtomicU64; 2]; 1 << QUEUE_BITS],
}

static SHARED: Shared = Shared {
    streams: [const { [const { AtomicU64::new(0) }; _] }; _],
    events: [const { [const { AtomicU64::new(0) }; _] }; _],
    commands: [const { [const { AtomicU64::new(0) }; _] }; _],
};

fn store(to: &[AtomicU64], words: &[u64]) {
    to.iter()
        .zip(words)
        .for_each(|(to, &word)| to.store(word, Ordering::Relaxed));
}

/// Where a board's SMMU is.
#[derive(Clone, Copy)]
pub struct Smmu {
    /// Both pages of its registers.
    pub registers: Device,
    /// The edge that announces an event.
    pub event_intid: Intid,
}

impl Smmu {
    /// Translates all DMA by the tables at `root`, or blocks it all if there are none. False if this
    /// SMMU cannot.
    #[must_use]
    pub fn confine(&self, root: Option<PhysAddr>) -> bool {
        let smmu = self.registers;
        smmu.write(GBPA, (Bypass::UPDATE::SET + Bypass::ABORT::SET).value);
        while Bypass::UPDATE.is_set(smmu.read(GBPA)) {}
        self.set(CR0, 0);
        let Some(root) = root else { return true };
        if !(Features::STAGE2::SET + Features::COHERENT::SET).matches_all(smmu.read(IDR0)) {
            return false;
        }

        let stages = Stream0::VALID::SET + Stream0::STAGES::OnlySecond;
        let stage2 =
            Stream2::SHAPE.val(STAGE2_SHAPE) + Stream2::AARCH64::SET + Stream2::REPORT_FAULTS::SET;
        let stream = [
            stages.value,
            Stream1::SHARING::AsIncoming.value,
            stage2.value,
            root.0,
        ];
        SHARED
            .streams
            .iter()
            .for_each(|entry| store(entry, &stream));
        SHARED
            .commands
            .iter()
            .zip(COMMANDS)
            .for_each(|(entry, words)| store(entry, &words));
        cpu::complete_writes();

        let caching = Caching::QUEUES::WriteBackInnerShared + Caching::TABLES::WriteBackInnerShared;
        smmu.write(CR1, caching.value);
        smmu.write(
            CR2,
            (Options::REPORT_UNKNOWN_STREAMS::SET + Options::IGNORE_CORES_TLBI::SET).value,
        );
        smmu.write_sized(STRTAB_BASE, SHARED.streams.as_ptr() as u64);
        smmu.write(STRTAB_BASE_CFG, STREAM_BITS);
        smmu.write_sized(
            CMDQ_BASE,
            SHARED.commands.as_ptr() as u64 | u64::from(QUEUE_BITS),
        );
        smmu.write_sized(
            EVENTQ_BASE,
            SHARED.events.as_ptr() as u64 | u64::from(QUEUE_BITS),
        );
        for index in [CMDQ_PROD, CMDQ_CONS, EVENTQ_PROD, EVENTQ_CONS] {
            smmu.write(index, 0);
        }

        let queues = Enable::COMMANDS::SET + Enable::EVENTS::SET;
        self.set(CR0, queues.value);
        smmu.write(CMDQ_PROD, COMMANDS.len() as u32);
        while smmu.read(CMDQ_CONS) & POSITION != COMMANDS.len() as u32 {}
        self.set(IRQ_CTRL, Enable::EVENTS::SET.value);
        self.set(CR0, (queues + Enable::TRANSLATION::SET).value);
        true
    }

    /// Empties the event queue, and returns the stream and address of its oldest blocked transfer.
    /// Only an event in an empty queue interrupts, so ask again until there is none.
    pub fn take_blocked(&self) -> Option<(u32, GuestAddr)> {
        let consumed = self.registers.read(EVENTQ_CONS);
        let produced = self.registers.read(EVENTQ_PROD);
        if (produced ^ consumed) & POSITION == 0 {
            return None;
        }
        fence(Ordering::Acquire);
        let event = &SHARED.events[consumed as usize % SHARED.events.len()];
        let [header, _, address, _] = event.each_ref().map(|word| word.load(Ordering::Relaxed));
        cpu::complete_writes();
        self.registers.write(EVENTQ_CONS, produced);
        Some((Event0::STREAM.read(header) as u32, GuestAddr(address)))
    }

    fn set(&self, register: usize, value: u32) {
        self.registers.write(register, value);
        while self.registers.read(register + ACK) != value {}
    }
}
