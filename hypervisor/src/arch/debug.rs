//! A guest's breakpoints, watchpoints and single-stepping.
//!
//! Every debug register traps, so these copies are the truth and nothing needs saving. Breakpoints
//! and watchpoints are loaded only for a guest that has turned them on: for any other, whatever is
//! left in the core has no effect and cannot be read.

use crate::platform::features::{BRPS, IdRegisters, WRPS};
use crate::platform::syndrome::Encoding;

/// MDSCR_EL1's SS, KDE and MDE. The rest of it concerns an external debugger.
const CONTROL_BITS: u64 = 1 << 0 | 1 << 13 | POINTS_ON;
const POINTS_ON: u64 = 1 << 15;
/// Keeps the debug channel from EL0, whose accesses then trap to the guest's kernel.
const TRAP_CHANNEL: u64 = 1 << 12;

/// One virtual core's debug registers.
#[derive(Default)]
pub struct DebugRegisters {
    control: u64,
    /// For each number: a breakpoint's value and control, then a watchpoint's.
    points: [[u64; 4]; 16],
}

impl DebugRegisters {
    fn register(&mut self, encoding: Encoding) -> Option<&mut u64> {
        match encoding {
            (2, 0, 0, 2, 2) => Some(&mut self.control),
            (2, 0, 0, number, kind @ 4..=7) => self
                .points
                .get_mut(usize::from(number))?
                .get_mut(usize::from(kind) - 4),
            _ => None,
        }
    }

    /// Reads a register. Those that are not kept read as zero.
    pub fn read(&mut self, encoding: Encoding) -> u64 {
        self.register(encoding).map_or(0, |value| *value)
    }

    /// Writes a register of the virtual core that is loaded.
    pub fn write(&mut self, encoding: Encoding, value: u64, real: &IdRegisters) {
        if let Some(register) = self.register(encoding) {
            *register = value;
            self.control &= CONTROL_BITS | TRAP_CHANNEL;
            self.load(real);
        }
    }

    #[inline(always)]
    pub(super) fn load(&self, real: &IdRegisters) {
        if self.control & POINTS_ON != 0 {
            self.load_points(real);
        }
        msr!("mdscr_el1"; self.control);
    }

    #[cold]
    fn load_points(&self, real: &IdRegisters) {
        macro_rules! load {
            ($($n:literal)*) => {$(
                if ($n..16).contains(&real.field(BRPS)) {
                    msr!("dbgbvr", $n, "_el1"; self.points[$n][0]);
                    msr!("dbgbcr", $n, "_el1"; self.points[$n][1]);
                }
                if ($n..16).contains(&real.field(WRPS)) {
                    msr!("dbgwvr", $n, "_el1"; self.points[$n][2]);
                    msr!("dbgwcr", $n, "_el1"; self.points[$n][3]);
                }
            )*};
        }
        load!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    }
}
