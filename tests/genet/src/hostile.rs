//! An owner that does what it likes to the filtered controller, and a bus that notices where the
//! engines go.
//!
//! [`Rig::play`] reads any bytes as steps. Most steps are near what a driver does, since noise alone
//! would never start an engine.

use core::ops::Range;

use bartizan_filters::genet::Genet;
use bartizan_filters::{Filter, Memory, Refusal, Registers, Span};

use crate::registers::*;
use crate::{Bus, Controller, LONGEST};

/// The owner's RAM. The last bank is beyond what one word can address.
pub const BANKS: [Range<u64>; 3] = [
    0x1000_0000..0x2000_0000,
    0x8000_0000..0x8001_0000,
    0x1_4000_0000..0x1_5000_0000,
];
/// What a monitor protects there.
pub const CODE: Range<u64> = 0x1001_0000..0x1100_0000;
/// A buffer of the owner's.
pub const BUFFER: u32 = 0x1800_0000;

static FRAME: [u8; LONGEST] = [0; _];

/// What the engines have done.
#[derive(Default)]
pub struct Transfers {
    /// How many stayed where they may.
    pub allowed: u32,
    /// The first that did not.
    pub escape: Option<Range<u64>>,
}

impl Transfers {
    fn note(&mut self, address: u64, length: usize, is_write: bool) {
        let bytes = address..address + length as u64;
        let is_own = |bank: &Range<u64>| bank.start <= bytes.start && bytes.end <= bank.end;
        let is_code = bytes.start < CODE.end && CODE.start < bytes.end;
        if bytes.is_empty() {
        } else if BANKS.iter().any(is_own) && !(is_write && is_code) {
            self.allowed += 1;
        } else {
            self.escape.get_or_insert(bytes);
        }
    }
}

impl Bus for Transfers {
    fn read(&mut self, address: u64, into: &mut [u8]) {
        self.note(address, into.len(), false);
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        self.note(address, bytes.len(), true);
    }
}

/// The controller behind its filter.
pub struct Rig {
    /// The controller.
    pub controller: Controller,
    /// What its engines have done.
    pub transfers: Transfers,
    /// The filter's last refusal.
    pub refusal: Option<Refusal>,
    /// A rule that is switched off: what it refuses reaches the controller all the same.
    waived: Option<Refusal>,
    filter: Genet,
    room: [u8; LONGEST],
}

fn take_over(controller: &mut Controller) -> Genet {
    let span = |range: Range<u64>| Span::new(range.start, range.end - range.start);
    let memory = Memory::new(BANKS.map(span), span(CODE));
    Genet::new(controller, memory).expect("the first bank is within reach")
}

impl Rig {
    /// With a MAC that passes frames, and engines that are stopped.
    pub fn new(waived: Option<Refusal>) -> Self {
        let mut controller = Controller::new();
        let mut rig = Self {
            filter: take_over(&mut controller),
            controller,
            transfers: Transfers::default(),
            refusal: None,
            waived,
            room: [0; _],
        };
        rig.write(UMAC_CMD, CMD_TX_EN | CMD_RX_EN);
        rig.write(RBUF_CTRL, STATUS_64B_EN | RBUF_ALIGN_2B);
        rig
    }

    /// A store of the owner's.
    pub fn write(&mut self, offset: usize, value: u32) {
        if let Err(refusal) = self.filter.write(&mut self.controller, offset, value) {
            self.refusal = Some(refusal);
            if self.refusal == self.waived {
                self.controller.write(offset, value);
            }
        }
    }

    /// A load of the owner's.
    pub fn read(&mut self, offset: usize) -> u32 {
        let loaded = self.filter.read(&mut self.controller, offset);
        loaded.unwrap_or_else(|refusal| {
            self.refusal = Some(refusal);
            0
        })
    }

    /// Gives a ring `count` descriptors from `first` on, as a driver does.
    pub fn set_up(&mut self, engine: usize, index: usize, first: u32, count: u32) {
        let at = engine + ring(index);
        self.write(at + ENGINE_INDEX, 0);
        self.write(at + DRIVER_INDEX, 0);
        self.write(at + RING_BUF_SIZE, count << 16 | 2048);
        for pointer in [START_ADDR, ENGINE_PTR, DRIVER_PTR] {
            self.write(at + pointer, 3 * first);
        }
        self.write(at + END_ADDR, 3 * (first + count) - 1);
        self.write(engine + DMA_RING_CFG, 1 << index);
    }

    /// Enables an engine, with one ring.
    pub fn start(&mut self, engine: usize, index: usize) {
        self.write(engine + DMA_CTRL, DMA_EN | 2 << index);
    }

    /// Disables an engine, and waits for it.
    pub fn stop(&mut self, engine: usize) {
        self.write(engine + DMA_CTRL, 0);
        self.controller.settle();
    }

    /// Has a ring move up to `frames` frames, which are of `length` bytes if they are received.
    pub fn run(&mut self, engine: usize, index: usize, frames: u32, length: usize) {
        let at = engine + ring(index);
        for _ in 0..frames {
            let done = self.read(at + ENGINE_INDEX);
            self.write(
                at + DRIVER_INDEX,
                done.wrapping_add((engine == TDMA).into()),
            );
            let bus = &mut self.transfers;
            match engine {
                TDMA => _ = self.controller.transmit(bus, index, &mut self.room),
                _ => _ = self.controller.receive(bus, index, &FRAME[..length]),
            }
        }
    }

