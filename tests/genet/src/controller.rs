//! The controller's registers and its two DMA engines.
//!
//! It checks nothing, as the chip does not, and where the drivers leave its behaviour open it does
//! what is worst for a filter:
//!
//! - a ring that is not in descriptor mode takes its pointer for an address in RAM;
//! - in descriptor mode, any three words at the pointer are a descriptor, and a pointer that misses
//!   its ring's end runs on through the other registers;
//! - a frame is not split at the end of its buffer, and all 16 bits above a descriptor's flags are its length;
//! - a disabled engine goes on until it [settles](Controller::settle).

use bartizan_filters::Registers;

use crate::phy::Phy;
use crate::registers::*;

/// The most bytes in a frame.
pub const LONGEST: usize = 0x1_0000;
const STATUS_BLOCK: usize = 64;
/// What the bus gives for a word that is not there.
const NOTHING: u32 = 0xDEAD_BEEF;

/// Physical memory, as the engines reach it.
pub trait Bus {
    /// Copies out.
    fn read(&mut self, address: u64, into: &mut [u8]);
    /// Copies in.
    fn write(&mut self, address: u64, bytes: &[u8]);
}

/// A GENET of version 5. A new one is all zeros in memory.
pub struct Controller {
    words: [u32; SIZE / 4],
    /// For each engine, the bits that `DMA_CTRL` has had since the engine last settled.
    lingering: [u32; 2],
    phy: Phy,
    /// A ring's place follows from its index, as U-Boot assumes, and not from its pointer.
    pub goes_by_index: bool,
    /// A ring that is enabled ignores a write to its pointer.
    pub keeps_place: bool,
    /// How many accesses nothing has answered.
    pub bus_errors: u32,
}

/// Where an engine moves its next buffer.
struct Buffer {
    address: u64,
    /// The descriptor's first word, or what stands for it.
    status: u32,
}

impl Default for Controller {
    fn default() -> Self {
        Self::new()
    }
}

impl Controller {
    /// One that has just been powered on.
    pub const fn new() -> Self {
        Self {
            words: [0; _],
            lingering: [0; 2],
            phy: Phy::new(),
            goes_by_index: false,
            keeps_place: false,
            bus_errors: 0,
        }
    }

    /// The level of each of its two interrupts.
    pub fn interrupts(&self) -> [bool; 2] {
        INTRL2.map(|at| self.get(at + CPU_STAT) & !self.get(at + CPU_MASK_STATUS) != 0)
    }

    /// Lets the engines and rings that have been disabled come to a stop.
    pub fn settle(&mut self) {
        self.lingering = [RDMA, TDMA].map(|engine| match self.get(engine + DMA_CTRL) {
            control if control & DMA_EN != 0 => control,
            _ => 0,
        });
    }

    /// The ring that frames are steered to. Of the patterns, it knows only Linux's one that matches all.
    pub fn steered_ring(&self) -> usize {
        match self.get(HFB_CTRL) & self.get(HFB_FLT_ENABLE) & 1 {
            0 => DEFAULT_RING,
            _ => self.get(RDMA + DMA_INDEX2RING) as usize & 0xF,
        }
    }

    /// Whether the MAC receives what it sends, in place of what is on the wire.
    pub fn loops_back(&self) -> bool {
        self.get(UMAC_CMD) & CMD_LCL_LOOP_EN != 0
    }

    /// Whether a frame for this ring would be dropped for want of a buffer.
    pub fn is_full(&self, index: usize) -> bool {
        let at = RDMA + ring(index);
        let filled = (self.get(at + ENGINE_INDEX)).wrapping_sub(self.get(at + DRIVER_INDEX));
        self.runs(RDMA, index) && filled & 0xFFFF >= self.get(at + RING_BUF_SIZE) >> 16
    }

