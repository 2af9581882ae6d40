//! The pins' interrupts.
//!
//! The chip has no mask for them: a pin whose edges it detects raises the line, which is the holder's.
//! So the holder's core [screens](Events::screen) the line. It notes a polled pin's edge and disarms
//! that pin, and only the next [sample](Events::sample) arms it again. The pin's owner hears of the
//! edge after that, so the edges in between merge with it, as they do in the chip's own latch.
//!
//! The chip has two sets of edge detectors. The holder has the synchronous ones and the polled pins
//! have the asynchronous ones, whichever they ask for. So nobody else writes a register that the
//! holder depends on, and no lock is needed. A polled pin's level is simply read.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use bartizan_abi::image::Wiring;

use super::PINS;
use crate::Registers;

pub const GPLEV: usize = 0x34;
pub const GPEDS: usize = 0x40;
/// The first of the detectors.
pub const GPREN: usize = 0x4C;
/// Each register of bits has a word for 32 pins, one for the rest, and a gap.
pub const PAIR: usize = 12;

/// The detectors, in the order of their registers.
const RISING: usize = 0;
const FALLING: usize = 1;
const HIGH: usize = 2;
const LOW: usize = 3;
const ASYNC_RISING: usize = 4;
const ASYNC_FALLING: usize = 5;
pub const DETECTORS: usize = 6;

/// How often the polled pins may interrupt the holder's core between two samples. After that they
/// are all disarmed, and the sample sees only the changes that have lasted.
pub const INTERRUPTS_PER_SAMPLE: u32 = 2;

/// Each word but the count has a bit for each pin.
pub struct Events {
    /// The holder's pins.
    held: AtomicU32,
    polled: AtomicU32,
    /// What the pins' owners have enabled, for each detector.
    enabled: [AtomicU32; DETECTORS],
    /// Polled pins that wait for the next sample to arm them.
    disarmed: AtomicU32,
    /// How often they have interrupted the holder's core since the last one.
    interrupts: AtomicU32,
    /// Edges that the next sample passes on.
    caught: AtomicU32,
    /// Events that have been passed on, and not acknowledged.
    latched: AtomicU32,
    /// The levels at the last sample.
    levels: AtomicU32,
}

impl Events {
    pub const fn new() -> Self {
        Self {
            held: AtomicU32::new(0),
            polled: AtomicU32::new(0),
            enabled: [const { AtomicU32::new(0) }; _],
            disarmed: AtomicU32::new(0),
            interrupts: AtomicU32::new(0),
            caught: AtomicU32::new(0),
            latched: AtomicU32::new(0),
            levels: AtomicU32::new(0),
        }
    }

    /// Forgets the enables and events of `owner`.
    pub fn reset(&self, chip: &mut impl Registers, owner: &Wiring) {
        let side = if is_polled(owner) {
            &self.polled
        } else {
            &self.held
        };
        side.fetch_or(owner.pins, SeqCst);
        for detector in 0..DETECTORS {
            self.enable(chip, owner, detector, 0);
        }
        // The boot loader may have left some armed.
        self.arm(chip);
        chip.write(GPEDS, owner.pins);
        self.caught.fetch_and(!owner.pins, SeqCst);
        self.latched.fetch_and(!owner.pins, SeqCst);
    }

    /// A detector's register, as `owner` sees it.
    pub fn enabled(&self, owner: &Wiring, detector: usize) -> u32 {
        self.enabled[detector].load(SeqCst) & owner.pins
    }

    /// A store to that.
    pub fn enable(&self, chip: &mut impl Registers, owner: &Wiring, detector: usize, pins: u32) {
        let changed = self.enabled(owner, detector) ^ pins & owner.pins;
        self.enabled[detector].fetch_xor(changed, SeqCst);
        let (detector, pins) = match detector {
            _ if is_polled(owner) => return self.arm(chip),
            RISING | ASYNC_RISING => (RISING, self.edges()[0]),
            FALLING | ASYNC_FALLING => (FALLING, self.edges()[1]),
            level => (level, pins),
        };
        chip.write(GPREN + detector * PAIR, pins & owner.pins);
    }