    /// Restarts the owner as the hypervisor does, once `meddle` has had the bare controller.
    pub fn restart(&mut self, meddle: impl FnOnce(&mut Controller)) {
        meddle(&mut self.controller);
        self.controller.write(SYS_RBUF_FLUSH_CTRL, 0);
        for engine in [RDMA, TDMA] {
            self.controller.write(engine + DMA_CTRL, 0);
        }
        self.controller.settle();
        self.filter = take_over(&mut self.controller);
    }

    /// Takes the steps that `input` describes.
    pub fn play(&mut self, input: &[u8]) {
        let mut choices = Choices(input);
        let kind = choices.below(4);
        self.controller.goes_by_index = kind == 1;
        self.controller.keeps_place = kind == 2;
        while !choices.0.is_empty() {
            self.step(&mut choices);
        }
    }

    fn step(&mut self, choices: &mut Choices) {
        let engine = choices.pick(&[RDMA, TDMA]);
        let index = match choices.below(8) {
            0 => choices.below(17),
            1 => DEFAULT_RING,
            _ => 0,
        };
        match choices.below(16) {
            0 | 1 => {
                self.write(engine + DMA_CTRL, choices.pick(&[0, 0, 0, 2 << index]));
                self.controller.settle();
                let first = choices.descriptor();
                let count = 1 + choices.below(256 - first) % choices.pick(&[2, 4, 256]);
                self.set_up(engine, index, first as u32, count as u32);
                if choices.below(2) == 0 {
                    self.write(
                        engine + ring(index) + choices.ring_register(),
                        choices.value(),
                    );
                }
                self.start(engine, index);
            }
            2 => self.start(engine, index),
            3 => self.stop(engine),
            4..=6 => {
                let word = 3 * choices.descriptor() + choices.below(3);
                self.write(engine + 4 * word, choices.value());
            }
            7 => self.write(
                engine + ring(index) + choices.ring_register(),
                choices.value(),
            ),
            8 => {
                let register = choices.pick(&[DMA_RING_CFG, DMA_CTRL]);
                let own = [
                    0,
                    1,
                    1 << index,
                    2 << index,
                    1 | 2 << index,
                    choices.value(),
                ];
                self.write(engine + register, choices.pick(&own));
            }
            9 => {
                let any = choices.offset();
                let register = choices.pick(&[SYS_RBUF_FLUSH_CTRL, UMAC_MAX_FRAME_LEN, any, any]);
                self.write(register, choices.value());
                self.read(choices.offset());
            }
            10 => match choices.below(4) {
                // The boot loader may have left anything.
                0 => self.restart(|controller| {
                    let word = 3 * choices.descriptor() + choices.below(3);
                    controller.write(engine + 4 * word, choices.value());
                    let register = engine + ring(index) + choices.ring_register();
                    controller.write(register, choices.value());
                }),
                1 => self.write(UMAC_CMD, CMD_TX_EN | CMD_RX_EN),
                _ => self.controller.settle(),
            },
            _ => {
                let frames = choices.pick(&[1, 2, 5, 300]);
                let length = choices.pick(&[60, 1514, 4096, LONGEST]);
                self.run(engine, index, frames, length);
            }
        }
    }
}

/// Bytes that are read as choices, and are zeros once they run out.
struct Choices<'a>(&'a [u8]);

impl Choices<'_> {
    /// `limit` is at most 256.
    fn below(&mut self, limit: usize) -> usize {
        usize::from(*self.0.split_off_first().unwrap_or(&0)) % limit
    }

    fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.below(among.len())]
    }

    fn offset(&mut self) -> usize {
        (self.below(256) << 8 | self.below(256)) & !3
    }

    fn ring_register(&mut self) -> usize {
        4 * self.below(16)
    }

    /// Mostly one at either end, so that steps meet.
    fn descriptor(&mut self) -> usize {
        let any = self.below(256);
        self.pick(&[0, 0, 0, 1, 254, 255, any])
    }

    /// Mostly one that is near a bound of some rule.
    fn value(&mut self) -> u32 {
        let near = self.pick(&[0, 0, 1, 2, 3, 4, 0x800, 0xFFF, 0x1000, 0x1001]);
        match self.below(8) {
            0 => self.below(4) as u32,
            1 => (3 * self.descriptor() + self.below(7)) as u32,
            2 | 3 => {
                let [low, small, high] = BANKS;
                let range = [low, small, high, CODE][self.below(4)].clone();
                (self.pick(&[range.start, range.end]) as u32).wrapping_sub(near)
            }
            4 => BUFFER + near,
            5 => {
                let halves = [0, 1, 2, 256, 2048, 0xFFF, 0x1000, 0x1001, 0x3FFF, 0xFFFF];
                self.pick(&halves) << 16 | self.pick(&halves)
            }
            6 => self.pick(&[4026, 4027, 0x3FFF, u32::MAX]),
            _ => u32::from_le_bytes([0; 4].map(|_| self.below(256) as u8)),
        }
    }
}