    /// Takes a frame from the wire into a ring. False if it is dropped.
    pub fn receive(&mut self, bus: &mut impl Bus, index: usize, frame: &[u8]) -> bool {
        if self.get(UMAC_CMD) & CMD_RX_EN == 0 || !self.runs(RDMA, index) || self.is_full(index) {
            return false;
        }
        let has = |bit, bytes| match self.get(RBUF_CTRL) & bit {
            0 => 0,
            _ => bytes,
        };
        let status_block = has(STATUS_64B_EN, STATUS_BLOCK);
        let before = status_block + has(RBUF_ALIGN_2B, 2);
        // It is cut off only where none of the three limits would let it go on.
        let by_mac = before + (self.get(UMAC_MAX_FRAME_LEN) as usize & 0x3FFF) + 4;
        let by_ring = self.get(RDMA + ring(index) + RING_BUF_SIZE) as usize & 0xFFFF;
        let length = (before + frame.len()).min(by_mac.max(by_ring).max(0xFFF));

        let address = self.next_buffer(RDMA, index).address;
        let status = (length as u32) << 16 | DMA_SOP | DMA_EOP;
        // With no checksum in it, Linux checks the frame itself.
        let mut block = [0; STATUS_BLOCK];
        block[..4].copy_from_slice(&status.to_le_bytes());
        bus.write(address, &block[..status_block]);
        bus.write(address + before as u64, &frame[..length - before]);
        self.signal(index, IRQ_RXDMA_DONE, 16);
        true
    }

    /// Sends a ring's next frame, if it has one, and returns it in `room`.
    pub fn transmit<'a>(
        &mut self,
        bus: &mut impl Bus,
        index: usize,
        room: &'a mut [u8; LONGEST],
    ) -> Option<&'a mut [u8]> {
        /// A hostile ring may never end its frame.
        const MOST_FRAGMENTS: usize = 32;
        let at = TDMA + ring(index);
        let mut first = None;
        let mut length = 0;
        for _ in 0..MOST_FRAGMENTS {
            let is_empty = self.get(at + ENGINE_INDEX) as u16 == self.get(at + DRIVER_INDEX) as u16;
            if is_empty || self.get(UMAC_CMD) & CMD_TX_EN == 0 || !self.runs(TDMA, index) {
                break;
            }
            let Buffer { address, status } = self.next_buffer(TDMA, index);
            let end = LONGEST.min(length + (status >> 16) as usize);
            bus.read(address, &mut room[length..end]);
            length = end;
            first.get_or_insert(status);
            if status & DMA_EOP != 0 {
                break;
            }
        }
        let flags = first?;
        self.signal(index, IRQ_TXDMA_DONE, 0);
        let frame = &mut room[..length];
        if self.get(TBUF_CTRL) & STATUS_64B_EN == 0 || length < STATUS_BLOCK {
            return Some(frame);
        }
        let (block, frame) = frame.split_at_mut(STATUS_BLOCK);
        if flags & DMA_TX_DO_CSUM != 0 {
            let request = [block[48], block[49], block[50], block[51]];
            insert_checksum(frame, u32::from_le_bytes(request));
        }
        Some(frame)
    }

    fn runs(&self, engine: usize, index: usize) -> bool {
        let wanted = DMA_EN | 2 << index;
        self.lingering[usize::from(engine == TDMA)] & wanted == wanted
    }

    /// Takes a ring's next buffer, and moves the ring on.
    fn next_buffer(&mut self, engine: usize, index: usize) -> Buffer {
        let at = engine + ring(index);
        let [mut pointer, start, end] =
            [ENGINE_PTR, START_ADDR, END_ADDR].map(|register| self.get_wide(at + register));
        let sizes = self.get(at + RING_BUF_SIZE);
        let has_descriptors = self.get(engine + DMA_RING_CFG) & 1 << index != 0;
        let step = match has_descriptors {
            true => 3,
            false => u64::from(sizes & 0xFFFF),
        };
        let done = self.get(at + ENGINE_INDEX) & 0xFFFF;
        if self.goes_by_index {
            pointer = start + step * u64::from(done.checked_rem(sizes >> 16).unwrap_or(done));
        }
        let next = match pointer + step == end + 1 {
            true => start,
            false => pointer + step,
        };
        self.set(at + ENGINE_PTR, next as u32);
        self.set(at + ENGINE_PTR + 4, (next >> 32) as u32);
        self.set(at + ENGINE_INDEX, (done + 1) & 0xFFFF);

        if !has_descriptors {
            return Buffer {
                address: pointer,
                status: sizes << 16 | DMA_SOP | DMA_EOP,
            };
        }
        let [status, low, high] = [0, 1, 2].map(|word| {
            let word = self.words.get(engine / 4 + pointer as usize + word);
            word.copied().unwrap_or(NOTHING)
        });
        Buffer {
            address: wide(low, high),
            status,
        }
    }

    /// The default ring has a bit of the first interrupt, and each other ring one of the second.
    fn signal(&mut self, index: usize, default: u32, shift: usize) {
        match index {
            DEFAULT_RING => self.raise(INTRL2[0], default),
            _ => self.raise(INTRL2[1], 1 << (index + shift)),
        }
    }

    fn raise(&mut self, interrupt: usize, bits: u32) {
        self.words[(interrupt + CPU_STAT) / 4] |= bits;
    }

    fn answers(&mut self, offset: usize) -> bool {
        let answers = match offset {
            _ if UMAC.contains(&offset) => self.get(SYS_RBUF_FLUSH_CTRL) & UMAC_SW_RST == 0,
            0x1000..0x2000 | 0x3100..0x4000 | 0x5100..0x8000 | 0xE000..0xFC00 => false,
            _ => true,
        };
        self.bus_errors += u32::from(!answers);
        answers
    }

    fn get(&self, offset: usize) -> u32 {
        self.words[offset / 4]
    }

    fn get_wide(&self, offset: usize) -> u64 {
        wide(self.get(offset), self.get(offset + 4))
    }

    fn set(&mut self, offset: usize, value: u32) {
        self.words[offset / 4] = value;
    }
}

