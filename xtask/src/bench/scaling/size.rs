//! How much of the hypervisor's machine code comes from the source that moves cores.

use anyhow::{Result, ensure};
use bartizan_workspace as workspace;

use crate::bench::Figure;
use crate::bench::sources::{self, INSTRUCTION};

/// The paper's figure, in bytes.
const TARGET: u64 = 40_000;

/// The state machine, its requests, each core's loop, saving a context, and downloading and
/// scrubbing. A system with no sandbox needs much of this too.
const SOURCES: &[&str] = &[
    "domain-scaler/src/",
    "hypervisor/src/arch/context.rs",
    "hypervisor/src/arch/debug.rs",
    "hypervisor/src/domain/cores.rs",
    "hypervisor/src/domain/download/mod.rs",
    "hypervisor/src/domain/load/mod.rs",
    "hypervisor/src/hypercall/control.rs",
    "hypervisor/src/hypercall/scaling.rs",
    "hypervisor/src/lifecycle/reset.rs",
    "hypervisor/src/main_loop.rs",
    "hypervisor/src/sched/interrupts.rs",
    "hypervisor/src/sched/mod.rs",
];

pub fn measure() -> Result<Vec<Figure>> {
    for source in SOURCES {
        ensure!(
            workspace::root().join(source).exists(),
            "{source} has moved"
        );
    }
    // Helpers that everything shares count for whoever they are inlined into, so any frame will do.
    let moves_cores = |file: &String| SOURCES.iter().any(|source| file.contains(source));
    let all = sources::of_each_instruction("qemu-virt")?;
    let count = all
        .iter()
        .filter(|files| files.iter().any(moves_cores))
        .count();
    let [size, whole] = [count, all.len()].map(|count| count as u64 * INSTRUCTION);
    let figure = Figure::new("scaling/code".into(), size, "bytes", Some(TARGET));
    Ok(vec![figure.beside("whole-el2", whole)])
}
