//! For counting instructions: an access to the controller costs here what it does on a board.

#![no_std]
#![no_main]

use bartizan_filters::Registers;
use bartizan_raspi4::filters::Mmio;
use bartizan_raspi4_genet::{Ethernet, Pi, SPARE};

/// Registers that hold what is written to them, and do nothing.
struct Inert;

impl Ethernet for Inert {
    #[inline(always)]
    fn registers() -> impl Registers {
        Mmio(SPARE)
    }
}

bartizan_hypervisor::entry!(Pi<Inert>);
