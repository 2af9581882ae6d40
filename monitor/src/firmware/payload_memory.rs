//! The payload's memory: erasing it, filling it and handing it over.
//!
//! A new payload finds nothing of the old one but the workspace. No page is ever writable and
//! executable at once.

#![allow(unsafe_code)]

use core::arch::asm;
use core::slice;

use bartizan_abi::image::Span;
use bartizan_abi::monitor::{Environment, PAYLOAD, PAYLOAD_STACK, PayloadHeader};
use bartizan_monitor_runtime::layout;
use bartizan_monitor_runtime::tables::Tables;
use zerocopy::IntoBytes;

/// The smallest cache line that the architecture allows.
const LINE: usize = 16;

/// Where a payload finds its [`Environment`], and starts its stack.
pub const STACK_TOP: u64 =
    PAYLOAD_STACK.end() - size_of::<Environment>().next_multiple_of(16) as u64;

/// The only way to the payload's memory. The payload does not run while this is borrowed.
pub struct PayloadMemory {
    tables: &'static mut Tables,
    environment: Environment,
}

impl PayloadMemory {
    /// `tables` are those in use, and map the workspace that `environment` names.
    pub fn new(tables: &'static mut Tables, environment: Environment) -> Self {
        Self {
            tables,
            environment,
        }
    }

    /// Erases all but the workspace, and lays out the payload with a checked `header`.
    pub fn install(&mut self, header: &PayloadHeader, image: &[u8]) {
        let environment = self.environment;
        let memory = self.reclaim();
        memory[..image.len()].copy_from_slice(image);
        let top = &mut memory[(STACK_TOP - PAYLOAD.start) as usize..];
        top[..size_of::<Environment>()].copy_from_slice(environment.as_bytes());

        // The code was written through the data cache, which instruction fetches need not see. So
        // clean it to the point of unification, wait for that, and then drop the old payload's
        // instructions. Every core drops them, because a scheduled monitor moves between cores.
        for line in (header.code..header.data).step_by(LINE) {
            // SAFETY: cleaning a mapped line changes no value.
            unsafe { asm!("dc cvau, {}", in(reg) line, options(nostack)) };
        }
        // SAFETY: this only drops cached instructions.
        unsafe { asm!("dsb ish", "ic ialluis", "dsb ish", options(nostack)) };
        self.remap(Some(header));
    }

    /// Erases all of it.
    pub fn erase(&mut self) {
        self.reclaim();
        self.bytes(self.environment.workspace).fill(0);
    }

    /// Maps the payload's memory for the runtime alone, and zeroes it.
    fn reclaim(&mut self) -> &mut [u8] {
        self.remap(None);
        let memory = self.bytes(PAYLOAD);
        memory.fill(0);
        memory
    }

    fn bytes(&mut self, span: Span) -> &mut [u8] {
        // SAFETY: both callers name memory that the runtime can write at that moment, and in which
        // no object of its own lies.
        unsafe { slice::from_raw_parts_mut(span.start as *mut u8, span.size as usize) }
    }

    fn remap(&mut self, header: Option<&PayloadHeader>) {
        layout::map_payload(self.tables, header);
        // The first barrier lets the table walker see the new entries before the old ones are
        // dropped. The second waits for every core to drop them, and the `isb` keeps later
        // instructions from running ahead with the old rights.
        // SAFETY: this only drops cached translations.
        unsafe {
            asm!(
                "dsb ishst",
                "tlbi vmalle1is",
                "dsb ish",
                "isb",
                options(nostack)
            )
        };
    }
}
