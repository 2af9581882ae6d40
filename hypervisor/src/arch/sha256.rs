//! SHA-256 in the vector registers, which EL2 may use only while no guest's are loaded: at boot.

use aarch64_cpu::asm::barrier::{SY, isb};
use aarch64_cpu::registers::{CPTR_EL2, Writeable};

use super::cpu::Cptr;
use super::{Cpu, boot};
use crate::platform::features::SHA2;
use crate::platform::{Block, Sha256Vectors};

core::arch::global_asm!(include_str!("sha256.S"), options(raw));

// They overwrite v8 to v15, in which code that is built without vector registers keeps nothing.
unsafe extern "C" {
    fn sha256_with_extension(state: &mut [u32; 8], blocks: *const Block, count: usize);
    fn sha256_in_lanes(states: &mut [[u32; 4]; 8], blocks: *const Block, count: usize);
}

/// The trap of the vector registers has no known reset value, and catches EL2 too.
fn allow_vectors() {
    CPTR_EL2.set(Cptr::RES1::Value.value);
    isb(SY);
}

impl Sha256Vectors for Cpu {
    fn compress_with_extension(state: &mut [u32; 8], blocks: &[Block]) -> bool {
        let can = !blocks.is_empty() && boot::id_registers().field(SHA2) != 0;
        if can {
            allow_vectors();
            // SAFETY: the core has the instructions, and it reads that many blocks.
            unsafe { sha256_with_extension(state, blocks.as_ptr(), blocks.len()) };
        }
        can
    }

    fn compress_quarters(states: &mut [[u32; 4]; 8], blocks: &[Block]) {
        if blocks.len() >= 4 {
            allow_vectors();
            // SAFETY: it reads four times that many blocks, and takes 1 KiB of the stack.
            unsafe { sha256_in_lanes(states, blocks.as_ptr(), blocks.len() / 4) };
        }
    }
}
