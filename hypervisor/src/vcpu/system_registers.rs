//! The system registers and instructions that trap.

use bartizan_abi::image::Mapping;

use super::Board;
use super::runner::{Flow, Runner};
use crate::memory::{Memory, chunks};
use crate::syndrome::{Encoding, Syndrome};
use crate::vgic::{Gic, Version, v3};

const ICC_DIR: Encoding = (3, 0, 12, 11, 1);
const ICC_SGI1R: Encoding = (3, 0, 12, 11, 5);
const ICC_ASGI1R: Encoding = (3, 0, 12, 11, 6);
const ICC_SGI0R: Encoding = (3, 0, 12, 11, 7);
const ACTLR: Encoding = (3, 0, 1, 0, 1);
const OSLSR: Encoding = (2, 0, 1, 1, 4);
/// The OS lock exists, and is open.
const OS_LOCK_OPEN: u64 = 0b1000;

impl<B: Board> Runner<'_, B> {
    #[inline(always)]
    pub fn system_register(&mut self, syndrome: Syndrome) -> Flow {
        if B::Gic::VERSION == Version::V3 && syndrome.writes(ICC_SGI1R) {
            self.send(v3::sgi(
                self.vcpu,
                self.registers.get(syndrome.operand()),
                false,
            ));
            self.registers.skip(syndrome);
            return Ok(());
        }
        self.rare_register(syndrome)
    }

    #[inline(never)]
    fn rare_register(&mut self, syndrome: Syndrome) -> Flow {
        let (reads, operand) = (
            syndrome.reads_register(),
            self.registers.get(syndrome.operand()),
        );
        let writes_gic = B::Gic::VERSION == Version::V3 && !reads;
        let mut value = 0;
        match (syndrome.encoding(), &self.core.kernel.shown_features) {
            _ if !self.registers.is_privileged() => return self.undefined(),
            ((3, 0, 0, crm @ 1..=7, op2), Some(shown)) if reads => {
                value = shown.0[usize::from(crm) - 1][usize::from(op2)];
            }
            (ICC_DIR, _) if writes_gic => self.deactivate(operand as u32)?,
            (ICC_SGI0R | ICC_ASGI1R, _) if writes_gic => {
                self.send(v3::sgi(self.vcpu, operand, true))
            }
            // DC ISW, CSW and CISW.
            ((1, 0, 7, 6 | 10 | 14, 2), _) => self.set_and_way(operand)?,
            (OSLSR, _) => value = OS_LOCK_OPEN,
            (debug @ (2, ..), _) if reads => value = self.debug.read(debug),
            (debug @ (2, ..), _) => {
                self.debug
                    .write(debug, operand, &self.core.kernel.real_features)
            }
            // These read as zero and ignore writes, since boot code uses them without asking:
            // implementation-defined controls, and the PMU.
            (ACTLR | (3, _, 11 | 15, _, _), _) => {}
            ((3, 0 | 3, 9, 12..=14, _) | (3, 3, 14, 8..=15, _), _) => {}
            _ => return self.undefined(),
        }
        if reads {
            self.registers.set(syndrome.operand(), value);
        }
        self.registers.skip(syndrome);
        Ok(())
    }

    /// Sets and ways hold other domains' lines too. A guest can only mean to flush everything, and
    /// any loop that does so names the first set and way of the first level exactly once.
    fn set_and_way(&mut self, operand: u64) -> Flow {
        if operand as u32 == 0 {
            let config = self.domain.config;
            let pool = config.is_paged().then(|| {
                [Mapping {
                    guest: 0,
                    host: config.local().pool,
                }]
            });
            for chunk in chunks(pool.as_ref().map_or(&config.ram, |pool| pool)).skip(*self.flushed)
            {
                self.domain.memory.flush(chunk);
                *self.flushed += 1;
                self.pause()?;
            }
            *self.flushed = 0;
        }
        Ok(())
    }
}
