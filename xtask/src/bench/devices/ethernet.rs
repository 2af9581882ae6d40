//! The instructions that the Ethernet filter adds to a driver's accesses, as a bare guest that makes
//! Linux's accesses sees them.

use anyhow::{Result, ensure};
use bartizan_harness::genet::{self, GENET};
use bartizan_harness::{Boot, binary};
use bartizan_process::progress;

use crate::bench::Figure;
use crate::bench::guest::{COUNTING, counted_console, numbers, start};

/// Each row, as the guest names it, and the target for its median.
const TARGETS: [(&str, Option<u64>); 5] = [
    ("write", Some(150)),
    ("read", None),
    ("receive", Some(600)),
    ("send", Some(600)),
    ("poll", None),
];

pub fn measure() -> Result<Vec<Figure>> {
    progress("Measuring", "the Ethernet filter");
    let guest = binary("bartizan-test-guests", "test-guest")?;
    let text = format!(
        "[domain.bench]\nrole = 'base'\nkernel = {guest:?}\nmemory = '8MiB'\ncores = [0]\n\
         devices = ['ethernet']\ncmdline = 'bench-genet {GENET:#x}; off'"
    );
    let boot = Boot::new(&text).own_board(genet::board("raspi4-genet-inert")?);
    let console = counted_console(start(boot.system()?, &COUNTING)?)?;
    ensure!(!console.contains("refused"), "{console}");
    let figure = |(kind, target)| {
        let [_, median, worst] = numbers(&console, &format!("genet {kind} "))?;
        let name = format!("devices/ethernet/{kind}");
        let figure = Figure::new(name, median, "instructions", target);
        Ok(figure.beside("our-worst", worst))
    };
    TARGETS.into_iter().map(figure).collect()
}
