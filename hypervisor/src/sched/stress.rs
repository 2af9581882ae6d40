//! Changes that no guest should notice, made all the time by a board with a
//! [`STRESS_PERIOD`](super::Board::STRESS_PERIOD).

use core::sync::atomic::{AtomicU64, Ordering};

use bartizan_abi::image::{Domain, PAGE, Span};

use super::{Board, Kernel};
use crate::arch::cpu;
use crate::tables::Attributes;

const BLOCK: u64 = 2 << 20;
/// How many pages one round takes away. An emulator stops every core for each.
const PAGES: u64 = 2;
/// How many pages further on the next round starts.
const STRIDE: u64 = 61;

/// Rotates each domain's cores, and takes some of its RAM through every state and back.
pub fn disturb<B: Board>(kernel: &Kernel) {
    static ROUND: AtomicU64 = AtomicU64::new(0);
    let round = ROUND.fetch_add(1, Ordering::Relaxed);
    for domain in kernel.domains() {
        let wake = kernel.scaler.lock().rotate(domain.id);
        kernel.wake(B::GIC, wake);
        // The pager disturbs its own domains enough.
        let Some(bank) = domain
            .config
            .ram
            .first()
            .filter(|_| !domain.config.is_paged())
        else {
            continue;
        };
        // Each block that is touched gets split, and takes a spare table.
        let reach = bank.host.size.min(Domain::SPARE_TABLES / 2 * BLOCK);
        let offset = round * STRIDE * PAGE % reach;
        let size = (PAGES * PAGE).min(reach - offset);
        let (guest, host) = (bank.guest + offset, bank.host.start + offset);

        let mut stage2 = domain.stage2.lock();
        for attributes in [Some(Attributes::GUEST_READ_ONLY), None] {
            let forget = |address| cpu::forget_mapping(domain.id, address);
            stage2
                .change(Span::new(guest, size), attributes, forget)
                .expect("spare tables");
        }
        stage2
            .map(guest, Span::new(host, size), Attributes::GUEST_RAM)
            .expect("unmapped");
        cpu::complete_writes();
    }
}
