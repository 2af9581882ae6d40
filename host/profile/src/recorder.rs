//! Turns what a domain's core does into a trace.
//!
//! A use of memory is *urgent* if a fault there would keep an interrupt waiting: interrupts are masked,
//! or a handler is between its vector and its end of interrupt. Handlers may unmask, and may switch
//! threads, so neither the mask nor the return tells that alone. Start-up does not count, up to the
//! first time that it unmasks.

use std::collections::HashMap;
use std::io::{self, Write};

use bartizan_abi::image::PAGE;
use bartizan_abi::machine::{GIC_CPU, RAM};

use crate::trace::{Event, GRANULE};
use crate::walk::{Core, Register, translate};

const PSTATE_I: u64 = 1 << 7;
const GICC_EOIR: u64 = GIC_CPU + 0x10;
/// A page is left out of the trace while it is among this many that went in last. No pool is as small.
const RECENT: usize = 8;
/// The most reads and writes in a trace, which then has 32 MiB.
pub const MAX_ACCESSES: u32 = 8 << 20;
/// One for each of the virtual GIC's priorities.
const MAX_NESTING: usize = 32;

/// What has gone into the trace about a granule or a page.
const URGENT: u8 = 1;
const TABLE: u8 = 2;
const WALKED: u8 = 4;

/// Records one domain with one core.
pub struct Recorder<W> {
    out: W,
    /// The first failure to write, which [`Self::flush`] reports.
    failure: Option<io::Error>,
    entry: u64,
    /// Flags, by granule.
    known: Vec<u8>,
    recent: [Event; RECENT],
    accesses: u32,
    /// The guest-physical page behind each virtual one that is not RAM.
    devices: HashMap<u64, Option<u64>>,
    has_unmasked: bool,
    is_urgent: bool,
    /// Where each handler that has not yet ended its interrupt would return to.
    handlers: Vec<u64>,
    is_returning: bool,
}

impl<W: Write> Recorder<W> {
    /// For a domain with `memory` bytes, which starts at the guest-physical address `entry`.
    pub fn new(out: W, memory: u64, entry: u64) -> Self {
        Self {
            out,
            failure: None,
            entry,
            known: vec![0; (memory / GRANULE) as usize],
            recent: [Event::Boot; RECENT],
            accesses: 0,
            devices: HashMap::new(),
            has_unmasked: false,
            is_urgent: false,
            handlers: Vec::new(),
            is_returning: false,
        }
    }

    /// The core starts on a block of instructions at `pc`, within which no mask changes.
    pub fn execute(&mut self, core: &impl Core, pc: u64, offset: u64) {
        let is_masked = core.register(Register::Pstate) & PSTATE_I != 0;
        if pc == self.entry && is_masked {
            self.boot();
        }
        self.has_unmasked |= !is_masked;
        // A spurious interrupt has no end, only a return.
        if std::mem::take(&mut self.is_returning) && self.handlers.last() == Some(&pc) {
            self.handlers.pop();
        }
        let is_irq_or_fiq = matches!(pc & 0x1FF, 0x80 | 0x100);
        if is_masked
            && is_irq_or_fiq
            && pc & !0x7FF == core.register(Register::VbarEl1)
            && self.handlers.len() < MAX_NESTING
        {
            self.handlers.push(core.register(Register::ElrEl1));
        }
        self.is_urgent = self.has_unmasked && (is_masked || !self.handlers.is_empty());
        self.touch(core, pc, offset, false);
    }

    /// The core has read or written the virtual `address`, which is at `offset` if that is known to be RAM.
    pub fn access(&mut self, core: &impl Core, address: u64, offset: Option<u64>, is_write: bool) {
        if let Some(offset) = offset {
            return self.touch(core, address, offset, is_write);
        }
        let page = address & !(PAGE - 1);
        let physical = match self.devices.get(&page) {
            Some(&physical) => physical,
            None => self.walk(core, page),
        };
        self.devices.insert(page, physical);
        let Some(physical) = physical.map(|page| page + address % PAGE) else {
            return;
        };
        if is_write && physical == GICC_EOIR {
            self.end_of_interrupt();
        }
        self.touch(core, address, physical.wrapping_sub(RAM), is_write);
    }

    /// The core is about to write `ICC_EOIR0_EL1` or `ICC_EOIR1_EL1`.
    pub fn end_of_interrupt(&mut self) {
        self.handlers.pop();
    }

    /// The core is about to execute `ERET`.
    pub fn exception_return(&mut self) {
        self.is_returning = true;
    }

    /// Writes out all that has been recorded.
    pub fn flush(&mut self) -> io::Result<()> {
        self.failure.take().map_or_else(|| self.out.flush(), Err)
    }

    fn boot(&mut self) {
        self.has_unmasked = false;
        self.handlers.clear();
        self.devices.clear();
        self.recent.fill(Event::Boot);
        self.emit(Event::Boot);
    }

    fn touch(&mut self, core: &impl Core, address: u64, offset: u64, is_write: bool) {
        if offset / GRANULE >= self.known.len() as u64 {
            return;
        }
        let is_newly_urgent = self.is_urgent && self.learn(offset, URGENT);
        if is_newly_urgent {
            self.emit(Event::Urgent((offset / GRANULE) as u32));
        }
        // A page that start-up used with the MMU off is walked once it has unmasked.
        if self.has_unmasked && self.learn(offset & !(PAGE - 1), WALKED) || is_newly_urgent {
            self.walk(core, address);
        }

        let page = (offset / PAGE) as u32;
        let event = if is_write {
            Event::Write(page)
        } else {
            Event::Read(page)
        };
        let covers = |earlier: &Event| *earlier == event || *earlier == Event::Write(page);
        if self.accesses < MAX_ACCESSES && !self.recent.iter().any(covers) {
            self.recent[self.accesses as usize % RECENT] = event;
            self.accesses += 1;
            self.emit(event);
            if self.accesses == MAX_ACCESSES {
                self.emit(Event::Full);
            }
        }
    }

    fn walk(&mut self, core: &impl Core, address: u64) -> Option<u64> {
        translate(core, address, |offset| {
            if self.learn(offset, TABLE) {
                self.emit(Event::Table((offset / GRANULE) as u32));
            }
        })
    }

    /// Sets a flag of the granule at `offset`, and returns whether it was clear.
    fn learn(&mut self, offset: u64, flag: u8) -> bool {
        let flags = &mut self.known[(offset / GRANULE) as usize];
        let is_new = *flags & flag == 0;
        *flags |= flag;
        is_new
    }

    fn emit(&mut self, event: Event) {
        if let Err(error) = self.out.write_all(&event.encode()) {
            self.failure.get_or_insert(error);
        }
    }
}