    /// `GPEDS`, as `owner` sees it.
    #[inline(always)]
    pub fn pending(&self, chip: &mut impl Registers, owner: &Wiring) -> u32 {
        if !is_polled(owner) {
            return chip.read(GPEDS) & owner.pins;
        }
        let [high, low] = [HIGH, LOW].map(|detector| self.enabled(owner, detector));
        let levels = if high | low == 0 { 0 } else { chip.read(GPLEV) };
        self.latched.load(SeqCst) & owner.pins | levels & high | !levels & low
    }

    /// A store to that.
    #[inline(always)]
    pub fn acknowledge(&self, chip: &mut impl Registers, owner: &Wiring, pins: u32) {
        if is_polled(owner) {
            self.latched.fetch_and(!(pins & owner.pins), SeqCst);
        } else {
            chip.write(GPEDS, pins & owner.pins);
        }
    }

    /// Takes all other events off the line, and says whether the holder has any.
    #[inline(always)]
    pub fn screen(&self, chip: &mut impl Registers) -> bool {
        let held = self.held.load(Relaxed);
        // One domain has the whole controller, or the holder has no pin.
        if held | self.polled.load(Relaxed) == 0 {
            return true;
        }
        let events = chip.read(GPEDS);
        let foreign = events & !held;
        if foreign != 0 {
            self.interrupts.fetch_add(1, SeqCst);
            self.disarmed.fetch_or(foreign, SeqCst);
            self.arm(chip);
            self.catch(chip, foreign);
        }
        events & held != 0
    }

    /// Arms the polled pins again, and then passes their edges on.
    pub fn sample(&self, chip: &mut impl Registers, detects_edges: bool) {
        let polled = self.polled.load(Relaxed);
        if polled == 0 {
            return;
        }
        // An edge is caught after its pin is disarmed, so these pins are all armed below.
        let mut edges = self.caught.swap(0, SeqCst);
        self.disarmed.store(0, SeqCst);
        let were_all_disarmed = self.interrupts.swap(0, SeqCst) >= INTERRUPTS_PER_SAMPLE;
        self.arm(chip);

        let levels = chip.read(GPLEV);
        let changed = levels ^ self.levels.swap(levels, Relaxed);
        let [rising, falling] = self.edges();
        if were_all_disarmed || !detects_edges {
            edges |= changed & (levels & rising | !levels & falling);
        }
        (self.latched).fetch_or(edges & (rising | falling) & polled, SeqCst);

        // The holder may have its line off. It may also be catching these very edges, so they wait
        // for the next sample, or they could be passed on twice.
        let unscreened = chip.read(GPEDS) & polled;
        if unscreened != 0 {
            self.catch(chip, unscreened);
        }
    }

    #[inline(always)]
    fn catch(&self, chip: &mut impl Registers, pins: u32) {
        chip.write(GPEDS, pins);
        chip.wait(0);
        self.caught.fetch_or(pins, SeqCst);
    }

    /// The pins whose owners want rising edges, and falling ones.
    #[inline(always)]
    fn edges(&self) -> [u32; 2] {
        let enabled = |detector: usize| self.enabled[detector].load(SeqCst);
        [
            enabled(RISING) | enabled(ASYNC_RISING),
            enabled(FALLING) | enabled(ASYNC_FALLING),
        ]
    }

    /// Those of them that the polled pins' detectors should have now.
    #[inline(always)]
    fn armed(&self) -> [u32; 2] {
        if self.interrupts.load(SeqCst) >= INTERRUPTS_PER_SAMPLE {
            return [0; 2];
        }
        let pins = self.polled.load(Relaxed) & !self.disarmed.load(SeqCst);
        self.edges().map(|wanted| wanted & pins)
    }

    /// Brings those detectors up to date. A store may overwrite another core's newer one, so it is
    /// checked and made once more. Should that happen twice, the next sample mends it.
    #[inline(always)]
    fn arm(&self, chip: &mut impl Registers) {
        let mut armed = self.armed();
        for _ in 0..2 {
            chip.write(GPREN + ASYNC_RISING * PAIR, armed[0]);
            chip.write(GPREN + ASYNC_FALLING * PAIR, armed[1]);
            chip.wait(0);
            if core::mem::replace(&mut armed, self.armed()) == armed {
                break;
            }
        }
    }
}

fn is_polled(owner: &Wiring) -> bool {
    owner.polled & 1 << PINS != 0
}
