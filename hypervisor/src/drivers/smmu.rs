//! A cache-coherent SMMUv3 that puts every stream behind one stage-2 translation.
//!
//! No DMA ever bypasses it: a transfer is translated or it is blocked. The tables never change once they
//! are in use, so its TLB is invalidated only at the start.

use core::ops::RangeInclusive;
use core::sync::atomic::{AtomicU64, Ordering};

use aarch64_cpu::asm::barrier::{OSHLD, dmb};
use tock_registers::register_bitfields;

use crate::arch::Cpu;
use crate::arch::mmio::MmioDevice;
use crate::arch::tlb::STAGE2_SHAPE;
use crate::ids::{GuestAddr, PhysAddr};
use crate::platform::{Clock, Iommu, Processor};
use crate::vgic::Intid;

const IDR0: usize = 0x00;
const IDR1: usize = 0x04;
const IDR5: usize = 0x14;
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
const EVENTQ_IRQ_CFG0: usize = 0xB0;
const EVENTQ_PROD: usize = 0x1_00A8;
const EVENTQ_CONS: usize = 0x1_00AC;
/// How far after CR0 and IRQ_CTRL their acknowledgements are.
const ACK: usize = 4;

/// How many milliseconds the SMMU gets for any one step. Linux gives it as long.
const TIMEOUT: u64 = 1000;

/// What this driver needs: an ID register, some of its bits, the values that will do, and the refusal.
#[rustfmt::skip]
const NEEDS: [(usize, u32, RangeInclusive<u32>, &str); 8] = [
    (IDR0, 0x0000_0019, 0x19..=0x19, "the SMMU has no coherent AArch64 stage 2"), // S2P, TTF, COHACC
    (IDR0, 0x0060_0000, 0..=2 << 21, "the SMMU's tables are big-endian"), // TTENDIAN
    (IDR0, 0x0300_0000, 0..=1 << 24, "the SMMU stalls at each fault"), // STALL_MODEL
    (IDR1, 0x7000_0000, 0..=0, "the SMMU's tables or queues are at fixed addresses"), // REL, PRESETs
    (IDR1, 0x001F_0000, QUEUE_BITS << 16..=!0, "the SMMU's event queue is too short"), // EVENTQS
    (IDR1, 0x03E0_0000, QUEUE_BITS << 21..=!0, "the SMMU's command queue is too short"), // CMDQS
    (IDR5, 0x0000_0007, 2..=7, "the SMMU's addresses have fewer than 40 bits"), // OAS
    (IDR5, 0x0000_0010, 1..=!0, "the SMMU has no pages of 4KiB"), // GRAN4K
];

/// There are 256 streams, which is PCI bus 0. The DMA of any other is blocked.
const STREAM_BITS: u32 = 8;
const QUEUE_BITS: u32 = 3;
/// A queue's index, with its wrap bit.
const POSITION: u32 = (2 << QUEUE_BITS) - 1;

/// Forget every configuration, forget every translation, and wait for both.
const COMMANDS: [[u64; 2]; 3] = [[0x04, 31], [0x30, 0], [0x46, 0]];

register_bitfields![u32,
    Cr0 [
        SMMUEN OFFSET(0) NUMBITS(1) [],
        EVENTQEN OFFSET(2) NUMBITS(1) [],
        CMDQEN OFFSET(3) NUMBITS(1) [],
    ],
    IrqCtrl [EVENTQ_IRQEN OFFSET(2) NUMBITS(1) []],
    Cr1 [
        QUEUES OFFSET(0) NUMBITS(6) [WriteBackInnerShared = 0b11_01_01],
        TABLES OFFSET(6) NUMBITS(6) [WriteBackInnerShared = 0b11_01_01],
    ],
    Cr2 [
        RECINVSID OFFSET(1) NUMBITS(1) [],
        PTM OFFSET(2) NUMBITS(1) [],
    ],
    Gbpa [
        ABORT OFFSET(20) NUMBITS(1) [],
        UPDATE OFFSET(31) NUMBITS(1) [],
    ]
];

