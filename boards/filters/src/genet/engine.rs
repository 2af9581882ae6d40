//! Keeps one DMA engine's rings among its descriptors.
//!
//! An engine takes the three words at a ring's pointer for a descriptor, wherever that points. In a
//! ring's other mode it takes the pointer itself for an address. So an engine starts only if each of
//! its enabled rings is a run of whole descriptors, and those cannot change until it has stopped.
//!
//! The rules go by what was written, and never by what a ring's register reads back.

use super::map::{
    DESCRIPTOR_WORDS, DESCRIPTORS, DMA_CTRL, DMA_RING_CFG, DMA_STATUS, FIRST_RING, RING_STRIDE,
    RINGS, ring,
};
use super::{REACH, rule};
use crate::{Refusal, Registers};

const DMA_EN: u32 = 1;
const DMA_DISABLED: u32 = 1;
const ALL_RINGS: u32 = (1 << RINGS) - 1;
/// The bits of `DMA_CTRL` that have a known use.
pub(super) const CONTROL_BITS: u32 = ALL_RINGS << 1 | DMA_EN;

/// What is known of one ring, in descriptors.
#[derive(Clone, Copy, Default)]
struct Ring {
    first: u8,
    last: u8,
    count: u16,
    /// The least and the most that the engine's pointer can be.
    engine: (u8, u8),
    /// Likewise the driver's, which the engine moves on as the driver's index does.
    driver: (u8, u8),
}

impl Ring {
    fn holds(&self, (least, most): (u8, u8)) -> bool {
        self.first <= least && most <= self.last
    }

    /// The engine may find its place from a pointer, or from an index and the count, so they must agree.
    fn check(&self) -> Result<(), Refusal> {
        if !self.holds(self.engine) || !self.holds(self.driver) {
            return Err(rule::POINTER_OUTSIDE_RING);
        }
        if self.count != u16::from(self.last - self.first) + 1 {
            return Err(rule::RING_COUNT);
        }
        Ok(())
    }
}

/// One engine.
#[derive(Clone)]
pub(super) struct Engine {
    /// The offset of its registers.
    base: usize,
    rings: [Ring; RINGS],
    /// `DMA_RING_CFG`.
    modes: u32,
    /// `DMA_CTRL`.
    control: u32,
    /// It was started, and has not been seen to stop. It finishes its frame after it is disabled.
    may_be_running: bool,
}

impl Engine {
    /// Takes over the stopped engine at `base`, and aims every descriptor at `address`.
    pub fn new(device: &mut impl Registers, base: usize, address: u32) -> Self {
        device.write(base + DMA_CTRL, 0);
        device.write(base + DMA_RING_CFG, 0);
        for descriptor in (base..base + FIRST_RING).step_by(4 * DESCRIPTOR_WORDS) {
            device.write(descriptor, 0);
            device.write(descriptor + 4, address);
            device.write(descriptor + 8, 0);
        }
        for ring in (0..RINGS).map(|index| base + FIRST_RING + index * RING_STRIDE) {
            for pointer in ring::POINTERS {
                device.write(ring + pointer, 0);
                device.write(ring + pointer + 4, 0);
            }
            device.write(ring + ring::END_ADDR, DESCRIPTOR_WORDS as u32 - 1);
            device.write(ring + ring::BUF_SIZE, 0);
        }
        Self {
            base,
            rings: [Ring::default(); RINGS],
            modes: 0,
            control: 0,
            may_be_running: false,
        }
    }

    fn check_stopped(&mut self, device: &mut impl Registers) -> Result<(), Refusal> {
        if self.may_be_running && self.control & DMA_EN == 0 {
            self.may_be_running = device.read(self.base + DMA_STATUS) & DMA_DISABLED == 0;
        }
        match self.may_be_running {
            true => Err(rule::ENGINE_RUNNING),
            false => Ok(()),
        }
    }

    /// Judges a write to a ring's register at `offset`, and notes it if it may pass.
    pub fn set_geometry(
        &mut self,
        device: &mut impl Registers,
        offset: usize,
        value: u32,
    ) -> Result<(), Refusal> {
        let among_rings = offset - self.base - FIRST_RING;
        let index = among_rings / RING_STRIDE;
        let register = among_rings % RING_STRIDE;
        let mut ring = self.rings[index];
        match register {
            ring::BUF_SIZE if u64::from(value as u16) > REACH => return Err(rule::TOO_LONG),
            ring::BUF_SIZE => ring.count = (value >> 16) as u16,
            ring::START_ADDR => ring.first = descriptor(value, 0)?,
            ring::END_ADDR => ring.last = descriptor(value, DESCRIPTOR_WORDS - 1)?,
            ring::ENGINE_PTR => ring.engine = [descriptor(value, 0)?; 2].into(),
            _ => ring.driver = [descriptor(value, 0)?; 2].into(),
        }
        // After a time-out, Linux takes back what it had queued while the engine runs.
        if register == ring::DRIVER_PTR && ring.holds(ring.driver) {
            if self.check_stopped(device).is_err() {
                ring.driver = (ring.first, ring.last);
            }
        } else {
            self.check_stopped(device)?;
            // U-Boot finds that a ring which is enabled keeps its place, whatever is written here.
            if self.control & 2 << index != 0 {
                return Err(rule::RING_ENABLED);
            }
        }
        self.rings[index] = ring;
        Ok(())
    }

    /// Likewise `DMA_RING_CFG`.
    pub fn set_modes(&mut self, device: &mut impl Registers, value: u32) -> Result<(), Refusal> {
        if value & !ALL_RINGS != 0 {
            return Err(rule::UNLISTED);
        }
        self.check_stopped(device)?;
        self.modes = value;
        Ok(())
    }

    /// Likewise `DMA_CTRL`.
    pub fn set_control(&mut self, device: &mut impl Registers, value: u32) -> Result<(), Refusal> {
        if value & !CONTROL_BITS != 0 {
            return Err(rule::UNLISTED);
        }
        let enabled = value >> 1;
        let is_new = enabled & !(self.control >> 1) != 0;
        // An engine that is still finishing might serve a ring that is enabled meanwhile.
        if value & DMA_EN != 0 || is_new && self.check_stopped(device).is_err() {
            if enabled & !self.modes != 0 {
                return Err(rule::RING_MODE);
            }
            let mut indices = (0..RINGS).filter(|index| enabled & 1 << index != 0);
            (indices.clone()).try_for_each(|index| self.rings[index].check())?;
            for index in &mut indices {
                let ring = &mut self.rings[index];
                ring.engine = (ring.first, ring.last);
                ring.driver = ring.engine;
            }
            self.may_be_running = true;
        }
        self.control = value;
        Ok(())
    }
}

/// The descriptor of which `pointer` names this `word`.
fn descriptor(pointer: u32, word: usize) -> Result<u8, Refusal> {
    let index = pointer as usize / DESCRIPTOR_WORDS;
    if index >= DESCRIPTORS {
        return Err(rule::POINTER_BEYOND_DESCRIPTORS);
    }
    if pointer as usize % DESCRIPTOR_WORDS != word {
        return Err(rule::POINTER_INSIDE_DESCRIPTOR);
    }
    Ok(index as u8)
}