impl Registers for Controller {
    fn read(&mut self, offset: usize) -> u32 {
        if !self.answers(offset) {
            return NOTHING;
        }
        match offset {
            // Version 5 calls itself 6.
            SYS_REV_CTRL => 6 << 24,
            _ if offset == RDMA + DMA_STATUS => !self.lingering[0] & 0x3_FFFF,
            _ if offset == TDMA + DMA_STATUS => !self.lingering[1] & 0x3_FFFF,
            _ => self.get(offset),
        }
    }

    fn write(&mut self, offset: usize, value: u32) {
        if !self.answers(offset) {
            return;
        }
        // U-Boot cannot move a ring that it has left enabled.
        let is_pinned = |engine| {
            let enabled = self.get(engine + DMA_CTRL) >> 1;
            (0..=DEFAULT_RING)
                .any(|n| enabled & 1 << n != 0 && offset == engine + ring(n) + ENGINE_PTR)
        };
        if self.keeps_place && [RDMA, TDMA].into_iter().any(is_pinned) {
            return;
        }
        let block = offset & !0x3F;
        if INTRL2.contains(&block) {
            match offset - block {
                CPU_SET => self.raise(block, value),
                CPU_CLEAR => self.words[(block + CPU_STAT) / 4] &= !value,
                CPU_MASK_SET => self.words[(block + CPU_MASK_STATUS) / 4] |= value,
                CPU_MASK_CLEAR => self.words[(block + CPU_MASK_STATUS) / 4] &= !value,
                _ => {}
            }
            return;
        }
        self.set(offset, value);
        for (engine, lingering) in [RDMA, TDMA].into_iter().zip(&mut self.lingering) {
            if offset == engine + DMA_CTRL && (value | *lingering) & DMA_EN != 0 {
                *lingering |= value;
            }
        }
        if offset == UMAC_MDIO_CMD
            && let Some(result) = self.phy.transfer(value)
        {
            self.set(offset, result);
            self.raise(INTRL2[0], IRQ_MDIO_DONE);
        }
    }

    fn wait(&mut self, _: u32) {}
}

/// Addresses have 40 bits.
fn wide(low: u32, high: u32) -> u64 {
    u64::from(high & 0xFF) << 32 | u64::from(low)
}

/// Sums the frame from one offset in `request`, and stores the result at the other.
fn insert_checksum(frame: &mut [u8], request: u32) {
    const IS_UDP: u32 = 1 << 15;
    let [from, at] = [request >> 16, request].map(|offset| offset as usize & 0x7FFF);
    let pairs = frame.get(from..).unwrap_or_default().chunks(2);
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let mut sum: u32 = pairs.map(word).sum();
    while sum > 0xFFFF {
        sum = (sum >> 16) + (sum & 0xFFFF);
    }
    let checksum = match !(sum as u16) {
        0 if request & IS_UDP != 0 => 0xFFFF,
        other => other,
    };
    if let Some(field) = frame.get_mut(at..at + 2) {
        field.copy_from_slice(&checksum.to_be_bytes());
    }
}