register_bitfields![u64,
    Ste0 [
        V OFFSET(0) NUMBITS(1) [],
        Config OFFSET(1) NUMBITS(3) [OnlySecond = 0b110],
    ],
    Ste1 [SHCFG OFFSET(44) NUMBITS(2) [AsIncoming = 1]],
    Ste2 [
        SHAPE OFFSET(32) NUMBITS(19) [],
        S2AA64 OFFSET(51) NUMBITS(1) [],
        S2R OFFSET(58) NUMBITS(1) [],
    ],
    Event0 [StreamID OFFSET(32) NUMBITS(32) []]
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
    pub registers: MmioDevice,
    /// The edge that announces an event.
    pub event_intid: Intid,
}

impl Smmu {
    /// Translates all DMA by the tables at `root`, or blocks it all if there are none. The error says
    /// why this SMMU cannot.
    pub(crate) fn confine(&self, root: Option<PhysAddr>) -> Result<(), &'static str> {
        let smmu = self.registers;
        smmu.write(GBPA, (Gbpa::UPDATE::SET + Gbpa::ABORT::SET).value);
        wait(|| !Gbpa::UPDATE.is_set(smmu.read(GBPA)))?;
        self.set(CR0, 0)?;
        let Some(root) = root else { return Ok(()) };
        for (register, mask, values, refusal) in NEEDS {
            if !values.contains(&(smmu.read(register) & mask)) {
                return Err(refusal);
            }
        }

        let stages = Ste0::V::SET + Ste0::Config::OnlySecond;
        let stage2 = Ste2::SHAPE.val(STAGE2_SHAPE) + Ste2::S2AA64::SET + Ste2::S2R::SET;
        let stream = [
            stages.value,
            Ste1::SHCFG::AsIncoming.value,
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
        // The SMMU must find the tables and commands whole.
        Cpu::complete_writes();

        let caching = Cr1::QUEUES::WriteBackInnerShared + Cr1::TABLES::WriteBackInnerShared;
        smmu.write(CR1, caching.value);
        smmu.write(CR2, (Cr2::RECINVSID::SET + Cr2::PTM::SET).value);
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

        let queues = Cr0::CMDQEN::SET + Cr0::EVENTQEN::SET;
        self.set(CR0, queues.value)?;
        smmu.write(CMDQ_PROD, COMMANDS.len() as u32);
        wait(|| smmu.read(CMDQ_CONS) & POSITION == COMMANDS.len() as u32)?;
        // Any other value is an address that events would be announced by writing to. It has no
        // known reset value, and can change only while the interrupt is off.
        self.set(IRQ_CTRL, 0)?;
        smmu.write_sized(EVENTQ_IRQ_CFG0, 0u64);
        self.set(IRQ_CTRL, IrqCtrl::EVENTQ_IRQEN::SET.value)?;
        self.set(CR0, (queues + Cr0::SMMUEN::SET).value)
    }

    fn set(&self, register: usize, value: u32) -> Result<(), &'static str> {
        self.registers.write(register, value);
        wait(|| self.registers.read(register + ACK) == value)
    }
}

fn wait(done: impl Fn() -> bool) -> Result<(), &'static str> {
    let deadline = Cpu::now() + TIMEOUT;
    while !done() && Cpu::now() < deadline {}
    done().then_some(()).ok_or("the SMMU does not answer")
}

impl Iommu for Smmu {
    fn event_intid(&self) -> Intid {
        self.event_intid
    }

    fn take_blocked(&self) -> Option<(u32, GuestAddr)> {
        let consumed = self.registers.read(EVENTQ_CONS);
        let produced = self.registers.read(EVENTQ_PROD);
        if (produced ^ consumed) & POSITION == 0 {
            return None;
        }
        // The event was written before the index that announced it, so it must not be read ahead.
        // An atomic fence covers only the inner shareable domain, and the index is a device's
        // register. Linux's `dma_rmb` is this barrier too.
        dmb(OSHLD);
        let event = &SHARED.events[consumed as usize % SHARED.events.len()];
        let [header, _, address, _] = event.each_ref().map(|word| word.load(Ordering::Relaxed));
        // The event is read before the SMMU is told that it may overwrite it.
        Cpu::complete_writes();
        self.registers.write(EVENTQ_CONS, produced);
        Some((Event0::StreamID.read(header) as u32, GuestAddr(address)))
    }
}
